"""Timings on the first GPU.

    python benchmarks/gpu.py [graphs] [pong] [threshold] [alignment] [--members 1 16 128] [--rounds N] [--tiny]

`graphs`: a population's updates with and without CUDA graphs, against a loop over agents.
`pong`: PPO beside Stable-Baselines3, which this part needs.
`threshold`: SAC's and PPO's updates on the cores and on the GPU, around the size at which `auto` changes over.
`alignment`: what TF32 loses where members' weights do not start at a multiple of 16 bytes, as Corral's need not.
"""

import argparse
import functools
import itertools
import timeit

from rounds import Contender, compare, print_table
from training import WARM_UP_STEPS, WORKLOADS, corral_config, corral_training, peer, print_ratios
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


def learning_ms(config: corral.Config, window_s: float) -> float:
    """Of the update after one fragment."""
    with build(config) as trainer:
        while trainer.step < 4 * WARM_UP_STEPS:
            trainer.learn(trainer.collect())
        before_s, updates = trainer.learning_s, 0
        while trainer.learning_s - before_s < window_s:
            trainer.learn(trainer.collect())
            updates += 1
        return 1000 * (trainer.learning_s - before_s) / updates


def threshold(chosen: argparse.Namespace) -> None:
    sizes = [(8, 2)] if chosen.tiny else list(itertools.product((64, 128, 256), (1, 4, 16)))
    rows = []
    for algo, (width, members) in itertools.product(("sac", "ppo"), sizes):
        shape = {"envs": 8, "fragment_steps": 32, "epochs": 8, "minibatch": 256} if algo == "ppo" else None
        config = functools.partial(
            corral_config, "Pendulum-v1", algo, width, shape, population=members, backend="inline"
        )
        with build(config()) as trainer:
            taken, work = trainer.device, trainer.learner.step_size().work
        on_cores, on_gpu = (learning_ms(config(device=device), 0.2) for device in ("cpu", DEVICE))
        rows.append([f"{members} x {algo}-{width}", f"{work:.1e}", f"{on_cores:.1f}", f"{on_gpu:.1f}", taken])
        print(f"Result: {rows[-1][0]}: the GPU has {on_cores / on_gpu:.2f}x the speed, auto takes {taken}")
    print_table(["", "A step's work", "ms on the cores", "ms on the GPU", "auto takes"], rows)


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
