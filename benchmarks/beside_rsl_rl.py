"""Corral beside rsl_rl on a real mjlab task, both with the task's own settings. It needs mjlab.

    python benchmarks/beside_rsl_rl.py learning [--updates N | --minutes N] [--seeds N] [--out FOLDER]
    python benchmarks/beside_rsl_rl.py speed [--rounds N]

Both take --task and --rows. `learning` gives both trainers the same steps. After each update it adds a line to
FOLDER/TRAINER-SEED/curve.jsonl, and at four points it keeps the policy. Their most likely actions are then scored on
fresh episodes, by the same code. A run that FOLDER holds already is not made again.
`speed` lets the two take turns, one update each.
"""

import argparse
import concurrent.futures
import contextlib
import copy
import dataclasses
import io
import itertools
import json
import multiprocessing
import os
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch
from rounds import Contender, Tick, compare, print_table

import corral

POINTS = 4
EPISODES = 16
DEVICE = "cuda:0" if torch.cuda.is_available() else "cpu"
Mark = Callable[[float, float, Callable[[], torch.nn.Module]], None]
"""Is called after each update, with the return and length of recent episodes, and a way to copy the policy."""


class Job(NamedTuple):
    task: str
    rows: int
    updates: int
    seed: int


def make_env(task: str, rows: int, seed: int) -> Any:
    from mjlab.envs import ManagerBasedRlEnv
    from mjlab.tasks.registry import load_env_cfg

    config = load_env_cfg(task)
    config.scene.num_envs, config.seed = rows, seed
    return ManagerBasedRlEnv(config, device=DEVICE)


def agent_settings(task: str) -> Any:
    from mjlab.tasks.registry import load_rl_cfg

    return load_rl_cfg(task)


def train_corral(job: Job, folder: Path, mark: Mark) -> None:
    batch = job.rows * agent_settings(job.task).num_steps_per_env
    sizes = {"num_envs": job.rows, "steps": job.updates * batch, "log_steps": batch}
    with corral.Training(
        corral.Config(env=f"mjlab/{job.task}", seed=job.seed, out=folder, **sizes)
    ) as training:
        for run in training:
            recent = (run.metrics[name].item() for name in ("return_mean", "length_mean"))
            mark(*recent, lambda: training.policy().module())


def train_rsl_rl(job: Job, folder: Path, mark: Mark) -> None:
    from mjlab.rl import MjlabOnPolicyRunner, RslRlVecEnvWrapper
    from mjlab.utils.torch import configure_torch_backends

    configure_torch_backends()
    agent = dataclasses.replace(
        agent_settings(job.task), seed=job.seed, logger="tensorboard", upload_model=False
    )
    env = RslRlVecEnvWrapper(make_env(job.task, job.rows, job.seed), clip_actions=agent.clip_actions)
    runner = MjlabOnPolicyRunner(env, dataclasses.asdict(agent), str(folder), DEVICE)
    logger, log = runner.logger, runner.logger.log

    def copied() -> torch.nn.Module:
        actor = runner.alg.get_policy()
        return copy.deepcopy(actor, {id(actor.distribution._distribution): None}).eval()

    def log_and_mark(**values: Any) -> None:
        log(**values)
        mark(
            *(statistics.mean(recent or [np.nan]) for recent in (logger.rewbuffer, logger.lenbuffer)), copied
        )

    logger.log = log_and_mark
    runner.learn(job.updates, init_at_random_ep_len=True)


TRAINERS = {"Corral": train_corral, "rsl_rl": train_rsl_rl}


def cpu_seconds() -> float:
    """Of this process and its workers."""
    own = psutil.Process()
    return sum(sum(one.cpu_times()[:2]) for one in [own, *own.children(recursive=True)])


def record(trainer: str, job: Job, folder: Path) -> None:
    numbers = itertools.count(1)

    def mark(episode_return: float, length: float, policy: Callable[[], torch.nn.Module]) -> None:
        update = next(numbers)
        row = {"update": update, "return": episode_return, "length": length, "cpu_s": cpu_seconds()}
        with (folder / "curve.jsonl").open("a") as curve:
            print(json.dumps(row), file=curve)
        if update % (job.updates // POINTS) == 0:
            torch.save(policy(), folder / f"policy-{update}.pt")

    folder.mkdir(parents=True)
    TRAINERS[trainer](job, folder / "run", mark)


def seconds_per_update(folder: Path) -> float:
    """CPU time, without the start and the first update."""
    times = [json.loads(line)["cpu_s"] for line in (folder / "curve.jsonl").read_text().splitlines()]
    return (times[-1] - times[0]) / (len(times) - 1)


@torch.no_grad()
def scores(task: str, files: list[Path]) -> list[float]:
    policies = [torch.load(file, map_location=DEVICE, weights_only=False) for file in files]
    env = make_env(task, EPISODES * len(policies), seed=1000)
    groups, _ = env.reset()
    returns = torch.zeros(env.num_envs, device=DEVICE)
    running = torch.ones_like(returns, dtype=torch.bool)
    parts = [slice(start, start + EPISODES) for start in range(0, env.num_envs, EPISODES)]
    while running.any():
        seen = [{name: group[part] for name, group in groups.items()} for part in parts]
        actions = torch.cat([act(own) for act, own in zip(policies, seen, strict=True)])
        groups, reward, terminated, truncated, _ = env.step(actions)
        returns += reward * running
        running &= ~(terminated | truncated)
    return [returns[part].mean().item() for part in parts]


def quietly(function: Callable[..., Any], *arguments: Any) -> Any:
    with contextlib.redirect_stdout(io.StringIO()):
        return function(*arguments)


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(quietly, function, *arguments).result()


def learning(chosen: argparse.Namespace, out: Path) -> None:
    updates = chosen.updates
    if chosen.minutes:
        if not (out / "trial").exists():
            in_new_process(record, "rsl_rl", Job(chosen.task, chosen.rows, POINTS, 0), out / "trial")
        updates = 60 * chosen.minutes / seconds_per_update(out / "trial")
    stride = max(round(updates / POINTS), 1)
    points = range(stride, POINTS * stride + 1, stride)
    batch = chosen.rows * agent_settings(chosen.task).num_steps_per_env

    results: dict[str, list[list[float]]] = {trainer: [] for trainer in TRAINERS}
    for seed, trainer in itertools.product(range(chosen.seeds), TRAINERS):
        folder = out / f"{trainer}-{seed}"
        if not folder.exists():
            in_new_process(record, trainer, Job(chosen.task, chosen.rows, points[-1], seed), folder)
        returns = in_new_process(scores, chosen.task, [folder / f"policy-{update}.pt" for update in points])
        results[trainer].append([*returns, batch / seconds_per_update(folder)])
        print(f"{trainer}, seed {seed}: {results[trainer][-1]}", flush=True)

    header = [
        f"{chosen.task}, medians",
        *(f"Return at {update * batch:,}" for update in points),
        "Steps per CPU second",
    ]
    print_table(
        header, [[name, *(f"{one:,.1f}" for one in np.median(own, axis=0))] for name, own in results.items()]
    )


def contend(tick: Tick, trainer: str, task: str, rows: int) -> None:
    batch = rows * agent_settings(task).num_steps_per_env
    TRAINERS[trainer](Job(task, rows, updates=1_000_000, seed=0), Path("run"), lambda *_: tick(batch))


def speed(chosen: argparse.Namespace) -> None:
    sizes = {"task": chosen.task, "rows": chosen.rows}
    entries = {name: [Contender(contend, {"trainer": name, **sizes}, runs_ahead=True)] for name in TRAINERS}
    results = compare(entries, chosen.rounds, window_s=1)
    rates = [f"{results.rate(name):,.0f}" for name in TRAINERS]
    print_table(["Steps/s", *TRAINERS, "Ratio"], [[chosen.task, *rates, f"{results.ratio(*TRAINERS):.2f}"]])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("study", choices=["learning", "speed"])
    parser.add_argument("--task", default="Mjlab-Cartpole-Balance")
    parser.add_argument("--rows", type=int, default=256)
    parser.add_argument("--updates", type=int, default=60)
    parser.add_argument("--minutes", type=float, help="as many updates as rsl_rl makes in this much CPU time")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", type=Path, help="where the runs are kept")
    parser.add_argument("--rounds", type=int, default=15)
    chosen = parser.parse_args()
    os.environ |= {"WANDB_MODE": "disabled", "WANDB_ERROR_REPORTING": "false"}
    if chosen.study == "speed":
        speed(chosen)
        return
    with tempfile.TemporaryDirectory() as folder:
        learning(chosen, chosen.out or Path(folder))


if __name__ == "__main__":
    main()
