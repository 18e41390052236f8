"""Subclasses of `corral.PPO`: they start as `ppo` does, and differ from it only in what they override."""

import numpy as np
import pytest
import torch
from own_agents import Unchanged, WithModel
from own_networks import Residual
from short_runs import started
from torch import nn

import corral

SMALL = {"hidden": (8,), "fragment_steps": 16, "epochs": 3, "minibatch": 16, "learning_rate": 0.003}
PACED = {"value_clip": 0.1, "target_kl": 0.002, "learning_rate_schedule": "adaptive", "epochs": (1, 3)}


def config_for(algo, own=None, **chosen):
    section = {"ppo" if algo == "ppo" else "algo_settings": SMALL | (own or {})}
    usual = {"env": "toys:HitTheMark", "num_envs": 2, "steps": 96, "backend": "inline", "threads": 1}
    return corral.Config(algo=algo, engine="torch", **section, **usual | chosen)


def weights(folder, member=0, **code):
    module = corral.load(folder, member=member, snapshot="last", **code).module()
    return {name: tensor.detach().numpy() for name, tensor in module.named_parameters()}


def trained(folder, algo, own=None, member=0, **chosen):
    corral.train(config_for(algo, own, out=folder, **chosen))
    return weights(folder, member, **({} if algo == "ppo" else {"algo": algo}))


def gentle(networks, batch):
    return networks.actor(batch.observation).square().mean()


@pytest.mark.parametrize(
    ("own", "chosen"),
    [
        (PACED, {"population": 2, "member": 1}),
        ({}, {"env": "mask_envs:Workbench"}),
        ({}, {"env": "senses:Recall", "memory": "gru", "memory_size": 4}),
        ({}, {"actor": Residual, "extra_loss": gentle}),
    ],
    ids=["paced", "mixed", "memory", "own networks"],
)
def test_a_subclass_with_no_changes_trains_as_ppo_does(own, chosen, tmp_path):
    expected, found = (
        trained(tmp_path / name, algo, own, **chosen) for name, algo in (("a", "ppo"), ("b", Unchanged))
    )
    assert list(found) == list(expected)
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], atol=1e-4, err_msg=name)


@pytest.mark.parametrize(
    "chosen", [{"env": "game_envs:Nim", "self_play": True}, {"env": "tensor_toys:Aiming", "num_envs": 64}]
)
def test_a_subclass_takes_the_defaults_that_ppo_takes(chosen):
    expected, found = (
        started(corral.Config(algo=algo, backend="inline", **chosen)).algorithm.as_dict()
        for algo in ("ppo", Unchanged)
    )
    assert found == expected != corral.Config(env="x").algorithm.as_dict()


def test_one_line_changes_what_it_learns(tmp_path):
    class Contrary(corral.PPO):
        def advantage(self, batch):
            return -batch.advantage

    def score(algo):
        config = config_for(algo, {"learning_rate": 0.03}, env="toys:MatchTheCue", steps=640)
        folder = corral.train(config.with_values({"out": tmp_path / algo.__name__})).folder
        return corral.evaluate(folder, 16, snapshot="last", algo=algo, backend="inline").mean_return

    assert (score(Unchanged), score(Contrary)) == (4, 0)


def test_a_network_of_its_own_keeps_its_own_rate_beside_the_adaptive_one(tmp_path):
    adaptive = {"learning_rate_schedule": "adaptive", "learning_rate": 0}
    still = trained(tmp_path / "still", WithModel, adaptive | {"model_learning_rate": 0})
    moved = trained(tmp_path / "moved", WithModel, adaptive)
    assert {name.partition(".")[0] for name in still if (still[name] != moved[name]).any()} == {"model"}


def test_init_works_between_ppo_and_its_subclasses(tmp_path):
    class Nameless(corral.PPO):
        pass

    first = trained(tmp_path / "0", "ppo")
    for number, algo in enumerate([Nameless, "ppo", WithModel, "ppo"], 1):
        own = {"learning_rate": 0}
        taken = trained(tmp_path / str(number), algo, own, init=tmp_path / str(number - 1), seed=number)
        for name in first:
            np.testing.assert_array_equal(taken[name], first[name], err_msg=name)


class OwnActor(corral.PPO):
    def build(self):
        self.actor = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1))
        self.log_std = nn.Parameter(torch.zeros(1))
        self.critic = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1))


class WithoutKl(corral.PPO):
    def policy_loss(self, log_probability, batch):
        return -(log_probability * batch.advantage).mean()


def test_init_refuses_other_layers_of_the_same_size(tmp_path):
    trained(tmp_path, OwnActor)
    with pytest.raises(corral.ConfigError, match=r"the layer actor\.0\.weight"):
        started(config_for("ppo", init=tmp_path))


def test_settings_that_a_subclass_would_ignore_are_refused():
    with pytest.raises(corral.ConfigError, match=r"OwnActor\.build makes its own networks\. Leave actor out"):
        started(config_for(OwnActor, actor=Residual))
    with pytest.raises(corral.ConfigError, match=r"WithoutKl\.loss logs no approximate_kl"):
        started(config_for(WithoutKl, {"target_kl": 0.1}))


@pytest.mark.parametrize(("schedule", "is_slowed"), [("linear", False), ("guarded", True)])
def test_the_guard_slows_every_network_but_critics(schedule, is_slowed, tmp_path):
    """Under a constant gradient, each of Adam's steps is as long as the rate."""

    class Drifting(corral.PPO):
        def build(self):
            super().build()
            self.cost_critic = nn.Parameter(torch.zeros(()))
            self.other = nn.Parameter(torch.zeros(()))

        def loss(self, batch):
            self.log(pace=self.other / (self.cost_critic + 1e-9))
            return super().loss(batch) - self.cost_critic - self.other

    own = {"learning_rate_schedule": schedule, "fragment_steps": 8}
    own |= {"desired_kl": 1e-15} if is_slowed else {}
    config = config_for(Drifting, own, env="Pendulum-v1", num_envs=1, steps=320, log_steps=1, out=tmp_path)
    pace = corral.train(config).metrics["pace"][0]
    assert 0 < pace < 0.6 if is_slowed else pace == pytest.approx(1, rel=1e-3)
