"""For generated spaces and settings, a policy is the same from training through saving, resuming and export."""

import copy
import functools
import json
import os
import signal
import tempfile
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import example, given, settings
from hypothesis import strategies as st
from needs import need_module
from unusual_envs import Drawn

import corral
from corral.cli import main
from corral.data.spaces import assemble, describe, leaves, pick
from corral.policy.readings import choose_readings, encoder_for

pytestmark = pytest.mark.filterwarnings("ignore::corral.CorralWarning")

small = st.integers(1, 3)
sides = st.integers(16, 23)
vectors = st.one_of(
    st.builds(lambda size: spaces.Box(-np.inf, np.inf, (size,), np.float32), small),
    st.builds(
        lambda size, low: spaces.Box(low, low + 4, (size, 2), np.float64), small, st.sampled_from([0, -1e12])
    ),
    st.builds(
        lambda low, dtype: spaces.Box(low, low + 9, (), dtype), st.just(100), st.sampled_from(["u1", "i8"])
    ),
    st.builds(spaces.Discrete, st.integers(2, 4), start=st.integers(-2, 2)),
    st.builds(spaces.MultiDiscrete, st.lists(st.integers(2, 3), min_size=1, max_size=2)),
    st.builds(spaces.MultiBinary, small),
)
pictures = st.builds(
    lambda height, width, first: spaces.Box(
        0, 255, (2, height, width) if first else (height, width, 1), np.uint8
    ),
    sides,
    sides,
    st.booleans(),
)
observation_spaces = st.recursive(
    st.one_of(vectors, vectors, vectors, pictures),
    lambda parts: (
        st.dictionaries(st.sampled_from(["arm", "view", "z"]), parts, min_size=1, max_size=2).map(spaces.Dict)
        | st.lists(parts, min_size=1, max_size=2).map(spaces.Tuple)
    ),
    max_leaves=3,
)
bounded_actions = st.builds(
    lambda bounds, size, dtype: spaces.Box(*bounds, (size,), dtype),
    st.sampled_from([(-1, 1), (0.1, 0.3), (-300, -7)]),
    small,
    st.sampled_from(["f4", "f8"]),
)
open_actions = st.builds(
    lambda bounds, size: spaces.Box(*bounds, (size,), np.float32),
    st.sampled_from([(5, np.inf), (-np.inf, -0.1), (-np.inf, np.inf), (2e9, np.inf)]),
    small,
)
discrete_actions = st.one_of(
    st.builds(spaces.Discrete, st.integers(2, 4), start=st.integers(-2, 2)),
    st.just(spaces.MultiDiscrete([[2, 3]], start=[[1, -1]])),
    st.just(spaces.MultiBinary(2)),
    st.just(spaces.Box(-2, 7, (2,), np.int32)),
)


mixed_actions = st.builds(
    lambda force, tool: spaces.Dict(force=force, tool=tool),
    bounded_actions,
    st.builds(spaces.Discrete, st.just(3)),
)
ON_POLICY = {"fragment_steps": 8, "hidden": (16,), "activation": "tanh", "learning_rate_schedule": "constant"}
REPLAY = {"fragment_steps": 8, "hidden": (16,), "warm_up_steps": 0, "batch": 8}
STEADY = {"learning_rate_schedule": "constant", "exploration_fraction": 1e-9}
ALGORITHMS = {
    "ppo": {"algo": "ppo", "ppo": ON_POLICY},
    "appo": {"algo": "appo", "appo": ON_POLICY},
    "a3c": {"algo": "a3c", "a3c": ON_POLICY},
    "sac": {"algo": "sac", "sac": REPLAY | {"activation": "tanh", "normalise_observations": True}},
    "fast": {"algo": "sac", "preset": "fast", "sac": REPLAY},
    "td3": {"algo": "td3", "td3": REPLAY | {"normalise_observations": True}},
    "dqn": {"algo": "dqn", "dqn": REPLAY | STEADY},
    "priorities": {"algo": "dqn", "dqn": REPLAY | STEADY | {"prioritised": True, "importance_exponent": 1.0}},
    "own on replay": {
        "algo": "fixture_envs:Twin",
        "algo_settings": REPLAY | {"normalise_observations": True},
    },
    "own on fragments": {
        "algo": "fixture_envs:Gradient",
        "algo_settings": {"fragment_steps": 8, "learning_rate_schedule": "constant"},
    },
}
WITH_MEMORY = ("ppo", "appo", "a3c")
CHOOSING = ("dqn", "priorities", "own on fragments")
"""These take one discrete choice. The others without memory take bounded actions."""


@st.composite
def setups(draw, names=tuple(ALGORITHMS), continuous=False):
    """The settings of a run of two short updates."""
    name = draw(st.sampled_from(names))
    actions = st.builds(spaces.Discrete, st.integers(2, 4)) if name in CHOOSING else bounded_actions
    if name in WITH_MEMORY:
        actions |= open_actions if continuous else open_actions | discrete_actions
    memory = draw(st.sampled_from(["none", "none", "gru", "lstm"])) if name in WITH_MEMORY else "none"
    observations = draw(observation_spaces)
    has_cnn = encoder_for(choose_readings(describe(observations), "auto", {})) != "flat"
    return {
        "env": functools.partial(fresh_env, observations, draw(actions)),
        **ALGORITHMS[name],
        **({} if memory == "none" else {"memory": memory, "memory_size": 4}),
        "channels": (32, 32) if has_cnn else None,
        "population": draw(st.integers(1, 2)),
        "seed": draw(st.integers(0, 99)),
        **{
            "num_envs": 4,
            "steps": 64,
            "backend": "inline",
            "threads": 1,
            "device": "cpu",
        },
    }


def fresh_env(observation_space, action_space):
    return Drawn(copy.deepcopy(observation_space), action_space)


def sampled_leaves(space, rows):
    """Each leaf as [rows, ...]."""
    space.seed(0)
    samples = [space.sample() for _ in range(rows)]
    return [
        np.array([pick(one, leaf.path) for one in samples], leaf.dtype) for leaf in leaves(describe(space))
    ]


def act(policy, space, arrays):
    policy.reset()
    return policy(assemble(describe(space), iter(arrays)))


@settings(max_examples=20)
@given(setups([*WITH_MEMORY, "sac"], continuous=True))
def test_every_observation_value_can_change_the_action(setup):
    space = setup["env"].args[0]
    probe = functools.partial(fresh_env, space, spaces.Box(-9, 9, (4,), np.float64))
    with tempfile.TemporaryDirectory() as folder:
        policy = corral.load(corral.train(corral.Config(**setup | {"env": probe}, out=folder)).folder)
    samples = sampled_leaves(space, 40)
    for position, leaf in enumerate(samples):
        flat = leaf.reshape(len(leaf), -1).astype(float)
        farthest = leaf.reshape(len(leaf), -1)[
            np.abs(flat - flat[0]).argmax(axis=0), np.arange(flat.shape[1])
        ]
        arrays = [np.repeat(one[:1], len(farthest) + 1, axis=0) for one in samples]
        np.fill_diagonal(arrays[position].reshape(len(farthest) + 1, -1)[1:], farthest)

        actions = act(policy, space, arrays)

        assert (actions[1:] != actions[0]).any(axis=1).all()


@settings(max_examples=30)
@given(setups())
def test_training_loading_and_resuming_agree_on_actions_inside_the_space(setup):
    """The env itself checks every action of training and of evaluation."""
    space, action_space = setup["env"].args
    observations = sampled_leaves(space, 6)
    with tempfile.TemporaryDirectory() as folder:
        whole = Path(folder, "whole")
        with corral.Training(corral.Config(**setup, out=whole)) as training:
            for _ in training:
                live = training.policy(0)
        stored = [corral.load(whole, member=0)]
        if setup["algo"] != "a3c":  # A resumed A3C run starts new episodes.
            halves = corral.train(corral.Config(**setup | {"steps": 32}, out=Path(folder, "halves"))).folder
            corral.resume(halves, steps=64, env=setup["env"])
            stored.append(corral.load(halves, member=0))
        assert corral.evaluate(whole, 2, env=setup["env"]).mean_length == 5

    expected = act(live, space, observations)
    assert all(action in action_space for action in expected)
    for policy in stored:
        np.testing.assert_array_equal(act(policy, space, observations), expected)


class Eventful(gymnasium.Env):
    """Ends episodes in both ways, insists on legal actions, and may have goals.

    All copies count their steps together, and the `SIGNAL_AT`th sends SIGTERM.
    """

    SIGNAL_AT = 0

    def __init__(self, action_space, masked, goals):
        point = spaces.Box(-1, 1, (1,), np.float32)
        self.observation_space = spaces.Dict(achieved_goal=point, desired_goal=point)
        self.action_space, self.masked, self.goals = action_space, masked, goals

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age, self.goal = 0, self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.show()

    def step(self, action):
        Eventful.SIGNAL_AT -= 1
        if Eventful.SIGNAL_AT == 0:
            os.kill(os.getpid(), signal.SIGTERM)
        assert action in self.action_space
        assert not self.masked or (action["tool"] if isinstance(action, dict) else action) != self.age % 3
        self.age += 1
        observation, info = self.show()
        goals = observation["achieved_goal"], self.goal, info
        reward = self.compute_reward(*goals) if self.goals else spaces.flatten(self.action_space, action)[0]
        return observation, float(reward), bool(self.compute_terminated(*goals)), self.age == 5, info

    def compute_reward(self, achieved_goal, desired_goal, info):
        return self.compute_terminated(achieved_goal, desired_goal, info) - 1.0

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return np.abs(achieved_goal - desired_goal)[..., 0] < 0.2

    def show(self):
        place = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        info = {"action_mask": np.arange(3) != self.age % 3} if self.masked else {}
        return {"achieved_goal": place, "desired_goal": self.goal.copy()}, info


@st.composite
def lives(draw, name):
    """The settings of a run of four updates with a row each, and the step of any env at which a signal comes."""
    choices = st.just(spaces.Discrete(3))
    actions = choices if name in CHOOSING else bounded_actions
    action_space = draw(mixed_actions | choices | actions if name in WITH_MEMORY else actions)
    masked = not isinstance(action_space, spaces.Box) and draw(st.booleans())
    goals = name not in (*WITH_MEMORY, "own on fragments") and draw(st.booleans())
    setup = ALGORITHMS[name] | {
        "env": functools.partial(Eventful, action_space, masked, goals),
        "action_mask": masked,
        "hindsight": goals,
        "memory": draw(st.sampled_from(["none", "gru"])) if name in WITH_MEMORY else "none",
        "population": draw(st.integers(1, 2)),
        "seed": draw(st.integers(0, 99)),
        "eval_steps": draw(st.sampled_from([16, 32, None])),
    }
    usual = {
        "steps": 64,
        "num_envs": 2,
        "log_steps": 16,
        "eval_episodes": 4,
        "backend": "inline",
        "threads": 1,
    }
    return setup | usual, draw(st.integers(1, 64))


def logged(folder):
    timed = ("time", "steps_per_s", "simulation_share", "learning_share")
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [{key: value for key, value in row.items() if key not in timed} for row in rows]


@pytest.mark.parametrize("name", ALGORITHMS)
@settings(max_examples=5)
@given(data=st.data())
def test_a_run_that_a_signal_stops_anywhere_resumes_into_the_run_that_none_stopped(name, data):
    setup, signal_at = data.draw(lives(name))
    observation = {"achieved_goal": [0.3], "desired_goal": [-0.4]}
    given = {"mask": [True, False, True]} if setup["action_mask"] else {}
    with tempfile.TemporaryDirectory() as top:
        whole, broken = Path(top, "whole"), Path(top, "broken")
        Eventful.SIGNAL_AT = 0
        corral.train(corral.Config(**setup, out=whole))
        Eventful.SIGNAL_AT = signal_at
        with pytest.raises(KeyboardInterrupt):
            corral.train(corral.Config(**setup, out=broken))

        corral.resume(broken, env=setup["env"])

        assert [row["step"] for row in logged(broken)] == [row["step"] for row in logged(whole)]
        assert np.isfinite(corral.evaluate(broken, 2, env=setup["env"]).mean_return)
        if name != "a3c":  # A resumed A3C run starts new episodes.
            assert logged(broken) == logged(whole)
            one, other = (corral.load(folder).value(observation, **given) for folder in (whole, broken))
            assert one == other


LARGE_AND_PRIVILEGED = spaces.Dict(
    camera=spaces.Box(0, 255, (131, 135, 3), np.uint8),
    clock=spaces.Box(1e12, 1e12 + 4, (1,), np.float64),
    critic=spaces.Box(0, 1, (2,)),
)


@settings(max_examples=4)
@given(setups())
@example(
    {
        "env": functools.partial(fresh_env, LARGE_AND_PRIVILEGED, spaces.Box(0.1, np.inf, (2,), "f8")),
        "steps": 8,
        "num_envs": 2,
        "ppo": {"fragment_steps": 4},
        "backend": "inline",
    }
)
def test_onnx_acts_as_the_loaded_policy_and_holds_no_paths(setup):
    need_module("onnxruntime", "onnxscript")
    import onnxruntime

    space, action_space = setup["env"].args
    with tempfile.TemporaryDirectory() as folder:
        policy = corral.load(corral.train(corral.Config(**setup, out=folder)).folder)
        assert main(["export", folder, "--out", f"{folder}/policy.onnx"]) == 0
        model = Path(folder, "policy.onnx").read_bytes()
    session = onnxruntime.InferenceSession(model)
    observations = sampled_leaves(space, 6)
    names = [".".join(["observation", *map(str, leaf.path)]) for leaf in leaves(describe(space))]
    offered = dict(zip(names, observations, strict=True)) | {
        "memory": np.zeros((6, policy.spec.memory_width), "f4")
    }
    inputs = {one.name: offered[one.name] for one in session.get_inputs()}

    actions = session.run(["action"], inputs)[0]

    np.testing.assert_allclose(actions, act(policy, space, observations), rtol=1e-5, atol=1e-4)
    assert all(action in action_space for action in actions)
    assert b".py" not in model
    for name in [name for name in inputs if inputs[name].dtype.kind == "f" and inputs[name].size]:
        spoilt = inputs[name].copy()
        spoilt.flat[0] = np.nan
        first, *others = session.run(["action"], inputs | {name: spoilt})[0]
        assert first not in action_space
        np.testing.assert_array_equal(others, actions[1:])
