"""Without a GPU, the `gpu` tests of learning run on a pretend one, which their workers get too."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from needs import has_gpu

TESTS = Path(__file__).parents[1]
FOLDERS = {file.parent.name for file in TESTS.glob("*/test_*.py") if "mark.gpu" in file.read_text()}
ONLY_ON_HARDWARE = {"asynchronous", "devices"}
OTHER_FOLDERS = sorted(FOLDERS - ONLY_ON_HARDWARE - {"batched"})


def on_pretend_cuda(*arguments):
    search_path = os.pathsep.join(filter(None, [str(TESTS / "pretend"), os.environ.get("PYTHONPATH")]))
    variables = {**os.environ, "PYTHONPATH": search_path}
    variables.pop("CUDA_VISIBLE_DEVICES", None)
    return subprocess.run(
        [sys.executable, *arguments], env=variables, cwd=TESTS.parent, capture_output=True, text=True
    )


@pytest.fixture(autouse=True)
def only_without_a_gpu():
    if has_gpu():
        pytest.skip("the gpu tests run on the real one")


@pytest.mark.parametrize("folders", [["batched"], OTHER_FOLDERS], ids=["batched", "others"])
def test_the_gpu_tests_pass(folders, tmp_path):
    """Two runs of about the same length, since each takes seconds to start."""
    chosen = ["-m", "gpu and not hardware", "--basetemp", str(tmp_path), "-p", "no:cacheprovider"]
    result = on_pretend_cuda("-m", "pytest", "-q", *(TESTS / folder for folder in folders), *chosen)
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.search(r"\d+ passed", result.stdout) and "skipped" not in result.stdout


MISTAKES = """
import gc, torch
gpu, cpu = torch.ones(3, device="cuda"), torch.ones(3)

def with_the_collector():
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        pass

def in_a_capture():
    gc.disable()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        gpu.sum().item()

def when_forbidden():
    torch.cuda.set_sync_debug_mode("error")
    gpu[gpu > 0]

mixtures = (lambda: gpu + cpu, lambda: gpu + gpu.to("cuda:1"), gpu.numpy)
for mistake in (*mixtures, with_the_collector, in_a_capture, when_forbidden):
    try:
        mistake()
    except (RuntimeError, TypeError) as error:
        print(error)
"""


def test_it_refuses_what_cuda_refuses():
    refusals = on_pretend_cuda("-c", MISTAKES).stdout.splitlines()
    words = ["same device", "same device", "to numpy", "garbage collector", "capturing", "synchronizing"]
    assert len(refusals) == len(words) and all(map(str.__contains__, refusals, words))
