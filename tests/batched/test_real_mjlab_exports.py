"""Our ONNX file of a real mjlab task, beside the one that its own runner saves. Run it in a Python that has both."""

import dataclasses

import numpy as np
import pytest
from needs import need_module

import corral
from corral.cli import main

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore")]
FRAMES = 7


def save_g1_motion(file):
    """It is near a standing pose, and no two frames are alike."""
    generator = np.random.default_rng(0)
    joints, bodies = (FRAMES, 29), (FRAMES, 30, 3)
    shapes = {"joint_pos": joints, "joint_vel": joints, "body_quat_w": (FRAMES, 30, 4)}
    shapes |= dict.fromkeys(["body_pos_w", "body_lin_vel_w", "body_ang_vel_w"], bodies)
    tables = {name: generator.normal(0, 1e-3, shape) for name, shape in shapes.items()}
    tables["body_pos_w"][..., 2] += 0.8
    tables["body_quat_w"][..., 0] += 1
    np.savez(file, **tables)


def saved_by_mjlab(task, motion, folder):
    from mjlab.envs import ManagerBasedRlEnv
    from mjlab.rl import RslRlVecEnvWrapper
    from mjlab.tasks.registry import load_env_cfg, load_rl_cfg, load_runner_cls

    config = load_env_cfg(task)
    config.scene.num_envs = 2
    if motion:
        config.commands["motion"].motion_file = motion
    agent = dataclasses.asdict(load_rl_cfg(task)) | {"upload_model": False}
    runner = load_runner_cls(task)(RslRlVecEnvWrapper(ManagerBasedRlEnv(config, device="cpu")), agent)
    runner.logger.logger_type = "tensorboard"
    folder.mkdir()
    runner.save(str(folder / "model.pt"))
    return folder / f"{folder.name}.onnx"


def interface(session):
    ports = [
        [(one.name, one.shape, one.type) for one in side]
        for side in (session.get_inputs(), session.get_outputs())
    ]
    return ports, session.get_modelmeta().custom_metadata_map


@pytest.mark.parametrize(
    "task", ["Mjlab-Velocity-Flat-Unitree-Go1", "Mjlab-Tracking-Flat-Unitree-G1", "Mjlab-Lift-Cube-Yam-Depth"]
)
def test_names_shapes_metadata_and_motion_are_those_of_mjlabs_export(task, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    monkeypatch.setenv("GIT_PYTHON_REFRESH", "quiet")
    need_module("mjlab.tasks", "onnxruntime")
    import onnxruntime

    motion = str(tmp_path / "motion.npz") if "Tracking" in task else None
    if motion:
        save_g1_motion(motion)
    env_kwargs = {"device": "cpu"} | ({"commands.motion.motion_file": motion} if motion else {})
    short = {"num_envs": 2, "steps": 8, "ppo": {"fragment_steps": 4}, "backend": "inline"}
    run = corral.train(
        corral.Config(env=f"mjlab/{task}", env_kwargs=env_kwargs, out=tmp_path / "run", **short)
    )
    assert main(["export", str(run.folder), "--out", str(tmp_path / "ours.onnx")]) == 0

    ours = onnxruntime.InferenceSession(tmp_path / "ours.onnx")
    theirs = onnxruntime.InferenceSession(saved_by_mjlab(task, motion, tmp_path / "theirs"))
    assert "joint_stiffness" in theirs.get_modelmeta().custom_metadata_map
    assert interface(ours) == interface(theirs)
    for frame in (0, 3, FRAMES + 5) if motion else ():
        inputs = {one.name: np.full(one.shape, frame, np.float32) for one in theirs.get_inputs()}
        np.testing.assert_equal(ours.run(None, inputs)[1:], theirs.run(None, inputs)[1:])
