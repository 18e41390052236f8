"""Collects what Corral says while it samples."""

import contextlib
import warnings

from insides import bare_trainer
from short_runs import updates

import corral


@contextlib.contextmanager
def heard(words=""):
    """A list that afterwards holds the text of every CorralWarning with these words, repeats included."""
    texts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield texts
    texts += [str(one.message) for one in caught if one.category is corral.CorralWarning]
    texts[:] = [text for text in texts if words in text]


def config_for(env, steps=8, **settings):
    own = {"ppo": {"fragment_steps": steps}} if "algo" not in settings else {}
    return corral.Config(env=env, **{"num_envs": 3, "backend": "inline", **own, **settings})


def trainer_for(env, steps=8, **settings):
    return bare_trainer(config_for(env, steps, **settings))


def first_updates(env, steps=8, count=1, **settings):
    return updates(config_for(env, steps, **settings), count)
