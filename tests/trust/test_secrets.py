"""A key among an env's arguments is in nothing that Corral writes or shows, and its owner's run goes on."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from trust_envs import KEY, PASSWORD

import corral
from corral.cli import main

pytestmark = pytest.mark.filterwarnings("ignore::corral.CorralWarning")
SMALL = {"steps": 16, "num_envs": 1, "backend": "inline", "ppo": {"fragment_steps": 16, "hidden": [4]}}
FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("corral.terminal.hidden", {})  # Each test is as a new process.


def holders(folder, *secrets):
    files = [file for file in Path(folder).rglob("*") if file.is_file()]
    return [file.name for file in files if any(str(one).encode() in file.read_bytes() for one in secrets)]


def test_a_key_is_in_no_file_or_message_and_the_owner_goes_on(tmp_path, capsys):
    (tmp_path / "outage").touch()
    settings = SMALL | {"backend": "process", "workers": 1, "eval_steps": 16, "best_by": "eval_return_mean"}
    config = corral.Config(
        env="trust_envs:Rented",
        env_kwargs={"api_key": KEY, "outage": "outage"},
        eval_env_kwargs={"token": "for-eval-4471"},
        out="run",
        **settings,
    )
    with pytest.warns(corral.CorralWarning, match="was refused") as said, corral.Training(config) as training:
        training.call("set_password", PASSWORD)
        list(training)
    assert main(["report", "run"]) == 0
    assert holders("run", "connecting with", "was refused")
    assert holders("run", KEY, PASSWORD, "for-eval-4471") == []
    assert KEY not in "".join(str(one.message) for one in said)

    moved = (tmp_path / "run").rename("moved")
    assert main(["replay", shutil.copy(moved / "incidents/0001.json", "sent.json")]) == 0
    assert corral.resume(moved, steps=32, backend="inline").step == 32
    assert holders(moved, KEY, PASSWORD) == []
    assert not [file for file in Path(os.environ["XDG_DATA_HOME"]).rglob("*") if file.stat().st_mode & 0o077]


SECRET_ARGUMENTS = [
    ({"password": "hunter"}, "hunter"),
    ({"db_password": 48151623}, 48151623),
    ({"apiKey": b"bytes-of-a-key"}, "bytes-of-a-key"),
    ({"openai_key": "a1b2c3d4e5"}, "a1b2c3d4e5"),
    ({"key": "correct-horse-battery"}, "correct-horse-battery"),
    ({"client": ({"HF_TOKEN": "tok.en-value"},)}, "tok.en-value"),
    ({"auth": ("anna", "letmein")}, "letmein"),
    ({"headers": {"X-Api-Key": "plainword"}}, "plainword"),
    ({"headers": ["Authorization: Bearer abcdefghijklmnop"]}, "abcdefghijklmnop"),
    ({"url": "postgres://anna:p%40ssword@localhost/db"}, "p%40ssword"),
    ({"url": "https://localhost/v1?size=3&access_token=queryvalue"}, "queryvalue"),
    ({"url": "https://localhost/hooks/B7fQ2mX9kL4vR8tZ1nW6cY3d"}, "B7fQ2mX9kL4vR8tZ1nW6cY3d"),
    ({"odbc": "Server=localhost;Pwd=semicolon;Timeout=3"}, "semicolon"),
    ({"flags": ["--fast", "--secret", "afterflag"]}, "afterflag"),
    ({"unnamed": "sk-proj-abcdefghijklmnopqrst"}, "abcdefghijklmnopqrst"),
    ({"unnamed": "9f86d081884c7d659a2feaa0c55ad015"}, "9f86d081884c7d659a2feaa0c55ad015"),
]
built_with = []


def recording(**arguments):
    from trust_envs import Coin

    built_with.append(arguments)
    return Coin()


@pytest.mark.parametrize("setting", ["env_kwargs", "member_env_kwargs", "eval_env_kwargs"])
def test_each_form_of_secret_is_left_out_and_comes_back_exactly(setting):
    arguments = {f"part{number}": own for number, (own, _) in enumerate(SECRET_ARGUMENTS)}
    given = [arguments] if setting == "member_env_kwargs" else arguments
    corral.train(corral.Config(env=recording, out="run", **{setting: given}, **SMALL))
    assert [secret for _, secret in SECRET_ARGUMENTS if holders("run", secret)] == []
    built_with.clear()
    corral.evaluate("run", 1)
    assert built_with[0] == arguments


def test_ordinary_arguments_stay_readable():
    arguments = {
        "obs_key": "robot0_eye_in_hand_image",
        "keys": ["position", "velocity"],
        "key": "observation",
        "max_tokens": 4096,
        "token": "X",
        "tokenizer": "bert-base-uncased",
        "task": "Isaac-Velocity-Rough-Unitree-Go2-v0",
        "checkpoint": "models/9f86d081884c7d659a2feaa0c55ad015/last.pt",
        "url": "http://localhost:8000/v1?size=3",
        "run": "HalfCheetah_2024-06-01_12-30-45_seed3",
    }
    corral.train(corral.Config(env="trust_envs:Coin", env_kwargs=arguments, out="run", **SMALL))
    assert tomllib.loads(Path("run/config.toml").read_text())["env_kwargs"] == arguments


def test_a_flag_reads_pythons_values_too():
    typed = ["limit=None", "size=(2, 3)", "costs={'step': 1}", 'word="None"', "note=(open"]
    small = ["--steps", "16", "--num-envs", "1", "--backend", "inline", "--ppo.fragment-steps", "16"]
    assert main(["train", f"{__name__}:recording", *small, "--env-kwargs", *typed]) == 0
    assert built_with[-1] == {
        "limit": None,
        "size": (2, 3),
        "costs": {"step": 1},
        "word": "None",
        "note": "(open",
    }


def test_another_user_gives_their_own_key(monkeypatch, tmp_path, capsys):
    corral.train(corral.Config(env="trust_envs:Rented", env_kwargs={"api_key": KEY}, out="run", **SMALL))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "other"))
    monkeypatch.setenv("RENTED_KEY", "their-own-key")
    assert main(["resume", "run", "--steps", "32", "--trust"]) == 2
    assert "--env-kwargs api_key=..." in capsys.readouterr().err
    assert main(["resume", "run", "--steps", "32", "--trust", "--env-kwargs", "api_key=their-own-key"]) == 0
    assert main(["eval", "run"]) == 0


def test_the_report_of_an_older_folder_shows_none_of_its_keys(tmp_path):
    folder = shutil.copytree(FIXTURES / "format-2/ppo", tmp_path / "run")
    text = (folder / "config.toml").read_text()
    text = text.replace("[env_kwargs]\n", '[env_kwargs]\npassword = "quo\\"ted secret"\n')
    (folder / "config.toml").write_text(text)
    for name, changes in {
        "run.json": {"trained_with": text},
        "incidents/0001.json": {"output": 'quo"ted secret'},
    }.items():
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | changes))
    assert main(["report", "run"]) == 0
    assert "password" in (folder / "report.html").read_text()
    assert "ted secret" not in (folder / "report.html").read_text()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a process change what ps shows")
def test_a_key_that_was_typed_leaves_the_command_line(tmp_path):
    (tmp_path / "peeking.py").write_text(
        "import pathlib, sys\n"
        "pathlib.Path('seen').write_bytes(pathlib.Path('/proc/self/cmdline').read_bytes())\n"
        "sys.exit()\n"
    )
    words = ["train", "CartPole-v1", "--algo", "peeking:Stop", "--env-kwargs", "size=3", f"api_key={KEY}"]
    subprocess.run([sys.executable, "-m", "corral", *words], check=True)
    assert (tmp_path / "seen").read_bytes().split(b"\0")[-3:-1] == [b"size=3", b"api_key=" + b"*" * len(KEY)]
