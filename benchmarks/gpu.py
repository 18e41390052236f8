"""Population updates on a GPU, with and without CUDA graphs, against a loop over agents. Needs only Corral.

python benchmarks/gpu.py [--device cuda:0] [--members 1 16 128]
"""

import argparse

from rounds import Contender, compare
from updates import agent_loop, population_updates, print_speeds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--members", type=int, nargs="+", default=[1, 16, 128])
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    for members in arguments.members:
        size = {"algo": "sac", "members": members, "device": arguments.device}
        entries = {
            "Loop over agents": [Contender(agent_loop, {**size, "threads": 1})],
            "Stacked": [Contender(population_updates, {**size, "engine": "torch", "graphs": False})],
            "CUDA graph": [Contender(population_updates, {**size, "engine": "torch"})],
        }
        print_speeds(f"SAC-64, {members} members", compare(entries, arguments.rounds, 0.5))


if __name__ == "__main__":
    main()
