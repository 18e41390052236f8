"""Batched simulators in torch, for the loop that runs in their worker."""

import atexit
import ctypes
import gc
import os
import time
from pathlib import Path

import numpy as np
import torch
from gymnasium import spaces

# Taking torch apart as Python ends is a quarter of a short-lived worker's time.
atexit.register(gc.freeze)


def fail(fault):
    if fault == "hang":
        time.sleep(1000)
    elif fault == "segfault":
        ctypes.string_at(0)
    elif hasattr(torch.cuda, "is_pretend"):
        from pretend_cuda.places import card

        card.is_broken = True
    else:  # The kernel's assertion spoils the whole CUDA context.
        torch.zeros(1, device="cuda")[torch.tensor([5], device="cuda")]


class Aiming:
    """Episodes of `length` steps, which show a cue. The reward is `bonus` less the squared miss of cue + `offset`.

    With `marker`, it fails once at its step `fails_at`, and pays no bonus from then on.
    """

    single_action_space = spaces.Box(-2, 2, (1,), np.float32)

    def __init__(self, num_envs, env_index=0, device="cpu", length=4, camera=False, bonus=0.0, **options):
        self.num_envs, self.device, self.max_episode_steps = num_envs, device, length
        self.metadata = {"autoreset_mode": "SameStep", **options.get("metadata", {})}
        self.offset = options.get("offsets", {}).get(str(env_index), 0.0)
        self.camera, self.options, self.steps = camera, options, 0
        self.marker = Path(options["marker"]) if "marker" in options else None
        self.bonus = 0.0 if self.marker and self.marker.exists() else bonus
        cue = spaces.Box(0, 255, (16, 16, 3), np.uint8) if camera else spaces.Box(-1, 1, (1,), np.float32)
        self.single_observation_space = cue
        self.ages = torch.zeros(num_envs, dtype=torch.int64, device=device)
        if options.get("has_ages"):
            self.episode_length_buf = self.ages
        if "task" in options:
            self.task_defaults = options["task"]

    def reset(self, seed=None, options=None):
        self.ages.zero_()
        return self._draw(), {}

    def step(self, actions):
        self.steps += 1
        if self.steps == self.options.get("fails_at") and not self.marker.exists():
            self.marker.touch()
            fail(self.options["fault"])
        miss = (actions[:, 0] - self.cue - self.offset).abs()
        self.ages += 1
        ended = self.ages >= self.max_episode_steps
        self.ages *= ~ended
        observation = self._draw()
        rows = torch.arange(self.num_envs, device=self.device)
        info = {
            "final_obs": observation,
            "miss": miss,
            "size": actions[:, 0].abs(),
            "row": rows,
            "log": {"Loss/all": miss.mean(), "steps": self.steps},
        }
        return observation, self.bonus - miss**2, torch.zeros_like(ended), ended, info

    def set_bonus(self, bonus):
        self.bonus = bonus
        return os.getpid()

    def _draw(self):
        self.cue = torch.rand(self.num_envs, device=self.device).round() - 0.5
        if not self.camera:
            return self.cue[:, None]
        return (self.cue > 0).to(torch.uint8)[:, None, None, None].expand(-1, 16, 16, 3) * 200


class WithCurriculum(Aiming):
    """Its level rises with every step, and is in its info."""

    level = 0

    def step(self, actions):
        self.level += 1
        *results, info = super().step(actions)
        return *results, {**info, "level": self.level}

    def get_training_state(self):
        return self.level

    def set_training_state(self, level):
        self.level = level


class Grouped(Aiming):
    """It shows the cue in three groups."""

    def __init__(self, num_envs, **options):
        super().__init__(num_envs, **options)
        self.single_observation_space = spaces.Dict(
            dict.fromkeys(("a", "b", "c"), self.single_observation_space)
        )
        self.single_action_space = spaces.Box(-np.inf, np.inf, (1,), np.float32)

    def _draw(self):
        return dict.fromkeys(("a", "b", "c"), super()._draw())


class Choosing(Aiming):
    """Its actions are a choice and an aim. Of the choice's two options, the cue makes one legal."""

    single_action_space = spaces.Tuple([spaces.Discrete(2), Aiming.single_action_space])

    def step(self, actions):
        return super().step(actions[1])

    def action_masks(self):
        return torch.stack([self.cue < 0, self.cue > 0], dim=1).int()


def nothing(networks, batch):
    """An extra loss of 0."""
    return 0 * networks.actor(batch.observation).mean()


def dies_once_in_an_update(networks, batch):
    """An extra loss of 0. The second worker's is fatal, once, after some updates."""
    dies_once_in_an_update.calls = getattr(dies_once_in_an_update, "calls", 0) + 1
    marker = Path(os.environ["UPDATE_MARKER"])
    is_second = torch.distributed.is_initialized() and torch.distributed.get_rank() == 1
    if dies_once_in_an_update.calls == 30 and is_second and not marker.exists():
        marker.touch()
        fail("segfault")
    return nothing(networks, batch)
