"""On a GPU the user's networks and losses are replayed as CUDA graphs, unless that would freeze their Python."""

import itertools
import re
import warnings

import numpy as np
import pytest
import torch
from insides import trainer_in
from own_networks import Residual
from short_runs import throwaway
from tensor_toys import Aiming
from unrepeatables import cases

import corral
from corral.policy.torch.graphs import Graphed

pytestmark = pytest.mark.gpu
SMALL = {"hidden": (8,), "fragment_steps": 8, "epochs": 2, "minibatch": 8}
INLINE = {"env": "Pendulum-v1", "num_envs": 2, "backend": "inline", "threads": 1, "compile": False}


def encoder(space):
    return torch.nn.Sequential(torch.nn.Linear(space.shape[0], 8, bias=False), torch.nn.BatchNorm1d(8))


def gentle(networks, batch):
    return networks.actor(batch.observation).square().mean()


def learned(between=lambda: None, **chosen):
    with throwaway(corral.Config(**INLINE | chosen)) as training:
        for _ in itertools.islice(training, 3):
            between()
        return trainer_in(training).learner.read_state()["parameters"].copy()


@pytest.fixture
def captures(monkeypatch):
    """The names of the functions that have become graphs."""
    names, capture = [], Graphed._capture

    def noting(self, *arguments):
        names.append(getattr(self._function, "func", self._function).__name__)
        return capture(self, *arguments)

    monkeypatch.setattr(Graphed, "_capture", noting)
    return names


@pytest.mark.filterwarnings("error:.*without a CUDA graph")
@pytest.mark.parametrize("population", [1, 2])
def test_own_networks_and_a_loss_are_one_graph_that_equals_the_cpu(population, captures):
    chosen = {
        "ppo": SMALL,
        "encoder": encoder,
        "actor": Residual,
        "extra_loss": gentle,
        "population": population,
    }
    on_gpu = learned(**chosen, device="cuda:0")
    assert captures.count("_apply") == 1
    np.testing.assert_allclose(on_gpu, learned(**chosen, device="cpu"), atol=5e-5)


class Recurrent(torch.nn.Module):
    """Reads its inputs as a sequence."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.cells = torch.nn.GRU(1, outputs, batch_first=True)

    def forward(self, inputs):
        return self.cells(inputs[..., None])[0][:, -1]


@pytest.mark.hardware
@pytest.mark.filterwarnings("ignore:RNN module weights")
def test_torchs_own_recurrent_layer_learns_as_on_the_cpu():
    on_gpu, on_cpu = (learned(ppo=SMALL, actor=Recurrent, device=device) for device in ("cuda:0", "cpu"))
    np.testing.assert_allclose(on_gpu, on_cpu, atol=5e-5)


def test_they_also_act_as_a_graph_beside_a_simulator(captures):
    learned(env=Aiming, env_kwargs={"device": "cuda:0"}, num_envs=4, ppo=SMALL, actor=Residual, loop="worker")
    assert captures.count("_choose") == captures.count("_apply") == 1


@pytest.mark.parametrize("name", ["counter", "branch", "mask", "random", "class"])
def test_python_that_would_be_frozen_runs_without_a_graph(name):
    def run(device):
        algo, callback, _ = cases()[name]
        return learned(
            callback, algo=algo, algo_settings={"fragment_steps": 8, "minibatch": 4}, device=device
        )

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        on_gpu = run("cuda:0")
    (said,) = [str(one.message) for one in caught if "without a CUDA graph" in str(one.message)]
    assert re.search(cases()[name][2], said)
    np.testing.assert_allclose(on_gpu, run("cpu"), atol=2e-5)
