"""The rest of the vector env's interface, and its refusals."""

import functools
import threading

import gymnasium
import numpy as np
import pytest
from game_envs import Nim
from needs import need_module
from toys import Counter

import corral


def test_call_get_set_and_render_reach_every_env():
    need_module("pygame")
    with corral.make_vec("CartPole-v1", 3, workers=2, env_kwargs={"render_mode": "rgb_array"}) as envs:
        envs.reset(seed=5)
        envs.set_attr("gravity", [1.0, 2.0, 3.0])
        assert envs.get_attr("gravity") == (1.0, 2.0, 3.0)
        assert envs.call("has_wrapper_attr", "gravity") == (True,) * 3
        assert envs.np_random_seed == (5, 6, 7)
        assert [frame.shape for frame in envs.render()] == [(400, 600, 3)] * 3
        with pytest.raises(AttributeError, match="no_such_thing"):
            envs.get_attr("no_such_thing")
        assert envs.step(np.zeros(3, int))[1].tolist() == [1, 1, 1]
        assert envs.incidents == []


def test_a_result_that_cannot_travel_is_an_error_but_no_crash():
    class Locked(Counter):
        lock = property(lambda _: threading.Lock())

    with corral.make_vec(Locked) as envs:
        with pytest.raises(corral.SimulatorError, match="cannot leave its worker"):
            envs.get_attr("lock")
        assert (envs.get_attr("length"), envs.incidents) == ((3,), [])


def test_a_blocked_env_holds_nobody_up(tmp_path):
    class Gated(Counter):
        def step(self, action):
            while not (tmp_path / "open").exists():
                threading.Event().wait(0.01)
            return super().step(action)

    free = functools.partial(Counter, 100)
    with corral.make_vec([free, free, lambda: Gated(100), free, free, free], workers=3) as envs:
        envs.reset()
        envs.send(np.zeros((6, 1)))
        for step in range(1, 6):
            observations, *_, info = envs.recv(min_envs=4)
            assert info["env_id"].tolist() == [0, 1, 4, 5]
            assert observations[:, 0].tolist() == [step] * 4
            if step < 5:
                envs.send(np.zeros((4, 1)))
        (tmp_path / "open").touch()
        observations, *_, info = envs.recv()
        assert (info["env_id"].tolist(), observations[:, 0].tolist()) == ([2, 3], [1, 1])


def test_send_routes_actions_by_env_id():
    class Echo(Counter):
        def step(self, action):
            return np.abs(action), 0.0, False, False, {}

    with corral.make_vec(Echo, 4, workers=2) as envs:
        envs.reset()
        envs.send([[0.25], [0.5]], env_ids=[3, 2])
        assert envs.recv()[0].tolist() == [[0.5], [0.25]]


def test_a_step_is_one_message_per_worker(monkeypatch):
    import socket

    with corral.make_vec("CartPole-v1", 10, workers=3) as envs:
        envs.reset()
        sent, sendall = [], socket.socket.sendall
        monkeypatch.setattr(
            socket.socket, "sendall", lambda own, data: sent.append(own) or sendall(own, data)
        )
        envs.step(np.zeros(10, int))
        assert len(sent) == len(set(sent)) == 3


def test_calls_out_of_order_and_bad_actions_are_explained_and_harmless():
    with corral.make_vec(Counter, 4, workers=2, autoreset_mode="disabled", env_kwargs={"length": 2}) as envs:
        zeros = np.zeros((4, 1))
        with pytest.raises(corral.ConfigError, match=r"reset\(\) before"):
            envs.step(zeros)
        envs.reset()
        for mistake, message in [
            (envs.recv, "no step is in flight"),
            (lambda: envs.step(np.zeros(4)), r"shape \(4, 1\)"),
            (lambda: envs.send(zeros[:1], [0]), "whole workers"),
            (lambda: envs.reset(seed=[1]), "list of 4"),
            (lambda: envs.reset(options={"reset_mask": [1, 0]}), "4 booleans"),
        ]:
            with pytest.raises(corral.ConfigError, match=message):
                mistake()
        envs.send(zeros)
        with pytest.raises(corral.ConfigError, match="still in a step"):
            envs.step(zeros)
        envs.recv(4)
        assert envs.step(zeros)[2].all()
        with pytest.raises(corral.ConfigError, match="auto-reset is off"):
            envs.step(zeros)
    with pytest.raises(corral.ConfigError, match="closed"):
        envs.reset()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"env": "cartpole-v1"}, "Did you mean CartPole-v1"),
        ({"env": "toys:Countr"}, "Did you mean Counter"),
        ({"env": "no_such_package:Env"}, "cannot import no_such_package"),
        ({"env": "envs/maze.py:Maze"}, "envs.maze"),
        ({"env": lambda: 3}, "returned a int"),
        ({"env": Counter()}, "not an env already built"),
        ({"env": "CartPole-v1", "num_envs": 0}, "at least 1"),
        ({"env": "CartPole-v1", "env_kwargs": {"colour": 1}}, "colour"),
        ({"env": "CartPole-v1", "python": "/no/such/python"}, "/no/such/python"),
        ({"env": [Counter, Counter], "num_envs": 3}, "2 factories"),
        ({"env": [Counter, "CartPole-v1"], "workers": 1}, "same observation_space"),
        ({"env": [Counter, "CartPole-v1"], "workers": 2}, "same observation_space"),
    ],
)
def test_mistakes_name_their_cause(arguments, message):
    with pytest.raises(corral.ConfigError, match=message):
        corral.make_vec(**arguments)


def test_a_factory_that_cannot_travel_is_named():
    lock = threading.Lock()

    def guarded_factory():
        with lock:
            return Counter()

    with pytest.raises(corral.ConfigError, match=r"guarded_factory.*lock"):
        corral.make_vec(guarded_factory, 2)


def test_one_object_cannot_be_two_envs(tmp_path):
    env, game = Counter(), Nim()
    words = r"same object is both env 0 \(Counter\) and env 1 .* Build a new env"
    with pytest.raises(corral.ConfigError, match=words):
        corral.make_vec(lambda: env, 2, workers=1)
    with pytest.raises(corral.ConfigError, match=words):
        corral.make_vec([lambda: env, lambda: gymnasium.Wrapper(env)], backend="inline")
    with pytest.raises(corral.ConfigError, match="same object"):
        corral.train(corral.Config(env=lambda: game, steps=64, backend="inline", out=tmp_path / "run"))


def test_envs_of_their_own_may_hold_one_simulator():
    simulator = Counter()

    def view():
        env = Counter()
        env.env = simulator
        return env

    with corral.make_vec(view, 2, backend="inline") as envs:
        assert envs.get_attr("env") == (simulator, simulator)


def test_an_id_registered_only_here_keeps_its_arguments_and_limit(monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec(
        "Here-v0", lambda length: Counter(length), max_episode_steps=7, kwargs={"length": 50}
    )
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    with corral.make_vec("Here-v0", 2) as envs:
        envs.reset()
        assert envs.get_attr("length") == (50, 50)
        assert [envs.step(np.zeros((2, 1)))[3].all() for _ in range(7)] == [False] * 6 + [True]


def test_a_time_limit_can_be_raised_and_wrappers_apply_in_order():
    wrappers = [
        "gymnasium.wrappers:TimeAwareObservation",
        lambda env: gymnasium.wrappers.FrameStackObservation(env, 2),
    ]
    with corral.make_vec("Pendulum-v1", max_episode_steps=210, wrappers=wrappers) as envs:
        assert envs.reset()[0].shape == (1, 2, 4)
        assert [envs.step(np.zeros((1, 1)))[3][0] for _ in range(210)].index(True) == 209


def test_other_systems_get_a_clear_message(monkeypatch):
    make_vec = corral.make_vec
    monkeypatch.setattr("sys.platform", "win32")
    with pytest.raises(corral.ConfigError, match="WSL2"):
        make_vec("CartPole-v1")
