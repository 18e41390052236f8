"""Statistics over seeds, in the display, `corral eval` and the report."""

import csv
import io
import json
import re
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from result_envs import Informative
from toys import HitTheMark

import corral
from corral.cli import main
from corral.reporting import statistics
from corral.reporting.charts import line_chart, path_chart

QUICK = {"backend": "inline", "threads": 1, "num_envs": 2, "ppo": {"fragment_steps": 8}, "log_steps": 16}
FORMULA = "=1+<b>2"


def test_the_statistics_have_their_known_values():
    assert statistics.interquartile_mean([100, 1, 2, 3, 4, 5, 6, -100]).value == 3.5
    assert statistics.interquartile_mean([1, 2, 9]).value == 4
    assert statistics.mean([0, 1]) == pytest.approx((0.5, 0.5 - 12.706 / 2, 0.5 + 12.706 / 2), abs=1e-3)
    assert statistics.mean([0.1] * 7) == (0.1, 0.1, 0.1)


@settings(max_examples=30)
@given(st.lists(st.floats(-1e300, 1e300), min_size=2, max_size=9))
def test_any_numbers_can_be_summed_up_and_drawn(values):
    values = np.array(values)
    for value, low, high in (statistics.mean(values), statistics.interquartile_mean(values)):
        assert values.min() <= value <= values.max() and -np.inf < low <= value <= high < np.inf
    curve = (np.arange(len(values), dtype=float), values)
    drawn = f"{line_chart({'run': [curve]})}{path_chart([curve], curve)}"
    assert "nan" not in drawn and "inf" not in drawn


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Five seeds in two runs, another setting under a name that looks like a formula, and two runs of PBT."""
    root = tmp_path_factory.mktemp("runs")
    own = {
        "three": {"population": 3},
        "two": {"population": 2, "seed": 1},
        FORMULA: {"population": 2, "ppo": {"fragment_steps": 8, "clip": 0.1}},
        "pbt-0": {"population": 2, "pbt": True, "pbt_steps": 32},
        "pbt-1": {"population": 2, "pbt": True, "pbt_steps": 32, "seed": 1},
    }
    for name, changes in own.items():
        evaluation = {"eval_steps": 16, "eval_episodes": 2}
        corral.train(
            corral.Config(env=HitTheMark, steps=32, out=root / name, **evaluation, **QUICK | changes)
        )
    return root


@pytest.fixture
def command(runs, monkeypatch, capsys):
    monkeypatch.chdir(runs)

    def run(*words):
        assert main([*map(str, words)]) == 0
        return capsys.readouterr().out

    return run


def test_eval_pools_seeds_and_sets_other_settings_beside_them(command, runs):
    found = json.loads(command("eval", "three", FORMULA, "two", "./two", "--member", "all", "--json"))
    pooled, other = (one for one in found["results"] if one["measure"] == "eval_return_mean")
    members = [("three", 0), ("three", 1), ("three", 2), ("two", 0), ("two", 1)]
    alone = [corral.evaluate(runs / name, member=member).mean_return for name, member in members]
    assert [score["value"] for score in pooled["scores"]] == pytest.approx(alone)
    assert (pooled["runs"], pooled["samples"], pooled["samples_are_seeds"]) == (["three", "two"], 5, True)
    assert pooled["mean"]["value"] == pytest.approx(np.mean(alone))
    assert pooled["interquartile_mean"]["value"] == pytest.approx(np.mean(sorted(alone)[1:4]))
    assert pooled["mean"]["interval"][0] < np.mean(alone) < pooled["mean"]["interval"][1]
    assert (pooled["settings"]["ppo.clip"], other["settings"]["ppo.clip"], other["samples"]) == (0.2, 0.1, 2)
    assert len(found["evaluations"]) == 7


def test_runs_in_folders_that_are_numbers_are_named_with_the_folder_above(command, runs, tmp_path):
    for seed, name in enumerate(("three", "two")):
        shutil.copytree(runs / name, tmp_path / "ppo" / str(seed))
    command("report", tmp_path / "ppo/0", tmp_path / "ppo/1", "--out", tmp_path / "both.csv")
    assert next(csv.DictReader((tmp_path / "both.csv").open()))["run"] == "ppo/0 and ppo/1"


def test_members_that_were_picked_or_copied_are_never_called_seeds(command):
    def returns_of(*words):
        return json.loads(command("eval", *words, "--episodes", 1, "--json"))["results"][0]

    alone = returns_of("pbt-0", "--member", "all")
    assert (alone["mean"], len(alone["scores"]), alone["chosen"]["run"]) == (None, 2, "pbt-0")
    for both in (returns_of("pbt-0", "pbt-1", "--member", "all"), returns_of("three", "two")):
        assert (both["samples"], both["samples_are_seeds"]) == (2, False)
    assert "chosen as the best of 3" in command("eval", "three", "--episodes", 1)
    assert "get no interval" in command("eval", "two", "--member", "all", "--episodes", 1)


def test_a_copy_of_a_run_is_no_further_seed(command, runs, tmp_path):
    shutil.copytree(runs / "two", tmp_path / "copy")
    found = json.loads(
        command("eval", "two", tmp_path / "copy", "--member", "all", "--episodes", 1, "--json")
    )
    assert {result["samples"] for result in found["results"]} == {2}


def test_a_member_that_the_users_loop_treats_differently_is_no_seed(command, tmp_path):
    with corral.Training(
        corral.Config(env=Informative, steps=16, population=2, out=tmp_path, **QUICK)
    ) as training:
        assert training.run.members_are_seeds
        training.set(clip=0.1, member=1)
        assert not next(iter(training)).members_are_seeds
    assert json.loads(command("eval", tmp_path, "--member", "all", "--json"))["results"][0]["mean"] is None


def test_the_report_and_its_csv_have_the_last_evaluation_and_text_stays_text(command, runs):
    rows = [json.loads(line) for line in (runs / FORMULA / "metrics.jsonl").open()][-2:]
    expected = np.mean([row["eval_return_mean"] for row in rows])
    command("report", FORMULA, "three", "two", "pbt-0", "--out", "all.csv")
    for text in (command("eval", FORMULA, "--member", "all", "--csv"), (runs / "all.csv").read_text()):
        first = next(csv.DictReader(io.StringIO(text)))
        assert (first["run"], first["measure"], first["statistic"]) == (
            f"'{FORMULA}",
            "eval_return_mean",
            "mean",
        )
    assert float(first["value"]) == pytest.approx(expected)

    command("report", FORMULA, "three", "two", "pbt-0", "--out", "all.html")
    page = (runs / "all.html").read_text()
    for words in ("5 seeds", "three and two", "ppo.clip", "class='band'", "seconds of training", "Chosen"):
        assert words in page
    assert page.index("<h2>Evaluation") < page.index("<h2>Training") and "<b>" not in page


def with_log(run, copy, rows, events=()):
    """A copy of a run in which these rows were logged, a second apart unless they say otherwise."""
    shutil.copytree(run, copy)
    start = json.loads((run / "events.jsonl").read_text().splitlines()[0]) | {"time": 0}
    logs = {"metrics": rows, "events": [start, *events]}
    for name, records in logs.items():
        lines = (json.dumps({"time": one["step"]} | one) + "\n" for one in records)
        (copy / f"{name}.jsonl").write_text("".join(lines))
    return copy


def test_the_mean_of_seeds_ends_where_one_diverges(command, runs, tmp_path):
    rows = [{"step": step, "member": m, "return_mean": 5 + m} for step in (1, 2, 3, 4) for m in (0, 1, 2)]
    run = with_log(runs / "three", tmp_path / "run", rows, [{"event": "diverged", "step": 3, "member": 2}])
    command("report", run)
    page = (run / "report.html").read_text()
    corners = [point.split(",") for point in re.findall("class='band' points='(.*?)'", page)[0].split()]
    assert (len({x for x, _ in corners}), len({y for _, y in corners})) == (2, 2)
    assert "2 seeds (1 without a score)" in page and "1 diverged" in page and "<th>Mean" not in page


def test_under_pbt_the_chosen_score_is_that_of_the_chosen_weights(command, runs, tmp_path):
    """Member 1 took member 0's weights after the only evaluation. Member 0 diverged later, with a high return."""
    rows = [{"step": 1, "member": m, "eval_return_mean": earned} for m, earned in enumerate([7, -7])]
    rows += [{"step": 2, "member": m, "return_mean": earned} for m, earned in enumerate([9, 8])]
    copy = {"event": "copy", "step": 1, "member": 1, "donor": 0, "donor_group": 0, "donor_step": 1}
    events = [copy, {"event": "diverged", "step": 2, "member": 0}]
    command("report", with_log(runs / "pbt-0", tmp_path / "run", rows, events), "--out", tmp_path / "a.json")
    chosen = [one["chosen"] for one in json.loads((tmp_path / "a.json").read_text())["results"]]
    assert [(one["step"], one["member"], one["value"]) for one in chosen] == [(1, 0, 7), (2, 1, 8)]


def test_pooled_runs_keep_their_own_steps_and_speed_counts_slow_rows_in_full(command, runs, tmp_path):
    rows = [
        {"step": 8, "member": 0, "time": 1, "steps_per_s": 910},
        {"step": 16, "member": 0, "time": 10, "steps_per_s": 10, "return_mean": 1},
    ]
    stopped = with_log(runs / "two", tmp_path / "stopped", rows)
    command("report", "three", stopped, "--out", tmp_path / "both.csv")
    lines = csv.DictReader((tmp_path / "both.csv").open())
    members = [line for line in lines if line["measure"] == "return_mean" and line["member"]]
    assert [line["step"] for line in members] == ["32", "32", "32", "16"]
    command("report", stopped)
    assert "<td>16 of 32</td><td>0:00:10</td><td>100</td>" in (stopped / "report.html").read_text()


def test_the_time_axis_leaves_out_the_pause_before_a_resume(command, tmp_path):
    corral.train(corral.Config(env=Informative, steps=32, out=tmp_path, **QUICK))
    for name in ("metrics.jsonl", "events.jsonl"):  # As if that had been a day ago.
        records = [json.loads(line) for line in (tmp_path / name).open()]
        (tmp_path / name).write_text(
            "".join(json.dumps(one | {"time": one["time"] - 86400}) + "\n" for one in records)
        )
    command("resume", tmp_path, "--steps", 48)
    command("report", tmp_path)
    assert "hours of training" not in (tmp_path / "report.html").read_text()


def test_the_display_gives_the_mean_of_seeds_and_what_ranks_them(command, tmp_path):
    words = "--population 4 --rank-by speed --steps 15 --num-envs 2 --ppo.fragment-steps 8 --backend inline"
    words += " --eval-steps 16 --eval-episodes 2"
    shown = command("train", "result_envs:Informative", *words.split(), "--out", tmp_path)
    for line in (
        "Recent speed: mean 4 [4, 4], interquartile mean 4 [4, 4], over 4 seeds",
        "Evaluation speed at step 16: mean 4 [4, 4]",
        "100% 16 steps |",
        "chosen",
        "--member all",
    ):
        assert line in shown
