"""Runs that last a few updates, or none, in a folder that is thrown away."""

import contextlib
import dataclasses
import itertools
import tempfile

import corral


@contextlib.contextmanager
def throwaway(config):
    """An entered `corral.Training` that yields a `Run` after every update."""
    with (
        tempfile.TemporaryDirectory() as folder,
        corral.Training(dataclasses.replace(config, out=folder, log_steps=1)) as training,
    ):
        yield training


def started(config):
    """Start a run and end it at once. Returns its settings, with every default decided."""
    with throwaway(config) as training:
        return training.config


def updates(config, count=1):
    """Where a run stands after each of its first updates."""
    with throwaway(config) as training:
        runs = list(itertools.islice(training, count))
    assert len(runs) == count, "The run has too few steps."
    return runs
