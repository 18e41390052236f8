"""The encoder spatial-softmax, the windows of a CNN, and stacked memories."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from torch.nn import functional
from toys import Sampled

import corral

SMALL = {"fragment_steps": 4, "sequence_steps": 4, "epochs": 1, "hidden": (), "learning_rate": 0.01}


def trained(out, shape, ppo=SMALL, **settings):
    def make():
        return Sampled(Box(0, 1, shape), Box(-np.inf, np.inf, (2,)))

    usual = {"backend": "inline", "num_envs": 2, "steps": 16, "max_episode_steps": 3, "population": 2}
    return corral.train(corral.Config(env=make, out=out, ppo=ppo, **usual | settings))


def last_layer(module, inputs):
    return (inputs @ module.get_parameter("actor.0.weight") + module.get_parameter("actor.0.bias")).detach()


@pytest.mark.filterwarnings("ignore:.*is read as an image")
def test_the_actor_gets_where_each_map_is_strongest(tmp_path):
    trained(tmp_path, (2, 16, 24), encoder="spatial-softmax", channels=(3,), kernel_sizes=(3,), strides=(1,))
    policy = corral.load(tmp_path)
    module, pictures = (
        policy.module(),
        50 * torch.rand(4, 2, 16, 24, generator=torch.Generator().manual_seed(0)),
    )

    kernels, biases = (
        module.get_parameter(f"trunk.encoder.networks.0.0.{name}") for name in ("weight", "bias")
    )
    maps = functional.elu(functional.conv2d(pictures, kernels, biases, padding=1)).double().exp()
    places = torch.cartesian_prod(torch.linspace(-1, 1, 16), torch.linspace(-1, 1, 24)).double()
    keypoints = (maps.flatten(2) @ places / maps.sum((2, 3))[..., None]).flatten(1).float()
    assert keypoints.abs().max() > 0.3
    np.testing.assert_allclose(policy(pictures.numpy()), last_layer(module, keypoints), atol=1e-6)


def test_with_rsl_rls_update_the_critic_learns_a_cnn_of_its_own(tmp_path):
    ppo = SMALL | {"variant": "rsl_rl", "value_weight": (0, 1)}
    trained(tmp_path, (1, 16, 16), ppo, encoder="spatial-softmax", memory="gru", memory_size=3)

    def moved(member, network):
        first, last = (
            corral.load(tmp_path, member=member, snapshot=one).module() for one in ("first", "last")
        )
        name = f"trunk.{network}.networks.0.0.weight"
        return not torch.equal(first.get_parameter(name), last.get_parameter(name))

    assert [moved(member, "encoder") for member in range(2)] == [True, True]
    assert [moved(member, "critic_encoder") for member in range(2)] == [False, True]
    assert np.isfinite(corral.load(tmp_path).value(np.zeros((1, 16, 16), np.float32)))


def test_a_cnn_takes_kernel_sizes_and_strides(tmp_path):
    trained(tmp_path / "run", (1, 21, 21), channels=(2, 3), kernel_sizes=(5, 3), strides=(2,))
    shapes = [
        tuple(one.shape)
        for name, one in corral.load(tmp_path / "run").module().named_parameters()
        if "weight" in name
    ]
    assert shapes[-3:] == [(2, 1, 5, 5), (3, 2, 3, 3), (256, 3 * 4 * 4)]
    with pytest.raises(corral.ConfigError, match="other strides"):
        settings = {"encoder": "spatial-softmax", "steps": 8}
        trained(tmp_path / "first", (1, 21, 21), **settings)
        trained(tmp_path / "second", (1, 21, 21), strides=(1,), init=tmp_path / "first", **settings)


@pytest.mark.parametrize(("kind", "reference"), [("gru", torch.nn.GRU), ("lstm", torch.nn.LSTM)])
def test_stacked_memories_act_as_torchs_own(kind, reference, tmp_path):
    ppo = SMALL | {"normalise_observations": False}
    trained(tmp_path, (3,), ppo, memory=kind, memory_size=5, memory_layers=3)
    module, stack = corral.load(tmp_path).module(), reference(3, 5, num_layers=3)
    for name, parameter in stack.named_parameters():
        tensor, side, layer = name.split("_")
        cell = {"l0": "", "l1": "1.", "l2": "2."}[layer] + {"ih": "on_inputs", "hh": "on_state"}[side]
        parameter.data.copy_(module.get_parameter(f"trunk.memory.{cell}.{tensor}").t())

    observations = torch.rand(6, 4, 3, generator=torch.Generator().manual_seed(0))
    expected = last_layer(module, torch.cat([stack(observations)[0], observations], dim=-1))
    memory = None
    for observation, action in zip(observations, expected, strict=True):
        taken, memory = module(observation, memory)
        torch.testing.assert_close(taken, action, atol=1e-6, rtol=1e-4)
