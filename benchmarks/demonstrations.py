"""SAC with hindsight and 25 demonstrations on PandaPush-v3, with default settings.

    python benchmarks/demonstrations.py [--seeds 0 1 2] [--out DIR]

A script pushes the cube, and its first 25 successes are the dataset. Each seed stops at the first check at which it
succeeds in 90% of 100 episodes, and then plays 100 others. That takes some minutes for each.
"""

import argparse
import itertools
import json
import os
import shutil
import warnings
from pathlib import Path
from typing import Any

import gymnasium
import minari
import numpy as np
from minari.data_collector import EpisodeBuffer
from rounds import print_table

import corral

ENV = "PandaPush-v3"
DEMONSTRATIONS = 25
MOST_STEPS = 60_000
CHECK_STEPS = 4096
EPISODES = 100
TARGET = 0.9
REACH_M = 0.05
"""How far an action of 1 moves the hand."""


def push(observation: dict[str, np.ndarray]) -> np.ndarray:
    """Go over the cube to its far side from the goal, come down, and push."""
    hand, cube = observation["observation"][:3], observation["achieved_goal"]
    way = observation["desired_goal"] - cube
    way *= [1, 1, 0] / np.linalg.norm(way[:2])
    offset = (hand - cube) * [1, 1, 0]
    along = offset @ way
    is_behind = along < -0.015 and np.linalg.norm(offset - along * way) < 0.02
    if is_behind and hand[2] < 0.035:
        target = cube
    elif is_behind:
        target = cube - 0.05 * way
    else:
        is_clear = hand[2] > 0.055
        target = (cube - 0.05 * way if is_clear else hand) * [1, 1, 0] + [0, 0, 0.07]
    move = (target - hand) / REACH_M
    return (move / max(np.abs(move).max(), 1)).astype(np.float32)


def scripted_episode(env: gymnasium.Env, seed: int) -> EpisodeBuffer:
    observations, actions, outcomes = [env.reset(seed=seed)[0]], [], []
    while not (outcomes and any(outcomes[-1][1:])):
        actions.append(push(observations[-1]))
        observation, *outcome, _ = env.step(actions[-1])
        observations.append(observation)
        outcomes.append(outcome)
    rewards, terminations, truncations = map(list, zip(*outcomes, strict=True))
    return EpisodeBuffer(
        observations={key: [one[key] for one in observations] for key in observations[0]},
        actions=actions,
        rewards=rewards,
        terminations=terminations,
        truncations=truncations,
    )


def record(folder: Path) -> None:
    os.environ["MINARI_DATASETS_PATH"] = str(folder.parent)
    with gymnasium.make(f"panda_gym:{ENV}") as env, warnings.catch_warnings(action="ignore"):
        played = (scripted_episode(env, seed) for seed in itertools.count())
        # A cube that starts at its goal shows nothing.
        shown = (episode for episode in played if episode.terminations[-1] and len(episode) > 1)
        minari.create_dataset_from_buffers(folder.name, list(itertools.islice(shown, DEMONSTRATIONS)), env)


def train(folder: Path, dataset: Path, seed: int) -> dict[str, Any]:
    shutil.rmtree(folder, ignore_errors=True)  # What an interrupted seed left.
    config = corral.Config(
        env=ENV, algo="sac", hindsight=True, demonstrations=dataset, steps=MOST_STEPS, seed=seed, out=folder
    )
    with corral.Training(config) as training:
        for run in training:
            is_near = run.step % CHECK_STEPS == 0 and run.metrics["info/is_success"][0] > 0.7
            if is_near and training.evaluate(EPISODES).info["is_success"] >= TARGET:
                training.stop()
    return {
        "steps": run.step,
        "success": corral.evaluate(folder, EPISODES, snapshot="last").info["is_success"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--out", type=Path, default=Path("runs/demonstrations"))
    arguments = parser.parse_args()
    dataset = arguments.out / "push-v0"
    if not dataset.exists():
        record(dataset)
    rows = []
    for seed in arguments.seeds:
        file = arguments.out / f"seed-{seed}.json"
        if not file.exists():
            file.write_text(json.dumps(train(file.with_suffix(""), dataset, seed)))
        result = json.loads(file.read_text())
        rows.append([str(seed), f"{result['steps']:,}", f"{result['success']:.0%}"])
    print_table(["Seed", "Steps", "Success"], rows)


if __name__ == "__main__":
    main()
