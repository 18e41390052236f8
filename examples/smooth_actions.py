"""An extra loss that makes a policy's actions change less from one step to the next.

python examples/smooth_actions.py
"""

from typing import Any

import gymnasium
import numpy as np
import torch

import corral

ENV = "Pendulum-v1"


def smoothness(networks: Any, batch: Any) -> torch.Tensor:
    change = networks.actor(batch.next_observation) - networks.actor(batch.observation)
    return change.square().sum(dim=-1).mean()


def mean_change(policy: corral.Policy) -> float:
    """How far the action moves in a step, over a few episodes."""
    env = gymnasium.make(ENV)
    changes = []
    for seed in range(5):
        observation, _ = env.reset(seed=seed)
        actions = []
        for _ in range(200):
            actions.append(policy(observation))
            observation, *_ = env.step(actions[-1])
        changes.append(np.abs(np.diff(actions, axis=0)).mean())
    return float(np.mean(changes))


ppo = {"gamma": 0.9, "learning_rate": 1e-3, "minibatch": 256}
for label, extra_loss in (("Plain", None), ("Smoothed", smoothness)):
    run = corral.train(corral.Config(env=ENV, steps=60_000, extra_loss=extra_loss, ppo=ppo))
    change = mean_change(corral.load(run.folder))
    print(
        f"{label}: return {corral.evaluate(run.folder).mean_return:.0f}, and the torque changes by {change:.3f} a step."
    )
