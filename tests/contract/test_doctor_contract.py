"""`corral doctor ENV` finds what is wrong with an env, and nothing in a sound one."""

import json
import warnings

import faulty_envs
import psutil
import pytest
from needs import need_module

from corral.config.simulators import SimulatorConfig
from corral.diagnosis.exercise import exercise


def examined(env, **settings):
    """The doctor's trial, without the probes of the machine that come before it."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        outcome = exercise(SimulatorConfig(env=env, **settings), render=False)
    failure = [outcome["failure"]] if "failure" in outcome else []
    return [*outcome.get("faults", []), *failure, *(str(one.message) for one in caught)]


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1", "Hopper-v5", "vector/CartPole-v1"])
def test_a_sound_env_has_no_faults(env):
    need_module(*["mujoco"] * (env == "Hopper-v5"))
    assert examined(env) == []


@pytest.mark.parametrize(("env", "options"), [("game_envs:Nim", {"sticks": 9}), ("game_envs:Crowds", {})])
def test_a_sound_game_has_no_faults(env, options):
    """Nim raises on an illegal move."""
    assert examined(env, env_kwargs=options) == []


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("Misfit", {"age": 3}, "observation['part']"),
        ("BlowsUp", {"env_index": 1}, "not finite"),
        ("FourValues", {}, "four values"),
        ("ThreeValues", {}, "terminated, truncated, info"),
        ("Gambler", {}, "`random` and `np.random`"),
        ("Unseeded", {}, "did not repeat"),
        ("Endless", {}, "No episode ended"),
        ("Showing", {"value": 1e9, "dtype": "float64"}, "extreme scale"),
        ("Showing", {"high": 3}, "gave 4 where high is 3"),
        ("Showing", {"shape": (20, 16)}, "table"),
        ("Showing", {"shape": (19, 19, 17), "high": 9}, "channels"),
        ("Jackpot", {}, "-1e+09"),
        ("OneSided", {}, "one side only"),
        ("WithCritic", {}, "privileged"),
        ("Undeclared", {"length": 1}, "autoreset_mode"),
    ],
)
def test_a_fault_is_found(name, options, words):
    assert words in " ".join(examined(getattr(faulty_envs, name), env_kwargs=options))


def test_a_games_fault_is_found_with_its_group():
    (fault,) = examined("game_envs:Flawed", env_kwargs={"flaw": "bounds"})
    assert fault.startswith("For player") and "gave 0.5 where low is 2" in fault


def test_an_untidy_env_is_told_of_each_habit(tmp_path):
    faults = " ".join(examined(faulty_envs.Untidy, env_kwargs={"folder": str(tmp_path)}))
    child = int((tmp_path / "child").read_text())
    if psutil.pid_exists(child):
        psutil.Process(child).kill()
    for words in ("bytes of output", "cannot exist twice", "close() took", "outlives its close(): sleep"):
        assert words in faults


def test_the_command_takes_wrappers_and_a_time_limit(cli):
    assert "No problems found" in cli("doctor", "faulty_envs:Endless", "--max-episode-steps", 5).stdout
    assert json.loads(cli("doctor", "CartPole-v1", "--json").stdout)["trial"]["episodes"] > 0


def test_a_wrapper_that_training_refuses_is_refused():
    (refusal,) = examined("CartPole-v1", wrappers=["gymnasium.wrappers:NormalizeReward"])
    assert "NormalizeReward keeps running statistics" in refusal
