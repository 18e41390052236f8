"""Corral beside rsl_rl on a real mjlab task, both with the task's own settings. It needs mjlab.

    python benchmarks/beside_rsl_rl.py [--task NAME] [--rows N] [--updates N] [--seeds N]

The runs take turns. At a few points each policy's most likely actions are scored on fresh episodes, by the same code.
Speeds leave out the start, the first update and the scoring.
"""

import argparse
import concurrent.futures
import contextlib
import copy
import dataclasses
import io
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from rounds import print_table

import corral

POINTS = 4
EPISODES = 16
DEVICE = "cuda:0" if torch.cuda.is_available() else "cpu"
Act = Callable[[dict[str, torch.Tensor]], torch.Tensor]


class Outcome(NamedTuple):
    returns: list[float]
    updates_per_s: float


def make_env(task: str, rows: int, seed: int) -> Any:
    from mjlab.envs import ManagerBasedRlEnv
    from mjlab.tasks.registry import load_env_cfg

    config = load_env_cfg(task)
    config.scene.num_envs, config.seed = rows, seed
    return ManagerBasedRlEnv(config, device=DEVICE)


def agent_settings(task: str) -> Any:
    from mjlab.tasks.registry import load_rl_cfg

    return load_rl_cfg(task)


def train_corral(task: str, rows: int, updates: int, seed: int, folder: str, mark: Callable) -> None:
    def frozen(policy: corral.Policy) -> Act:
        return lambda groups: torch.as_tensor(
            policy({name: one.cpu().numpy() for name, one in groups.items()})
        )

    batch = rows * agent_settings(task).num_steps_per_env
    sizes = {"num_envs": rows, "steps": updates * batch, "log_steps": batch}
    with corral.Training(corral.Config(env=f"mjlab/{task}", seed=seed, out=folder, **sizes)) as training:
        for _ in training:
            mark(lambda: frozen(training.policy()))


def train_rsl_rl(task: str, rows: int, updates: int, seed: int, folder: str, mark: Callable) -> None:
    from mjlab.rl import MjlabOnPolicyRunner, RslRlVecEnvWrapper

    agent = dataclasses.replace(agent_settings(task), seed=seed, logger="tensorboard", upload_model=False)
    env = RslRlVecEnvWrapper(make_env(task, rows, seed), clip_actions=agent.clip_actions)
    runner = MjlabOnPolicyRunner(env, dataclasses.asdict(agent), folder, DEVICE)
    log = runner.logger.log

    def frozen() -> Act:
        actor = runner.alg.get_policy()
        return copy.deepcopy(actor, {id(actor.distribution): actor.distribution}).eval()

    def log_and_mark(**values: Any) -> None:
        log(**values)
        mark(frozen)

    runner.logger.log = log_and_mark
    runner.learn(updates, init_at_random_ep_len=True)


@torch.no_grad()
def scores(task: str, policies: list[Act]) -> list[float]:
    env = make_env(task, EPISODES * len(policies), seed=1000)
    groups, _ = env.reset()
    returns = torch.zeros(env.num_envs, device=DEVICE)
    running = torch.ones_like(returns, dtype=torch.bool)
    parts = [slice(start, start + EPISODES) for start in range(0, env.num_envs, EPISODES)]
    while running.any():
        seen = [{name: group[part] for name, group in groups.items()} for part in parts]
        actions = torch.cat([act(own) for act, own in zip(policies, seen, strict=True)])
        groups, reward, terminated, truncated, _ = env.step(actions.to(DEVICE))
        returns += reward * running
        running &= ~(terminated | truncated)
    return [returns[part].mean().item() for part in parts]


def trial(train: Callable, task: str, rows: int, updates: int, seed: int) -> Outcome:
    times: list[float] = []
    policies: list[Act] = []

    def mark(policy: Callable[[], Act]) -> None:
        times.append(time.perf_counter())
        if len(times) % (updates // POINTS) == 0:
            policies.append(policy())

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        train(task, rows, updates, seed, folder, mark)
        return Outcome(scores(task, policies), (len(times) - 1) / (times[-1] - times[0]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--task", default="Mjlab-Cartpole-Balance")
    parser.add_argument("--rows", type=int, default=256)
    parser.add_argument("--updates", type=int, default=60)
    parser.add_argument("--seeds", type=int, default=3)
    chosen = parser.parse_args()
    os.environ |= {"WANDB_MODE": "disabled", "WANDB_ERROR_REPORTING": "false"}
    trainers = {"Corral": train_corral, "rsl_rl": train_rsl_rl}
    outcomes: dict[str, list[Outcome]] = {name: [] for name in trainers}
    spawn = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        for seed in range(chosen.seeds):
            for name, train in trainers.items():
                outcome = pool.submit(trial, train, chosen.task, chosen.rows, chosen.updates, seed).result()
                outcomes[name].append(outcome)
                print(f"{name}, seed {seed}: {outcome}", flush=True)

    batch = chosen.rows * agent_settings(chosen.task).num_steps_per_env
    points = [f"Return at {(point + 1) * (chosen.updates // POINTS) * batch:,}" for point in range(POINTS)]
    rows = [
        [
            name,
            *(f"{median:.1f}" for median in np.median([one.returns for one in own], axis=0)),
            f"{batch * statistics.median(one.updates_per_s for one in own):,.0f}",
        ]
        for name, own in outcomes.items()
    ]
    print_table([f"{chosen.task}, medians", *points, "Steps/s"], rows)


if __name__ == "__main__":
    main()
