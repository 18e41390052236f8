"""Beside busy processes, threads stop spinning and workers stop polling. Clocks are made up, so no load matters."""

import os
import socket
import threading
import types

import numpy as np
import psutil
import pytest
import torch

from corral.host import waiting
from corral.learning import crowding


def idle_teams_end():
    keepers = [thread for thread in threading.enumerate() if thread.name == "corral-idle-team"]
    for keeper in keepers:
        keeper.join(30)
    return not any(keeper.is_alive() for keeper in keepers)


@pytest.fixture
def clock(monkeypatch):
    assert idle_teams_end()  # Those of earlier tests go by the real clock.
    clock = types.SimpleNamespace(now_s=100.0, used_s=0.0)
    fake = types.SimpleNamespace(perf_counter=lambda: clock.now_s, process_time=lambda: clock.used_s)
    monkeypatch.setattr(crowding, "time", fake)
    monkeypatch.setattr(waiting, "time", fake)
    clock.time = fake
    return clock


@pytest.mark.parametrize(
    ("threads", "members", "cores", "settled"), [(2, 1, 1.9, 2), (2, 1, 1.5, 1), (8, 1, 6, 6), (4, 4, 1, 4)]
)
def test_a_kernels_team_shrinks_to_the_cores_that_it_gets_and_grows_again(
    clock, threads, members, cores, settled
):
    asked = []

    def kernel(parameters, threads):
        asked.append(threads)
        clock.now_s += 0.03
        clock.used_s += 0.03 * min(threads, cores)

    kernels = crowding.Kernels(types.SimpleNamespace(ppo=kernel))
    for _ in range(300):
        kernels.ppo(parameters=np.zeros((members, 1)), threads=threads)
    assert set(asked) == {threads, settled} and asked.count(settled) > 250

    cores = threads
    for _ in range(100):
        kernels.ppo(parameters=np.zeros((members, 1)), threads=threads)
    assert asked[-50:] == [threads] * 50


def test_openmp_gets_an_idle_team_only_while_a_thread_waits_for_a_core(clock, monkeypatch):
    waits_s, asleep, may_wake = {"1": 0.0}, threading.Event(), threading.Event()
    monkeypatch.setattr(crowding, "_waits_s", waits_s.copy)
    clock.time.sleep = lambda _: (asleep.set(), may_wake.wait())
    watch, own_threads = crowding.OpenMpWatch(), torch.get_num_threads()
    before = {thread.id for thread in psutil.Process().threads()}

    def new_threads_after_a_second(wait_s):
        clock.now_s += 1
        waits_s["1"] += wait_s
        watch.look()
        asleep.wait(30 if wait_s > 0.2 else 0)
        return {thread.id for thread in psutil.Process().threads()} - before

    assert not new_threads_after_a_second(0.05)
    assert len(new_threads_after_a_second(0.5)) > min(len(os.sched_getaffinity(0)), 64)
    assert torch.get_num_threads() == own_threads
    may_wake.set()
    assert idle_teams_end()


@pytest.mark.parametrize("busy_until_s", [0.5, 60])
def test_openmp_spins_again_though_its_sleeping_threads_wait_for_each_other(clock, monkeypatch, busy_until_s):
    waits_s, quiet = {"1": 0.0}, []
    monkeypatch.setattr(crowding, "_waits_s", waits_s.copy)
    watch, started_s = crowding.OpenMpWatch(), clock.now_s

    def train(is_quiet):
        is_busy = clock.now_s < started_s + busy_until_s
        clock.now_s += 0.125
        waits_s["1"] += 0.06 * (is_busy or is_quiet)
        quiet.append((is_busy, is_quiet))
        watch.look()

    clock.time.sleep = lambda seconds: [train(is_quiet=True) for _ in range(int(8 * seconds))]
    while clock.now_s < started_s + 100:
        train(is_quiet=False)
        assert idle_teams_end()

    assert quiet.count((True, False)) < 1 + busy_until_s / 6
    assert quiet.count((False, True)) < 8 * min(2 * busy_until_s, 10)


@pytest.mark.parametrize(("away_s", "polls_next"), [(0.0001, True), (0.004, False)])
def test_a_worker_stops_polling_once_giving_way_has_delayed_a_request(clock, monkeypatch, away_s, polls_next):
    trainer, worker = socket.socketpair()

    def give_way():
        clock.now_s += away_s
        trainer.send(b"r")

    def polls():
        before_s = clock.now_s
        vigil.keep()
        return clock.now_s > before_s and worker.recv(1) == b"r"

    monkeypatch.setattr(os, "sched_yield", give_way)
    with trainer, worker:
        vigil = waiting.Vigil(worker)
        assert polls()
        assert polls() == polls_next
        clock.now_s += 1
        assert polls()
