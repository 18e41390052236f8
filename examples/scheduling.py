"""Learns in which order a machine should do its jobs. Most actions are illegal most of the time, so it uses a mask.

python examples/scheduling.py
corral train scheduling:Scheduling   # From examples/.
"""

from typing import Any

import gymnasium
import numpy as np

import corral

_LONGEST_JOB = 10
_HEAVIEST_JOB = 5
_MOST_SLACK = 15
_COST_PER_REWARD = 100


class Scheduling(gymnasium.Env):
    """One machine, and jobs that each have an arrival, a duration, a deadline and a weight.

    An action starts a job, which must have arrived and not be done. While there is none, time skips ahead. A job
    costs its weight for each unit of time that it is late, and the return is minus the total cost, in hundreds.
    """

    def __init__(self, jobs: int = 12) -> None:
        self.jobs = jobs
        self.action_space = gymnasium.spaces.Discrete(jobs)
        # For each job: whether it is still to do, and if so its duration, weight, slack and time until it arrives.
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (5 * jobs,), np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        draw = self.np_random.integers
        self.duration = draw(1, _LONGEST_JOB + 1, self.jobs)
        self.weight = draw(1, _HEAVIEST_JOB + 1, self.jobs)
        self.arrival = np.sort(draw(0, self.duration.sum() // 2, self.jobs))
        self.deadline = self.arrival + self.duration + draw(0, _MOST_SLACK + 1, self.jobs)
        self.is_open = np.ones(self.jobs, bool)
        self.time = self.arrival[0]
        return self._observation(), {}

    def action_masks(self) -> np.ndarray:
        return self.is_open & (self.arrival <= self.time)

    def step(self, job: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        if not self.is_open[job] or self.arrival[job] > self.time:
            raise ValueError(f"Job {job} is done, or has not arrived.")
        cost_before = self._lateness_cost()
        self.time += self.duration[job]
        cost = (
            self._lateness_cost() - cost_before
        )  # Waiting jobs pay as they go, and not only when they are done.
        self.is_open[job] = False
        is_finished = not self.is_open.any()
        if not is_finished:
            self.time = max(self.time, self.arrival[self.is_open.argmax()])
        return self._observation(), -cost / _COST_PER_REWARD, is_finished, False, {}

    def _lateness_cost(self) -> float:
        return float((self.weight * self.is_open) @ np.maximum(self.time - self.deadline, 0))

    def _observation(self) -> np.ndarray:
        slack = self.deadline - self.duration - self.time
        until_arrival = np.maximum(self.arrival - self.time, 0)
        columns = [
            self.is_open,
            self.duration / _LONGEST_JOB,
            self.weight / _HEAVIEST_JOB,
            slack / _MOST_SLACK,
            until_arrival / _MOST_SLACK,
        ]
        return (np.array(columns, np.float32) * self.is_open).ravel()


if __name__ == "__main__":
    config = corral.Config(env="scheduling:Scheduling", steps=30_000)
    policy = corral.load(corral.train(config).folder)

    env = Scheduling()
    observation, _ = env.reset(seed=0)
    order, earned = [], 0.0
    for _ in range(env.jobs):
        order.append(int(policy(observation, mask=env.action_masks())))
        observation, reward, *_ = env.step(order[-1])
        earned += reward
    print(f"It does the jobs in the order {order}, for a return of {earned:.2f}.")
