"""A stopped run goes on as if it had not stopped, or says that it cannot."""

import json
import random
import shutil
import signal
import subprocess
import sys
import time
import tomllib
import warnings

import numpy as np
import pytest
from insides import bare_trainer
from needs import need_module
from pbt_envs import stopped
from toys import Counter

import corral
from corral.runs.folder import RunFolder

PPO = {"num_envs": 3, "steps": 1200, "ppo": {"fragment_steps": 20, "epochs": 2}}
SAC = {
    "algo": "sac",
    "num_envs": 2,
    "steps": 640,
    "sac": {"hidden": (16,), "batch": 16, "warm_up_steps": 64, "replay_steps": 200},
}
APPO = {"algo": "appo", "num_envs": 3, "steps": 1200, "appo": {"fragment_steps": 20}}
MEMORY = {**PPO, "ppo": PPO["ppo"] | {"sequence_steps": 10}, "memory": "gru"}
MEMORY |= {"backend": "inline", "device": "cpu", "threads": 1, "workers": 1}


def newest(folder):
    return RunFolder.open(folder).snapshots.open()


def rows(folder):
    timings = ("time", "steps_per_s", "simulation_share", "learning_share")
    lines = (folder / "metrics.jsonl").read_text().splitlines()
    return [{key: value for key, value in json.loads(line).items() if key not in timings} for line in lines]


@pytest.mark.filterwarnings("error::corral.CorralWarning")
@pytest.mark.parametrize(
    "own",
    [
        PPO,
        SAC,
        APPO,
        {**PPO, "python": sys.executable},
        MEMORY,
        {**MEMORY, "engine": "torch"},
    ],
    ids=["ppo", "sac", "appo", "hosts", "memory", "torch"],
)
def test_a_stopped_run_equals_an_unbroken_one_bit_for_bit(own, tmp_path):
    need_module("mujoco")
    settings = {
        "env": "Hopper-v5",
        "max_episode_steps": 45,
        "population": 2,
        "log_steps": 1,
        "epoch_steps": 100,
        "workers": 2,
        **own,
    }
    corral.train(corral.Config(out=tmp_path / "unbroken", **settings))
    stopped(corral.Config(out=tmp_path / "stopped", **settings), own["steps"] // 2)
    assert newest(tmp_path / "stopped").step == own["steps"] // 2
    moved = shutil.move(tmp_path / "stopped", tmp_path / "déplacé ici")
    corral.resume(moved, workers=1)
    for group in ("learner", "scores", "weights"):
        np.testing.assert_equal(newest(moved).groups[group], newest(tmp_path / "unbroken").groups[group])
    assert rows(moved) == rows(tmp_path / "unbroken")


class Forgetful(Counter):
    """Its episodes depend on more than their seeds and actions."""

    def reset(self, **arguments):
        super().reset(**arguments)
        self.observation[0] = time.time_ns() % 1000 * 1000
        self.length = self.observation[0] + 7
        return self.observation, {}


@pytest.mark.parametrize(
    "own", [PPO, SAC, {"algo": "a3c", "steps": 1200, "num_envs": 2}], ids=["ppo", "sac", "a3c"]
)
def test_episodes_that_cannot_be_played_again_are_started_anew_with_one_warning(own, tmp_path):
    from corral.training.saving import Saver

    raw = {"sac": SAC["sac"] | {"normalise_observations": False}} if own is SAC else {}
    config = corral.Config(
        env=Forgetful, max_episode_steps=99, backend="inline", log_steps=1, out=tmp_path, **own | raw
    )
    stopped(config, own["steps"] // 2)
    store = RunFolder.open(tmp_path).snapshots
    with bare_trainer(config) as trainer:
        with pytest.warns(corral.CorralWarning, match="new episodes") as caught:
            Saver(store, trainer, store.open("last"))
        assert len(caught) == 1
        trainer.learn(trainer.collect())
        assert (
            np.nanmin(trainer.population.scores.state["recent.length"])
            == np.nanmax(trainer.population.scores.state["recent.length"])
            == 7
        )
        if own is SAC:
            batch = trainer.learner.experience.sample(range(200))
            assert (batch["next_features"] - batch["features"] == 1)[batch["outcomes"][..., 1] == 1].all()


@pytest.mark.parametrize("own", [PPO, SAC], ids=["ppo", "sac"])
def test_a_snapshot_moves_between_engines_and_further_steps_stretch_the_schedule(own, tmp_path):
    corral.train(
        corral.Config(
            env="Pendulum-v1",
            engine="torch",
            device="cpu",
            backend="inline",
            log_steps=1,
            out=tmp_path,
            **own,
        )
    )
    shutil.copytree(tmp_path, copy := tmp_path / "copy")
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert corral.resume(tmp_path, steps=own["steps"] + 120, engine="fused").engine == "fused"
        corral.resume(copy, steps=own["steps"] + 120)
    assert ["stretched" in str(one.message) for one in caught if one.category is corral.CorralWarning] == [
        True
    ] * 2 * (own is PPO)
    np.testing.assert_allclose(
        *(newest(one).groups["learner"]["parameters"] for one in (tmp_path, copy)), atol=2e-4
    )
    assert tomllib.loads((tmp_path / "config.toml").read_text())["steps"] == own["steps"] + 120
    if own is PPO:
        assert rows(tmp_path)[-1]["learning_rate"] == pytest.approx(3e-4 * 60 / 1320)


@pytest.mark.gpu
@pytest.mark.parametrize("own", [PPO, SAC], ids=["ppo", "sac"])
def test_a_snapshot_from_a_gpu_resumes_without_one(own, cli, tmp_path):
    corral.train(corral.Config(env="Pendulum-v1", device="cuda:0", out=tmp_path / "run", **own))
    cli("resume", "run", "--steps", 2000, "--device", "cpu", variables={"CUDA_VISIBLE_DEVICES": ""})
    assert newest(tmp_path / "run").step >= 2000


def test_a_run_that_resumed_inexactly_resumes_again(tmp_path):
    corral.train(corral.Config(env=Forgetful, max_episode_steps=99, backend="inline", out=tmp_path, **SAC))
    for steps in (700, 760):
        with pytest.warns(corral.CorralWarning, match="new episodes") as caught:
            assert corral.resume(tmp_path, steps=steps).step >= steps
        assert sum("new episodes" in str(one.message) for one in caught) == 1


def test_a_callback_that_raises_stops_the_run_with_a_snapshot(tmp_path):
    with pytest.raises(ZeroDivisionError):
        corral.train(
            corral.Config(env="CartPole-v1", backend="inline", out=tmp_path),
            lambda run: 1 / (4096 - run.step),
        )
    assert newest(tmp_path).step == 4096


def test_resuming_from_an_earlier_snapshot_trims_the_logs_and_sets_later_ones_aside(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    corral.train(
        corral.Config(
            env="Pendulum-v1",
            backend="inline",
            log_steps=1,
            epoch_steps=300,
            snapshot_mode="all",
            out=tmp_path,
            **PPO,
        )
    )
    before = rows(tmp_path)
    corral.resume(tmp_path, snapshot=600)
    assert rows(tmp_path) == before
    assert {"step-900", "step-1200"} <= {path.name for path in tmp_path.glob("snapshots/abandoned-*/*")}
    points = EventAccumulator(str(tmp_path / "tensorboard/member-0")).Reload().Scalars("entropy")
    assert [point.step for point in points] == list(range(60, 1201, 60))
    events = [json.loads(line)["event"] for line in (tmp_path / "events.jsonl").read_text().splitlines()]
    assert events == ["start", "resume", "finish"]


def test_what_cannot_be_resumed_is_explained(cli, tmp_path):
    corral.train(
        corral.Config(
            env=lambda: Counter(), max_episode_steps=9, backend="inline", out=tmp_path / "run", **PPO
        )
    )
    assert "from Python" in cli("resume", "run", status=2).stderr
    for mistake, words in [
        ({"seed": 1}, "cannot change seed"),
        ({"wrappers": ["gymnasium.wrappers:ClipAction"]}, "cannot change wrappers"),
        ({"snapshot": "elsewhere/step-1200"}, "no snapshot"),
        ({"steps": 5}, "larger steps"),
        ({"snapshot": 7}, "step-1200"),
        ({"env": "CartPole-v1", "steps": 2000}, "observation_space"),
    ]:
        with pytest.raises(corral.ConfigError, match=words), warnings.catch_warnings(action="ignore"):
            corral.resume(tmp_path / "run", **{"env": Counter, **mistake})
    with pytest.warns(corral.CorralWarning, match="already at step 1,200"):
        assert corral.resume(tmp_path / "run", env=Counter).step == 1200


def started(folder, *words):
    """A `corral` command, once it is training."""
    process = subprocess.Popen(
        [sys.executable, "-m", "corral", *map(str, words)],
        cwd=folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    assert "Training" in process.stdout.readline(), process.communicate()[1]
    return process


ENDLESS_SAC = [
    "train",
    "Pendulum-v1",
    "--algo",
    "sac",
    "--steps",
    1e9,
    "--sac.hidden",
    8,
    "--sac.batch",
    8,
    "--sac.warm-up-steps",
    0,
]
ENDLESS_SAC += ["--sac.replay-steps", 500, "--log-steps", 32, "--out", "run"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_a_second_process_is_refused(number, cli, tmp_path):
    process = started(tmp_path, *ENDLESS_SAC)
    assert "in use" in cli("resume", "run", status=2).stderr
    process.send_signal(number)
    error = process.communicate(timeout=20)[1]
    assert (process.returncode, "Traceback" in error, "corral resume" in error) == (128 + number, False, True)
    assert newest(tmp_path / "run").step == rows(tmp_path / "run")[-1]["step"] > 0


def test_a_second_interrupt_leaves_without_saving(tmp_path):
    def twice(run):
        for _ in range(2 * (run.step > 0)):
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        corral.train(corral.Config(env="CartPole-v1", backend="inline", out=tmp_path), twice)
    assert newest(tmp_path).step == 0


@pytest.mark.parametrize("kills", [5, pytest.param(50, marks=pytest.mark.heavy)])
def test_every_resume_after_a_kill_succeeds_and_steps_only_rise(kills, tmp_path):
    generator, process = random.Random(0), started(tmp_path, *ENDLESS_SAC, "--epoch-steps", 32)
    for kill in range(kills):
        time.sleep(generator.uniform(0, 0.4))
        while kill % 2 == 0 and not list(tmp_path.glob("run/snapshots/.*.partial")):
            assert process.poll() is None  # Every other kill waits for a write.
        process.kill()
        assert process.communicate()[1] == ""
        process = started(tmp_path, "resume", "run")
    process.terminate()
    assert "warning" not in process.communicate()[1]
    steps = [row["step"] for row in rows(tmp_path / "run")]
    assert steps == list(range(32, newest(tmp_path / "run").step + 1, 32)) != []
