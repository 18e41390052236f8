"""Torch's global settings are the user's: Corral depends on none, and leaves them as they were."""

import ast
from pathlib import Path

import pytest
import torch
from torch.utils._device import _device_constructors

import corral
from corral.learning.arithmetic import gpu_arithmetic

FOLLOW_THE_DEFAULT = {f"torch.{function.__name__}" for function in _device_constructors()}


def lacks_a_device(call):
    is_partial = ast.unparse(call.func) == "functools.partial"
    name = ast.unparse(call.args[0] if is_partial else call.func).replace("loaded_torch()", "torch")
    is_named = any(keyword.arg in ("device", None) for keyword in call.keywords)
    return name.removeprefix("self._") in FOLLOW_THE_DEFAULT and not is_named


def test_every_tensor_that_corral_makes_has_its_device_named():
    """Else `torch.set_default_device` would move it."""
    unnamed = [
        f"{file}:{node.lineno}"
        for file in Path(corral.__file__).parent.rglob("*.py")
        if "torch" in (source := file.read_text())
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Call) and lacks_a_device(node)
    ]
    assert not unnamed


def older_flags():
    return (
        torch.get_float32_matmul_precision(),
        torch.backends.cuda.matmul.allow_tf32,
        torch.backends.cudnn.allow_tf32,
    )


@pytest.mark.parametrize("users", ["highest", "high", "medium"])
@pytest.mark.parametrize(
    ("precision", "within"), [("float32", ("highest", False, False)), ("tf32", ("high", True, True))]
)
def test_the_older_precision_flags_can_be_read_during_an_update_and_after_it(users, precision, within):
    """Torch's compiler reads them, and they raise if they disagree with the newer ones."""
    torch.set_float32_matmul_precision(users)
    try:
        before = older_flags()
        with gpu_arithmetic("cuda:0", precision):
            assert older_flags() == within
        assert older_flags() == before
    finally:
        torch.set_float32_matmul_precision("highest")
