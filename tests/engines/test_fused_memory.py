"""The fused engine's memory steps as torch's own layers do, and reads only what it may."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from needs import need_module
from test_fused_equals_autograd import PPO, assert_same_gradient, updates_on_both_engines

from corral.policy.memory import Memory, bind_memory

pytestmark = pytest.mark.filterwarnings("ignore:This env has no time limit")


@pytest.fixture(autouse=True)
def core_is_built():
    need_module("corral.fused._baseline")


@pytest.mark.parametrize("units", [5, 32])
@pytest.mark.parametrize(("kind", "reference"), [("gru", torch.nn.GRU), ("lstm", torch.nn.LSTM)])
def test_each_envs_steps_equal_those_of_its_members_torch_layer(kind, reference, units):
    torch.manual_seed(0)
    layers = [reference(3, units, num_layers=2).requires_grad_(False) for _ in range(3)]
    parameters = np.stack(
        [
            np.concatenate(
                [cell[index].numpy().T.ravel() for cell in own.all_weights for index in (0, 2, 1, 3)]
            )
            for own in layers
        ]
    )
    members, features = np.repeat([0, 2, 1], [30, 1, 4]), torch.randn(35, 7, 3)
    starts = np.zeros((35, 7), bool)
    starts[:, [0, 4]] = True
    stale = np.full((35, 2 * units * (1 + (kind == "lstm"))), np.nan, np.float32)

    steps = bind_memory(Memory(kind, 3, units, 2), parameters, members, threads=2)
    inputs, _ = steps(features.numpy(), stale, starts)

    for member, seen, own in zip(members, features, inputs, strict=True):
        outputs = torch.cat([layers[member](episode)[0] for episode in seen.split(4)])
        np.testing.assert_allclose(own, torch.cat([outputs, seen], dim=1), atol=1e-6)


@pytest.mark.parametrize("ignored", [("aim",), ("aim", "pose")])
def test_a_memory_reads_no_privileged_part_and_a_critic_no_ignored_one(ignored):
    parts = {name: spaces.Box(-1, 2, (size,)) for size, name in enumerate(("aim", "critic", "pose"), 2)}
    own = {**PPO, "fragment_steps": 32, "minibatch": 32, "epochs": 1, "critic_ignores": ignored}
    run = {"ppo": own, "memory": "gru", "memory_size": 5}
    assert_same_gradient(*updates_on_both_engines(spaces.Dict(parts), spaces.Discrete(3), 1, **run))
