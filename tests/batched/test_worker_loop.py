"""The loop in a batched simulator's worker: it learns what the main loop does, on one device, and survives."""

import os
import signal
import threading
import warnings

import numpy as np
import pytest
from batch_toys import CONVENTIONS, Counting, Secretive
from hypothesis import example, given, settings
from hypothesis import strategies as st
from insides import bare_trainer
from short_runs import started
from tensor_toys import Aiming, WithCurriculum, dies_once_in_an_update, nothing

import corral

devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
ON_POLICY = {"fragment_steps": 8, "hidden": (16,), "epochs": 2, "minibatches": 2, "learning_rate": 0.01}
OFF_POLICY = {
    "fragment_steps": 4,
    "hidden": (16,),
    "batch": 32,
    "warm_up_steps": 20,
    "updates_per_step": 0.25,
}
ALGORITHMS = {
    "ppo": {"ppo": ON_POLICY},
    "appo": {"algo": "appo", "appo": ON_POLICY},
    "sac": {"algo": "sac", "sac": OFF_POLICY | {"critic_learning_rate": 0.01, "actor_learning_rate": 0.01}},
    "td3": {"algo": "td3", "td3": OFF_POLICY | {"target_noise": 0, "learning_rate": 0.01}},
    "own": {
        "algo": "own_algorithm:PenalisedGradient",
        "algo_settings": {"fragment_steps": 8, "minibatch": 32},
    },
}


def trained(fragments, **chosen):
    """The learner's and the scores' state after so many fragments, and what was warned of."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", corral.CorralWarning)
        with bare_trainer(corral.Config(**{"backend": "inline", "threads": 1, **chosen})) as trainer:
            for _ in range(fragments):
                trainer.learn(trainer.collect())
    said = sorted(str(one.message) for one in caught if one.category is corral.CorralWarning)
    return trainer.learner.read_state() | trainer.population.scores.state, said


def with_a_lock(function):
    lock = threading.Lock()

    def locked(*arguments):
        with lock:
            return function(*arguments)

    return locked


def assert_alike(first, second, tolerance=2e-4):
    assert first.keys() == second.keys()
    for name in first:
        np.testing.assert_allclose(first[name], second[name], rtol=1e-3, atol=tolerance, err_msg=name)


@settings(max_examples=12)
@example("disabled", 3, 2, None, 5, False, True)
@example("same", 3, 2, None, 3, True, False)
@example("next", 3, 2, None, 2, True, True)
@example("same, partial", 5, 1, 2, None, True, True)
@given(
    convention=st.sampled_from(["next", "same", "disabled"]),
    length=st.integers(1, 6),
    spread=st.integers(1, 3),
    limit=st.none(),
    nan_at=st.none() | st.integers(1, 12),
    truncates=st.booleans(),
    finals=st.booleans(),
)
def test_the_worker_makes_of_any_step_what_the_main_loop_does(
    convention, length, spread, limit, nan_at, truncates, finals
):
    options = {"length": length, "spread": spread, "truncates": truncates, "finals": finals, "tensors": "cpu"}
    options |= {**CONVENTIONS[convention], "fails_at": nan_at, "fault": "garbage"}
    chosen = {
        "env": Counting,
        "env_kwargs": options,
        "population": 2,
        "num_envs": 3,
        "max_episode_steps": limit,
    }
    chosen["ppo"] = ON_POLICY | {"learning_rate": 1e-4}
    in_worker, said_in_worker = trained(3, loop="worker", **chosen)
    in_main, said_in_main = trained(3, loop="main", **chosen)
    assert_alike(in_worker, in_main)
    assert any("not finite" in one for one in said_in_worker) == any(
        "not finite" in one for one in said_in_main
    )


@devices
@pytest.mark.parametrize(
    ("algo", "network"),
    [
        ("ppo", "mlp"),
        ("ppo", "memory"),
        ("ppo", "camera"),
        ("sac", "mlp"),
        ("sac", "camera"),
        ("td3", "mlp"),
        ("own", "mlp"),
    ],
)
def test_an_update_in_the_worker_equals_one_in_the_main_loop_on_the_cpu(algo, network, device):
    chosen = {"env": Secretive, "population": 2, "num_envs": 5, "engine": "torch", **ALGORITHMS[algo]}
    if network == "memory":
        chosen |= {"memory": "lstm", "memory_size": 4}
    # Only two fragments compare with replay: in the main loop its third acts with older weights.
    fragments = 2 if algo in ("sac", "td3") else 4
    camera = {"camera": network == "camera"}
    in_worker, _ = trained(fragments, env_kwargs={"device": device, **camera}, **chosen)
    in_main, _ = trained(fragments, env_kwargs=camera, device="cpu", **chosen)
    assert in_worker["optimiser_steps"].min() > 0
    assert_alike(in_worker, in_main, tolerance=0.02)


@devices
@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_a_population_is_steered_selected_and_resumed(algo, device, tmp_path):
    chosen = {"env": Aiming, "env_kwargs": {"device": device}, "population": 4, "num_envs": 8, "pbt": True}
    chosen |= {"steps": 1024, "pbt_steps": 256, "log_steps": 64, "out": tmp_path / "run", **ALGORITHMS[algo]}
    with corral.Training(corral.Config(**chosen)) as training:
        for run in training:
            if run.step == 512:
                assert training.call("set_bonus", 10.0)[0] != os.getpid()
    assert (run.device, run.assumed["loop"]) == (device, "in the simulator's worker")
    assert 0 < run.learning_share < 1 and min(run.returns) > 30
    assert '"copy"' in (tmp_path / "run/events.jsonl").read_text()

    with pytest.warns(corral.CorralWarning):
        resumed = corral.resume(tmp_path / "run", steps=1280)
    assert np.nanmax(resumed.returns) > 35
    policy = corral.load(tmp_path / "run")
    assert policy([-0.5])[0] < -0.3 and policy([0.5])[0] > 0.3


def test_a_changed_setting_and_a_copied_member_reach_the_worker():
    with bare_trainer(
        corral.Config(env=Aiming, population=2, num_envs=4, backend="inline", ppo=ON_POLICY)
    ) as trainer:
        learner = trainer.learner
        trainer.learn(trainer.collect())
        copied = {name: array[0].copy() for name, array in learner.heritable_state().items()}
        trainer.population.replace_members({1: copied | {"setting.learning_rate": 0.0}})
        trainer.learn(trainer.collect())
    moved = (learner.state["parameters"] != copied["parameters"]).any(axis=1)
    assert moved.tolist() == [True, False]


@pytest.mark.parametrize(
    ("fault", "device", "words"),
    [
        ("segfault", "cpu", "SIGSEGV"),
        ("hang", "cpu", "no progress"),
        pytest.param("cuda", "cuda:0", "CUDA error", marks=pytest.mark.gpu),
    ],
)
def test_a_failure_costs_one_fragment_and_keeps_the_weights_and_the_replay(fault, device, words, tmp_path):
    options = {
        "device": device,
        "bonus": 10.0,
        "fails_at": 123,
        "fault": fault,
        "marker": str(tmp_path / "failed"),
    }
    own = OFF_POLICY | {
        "gamma": 0,
        "critic_learning_rate": 0.03,
        "batch": 128,
        "warm_up_steps": 0,
        "updates_per_step": 0.125,
    }
    config = corral.Config(env=Aiming, env_kwargs=options, num_envs=8, algo="sac", sac=own, step_timeout_s=3)
    with bare_trainer(config) as trainer, pytest.warns(corral.CorralWarning, match=words):
        values = [trainer.learn(trainer.collect())["value"][0] for _ in range(40)]
    assert (trainer.source.pool.restarts, trainer.learner.state["optimiser_steps"].tolist()) == (1, [160])
    assert trainer.population.scores.state["steps"].tolist() == [40 * 32]
    # The new simulator pays no bonus, so the critic's value shows how much of the replay is from before.
    assert values[29] > 8 and values[30] > 8 and 5.5 < values[-1] < values[29] - 1


def test_members_are_dealt_over_workers(tmp_path):
    options = {"offsets": {"0": -0.6, "16": 0.6}}
    chosen = {
        "population": 4,
        "num_envs": 8,
        "workers": 2,
        "steps": 2000,
        "ppo": ON_POLICY | {"initial_deviation": 0.2},  # Wide noise is clipped, which moves the best mean.
        "out": tmp_path / "run",
    }
    run = corral.train(corral.Config(env=Aiming, env_kwargs=options, **chosen))
    assert run.assumed["loop"].startswith("in 2 workers")
    actions = [corral.load(run.folder, member=member)([0.5])[0] for member in range(4)]
    assert actions == pytest.approx([-0.1, -0.1, 1.1, 1.1], abs=0.3)


@pytest.mark.parametrize(
    ("algo", "device"),
    [
        ("ppo", "cpu"),
        ("sac", "cpu"),
        pytest.param("ppo", "cuda:0", marks=[pytest.mark.gpu, pytest.mark.hardware]),
    ],
)
def test_two_workers_train_one_agent_on_the_mean_gradient_and_survive_a_death_in_an_update(
    algo, device, tmp_path, monkeypatch
):
    import torch

    if device != "cpu" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    monkeypatch.setenv("UPDATE_MARKER", str(tmp_path / "died"))
    options = {"offsets": {"0": -0.6, "16": 0.6}, "device": device}
    chosen = {"num_envs": 32, "workers": 2, "loop": "worker", "out": tmp_path / "run", **ALGORITHMS[algo]}
    chosen |= {"steps": 10_000 if algo == "ppo" else 1500, "gpus": () if device == "cpu" else (0, 1)}
    with pytest.warns(corral.CorralWarning, match="SIGSEGV"):
        run = corral.train(
            corral.Config(env=Aiming, env_kwargs=options, extra_loss=dies_once_in_an_update, **chosen)
        )
    assert run.restarts == 1 and "average their gradients" in run.assumed["loop"]
    policy = corral.load(run.folder)
    # Either worker alone would be 0.6 off.
    assert [policy([cue])[0] for cue in (-0.5, 0.5)] == pytest.approx([-0.5, 0.5], abs=0.3)


def test_a_death_between_updates_replaces_all_workers_of_that_agent():
    """A survivor would have to leave its process group, which can hang under NCCL."""
    config = corral.Config(env=Aiming, num_envs=4, workers=2, loop="worker", device="cpu", ppo=ON_POLICY)
    with bare_trainer(config) as trainer, pytest.warns(corral.CorralWarning, match="SIGKILL"):
        trainer.learn(trainer.collect())
        first = trainer.source.pool.pids
        os.kill(first[1], signal.SIGKILL)
        trainer.learn(trainer.collect())
        assert not set(trainer.source.pool.pids) & set(first) and trainer.source.pool.restarts == 1
    assert trainer.learner.read_state()["optimiser_steps"] == 2 * 4


@pytest.mark.parametrize("loop", ["worker", "main"])
def test_a_curriculum_survives_a_crash_and_a_resume(loop, tmp_path):
    options = {"fails_at": 21, "fault": "segfault", "marker": str(tmp_path / "failed")}
    chosen = {
        "num_envs": 2,
        "steps": 96,
        "loop": loop,
        "ppo": ON_POLICY,
        "log_steps": 16,
        "out": tmp_path / "run",
    }
    with pytest.warns(corral.CorralWarning):
        corral.train(corral.Config(env=WithCurriculum, env_kwargs=options, **chosen))
        with corral.Training.resume(tmp_path / "run", steps=128) as training:
            level = training.call("get_training_state")[0]
    assert level == (
        48 if loop == "worker" else 43
    )  # The main loop goes on from the failed step of the fragment.


@pytest.mark.parametrize(
    ("chosen", "reason"),
    [
        ({"env": "vector/CartPole-v1"}, "gives no tensors"),
        ({"extra_loss": with_a_lock(nothing)}, "cannot be sent"),
        ({"workers": 2}, "several workers on the CPU"),
    ],
)
def test_the_run_says_why_the_loop_is_not_in_the_worker(chosen, reason, tmp_path):
    chosen = {"env": Aiming, "num_envs": 3, "steps": 24, "ppo": ON_POLICY, "out": tmp_path / "run", **chosen}
    assert reason in corral.train(corral.Config(**chosen)).assumed["loop"]


@pytest.mark.parametrize(
    ("chosen", "reason"),
    [
        ({"env": "CartPole-v1", "backend": "inline"}, "not a batched simulator"),
        ({"env": Aiming, "workers": 2}, "cannot each have"),
    ],
)
def test_a_loop_that_cannot_go_to_the_worker_is_refused_if_it_was_asked_for(chosen, reason):
    with pytest.raises(corral.ConfigError, match=reason):
        started(corral.Config(num_envs=3, loop="worker", **chosen))


@pytest.mark.parametrize("precision", ["tf32", "bf16"])
@devices
def test_lower_precisions_learn_too(precision, device, tmp_path):
    chosen = {
        "env": Aiming,
        "env_kwargs": {"device": device},
        "num_envs": 16,
        "ppo": ON_POLICY | {"initial_deviation": 1},
        "engine": "torch",
    }
    exact, _ = trained(1, **chosen)
    rounded, _ = trained(1, precision=precision, **chosen)
    assert precision == "tf32" or (exact["parameters"] != rounded["parameters"]).any()
    learned, _ = trained(25, precision=precision, **chosen)
    assert learned["recent.return"].mean() > exact["recent.return"][0, :32].mean() + 5


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_the_fast_preset_learns_on_thousands_of_rows(device, tmp_path):
    own = {"hidden": (32, 32), "batch": 64, "warm_up_steps": 4096, "fragment_steps": 2}
    own["learning_rate_schedule"] = "constant"  # It makes only 200 updates.
    simulator = {"env": "tensor_toys:Aiming", "env_kwargs": {"device": device}, "num_envs": 2048}
    learning = {"algo": "sac", "preset": "fast", "sac": own, "steps": 2048 * 30, "threads": 1}
    run = corral.train(corral.Config(out=tmp_path, backend="inline", **simulator, **learning))
    assert run.returns[0] > -0.6  # A constant action earns -1.3 at best.
