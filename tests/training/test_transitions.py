"""What reaches the learner: only real transitions, whatever ends an episode and whatever crashes."""

import contextlib
import json
import os
import random
import signal
import sys

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from insides import bare_trainer
from toys import Counter, MatchTheCue, failing_counter

import corral

pytestmark = pytest.mark.filterwarnings("ignore::corral.CorralWarning")
WHERE = {"actors": {}, "hosts": {"python": sys.executable}}
where_the_policy_runs = pytest.mark.parametrize("where", WHERE)


def transitions(fragment):
    seen, final = fragment.observations[0][..., 0], fragment.final_observations[0][..., 0]
    successors = np.where(fragment.ended, final, seen[..., 1:])
    return list(
        zip(seen[..., :-1][fragment.valid].tolist(), successors[fragment.valid].tolist(), strict=True)
    )


@pytest.fixture(autouse=True)
def toys_for_another_python(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))


@where_the_policy_runs
def test_an_episodes_successor_is_its_final_observation_and_the_policy_sees_the_reset(where):
    with bare_trainer(
        corral.Config(env=Counter, num_envs=1, ppo={"fragment_steps": 7}, **WHERE[where])
    ) as trainer:
        fragment = trainer.collect()
        assert fragment.observations[0].ravel().tolist() == [0, 1, 2, 0, 1, 2, 0, 1]
        assert transitions(fragment) == [(0, 1), (1, 2), (2, 3)] * 2 + [(0, 1)]
        trainer.learn(fragment)
        assert transitions(trainer.collect())[:3] == [(1, 2), (2, 3), (0, 1)]
        assert (trainer.step, trainer.population.returns().tolist()) == (7, [3])


@settings(max_examples=30)
@given(
    st.integers(1, 9),
    st.integers(1, 6),
    st.integers(1, 40),
    st.integers(1, 3),
    st.sampled_from(["truncated", "terminated"]),
)
def test_replay_holds_only_true_transitions_however_it_wraps(length, fragment_steps, capacity, envs, ending):
    own = {"fragment_steps": fragment_steps, "replay_steps": capacity, "hidden": (), "batch": 500}
    env_kwargs = {"length": length, "ending": ending}
    config = corral.Config(
        env=Counter, env_kwargs=env_kwargs, algo="sac", backend="inline", num_envs=envs, population=2, sac=own
    )
    with bare_trainer(config) as trainer:
        for _ in range(12):
            trainer.learn(trainer.collect())
            batch = trainer.learner.experience.sample(range(1))
            reward, continuing, valid = batch["outcomes"].reshape(-1, 3).T
            before, after = batch["features"].ravel(), batch["next_features"].ravel()
            assert valid.any()
            assert (reward == valid).all()
            assert (after == before + 1)[(valid * continuing) == 1].all()
            assert ((before == length - 1) & (ending == "terminated") == (continuing == 0))[valid == 1].all()


@where_the_policy_runs
@pytest.mark.parametrize(
    ("fault", "phase", "at"), [("abort", "step", 8), ("hang", "reset", 3), ("exception", "step", 11)]
)
def test_no_transition_spans_a_crash_and_the_cut_episode_counts_as_a_failure(
    where, fault, phase, at, tmp_path
):
    failure = {"length": 5, "fault": fault, "phase": phase, "at": at, "marker": str(tmp_path / "failed")}
    settings = {
        "num_envs": 2,
        "workers": 2,
        "step_timeout_s": 2,
        "ppo": {"fragment_steps": 10},
        **WHERE[where],
    }
    with bare_trainer(corral.Config(env=failing_counter, env_kwargs=failure, **settings)) as trainer:
        pairs = []
        for _ in range(3):
            fragment = trainer.collect()
            pairs += transitions(fragment)
            assert not (fragment.terminated & ~fragment.valid).any()
            trainer.learn(fragment)
        assert [incident.phase for incident in trainer.source.pool.incidents] == [phase]
    assert len(pairs) == 59
    assert all(after == before + 1 for before, after in pairs)
    columns = trainer.population.scores.columns()
    whole, earned_until_crash = columns["episodes"][0], {8: 2, 3: 4, 11: 0}[at]
    assert columns["failed_episodes"].tolist() == [1]
    assert columns["return_mean"][0] == pytest.approx((5 * whole + earned_until_crash) / (whole + 1))


def test_a_crash_loop_stops_the_run_with_a_snapshot_and_its_incidents(tmp_path):
    failure = {"fault": "abort", "at": 200}
    config = corral.Config(env=failing_counter, env_kwargs=failure, num_envs=1, max_restarts=2, out=tmp_path)
    with pytest.raises(corral.SimulatorError, match=r"(?s)SIGABRT.*2 restarts"):
        corral.train(config)
    incidents = [json.loads(file.read_text()) for file in sorted((tmp_path / "incidents").iterdir())]
    assert [(one["signal"], one["env"], one["phase"]) for one in incidents] == [("SIGABRT", 0, "step")] * 3
    assert "native last words" in (tmp_path / "logs/worker-0.log").read_text()
    assert corral.load(tmp_path)([0.0]).shape == (1,)


@pytest.mark.parametrize(
    ("position", "value", "words"),
    [
        (0, np.zeros(2), "observation has shape (2,)"),
        (1, None, "reward is None"),
    ],
)
def test_a_bad_value_names_its_env_and_never_reaches_the_weights(position, value, words):
    class Spoiling(Counter):
        built = 0

        def __init__(self):
            super().__init__(length=1000)
            self.spoils, Spoiling.built = Spoiling.built == 2, Spoiling.built + 1

        def step(self, action):
            result = list(super().step(action))
            result[position] = value if self.spoils and self.observation[0] == 50 else result[position]
            return result

    with bare_trainer(corral.Config(env=Spoiling, num_envs=4, backend="inline")) as trainer:
        trainer.learn(trainer.collect())
        (incident,) = trainer.source.pool.incidents
        assert (incident.env, words in incident.summary) == (2, True)
        assert all(np.isfinite(array).all() for array in trainer.learner.state.values())


def test_training_reaches_the_optimum_while_workers_are_killed_at_random(tmp_path):
    import threading

    generator, timers = random.Random(0), []

    def kill_a_worker():
        with contextlib.suppress(psutil.NoSuchProcess, IndexError):  # A worker is being replaced.
            workers = [one for one in psutil.Process().children() if "start.py" in " ".join(one.cmdline())]
            generator.choice(workers).send_signal(signal.SIGKILL)

    def sometimes_kill(run):
        if 0 < run.step < run.steps / 2:
            timers.append(threading.Timer(generator.uniform(0, 0.02), kill_a_worker))
            timers[-1].start()

    config = corral.Config(
        env=MatchTheCue, steps=30_000, workers=2, max_restarts=99, out=tmp_path, ppo={"gamma": 0.5}
    )
    run = corral.train(config, sometimes_kill)
    assert run.restarts >= 4
    assert run.returns[0] > 3.8
    assert corral.evaluate(run.folder, 20).mean_return == 4
