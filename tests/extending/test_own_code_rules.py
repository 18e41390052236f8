"""The user's network is the same wherever it is built, and the user's code cannot change what is stored."""

import functools
import random

import numpy as np
import pytest
import torch
import unruly_networks
from gymnasium import spaces
from torch import nn
from toys import Sampled
from unruly_networks import Drawing

import corral

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::corral.CorralWarning")
SEEN = np.random.default_rng(0).uniform(-1, 1, (16, 3)).astype(np.float32)
OWN = {
    "ppo": {"ppo": {"fragment_steps": 16, "minibatch": 32, "epochs": 2, "hidden": (8,)}},
    "sac": {"sac": {"warm_up_steps": 16, "batch": 8, "hidden": (8,), "updates_per_step": 0.25}},
}


def env():
    return Sampled(spaces.Box(-1, 1, (3,), np.float32), spaces.Box(-1, 1, (2,), np.float32))


def config(folder, algo="ppo", **settings):
    own = OWN.get(algo, {"algo_settings": {"fragment_steps": 16, "minibatch": 32, "epochs": 2}})
    settings = {"env": env, "steps": 64, "num_envs": 2, "backend": "inline", **own, **settings}
    return corral.Config(algo=algo, out=folder, **settings)


def answers(policy):
    return np.column_stack([policy(SEEN), policy.value(SEEN)])


@pytest.fixture
def no_new_process(monkeypatch):
    """The trial in a new process takes seconds, and has a test of its own."""
    monkeypatch.setattr("sys.executable", "false")


class DrawingAgent(corral.Algorithm):
    learns_from = "fragments"

    def build(self):
        self.actor = Drawing(self.observation_size, self.action_size)

    def act(self, observation):
        return torch.distributions.Normal(self.actor(observation), 0.3)

    def value(self, critic_observation):
        return self.actor(critic_observation).sum(dim=1)

    def loss(self, batch):
        return -(self.act(batch.observation).log_prob(batch.action).sum(dim=1) * batch.advantage).mean()


@pytest.mark.parametrize("role", ["encoder", "actor", "critic", "algo"])
def test_drawn_constants_are_those_of_training_after_load_resume_and_init(role, tmp_path, no_new_process):
    code = {role: DrawingAgent if role == "algo" else Drawing}
    with corral.Training(config(tmp_path / "run", **code)) as training:
        list(training)
        expected = answers(training.policy())
    np.testing.assert_array_equal(answers(corral.load(tmp_path / "run", **code)), expected)
    with corral.Training.resume(tmp_path / "run", steps=128) as training:
        np.testing.assert_array_equal(answers(training.policy()), expected)
    with corral.Training(config(tmp_path / "next", init=str(tmp_path / "run"), seed=7, **code)) as training:
        np.testing.assert_array_equal(answers(training.policy()), expected)


def test_a_worker_acts_with_the_learners_constants(tmp_path):
    """With one gradient step for each fragment, the ratio of probabilities is 1 only if both have one network."""
    own = {"ppo": {"fragment_steps": 16, "minibatch": 32, "epochs": 1}, "backend": "process", "workers": 1}
    run = corral.train(config(tmp_path, encoder=Drawing, steps=32, **own))
    assert run.metrics["approximate_kl"][0] < 1e-9


def test_building_leaves_the_users_generators_alone(tmp_path, no_new_process):
    corral.train(config(tmp_path, encoder=Drawing))
    np.random.seed(5)
    random.seed(5)
    corral.load(tmp_path)(SEEN)
    assert np.random.random() == np.random.RandomState(5).random()
    assert random.random() == random.Random(5).random()


def test_a_saved_buffer_goes_with_the_constant_that_it_was_made_from(tmp_path, no_new_process):
    corral.train(config(tmp_path, actor=Drawing, population=2))
    gain = random.Random(0).uniform(1, 3)
    for member in range(2):
        saved = corral.load(tmp_path, member=member).module().get_buffer("actor.inverse_gain")
        assert saved.item() == pytest.approx(1 / gain)


@pytest.mark.parametrize(
    ("encoder", "cause"),
    [
        ("UnseededBuffer", "encoder.module.codes holds other values each time"),
        ("UnseededClosure", "other outputs each time it is built"),
        ("ReadsAGlobal", "DRAWN_ON_IMPORT holds other values in each process"),
        ("RunningMean", "changes itself"),
        ("ListedLayers", "keeps layers in the plain list"),
    ],
)
def test_a_network_that_cannot_be_built_again_is_refused_at_the_start(encoder, cause, tmp_path):
    with pytest.raises(corral.ConfigError, match=cause):
        corral.train(config(tmp_path / "run", encoder=getattr(unruly_networks, encoder)))
    assert not (tmp_path / "run").exists()


def test_constants_that_have_changed_since_training_are_refused(tmp_path, no_new_process, monkeypatch):
    corral.train(config(tmp_path, encoder=unruly_networks.ReadsAGlobal))
    drawn = unruly_networks.DRAWN_ON_IMPORT
    monkeypatch.setattr(unruly_networks, "DRAWN_ON_IMPORT", drawn * (1 + 2e-7))  # Another machine's rounding.
    corral.load(tmp_path)(SEEN)
    monkeypatch.setattr(unruly_networks, "DRAWN_ON_IMPORT", drawn.T)
    with pytest.raises(corral.ConfigError, match="not the network that was trained"):
        corral.load(tmp_path)(SEEN)
    with pytest.raises(corral.ConfigError, match="not the network that was trained"):
        corral.resume(tmp_path, steps=128)


def halved(tensor, in_place):
    return tensor.mul_(0.5) if in_place else tensor * 0.5


class Halving(nn.Linear):
    def __init__(self, inputs, outputs=4, *, in_place):
        super().__init__(inputs if isinstance(inputs, int) else 3, outputs)
        self.in_place = in_place

    def forward(self, seen):
        return super().forward(halved(seen, self.in_place))


def halving_loss(networks, batch, in_place):
    """It halves every field, and uses some."""
    names = (
        "observation",
        "critic_observation",
        "action",
        "reward",
        "advantage",
        "target",
        "log_probability",
    )
    fields = {name: halved(getattr(batch, name), in_place) for name in names if hasattr(batch, name)}
    error = networks.actor(fields["observation"]) - fields["action"]
    return error.square().mean() + networks.critic(fields["critic_observation"]).mean()


def halving_agent(in_place):
    class Agent(corral.Algorithm):
        learns_from = "fragments"
        defaults = {"spread": 0.8}

        def build(self):
            self.actor = nn.Linear(3, 2)
            self.critic = nn.Linear(3, 1)

        def act(self, observation):
            return torch.distributions.Normal(self.actor(halved(observation, in_place)), 0.3)

        def value(self, critic_observation):
            return self.critic(halved(critic_observation, in_place))[:, 0]

        def loss(self, batch):
            before = self.act(batch.observation).mean.square().mean()
            chance = self.act(batch.observation).log_prob(halved(batch.action, in_place)).sum(dim=1)
            error = self.value(batch.observation) - halved(batch.target, in_place)
            weight = halved(self.settings.spread, in_place)
            return weight * before + error.square().mean() - (chance * batch.advantage).mean()

    return Agent


@pytest.mark.parametrize(
    ("algo", "role", "population"),
    [
        *(("ppo", role, 1) for role in ("encoder", "actor", "critic", "extra_loss", "algo")),
        *(("sac", role, 1) for role in ("encoder", "actor", "extra_loss")),
        *(("ppo", role, 2) for role in ("encoder", "algo")),
    ],
)
def test_work_in_place_trains_the_same_policy(algo, role, population, tmp_path):
    def trained(in_place):
        code = functools.partial(halving_loss if role == "extra_loss" else Halving, in_place=in_place)
        given = {"algo": algo, role: halving_agent(in_place) if role == "algo" else code}
        with corral.Training(config(tmp_path / str(in_place), population=population, **given)) as training:
            list(training)
            return training.policy(member=0)

    in_place, plain = trained(True), trained(False)
    np.testing.assert_array_equal(answers(in_place), answers(plain))
    array, tensor, module = SEEN.copy(), torch.tensor(SEEN), in_place.module()
    for call in (in_place, in_place.value, in_place.distribution, module, module.value, module.distribution):
        call(array)
        call(tensor)
    assert (array == SEEN).all() and (tensor.numpy() == SEEN).all()


def wiping_policy(observation, state):
    first = observation[:, :2].clone()
    observation.zero_()
    return first, {}, state.add_(1)


def test_a_samplers_policy_cannot_change_the_recorded_steps():
    with corral.Sampler(
        env, wiping_policy, num_envs=2, backend="inline", initial_state=torch.zeros(1)
    ) as sampler:
        steps = sampler.sample(8)
    np.testing.assert_array_equal(steps.observation[..., :2], steps.action)
    assert steps.action.all() and not steps.state[:, 0].any()


def test_a_loaded_policy_refuses_fractions_for_whole_numbers(tmp_path):
    whole = functools.partial(Sampled, spaces.Box(0, 255, (2,), np.uint8), spaces.Discrete(2))
    corral.train(config(tmp_path, env=whole))
    assert corral.load(tmp_path)([3.0, 200.0]) in (0, 1)
    with pytest.raises(corral.ConfigError, match=r"holds 0\.5, but must be a whole number"):
        corral.load(tmp_path)([0.5, 1.0])


def test_a_policy_is_not_scored_on_values_for_which_it_has_no_input(tmp_path):
    def with_cells(count):
        return functools.partial(Sampled, spaces.Discrete(count), spaces.Discrete(2))

    corral.train(config(tmp_path, env=with_cells(4)))
    assert len(corral.evaluate(tmp_path, 2, env=with_cells(3)).returns) == 2
    with pytest.raises(corral.ConfigError, match="was 4 in training, and is now 5"):
        corral.evaluate(tmp_path, 2, env=with_cells(5))
