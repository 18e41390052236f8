"""However a run ends, it saves what it can, says why, and touches only its own folder."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from stored_envs import last_event, small, steps_saved

import corral
from corral.cli import main

VARIABLES = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[1])}


def at_step(step, action):
    return lambda run: action() if run.step == step else None


@pytest.fixture
def set_handler():
    previous = {}
    yield lambda number, handler: previous.setdefault(number, signal.signal(number, handler))
    for number, handler in previous.items():
        signal.signal(number, handler)


@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU"])
def test_a_signal_that_comes_twice_saves_and_is_logged(name, set_handler, tmp_path):
    number = getattr(signal, name)
    set_handler(number, signal.SIG_DFL)
    with pytest.raises(KeyboardInterrupt):
        corral.train(small(tmp_path), at_step(32, lambda: [signal.raise_signal(number) for _ in range(2)]))
    assert steps_saved(tmp_path)[-1] == 32
    assert last_event(tmp_path).items() >= {"event": "stop", "cause": name, "saved": True}.items()
    assert signal.getsignal(number) is signal.SIG_DFL


def test_signals_that_the_program_ignores_or_handles_stay_its_own(set_handler, tmp_path):
    heard = []
    set_handler(signal.SIGHUP, signal.SIG_IGN)
    set_handler(signal.SIGUSR1, lambda number, _: heard.append(number))
    both = at_step(32, lambda: [signal.raise_signal(number) for number in (signal.SIGHUP, signal.SIGUSR1)])
    assert corral.train(small(tmp_path), both).step == 64
    assert heard == [signal.SIGUSR1]


@pytest.mark.parametrize("step", [0, 32])
def test_a_callback_that_exits_saves_and_is_logged(step, tmp_path):
    with pytest.raises(SystemExit):
        corral.train(small(tmp_path), at_step(step, sys.exit))
    assert steps_saved(tmp_path)[-1] == step
    assert last_event(tmp_path).items() >= {"event": "stop", "cause": "SystemExit", "step": step}.items()


@pytest.mark.parametrize("redirection", [">/dev/full 2>&1", ">&- 2>&-"])
def test_lost_output_loses_nothing_else(redirection, tmp_path):
    script = "import corral, stored_envs; corral.train(stored_envs.small('a', max_episode_steps=None), print)"
    commands = {
        f'-c "{script}"': 0,
        "-m corral resume a --steps 80": 0,
        "-m corral eval a": 1,
    }
    for command, status in commands.items():
        line = f"{sys.executable} {command} {redirection}"
        assert subprocess.run(line, shell=True, cwd=tmp_path, env=VARIABLES).returncode == status
    assert steps_saved(tmp_path / "a")[-1] == 80


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize("is_deleted", [False, True])
def test_a_run_never_touches_the_next_one_at_its_path(is_deleted, tmp_path):
    path = tmp_path / "run"
    successor = {}

    def replace():
        if is_deleted:
            shutil.rmtree(path)
        else:
            path.rename(tmp_path / "moved")
        corral.train(small(path, steps=16))
        successor.update(contents(path))

    config = small(path, epoch_steps=16)
    if is_deleted:
        with pytest.raises(corral.SnapshotError, match="was deleted"):
            corral.train(config, at_step(16, replace))
    else:
        assert corral.train(config, at_step(16, replace)).folder == tmp_path / "moved"
        assert steps_saved(tmp_path / "moved") == [48, 64]
    assert contents(path) == successor != {}


def test_the_last_sound_snapshot_of_a_diverged_member_stays(tmp_path):
    sizes = {"hidden": (4,), "batch": 4, "fragment_steps": 8, "replay_steps": 16}
    sac = {**sizes, "warm_up_steps": 48, "critic_learning_rate": [1e-3, 1e30]}
    with pytest.warns(corral.CorralWarning, match="Member 1 diverged"):
        corral.train(small(tmp_path, algo="sac", ppo={}, sac=sac, population=2, steps=160, epoch_steps=16))
    sound, *newest = steps_saved(tmp_path)
    assert newest == [144, 160]
    assert sound > 0
    assert corral.evaluate(tmp_path, 1, member=1, snapshot=sound).mean_return == 4
    assert corral.resume(tmp_path, snapshot=sound).step == 160


def test_resuming_a_diverged_run_points_to_the_sound_snapshot(tmp_path):
    sac = {"hidden": (4,), "batch": 4, "warm_up_steps": 48, "fragment_steps": 8, "critic_learning_rate": 1e30}
    with pytest.raises(corral.CorralError, match="is sound is step-"):
        corral.train(small(tmp_path, algo="sac", ppo={}, sac=sac, steps=160, epoch_steps=16, log_steps=999))
    with pytest.raises(corral.SnapshotError, match=f"--snapshot {steps_saved(tmp_path)[0]}"):
        corral.resume(tmp_path)


def test_a_crash_at_the_start_keeps_its_explanation_and_frees_the_folder(tmp_path):
    with pytest.raises(corral.SimulatorError):
        corral.train(small(tmp_path, env="stored_envs:never_built", backend="process", workers=1))
    assert (tmp_path / "incidents/0001.json").is_file()
    assert corral.train(small(tmp_path)).step == 64
    assert "no licence server" in (tmp_path / "failed-start-1/logs/worker-0.log").read_text()
    with pytest.raises(corral.ConfigError, match="never overwritten"):
        corral.train(small(tmp_path, seed=1))


def test_a_start_that_cannot_write_leaves_nothing(tmp_path):
    script = """
import resource, corral, stored_envs
resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
corral.train(stored_envs.small("run"))
"""
    done = subprocess.run(
        [sys.executable, "-B", "-c", script], cwd=tmp_path, env=VARIABLES, capture_output=True
    )
    assert b"Cannot write" in done.stderr
    assert list(tmp_path.iterdir()) == []


def test_what_was_assumed_is_printed_stored_and_reported(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("corral.planning.explain.assumptions", lambda *_: {"weather": "It is <dry>."})
    assert corral.train(small(tmp_path)).assumed["weather"] == "It is <dry>."
    assert json.loads((tmp_path / "run.json").read_text())["assumed"]["weather"] == "It is <dry>."
    assert main(["resume", str(tmp_path), "--steps", "80"]) == main(["report", str(tmp_path)]) == 0
    assert "weather: It is <dry>." in capsys.readouterr().out
    assert "It is &lt;dry&gt;." in (tmp_path / "report.html").read_text()
