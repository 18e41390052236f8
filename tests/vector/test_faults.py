"""Every failure of a simulator is explained, and where possible survived."""

import functools
import gc
import os
import signal
import warnings

import numpy as np
import psutil
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from toys import Counter, Sampled, failing_counter

import corral
from corral.pool.budget import WINDOW_S, RestartBudget

ZEROS = np.zeros((4, 1), np.float32)
FAULTS = {
    "exception": ("exception", "RuntimeError: the simulator gave up"),
    "segfault": ("signal", "SIGSEGV"),
    "abort": ("signal", "SIGABRT"),
    "kill": ("signal", "SIGKILL"),
    "exit": ("exit", "status 3"),
    "hang": ("hang", "no progress"),
}


def last_env_fails(tmp_path, settings=None, **failure):
    healthy = functools.partial(Counter, 100)
    faulty = functools.partial(failing_counter, marker=tmp_path / "failed", **failure)
    patience = {"step_timeout_s": 1} if failure["fault"] == "hang" else {}
    return corral.make_vec([healthy] * 3 + [faulty], workers=2, **patience, **settings or {})


def assert_explained(incident, fault, phase, env=3):
    cause, words = FAULTS[fault]
    assert (incident.env, incident.worker, incident.phase, incident.cause) == (env, env // 2, phase, cause)
    assert words in incident.summary
    assert "native last words" in incident.output
    assert fault == "kill" or ("toys.py" in incident.stack and "fail" in incident.stack)
    assert incident.placement["python"]
    assert not psutil.pid_exists(incident.pid)


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("phase", ["import", "construction"])
def test_a_failure_at_first_start_is_explained_and_not_retried(fault, phase, tmp_path, monkeypatch):
    statement = f"open('attempts', 'a').write('x'); toys.fail({fault!r})"
    body = statement if phase == "import" else f"def make(): {statement}"
    (tmp_path / "broken.py").write_text(f"import toys\n{body}\n")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(corral.SimulatorError) as caught:
        corral.make_vec("broken:make", start_timeout_s=4 if fault == "hang" else None)
    assert_explained(caught.value.incident, fault, phase, env=0)
    assert (tmp_path / "attempts").read_text() == "x"


@pytest.mark.parametrize("fault", FAULTS)
def test_a_failed_step_is_one_truncated_step_and_other_workers_go_on(fault, tmp_path, capfd):
    with last_env_fails(tmp_path, fault=fault, at=5) as envs:
        envs.reset()
        for _ in range(4):
            envs.step(ZEROS)
        with pytest.warns(corral.CorralWarning, match="Env 3") as caught:
            observations, rewards, terminated, truncated, info = envs.step(ZEROS)
        assert len(caught) == 1
        assert observations[:, 0].tolist() == [5, 5, 4, 4]
        assert rewards.tolist() == [1, 1, 0, 0]
        assert not terminated.any()
        assert truncated.tolist() == info["restarted"].tolist() == [False, False, True, True]
        assert envs.step(ZEROS)[0][:, 0].tolist() == [6, 6, 0, 0]
        assert envs.step(ZEROS)[0][:, 0].tolist() == [7, 7, 1, 1]
        assert_explained(*envs.incidents, fault, "step")
    assert "native last words" not in "".join(capfd.readouterr())


@pytest.mark.parametrize("fault", FAULTS)
def test_a_failed_reset_is_done_again_with_the_same_seed(fault, tmp_path):
    with last_env_fails(tmp_path, fault=fault, phase="reset", at=2) as envs:
        envs.reset()
        with pytest.warns(corral.CorralWarning):
            envs.reset(seed=10)
        assert envs.np_random_seed == (10, 11, 12, 13)
        assert not envs.step(ZEROS)[3].any()
        assert_explained(*envs.incidents, fault, "reset")


@pytest.mark.parametrize("fault", FAULTS)
def test_close_returns_whatever_the_env_does(fault, tmp_path):
    envs = last_env_fails(tmp_path, fault=fault, phase="close")
    with pytest.warns(corral.CorralWarning, match="in close"):
        envs.close()
    assert_explained(*envs.incidents, fault, "close")


@pytest.mark.parametrize("fault", ["exception", "segfault"])
def test_without_restarts_the_error_carries_the_incident(fault, tmp_path):
    with last_env_fails(tmp_path, {"max_restarts": 0}, fault=fault) as envs:
        envs.reset()
        with pytest.raises(corral.SimulatorError, match=rf"Env 3 \(worker 1\).*{FAULTS[fault][1]}") as caught:
            envs.step(ZEROS)
    assert_explained(caught.value.incident, fault, "step")


pytestmark = pytest.mark.filterwarnings("ignore::corral.CorralWarning")


@pytest.mark.parametrize("backend", ["process", "inline"])
def test_in_same_step_mode_the_last_good_observation_is_final(backend, tmp_path):
    with last_env_fails(
        tmp_path, {"autoreset_mode": "SameStep", "backend": backend}, fault="exception", at=3
    ) as envs:
        envs.reset()
        observations, *_, info = [envs.step(ZEROS) for _ in range(3)][-1]
        assert observations[:, 0].tolist() == [3, 3, 0, 0]
        assert [final is not None and final[0] for final in info["final_obs"]] == [False, False, 2, 2]
        assert envs.step(ZEROS)[0][:, 0].tolist() == [4, 4, 1, 1]


def test_a_crash_in_a_masked_reset_ends_the_neighbours_episode_in_the_next_step(tmp_path):
    with last_env_fails(
        tmp_path, {"autoreset_mode": "Disabled"}, fault="segfault", phase="reset", at=2
    ) as envs:
        envs.reset()
        envs.step(ZEROS)
        assert envs.reset(options={"reset_mask": np.arange(4) == 3})[0][:, 0].tolist() == [1, 1, 1, 0]
        observations, _, _, truncated, _ = envs.step(ZEROS)
        assert (observations[:, 0].tolist(), truncated.tolist()) == ([2, 2, 1, 0], [False, False, True, True])


def test_a_crash_in_render_is_survived_and_attributes_are_set_again(tmp_path):
    faulty = functools.partial(failing_counter, fault="segfault", phase="call", marker=tmp_path / "failed")
    with corral.make_vec(faulty, 4, workers=2) as envs:
        envs.reset()
        envs.set_attr("length", [10, 20, 30, 40])
        assert envs.render() == ("a frame",) * 4
        assert envs.get_attr("length") == (10, 20, 30, 40)
        assert envs.step(ZEROS)[4]["restarted"].sum() == 2


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_worker_killed_or_frozen_between_steps_is_replaced(number):
    class Knowing(Counter):
        pid = property(lambda _: os.getpid())

    with corral.make_vec(Knowing, 4, workers=2, step_timeout_s=1) as envs:
        envs.reset()
        os.kill(envs.get_attr("pid")[0], number)
        assert envs.step(ZEROS)[4]["restarted"].tolist() == [True, True, False, False]


def test_a_death_is_noticed_while_a_fork_holds_the_connection():
    class Forking(Counter):
        def step(self, action):
            signal.pause() if os.fork() == 0 else os.abort()

    with (
        corral.make_vec(Forking, max_restarts=0) as envs,
        pytest.raises(corral.SimulatorError, match="SIGABRT"),
    ):
        envs.reset()
        envs.step(ZEROS[:1])


def test_many_slow_envs_and_a_slow_construction_are_no_hang():
    def slow_to_build():
        import time

        time.sleep(0.7)
        return Counter(delay_s=0.3)

    with corral.make_vec(slow_to_build, 4, workers=1, step_timeout_s=0.65, max_restarts=0) as envs:
        envs.reset()
        assert envs.step(ZEROS)[1].sum() == 4


def test_a_crash_loop_spends_the_budget():
    with corral.make_vec(
        failing_counter, env_kwargs={"fault": "abort", "phase": "reset"}, max_restarts=2
    ) as envs:
        with pytest.raises(corral.SimulatorError, match="2 restarts"):
            envs.reset()
        assert len(envs.incidents) == 3


@given(st.integers(1, 20), st.floats(0, 100), st.floats(0, 1e5))
def test_the_budget_stops_any_loop_and_never_a_daily_crash(restarts, gap_s, hang_s):
    daily, looping = RestartBudget(restarts), RestartBudget(restarts)
    assert all(daily.spend(day * 24 * WINDOW_S) for day in range(400))
    outcomes = [looping.spend(count * (gap_s + hang_s), hang_s) for count in range(restarts + 1)]
    assert outcomes == [True] * restarts + [False]


@pytest.mark.parametrize(
    ("observation", "words"),
    [
        ({"arm": {"angles": np.zeros(1)}}, r"has shape \(1,\), but its space has shape \(3,\)"),
        ({"arm": {}}, "does not fit"),
    ],
)
def test_a_wrong_observation_names_the_env_and_the_key(observation, words):
    space = spaces.Dict(arm=spaces.Dict(angles=spaces.Box(-1, 1, (3,))))

    class Wrong(Sampled):
        def step(self, action):
            return observation, 0.0, False, False, {}

    factories = [functools.partial(kind, space, spaces.Discrete(2)) for kind in (Sampled, Wrong, Sampled)]
    with corral.make_vec(factories, workers=1, max_restarts=0) as envs:
        envs.reset()
        with pytest.raises(corral.SimulatorError, match=rf"Env 1 .*observation\['arm'\]\['angles'\] {words}"):
            envs.step([0, 0, 0])


def test_restarts_leak_no_descriptors_or_processes():
    gc.collect()  # What earlier tests left open would otherwise be closed during the count.
    me = psutil.Process()
    with (
        warnings.catch_warnings(),
        corral.make_vec(failing_counter, env_kwargs={"fault": "abort"}, max_restarts=99) as envs,
    ):
        envs.reset()
        counts = []
        for _ in range(12):
            envs.step(ZEROS[:1])
            counts.append((me.num_fds(), len(me.children()), len(me.memory_maps(grouped=False))))
        assert len(envs.incidents) == 6
    assert counts[-1][:2] == counts[1][:2]
    assert counts[-1][2] <= counts[1][2] + 2
