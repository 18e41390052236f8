"""No call from Python can make the core leave its arrays, and no number of threads changes a result."""

import copy
import importlib
import itertools
import os
import subprocess
import sys
from pathlib import Path

import exercise_core
import numpy as np
import pytest
from needs import missing, need_module, need_program

from corral import fused


@pytest.fixture(autouse=True)
def core_is_built():
    if not fused.supported():
        missing("Corral was installed without its C++ core")


def test_wrong_shapes_dtypes_strides_and_indices_are_refused():
    assert exercise_core.exercise(fused.core(), rounds=5) > 500


@pytest.mark.parametrize("instruction_set", fused.supported())
def test_every_number_of_threads_gives_the_same_bits(instruction_set):
    core = importlib.import_module(f"corral.fused._{instruction_set}")
    generator = np.random.default_rng(1)
    sizes = (None, None, 140, 523)  # The last is more than the larger teams' scratch memory holds at once.
    for name, arguments in itertools.chain(*(exercise_core.valid_calls(generator, one) for one in sizes)):
        members = len(arguments["parameters"])
        results = []
        for threads in (1, 2, *(process_group * members for process_group in (2, 3, 4, 7, 16))):
            own = copy.deepcopy(arguments) | {"threads": threads}
            getattr(core, name)(**own)
            results.append({key: one.tobytes() for key, one in own.items() if isinstance(one, np.ndarray)})
        assert all(result == results[0] for result in results), name
        assert any(one != arguments[key].tobytes() for key, one in results[0].items())


def test_the_core_is_clean_under_address_sanitizer(tmp_path):
    need_program("cmake", "g++")
    need_module("nanobind")
    import nanobind

    names = list(
        dict.fromkeys([fused.supported()[0], fused.supported()[-1]])
    )  # The narrowest and the widest tiles.
    definitions = [f"-DPython_EXECUTABLE={sys.executable}", f"-Dnanobind_DIR={nanobind.cmake_dir()}"]
    definitions += ["-DCORRAL_SANITIZE=ON", "-DCMAKE_CXX_COMPILER=g++", "-DCMAKE_BUILD_TYPE=Debug"]
    subprocess.run(["cmake", "-S", Path(__file__).parents[2], "-B", tmp_path, *definitions], check=True)
    subprocess.run(
        ["cmake", "--build", tmp_path, "-j2", "--target", *(f"_{name}" for name in names)], check=True
    )
    libraries = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    variables = {**os.environ, "LD_PRELOAD": " ".join(libraries), "ASAN_OPTIONS": "detect_leaks=0"}
    command = [sys.executable, exercise_core.__file__, tmp_path, *names]
    result = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) > 1000
    assert all(b"__asan_report" in library.read_bytes() for library in tmp_path.glob("_*.so"))
