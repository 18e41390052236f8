"""Stands in for Isaac Gym's import order and device numbering. It computes on the CPU.

STAND_IN_NINJA names a program that its import must find on the PATH.
"""

import os
import shutil
import sys
import types

import numpy as np
from submodules import submodule

if "torch" in sys.modules:
    raise ImportError("PyTorch was imported before isaacgym modules.")
if "STAND_IN_NINJA" in os.environ and not shutil.which(os.environ["STAND_IN_NINJA"]):
    raise RuntimeError("Ninja is required to load C++ extensions")


class Gym:
    """One camera per env. Its pixels show the number of the frame."""

    frame = 0

    def create_sim(self, compute_device, graphics_device, engine, parameters):
        self.graphics_device, self.tensors = graphics_device, []
        return "sim"

    def create_camera_sensor(self, env, properties):
        self.enable_tensors = properties.enable_tensors
        return 0

    def render_all_camera_sensors(self, sim):
        self.frame += 1
        for tensor in self.tensors:
            tensor.data[:] = self.frame

    def get_camera_image(self, sim, env, camera, kind):
        return np.full((4, 6 * 4), self.frame, np.uint8)

    def get_camera_image_gpu_tensor(self, sim, env, camera, kind):
        """It is labelled with the graphics device's number, which no CUDA mask changes."""
        assert self.enable_tensors
        self.tensors.append(
            types.SimpleNamespace(device=self.graphics_device, data=np.zeros((4, 6, 4), np.uint8))
        )
        return self.tensors[-1]

    def start_access_image_tensors(self, sim):
        assert self.tensors

    end_access_image_tensors = start_access_image_tensors


def wrap_tensor(tensor):
    import torch

    if tensor.device >= len(os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")):
        raise RuntimeError(f"Specified device cuda:{tensor.device} does not match device of data cuda:0")
    return torch.from_numpy(tensor.data)


_gym = Gym()
submodule("isaacgym.gymapi", acquire_gym=lambda: _gym, CameraProperties=types.SimpleNamespace, IMAGE_COLOR=0)
submodule("isaacgym.gymtorch", wrap_tensor=wrap_tensor)
