"""How workers end and come back: slow closes, stray children, floods, mass deaths and signals to the job."""

import io
import os
import signal
import subprocess
import sys
import threading
import time
import warnings
from pathlib import Path

import gymnasium
import psutil
import pytest
from tally_envs import CRASH, Tallies, Tally

import corral
from corral.data.refusal import Refusal

pytestmark = pytest.mark.filterwarnings("ignore::corral.CorralWarning")


def has_ended(process):
    _, alive = psutil.wait_procs([process], timeout=0.1)
    return not alive or process.status() == psutil.STATUS_ZOMBIE


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_slow_close_finishes(tmp_path):
    def slow(name):
        return {"env_kwargs": {"close_s": 5.5, "closed_file": tmp_path / name}}

    owners = [corral.make_vec(Tally, **slow("single")), corral.share(Tallies, [1], **slow("shared"))]
    threads = [threading.Thread(target=owner.close) for owner in owners]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(file.name for file in tmp_path.iterdir()) == ["shared", "single"]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux finds such children")
def test_a_daemon_with_a_clean_environment_ends_at_a_crash_and_at_close():
    def with_daemon():
        env, command = Tally(), ["/bin/sh", "-c", "/bin/sleep 100 >/dev/null & echo $!"]
        env.daemon = int(subprocess.check_output(command, env={}, start_new_session=True))
        return env

    with corral.make_vec(with_daemon) as envs:
        envs.reset()
        first = psutil.Process(envs.get_attr("daemon")[0])
        os.kill(envs.get_attr("pid")[0], signal.SIGKILL)
        envs.step([1])
        eventually(lambda: has_ended(first))
        second = psutil.Process(envs.get_attr("daemon")[0])
        assert not has_ended(second)
    eventually(lambda: has_ended(second))


@pytest.mark.parametrize("named", [True, False])
def test_a_flood_of_output_is_cut_while_the_parent_does_nothing(named, tmp_path):
    class Chatty(Tally):
        def flood(self):
            sys.stdout.write("first" + "x" * (20 << 20) + "last")

    with corral.make_vec(Chatty, log_dir=tmp_path if named else None) as envs:
        log = tmp_path / "worker-0.log" if named else Path(f"/proc/{envs.get_attr('pid')[0]}/fd/1")
        for _ in range(2):
            envs.call("flood")
            # The end is written back just after the cut.
            eventually(lambda: log.stat().st_size < 8 << 20 and log.read_bytes().endswith(b"last"))
        text = log.read_text()
        assert (text[:5], text[-4:], "\0" in text) == ("first", "last", False)


def test_workers_that_die_together_cost_one_restart_and_a_later_death_another():
    with corral.make_vec(Tally, 3, workers=3, max_restarts=1) as envs:
        envs.reset()
        for pid in envs.get_attr("pid"):
            os.kill(pid, signal.SIGKILL)
        assert envs.step([1] * 3)[4]["restarted"].all()
        assert len(envs.incidents) == 3
        envs.reset()
        with pytest.raises(corral.SimulatorError, match="used up") as caught:
            envs.step([1, CRASH, 1])
        assert isinstance(caught.value, RuntimeError)


def test_a_replacement_that_cannot_start_gives_the_true_cause(tmp_path, monkeypatch):
    (tmp_path / "gone").mkdir()
    monkeypatch.chdir(tmp_path / "gone")
    with corral.make_vec(Tally) as envs:
        envs.reset()
        os.chdir(tmp_path)
        (tmp_path / "gone").rmdir()
        with pytest.raises(corral.SimulatorError, match="gone, because that folder is gone") as caught:
            envs.step([CRASH])
    assert not isinstance(caught.value, corral.ConfigError)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_a_signal_is_an_incident_only_if_the_worker_alone_gets_it(number):
    before = set(psutil.Process().children())
    with corral.make_vec(Tally) as envs:
        envs.reset()
        os.kill(envs.get_attr("pid")[0], number)
        envs.step([1])
        assert [incident.signal for incident in envs.incidents] == [number.name]
        envs.reset()
        for process in set(psutil.Process().children()) - before:
            process.send_signal(number)
        with pytest.warns(corral.CorralWarning, match="whole job"):
            assert envs.step([1])[4]["restarted"].all()
        os.kill(envs.get_attr("pid")[0], number)
    assert len(envs.incidents) == 1


def test_a_refusal_in_a_step_is_not_retried():
    class Refusing(Tally):
        def step(self, action):
            raise Refusal("Return five values.")

    with corral.make_vec(Refusing) as envs:
        envs.reset()
        with pytest.raises(corral.ConfigError, match=r"^Return five values\.$"):
            envs.step([1])
        assert envs.incidents == []
        with pytest.raises(gymnasium.error.ClosedEnvironmentError):
            envs.reset()


def test_a_warning_that_cannot_be_written_does_not_break_a_recovery():
    closed = io.StringIO()
    closed.close()
    with corral.make_vec(Tally, backend="inline") as envs, warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = lambda message, *_: closed.write(str(message))
        envs.reset()
        assert envs.step([CRASH])[4]["restarted"].all()


def test_an_argument_that_cannot_cross_is_named_and_costs_nothing():
    with corral.make_vec(Tally) as envs:
        envs.reset(seed=3)
        with pytest.raises(corral.ConfigError, match=r"'echo' cannot be sent.*lock"):
            envs.call("echo", threading.Lock())
        assert envs.step([1])[1].tolist() == [4]


def test_what_an_env_leaves_in_a_cycle_is_finalised_when_its_worker_exits(tmp_path):
    class Diary(gymnasium.Wrapper):
        def __init__(self, env):
            super().__init__(env)
            self.itself = self

        def __del__(self, note=(tmp_path / "finalised").touch):
            note()

    with corral.make_vec(Tally, wrappers=[Diary]) as envs:
        envs.reset()
    assert (tmp_path / "finalised").exists()
