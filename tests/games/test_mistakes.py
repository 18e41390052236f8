"""The usual mistakes in a game of one's own are refused at once, with the cause and the fix."""

import numpy as np
import pytest
from game_envs import Lives, Nim, Script
from gymnasium import spaces
from needs import need_module
from short_runs import updates

import corral


def play(env, **chosen):
    settings = {"backend": "inline", "threads": 1, "num_envs": 1, "max_restarts": 0, **chosen}
    updates(corral.Config(env=env, ppo={"hidden": (4,), "fragment_steps": 16}, **settings))


def changed(base, **members):
    return type("Changed", (base,), members)


def with_step_result(position, value):
    def step(self, actions):
        result = list(Lives.step(self, actions))
        result[position] = value
        return tuple(result)

    return changed(Lives, step=step)


def with_second_observation(value):
    return changed(Script, observe=lambda self, agent: value if agent == "b" else np.zeros(2))


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (with_step_result(1, 1.0), "a float as rewards.*each a dict by agent"),
        (with_step_result(2, False), "a bool as terminations"),
        (with_step_result(slice(3, 4), []), r"step\(\) returned 4 values"),
        (with_step_result(1, {"steady": [1, 2]}), "must be one number"),
        (changed(Lives, reset=lambda self, seed: Lives.reset(self)[0]), r"reset\(\) returned a dict"),
        (changed(Lives, reset=lambda self: Lives.reset(self)), "takes no seed"),
        (changed(Lives, action_space=spaces.Discrete(3)), r"def action_space\(self, agent\)"),
        (changed(Nim, observation_space=lambda *_: spaces.Discrete(10)), "holds an 'action_mask'"),
        (with_second_observation(np.zeros(3)), r"of b has shape \(3,\)"),
        (with_second_observation({"own": 1}), "of b is a dict, but its space is Box"),
        (with_second_observation(["left", "up"]), "of b is a list"),
        (
            changed(Script, begin=lambda self, _: vars(self).update(moves=0) or vars(self).pop("infos")),
            "no `infos`",
        ),
        (changed(Script, begin=lambda self, _: vars(self).update(moves=0, infos={})), "`infos` lacks"),
        (changed(Script, begin=lambda self, _: vars(self).update(moves=0, truncations=False)), "is a bool"),
    ],
)
def test_a_mistake_in_the_interface_is_refused(env, message):
    with pytest.raises(corral.ConfigError, match=message):
        play(env)


def test_a_subclass_of_pettingzoos_with_plain_spaces_is_still_a_game():
    need_module("pettingzoo")
    from pettingzoo import ParallelEnv

    plain = dict.fromkeys(("observation_space", "action_space"), spaces.Discrete(3))
    with pytest.raises(corral.ConfigError, match="its observation_space is a Discrete"):
        play(type("Plain", (Lives, ParallelEnv), plain))
    with pytest.raises(corral.ConfigError, match="no action_space of its own"):
        play(changed(Lives, action_space=ParallelEnv.action_space))


def test_an_observation_that_goes_wrong_later_is_a_crash():
    env = changed(Script, observe=lambda self, agent: np.zeros(2 if self.moves < 5 else 3))
    with pytest.raises(corral.SimulatorError, match="has shape"):
        play(env)


@pytest.mark.filterwarnings("ignore::corral.CorralWarning")
def test_an_agent_that_stays_after_its_end_is_blamed_when_the_failure_repeats():
    def step(self, actions):
        result = Lives.step(self, actions)
        self.agents = ["steady", "early"]
        return result

    with pytest.raises(corral.ConfigError, match="early is done, so it was given no action"):
        play(changed(Lives, step=step), max_restarts=5)


class Unpaid(Script):
    def pay(self, agent, reward):
        self.rewards = {agent: reward}


class PaidLate(Unpaid):
    def pay(self, agent, reward):
        (Script if self.moves == 6 else Unpaid).pay(self, agent, reward)


def test_rewards_that_are_never_accumulated_are_found():
    with pytest.raises(corral.ConfigError, match=r"End step\(\) with self._accumulate_rewards"):
        play(Unpaid)
    with pytest.warns(corral.CorralWarning, match="_accumulate_rewards"):
        play(Unpaid, max_episode_steps=3)
    play(PaidLate)
