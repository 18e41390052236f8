"""BatchNorm, dropout and running means in the user's networks, held to what plain torch does."""

import copy
import functools
import types

import gymnasium
import numpy as np
import pytest
import torch
from tensor_toys import Aiming
from torch import nn

import corral
from corral.cli import main

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::corral.CorralWarning")
STEPS = 8
"""Of one fragment, which is one gradient step."""
SEEN = np.float32([[3, 9], [20, 400], [7, 0]])


class Counting(gymnasium.Env):
    """Shows its step's number, and that number's square."""

    observation_space = gymnasium.spaces.Box(-1e4, 1e4, (2,), np.float32)
    action_space = gymnasium.spaces.Box(-1, 1, (1,), np.float32)

    def __init__(self, spoilt_step=None):
        self._spoilt_step = spoilt_step
        self._number = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return shown(self._number), {}

    def step(self, action):
        self._number += 1
        reward = np.nan if self._number == self._spoilt_step else -abs(action[0])
        return shown(self._number), reward, False, False, {}


def shown(number):
    return np.float32([number, number**2])


def fragments(count):
    return torch.tensor(np.array([shown(number) for number in range(count * STEPS)])).split(STEPS)


class Statistics(nn.Module):
    """Every usual way of keeping a state."""

    def __init__(self, inputs, outputs=2):
        super().__init__()
        self.recent = nn.BatchNorm1d(2, momentum=0.6)
        self.overall = nn.BatchNorm2d(2, momentum=None)
        self.register_buffer("assigned", torch.zeros(2))
        self.register_buffer("in_place", torch.zeros(2))
        self.register_buffer("count", torch.tensor(0))
        self.register_buffer("has_seen", torch.tensor(False))
        self.head = nn.Sequential(nn.Dropout(), nn.Linear(2, outputs))

    def forward(self, seen):
        if self.training:
            self.assigned = 0.3 * self.assigned + 0.7 * seen.mean(dim=0).detach()
            self.in_place.add_(seen.sum(dim=0).detach())
            self.count += 2**24 + len(seen)  # More than float32 holds.
            self.has_seen = torch.ones_like(self.has_seen)
        normalised = self.recent(seen) + self.overall(seen[..., None, None]).flatten(1)
        return 0.1 * self.head(normalised + 1e-3 * self.assigned + self.count % 3)


class Agent(corral.Algorithm):
    learns_from = "fragments"

    def build(self):
        self.actor = Statistics(2, 1)

    def act(self, observation):
        return torch.distributions.Normal(self.actor(observation), 0.3)

    def loss(self, batch):
        return -(self.act(batch.observation).log_prob(batch.action).sum(dim=1) * batch.advantage).mean()


CODE = {
    "encoder": {"encoder": Statistics},
    "actor": {"actor": Statistics},
    "critic": {"critic": Statistics},
    "algo": {"algo": Agent},
}


def config(folder, updates=3, own=None, **settings):
    section = "algo_settings" if "algo" in settings else "ppo"
    own = {
        "fragment_steps": STEPS,
        "minibatch": STEPS,
        "epochs": 1,
        "normalise_observations": False,
        "learning_rate_schedule": "constant",
        **(own or {}),
    }
    usual = {"env": Counting, "num_envs": 1, "backend": "inline", "limit_outliers": False, section: own}
    return corral.Config(out=folder, steps=updates * STEPS, **usual | settings)


def tensors_of(policy, prefix):
    named = policy.module().state_dict()
    return {name.removeprefix(prefix): one for name, one in named.items() if name.startswith(prefix)}


def assert_buffers(tensors, reference):
    for name, expected in reference.named_buffers():
        torch.testing.assert_close(tensors[name], expected, msg=name)


def after(batches):
    reference = Statistics(2)
    for batch in batches:
        reference(batch)
    return reference


PREFIXES = {"encoder": "trunk.encoder.module.", "actor": "actor.", "critic": "critic.", "algo": "actor."}


@pytest.fixture(autouse=True)
def no_new_process(monkeypatch):
    """The trial in a new process takes seconds, and has a test of its own."""
    monkeypatch.setattr("sys.executable", "false")


@pytest.mark.parametrize("population", [1, 2])
@pytest.mark.parametrize("role", CODE)
def test_buffers_change_as_in_plain_torch(role, population, tmp_path):
    corral.train(config(tmp_path, population=population, **CODE[role]))
    policy = corral.load(tmp_path, member=population - 1, snapshot="last")
    assert_buffers(tensors_of(policy, PREFIXES[role]), after(fragments(3)))


@pytest.mark.gpu
@pytest.mark.parametrize("population", [1, 2])
def test_buffers_change_in_a_cuda_graph(population, tmp_path):
    corral.train(config(tmp_path, 5, population=population, algo=Agent, device="cuda"))
    assert_buffers(tensors_of(corral.load(tmp_path, snapshot="last"), "actor."), after(fragments(5)))


def test_members_keep_their_own_buffers(tmp_path):
    corral.train(config(tmp_path, 2, own={"epochs": [1, 2]}, population=2, encoder=Statistics))
    for member, epochs in enumerate([1, 2]):
        policy = corral.load(tmp_path, member=member, snapshot="last")
        batches = [batch for batch in fragments(2) for _ in range(epochs)]
        assert_buffers(tensors_of(policy, PREFIXES["encoder"]), after(batches))


def test_dropout_does_not_pass_for_a_change_of_policy(tmp_path):
    def actor(inputs, outputs):
        return nn.Sequential(nn.Dropout(), nn.Linear(inputs, outputs))

    own = {"target_kl": 1e-4, "epochs": 3, "learning_rate": 1e-12}
    with corral.Training(config(tmp_path, 1, own, actor=actor)) as training:
        (update,) = training
    assert update.metrics["minibatches"] == 3


def slow_average(space):
    return nn.BatchNorm1d(2, momentum=0.05)


def test_an_encoders_slow_average_has_arrived_after_the_first_update(tmp_path):
    corral.train(config(tmp_path, 1, encoder=slow_average))
    tensors, (seen,) = tensors_of(corral.load(tmp_path), PREFIXES["encoder"]), fragments(1)
    torch.testing.assert_close(tensors["running_mean"], seen.mean(dim=0), rtol=0.01, atol=0)
    torch.testing.assert_close(tensors["running_var"], seen.var(dim=0), rtol=0.01, atol=0)


def test_an_invalid_sample_leaves_no_trace(tmp_path):
    env = functools.partial(Counting, spoilt_step=STEPS)
    corral.train(config(tmp_path, 1, env=env, encoder=Peak))
    assert tensors_of(corral.load(tmp_path), PREFIXES["encoder"])["peak"] == STEPS - 2


class Peak(nn.Module):
    def __init__(self, space):
        super().__init__()
        self.register_buffer("peak", torch.zeros(()))

    def forward(self, seen):
        self.peak.clamp_(min=seen[:, 0].max())  # In either mode.
        return seen / 100


@pytest.mark.parametrize("role", ["encoder", "algo"])
def test_a_resumed_run_goes_on_bit_for_bit(role, tmp_path):
    settings = {"population": 2, "own": {"minibatch": 7}, **CODE[role]}  # The last minibatch has one sample.
    corral.train(config(tmp_path / "whole", 4, **settings))
    corral.train(config(tmp_path / "halves", 2, **settings))
    corral.resume(tmp_path / "halves", steps=4 * STEPS)
    whole, halves = (tensors_of(corral.load(tmp_path / name), "") for name in ("whole", "halves"))
    torch.testing.assert_close(halves, whole, rtol=0, atol=0)


def test_a_policy_its_module_and_its_export_act_in_eval_mode(tmp_path):
    corral.train(config(tmp_path / "run", algo=Agent))
    policy = corral.load(tmp_path / "run")
    reference = Statistics(2, 1).eval()
    reference.load_state_dict(tensors_of(policy, "actor."))
    expected = reference(torch.tensor(SEEN)).detach().numpy().clip(-1, 1)
    assert main(["export", str(tmp_path / "run"), "--out", str(tmp_path / "policy.pt")]) == 0
    for act in (policy, policy.module(), torch.jit.load(tmp_path / "policy.pt")):
        np.testing.assert_allclose(torch.as_tensor(act(torch.tensor(SEEN))).detach(), expected, atol=1e-5)


def test_a_module_in_training_mode_and_init_carry_the_buffers_on(tmp_path):
    corral.train(config(tmp_path / "run", 1, actor=Statistics))
    module = corral.load(tmp_path / "run").module().train()
    module(SEEN).sum().backward()
    corral.train(config(tmp_path / "next", 1, actor=Statistics, init=module))
    reference = after([*fragments(1), torch.tensor(SEEN), *fragments(1)])
    assert_buffers(tensors_of(corral.load(tmp_path / "next"), "actor."), reference)


class WithTarget(Agent):
    def build(self):
        super().build()
        self.target = copy.deepcopy(self.actor).requires_grad_(False).eval()
        self.other = nn.BatchNorm1d(2, affine=False)

    def loss(self, batch):
        self.target(batch.next_observation)
        self.follow(self.target, self.actor, 1.0)
        self.other(batch.observation)
        self.other.eval()(batch.next_observation)
        return super().loss(batch)


def test_a_target_follows_buffers_and_modes_that_the_user_sets_hold(tmp_path):
    corral.train(config(tmp_path, population=2, algo=WithTarget, own={"weight_decay": 0.5}))
    policy, reference = corral.load(tmp_path), nn.BatchNorm1d(2, affine=False)
    for batch in fragments(3):
        reference(batch)
    assert_buffers(tensors_of(policy, "other."), reference)
    assert_buffers(tensors_of(policy, "target."), after(fragments(3)))


@pytest.mark.parametrize("precision", ["float32", "bf16"])
def test_each_of_sacs_critics_has_statistics_of_its_own(precision, tmp_path):
    def critic(inputs, outputs):
        return nn.Sequential(nn.Linear(inputs, 4), nn.BatchNorm1d(4, momentum=None), nn.Linear(4, outputs))

    sac = {"warm_up_steps": 8, "batch": 8, "hidden": (8,), "updates_per_step": 0.25}
    settings = {"num_envs": 1, "population": 2, "backend": "inline", "precision": precision, "sac": sac}
    corral.train(
        corral.Config(env="Pendulum-v1", algo="sac", critic=critic, steps=32, out=tmp_path, **settings)
    )
    tensors = tensors_of(corral.load(tmp_path, critic=critic), "critic.")
    assert tensors["0.1.num_batches_tracked"] == tensors["1.1.num_batches_tracked"] > 0
    assert not torch.allclose(tensors["0.1.running_mean"], tensors["1.1.running_mean"])


class Shifted(Aiming):
    """The second worker's envs show cues that are larger by 10."""

    def __init__(self, num_envs, env_index=0):
        super().__init__(num_envs, env_index)
        self._shift = 10 * (env_index > 0)
        self.single_observation_space = gymnasium.spaces.Box(-20, 20, (1,), np.float32)

    def _draw(self):
        return super()._draw() + self._shift


def plain_average(space):
    return nn.BatchNorm1d(1, momentum=None)


def test_processes_that_train_one_member_average_their_statistics(tmp_path, monkeypatch):
    monkeypatch.undo()
    ppo = {"fragment_steps": 8, "minibatches": 2, "epochs": 1}
    shared = {"num_envs": 8, "workers": 2, "loop": "worker", "steps": 128, "ppo": ppo}
    corral.train(corral.Config(env=Shifted, encoder=plain_average, out=tmp_path, **shared))
    tensors = tensors_of(corral.load(tmp_path), PREFIXES["encoder"])
    assert tensors["running_mean"].item() == pytest.approx(5, abs=0.5)
    assert tensors["num_batches_tracked"] == 4


class Curious(Agent):
    def build(self):
        super().build()
        self.novelty = Statistics(2, 1).requires_grad_(False)

    def rewards(self, batch):
        return batch.reward + self.novelty(batch.observation)[:, 0]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_rewards_change_buffers_once_a_fragment(device, tmp_path):
    corral.train(config(tmp_path, own={"epochs": 2}, population=2, algo=Curious, device=device))
    assert_buffers(tensors_of(corral.load(tmp_path), "novelty."), after(fragments(3)))


class InAnObject(Curious):
    def build(self):
        super().build()
        self.scale = types.SimpleNamespace(mean=0.0)

    def rewards(self, batch):
        self.scale.mean = 0.9 * self.scale.mean + 0.1 * batch.reward.mean()
        return batch.reward - self.scale.mean


class InAnAttribute(nn.Module):
    def __init__(self, space):
        super().__init__()
        self.mean = torch.zeros(2)

    def forward(self, seen):
        if not self.training:
            return seen - self.mean
        self.mean = 0.9 * self.mean + 0.1 * seen.mean(dim=0)
        return seen


class Growing(Peak):
    def forward(self, seen):
        self.peak = torch.maximum(self.peak, seen.amax(dim=0))
        return seen


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ({"encoder": InAnAttribute}, "in a buffer"),
        ({"algo": InAnObject}, "changes self.scale.mean"),
        ({"encoder": Growing}, "its full shape"),
    ],
)
def test_a_state_that_cannot_be_saved_is_refused(code, cause, tmp_path):
    with pytest.raises(corral.ConfigError, match=cause):
        corral.train(config(tmp_path, **code))
