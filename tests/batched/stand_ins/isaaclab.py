"""Stands in for Isaac Lab: its two ways to start, and one simulation with reused buffers.

STAND_IN_VERSION is 2 or 3. STAND_IN_ISAAC_SIM is `installed`, `unlicensed` or `absent`, as by default in version 3.
"""

import contextlib
import ctypes
import json
import math
import os
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import managers
import numpy as np
import torch
from submodules import submodule

VERSION = int(os.environ.get("STAND_IN_VERSION", "3"))
ISAAC_SIM = os.environ.get("STAND_IN_ISAAC_SIM", "installed" if VERSION == 2 else "absent")
SHAPES = {"camera": (2,), "bytes": (20, 30, 3), "scaled": (3, 20, 30)}
launches, simulations = [], []


def start_isaac_sim():
    if ISAAC_SIM == "absent":
        print("[ERROR] Isaac Sim is not installed or not found on PYTHONPATH.", file=sys.stderr)
        raise SystemExit(1)
    if ISAAC_SIM == "unlicensed":
        try:
            input("Do you accept? ")
        except EOFError as error:
            sys.exit(f"Unable to bootstrap inner kit kernel: {error}")
    for number in (signal.SIGABRT, signal.SIGSEGV, signal.SIGTERM):
        signal.signal(number, lambda *_: os._exit(0))


class AppLauncher:
    def __init__(self, arguments):
        assert arguments["headless"] and "isaaclab_tasks" not in sys.modules
        start_isaac_sim()
        launches.append(arguments)
        self.app = object()


def validate_launch(config, arguments):
    """The second result says why Isaac Sim is needed."""
    reasons = ["physics"] * (config.sim.physics == "isaacsim_physx")
    reasons += ["visualizer" for one in config.sim.visualizer_cfgs if one.visualizer_type == "kit"]
    return None, tuple(reasons)


@contextlib.contextmanager
def launch_simulation(config, arguments):
    if validate_launch(config, arguments)[1]:
        start_isaac_sim()
        config.sim.device = arguments["device"]
    launches.append(arguments)
    try:
        yield
    finally:
        launches.clear()


only_in_3 = {"launch_simulation": launch_simulation, "validate_launch": validate_launch}
submodule("isaaclab.app", AppLauncher=AppLauncher, **(only_in_3 if VERSION == 3 else {}))


class CameraFrameStack:
    """Holds two frames, and takes one at every call."""

    def __init__(self, rows):
        self._buffer = torch.zeros(rows, 2)

    def __call__(self, frame):
        self._buffer = torch.cat([self._buffer[:, 1:], frame], dim=1)
        return self._buffer


class Terrain:
    """The first half of the rows has type 0, and the second type 1."""

    def __init__(self, rows, device):
        self.terrain_levels = torch.zeros(rows, device=device).long()
        self.terrain_types = torch.arange(rows, device=device) * 2 // rows
        self.env_origins = torch.zeros(rows, 3, device=device)

    def update_env_origins(self, rows, move_up, move_down):
        self.terrain_levels[rows] = (self.terrain_levels[rows] + move_up.long() - move_down.long()).clamp(0)
        self.env_origins[rows, 0] = 8.0 * self.terrain_levels[rows]


class Simulation:
    """Its visualizers draw the step at which they were last brought up to date."""

    is_rendering = False

    def __init__(self, env):
        self._env, self._shown = env, 0
        self.visualizers = [
            SimpleNamespace(cfg=one, render_rgb_array=lambda: np.full((4, 6, 3), self._shown, np.uint8))
            for one in env.cfg.sim.visualizer_cfgs
        ]

    def forward(self):
        self._shown = self._env.common_step_counter


class DirectRLEnv(gymnasium.Env):
    """`policy` is the episode's step, `critic` its negative, and `perception` its double. `camera` stacks it.

    An action above 100 crashes it. A robot that has walked moves up a level at its reset, and any other down.
    Row 0 falls at `fall_age`, if that is given. The cameras `bytes` and `scaled` are not square, and are declared as
    open floats like all else.
    """

    metadata = {"render_modes": [None, "rgb_array"]}

    def __init__(self, cfg, render_mode=None, tensors_on="cpu", fall_age=0, **_):
        if simulations:
            raise RuntimeError("Simulation context already exists. Cannot create a new one.")
        simulations.append(self)
        rows = self.num_envs = cfg.scene.num_envs
        self.cfg, self.device, self.render_mode = cfg, tensors_on, render_mode
        self.fall_age = fall_age
        self.launch = self._running_launch()
        self.sim, self.scene = Simulation(self), SimpleNamespace(terrain=Terrain(rows, tensors_on))
        self.max_episode_length_s = cfg.episode_length_s
        self.max_episode_length = math.ceil(cfg.episode_length_s / (cfg.sim.dt * cfg.decimation))

        def box(*shape):
            return gymnasium.spaces.Box(-math.inf, math.inf, shape)

        groups = {name: box(*SHAPES.get(name, [1])) for name in cfg.groups}
        self.single_observation_space, self.single_action_space = gymnasium.spaces.Dict(groups), box(1)
        self.observation_space = self.action_space = gymnasium.vector.utils.batch_space(box(1), rows)
        self._keep_frames(CameraFrameStack(rows) if "camera" in groups else None)
        self.episode_length_buf, self.common_step_counter = self.zeros().long(), 0
        self.walked, self.reward = self.zeros(), self.zeros() + 1
        self.timed_out, self.fell = self.zeros().bool(), self.zeros().bool()
        self.mass, self.has_compiled = np.random.default_rng(cfg.seed).random(), False
        self.extras = {"log": {"Episode_Reward/alive": self.reward.mean(), "Events/mass": self.mass}}

    def zeros(self, *shape):
        return torch.zeros(self.num_envs, *shape, device=self.device)

    def reset(self, seed=None, options=None):
        self._reset_idx(slice(None))
        return self._observe(), self.extras

    def step(self, action):
        self._walk(action)
        if len(ended := (self.timed_out | self.fell).nonzero()[:, 0]):
            if getattr(self.cfg, "compute_final_obs", False):
                self.extras["final_obs"] = self._observe()
            self._reset_idx(ended)
        return self._result()

    def render(self):
        return None if VERSION == 3 else np.full((4, 6, 3), self.common_step_counter, np.uint8)

    def _running_launch(self):
        return launches[0]

    def _keep_frames(self, frames):
        self._frames = frames

    def _stacked(self, frame):
        return self._frames(frame)

    def _walk(self, action):
        assert action.shape == (self.num_envs, 1)
        assert not torch.is_grad_enabled(), "A task that runs a frozen network would keep every step's graph."
        self._trace()
        if action.to(self.device).max() > 100 or self._is_due_to_crash():
            ctypes.CDLL(None).abort()
        self.has_compiled = True
        self.common_step_counter += 1
        self.episode_length_buf += 1
        self.walked += 1
        self.timed_out[:] = self.episode_length_buf >= self.max_episode_length
        self.fell[:1] = self.episode_length_buf[:1] == self.fall_age

    def _trace(self):
        """With `cfg.trace`, each step adds a line: the process, the counter, the levels and the origins."""
        if self.cfg.trace:
            terrain = self.scene.terrain
            levels, origins = terrain.terrain_levels.tolist(), terrain.env_origins[:, 0].tolist()
            with Path(self.cfg.trace).open("a") as file:
                print(json.dumps([os.getpid(), self.common_step_counter, levels, origins]), file=file)

    def _is_due_to_crash(self):
        if self.common_step_counter != self.cfg.crash_at or Path(f"{self.cfg.trace}.crashed").exists():
            return False
        Path(f"{self.cfg.trace}.crashed").touch()
        return True

    def _reset_idx(self, rows):
        self.scene.terrain.update_env_origins(rows, self.walked[rows] > 0, self.walked[rows] == 0)
        self.episode_length_buf[rows] = self.walked[rows] = 0

    def _observe(self):
        ages = self.episode_length_buf[:, None].float()
        values = {"policy": ages, "critic": -ages, "perception": 2 * ages, "privileged": 3 * ages}
        for name, shade in (("bytes", (50 * ages).byte()), ("scaled", ages / 4 - 0.5)):
            values[name] = shade[..., None, None].expand(-1, *SHAPES[name])
        return {name: self._stacked(ages) if name == "camera" else values[name] for name in self.cfg.groups}

    def _result(self):
        return self._observe(), self.reward, self.fell, self.timed_out, self.extras


class FactoryEnv(DirectRLEnv):
    def _reset_idx(self, rows):
        assert len(self.walked[rows]) == self.num_envs, "Any reset grasps the part again in every row."
        super()._reset_idx(rows)


class ManagerBasedRLEnv(DirectRLEnv):
    command_class = managers.AveragingCommand if VERSION == 3 else managers.SummingCommand

    def __init__(self, cfg, render_mode=None, **options):
        super().__init__(cfg, render_mode, **options)
        self._command = self.command_class(self)
        self.reward_manager = managers.RewardManager(self)
        self.termination_manager = managers.TerminationManager(self)
        self.command_manager = SimpleNamespace(active_terms=["base"], get_term=lambda _: self._command)

    def reset(self, env_ids=slice(None), *, seed=None, options=None):
        self._reset_idx(env_ids)
        return self._observe(), self.extras

    def _walk(self, action):
        super()._walk(action)
        self.reward = self.reward_manager.compute(dt=self.cfg.sim.dt * self.cfg.decimation)

    def _result(self):
        self._command.compute()
        return super()._result()

    def _reset_idx(self, rows):
        super()._reset_idx(rows)
        log = self.extras["log"] = {"Events/mass": self.mass, "Curriculum/level": self.walked.max()}
        log.update(self.reward_manager.reset(rows))
        log.update({f"Metrics/base/{name}": mean for name, mean in self._command.reset(rows).items()})

    def _keep_frames(self, frames):
        self._term = SimpleNamespace(func=SimpleNamespace(_frames=frames))
        self.observation_manager = SimpleNamespace(_group_obs_class_term_cfgs={"camera": [self._term]})

    def _stacked(self, frame):
        return self._term.func._frames(frame)
