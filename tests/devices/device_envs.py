"""Envs that report where they landed, or that fail as graphics code does."""

import concurrent.futures
import contextlib
import os

import gymnasium as gym
import numpy as np

from corral.host import probe

SEEN_AT_IMPORT = dict(os.environ)


class Reporter(gym.Env):
    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, render_mode=None):
        self.render_mode = render_mode
        self.variables = SEEN_AT_IMPORT

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), 0.0, False, False, {}

    def reached(self):
        """The device that each API gives this process for its CORRAL_ variables."""
        indices = {"cuda": "CORRAL_CUDA_ORDINAL", "egl": "CORRAL_EGL_INDEX", "vulkan": "CORRAL_VULKAN_INDEX"}
        return {
            api: getattr(probe, api)()["devices"][int(self.variables[name])]
            for api, name in indices.items()
            if name in self.variables
        }

    def opened_by(self, simulator):
        """The name of the stand-in device that a real simulator's own selection code opens."""
        if simulator == "dm_control":
            from dm_control._render.pyopengl.egl_renderer import EGL_DISPLAY as display
        else:
            import mujoco

            with contextlib.suppress(RuntimeError):  # The stand-in opens a display, but makes no context.
                mujoco.GLContext(1, 1)
            from mujoco.egl import EGL_DISPLAY as display
        from OpenGL import EGL

        return EGL.eglQueryString(display, EGL.EGL_VENDOR).decode()

    def evaluate(self, source):
        return eval(source)


class FailsInReset(Reporter):
    def reset(self, *, seed=None, options=None):
        raise RuntimeError("CUDA error: invalid device ordinal")


class StartsVulkan(Reporter):
    def __init__(self):
        probe.vulkan()


def pendulum():
    return gym.make("InvertedPendulum-v5", render_mode="rgb_array", width=32, height=32)


class RendersInAThread(gym.Wrapper):
    def __init__(self):
        super().__init__(pendulum())

    def render(self):
        self.env.render()
        with concurrent.futures.ThreadPoolExecutor() as thread:
            return thread.submit(self.env.render).result()


class Pixels(Reporter):
    """Uses MuJoCo's own renderer, which takes its backend at import."""

    def __init__(self):
        import mujoco

        scene = '<mujoco><worldbody><light pos="0 0 2"/><geom size="1" rgba="1 0 0 1"/></worldbody></mujoco>'
        model = mujoco.MjModel.from_xml_string(scene)
        data = mujoco.MjData(model)
        mujoco.mj_forward(model, data)
        self.renderer = mujoco.Renderer(model, 32, 32)
        self.renderer.update_scene(data)
        self.render_mode = "rgb_array"

    def render(self):
        return self.renderer.render()
