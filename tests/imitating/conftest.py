import functools

import pytest
from imitation_envs import Glimpse

import corral


def _train(out, env=Glimpse, **settings):
    usual = {"backend": "inline", "threads": 1, "device": "cpu"}
    return corral.train(corral.Config(env=env, out=out, **usual | settings)).folder


@pytest.fixture(scope="session")
def train():
    """Trains in this process, and returns the folder."""
    return _train


@pytest.fixture(scope="session")
def imitate():
    return functools.partial(_train, algo="imitate")


@pytest.fixture(scope="session")
def teacher(tmp_path_factory):
    """It reads only the group `critic` of Glimpse, and earns nearly 4."""
    read_as = {"critic": "vector", "policy": "ignored"}
    ppo = {"fragment_steps": 32, "hidden": (16,), "learning_rate": 3e-3}
    return _train(tmp_path_factory.mktemp("teacher"), read_as=read_as, steps=10_000, ppo=ppo)


@pytest.fixture(scope="session")
def student(tmp_path_factory, teacher):
    """It has a memory, reads only the group `policy`, and earns nearly as much."""
    settings = {"fragment_steps": 8, "sequence_steps": 4, "hidden": (32,), "learning_rate": 1e-2}
    out = tmp_path_factory.mktemp("student")
    return _train(
        out, algo="imitate", teacher=teacher, memory="gru", memory_size=16, steps=4000, imitate=settings
    )
