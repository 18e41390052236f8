"""The best snapshot, and what a run keeps when it is stopped, rewound or read while it goes on."""

import itertools
import json
import os
import shutil
import signal
import threading

import numpy as np
import pytest
from stored_envs import Recorder, small, steps_saved

import corral


class Wages(Recorder):
    """Pays the next of `BY_UPDATE` in each update of 8 steps."""

    BY_UPDATE = ()

    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.steps = 0

    def step(self, action):
        self.wage = self.BY_UPDATE[min(self.steps // 8, len(self.BY_UPDATE) - 1)]
        self.steps += 1
        return super().step(action)

    def get_training_state(self):
        return self.steps

    def set_training_state(self, steps):
        self.steps = steps


def rows(file):
    return [json.loads(line) for line in file.read_text().splitlines() if line.startswith("{")]


def best_step(folder):
    (best,) = folder.glob("snapshots/best-*")
    return int(best.name.removeprefix("best-"))


def test_every_row_competes_for_the_best_snapshot_which_resumes_exactly(tmp_path, monkeypatch):
    """Each update has 32 episodes, so a row's score is that update's own. A rare large wage hides the slow fall."""

    class Lottery(Wages):
        def step(self, action):
            observation, wage, *others = super().step(action)
            return observation, wage + 100 * (self.steps % 8 == 0), *others

    monkeypatch.setattr(Wages, "BY_UPDATE", (1, 2, 5, 4, 3, 2))
    sac = {"hidden": (4,), "batch": 4, "warm_up_steps": 0, "updates_per_step": 0.01, "fragment_steps": 8}
    settings = {"algo": "sac", "sac": sac | {"replay_steps": 384}, "env": Lottery, "num_envs": 16, "ppo": {}}
    corral.train(small(tmp_path / "long", **settings, steps=6 * 128))
    assert best_step(tmp_path / "long") == 3 * 128
    value = corral.load(tmp_path / "long", snapshot="last").value([0.5, 0.5])

    corral.resume(tmp_path / "long", snapshot="best", env=Lottery)

    assert corral.load(tmp_path / "long", snapshot="last").value([0.5, 0.5]) == value


@pytest.mark.parametrize("settings", [{}, {"eval_steps": 16, "best_by": "eval_return_mean"}], ids=str)
def test_the_later_of_equal_rows_is_the_best(settings, tmp_path):
    corral.train(small(tmp_path, **settings))

    assert best_step(tmp_path) == 64


def test_rewinding_sets_everything_later_aside_and_starts_the_contest_again(tmp_path, monkeypatch):
    monkeypatch.setattr(Wages, "BY_UPDATE", (1, 2, 3, 4))
    corral.train(small(tmp_path, env=Wages, epoch_steps=16, snapshot_mode="all"))
    (tmp_path / "videos").mkdir()
    (tmp_path / "videos/step-48.mp4").write_text("film")
    with (tmp_path / "metrics.jsonl").open("a") as log:
        log.write("a note by hand\n")
    before = rows(tmp_path / "metrics.jsonl")
    monkeypatch.setattr(Wages, "BY_UPDATE", (-9,))

    corral.resume(tmp_path, snapshot=32, env=Wages)

    (aside,) = tmp_path.glob("snapshots/abandoned-*")
    assert rows(tmp_path / "metrics.jsonl")[:2] + rows(aside / "metrics.jsonl") == before
    assert "a note by hand" in (tmp_path / "metrics.jsonl").read_text()
    assert [event["event"] for event in rows(aside / "events.jsonl")] == ["finish"]
    assert (aside / "videos/step-48.mp4").read_text() == "film"
    assert (aside / "best-64").exists() and best_step(tmp_path) == 32


def test_pruning_leaves_what_others_put_in_or_took_from_the_folder(tmp_path):
    with corral.Training(small(tmp_path, steps=128, epoch_steps=16)) as training:
        for run in training:
            if run.step == 32:
                (tmp_path / "snapshots/step-16/policy.onnx").write_text("mine")
                (tmp_path / "snapshots/.notes.partial").mkdir()
                shutil.rmtree(tmp_path / "snapshots/step-0")
    corral.resume(tmp_path, steps=144)

    assert steps_saved(tmp_path) == [128, 144]
    assert (tmp_path / "snapshots/left-in-step-16/policy.onnx").read_text() == "mine"
    assert (tmp_path / "snapshots/.notes.partial").exists()


@pytest.mark.filterwarnings("error::corral.CorralWarning")
def test_snapshots_can_be_read_while_a_run_replaces_them(tmp_path):
    failures, reads, is_over = [], itertools.count(), threading.Event()

    def read():
        for snapshot in itertools.takewhile(
            lambda _: not is_over.is_set(), itertools.cycle(["best", "first", None])
        ):
            try:
                corral.load(tmp_path, snapshot=snapshot)
                next(reads)
            except Exception as error:
                failures.append(error)

    reader = threading.Thread(target=read)
    with corral.Training(small(tmp_path, steps=800, epoch_steps=16)) as training:
        for run in training:
            if run.step == 48:
                reader.start()
    is_over.set()
    reader.join()

    assert next(reads) > 3 and not failures


class Signalling(Recorder):
    """Sends a signal at the `COUNTDOWN`th step outside training, or the `COUNTDOWN`th frame."""

    COUNTDOWN = {"step": -1, "render": -1}

    def __init__(self, held_out=False, render_mode=None):
        super().__init__()
        self.held_out = held_out

    def step(self, action):
        if self.held_out:
            self.count("step")
        observation, _, *others = super().step(action)
        return observation, float(action[0]), *others

    def render(self):
        self.count("render")
        return np.zeros((16, 16, 3), np.uint8)

    def count(self, what):
        self.COUNTDOWN[what] -= 1
        if self.COUNTDOWN[what] == 0:
            os.kill(os.getpid(), signal.SIGTERM)


@pytest.mark.parametrize(
    "where", [{"step": 10}, {"render": 2}, {"step": 30}], ids=["evaluation", "video", "the last"]
)
def test_a_resumed_run_makes_up_the_row_that_a_signal_cost(where, tmp_path, monkeypatch):
    def count(training, run):
        training.state["rows"] = training.state.get("rows", 0) + 1
        training.set(learning_rate=0.01 * training.state["rows"])

    def outcome(folder):
        timed = ("time", "steps_per_s", "simulation_share", "learning_share")
        logged = [
            {key: row[key] for key in row if key not in timed} for row in rows(folder / "metrics.jsonl")
        ]
        events = [(event["event"], event["step"]) for event in rows(folder / "events.jsonl")]
        videos = [event for event in events if event[0] not in ("stop", "resume")]
        return (
            logged,
            videos,
            steps_saved(folder)[-1],
            best_step(folder),
            corral.load(folder).value([0.0, 0.0]),
        )

    code = {"env": Signalling, "callbacks": [count]}
    evaluated = {"eval_steps": 16, "eval_episodes": 1, "eval_env_kwargs": {"held_out": True}}
    settings = (
        code | evaluated | {"best_by": "eval_return_mean", "population": 2, "pbt": True, "pbt_steps": 32}
    )
    settings |= {"video_steps": 32} if "render" in where else {}
    corral.train(small(tmp_path / "whole", **settings))
    monkeypatch.setattr(Signalling, "COUNTDOWN", Signalling.COUNTDOWN | where)
    with pytest.raises(KeyboardInterrupt):
        corral.train(small(tmp_path / "broken", **settings))

    corral.resume(tmp_path / "broken", **code)

    assert outcome(tmp_path / "broken") == outcome(tmp_path / "whole")
