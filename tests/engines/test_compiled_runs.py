"""A compiled run learns what the plain one does. Code that cannot be compiled runs as it is, and the run says so."""

import dataclasses
import enum
import itertools
import math
import re
import typing
import warnings

import numpy as np
import pytest
import torch
from insides import bare_trainer, trainer_in
from needs import need_program
from own_agents import WithModel
from own_networks import Residual
from short_runs import throwaway
from unrepeatables import cases

import corral

pytestmark = pytest.mark.filterwarnings("error:The gradient step runs without")
SMALL = {"hidden": (8,), "fragment_steps": 8, "epochs": 2, "minibatch": 8}
REPLAY = {"hidden": (8,), "batch": 16, "warm_up_steps": 8, "fragment_steps": 4, "replay_steps": 100}
INLINE = {"env": "Pendulum-v1", "num_envs": 2, "backend": "inline", "threads": 1, "device": "cpu"}


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    need_program("c++")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp()))


@pytest.fixture
def compiling_only_on_request():
    """Here the plan decides as it does for users."""


class Prioritising(corral.TD3):
    def loss(self, batch):
        self.prioritise(batch.reward.abs() + 1)
        return super().loss(batch)


class Shape(enum.Enum):
    SQUARE = 2


@dataclasses.dataclass
class Choices:
    shape: Shape = Shape.SQUARE
    weights: tuple = (0.5, np.float32(2))


class Pair(typing.NamedTuple):
    mean: torch.Tensor
    wanted: torch.Tensor


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda context, values: values.clone())
    backward = staticmethod(lambda context, gradient: -gradient)


CHOICES, SCALE = Choices(), torch.ones(1, device="cpu")


@torch.no_grad()
def wanted(batch):
    return batch.action.clamp(-1, 1) * math.sqrt(np.log(2) * np.pi) * SCALE


def with_habits(networks, batch):
    """Ordinary Python that is the same at every call."""
    from torch.nn import functional

    pair = Pair(networks.actor(batch.observation), wanted(batch))
    terms = {
        "huber": functional.smooth_l1_loss(*pair),
        "power": Reversed.apply(pair.mean).pow(CHOICES.shape.value),
    }
    if len(terms) != 2:
        raise ValueError(f"{sorted(terms)} are not two")
    return sum(
        float(weight) * term.mean() for weight, term in zip(CHOICES.weights, terms.values(), strict=True)
    )


def dropping(inputs, outputs):
    layers = torch.nn.Linear(inputs, 8, bias=False), torch.nn.BatchNorm1d(8), torch.nn.Dropout(0.1)
    return torch.nn.Sequential(*layers, torch.nn.Linear(8, outputs))


def gentle(networks, batch):
    return networks.actor(batch.observation).square().mean()


def learned(between=lambda training: None, **chosen):
    """The parameters after four updates, and how many programs the gradient step has in the end."""
    with throwaway(corral.Config(**INLINE | chosen)) as training:
        for _ in itertools.islice(training, 4):
            between(training)
        learner = trainer_in(training).learner
        quick = getattr(learner._optimiser.apply, "quick", None)
        return learner.read_state()["parameters"].copy(), len(quick.programs) if quick else 0


PACED = {"value_clip": 0.1, "target_kl": 0.02, "learning_rate_schedule": "adaptive", "epochs": (1, 2)}
RUNS = {
    "replay": {"algo": Prioritising, "algo_settings": REPLAY, "population": 2},
    "fragments": {"algo": WithModel, "algo_settings": SMALL | PACED, "population": 2},
    "networks": {"ppo": SMALL, "actor": Residual, "critic": dropping, "extra_loss": with_habits},
    "grid": {"ppo": SMALL, "env": "MinAtar/Breakout-v1"},
}


@pytest.mark.parametrize("name", RUNS)
def test_it_learns_as_the_plain_step_does_while_settings_change(name):
    def between(training):
        training.set(learning_rate=2e-3, gamma=0.5)
        SCALE.neg_()  # It is read afresh, and four turns leave it as it was.

    (expected, none), (found, programs) = (learned(between, **RUNS[name], compile=on) for on in (False, True))
    assert (none, programs) == (0, 2 if name == "replay" else 1)
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_it_acts_as_the_plain_policy_does_also_once_the_normaliser_has_begun():
    """These observations are near 1000, so they are normalised from the end of the warm-up on."""
    chosen = INLINE | {"env": "toys:HitTheMark", "algo": Prioritising, "algo_settings": REPLAY}

    def actions(compile):
        with bare_trainer(corral.Config(**chosen, compile=compile)) as trainer:
            for _ in range(4):
                trainer.learn(trainer.collect())
            return trainer.collect().actions[0].copy()

    np.testing.assert_allclose(actions(True), actions(False), atol=1e-4)


def test_a_resumed_run_is_exactly_the_uninterrupted_one(tmp_path):
    chosen = INLINE | RUNS["replay"] | {"compile": True, "algo": corral.TD3, "population": 1}
    corral.train(corral.Config(**chosen, steps=64, out=tmp_path / "whole"))
    corral.train(corral.Config(**chosen, steps=32, out=tmp_path / "parts"))
    corral.resume(tmp_path / "parts", steps=64)
    whole, parts = (corral.load(tmp_path / name, snapshot="last").module() for name in ("whole", "parts"))
    torch.testing.assert_close(whole.state_dict(), parts.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("name", cases())
def test_python_that_would_be_frozen_runs_as_it_is_written(name):
    def run(compile):
        algo, callback, _ = cases()[name]
        return learned(
            callback, algo=algo, algo_settings={"fragment_steps": 8, "minibatch": 4}, compile=compile
        )

    expected, _ = run(False)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found, programs = run(True)
    (said,) = [str(one.message) for one in caught if "without being compiled" in str(one.message)]
    assert re.search(cases()[name][2], said) and not programs
    np.testing.assert_allclose(found, expected, atol=2e-5)


@pytest.mark.parametrize(
    ("chosen", "is_compiled"),
    [
        ({"algo": Prioritising, "steps": 20_000}, True),
        ({"algo": Prioritising, "minutes": 1}, True),
        ({"algo": Prioritising, "steps": 6_000}, False),
        ({"algo": Prioritising, "steps": 20_000, "compile": False}, False),
        ({"extra_loss": gentle}, True),
        ({"extra_loss": gentle, "steps": 5_000}, False),
        ({"env": "MinAtar/Breakout-v1", "steps": 50_000}, True),
        ({"engine": "torch"}, False),
        ({}, False),
    ],
)
def test_the_plan_compiles_own_code_and_grids_if_the_run_is_long(chosen, is_compiled):
    with bare_trainer(corral.Config(**INLINE | chosen)) as trainer:
        assert bool(trainer.learner.config.compile) == is_compiled
