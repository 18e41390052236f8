"""An algorithm and a loss that learn from masks."""

import torch
from torch import nn

import corral


class Greedy(corral.Algorithm):
    """Q-learning that explores with a fixed chance. It logs what tests need to know of its batches."""

    learns_from = "replay"
    defaults = {
        "batch": 32,
        "warm_up_steps": 100,
        "updates_per_step": 0.25,
        "learning_rate": 0.02,
        "gamma": 0.5,
    }

    def build(self):
        self.values = nn.Linear(self.observation_size, self.action_size)

    def act(self, observation, mask):
        values = self.values(observation).masked_fill(~mask, -torch.inf)
        return torch.distributions.Categorical((values == values.amax(-1, keepdim=True)) + 0.1)

    def loss(self, batch):
        following = self.values(batch.next_observation).masked_fill(~batch.next_mask, -torch.inf).amax(-1)
        target = batch.reward + self.settings.gamma * batch.continuing * following.detach()
        self.log(legal=batch.mask.gather(1, batch.action[:, None]), allowed=batch.mask)
        if self.observation_size == self.action_size:  # It observes its mask.
            is_other = (batch.next_mask != batch.next_observation.bool()).any(-1)
            self.log(other_next_mask=is_other * batch.continuing)
        return ((self.values(batch.observation).gather(1, batch.action[:, None])[:, 0] - target) ** 2).mean()


def unlikeliness(networks, batch):
    """An extra loss that is 0 while the weights are those that acted, if its distribution is masked as theirs was."""
    present = networks.distribution(batch.observation).log_prob(batch.action)
    return (present - batch.log_probability).abs().mean()
