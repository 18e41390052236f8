"""The torch engine's captured updates equal its eager one."""

import dataclasses
import warnings

import numpy as np
import pytest
import torch
from curricula import lines
from insides import bare_trainer
from short_runs import started

import corral

SETTINGS = {
    "ppo": {"ppo": {"fragment_steps": 16, "minibatch": 16, "epochs": (1, 2), "hidden": (8,)}},
    "sac": {
        "sac": {"fragment_steps": 4, "batch": 16, "warm_up_steps": 0, "hidden": (8,), "activation": "tanh"}
    },
}


def configured(algo, **changes):
    base = corral.Config(
        env="Pendulum-v1", algo=algo, population=2, num_envs=2, backend="inline", **SETTINGS[algo]
    )
    return dataclasses.replace(base, **{"engine": "torch", "device": "cpu", "threads": 1, **changes})


def movement(config):
    """How two updates move the parameters, with a change of hyperparameters between them."""
    with bare_trainer(config) as trainer:
        start = trainer.learner.state["parameters"].copy()
        trainer.learn(trainer.collect())
        rate = next(name for name in trainer.learner.state if name.endswith("learning_rate"))
        trainer.learner.write_state({rate: np.array([1e-3, 1e-4])})
        trainer.learn(trainer.collect())
        return trainer.learner.read_state()["parameters"] - start, trainer.learner


def test_the_users_thread_count_is_left_alone():
    before = torch.get_num_threads()
    movement(configured("ppo", threads=before + 1))
    assert torch.get_num_threads() == before


def test_a_missing_gpu_is_an_error_and_never_the_cpu():
    with pytest.raises(corral.PlacementError, match="cuda:99"):
        started(configured("ppo", device="cuda:99"))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("width", "settings", "expected"),
    [
        (256, {}, ("torch", "cuda:0")),
        (64, {}, ("fused", "cpu")),
        (160, {}, ("torch", "cuda:0")),
        (160, {"threads": 4}, ("fused", "cpu")),
        (256, {"engine": "fused"}, ("fused", "cpu")),
    ],
)
@pytest.mark.parametrize("algo", ["sac", "td3"])
def test_auto_takes_a_gpu_for_steps_that_are_heavy_for_the_cores(algo, width, settings, expected):
    own = {"hidden": (width, width), "replay_steps": 1000}
    config = corral.Config(
        env="Pendulum-v1", algo=algo, backend="inline", **{algo: own, "threads": 1} | settings
    )
    with bare_trainer(config) as trainer:
        assert (trainer.learner.engine.name, trainer.learner.engine.device) == expected


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:.*warm-up")
@pytest.mark.parametrize(("threads", "later_threads", "engine"), [(1, 4, "torch"), (4, 1, "fused")])
def test_a_resumed_run_keeps_what_auto_chose(threads, later_threads, engine, tmp_path, monkeypatch):
    own = {"hidden": (160, 160), "replay_steps": 100}
    chosen = {"env": "Pendulum-v1", "algo": "sac", "sac": own, "backend": "inline"}
    corral.train(corral.Config(**chosen, steps=32, threads=threads, out=tmp_path))
    corral.resume(tmp_path, steps=64, threads=later_threads)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with warnings.catch_warnings(record=True) as caught:
        corral.resume(tmp_path, steps=96)
    engines = [event["engine"] for event in lines(tmp_path, "events.jsonl") if "engine" in event]
    assert engines == [engine, engine, "fused"]
    assert any("there is none here" in str(one.message) for one in caught) == (engine == "torch")


@pytest.mark.gpu
@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.hardware)])
@pytest.mark.parametrize("algo", SETTINGS)
def test_the_cuda_graph_is_captured_once_and_equals_the_cpu(algo, compile):
    on_gpu, learner = movement(configured(algo, device="cuda:0", compile=compile))
    apply = learner._optimiser.apply
    assert len((apply.quick if compile else apply).recordings) == 1
    np.testing.assert_allclose(on_gpu, movement(configured(algo))[0], atol=2e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("algo", SETTINGS)
def test_an_update_never_waits_for_the_gpu(algo, monkeypatch):
    with bare_trainer(configured(algo, device="cuda:0")) as trainer:
        trainer.learn(trainer.collect())
        run = trainer.learner._optimiser.run

        def strict(*arguments):
            torch.cuda.set_sync_debug_mode("error")
            try:
                return run(*arguments)
            finally:
                torch.cuda.set_sync_debug_mode("default")

        monkeypatch.setattr(trainer.learner._optimiser, "run", strict)
        assert all(np.isfinite(values).all() for values in trainer.learn(trainer.collect()).values())
        assert algo == "ppo" or all(table.is_cuda for table in trainer.learner.replay.tables.values())
