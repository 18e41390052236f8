"""How stepping and training use many cores: each workload is held to ever more of them. Stepping needs MuJoCo.

python benchmarks/cores.py [stepping] [ppo] [sac] [--rounds N] [--tiny]
"""

import argparse
import os

from rounds import Contender, Tick, compare, print_table
from stepping import lock_step
from training import corral_training

TITLES = {
    "stepping": "Stepping 64 HalfCheetahs",
    "ppo": "PPO on Pendulum, 32 members",
    "sac": "SAC-256 on Pendulum, one agent",
}


def on_cores(tick: Tick, cores: int, name: str, tiny: bool) -> None:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    if name == "stepping":
        lock_step(tick, "HalfCheetah-v5", 4 if tiny else 64, "corral")
    else:
        size = {} if tiny else {"population": 32} if name == "ppo" else {"width": 256}
        corral_training(tick, env="Pendulum-v1", algo=name, device="cpu", **size)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(TITLES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tiny", action="store_true", help="rehearse")
    chosen = parser.parse_args()
    if unknown := set(chosen.workloads) - set(TITLES):
        parser.error(f"{', '.join(unknown)} is not one of {', '.join(TITLES)}")
    most = len(os.sched_getaffinity(0))
    counts = sorted({min(cores, most) for cores in (1, 2, 4, 8, 16, most)})
    for name in chosen.workloads:
        entries = {
            str(cores): [Contender(on_cores, {"cores": cores, "name": name, "tiny": chosen.tiny})]
            for cores in counts
        }
        results = compare(entries, chosen.rounds, 0.05 if chosen.tiny else 0.5)
        print_table(
            ["Steps/s by cores", *entries], [[TITLES[name], *(f"{results.rate(n):,.0f}" for n in entries)]]
        )
        print(f"Result: {TITLES[name]}:", ", ".join(f"{results.ratio(n, '1'):.1f}x on {n}" for n in entries))


if __name__ == "__main__":
    main()
