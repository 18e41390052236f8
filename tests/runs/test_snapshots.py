"""Which snapshots a run keeps, and what happens when they are damaged or the disk is full."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import corral
from corral.runs.folder import RunFolder

SAC = {"hidden": (4,), "batch": 4, "warm_up_steps": 0, "fragment_steps": 1, "replay_steps": 4}


def trained(folder, **settings):
    """11 epochs of one step each, so that snapshot N ends epoch N - 1."""
    tiny = {
        "env": "Pendulum-v1",
        "algo": "sac",
        "steps": 11,
        "epoch_steps": 1,
        "max_episode_steps": 3,
        "sac": SAC,
    }
    return corral.train(
        corral.Config(out=folder, **{**tiny, "backend": "inline", "log_steps": 1, **settings})
    ).folder


def kept(folder):
    return [int(path.name[5:]) for path in RunFolder.open(folder).snapshots.listed()]


@pytest.mark.parametrize(
    ("mode", "gap", "expected"),
    [
        ("all", 1, list(range(1, 12))),
        ("last", 1, [10, 11]),
        ("gap", 4, [1, 5, 9, 11]),
        ("gap_overwrite", 4, [9, 11]),
        ("gap_and_last", 4, [1, 5, 9, 10, 11]),
        ("none", 1, []),
    ],
)
def test_each_mode_keeps_what_it_should(mode, gap, expected, tmp_path):
    folder = trained(tmp_path, snapshot_mode=mode, snapshot_gap=gap)
    assert kept(folder) == expected
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    best = max(rows, key=lambda row: row.get("return_mean", -np.inf))["step"]
    assert [path.name for path in folder.glob("snapshots/best-*")] == [f"best-{best}"] * bool(expected)
    if expected:
        assert corral.evaluate(folder, 1).step == 11
        assert corral.evaluate(folder, 1, snapshot="best").step == best


def test_an_early_snapshot_acts_as_the_policy_did_then(tmp_path):
    settings = {
        "env": "toys:HitTheMark",
        "sac": {**SAC, "normalise_observations": True},
        "snapshot_mode": "all",
    }
    short, long = trained(tmp_path / "short", steps=4, **settings), trained(tmp_path / "long", **settings)
    then, early, late = corral.load(short), corral.load(long, snapshot=4), corral.load(long)
    assert then([1000.5]) == early([1000.5]) != late([1000.5])


def test_chunks_of_replay_are_shared_and_dropped_once_overwritten(tmp_path):
    folder = trained(tmp_path, steps=40)
    records = [json.loads(file.read_text()) for file in sorted(folder.glob("snapshots/*/snapshot.json"))]
    named = [{chunk["file"] for chunk in record["chunks"]} for record in records]
    assert named[-1] & named[-2]
    assert set.union(*named) == {file.name for file in folder.glob("snapshots/replay/*")}
    assert len(named[-1]) <= 5


def flip_a_byte(file):
    data = bytearray(file.read_bytes())
    data[-40] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize("victim", ["step-11/state.safetensors", "step-11/snapshot.json", "replay/11-*"])
@pytest.mark.parametrize("damage", [flip_a_byte, Path.unlink, lambda file: file.write_bytes(b"")])
def test_a_damaged_snapshot_is_named_and_the_one_before_is_used(victim, damage, tmp_path):
    folder = trained(tmp_path)
    expected = RunFolder.open(folder).snapshots.open().groups["learner"]
    damage(*folder.glob(f"snapshots/{victim}"))
    with pytest.warns(corral.CorralWarning, match=rf"{victim}.*Using step-10"):
        corral.resume(folder)
    np.testing.assert_equal(
        RunFolder.open(folder).snapshots.open(with_chunks=True).groups["learner"], expected
    )


def test_with_no_sound_snapshot_there_is_no_fresh_start(cli, tmp_path):
    folder = trained(tmp_path / "run")
    for file in folder.glob("snapshots/*/state.safetensors"):
        flip_a_byte(file)
    before = (folder / "metrics.jsonl").read_text()
    assert "no usable snapshot" in cli("resume", "run", status=1).stderr
    assert (folder / "metrics.jsonl").read_text() == before


def test_a_write_that_fails_stops_the_run_and_spares_earlier_snapshots(tmp_path):
    """A limit on file sizes makes writes fail part way, as a full disk does, and needs no privileges."""
    source = """
import resource, corral
def fill_disk(run):
    if run.step == 4096:
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
corral.train(corral.Config(env="CartPole-v1", epoch_steps=1, out="run"), fill_disk)
"""
    error = subprocess.run(
        [sys.executable, "-c", source], cwd=tmp_path, capture_output=True, text=True
    ).stderr
    assert "SnapshotError: Cannot write" in error
    assert kept(tmp_path / "run") == [0, 2048]
    assert list(tmp_path.rglob("*.partial")) == []
    assert corral.evaluate(tmp_path / "run", 1).step == 2048


def test_no_file_of_a_run_is_a_pickle(tmp_path):
    files = [file for file in trained(tmp_path).rglob("*") if file.is_file() and file.stat().st_size]
    assert {file.suffix for file in files} == {".json", ".jsonl", ".toml", ".safetensors", ".corral"}
    for file in files:
        if file.suffix == ".safetensors":
            assert all(array.dtype != object for array in safetensors.numpy.load_file(file).values())
        elif file.suffix == ".json":
            assert json.loads(file.read_text())["format"] == 3


def test_evaluation_during_training_is_logged_and_changes_nothing(tmp_path):
    plain, watched = (trained(tmp_path / str(every), population=2, eval_steps=every) for every in (None, 5))
    np.testing.assert_equal(
        *(RunFolder.open(one).snapshots.open().groups["learner"] for one in (plain, watched))
    )
    rows = [json.loads(line) for line in (watched / "metrics.jsonl").read_text().splitlines()]
    evaluated = {
        (row["step"], row["member"]): row["eval_return_mean"] for row in rows if "eval_return_mean" in row
    }
    assert list(evaluated) == [(5, 0), (5, 1), (10, 0), (10, 1)]
    # `evaluate` plays fresh episodes, and not those by which a user may have picked the snapshot.
    assert evaluated[10, 1] != corral.evaluate(watched, member=1, snapshot=10).mean_return


def test_a_newer_format_is_refused(tmp_path):
    (trained(tmp_path) / "run.json").write_text('{"format": 99}')
    with pytest.raises(corral.SnapshotError, match="Upgrade Corral"):
        corral.load(tmp_path)
