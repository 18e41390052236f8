"""A study is a folder of runs: its table of tasks by methods, its aggregates, and its files."""

import csv
import functools
import io
import json
import re
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
from needs import need_module
from stored_envs import Recorder, small

import corral
from corral.cli import main
from corral.host.envs import build
from corral.reporting import aggregates

ODD = "=<b>$\\input{x}_%&#^~\"',\nx"
WAGES = {"low": [1, 2, 3], "high": [10, 30, 50]}
"""Of each task's seeds. An episode earns four of them, and with the wrapper twice that."""


def doubled(env):
    import gymnasium

    return gymnasium.wrappers.TransformReward(env, lambda reward: 2 * reward)


def paid(env_index, task="low", note=""):
    """Each member has one env, so that it is a seed with a known score."""
    return Recorder(wage=WAGES[task][env_index % 3])


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Two tasks by two methods. The tasks differ in their steps, which makes no other method."""
    root = tmp_path_factory.mktemp("study")
    for task, steps in (("low", 16), ("high", 32)):
        for method, wrappers in (("plain", []), ("twice", [doubled])):
            own = {
                "env_kwargs": {"task": task, "note": ODD * (task == "low")},
                "wrappers": wrappers,
                "steps": steps,
            }
            corral.train(small(root / task / method, env=paid, population=3, num_envs=1, **own))
    return root


def table_in(text):
    return {row["task"]: row for row in csv.DictReader(io.StringIO(text))}


def test_the_table_has_each_task_by_each_method_and_their_aggregates(study, tmp_path):
    need_module("scipy")
    from scipy import stats

    assert main(["report", str(study), "--out", str(tmp_path / "table.csv")]) == 0
    table = table_in((tmp_path / "table.csv").read_text())
    high, low, mean, trimmed = table.values()
    twice = "ppo, wrappers=['test_studies:doubled']"
    assert high["task"] == "test_studies:paid, note=, task=high"
    assert [float(row[method]) for row in (high, low) for method in ("ppo", twice)] == [120, 240, 8, 16]
    assert (high["ppo seeds"], high["ppo steps"], low["ppo steps"]) == ("3", "32", "16")

    scaled = [(np.array(WAGES["high"]) - 10) / 90, (np.array(WAGES["low"]) - 1) / 5]
    # Welch's interval for a difference is one for a sum, if the second sample is negated.
    ends = stats.ttest_ind(scaled[0], -scaled[1], equal_var=False).confidence_interval()
    found = [float(mean[f"ppo{part}"]) for part in ("", " low", " high")]
    assert found == pytest.approx([np.mean(scaled), ends.low / 2, ends.high / 2], abs=1e-4)
    assert float(trimmed["ppo"]) == pytest.approx(stats.trim_mean(np.ravel(scaled), 0.25))


def test_with_many_seeds_the_interval_is_that_of_a_stratified_bootstrap():
    need_module("scipy")
    from scipy import stats

    generator = np.random.default_rng(0)
    scores = [
        generator.normal(centre, spread, 200) for centre, spread in ((0.3, 0.1), (0.5, 0.3), (0.6, 0.2))
    ]

    def pooled(*samples, axis):
        return stats.trim_mean(np.concatenate(samples, axis), 0.25, axis)

    ends = stats.bootstrap(
        scores, pooled, n_resamples=2000, method="percentile", rng=generator
    ).confidence_interval
    _, low, high = aggregates.interquartile_mean(scores, [0, 0, 0])
    assert (low, high) == pytest.approx(ends, abs=0.05 * (high - low))


@pytest.mark.parametrize("statistic", [aggregates.mean, aggregates.interquartile_mean])
def test_the_interval_holds_with_few_and_unequal_seeds(statistic):
    generator = np.random.default_rng(1)
    tasks = [(0.3, 0.1, 3), (0.5, 0.2, 3), (0.7, 0.1, 5)]
    truth = statistic([generator.normal(centre, spread, 10**5) for centre, spread, _ in tasks], [0]).value
    estimates = [statistic([generator.normal(*task) for task in tasks], [0]) for _ in range(1000)]
    assert 0.93 <= np.mean([low <= truth <= high for _, low, high in estimates]) <= 0.99


def test_eval_scores_every_seed_of_a_study(study, tmp_path, capsys):
    assert main(["eval", str(study), "--episodes", "2", "--out", str(tmp_path / "scores.json")]) == 0
    assert re.search(r"task=high +120\.0 \[.*\] +240\.0 \[.*\nMean over tasks", capsys.readouterr().out, re.S)
    (table,) = json.loads((tmp_path / "scores.json").read_text())["tables"]
    assert (table["measure"], table["cells"][0]["scores"]) == ("eval_return_mean", [40, 120, 200])
    assert len(table["aggregates"]) == 4
    with pytest.raises(corral.ConfigError, match="video records one member"):
        corral.evaluate(study, video=tmp_path / "film.gif")


def test_envs_of_one_name_are_scored_each_on_its_own(tmp_path):
    low, high = (functools.partial(Recorder, wage=wage) for wage in (1, 10))
    for name, env in (("a", low), ("b", high)):
        corral.train(small(tmp_path / name, env=env, steps=16))
    for env in (Recorder, low, {"Recorder": low}, {"Recorder (2)": high}):
        with pytest.raises(corral.ConfigError, match=r"env=\{'Recorder': ..., 'Recorder \(2\)': ...\}"):
            corral.evaluate(tmp_path, 1, env=env)
    scored = corral.evaluate(tmp_path, 1, env={"Recorder": low, "Recorder (2)": high})
    assert [one.mean_return for one in scored] == [4, 40]


def test_an_id_is_one_task_whether_or_not_its_package_was_imported_before(tmp_path, monkeypatch):
    """As with dm_control, the first run imports a package that registers a closure."""
    (tmp_path / "registers_late.py").write_text(
        "import gymnasium, stored_envs\ngymnasium.register('Late/Paid-v0', lambda: stored_envs.Recorder())"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(build._REGISTRARS, "Late/", ("registers_late", "late"))
    for memory in ("none", "gru"):
        corral.train(small(tmp_path / "study" / memory, env="Late/Paid-v0", memory=memory, steps=16))
    table = corral.report(tmp_path / "study", out=tmp_path / "table.csv").path.read_text()
    assert [row["task"] for row in csv.DictReader(io.StringIO(table))] == ["Late/Paid-v0"]


@pytest.mark.filterwarnings("ignore:The run ended")
def test_a_preset_names_its_method_though_nothing_rivals_it(tmp_path):
    corral.train(small(tmp_path / "run", algo="sac", preset="fast", ppo={}, steps=1))
    assert {*corral.metrics(tmp_path)["method"]} == {"sac, preset=fast"}


class Judged(Recorder):
    """The first of three seeds always fails, and the others succeed. Their returns are between 0 and 1 too."""

    def __init__(self, env_index):
        super().__init__(wage=0.25 * (env_index % 3 > 0))

    def step(self, action):
        return *super().step(action)[:4], {"is_success": self.wage > 0}


def test_the_interval_of_a_success_rate_ends_at_0_and_1(tmp_path, capsys):
    flags = (
        "--population 3 --num-envs 1 --steps 16 --ppo.fragment-steps 8 --backend inline --rank-by is_success"
    )
    assert main(["train", "test_studies:Judged", *flags.split(), "--out", str(tmp_path / "run")]) == 0
    assert "Recent is_success: mean 0.667 [0, 1]" in capsys.readouterr().out
    found = json.loads(corral.report(tmp_path, out=tmp_path / "results.json").path.read_text())
    in_tables = {table["measure"]: table["cells"][0]["interval"] for table in found["tables"]}
    assert in_tables == {one["measure"]: one["mean"]["interval"] for one in found["results"]}
    margin = 4.303 / 3  # Student's t for two degrees of freedom, times the standard error.
    assert in_tables["return_mean"] == pytest.approx([2 / 3 - margin, 2 / 3 + margin], abs=1e-3)
    assert in_tables["info/is_success"] == [0, 1]


def test_each_figure_is_a_file_and_names_stay_text(study, tmp_path):
    need_module("matplotlib")
    folder = corral.report(study, out=tmp_path / "paper").path
    figures = sorted(folder.glob("*.svg"))
    assert len(figures) == 4
    assert all(file.with_suffix(".pdf").read_bytes().startswith(b"%PDF") for file in figures)
    words = ["".join(ElementTree.parse(file).getroot().itertext()) for file in figures]
    assert sum("=<b>$\\input{x}_%&#^~" in one for one in words) == 1
    assert all("ppo, wrappers" in one for one in words)
    assert "<b>" not in (folder / "report.html").read_text()
    assert any(ODD in task for task in table_in((folder / "results.csv").read_text()))
    rows = [line for line in (folder / "results.tex").read_text().splitlines() if line.endswith(r"\\")]
    assert [len(re.findall(r"(?<!\\)&", row)) for row in rows] == [2] * 5
    assert r"=\textless{}b\textgreater{}\$\textbackslash{}input\{x\}\_\%\&\#" in rows[2]


def test_a_gap_and_an_unfinished_run_are_shown_and_a_failed_start_is_left_out(study, tmp_path):
    root = shutil.copytree(study, tmp_path / "study")
    shutil.rmtree(root / "low/twice")
    with corral.Training.resume(root / "high/plain", steps=64):
        pass
    (root / "queued").mkdir()
    shutil.copy(root / "high/plain/run.json", root / "queued")
    with pytest.warns(corral.CorralWarning, match="have not begun to train.*queued"):
        rows = corral.report(root, out=tmp_path / "table.tex").path.read_text().splitlines()
    assert any("]* & 240.0" in row for row in rows)
    assert [row.endswith(r"& - \\") for row in rows if row.startswith(("Mean", "Inter"))] == [True, True]


def test_metrics_are_columns_for_pandas(study):
    need_module("pandas")
    import pandas

    one = pandas.DataFrame(corral.metrics(study / "low/plain"))
    assert one[["step", "member", "return_mean"]].values.tolist() == [
        [s, m, 4 * m + 4] for s in (8, 16) for m in range(3)
    ]
    means = pandas.DataFrame(corral.metrics(study)).groupby(["task", "method"])["return_mean"].mean()
    assert means.tolist() == [120, 240, 8, 16]
