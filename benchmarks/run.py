"""Runs every timing, and prints the tables of docs/performance.md. It needs a quiet machine for half an hour.

    python benchmarks/run.py [--sample-factory PYTHON] [--rltools PYTHON [--openblas FOLDER]]

The peers come with `pip install -c constraints.txt -e ".[dev]" sbx-rl`; for the others see training.py.
The long studies have commands of their own: curves.py, goals.py, pbt.py, soak.py and beside_rsl_rl.py.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import torch

SCRIPTS = (
    "training",
    "updates",
    "kernels",
    "extending",
    "dqn",
    "stepping",
    "batched",
    "on_device",
    "scaling",
    "clusters",
    "saving",
    "footprint",
)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sample-factory", metavar="PYTHON")
    parser.add_argument("--rltools", metavar="PYTHON")
    parser.add_argument("--openblas", metavar="FOLDER")
    arguments = parser.parse_args()
    commands = []
    if python := arguments.sample_factory:
        commands.append(["training", "appo", "appo-large", "--rounds", "5", "--sample-factory", python])
    if python := arguments.rltools:
        blas = ["--openblas", arguments.openblas] if arguments.openblas else []
        commands.append(["training", "rltools", "--rltools", python, *blas])
    commands += [[name] for name in SCRIPTS]
    commands += [["gpu"]] * torch.cuda.is_available()
    failed = []
    for name, *words in commands:
        print(f"## {name}.py {' '.join(words[:1])}\n", flush=True)
        if subprocess.run([sys.executable, Path(__file__).with_name(f"{name}.py"), *words]).returncode:
            failed.append(name)
    sys.exit(f"These failed: {', '.join(failed)}" if failed else 0)
