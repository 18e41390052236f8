"""The current folder serves the modules that the user names, and what those import. It serves nothing else."""

import sys

import pytest

SMALL = ["--steps", 16, "--num-envs", 1, "--workers", 1, "--ppo.fragment-steps", 16, "--out", "run"]
PLANTED = (
    "typing",
    "argparse",
    "csv",
    "json",
    "difflib",
    "numpy",
    "gymnasium",
    "gym",
    "torch",
    "org",
    "msvcrt",
)


def test_no_file_there_stands_in_for_a_library(cli, tmp_path):
    for name in PLANTED:
        (tmp_path / f"{name}.py").write_text(f"open('ran-{name}', 'w').close()\n")
    cli("train", "CartPole-v1", *SMALL, fresh=True)
    cli("report", "run", fresh=True)
    assert list(tmp_path.glob("ran-*")) == []


@pytest.mark.parametrize("flags", [[], ["--python", sys.executable]], ids=["own python", "another python"])
def test_a_named_module_and_its_neighbours_come_before_installed_ones(flags, cli, tmp_path):
    """`test` is a package of Python's own, and `pytest` is installed."""
    (tmp_path / "test.py").write_text(
        "import gymnasium\n"
        "from pytest import REGISTERED\n"
        "gymnasium.register(REGISTERED, entry_point='by_name_only:Coin')\n"
    )
    (tmp_path / "pytest.py").write_text("REGISTERED = 'Mine-v0'\n")
    (tmp_path / "by_name_only.py").write_text("from trust_envs import Coin\n")
    (tmp_path / "csv.py").write_text("open('ran-csv', 'w').close()\n")
    cli("train", "test:Mine-v0", *SMALL, *flags, fresh=True)
    assert not (tmp_path / "ran-csv").exists()
