"""ManiSkill and mjlab themselves, in other Pythons. docs/architecture.md says how to set them up."""

import os
from pathlib import Path

import numpy as np
import pytest
from needs import missing

import corral

pytestmark = pytest.mark.heavy
ON_THE_CPU = {"sim_backend": "physx_cpu", "render_backend": "cpu"}


def setting(name):
    return os.environ.get(name) or missing(f"set {name}, as docs/architecture.md describes")


@pytest.fixture
def maniskill(monkeypatch):
    manifest = next(Path(setting("CORRAL_TEST_MESALIB")).glob("share/vulkan/icd.d/lvp_icd*.json"))
    monkeypatch.setenv("VK_ICD_FILENAMES", str(manifest))
    return {"env": "maniskill/PickCube-v1", "python": setting("CORRAL_TEST_MANISKILL_PYTHON")}


@pytest.fixture
def mjlab(monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    return {"env": "mjlab/Mjlab-Cartpole-Balance", "python": setting("CORRAL_TEST_MJLAB_PYTHON")}


def test_maniskill_gives_camera_images_and_final_observations(maniskill):
    env_kwargs = {**ON_THE_CPU, "obs_mode": "rgb"}
    with corral.make_vec(
        **maniskill, env_kwargs=env_kwargs, max_episode_steps=3, autoreset_mode="SameStep"
    ) as envs:
        first, _ = envs.reset(seed=0)
        assert first in envs.observation_space
        results = [envs.step(np.ones((1, 8))) for _ in range(3)]
    observation, *_, info = results[-1]
    assert [one[3][0] for one in results] == [False, False, True]
    image = observation["sensor_data"]["base_camera"]["rgb"]
    assert image.shape == (1, 128, 128, 3) and image.std() > 10
    start = first["agent"]["qpos"][0]
    assert (
        abs(observation["agent"]["qpos"][0] - start).max()
        < abs(info["final_obs"][0]["agent"]["qpos"] - start).max()
    )
    assert not info["final_info"]["success"][0]


def test_maniskill_trains_and_evaluates_on_states(maniskill, tmp_path):
    settings = {"num_envs": 1, "steps": 128, "out": tmp_path / "run", "env_kwargs": ON_THE_CPU}
    corral.train(corral.Config(**maniskill, **settings))
    result = corral.evaluate(tmp_path / "run", episodes=1)
    assert (result.mean_length, result.info["success"]) == (50, 0)
    assert result.mean_return > 0


def pushing(observation, stops_short):
    """Get behind the cube, and push it until it is in the goal, or until it nearly is."""
    hand, goal, cube = (observation[0, start : start + 3] for start in (18, 25, 28))
    behind = cube - [0.035, 0, 0]
    if np.linalg.norm((hand - behind)[:2]) > 0.025:
        target = behind + np.array([-0.01, 0, 0.07])
    elif hand[2] > cube[2] + 0.01:
        target = behind
    else:
        distance = np.linalg.norm((goal - cube)[:2]) - (0.125 if stops_short else 0.05)
        target = cube + np.array([min(distance, 0.03) - 0.025, 0, 0])
    return np.clip([[*(10 * (target - hand)), -1]], -1, 1)


def test_on_maniskill_succeeding_is_worth_more_than_hovering(maniskill):
    """Both are played to the end of the episode, as a learner sees it."""
    from corral import sb3

    options = {**ON_THE_CPU, "control_mode": "pd_ee_delta_pos"}
    envs = sb3.make_vec("maniskill/PushCube-v1", 1, python=maniskill["python"], env_kwargs=options)
    rewards = {}
    for stops_short in (False, True):
        envs.seed(0)
        observation, done, rewards[stops_short] = envs.reset(), False, []
        while not done:
            observation, (reward,), (done,), (info,) = envs.step(pushing(observation, stops_short))
            rewards[stops_short].append(reward)
        assert info["success_once"] != stops_short and info["TimeLimit.truncated"]
    envs.close()

    def worth(rewards):
        return sum(0.99**step * reward for step, reward in enumerate(rewards))

    until_success = rewards[False][: rewards[False].index(1.0) + 1]
    assert worth(rewards[False]) > 1.5 * worth(rewards[True])
    assert worth(until_success) < worth(rewards[True])  # So it would be, if success ended the episode.


def test_mjlab_gives_both_groups_and_final_observations(mjlab):
    with corral.make_vec(**mjlab, num_envs=3, max_episode_steps=5, autoreset_mode="SameStep") as envs:
        assert envs.reset(seed=0)[0] in envs.observation_space
        results = [envs.step(np.ones((3, 1))) for _ in range(10)]
    assert [one[3].all() for one in results] == ([False] * 4 + [True]) * 2
    observation, *_, info = results[-1]
    assert abs(info["final_obs"][0]["critic"]).max() > 2 * abs(observation["critic"][0, 3:]).max()


def test_ppo_learns_mjlabs_cartpole(mjlab, tmp_path):
    own = {"fragment_steps": 16, "minibatch": 128, "learning_rate": 2e-3, "gamma": 0.95}
    settings = {"num_envs": 128, "max_episode_steps": 100, "steps": 120_000, "ppo": own}
    run = corral.train(corral.Config(**mjlab, **settings, out=tmp_path / "run"))
    assert "from the task's own rsl_rl configuration" in run.assumed["defaults"]
    assert any(name.startswith("info/Episode_Reward/") for name in run.metrics)
    score = corral.evaluate(tmp_path / "run", episodes=16).mean_return
    assert score > 4.5  # Acting at random earns 1.5, and the most is 5.


@pytest.mark.gpu
@pytest.mark.hardware
@pytest.mark.parametrize("simulator", ["maniskill", "mjlab"])
def test_a_population_trains_on_one_simulator_on_a_gpu(simulator, request, monkeypatch, tmp_path):
    chosen = request.getfixturevalue(simulator)
    monkeypatch.delenv("VK_ICD_FILENAMES", raising=False)
    corral.train(
        corral.Config(**chosen, gpus=0, population=4, num_envs=64, steps=20_000, out=tmp_path / "run")
    )
    assert corral.evaluate(tmp_path / "run", episodes=4).mean_return > 0
