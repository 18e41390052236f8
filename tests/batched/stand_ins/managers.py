"""Stands in for the managers of Isaac Lab and mjlab. Each logs means over the rows that it resets, and clears those."""

from types import SimpleNamespace as Fields

import torch


def earnings(env, amount, by_joint, bonus=0):
    return amount * by_joint[".*_hip"] + bonus


def reward_terms():
    """Each step earns 1 for being `alive`. The other terms are there to be many, and share its parameters."""
    weights = {"alive": 1.0, "track_velocity": 0.0} | {f"spare_{number}": 0.0 for number in range(12)}
    parameters = {"amount": 1, "by_joint": {".*_hip": 1}}
    return {name: Fields(func=earnings, params=parameters, weight=one) for name, one in weights.items()}


class RewardManager:
    """mjlab has its terms in a dict, and Isaac Lab in an object. A curriculum may change `alive` at each reset."""

    def __init__(self, env):
        self._env, self._scale_by_dt = env, env.cfg.scale_rewards_by_dt
        terms = env.cfg.rewards if isinstance(env.cfg.rewards, dict) else vars(env.cfg.rewards)
        self._terms = {name: term for name, term in terms.items() if term is not None}
        self.active_terms, self.get_term_cfg = list(self._terms), self._terms.__getitem__
        self._step_reward = env.zeros(len(self._terms))
        self._episode_sums = {name: env.zeros() for name in self._terms}

    def compute(self, dt):
        scale = dt if self._scale_by_dt else 1
        for column, (name, term) in enumerate(self._terms.items()):
            rate = term.weight * term.func(self._env, **term.params)
            self._step_reward[:, column].fill_(rate)
            self._episode_sums[name] += rate * scale
        return self._step_reward.sum(dim=1) * scale

    def reset(self, rows):
        if self._env.cfg.alive_weight_later:
            self._terms["alive"].weight = self._env.cfg.alive_weight_later
        means = _taken(self._episode_sums, rows)
        return {
            f"Episode_Reward/{name}": mean / self._env.max_episode_length_s for name, mean in means.items()
        }


class TerminationManager:
    def __init__(self, env):
        self.get_term = {"time_out": env.timed_out, "fell": env.fell}.__getitem__
        self.active_terms = ["time_out", "fell"] if env.fall_age else ["time_out"]

    def get_term_cfg(self, name):
        return Fields(time_out=name == "time_out")


class CommandTerm:
    def reset(self, env_ids):
        return _taken(self.metrics, env_ids)


class SummingCommand(CommandTerm):
    """As in mjlab and Isaac Lab 2. In each step a row's error is 1 more than its number."""

    def __init__(self, env):
        self._env, self._numbers = env, torch.arange(env.num_envs, device=env.device).float()
        self.metrics = {name: env.zeros() for name in ("terrain_type", "row", "error_vel_xy")}

    def compute(self):
        self.metrics["terrain_type"] = (self._numbers >= len(self._numbers) / 2).float()
        self.metrics["row"] = self._numbers.clone()
        self._add_error(self._numbers + 1)

    def _add_error(self, error):
        self.metrics["error_vel_xy"] += error


class AveragingCommand(SummingCommand):
    """As in Isaac Lab 3, whose metrics are 0 until the reset. Only row 0 succeeds."""

    def __init__(self, env):
        super().__init__(env)
        self.metrics["success_rate"], self._error_xy_sum, self._steps = env.zeros(), env.zeros(), env.zeros()

    def _add_error(self, error):
        self._error_xy_sum += error
        self._steps += 1

    def reset(self, env_ids):
        error = self._error_xy_sum[env_ids] / self._steps[env_ids].clamp_min(1)
        self.metrics["error_vel_xy"][env_ids] = error
        self.metrics["success_rate"][env_ids] = (error < 1.5).float()
        means = super().reset(env_ids)
        self._env.extras["log"]["Metrics/success_rate"] = means.pop("success_rate")
        self._error_xy_sum[env_ids] = self._steps[env_ids] = 0
        return means


class MetricsManager:
    """Only mjlab has one. Each of its terms sums up the age times the row's number in its own way."""

    def __init__(self, env):
        names = ("mean", "sum", "max", "last")
        self._env, self._term_cfgs = env, [Fields(reduce=name) for name in names]
        self._episode_sums, self._episode_max = {name: env.zeros() for name in names}, {"max": env.zeros()}
        self._step_values, self._step_count = env.zeros(len(names)), env.zeros().long()

    def compute(self):
        values = self._env.episode_length_buf * torch.arange(self._env.num_envs, device=self._env.device)
        self._step_count += 1
        self._step_values[:] = values[:, None]
        self._episode_max["max"] = self._episode_max["max"].maximum(values)
        for total in self._episode_sums.values():
            total += values

    def reset(self, rows):
        for buffers in (self._episode_sums, self._episode_max):
            _taken(buffers, rows)
        self._step_count[rows] = 0


def _taken(buffers, rows):
    means = {name: values[rows].mean() for name, values in buffers.items()}
    for values in buffers.values():
        values[rows] = 0
    return means
