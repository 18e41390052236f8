"""PufferLib, Meta-World, Isaac Lab's games, and the defaults for ManiSkill and for Brax's PPO, on stand-ins."""

import tomllib

import numpy as np
import pytest

import corral
from corral.host.simulators.task_defaults import of_brax

pytestmark = [
    pytest.mark.usefixtures("new_process"),
    pytest.mark.filterwarnings("ignore:This simulator resets inside"),
]


def stored_ppo(run):
    return tomllib.loads((run.folder / "config.toml").read_text())["ppo"]


def test_a_native_puffer_env_trains_and_its_reports_become_metrics(config):
    metrics = corral.train(config("pufferlib:Corridor", num_envs=4)).metrics
    assert (metrics["length_mean"].item(), metrics["info/score"].item()) == (3, 7)


def test_an_env_that_pufferlib_emulates_is_taken_out_of_its_wrapper():
    with corral.make_vec("pufferlib:GymnasiumPufferEnv", 2, backend="inline") as envs:
        assert envs.reset(seed=0)[0].shape == (2, 4)


@pytest.mark.parametrize(
    ("env", "words"),
    [
        ("pufferlib:Serial", "name the env's own class"),
        ("Meta-World/ML10-train", "only as a vector env. Name it vector/Meta-World/ML10-train"),
        ("isaaclab_agents:unjoined", "return isaaclab.envs.multi_agent_to_single_agent"),
        ("vector/Meta-World/ML10-train", "has 3 envs, but 4 are needed. It ignores the size"),
        ("Meta-World/MT10/10", "numbers 0 to 9"),
    ],
)
def test_a_refusal_names_its_cause(env, words):
    with pytest.raises(corral.ConfigError, match=words):
        corral.make_vec(env, 4, backend="inline")


def test_one_policy_acts_for_all_agents_of_an_isaac_lab_task():
    name = "isaaclab_agents:isaaclab/Isaac-Pair"
    with corral.make_vec(name, 2, backend="inline", autoreset_mode="SameStep") as envs:
        envs.reset()
        observation, reward, _, truncated, info = [envs.step(np.zeros((2, 2))) for _ in range(3)][-1]
    assert (observation["policy"].tolist(), reward.tolist()) == ([[0, 0]] * 2, [2, 2])
    assert truncated.all() and info["final_obs"][0]["policy"].tolist() == [3, -3]


def test_mt10_shows_each_env_its_task_and_follows_the_seed():
    with corral.make_vec("Meta-World/MT10", backend="inline") as envs:
        first, again = (envs.reset(seed=3)[0].copy() for _ in range(2))
    assert first[:, 1:].tolist() == np.eye(10).tolist()
    assert (first == again).all() and len(set(first[:, 0])) == 10


def test_an_evaluation_on_mt10_plays_every_task(config):
    run = corral.train(config("Meta-World/MT10", num_envs=None))
    assert sorted(corral.evaluate(run.folder, 3).returns) == list(range(10))


def test_maniskills_objects_follow_the_seed():
    def sizes(seed):
        with corral.make_vec("maniskill/PickCube-v1", 2, backend="inline") as envs:
            return envs.reset(seed=seed)[1]["object_size"].tolist()

    assert sizes(1) == sizes(1) != sizes(2)


def test_maniskill_is_evaluated_on_other_objects_than_it_trained_on(config):
    run = corral.train(config("maniskill/PickCube-v1"))
    evaluated = corral.evaluate(run.folder, 2).info["object_size"]
    assert abs(run.metrics["info/object_size"].item() - evaluated) > 1e-3


@pytest.mark.parametrize(
    ("env", "gamma"), [("maniskill/PickCube-v1", 0.8), ("maniskill/Walk-v1", 0.99), ("mani_skill:made", 0.8)]
)
def test_maniskills_discount_goes_by_the_tasks_own_limit(config, env, gamma):
    ppo = stored_ppo(corral.train(config(env)))
    assert (ppo["gamma"], ppo["minibatches"]) == (gamma, 4)


@pytest.mark.parametrize(("population", "num_envs", "minibatches"), [(1, 12, 6), (4, 12, 6), (1, 40, 8)])
def test_braxs_batch_size_counts_one_members_rows(config, population, num_envs, minibatches):
    trainer = {"batch_size": 2, "num_minibatches": 8, "augment_pixels": True}
    trainer["network_factory"] = {"value_hidden_layer_sizes": (4,)}

    def made(num_envs):
        env = __import__("mani_skill").limited(num_envs=num_envs)
        env.task_defaults = of_brax(trainer, 1)
        return env

    run = corral.train(config(made, population=population, num_envs=num_envs))
    assert stored_ppo(run)["minibatches"] == minibatches
    assert "augment_pixels" in run.assumed["defaults"]
