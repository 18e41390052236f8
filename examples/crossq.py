"""CrossQ (Bhatt et al. 2024): SAC with no target networks, whose critics have batch normalisation.

    python examples/crossq.py [STEPS]
    corral train Pendulum-v1 --algo crossq:CrossQ --steps 10000   # From examples/.

The paper's critics are far wider, and use batch renormalisation. These are sized for a small task.
"""

import sys
from typing import Any

import torch
from torch import Tensor, nn

import corral


class CrossQ(corral.SAC):
    defaults = {"adam_betas": (0.5, 0.999), "policy_delay": 2, "hidden": (64, 64)}

    def build(self) -> None:
        super().build()
        del self.target_critic

    def build_critics(self) -> nn.ModuleList:
        inputs = self.critic_observation_size + self.action_size
        return nn.ModuleList(normalised_mlp(inputs, *self.settings.hidden) for _ in range(2))

    def critic_loss(self, batch: Any) -> dict[str, Tensor]:
        next_action, next_log_probability = self.sample(batch.next_observation, batch.next_noise)
        # Both steps go through the critics as one batch, so that the statistics are those of their mixture.
        observations = torch.cat([batch.critic_observation, batch.next_critic_observation])
        actions = torch.cat([batch.action, next_action.detach()])
        values, next_values = self.critic_values(observations, actions).chunk(2, dim=1)
        soft_value = next_values.amin(dim=0) - self.temperature() * next_log_probability
        target = (
            self.settings.reward_scale * batch.reward + self.settings.gamma * batch.continuing * soft_value
        )
        return {"critic": (batch.valid * (values - target.detach()) ** 2).mean()}


def normalised_mlp(*sizes: int) -> nn.Module:
    """An MLP with one output, and batch normalisation before each linear layer."""
    layers: list[nn.Module] = []
    for inputs, outputs in zip(sizes, [*sizes[1:], 1], strict=True):
        layers += [nn.BatchNorm1d(inputs), nn.Linear(inputs, outputs), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


QUICK = {
    "actor_learning_rate": 3e-3,
    "critic_learning_rate": 3e-3,
    "batch": 64,
    "gamma": 0.95,
    "return_steps": 2,
    "updates_per_step": 0.4,
    "warm_up_steps": 1500,
}
"""Settings that swing a pendulum up in seconds."""

if __name__ == "__main__":
    steps = int(sys.argv[1]) if sys.argv[1:] else 8000
    config = corral.Config(
        env="Pendulum-v1", algo="crossq:CrossQ", algo_settings=QUICK, population=2, num_envs=4, steps=steps
    )
    run = corral.train(config)
    for member in range(config.population):
        score = corral.evaluate(run.folder, member=member).mean_return
        print(f"Member {member} has a return of {score:.0f}. Random actions get about -1200.")
