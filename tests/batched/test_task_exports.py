"""The ONNX file of a task of Isaac Lab has the names and shapes of rsl_rl's, and needs no simulator to be written."""

import numpy as np
import pytest
import torch
from needs import need_module

import corral
from corral.cli import main

pytestmark = pytest.mark.filterwarnings("ignore::corral.CorralWarning")


def session_of(folder, *flags):
    need_module("onnxruntime", "onnxscript")
    import onnxruntime

    assert main(["export", str(folder), "--out", str(folder / "policy.onnx"), *flags]) == 0
    return onnxruntime.InferenceSession(folder / "policy.onnx")


def test_groups_are_joined_in_the_tasks_order_and_an_lstm_has_two_states(new_process, config):
    folder = corral.train(config("isaaclab/Isaac-Factory", memory_layers=2, steps=12)).folder
    new_process()
    session, policy = session_of(folder), corral.load(folder)
    state = [2, 1, 4]
    assert {one.name: one.shape for one in session.get_inputs()} == {
        "obs": [1, 2],
        "h_in": state,
        "c_in": state,
    }
    shapes = {one.name: one.shape for one in session.get_outputs()}
    assert shapes == {"actions": [1, 1], "h_out": state, "c_out": state}
    hidden = cell = np.zeros(state, np.float32)
    for row in np.float32([[1, -3], [2, 5], [0, 1]]):
        action, hidden, cell = session.run(None, {"obs": row[None], "h_in": hidden, "c_in": cell})
        np.testing.assert_allclose(action[0], policy({"policy": row[:1], "perception": row[1:]}), atol=1e-6)


def test_a_loaded_or_exported_policy_clips_its_actions_as_the_task_did(new_process, config):
    folder = corral.train(config("isaaclab/Isaac-Lift", steps=12)).folder
    module = corral.load(folder).module()
    with torch.no_grad():
        module.get_parameter("actor.1.bias").fill_(40)
    new_process()
    folder = corral.train(config("isaaclab/Isaac-Lift", steps=12, init=module)).folder
    assert corral.load(folder)({"policy": [1]}) == 5
    assert session_of(folder, "--opset", "17").run(["actions"], {"obs": [[1]]}) == [5]
