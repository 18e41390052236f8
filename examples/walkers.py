"""A batched simulator in torch with the sizes of a legged robot: 48 observations and 12 joints.

    corral train walkers:Walkers --num-envs 4096 --steps 20000000

Its physics is a toy's, so nearly all of a step's time is the trainer's. It never waits for its device.
"""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

JOINTS = 12


class Walkers:
    """Each joint is a damped spring that the action pulls. The reward is for holding a commanded pose.

    A robot falls, which ends its episode, if its joints stray too far. Standing still earns about 0.35 a step.
    """

    single_observation_space = spaces.Box(-np.inf, np.inf, (4 * JOINTS,), np.float32)
    single_action_space = spaces.Box(-np.inf, np.inf, (JOINTS,), np.float32)

    def __init__(
        self, num_envs: int, device: str | None = None, episode_steps: int = 100, resets_itself: bool = True
    ) -> None:
        self.num_envs = num_envs
        self.device = device or ("cuda" if torch.cuda.is_available() else "cpu")
        self.max_episode_steps = episode_steps
        self.metadata = {"autoreset_mode": "SameStep" if resets_itself else "Disabled"}
        self.episode_length_buf = torch.zeros(num_envs, dtype=torch.int64, device=self.device)
        self._resets_itself = resets_itself
        self._state = torch.zeros(num_envs, 4, JOINTS, device=self.device)
        """Positions, velocities, the commanded pose and the last action."""

    def reset(self, seed: int | None = None, options: dict | None = None) -> tuple[Tensor, dict]:
        mask = (options or {}).get("reset_mask", np.ones(self.num_envs, bool))
        on_host = torch.from_numpy(mask) if self.device == "cpu" else torch.from_numpy(mask).pin_memory()
        self._restart(on_host.to(self.device, non_blocking=True))
        return self._state.flatten(1), {}

    def step(self, actions: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, dict[str, Any]]:
        position, velocity, command, _ = self._state.unbind(1)
        velocity = 0.5 * velocity + 0.2 * (0.5 * actions - position)
        position = position + velocity
        self._state = torch.stack([position, velocity, command, actions], dim=1)
        self.episode_length_buf += 1

        error = (position - command).square().mean(dim=1)
        fallen = error > 4
        timed_out = self.episode_length_buf >= self.max_episode_steps
        info = {"error": error, "log": {"mean_speed": velocity.abs().mean()}}
        if self._resets_itself:
            info["final_obs"] = self._state.flatten(1)
            self._restart(fallen | timed_out)
        return self._state.flatten(1), torch.exp(-3 * error), fallen, timed_out, info

    def _restart(self, rows: Tensor) -> None:
        first = torch.zeros_like(self._state)
        first[:, 2].uniform_(-1, 1)
        self._state = torch.where(rows[:, None, None], first, self._state)
        self.episode_length_buf.masked_fill_(rows, 0)
