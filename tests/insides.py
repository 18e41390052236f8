"""The one way into a run's insides, for tests that hold one engine or internal part to another.

Every other test uses `corral.train` or `corral.Training`.
"""

from corral.training.building import build


def bare_trainer(config):
    """A population and its simulators with no run folder, to `collect` and `learn` by hand in a `with` block."""
    return build(config)


def trainer_in(training):
    """The trainer of a `corral.Training` that has been entered."""
    return training._trainer
