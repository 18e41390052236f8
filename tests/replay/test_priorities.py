"""Prioritised replay: how often a transition is drawn, and with which importance weight."""

import numpy as np
import pytest
import torch
from curricula import tiny
from hypothesis import example, given, settings
from hypothesis import strategies as st
from insides import bare_trainer
from own_algorithm import PenalisedGradient
from torch import nn
from toys import Counter

import corral
from corral.data.tensors import to_numpy


class ByObservation(corral.Algorithm):
    """A transition's priority is its observation plus 1, to a power."""

    learns_from = "replay"
    defaults = {"power": 1.0, "warm_up_steps": 0}

    def build(self):
        self.actor = nn.Linear(1, 1)

    def act(self, observation):
        return torch.distributions.Normal(self.actor(observation), 1)

    def loss(self, batch):
        self.prioritise((batch.observation[:, 0] + 1) ** self.settings.power)
        self.log(weight=batch.weight)
        return self.actor(batch.observation).mean()


def trainer_for(own, length=4, **chosen):
    chosen = {"env_kwargs": {"length": length, "ending": "truncated"}, "device": "cpu", **chosen}
    return bare_trainer(
        corral.Config(env=Counter, algo=ByObservation, algo_settings=own, backend="inline", **chosen)
    )


def drawn(trainer, updates):
    return {
        name: to_numpy(table) for name, table in trainer.learner.experience.sample(range(updates)).items()
    }


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_frequencies_follow_each_members_priorities_and_weights_undo_them(device):
    own = {"power": (1.0, 2.0), "fragment_steps": 40, "batch": 2000, "updates_per_step": 0.05}
    with trainer_for(own, population=2, num_envs=2, device=device) as trainer:
        trainer.learn(trainer.collect())
        batches = drawn(trainer, 20)
    assert batches["outcomes"][..., 2].all()
    for member, expected in enumerate([np.array([1, 2, 3, 4]) / 10, np.array([1, 4, 9, 16]) / 30]):
        observations, weights = (
            batches["features"][member].ravel().astype(int),
            batches["weight"][member].ravel(),
        )
        np.testing.assert_allclose(np.bincount(observations) / len(observations), expected, atol=0.01)
        # Uniform draws give each observation a quarter. The slots of final observations do not count.
        np.testing.assert_allclose(weights, 1 / 4 / expected[observations], rtol=1e-5)


def test_a_new_transition_gets_the_highest_priority_so_far():
    with trainer_for({"fragment_steps": 4, "batch": 2000}, length=100) as trainer:
        trainer.learn(trainer.collect())
        trainer.learner.experience.store(trainer.collect())
        observations = drawn(trainer, 20)["features"].ravel().astype(int)
    expected = np.array([1, 2, 3, 4, 4, 4, 4, 4]) / 26
    np.testing.assert_allclose(np.bincount(observations) / len(observations), expected, atol=0.01)


@settings(max_examples=8)
@given(st.integers(1, 9), st.integers(1, 6), st.integers(1, 90), st.sampled_from([-40.0, 1.0, 200.0]))
@example(3, 5, 40, 0.0)
def test_only_stored_transitions_are_drawn_however_replay_wraps(length, fragment_steps, capacity, power):
    own = {
        "fragment_steps": fragment_steps,
        "replay_steps": capacity,
        "updates_per_step": 0.1,
        "power": power,
    }
    with trainer_for(own, length, num_envs=2) as trainer:
        for number in range(12):
            if number == 5:
                trainer.learner.forget_episodes()
            if number == 9:
                trainer.learner.forget_rewards([0])
            trainer.learn(trainer.collect())
            batch = drawn(trainer, 1)
            assert batch["outcomes"][..., 2].all()
            assert (batch["next_features"] == batch["features"] + 1).all()
            assert (batch["weight"] > 0).all()
            assert power != 0 or np.allclose(batch["weight"], 1)


def test_weights_are_1_without_priorities():
    class Uniform(ByObservation):
        def prioritise(self, priorities):
            pass

    with bare_trainer(corral.Config(env=Counter, algo=Uniform, backend="inline", device="cpu")) as trainer:
        assert trainer.learn(trainer.collect())["weight"].tolist() == [1]
        assert not any("priorit" in name for name in trainer.learner.state)


def calling(base, call):
    return type(
        "Flawed",
        (base,),
        {"loss": lambda self, batch: (call(self, batch), self.actor(batch.observation))[1].mean()},
    )


@pytest.mark.parametrize(
    ("algo", "message"),
    [
        (calling(ByObservation, lambda self, batch: self.prioritise(batch.observation)), r"shape \(batch,\)"),
        (
            calling(ByObservation, lambda self, batch: self.every(2) and self.prioritise(batch.reward)),
            "some steps",
        ),
        (
            calling(PenalisedGradient, lambda self, batch: self.prioritise(batch.reward)),
            'needs learns_from = "replay"',
        ),
    ],
)
def test_a_wrong_call_is_found_at_the_start(algo, message, tmp_path):
    with pytest.raises(corral.ConfigError, match=message):
        corral.train(tiny(tmp_path, algo, env=Counter, backend="inline"))
