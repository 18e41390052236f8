"""Goes through every task that a simulator ships, and exits with 1 if any fails.

    python benchmarks/shipped_tasks.py mjlab|brax|playground [--only TEXT]
    python benchmarks/shipped_tasks.py isaaclab|isaacgym [--path FOLDER] [--only TEXT]

A task of a simulator that runs here starts with few envs, makes two updates and is evaluated. For Isaac Lab and Isaac
Gym nothing is simulated: shipped_agents.py plans a run from each agent configuration. `--path` is the folder that
holds their packages, if those are not installed. Playground's robots are left out unless their models have been
downloaded. JAX compiles several times faster with XLA_FLAGS=--xla_backend_optimization_level=0.
"""

import argparse
import contextlib
import io
import math
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import shipped_agents

import corral

ENVS = 4
EPISODE_STEPS = 12
Tasks = Iterator[tuple[str, dict[str, Any]]]
"""Each env's name, and the settings without which it cannot start."""


def mjlab_tasks(folder: Path) -> Tasks:
    import mjlab.tasks  # noqa: F401
    from mjlab.tasks.registry import list_tasks, load_env_cfg

    for task in list_tasks():
        config, env_kwargs = load_env_cfg(task), {}
        if "motion" in config.commands:
            save_standing_motion(config.scene.entities["robot"], folder / "standing.npz")
            env_kwargs["commands.motion.motion_file"] = str(folder / "standing.npz")
        yield f"mjlab/{task}", {"env_kwargs": env_kwargs}


def save_standing_motion(robot: Any, file: Path, frames: int = 100) -> None:
    """A motion for mjlab's tracking tasks, in which the robot keeps its first pose."""
    import mujoco

    model = robot.build().spec.compile()
    data = mujoco.MjData(model)
    mujoco.mj_resetDataKeyframe(model, data, 0)
    mujoco.mj_kinematics(model, data)
    pose = {"joint_pos": data.qpos[7:], "body_pos_w": data.xpos[1:], "body_quat_w": data.xquat[1:]}
    still = np.zeros_like(data.xpos[1:])
    pose |= {"joint_vel": data.qvel[6:], "body_lin_vel_w": still, "body_ang_vel_w": still}
    np.savez(file, **{name: np.stack([values] * frames) for name, values in pose.items()})


def brax_tasks(_: Path) -> Tasks:
    from brax import envs

    return ((f"brax/{task}", {}) for task in envs._envs)


def playground_tasks(_: Path) -> Tasks:
    from mujoco_playground import dm_control_suite, registry
    from mujoco_playground._src.mjx_env import MENAGERIE_PATH

    tasks = (registry if MENAGERIE_PATH.exists() else dm_control_suite).ALL_ENVS
    return ((f"playground/{task}", {}) for task in tasks)


FAMILIES: dict[str, Callable[[Path], Tasks]] = {
    "mjlab": mjlab_tasks,
    "brax": brax_tasks,
    "playground": playground_tasks,
}


def train_and_evaluate(env: str, settings: dict[str, Any], out: Path) -> str:
    """Returns what the run says that it did not take."""
    usual = {"num_envs": ENVS, "max_episode_steps": EPISODE_STEPS, "backend": "inline", "threads": 1}
    config = corral.Config(env=env, out=out, log_steps=1, **usual | settings)
    with corral.Training(config) as training:
        for _ in zip(range(2), training, strict=False):
            pass
    result = corral.evaluate(out, episodes=ENVS, backend="inline")
    if result.non_finite or not math.isfinite(result.mean_return):
        raise ValueError(f"The evaluation gave {result}.")
    return shipped_agents.listed_in(training.run.assumed["defaults"])


def run_family(family: str, only: str) -> list[str]:
    """Returns the tasks that failed."""
    failed = []
    with tempfile.TemporaryDirectory() as folder:
        for number, (env, settings) in enumerate(FAMILIES[family](Path(folder))):
            if only not in env:
                continue
            start = time.perf_counter()
            try:
                with contextlib.redirect_stdout(io.StringIO()):
                    outcome = f"ok. Not taken: {train_and_evaluate(env, settings, Path(folder, str(number)))}"
            except Exception:
                outcome = f"FAILED\n{traceback.format_exc()}"
                failed.append(env)
            print(f"{env} ({time.perf_counter() - start:.0f} s): {outcome}", flush=True)
    return failed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("family", choices=[*FAMILIES, *shipped_agents.FAMILIES])
    parser.add_argument("--only", default="", help="Only the tasks with this in their name.")
    parser.add_argument("--path", help="The folder that holds Isaac Lab's packages, or isaacgymenvs.")
    arguments = parser.parse_args()
    if arguments.path:
        sys.path.append(arguments.path)
    warnings.filterwarnings("ignore", category=corral.CorralWarning)
    check = run_family if arguments.family in FAMILIES else shipped_agents.check_family
    if failed := check(arguments.family, arguments.only):
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
