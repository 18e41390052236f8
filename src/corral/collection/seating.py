"""Joins a population to a source: member m owns rows m * N to (m + 1) * N, whatever the workers."""

import functools

import numpy as np

from corral.collection.collector import PolicyFactory
from corral.collection.sources import Source, WeightsFor
from corral.config.run import Config
from corral.learning.engines import make_policy
from corral.policy.acting import PopulationPolicy, Weights, extras_layout
from corral.policy.noise import Stream, stream_keys
from corral.policy.parameters import Binder
from corral.policy.spec import PolicySpec


def start_population(
    source: Source, config: Config, spec: PolicySpec, bind: Binder, length: int, device: str = "cpu"
) -> None:
    factory = policy_factory(config, spec, bind, device)
    source.start(factory, extras_layout(spec), length, episode_keys(config), spec.memory_width)


def episode_keys(config: Config) -> np.ndarray:
    return stream_keys(config.seed, Stream.EPISODES, config.population, config.envs_per_member)


def policy_factory(config: Config, spec: PolicySpec, bind: Binder, device: str) -> PolicyFactory:
    noise_keys = stream_keys(config.seed, Stream.ACTIONS, config.population, config.envs_per_member)
    return functools.partial(_policy, spec, bind, noise_keys, device)


def by_rows(weights: Weights, envs_per_member: int) -> WeightsFor:
    """Each actor gets only the members that own its rows. Actors with the same members get the same object."""

    @functools.cache
    def select(first: int, last: int) -> Weights:
        return {name: array[first : last + 1] for name, array in weights.items()}

    return lambda rows: select(rows.start // envs_per_member, (rows.stop - 1) // envs_per_member)


def _policy(
    spec: PolicySpec, bind: Binder, noise_keys: np.ndarray, device: str, rows: slice
) -> PopulationPolicy:
    members = np.arange(rows.start, rows.stop) // noise_keys.shape[1]
    return make_policy(spec, bind, members - members[0], noise_keys.ravel()[rows], device)
