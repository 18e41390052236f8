"""The map of devices, held to what torch and the real drivers say."""

import subprocess
import sys

import pytest
from doctoring import doctor
from needs import need_module

import corral

pytestmark = [pytest.mark.gpu, pytest.mark.hardware]


def test_on_real_gpus_the_ordinals_and_uuids_are_torchs(cli):
    source = "from torch import cuda; print(*(cuda.get_device_properties(i).uuid for i in range(cuda.device_count())))"
    by_torch = subprocess.check_output([sys.executable, "-c", source], text=True).split()
    seen = sorted((gpu["cuda"], gpu["uuid"][4:]) for gpu in doctor(cli)["gpus"] if gpu["cuda"] is not None)
    assert seen == list(enumerate(by_torch))


@pytest.mark.filterwarnings("ignore::corral.CorralWarning")
def test_on_real_gpus_every_api_leads_each_worker_to_its_card():
    envs = corral.make_vec("device_envs:Reporter", 2, workers=2, gpus="all")
    for reached, placement in zip(envs.call("reached"), envs.placements, strict=True):
        assert {one["uuid"] for one in reached.values() if one.get("uuid")} == {placement["CORRAL_GPU_UUID"]}
    envs.close()


def test_on_a_real_gpu_mujoco_renders_in_hardware(cli):
    need_module("mujoco")
    if all(gpu["egl"] is None for gpu in doctor(cli)["gpus"] if gpu["cuda"] == 0):
        pytest.skip("the GPU has no EGL device")
    assert "NVIDIA" in doctor(cli, "device_envs:pendulum", "--gpus", 0)["trial"]["renderer"]
