"""`corral.Training`: the loop that users steer."""

import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from curricula import OWN, assert_same_run, curriculum, learned, lines, tiny, train_until
from stored_envs import last_event, steps_saved

import corral

pytestmark = pytest.mark.filterwarnings("error::corral.CorralWarning", "ignore:.*returns grew over")


@pytest.fixture(autouse=True)
def envs_for_another_python(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))


def inline(out, *arguments, **settings):
    return tiny(out, *arguments, backend="inline", **settings)


def test_the_loop_is_train_and_yields_each_row(tmp_path):
    corral.train(inline(tmp_path / "train"))
    with corral.Training(inline(tmp_path / "loop")) as training:
        runs = list(training)
    assert_same_run(tmp_path / "train", tmp_path / "loop")
    assert [run.step for run in runs] == list(range(16, 129, 16))
    rows = lines(tmp_path / "loop")
    for name in ("return_mean", "info/level", "episodes", "explained_variance", "action_deviation"):
        assert np.concatenate([run.metrics[name] for run in runs]).tolist() == [row[name] for row in rows]
    assert last_event(tmp_path / "loop")["event"] == "finish"


def test_an_info_is_nan_until_an_episode_ends_and_a_typo_is_an_error(tmp_path):
    with corral.Training(inline(tmp_path, own={"fragment_steps": 4})) as training:
        first, second, *_ = training
    assert np.isnan(first.metrics["info/level"]).tolist() == [True, True]
    with pytest.raises(KeyError, match="Did you mean info/level"):
        second.metrics["info/levle"]


def stop_in_callback(training, run):
    if run.step == 48:
        training.stop()


@pytest.mark.parametrize("way", ["break", "stop"])
def test_leaving_early_saves_and_logs_the_stop(way, tmp_path):
    if way == "break":
        train_until(inline(tmp_path), 48)
    else:
        assert corral.train(inline(tmp_path, callbacks=[stop_in_callback])).step == 48
    assert steps_saved(tmp_path)[-1] == 48
    assert (
        last_event(tmp_path).items()
        >= {"event": "stop", "cause": "request", "step": 48, "saved": True}.items()
    )


@pytest.mark.parametrize("at", [64, 80], ids=["at a change", "after one"])
@pytest.mark.parametrize(
    "settings",
    [{}, {"algo": "appo"}, {"algo": "sac"}, {"algo": "td3", "backend": "inline"}, {"python": sys.executable}],
    ids=["ppo", "appo", "sac", "td3", "hosts"],
)
def test_what_was_set_called_and_noted_survives_a_resume_exactly(settings, at, tmp_path):
    corral.train(tiny(tmp_path / "unbroken", callbacks="curricula:curriculum", **settings))
    train_until(tiny(tmp_path / "stopped", callbacks=[curriculum], **settings), at)
    with corral.Training.resume(tmp_path / "stopped") as training:
        assert training.state == {"rows": at // 16}
        *_, last = training
    assert_same_run(tmp_path / "stopped", tmp_path / "unbroken")
    assert last.metrics["setting/gamma"].tolist() == [0.99, 0.9 - 0.06]
    assert [row["rows"] for row in lines(tmp_path / "stopped")[::2]] == list(range(1, 9))


def test_a_signal_waits_for_the_end_of_the_users_turn(tmp_path):
    with pytest.raises(KeyboardInterrupt), corral.Training(inline(tmp_path)) as training:
        for _ in training:
            training.state["begun"] = True
            signal.raise_signal(signal.SIGINT)
            training.call("climb")
    with corral.Training.resume(tmp_path) as training:
        assert (training.run.step, training.state) == (16, {"begun": True})
        assert training.call("climb") == [2] * 4


def test_outside_the_loop_a_signal_is_heard_at_once(tmp_path):
    with corral.Training(inline(tmp_path)) as training:
        for _ in training:
            break
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("algo", ["ppo", "appo", "sac", "a3c"])
def test_a_replacement_gets_every_call_in_order_and_evaluation_none(algo, tmp_path):
    failure = {"fault": "segfault", "at": 30, "marker": str(tmp_path / "failed")}
    config = tiny(tmp_path / "run", algo, env="curricula:failing_levels", env_kwargs=failure, steps=400)
    with pytest.warns(corral.CorralWarning, match="SIGSEGV"), corral.Training(config) as training:
        assert training.call("climb", by=2) == [2] * 4
        assert training.call("climb", 10, member=1) == [21] * 2
        training.call("climb", 2, by=0)
        *_, last = training
        assert last.restarts == 1
        assert last.metrics["info/level"].tolist() == [4, 42]
        assert training.call("climb", by=0) == [4, 4, 42, 42]
        assert training.evaluate(2, member=1).info == {"level": 0}


def test_periodic_evaluation_is_not_reached_by_calls(tmp_path):
    run = corral.train(inline(tmp_path, callbacks=[curriculum], eval_steps=64, eval_episodes=2))
    assert (run.metrics["return_mean"] > 7).all()
    np.testing.assert_allclose(run.metrics["eval_return_mean"], 0, atol=0.01)


def test_an_envs_own_state_survives_a_crash(tmp_path):
    failure = {"fault": "kill", "at": 40, "marker": str(tmp_path / "failed")}
    config = tiny(tmp_path / "run", env="curricula:failing_self_paced", env_kwargs=failure, population=1)
    with pytest.warns(corral.CorralWarning, match="SIGKILL"), corral.Training(config) as training:
        list(training)
        # Five episodes were over before the crash in step 40, and four began in the 24 steps after it.
        assert training.call("climb", by=0) == [9, 9]


@pytest.mark.parametrize(
    "settings", [{}, {"algo": "sac"}, {"python": sys.executable}], ids=["ppo", "sac", "hosts"]
)
def test_an_envs_own_state_survives_a_resume_exactly(settings, tmp_path):
    settings = {"env": "curricula:SelfPaced", "callbacks": [curriculum], **settings}
    corral.train(tiny(tmp_path / "unbroken", **settings))
    train_until(tiny(tmp_path / "stopped", **settings), 64)
    corral.resume(tmp_path / "stopped")
    assert_same_run(tmp_path / "stopped", tmp_path / "unbroken")


def test_members_keep_their_own_env_kwargs_in_evaluation_and_after_a_resume(tmp_path):
    train_until(inline(tmp_path, env_kwargs=[{"level": 1}, {"level": 5}], eval_steps=64, eval_episodes=1), 32)
    run = corral.resume(tmp_path)
    np.testing.assert_allclose([run.returns, run.metrics["eval_return_mean"]], [[7, 35]] * 2, atol=0.01)
    assert corral.evaluate(tmp_path, 1, member=0).info == {"level": 1}
    assert corral.evaluate(tmp_path, 1, member=0, env_kwargs={"level": 9}).info == {"level": 9}


def test_the_command_takes_callbacks_and_members_arguments(cli, tmp_path):
    flags = (
        "--population 2 --num-envs 2 --steps 64 --log-steps 1 --ppo.fragment-steps 8 --workers 1 --out run"
    )
    more = ["--callbacks", "curricula:curriculum", "--member-env-kwargs", "level=[0,100]"]
    cli("train", "curricula:Levels", *flags.split(), *more)
    cli("resume", "run", "--steps", 96)
    cli("report", "run")
    *_, first, second = lines(tmp_path / "run")
    assert (first["rows"], second["info/level"] - first["info/level"]) == (6, 100)
    cli("resume", "run", "--steps", 112, "--callbacks", "none")
    assert "rows" not in lines(tmp_path / "run")[-1]


@pytest.mark.parametrize("algo", ["ppo", OWN])
def test_a_learning_rate_of_zero_holds_one_member_still(algo, tmp_path):
    with corral.Training(inline(tmp_path, algo)) as training:
        training.set(learning_rate=0, member=0)
        before = learned(tmp_path)["parameters"]
        list(training)
    assert (learned(tmp_path)["parameters"] == before).all(axis=1).tolist() == [True, False]


def test_policy_evaluate_and_save_show_the_same_agent(tmp_path):
    observation = np.float32([0, 0.3])
    with corral.Training(inline(tmp_path, epoch_steps=16)) as training:
        for run in training:
            if run.step == 32:
                policy = training.policy(1)
                score = training.evaluate(3, member=1)
                assert training.evaluate(3, member=0).mean_return != score.mean_return
                assert training.evaluate(3, member=1, max_episode_steps=2).mean_length == 2
                assert training.save().name == "step-32"
    assert steps_saved(tmp_path) == [32, 112, 128]
    assert (score.member, score.step) == (1, 32)
    assert corral.load(tmp_path, member=1, snapshot=32)(observation) == policy(observation)
    assert corral.load(tmp_path, member=1)(observation) != policy(observation)


def test_steering_nothing_changes_nothing(tmp_path):
    def look(training, run):
        training.evaluate(1)
        training.policy()
        training.save(keep=False)
        training.call("climb", by=0)

    corral.train(inline(tmp_path / "plain", "sac"))
    corral.train(inline(tmp_path / "watched", "sac", callbacks=[look]))
    assert_same_run(tmp_path / "plain", tmp_path / "watched")


def test_changes_before_the_first_step_and_after_the_last_are_saved(tmp_path):
    with corral.Training(inline(tmp_path)) as training:
        training.call("climb")
    with corral.Training.resume(tmp_path) as training:
        list(training)
        training.state["done"] = (1, None)
    with pytest.warns(corral.CorralWarning, match="already at"), corral.Training.resume(tmp_path) as training:
        assert training.state == {"done": (1, None)}
        assert training.call("climb") == [2] * 4


MISTAKES = {
    "Did you mean learning_rate": lambda training: training.set(learning_rat=1),
    "hidden: it is fixed": lambda training: training.set(hidden=(4,)),
    "target_kl: it is off": lambda training: training.set(target_kl=0.1),
    "clip is -1": lambda training: training.set(gamma=0.5, clip=-1),
    "3 values for 2 members": lambda training: training.set(clip=[0.1, 0.2, 0.3]),
    "member is 2": lambda training: training.set(clip=0.1, member=2),
    "needs a method of the env": lambda training: training.call("fly"),
    "ordinary data": lambda training: training.call("climb", object()),
    "logs entropy itself": lambda training: training.log(entropy=1),
    "Give a number": lambda training: training.log(note="text"),
    "cannot change steps": lambda training: training.evaluate(steps=3),
}


def test_a_mistake_is_explained_and_leaves_the_run_as_it_was(tmp_path):
    corral.train(inline(tmp_path / "plain"))
    with corral.Training(inline(tmp_path / "fumbled")) as training:
        for _ in training:
            for message, mistake in MISTAKES.items():
                with pytest.raises(corral.ConfigError, match=message):
                    mistake(training)
    assert_same_run(tmp_path / "plain", tmp_path / "fumbled")


def test_a_state_that_cannot_be_kept_is_named_and_the_run_is_saved(tmp_path):
    with (
        pytest.raises(corral.ConfigError, match=r"state\['robot'\]"),
        corral.Training(inline(tmp_path)) as training,
    ):
        for run in training:
            training.state["robot"] = object() if run.step == 48 else run.step
    with corral.Training.resume(tmp_path) as training:
        assert (training.run.step, training.state) == (48, {"robot": 32})


def test_using_it_out_of_turn_is_explained(tmp_path):
    training = corral.Training(inline(tmp_path))
    with pytest.raises(corral.ConfigError, match=r"with corral\.Training"):
        list(training)
    with training:
        pass
    with pytest.raises(corral.ConfigError, match="has ended"):
        training.call("climb")
    with pytest.raises(corral.ConfigError, match=r"function of \(training, run\)"):
        corral.train(inline(tmp_path / "other", callbacks=[lambda run: None]))
