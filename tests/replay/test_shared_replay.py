"""Members that share replay learn from each other's steps."""

import json
import tomllib

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from insides import bare_trainer
from short_runs import throwaway
from torch import nn

import corral
from corral.data.tensors import to_numpy


class Signed(gymnasium.Env):
    """Shows its index and its step, far from 0 if asked to. Each step pays the index."""

    action_space = spaces.Box(-1, 1, (1,), np.float32)
    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)

    def __init__(self, env_index=0, offset=0.0):
        self.index, self.offset, self._max_episode_steps = env_index, offset, 5

    def reset(self, *, seed=None, options=None):
        self.age = 0
        return self.shown(), {}

    def step(self, action):
        self.age += 1
        return self.shown(), float(self.index), False, self.age == 5, {}

    def shown(self):
        return np.array([self.index + self.offset, self.age])

    def set_reward_shaping(self, weights):
        pass


class Watching(corral.Algorithm):
    """With `prioritises`, a step's priority is its reward plus 1."""

    learns_from = "replay"
    defaults = {"prioritises": False, "warm_up_steps": 0, "normalise_observations": False}

    def build(self):
        self.actor = nn.Linear(2, 1)

    def act(self, observation):
        return torch.distributions.Normal(self.actor(observation), 1)

    def loss(self, batch):
        if self.settings.prioritises:
            self.prioritise(batch.reward + 1)
        return self.actor(batch.observation).mean()


def shared(algo, members=4, env=Signed, **chosen):
    own = {"fragment_steps": 10, "batch": 32, "warm_up_steps": 0, "updates_per_step": 0.05} | chosen.pop(
        "own", {}
    )
    section = {algo: own | {"hidden": (8,)}} if isinstance(algo, str) else {"algo_settings": own}
    usual = {"backend": "inline", "share_replay": True, "threads": 1}
    return corral.Config(env=env, algo=algo, population=members, **usual | section | chosen)


def most_updates(trainer):
    """Of each member's optimisers."""
    counts = trainer.learner.read_state()["optimiser_steps"]
    return counts.reshape(len(counts), -1).max(axis=1).tolist()


def drawn(config, count):
    with bare_trainer(config) as trainer:
        trainer.learn(trainer.collect())
        batches = trainer.learner.experience.sample(range(count))
        return {name: to_numpy(table) for name, table in batches.items()}, trainer.learner


@settings(max_examples=5, deadline=None, derandomize=True)
@given(members=st.integers(2, 9), envs=st.integers(1, 2), batch=st.sampled_from([4, 8, 20]))
def test_a_quarter_of_a_batch_is_a_members_own_and_the_rest_is_from_all_alike(members, envs, batch):
    own = {"batch": batch, "normalise_observations": False}
    batches, _ = drawn(shared("sac", members, num_envs=envs, own=own), count=members)
    sources = batches["features"][..., 0].astype(int) // envs
    shares = [np.bincount(own.ravel(), minlength=members) / own.size for own in sources]
    np.testing.assert_allclose(shares, 0.25 * np.eye(members) + 0.75 / members)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("prioritises", [False, True])
def test_a_dealt_sample_is_one_whole_transition(prioritises, device):
    batches, _ = drawn(shared(Watching, device=device, own={"prioritises": prioritises}), count=5)
    is_step = batches["outcomes"][..., 2] == 1
    before, after = batches["features"][is_step], batches["next_features"][is_step]
    assert set(batches["features"][0, ..., 0].ravel()) == {0, 1, 2, 3}
    np.testing.assert_array_equal(after, before + np.array([0, 1]))
    np.testing.assert_array_equal(batches["outcomes"][is_step][:, 0], before[:, 0])


def test_a_priority_goes_to_the_step_that_earned_it():
    _, learner = drawn(shared(Watching, own={"prioritises": True, "batch": 400}), count=1)
    for member, own in enumerate(learner.state["env.priorities"]):
        assert set(own[own > 0]) == {member + 1}


def test_all_members_scale_by_the_steps_of_all():
    """Alone, each would take its own offset off, and find its own rewards the largest."""
    chosen = {"critic_atoms": 11, "normalise_rewards": True}
    batches, learner = drawn(shared("sac", env_kwargs={"offset": 1e6}, own=chosen), count=8)
    is_step = batches["outcomes"][..., 2] == 1
    index = batches["outcomes"][is_step][:, 0]
    np.testing.assert_allclose(batches["features"][is_step][:, 0], (index - 1.5) / np.sqrt(1.25), atol=1e-3)
    assert len(set(learner.experience.return_scale)) == 1


@pytest.mark.parametrize(("algo", "env"), [("sac", Signed), ("td3", Signed), ("dqn", "CartPole-v1")])
def test_each_step_is_stored_once_and_counts_for_every_members_updates(algo, env):
    own = {"replay_steps": 400, "updates_per_step": 0.5, "warm_up_steps": 40}
    with bare_trainer(shared(algo, env=env, num_envs=1, own=own)) as trainer:
        for _ in range(3):
            trainer.learn(trainer.collect())
        assert most_updates(trainer) == [(3 * 4 * 10 - 40) / 2] * 4
        assert 400 <= len(trainer.learner.replay.tables["outcomes"]) <= 404


def test_the_critics_warm_up_counts_the_steps_of_all():
    """A fragment has 40 of them, so the third is the first that is past both warm-ups."""
    with bare_trainer(shared("sac", own={"warm_up_steps": 40, "critic_warm_up_steps": 40})) as trainer:
        first, has_moved = trainer.learner.part("actor").copy(), []
        for _ in range(3):
            trainer.learn(trainer.collect())
            has_moved.append((trainer.learner.part("actor") != first).any())
    assert has_moved == [False, False, True]


class EndsForOne(Signed):
    def step(self, action):
        observation, reward, _, is_late, info = super().step(action)
        return observation, reward, is_late and self.index == 0, is_late, info


def test_all_keep_their_second_critic_if_one_members_episodes_terminate():
    with bare_trainer(shared("sac", 2, EndsForOne, own={"second_critic": "auto"})) as trainer:
        trainer.learn(trainer.collect())
        first, second = np.split(trainer.learner.part("critic"), 2, axis=1)
    assert (np.abs(first - second).mean(axis=1) > 0.01).all()


def test_the_preset_is_sized_as_for_one_member_with_all_the_envs_and_steps():
    usual = {"env": Signed, "algo": "sac", "preset": "fast", "backend": "inline"}
    together = corral.Config(**usual, population=10, num_envs=8, steps=60_000, share_replay=True)
    alone = corral.Config(**usual, num_envs=80, steps=600_000)
    together, alone = (corral.dry_run(one).config.sac for one in (together, alone))
    assert (together.warm_up_steps, together.fragment_steps) == (alone.warm_up_steps, alone.fragment_steps)
    assert together.updates_per_step * 600_000 == 150_000


def test_pbt_goes_with_it_and_a_resume_is_exact(tmp_path):
    def config(steps, folder):
        return shared("sac", env="Pendulum-v1", pbt=True, pbt_steps=200, steps=steps, out=tmp_path / folder)

    corral.train(config(600, "whole"))
    corral.train(config(300, "halves"))
    corral.resume(tmp_path / "halves", steps=600)
    assert '"copy"' in (tmp_path / "whole/events.jsonl").read_text()
    for member in range(4):
        whole, halves = (
            corral.load(tmp_path / one, member=member, snapshot="last") for one in ("whole", "halves")
        )
        assert whole(np.ones(3)) == halves(np.ones(3))


def test_the_winners_schedule_gives_one_member_the_envs_and_steps_of_all(tmp_path):
    config = shared("sac", env="Pendulum-v1", pbt=True, pbt_steps=200, steps=600, out=tmp_path / "all")
    corral.train(config)
    events = map(json.loads, (tmp_path / "all/events.jsonl").read_text().splitlines())
    copy = [event for event in events if event["event"] == "copy"][-1]
    file = corral.export(tmp_path / "all", tmp_path / "winner.toml", member=copy["member"])

    settings = tomllib.loads(file.read_text())
    assert settings["schedule"][-1]["step"] == 4 * copy["step"]
    alone = corral.train(corral.Config(**settings, backend="inline", threads=1, out=tmp_path / "alone"))
    assert (settings["num_envs"], alone.step) == (4, 2400)


def test_the_loop_in_the_worker_shares_too():
    own = {"fragment_steps": 4, "updates_per_step": 0.25}
    config = shared("td3", 2, "tensor_toys:Aiming", num_envs=2, loop="worker", own=own)
    with bare_trainer(config) as trainer:
        trainer.learn(trainer.collect())
        assert most_updates(trainer) == [2 * 2 * 4 * 0.25] * 2


@pytest.mark.parametrize(
    ("chosen", "cause"),
    [
        ({"algo": "ppo"}, "an algorithm with replay"),
        ({"population": 1}, "members to share"),
        ({"member_env_kwargs": {"g": [5, 10]}}, "member_env_kwargs"),
        ({"env": ["Pendulum-v1", "Pendulum-v1"], "num_envs": 1}, "2 listed envs"),
        ({"search": {"shaping.speed": {"low": 0.1, "high": 1}}, "rank_by": "speed"}, "other rewards"),
    ],
)
def test_members_that_differ_in_envs_or_rewards_are_refused(chosen, cause):
    with pytest.raises(corral.ConfigError, match=cause):
        corral.Config(**{"env": "Pendulum-v1", "algo": "sac", "population": 2, "share_replay": True} | chosen)


def test_nor_can_they_be_made_to_differ_later():
    with throwaway(shared("sac", schedule=[{"step": 0, "shaping.speed": 1}])) as training:
        with pytest.raises(corral.ConfigError, match="cannot name one member"):
            training.call("shown", member=1)
        with pytest.raises(corral.ConfigError, match="the same rewards"):
            training.set(member=1, **{"shaping.speed": 2})
        training.set(**{"shaping.speed": 2})
