"""Lets a test use the stand-ins in its own process, which saves it a worker's import of torch."""

import sys
from pathlib import Path

import gymnasium
import pytest

import corral
from corral.host.simulators import isaac_lab

STAND_INS = Path(__file__).with_name("stand_ins")
SMALL = {"fragment_steps": 6, "hidden": (8,), "epochs": 1}
_PACKAGES = {file.stem for file in STAND_INS.glob("*.py")}


def _take_modules():
    names = [name for name in sys.modules if name.partition(".")[0] in _PACKAGES]
    return {name: sys.modules.pop(name) for name in names}


@pytest.fixture
def new_process(monkeypatch):
    """Puts the stand-ins before any real simulator. Call it to forget the simulation that this process has had."""
    monkeypatch.syspath_prepend(STAND_INS)
    real_modules, real_ids = _take_modules(), set(gymnasium.registry)

    def forget():
        _take_modules()
        isaac_lab._runtimes.clear()
        for name in set(gymnasium.registry) - real_ids:
            spec = gymnasium.registry[name]
            if str(spec.entry_point or spec.vector_entry_point).partition(":")[0] in _PACKAGES:
                del gymnasium.registry[name]

    yield forget
    forget()
    sys.modules.update(real_modules)


@pytest.fixture
def new_isaac_gym(new_process):
    """Call it to import a fresh Isaac Gym into this process, past its check that torch comes later."""

    def start():
        new_process()
        with pytest.MonkeyPatch.context() as patch:
            patch.delitem(sys.modules, "torch", raising=False)
            __import__("isaacgym")

    start()
    return start


@pytest.fixture
def config(tmp_path_factory):
    """Makes the settings of a short run in this process."""

    def make(env, **chosen):
        usual = {"backend": "inline", "num_envs": 2, "steps": 24, "ppo": SMALL, "random_ages": False}
        return corral.Config(env=env, out=tmp_path_factory.mktemp("runs") / "run", **usual | chosen)

    return make
