"""Gymnasium's normalising wrappers are refused where Corral's policy would depend on what no snapshot holds."""

import gymnasium
import numpy as np
import pytest
from faulty_envs import Sound
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from listening import config_for, heard, trainer_for
from short_runs import started

import corral

OBSERVATIONS, REWARDS = "normalise_observations", "normalise_rewards"


class Renamed(wrappers.NormalizeReward):
    pass


class Holding(Sound):
    def __init__(self):
        self.tasks = {"only": wrappers.NormalizeObservation(Sound())}


class NormalizeObservation(gymnasium.ObservationWrapper):
    """It has the name, and fixed numbers."""

    def observation(self, observation):
        return observation / 4


def normalised():
    return wrappers.TransformReward(wrappers.NormalizeObservation(Sound()), abs)


def frozen():
    env = wrappers.NormalizeObservation(Sound())
    env.update_running_mean = False
    return env


@pytest.mark.parametrize(
    ("env", "setting"),
    [
        (normalised, OBSERVATIONS),
        (lambda: Renamed(Sound()), f"Renamed, a NormalizeReward,.*{REWARDS}"),
        (Holding, OBSERVATIONS),
        ([Sound, Sound, normalised], OBSERVATIONS),
        (lambda num_envs: wrappers.vector.NormalizeReward(SyncVectorEnv([Sound] * num_envs)), REWARDS),
        (
            lambda num_envs: wrappers.vector.NormalizeObservation(SyncVectorEnv([Sound] * num_envs)),
            OBSERVATIONS,
        ),
        (lambda num_envs: SyncVectorEnv([Sound] * (num_envs - 1) + [normalised]), OBSERVATIONS),
    ],
)
def test_training_refuses_one_wherever_it_is(env, setting):
    with pytest.raises(corral.ConfigError, match=setting):
        started(config_for(env))


def test_one_in_the_processes_of_a_vector_env_is_found():
    with pytest.raises(corral.ConfigError, match=OBSERVATIONS):
        started(
            config_for(
                lambda num_envs: AsyncVectorEnv([normalised] * num_envs), num_envs=1, backend="process"
            )
        )


@pytest.mark.parametrize("env", [frozen, lambda: NormalizeObservation(Sound())])
def test_fixed_statistics_train_with_no_warning(env):
    with heard() as said, trainer_for(env) as trainer:
        assert trainer.collect().valid.all()
    assert not said


def test_a_vector_env_keeps_it():
    alone = normalised()
    with corral.make_vec(normalised, 1, backend="inline") as envs:
        np.testing.assert_equal(envs.reset()[0][0], alone.reset()[0])
        np.testing.assert_equal(envs.step([0])[0][0], alone.step(0)[0])


@pytest.mark.filterwarnings("ignore::corral.CorralWarning")
def test_a_stored_run_that_has_one_still_loads_and_goes_on_without_it(tmp_path):
    own = {"num_envs": 2, "ppo": {"fragment_steps": 8}, "backend": "inline", "out": tmp_path}
    corral.train(corral.Config(env=Sound, wrappers=["gymnasium:Wrapper"], steps=16, **own))
    action = corral.load(tmp_path)([1.0])
    file = tmp_path / "config.toml"
    without = file.read_text()
    file.write_text(without.replace("gymnasium:Wrapper", "gymnasium.wrappers:NormalizeReward"))

    assert corral.load(tmp_path)([1.0]) == action
    with pytest.raises(corral.ConfigError, match=REWARDS):
        corral.evaluate(tmp_path, 1, trust=True)
    with pytest.raises(corral.ConfigError, match=REWARDS):
        corral.resume(tmp_path, steps=32, trust=True)
    assert corral.evaluate(tmp_path, 1, wrappers=[], trust=True).mean_return == 4
    file.write_text(without)
    assert corral.resume(tmp_path, steps=32, trust=True).step == 32
