"""How `spread` divides a population and watches its groups, with stand-ins for Ray."""

import types
import warnings

import pytest

import corral
from corral.config.files import read_settings
from corral.pbt import groups, spread
from corral.pool.cluster import connection, silence
from corral.runs.folder import RunFolder


def test_a_group_that_shares_replay_has_two_members_or_more(tmp_path, monkeypatch):
    monkeypatch.setattr(spread, "_scale_from_zero", lambda *_: None)
    monkeypatch.setattr(connection, "nodes", lambda: range(8))
    monkeypatch.setattr(connection, "total", lambda _: 0)
    settings = {"env": "Pendulum-v1", "algo": "sac", "population": 5, "share_replay": True}
    folder = spread.plan({**settings, "out": str(tmp_path / "all")}, None)
    assert sorted(read_settings(file)["population"] for file in folder.glob("group-*.toml")) == [2, 3]
    with pytest.raises(corral.ConfigError, match="at least 6"):
        spread.plan({**settings, "out": str(tmp_path / "other")}, 3)


def test_a_node_is_called_silent_only_while_it_owes_an_answer(tmp_path, monkeypatch):
    node = types.SimpleNamespace(answers=True, now=0.0)
    clock = types.SimpleNamespace(monotonic=lambda: node.now)
    ray = types.SimpleNamespace(wait=lambda asked, timeout: [asked * node.answers], get=lambda _: None)
    monkeypatch.setattr(connection, "connect", lambda: ray)
    for module in (groups, silence):
        monkeypatch.setattr(module, "time", clock)
    group = groups.Group(
        RunFolder(tmp_path),
        0,
        "group-0",
        corral.Config(env="Pendulum-v1"),
        gpu_share=0,
        modules=None,
        rights=groups.Rights({}, False),
        silences=silence.Silences(),
        actor=types.SimpleNamespace(status=types.SimpleNamespace(remote=object)),
        is_running=True,
        _place={"node": "1", "host": "west"},
    )

    def said_at(now, answers):
        node.now, node.answers = now, answers
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            group.tend()
        return [str(one.message).partition(".")[0] for one in caught]

    assert said_at(60, answers=True) == [], "The wait was for another node."
    assert said_at(69, answers=False) == []
    assert said_at(71, answers=False) == ["The node west has not answered for 10 s"]
    assert said_at(80, answers=False) == []
    assert said_at(85, answers=True) == ["The node west answers again, after 25 s"]
