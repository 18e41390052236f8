"""Cloud containers mount NVIDIA's driver where neither loader looks for its manifests."""

import os
from pathlib import Path

import pytest
from device_envs import Reporter
from fake_machines import write_manifest

import corral
from corral.devices import headless, manifests
from corral.devices.probes import Prober
from corral.diagnosis.findings import examine

pytestmark = pytest.mark.filterwarnings("error::corral.CorralWarning")


@pytest.fixture
def container(machine, tmp_path, monkeypatch):
    """Moves the stand-in manifests into the mounted driver's folder, and returns the EGL one."""

    def move(source, folder):
        target = tmp_path / "root/usr/local/nvidia" / folder
        target.mkdir(parents=True)
        return (tmp_path / source).rename(target / Path(source).name)

    def become(vulkan_folder="share/vulkan/icd.d", **variables):
        machine("three", **variables)
        monkeypatch.setattr(manifests, "DRIVER_MOUNT", f"{tmp_path}/root{manifests.DRIVER_MOUNT}")
        move("vulkan/icd.d/fake_0.json", vulkan_folder)
        return move("egl/10_fake.json", "share/glvnd/egl_vendor.d")

    return become


def inventory():
    return Prober(None, dict(os.environ)).inventory()


@pytest.mark.parametrize("vulkan_folder", ["share/vulkan/icd.d", "vulkan/icd.d"])
def test_placed_workers_render_through_the_mounted_driver(container, vulkan_folder):
    container(vulkan_folder)
    with corral.make_vec(Reporter, gpus=0, env_kwargs={"render_mode": "rgb_array"}) as envs:
        (reached,) = envs.call("reached")
    assert {api: device["name"] for api, device in reached.items()} == {
        "cuda": "B",
        "egl": "B",
        "vulkan": "B",
    }


def test_headless_rendering_prefers_the_mounted_driver_to_software(container):
    container()
    placement = headless.choose(None, dict(os.environ))
    devices = Prober(None, {**os.environ, **placement.variables}).run("egl").devices
    assert devices[int(placement.variables["EGL_DEVICE_ID"])].cuda == 0


def test_a_user_who_chose_egl_gets_a_gpu_as_the_default_device(container):
    container(MUJOCO_GL="egl")
    with corral.make_vec(Reporter) as envs:
        assert envs.call("evaluate", "probe.egl()['devices'][0]['name']") == ("C",)


def test_manifests_that_the_user_listed_stay_the_only_ones(container, tmp_path):
    container(__EGL_VENDOR_LIBRARY_FILENAMES=str(tmp_path / "egl/50_mesa.json"))
    assert list(inventory().repairs) == ["vulkan"]


def test_a_spare_driver_that_crashes_is_passed_over(container, drivers):
    sound = container()
    write_manifest(sound.with_name("00_bad.json"), drivers / "libEGL_crash.so")
    assert inventory().spares["egl"] == str(sound)


def test_the_doctor_gives_other_programs_the_exports(container):
    manifest = str(container())
    (finding,) = [one for one in examine(inventory(), dict(os.environ)) if manifest in one.cause]
    assert Prober(None, {**os.environ, **finding.changes}).run("egl").devices[0].name == "C"
