"""Real simulators on Mesa's software drivers."""

import os
import shutil
import sys
from pathlib import Path

import pytest
from doctoring import causes, doctor, paste
from fake_machines import write_manifest
from needs import missing, need_module

import corral

RENDER = [sys.executable, "-c", "import device_envs; assert device_envs.Pixels().render().any()"]


@pytest.fixture(autouse=True)
def mujoco_on_mesa(mesa):
    need_module("mujoco")


def frames(env, **settings):
    envs = corral.make_vec(env, 2, workers=1, **settings)
    envs.reset(seed=0)
    images = envs.render()
    envs.close()
    return images


@pytest.mark.parametrize(
    ("env", "env_kwargs"),
    [
        ("InvertedPendulum-v5", {"render_mode": "rgb_array", "width": 32, "height": 32}),
        ("device_envs:Pixels", {}),
        ("device_envs:pendulum", {}),
    ],
)
def test_mujoco_renders_in_workers_with_no_display_and_no_setting(env, env_kwargs):
    assert [(image.shape, image.any()) for image in frames(env, env_kwargs=env_kwargs)] == [
        ((32, 32, 3), True)
    ] * 2
    assert "MUJOCO_GL" not in os.environ


def test_osmesa_is_chosen_where_egl_has_no_device(monkeypatch):
    monkeypatch.setenv("__EGL_VENDOR_LIBRARY_FILENAMES", "/nonexistent")
    assert all(image.any() for image in frames("device_envs:Pixels"))


def test_a_backend_that_the_factory_sets_itself_is_kept():
    def factory():
        os.environ["MUJOCO_GL"] = "osmesa"
        return __import__("device_envs").Pixels()

    envs = corral.make_vec(factory)
    assert envs.render()[0].any()
    assert envs.call("evaluate", "os.environ['MUJOCO_GL']") == ("osmesa",)
    envs.close()


def test_mujoco_renders_on_the_second_of_two_egl_devices(cli, tmp_path, monkeypatch):
    library = next(Path("/usr/lib").glob("*/libEGL_mesa.so.0"))
    copy = shutil.copy(library, tmp_path / "libEGL_second.so")
    manifests = [write_manifest(tmp_path / f"{index}.json", one) for index, one in enumerate([library, copy])]
    monkeypatch.setenv("__EGL_VENDOR_LIBRARY_FILENAMES", ":".join(manifests))
    monkeypatch.setenv("MUJOCO_EGL_DEVICE_ID", "1")
    assert [gpu["egl"] for gpu in doctor(cli)["gpus"] if gpu["egl"] is not None] == [0, 1]
    envs = corral.make_vec("device_envs:Pixels")
    assert envs.render()[0].any()
    assert envs.call("evaluate", "os.environ['MUJOCO_EGL_DEVICE_ID']") == ("1",)
    envs.close()


@pytest.mark.parametrize(
    ("variables", "guilty", "known"),
    [
        ({}, "", "an OpenGL platform library has not been loaded"),
        ({"MUJOCO_GL": "egl", "MUJOCO_EGL_DEVICE_ID": "99"}, "MUJOCO_EGL_DEVICE_ID=99", "must be an integer"),
        (
            {"MUJOCO_GL": "egl", "__EGL_VENDOR_LIBRARY_FILENAMES": "/nonexistent"},
            "/nonexistent",
            "Cannot initialize",
        ),
        ({"MUJOCO_GL": "egl", "PYOPENGL_PLATFORM": "osmesa"}, "PYOPENGL_PLATFORM=osmesa", "Cannot use EGL"),
    ],
)
def test_a_scripts_failure_is_diagnosed_and_the_printed_fix_works(cli, variables, guilty, known):
    report = doctor(cli, "--", *RENDER, status=1, **variables)
    trial = report["trial"]
    assert guilty in causes(report, "problem")
    assert known in trial["known_errors"][0]["string"]
    assert "AttributeError" not in trial["failure"]
    assert all(line.startswith("export ") for line in trial["fix"]["lines"])
    paste(trial["fix"]["lines"], RENDER, **variables)


def test_an_env_that_fails_to_render_is_told_so_with_a_fix(cli):
    variables = {"MUJOCO_GL": "egl", "MUJOCO_EGL_DEVICE_ID": "99"}
    printed = cli("doctor", "InvertedPendulum-v5", "--render", status=1, variables=variables).stdout
    assert "Passed: import, construction, reset, step.\nFailed in render" in printed
    paste(printed.partition("Verified fix")[2].splitlines()[1:], RENDER, **variables)


def test_black_frames_are_warned_of(cli):
    assert "all black" in causes(doctor(cli, "device_envs:RendersInAThread", "--render"), "warning")


def test_a_window_with_no_display_is_recognised(cli):
    need_module("pybullet")
    trial = doctor(cli, "--", sys.executable, "-c", "import pybullet as p; p.connect(p.GUI)", status=1)[
        "trial"
    ]
    assert [one["string"] for one in trial["known_errors"]] == ["cannot connect to X server"]


@pytest.fixture
def maniskill():
    """ManiSkill's Python, and a conda prefix with a software Vulkan driver that SAPIEN accepts."""
    found = [os.environ.get(name) for name in ("CORRAL_TEST_MANISKILL_PYTHON", "CORRAL_TEST_MESALIB")]
    if not all(found):
        missing("set CORRAL_TEST_MANISKILL_PYTHON and CORRAL_TEST_MESALIB, as docs/architecture.md describes")
    return found


def pick_cube(python, render_backend="cpu"):
    arguments = f"'PickCube-v1', sim_backend='physx_cpu', render_backend={render_backend!r}"
    return [python, "-c", f"import gymnasium, mani_skill.envs; gymnasium.make({arguments}).reset()"]


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("manifest", "known"),
    [
        ("absent", "ErrorIncompatibleDriver"),
        ("without its library", "ErrorIncompatibleDriver"),
        ("Debian's", "Failed to find a supported physical device"),
    ],
)
def test_maniskill_gets_the_vulkan_driver_that_it_accepts(cli, maniskill, tmp_path, manifest, known):
    python, prefix = maniskill
    file = tmp_path / "icd.json"
    if manifest != "absent":
        write_manifest(file, "libvulkan_lvp.so" if manifest == "Debian's" else "libGLX_absent.so.0")
    variables = {"VK_ICD_FILENAMES": str(file), "CONDA_PREFIX": prefix}
    report = doctor(cli, "--python", python, "--", *pick_cube(python), status=1, **variables)
    assert (str(file) in causes(report, "problem")) == (manifest != "Debian's")
    assert known in [one["string"] for one in report["trial"]["known_errors"]]
    assert prefix in report["trial"]["fix"]["lines"][0]
    paste(report["trial"]["fix"]["lines"], pick_cube(python), **variables)


@pytest.mark.heavy
def test_maniskill_passes_every_phase_and_a_missing_gpu_is_recognised(cli, maniskill):
    python, prefix = maniskill
    variables = {"VK_ICD_FILENAMES": str(next(Path(prefix).glob("share/vulkan/icd.d/lvp_icd*.json")))}
    env = ["mani_skill.envs:PickCube-v1", "--python", python, "--env-kwargs", "sim_backend=physx_cpu"]
    report = doctor(cli, *env, "render_backend=cpu", "--render", **variables)
    assert (report["trial"]["passed"][-1], report["trial"]["black"]) == ("render", False)
    trial = doctor(cli, *env, "render_backend=cuda:99", status=1, **variables)["trial"]
    assert 'failed to find device "cuda' in [one["string"] for one in trial["known_errors"]]
    assert trial["fix"] is None
