"""Timings on the first GPU.

    python benchmarks/gpu.py [graphs] [pong] [threshold] [alignment] [--members 1 16 128] [--rounds N] [--tiny]

`graphs`: a population's updates with and without CUDA graphs, against a loop over agents.
`pong`: PPO beside Stable-Baselines3, which this part needs.
`threshold`: SAC on the cores and on the GPU, around the size at which `auto` changes over.
`alignment`: what TF32 loses where members' weights do not start at a multiple of 16 bytes, as Corral's need not.
"""

import argparse
import functools
import itertools
import timeit

from rounds import Contender, compare
from training import WORKLOADS, corral_training, peer, print_ratios
from updates import agent_loop, population_updates, print_speeds

import corral
from corral.training.building import build

DEVICE = "cuda:0"
LAYERS = list(itertools.pairwise((48, 512, 256, 128, 12)))
MINIBATCH = 24_576
"""Of a legged robot with 4,096 envs. Members share it out."""


def graphs(chosen: argparse.Namespace) -> None:
    for members in [2] if chosen.tiny else chosen.members:
        size = {"algo": "sac", "members": members, "device": DEVICE}
        entries = {
            "Loop over agents": [Contender(agent_loop, {**size, "threads": 1})],
            "Stacked": [Contender(population_updates, {**size, "engine": "torch", "graphs": False})],
            "CUDA graph": [Contender(population_updates, {**size, "engine": "torch"})],
        }
        results = compare(entries, chosen.rounds, 0.5)
        print_speeds(f"SAC-64, {members} members", results)
        print(
            f"Result: {members} members, {results.ratio('CUDA graph', 'Loop over agents'):.1f}x a loop over agents"
        )


def pong(chosen: argparse.Namespace) -> None:
    workload = WORKLOADS["pong"] | {"device": DEVICE}
    if chosen.tiny:
        workload["shape"] = {"envs": 2, "fragment_steps": 128, "epochs": 1, "minibatch": 256}
    entries = {
        "Corral": [
            Contender(corral_training, workload | {"precision": "tf32"})
        ],  # As cuDNN rounds for the peer.
        "Stable-Baselines3": peer("stable_baselines3", workload),
    }
    results = compare(entries, chosen.rounds, 1.0)
    print_ratios("pong", results, "Corral")
    ratio = results.ratio("Corral", "Stable-Baselines3")
    print(f"Result: {results.rate('Corral'):,.0f} steps/s, {ratio:.2f}x Stable-Baselines3")


def threshold(chosen: argparse.Namespace) -> None:
    width = 8 if chosen.tiny else 256
    for members in [2] if chosen.tiny else (1, 4, 16):
        workload = {"env": "Pendulum-v1", "algo": "sac", "population": members}
        with build(corral.Config(**workload, sac={"hidden": (width, width), "batch": width})) as trainer:
            taken = trainer.device
        entries = {
            device: [Contender(corral_training, workload | {"width": width, "device": device})]
            for device in ("cpu", DEVICE)
        }
        ratio = compare(entries, chosen.rounds, 0.5).ratio(DEVICE, "cpu")
        print(
            f"Result: {members} x SAC-{width}: the GPU has {ratio:.2f}x the cores' speed, and auto takes {taken}"
        )


def gradient_ms(members: int, samples: int, offset: int, rounds: int) -> float:
    """Of an actor's products, with each member's weights `offset` floats after those before."""
    import torch

    from corral.learning.arithmetic import gpu_arithmetic
    from corral.policy.torch.graphs import graphed

    sizes = [offset, *(inputs * outputs for inputs, outputs in LAYERS)]
    parameters = torch.full((members, sum(sizes)), 0.01, device=DEVICE, requires_grad=True)
    inputs = torch.randn(members, samples, LAYERS[0][0], device=DEVICE)

    @functools.partial(graphed, device=DEVICE)
    def gradient() -> torch.Tensor:
        pieces = zip(parameters.split(sizes, dim=1)[1:], LAYERS, strict=True)
        outputs = functools.reduce(torch.bmm, (piece.unflatten(1, shape) for piece, shape in pieces), inputs)
        return torch.autograd.grad(outputs.sum(), parameters)[0]

    def twenty() -> None:
        for _ in range(20):
            gradient()
        torch.cuda.synchronize()

    with gpu_arithmetic(DEVICE, "tf32"):
        return 1000 * min(timeit.repeat(twenty, number=1, repeat=1 + rounds)) / 20


def alignment(chosen: argparse.Namespace) -> None:
    for members in [2] if chosen.tiny else (1, 4, 32):
        samples = 4 if chosen.tiny else MINIBATCH // members
        aligned, shifted = (gradient_ms(members, samples, offset, chosen.rounds) for offset in (4, 1))
        print(
            f"Result: {members} members: {aligned:.2f} ms aligned, and {shifted / aligned:.2f}x that if not"
        )


def main() -> None:
    parts = {part.__name__: part for part in (graphs, pong, threshold, alignment)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--members", type=int, nargs="+", default=[1, 16, 128])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tiny", action="store_true", help="rehearse")
    chosen = parser.parse_args()
    if unknown := set(chosen.parts) - set(parts):
        parser.error(f"{', '.join(unknown)} is not one of {', '.join(parts)}")
    if chosen.tiny:
        chosen.rounds = 1
    for name in chosen.parts:
        parts[name](chosen)


if __name__ == "__main__":
    main()
