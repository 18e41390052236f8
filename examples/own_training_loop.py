"""A hand-written policy gradient on CartPole, with Corral's Sampler running the policy in worker processes."""

import torch

import corral


class Policy(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.network = torch.nn.Sequential(torch.nn.Linear(4, 32), torch.nn.Tanh(), torch.nn.Linear(32, 2))

    def distribution(self, observation: torch.Tensor) -> torch.distributions.Categorical:
        return torch.distributions.Categorical(logits=self.network(observation))

    def forward(self, observation: torch.Tensor, state: None) -> tuple:
        return self.distribution(observation).sample(), {}, state


torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
policy = Policy().to(device)
optimiser = torch.optim.Adam(policy.parameters(), lr=0.02)

with corral.Sampler("CartPole-v1", policy, num_envs=16, workers=2, fragment_steps=32) as sampler:
    for iteration in range(15):
        episodes = sampler.episodes(per_env=1)
        observations = torch.cat([episode.observation for episode in episodes]).to(device)
        actions = torch.cat([episode.action for episode in episodes]).to(device)
        to_go = torch.cat([episode.reward.flip(0).cumsum(0).flip(0) for episode in episodes]).to(device)

        advantages = (to_go - to_go.mean()) / to_go.std()
        optimiser.zero_grad()
        (-policy.distribution(observations).log_prob(actions) * advantages).mean().backward()
        optimiser.step()
        sampler.update_policy()
        print(f"iteration {iteration}: mean return {len(actions) / len(episodes):.1f}")
