"""Hindsight: which goals a step gets, what it earns under them, and what is refused."""

import os
import sys

import gymnasium
import numpy as np
import pytest
from goal_envs import Line, LineToTheGoal
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from insides import bare_trainer, trainer_in
from needs import need_module
from short_runs import started
from toys import Counter

import corral
from corral.data.tensors import to_numpy
from corral.host.goals import goal_functions as goals
from corral.policy.normaliser import VALUE_LIMIT, reward_scale

pytestmark = pytest.mark.filterwarnings("error::corral.CorralWarning", "ignore:.*inside its warm-up")


def config(env=LineToTheGoal, own=(), **chosen):
    usual = {
        "hidden": (),
        "batch": 400,
        "warm_up_steps": 10**6,
        "gamma": 0.5,
        "normalise_observations": False,
    }
    chosen = {"backend": "inline", "hindsight": True, "hindsight_share": 1.0, **chosen}
    return corral.Config(env=env, algo="sac", sac=usual | dict(own), **chosen)


def samples(trainer, member=0):
    """Rows of (position, goal, reward, continuing, next position). After a termination the last is -1."""
    batch = {
        name: to_numpy(table)[member, 0]
        for name, table in trainer.learner.experience.sample(range(1)).items()
    }
    reward, continuing, valid = batch["outcomes"].T
    position, goal = batch["features"].T
    following, next_goal = batch["next_features"].T
    assert (goal == next_goal)[valid == 1].all()
    return np.stack([position, goal, reward, continuing, np.where(continuing, following, -1)], axis=1)[
        valid == 1
    ]


def distinct_after_a_fragment(settings, member=0):
    with bare_trainer(settings) as trainer:
        trainer.learn(trainer.collect())
        return set(map(tuple, samples(trainer, member).tolist()))


@pytest.mark.parametrize("engine", ["fused", "torch"])
def test_relabelled_targets_are_those_worked_by_hand(engine):
    assert distinct_after_a_fragment(config(own={"fragment_steps": 4}, engine=engine)) == {
        *((0, 1, 0, 0, -1), (0, 2, -1, 1, 1), (0, 3, -2, 1, 1)),
        *((1, 2, 0, 0, -1), (1, 3, -1, 1, 2)),
        (2, 3, 0, 0, -1),
        (100, 101, 0, 0, -1),
    }
    two_steps = config(own={"fragment_steps": 3, "return_steps": 2}, engine=engine)
    assert distinct_after_a_fragment(two_steps) == {
        *((0, 1, 0, 0, -1), (0, 2, -1 + 0 / 2, 0, -1), (0, 3, -2 - 1 / 2, 0.5, 2)),
        *((1, 2, 0, 0, -1), (1, 3, -1 + 0 / 2, 0, -1)),
        (2, 3, 0, 0, -1),
    }


def test_without_compute_terminated_only_real_terminations_count_and_the_run_says_so():
    ending = config(Line, {"fragment_steps": 2}, env_kwargs={"length": 2, "ending": "terminated"})
    with pytest.warns(corral.CorralWarning, match="has no compute_terminated"):
        assert distinct_after_a_fragment(ending) == {(0, 1, 0, 1, 1), (0, 2, -1, 1, 1), (1, 2, 0, 0, -1)}


def test_the_share_keeps_its_real_goal_and_later_steps_are_equally_likely():
    own = {"fragment_steps": 4, "batch": 40_000}
    with bare_trainer(config(own=own, env_kwargs={"length": 4}, hindsight_share=0.8)) as trainer:
        trainer.learn(trainer.collect())
        rows = samples(trainer)
    first_steps = rows[rows[:, 0] == 0]
    values, counts = np.unique(first_steps[:, 1], return_counts=True)
    assert values.tolist() == [-1, 1, 2, 3, 4]
    np.testing.assert_allclose(counts / len(first_steps), 0.2, atol=0.02)
    assert (first_steps[first_steps[:, 1] == -1, 2:] == (2, 1, 1)).all()


@settings(max_examples=12)
@given(st.integers(1, 30), st.integers(1, 6), st.integers(1, 40), st.integers(1, 3), st.integers(1, 3))
def test_a_goal_comes_from_later_in_the_same_episode_however_replay_wraps(
    length, fragment, capacity, envs, steps
):
    own = {"fragment_steps": fragment, "replay_steps": capacity, "return_steps": steps, "batch": 100}
    with bare_trainer(config(own=own, env_kwargs={"length": length}, num_envs=envs, population=2)) as trainer:
        for number in range(10):
            trainer.rollouts._must_restart = number == 6
            trainer.learn(trainer.collect())
            position, goal, reward, *_ = samples(trainer, member=1).T
            assert ((position < goal) & (position // 100 == goal // 100)).all()
            expected = sum(0.5**step * np.minimum(position + step + 1 - goal, 0) for step in range(steps))
            assert (reward == expected).all()


@pytest.mark.parametrize(("crash", "where"), [("step", {}), ("compute_reward", {"python": sys.executable})])
def test_no_goal_crosses_a_crash(crash, where, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    env_kwargs = {"length": 50, "crash": crash, "marker": str(tmp_path / "crashed")}
    with bare_trainer(
        config(own={"fragment_steps": 4}, env_kwargs=env_kwargs, backend="process", **where)
    ) as trainer:
        with pytest.warns(corral.CorralWarning, match="SIGABRT"):
            trainer.learn(trainer.collect())
            samples(trainer)
        trainer.learn(trainer.collect())
        assert trainer.source.pool.restarts == 1
        position, goal, reward, *_ = samples(trainer).T
    assert ((position < goal) & (position // 100 == goal // 100) & (reward == position + 1 - goal)).all()
    assert len(set(zip(position, goal, strict=True))) == (15 if crash == "step" else 20)


def test_each_member_is_judged_by_its_own_env_as_it_is_now(tmp_path):
    wages = config(
        own={"fragment_steps": 3},
        population=2,
        env_kwargs=[{"wage": 1}, {"wage": 10}],
        log_steps=1,
        out=tmp_path,
    )
    with corral.Training(wages) as training:
        next(iter(training))
        trainer = trainer_in(training)
        assert [samples(trainer, member)[:, 2].min() for member in (0, 1)] == [-2, -20]
        training.call("set_wage", 5, member=0)
        assert [samples(trainer, member)[:, 2].min() for member in (0, 1)] == [-10, -20]


@pytest.mark.parametrize(
    "function",
    [
        lambda achieved, desired, info: -np.abs(achieved - desired).sum(axis=-1),
        lambda achieved, desired, info: -np.abs(achieved - desired).sum(),
        lambda achieved, desired, info: -sum(np.abs(achieved - desired)),
        lambda achieved, desired, info: -np.abs(achieved - desired).sum(axis=-1, keepdims=True),
        lambda achieved, desired, info: -np.abs(achieved - desired).sum(axis=1),
        lambda achieved, desired, info: achieved.max() - achieved.sum(-1) - achieved.max(-1),
        lambda achieved, desired, info: info.get("bonus", 0) - np.abs(achieved - desired).sum(),
    ],
)
@pytest.mark.parametrize("count", [1, 3, 5])
def test_a_reward_function_may_take_batches_or_single_goals(function, count):
    env = Line()
    env.compute_reward = function
    achieved = np.arange(count * 3.0).reshape(count, 3)
    rewards, terminated = goals.judge(env, "", (achieved, np.zeros((count, 3))))
    assert (rewards.tolist(), terminated) == ((-achieved.sum(axis=1)).tolist(), None)


def test_panda_terminates_where_its_step_would():
    need_module("panda_gym")
    with bare_trainer(config("PandaReach-v3", {"fragment_steps": 60})) as trainer:
        trainer.learn(trainer.collect())
        reward, continuing, valid = trainer.learner.experience.sample(range(1))["outcomes"].reshape(-1, 3).T
    assert set(zip(reward[valid == 1], continuing[valid == 1], strict=True)) == {(0, 0), (-1, 1)}


def changed(**attributes):
    return type("Changed", (LineToTheGoal,), attributes)


def with_goals(**parts):
    return changed(observation_space=spaces.Dict({**Line.observation_space.spaces, **parts}))


class PaysOnlyAtTheGoal(Line):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, 0.0, *rest

    def compute_reward(self, achieved_goal, desired_goal, info):
        return float((achieved_goal == desired_goal).item())


class EndsAtTheGoal(PaysOnlyAtTheGoal, LineToTheGoal):
    pass


@pytest.mark.parametrize(("env", "returns"), [(PaysOnlyAtTheGoal, [2, 4]), (EndsAtTheGoal, [1, 1])])
def test_normalised_rewards_leave_room_for_a_success_that_no_real_step_has_had(env, returns):
    own = {"fragment_steps": 4, "normalise_rewards": True, "gamma": (0.5, 0.75)}
    with bare_trainer(config(env, own, population=2, num_envs=2)) as trainer:
        trainer.learn(trainer.collect())
    np.testing.assert_allclose(reward_scale(trainer.learner.state) * returns, VALUE_LIMIT)


class PaysAFortuneAtTheGoal(EndsAtTheGoal):
    def compute_reward(self, *arguments):
        return 1e6 * super().compute_reward(*arguments)


@pytest.mark.parametrize(("limits", "largest"), [(True, 100), (False, 1e6)])
def test_an_absurd_relabelled_reward_is_limited_as_a_real_one_is(limits, largest):
    own = {"fragment_steps": 4, "normalise_rewards": True}
    with bare_trainer(config(PaysAFortuneAtTheGoal, own, limit_outliers=limits)) as trainer:
        trainer.learn(trainer.collect())
        assert samples(trainer)[:, 2].max() == largest
    np.testing.assert_allclose(reward_scale(trainer.learner.state) * largest, VALUE_LIMIT)


class NoReward(gymnasium.Env):
    observation_space, action_space = Line.observation_space, Line.action_space


@pytest.mark.parametrize(
    ("env", "chosen", "words"),
    [
        (Counter, {}, "lacks achieved_goal and desired_goal. It is a Box"),
        (changed(observation_space=spaces.Dict(achieved_goal=Line.action_space)), {}, "lacks desired_goal"),
        (NoReward, {}, "needs the env's method compute_reward"),
        (with_goals(desired_goal=spaces.Box(0, 1, (2,))), {}, "Make them alike"),
        (with_goals(desired_goal=spaces.Dict(x=Line.action_space)), {}, "desired_goal has parts"),
        (Line, {"read_as": {"desired_goal": "ignored"}}, "ignores desired_goal"),
        (Line, {"hindsight": False}, "hindsight is off"),
    ],
)
def test_what_is_missing_is_named(env, chosen, words):
    with pytest.raises(corral.ConfigError, match=words):
        started(config(env, **chosen))


def test_an_algorithm_without_replay_is_refused():
    with pytest.raises(corral.ConfigError, match="needs an algorithm with replay"):
        corral.Config(env=Line, hindsight=True)


def test_an_encoder_gets_the_other_goals_too():
    import torch

    class Both(torch.nn.Module):
        def forward(self, observation):
            return torch.cat(list(observation.values()), dim=-1)

    with bare_trainer(config(own={"fragment_steps": 3}, encoder=lambda space: Both())) as trainer:
        trainer.learn(trainer.collect())
        batch = trainer.learner.experience.sample(range(1))
    is_valid = batch["outcomes"][..., 2] == 1
    assert set(batch["raw.1"][is_valid].ravel().tolist()) == {1, 2, 3}
    assert (batch["raw.1"] == batch["next_raw.1"])[is_valid].all()


def test_td3_takes_it_with_the_defaults_for_hindsight(tmp_path):
    own = {"hidden": (8,), "warm_up_steps": 0}
    chosen = {"steps": 64, "backend": "inline", "out": tmp_path}
    run = corral.train(
        corral.Config(env="goal_envs:LineToTheGoal", algo="td3", td3=own, hindsight=True, **chosen)
    )
    assert run.assumed["defaults"] == "for hindsight, td3.gamma=0.95, td3.normalise_observations=true"
    assert np.isfinite(run.metrics["critic_loss"]).all()


def test_a_million_transitions_of_pandas_size_take_under_400_mb():
    widths = {"achieved_goal": 3, "desired_goal": 3, "observation": 18}
    space = spaces.Dict({key: spaces.Box(-1, 1, (width,)) for key, width in widths.items()})
    env = changed(observation_space=space, action_space=spaces.Box(-1, 1, (3,)))
    with bare_trainer(config(env, {"normalise_observations": True})) as trainer:
        tables = trainer.learner.replay.tables.values()
    assert all(len(table) > 10**6 for table in tables)
    assert sum(table.nbytes for table in tables) < 140e6
