"""Envs that raise on an illegal action, and envs with Dict actions. Their workers need no torch."""

from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

MIXED = spaces.Dict(
    {
        "aim": spaces.Box(np.float32([0, -4]), np.float32([2, 4])),
        "gear": spaces.Tuple([spaces.Discrete(3, start=-1), spaces.Box(0, 9, (), np.int16)]),
        "tools": spaces.MultiDiscrete([2, 4]),
    }
)
CUE = spaces.Box(-1, 1, (2,), np.float32)


def sizes_of(space):
    """How many options each of an action's choices has."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = space.values() if isinstance(space, spaces.Dict) else space
        return [size for part in parts for size in sizes_of(part)]
    if isinstance(space, spaces.Box):
        return []
    return np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist()


def choices_of(space, action):
    """An action's choices [..., choices], counted from 0. It may be a batch."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        keys = space.keys() if isinstance(space, spaces.Dict) else range(len(space))
        own = [choices_of(space[key], action[key]) for key in keys if sizes_of(space[key])]
        return np.concatenate(own, axis=-1)
    values = np.asarray(action.cpu() if hasattr(action, "cpu") else action) - space.start
    return values if space.shape else values[..., None]


def draw_masks(generator, sizes, *batch):
    """Each choice has between one legal option and all."""
    scores = [generator.random((*batch, size)) for size in sizes]
    return np.concatenate([(own > 0.6) | (own == own.max(-1, keepdims=True)) for own in scores], axis=-1)


def are_legal(space, action, mask):
    starts = np.cumsum([0, *sizes_of(space)[:-1]])
    return np.take_along_axis(mask, choices_of(space, action) + starts, axis=-1).all(-1)


class Menu(gymnasium.Env):
    """Offers some options at random, and raises on any other. It pays 1 for the first choice's last legal option.

    Episodes last 5 steps, and end by turns as terminated, with no legal action, and as truncated. `form` changes
    the mask on its way out. With `marker`, it fails once.
    """

    def __init__(self, source="info", actions=None, form=None, marker=None):
        self.action_space = spaces.Discrete(5, start=2) if actions is None else actions
        self.source, self.form, self.sizes = source, form or (lambda mask: mask), sizes_of(self.action_space)
        self.marker = marker and Path(marker)
        self.observation_space = CUE
        if source == "observation":
            self.observation_space = spaces.Dict(cue=CUE, action_mask=spaces.MultiBinary(sum(self.sizes)))
        if source == "method":
            self.action_masks = lambda: self.form(self.mask)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.terminates = 0, bool(self.np_random.integers(2))
        return self._offer(False)

    def step(self, action):
        assert action in self.action_space
        assert are_legal(self.action_space, action, self.mask), "an illegal action"
        self.steps += 1
        if self.marker and self.steps == 3 and not self.marker.exists():
            self.marker.touch()
            raise RuntimeError("a crash")
        is_best = choices_of(self.action_space, action)[0] == np.flatnonzero(self.mask[: self.sizes[0]])[-1]
        terminated = self.steps == 5 and self.terminates
        observation, info = self._offer(terminated)
        return observation, float(is_best), terminated, self.steps == 5 and not terminated, info

    def _offer(self, is_over):
        self.mask = draw_masks(self.np_random, self.sizes) & (not is_over)
        cue = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        if self.source == "observation":
            return {"cue": cue, "action_mask": self.mask.astype(np.int8)}, {}
        given = self.form(self.mask) if self.source == "info" else None
        return cue, {} if given is None else {"action_mask": given}


class Forgiving(gymnasium.Env):
    """Takes any action, though its mask rules all out. It fails in the first of the `fatal_steps`, which it removes."""

    observation_space = CUE
    action_space = spaces.Discrete(2)

    def __init__(self, fatal_steps):
        self.fatal_steps = fatal_steps
        self.steps = 0

    def reset(self, *, seed=None, options=None):
        return np.zeros(2, np.float32), {"action_mask": np.zeros(2, bool)}

    def step(self, action):
        self.steps += 1
        if self.fatal_steps[:1] == [self.steps]:
            del self.fatal_steps[0]
            raise RuntimeError("a crash")
        return np.zeros(2, np.float32), 1.0, False, False, {"action_mask": np.zeros(2, bool)}


class Menus:
    """A batch of menus, in NumPy or with a `device` in torch. Row r's episodes last 3 + r % 3 steps.

    It observes its mask, so that a test can tell which mask belongs to an observation.
    """

    def __init__(self, num_envs, mode="NextStep", source="info", actions=None, device=None, stuck_row=None):
        self.num_envs, self.source, self.device, self.stuck_row = num_envs, source, device, stuck_row
        self.metadata = {"autoreset_mode": mode}
        self.single_action_space = spaces.Discrete(5, start=2) if actions is None else actions
        self.sizes = sizes_of(self.single_action_space)
        shown = spaces.MultiBinary(sum(self.sizes))
        self.single_observation_space = spaces.Dict(action_mask=shown) if source == "observation" else shown
        self.max_episode_steps = 5
        self.checked_steps = 0
        if source == "method":
            self.action_masks = lambda: self._out(self.mask)

    def reset(self, seed=None, options=None):
        if options is None:
            self.generator = np.random.default_rng(seed)
            self.ages, self.mask = (
                np.zeros(self.num_envs, int),
                np.zeros((self.num_envs, sum(self.sizes)), bool),
            )
        self._restart(np.ones(self.num_envs, bool) if options is None else options["reset_mask"])
        return self._shown()

    def step(self, actions):
        mode, rows = self.metadata["autoreset_mode"], np.arange(self.num_envs)
        was_over = self.ages == 3 + rows % 3
        is_stuck = ~self.mask.any(-1)
        assert (are_legal(self.single_action_space, actions, self.mask) | is_stuck).all(), "an illegal action"
        self.checked_steps += self.num_envs
        self.ages += 1
        ended = self.ages == 3 + rows % 3
        terminated = ended & (rows % 2 == 0)
        self.mask = draw_masks(self.generator, self.sizes, self.num_envs) & ~terminated[:, None]
        if self.stuck_row is not None:
            self.mask[self.stuck_row] = False
        final = (
            dict(zip(("final_obs", "final_info"), self._shown(), strict=True)) if mode == "SameStep" else {}
        )
        self._restart(ended if mode == "SameStep" else was_over)
        observation, info = self._shown()
        outcomes = (np.ones(self.num_envs), terminated, ended & ~terminated)
        return observation, *map(self._out, outcomes), info | final

    def _restart(self, rows):
        self.ages[rows] = 0
        self.mask[rows] = draw_masks(self.generator, self.sizes, self.num_envs)[rows]

    def _shown(self):
        mask = self._out(self.mask.astype(np.int8))
        observation = {"action_mask": mask} if self.source == "observation" else mask
        return observation, {"action_mask": mask} if self.source == "info" else {}

    def _out(self, array):
        if self.device is None:
            return array.copy()
        import torch

        return torch.tensor(array, device=self.device)


class Workbench(gymnasium.Env):
    """One step, with `MIXED` actions. The best depend on the cue's signs, and earn 4. Guessing earns about 1."""

    observation_space = CUE
    action_space = MIXED

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = self.np_random.choice(np.float32([-1, 1]), 2)
        return self.cue, {}

    def step(self, action):
        assert action in self.action_space
        first, second = self.cue
        misses = np.abs(action["aim"] - [1 + first / 2, 2 * second]) / [1, 4]
        hits = int(action["gear"][0] == first) + int(action["tools"][1] == 2 + second)
        return self.cue, float(hits + (1 - misses).sum()), True, False, {}
