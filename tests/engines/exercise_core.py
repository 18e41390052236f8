"""Calls every kernel of a core with odd sizes, and with every argument spoiled in turn.

Run as a script, it loads the cores in the folder given, so that a sanitizer can watch them.
"""

import importlib
import itertools
import sys

import numpy as np

_PPO_SWITCHES = ("clips_apart", "steps_deviations", "adapts_at_once", "holds_actor")
_ONLY_PPOS = (*_PPO_SWITCHES, "adam_epsilon", "adapted_rate", "old_normals")


def size_of(sizes):
    return sum((inputs + 1) * outputs for inputs, outputs in itertools.pairwise(sizes))


def memory_of(generator, inputs):
    """A memory's kind, its sizes, the number of its parameters and the width of its state."""
    kind, gates, parts = [("gru", 3, 1), ("lstm", 4, 2)][generator.integers(2)]
    units, layers = int(generator.choice([1, 5, 16, 23, 32])), int(generator.integers(1, 3))
    rows = inputs + (2 * layers - 1) * units + 2 * layers
    return kind, [inputs, units, layers], rows * gates * units, parts * units * layers


def valid_calls(generator, samples=None):
    def floats(*shape):
        return generator.random(shape, np.float32)

    def state(size):
        return {
            "parameters": floats(members, size) - 0.5,
            "first_moments": floats(members, size),
            "second_moments": floats(members, size),
            "optimiser_steps": np.zeros(members, np.int64),
        }

    members, inputs, width, count, threads = (
        int(generator.integers(2, high)) for high in (4, 20, 19, 140, 13)
    )
    count = samples or count
    hidden = generator.integers(1, 80, generator.integers(3)).tolist()
    common = {"activation": str(generator.choice(["tanh", "relu", "elu", "silu"])), "threads": threads}
    actor, critic = [inputs, *hidden, width], [inputs, *hidden, 1]
    normalised = {"normalises_layers": bool(generator.integers(2))}
    owners = generator.integers(members, size=10 * count)
    owners[0] = members - 1  # Or parameters that lack the last member would be sound.
    rows = {"members": owners, "features": floats(len(owners), inputs), "outputs": floats(len(owners), width)}
    yield (
        "forward",
        {"sizes": actor, "parameters": floats(members, size_of(actor)), **rows, **common, **normalised},
    )
    kind, sizes, memory_size, state_width = memory_of(generator, inputs)
    steps = next((length for length in (5, 4, 3, 2) if count % (2 * length) == 0), 1)
    arguments = {
        "parameters": floats(members, memory_size) - 0.5,
        "members": np.sort(owners[:count]),
        "features": floats(count, 3, inputs),
        "starts": floats(count, 3) < 0.2,
        "first_states": floats(count, state_width),
        "states": floats(count, 3, state_width),
        "inputs": floats(count, 3, sizes[1] + inputs),
    }
    yield "remember", {"kind": kind, "sizes": sizes, **arguments, "threads": threads}
    for categories, is_masked in (([], False), ([1, width - 1], False), ([width // 2, 1], True)):
        continuous = width - sum(categories)
        widths = {
            "features": inputs,
            "critic_features": inputs,
            "actions": len(categories) + continuous,
            "samples": 5,
        }
        arguments = {
            **state(size_of(actor) + size_of(critic) + continuous),
            **{name: floats(members, count, columns) for name, columns in widths.items()},
            "masks": floats(members, count, sum(categories)).round() if is_masked else None,
            "old_normals": None if categories else floats(members, count, 2 * width),
            **{name: bool(generator.integers(2)) for name in _PPO_SWITCHES},
            "adam_epsilon": 2.0**-17,
            "order": generator.integers(count, size=(members, 2, count), dtype=np.uint32),
            "minibatch": samples or int(generator.integers(1, 200)),
            "adapted_rate": floats(members),
            "settings": 2 * floats(members, 11),
            "totals": floats(members, 8),
            **dict.fromkeys(("mirror_sources", "mirror_signs", "mirror_offsets")),
        }
        if count % 2 == 0:
            arguments["minibatch"] += arguments["minibatch"] % 2
            arguments["mirror_sources"] = generator.permutation(width)
            arguments |= {"mirror_signs": floats(width), "mirror_offsets": floats(width)}
        arguments |= {"actor": actor, "critic": critic, "categories": categories, **common}
        arguments |= {
            "memory": "none",
            "memory_sizes": [],
            "sequence_steps": 1,
            "states": None,
            "starts": None,
        }
        yield "ppo", arguments
    actor, critic = ([sizes[1] + inputs, *hidden, outputs] for outputs in (width, 1))
    arguments = arguments | state(size_of(actor) + size_of(critic) + continuous + memory_size)
    arguments |= {"memory": kind, "memory_sizes": sizes, "sequence_steps": steps}
    arguments |= {"states": floats(members, count, state_width), "starts": floats(members, count) < 0.2}
    arguments["minibatch"] += -arguments["minibatch"] % (2 * steps)
    arguments |= {"actor": actor, "critic": critic}
    yield "ppo", arguments
    arguments = {
        name: one for name, one in arguments.items() if name not in _ONLY_PPOS and "mirror" not in name
    }
    arguments |= {"is_bounded": count % 2 == 0, "settings": floats(members, 2), "totals": floats(members, 5)}
    yield "imitate", arguments
    actor, critic = [inputs, *hidden, 2 * width], [inputs + width, *hidden, int(generator.choice([1, 2, 21]))]
    widths = {"features": inputs, "next_features": inputs, "outcomes": 3}
    widths |= dict.fromkeys(("actions", "noise", "next_noise"), width)
    arguments = {
        **state(size_of(actor) + 2 * size_of(critic) + 1),
        **{name: floats(members, 2, count, columns) for name, columns in widths.items()},
        "targets": floats(members, 2 * size_of(critic)),
        "settings": floats(members, 9).round(),  # Some then have one critic.
        "totals": floats(members, 4),
    }
    common |= {"first_update": int(generator.integers(9)), "policy_delay": 2}
    yield "sac", {"actor": actor, "critic": critic, "value_limit": 0.5, **arguments, **common, **normalised}
    actor, critic = [inputs, *hidden, width], [inputs + width, *hidden, 1]
    arguments = arguments | state(2 * size_of(actor) + 4 * size_of(critic))
    arguments |= {
        "noise": floats(2, count, width),
        "settings": floats(members, 6),
        "totals": floats(members, 3),
    }
    arguments["optimiser_steps"] = np.zeros((members, 2), np.int64)
    del arguments["targets"], arguments["next_noise"], common["activation"]
    yield "td3", {"actor": actor, "critic": critic, **arguments, **common}
    heads = {name: bool(generator.integers(2)) for name in ("is_double", "duelling", "normalises_layers")}
    heads |= {"atoms": int(generator.choice([1, 2, 21])), "lowest_return": -0.5, "highest_return": 0.7}
    options = width + 1
    sizes = [inputs, *hidden, (options + heads["duelling"]) * heads["atoms"]]
    widths = {"features": inputs, "next_features": inputs, "actions": 1, "outcomes": 3, "next_mask": options}
    arguments = {
        **state(2 * size_of(sizes)),
        **{name: floats(members, 2, count, columns) for name, columns in widths.items()},
        **{name: floats(members, 2, count) for name in ("weights", "errors")},
        "optimiser_steps": np.zeros((members, 1), np.int64),
        "settings": floats(members, 4),
        "totals": floats(members, 2),
    }
    yield (
        "dqn",
        {"sizes": sizes, **heads, **arguments, "first_update": 3, "target_period": 2, "threads": threads},
    )


def spoiled(argument, name):
    if isinstance(argument, np.ndarray):
        yield from (
            argument[..., :-1].copy(),
            argument[:-1].copy(),
            argument[None],
            argument.astype(np.float64),
        )
        yield np.repeat(argument, 2, axis=-1)[..., ::2]
        if argument.dtype == np.uint32 or (
            argument.dtype == np.int64 and name in ("forward", "remember")
        ):  # Indices.
            yield from (argument + 1000, -argument - 1)
    elif isinstance(argument, str):
        yield "gelu"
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
        getattr(core, name)(**arguments)
        if "outcomes" in arguments:  # A NaN must not become the index of an atom.
            getattr(core, name)(**arguments | {"outcomes": arguments["outcomes"] * np.float32(np.nan)})
        for key, argument in arguments.items():
            for bad in spoiled(argument, name):
                try:
                    getattr(core, name)(**arguments | {key: bad})
                except (TypeError, ValueError):
                    refused += 1
                else:
                    raise AssertionError(f"{name} took {bad!r} as {key}")
    return refused


if __name__ == "__main__":
    sys.path.insert(0, sys.argv[1])
    print(sum(exercise(importlib.import_module(f"_{name}"), 15) for name in sys.argv[2:]))
