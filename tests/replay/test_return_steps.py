"""Targets over several steps: their numbers, and that they never leave an episode."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from insides import bare_trainer
from toys import Counter, failing_counter

import corral
from corral.data.tensors import to_numpy

pytestmark = pytest.mark.filterwarnings("ignore::corral.CorralWarning")


class Raises(Counter):
    """Earns 1 on its first step, 2 on its second, and so on."""

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, float(observation[0]), *rest


def sac(env, env_kwargs, own, **chosen):
    own = {"hidden": (), "batch": 500, "warm_up_steps": 10**6, **own}
    chosen = {"backend": "inline", **chosen}
    return bare_trainer(corral.Config(env=env, env_kwargs=env_kwargs, algo="sac", sac=own, **chosen))


def sampled(trainer, member=0):
    """The set of (observation, reward, continuing, next observation) in a member's batch."""
    batch = {
        name: to_numpy(table)[member, 0]
        for name, table in trainer.learner.experience.sample(range(1)).items()
    }
    reward, continuing, valid = batch["outcomes"].T
    rows = np.stack([batch["features"][:, 0], reward, continuing, batch["next_features"][:, 0]], axis=1)
    return set(map(tuple, rows[valid == 1].tolist()))


@pytest.mark.parametrize("engine", ["fused", "torch"])
def test_three_steps_give_the_numbers_worked_by_hand(engine):
    own = {"return_steps": 3, "gamma": (0.5, 1.0), "fragment_steps": 6}
    with sac(Raises, {"length": 4, "ending": "truncated"}, own, population=2, engine=engine) as trainer:
        trainer.learn(trainer.collect())
        whole_episode = {
            (0, 1 + 2 / 2 + 3 / 4, 0.25, 3),
            (1, 2 + 3 / 2 + 4 / 4, 0.25, 4),
            (2, 5, 0.5, 4),
            (3, 4, 1, 4),
        }
        running_episode = {(0, 1 + 2 / 2, 0.5, 2), (1, 2, 1, 2)}
        assert sampled(trainer) == whole_episode | running_episode
        assert {row[:3] for row in sampled(trainer, 1)} == {
            *((0, 6, 1), (1, 9, 1), (2, 7, 1), (3, 4, 1)),
            *((0, 3, 1), (1, 2, 1)),
        }
    with sac(Raises, {"length": 3}, own, population=2, engine=engine) as trainer:
        trainer.learn(trainer.collect())
        assert {row[:3] for row in sampled(trainer)} == {(0, 2.75, 0), (1, 3.5, 0), (2, 3, 0)}


@settings(max_examples=12)
@given(st.integers(1, 9), st.integers(1, 6), st.integers(1, 40), st.integers(1, 3), st.integers(2, 12))
def test_no_return_passes_a_time_limit_a_cut_or_the_newest_step(
    length, fragment_steps, capacity, envs, steps
):
    own = {"fragment_steps": fragment_steps, "replay_steps": capacity, "return_steps": steps, "gamma": 0.5}
    with sac(Counter, {"length": length, "ending": "truncated"}, own, num_envs=envs) as trainer:
        for number in range(10):
            if number == 6:
                trainer.learner.forget_episodes()
            trainer.learn(trainer.collect())
            for before, reward, continuing, after in sampled(trainer):
                taken = after - before
                assert 1 <= taken <= steps
                assert (reward, continuing) == (2 - 0.5 ** (taken - 1), 0.5 ** (taken - 1))


def test_no_return_passes_a_crash(tmp_path):
    failure = {"length": 100, "fault": "exception", "at": 4, "marker": str(tmp_path / "failed")}
    own = {"return_steps": 20, "gamma": 1.0, "fragment_steps": 12}
    with sac(failing_counter, failure, own) as trainer:
        trainer.learn(trainer.collect())
        assert len(trainer.source.pool.incidents) == 1
        rows = sampled(trainer)
    assert len({after for *_, after in rows}) == 2
    assert all(reward == after - before for before, reward, _, after in rows)
