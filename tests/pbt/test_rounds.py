"""When a round is held, which way members are ranked, and what is searched by default."""

import numpy as np
import pytest
from curricula import assert_same_run, train_until
from pbt_envs import PPO, events
from short_runs import started

import corral
from corral.cli import main
from corral.config.files import read_settings
from corral.runs.folder import RunFolder
from corral.runs.snapshots import read_details

pytestmark = pytest.mark.filterwarnings("ignore:This env has no time limit")


SHAPED = {"search": {"shaping.bonus": {"low": 0, "high": 1}}, "rank_by": "objective"}


def labelled(out, length, spread=1, **settings):
    """Member m earns 4m + 1.5 per step, on average. A round falls due after every 8 steps of each env."""
    usual = {"population": 4, "num_envs": 4, "pbt": True, "pbt_steps": 32, "steps": 512, "backend": "inline"}
    return corral.Config(
        env="pbt_envs:Labelled",
        env_kwargs={"mode": "SameStep", "length": length, "spread": spread},
        ppo={"fragment_steps": 8, "epochs": 1},
        out=out,
        **usual | settings,
    )


def copy_steps(folder):
    return [one["step"] for one in events(folder, "copy")]


@pytest.mark.parametrize(
    ("episodes", "expected"),
    [
        # Episodes end at every 80th step. The one that a copy takes over is not its own.
        (1, [96, 256, 416]),
        (2, [160, 320, 480]),
    ],
)
def test_a_round_waits_until_every_member_has_new_episodes(episodes, expected, tmp_path):
    corral.train(labelled(tmp_path, 20, pbt_episodes=episodes))

    assert copy_steps(tmp_path) == expected


def test_a_run_that_is_stopped_while_a_round_waits_resumes_exactly(tmp_path):
    settings = {
        "env": "pbt_envs:Shaped",
        "env_kwargs": {"length": 40},
        "population": 4,
        **SHAPED,
        "backend": "inline",
    }
    settings = PPO | settings | {"pbt": True, "pbt_steps": 64, "steps": 640, "log_steps": 64}
    corral.train(corral.Config(**settings, out=tmp_path / "unbroken"))
    train_until(corral.Config(**settings, out=tmp_path / "stopped"), 128)
    corral.resume(tmp_path / "stopped")

    assert_same_run(tmp_path / "stopped", tmp_path / "unbroken")
    assert events(tmp_path / "stopped", "copy") == events(tmp_path / "unbroken", "copy") != []


def test_without_pbt_episodes_a_round_does_not_wait(tmp_path):
    corral.train(labelled(tmp_path, 20, pbt_episodes=0))

    assert copy_steps(tmp_path)[:2] == [96, 128]


def test_a_run_in_which_no_round_was_held_says_so(tmp_path):
    with pytest.warns(corral.CorralWarning, match="PBT held no round.*12 are needed"):
        corral.train(labelled(tmp_path, 20, pbt_episodes=3, steps=128))


def test_a_waiting_group_shows_others_no_score_for_a_new_copy(tmp_path):
    """By step 256, only the two shortest of the copy's four episodes have ended."""
    corral.train(labelled(tmp_path / "run", 20, spread=4, steps=256, workspace=str(tmp_path / "shared")))

    scores = read_details(tmp_path / "shared/group-0/step-256")["scores"]
    assert copy_steps(tmp_path / "run") == [96]
    assert [score is None for score in scores] == [True, False, False, False]


def test_the_lowest_can_be_the_best(tmp_path):
    run = corral.train(labelled(tmp_path, 4, rank_order="lowest", steps=64))

    assert [(one["member"], one["donor"]) for one in events(tmp_path, "copy")] == [(3, 0)]
    assert (run.best_member, run.scores[0]) == (0, 6)
    assert RunFolder.open(tmp_path).snapshots.open("best").best_member == 0
    assert main(["report", str(tmp_path)]) == 0
    assert ">6 (member 0)" in (tmp_path / "report.html").read_text()
    assert main(["export", str(tmp_path), "--out", str(tmp_path / "winner.toml")]) == 0
    assert read_settings(tmp_path / "winner.toml")["rank_order"] == "lowest"


RATES = {"learning_rate": {"low": 1e-4, "high": 1e-2, "scale": "log"}}
MANY_ROWS = {"env": "batch_toys:Counting", "num_envs": 256}
ADAPTIVE = {"env": "CartPole-v1", "num_envs": 1, "ppo": {"learning_rate_schedule": "adaptive"}}


@pytest.mark.parametrize(
    ("settings", "is_searched"),
    [(ADAPTIVE, False), (MANY_ROWS, False), (MANY_ROWS | {"search": RATES}, True)],
)
def test_a_learning_rate_is_either_searched_or_adapted(settings, is_searched):
    config = started(corral.Config(population=2, pbt=True, backend="inline", **settings))

    assert ("learning_rate" in config.search) == is_searched
    assert (config.ppo.learning_rate_schedule == "adaptive") != is_searched
    assert np.ndim(config.ppo.learning_rate) == is_searched


def test_asking_for_both_is_warned_of(tmp_path):
    with pytest.warns(corral.CorralWarning, match="search has learning_rate, but ppo.learning_rate_schedule"):
        corral.train(corral.Config(**ADAPTIVE, search=RATES, steps=1, backend="inline", out=tmp_path))
