"""The adapters of simulators that need a GPU, on stand-ins that enforce their documented traps."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import corral

STAND_INS = Path(__file__).with_name("stand_ins")


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch):
    monkeypatch.chdir(STAND_INS)  # Workers import from the current folder.


def run(envs, steps):
    return [envs.step(np.zeros((envs.num_envs, 1))) for _ in range(steps)]


def test_isaac_gym_starts_with_real_observations_and_tells_time_outs_from_falls():
    with corral.make_vec("isaacgym/Hand", 2, python=sys.executable) as envs:
        observation, _ = envs.reset(seed=0)
        assert (observation["policy"][:, 0].tolist(), observation["critic"].tolist()) == (
            [10, 10],
            [[-10]] * 2,
        )
        results = run(envs, 4)
    assert [one[0]["policy"][:, 0].tolist() for one in results] == [[11, 11], [12, 12], [10, 13], [11, 10]]
    assert [one[1].tolist() for one in results] == [[1, 1], [1, 1], [0, 1], [1, 0]]
    assert np.argwhere([one[2] for one in results]).tolist() == [[1, 0]]
    assert np.argwhere([one[3] for one in results]).tolist() == [[2, 1]]


def test_an_isaac_gym_task_that_resets_inside_its_step_is_recognised():
    with corral.make_vec("isaacgym/Terrain", 2, autoreset_mode="SameStep", max_episode_steps=5) as envs:
        envs.reset()
        with pytest.warns(corral.CorralWarning, match="final observation"):
            results = run(envs, 5)
    observation, _, terminated, truncated, info = results[-1]
    assert (terminated[1], truncated[1], observation[1, 0], info["final_obs"][1][0]) == (False, True, 10, 14)


def test_isaac_gym_cameras_are_read_back_under_a_mask_that_breaks_their_gpu_tensors(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    source = "import isaacgymenvs as e; e.make(0, 'Camera', 2, 'cuda:0', 'cuda:0', 1, True, False)"
    assert "cuda:1" in subprocess.run([sys.executable, "-c", source], capture_output=True, text=True).stderr
    with pytest.warns(corral.CorralWarning, match="read back through the CPU"):
        envs = corral.make_vec("isaacgym/Camera", 2, env_kwargs={"graphics_device_id": 1})
    with envs:
        envs.reset()
        assert [one[0][:, 1].tolist() for one in run(envs, 2)] == [[2, 2], [3, 3]]


@pytest.mark.parametrize("env", ["isaacgym/Cartpole", "isaaclab/Isaac-Direct"])
def test_a_second_simulation_in_one_process_is_refused(env):
    source = f"import corral; [corral.make_vec({env!r}, 2, backend='inline') for _ in range(2)]"
    result = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True, env=os.environ)
    assert "one simulation per process" in result.stderr


def test_isaac_lab_gives_final_observations_partial_resets_and_its_crashes_a_name(monkeypatch):
    monkeypatch.setenv("STAND_IN_ISAAC_SIM", "installed")
    own = {"sim.device": "cuda:3", "physics": "isaacsim_physx"}
    settings = {"max_episode_steps": 2, "env_kwargs": own, "autoreset_mode": "SameStep"}
    with corral.make_vec("isaaclab/Isaac-Managed", 2, **settings) as envs:
        assert envs.get_attr("launch")[0]["device"] == "cuda:3"
        envs.reset(seed=0)
        run(envs, 1)
        assert envs.reset(options={"reset_mask": np.array([True, False])})[0]["policy"].tolist() == [[0], [1]]
        observation, _, _, truncated, info = run(envs, 1)[0]
        assert (observation["policy"].tolist(), truncated.tolist()) == ([[1], [0]], [False, True])
        assert info["final_obs"][1] == {"policy": [2], "critic": [-2]}
        assert info["log"]["Episode_Reward/alive"] == pytest.approx([2 / 0.15] * 2)
        with pytest.warns(corral.CorralWarning, match="SIGABRT"):
            envs.step(np.full((2, 1), 1000))
        assert "in _walk" in envs.incidents[0].stack


def test_an_older_isaac_lab_falls_back_to_the_observation_before(monkeypatch):
    monkeypatch.setenv("STAND_IN_VERSION", "2")
    with corral.make_vec("isaaclab/Isaac-Direct", 1) as envs:
        envs.reset()
        with pytest.warns(corral.CorralWarning, match="the one before it stands in"):
            assert [one[0]["policy"][0, 0] for one in run(envs, 3)] == [1, 2, 2]


def test_habitat_gets_a_process_per_env_its_seeds_and_its_time_limit(old_python):
    with corral.make_vec("HabitatPick-v0", 3, python=old_python) as envs:
        assert envs.reset(seed=7)[0]["compass"].tolist() == [[7], [8], [9]]
        results = [envs.step(np.array(actions)) for actions in ([1, 1, 1], [1, 1, 1], [1, 0, 1])]
    assert [one[0]["depth"][0, 0, 0, 0] for one in results] == [1, 2, 3]
    assert (results[-1][2].tolist(), results[-1][3].tolist()) == ([False, True, False], [True, False, True])
    with pytest.raises(corral.ConfigError, match="one env per process"):
        corral.make_vec("HabitatPick-v0", 3, workers=2, python=old_python)
