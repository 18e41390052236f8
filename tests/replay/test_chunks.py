"""Replay on disk: what comes back, how much memory that takes, and which files are ever deleted."""

import collections
import json
import shutil
import tempfile
import tracemalloc
import types
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

import corral
from corral.learning.engines import FusedEngine
from corral.learning.replay import Replay, Tables
from corral.runs.chunks import Chunks, check_chunks
from corral.runs.snapshots import write_arrays

pytestmark = pytest.mark.filterwarnings("ignore::corral.CorralWarning")

SAC = {"hidden": (4,), "batch": 4, "warm_up_steps": 10**6, "fragment_steps": 1, "replay_steps": 4}
DQN = {"hidden": (4,), "batch": 8, "warm_up_steps": 16, "prioritised": True, "replay_steps": 10**6}


def empty_replay(slots, envs=2, width=1):
    tables = Tables({"features": ((width,), "f4"), "nothing": ((0,), "f4")}, 1, {})
    return Replay(FusedEngine(1), (1, envs), slots, 1, tables)


def add_step(replay, step, ends):
    """Each env goes from showing `step` to `step + 1`, or to a final observation of -1."""
    ends = np.array(ends).reshape(1, -1, 1)
    shown = np.broadcast_to(np.float32([[step], [step + 1]]), (*ends.shape[:2], 2, 1))
    replay.add(
        types.SimpleNamespace(ended=ends, terminated=ends, valid=np.ones_like(ends)),
        rewards=np.full(ends.shape, step),
        actions=np.zeros((*ends.shape, 1)),
        observed={"features": shown},
        finally_observed={"features": np.full((ends.sum(), 1), -1)},
        notes={},
    )


def contents(replay):
    return {"written": replay.written.copy()} | {name: table.copy() for name, table in replay.tables.items()}


def loaded(folder, entries, slots):
    replay = empty_replay(slots)
    check_chunks(folder, entries)
    Chunks(folder, replay, entries)
    return contents(replay)


@settings(max_examples=12)
@given(
    slots=st.sampled_from([3, 7, 40, 500]),
    piece_slots=st.sampled_from([3, 1000]),
    steps=st.lists(
        st.tuples(st.booleans(), st.booleans(), st.sampled_from(["", "mark", "save", "save"])),
        min_size=40,
        max_size=60,
    ),
)
def test_a_save_and_a_mark_each_bring_back_replay_as_it_was_then(slots, piece_slots, steps):
    replay = empty_replay(slots)
    replay.piece_slots = piece_slots
    marks = collections.deque(maxlen=2)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        chunks = Chunks(folder, replay)
        for step, (*ends, deed) in enumerate(steps):
            add_step(replay, step, ends)
            if deed == "mark":
                marks.append((chunks.mark(step), contents(replay)))
            chunks.protect_marks()
            if deed == "save":
                entries = chunks.write(step)
                chunks.added(folder / "step", entries)
                chunks.drop_unused()
                np.testing.assert_equal(loaded(folder, entries, slots), contents(replay))
                for mark, at_mark in marks:
                    np.testing.assert_equal(loaded(folder, chunks.write(step, until=mark), slots), at_mark)


def test_a_snapshot_names_few_chunks_however_often_the_run_was_saved(tmp_path):
    replay = empty_replay(1000)
    chunks = Chunks(tmp_path, replay)
    for step in range(100):
        add_step(replay, step, [False, False])
        entries = chunks.write(step)
    assert len(entries) < 20
    np.testing.assert_equal(loaded(tmp_path, entries, 1000), contents(replay))


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_writing_and_reading_hold_a_part_of_the_replay_even_of_one_large_chunk(tmp_path, monkeypatch):
    for module in ("learning.replay", "runs.chunks"):
        monkeypatch.setattr(f"corral.{module}.PIECE_BYTES", 200_000)
    replay, again = empty_replay(100_000), empty_replay(100_000)
    chunks = Chunks(tmp_path, replay)
    replay.tables["features"][:, 0] = np.arange(200_000)
    replay.written[:] = 99_999
    size = sum(table.nbytes for table in replay.tables.values())
    assert peak_bytes(lambda: chunks.write(1)) < size / 4

    whole = {"first": np.zeros_like(replay.written), "last": replay.written}
    whole |= {f"table.{name}": table for name, table in replay.tables.items()}
    name = "1-0123abcd.safetensors"
    entries = [{"file": name, "crc32": write_arrays(tmp_path / "replay" / name, whole)}]
    assert peak_bytes(lambda: check_chunks(tmp_path, entries)) < size / 4
    assert peak_bytes(lambda: Chunks(tmp_path, again, entries)) < size / 4
    np.testing.assert_equal(contents(again), contents(replay))


def test_a_snapshot_cannot_name_a_file_outside_the_chunks_folder(tmp_path):
    checksum = write_arrays(tmp_path / "precious.safetensors", {"one": np.ones(1)})
    (tmp_path / "replay").mkdir()
    with pytest.raises(corral.CorralError, match="not the name of a chunk"):
        check_chunks(tmp_path, [{"file": "../precious.safetensors", "crc32": checksum}])


def trained(folder, seed=0):
    config = corral.Config(
        env="toys:Counter",
        algo="sac",
        sac=SAC,
        steps=6,
        epoch_steps=1,
        backend="inline",
        seed=seed,
        out=folder,
    )
    return corral.train(config).folder


def test_saving_a_step_again_keeps_a_file_that_the_user_put_into_its_snapshot(tmp_path):
    config = corral.Config(env="toys:Counter", algo="sac", sac=SAC, steps=1, backend="inline", out=tmp_path)
    with corral.Training(config) as training:
        for _ in training:
            note = training.save(keep=False) / "note.txt"
            note.write_text("good")
            training.save(keep=True)
    assert note.read_text() == "good"


def named(run):
    records = [json.loads(file.read_text()) for file in run.glob("snapshots/**/snapshot.json")]
    return {chunk["file"] for record in records for chunk in record["chunks"]}


def files_in(folder):
    return {path.name for path in folder.iterdir()}


def link_chunks(run, disk):
    shutil.copytree(run / "snapshots/replay", disk, dirs_exist_ok=True)
    shutil.rmtree(run / "snapshots/replay")
    (run / "snapshots/replay").symlink_to(disk)


def test_runs_and_a_copy_that_share_a_linked_folder_delete_only_what_each_wrote(tmp_path):
    run, other, disk = trained(tmp_path / "run"), trained(tmp_path / "other", seed=1), tmp_path / "disk"
    link_chunks(run, disk)
    link_chunks(other, disk)
    copy = shutil.copytree(run, tmp_path / "copy", symlinks=True)
    (disk / "thumbnails").mkdir()
    (disk / "7-0123abcd.safetensors").write_text("the user's")
    before = files_in(disk)

    corral.resume(copy, steps=20)
    assert files_in(disk) == before | named(copy)
    moved = run.rename(tmp_path / "moved")
    corral.resume(moved, steps=20)
    strays = {"thumbnails", "7-0123abcd.safetensors"}
    assert strays | named(moved) | named(other) <= files_in(disk)
    assert files_in(disk) <= strays | named(moved) | named(other) | named(copy)


def test_a_resumed_copy_does_not_depend_on_chunks_that_the_original_may_delete(tmp_path):
    run = trained(tmp_path / "run")
    link_chunks(run, tmp_path / "disk")
    copy = shutil.copytree(run, tmp_path / "copy", symlinks=True)
    corral.resume(copy, steps=7)
    corral.resume(run, steps=20)
    assert corral.resume(copy, snapshot=7, steps=8).step == 8


def test_a_copy_with_a_folder_of_its_own_prunes_it_and_spares_snapshots_set_aside(tmp_path):
    copy = shutil.copytree(trained(tmp_path / "run"), tmp_path / "copy")
    before = named(copy)
    corral.resume(copy, snapshot=5, steps=20)
    assert before & named(copy)
    assert files_in(copy / "snapshots/replay") == named(copy)


def test_a_snapshot_that_was_moved_away_and_linked_keeps_its_chunks(tmp_path):
    run = trained(tmp_path / "run")
    away = shutil.copytree(run / "snapshots/step-6", tmp_path / "away")
    (run / "snapshots/favourite").symlink_to(away)
    corral.resume(run, steps=20)
    check_chunks(run / "snapshots", json.loads((away / "snapshot.json").read_text())["chunks"])


def test_a_snapshot_that_is_copied_while_its_run_goes_on_keeps_its_chunks(tmp_path):
    run = trained(tmp_path / "run")
    with corral.Training.resume(run, steps=30, log_steps=1) as training:
        for now in training:
            if now.step == 10:
                shutil.copytree(training.save(keep=False), run / "snapshots/mine/favourite")
    assert (run / "snapshots/mine/favourite/snapshot.json").exists()
    assert files_in(run / "snapshots/replay") == named(run)


def test_what_a_kill_left_of_this_runs_chunks_is_deleted_on_resuming(tmp_path):
    run = trained(tmp_path / "run")
    stem = min(named(run)).rpartition("-")[0]
    for name in (f"{stem}-00.safetensors", f".{stem}-01.safetensors.123.partial"):
        (run / "snapshots/replay" / name).touch()
    corral.resume(run, steps=8)
    assert files_in(run / "snapshots/replay") == named(run)


def test_priorities_are_saved_by_what_is_held_and_resume_into_a_larger_ring(tmp_path):
    def state_after_stopping(steps):
        folder = tmp_path / str(steps)
        config = corral.Config(
            env="CartPole-v1", algo="dqn", dqn=DQN, log_steps=32, steps=steps, backend="inline", out=folder
        )
        with corral.Training(config) as training:
            for progress in training:
                if progress.step >= 64:
                    break
        return folder / "snapshots/step-64/state.safetensors"

    short, long = state_after_stopping(64), state_after_stopping(10**6)
    assert long.stat().st_size < short.stat().st_size + 1000
    saved = safetensors.numpy.load_file(short)["learner/env.priorities"]
    assert np.count_nonzero(saved) == 64
    corral.resume(tmp_path / "64", steps=256)
    later = safetensors.numpy.load_file(tmp_path / "64/snapshots/step-256/state.safetensors")
    assert np.count_nonzero(later["learner/env.priorities"]) == 256
