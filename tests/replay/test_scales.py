"""Learning from replay whatever the units of the observations and rewards, and exploration over resumes."""

import gymnasium
import numpy as np
import pytest
import torch
from curricula import assert_same_run, train_until
from gymnasium import spaces
from tensor_toys import Aiming

import corral

QUICK = {"backend": "inline", "threads": 1, "device": "cpu", "max_episode_steps": 20}
SMALL = {"hidden": (32,), "batch": 32, "warm_up_steps": 256}


class Gauge(gymnasium.Env):
    """Reads `low` or `low + gap`, beside some noise. It pays for pushing up at the higher reading, and else down."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, low=0.0, gap=1.0, noise=1.0):
        self.low, self.gap, self.noise = low, gap, noise

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._read(), {}

    def step(self, action):
        reward = action[0] if self.is_high else -action[0]
        return self._read(), float(reward), False, False, {}

    def _read(self):
        self.is_high = self.np_random.random() < 0.5
        return np.array([self.low + self.gap * self.is_high, self.noise * self.np_random.normal()])


class Switch(Gauge):
    action_space = spaces.Discrete(2)

    def step(self, action):
        return super().step([2 * action - 1])


GAUGES = [
    {"low": 500.0, "gap": 2.0},
    {"low": -7.0, "gap": 1.0},
    {"low": 0.0, "gap": 1e-7},
    {"low": 0.0, "gap": 1e5},
    {"low": 1.7e9, "gap": 1.0},
    {"low": 1.0, "gap": 1e-9},
    {"low": 0.0, "gap": 1.0, "noise": 1e4},
]


def train(out, env, algo, own=(), **chosen):
    config = corral.Config(env=env, algo=algo, out=out, **{algo: SMALL | dict(own)}, **QUICK | chosen)
    return corral.train(config)


def readings(low, gap, noise=1.0):
    return np.array([[low, noise / 2], [low + gap, noise / 2]])


@pytest.mark.parametrize(
    ("algo", "env", "own"),
    [
        ("sac", Gauge, {"actor_learning_rate": 3e-3, "temperature": 0.1}),
        ("td3", Gauge, {}),
        ("dqn", Switch, {}),
    ],
)
def test_a_gauge_is_learned_in_any_units(algo, env, own, tmp_path):
    train(tmp_path, env, algo, own | {"gamma": 0.5}, env_kwargs=GAUGES, population=len(GAUGES), steps=1280)
    for member, gauge in enumerate(GAUGES):
        at_low, at_high = corral.load(tmp_path, member=member)(readings(**gauge)).ravel()
        assert at_high - at_low > 0.9, gauge


@pytest.mark.parametrize(("algo", "engine"), [("sac", "fused"), ("td3", "torch")])
def test_ordinary_features_are_learned_as_without_a_normaliser_to_the_last_bit(algo, engine, tmp_path):
    parameters = []
    for name, own in {"default": {}, "off": {"normalise_observations": False}}.items():
        train(tmp_path / name, Gauge, algo, own, env_kwargs={"noise": 9.0}, steps=320, engine=engine)
        parameters.append(
            torch.nn.utils.parameters_to_vector(corral.load(tmp_path / name).module().parameters())
        )
    assert torch.equal(*parameters)


def test_a_loss_sees_an_odd_feature_normalised_and_its_neighbour_as_it_is(tmp_path):
    seen = []

    def note(networks, batch):
        seen.append(torch.cat([batch.observation, batch.next_observation]))
        return 0 * networks.actor(batch.observation).sum()

    train(tmp_path, Gauge, "sac", env_kwargs={"low": 1e9, "noise": 9.0}, steps=288, extra_loss=note)
    gauge, noise = torch.cat(seen[-32:]).T
    np.testing.assert_allclose(gauge.abs(), 1, atol=0.2)
    assert noise.abs().max() > 15


def test_a_partly_normalised_policy_acts_alike_as_a_module_and_as_the_start_of_a_run(tmp_path):
    gauge = {"low": 500.0, "gap": 2.0}
    train(tmp_path / "first", Gauge, "sac", env_kwargs=gauge, steps=288)
    observations = np.array([[500, 0.5], [502, 11], [502, 14]])
    policy = corral.load(tmp_path / "first")
    actions = policy(observations)
    assert actions[1] != actions[2]
    np.testing.assert_allclose(policy.module()(observations).detach(), actions, atol=1e-5)
    train(
        tmp_path / "second",
        Gauge,
        "sac",
        {"actor_learning_rate": 0},
        env_kwargs=gauge,
        steps=288,
        init=policy,
    )
    np.testing.assert_allclose(corral.load(tmp_path / "second")(observations), actions, atol=0.03)


def test_a_run_that_starts_from_raw_weights_keeps_its_inputs_raw(tmp_path):
    chosen = {"env_kwargs": {"low": 4.0}, "steps": 288}
    train(tmp_path / "raw", Gauge, "sac", {"normalise_observations": False}, **chosen)
    train(tmp_path / "next", Gauge, "sac", {"actor_learning_rate": 0}, init=str(tmp_path / "raw"), **chosen)
    before, after = (corral.load(tmp_path / name)(readings(4, 1)) for name in ("raw", "next"))
    assert (before == after).all()


@pytest.mark.parametrize(("first", "second"), [(True, None), (None, True)])
def test_dqn_starts_from_an_agent_that_normalised_whether_or_not_it_was_told_to(first, second, tmp_path):
    chosen = {"env_kwargs": {"low": 500.0}, "steps": 288}
    train(tmp_path / "first", Switch, "dqn", {"normalise_observations": first}, **chosen)
    own = {"normalise_observations": second, "learning_rate": 0}
    train(tmp_path / "second", Switch, "dqn", own, init=str(tmp_path / "first"), **chosen)
    before, after = (corral.load(tmp_path / name).value(readings(500, 1)) for name in ("first", "second"))
    np.testing.assert_allclose(before, after, atol=0.05)


def test_a_resume_is_exact_when_members_with_other_origins_copy_each_other(tmp_path):
    chosen = {"env_kwargs": [{"low": 1e9}, {"low": 2e9}], "population": 2, "pbt": True, "pbt_steps": 96}
    chosen |= {"algo": "sac", "sac": SMALL | {"warm_up_steps": 32}, "steps": 256, "log_steps": 32, **QUICK}
    corral.train(corral.Config(env=Gauge, out=tmp_path / "unbroken", **chosen))
    train_until(corral.Config(env=Gauge, out=tmp_path / "stopped", **chosen), 128)
    corral.resume(tmp_path / "stopped", env=Gauge)
    assert_same_run(tmp_path / "stopped", tmp_path / "unbroken")


class AimingFromAfar(Aiming):
    def __init__(self, num_envs, **options):
        super().__init__(num_envs, **options)
        self.single_observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float64)

    def _draw(self):
        return super()._draw().double() + 1e9


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_a_batch_of_tensors_is_normalised_in_its_worker(device, tmp_path):
    chosen = {"env_kwargs": {"device": device}, "device": device, "loop": "worker", "num_envs": 16}
    train(
        tmp_path,
        AimingFromAfar,
        "td3",
        {"gamma": 0, "learning_rate": 0.01},
        steps=640,
        max_episode_steps=None,
        **chosen,
    )
    at_low, at_high = corral.load(tmp_path)(1e9 + np.array([[-0.8], [0.8]])).ravel()
    assert at_high - at_low > 0.8


class Lottery(Switch):
    """Action 0 pays 2 units. Action 1 pays 40 in one draw of five: its median is 0, and its mean 8."""

    def __init__(self, unit=1.0):
        super().__init__(gap=0, noise=0)
        self.unit = unit

    def step(self, action):
        prize = 40 * (self.np_random.random() < 0.2) if action else 2
        return self._read(), self.unit * prize, True, False, {}


@pytest.mark.parametrize(
    ("engine", "own"),
    [
        ("fused", {}),
        ("fused", {"prioritised": True}),
        ("fused", {"atoms": 21}),
        ("torch", {"prioritised": True}),
    ],
)
def test_dqn_learns_the_mean_in_any_unit_of_reward(engine, own, tmp_path):
    units = [1e-4, 1, 1000]
    own = own | {"learning_rate": 0.02, "updates_per_step": 0.125, "batch": 128, "final_epsilon": 0.5}
    envs = [{"unit": unit} for unit in units]
    chosen = {"population": 3, "steps": 2560, "engine": engine}
    run = train(tmp_path, Lottery, "dqn", own, env_kwargs=envs, **chosen)
    for member, unit in enumerate(units):
        policy = corral.load(tmp_path, member=member)
        assert policy([0, 0]) == 1
        assert policy.value([0, 0]) / unit == pytest.approx(8, abs=1.5)
        assert 2 < run.metrics["value"][member] / unit < 9


@pytest.mark.filterwarnings("ignore:The learning rate now falls")
@pytest.mark.parametrize("engine", ["fused", "torch"])
def test_exploration_falls_at_its_first_pace_however_often_a_run_is_made_longer(engine, tmp_path):
    def epsilon():
        return 2 * corral.load(tmp_path).distribution(np.zeros(2)).probs.min().item()

    own = {"exploration_fraction": 1, "final_epsilon": 0.2, "warm_up_steps": 0, "updates_per_step": 0.01}
    config = corral.Config(
        env=Switch, algo="dqn", dqn=own, steps=256, log_steps=64, engine=engine, out=tmp_path, **QUICK
    )
    with corral.Training(config) as training:
        next(run for run in training if run.step == 64)
    found = [epsilon()]
    for steps, stop in [(1000, 128), (50_000, 192), (400, 320), (10**6, 384)]:
        with corral.Training.resume(tmp_path, steps=steps, env=Switch) as training:
            next(run for run in training if run.step == stop)
        found.append(epsilon())
    np.testing.assert_allclose(found, [0.8, 0.6, 0.4, 0.2, 0.2], atol=1e-4)
