"""Calls every kernel of a core with odd sizes, and with every argument spoiled in turn.

Run as a script, it loads the cores in the folder given, so that a sanitizer can watch them.
"""

import importlib
import itertools
import sys

import numpy as np


def size_of(sizes):
    return sum((inputs + 1) * outputs for inputs, outputs in itertools.pairwise(sizes))


def valid_calls(generator):
    def floats(*shape):
        return generator.random(shape, np.float32)

    def state(size):
        return [
            floats(members, size) - 0.5,
            floats(members, size),
            floats(members, size),
            np.zeros(members, np.int64),
        ]

    members, inputs, width, count, threads = (
        int(generator.integers(2, high)) for high in (4, 20, 19, 140, 9)
    )
    hidden, relu = generator.integers(1, 80, generator.integers(3)).tolist(), bool(generator.integers(2))
    actor, critic = [inputs, *hidden, width], [inputs, *hidden, 1]
    owners = generator.integers(members, size=10 * count)
    rows = [owners, floats(len(owners), inputs), floats(len(owners), width)]
    yield "forward", [actor, relu, floats(members, size_of(actor) + 1), 1, *rows, threads]
    for categories in ([], [1, width - 1]):
        size = size_of(actor) + size_of(critic) + (0 if categories else width)
        tables = [floats(members, count, columns) for columns in (inputs, len(categories) or width, 4)]
        order = generator.integers(count, size=(members, 2, count), dtype=np.uint32)
        rest = [int(generator.integers(1, 200)), 2 * floats(members, 6), floats(members, 6), threads]
        yield "ppo", [actor, critic, relu, categories, *state(size), *tables, order, *rest]
    actor, critic = [inputs, *hidden, 2 * width], [inputs + width, *hidden, 1]
    trained = [*state(size_of(actor) + 2 * size_of(critic) + 1), floats(members, 2 * size_of(critic))]
    tables = [floats(members, 2, count, columns) for columns in (inputs, inputs, width, 3, width, width)]
    yield "sac", [actor, critic, relu, *trained, *tables, floats(members, 6), floats(members, 4), threads]


def spoiled(argument, name):
    if isinstance(argument, np.ndarray):
        yield from (
            argument[..., :-1].copy(),
            argument[:-1].copy(),
            argument[None],
            argument.astype(np.float64),
        )
        yield np.repeat(argument, 2, axis=-1)[..., ::2]
        if argument.dtype == np.uint32 or (argument.dtype == np.int64 and name == "forward"):  # Indices.
            yield from (argument + 1000, -argument - 1)
    elif isinstance(argument, list) and argument:
        yield from (
            [argument[0] + 1, *argument[1:]],
            [0] * len(argument),
            [1 << 62] * len(argument),
            argument[:1],
        )


def exercise(core, rounds):
    """Returns how many bad calls were refused. One that is not refused is an error."""
    generator, refused = np.random.default_rng(0), 0
    for name, arguments in itertools.chain(*(valid_calls(generator) for _ in range(rounds))):
        getattr(core, name)(*arguments)
        for position, argument in enumerate(arguments):
            for bad in spoiled(argument, name):
                try:
                    getattr(core, name)(*arguments[:position], bad, *arguments[position + 1 :])
                except (TypeError, ValueError):
                    refused += 1
                else:
                    raise AssertionError(f"{name} took {bad!r} as its argument {position}")
    return refused


if __name__ == "__main__":
    sys.path.insert(0, sys.argv[1])
    print(sum(exercise(importlib.import_module(f"_{name}"), 15) for name in sys.argv[2:]))
