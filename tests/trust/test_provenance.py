"""A run knows which code and which simulators it was trained on."""

import hashlib
import json
import sys
from pathlib import Path

import gymnasium
import pytest

import corral
from corral.cli import main

SMALL = {"steps": 16, "num_envs": 1, "backend": "inline", "ppo": {"fragment_steps": 16, "hidden": [4]}}
SOURCE = "import trust_envs\nclass Maze(trust_envs.Coin):\n    walls = {}\n"


@pytest.fixture
def enter(tmp_path, monkeypatch):
    """Goes to a new project, whose `mazes.py` has that many walls."""

    def enter_project(name, walls):
        (tmp_path / name).mkdir()
        (tmp_path / name / "mazes.py").write_text(SOURCE.format(walls))
        monkeypatch.syspath_prepend(tmp_path / name)
        sys.modules.pop("mazes", None)
        return tmp_path / name / "mazes.py"

    yield enter_project
    sys.modules.pop("mazes", None)


def train(out, env="mazes:Maze", **settings):
    return corral.train(corral.Config(env=env, out=out, **(SMALL | settings))).folder


def test_another_projects_file_is_named_and_a_moved_one_is_not(enter, tmp_path, recwarn):
    file = enter("first", walls=1)
    folder = train(tmp_path / "run", backend="process")
    recorded = json.loads((folder / "run.json").read_text())["provenance"]
    assert recorded["mazes"] == {"file": str(file), "sha256": hashlib.sha256(file.read_bytes()).hexdigest()}
    assert recorded["gymnasium"] == {"version": gymnasium.__version__}

    enter("moved", walls=1)
    corral.evaluate(folder, 1, backend="inline")
    assert not [one for one in recwarn if "mazes.py" in str(one.message)]

    enter("second", walls=2)
    with pytest.warns(corral.CorralWarning, match=r"second/mazes\.py differs from .*first/mazes\.py"):
        corral.evaluate(folder, 1, backend="inline")
    with pytest.warns(corral.CorralWarning, match=r"second/mazes\.py differs"):
        corral.resume(folder, backend="inline")


def test_another_version_of_a_simulator_is_named(tmp_path, monkeypatch):
    folder = train(tmp_path / "run", "vector/CartPole-v1")
    monkeypatch.setattr(gymnasium, "__version__", "99.0")
    with pytest.warns(corral.CorralWarning, match=r"gymnasium is version 99\.0, and was 1\."):
        corral.evaluate(folder, 1)


def test_runs_on_different_code_are_not_pooled_as_seeds(enter, tmp_path, capsys):
    folders = []
    for seed, walls in enumerate([1, 1, 2]):
        enter(f"project-{seed}", walls)
        folders.append(train(tmp_path / f"seed-{seed}", seed=seed))
    assert main(["report", *map(str, folders), "--out", str(tmp_path / "page.html")]) == 0
    page = Path(tmp_path / "page.html").read_text()
    assert "seed-0 and seed-1" in page
    assert "seed-0 and 2 more" not in page
