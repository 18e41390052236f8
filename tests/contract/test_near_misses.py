"""Envs and inputs that only resemble a known fault, or that slip just under a limit."""

import gymnasium
import numpy as np
import pytest
from faulty_envs import Sound
from gymnasium import spaces
from listening import first_updates, heard, trainer_for
from stored_envs import small
from unusual_envs import Drawn, Guess

import corral


class Client:
    def step(self, _):
        return 1, 2, 3


class TalksToAServer(Sound):
    """Its own code unpacks the result of some other `step` wrongly."""

    def step(self, action):
        if self.age == 2:
            _, _ = Client().step(action)
        return super().step(action)


class Flagged(Sound):
    def __init__(self, flag):
        self.flag = flag

    def step(self, action):
        observation, reward, *_ = super().step(action)
        return observation, reward, self.flag, False, {}


class Attributes(dict):
    __getattr__ = dict.get


def test_an_error_in_the_envs_own_code_is_a_crash_and_no_half_port():
    with heard("values to unpack") as said, trainer_for(TalksToAServer, steps=3, num_envs=1) as trainer:
        assert trainer.collect().valid.ravel().tolist() == [True, True, False]
    assert len(said) == 1


@pytest.mark.parametrize("flag", [[False], np.array([False]), 0, None])
def test_a_false_flag_in_another_form_ends_no_episode(flag):
    with trainer_for(Flagged, env_kwargs={"flag": flag}) as trainer:
        assert not trainer.collect().ended.any()


@pytest.mark.parametrize("flag", [[False, False], "no"])
def test_a_flag_that_is_no_single_value_is_refused(flag):
    with pytest.raises(corral.ConfigError, match="as terminated, which must be one bool"):
        first_updates(Flagged, env_kwargs={"flag": flag})


@pytest.mark.parametrize(("spike_at", "is_drowned"), [([70], False), (range(70, 2000, 50), True)])
def test_a_spike_of_under_thousands_scales_the_usual_rewards_away_only_if_it_recurs(spike_at, is_drowned):
    kwargs = {"spike_at": spike_at, "reward_spike": -2500}
    with trainer_for(Guess, env_kwargs=kwargs, num_envs=4, ppo={"fragment_steps": 64}) as trainer:
        for _ in range(8):
            trainer.learn(trainer.collect())
        deviation = np.sqrt(trainer.learner.state["return.variance"].item())
    # The usual returns are between 0 and 10. Four spikes among 2,048 steps would make that 110 at least.
    assert deviation > 110 if is_drowned else deviation < 10


def test_other_choices_of_action_are_refused(tmp_path):
    def choosing(options):
        return lambda: Drawn(spaces.Box(0, 1, (1,)), spaces.Discrete(options))

    corral.train(small(tmp_path, env=choosing(3)))
    with pytest.raises(corral.ConfigError, match="was 3 in training, and is now 2"):
        corral.evaluate(tmp_path, env=choosing(2))


def test_a_loaded_policy_refuses_a_fraction_where_its_space_has_whole_numbers(tmp_path):
    corral.train(small(tmp_path, env=Guess, env_kwargs={"dtype": "int64"}))
    policy = corral.load(tmp_path)
    assert policy([1.0]) == policy([1])
    with pytest.raises(corral.ConfigError, match="a whole number"):
        policy([1.5])


def test_a_dict_with_its_keys_as_attributes_is_not_stored_as_a_plain_one(tmp_path):
    with pytest.warns(corral.CorralWarning, match="cannot hold it"):
        corral.train(small(tmp_path, env_kwargs={"options": Attributes(size=1)}))
    with pytest.raises(corral.ConfigError, match="Pass it again"):
        corral.evaluate(tmp_path)


def test_a_small_oblong_float_picture_may_be_a_table(tmp_path):
    space = gymnasium.spaces.Box(0, 1, (3, 20, 30), np.float32)
    with heard("If it is a table") as said:
        corral.train(small(tmp_path, env=lambda: Drawn(space), steps=1))
    assert len(said) == 1
