"""Batched simulators and Habitat take their arguments from the plan. Drivers and simulators are stand-ins."""

import warnings
from pathlib import Path

import numpy as np
import pytest

import corral

BATCHED = Path(__file__).parents[1] / "batched"


@pytest.fixture(autouse=True)
def three_gpus(machine, monkeypatch):
    """In CUDA's order, their Vulkan indices are 0, 3 and 2."""
    machine("three")
    monkeypatch.chdir(BATCHED / "stand_ins")


@pytest.mark.filterwarnings("error:gpus names")
@pytest.mark.parametrize(("gpus", "sizes"), [("all", ["3", "3", "4"]), ([2, 0], ["5", "5"])])
def test_each_gpu_gets_one_simulator(gpus, sizes, tmp_path):
    log = tmp_path / "log"
    with corral.make_vec("batch_toys:Counting", 10, gpus=gpus, env_kwargs={"log": str(log)}) as envs:
        built = [line.split() for line in log.read_text().splitlines()]
        assert sorted(size for size, _ in built) == sizes
        assert {mask for _, mask in built} == {one["CORRAL_GPU_UUID"] for one in envs.placements}
        assert len({mask for _, mask in built}) == len(sizes)


@pytest.mark.parametrize(("gpu", "vulkan"), [(0, 0), (1, 3)])
def test_isaac_gym_keeps_gpu_camera_tensors_only_where_the_two_numbers_coincide(gpu, vulkan):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        envs = corral.make_vec("isaacgym/Camera", 1, gpus=gpu)
    with envs:
        assert envs.get_attr("arguments") == ({"sim_device": "cuda:0", "graphics_device_id": vulkan},)
        envs.reset()
        assert envs.step(np.zeros((1, 1)))[0][0, 1] == 2
    assert any("read back" in str(one.message) for one in caught) == (vulkan != 0)


def test_isaac_lab_and_habitat_are_given_the_ordinal_inside_the_mask(old_python):
    with corral.make_vec("isaaclab/Isaac-Direct", 1, gpus=1) as envs:
        (launch,) = envs.get_attr("launch")
    assert (launch["device"], launch["multi_gpu"], launch["kit_args"][-3:]) == ("cuda:0", False, "=0,")
    with corral.make_vec("HabitatPick-v0", 1, gpus=1, python=old_python) as envs:
        assert "habitat.simulator.habitat_sim_v0.gpu_device_id=0" in envs.get_attr("overrides")[0]
