"""Corral on a task of Playground's control suite, with JAX's physics. It needs Playground, and `race` needs Brax.

    python benchmarks/beside_brax.py race|population TASK [--seconds N] [--seed N] [--tiny]

`race` lets Brax's PPO train with Playground's settings, to their end or for so many seconds. Corral then has as long to
reach its last return, with as many envs. `population` divides those envs among four members under PBT.

Times count from the start of a process, so they include compiling. Brax's leave out its evaluations, which give its
returns. Corral's returns are those of its training episodes, which lag behind. Both sample their actions.
"""

import argparse
import concurrent.futures
import contextlib
import json
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
from rounds import print_table

ROWS = 2048
MEMBERS = 4
TINY_ROWS = 8
TINY_EPISODE = {"episode_length": 10}
TINY_BRAX = TINY_EPISODE | {
    "num_timesteps": 1000,
    "num_evals": 3,
    "num_envs": TINY_ROWS,
    "num_eval_envs": TINY_ROWS,
    "batch_size": TINY_ROWS,
    "num_minibatches": 2,
    "num_updates_per_batch": 1,
    "num_resets_per_eval": 2,
}


class Point(NamedTuple):
    seconds: float
    steps: int
    mean_return: float


class TimeIsUp(Exception):
    """Brax's PPO has no other way to stop."""


def age_s() -> float:
    return time.time() - psutil.Process().create_time()


def replicated(tree: Any, devices: list) -> Any:
    """What `jax.device_put_replicated` did. Brax 0.14 calls that, and JAX has dropped it."""
    import jax

    sharding = jax.NamedSharding(jax.sharding.Mesh(np.array(devices), "i"), jax.P("i"))
    return jax.tree.map(lambda leaf: jax.device_put(jax.numpy.stack([leaf] * len(devices)), sharding), tree)


def train_brax(chosen: argparse.Namespace) -> list[Point]:
    import jax
    from brax.training.agents.ppo import train as ppo
    from mujoco_playground import registry, wrapper
    from mujoco_playground.config import dm_control_suite_params

    if not hasattr(jax, "device_put_replicated"):
        jax.device_put_replicated = replicated
    points = []

    def note(steps: int, metrics: dict[str, float]) -> None:
        points.append(Point(age_s() - metrics["eval/walltime"], steps, float(metrics["eval/episode_reward"])))
        print(f"Brax on {jax.default_backend()}:", points[-1], flush=True)
        if age_s() > chosen.seconds and steps:
            raise TimeIsUp

    env = registry.load(chosen.task, config_overrides={"impl": "jax"})
    settings = dm_control_suite_params.brax_ppo_config(chosen.task).to_dict() | (
        TINY_BRAX if chosen.tiny else {}
    )
    with contextlib.suppress(TimeIsUp):
        ppo.train(
            env,
            wrap_env_fn=wrapper.wrap_for_brax_training,
            max_devices_per_host=1,
            seed=chosen.seed,
            progress_fn=note,
            **settings,
        )
    return points


def configure(chosen: argparse.Namespace, folder: str, members: int = 1, **settings: Any) -> Any:
    import corral

    rows = (TINY_ROWS if chosen.tiny else ROWS) // members
    return corral.Config(
        env=f"playground/{chosen.task}",
        env_kwargs=TINY_EPISODE if chosen.tiny else {},
        population=members,
        num_envs=rows,
        steps=10**9,
        log_steps=120 * rows,
        precision="float32" if chosen.tiny else "tf32",  # As JAX rounds on a GPU.
        seed=chosen.seed,
        out=Path(folder, "run"),
        **settings,
    )


def train_corral(chosen: argparse.Namespace, goal: float) -> list[Point]:
    import corral

    points = []
    with tempfile.TemporaryDirectory() as folder, corral.Training(configure(chosen, folder)) as training:
        for run in training:
            points.append(Point(age_s(), run.step, float(run.returns[0])))
            print(f"Corral on {run.device}: {points[-1]}, {run.learning_share:.0%} learning", flush=True)
            if run.returns[0] >= goal or (age_s() > chosen.seconds and run.step):
                break
    return points


def in_a_new_process(train: Callable[..., list[Point]], *arguments: Any) -> list[Point]:
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(train, *arguments).result()


def time_to(goal: float, points: list[Point]) -> str:
    reached = (f"{one.seconds:.0f} s" for one in points if one.mean_return >= goal)
    return next(reached, f"over {points[-1].seconds:.0f} s")


def race(chosen: argparse.Namespace) -> None:
    curves = {"Brax": in_a_new_process(train_brax, chosen)}
    goal = curves["Brax"][-1].mean_return
    curves["Corral"] = in_a_new_process(train_corral, chosen, goal)
    rows = [
        [
            name,
            time_to(0.9 * goal, own),
            time_to(goal, own),
            f"{own[-1].mean_return:.0f}",
            f"{own[-1].steps:,}",
        ]
        for name, own in curves.items()
    ]
    print_table([chosen.task, "To 90% of Brax's return", "To all of it", "Last return", "Steps"], rows)
    for name, most, whole, last, steps in rows:
        print(
            f"Result: {name} takes {whole} to {goal:.0f} and {most} to 90%, and has {last} after {steps} steps"
        )


def population(chosen: argparse.Namespace) -> None:
    """The seconds count from the first step. It may take twice as many for PBT to make a copy."""
    import corral

    steps_per_round = (TINY_EPISODE["episode_length"] * TINY_ROWS if chosen.tiny else 1000 * ROWS) // MEMBERS
    with tempfile.TemporaryDirectory() as folder:
        config = configure(chosen, folder, MEMBERS, pbt=True, pbt_steps=steps_per_round)
        with corral.Training(config) as training:
            started_s = age_s()
            for run in training:
                print(f"Step {run.step:,} on {run.device}, {age_s():.0f} s: returns", np.round(run.returns))
                events = (run.folder / "events.jsonl").read_text().splitlines()
                copies = sum(json.loads(line)["event"] == "copy" for line in events)
                if age_s() - started_s > chosen.seconds * (1 if copies else 2):
                    break
    print(f"Result: returns {np.round(run.returns)} after {copies} copies, at {run.steps_per_s:,.0f} steps/s")


def main() -> None:
    parts = {"race": race, "population": population}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("task")
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tiny", action="store_true", help="rehearse")
    chosen = parser.parse_args()
    if chosen.tiny:
        chosen.seconds = 1
    else:  # Or the second contender could find its programs compiled.
        os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    parts[chosen.part](chosen)


if __name__ == "__main__":
    main()
