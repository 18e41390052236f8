"""What someone else's folder or incident names runs only with trust. What this user's Corral wrote needs none."""

import contextlib
import json
import os
import shutil
import sys
import tempfile
import tomllib

import pytest
import tomli_w
from trust_envs import Coin, linear

import corral
from corral.cli import main

pytestmark = pytest.mark.filterwarnings("ignore::corral.CorralWarning")
SMALL = {"steps": 16, "num_envs": 1, "backend": "inline", "ppo": {"fragment_steps": 16, "hidden": [4]}}


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    (tmp_path / "planted.py").write_text("open('ran', 'w').close()\n")


@contextlib.contextmanager
def as_stranger():
    with tempfile.TemporaryDirectory() as data, pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_DATA_HOME", data)
        yield


def train(env="CartPole-v1", **settings):
    return corral.train(corral.Config(env=env, out="run", **(SMALL | settings))).folder


def edit(folder, **changes):
    """As a forger would, in both copies of the settings. None removes one."""
    settings = tomllib.loads((folder / "config.toml").read_text()) | changes
    text = tomli_w.dumps({key: value for key, value in settings.items() if value is not None})
    (folder / "config.toml").write_text(text)
    record = json.loads((folder / "run.json").read_text())
    (folder / "run.json").write_text(json.dumps(record | {"trained_with": text}))


@pytest.mark.parametrize(
    ("changes", "listed"),
    [
        ({"env": "planted:Env"}, "env = 'planted:Env'"),
        ({"env": "planted:vector/CartPole-v1"}, "planted:vector"),
        ({"wrappers": ["planted:wrap"]}, "wrappers = 'planted:wrap'"),
        ({"python": "./python", "backend": "process"}, "python = './python'"),
        ({"encoder": "planted:encoder"}, "encoder = "),
        ({"extra-loss": "planted:loss"}, "extra_loss = "),
        ({"callbacks": "planted:call"}, "callbacks = "),
        ({"algo": "planted:Algorithm", "num_envs": None}, "algo = "),
        ({"env_kwargs": {"deep": [{"env_id": "planted:Env-v0"}]}}, "env_kwargs.deep = "),
        ({"env_kwargs": None, "env-kwargs": {"file": "../x"}}, "env_kwargs.file = '../x'"),
        ({"env_kwargs_in_python": {"file": "Path('x')"}}, "env_kwargs.file = Path"),
        ({"member_env_kwargs": ["{'file': '/x'}"]}, "member_env_kwargs.file"),
        ({"eval_env_kwargs": {"file": "/x"}}, "eval_env_kwargs.file"),
        (
            {"pbt": True, "workspace": "elsewhere", "search": {"clip": {"low": 0.1, "high": 0.3}}},
            "workspace = ",
        ),
        ({"log_to": ["wandb"]}, "log_to = "),
        ({"backend": "ray"}, "backend = "),
    ],
)
def test_what_was_put_into_a_folder_is_listed_and_not_run(changes, listed, tmp_path):
    folder = train()
    edit(folder, **changes)
    with pytest.raises(corral.ConfigError, match="--trust") as refusal:
        corral.resume(folder, steps=32)
    assert listed in str(refusal.value)
    assert main(["report", str(folder)]) == 0
    assert not (tmp_path / "ran").exists()


def test_every_door_asks_before_it_imports_a_strangers_network(capsys, monkeypatch):
    with as_stranger():
        folder = train(actor="trust_envs:linear")
    edit(folder, actor=None)  # The snapshot still names it.
    for words in (
        ["eval", "run"],
        ["eval", "run", "--member", "all"],
        ["eval", "run", "--against", "random"],
        ["export", "run", "--out", "policy.pt"],
        ["resume", "run"],
        ["train", "CartPole-v1", "--init", "run"],
    ):
        assert main(words) == 2
        assert "actor = 'trust_envs:linear'" in capsys.readouterr().err
    assert corral.load(folder, trust=True).member == corral.load(folder, actor=linear).member == 0
    with pytest.raises(corral.ConfigError, match="trust=True"):  # Trust is not remembered.
        corral.load(folder)
    monkeypatch.setenv("CORRAL_TRUST", "1")
    assert corral.load(folder).member == 0


def test_a_registered_id_with_numbers_and_words_needs_no_trust():
    with as_stranger():
        folder = train("FrozenLake-v1", env_kwargs={"map_name": "4x4", "is_slippery": False})
    assert corral.evaluate(folder, 1).episodes == 1
    assert corral.resume(folder, steps=32).step == 32


def test_the_callers_own_env_needs_no_trust_and_a_trusted_resume_makes_the_run_ones_own():
    with as_stranger():
        folder = train("trust_envs:Coin")
    assert corral.evaluate(folder, 1, env=Coin).episodes == 1
    assert main(["eval", "run"]) == 2
    assert main(["resume", "run", "--steps", "32", "--trust"]) == 0
    assert main(["eval", "run"]) == 0


def test_an_own_run_needs_nothing_when_it_is_copied_or_its_length_is_edited(tmp_path):
    arguments = {"env_kwargs": {"file": tmp_path, "pair": ("a/b", 1)}, "eval_env_kwargs": {"split": "x/y"}}
    copy = shutil.copytree(train("trust_envs:Coin", **arguments), tmp_path / "copy")
    edit(copy, steps=32)
    assert corral.resume(copy).step == 32
    assert corral.evaluate(copy, 1).episodes == 1


def test_a_strangers_calls_are_repeated_only_with_trust(tmp_path):
    config = corral.Config(env=Coin, out="run", **SMALL)
    with as_stranger(), corral.Training(config) as training:
        training.call("touch", "called")
    (tmp_path / "called").unlink()
    with pytest.raises(corral.ConfigError, match=r"touch.*called"):
        corral.resume("run", env=Coin)
    assert not (tmp_path / "called").exists()
    corral.resume("run", env=Coin, trust=True)
    assert (tmp_path / "called").exists()
    assert corral.resume("run", env=Coin, steps=32).step == 32


def test_a_strangers_link_is_not_written_through(tmp_path):
    with as_stranger():
        folder = train()
    (tmp_path / "notes").write_text("mine")
    (folder / "events.jsonl").unlink()
    (folder / "events.jsonl").symlink_to("../notes")
    with pytest.raises(corral.ConfigError, match=r"link events\.jsonl"):
        corral.resume(folder, steps=32)
    assert (tmp_path / "notes").read_text() == "mine"


@pytest.mark.parametrize(
    "recipe",
    [
        {"env": "planted:Env"},
        {"env": "CartPole-v1", "wrappers": "planted:wrap"},
        {"env": "CartPole-v1", "python": "./python"},
        {"env": "CartPole-v1", "env_kwargs": {"env_id": "planted:Env-v0"}},
    ],
)
def test_an_incident_is_replayed_only_with_trust(recipe, tmp_path, capsys):
    facts = {"format": 2, "worker": 0, "env": 0, "phase": "construction", "cause": "exit", "summary": "gone"}
    (tmp_path / "0001.json").write_text(json.dumps(facts | {"recipe": json.dumps(recipe)}))
    assert main(["replay", "0001.json"]) == 2
    assert "--trust" in capsys.readouterr().err
    assert not (tmp_path / "ran").exists()


def test_a_spread_population_is_checked_before_any_cluster_is_asked(tmp_path, capsys):
    (tmp_path / "spread").mkdir()
    (tmp_path / "spread/spread.json").write_text('{"format": 2, "groups": ["group-0", "group-1"]}')
    (tmp_path / "spread/group-0.toml").write_text('env = "CartPole-v1"\nalgo = "planted:Algorithm"')
    (tmp_path / "spread/group-1.toml").write_text('env = "planted:Env"')
    assert main(["resume", "spread"]) == 2
    said = capsys.readouterr().err
    assert "planted:Algorithm" in said
    assert "planted:Env" in said
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("home", ["missing", "blocked"])
def test_without_a_home_to_write_in_the_temporary_folder_serves(home, tmp_path, monkeypatch):
    (tmp_path / "blocked").mkdir()
    (tmp_path / "blocked/.local").touch()  # Unlike a mode, this stops root too.
    monkeypatch.delenv("XDG_DATA_HOME")
    monkeypatch.setenv("HOME", str(tmp_path / home))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    folder = train("trust_envs:Coin")
    assert corral.evaluate(folder, 1).episodes == 1
    assert not (tmp_path / "missing").exists()
    (tmp_path / f"corral-user-{os.geteuid()}").chmod(0o777)  # Anyone could now have put a key there.
    with pytest.raises(corral.ConfigError, match="--trust"):
        corral.evaluate(folder, 1)


def test_corrals_own_classes_need_no_trust():
    with as_stranger():
        folder = train(algo=corral.PPO, ppo={}, algo_settings=SMALL["ppo"])
    assert corral.load(folder)([0.0] * 4) in (0, 1)
