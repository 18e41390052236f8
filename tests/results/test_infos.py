"""What counts as a number in an info, and what a missing one does to a mean."""

import json
import os
from fractions import Fraction

import gymnasium
import numpy as np
import pytest
import torch
from info_envs import Exits, Hoards, Short, Wins

import corral

QUICK = {"backend": "inline", "threads": 1, "ppo": {"fragment_steps": 8, "hidden": (4,), "epochs": 1}}
NUMBERS = {
    "float": (1.5, 1.5),
    "fraction": (Fraction(1, 4), 0.25),
    "bool": (np.True_, 1),
    "no_axes": (np.array(2), 2),
    "one_element": (np.float32([[3]]), 3),
    "tensor": (torch.tensor([4.0]), 4),
    "bfloat16": (torch.tensor(5.0, dtype=torch.bfloat16), 5),
    "_private": (6, 6),
}
OTHERS = {"text": "7", "pair": np.ones(2), "none": None, "complex": 1j, "board": 2**2000, "inner": {"x": 1}}


def logged(run, prefix="info/"):
    return {
        name.removeprefix(prefix): one.tolist()
        for name, one in run.metrics.items()
        if name.startswith(prefix)
    }


def telling(info):
    return type("Telling", (Short,), {"tell": lambda _: info})


def first_action(observation, state):
    return torch.zeros(len(observation), dtype=torch.int64), {}, state


@pytest.mark.parametrize("is_batched", [False, True])
@pytest.mark.parametrize("rules", [[], ["*:max"]])
@pytest.mark.filterwarnings("ignore:.*not one number")
def test_numbers_are_read_in_every_form(is_batched, rules, tmp_path):
    others = {key: value for key, value in OTHERS.items() if not (is_batched and key == "board")}
    env = telling({key: given for key, (given, _) in NUMBERS.items()} | others)
    source = (lambda num_envs: gymnasium.vector.SyncVectorEnv([env] * num_envs)) if is_batched else env
    run = corral.train(
        corral.Config(env=source, num_envs=3, steps=24, info_metrics=rules, out=tmp_path, **QUICK)
    )
    expected = {key: [number] for key, (_, number) in NUMBERS.items()}
    assert logged(run) == expected | ({"inner/x": [1]} if rules else {})


def test_the_sampler_reads_the_same_numbers():
    env = telling({key: given for key, (given, _) in NUMBERS.items()} | {"text": "7", "pair": np.ones(2)})
    with corral.Sampler(env, first_action, num_envs=2, fragment_steps=3, backend="inline") as sampler:
        info = sampler.fragment().info
    assert {key: values.unique().item() for key, values in info.items()} == {
        key: number for key, (_, number) in NUMBERS.items()
    }


@pytest.mark.filterwarnings("ignore:The learning rate")
def test_odd_keys_are_escaped_and_the_run_is_saved(tmp_path):
    env = telling({os.fsdecode(b"caf\xe9"): 1, 2: 2, ("a", 3): 3, "two\nlines\0": 4, "größe": 5, "": 6})
    corral.train(corral.Config(env=env, num_envs=1, steps=8, out=tmp_path, **QUICK))
    expected = {r"caf\udce9": 1, "2": 2, "('a', 3)": 3, r"two\nlines\x00": 4, "größe": 5, "": 6}
    assert logged(corral.resume(tmp_path, steps=16, env=env)) == {key: [one] for key, one in expected.items()}
    row = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])
    assert row[r"info/caf\udce9"] == 1


def test_a_missing_flag_is_false_also_before_its_first_time_and_other_keys_are_counted(tmp_path):
    members = {"population": 2, "member_env_kwargs": [{"every": 16}, {"every": 8}], "rank_by": "is_success"}
    config = corral.Config(env=Wins, num_envs=1, steps=32, log_steps=8, out=tmp_path, **members, **QUICK)
    with pytest.warns(corral.CorralWarning, match="counts as false"):
        run = corral.train(config)
    rows = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    assert [row["info/is_success"] for row in rows if row["member"] == 1] == pytest.approx(
        [0, 1 / 8, 1 / 12, 2 / 16]
    )
    assert logged(run) == {"is_success": [1 / 16, 2 / 16], "time": [2, 2]}
    assert logged(run, "info_count/") == {"time": [1, 2]}
    assert run.best_member == 1


def test_a_round_of_pbt_counts_missing_flags_in_more_episodes_than_the_window_has(tmp_path):
    members = {"population": 2, "member_env_kwargs": [{"every": 4}, {"every": 2}], "rank_by": "is_success"}
    corral.train(
        corral.Config(
            env=Wins, num_envs=1, steps=136, pbt=True, pbt_steps=128, out=tmp_path, **members, **QUICK
        )
    )
    events = map(json.loads, (tmp_path / "events.jsonl").read_text().splitlines())
    assert [(one["member"], one["score"], one["donor_score"]) for one in events if "donor" in one] == [
        (0, 0.25, 0.5)
    ]


@pytest.mark.parametrize("algo", ["ppo", "a3c"])
def test_a_crash_does_not_take_the_infos_of_the_episodes_before_it(algo, tmp_path):
    settings = {"algo": algo, "env_kwargs": {"marker": str(tmp_path / "exited")}, "out": tmp_path / "run"}
    with pytest.warns(corral.CorralWarning, match="exited"):
        run = corral.train(
            corral.Config(env=Exits, num_envs=1, steps=20, **settings, **{algo: {"fragment_steps": 20}})
        )
    whole = run.metrics["episodes"][0]
    assert run.metrics["failed_episodes"].tolist() == [1]
    assert logged(run)["is_success"] == [whole / (whole + 1)]


def test_the_sampler_keeps_the_infos_before_a_crash_and_its_start_is_not_timed_as_a_step(tmp_path):
    settings = {"env_kwargs": {"marker": str(tmp_path / "exited")}, "step_timeout_s": 0.7}
    with (
        pytest.warns(corral.CorralWarning, match="exited"),
        corral.Sampler(Exits, first_action, num_envs=1, fragment_steps=10, **settings) as sampler,
    ):
        ages = sampler.fragment().info["age"]
        assert [incident.cause for incident in sampler.incidents] == ["exit"]
    np.testing.assert_array_equal(ages, [[1, 2, 1, 2, 1, 2, np.nan, 1, 2, 1]])


def test_what_pickle_cannot_carry_arrives_as_text_and_is_named():
    with corral.make_vec(Hoards, 2, workers=1, max_restarts=0) as envs:
        envs.reset()
        for age, key, text in ((1, "lock", "lock object"), (2, "fault", "Unbuildable('stuck')")):
            with pytest.warns(corral.CorralWarning, match=rf"info\['inner'\]\['{key}'\]"):
                info = envs.step(np.zeros(2, int))[-1]
            assert text in info["inner"][key][1]
            assert (info["doors"].tolist(), info["age"].tolist()) == ([{1, 2}] * 2, [age] * 2)


class SucceedsOnlyInTraining(gymnasium.Env):
    """Every other episode of training is a success, which it tells as a float and only then."""

    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, held_out=False):
        self.held_out, self.episodes = held_out, 0

    def reset(self, *, seed=None, options=None):
        self.episodes += 1
        return 0, {}

    def step(self, action):
        return 0, 0.0, True, False, {} if self.held_out or self.episodes % 2 else {"is_success": 1.0}


def test_an_evaluation_without_any_success_has_a_rate_of_zero(tmp_path):
    evaluated = {"eval_steps": 64, "eval_env_kwargs": {"held_out": True}}
    small = {"steps": 64, "num_envs": 2, "ppo": {"fragment_steps": 32}, "backend": "inline"}

    run = corral.train(corral.Config(env=SucceedsOnlyInTraining, out=tmp_path, **evaluated, **small))

    assert run.metrics["info/is_success"] == 0.5
    assert run.metrics["eval_info/is_success"] == 0
    assert corral.evaluate(tmp_path, env=SucceedsOnlyInTraining).info == {"is_success": 0}
