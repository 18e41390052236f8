"""The release check runs seldom, so a test that it names could be renamed unnoticed."""

import runpy
from pathlib import Path

TESTS = Path(__file__).parents[1]


def test_every_test_that_the_release_check_names_exists():
    check = runpy.run_path(TESTS / "release/release_check.py")
    for test in check["PACKAGE_TESTS"] + check["KERNEL_TESTS"]:
        file, _, name = test.partition("::")
        assert f"def {name.partition('[')[0]}" in (TESTS / file).read_text(), test
