"""The report reads only regular files inside a run, and writes through no link."""

import base64
import json
import os
import shutil

import pytest
from stored_envs import small

import corral
from corral.cli import main
from corral.pool.incident import Incident

PRIVATE = "for the reader alone"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return corral.train(small(tmp_path_factory.mktemp("run"))).folder


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


@pytest.fixture
def home(tmp_path):
    """The reader's own folder, with a video and an incident."""
    folder = tmp_path / "home"
    folder.mkdir()
    (folder / "step-1.mp4").write_text(PRIVATE)
    Incident(worker=0, env=0, phase="step", cause="exception", summary=PRIVATE).save(folder / "0001.json")
    return folder


def shown(run, incident="incidents/0001.json"):
    """Whether the page has the video, and whether it has the incident."""
    events = [
        {"event": "video", "member": 0, "earned": 1.0},
        {"event": "incident", "summary": "", "file": incident},
    ]
    with (run / "events.jsonl").open("a") as log:
        log.writelines(json.dumps({"step": 1, "time": 0} | event) + "\n" for event in events)
    assert main(["report", str(run)]) == 0
    page = (run / "report.html").read_text()
    return base64.b64encode(PRIVATE.encode()).decode() in page, PRIVATE in page


@pytest.mark.parametrize("way", ["copied", "linked folder", "linked file", "pipe"])
def test_only_a_runs_own_videos_and_incidents_are_shown(run, home, way):
    for folder, name in ((run / "videos", "step-1.mp4"), (run / "incidents", "0001.json")):
        if way == "linked folder":
            folder.symlink_to(home)
            continue
        folder.mkdir()
        place = {"copied": shutil.copy, "linked file": os.symlink, "pipe": lambda _, file: os.mkfifo(file)}
        place[way](home / name, folder / name)
    assert shown(run) == (way == "copied",) * 2


def test_an_event_cannot_name_a_file_outside_the_run(run, home):
    for name in ("../home/0001.json", str(home / "0001.json"), "\0"):
        assert shown(run, name) == (False, False)


@pytest.mark.parametrize("name", ["config.toml", "run.json", "metrics.jsonl", "events.jsonl"])
def test_linked_settings_and_logs_are_refused(run, home, name, capsys):
    (run / name).symlink_to((run / name).rename(home / name))
    assert main(["report", str(run)]) != 0
    assert f"{name}: it is behind a link" in capsys.readouterr().err


def test_the_page_takes_the_place_of_a_link_and_the_run_may_be_behind_one(run, home, tmp_path):
    (run / "report.html").symlink_to(home / "step-1.mp4")
    (run / f".report.html.{os.getpid()}.partial").symlink_to(home / "step-1.mp4")
    (tmp_path / "latest").symlink_to(run)
    assert main(["report", str(tmp_path / "latest")]) == 0
    assert (home / "step-1.mp4").read_text() == PRIVATE
    assert "Corral report" in (run / "report.html").read_text()
