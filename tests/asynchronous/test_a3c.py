import os
import signal
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest
from insides import bare_trainer
from needs import need_module
from senses import FindTheSquare, metrics, score, train

import corral

ACTORS = {"algo": "a3c", "backend": "process", "workers": 2}
FLAT = {"encoder": "flat", "steps": 8000}


@pytest.mark.parametrize("reach", [0, np.inf])
def test_a3c_finds_a_known_optimum(reach, tmp_path):
    kwargs = {"reach": reach, "layout": "grey"}
    run = train(tmp_path, FindTheSquare, env_kwargs=kwargs, algo="a3c", encoder="flat", steps=16_000)

    assert score(run) > 0.9
    assert metrics(run)[-1]["transitions"] == 16_000


def test_members_that_straddle_actors_learn_each_by_its_own_settings(tmp_path):
    rates = {"learning_rate": (1e-3, 1e-3, 0, 1e-3, 1e-3)}
    settings = {"population": 5, "num_envs": 4, "encoder": "flat", "steps": 2000, "a3c": rates}
    run = train(tmp_path, FindTheSquare, env_kwargs={"layout": "grey"}, **ACTORS, **settings)

    assert [score(run, member) == 1 for member in range(5)] == [True, True, False, True, True]


def test_an_actor_goes_on_learning_while_another_is_stopped():
    config = corral.Config(env=FindTheSquare, encoder="flat", **ACTORS)
    with bare_trainer(config) as trainer:
        state, stopped = trainer.learner.state, trainer.source.pool.pids[0]
        os.kill(stopped, signal.SIGSTOP)
        while trainer.step < 6000:
            fragment = trainer.collect()
            trainer.learn(fragment)
            assert not fragment.valid[0, :8].any()
        assert trainer.population.returns()[0] > 0.9
        assert state["second_moments"].any() and state["optimiser_steps"][0] >= 6000 // 40

        # The other one has learned nothing itself, so it can only do well by the shared parameters.
        os.kill(stopped, signal.SIGCONT)
        while not (fragment := trainer.collect()).valid[0, :8].any():
            trainer.learn(fragment)
        assert fragment.reward[0, :8, :5].mean() > 0.8


def test_actors_apply_gradients_to_parameters_that_others_have_moved(tmp_path):
    run = train(tmp_path, "CartPole-v1", **ACTORS, steps=16_000)

    rows = metrics(run)
    assert max(row["policy_lag"] or 0 for row in rows) > 0
    assert rows[-1]["transitions"] == 16_000
    assert rows[-1]["learning_rate"] < rows[0]["learning_rate"] / 2


def test_an_actors_death_is_survived_and_loses_nothing_learned(tmp_path):
    kwargs = {"fault": "SIGKILL", "marker": str(tmp_path / "failed"), "at_step": 333}
    with pytest.warns(corral.CorralWarning, match="SIGKILL"):
        run = train(tmp_path, "senses:Fragile", env_kwargs=kwargs, **ACTORS, encoder="flat", steps=16_000)

    assert (run.restarts, score(run)) == (1, 1)
    assert 16_000 - 800 <= metrics(run)[-1]["transitions"] < 16_000


@pytest.mark.filterwarnings("ignore::corral.CorralWarning")
@pytest.mark.parametrize(
    ("fault", "summary"), [("segfault", "SIGSEGV"), ("hang", "no progress"), ("kill the actor", "SIGKILL")]
)
def test_a3c_learns_from_pixels_in_python_38_through_a_failure(
    fault, summary, old_python, tmp_path, monkeypatch
):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1] / "old_python"), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)
    settings = {"python": old_python, "step_timeout_s": 5, "channels": (8, 8), "num_envs": 8, "steps": 2400}
    workers = {"workers": 2 if fault == "segfault" else 1}
    run = train(tmp_path, "old_pixels:WhichSide", env_kwargs={"fault": fault}, **ACTORS | workers, **settings)

    assert corral.evaluate(run.folder, 16, workers=1).mean_return == 1
    incident = metrics(run, "incidents/0001.json")[0]
    assert summary in incident["summary"]
    if fault != "kill the actor":
        assert "old_pixels.py" in incident["stack"] and (incident["phase"], incident["env"] % 4) == (
            "step",
            0,
        )
        assert incident["episode"]["seed"] >= 0
    failed = int((tmp_path / "failed").read_text())
    assert not psutil.pid_exists(failed) or psutil.Process(failed).status() == psutil.STATUS_ZOMBIE


def test_a_mistaken_env_in_another_python_is_a_config_error(old_python, tmp_path):
    with pytest.raises(corral.ConfigError, match="Did you mean CartPole-v1"):
        train(tmp_path, "CartPol-v1", python=old_python, **ACTORS)


def test_mujoco_renders_through_egl_in_every_actor(tmp_path, monkeypatch):
    need_module("mujoco")
    monkeypatch.setenv("MUJOCO_GL", "egl")

    class Witness(gym.ObservationWrapper):
        def observation(self, frame):
            import mujoco

            assert mujoco.GLContext.__module__ == "mujoco.egl" and frame.std() > 1
            (Path(folder) / f"rendered-{os.getpid()}").touch()
            return frame

    folder = str(tmp_path)
    wrappers = [gym.wrappers.AddRenderObservation, Witness]
    kwargs = {"render_mode": "rgb_array", "width": 32, "height": 32}
    settings = {"num_envs": 2, "steps": 200, "channels": (8, 8), "max_restarts": 0}
    run = train(tmp_path, "InvertedPendulum-v5", env_kwargs=kwargs, wrappers=wrappers, **ACTORS, **settings)

    assert len(list(tmp_path.glob("rendered-*"))) == 2
    assert metrics(run)[-1]["gradient_norm"] > 0
    assert corral.load(run.folder)(np.zeros((32, 32, 3), np.uint8)).shape == (1,)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"engine": "fused"}, "need torch"),
        ({"device": "cuda:0"}, "name the GPUs in gpus"),
        ({"compile": True}, "not compiled"),
    ],
)
def test_what_a3c_cannot_do_is_refused(settings, message):
    with pytest.raises(corral.ConfigError, match=message):
        corral.Config(env="CartPole-v1", algo="a3c", **settings)


def test_a3c_says_that_it_is_for_one_machine(cli):
    assert "one machine" in cli("train", "CartPole-v1", "--algo", "a3c", "--backend", "ray", status=2).stderr


@pytest.mark.gpu
@pytest.mark.hardware
def test_actors_compute_on_their_simulators_gpu(tmp_path):
    run = train(tmp_path, FindTheSquare, **ACTORS, gpus="all", device="cuda", steps=8000)

    assert score(run) == 1


@pytest.mark.gpu
@pytest.mark.hardware
def test_actors_on_a_gpu_can_be_evaluated_inline_while_they_train(tmp_path):
    config = corral.Config(env=FindTheSquare, **ACTORS, gpus="all", device="cuda", out=tmp_path / "run")
    with corral.Training(config) as training:
        assert len(training.evaluate(4, backend="inline").returns) == 4
