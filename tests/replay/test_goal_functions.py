"""An env's goal functions under hindsight: they cannot disturb it, and they must agree with its steps."""

import functools
import threading
import types

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import corral
from corral.host.goals.stand_ins import stand_in

pytestmark = pytest.mark.filterwarnings("error::corral.CorralWarning")


class Walk(gymnasium.Env):
    """Takes ten steps of 1 along x, whatever the action, and passes its goal at the sixth."""

    observation_space = spaces.Dict(
        {key: spaces.Box(-99, 99, (2,)) for key in ("achieved_goal", "desired_goal")}
    )
    action_space = spaces.Box(-1, 1, (1,))
    radius = 0.5

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.goal = np.zeros(2, np.float32), np.float32([6, 0])
        return self.observe(), {}

    def step(self, action):
        self.place[0] += 1
        return self.observe(), self.pay(), False, bool(self.place[0] == 10), {}

    def observe(self):
        return {"achieved_goal": self.place.copy(), "desired_goal": self.goal.copy()}

    def pay(self):
        return float(self.is_near(self.place, self.goal))

    def is_near(self, achieved, desired):
        return np.linalg.norm(achieved - desired, axis=-1) < self.radius

    def compute_reward(self, achieved_goal, desired_goal, info):
        return 1.0 * self.is_near(achieved_goal, desired_goal)


def walk_with(**methods):
    return type("Changed", (Walk,), methods)


def train(env, out, **chosen):
    sac = {"hidden": (4,), "batch": 16, "warm_up_steps": 32}
    usual = {"algo": "sac", "sac": sac, "hindsight": True, "steps": 128, "backend": "inline", "threads": 1}
    return corral.train(corral.Config(env=env, out=out, **usual | chosen))


def test_a_function_with_side_effects_leaves_the_playing_env_alone(tmp_path):
    def compute_terminated(self, achieved_goal, desired_goal, info):
        self.goal += self.np_random.uniform(20, 30)
        self.radius = 0
        return False

    assert train(walk_with(compute_terminated=compute_terminated), tmp_path).returns == (1,)


class Body:
    __slots__ = ("height",)


class Rig:
    """Holds its state in every way that Python has. It cannot be copied, and it closes when it goes."""

    def __init__(self):
        self.lock, self.closed = threading.Lock(), []
        self.array = np.zeros(2)
        self.nested = {"list": [types.SimpleNamespace(pair=(self.array, 0))]}
        self.body = Body()
        self.body.height = 0
        self.generator = np.random.default_rng(0)
        self.count = 0
        self.callbacks = [self.add, functools.partial(Rig.add, self), lambda: self.add()]

    def add(self):
        self.count += 1

    def shake(self):
        with self.lock:
            self.nested["list"][0].pair[0][:] = 1
            self.body.height += 2
            for callback in self.callbacks:
                callback()
            return self.array.sum(), self.body.height, vars(self)["count"], self.generator.random()

    def __del__(self):
        self.closed.append(True)


def test_a_stand_in_behaves_as_its_original_would_and_does_not_change_it():
    rig = Rig()
    expected = (2, 2, 3, np.random.default_rng(0).random())
    assert [stand_in(rig).shake(), stand_in(rig).shake(), rig.shake()] == [expected] * 3


def not_implemented(*_):
    raise NotImplementedError


@pytest.mark.parametrize("envs", [1, 16])
def test_a_reward_may_want_batches_and_a_termination_may_be_unwritten(envs, tmp_path):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return 1.0 * (achieved_goal[:, 0] == desired_goal[:, 0])

    env = walk_with(compute_reward=compute_reward, compute_terminated=not_implemented)
    assert train(env, tmp_path, num_envs=envs, steps=192).returns == (1,)


@pytest.mark.parametrize(
    ("methods", "words"),
    [
        ({"pay": lambda self: Walk.pay(self) - 0.1}, "earned -0.1, but compute_reward gives 0"),
        ({"pay": lambda self: 10 * Walk.pay(self)}, "earned 10, but compute_reward gives 1"),
        (
            {"pay": lambda self: Walk.pay(self) + (self.place[0] == 10)},
            "earned 1, but compute_reward gives 0",
        ),
        ({"compute_terminated": lambda self, a, d, _: self.is_near(a, d)}, "a step that did not terminate"),
        (
            {"compute_terminated": lambda self, a, d, info: info["fell"]},
            "compute_terminated failed.*KeyError",
        ),
        ({"compute_reward": lambda self, a, d, info: info["effort"]}, "compute_reward failed.*empty info"),
        ({"compute_reward": lambda *_: np.nan}, "must be finite"),
        ({"compute_reward": not_implemented}, "needs compute_reward, which raises NotImplementedError"),
    ],
)
def test_functions_that_do_not_tell_what_the_steps_do_stop_the_run(methods, words, tmp_path):
    with pytest.raises(corral.ConfigError, match=words):
        train(walk_with(**methods), tmp_path)


def test_a_call_that_changes_only_compute_reward_stops_the_run(tmp_path):
    class Forgetful(Walk):
        wage = 1

        def compute_reward(self, *arguments):
            return self.wage * super().compute_reward(*arguments)

        def set_wage(self, wage):
            self.wage = wage

    with pytest.raises(corral.ConfigError, match="earned 1, but compute_reward gives 3"):
        train(Forgetful, tmp_path, log_steps=32, callbacks=[lambda training, _: training.call("set_wage", 3)])


class Tightens(Walk):
    """After each success, the next must be closer."""

    radius = 2.5

    def pay(self):
        reward = super().pay()
        self.radius -= 0.4 * reward
        return reward


class Flees(Walk):
    """The goal moves, and the step is paid under the new one."""

    def step(self, action):
        self.goal[0] -= 1
        return super().step(action)


class MovesOnArrival(Walk):
    """As AntMaze-v3: a goal that was reached is replaced after the observation is made, and before the reward."""

    def pay(self):
        if super().pay():
            self.goal[0] += 4
        return super().pay()


class Rounds(Walk):
    """It pays by exact positions, which are just within the radius, where float32 ones are not."""

    radius = 1.0

    def pay(self):
        return float(abs(self.place[0] - 6) <= 1)


@pytest.mark.parametrize("env", [Tightens, Flees, MovesOnArrival, Rounds])
def test_rules_and_goals_that_change_within_a_step_are_no_disagreement(env, tmp_path):
    assert train(env, tmp_path).step == 128


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_hindsight_never_moves_the_goal_of_the_real_ant_maze(tmp_path):
    pytest.importorskip("gymnasium_robotics")
    goals = []

    class NotesGoals(gymnasium.ObservationWrapper):
        def observation(self, observation):
            goals.append((*observation["desired_goal"], *self.unwrapped.model.site("target").pos))
            return observation

    train(lambda: NotesGoals(gymnasium.make("AntMaze_UMaze-v3")), tmp_path, steps=256)
    assert len(goals) > 256 and len(set(goals[-256:])) == 1
