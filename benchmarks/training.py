"""Training speed beside Stable-Baselines3, SBX, Sample Factory and RLtools, with start-up excluded.

    python benchmarks/training.py [ppo] [ppo-large] [sac-256] [sac-64] [pong] [torch] [--rounds N]
    python benchmarks/training.py [appo] [appo-large] --sample-factory PYTHON
    python benchmarks/training.py rltools --rltools PYTHON [--openblas FOLDER]

`ppo-large` and `appo-large` have Sample Factory's own batch shape on both sides. `torch` runs the standard workloads
without Corral's C++ kernels. `pong` gains a row for bf16 on a processor that has it.

Sample Factory needs an older Gymnasium, so its PYTHON is that of an environment with
`pip install sample-factory==2.1.1 mujoco imageio`. RLtools cannot load MKL beside torch, so its environment has only
`pip install "rltools[mkl]" gymnasium mujoco imageio packaging psutil`. It is also tried with the libblas.so in FOLDER,
such as /usr/lib/x86_64-linux-gnu/openblas-pthread from Debian's libopenblas-dev.

Corral runs `corral.train` whole, with normalisation, logging and supervision. The peers run without those.
"""

import argparse
import importlib
from pathlib import Path
from typing import Any

from limit import limit, make
from rltools_training import rltools_training
from rounds import Contender, Results, Tick, compare, print_table
from sample_factory_training import sample_factory_training

import corral
from corral.devices.machine import usable_cores
from corral.host.simulators.atari import preprocess

SAC_ROUND = 32
"""Everyone takes this many steps and then as many updates, which is Corral's default and helps SBX too."""
WARM_UP_STEPS = 256

STANDARD_SHAPE = {"envs": 16, "fragment_steps": 128, "epochs": 10, "minibatch": 64}
LARGE_SHAPE = {"envs": 64, "fragment_steps": 64, "epochs": 2, "minibatch": 1024}
"""What Sample Factory uses for MuJoCo."""
PIXEL_SHAPE = STANDARD_SHAPE | {"epochs": 4, "minibatch": 256}
VECTOR_WORKLOADS = ("ppo", "sac-256", "sac-64")

WORKLOADS: dict[str, dict[str, Any]] = {
    "ppo": {"env": "HalfCheetah-v5", "algo": "ppo", "shape": STANDARD_SHAPE},
    "ppo-large": {"env": "HalfCheetah-v5", "algo": "ppo", "shape": LARGE_SHAPE},
    "sac-256": {"env": "HalfCheetah-v5", "algo": "sac", "width": 256},
    "sac-64": {"env": "Pendulum-v1", "algo": "sac", "width": 64},
    "pong": {"env": "ALE/Pong-v5", "algo": "ppo", "shape": PIXEL_SHAPE},
}


def corral_training(
    tick: Tick,
    env: str,
    algo: str,
    width: int = 64,
    population: int = 1,
    shape: dict[str, int] | None = None,
    **settings: Any,
) -> None:
    if shape:  # Spelt out, so that a workload stays the same when a default changes.
        batches = {name: size for name, size in shape.items() if name != "envs"}
        settings = {"num_envs": shape["envs"], algo: batches | {"hidden": (width, width)}} | settings
    off_policy = {
        algo: {"hidden": (width, width), "batch": width, "warm_up_steps": WARM_UP_STEPS},
        "log_steps": 256,
    }
    last_step = 0

    def on_progress(run: Any) -> None:
        nonlocal last_step
        tick((run.step - last_step) * population)
        last_step = run.step

    settings |= off_policy if algo in ("sac", "td3") else {}
    corral.train(
        corral.Config(env=env, algo=algo, population=population, steps=10**8, **settings), on_progress
    )


def ticking_callback(tick: Tick) -> Any:
    from stable_baselines3.common.callbacks import BaseCallback

    class Ticks(BaseCallback):
        last_step = 0

        def _on_rollout_start(self) -> None:
            if self.model.num_timesteps > 2 * WARM_UP_STEPS:
                tick(self.model.num_timesteps - self.last_step)
            self.last_step = self.model.num_timesteps

        def _on_step(self) -> bool:
            return True

    return Ticks()


def peer_training(
    tick: Tick,
    env: str,
    algo: str,
    library: str,
    threads: int,
    processes: bool,
    width: int = 64,
    shape: dict[str, int] | None = None,
    device: str = "cpu",
) -> None:
    import torch
    from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

    torch.set_num_threads(threads)
    pixels = env.startswith("ALE/")
    factories = [lambda: preprocess(make(env, frameskip=1)) if pixels else make(env)] * (
        shape["envs"] if shape else 1
    )
    envs = SubprocVecEnv(factories, "fork") if processes else DummyVecEnv(factories)
    settings = {"train_freq": SAC_ROUND, "gradient_steps": SAC_ROUND, "learning_starts": WARM_UP_STEPS}
    settings["batch_size"] = width
    if shape:
        settings = {
            "n_steps": shape["fragment_steps"],
            "n_epochs": shape["epochs"],
            "batch_size": shape["minibatch"],
        }
    trainer = getattr(importlib.import_module(library), algo.upper())
    settings |= {"policy": "MlpPolicy", "policy_kwargs": {"net_arch": [width, width]}}
    if pixels:  # Corral's network and settings for images.
        settings |= {"policy": "CnnPolicy", "ent_coef": 0.01}
        settings["policy_kwargs"]["features_extractor_kwargs"] = {"features_dim": 256}
    model = trainer(env=envs, device=device, **settings)
    model.learn(10**8, callback=ticking_callback(tick))


def peer(library: str, workload: dict[str, Any]) -> list[Contender]:
    """JAX has no thread count to set, only a switch for its matrix products."""
    pixels = workload["env"].startswith("ALE/")  # Convolutions are never quicker on fewer threads.
    one_jax_thread = {"XLA_FLAGS": "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1"}
    return [
        Contender(
            peer_training,
            {**workload, "library": library, "threads": threads, "processes": processes},
            variables=one_jax_thread if threads == 1 else {},
        )
        for threads in sorted({usable_cores() if pixels else 1, usable_cores()})
        for processes in (
            [False, True] if workload["algo"] == "ppo" and (threads == 1 or pixels) else [False]
        )
    ]


def print_ratios(title: str, results: Results, ours: str) -> None:
    rows = [[one, f"{results.rate(one):,.0f}", f"{results.ratio(ours, one):.2f}x"] for one in results.rates]
    print_table([title, "Steps/s", f"Ratio of {ours}"], rows)


def compare_peers(name: str, rounds: int) -> None:
    workload = WORKLOADS[name]
    entries = {
        "Corral": [Contender(corral_training, workload)],
        "Stable-Baselines3": peer("stable_baselines3", workload),
        "SBX": peer("sbx", workload),
    }
    print_ratios(name, compare(entries, rounds, 1.0), "Corral")


def compare_with_limit(rounds: int) -> None:
    workload = WORKLOADS["ppo"]
    entries = {
        "Corral, 8 members": [Contender(corral_training, {**workload, "population": 8})],
        "The limit": limit(workload["env"], 8 * workload["shape"]["envs"]),
    }
    results = compare(entries, rounds, 1.0)
    rows = [[one, f"{results.rate(one):,.0f}", f"{results.ratio(one, 'The limit'):.0%}"] for one in entries]
    print_table(["ppo", "Steps/s", "Of the limit"], rows)


def compare_pong(rounds: int) -> None:
    from corral.learning.arithmetic import has_native_bf16  # The other contenders of this file need no torch.

    workload = WORKLOADS["pong"]
    entries = {"Corral": [Contender(corral_training, workload)]}
    if has_native_bf16():
        entries["Corral, bf16"] = [Contender(corral_training, {**workload, "precision": "bf16"})]
    else:
        print("This processor has no bf16 instructions, so that row is left out.\n")
    results = compare(entries | {"Stable-Baselines3": peer("stable_baselines3", workload)}, rounds, 1.0)
    for ours in entries:
        print_ratios("pong", results, ours)


def compare_torch_engine(name: str, rounds: int) -> None:
    """What is left of Corral's lead for a network or a loss that has no kernel."""
    workload = WORKLOADS[name]
    entries = {
        "Corral's torch engine": [
            Contender(corral_training, {**workload, "engine": "torch", "threads": threads})
            for threads in sorted({1, usable_cores()})
        ],
        "Stable-Baselines3": peer("stable_baselines3", workload),
    }
    print_ratios(name, compare(entries, rounds, 1.0), "Corral's torch engine")


def compare_appo(name: str, python: str, rounds: int) -> None:
    """Asynchronous trainers are stopped between their turns, so that none collects in another's time."""
    is_large = name == "appo-large"
    workload = WORKLOADS["ppo-large" if is_large else "ppo"]
    cores = min(1 << usable_cores().bit_length() - 1, 8)
    layouts = [
        {"num_workers": 1, "worker_num_splits": 1, "batched_sampling": True, "serial_mode": True},
        {"num_workers": 1, "worker_num_splits": 2, "batched_sampling": True, "async_rl": True},
        {"num_workers": cores, "worker_num_splits": 1, "batched_sampling": True, "async_rl": True},
        {"num_workers": cores, "worker_num_splits": 2, "batched_sampling": False, "async_rl": True},
    ]
    if is_large:  # Its own example's.
        layouts.append({"num_workers": 8, "worker_num_splits": 2, "batched_sampling": False})
    entries = {
        "Corral's APPO": [Contender(corral_training, {**workload, "algo": "appo"}, runs_ahead=True)],
        "Corral's PPO": [Contender(corral_training, workload)],
        "Sample Factory": [
            Contender(
                sample_factory_training,
                {"shape": workload["shape"], "layout": layout, "keeps_own_settings": is_large},
                variables={"OMP_NUM_THREADS": "1"},  # What its own processes choose, outside serial mode.
                python=python,
                runs_ahead=True,
            )
            for layout in layouts
        ],
    }
    results = compare(entries, rounds, 3.0)
    print_ratios(name, results, "Corral's APPO")
    print("Sample Factory was fastest with", results.chosen["Sample Factory"].arguments["layout"], "\n")


def compare_rltools(name: str, python: str, openblas: str | None, rounds: int) -> None:
    workload = WORKLOADS[name]
    libraries: dict[str, dict[str, str]] = {"MKL": {"RL_TOOLS_FORCE_MKL": "1"}}
    if openblas:
        libraries["OpenBLAS"] = {
            "RL_TOOLS_DISABLE_MKL": "1",
            "LIBRARY_PATH": openblas,
            "LD_LIBRARY_PATH": openblas,
        }
    entries = {"Corral": [Contender(corral_training, workload)]}
    for library, variables in libraries.items():
        entries[f"RLtools with {library}"] = [
            Contender(
                rltools_training,
                {**workload, "build": f"{name}_{library}".replace("-", "_")},
                variables=variables | {f"{library.upper()}_NUM_THREADS": str(threads)},
                python=python,
            )
            for threads in sorted({1, usable_cores()})
        ]
    print_ratios(name, compare(entries, rounds, 1.0), "Corral")


def absolute(path: str) -> str:
    """Contenders run in folders of their own. A link is kept, since it may lead out of its environment."""
    return str(Path(path).absolute())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workloads", nargs="*", default=[*WORKLOADS, "torch"])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--sample-factory", metavar="PYTHON", type=absolute)
    parser.add_argument("--rltools", metavar="PYTHON", type=absolute)
    parser.add_argument("--openblas", metavar="FOLDER", type=absolute)
    arguments = parser.parse_args()
    known = [*WORKLOADS, "torch", "appo", "appo-large", "rltools"]
    for name in arguments.workloads:
        if name not in known:
            parser.error(f"there is no workload {name}. Choose from: {', '.join(known)}")
        if name.startswith("appo") and not arguments.sample_factory:
            parser.error(f"{name} needs --sample-factory PYTHON")
        if name == "rltools" and not arguments.rltools:
            parser.error("rltools needs --rltools PYTHON")

    rounds = arguments.rounds
    for name in arguments.workloads:
        if name.startswith("appo"):
            compare_appo(name, arguments.sample_factory, rounds)
        elif name == "rltools":
            for workload in VECTOR_WORKLOADS:
                compare_rltools(workload, arguments.rltools, arguments.openblas, rounds)
        elif name == "torch":
            for workload in VECTOR_WORKLOADS:
                compare_torch_engine(workload, rounds)
        elif name == "pong":
            compare_pong(min(rounds, 3))
        else:
            compare_peers(name, rounds)
        if name == "ppo":
            compare_with_limit(rounds)


if __name__ == "__main__":
    main()
