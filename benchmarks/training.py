"""Training speed beside Stable-Baselines3, SBX and Sample Factory, with start-up excluded.

    python benchmarks/training.py [ppo] [sac-256] [sac-64] [pong] [--rounds N]
    python benchmarks/training.py appo --sample-factory PYTHON

Sample Factory needs an older Gymnasium, so PYTHON is that of an environment with
`pip install sample-factory==2.1.1 mujoco imageio`.

Corral runs `corral.train` whole, with normalisation, logging and supervision. The peers run without those.
"""

import argparse
import importlib
from pathlib import Path
from typing import Any

from limit import limit, make
from rounds import Contender, Tick, compare, print_table
from sample_factory_training import sample_factory_training

import corral
from corral.devices.machine import usable_cores
from corral.host.envs.adapters.atari import preprocess

SAC_ROUND = 32
"""Everyone takes this many steps and then as many updates, which is Corral's default and helps SBX too."""
WARM_UP_STEPS = 256

WORKLOADS: dict[str, dict[str, Any]] = {
    "ppo": {"env": "HalfCheetah-v5", "algo": "ppo"},
    "sac-256": {"env": "HalfCheetah-v5", "algo": "sac", "width": 256},
    "sac-64": {"env": "Pendulum-v1", "algo": "sac", "width": 64},
    "pong": {"env": "ALE/Pong-v5", "algo": "ppo"},
}


def corral_training(
    tick: Tick, env: str, algo: str, width: int = 64, population: int = 1, **settings: Any
) -> None:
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


def peer_training(
    tick: Tick, env: str, algo: str, library: str, threads: int, processes: bool, width: int = 64
) -> None:
    import torch
    from stable_baselines3.common.callbacks import BaseCallback
    from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

    class Ticks(BaseCallback):
        last_step = 0

        def _on_rollout_start(self) -> None:
            if self.model.num_timesteps > 2 * WARM_UP_STEPS:
                tick(self.model.num_timesteps - self.last_step)
            self.last_step = self.model.num_timesteps

        def _on_step(self) -> bool:
            return True

    torch.set_num_threads(threads)
    pixels = env.startswith("ALE/")
    factories = [lambda: preprocess(make(env, frameskip=1)) if pixels else make(env)] * (
        16 if algo == "ppo" else 1
    )
    envs = SubprocVecEnv(factories, "fork") if processes else DummyVecEnv(factories)
    settings = {"train_freq": SAC_ROUND, "gradient_steps": SAC_ROUND, "learning_starts": WARM_UP_STEPS}
    if algo == "ppo":
        settings = {"n_steps": 128, "n_epochs": 10}
    trainer = getattr(importlib.import_module(library), algo.upper())
    settings |= {"policy": "MlpPolicy", "batch_size": width, "policy_kwargs": {"net_arch": [width, width]}}
    if pixels:  # Corral's network and settings for images.
        settings |= {"policy": "CnnPolicy", "batch_size": 256, "n_epochs": 4, "ent_coef": 0.01}
        settings["policy_kwargs"]["features_extractor_kwargs"] = {"features_dim": 256}
    model = trainer(env=envs, device="cpu", **settings)
    model.learn(10**8, callback=Ticks())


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


def compare_appo(python: str, rounds: int) -> None:
    """Asynchronous trainers are stopped between their turns, so that none collects in another's time."""
    workload, cores = WORKLOADS["ppo"], min(1 << usable_cores().bit_length() - 1, 8)
    layouts = [(1, 1, True, True), (1, 2, False, True), (cores, 1, False, True), (cores, 2, False, False)]
    entries = {
        "Corral's APPO": [Contender(corral_training, {**workload, "algo": "appo"}, runs_ahead=True)],
        "Corral's PPO": [Contender(corral_training, workload)],
        "Sample Factory": [
            Contender(
                sample_factory_training,
                dict(zip(("workers", "splits", "serial", "batched"), layout, strict=True)),
                variables={"OMP_NUM_THREADS": "1"},  # What its own processes choose, outside serial mode.
                python=str(Path(python).absolute()),
                runs_ahead=True,
            )
            for layout in layouts
        ],
    }
    results, ours = compare(entries, rounds, 3.0), "Corral's APPO"
    rows = [[one, f"{results.rate(one):,.0f}", f"{results.ratio(ours, one):.2f}x"] for one in entries]
    print_table(["appo", "Steps/s", "APPO's ratio"], rows)
    print("Sample Factory was fastest with", dict(results.chosen["Sample Factory"].arguments))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--sample-factory", metavar="PYTHON")
    arguments = parser.parse_args()
    if "appo" in arguments.workloads and not arguments.sample_factory:
        parser.error("appo needs --sample-factory PYTHON")
    for name in arguments.workloads:
        if name == "appo":
            compare_appo(arguments.sample_factory, arguments.rounds)
            continue
        workload = WORKLOADS[name]
        entries = {
            "Corral": [Contender(corral_training, workload)],
            "Stable-Baselines3": peer("stable_baselines3", workload),
            **({} if name == "pong" else {"SBX": peer("sbx", workload)}),
        }
        results = compare(entries, min(arguments.rounds, 3) if name == "pong" else arguments.rounds, 1.0)
        rows = [
            [entry, f"{results.rate(entry):,.0f}", f"{results.ratio('Corral', entry):.1f}x"]
            for entry in entries
        ]
        print_table([name, "Steps/s", "Corral's ratio"], rows)
        if name == "ppo":
            entries = {
                "Corral, 8 members": [Contender(corral_training, {**workload, "population": 8})],
                "The limit": limit(workload["env"], 8 * 16),
            }
            results = compare(entries, arguments.rounds, 1.0)
            rows = [
                [one, f"{results.rate(one):,.0f}", f"{results.ratio(one, 'The limit'):.0%}"]
                for one in entries
            ]
            print_table([name, "Steps/s", "Of the limit"], rows)


if __name__ == "__main__":
    main()
