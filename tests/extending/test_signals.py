"""An algorithm's own `rewards`, and the advantages of its `costs`."""

import numpy as np
import pytest
import torch
from insides import bare_trainer
from signal_envs import TensorTolls, Tolls
from torch import nn

import corral

pytestmark = pytest.mark.filterwarnings("ignore::corral.CorralWarning")


class Spy(corral.Algorithm):
    """It logs some fields of the batch, for each count from which a step was taken."""

    learns_from = "fragments"
    defaults = {"fragment_steps": 6, "gamma": 0.5, "gae_lambda": 1.0, "normalise_rewards": False}
    fields = ("reward", "advantage")

    def build(self):
        self.actor = nn.Linear(self.observation_size, 1)

    def act(self, observation):
        return torch.distributions.Normal(self.actor(observation), 1.0)

    def loss(self, batch):
        for count in range(3):
            chosen = batch.raw_observation["count"][:, 0] == count
            for name in self.fields:
                self.log(**{f"{name}_{count}": (getattr(batch, name) * chosen).sum() / chosen.sum()})
        return self.actor(batch.observation).mean()


class Taxed(Spy):
    defaults = {"tax": 1.0}

    def rewards(self, batch):
        return batch.reward - self.settings.tax * batch.info["cost"]


class Costly(Spy):
    fields = ("cost", "cost_advantage", "cost_target", "advantage")

    def costs(self, batch):
        return batch.info["cost"]

    def cost_value(self, critic_observation):
        return torch.full_like(critic_observation[:, 0], 8)


def first_metrics(**chosen):
    usual = {"env": Tolls, "backend": "inline", "num_envs": 2, "threads": 1}
    with bare_trainer(corral.Config(**usual | chosen)) as trainer:
        return trainer.learn(trainer.collect())


def by_count(metrics, name, member=0):
    return [metrics[f"{name}_{count}"][member] for count in range(3)]


def test_advantages_are_those_of_each_members_own_rewards():
    metrics = first_metrics(algo=Taxed, population=2, algo_settings={"tax": [0.0, 2.0]})
    assert by_count(metrics, "advantage") == [0 + 1 / 2 + 2 / 4, 1 + 2 / 2, 2]
    assert by_count(metrics, "reward", 1) == [-20, -21, -22]
    assert by_count(metrics, "advantage", 1) == [-20 - 21 / 2 - 22 / 4, -21 - 22 / 2, -22]


def test_rewards_are_normalised_as_if_the_env_had_paid_them():
    class Paying(Tolls):
        def step(self, action):
            observation, reward, *flags, info = super().step(action)
            return observation, reward - info["cost"], *flags, info

    settings = {"normalise_rewards": True}
    own = by_count(first_metrics(algo=Taxed, algo_settings=settings), "reward")
    assert own == by_count(first_metrics(algo=Spy, env=Paying, algo_settings=settings), "reward")
    assert -10 < own[0] < 0


def test_each_batch_from_replay_gets_them():
    class FromReplay(corral.Algorithm):
        learns_from = "replay"
        defaults = {"warm_up_steps": 0, "updates_per_step": 0.1, "tax": 2.0}
        fields = ("reward",)
        build, act, loss, rewards = Spy.build, Spy.act, Spy.loss, Taxed.rewards

    assert by_count(first_metrics(algo=FromReplay), "reward") == [-20, -21, -22]


@pytest.mark.parametrize("base", ["DQN", "SAC"])
def test_they_are_in_the_envs_units_where_replay_scales_rewards(base):
    class Large(Tolls):
        action_space = Tolls.action_space if base == "SAC" else Tolls.observation_space["parity"]

        def step(self, action):
            observation, reward, *rest = super().step(action)
            return observation, 100.0 * reward, *rest

    class Restated(getattr(corral, base)):
        def rewards(self, batch):
            return 100 * batch.raw_observation["count"][:, 0] + 0 * batch.reward

    class Unchanged(getattr(corral, base)):
        def rewards(self, batch):
            return (batch.reward / 100).round() * 100

    own = {"warm_up_steps": 0, "updates_per_step": 0.1, "hidden": (8,), "return_steps": 1}
    own |= {"normalise_rewards": True} if base == "SAC" else {}
    plain, *others = (
        first_metrics(env=Large, algo=algo, algo_settings=own)
        for algo in (getattr(corral, base), Restated, Unchanged)
    )
    for name, values in plain.items():
        for other in others:
            np.testing.assert_allclose(other[name], values, rtol=1e-4, err_msg=name)


@pytest.mark.parametrize(
    ("truncates", "targets"),
    [
        (False, [10 + 11 / 2 + 12 / 4, 11 + 12 / 2, 12]),
        (True, [10 + 11 / 2 + 16 / 4, 11 + 16 / 2, 12 + 8 / 2]),
    ],
)
def test_costs_get_advantages_from_their_own_critic(truncates, targets):
    metrics = first_metrics(algo=Costly, env_kwargs={"truncates": truncates}, population=2)
    assert by_count(metrics, "cost", 1) == [10, 11, 12]
    assert by_count(metrics, "cost_target", 1) == targets
    assert by_count(metrics, "cost_advantage", 1) == [target - 8 for target in targets]
    assert by_count(metrics, "advantage", 1) == [1, 2, 2]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_both_work_in_a_simulators_worker(device):
    class Both(Taxed, Costly):
        fields = ("reward", "cost_target")

    metrics = first_metrics(
        algo=Both, env=TensorTolls, env_kwargs={"device": device}, num_envs=1, loop="worker"
    )
    assert by_count(metrics, "reward") == [-10, -10, -10]
    assert by_count(metrics, "cost_target") == [10 + 11 / 2 + 12 / 4, 11 + 12 / 2, 12]


@pytest.mark.parametrize(
    ("methods", "words"),
    [
        ({"rewards": lambda self, batch: batch.reward[:, None]}, r"rewards returned .* shape \(batch,\)"),
        ({"rewards": lambda self, batch: batch.advantage}, "the batch has no 'advantage'"),
        ({"rewards": lambda self: 0}, r"Write it as rewards\(self, batch\)"),
        ({"rewards": lambda self, batch: self.log(a=batch.reward) or batch.reward}, "only a loss"),
        ({"cost_value": Costly.cost_value, "fields": ("cost_target",)}, "has no 'cost_target'"),
        (
            {
                "rewards": Taxed.rewards,
                "defaults": {"tax": 1.0},
                "loss": lambda self, batch: self.rewards(batch),
            },
            "calls rewards.*another name",
        ),
        ({"costs": Costly.costs, "learns_from": "replay", "defaults": {}}, "needs learns_from"),
    ],
)
def test_a_mistake_is_named_at_the_start(methods, words):
    bare = {"learns_from": "fragments", "fields": (), "build": Spy.build, "act": Spy.act, "loss": Spy.loss}
    with pytest.raises(corral.ConfigError, match=words):
        bare_trainer(
            corral.Config(env=Tolls, backend="inline", algo=type("Mine", (corral.Algorithm,), bare | methods))
        )
