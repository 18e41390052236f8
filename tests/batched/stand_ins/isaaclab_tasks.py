"""Stands in for Isaac Lab's tasks. Isaac-Old is of a version that has no final observations."""

from types import SimpleNamespace

import gymnasium
import isaaclab
from submodules import submodule

if not isaaclab.launches:
    raise ModuleNotFoundError("No module named 'omni.kit'", name="omni.kit")

for name, kind in (("Managed", "ManagerBasedRLEnv"), ("Direct", "DirectRLEnv"), ("Old", "DirectRLEnv")):
    gymnasium.register(f"Isaac-{name}", f"isaaclab:{kind}", disable_env_checker=True)


def parse_env_cfg(task_name, device=None, num_envs=None):
    recent = {} if task_name == "Isaac-Old" else {"compute_final_obs": False}
    scene, sim = SimpleNamespace(num_envs=4096), SimpleNamespace(device=device, dt=0.05)
    return SimpleNamespace(scene=scene, sim=sim, decimation=2, episode_length_s=0.3, **recent)


submodule("isaaclab_tasks.utils", parse_env_cfg=parse_env_cfg)
