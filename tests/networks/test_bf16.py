"""bf16 reaches a CNN's learning on the CPU, and the user hears if the processor lacks it."""

import warnings

import numpy as np
import pytest
import torch
from insides import bare_trainer
from senses import FindTheSquare, metrics, train
from torch.utils._python_dispatch import TorchDispatchMode

import corral
from corral.learning import arithmetic
from corral.policy.parameters import Mlp
from corral.policy.torch.networks import run

pytestmark = pytest.mark.filterwarnings("ignore:precision is bf16")

TINY = {"env_kwargs": {"reach": 1}, "channels": (4, 4), "num_envs": 2, "precision": "bf16"}
REPLAY = {"warm_up_steps": 0, "batch": 4, "fragment_steps": 2, "hidden": (8,)}
SETTINGS = {"ppo": {"fragment_steps": 4, "epochs": 1}, "sac": REPLAY, "td3": REPLAY}


class Convolutions(TorchDispatchMode):
    """Notes the dtype and layout of the maps that torch's convolutions get, forward and backward."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        name = operator.overloadpacket.__name__
        if name.startswith("convolution"):
            maps = arguments[0]
            self.seen.add((name, maps.dtype, maps.is_contiguous(memory_format=torch.channels_last)))
        return operator(*arguments, **keywords or {})


@pytest.mark.parametrize(
    ("algo", "encoder", "population"),
    [("ppo", "cnn", 1), ("ppo", "residual", 2), ("sac", "cnn", 2), ("td3", "grid", 2)],
)
def test_every_convolution_of_learning_is_in_bf16_with_the_channels_last(algo, encoder, population):
    settings = {"algo": algo, algo: SETTINGS[algo], "encoder": encoder, "population": population}
    with bare_trainer(
        corral.Config(env=FindTheSquare, backend="inline", device="cpu", **TINY, **settings)
    ) as trainer:
        fragment = trainer.collect()
        with Convolutions() as convolutions:
            trainer.learn(fragment)

    assert convolutions.seen == {
        (name, torch.bfloat16, True) for name in ("convolution", "convolution_backward")
    }


def test_it_reaches_a3cs_actors():
    config = corral.Config(env=FindTheSquare, algo="a3c", backend="inline", threads=1, workers=1, **TINY)
    with bare_trainer(config) as trainer, Convolutions() as convolutions:
        trainer.collect()
    assert {dtype for name, dtype, _ in convolutions.seen if name.endswith("backward")} == {torch.bfloat16}


def test_it_has_float32s_gradients_and_leaves_ppos_ratios_at_one(tmp_path):
    ppo = {"fragment_steps": 32, "epochs": 1, "learning_rate": 0, "initial_deviation": 0.1, "clip": 0.02}
    settings = TINY | {"ppo": ppo, "population": 2, "steps": 64}
    exact = metrics(train(tmp_path / "exact", FindTheSquare, **settings | {"precision": "float32"}))
    rounded = metrics(train(tmp_path / "rounded", FindTheSquare, **settings))

    for one, other in zip(exact, rounded, strict=True):
        assert other["gradient_norm"] == pytest.approx(one["gradient_norm"], rel=0.05)
        assert other["clip_fraction"] == 0


@pytest.mark.parametrize("hidden_layers", [0, 1])
def test_a_large_value_keeps_its_fraction(hidden_layers):
    critic = Mlp((1, *[1] * hidden_layers, 1), "relu")
    weight, bias, last_weight, last_bias = 1, 0, 0.25, 1000
    parameters = torch.tensor([[weight, bias] * hidden_layers + [last_weight, last_bias]])
    with torch.autocast("cpu", torch.bfloat16):
        value = run(critic, parameters, torch.ones(1, 1, 1))

    np.testing.assert_array_equal(value, [[[1000.25]]])


@pytest.mark.parametrize("is_native", [False, True])
def test_a_processor_without_it_is_named_once(is_native, monkeypatch, tmp_path):
    monkeypatch.setattr(arithmetic, "has_native_bf16", lambda: is_native)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train(tmp_path, FindTheSquare, ppo=SETTINGS["ppo"], steps=24, **TINY)

    told = [one for one in caught if "--precision float32" in str(one.message)]
    assert len(told) == (not is_native)
