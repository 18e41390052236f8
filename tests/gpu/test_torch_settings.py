"""Torch's global settings are the user's: Corral depends on none, and leaves them as they were."""

import pytest
import torch

from corral.learning.arithmetic import gpu_arithmetic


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
