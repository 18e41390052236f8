import os
import signal
import statistics
import threading
import time

import numpy as np
import pytest
from insides import bare_trainer
from senses import FindTheSquare, metrics, score, train

import corral

QUICK = {"fragment_steps": 16, "epochs": 4, "learning_rate": 1e-3}


@pytest.mark.parametrize("engine", ["fused", "torch"])
@pytest.mark.parametrize("reach", [0, np.inf])
def test_appo_finds_a_known_optimum_with_a_lag_of_one(engine, reach, tmp_path):
    task = {"env_kwargs": {"reach": reach, "layout": "grey"}, "encoder": "flat"}
    run = train(
        tmp_path, FindTheSquare, **task, algo="appo", appo=QUICK, engine=engine, steps=8192, log_steps=256
    )

    assert run.engine == engine and score(run) > 0.9
    assert [row["policy_lag"] for row in metrics(run)] == [0] + [1] * 31


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_the_engines_agree(env, tmp_path):
    fused, torch = (
        metrics(train(tmp_path / engine, env, algo="appo", appo=QUICK, engine=engine, steps=768))[-1]
        for engine in ("fused", "torch")
    )

    for name in ("value_loss", "entropy", "gradient_norm"):
        assert fused[name] == pytest.approx(torch[name], rel=1e-2)


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_steps_that_the_present_policy_is_less_likely_to_take_count_for_less(env):
    own = QUICK | {"gae_lambda": 0, "normalise_rewards": False, "normalise_observations": False}
    with bare_trainer(corral.Config(env=env, algo="appo", appo=own, backend="inline")) as trainer:
        fragment, learner = trainer.collect(), trainer.learner
    learner.part("critic")[:] = 0
    acted = fragment.extras["log_probability"].ravel().copy()

    before, _, target, *_ = learner.prepare(fragment).tables["samples"][0].T
    np.testing.assert_allclose([before, target], [acted, fragment.reward.ravel()], atol=1e-4)

    learner.part("actor")[:, -1] += 1
    now, _, target, *_ = learner.prepare(fragment).tables["samples"][0].T
    assert (now < acted - 0.1).any() and (now > acted + 0.1).any()
    np.testing.assert_allclose(
        target, np.minimum(np.exp(now - acted), 1) * fragment.reward.ravel(), atol=1e-4
    )


@pytest.mark.parametrize("elsewhere", [False, True])
def test_actors_collect_while_the_learner_is_busy_but_only_one_fragment_ahead(elsewhere, request):
    python = request.getfixturevalue("old_python") if elsewhere else None
    config = corral.Config(env="CartPole-v1", algo="appo", appo=QUICK, workers=2, python=python)
    with bare_trainer(config) as trainer:
        first = trainer.collect()
        deadline = time.monotonic() + 60
        while trainer.source.arrays["steps_done"].min() < 16:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        waiting = trainer.source.arrays["obs.0"].copy()
        trainer.learn(first)
        second = trainer.collect()

    assert (first.version, second.version) == (0, 0)
    np.testing.assert_array_equal(second.observations[0][0], waiting)
    np.testing.assert_array_equal(second.observations[0][:, :, 0], first.observations[0][:, :, -1])


def test_a_quick_actor_goes_one_fragment_past_a_stopped_one_and_no_further():
    with bare_trainer(corral.Config(env="CartPole-v1", algo="appo", appo=QUICK, workers=2)) as trainer:
        pool, seen = trainer.source.pool, []
        os.kill(pool.pids[0], signal.SIGSTOP)

        def watch():
            deadline = time.monotonic() + 30
            while pool.history["history.written"][-1] < 32 and time.monotonic() < deadline:
                time.sleep(0.01)
            time.sleep(0.2)
            seen.extend(pool.history["history.written"][[0, -1]])
            os.kill(pool.pids[0], signal.SIGCONT)

        threading.Thread(target=watch).start()
        first, second = trainer.collect(), trainer.collect()

    assert seen == [0, 32]
    np.testing.assert_array_equal(second.observations[0][:, :, 0], first.observations[0][:, :, -1])


def test_the_result_does_not_depend_on_the_workers_or_their_timing(tmp_path):
    runs = [
        train(
            tmp_path / str(workers),
            "CartPole-v1",
            algo="appo",
            backend="process",
            workers=workers,
            steps=8192,
        )
        for workers in (1, 3)
    ]

    one, three = ([(row["value_loss"], row["return_mean"]) for row in metrics(run)] for run in runs)
    assert one == three


def test_appo_survives_a_crash(tmp_path):
    kwargs = {"fault": "SIGSEGV", "marker": str(tmp_path / "failed")}
    settings = {"algo": "appo", "appo": QUICK, "encoder": "flat", "backend": "process", "workers": 2}
    with pytest.warns(corral.CorralWarning, match="SIGSEGV"):
        run = train(tmp_path, "senses:Fragile", env_kwargs=kwargs, steps=8192, **settings)

    assert (run.restarts, score(run)) == (1, 1)


@pytest.mark.heavy
@pytest.mark.parametrize("algo", ["appo", "a3c"])
def test_default_settings_solve_cartpole(algo, tmp_path):
    configs = [
        corral.Config(env="CartPole-v1", algo=algo, steps=500_000, seed=seed, out=tmp_path / str(seed))
        for seed in range(3)
    ]

    assert statistics.median(corral.train(config).returns[0] for config in configs) >= 475
