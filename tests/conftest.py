"""Options and fixtures for all tests."""

import atexit
import gc
import os
import shutil
import signal
import tempfile
from pathlib import Path

import pytest
from forks import ForkServer, run_afresh, with_test_envs
from hypothesis import HealthCheck, settings
from needs import has_gpu, missing

from corral.devices.machine import usable_cores

CORRAL = ["gymnasium", "corral.training.loop", "corral.training.evaluation.scoring"]
"""The modules that nearly every command imports."""
TIMEOUT_S = 240

# Tests run side by side, and torch's threads would otherwise spin while they wait for a core.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

# No tracker's client may contact anything. W&B's monitor of the machine would ask a cloud's metadata service.
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", MLFLOW_DISABLE_TELEMETRY="true")
os.environ.update(
    dict.fromkeys([f"WANDB_X_DISABLE_{part}" for part in ("STATS", "META", "MACHINE_INFO")], "true")
)
os.environ.pop("MLFLOW_TRACKING_URI", None)

# The key that signs runs, and the secrets of envs, go to a keyring of the tests' own.
os.environ["XDG_DATA_HOME"] = tempfile.mkdtemp(prefix="corral-tests-")
atexit.register(shutil.rmtree, os.environ["XDG_DATA_HOME"], ignore_errors=True)
os.environ.pop("CORRAL_TRUST", None)

FIRST_VARIABLES = dict(os.environ)

# With torch and its exporters loaded, a full collection walks millions of objects.
gc.set_threshold(20_000)

# A shell starts background jobs with SIGINT ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--heavy", action="store_true", help="also run heavy simulators and long learning runs")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """One more than there are cores, since many tests wait for a time-out, a signal or a cluster."""
    return usable_cores() + 1


def pytest_runtest_setup(item):
    if item.get_closest_marker("heavy") and not item.config.getoption("--heavy"):
        pytest.skip("opt in with --heavy")
    if item.get_closest_marker("gpu") and not has_gpu(real=bool(item.get_closest_marker("hardware"))):
        pytest.skip("needs an NVIDIA GPU and a CUDA build of torch")


@pytest.fixture(autouse=True)
def compiling_only_on_request(request, monkeypatch):
    """Many tests start a long run and leave it after a few updates, which would not repay compiling it."""
    if not request.node.get_closest_marker("heavy"):
        monkeypatch.setattr("corral.planning.compiling._COMPILING_S", float("inf"))


@pytest.fixture(scope="session")
def old_python():
    """A real Python 3.8 with gym 0.23.1 and no Corral."""
    python = Path(os.environ.get("CORRAL_TEST_PYTHON38", Path(__file__).parents[1] / ".venv38/bin/python"))
    if not python.exists():
        missing("no Python 3.8 with gym 0.23.1: run `make .venv38`, or set CORRAL_TEST_PYTHON38")
    return str(python)


@pytest.fixture(scope="session")
def forks_with_corral():
    with ForkServer(CORRAL, with_test_envs(FIRST_VARIABLES)) as server:
        yield server


@pytest.fixture(scope="session")
def forks_with_torch():
    """`torch._dynamo` is as slow to import as torch, and every `torch.optim` optimiser imports it."""
    with ForkServer([*CORRAL, "torch._dynamo"], with_test_envs(FIRST_VARIABLES)) as server:
        yield server


@pytest.fixture
def cli(tmp_path, forks_with_corral):
    """Runs the `corral` command in an empty folder, from which the test envs can be imported.

    Give `fresh` where the start of the interpreter, or what it imports, is the point.
    """

    def run(*arguments, status=0, variables=None, fresh=False):
        runner = run_afresh if fresh else forks_with_corral.run
        words = ["-m", "corral", *map(str, arguments)]
        result = runner(words, tmp_path, with_test_envs(os.environ) | (variables or {}), TIMEOUT_S)
        assert result.returncode == status, result.stdout + result.stderr
        return result

    return run


@pytest.fixture
def script(tmp_path, forks_with_torch):
    """Runs `python WORDS` in the same folder as `cli`, and returns what it prints. It has to succeed."""

    def run(*words):
        result = forks_with_torch.run([*map(str, words)], tmp_path, with_test_envs(os.environ), TIMEOUT_S)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    return run
