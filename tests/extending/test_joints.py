"""What an algorithm's own code means where it meets Corral's: its names, its overrides and its rewards."""

import numpy as np
import pytest
import torch
from insides import bare_trainer
from signal_envs import Tolls
from torch import nn

import corral

pytestmark = pytest.mark.filterwarnings("ignore::corral.CorralWarning")
SMALL_SAC = {"hidden": (4,), "batch": 32, "warm_up_steps": 0, "fragment_steps": 6, "updates_per_step": 0.25}


def first_metrics(algo, **chosen):
    usual = {"env": Tolls, "backend": "inline", "num_envs": 2, "threads": 1}
    with bare_trainer(corral.Config(algo=algo, **usual | chosen)) as trainer:
        return trainer.learn(trainer.collect())


class Plain(corral.Algorithm):
    learns_from = "fragments"
    defaults = {"fragment_steps": 6, "epochs": 2, "learning_rate": 0.1}

    def build(self):
        self.mean = nn.Parameter(torch.ones(1))

    def act(self, observation):
        return torch.distributions.Normal(self.mean.expand(len(observation), 1), 1.0)

    def loss(self, batch):
        self.log(mean=self.mean)
        return 0 * self.mean.sum()


def test_weight_decay_is_left_to_an_algorithm_that_reads_it():
    class Penalised(Plain):
        def loss(self, batch):
            return super().loss(batch) * self.settings.weight_decay

    means = [first_metrics(algo, algo_settings={"weight_decay": 1.0})["mean"] for algo in (Plain, Penalised)]
    np.testing.assert_allclose(means, [[(1 + 0.9) / 2], [1]], rtol=1e-6)


def test_names_of_corrals_optional_methods_may_hold_other_things():
    class Lagrangian(Plain):
        rewards, costs = (0, 1), (2, 3)

        def build(self):
            super().build()
            self.cost_value = nn.Linear(self.observation_size, 1)

        def loss(self, batch):
            return super().loss(batch) + self.cost_value(batch.observation).mean()

    assert first_metrics(Lagrangian)["mean"] == [1]


@pytest.mark.parametrize("learns_from", ["fragments", "replay"])
def test_rewards_may_read_which_samples_are_valid(learns_from):
    class Constant(Plain):
        def rewards(self, batch):
            return 0 * batch.valid + 7

        def loss(self, batch):
            self.log(reward=batch.reward)
            return super().loss(batch)

    own = {"fragments": {"normalise_rewards": False}, "replay": {"warm_up_steps": 0, "epochs": 1}}[
        learns_from
    ]
    algo = type("Mine", (Constant,), {"learns_from": learns_from})
    assert first_metrics(algo, algo_settings=own)["reward"] == [7]


class SteadyPPO(corral.PPO):
    defaults = {"hidden": (4,), "fragment_steps": 6, "epochs": 1}

    def act(self, observation):
        return self.action_distribution(0 * self.actor(observation) + np.tanh(0.5), self.log_std)


class SteadySAC(corral.SAC):
    defaults = SMALL_SAC

    def gaussian(self, observation):
        mean, log_std = super().gaussian(observation)
        return 0 * mean + 0.5, log_std


@pytest.mark.parametrize("algo", [SteadyPPO, SteadySAC])
def test_an_extra_loss_sees_how_a_subclass_acts(algo):
    def mean_action(networks, batch):
        return networks.actor(batch.observation).mean()

    metrics = first_metrics(algo, extra_loss=mean_action, population=2)
    np.testing.assert_allclose(metrics["extra_loss"], np.tanh(0.5), rtol=1e-5)


def test_an_extra_loss_that_nothing_would_take_is_refused():
    class Renamed(corral.PPO):
        build, act = Plain.build, Plain.act

        def value(self, critic_observation):
            return critic_observation[:, 0]

        def loss(self, batch):
            return {"mean": self.mean.sum()}

    with pytest.raises(corral.ConfigError, match='no loss for "actor"'):
        first_metrics(Renamed, extra_loss=lambda networks, batch: networks.actor(batch.observation).mean())


def test_a_helper_named_rewards_stops_training_but_not_evaluation(tmp_path):
    class Helped(Plain):
        def rewards(self, reward, bonus):
            return reward + bonus

    corral.train(corral.Config(env=Tolls, algo=Plain, num_envs=1, steps=6, backend="inline", out=tmp_path))
    assert corral.evaluate(tmp_path, 1, env=Tolls, algo=Helped, backend="inline").mean_return == 0 + 1 + 2
    with pytest.raises(corral.ConfigError, match="give it another name"):
        first_metrics(Helped)


class Unpaid(Tolls):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, 0.0, *rest


def test_sacs_reward_scale_allows_for_a_bonus_where_the_env_pays_nothing():
    class Curious(corral.SAC):
        defaults = SMALL_SAC | {"normalise_rewards": True, "gamma": 0.9}

        def rewards(self, batch):
            return batch.reward + 1

        def critic_loss(self, batch):
            self.prioritise(batch.reward)
            self.log(endless_return=self.settings.reward_scale * batch.reward / (1 - 0.9))
            return super().critic_loss(batch)

    assert 1 < first_metrics(Curious, env=Unpaid)["endless_return"][0] < 20


def with_methods(base, **methods):
    return type("Mine", (base,), methods)


def reinforce(self, batch):
    return -(batch.advantage * self.act(batch.observation).log_prob(batch.action)).mean()


@pytest.mark.parametrize(
    ("algo", "words"),
    [
        (with_methods(Plain, loss=reinforce), r"pairs each sample with every other"),
        (
            with_methods(SteadyPPO, advantage=lambda self, batch: batch.advantage[:, None]),
            "Mine.advantage returned",
        ),
        (
            with_methods(SteadySAC, action_value=lambda self, seen, action: action),
            "value returned shape",
        ),
        (with_methods(SteadyPPO, advantages=lambda self, batch: 0), "Did you mean advantage"),
        (with_methods(SteadyPPO, reward=lambda self, batch: 0), "Did you mean rewards"),
        (
            with_methods(SteadyPPO, rewards=lambda self, batch: batch.info.get("cost")),
            "Read a number by its key",
        ),
    ],
)
def test_a_mistake_that_would_train_the_wrong_thing_is_refused(algo, words):
    with pytest.raises(corral.ConfigError, match=words):
        first_metrics(algo)


def test_code_that_only_looks_like_such_a_mistake_runs():
    class Careful(SteadyPPO):
        def cost(self, batch):
            seven_joints = torch.ones(7) * batch.reward[:, None]
            all_pairs = batch.reward[:, None] - batch.reward[None]
            return seven_joints.mean() + all_pairs.mean()

        def loss(self, batch):
            self.log(entropy=torch.tensor(77.0))
            return super().loss(batch) + sum(self.cost(batch) for _ in range(2))

    assert first_metrics(Careful)["entropy"] == [77]


def test_a_fraction_for_a_whole_default_says_how_to_get_a_float():
    with pytest.raises(corral.ConfigError, match="default with a point"):
        first_metrics(with_methods(Plain, defaults={"bonus": 0}), algo_settings={"bonus": 0.05})


class AlwaysDropping(nn.Linear):
    def __init__(self, space):
        super().__init__(1, 16)

    def forward(self, observation):
        return nn.functional.dropout(super().forward(observation["count"]))


def test_an_encoder_that_draws_when_it_acts_is_named(tmp_path):
    config = corral.Config(
        env=Tolls, algo=Plain, encoder=AlwaysDropping, steps=6, backend="inline", out=tmp_path
    )
    with pytest.warns(corral.CorralWarning, match="The encoder draws random numbers when it acts"):
        corral.train(config)


def test_an_encoders_factory_that_fails_is_named():
    with pytest.raises(corral.ConfigError, match=r"The factory encoder\(space\)"):
        first_metrics(Plain, encoder=lambda: nn.Identity())
