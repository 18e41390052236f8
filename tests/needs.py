"""What a test needs beyond Corral. Its absence skips the test for users, and fails it in CI."""

import importlib.util
import os
import shutil

import pytest


def missing(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def need_module(*names):
    for name in names:
        if importlib.util.find_spec(name) is None:
            missing(f"{name} is not installed")


def need_program(*names):
    for name in names:
        if shutil.which(name) is None:
            missing(f"{name} is not on the PATH")


def has_gpu(real=False):
    import torch

    return torch.cuda.is_available() and not (real and hasattr(torch.cuda, "is_pretend"))
