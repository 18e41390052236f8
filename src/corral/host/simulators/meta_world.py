"""One task of Meta-World's MT10, MT25 or MT50, as a single env. Its own vector env has a fixed size and one process."""

from __future__ import annotations

from typing import Any

import gymnasium
import numpy as np

from ..envs import build


def make(tasks: int, number: int, /, **kwargs: Any) -> Any:
    metaworld = build.import_module("metaworld", "metaworld")
    names = list(getattr(metaworld.env_dict, f"MT{tasks}_V3"))
    if number >= len(names):
        raise build.Refusal(f"MT{tasks}'s tasks have the numbers 0 to {len(names) - 1}, so not {number}.")
    usual = {"use_one_hot": True, "seed": int(np.random.randint(2**31)), "disable_env_checker": True}
    task = {"env_name": names[number], "env_id": number, "num_tasks": tasks}
    return Seeded(gymnasium.make("Meta-World/MT1", **task, **{**usual, **kwargs}))


class Seeded(gymnasium.Wrapper):
    """Meta-World's reset ignores its seed."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        if seed is not None:
            self.get_wrapper_attr("seed")(seed)
        return self.env.reset(options=options)
