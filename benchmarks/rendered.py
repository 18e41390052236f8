"""A process that has used CUDA starts workers that render MuJoCo through EGL, and learns from their pixels.

    python benchmarks/rendered.py a3c|ppo [--tiny]

Late in the run a worker is killed. A3C's actors compute on the GPU, so one of those then gets a CUDA error too.
"""

import argparse
import os
import signal
import sys
import tempfile
from pathlib import Path

import gymnasium
import numpy as np

import corral

SIDE = 32
EPISODE_STEPS = 4
GOOD_RETURN = 0.7
SCENE = f"""
<mujoco>
  <option timestep="0.025" integrator="implicitfast"/>
  <visual><global offwidth="{SIDE}" offheight="{SIDE}"/><quality offsamples="0" numslices="8" numstacks="4"/></visual>
  <worldbody>
    <camera name="above" pos="0 0 5"/>
    <body mocap="true"><geom size="0.5" rgba="1 0 0 1" contype="0"/></body>
    <body>
      <joint type="slide" axis="1 0 0" damping="1"/>
      <geom size="0.3" mass="0.001" rgba="0 1 0 1" contype="0"/>
    </body>
  </worldbody>
</mujoco>
"""


class Fetch(gymnasium.Env):
    """A puck is pushed left or right, and is paid for each metre towards a ball. The best return is 1, and blind 0.

    The first env to find a file in the folder `faults` removes it, and has the fault of that name.
    """

    observation_space = gymnasium.spaces.Box(0, 255, (SIDE, SIDE, 3), np.uint8)
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, faults: str) -> None:
        import mujoco  # Not in the learner's process, whose CUDA must be there first.

        self._mujoco, self._faults = mujoco, Path(faults)
        self._model = mujoco.MjModel.from_xml_string(SCENE)
        self._data = mujoco.MjData(self._model)
        self._renderer = mujoco.Renderer(self._model, SIDE, SIDE, max_geom=4)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self._mujoco.mj_resetData(self._model, self._data)
        self._side = self.np_random.choice([-1, 1])
        self._data.mocap_pos[0] = 1.4 * self._side, self.np_random.uniform(-1, 1), 0
        return self._picture(), {}

    def step(self, action: int) -> tuple:
        if self._takes("kill"):
            os.kill(os.getpid(), signal.SIGKILL)
        if self._takes("cuda"):
            import torch

            # The kernel's assertion spoils the process's whole CUDA context.
            torch.zeros(1, device="cuda")[torch.tensor([5], device="cuda")]
        before = self._data.qpos[0]
        self._data.qfrc_applied[0] = 2 * action - 1
        self._mujoco.mj_step(self._model, self._data, nstep=10)
        has_ended = self._data.time > 0.25 * EPISODE_STEPS - 0.1
        return self._picture(), float(self._side * (self._data.qpos[0] - before)), has_ended, False, {}

    def renderer(self) -> str:
        from OpenGL import GL

        self._picture()  # Makes its context the current one.
        vendor, card = (GL.glGetString(name).decode() for name in (GL.GL_VENDOR, GL.GL_RENDERER))
        return f"{os.environ.get('MUJOCO_GL')} on {vendor}'s {card}"

    def close(self) -> None:
        self._renderer.close()

    def _picture(self) -> np.ndarray:
        self._mujoco.mj_forward(self._model, self._data)
        self._renderer.update_scene(self._data, "above")
        return self._renderer.render()

    def _takes(self, fault: str) -> bool:
        try:
            (self._faults / fault).unlink()
        except FileNotFoundError:
            return False
        return True


def main() -> str | None:
    """Returns what went wrong, if anything did."""
    import torch

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algo", choices=["a3c", "ppo"])
    parser.add_argument("--tiny", action="store_true", help="rehearse, with any renderer")
    chosen = parser.parse_args()
    torch.ones(64, 64, device="cuda").square().sum().item()

    settings = {"workers": 2, "steps": 4096} if chosen.tiny else {"workers": 4, "steps": 16_384, "gpus": 0}
    settings |= {"ppo": {"fragment_steps": 32, "minibatch": 64}} if chosen.algo == "ppo" else {}
    faults = ["kill", "cuda"] if chosen.algo == "a3c" else ["kill"]
    with tempfile.TemporaryDirectory() as folder:
        config = corral.Config(
            env=Fetch,
            env_kwargs={"faults": folder},
            algo=chosen.algo,
            num_envs=8,
            channels=(16, 16),
            log_steps=256,
            out=Path(folder, "run"),
            **settings,
        )
        with corral.Training(config) as training:
            renderers = sorted(set(training.call("renderer")))
            print("Result: rendered through", *renderers)
            caused = 0
            for run in training:
                print(
                    f"Step {run.step:,}, {run.elapsed_s:.0f} s: return {run.returns[0]:.2f}, {run.restarts} restarts"
                )
                if 2 * run.step >= run.steps and run.restarts == caused < len(faults):
                    Path(folder, faults[caused]).touch()
                    caused += 1
            renderers += training.call("renderer")
    print(f"Result: return {run.returns[0]:.2f} of 1, and {run.restarts} restarts for {len(faults)} faults")
    if not chosen.tiny and not all(one.startswith("egl on NVIDIA") for one in renderers):
        return "Not every worker rendered on the GPU. `corral doctor` says why."
    if run.restarts != len(faults):
        return "Each fault should have cost one worker."
    return None if run.returns[0] > GOOD_RETURN else "It did not learn."


if __name__ == "__main__":
    sys.exit(main())
