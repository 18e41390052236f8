"""Options and fixtures for all tests."""

import atexit
import gc
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from needs import has_gpu, missing

TESTS = Path(__file__).parent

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


def pytest_runtest_setup(item):
    if item.get_closest_marker("heavy") and not item.config.getoption("--heavy"):
        pytest.skip("opt in with --heavy")
    if item.get_closest_marker("gpu") and not has_gpu(real=bool(item.get_closest_marker("hardware"))):
        pytest.skip("needs an NVIDIA GPU and a CUDA build of torch")


@pytest.fixture(scope="session")
def old_python():
    """A real Python 3.8 with gym 0.23.1 and no Corral."""
    python = Path(os.environ.get("CORRAL_TEST_PYTHON38", Path(__file__).parents[1] / ".venv38/bin/python"))
    if not python.exists():
        missing("no Python 3.8 with gym 0.23.1: run `make .venv38`, or set CORRAL_TEST_PYTHON38")
    return str(python)


@pytest.fixture
def cli(tmp_path):
    """Runs the `corral` command in an empty folder, from which the test envs can be imported."""

    def run(*arguments, status=0, variables=None, timeout=240):
        search_path = [
            str(TESTS),
            str(TESTS.parent / "examples"),
            *filter(None, [os.environ.get("PYTHONPATH")]),
        ]
        result = subprocess.run(
            [sys.executable, "-m", "corral", *map(str, arguments)],
            cwd=tmp_path,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(search_path), **(variables or {})},
            capture_output=True,
            text=True,
            timeout=timeout,
        )
        assert result.returncode == status, result.stdout + result.stderr
        return result

    return run
