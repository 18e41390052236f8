"""What a run measures: its infos, its evaluations, its best snapshot and its videos."""

import json

import gymnasium
import numpy as np
import pytest
from needs import need_module
from result_envs import Informative, InformativeRows, Scripted

import corral
from corral.cli import main

QUICK = {"backend": "inline", "threads": 1, "num_envs": 2, "ppo": {"fragment_steps": 8}, "log_steps": 16}
RULES = ["reward_*:sum", "speed:mean", "low:min", "costs/*:sum", "position", "bump:sum", "never:sum"]


def warnings_of(caught, word):
    return [str(one.message) for one in caught if word in str(one.message)]


def infos_of(run):
    return {name[5:]: values.tolist() for name, values in run.metrics.items() if name.startswith("info/")}


def test_infos_are_summed_up_over_episodes_in_training_after_a_resume_and_in_evaluation(tmp_path):
    settings = {"info_metrics": [*RULES, "success:max"], "env_kwargs": {"length": 5}, "out": tmp_path}
    with pytest.warns(corral.CorralWarning) as caught:
        corral.train(corral.Config(env=Informative, steps=16, **settings, **QUICK))
    assert [len(warnings_of(caught, key)) for key in ("'position'", "'costs/name'", "'never'")] == [1, 1, 1]
    expected = {"reward_run": 15, "reward_jump": 15, "speed": 3, "low": 1, "plain": 5, "success": 1}
    expected |= {"costs/arm/torque": 15, "bump": 1, "never": 0}
    with pytest.warns(corral.CorralWarning):
        resumed = corral.resume(tmp_path, steps=48)  # In mid-episode.
        assert corral.evaluate(tmp_path, 2).info == expected
    assert infos_of(resumed) == {key: [value] for key, value in expected.items()}


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "NextStep"},
        {"mode": "SameStep", "final_info": True},
        {"mode": "Disabled", "partial": True, "tensors": "cpu"},
        {"mode": "NextStep", "tensors": "cpu"},
        pytest.param({"mode": "SameStep", "final_info": True, "tensors": "cuda:0"}, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_a_batched_simulators_infos_are_summed_up_too(options, tmp_path):
    config = corral.Config(
        env=InformativeRows,
        env_kwargs={"length": 4, **options},
        info_metrics=RULES,
        steps=32,
        out=tmp_path,
        **QUICK,
    )
    with pytest.warns(corral.CorralWarning) as caught:
        found = infos_of(corral.train(config))
    found.pop("row", None)
    assert found == {
        "reward_run": [10],
        "speed": [2.5],
        "low": [1],
        "costs/torque": [10],
        "bump": [1],
        "never": [0],
    }
    assert [len(warnings_of(caught, key)) for key in ("'position'", "'never'")] == [1, 1]


@pytest.mark.parametrize("backend", ["inline", "process"])
def test_evaluations_envs_do_not_repeat_the_warnings_of_trainings(backend, tmp_path):
    settings = QUICK | {"backend": backend, "workers": None if backend == "inline" else 1, "steps": 32}
    settings |= {"info_metrics": ["position"], "eval_steps": 16, "eval_episodes": 1, "out": tmp_path}
    with pytest.warns(corral.CorralWarning) as caught:
        corral.train(corral.Config(env="result_envs:Informative", **settings))
    assert len(warnings_of(caught, "'position'")) == 1


@pytest.mark.parametrize("setting", ["env_kwargs", "eval_env_kwargs", "member_env_kwargs"])
def test_an_unknown_argument_is_blamed_on_the_setting_that_gave_it(setting, tmp_path):
    settings = {"env_kwargs": {"length": 3}, "population": 2, "eval_steps": 16, setting: {"lenth": [3, 4]}}
    with pytest.raises(corral.ConfigError, match=f"does not take these {setting}: .*'lenth'"):
        corral.train(corral.Config(env=Informative, steps=16, out=tmp_path, **settings, **QUICK))


def test_infos_for_which_there_is_no_room_are_named_once(tmp_path):
    class Verbose(Informative):
        def step(self, action):
            return *super().step(action)[:4], {f"key{number:03}": 1 for number in range(200)}

    with pytest.warns(corral.CorralWarning) as caught:
        run = corral.train(corral.Config(env=Verbose, steps=48, out=tmp_path, **QUICK))
    (warning,) = warnings_of(caught, "not logged")
    assert f"info/key{len(infos_of(run)):03} and later" in warning


@pytest.mark.parametrize(
    ("best", "best_step"),
    [
        ({"best_by": "eval_return_mean"}, 32),
        ({"best_by": "eval_info/error", "best_order": "lowest"}, 48),
        ({"best_by": "eval_info/error", "rank_by": "error", "rank_order": "lowest"}, 48),
    ],
)
def test_the_best_snapshot_follows_evaluation_on_held_out_envs(best, best_step, tmp_path):
    held_out = {"split": "test", "script": (3, 9, 1, 4)}
    settings = {"eval_steps": 16, "eval_episodes": 1, "eval_env_kwargs": held_out, **best}
    runs = []
    corral.train(corral.Config(env=Scripted, steps=64, out=tmp_path, **settings, **QUICK), runs.append)
    rows = [run.metrics for run in runs[1:]]
    assert (
        [row["eval_return_mean"][0] for row in rows]
        == [row["eval_info/error"][0] for row in rows]
        == [3, 9, 1, 4]
    )
    assert {row["return_mean"][0] for row in rows} == {0}
    kept = corral.evaluate(tmp_path, 1, snapshot="best")
    assert (kept.step, kept.mean_return) == (best_step, 3)
    assert corral.evaluate(tmp_path, 1, env_kwargs={"split": "train"}).mean_return == 0


def test_the_best_snapshot_has_the_member_that_evaluation_chose(tmp_path):
    members = {"population": 2, "member_env_kwargs": {"pay": [2, 1], "length": [3, 4]}}
    settings = {"eval_steps": 16, "eval_episodes": 1, "best_by": "eval_length_mean"}
    corral.train(corral.Config(env=Informative, steps=16, out=tmp_path, **members, **settings, **QUICK))
    assert (corral.load(tmp_path).member, corral.load(tmp_path, snapshot="best").member) == (0, 1)


def test_a_member_that_pbt_replaces_after_its_evaluation_is_not_saved_as_the_best(tmp_path):
    members = {"population": 2, "member_env_kwargs": {"pay": [2, 1], "length": [3, 4]}, "pbt": True}
    settings = {"pbt_steps": 64, "eval_steps": 64, "eval_episodes": 1, "best_by": "eval_length_mean"}
    corral.train(corral.Config(env=Informative, steps=80, out=tmp_path, **members, **settings, **QUICK))
    events = [json.loads(line) for line in (tmp_path / "events.jsonl").open()]
    assert [(one["step"], one["member"]) for one in events if one["event"] == "copy"] == [(64, 1)]
    assert corral.load(tmp_path, snapshot="best").member == 0


def test_a_resumed_run_begins_with_its_last_row(tmp_path):
    ended = corral.train(corral.Config(env=Informative, population=2, steps=32, out=tmp_path, **QUICK))
    with (
        pytest.warns(corral.CorralWarning, match="stretched"),
        corral.Training.resume(tmp_path, steps=48) as again,
    ):
        np.testing.assert_equal(dict(again.run.metrics), dict(ended.metrics))
        again.log(level=3)
        assert next(iter(again)).metrics["level"].tolist() == [3, 3]


def test_a_run_that_ends_inside_its_warm_up_says_so(tmp_path):
    config = corral.Config(env=Informative, algo="sac", steps=64, backend="inline", out=tmp_path)
    with pytest.warns(corral.CorralWarning, match="inside its warm-up of 5,000 steps.*sac.warm_up_steps"):
        corral.train(config)


def test_videos_are_recorded_during_training_and_shown_in_the_report(tmp_path):
    need_module("imageio", "imageio_ffmpeg", "pygame")
    import imageio.v2 as imageio

    corral.train(
        corral.Config(env="Pendulum-v1", max_episode_steps=4, steps=32, video_steps=16, out=tmp_path, **QUICK)
    )
    assert len(imageio.mimread(tmp_path / "videos/step-32.mp4")) == 4
    assert main(["report", str(tmp_path)]) == 0
    assert (tmp_path / "report.html").read_text().count("data:video/mp4;base64,") == 2


def test_training_goes_on_if_the_env_cannot_be_filmed(tmp_path):
    need_module("imageio", "imageio_ffmpeg")
    with pytest.warns(corral.CorralWarning) as caught:
        run = corral.train(corral.Config(env=Informative, steps=48, video_steps=16, out=tmp_path, **QUICK))
    assert (run.step, len(warnings_of(caught, "without videos"))) == (48, 1)
    assert "video" not in [json.loads(line)["event"] for line in (tmp_path / "events.jsonl").open()]
    with pytest.raises(corral.ConfigError, match=r"render\(\) gave no image"):
        corral.evaluate(run.folder, video=tmp_path / "first.gif")


def test_a_class_without_an_init_refuses_env_kwargs():
    class Bare(gymnasium.Env):
        pass

    with pytest.raises(corral.ConfigError, match=r"these env_kwargs: mass\. Its class has no __init__"):
        corral.make_vec(Bare, 1, backend="inline", env_kwargs={"mass": 2})


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"best_by": "eval_return_mean"}, "Set eval_steps"),
        ({"best_by": "eval_retrun_mean", "eval_steps": 1}, "Use eval_return_mean"),
        ({"best_by": "eval_return_mean", "eval_steps": 1, "snapshot_mode": "none"}, "Drop one"),
        ({"best_by": "eval_info/error:min", "eval_steps": 1}, "set best_order to lowest"),
        ({"best_order": "lowest"}, "no effect without best_by"),
        ({"info_metrics": ["speed:avg"]}, "one of last, sum, mean"),
        ({"info_metrics": ["speed:max", "speed:sum"]}, "twice"),
        ({"log_to": "comet"}, "wandb, mlflow"),
    ],
)
def test_bad_settings_are_refused(settings, advice):
    with pytest.raises(corral.ConfigError, match=advice):
        corral.Config(env="CartPole-v1", **settings)


def test_the_help_is_short_and_leads_to_every_setting(capsys):
    def help_text(*words):
        with pytest.raises(SystemExit):
            main(["train", *words])
        return capsys.readouterr().out

    short, full = help_text("--help"), help_text("--help-all")
    assert len(short.splitlines()) < 80
    for key in corral.Config.fields_by_key().keys() - {"env"}:
        assert f"--{key.replace('_', '-')}" in (full if "." in key else short)
    assert "--sac.batch" in help_text("--help-all", "sac") and "--ppo." not in help_text("--help-all", "sac")


def test_a_schedule_can_be_given_as_flags(tmp_path):
    words = "train result_envs:Informative --backend inline --num-envs 2 --ppo.fragment-steps 8 --steps 32"
    schedule = "--schedule step=0 clip=0.3 --schedule step=16 clip=0.1 --log-steps 16"
    assert main([*words.split(), *schedule.split(), "--out", str(tmp_path)]) == 0
    assert [json.loads(line)["setting/clip"] for line in (tmp_path / "metrics.jsonl").open()] == [0.3, 0.1]
