"""Stands in for tasks that were written for rsl_rl, in the forms of its versions 1, 2 and 3 onward."""

import torch


class TensorDict:
    """Like the real one, it is neither a dict nor a tensor."""

    def __init__(self, **tensors):
        self._tensors = tensors

    def to_dict(self):
        return dict(self._tensors)


class Version3:
    """It observes the episode's step. Row 0 falls at step 2, and the others time out at step 3.

    Each step earns minus the row's number, and logs that number as `height`. The interface has no reset.
    """

    num_actions, max_episode_length, device = 1, 3, "cpu"

    def __init__(self, num_envs):
        self.num_envs, self.rows = num_envs, torch.arange(num_envs)
        self.episode_length_buf, self.extras = torch.zeros(num_envs).long(), {}

    def get_observations(self):
        return TensorDict(policy=self._ages(), critic=-self._ages())

    def step(self, actions):
        reward, done = self._advance(actions)
        self.extras["log"] = {"/height": self.rows.float(), "/gravity": 9.5}
        return self.get_observations(), reward, done, self.extras

    def _ages(self):
        return self.episode_length_buf[:, None].float()

    def _advance(self, actions):
        assert torch.clip(actions, -1, 1).shape == (self.num_envs, 1)
        self.episode_length_buf += 1
        timed_out = self.episode_length_buf >= self.max_episode_length
        done = timed_out | ((self.rows == 0) & (self.episode_length_buf == 2))
        if done.any():  # So on other steps the time-outs are those of the last reset.
            self.extras["time_outs"] = timed_out
            self._reset_rows(done)
        return -self.rows.float(), done.long()

    def _reset_rows(self, mask):
        self.episode_length_buf[mask] = 0


class Version2(Version3):
    def reset(self):
        self._reset_rows(self.rows >= 0)
        return self.get_observations()

    def get_observations(self):
        self.extras["observations"] = {"critic": -self._ages()}
        return self._ages(), self.extras

    def step(self, actions):
        reward, done = self._advance(actions)
        self.extras["episode"] = {"/height": self.rows.float(), "/gravity": 9.5}
        return self.get_observations()[0], reward, done, self.extras


class Version1(Version2):
    """As in legged_gym, the task holds the terrain. Each episode moves a robot up, and each early reset down."""

    def __init__(self, num_envs):
        super().__init__(num_envs)
        self.terrain_levels, self.terrain_types = torch.zeros(2, num_envs).long()
        self.env_origins, self.common_step_counter = torch.zeros(num_envs, 3), 0

    def get_observations(self):
        return self._ages()

    def get_privileged_observations(self):
        return -self._ages()

    def step(self, actions):
        self.common_step_counter += 1
        reward, done = self._advance(actions)
        self.extras["episode"] = {"/height": self.rows.float(), "/gravity": 9.5}
        return self._ages(), -self._ages(), reward, done, self.extras

    def progress(self):
        return {"counter": self.common_step_counter, "levels": self.terrain_levels.tolist()}

    def _reset_rows(self, mask):
        self._update_terrain_curriculum(mask)
        super()._reset_rows(mask)

    def _update_terrain_curriculum(self, mask):
        moves = torch.where(self.episode_length_buf >= 2, 1, -1)
        self.terrain_levels[mask] = (self.terrain_levels + moves).clamp(0)[mask]
