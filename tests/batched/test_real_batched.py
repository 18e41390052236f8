"""ManiSkill and mjlab themselves, each in a Python of its own. docs/simulators.md says how to set them up."""

import os
from pathlib import Path

import numpy as np
import pytest
from needs import missing

import corral

pytestmark = pytest.mark.heavy
ON_THE_CPU = {"sim_backend": "physx_cpu", "render_backend": "cpu"}


def setting(name):
    return os.environ.get(name) or missing(f"set {name}, as docs/simulators.md describes")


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
    corral.train(corral.Config(**mjlab, **settings, out=tmp_path / "run"))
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
