"""Times every feature through the interface that users call, beside its fastest peer or else the limit.

    python benchmarks/wide.py [ROW ...] [--list] [--rounds N] [--out FILE] [--rltools PYTHON [--openblas FOLDER]]

It prints one table, worst ratio first, and needs about 12 minutes on two idle cores. A ROW may be a pattern, such as
'lstm*'. Those that end in -16 have 16 members. Each result is added to FILE as it comes, as a line of JSON.

A peer that is not installed is left out, and the table says so. Most come with

    pip install -c constraints.txt -e ".[dev]" sb3-contrib sbx-rl supersuit gymnax toolz
    pip install --no-deps rejax distrax chex

RLtools cannot load MKL beside torch, so its PYTHON is that of an environment with only
`pip install "rltools[mkl]" gymnasium mujoco imageio packaging psutil`. It is also tried with the libblas.so in FOLDER,
such as /usr/lib/x86_64-linux-gnu/openblas-pthread from Debian's libopenblas-dev. Sample Factory needs an older
Gymnasium, so --sample-factory names the Python of one with `pip install sample-factory==2.1.1 mujoco imageio`.
"""

import argparse
import contextlib
import fnmatch
import importlib.util
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import stepping
import training
import using
from rltools_training import rltools_training
from rounds import Contender, compare, print_table
from sample_factory_training import sample_factory_training
from stepping import limit
from training import ONE_JAX_THREAD, SHORT_SHAPE, WORKLOADS

from corral.devices.machine import usable_cores

MEMBERS = 16
CORRAL, LIMIT, SB3 = "Corral", "The limit", "Stable-Baselines3"
LIBRARIES = {SB3: "stable_baselines3", "sb3-contrib": "sb3_contrib", "SBX": "sbx"}
PACKAGES = LIBRARIES | {"rejax": "rejax", "EnvPool": "envpool", f"{SB3} with SuperSuit": "supersuit"}
"""What each peer needs in this Python."""
BATCHED_SHAPE = {"envs": 1024, "fragment_steps": 32, "epochs": 1, "minibatch": 4096}

Entries = dict[str, list[Contender]]
"""By name, each contender's variants, of which the quickest counts. None at all if it is not installed."""


class Row(NamedTuple):
    work: str
    corral: Contender
    others: Entries
    unit: str = "steps"


def training_rows(chosen: argparse.Namespace) -> dict[str, Row]:
    def row(work: str, name: str, *peers: str, members: int = 1, theirs: Any = None, **ours: Any) -> Row:
        workload = WORKLOADS[name]
        others = {
            peer: _rltools(chosen, name, members)
            if peer == "RLtools"
            else training.peer(LIBRARIES[peer], workload | (theirs or {}), members)
            for peer in peers
        }
        contender = _training(**workload, **ours, population=members)
        return Row(work, contender, others)

    def with_limit(one: Row, env: str, count: int) -> Row:
        return one._replace(others=one.others | {LIMIT: limit(env, count)})

    cheetah, many = "HalfCheetah-v5", {"members": MEMBERS}
    own_td3 = {"subclass": "own_code:ScaledTD3"}
    own_networks = dict.fromkeys(("actor", "critic"), "own_code:with_layer_norm")
    appo = WORKLOADS["ppo-large"] | {"algo": "appo"}
    tictactoe, spread = "pettingzoo.classic.tictactoe_v3:env", "mpe2.simple_spread_v4:parallel_env"
    supersuit = [
        Contender(training.supersuit_training, {"env": spread, "processes": count})
        for count in (0, usable_cores())
    ]
    return {
        "ppo": row("PPO on HalfCheetah", "ppo", SB3, "SBX", "RLtools"),
        "ppo-16": with_limit(row("PPO on HalfCheetah", "ppo", "RLtools", **many), cheetah, 16 * MEMBERS),
        "ppo-large": row("PPO on HalfCheetah, large batches", "ppo-large", SB3, "SBX"),
        "appo": Row(
            "APPO on HalfCheetah, large batches",
            _training(**appo),
            {"Sample Factory": _sample_factory(chosen, appo["shape"]), LIMIT: limit(cheetah, 64)},
        ),
        "a3c": row("A3C on HalfCheetah, beside A2C", "a3c", SB3),
        "sac-64": row("SAC, 64x64, on Pendulum", "sac-64", SB3, "SBX", "RLtools"),
        "sac-64-16": row("SAC, 64x64, on Pendulum", "sac-64", SB3, "RLtools", **many),
        "sac-256": row("SAC, 256x256, on HalfCheetah", "sac-256", SB3, "SBX", "RLtools"),
        "td3-64": row("TD3, 64x64, on Pendulum", "td3-64", SB3, "SBX"),
        "dqn": row("DQN on CartPole", "dqn", SB3, "SBX"),
        "masks": row("PPO with masks on Taxi", "masks", "sb3-contrib"),
        "lstm": row("PPO with an LSTM of 64 on CartPole", "lstm", "sb3-contrib"),
        "lstm-16": row("PPO with an LSTM of 64 on CartPole", "lstm", "sb3-contrib", **many),
        "gru": Row(
            "Default PPO with a GRU on CartPole, whose limit is the same without",
            _training(env="CartPole-v1", algo="ppo", memory="gru"),
            {LIMIT: [_training(env="CartPole-v1", algo="ppo")]},
        ),
        "grid": row("PPO with the grid CNN on MinAtar", "grid", SB3),
        "pong": row("PPO with the CNN on Pong", "pong", SB3),
        "own-td3": row("A subclass of TD3, 64x64", "td3-64", SB3, **own_td3),
        "own-td3-16": row("A subclass of TD3, 64x64", "td3-64", SB3, **many, **own_td3),
        "own-td3-256": row("A subclass of TD3, 256x256", "td3-256", SB3, **own_td3),
        "own-networks": row("PPO with LayerNorm", "ppo", SB3, theirs={"layer_norm": True}, **own_networks),
        "own-loss": row("PPO with a loss that the peer lacks", "ppo", SB3, extra_loss="own_code:smoothness"),
        "imitation": Row(
            "A student and its teacher on HalfCheetah",
            Contender(training.corral_imitation, {"env": cheetah}),
            {LIMIT: limit(cheetah, 16)},
        ),
        "self-play": Row(
            "PPO on tic-tac-toe",
            _training(env=tictactoe, algo="ppo", shape=SHORT_SHAPE, self_play=True),
            {LIMIT: limit(tictactoe, 16)},
        ),
        "team": Row(
            "PPO on simple_spread",
            _training(env=spread, algo="ppo", shape=SHORT_SHAPE),
            {f"{SB3} with SuperSuit": supersuit},
        ),
    }


def batched_rows() -> dict[str, Row]:
    def row(family: str, members: int = 1, workers: int = 1) -> Row:
        shape = BATCHED_SHAPE | {key: BATCHED_SHAPE[key] // members for key in ("envs", "minibatch")}
        copies = min(members, usable_cores())
        rejax = [
            Contender(training.rejax_training, {"shape": shape, "members": members}),
            Contender(
                training.rejax_training,
                {"shape": shape, "members": members // copies},
                copies,
                ONE_JAX_THREAD,
            ),
        ]
        env = f"{family}/CartPole-v1"
        ours = _training(env=env, algo="ppo", shape=shape, population=members, workers=workers)
        return Row(
            f"PPO on 1,024 rows of {env}" + f", {workers} workers" * (workers > 1), ours, {"rejax": rejax}
        )

    return {
        "vector": row("vector"),
        "vector-workers": row("vector", workers=2),
        "vector-16": row("vector", MEMBERS),
        "gymnax": row("gymnax"),
        "gymnax-workers": row("gymnax", workers=2),
    }


def stepping_rows() -> dict[str, Row]:
    def row(env: str, count: int, ours: Callable[..., None] = stepping.lock_step, call: str = "step") -> Row:
        size = {"env": env, "count": count}
        kinds = {"Gymnasium": ["SyncVectorEnv", *["AsyncVectorEnv"] * (count <= 16)], "EnvPool": ["envpool"]}
        others = {
            name: [Contender(stepping.lock_step, size | {"kind": kind}) for kind in own]
            for name, own in ({LIMIT: ["batched"]} if env.startswith("vector/") else kinds).items()
        }
        arguments = size | ({"kind": "corral"} if ours is stepping.lock_step else {})
        return Row(f"`{call}` on {count:,} of {env}", Contender(ours, arguments), others)

    return {
        "step-cartpole": row("CartPole-v1", 8),
        "step-cheetah": row("HalfCheetah-v5", 64),
        "step-pong": row("ALE/Pong-v5", 8),
        "step-vector": row("vector/CartPole-v1", 1024),
        "send-cheetah": row("HalfCheetah-v5", 8, stepping.first_ready, "send"),
        "share": row("vector/CartPole-v1", 1024, stepping.shared, "share"),
    }


def using_rows() -> dict[str, Row]:
    def sampler(env: str, count: int) -> Row:
        size = {"env": env, "count": count}
        loop = {"A loop over Gymnasium": [Contender(using.sampling_in_a_loop, size)]}
        return Row(f"`Sampler` on {count} of {env}", Contender(using.sampling, size), loop)

    def evaluate(env: str, members: int = 1) -> Row:
        ours = Contender(using.evaluating, {"env": env, "members": members})
        peer = Contender(using.peer_evaluating, {"env": env}, copies=min(members, usable_cores()))
        return Row(f"`evaluate`, {using.EPISODES} episodes of {env}", ours, {SB3: [peer]}, "episodes")

    def policy(rows: int, memory: str = "none") -> Row:
        size = {"env": "HalfCheetah-v5", "rows": rows, "memory": memory}
        work = f"`policy(observation)`, a batch of {rows:,}, memory: {memory}"
        peer = {
            SB3 if memory == "none" else "sb3-contrib": [Contender(using.acting, size | {"is_peer": True})]
        }
        return Row(work, Contender(using.acting, size), peer, "calls")

    def script(work: str, scripts: dict[str, str]) -> Row:
        ours, peer = (Contender(using.running, {"script": scripts[name]}) for name in (CORRAL, SB3))
        return Row(work, ours, {SB3: [peer]}, "runs")

    return {
        "sampler": sampler("Pendulum-v1", 8),
        "sampler-large": sampler("HalfCheetah-v5", 64),
        "evaluate": evaluate("Pendulum-v1"),
        "evaluate-16": evaluate("Pendulum-v1", MEMBERS),
        "evaluate-large": evaluate("HalfCheetah-v5"),
        "policy": policy(1),
        "policy-large": policy(1024),
        "policy-lstm": policy(1, "lstm"),
        "start-up": script("A new Python, to the end of PPO's first update", using.STARTS),
        "resume": script(f"A new Python resumes SAC with {using.REPLAY_STEPS:,} steps", using.RESUMES),
    }


def _training(**workload: Any) -> Contender:
    return Contender(training.corral_training, workload, runs_ahead=workload["algo"] in ("appo", "a3c"))


def _rltools(chosen: argparse.Namespace, name: str, members: int) -> list[Contender]:
    libraries = {"MKL": {"RL_TOOLS_FORCE_MKL": "1"}} if chosen.rltools else {}
    if chosen.rltools and chosen.openblas:
        paths = dict.fromkeys(("LIBRARY_PATH", "LD_LIBRARY_PATH"), chosen.openblas)
        libraries["OPENBLAS"] = paths | {"RL_TOOLS_DISABLE_MKL": "1"}
    return [
        Contender(
            rltools_training,
            {**WORKLOADS[name], "build": f"{name}_{library}".replace("-", "_")},
            copies=min(members, usable_cores()),
            variables=variables | {f"{library}_NUM_THREADS": str(threads)},
            python=chosen.rltools,
        )
        for library, variables in libraries.items()
        for threads in sorted({1, usable_cores() if members == 1 else 1})
    ]


def _sample_factory(chosen: argparse.Namespace, shape: dict[str, int]) -> list[Contender]:
    cores = min(1 << usable_cores().bit_length() - 1, 8)
    layouts = [
        {"num_workers": 1, "worker_num_splits": 1, "batched_sampling": True, "serial_mode": True},
        {"num_workers": 1, "worker_num_splits": 2, "batched_sampling": True, "async_rl": True},
        {"num_workers": cores, "worker_num_splits": 1, "batched_sampling": True, "async_rl": True},
        {"num_workers": cores, "worker_num_splits": 2, "batched_sampling": False, "async_rl": True},
        {"num_workers": 8, "worker_num_splits": 2, "batched_sampling": False},  # Its own example's.
    ]
    return [
        Contender(
            sample_factory_training,
            {"shape": shape, "layout": layout},
            variables={"OMP_NUM_THREADS": "1"},  # What its own processes choose, outside serial mode.
            python=chosen.sample_factory,
            runs_ahead=True,
        )
        for layout in layouts
        if chosen.sample_factory
    ]


def all_rows(chosen: argparse.Namespace) -> dict[str, Row]:
    return training_rows(chosen) | batched_rows() | stepping_rows() | using_rows()


def measure(name: str, row: Row, rounds: int, window_s: float) -> dict[str, Any]:
    """A row's result. `beside` is its fastest peer, or the limit if it has none."""
    others = {
        other: variants
        for other, variants in row.others.items()
        if variants and importlib.util.find_spec(PACKAGES.get(other, "corral"))
    }
    result = {"row": name, "work": row.work, "unit": row.unit, "lacks": sorted(row.others.keys() - others)}
    if not others:
        return result
    started = time.monotonic()
    try:
        results = compare({CORRAL: [row.corral]} | others, rounds, window_s, warm_ups=1, trials=1)
    except SystemExit as failure:
        print(failure, file=sys.stderr)
        return result | {"failure": str(failure)}
    ratios = {other: results.ratio(CORRAL, other) for other in others}
    return result | {
        "beside": min(others, key=lambda other: (other == LIMIT, ratios[other])),
        "ratios": ratios,
        "rates": {one: results.rate(one) for one in results.rates},
        "seconds": round(time.monotonic() - started),
    }


def cells(result: dict[str, Any]) -> list[str]:
    start, notes = [result["row"], result["work"]], [f"{one}: not installed" for one in result["lacks"]]
    if "ratios" not in result:
        return [*start, "failed" if "failure" in result else "", "", "", "; ".join(notes)]
    ratios, rates, beside = result["ratios"], result["rates"], result["beside"]
    notes = [f"{other}: {ratio:.2f}x" for other, ratio in ratios.items() if other != beside] + notes
    ours, theirs = (f"{rates[one]:,.{0 if rates[one] >= 100 else 2}f}" for one in (CORRAL, beside))
    figures = [f"{ours} {result['unit']}/s", f"{beside}: {theirs}", f"**{ratios[beside]:.2f}x**"]
    return [*start, *figures, "; ".join(notes)]


def absolute(path: str) -> str:
    """Contenders run in folders of their own. A link is kept, since it may lead out of its environment."""
    return str(Path(path).absolute())


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", default=["*"])
    parser.add_argument("--list", action="store_true", help="name the rows, and time nothing")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--window", type=float, default=0.5, metavar="SECONDS", help="of each turn")
    parser.add_argument("--out", metavar="FILE", type=Path)
    parser.add_argument("--rltools", metavar="PYTHON", type=absolute)
    parser.add_argument("--openblas", metavar="FOLDER", type=absolute)
    parser.add_argument("--sample-factory", metavar="PYTHON", type=absolute)
    return parser


def main() -> None:
    parser = make_parser()
    chosen = parser.parse_args()
    rows = all_rows(chosen)
    if unknown := [pattern for pattern in chosen.rows if not fnmatch.filter(rows, pattern)]:
        parser.error(f"there is no row {unknown[0]}. Choose from: {', '.join(rows)}")
    names = dict.fromkeys(name for pattern in chosen.rows for name in fnmatch.filter(rows, pattern))
    if chosen.list:
        print_table(["Row", "Work"], [[name, rows[name].work] for name in names])
        return
    results = []
    with contextlib.suppress(KeyboardInterrupt):
        for name in names:
            results.append(measure(name, rows[name], chosen.rounds, chosen.window))
            print(*cells(results[-1]), sep=" | ", file=sys.stderr)
            if chosen.out:
                with chosen.out.open("a") as stream:
                    print(json.dumps(results[-1]), file=stream)
    results.sort(key=lambda one: one["ratios"][one["beside"]] if "ratios" in one else 0)
    print_table(["Row", "Work", "Corral", "Beside", "Ratio", "Others"], [cells(one) for one in results])
    sys.exit(any("failure" in one for one in results))


if __name__ == "__main__":
    main()
