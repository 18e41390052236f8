"""Collects what Corral says while it samples."""

import contextlib
import warnings

from insides import bare_trainer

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


def trainer_for(env, steps=8, **settings):
    own = {"ppo": {"fragment_steps": steps}} if "algo" not in settings else {}
    return bare_trainer(corral.Config(env=env, **{"num_envs": 3, "backend": "inline", **own, **settings}))
