"""The `corral` command, as a user types it."""

import json
import os
import pty
import subprocess
import sys
import tomllib

import pytest

import corral
from corral.devices.machine import available_memory, usable_cores


def test_train_writes_a_run_that_eval_and_tensorboard_read(cli, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    output = cli("train", "CartPole-v1", "--population", 2, "--steps", "6e3", "--ppo.clip", 0.1, 0.3).stdout
    (folder,) = (tmp_path / "runs").iterdir()
    assert f"corral eval runs/{folder.name}" in output
    assert "steps/s" in output
    assert "\x1b" not in output
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    assert [(row["step"], row["member"]) for row in rows] == [
        (s, m) for s in (2048, 4096, 6144) for m in (0, 1)
    ]
    assert [row["learning_rate"] for row in rows[::2]] == pytest.approx(
        [3e-4 * (1 - s / 6000) for s in (0, 2048, 4096)]
    )
    curve = EventAccumulator(str(folder / "tensorboard/member-1")).Reload().Scalars("return_mean")
    assert [point.value for point in curve] == pytest.approx([row["return_mean"] for row in rows[1::2]])
    assert tomllib.loads((folder / "config.toml").read_text())["ppo"]["clip"] == [0.1, 0.3]
    result = json.loads(cli("eval", folder, "--episodes", 3, "--json").stdout)
    assert (result["episodes"], result["mean_return"] > 30) == (3, True)
    cli("train", "--config", folder / "config.toml", "--out", "again")
    assert json.loads(cli("eval", "again", "--episodes", 3, "--json").stdout) == result


def test_a_terminal_gets_the_live_display(tmp_path):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "corral", "train", "CartPole-v1", "--steps", "4000", "--population", "2"]
    subprocess.run(command, stdout=theirs, cwd=tmp_path, env={**os.environ, "TERM": "xterm"}, check=True)
    shown = os.read(ours, 1 << 16).decode()
    for words in ("\x1b[", "left", "steps/s", "simulation", "learning", "member 1"):
        assert words in shown


@pytest.mark.parametrize(
    "encoded",
    [lambda text: text.encode(), lambda text: b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode()],
)
def test_flags_win_over_a_file_however_it_was_saved(cli, tmp_path, encoded):
    (tmp_path / "mine.py").write_text(
        "from toys import Counter\ndef make(**arguments): return Counter(**arguments)\n"
    )
    file = tmp_path / "réglages à moi" / "my run.toml"
    file.parent.mkdir()
    file.write_bytes(
        encoded(
            'env = "mine:make"\nsteps = 1e9\nnum-envs = 9\n[env_kwargs]\nlength = 50\n[ppo]\nclip = 0.1\nepochs = 2\n'
        )
    )
    flags = [
        "--steps",
        "1_000",
        "--num-envs",
        2,
        "--ppo.epochs",
        1,
        "--ppo.no-normalise-rewards",
        "--ppo.hidden",
        "8,8",
    ]
    flags += [
        "--env-kwargs",
        "ending=truncated",
        "--wrappers",
        "gymnasium.wrappers:ClipAction",
        "--max-episode-steps",
        6,
    ]
    cli("train", "--config", file, *flags, "--out", file.parent / "run")
    written = tomllib.loads((file.parent / "run/config.toml").read_text())
    assert (written["steps"], written["num_envs"], written["env_kwargs"]) == (
        1000,
        2,
        {"length": 50, "ending": "truncated"},
    )
    assert [written["ppo"][key] for key in ("clip", "epochs", "normalise_rewards", "hidden")] == [
        0.1,
        1,
        False,
        [8, 8],
    ]
    assert "return 6.00" in cli("eval", file.parent / "run").stdout
    assert "return 4.00" in cli("eval", file.parent / "run", "--max-episode-steps", 4).stdout


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train", "No env is given"),
        ("trian CartPole-v1", "Did you mean train"),
        ("train Cartpole-v1", "Did you mean CartPole-v1"),
        ("train maze.py", "write maze:Maze"),
        ("train CartPole-v1 --seeds 5", "give --population N"),
        ("train CartPole-v1 --populaton 2", "Did you mean --population"),
        ("train CartPole-v1 --steps 1,000", "no commas"),
        ("train CartPole-v1 --steps 2.5", "whole number"),
        ("train CartPole-v1 --ppo.gamma 1.5", "at most 1"),
        ("train CartPole-v1 --ppo.clip 0.1 0.2", "population is 1"),
        ("train CartPole-v1 --sac.tau 0.1", "Set algo to sac"),
        ("train CartPole-v1 --algo sac", "Set algo to ppo"),
        ("tune Taxi-v4 --action-mask --vector", "--vector takes random actions"),
        ("train CartPole-v1 --engine fused --device cuda:0", "Set engine to torch"),
        ("train CartPole-v1 --ppo.fragment-steps 1e10", "GB is available"),
        ("train CartPole-v1 --ppo.hidden 65000 65000 --population 99 --num-envs 1", "GB is available"),
        ("train Pendulum-v1 --algo sac --steps 1e12 --sac.replay-steps 1e12", "Replay for"),
        ("train toys:heavy_counter --num-envs 1e5", "100,000 envs would need"),
        ("train toys:talkative", "observation['mission'] is a Text"),
        ("train LunarLander-v3", "box2d"),
        ("train --config missing.toml", "No such file"),
        ("train --config typo.toml", "Did you mean ppo.learning_rate"),
        ("train --config broken.toml", "line 2, column 8). The line is 'steps =\\xa05'"),
        ("eval .", "not a run folder"),
    ],
)
def test_a_mistake_gets_its_cause_and_fix_and_leaves_nothing(words, message, cli, tmp_path):
    (tmp_path / "typo.toml").write_text('env = "CartPole-v1"\nlearning_rate = 0.1\n')
    (tmp_path / "broken.toml").write_text('env = "CartPole-v1"\nsteps =\xa05\n', encoding="utf-8")
    (tmp_path / "Box2D.py").write_text("raise ImportError")  # Whether or not it is installed.
    error = cli(*words.split(), status=2).stderr
    assert message in error
    assert "Traceback" not in error
    assert list(tmp_path.glob("runs/*")) == []


def test_a_folder_with_anything_in_it_is_never_overwritten(cli, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/notes").write_text("keep")
    for out in ("mine", "mine/notes"):
        assert "never overwritten" in cli("train", "CartPole-v1", "--out", out, status=2).stderr
    assert [(file.name, file.read_text()) for file in (tmp_path / "mine").iterdir()] == [("notes", "keep")]


def test_a_broken_simulator_fails_the_run_without_corrals_traceback(cli):
    error = cli(
        "train", "toys:failing_counter", "--env-kwargs", "fault=exception", "--max-restarts", 0, status=1
    ).stderr
    assert "the simulator gave up" in error
    assert os.path.dirname(corral.__file__) not in error  # noqa: PTH120


@pytest.mark.parametrize("words", [["scheduling:Scheduling", "--action-mask"], ["CartPole-v1", "--vector"]])
def test_tune_prints_flags_that_it_timed(cli, words):
    """The scheduling env raises on an illegal action."""
    *trials, best, _ = cli("tune", *words, "--seconds", 0.1, "--workers", 2).stdout.splitlines()
    assert len(trials) == 3
    assert best in [f"Best: --workers {line.split()[0]} --num-envs {line.split()[2]}" for line in trials]


def test_help_and_fused_training_import_no_torch(tmp_path):
    source = """
import contextlib, sys, corral.cli
for words in (["--help"], ["train", "--help"], ["train", "--help-all"]):
    with contextlib.suppress(SystemExit):
        corral.cli.main(words)
assert not {"torch", "numpy", "gymnasium"} & sys.modules.keys()

import psutil
def check(run):
    for process in [psutil.Process(), *psutil.Process().children()]:
        assert not any("libtorch" in mapped.path for mapped in process.memory_maps())
corral.train(corral.Config(env="CartPole-v1", steps=1, engine="fused"), check)
"""
    assert "--ppo.clip" in subprocess.check_output([sys.executable, "-c", source], cwd=tmp_path, text=True)


def test_workers_follow_the_affinity_mask(tmp_path):
    one_core = {"preexec_fn": lambda: os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})}
    command = [sys.executable, "-m", "corral", "train", "CartPole-v1", "--steps", "1"]
    assert "on 1 worker," in subprocess.check_output(command, cwd=tmp_path, text=True, **one_core)


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/job/step",
            "job/cpu.max": "50000 100000",
            "job/step/cpu.max": "max 100000",
            "job/memory.max": "5000",
            "job/memory.stat": "anon 1000\nfile 3000",
        },
        {
            "proc/self/cgroup": "2:cpu,cpuacct:/job\n1:memory:/job",
            "cpu,cpuacct/job/cpu.cfs_quota_us": "100000",
            "cpu,cpuacct/job/cpu.cfs_period_us": "100000",
            "memory/job/memory.limit_in_bytes": "5000",
            "memory/job/memory.stat": "total_rss 1000",
        },
    ],
)
def test_cgroup_limits_of_both_versions_are_read(files, tmp_path):
    for name, text in files.items():
        file = tmp_path / (name if name.startswith("proc") else f"sys/fs/cgroup/{name}")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text + "\n")
    assert (usable_cores(tmp_path), available_memory(tmp_path)) == (1, 4000)
