"""Adam's betas and weight decay, which every algorithm has as settings."""

import numpy as np
import pytest
import torch
from curricula import tiny
from torch import nn

import corral


class Bowl(corral.Algorithm):
    """Its loss ignores the batch, so plain torch can repeat its steps."""

    learns_from = "replay"
    defaults = {"learning_rate": 0.1, "warm_up_steps": 0, "batch": 4, "updates_per_step": 0.5}

    def build(self):
        self.network = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1))
        self.network[0].bias.requires_grad_(False)
        self.network.register_buffer("goal", torch.tensor(2.0))

    def act(self, observation):
        return torch.distributions.Normal(self.network(observation), 0.1)

    def loss(self, batch):
        return (self.network(self.network.goal.new_ones(1, 2)) - self.network.goal).square().sum()


class FreshBowl(Bowl):
    learns_from = "fragments"
    defaults = {"learning_rate_schedule": "constant", "epochs": 8}


def networks(training, member):
    state = training.policy(member).module().state_dict()
    return {name: tensor.clone() for name, tensor in state.items() if not name.startswith("normaliser")}


@pytest.mark.parametrize(
    ("algo", "device"),
    [(Bowl, "cpu"), (FreshBowl, "cpu"), pytest.param(Bowl, "cuda:0", marks=pytest.mark.gpu)],
)
def test_each_member_steps_as_torchs_adamw_does(algo, device, tmp_path):
    decays = (0.0, 0.7)
    own = {"adam_betas": (0.5, 0.8), "weight_decay": decays}
    config = tiny(tmp_path, algo, own, steps=16, backend="inline", device=device)
    with corral.Training(config) as training:
        starts = [networks(training, member) for member in range(2)]
        list(training)
        ends = [networks(training, member) for member in range(2)]

    for start, end, decay in zip(starts, ends, decays, strict=True):
        plain = Bowl()
        plain.build()
        plain.load_state_dict(start)
        optimiser = torch.optim.AdamW(plain.parameters(), 0.1, (0.5, 0.8), weight_decay=decay)
        for _ in range(8):
            optimiser.zero_grad()
            plain.loss(None).backward()
            optimiser.step()
        torch.testing.assert_close(end, dict(plain.state_dict()))


@pytest.mark.parametrize("option", [{"adam_betas": (0.5, 0.9)}, {"weight_decay": 5.0}], ids=str)
@pytest.mark.parametrize("algo", ["ppo", "sac", "td3", "dqn"])
def test_a_built_in_algorithm_leaves_its_kernel_for_them(algo, option, tmp_path):
    own = {"hidden": (4,), "fragment_steps": 8} | ({} if algo == "ppo" else {"warm_up_steps": 0, "batch": 8})
    env = "CartPole-v1" if algo == "dqn" else "Pendulum-v1"
    common = {"env": env, "algo": algo, "num_envs": 1, "steps": 8, "backend": "inline", "device": "cpu"}
    ends = []
    for name, changes in {"usual": {algo: own, "engine": "torch"}, "other": {algo: own | option}}.items():
        assert corral.train(corral.Config(**common, **changes, out=tmp_path / name)).engine == "torch"
        ends.append(nn.utils.parameters_to_vector(corral.load(tmp_path / name).module().parameters()))
    assert (ends[0] - ends[1]).abs().max() > 1e-5
    with pytest.raises(corral.ConfigError, match=next(iter(option))):
        corral.train(corral.Config(**common, **{algo: own | option}, engine="fused", out=tmp_path / "fused"))


def test_the_temperature_does_not_decay(tmp_path):
    own = {"hidden": (4,), "warm_up_steps": 0, "batch": 8, "initial_temperature": 0.01, "weight_decay": 100.0}
    run = corral.train(tiny(tmp_path, "sac", own | {"updates_per_step": 1}, steps=16, backend="inline"))
    # Each of Adam's 16 steps moves its logarithm by about the learning rate at most.
    np.testing.assert_allclose(run.metrics["temperature"], 0.01, rtol=0.03)


@pytest.mark.parametrize("betas", [0.9, (0.9, 1), (-0.1, 0.5), (0.1, 0.2, 0.3)])
def test_other_betas_than_two_below_one_are_refused(betas):
    with pytest.raises(corral.ConfigError, match="adam_betas"):
        corral.Config(env="Pendulum-v1", algo="sac", sac={"adam_betas": betas})
