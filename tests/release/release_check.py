"""Installs Corral where CI does not, and runs tests there.

    make release-check [PARTS="lowest newest aarch64"] [TESTS=tests]

Each part makes a new environment under build/release-check with micromamba. One that fails does not stop the next.
"""

import argparse
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FOLDER = ROOT / "build/release-check"
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PROJECT = PYPROJECT["project"]
EXTRAS = {
    name: needs for name, needs in PROJECT["optional-dependencies"].items() if name not in ("dev", "docs")
}
BUILD_TOOLS = PYPROJECT["build-system"]["requires"]
TEST_TOOLS = ["pytest", "hypothesis", "pygame-ce"]
CHANNEL = ["--override-channels", "--channel", "conda-forge"]
DESCRIPTION = """
import platform, importlib.metadata, corral.fused
assert corral.fused.instruction_set(), "the C++ core was not built"
print(platform.machine(), "Python", platform.python_version(), "torch", importlib.metadata.version("torch"))
"""

# Between them, these use every dependency, and every extra but `minari`.
PACKAGE_TESTS = [
    "cluster/test_ray.py::test_ray_gives_what_process_gives",
    "devices/test_doctor.py::test_a_healthy_machine_passes_without_importing_torch",
    "engines/test_fused_equals_autograd.py::test_dqn_after_several_updates",
    "engines/test_maths.py",
    "extending/test_policies.py",
    "networks/test_images.py::test_atari_gets_the_standard_preprocessing_in_training_and_evaluation",
    "results/test_seeds.py::test_the_display_gives_the_mean_of_seeds_and_what_ranks_them",
    "results/test_trackers.py",
    "runs/test_outputs.py::test_nested_images_memory_and_every_head_are_exported",
    "runs/test_outputs.py::test_the_video_shows_the_first_episode",
    "runs/test_resume.py::test_a_stopped_run_equals_an_unbroken_one_bit_for_bit",
    "runs/test_stored_formats.py",
    "training/test_commands.py::test_a_terminal_gets_the_live_display",
    "training/test_commands.py::test_train_writes_a_run_that_eval_and_tensorboard_read",
    "vector/test_equivalence.py",
    "vector/test_faults.py::test_a_failed_step_is_one_truncated_step_and_other_workers_go_on",
    "vector/test_sb3.py::test_steps_equal_those_of_make_vec_env",
]
# These hold every kernel to torch's numbers, and to its own on any number of threads.
KERNEL_TESTS = [
    "engines/test_core_safety.py::test_every_number_of_threads_gives_the_same_bits",
    "engines/test_core_safety.py::test_wrong_shapes_dtypes_strides_and_indices_are_refused",
    "engines/test_fused_equals_autograd.py::test_dqn_after_several_updates",
    "engines/test_fused_equals_autograd.py::test_ppo_gradient_with_masks_and_mixed_actions",
    "engines/test_fused_equals_autograd.py::test_sac_parameters_after_several_updates",
    "engines/test_fused_equals_autograd.py::test_td3_after_several_updates",
    "extending/test_policies.py::test_the_module_and_torchscript_act_as_the_policy[plain]",
]


def lower_bounds():
    """The oldest version that pyproject.toml allows, by package."""
    requirements = ["python" + PROJECT["requires-python"], *PROJECT["dependencies"], *BUILD_TOOLS]
    requirements += [requirement for needs in EXTRAS.values() for requirement in needs]
    return dict(re.findall(r"^([\w.-]+)[^>\n]*>=\s*([\d.]+)", "\n".join(requirements), re.MULTILINE))


def lowest(prefix):
    """Every dependency, extra and build tool at its lower bound."""
    bounds = lower_bounds()
    create(prefix, f"python={bounds.pop('python')}", f"pytorch-cpu=={bounds['torch']}")
    pins = prefix / "pins.txt"
    pins.write_text("".join(f"{name}=={version}\n" for name, version in bounds.items()))
    pip_install(prefix, "--constraint", pins, *BUILD_TOOLS)
    extras = ",".join(name for name in EXTRAS if name != "minari")  # It needs NumPy 2.
    pip_install(prefix, "--constraint", pins, "--no-build-isolation", f".[{extras}]", *TEST_TOOLS)
    return PACKAGE_TESTS


def newest(prefix):
    """The newest Python for which conda-forge has torch, with the newest of all else."""
    found = subprocess.check_output(["micromamba", "search", *CHANNEL, "--json", "pytorch"])
    builds = " ".join(package["build"] for package in json.loads(found)["result"]["pkgs"])
    minor = max(map(int, re.findall(r"cpu_\w+_py3(\d+)_", builds)))
    create(prefix, f"python=3.{minor}", "pytorch-cpu")
    pip_install(prefix, f".[{','.join(EXTRAS)}]", *TEST_TOOLS)
    return [*PACKAGE_TESTS, "runs/test_record.py"]


def aarch64(prefix):
    """An Arm Python and torch under qemu, and the core from the cross compiler."""
    bounds = lower_bounds()
    create(prefix, "--platform", "linux-aarch64", f"python={bounds['python']}")
    # As `sys.executable`, this script also starts workers, so the kernel needs no handler for Arm programs.
    python = prefix / "bin/python"
    emulator = ["qemu-aarch64", "-cpu", "neoverse-n1", "-L", "/usr/aarch64-linux-gnu", "-0", str(python)]
    command = shlex.join([*emulator, str(python.resolve())])
    python.unlink()
    python.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    python.chmod(0o755)
    cross = {"SYSTEM_NAME": "Linux", "SYSTEM_PROCESSOR": "aarch64", "CXX_COMPILER": "aarch64-linux-gnu-g++"}
    settings = [f"--config-settings=cmake.define.CMAKE_{name}={value}" for name, value in cross.items()]
    torch = f"torch=={bounds['torch']}"  # Recent wheels bring gigabytes of CUDA on Arm too.
    pip_install(prefix, *settings, ".", torch, *TEST_TOOLS)
    return KERNEL_TESTS


def run(*command, **variables):
    variables["PYTHONDONTWRITEBYTECODE"] = ""  # Or every worker would compile its imports again.
    subprocess.run(list(map(str, command)), cwd=ROOT, env=os.environ | variables, check=True)


def create(prefix, *packages):
    shutil.rmtree(prefix, ignore_errors=True)
    run("micromamba", "create", "--yes", "--quiet", *CHANNEL, "--prefix", prefix, *packages, "pip")


def pip_install(prefix, *arguments):
    run(prefix / "bin/python", "-m", "pip", "install", "--quiet", "--no-compile", *arguments)


def offline():
    """Starts a command in a network with only loopback, where the system allows it.

    An old Ray or tracker may not know the variables with which the tests keep it quiet.
    """
    isolation = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    return isolation if subprocess.run([*isolation, "true"], capture_output=True).returncode == 0 else []


def check(part, tests):
    prefix = (FOLDER / part.__name__).resolve()
    quick_tests = [f"tests/{test}" for test in part(prefix)]
    python = prefix / "bin/python"
    run(python, "-c", DESCRIPTION)
    # With CI set, a test whose library is missing fails. The whole suite needs simulators that no extra has.
    run(*offline(), python, "-m", "pytest", *(tests or quick_tests), CI="" if tests else "true")


PARTS = {"lowest": lowest, "newest": newest, "aarch64": aarch64}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--tests", nargs="+", help="run these in place of the quick selection")
    arguments = parser.parse_args()
    programs = ["micromamba"]
    if "aarch64" in arguments.parts:
        programs += ["aarch64-linux-gnu-g++", "qemu-aarch64"]
    if absent := [program for program in programs if not shutil.which(program)]:
        sys.exit(f"Not on the PATH: {', '.join(absent)}. docs/architecture.md says what to install.")
    failed = []
    for name in arguments.parts:
        print(f"== {name}: {PARTS[name].__doc__}", flush=True)
        try:
            check(PARTS[name], arguments.tests)
        except subprocess.CalledProcessError as error:
            print(error, flush=True)
            failed.append(name)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")
    print(f"Passed: {', '.join(arguments.parts)}")


if __name__ == "__main__":
    main()
