"""The optional settings of PPO and SAC do what they say, on both engines."""

import itertools

import gymnasium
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


def test_the_guard_leaves_the_critic_its_whole_rate(engine, tmp_path):
    """Adam's step is about as long as the rate, so the latest update's tells each network's rate."""
    own = {"learning_rate": 1e-3, "epochs": 2, "fragment_steps": 8, "desired_kl": 1e-15, "hidden": (8,)}
    run = {"env": "Pendulum-v1", "num_envs": 1, "backend": "inline", "engine": engine, "out": tmp_path}
    with corral.Training(corral.Config(**run, ppo=own, steps=10**6, log_steps=1)) as training:
        modules = [training.policy().module() for _ in itertools.islice(training, 40)]

    def latest_move(network):
        before, after = (one.get_parameter(f"{network}.0.weight").detach() for one in modules[-2:])
        return float((after - before).abs().max())

    assert latest_move("actor") < 3e-4 < 1e-3 < latest_move("critic")


def test_the_guard_allows_ever_less_kl_in_a_long_run(engine, tmp_path, monkeypatch):
    own = {"learning_rate": 1e-3, "epochs": 4, "learning_rate_schedule": "guarded", "desired_kl": 1}
    short = trained(tmp_path / "short", engine, own)
    monkeypatch.setattr(long_runs, "LONG_RUN_UPDATES", 1e-24)
    long = trained(tmp_path / "long", engine, own)
    assert (long.metrics["learning_rate"] < 0.7 * short.metrics["learning_rate"]).all()


@pytest.mark.parametrize(("schedule", "is_long"), [("guarded", True), ("guarded", False), ("linear", True)])
def test_noise_lasts_in_a_long_guarded_run(engine, schedule, is_long, tmp_path, monkeypatch):
    """Any noise costs reward here, so the deviation would shrink without end."""

    def make():
        return gymnasium.make("MountainCarContinuous-v0", max_episode_steps=1)

    if is_long:
        monkeypatch.setattr(long_runs, "LONG_RUN_STEPS", 1)
    own = {
        "learning_rate_schedule": schedule,
        "initial_deviation": 0.4,
        "learning_rate": 0.01,
        "hidden": (4,),
    }
    own |= {"fragment_steps": 64, "minibatch": 64, "clip": 0.5, "epochs": 8}
    own |= {"desired_kl": 10} if schedule == "guarded" else {}
    run = {"env": make, "num_envs": 1, "backend": "inline", "engine": engine, "steps": 6400, "out": tmp_path}
    deviation = corral.train(corral.Config(**run, ppo=own)).metrics["action_deviation"][0]
    if schedule == "guarded" and is_long:
        assert deviation == pytest.approx(0.4 / 8, rel=0.02)
    else:
        assert deviation < 0.04


def test_an_agent_with_little_noise_gets_no_more_in_a_long_run(engine, tmp_path, monkeypatch):
    monkeypatch.setattr(long_runs, "LONG_RUN_STEPS", 1)
    trained(tmp_path / "first", engine, {"initial_deviation": 0.01, "learning_rate": 0})
    own = {"learning_rate_schedule": "guarded", "learning_rate": 1e-4}
    run = trained(tmp_path / "second", engine, own, init=tmp_path / "first")
    np.testing.assert_allclose(run.metrics["action_deviation"], 0.01, rtol=0.02)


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
    monkeypatch.setattr(long_runs, "LONG_RUN_STEPS", 16)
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
