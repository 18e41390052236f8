"""The optional settings of PPO and SAC do what they say, on both engines."""

import numpy as np
import pytest
from curricula import learned, lines, tiny
from gymnasium.spaces import Box
from short_runs import started

import corral
from corral.algorithms.ppo import long_runs
from corral.runs.snapshots import read_snapshot

pytestmark = pytest.mark.parametrize("engine", ["fused", "torch"])


def trained(out, engine, own, algo="ppo", **settings):
    return corral.train(tiny(out, algo, own, engine=engine, backend="inline", **settings))


def test_the_first_deviation_and_the_critics_widths(engine, tmp_path):
    own = {"initial_deviation": 0.3, "critic_hidden": (5, 6), "learning_rate": 0}
    np.testing.assert_allclose(trained(tmp_path, engine, own).metrics["action_deviation"], 0.3, rtol=1e-6)
    module = corral.load(tmp_path).module()
    assert module.get_parameter("actor.0.weight").shape == (2, 8)
    assert module.get_parameter("critic.1.weight").shape == (5, 6)


@pytest.mark.parametrize(
    ("actions", "bound", "settings", "deviation"),
    [(9, 2, {}, 0.35), (5, 2, {}, 0.5), (4, 2, {}, 0.7), (3, 2, {}, 1), (6, np.inf, {}, 1)],
)
def test_several_bounded_actions_start_with_less_noise(engine, actions, bound, settings, deviation, tmp_path):
    def make():
        from toys import Sampled

        return Sampled(Box(-1, 1, (2,)), Box(-bound, bound, (actions,)))

    run = trained(tmp_path, engine, {"learning_rate": 0}, env=make, steps=16, max_episode_steps=9, **settings)
    np.testing.assert_allclose(run.metrics["action_deviation"], deviation, rtol=1e-6)
    assert (f"ppo.initial_deviation={deviation}" in run.assumed["defaults"]) == (deviation != 1)


def test_a_count_of_minibatches(engine, tmp_path):
    trained(tmp_path / "run", engine, {"minibatches": 4, "epochs": 3})
    assert learned(tmp_path / "run")["optimiser_steps"].tolist() == [8 * 4 * 3] * 2
    with pytest.raises(corral.ConfigError, match="16 samples do not make that many"):
        trained(tmp_path / "other", engine, {"minibatches": 7})


def test_a_target_kl_ends_only_that_members_update(engine, tmp_path):
    run = trained(tmp_path, engine, {"target_kl": (1e-9, 100), "epochs": 5, "learning_rate": 1e-2})
    assert run.metrics["minibatches"].tolist() == [2, 5]
    assert learned(tmp_path)["optimiser_steps"].tolist() == [8, 40]


def test_the_guard_lowers_only_the_rate_of_a_member_that_moves_too_far(engine, tmp_path):
    own = {"learning_rate": (0.01, 1e-7), "epochs": 4}
    guarded = trained(
        tmp_path / "guarded", engine, own | {"learning_rate_schedule": "guarded", "desired_kl": 1e-5}
    )
    linear = trained(tmp_path / "linear", engine, own | {"learning_rate_schedule": "linear"})

    wild, calm = guarded.metrics["learning_rate"] / linear.metrics["learning_rate"]
    assert wild < 0.7 and calm == 1
    by_guard, by_line = (learned(tmp_path / name)["parameters"] for name in ("guarded", "linear"))
    assert (by_guard == by_line).all(axis=1).tolist() == [False, True]


def test_the_learning_rate_follows_the_kl(engine, tmp_path):
    own = {"learning_rate_schedule": "adaptive", "learning_rate": 1e-3, "epochs": 4, "fragment_steps": 8}
    trained(tmp_path / "rises", engine, {**own, "desired_kl": 10})
    trained(tmp_path / "falls", engine, {**own, "desired_kl": 1e-12})
    rising = [row["learning_rate"] for row in lines(tmp_path / "rises")]
    assert (rising[0], rising[-1]) == pytest.approx((1e-3 * 1.5**3, 1e-2))
    assert lines(tmp_path / "falls")[-1]["learning_rate"] < 1e-4


def test_the_critic_comes_to_explain_the_returns(engine, tmp_path):
    own = {"learning_rate": 1e-2, "epochs": 10, "fragment_steps": 32}
    trained(tmp_path, engine, own, env="toys:Counter", steps=640)
    explained = [row["explained_variance"] for row in lines(tmp_path)]
    assert explained[0] < 0.6 < 0.95 < explained[-1] <= 1


def test_a_fixed_temperature_stays(engine, tmp_path):
    run = trained(tmp_path, engine, {"temperature": (0.2, 0.05)}, algo="sac")
    np.testing.assert_allclose(run.metrics["temperature"], [0.2, 0.05], rtol=1e-6)


@pytest.mark.parametrize("own", [{"desired_kl": 0.02}, {"initial_deviation": 0.5}])
def test_a_setting_that_has_no_effect_is_warned_of(own, engine, tmp_path):
    with pytest.warns(corral.CorralWarning, match=f"ppo.{next(iter(own))} has no effect"):
        trained(tmp_path / "run", engine, own, env="CartPole-v1", steps=16)


@pytest.mark.parametrize(
    ("own", "others", "gammas"),
    [
        ({}, {}, [0.99, 0.99, 1 - 1 / 150, 0.995, 0.995]),
        ({"gamma": 0.99}, {}, [0.99] * 5),
        ({}, {"schedule": [{"step": 0, "gamma": 0.9}]}, [0.9] * 5),
        ({"gamma": 0.9, "horizon_growth": 10}, {}, [0.9, 0.9, 1 - 1 / 15, 0.95, 0.96]),
    ],
)
def test_the_horizon_grows_in_a_long_run_unless_gamma_is_chosen(
    engine, own, others, gammas, tmp_path, monkeypatch
):
    monkeypatch.setattr(long_runs, "STEPS_BEFORE_GROWTH", 16)
    own = own | {"fragment_steps": 8, "epochs": 1, "hidden": (8,)}
    run = {"env": "Pendulum-v1", "max_episode_steps": 8, "num_envs": 1, "backend": "inline", "log_steps": 1}
    config = corral.Config(**run, **others, ppo=own, engine=engine, steps=40, out=tmp_path)
    with corral.Training(config) as training:
        saved = [read_snapshot(training.save()).groups["learner"]["setting.gamma"][0] for _ in training]
    assert saved == pytest.approx(gammas)


@pytest.mark.parametrize(
    ("trained_at", "expected"), [(0.9, (0.99, 2)), (0.9925, (0.9925, 1.5)), (1, (0.995, 1))]
)
def test_a_trained_agent_keeps_as_much_of_its_horizon_as_would_have_grown(
    engine, trained_at, expected, tmp_path
):
    run = {"env": "Pendulum-v1", "max_episode_steps": 8, "num_envs": 1, "backend": "inline", "engine": engine}
    corral.train(corral.Config(**run, ppo={"gamma": trained_at, "epochs": 1}, steps=1, out=tmp_path))

    ppo = started(corral.Config(**run, init=tmp_path)).ppo
    assert (ppo.gamma, ppo.horizon_growth) == expected
