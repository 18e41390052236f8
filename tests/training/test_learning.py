"""Tiny envs with known optima are solved, on both engines and with any kind of space."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from insides import bare_trainer
from needs import need_module
from toys import Counter, HitTheMark, MatchTheCue, Sampled

import corral
from corral.learning.engines import quickest_loader

pytestmark = pytest.mark.filterwarnings("ignore:This env has no time limit")
both_engines = pytest.mark.parametrize("engine", ["fused", "torch"])

PPO = {
    "fragment_steps": 32,
    "epochs": 4,
    "minibatch": 128,
    "learning_rate": 5e-3,
    "hidden": (32,),
    "gamma": 0.5,
}
SAC = {
    "hidden": (32,),
    "batch": 64,
    "warm_up_steps": 128,
    "actor_learning_rate": 1e-2,
    "critic_learning_rate": 1e-2,
}


def trained(tmp_path, **settings):
    return corral.train(
        corral.Config(**{"out": tmp_path, "backend": "inline", "threads": 1, "device": "cpu", **settings})
    )


@both_engines
@pytest.mark.parametrize(("env", "least"), [(MatchTheCue, 4), (HitTheMark, -0.1)])
def test_every_ppo_member_finds_the_optimum(engine, env, least, tmp_path):
    run = trained(
        tmp_path,
        env=env,
        engine=engine,
        population=2,
        steps=10_000 if env is MatchTheCue else 20_000,
        ppo=PPO,
    )
    assert run.engine == engine
    for member in range(2):
        assert corral.evaluate(run.folder, 32, member=member).mean_return >= least


@both_engines
def test_every_sac_member_finds_the_optimum(engine, tmp_path):
    settings = {**SAC, "normalise_observations": True}
    run = trained(tmp_path, env=HitTheMark, algo="sac", engine=engine, population=2, steps=700, sac=settings)
    for member in range(2):
        assert (
            corral.evaluate(run.folder, 32, member=member).mean_return >= -0.1
        )  # The best fixed action earns -0.5.


class Nested(gymnasium.Env):
    """The right action is two bits: one is hidden in a Tuple of Discretes, and one in a small uint8 array."""

    observation_space = spaces.Dict(
        cue=spaces.Tuple([spaces.Discrete(2), spaces.Discrete(3)]),
        sensor=spaces.Dict(levels=spaces.Box(0, 255, (4,), np.uint8)),
    )

    def __init__(self, actions):
        kinds = {
            "binary": spaces.MultiBinary(2),
            "multi": spaces.MultiDiscrete([2, 3]),
            "box": spaces.Box(0, 1, (2,)),
        }
        self.action_space = kinds[actions]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bits = self.np_random.integers(2, size=2)
        self.seen = {"cue": (self.bits[0], 2), "sensor": {"levels": np.full(4, 200 * self.bits[1], np.uint8)}}
        return self.seen, {}

    def step(self, action):
        assert action in self.action_space
        return self.seen, -np.abs(action - self.bits).sum(), True, False, {}


@both_engines
@pytest.mark.parametrize("actions", ["binary", "multi", "box"])
def test_nested_observations_and_compound_actions(engine, actions, tmp_path):
    sac = {"algo": "sac", "steps": 500, "sac": {**SAC, "normalise_observations": True}}
    own = sac if actions == "box" else {"steps": 3000, "ppo": PPO}
    policy = corral.load(
        trained(tmp_path, env=Nested, env_kwargs={"actions": actions}, engine=engine, **own).folder
    )
    env = Nested(actions)
    for seed in range(8):
        assert env.step(policy(env.reset(seed=seed)[0]))[1] > -0.5


def test_sac_replays_depth_images_in_millimetres(tmp_path):
    depth = spaces.Box(0, 65535, (16, 16), np.uint16)
    sac = {"hidden": (4,), "batch": 4, "warm_up_steps": 24}
    run = trained(
        tmp_path, env=lambda: Sampled(depth, spaces.Box(-1, 1)), algo="sac", steps=32, channels=(2,), sac=sac
    )
    assert np.isfinite(corral.load(run.folder)(depth.sample())).all()


class Unchanging(Counter):
    def step(self, action):
        return np.zeros(1, np.float32), *super().step(action)[1:]

    def reset(self, **arguments):
        return super().reset(**arguments)[0].copy(), {}


@both_engines
@pytest.mark.parametrize("algo", ["ppo", "sac"])
@pytest.mark.parametrize(("ending", "value"), [("truncated", 4), ("terminated", 1.6)])
def test_the_critic_reaches_the_known_value_across_time_limits(engine, algo, ending, value):
    """With reward 1 and discount 0.75 the value is 4. If every second step is the end, v = 1 + 0.75 v / 2."""
    own = {
        "ppo": {
            **PPO,
            "gamma": 0.75,
            "gae_lambda": 0,
            "normalise_rewards": False,
            "learning_rate": 0.02,
            "epochs": 10,
            "fragment_steps": 4,
        },
        # Rewards this large make the entropy bonus negligible.
        "sac": {
            **SAC,
            "gamma": 0.75,
            "tau": 0.2,
            "reward_scale": 10,
            "target_entropy": -50,
            "critic_learning_rate": 0.03,
        },
    }
    settings = {
        "env": Unchanging,
        "env_kwargs": {"length": 2, "ending": ending},
        "engine": engine,
        algo: own[algo],
    }
    with bare_trainer(
        corral.Config(algo=algo, steps=64 * 40, backend="inline", threads=1, device="cpu", **settings)
    ) as trainer:
        metrics = [trainer.learn(trainer.collect()) for _ in range(40 if algo == "ppo" else 20)]
        if algo == "sac":
            estimate = np.mean([row["value"] for row in metrics[-5:]]) / 10
        else:
            critic = quickest_loader()(
                trainer.learner.architecture.critic, trainer.learner.part("critic"), np.zeros(1, int)
            )
            estimate = critic(np.zeros((1, 1), np.float32)).item()
    assert estimate == pytest.approx(value, rel=0.06)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("env", "algo", "steps", "members", "least"),
    [
        ("CartPole-v1", "ppo", 200_000, 5, 475),
        ("Hopper-v5", "ppo", 1_000_000, 5, 2000),
        ("HalfCheetah-v5", "ppo", 1_000_000, 5, 1400),
        ("Pendulum-v1", "sac", 20_000, 3, -200),
        ("PandaReachDense-v3", "sac", 30_000, 3, 0.9),
        ("HalfCheetah-v5", "sac", 1_000_000, 1, 8500),
    ],
)
def test_default_settings_reach_published_levels(env, algo, steps, members, least, tmp_path):
    """Members share nothing, so they serve as seeds. Panda is scored by its rate of success."""
    need_module(*(["panda_gym"] if "Panda" in env else ["mujoco"] if "v5" in env else []))
    run = corral.train(corral.Config(env=env, algo=algo, steps=steps, population=members, out=tmp_path))
    results = [corral.evaluate(run.folder, 50, member=member) for member in range(members)]
    scores = [result.info.get("is_success", result.mean_return) for result in results]
    print(env, algo, np.round(scores, 2))
    assert np.median(scores) >= least
