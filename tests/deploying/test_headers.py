"""A C header compiles without a warning, and acts as `corral.load` does."""

import functools
import json
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import example, given, settings
from hypothesis import strategies as st
from mask_envs import MIXED, Menu, draw_masks, sizes_of
from needs import need_program
from torch import nn
from toys import Sampled

import corral
from corral.cli import main

pytestmark = pytest.mark.filterwarnings("ignore::corral.CorralWarning", "ignore:.*Casting input")
STRICT = ["-O2", "-Wall", "-Wextra", "-pedantic", "-Werror"]
PLAYER = r"""
#include <stdio.h>
#include "policy.h"
#include "policy.h"
int main(void) {
    float observation[POLICY_OBSERVATION_SIZE], action[POLICY_ACTION_SIZE];
    for (;;) {
        for (int i = 0; i < POLICY_OBSERVATION_SIZE; i++)
            if (scanf("%f", observation + i) != 1) return 0;
#if POLICY_MEMORY_SIZE
        static float memory[POLICY_MEMORY_SIZE];
        policy_act(observation, action, memory);
#else
        policy_act(observation, action);
#endif
        for (int i = 0; i < POLICY_ACTION_SIZE; i++) printf("%.9g ", action[i]);
        printf("\n");
    }
}
"""
VECTOR, BOUNDED = spaces.Box(-4, 4, (5,)), spaces.Box(np.float32([-2, 0.1]), np.float32([1, 0.3]))


def exported(folder, env, algo="ppo", own=(), **chosen):
    need_program("cc", "c++")
    usual = {"fragment_steps": 8} if algo == "ppo" else {"batch": 8, "warm_up_steps": 8}
    chosen |= {
        "steps": 16,
        "num_envs": 2,
        "max_episode_steps": 9,
        algo: {"hidden": (6,), **usual, **dict(own)},
    }
    corral.train(corral.Config(env=env, algo=algo, backend="inline", out=folder, **chosen))
    return main(["export", str(folder), "--out", str(folder / "policy.h")])


def played(folder, rows, compiler=("cc", "-std=c99")):
    """The actions of one episode, from a program of two files that both include the header."""
    (folder / "player.c").write_text(PLAYER)
    (folder / "other.c").write_text('#include "policy.h"\n')
    subprocess.run([*compiler, *STRICT, "player.c", "other.c", "-o", "player", "-lm"], cwd=folder, check=True)
    text = " ".join(f"{value:.9g}" for row in rows for value in row)
    lines = subprocess.check_output([folder / "player"], input=text, text=True).splitlines()
    return np.array([line.split() for line in lines], float)


def joined(tree):
    return np.hstack([*map(joined, tree.values())]) if isinstance(tree, dict) else np.ravel(tree)


def assert_acts_as_loaded(folder, space, **how):
    space.seed(0)
    policy, episode = corral.load(folder), [space.sample() for _ in range(12)]
    expected = [joined(policy(observation)) for observation in episode]
    np.testing.assert_allclose(played(folder, map(joined, episode), **how), expected, rtol=1e-4, atol=1e-6)


leaves = st.sampled_from(
    [VECTOR, spaces.Box(0, 9, (2, 3), np.float64), spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 3])]
)
observations = leaves | st.dictionaries(st.sampled_from("abc"), leaves, min_size=1).map(spaces.Dict)
hidden = st.lists(st.integers(1, 9), min_size=1, max_size=3).map(tuple)
ppo = st.fixed_dictionaries(
    {
        "actions": st.sampled_from(
            [BOUNDED, spaces.Box(-np.inf, np.inf, (2, 2)), spaces.Discrete(4, start=2), MIXED]
        ),
        "own": st.fixed_dictionaries(
            {"hidden": hidden, "activation": st.sampled_from(["tanh", "elu", "silu"])}
        ),
    }
)


@settings(max_examples=8)
@given(observations, ppo)
@example(VECTOR, {"actions": BOUNDED, "memory": "gru", "memory_size": 5, "memory_layers": 2})
@example(VECTOR, {"actions": BOUNDED, "memory": "lstm", "memory_size": 3, "memory_layers": 2})
@example(VECTOR, {"actions": BOUNDED, "algo": "sac", "own": {"normalise_layers": True}})
@example(VECTOR, {"actions": BOUNDED, "algo": "td3"})
@example(VECTOR, {"actions": spaces.Discrete(4), "algo": "dqn", "own": {"atoms": 5, "duelling": True}})
def test_a_header_acts_as_the_loaded_policy(space, chosen):
    chosen = dict(chosen)
    with tempfile.TemporaryDirectory() as folder:
        assert exported(Path(folder), functools.partial(Sampled, space, chosen.pop("actions")), **chosen) == 0
        assert_acts_as_loaded(Path(folder), space)


class Residual(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        layers = [
            nn.BatchNorm1d(inputs),
            nn.GELU(),
            nn.LayerNorm(inputs),
            nn.Mish(),
            nn.LeakyReLU(),
            nn.Softplus(),
        ]
        self.block = nn.Sequential(nn.Linear(inputs, inputs, bias=False), *layers, nn.Dropout())
        self.last = nn.Linear(inputs, outputs)

    def forward(self, seen):
        return self.last(seen + self.block(seen))


def test_a_users_mlp_compiles_as_cpp(tmp_path):
    assert exported(tmp_path, functools.partial(Sampled, VECTOR, BOUNDED), actor=Residual) == 0
    assert_acts_as_loaded(tmp_path, VECTOR, compiler=("c++", "-std=c++11"))


def test_the_comment_lists_a_dicts_leaves_whatever_their_names(tmp_path):
    names = ["z */ oops", "line\nbreak ??/", "/* a\\", "ünï"]
    space = spaces.Dict([(name, spaces.Box(-1, 1, (2,))) for name in names])
    assert exported(tmp_path, functools.partial(Sampled, space, BOUNDED)) == 0
    assert_acts_as_loaded(tmp_path, space)
    listed = re.findall(r'(\d+) to (\d+): ("observation.*")', (tmp_path / "policy.h").read_text("ascii"))
    expected = [(2 * index, 2 * index + 1, f"observation.{name}") for index, name in enumerate(names)]
    assert [tuple(map(json.loads, entry)) for entry in listed] == expected


def test_a_mask_follows_the_observation(tmp_path):
    assert exported(tmp_path, functools.partial(Menu, actions=MIXED), action_mask=True) == 0
    generator = np.random.default_rng(0)
    cues, masks = generator.random((9, 2), np.float32), draw_masks(generator, sizes_of(MIXED), 9)
    policy = corral.load(tmp_path)
    expected = [joined(policy(cue, mask=mask)) for cue, mask in zip(cues, masks, strict=True)]
    np.testing.assert_allclose(played(tmp_path, np.hstack([cues, masks])), expected, atol=1e-6)


def test_the_weights_are_exact_and_a_broken_sensor_gives_no_action(tmp_path):
    assert exported(tmp_path, functools.partial(Sampled, VECTOR, BOUNDED)) == 0
    (table,) = re.findall(
        r"policy_actor_0_weight\[30\] = {(.*?)}", (tmp_path / "policy.h").read_text(), re.DOTALL
    )
    weights = corral.load(tmp_path).module().get_parameter("actor.0.weight").detach().flatten()
    np.testing.assert_array_equal(np.float32(table.replace("f", "").split(",")), weights)
    assert np.isnan(played(tmp_path, [[0, 0, np.inf, 0, 0], [np.nan, 0, 0, 0, 0]])).all()


class Sorting(nn.Linear):
    def forward(self, seen):
        return super().forward(seen.sort().values)


@pytest.mark.parametrize(
    ("space", "chosen", "cause"),
    [
        (spaces.Box(0, 255, (24, 24, 3), np.uint8), {}, "convolutions"),
        (VECTOR, {"actor": Sorting}, "torch's sort"),
        (spaces.Box(0, 1, (3,)), {"encoder": "unruly_networks:RareBranch"}, "0.123456"),
        (spaces.Box(1e12, 1e12 + 9, (2,), np.float64), {}, "C takes floats"),
    ],
)
def test_what_c_cannot_hold_is_refused(space, chosen, cause, tmp_path, capsys):
    assert exported(tmp_path, functools.partial(Sampled, space, BOUNDED), **chosen) == 1
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "policy.h").exists()


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_a_header_that_cannot_be_checked_is_not_written(compiler, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("CC", compiler)
    assert exported(tmp_path, functools.partial(Sampled, VECTOR, BOUNDED)) != 0
    assert "CC" in capsys.readouterr().err
    assert not (tmp_path / "policy.h").exists()
