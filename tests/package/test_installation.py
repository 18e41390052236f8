"""Corral installs in every usual way, and then runs away from the checkout."""

import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from needs import missing, need_module, need_program

import corral

ROOT = Path(__file__).parents[2]


def train_after_installing(source, tmp_path, **variables):
    """A new environment that borrows this one's dependencies, but not its Corral."""
    need_module("scikit_build_core", "nanobind")
    venv.create(tmp_path / "env")
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    flags = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"]
    subprocess.run(
        [tmp_path / "env/bin/python", "-m", "pip", "install", *flags, source], env=variables, check=True
    )
    command = [
        tmp_path / "env/bin/corral",
        "train",
        "CartPole-v1",
        "--steps",
        "1",
        "--workers",
        "1",
        "--ppo.epochs",
        "1",
    ]
    result = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert (packages / "corral/host/start.py").exists()
    return result


def test_a_wheel_built_from_the_sdist_has_the_core(tmp_path):
    need_program("cmake", "g++")
    need_module("build")
    # Optimising takes most of a build's time, and the other tests run an optimised core.
    compiler = tmp_path / "g++"
    compiler.write_text('#!/bin/sh\nexec g++ "$@" -O0\n')
    compiler.chmod(0o755)
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation", "-x", "--outdir", tmp_path, ROOT],
        env={**os.environ, "CXX": str(compiler)},
        check=True,
    )
    result = train_after_installing(*tmp_path.glob(f"corral_rl-{corral.__version__}-*.whl"), tmp_path)
    assert ("fused engine" in result.stdout, result.stderr) == (True, "")


def test_a_git_url_installs_without_a_compiler_and_says_so_once(tmp_path):
    if not (ROOT / ".git").exists():
        missing("this is no git checkout")
    source = f"corral-rl @ git+file://localhost{ROOT}"  # After a name, an old pip wants a host.
    result = train_after_installing(source, tmp_path, CXX="/no/compiler", CC="/no/compiler")
    assert "torch engine" in result.stdout
    assert result.stderr.count("without its C++ core") == 1
