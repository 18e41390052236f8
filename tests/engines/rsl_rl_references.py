"""Two learners that Corral's PPO is held to: real rsl_rl, and its equations in plain torch.

Each learns from steps that Corral has collected. Its normaliser stands still during them, as Corral's does, and then
takes them in one by one. The names of its parameters are rsl_rl's, with `actor.` or `critic.` before them.
"""

import copy
from typing import NamedTuple
from unittest import mock

import torch
from torch import nn
from torch.distributions import Normal, kl_divergence


class Steps(NamedTuple):
    """Tensors [T, N, ...]."""

    observations: list
    """For each step and one more, a dict of groups."""
    actions: torch.Tensor
    rewards: torch.Tensor
    ended: torch.Tensor
    timed_out: torch.Tensor
    order: torch.Tensor
    """[T * N] that in which the samples are learned from."""


class Real:
    def __init__(self, config, steps):
        from rsl_rl.algorithms import PPO

        config = copy.deepcopy(config) | {"multi_gpu": None}
        config["algorithm"] = {"symmetry_cfg": None} | config["algorithm"] | {"rnd_cfg": None}
        for role in ("actor", "critic"):
            unused = ("rnn_type", "rnn_hidden_dim", "rnn_num_layers")
            config[role] = {
                key: one for key, one in config[role].items() if one is not None and key not in unused
            }
        env = mock.Mock(num_envs=steps.actions.shape[1], num_actions=steps.actions.shape[2])
        self.ppo = PPO.construct_algorithm(self._groups(steps)[0], env, config, "cpu")
        self.networks = nn.ModuleDict({"actor": self.ppo.actor, "critic": self.ppo.critic})

    @property
    def rate(self):
        return self.ppo.learning_rate

    def update(self, steps):
        ppo, seen = self.ppo, self._groups(steps)
        ppo.eval_mode()
        with torch.no_grad():
            for step, action in enumerate(steps.actions):
                with mock.patch.object(ppo.actor.distribution, "sample", action.clone):
                    ppo.act(seen[step])
                extras = {"time_outs": steps.timed_out[step]}
                ppo.process_env_step(seen[step + 1], steps.rewards[step], steps.ended[step], extras)
            ppo.compute_returns(seen[-1])
        ppo.train_mode()
        for groups in seen[1:]:
            ppo.actor.update_normalization(groups)
            ppo.critic.update_normalization(groups)
        with mock.patch("torch.randperm", return_value=steps.order):
            ppo.update()

    @staticmethod
    def _groups(steps):
        from tensordict import TensorDict

        return [TensorDict(groups, [steps.actions.shape[1]]) for groups in steps.observations]


class Plain:
    """For one flat group of observations each, and two hidden layers."""

    def __init__(self, config, steps):
        self.config, self.settings = config, config["algorithm"]
        actions = steps.actions.shape[2]
        self.networks = nn.ModuleDict()
        for role, outputs in (("actor", actions), ("critic", 1)):
            first, second = config[role]["hidden_dims"]
            inputs = steps.observations[0][role].shape[1]
            layers = [nn.Linear(inputs, first), nn.ELU(), nn.Linear(first, second), nn.ELU()]
            self.networks[role] = nn.ModuleDict({"mlp": nn.Sequential(*layers, nn.Linear(second, outputs))})
        self.is_scalar = config["actor"]["distribution_cfg"]["std_type"] == "scalar"
        self.spread = nn.Parameter(torch.zeros(actions))
        name = "std_param" if self.is_scalar else "log_std_param"
        self.networks["actor"]["distribution"] = nn.ParameterDict({name: self.spread})
        self.rate = self.settings["learning_rate"]
        self.adam = torch.optim.Adam(self.networks.parameters())
        self.history = []

    def update(self, steps):
        seen = {role: torch.stack([one[role] for one in steps.observations]) for role in self.networks}
        with torch.no_grad():
            old = self._policy(seen["actor"][:-1])
            values = self._run("critic", seen["critic"])[..., 0]
        advantages = self._advantages(steps, values)
        self.history += steps.observations[1:]
        columns = [
            seen["actor"][:-1],
            seen["critic"][:-1],
            steps.actions,
            old.mean,
            old.stddev.detach().clone(),
            values[:-1],
        ]
        columns += [advantages + values[:-1], (advantages - advantages.mean()) / (advantages.std() + 1e-8)]
        for _ in range(self.settings["num_learning_epochs"]):
            for rows in steps.order.chunk(self.settings["num_mini_batches"]):
                self._step(*(column.flatten(0, 1)[rows] for column in columns))

    def _run(self, role, inputs):
        if self.config[role]["obs_normalization"]:
            past = (
                torch.cat([one[role] for one in self.history]) if self.history else torch.tensor([-1.0, 1.0])
            )
            inputs = (inputs - past.mean(0)) / (past.std(0, correction=0) + 0.01)
        return self.networks[role]["mlp"](inputs)

    def _policy(self, inputs):
        return Normal(self._run("actor", inputs), self.spread if self.is_scalar else self.spread.exp())

    def _advantages(self, steps, values):
        gamma, decay = self.settings["gamma"], self.settings["lam"]
        future = torch.where(steps.ended, values[:-1] * steps.timed_out, values[1:])
        advantages = steps.rewards + gamma * future - values[:-1]
        for step in reversed(range(len(advantages) - 1)):
            advantages[step] += gamma * decay * advantages[step + 1] * ~steps.ended[step]
        return advantages

    def _step(self, public, privileged, actions, old_mean, old_deviation, old_value, target, advantage):
        settings, clip = self.settings, self.settings["clip_param"]
        old, policy = Normal(old_mean, old_deviation), self._policy(public)
        kl = kl_divergence(old, policy).sum(1).mean()
        if kl > 2 * settings["desired_kl"]:
            self.rate = max(self.rate / 1.5, 1e-5)
        elif 0 < kl < settings["desired_kl"] / 2:
            self.rate = min(self.rate * 1.5, 1e-2)

        ratio = (policy.log_prob(actions) - old.log_prob(actions)).sum(1).exp()
        gain = torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)
        value = self._run("critic", privileged)[:, 0]
        near = value.clamp(old_value - clip, old_value + clip)
        error = torch.maximum((value - target) ** 2, (near - target) ** 2)
        loss = settings["value_loss_coef"] * error - gain - settings["entropy_coef"] * policy.entropy().sum(1)
        self.adam.zero_grad()
        loss.mean().backward()
        for network in self.networks.values():
            nn.utils.clip_grad_norm_(network.parameters(), settings["max_grad_norm"])
        self.adam.param_groups[0]["lr"] = self.rate
        self.adam.step()
