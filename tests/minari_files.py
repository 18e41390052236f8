"""Datasets that Minari itself writes."""

import copy
import os
import warnings
from pathlib import Path
from unittest import mock

import gymnasium
import numpy as np


def played(env, policy, seed):
    """One episode as the arguments of Minari's `EpisodeBuffer`."""
    observation, info = env.reset(seed=seed)
    observations, infos, actions, outcomes = [copy.deepcopy(observation)], [info], [], []
    while not (outcomes and any(outcomes[-1][1:])):
        actions.append(policy(observation))
        observation, *outcome, info = env.step(actions[-1])
        observations.append(copy.deepcopy(observation))
        infos.append(info)
        outcomes.append(outcome)
    rewards, terminations, truncations = map(list, zip(*outcomes, strict=True))
    return {
        "observations": _stacked(env.observation_space, observations),
        "actions": _stacked(env.action_space, actions),
        "rewards": rewards,
        "terminations": terminations,
        "truncations": truncations,
        "infos": {key: [own[key] for own in infos] for key in infos[0]},
    }


def write_episodes(folder, env, episodes, **options):
    """Store what `played` gave, for the spaces of `env`. The folder's name must be an id, such as `demos-v0`."""
    import minari
    from minari.data_collector import EpisodeBuffer

    folder = Path(folder)
    with mock.patch.dict(os.environ, MINARI_DATASETS_PATH=str(folder.parent)), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It asks for an author and the like.
        minari.create_dataset_from_buffers(
            folder.name,
            [EpisodeBuffer(**episode) for episode in episodes],
            observation_space=env.observation_space,
            action_space=env.action_space,
            **options,
        )
    return str(folder)


def write_dataset(folder, env, policy, episodes, **options):
    """Play so many episodes with `policy(observation)`, and store them."""
    return write_episodes(folder, env, [played(env, policy, seed) for seed in range(episodes)], **options)


def _stacked(space, values):
    if isinstance(space, gymnasium.spaces.Dict):
        return {key: _stacked(part, [value[key] for value in values]) for key, part in space.items()}
    if isinstance(space, gymnasium.spaces.Tuple):
        return tuple(_stacked(part, [value[index] for value in values]) for index, part in enumerate(space))
    return values if isinstance(space, gymnasium.spaces.Text) else np.array(values, space.dtype)
