"""Clones a Stable-Baselines3 agent from its episodes, and then improves on it with PPO.

python examples/behaviour_cloning.py

It needs the extras `sb3` and `minari`. A teacher that Corral trained needs no dataset: give its folder as `teacher`.
"""

import os
import tempfile

import gymnasium
import minari
import numpy as np
import stable_baselines3
from minari.data_collector import EpisodeBuffer

import corral

ENV = "CartPole-v1"


def episode(env: gymnasium.Env, teacher: stable_baselines3.PPO, seed: int) -> EpisodeBuffer:
    """The teacher's sampled actions are taken, so that its mistakes show how it recovers. Its best are stored."""
    observations, actions, outcomes = [env.reset(seed=seed)[0]], [], []
    while not (outcomes and any(outcomes[-1][1:])):
        actions.append(teacher.predict(observations[-1], deterministic=True)[0])
        observation, *outcome, _ = env.step(teacher.predict(observations[-1])[0])
        observations.append(observation)
        outcomes.append(outcome)
    rewards, terminations, truncations = map(list, zip(*outcomes, strict=True))
    return EpisodeBuffer(
        observations=np.array(observations),
        actions=np.array(actions),
        rewards=rewards,
        terminations=terminations,
        truncations=truncations,
    )


teacher = stable_baselines3.PPO("MlpPolicy", ENV, n_steps=512, seed=0, device="cpu").learn(4096)
with gymnasium.make(ENV) as env, tempfile.TemporaryDirectory() as datasets:
    os.environ["MINARI_DATASETS_PATH"] = datasets
    minari.create_dataset_from_buffers(
        "cloned-v0", [episode(env, teacher, seed) for seed in range(20)], env=env
    )
    clone = corral.train(corral.Config(env=ENV, algo="imitate", demonstrations="cloned-v0", steps=20_000))
print(f"The clone's return is {corral.evaluate(clone.folder).mean_return:.0f}.")

tuned = corral.train(corral.Config(env=ENV, init=clone.folder, steps=30_000))
print(f"After PPO the return is {corral.evaluate(tuned.folder).mean_return:.0f}, of at most 500.")
