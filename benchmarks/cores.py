"""How training uses many cores: one agent and a population, on Pendulum, held to ever more cores.

python benchmarks/cores.py [--rounds N]
"""

import argparse
import os
from typing import Any

from rounds import Contender, Tick, compare, print_table
from training import corral_training

WORKLOADS = {
    "PPO, 32 members": {"algo": "ppo", "population": 32},
    "SAC-256, one agent": {"algo": "sac", "width": 256},
}


def on_cores(tick: Tick, cores: int, **workload: Any) -> None:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    corral_training(tick, env="Pendulum-v1", device="cpu", **workload)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    most = len(os.sched_getaffinity(0))
    counts = sorted({1, min(4, most), most})
    rows = []
    for name, workload in WORKLOADS.items():
        entries = {str(cores): [Contender(on_cores, {"cores": cores, **workload})] for cores in counts}
        results = compare(entries, rounds, 0.5)
        rows.append([name, *(f"{results.rate(cores):,.0f}" for cores in entries)])
    print_table(["Steps/s by cores", *map(str, counts)], rows)


if __name__ == "__main__":
    main()
