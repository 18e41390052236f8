"""Stands in for IsaacGymEnvs: one simulation, a reset that does nothing, reused buffers, and late resets."""

import types

import numpy as np
from gymnasium import spaces
from isaacgym import gymapi, gymtorch
from submodules import submodule

torch = __import__("torch")  # After isaacgym.
for name in ("tasks", "tasks.base"):
    submodule(f"isaacgymenvs.{name}")
vec_task = submodule("isaacgymenvs.tasks.base.vec_task", EXISTING_SIM=None)


class Task:
    """Observes 10 more than its episode's step, and a pixel. Row 0 falls at step 2; the others time out."""

    num_agents, max_episode_length, device = 1, 4, "cpu"
    observation_space = spaces.Box(-np.inf, np.inf, (2,))
    state_space = action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, name, rows, arguments):
        self.name, self.num_envs, self.arguments, self.num_states = name, rows, arguments, int(name == "Hand")
        self.gym = gymapi.acquire_gym()
        devices = int(arguments["sim_device"][5:]), arguments["graphics_device_id"]
        parameters = types.SimpleNamespace(use_gpu_pipeline=False)
        self.sim = vec_task.EXISTING_SIM = vec_task.EXISTING_SIM or self.gym.create_sim(
            *devices, 0, parameters
        )
        self.images = [self._camera(row) for row in range(rows if name == "Camera" else 0)]
        self.obs_buf, self.rew_buf = torch.zeros(rows, 2), torch.ones(rows)
        self.reset_buf, self.progress_buf = torch.ones(rows).long(), torch.zeros(rows).long()
        self.obs_dict, self.extras = {"obs": self.obs_buf}, {}
        self.masses = torch.rand(rows) + np.random.rand()  # `make` does nothing with its seed.
        if name == "Dextreme":
            self.obs_dict = {"seen_pose": self.obs_buf, "true_pose": self.obs_buf, "spare": self.obs_buf}
            self.observation_space = spaces.Dict(dict.fromkeys(self.obs_dict, self.observation_space))

    def _camera(self, env):
        camera = self.gym.create_camera_sensor(env, gymapi.CameraProperties(enable_tensors=True))
        return gymtorch.wrap_tensor(self.gym.get_camera_image_gpu_tensor(self.sim, env, camera, 0))

    def zero_actions(self):
        return torch.zeros(self.num_envs, 1)

    def reset(self):
        return self.obs_dict

    def step(self, actions):
        assert torch.clamp(actions, -1, 1).shape == (self.num_envs, 1)
        self.progress_buf += 1
        self._reset_before_judging()
        self.reset_buf[:] = self.progress_buf >= self.max_episode_length - 1
        self.reset_buf[0] |= self.progress_buf[0] == 2
        self._reset_after_judging()
        self.obs_buf[:, 0] = 10 + self.progress_buf
        if self.images:
            self.gym.render_all_camera_sensors(self.sim)
            self.gym.start_access_image_tensors(self.sim)
            self.obs_buf[:, 1] = torch.stack(self.images)[:, 3, 5, 2]
            self.gym.end_access_image_tensors(self.sim)
        self.extras["time_outs"] = (self.progress_buf >= self.max_episode_length - 1) & (self.reset_buf != 0)
        self.extras["mass"] = self.masses
        if self.num_states:
            self.obs_dict["states"] = -self.obs_buf[:, :1]
        return self.obs_dict, self.rew_buf, self.reset_buf, self.extras

    def _reset_before_judging(self):
        self.progress_buf[self.reset_buf != 0] = 0

    def _reset_after_judging(self):
        pass


class Terrain(Task):
    """Like AnymalTerrain, it overwrites `reset_buf` before it reads it, and logs under `episode`.

    A robot that has walked two steps moves up a level at its reset, and any other down.
    """

    def __init__(self, name, rows, arguments):
        super().__init__(name, rows, arguments)
        self.terrain_levels, self.terrain_types, self.walked = torch.zeros(3, rows).long()
        self.env_origins = torch.zeros(rows, 3)
        self.extras.update(episode={"rew_alive": torch.tensor(0.5)}, row=torch.arange(rows))

    def levels(self):
        return {"by_row": self.terrain_levels.tolist()}

    def update_terrain_level(self, ended):
        moves = torch.where(self.walked >= 2, 1, -1)
        self.terrain_levels[ended] = (self.terrain_levels + moves).clamp(0)[ended]

    def _reset_before_judging(self):
        self.walked += 1

    def _reset_after_judging(self):
        ended = self.reset_buf != 0
        self.update_terrain_level(ended)
        self.progress_buf[ended] = self.walked[ended] = 0


class FactoryBase(Task):
    """Its rows all go by the age of the first."""

    def _reset_before_judging(self):
        assert len(self.progress_buf.unique()) == 1
        super()._reset_before_judging()

    def _reset_after_judging(self):
        self.reset_buf[:] = self.reset_buf[0].clone()


def make(
    seed, task, num_envs, sim_device, rl_device, graphics_device_id=-1, headless=False, force_render=True
):
    assert headless and not force_render
    kind = {"Terrain": Terrain, "Factory": FactoryBase}.get(task, Task)
    return kind(task, num_envs, {"sim_device": sim_device, "graphics_device_id": graphics_device_id})
