"""The wide benchmark's rows still fit the interface that they time."""

import importlib
import inspect
import json
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture
def wide(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    before = set(sys.modules)
    yield importlib.import_module("wide")
    for name in {file.stem for file in BENCHMARKS.glob("*.py")} - before:
        sys.modules.pop(name, None)


def test_every_contender_takes_its_arguments_and_every_run_has_valid_settings(wide):
    chosen = wide.make_parser().parse_args(["--rltools", "python", "--sample-factory", "python"])
    for row in wide.all_rows(chosen).values():
        for one in (row.corral, *(variant for variants in row.others.values() for variant in variants)):
            inspect.signature(one.function).bind(print, **one.arguments)
            if one.function is wide.training.corral_training:
                wide.training.corral_config(**one.arguments)


def test_the_worst_ratio_comes_first_and_results_are_kept(wide, monkeypatch, capsys, tmp_path):
    rows = wide.stepping_rows()
    quick = rows["step-vector"].others[wide.LIMIT][0]
    slow = wide.Contender(quick.function, {"env": "CartPole-v1", "count": 1, "kind": "SyncVectorEnv"})
    made_up = {
        "ahead": wide.Row("", quick, {"Peer": [slow], "Absent": []}),
        "behind": wide.Row("", slow, {"Peer": [quick]}),
    }
    monkeypatch.setattr(wide, "all_rows", lambda _: made_up)
    out = tmp_path / "results"
    monkeypatch.setattr(sys, "argv", ["wide.py", "--rounds", "1", "--window", "0.05", "--out", str(out)])
    with pytest.raises(SystemExit, match="False"):
        wide.main()
    first, second = capsys.readouterr().out.splitlines()[2:4]
    assert first.startswith("| behind |")
    assert second.endswith("| Absent: not installed |")
    assert [json.loads(line)["row"] for line in out.read_text().splitlines()] == ["ahead", "behind"]


@pytest.mark.heavy
def test_every_row_runs(wide):
    for name, row in wide.all_rows(wide.make_parser().parse_args([])).items():
        assert "failure" not in wide.measure(name, row, rounds=1, window_s=0)
