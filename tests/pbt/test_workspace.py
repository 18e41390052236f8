"""Separate commands that form one population through a folder."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from pbt_envs import PPO, events

import corral
from corral.pbt.workspace import NEWEST, OLDER, Workspace
from corral.runs.snapshots import read_snapshot

pytestmark = pytest.mark.filterwarnings("ignore:This env has no time limit")

TESTS = Path(__file__).parents[1]


def join(folder, name, rate, **settings):
    """With a rate of 0 a member learns nothing, so all that it knows is from another."""
    own = {**PPO["ppo"], "learning_rate": rate, "hidden": settings.pop("hidden", [8]), "epochs": 8}
    usual = {"pbt": True, "pbt_steps": 640, "steps": 1344, "search": {"clip": {"low": 0.1, "high": 0.3}}}
    config = {**PPO, "ppo": own, **usual, "workspace": folder / "shared", "out": folder / name, **settings}
    return corral.train(corral.Config(**config))


def parameters(record):
    return read_snapshot(record).groups["learner"]["parameters"]


def test_a_late_member_compares_at_equal_steps_and_takes_the_weights_of_that_step(tmp_path):
    join(tmp_path, "first", 0.01, steps=2560)
    late = join(tmp_path, "late", 0)
    copy = events(late.folder, "copy")[0]
    assert (copy["step"], copy["donor_group"], copy["donor_step"]) == (640, 0, 640)
    records = tmp_path / "shared/group-0/step-640", tmp_path / "shared/group-1/step-1280"
    np.testing.assert_array_equal(*map(parameters, records))


@pytest.mark.parametrize("fixture", sorted(TESTS.glob("fixtures/workspaces/*")), ids=lambda path: path.name)
def test_a_released_workspace_can_be_joined(fixture, tmp_path):
    shutil.copytree(fixture, tmp_path / "shared")
    assert join(tmp_path, "late", 0).returns[0] > 2 and not events(tmp_path / "late", "skipped")


@pytest.mark.parametrize("damage", ["record", "weights", "vanishing", "networks", "future"])
def test_an_unusable_record_is_skipped_with_its_reason(damage, tmp_path, monkeypatch):
    join(tmp_path, "first", 0.01, hidden=[9 if damage == "networks" else 8])
    record, ranked = tmp_path / "shared/group-0/step-640", Workspace.others

    def rank_then_remove(*arguments):
        found = ranked(*arguments)
        shutil.rmtree(record)
        return found

    if damage == "vanishing":
        monkeypatch.setattr(Workspace, "others", rank_then_remove)
    elif damage == "future":
        (record / "snapshot.json").write_text('{"format": 99}')
    elif damage != "networks":
        os.truncate(record / ("snapshot.json" if damage == "record" else "state.safetensors"), 99)
    with pytest.warns(corral.CorralWarning, match="PBT skips a record"):
        late = join(tmp_path, "late", 0, steps=704)
    (skipped,) = events(late.folder, "skipped")
    assert ("differs in networks" if damage == "networks" else "step-640") in skipped["reason"]
    assert not events(late.folder, "copy")
    first, last = (read_snapshot(late.folder / f"snapshots/step-{step}") for step in (0, 704))
    np.testing.assert_array_equal(first.groups["learner"]["parameters"], last.groups["learner"]["parameters"])


def test_a_group_with_normalised_layers_takes_no_weights_from_one_without(tmp_path):
    def join_with(normalise_layers):
        own = {"hidden": [8], "batch": 4, "warm_up_steps": 0, "normalise_layers": normalise_layers}
        usual = {"env": "toys:HitTheMark", "algo": "sac", "backend": "inline", "pbt": True, "pbt_steps": 32}
        folders = {"workspace": tmp_path / "shared", "out": tmp_path / str(normalise_layers)}
        return corral.train(corral.Config(sac=own, steps=64, **usual, **folders))

    join_with(normalise_layers=False)
    with pytest.warns(corral.CorralWarning, match="differs in normalise_layers"):
        join_with(normalise_layers=True)


def test_a_resumed_run_joins_a_workspace_unless_its_seed_is_taken(tmp_path):
    join(tmp_path, "first", 0.01)
    for seed in (0, 5):
        join(tmp_path, str(seed), 0, workspace=None, population=2, seed=seed, steps=640)
    with pytest.warns(corral.CorralWarning, match="stretched"):
        with pytest.raises(corral.ConfigError, match="seed 0 already"):
            corral.resume(tmp_path / "0", steps=1344, workspace=tmp_path / "shared")
        assert max(corral.resume(tmp_path / "5", steps=1344, workspace=tmp_path / "shared").returns) > 2
    assert sorted(one.name for one in tmp_path.glob("shared/*")) == ["group-0", "group-5"]


@pytest.mark.parametrize("fixture", sorted(TESTS.glob("fixtures/spreads/*")), ids=lambda path: path.name)
def test_a_released_spread_population_opens_with_its_newest_snapshot_damaged(fixture, cli, tmp_path):
    folder = shutil.copytree(fixture, tmp_path / "all")
    cli("report", folder)
    cli("export", folder, "--out", "winner.toml", "--trust")
    assert "group 1, member 0" in (folder / "report.html").read_text()
    os.truncate(folder / "group-0/snapshots/step-1344/snapshot.json", 9)
    assert corral.load(folder).member == 0
    resumed = corral.resume(folder / "group-1", steps=1408, workspace=folder / "workspace", trust=True)
    assert resumed.step == 1408


def test_groups_of_format_1_that_have_not_started_get_their_settings_migrated(tmp_path, monkeypatch):
    from corral.pbt import spread

    folder = shutil.copytree(TESTS / "fixtures/spreads/format-1", tmp_path / "all")
    shutil.rmtree(folder / "group-1")
    monkeypatch.setattr(spread, "_supervise", lambda *_: None)  # It would start Ray.
    for _ in range(2):
        spread.run(folder, {}, print, is_trusted=True)
        assert "\nlimit_outliers = false\n" in "\n" + (folder / "group-1.toml").read_text()


@pytest.mark.parametrize("flags", ["--no-pbt", "--backend ray", "--gpus 0,1", "--device cuda:1"])
def test_what_spread_cannot_honour_is_refused(flags, cli, tmp_path):
    assert cli("spread", "CartPole-v1", "--population", 4, *flags.split(), status=2).stderr.startswith(
        "error:"
    )
    assert not list(tmp_path.iterdir())


def test_the_folder_stays_bounded_and_covers_the_whole_run(tmp_path):
    join(tmp_path, "long", 0.01, pbt_steps=64, steps=6400)
    steps = sorted(int(path.name[5:]) for path in (tmp_path / "shared/group-0").iterdir())
    assert len(steps) == NEWEST + OLDER and steps[0] == 64 and steps[-NEWEST:] == [6208, 6272, 6336, 6400]
    assert np.diff(steps).max() < 6400 / 4


def test_three_commands_one_killed_and_one_late_all_finish_with_the_learners_weights(tmp_path):
    def start(*words):
        command = [sys.executable, "-m", "corral", *map(str, words)]
        variables = {**os.environ, "PYTHONPATH": str(TESTS)}
        return subprocess.Popen(command, cwd=tmp_path, env=variables, stdout=subprocess.DEVNULL)

    def member(seed, rate):
        words = (
            "train pbt_envs:SlowCue --pbt --workspace shared --steps 5120 --pbt-steps 512 --epoch-steps 256"
        )
        words += " --num-envs 4 --workers 1 --ppo.fragment-steps 16 --max-episode-steps 4 --pbt-fraction 0.5"
        return start(*words.split(), "--ppo.learning-rate", rate, "--seed", seed, "--out", seed)

    def wait_for(record):
        while not (tmp_path / "shared" / record).exists():
            assert processes[-1].poll() is None
            time.sleep(0.01)

    processes = [member(0, 0.01)]
    try:
        wait_for("group-0/step-512")
        processes.append(member(1, 0))
        wait_for("group-1/step-1024")
        processes[1].kill()
        assert processes[1].wait() == -9
        processes += [member(2, 0), start("resume", 1)]
        assert [one.wait(200) for one in processes] == [0, -9, 0, 0]
    finally:
        for process in processes:
            process.kill()
    for folder in ("1", "2"):
        assert events(tmp_path / folder, "copy") and events(tmp_path / folder, "finish")
        assert corral.evaluate(tmp_path / folder, env="toys:MatchTheCue").mean_return == 4
