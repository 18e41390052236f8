"""Seeds the global generators around the user's code."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch


@contextlib.contextmanager
def seeded(seed: int, device: str = "cpu") -> Iterator[None]:
    """Seed torch's generators for the CPU and the device, and afterwards put the user's back."""
    gpus = [] if device == "cpu" else [torch.device(device).index or 0]
    with torch.random.fork_rng(devices=gpus):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(seed)
        yield


@contextlib.contextmanager
def all_seeded(seed: int, device: str = "cpu") -> Iterator[None]:
    """As `seeded`, and the same for the global generators of NumPy and Python."""
    of_numpy, of_python = np.random.get_state(legacy=False), random.getstate()
    try:
        np.random.seed(seed % 2**32)
        random.seed(seed)
        with seeded(seed, device):
            yield
    finally:
        np.random.set_state(of_numpy)
        random.setstate(of_python)


def first_call(device: str) -> contextlib.AbstractContextManager[None]:
    """For a template's first call, in which it may draw the constants whose sizes it did not know before."""
    return all_seeded(1, device)
