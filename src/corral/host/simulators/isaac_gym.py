"""Isaac Gym's tasks from IsaacGymEnvs. `isaacgym` comes before torch, and a process gets one simulation."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from ...data.spaces import CRITIC, Description, describe
from ...data.tensors import to_numpy
from ..batched import vector
from ..envs import build, generators
from . import logs, task_defaults

_READ_BACK = (
    "Isaac Gym's camera images are read back through the CPU, which is slower. Its GPU camera tensors work "
    "only where the card has the same number in CUDA and in Vulkan, which {}. "
    "To get them, set gpus to the card that `corral doctor` shows with Vulkan index 0."
)


def make(request: vector.BuildRequest) -> Any:
    gymapi = request.require("isaacgym.gymapi", "isaacgym.gymtorch", "isaacgymenvs")
    if request.require("isaacgymenvs.tasks.base.vec_task").EXISTING_SIM is not None:
        raise build.Refusal("Isaac Gym runs one simulation per process, and this process has one already.")
    defaults = {
        "seed": request.seed or 0,
        "sim_device": "cuda:0",
        "rl_device": "cuda:0",
        "graphics_device_id": 0,
    }
    kwargs = {**defaults, "headless": True, "force_render": False, **request.planned, **request.kwargs}
    ordinal, index = int(kwargs["sim_device"].partition(":")[2] or 0), kwargs["graphics_device_id"]
    if not request.planned or ordinal != index or kwargs["sim_device"] == "cpu":
        reason = f"are {ordinal} and {index} here" if request.planned else "is unknown without gpus"
        _ReadBack.install(gymapi, request.require("isaacgym.gymtorch"), _READ_BACK.format(reason))
    if "seed" in request.kwargs:  # `make` ignores it. Else the host has seeded the generators.
        generators.Generators().seed(generators.CONSTRUCTION, kwargs["seed"])
    package = request.require("isaacgymenvs")
    env = package.make(task=request.task, num_envs=request.rows, **kwargs)
    env.task_defaults = task_defaults.of_isaac_gym(Path(package.__file__).with_name("cfg"), request.task)
    if request.limit:
        env.max_episode_length = request.limit + 1  # Tasks end an episode one step before it.
    return env


class _ReadBack:
    """Stands in for the `gym` object, so that a task written for GPU camera tensors gets CPU read-back."""

    def __init__(self, gym: Any, explanation: str) -> None:
        self._gym = gym
        self._explanation = explanation
        self._images: list[tuple[tuple, Any]] = []
        self.warnings: list[str] = []

    @classmethod
    def install(cls, gymapi: Any, gymtorch: Any, explanation: str) -> None:
        proxy, wrap = cls(gymapi.acquire_gym(), explanation), gymtorch.wrap_tensor
        tensor = build.import_module("torch").Tensor
        gymapi.acquire_gym = lambda: proxy
        gymtorch.wrap_tensor = lambda x, *rest, **named: (
            x if isinstance(x, tensor) else wrap(x, *rest, **named)
        )

    def __getattr__(self, name: str) -> Any:
        vars(self)[name] = getattr(self._gym, name)
        return vars(self)[name]

    def create_sim(self, compute_device: int, graphics_device: int, engine: Any, parameters: Any) -> Any:
        self._device = f"cuda:{compute_device}" if parameters.use_gpu_pipeline else "cpu"
        return self._gym.create_sim(compute_device, graphics_device, engine, parameters)

    def create_camera_sensor(self, env: Any, properties: Any) -> int:
        properties.enable_tensors = False
        return self._gym.create_camera_sensor(env, properties)

    def get_camera_image_gpu_tensor(self, *camera: Any) -> Any:
        self.warnings = [self._explanation]
        self._images.append((camera, self._read(camera).to(self._device, copy=True)))
        return self._images[-1][1]

    def start_access_image_tensors(self, _: Any) -> None:
        for camera, image in self._images:
            image.copy_(self._read(camera))

    def end_access_image_tensors(self, _: Any) -> None:
        """Nothing was mapped."""

    def _read(self, camera: tuple) -> Any:
        """Colour comes as [H, W * 4] bytes, where the GPU's tensor is [H, W, 4]."""
        image = self._gym.get_camera_image(*camera)
        shaped = image.reshape(len(image), -1, 4) if image.dtype == np.uint8 else image
        return build.import_module("torch").from_numpy(shaped)


class Adapter(vector.Adapter):
    """Most tasks reset an ended row during the next step, and nothing else resets one."""

    differs_by_position = True
    ages = "progress_buf"

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        if env.num_agents != 1:
            raise build.Refusal(f"This task has {env.num_agents} agents per env. Corral takes one per env.")
        self.warnings = env.gym.warnings if isinstance(env.gym, _ReadBack) else []

    def spaces(self) -> tuple[Description, Description]:
        observation = describe(self.env.observation_space)
        if self.env.num_states and observation["kind"] != "Dict":
            parts = [observation, describe(self.env.state_space)]
            observation = {"kind": "Dict", "keys": ["policy", CRITIC], "parts": parts}
        return observation, describe(self.env.action_space)

    def time_limit(self) -> int | None:
        return int(self.env.max_episode_length) - 1

    def reset(self, seed: int | None, options: Any) -> tuple[Any, dict]:
        if seed is not None:
            build.import_module("torch").manual_seed(seed)
        self.env.reset_buf[:] = 1
        # A task that resets within its step overwrites `reset_buf` first. It still heeds the time limit.
        self.env.progress_buf[:] = int(self.env.max_episode_length)
        return self._observation(self.env.step(self.env.zero_actions())[0]), {}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict]:
        env = self.env
        ages = to_numpy(env.progress_buf) + 1
        was_running = to_numpy(env.reset_buf) == 0
        observation, reward, done, extras = env.step(self.on_device(actions))
        done, timed_out = to_numpy(done) != 0, to_numpy(extras["time_outs"]) != 0
        if (done & was_running & (to_numpy(env.progress_buf) == 0)).any():
            self.autoreset = vector.SAME_STEP  # As AnymalTerrain does.
        if self.autoreset == vector.SAME_STEP:  # Then `time_outs` is computed too late, after the reset.
            timed_out = done & (ages >= env.max_episode_length - 1)
        info = {key: value for key, value in extras.items() if key not in ("time_outs", "episode")}
        if "episode" in extras:  # Gymnasium and Stable-Baselines3 keep their own statistics under that key.
            info[logs.LOG] = extras["episode"]
        return self._observation(observation), reward, done & ~timed_out, timed_out, info

    def _observation(self, given: dict) -> Any:
        if "obs" not in given:  # The Dextreme tasks name their groups.
            return dict(given)
        return {"policy": given["obs"], CRITIC: given["states"]} if "states" in given else given["obs"]
