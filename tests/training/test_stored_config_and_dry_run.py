"""Starting from a run's `config.toml` or one of its snapshots, and planning a run without training it."""

import re
import tomllib

import gymnasium as gym
import pytest

import corral
from corral.cli import main

SMALL = {"steps": 16, "num_envs": 2, "backend": "inline"}
BUILT = []


def counted(**_):
    BUILT.append(1)
    return gym.make("Pendulum-v1")


def batch(num_envs):
    BUILT.append(num_envs)
    return gym.make_vec("CartPole-v1", num_envs)


def dry_run(capsys, *words):
    """Each setting's value and cause, and all that was printed."""
    assert main(["train", *map(str, words), "--dry-run"]) == 0
    text = capsys.readouterr().out
    return {
        key: (value, cause) for key, value, cause in re.findall(r"(?m)^(\S+) = (.*?) +\((.*)\)$", text)
    }, text


def stored(folder):
    return tomllib.loads((folder / "config.toml").read_text())


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    out = tmp_path_factory.mktemp("first") / "run"
    corral.train(corral.Config(env="Pendulum-v1", algo="sac", sac={"tau": 0.005}, out=out, **SMALL))
    return corral.resume(out, steps=64).folder


def test_a_dry_run_builds_one_env_shows_every_setting_and_leaves_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    BUILT.clear()
    words = ["--backend", "inline", "--memory", "gru", "--ppo.epochs", "10", "--out", "here"]
    shown, text = dry_run(capsys, f"{__name__}:counted", *words, "--env-kwargs", "api_key=hunter2hunter2")
    assert shown["ppo.epochs"] == ("10", "given")
    assert shown["ppo.minibatch"] == ("256", "for memory")
    assert shown["ppo.clip"] == ("0.2", "the usual default")
    others = ("appo.", "sac.", "a3c.", "td3.", "dqn.", "imitate.", "algo_settings", "env_kwargs")
    assert {key for key in corral.Config.fields_by_key() if not key.startswith(others)} <= shown.keys()
    assert "env_kwargs.api_key" in shown and "hunter2" not in text
    assert "fused engine" in text and len(BUILT) == 1 and not any(tmp_path.iterdir())


def test_a_dry_run_refuses_what_training_would(capsys):
    assert main(["train", "CartPole-v1", "--algo", "sac", "--backend", "inline", "--dry-run"]) == 2
    assert "SAC" in capsys.readouterr().err


def test_a_stored_config_gives_the_same_run_again(first, tmp_path):
    assert main(["train", "--config", str(first / "config.toml"), "--out", str(tmp_path / "again")]) == 0
    assert (tmp_path / "again/config.toml").read_text() == (first / "config.toml").read_text()


def test_a_stored_config_keeps_choices_and_edits_but_not_defaults(first, tmp_path, capsys):
    edited = tmp_path / "copy.toml"
    edited.write_text((first / "config.toml").read_text().replace("batch = 256", "batch = 32"))
    shown, _ = dry_run(capsys, "--config", edited, "--preset", "fast")
    assert (shown["sac.tau"], shown["sac.batch"]) == (("0.005", "given"), ("32", "given"))
    assert shown["sac.critic_atoms"] == ("48", "for the preset fast")


def test_init_takes_a_snapshots_folder(first, tmp_path):
    snapshot = next((first / "snapshots").glob("step-*"))
    config = corral.Config(env="Pendulum-v1", algo="sac", init=snapshot, out=tmp_path / "run", **SMALL)
    settings = stored(corral.train(config).folder)
    assert (settings["init"], settings["init_snapshot"]) == (str(first), snapshot.name)


def test_an_edit_of_the_stored_search_leaves_its_other_ranges_as_they_stand(tmp_path, capsys):
    run = corral.train(
        corral.Config(env="CartPole-v1", pbt=True, population=2, out=tmp_path / "run", **SMALL)
    )
    text, edited = (run.folder / "config.toml").read_text(), tmp_path / "copy.toml"

    def search_of(contents):
        edited.write_text(contents)
        shown, _ = dry_run(capsys, "--config", edited)
        return {
            key.removeprefix("search."): one[1] for key, one in shown.items() if key.startswith("search.")
        }

    names = stored(run.folder)["search"].keys()
    assert search_of(text) == dict.fromkeys(names, "the usual default")
    assert search_of(text.replace("high = 0.4", "high = 0.5")) == dict.fromkeys(names, "given")
    assert search_of(re.sub(r"(?s)\[search\.clip\].*?\n\n", "", text)).keys() == names - {"clip"}


def test_a_dry_run_warns_of_a_setting_that_has_no_effect(capsys):
    assert main(["train", "CartPole-v1", "--ppo.desired-kl", "0.5", "--backend", "inline", "--dry-run"]) == 0
    assert "ppo.desired_kl has no effect" in capsys.readouterr().err


def test_a_dry_run_builds_no_larger_batch_than_training_would():
    BUILT.clear()
    corral.dry_run(corral.Config(env=batch, backend="inline", workers=2, num_envs=8))
    assert BUILT == [4, 4]


def test_a_dry_run_refuses_a_folder_that_is_taken(first, capsys):
    assert main(["train", "CartPole-v1", "--out", str(first), "--dry-run"]) == 2
    assert "is never overwritten" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore::corral.CorralWarning")
def test_code_that_a_stored_config_could_not_name_must_be_given_again(tmp_path, capsys):
    run = corral.train(
        corral.Config(env="CartPole-v1", wrappers=[lambda env: env], out=tmp_path / "run", **SMALL)
    )
    own, copy = run.folder / "config.toml", tmp_path / "copy.toml"
    copy.write_text(own.read_text())
    own.write_text(own.read_text().partition("#")[0])  # As earlier releases wrote it.
    for file in (own, copy):
        assert main(["train", "--config", str(file), "--dry-run"]) == 2
        assert "give --wrappers" in capsys.readouterr().err
        dry_run(capsys, "--config", file, "--wrappers", "gymnasium:Wrapper")


@pytest.mark.parametrize(
    ("words", "ending"),
    [
        ("train CartPole-v1 --algo ppo --weight-decay 0.1", "Did you mean --ppo.weight-decay?"),
        ("train CartPole-v1 --algo corral:PPO --algo-settings lr=1", "See `corral train --help-all`."),
        ("resume run --algo-settings clip=1", "See `corral resume --help`."),
    ],
)
def test_an_unknown_setting_gets_no_misleading_suggestion(words, ending, capsys):
    assert main(words.split()) == 2
    assert capsys.readouterr().err.strip().endswith(ending)
