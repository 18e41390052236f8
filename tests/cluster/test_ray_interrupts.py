"""Interrupts, floods of output and slow closes, with the worker behind a Ray actor."""

import random
import signal
import sys
import time
from pathlib import Path

from on_cluster import cluster, on_cluster
from toys import Counter

import corral


@on_cluster
def test_a_ray_worker_outlasts_interrupts_a_flood_and_a_slow_close(folder):
    def make():
        env = Counter(10**6)
        env.flood = lambda: sys.stdout.write("x" * (20 << 20))
        env.close = lambda: (time.sleep(4), Path(folder, "closed").touch())
        return env

    signal.signal(signal.SIGALRM, signal.default_int_handler)
    delays = random.Random(0)
    with cluster({"num_cpus": 1}), corral.make_vec(make, backend="ray", log_dir=folder / "logs") as envs:
        for _ in range(40):
            try:
                signal.setitimer(signal.ITIMER_REAL, delays.uniform(1e-4, 0.02))
                envs.reset()
                while True:
                    envs.step([[0]])
            except KeyboardInterrupt:
                assert [envs.reset()[0].item(), envs.step([[0]])[0].item()] == [0, 1]
        envs.call("flood")
    assert envs.incidents == []
    assert (folder / "closed").exists()
    assert 0 < (folder / "logs" / "worker-0.log").stat().st_size <= 16 << 20
