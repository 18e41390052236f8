"""Settings come back from a run's files as they went in, and an edit is applied or refused by name."""

import collections
import datetime
import json
import math
import os
import shutil
import threading
import tomllib
import types
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from stored_envs import BUILT_WITH, edit, small

import corral
from corral.cli import main
from corral.config.files import from_toml, to_toml

FIXTURES = Path(__file__).parents[1] / "fixtures"
ODD = {
    "goal": (1, (2,), [None]),
    "size": 5,
    "by_cell": {(0, 1): {3}, 2: frozenset({b"\xff"})},
    "ordered": {"inner": {"a": 1}, "after": 2},
    "map": Path("maps") / os.fsdecode(b"caf\xe9"),
    "mass": np.float32(0.1),
    "walls": np.eye(2, dtype=bool),
    "limits": [math.inf, -math.inf, math.nan, 2**70],
    "span": range(1, 9, 2),
    "day": datetime.date(2020, 2, 29),
    "looks_like_code": "(1, 2)",
}

_keys = (
    st.none() | st.booleans() | st.integers() | st.text(st.characters(exclude_categories=())) | st.binary()
)
_dtypes = arrays.scalar_dtypes() | arrays.byte_string_dtypes()
_leaves = (
    _keys
    | st.floats()
    | st.complex_numbers()
    | st.datetimes()
    | st.timedeltas()
    | arrays.arrays(_dtypes, arrays.array_shapes(min_dims=0, min_side=0, max_side=2))
    | _dtypes.flatmap(arrays.from_dtype)
)
_data = st.recursive(
    _leaves,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(_keys, inner),
    max_leaves=6,
)


@given(st.dictionaries(st.text(), _data, max_size=3))
def test_any_ordinary_data_comes_back_with_its_types_and_order(arguments):
    back = from_toml(to_toml({"env_kwargs": arguments}).decode(), Path("config.toml"))
    assert repr(back) == repr({"env_kwargs": arguments})


def test_evaluation_resuming_and_both_config_files_build_the_env_that_was_trained_on(tmp_path):
    BUILT_WITH.clear()
    search = {"clip": {"low": 0.1, "high": 0.3}}
    folder = corral.train(small(tmp_path / "run", env_kwargs=ODD, population=2, search=search)).folder
    corral.evaluate(folder, 1)
    corral.resume(folder, steps=80)
    assert main(["export", str(folder), "--out", str(tmp_path / "schedule.toml")]) == 0
    for file in (folder / "config.toml", tmp_path / "schedule.toml"):
        assert (
            main(["train", "--config", str(file), "--backend", "inline", "--out", str(tmp_path / file.stem)])
            == 0
        )
    assert set(map(repr, BUILT_WITH)) == {repr(ODD)}
    assert tomllib.loads((folder / "config.toml").read_text())["env_kwargs"]["size"] == 5


def test_an_incident_keeps_the_arguments(tmp_path):
    with pytest.raises(corral.SimulatorError):
        corral.train(small(tmp_path, env_kwargs={"fails": True, **ODD}, max_restarts=0))
    recipe = corral.Incident.load(tmp_path / "incidents/0001.json").recipe
    assert repr(recipe["env_kwargs"]) == repr({"fails": True, **ODD})


@pytest.mark.parametrize("live", [threading.Lock(), collections.defaultdict(int), [print]])
def test_an_argument_that_is_no_data_is_named_and_the_others_are_kept(live, tmp_path, capsys):
    with pytest.warns(corral.CorralWarning, match="'live'"):
        corral.train(small(tmp_path, env_kwargs={"live": live, "wage": 2}))
    with pytest.raises(corral.ConfigError, match="live came from Python"):
        corral.evaluate(tmp_path)
    assert main(["train", "--config", str(tmp_path / "config.toml")]) == 2
    assert "live came from Python" in capsys.readouterr().err
    assert corral.evaluate(tmp_path, 1, env_kwargs={"live": live}).mean_return == 8
    assert corral.resume(tmp_path, steps=80, env_kwargs={"live": live}).returns == (8,)


def test_a_literal_cannot_call_anything_else():
    with pytest.raises(corral.ConfigError, match=r"env_kwargs_in_python\.size"):
        from_toml('[env_kwargs_in_python]\nsize = "len([1])"', Path("config.toml"))


@pytest.mark.parametrize("sequence", [collections.UserList, np.array, collections.deque])
def test_any_sequence_or_mapping_is_a_setting(sequence):
    def config(sequence, mapping, truth):
        return corral.Config(
            env=sequence(["A-v0", "B-v0"]),
            wrappers=sequence(["a:b", "c:d"]),
            gpus=sequence([0, 1]),
            population=2,
            pbt=truth,
            search=mapping({"clip": mapping({"choices": sequence([0.1, 0.2])})}),
            ppo=mapping({"hidden": sequence([8, 8]), "gamma": sequence([0.5, 0.9])}),
        )

    assert config(sequence, types.MappingProxyType, np.True_) == config(list, dict, True)


def test_a_list_of_envs_is_dealt_out_in_turn_and_stored(tmp_path):
    run = corral.train(small(tmp_path, env=["stored_envs:Recorder", "stored_envs:well_paid"], population=2))
    assert run.returns == (8, 8)
    assert corral.evaluate(tmp_path, 2).mean_return == 8
    assert corral.resume(tmp_path, steps=80).returns == (8, 8)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("learning_rate = 0.0003", "learning_rate = 0.01", "ppo.learning_rate is 0.01, .* was 0.0003"),
        ("fragment_steps = 8", "fragment_steps = 32", "ppo.fragment_steps is 32, .* was 8"),
        ("seed = 0", "seed = 4", "seed is 4, .* was 0"),
        ("num_envs = 2", "num_envs = 4", "num_envs is 4, .* was 2"),
        ('"tanh"', '"relu"', "ppo.activation is 'relu', .* was 'tanh'"),
    ],
)
def test_an_edit_of_what_is_learned_is_refused_with_both_sides(old, new, message, tmp_path):
    corral.train(small(tmp_path))
    edit(tmp_path, old, new)
    with pytest.raises(corral.ConfigError, match=message):
        corral.resume(tmp_path, steps=80)
    edit(tmp_path, new, old)
    assert corral.resume(tmp_path, steps=80).step == 80


def test_a_moved_env_and_a_new_length_are_applied(tmp_path):
    corral.train(small(tmp_path))
    edit(tmp_path, "stored_envs:Recorder", "stored_envs:well_paid")
    edit(tmp_path, "\nsteps = 64", "\nsteps = 80")
    with pytest.warns(corral.CorralWarning, match="well_paid.*Recorder"):
        assert corral.evaluate(tmp_path, 1, trust=True).mean_return == 12
    with pytest.warns(corral.CorralWarning, match="well_paid.*Recorder"):
        assert corral.resume(tmp_path, trust=True).step == 80


@pytest.mark.parametrize("killed_between_writes", [False, True])
def test_a_run_of_format_1_is_rewritten_in_the_present_format(killed_between_writes, tmp_path):
    folder = shutil.copytree(FIXTURES / "format-1/sac", tmp_path / "run")
    step = json.loads((folder / "expected.json").read_text())["step"]
    step = corral.resume(folder, steps=step + 1).step
    if killed_between_writes:
        shutil.copy(FIXTURES / "format-1/sac/run.json", folder)
    corral.resume(folder, steps=step + 1)
    assert "conventions" not in tomllib.loads((folder / "config.toml").read_text())
    assert json.loads((folder / "run.json").read_text())["format"] == 3


NOTES = """{"note": "by hand"}\n[1]\n7\n{"step": "x", "member": [], "event": {}}
{"event": "incident", "step": 1, "time": 1}\n{"step": 1, "member": 0, "entropy": "high"}\n"""
DAMAGES = {
    "removed": Path.unlink,
    "emptied": lambda file: file.write_text(""),
    "halved": lambda file: os.truncate(file, file.stat().st_size // 2),
    "annotated": lambda file: file.write_text(file.read_text() + NOTES),
    "replaced": lambda file: file.write_text('{"format": 2, "unsaved": 3}'),
}


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("name", ["config.toml", "run.json", "metrics.jsonl", "events.jsonl"])
def test_a_damaged_log_is_tolerated_and_other_damage_is_explained(name, damage, tmp_path, capsys):
    corral.train(small(tmp_path))
    DAMAGES[damage](tmp_path / name)
    is_log = name.endswith(".jsonl")
    assert (main(["report", str(tmp_path)]) == 0) == (name != "run.json")
    assert (main(["resume", str(tmp_path), "--steps", "80"]) == 0) == is_log
    assert is_log or name in capsys.readouterr().err


@pytest.mark.parametrize("odd", [None, 7, "x" * 300, "a\0b", "\ud800", "~no-such-user/run"])
def test_an_odd_folder_gets_corrals_own_error(odd):
    for function in (corral.load, corral.evaluate, corral.resume, corral.Incident.load):
        with pytest.raises(corral.ConfigError):
            function(odd)
