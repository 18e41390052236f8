"""Clones a Stable-Baselines3 teacher, and then improves on it with PPO. Needs the extra `sb3`.

python examples/behaviour_cloning.py
"""

import dataclasses

import numpy as np
import stable_baselines3
import torch

import corral

ENV = "CartPole-v1"

teacher = stable_baselines3.PPO("MlpPolicy", ENV, n_steps=512, seed=0, device="cpu").learn(4096)

seen, chosen = [], []
with corral.make_vec(ENV, num_envs=16) as envs:
    observation, _ = envs.reset(seed=0)
    for _ in range(300):
        seen.append(observation)
        chosen.append(teacher.predict(observation, deterministic=True)[0])
        observation, *_ = envs.step(teacher.predict(observation)[0])  # Its own mistakes show how it recovers.
observations = torch.from_numpy(np.concatenate(seen))
actions = torch.from_numpy(np.concatenate(chosen))

config = corral.Config(env=ENV, steps=30_000)
with corral.Training(config) as untrained:
    student = untrained.policy().module()

student.fit_normaliser(observations)
optimiser = torch.optim.Adam(student.parameters(), 1e-3)
for _ in range(300):
    batch = torch.randint(len(actions), (256,))
    loss = -student.distribution(observations[batch]).log_prob(actions[batch]).mean()
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()

with corral.Training(dataclasses.replace(config, init=student)) as training:
    print(f"The clone's return is {training.evaluate().mean_return:.0f}.")
    for _ in training:
        pass
    print(f"After PPO the return is {training.evaluate().mean_return:.0f}, of at most 500.")
