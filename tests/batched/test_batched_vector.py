"""Batched simulators behind `make_vec`: whatever their own convention, the caller gets the one it asked for."""

import gymnasium
import numpy as np
import pytest
from batch_toys import ACTION, AGE, CONVENTIONS, ROW, Counting, of_fixed_size
from hypothesis import given, settings
from hypothesis import strategies as st
from needs import need_module
from toys import Sampled

import corral

MODES = ("NextStep", "SameStep", "Disabled")


def play(envs, steps):
    """Every (row, age, next age) that the caller sees as a transition, following its mode's rules."""
    mode, ones = envs.autoreset_mode.value, np.ones((envs.num_envs, 1), np.float32)
    before, ended, seen = envs.reset(seed=0)[0], np.zeros(envs.num_envs, bool), []
    for _ in range(steps):
        after, reward, terminated, truncated, info = envs.step(ones)
        counted = ~ended if mode == "NextStep" else np.ones_like(ended)
        assert (reward == counted).all()
        ended = terminated | truncated
        for row in np.flatnonzero(counted):
            successor = info["final_obs"][row] if mode == "SameStep" and ended[row] else after[row]
            assert successor[ROW] == row
            seen.append((row, before[row, AGE], successor[AGE], ended[row]))
        before = envs.reset(options={"reset_mask": ended})[0] if mode == "Disabled" and ended.any() else after
    return seen


EXACT = [
    (convention, mode)
    for convention in CONVENTIONS
    for mode in MODES
    if "partial" in CONVENTIONS[convention] or (convention == "next") == (mode == "NextStep")
]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("convention", "mode"), EXACT)
@settings(max_examples=8)
@given(st.integers(1, 4), st.integers(1, 3), st.integers(1, 5), st.integers(0, 3))
def test_every_episode_is_whole_in_every_mode(convention, mode, length, spread, rows, spare_rows):
    options = {"rows": rows + spare_rows, "length": length, "spread": spread, **CONVENTIONS[convention]}
    with corral.make_vec(
        of_fixed_size, rows, env_kwargs=options, autoreset_mode=mode, backend="inline"
    ) as envs:
        seen = play(envs, 14)
    for row in range(rows):
        own, last = [one[1:] for one in seen if one[0] == row], length + row % spread
        assert own == ([(age, age + 1, age + 1 == last) for age in range(last)] * 14)[: len(own)]
        assert len(own) >= 7


def test_a_simulator_that_resets_only_by_itself_says_once_what_that_costs():
    with corral.make_vec(Counting, 1, autoreset_mode="SameStep", backend="inline") as envs:
        envs.reset()
        with pytest.warns(corral.CorralWarning, match="ignores the action") as caught:
            results = [envs.step(np.ones((1, 1))) for _ in range(8)]
    assert [(one[0][0, AGE], one[1][0]) for one in results] == [(1, 1), (2, 1), (3, 1), (0, 0)] * 2
    assert len(caught) == 1


@pytest.mark.parametrize("own_mode", MODES)
def test_a_gymnasium_vector_env_gives_the_same_results_through_corral(own_mode):
    space = gymnasium.spaces.Dict(a=gymnasium.spaces.Box(0, 1, (2,)), b=gymnasium.spaces.Discrete(5))

    def factory(num_envs):
        return gymnasium.vector.SyncVectorEnv(
            [lambda: Sampled(space, space)] * num_envs, autoreset_mode=own_mode
        )

    def same(ours, theirs):
        if isinstance(theirs, dict):
            assert ours.keys() == theirs.keys()
            for key in theirs:
                mask = theirs.get(f"_{key}", ...)
                same(*[one[key] if isinstance(one[key], dict) else one[key][mask] for one in (ours, theirs)])
        elif isinstance(theirs, tuple) or theirs.dtype == object:
            np.testing.assert_equal(list(ours), list(theirs)) if len(theirs) != 5 else [
                *map(same, ours, theirs)
            ]
        else:
            assert (ours == theirs).all()

    reference = factory(4)
    with corral.make_vec(factory, 4, autoreset_mode=own_mode) as envs:
        same(envs.reset(seed=3)[0], reference.reset(seed=3)[0])
        for _ in range(30):
            actions = envs.action_space.sample()
            expected = reference.step(actions)
            same(envs.step(actions), expected)
            if own_mode == "Disabled" and (ended := expected[2] | expected[3]).any():
                same(*[one.reset(options={"reset_mask": ended})[0] for one in (envs, reference)])
        envs.set_attr("tag", [1, 2, 3, 4])
        assert envs.get_attr("tag") == (1, 2, 3, 4)


def test_gymnasiums_batched_cartpole_is_one_simulator_and_gives_its_own_results():
    reference = gymnasium.make_vec("CartPole-v1", 64, max_episode_steps=15)
    with corral.make_vec("vector/CartPole-v1", 64, max_episode_steps=15) as envs:
        assert len(envs.placements) == 1
        np.testing.assert_array_equal(envs.reset(seed=1)[0], reference.reset(seed=1)[0])
        for _ in range(50):
            actions = envs.action_space.sample()
            np.testing.assert_equal(envs.step(actions), reference.step(actions))


def test_envpool_is_seeded_by_reset_and_resets_single_envs():
    need_module("envpool")
    with corral.make_vec("envpool/CartPole-v1", 6, autoreset_mode="SameStep", max_episode_steps=4) as envs:
        first, other, again = (envs.reset(seed=seed)[0] for seed in (1, 2, 1))
        assert (first == again).all() and (first != other).all()
        moved = envs.step(np.ones(6, int))[0]
        mask = np.arange(6) % 2 == 1
        after = envs.reset(options={"reset_mask": mask})[0]
        assert (after[~mask] == moved[~mask]).all() and (abs(after[mask]) <= 0.05).all()
        for _ in range(3):
            observation, _, _, truncated, info = envs.step(np.ones(6, int))
        assert (truncated == ~mask).all()
        assert (np.stack(info["final_obs"][truncated])[:, 1] > 0.6).all()
        assert (abs(observation[truncated]) <= 0.05).all()


def test_a_factory_that_shows_its_size_only_when_built_ends_up_in_one_worker():
    with corral.make_vec(of_fixed_size) as envs:
        assert envs.num_envs == 8
    with corral.make_vec("batch_toys:of_fixed_size", 8) as envs:
        assert envs.reset()[0][:, ROW].tolist() == list(range(8))
        assert len(set(envs.get_attr("pid"))) == 1


def test_a_factory_with_a_size_is_built_once_per_worker_and_closed(tmp_path):
    files = {"log": str(tmp_path / "log"), "closed": str(tmp_path / "closed")}
    corral.make_vec("batch_toys:Counting", 6, env_kwargs=files).close()
    assert (tmp_path / "closed").exists()
    with corral.make_vec(Counting, 5, workers=2, env_kwargs=files) as envs:
        assert envs.reset()[0][:, ROW].tolist() == [0, 1, 2, 0, 1]
    assert sorted(line.split()[0] for line in (tmp_path / "log").read_text().splitlines()) == ["2", "3", "6"]


@pytest.mark.parametrize("fault", ["segfault", "hang"])
def test_a_crash_cuts_every_row_and_the_simulator_is_built_again(fault, tmp_path):
    failure = {"fails_at": 2, "fault": fault, "marker": str(tmp_path / "failed")}
    with corral.make_vec(
        Counting, 3, env_kwargs=failure, step_timeout_s=1, autoreset_mode="SameStep"
    ) as envs:
        envs.reset()
        envs.step(np.full((3, 1), 7))
        with pytest.warns(corral.CorralWarning, match="failed in step"):
            observation, _, terminated, truncated, info = envs.step(np.ones((3, 1)))
        assert truncated.all() and info["restarted"].all() and not terminated.any()
        assert (info["final_obs"][2].tolist(), observation[2].tolist()) == ([2, 1, 7], [2, 0, 0])
        assert envs.step(np.full((3, 1), 5))[0][:, ACTION].tolist() == [5, 5, 5]
        assert "batch_toys.py" in envs.incidents[0].stack and envs.incidents[0].episode is None


def test_corral_shortens_episodes_where_single_envs_can_be_reset():
    for convention in ("disabled", "same, partial", "next, partial"):
        options = {"length": 9, **CONVENTIONS[convention]}
        with corral.make_vec(Counting, 1, env_kwargs=options, max_episode_steps=2, backend="inline") as envs:
            assert [one[1:] for one in play(envs, 6)] == [(0, 1, False), (1, 2, True)] * 2


def test_stable_baselines_gets_terminal_observations_and_infos_row_by_row():
    need_module("stable_baselines3")
    with corral.sb3.make_vec(
        Counting, 2, env_kwargs={**CONVENTIONS["same"], "spread": 2}, backend="inline"
    ) as envs:
        envs.reset()
        for _ in range(3):
            observation, _, dones, infos = envs.step(np.ones((2, 1)))
    assert (observation[:, AGE].tolist(), dones.tolist()) == ([0, 3], [True, False])
    assert (infos[0]["terminal_observation"][AGE], infos[0]["episode"]["r"]) == (3, 3)
    assert [info["row"] for info in infos] == [0, 1]


def wrongly_shaped(num_envs):
    env = Counting(num_envs)
    env.single_observation_space = gymnasium.spaces.Box(0, 1, (4,))
    return env


def test_an_observation_that_does_not_fit_is_named():
    with (
        corral.make_vec(wrongly_shaped, 2, backend="inline", max_restarts=0) as envs,
        pytest.raises(corral.SimulatorError, match=r"has shape \(2, 3\), but should have \(2, 4\)"),
    ):
        envs.reset()


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("vector/CartPol-v1", {}, "Did you mean CartPole-v1"),
        ("vector/CartPole-v1", {"env_kwargs": {"colour": 1}}, "does not take these env_kwargs"),
        ("mjlab/Anything", {}, "cannot import mjlab"),
        (of_fixed_size, {"num_envs": 9}, "has 8 envs, but 9 are needed"),
        (lambda num_envs: gymnasium.make("CartPole-v1"), {}, "is a single env"),
        ([Counting, of_fixed_size], {}, "Pass it alone"),
        (Counting, {"max_episode_steps": 2}, "Set the limit in the factory"),
        (Counting, {"env_kwargs": {"mode": "Sometimes"}}, "Use NextStep, SameStep or Disabled"),
    ],
)
def test_a_mistake_is_refused_with_its_fix(env, settings, message):
    with pytest.raises(corral.ConfigError, match=message):
        corral.make_vec(env, backend="inline", **settings)


def test_the_doctor_takes_a_batched_simulator_through_its_phases(cli):
    need_module("pygame")
    result = cli("doctor", "vector/CartPole-v1", "--render", "--json")
    assert '"render"' in result.stdout.partition('"passed"')[2].partition("]")[0]
