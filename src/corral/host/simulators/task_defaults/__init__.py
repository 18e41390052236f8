"""The agent configurations that tasks ship for their usual trainers, in Corral's names. Each trainer has a file.

The result is what an env of your own may give as its `task_defaults`, and `TaskDefaults` explains its keys.
"""

from .brax import of_brax
from .hydra_files import of_isaac_gym
from .maniskill import of_maniskill
from .rl_games import of_rl_games
from .rsl_rl import of_rsl_rl

__all__ = ["of_brax", "of_isaac_gym", "of_maniskill", "of_rl_games", "of_rsl_rl"]
