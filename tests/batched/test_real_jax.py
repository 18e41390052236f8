"""Brax, Playground, gymnax, Jumanji and Craftax themselves, in another Python that docs/architecture.md describes."""

import os
import re
from pathlib import Path

import numpy as np
import pytest
from needs import missing

import corral

pytestmark = pytest.mark.heavy


@pytest.fixture
def python(monkeypatch):
    monkeypatch.chdir(Path(__file__).parent)
    name = "CORRAL_TEST_JAX_PYTHON"
    return os.environ.get(name) or missing(f"set {name}, as docs/architecture.md describes")


@pytest.fixture
def make_vec(python):
    def make(env, rows=3, **chosen):
        return corral.make_vec(env, rows, python=python, **{"autoreset_mode": "SameStep"} | chosen)

    return make


@pytest.mark.parametrize("toy", ["Counter", "FiveValues", "counter_as_on_a_gpu"])
def test_pure_functions_tell_falls_from_time_limits_and_never_start_alike(make_vec, toy):
    with make_vec(f"jax_toys:{toy}", 2) as envs:
        first, _ = envs.reset(seed=0)
        steps = [envs.step(np.array([0, 1])) for _ in range(6)]
        assert (envs.reset(seed=0)[0] == first).all() and (envs.reset(seed=1)[0] != first).any()
    observations, _, terminated, truncated, infos = zip(*steps, strict=True)
    assert np.array(observations)[..., 0].T.tolist() == [[1, 2, 0, 1, 2, 0], [0] * 6]
    assert np.array(truncated).T.tolist() == [[False, False, True] * 2, [False] * 6]
    assert np.array(terminated).T.tolist() == [[False] * 6, [True] * 6]
    assert infos[2]["final_obs"][0].tolist() == [3, first[0, 1]]
    assert len({*first[:, 1], *np.array(observations)[..., 1].flat}) == 2 + 2 + 6
    assert infos[0]["is_exact"][0]


def test_nothing_is_left_to_compile_within_the_time_for_a_step(make_vec):
    with make_vec("jax_toys:Counter", 2, wrappers=["jax_toys:counting_compilations"]) as envs:
        envs.reset(seed=0)
        for _ in range(4):
            envs.step(np.array([0, 1]))
        compiled = envs.call("compiled")[0]
    assert "note_is_called" in compiled and not re.search("_stepped|_drawn|_renewed", compiled)


@pytest.mark.parametrize("toy", ["Counter", "counter_as_on_a_gpu"])
def test_chosen_rows_are_reset_and_the_users_precision_is_kept(make_vec, monkeypatch, toy):
    monkeypatch.setenv("JAX_DEFAULT_MATMUL_PRECISION", "tensorfloat32")
    with make_vec(f"jax_toys:{toy}", 2, autoreset_mode="Disabled") as envs:
        envs.reset(seed=0)
        assert not envs.step(np.zeros(2, int))[4]["is_exact"].any()
        assert envs.reset(options={"reset_mask": np.array([True, False])})[0][:, 0].tolist() == [0, 1]
        assert [envs.step(np.zeros(2, int))[3].tolist() for _ in range(2)][-1] == [False, True]


@pytest.mark.parametrize("env", ["playground/CartpoleBalance", "gymnax/Pendulum-v1", "brax/reacher"])
def test_a_time_limit_gives_final_observations_and_new_first_states(make_vec, env):
    with make_vec(env, max_episode_steps=20) as envs:
        first, _ = envs.reset(seed=0)
        results = [envs.step(np.full(envs.action_space.shape, 0.5)) for _ in range(20)]
    assert [one[3].all() for one in results] == [False] * 19 + [True]
    before, (observation, _, terminated, _, info) = results[-2][0], results[-1]
    finals = np.stack(info["final_obs"])
    assert not terminated.any()
    assert 0 < abs(finals - before).max() < 0.5 * abs(observation - before).max()
    assert (observation != first).any(axis=1).all()


def test_a_brax_env_of_the_users_falls_over(make_vec):
    with make_vec("jax_toys:bare_brax", 1) as envs:
        envs.reset(seed=0)
        ends = (step for step in (envs.step(np.ones((1, 1))) for _ in range(20)) if step[2][0])
        observation, _, _, truncated, info = next(ends)
    assert abs(info["final_obs"][0][1]) > 0.2 > 0.02 > abs(observation[0, 1]) and not truncated[0]


def test_brax_repeats_actions_and_sums_their_rewards(make_vec):
    def rewards(**env_kwargs):
        with make_vec("brax/fast", 1, env_kwargs={"episode_length": 4, **env_kwargs}) as envs:
            envs.reset(seed=0)
            steps = [envs.step(np.ones((1, 1))) for _ in range(4)]
        return np.array([step[1][0] for step in steps]), [step[3][0] for step in steps]

    (single, _), (double, ends) = rewards(), rewards(action_repeat=2)
    assert double[:2] == pytest.approx(single.reshape(2, 2).sum(axis=1)) and single.all()
    assert ends == [False, True] * 2


@pytest.mark.parametrize(
    ("env", "env_kwargs", "words"),
    [
        ("jax_toys:brax_with_its_wrappers", {}, "reset by AutoResetWrapper"),
        ("brax/ant", {"backend": "bullet"}, "backend should be in"),
        ("playground/CartpoleBalance", {"domain_randomization": True}, "has no domain randomisation"),
        ("playground/CartpoleBalance", {"vision_config": {"nword": 2}}, "Did you mean vision_config.nworld"),
    ],
)
def test_what_cannot_work_is_refused(make_vec, env, env_kwargs, words):
    with pytest.raises(corral.CorralError, match=words):
        make_vec(env, env_kwargs=env_kwargs, max_restarts=0)


def test_domain_randomisation_gives_each_row_its_own_model(make_vec):
    def gains_in_speed(**env_kwargs):
        with make_vec("heavy_carts:playground/CartpoleBalance", env_kwargs=env_kwargs) as envs:
            first, _ = envs.reset(seed=0)
            return (envs.step(np.ones((3, 1)))[0] - first)[:, 3]

    usual, randomised = gains_in_speed(), gains_in_speed(domain_randomization=True)
    assert usual.std() < 0.02 * usual.mean() and randomised.std() > 0.1 * randomised.mean()
    assert (randomised < usual).all()


@pytest.mark.parametrize(
    ("env", "steps", "score"), [("gymnax/CartPole-v1", 150_000, 300), ("jax_toys:snake", 100_000, 5)]
)
def test_ppo_learns(python, env, steps, score, tmp_path):
    corral.train(corral.Config(env=env, python=python, num_envs=64, steps=steps, out=tmp_path / "run"))
    assert corral.evaluate(tmp_path / "run", episodes=8).mean_return > score


def test_craftaxs_time_limit_is_a_truncation(make_vec):
    with make_vec("jax_toys:craftax", 2, max_episode_steps=3) as envs:
        assert envs.reset(seed=0)[0] in envs.observation_space
        observation, _, terminated, truncated, info = [envs.step(np.zeros(2, int)) for _ in range(3)][-1]
    assert truncated.all() and not terminated.any()
    assert (info["final_obs"][0] != observation[0]).any()
