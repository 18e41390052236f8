"""How much a busy process slows training and stepping. Run it on a quiet machine, with no OMP_ variables set.

    python benchmarks/busy.py [WORKLOAD ...] [--rounds N] [--window SECONDS]

It takes about a minute. Of N cores, the busy process may fairly take one, which costs a factor of N / (N - 1).
"""

import argparse
import statistics
import subprocess
import sys
from typing import Any

from rounds import Contender, Tick, compare, print_table
from stepping import lock_step
from training import WORKLOADS as TRAINING
from training import corral_training

GRU = {"env": "CartPole-v1", "algo": "ppo", "memory": "gru"}
WORKLOADS: dict[str, Any] = {
    "ppo": {"env": "CartPole-v1", "algo": "ppo"},
    "gru": GRU,
    "gru-torch": GRU | {"engine": "torch", "shape": {"envs": 16, "fragment_steps": 128, "epochs": 2}},
    "sac-256": TRAINING["sac-256"],
    "sac-256-torch": TRAINING["sac-256"] | {"engine": "torch", "log_steps": 32},
    "make_vec": None,
}


def work(tick: Tick, name: str) -> None:
    if WORKLOADS[name] is None:
        lock_step(tick, "CartPole-v1", 16, "corral")
    else:
        corral_training(tick, device="cpu", **WORKLOADS[name])


def rate(name: str, rounds: int, window_s: float) -> float:
    results = compare({name: [Contender(work, {"name": name})]}, rounds, window_s)
    return statistics.mean(results.rates[name])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--window", type=float, default=1)
    chosen = parser.parse_args()
    rows = []
    for name in chosen.workloads:
        alone = rate(name, chosen.rounds, chosen.window)
        with subprocess.Popen([sys.executable, "-c", "while True: pass"], start_new_session=True) as busy:
            try:
                beside = rate(name, chosen.rounds, chosen.window)
            finally:
                busy.kill()
        rows.append([name, f"{alone:,.0f}", f"{beside:,.0f}", f"{alone / beside:.1f}x"])
    print_table(["Steps/s", "Alone", "Beside a busy process", "Slower by"], rows)


if __name__ == "__main__":
    main()
