"""The fused SAC-256 update on one thread, against OpenBLAS doing only that update's matrix products.

python benchmarks/kernels.py
"""

import itertools
import os
import timeit

import numpy as np
from rounds import Contender, Tick, compare, print_table

import corral
from corral import fused
from corral.training.building import build

BATCH, ACTOR, CRITIC = 256, (17, 256, 256, 12), (23, 256, 256, 1)


def products() -> list[tuple[int, int, int]]:
    """(rows, inner, columns) of each product in one update."""

    def forward(sizes: tuple[int, ...]) -> list[tuple[int, int, int]]:
        return [(BATCH, inputs, outputs) for inputs, outputs in itertools.pairwise(sizes)]

    def to_parameters(sizes: tuple[int, ...]) -> list[tuple[int, int, int]]:
        return [(inputs, BATCH, outputs) for inputs, outputs in itertools.pairwise(sizes)] + forward(
            sizes[:0:-1]
        )

    to_actions = forward((*CRITIC[:0:-1], ACTOR[-1] // 2))
    return (
        2 * forward(ACTOR)
        + to_parameters(ACTOR)
        + 2 * (3 * forward(CRITIC) + to_parameters(CRITIC) + to_actions)
    )


def whole_update(tick: Tick) -> None:
    own = {"warm_up_steps": 0, "replay_steps": 100_000}
    with build(corral.Config(env="HalfCheetah-v5", algo="sac", sac=own, threads=1)) as trainer:
        fragment = trainer.collect()
        for number in itertools.count():
            trainer.learner.update(fragment, number)
            tick(trainer.learner.fragment_steps)


def open_blas(tick: Tick) -> None:
    """Each product gets its quickest memory order, and operands that stay in the cache."""

    def quickest(rows: int, inner: int, columns: int) -> tuple[np.ndarray, ...]:
        shapes = (rows, inner), (inner, columns), (rows, columns)
        choices = [
            tuple(np.ones(shape, np.float32, order) for shape, order in zip(shapes, orders, strict=True))
            for orders in itertools.product("CF", repeat=3)
        ]
        return min(choices, key=lambda one: min(timeit.repeat(lambda: np.matmul(*one), number=3, repeat=9)))

    operands = {shape: quickest(*shape) for shape in set(products())}
    update = [operands[shape] for shape in products()]
    while True:
        for one in update:
            np.matmul(*one)
        tick(1)


if __name__ == "__main__":
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):  # They would keep it from its best kernels.
        os.environ.pop(name, None)
    entries = {
        "OpenBLAS, products only": [Contender(open_blas, variables={"OPENBLAS_NUM_THREADS": "1"})],
        **{
            f"fused, {name}": [Contender(whole_update, variables={"CORRAL_INSTRUCTION_SET": name})]
            for name in fused.supported()
        },
    }
    results, operations = compare(entries, 9, 0.3), 2 * np.prod(products(), axis=1).sum()
    rows = [
        [one, f"{results.rate(one) * operations / 1e9:.0f}", f"{results.ratio(one, next(iter(entries))):.0%}"]
        for one in entries
    ]
    print_table(["SAC-256, one thread", "GFLOP/s", "Of OpenBLAS"], rows)
