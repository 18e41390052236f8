"""Fixtures for fake and real graphics."""

import os
import subprocess
from pathlib import Path

import fake_machines
import pytest
from needs import missing, need_program

from corral.devices.variables import GRAPHICS_VARIABLES


@pytest.fixture(autouse=True)
def plain_variables(monkeypatch):
    """Every test starts as on a headless server. Commands that it runs can import this folder's modules."""
    for name in GRAPHICS_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    search_path = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(search_path))


@pytest.fixture(scope="session")
def mesa():
    if not Path("/usr/share/glvnd/egl_vendor.d/50_mesa.json").exists():
        missing("Mesa's EGL is not installed")


@pytest.fixture(scope="session")
def drivers(mesa, tmp_path_factory):
    need_program("cc")
    folder = tmp_path_factory.mktemp("drivers")
    try:
        fake_machines.compile_drivers(folder)
    except subprocess.CalledProcessError:
        missing("the stand-in drivers need the headers of libglvnd-dev and libvulkan-dev")
    return folder


@pytest.fixture
def machine(drivers, tmp_path, monkeypatch):
    """Makes every process that the test starts see a fake machine, given by name or as a `Machine`."""

    def become(which, **variables):
        for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "SLURM_JOB_ID"):
            monkeypatch.delenv(name, raising=False)
        chosen = fake_machines.MACHINES[which] if isinstance(which, str) else which
        for name, value in {**fake_machines.install(chosen, drivers, tmp_path), **variables}.items():
            monkeypatch.setenv(name, value)

    return become
