"""The same command again goes on with its run, and any other leaves that alone."""

import argparse
import dataclasses
import json
import logging
import os
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from forks import with_test_envs
from needs import need_module
from stored_envs import Recorder, last_event, small

import corral
from corral.cli import main

WORDS = (
    "train stored_envs:Recorder --backend inline --num-envs 2 --steps 64 --ppo.fragment-steps 8 --log-steps 1"
)
CELL = """
import logging, stored_envs
LOG = logging.getLogger("mine")
WAGE = {wage}
class Mine(stored_envs.Recorder):
    {comment}
    def step(self, action):
        LOG.debug("a step")
        observation, _, *rest = super().step(action)
        return observation, WAGE {sign} 1, *rest
"""


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def interrupt(config, rows=2):
    with corral.Training(config) as training:
        for _ in zip(range(rows), training, strict=False):
            pass


def notebooks_class(wage=1, sign="+", comment=""):
    names = {"__name__": "__main__"}
    exec(CELL.format(wage=wage, sign=sign, comment=comment), names)
    return names["Mine"]


def test_it_goes_on_where_it_was_even_on_another_machine(tmp_path, monkeypatch):
    config = small(tmp_path / "run", seed=3, env_kwargs={"api_key": "hunter2hunter2", "map": "a/b"})
    interrupt(config)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "another home"))
    steps = []
    corral.train(dataclasses.replace(config, threads=1), lambda run: steps.append(run.step))
    assert steps == [32, 48, 64]
    assert corral.metrics(tmp_path / "run")["step"].tolist() == [16, 32, 48, 64]
    assert not any(b"hunter2" in data for data in contents(tmp_path / "run").values())


@pytest.mark.parametrize("mode", ["last", "none"])
def test_a_finished_run_says_so_and_stays_as_it_is(mode, tmp_path, capsys):
    words = [*WORDS.split(), "--population", "2", "--snapshot-mode", mode, "--out", str(tmp_path)]
    assert main(words) == 0
    first, before = capsys.readouterr().out, contents(tmp_path)
    assert main(words) == 0
    again = capsys.readouterr()
    assert "is finished already, at step 64" in again.err
    assert first.partition("Recent return")[2] == again.out.partition("Recent return")[2] != ""
    assert contents(tmp_path) == before


def test_a_run_without_snapshots_begins_again_and_keeps_what_it_had(tmp_path):
    interrupt(small(tmp_path, snapshot_mode="none"))
    with pytest.warns(corral.CorralWarning, match="kept no snapshot"):
        corral.train(small(tmp_path, snapshot_mode="none"))
    assert corral.metrics(tmp_path)["step"].tolist() == [16, 32, 48, 64]
    assert len((tmp_path / "failed-start-1/metrics.jsonl").read_text().splitlines()) == 2


def test_other_settings_are_refused_with_each_difference(tmp_path):
    interrupt(small(tmp_path, seed=3, env_kwargs={"wage": 2}))
    before = contents(tmp_path)
    other = small(tmp_path, steps=80, env_kwargs={"wage": "2"}, ppo={"fragment_steps": 8, "clip": 0.1})
    for start in (corral.train, corral.dry_run):
        with pytest.raises(corral.ConfigError) as refusal:
            start(other)
        assert {line.strip() for line in str(refusal.value).splitlines()[1:-1]} == {
            "seed is not given, but it was 3",
            "steps is 80, but it was 64",
            "env_kwargs.wage is '2', but it was 2",
            "ppo.clip is 0.1, but it was 0.2",
            "ppo.epochs is not given, but it was 1",
            "ppo.learning_rate_schedule is not given, but it was constant",
        }
    assert contents(tmp_path) == before


def test_the_refusal_of_more_steps_gives_the_command_that_takes_them(tmp_path, capsys):
    words = [*WORDS.split(), "--out", str(tmp_path)]
    assert main(words) == 0
    assert main([*words, "--steps", "96"]) == 2
    assert main(capsys.readouterr().err.split("`")[1].split()[1:]) == 0
    assert (last_event(tmp_path)["event"], last_event(tmp_path)["step"]) == ("finish", 96)
    assert main([*words, "--steps", "96"]) == 0


def test_after_a_run_is_made_longer_both_commands_and_its_own_file_are_the_same(tmp_path):
    corral.train(small(tmp_path))
    with corral.Training.resume(tmp_path, steps=96):
        pass
    interrupt(small(tmp_path, steps=96), rows=1)
    assert corral.train(small(tmp_path)).step == 96
    assert main(["train", "--config", str(tmp_path / "config.toml"), "--out", str(tmp_path)]) == 0


@pytest.mark.parametrize("edited", ["same_mazes.py", "same_walls.py"])
def test_an_edit_of_the_env_or_its_helper_is_refused_until_a_resume(edited, tmp_path, monkeypatch):
    (tmp_path / "same_walls.py").write_text("WALLS = 1\n")
    (tmp_path / "same_mazes.py").write_text(
        "from same_walls import WALLS\nfrom stored_envs import Recorder\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("same_mazes", "same_walls"):
        sys.modules.pop(name, None)
    config = small(tmp_path / "run", env="same_mazes:Recorder")
    interrupt(config)
    with (tmp_path / edited).open("a") as file:
        file.write("WALLS = 2\n")
    with pytest.raises(corral.ConfigError, match=f"(?s){edited} has changed.*corral resume"):
        corral.train(config)
    with pytest.warns(corral.CorralWarning, match="not the one"), corral.Training.resume(config.out):
        pass
    assert corral.train(config).step == 64


def test_a_notebooks_class_is_the_same_if_it_does_the_same(tmp_path):
    interrupt(small(tmp_path, env=notebooks_class()))
    for other in (notebooks_class(wage=2), notebooks_class(sign="-")):
        with pytest.raises(corral.ConfigError, match="env is Mine, whose code or values have changed"):
            corral.train(small(tmp_path, env=other))
    logging.getLogger(str(tmp_path))
    assert corral.train(small(tmp_path, env=notebooks_class(comment="# Tidied.\n"))).step == 64


def test_building_an_env_that_writes_into_its_metadata_changes_no_code(tmp_path):
    def cell():
        class Filmed(Recorder):
            metadata = {"render_fps": 10}

            def __init__(self, fps=10):
                super().__init__()
                self.metadata["render_fps"] = fps

        return Filmed

    interrupt(small(tmp_path, env=cell()))
    tried = cell()
    tried(fps=50)
    assert corral.train(small(tmp_path, env=tried)).step == 64


def test_a_callback_may_gather_results_and_name_its_jobs_start(tmp_path):
    seen = {}

    def job():
        start = time.time()
        return small(tmp_path, callbacks=[lambda _, run: seen.setdefault(run.step, start)])

    interrupt(job())
    corral.train(job())
    assert list(seen) == [16, 32, 48, 64]


def script(out, seed=0, weight=1.0, option=1.0, listed=1.0, calls=None):
    """Its loss reads from the flags, a dict and a list, and keeps a list of its calls."""
    flags = argparse.Namespace(seed=seed, weight=weight, started=time.time())
    options, table, calls = {"factor": option, "seed": seed}, [listed], [] if calls is None else calls

    def penalty(networks, batch):
        calls.append(batch.observation)
        return flags.weight * options["factor"] * sum(table) * networks.actor(batch.observation).mean()

    return small(out, seed=seed, extra_loss=penalty, population=2, compile=False)


def test_what_a_loss_reads_from_outside_counts_but_not_what_it_gathers(tmp_path):
    calls = []
    interrupt(script(tmp_path, calls=calls))
    assert calls
    for other in ({"weight": 2.0}, {"option": 2.0}, {"listed": 2.0}):
        with pytest.raises(
            corral.ConfigError, match="extra_loss is penalty, whose code or values have changed"
        ):
            corral.train(script(tmp_path, **other))
    interrupt(script(tmp_path, calls=calls), rows=1)
    assert corral.train(script(tmp_path)).step == 64


def test_a_study_pools_a_scripts_runs_by_what_their_code_reads(tmp_path):
    calls = []
    for seed, weight in enumerate([1.0, 1.0, 2.0]):
        interrupt(script(tmp_path / f"run-{seed}", seed, weight, calls=calls), rows=1)
    first, second, third = corral.metrics(tmp_path)["method"][::2]
    assert first == second != third


class Gait(torch.nn.Sequential):
    def __init__(self, weight):
        super().__init__(torch.nn.Linear(1, 1, bias=False, dtype=torch.bfloat16))
        self._generators = np.random.RandomState(), torch.Generator().manual_seed(time.time_ns())
        torch.nn.init.constant_(self[0].weight, weight)


def prices(price):
    need_module("pandas")
    import pandas

    return pandas.DataFrame({"name": ["oats"], "price": [price]})


@pytest.mark.filterwarnings("ignore:env_kwargs")
@pytest.mark.parametrize("make", [Gait, lambda weight: Gait(weight)[0], prices])
def test_the_numbers_inside_an_argument_of_the_env_count(make, tmp_path):
    interrupt(small(tmp_path, env_kwargs={"data": make(1.0)}))
    with pytest.raises(
        corral.ConfigError, match=r"env_kwargs\.data is .*, whose code or values have changed"
    ):
        corral.train(small(tmp_path, env_kwargs={"data": make(2.0)}))
    assert corral.train(small(tmp_path, env_kwargs={"data": make(1.0)})).step == 64


@pytest.mark.filterwarnings("ignore:env_kwargs")
def test_a_policy_among_the_arguments_goes_by_its_weights(tmp_path):
    rivals = corral.train(small(tmp_path / "rivals", population=2)).folder
    first, used, other = (corral.load(rivals, member=member) for member in (0, 0, 1))
    other.member = 0
    used(np.ones(2))
    interrupt(small(tmp_path / "run", env_kwargs={"rival": first}))
    with pytest.raises(corral.ConfigError, match="rival is Policy"):
        corral.train(small(tmp_path / "run", env_kwargs={"rival": other}))
    assert corral.train(small(tmp_path / "run", env_kwargs={"rival": used})).step == 64


def test_it_goes_on_when_the_run_that_it_started_from_is_gone(tmp_path):
    first = corral.train(small(tmp_path / "first")).folder
    interrupt(small(tmp_path / "second", init=first))
    first.rename(tmp_path / "moved")
    assert corral.train(small(tmp_path / "second", init=first)).step == 64


def test_it_goes_on_from_a_policy_that_is_loaded_anew(tmp_path):
    first = corral.train(small(tmp_path / "first", steps=16)).folder
    for _ in range(4):
        interrupt(small(tmp_path / "second", init=corral.load(first)), rows=1)
    assert corral.metrics(tmp_path / "second")["step"].tolist() == [16, 32, 48, 64]


def test_a_second_job_leaves_the_first_alone(tmp_path):
    with corral.Training(small(tmp_path)) as training:
        before = contents(tmp_path)
        with pytest.raises(corral.ConfigError, match="in use by another process"):
            corral.train(small(tmp_path))
        assert contents(tmp_path) == before
        assert [run.step for run in training] == [16, 32, 48, 64]


KILLED = """
import itertools, os, sys
import corral, stored_envs

os.fsync = lambda _: None

def job(out):
    with corral.Training(stored_envs.small(out, steps=16, threads=1)) as training:
        began = training.run.step
        for run in training:
            training.save(keep=False)
            open(f"{out}.saved", "w").write(str(run.step))
            training.state["step"] = run.step  # So the only new snapshot is replaced.
    return began

job("warm-up")
for moment in itertools.count():
    out = f"run-{moment}"
    if not os.fork():
        changes = itertools.count()
        def kill(event, arguments):
            makes_file = event == "open" and arguments[2] & os.O_CREAT and ".saved" not in str(arguments[0])
            if (makes_file or event in ("os.mkdir", "os.rename", "os.rmdir")) and next(changes) == moment:
                os._exit(9)
        sys.addaudithook(kill)
        job(out)
        os._exit(0)
    if os.wait()[1] == 0:
        break
    saved = int(open(f"{out}.saved").read()) if os.path.exists(f"{out}.saved") else 0
    assert job(out) >= saved, moment
    assert corral.metrics(out)["step"].tolist() == [16], moment
print(moment)
"""


def test_a_job_that_is_killed_before_any_change_on_disk_loses_nothing_it_had_saved(tmp_path):
    variables = with_test_envs(os.environ)
    done = subprocess.run(
        [sys.executable, "-c", KILLED], cwd=tmp_path, env=variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-2000:]
    assert int(done.stdout) > 20
    assert all(
        last_event(folder)["event"] == "finish" for folder in tmp_path.glob("run-*") if folder.is_dir()
    )


def test_spread_goes_on_with_its_own_population_only(tmp_path, monkeypatch):
    from corral.pbt import spread

    def train_groups(folder, *_):
        """In the place of a cluster, on which the job ends after one group."""
        name = next(name for name in ("group-0", "group-1") if not (folder.path / name).exists())
        places = ["--out", str(folder.path / name), "--workspace", str(folder.path / "workspace")]
        assert main(["train", "--config", str(folder.path / f"{name}.toml"), *places]) == 0

    def resume_groups(folder, config, *_):
        for name in ("group-0", "group-1"):
            corral.resume(folder.path / name, steps=config.steps)

    monkeypatch.setattr(spread, "_supervise", train_groups)
    monkeypatch.setattr(spread, "_scale_from_zero", lambda *_: None)
    monkeypatch.setattr(spread.connection, "nodes", lambda: ["one", "two"])
    monkeypatch.setattr(spread.connection, "total", lambda _: 0)
    source, out = tmp_path / "spread_mazes.py", tmp_path / "run"
    source.write_text("from stored_envs import Recorder\n")
    monkeypatch.syspath_prepend(tmp_path)
    config = small(out, env="spread_mazes:Recorder", population=4)
    for groups in (["group-0"], ["group-0", "group-1"]):
        corral.spread(config)
        assert [path.parent.name for path in sorted(out.glob("*/metrics.jsonl"))] == groups
    assert json.loads((out / "spread.json").read_text())["groups"] == groups
    with pytest.warns(corral.CorralWarning, match="is finished already, at step 64"):
        corral.spread(config)
    monkeypatch.setattr(spread, "_supervise", resume_groups)
    longer = corral.resume(out, steps=96)
    assert (longer.step, longer.returns, longer.folder.parent) == (96, (4, 4), out)
    with pytest.raises(corral.ConfigError, match="population is 2, but it was 4"):
        corral.spread(dataclasses.replace(config, population=2))
    with pytest.raises(corral.ConfigError, match="holds a spread population"):
        corral.train(config)
    with pytest.raises(corral.ConfigError, match="cannot be given this env"):
        corral.spread(dataclasses.replace(config, env=notebooks_class()))
    with pytest.raises(corral.ConfigError, match=r"(?s)threads is 1.*undo the change\.$"):
        corral.spread(dataclasses.replace(config, threads=1))
    source.write_text("from stored_envs import Recorder\nWALLS = 2\n")
    with pytest.raises(corral.ConfigError, match=r"spread_mazes\.py has changed"):
        corral.spread(config)
