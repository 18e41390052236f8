"""What selection and Ray cost on the PPO workload, and the figures from which a cluster can be sized.

    python benchmarks/clusters.py
    python benchmarks/clusters.py network

Unless RAY_ADDRESS is set, Ray is a private cluster on this machine. `network` needs root: it makes three hosts of
namespaces, as the tests do, and gives the speed by the round trip between them. All three share this machine's cores.
"""

import contextlib
import json
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rounds import Contender, compare, print_table
from training import WORKLOADS, corral_training

import corral
from corral.pbt.selector import Selector
from corral.pbt.workspace import Workspace
from corral.pool.cluster.mirror import Mirror
from corral.training.building import build

ENV = WORKLOADS["ppo"]["env"]
ROUND_TRIPS_S = (0.0, 0.001, 0.02)
ON_THREE_HOSTS = {
    "PPO": WORKLOADS["ppo"],
    "APPO": {**WORKLOADS["ppo"], "algo": "appo"},
    "PPO, learning in the workers": {
        "env": "vector/CartPole-v1",
        "algo": "ppo",
        "shape": {"envs": 3072, "fragment_steps": 24, "epochs": 5, "minibatch": 18_432},
        "loop": "worker",
        "threads": 1,
    },
}


def selection(folder: Path | None, groups: int = 32) -> None:
    """Rounds as the default has them in a run of a million steps. Other groups are copies of this one's record."""
    config = corral.Config(env=ENV, population=8, pbt=True, workspace=folder, max_episode_steps=200)
    with build(config) as trainer:
        selector, times_s, started = (
            Selector(trainer.population, trainer.rollouts, lambda *_, **__: None),
            [],
            time.perf_counter(),
        )
        while trainer.step < 3 * trainer.config.pbt_steps:
            trainer.learn(trainer.collect())
            if trainer.step >= trainer.population.next_change:
                before = time.perf_counter()
                selector.act()
                times_s.append(time.perf_counter() - before)
                for other in range(1, groups if folder and len(times_s) == 1 else 0):
                    (folder / f"group-{other}").symlink_to("group-0")
        share = max(times_s) * len(times_s) / (time.perf_counter() - started)
    where = f"among {groups} groups in a workspace" if folder else "in one run"
    print(f"A round of 8 members {where} takes at most {1000 * max(times_s):.1f} ms: {share:.3%} of the run")
    if folder:
        record = Workspace(folder, 0)._own.listed()[-1]
        print({file.name: f"{file.stat().st_size / 1e3:.0f} kB" for file in record.iterdir()})


def fragments() -> None:
    with build(corral.Config(env=ENV, workers=1)) as trainer:
        mirror, sizes = Mirror(trainer.source.arrays | trainer.source.pool.history), []
        for _ in range(9):
            trainer.learn(trainer.collect())
            sizes.append(len(pickle.dumps(mirror.changes(with_history=True))))
        weights = len(pickle.dumps(trainer.learner.weights(0)))
        print(
            f"A step sends {statistics.median(sizes) / 2048:.0f} bytes; a member's weights {weights / 1e3:.0f} kB"
        )
        print(f"A worker takes {trainer.step / trainer.simulation_s:,.0f} steps/s", end=", ")
        print(f"and one member's learner {trainer.step / trainer.learning_s:,.0f}")


def through_ray() -> None:
    """Ray's own processes are stopped while `process` is timed."""
    rows = []
    for members in (1, 8):
        workload = {**WORKLOADS["ppo"], "population": members}
        entries = {
            backend: [
                Contender(corral_training, {**workload, "backend": backend}, runs_ahead=backend == "ray")
            ]
            for backend in ("process", "ray")
        }
        results = compare(entries, 9, 1.5)
        rates = [f"{results.rate(backend):,.0f}" for backend in entries]
        rows.append([str(members), *rates, f"{results.ratio('ray', 'process'):.0%}"])
    print_table(["Members", "process, steps/s", "ray, steps/s", "Kept"], rows)


def across_hosts(rounds: int = 3, window_s: float = 1.5) -> None:
    """Each workload trains once, with a worker on every host, while the round trips take turns."""
    tests = Path(__file__).resolve().parents[1] / "tests"
    sys.path += [str(tests), str(tests / "cluster")]
    from hosts import three_hosts

    rows = []
    with three_hosts() as network:
        for name, workload in ON_THREE_HOSTS.items():
            settings = json.dumps({**workload, "backend": "ray", "workers": 3, "log_steps": 1})
            command = network.head.command(str(Path(__file__).resolve()), "on-head", settings)
            with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as training:
                updates = map(json.loads, training.stdout)
                rates: dict[float, list[float]] = {delay: [] for delay in ROUND_TRIPS_S}
                for delay in ROUND_TRIPS_S * rounds:
                    network.delay(delay)
                    rates[delay].append(_rate(updates, window_s))
            rows.append([name, *(f"{statistics.median(own):,.0f}" for own in rates.values())])
    print_table(["Steps/s at a round trip of", *(f"{1000 * one:g} ms" for one in ROUND_TRIPS_S)], rows)


def _rate(updates: Iterator[list[float]], window_s: float) -> float:
    """Over the updates that begin from now on. Each is its steps, and the time at which it ended."""
    now = time.monotonic()
    started = ended = next(at for _, at in updates if at > now)
    total = 0.0
    while ended < started + window_s:
        steps, ended = next(updates)
        total += steps
    return total / (ended - started)


def on_head(settings: dict[str, Any]) -> None:
    """Train until nobody reads the output."""
    with contextlib.suppress(BrokenPipeError):
        corral_training(lambda steps: os.write(1, f"[{steps}, {time.monotonic()}]\n".encode()), **settings)


if __name__ == "__main__":
    if sys.argv[1:] == ["network"]:
        across_hosts()
    elif sys.argv[1:2] == ["on-head"]:
        on_head(json.loads(sys.argv[2]))
    else:
        selection(None)
        with tempfile.TemporaryDirectory(dir=".") as shared:
            selection(Path(shared))
        fragments()
        through_ray()
