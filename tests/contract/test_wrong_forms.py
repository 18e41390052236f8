"""What an env always returns in the wrong form costs no restarts, and a glitch does not end a run."""

import numpy as np
import pytest
import torch
from faulty_envs import Sound
from gymnasium.vector import SyncVectorEnv
from listening import first_updates, heard, trainer_for

import corral

OBSERVATION, REWARD, TERMINATED = range(3)


def spoiling(position, value, is_due=lambda env: True):
    """An env class with a value in the place of one that `step` returns. It counts how often it is built."""

    class Spoiled(Sound):
        built = steps = 0

        def __init__(self):
            Spoiled.built += 1

        def step(self, action):
            Spoiled.steps += 1
            result = list(super().step(action))
            if is_due(self):
                result[position] = value
            return tuple(result)

    return Spoiled


WRONG = [
    (REWARD, np.float32([1, -1]), "one number.*LinearReward"),
    (REWARD, torch.ones(2), "one number.*several agents"),
    (REWARD, {"speed": 1.0}, "one number"),
    (REWARD, [[1], [2, 3]], "one number"),
    (REWARD, None, "one number. Return 0.0"),
    (OBSERVATION, np.zeros(2), r"shape \(2,\).*observation_space"),
    (OBSERVATION, {"age": 1}, "observation_space"),
    (TERMINATED, np.zeros(2, bool), "must be one bool"),
    (TERMINATED, torch.zeros(2), "must be one bool"),
    (TERMINATED, -0.5, "swapped"),
]


@pytest.mark.parametrize(("position", "value", "advice"), WRONG)
def test_a_first_step_of_the_wrong_form_stops_at_once(position, value, advice):
    env = spoiling(position, value)
    with pytest.raises(corral.CorralError, match=advice):
        first_updates(env, num_envs=1)
    with pytest.raises(corral.CorralError, match=advice), corral.make_vec(env, backend="inline") as envs:
        envs.reset()
        envs.step([0])
    assert env.built == 2


@pytest.mark.parametrize("loop", ["main", "worker"])
def test_a_batched_simulators_vector_reward_stops_at_once(loop):
    class Objectives:
        single_observation_space, single_action_space = Sound.observation_space, Sound.action_space
        metadata = {"autoreset_mode": "SameStep"}
        built = 0

        def __init__(self, num_envs):
            self.num_envs = num_envs
            Objectives.built += 1

        def reset(self, seed=None, options=None):
            return torch.zeros(3, 1), {}

        def step(self, actions):
            return torch.zeros(3, 1), torch.ones(3, 2), torch.zeros(3), torch.zeros(3), {}

    with (
        pytest.raises(corral.SimulatorError, match="LinearReward"),
    ):
        first_updates(Objectives, loop=loop)
    assert Objectives.built == 1


def test_so_does_a_value_that_gymnasiums_vector_env_cannot_take():
    env = spoiling(REWARD, np.ones(2))
    with (
        pytest.raises(corral.SimulatorError, match="one number as reward"),
    ):
        first_updates(lambda num_envs: SyncVectorEnv([env] * num_envs), num_envs=1)
    assert env.steps == 1


def test_a_wrong_form_at_every_episodes_end_costs_one_restart():
    env = spoiling(OBSERVATION, None, lambda env: env.age == 4)
    with (
        heard(),
        pytest.raises(corral.SimulatorError, match="not cured"),
    ):
        first_updates(env, 64, num_envs=1)
    assert env.built == 2


def test_glitches_that_come_back_after_whole_episodes_are_survived():
    env = spoiling(REWARD, None, lambda env: env.steps % 10 == 2)
    with heard(), trainer_for(env, 40, num_envs=1) as trainer:
        assert np.flatnonzero(~trainer.collect().valid).tolist() == [1, 11, 21, 31]
