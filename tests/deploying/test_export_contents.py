"""An export holds the actor's weights by name and no others, in a form that old runtimes load."""

import functools

import numpy as np
import pytest
import torch
from gymnasium import spaces
from needs import need_module
from toys import Sampled

import corral
from corral.cli import main

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::corral.CorralWarning")
ACTOR = {f"actor.{layer}.{kind}" for layer in (0, 2, 4) for kind in ("weight", "bias")}
ACTOR_BYTES = 4 * (4 * 128 + 129 * 128 + 129)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Its critics and targets are five times the size of its actor."""
    folder = tmp_path_factory.mktemp("td3")
    td3 = {"hidden": (128, 128), "batch": 8, "warm_up_steps": 8}
    corral.train(
        corral.Config(env="Pendulum-v1", algo="td3", td3=td3, steps=32, backend="inline", out=folder)
    )
    return folder


def export(run, name, *flags):
    return main(["export", str(run), "--out", str(run / name), *flags])


def test_torchscript_holds_only_the_actor(run):
    assert export(run, "policy.pt") == 0
    names = {
        key.rpartition(".")[2].replace("/", ".") for key in torch.jit.load(run / "policy.pt").state_dict()
    }
    assert names == ACTOR
    assert (run / "policy.pt").stat().st_size < 1.3 * ACTOR_BYTES


# The IR versions are those of the table in ONNX's docs/Versioning.md. ONNX Runtime 1.16 loads up to 9.
@pytest.mark.parametrize(("flags", "opset", "ir"), [((), 18, 8), (("--opset", "11"), 11, 6)])
def test_onnx_holds_only_the_actor_at_the_oldest_ir_of_its_opset(run, flags, opset, ir):
    need_module("onnxruntime", "onnxscript")
    import onnx

    assert export(run, "policy.onnx", *flags) == 0
    model = onnx.load(run / "policy.onnx")
    onnx.checker.check_model(model)
    assert ([entry.version for entry in model.opset_import], model.ir_version) == ([opset], ir)
    stored = {one.name: onnx.numpy_helper.to_array(one) for one in model.graph.initializer}
    trained = corral.load(run).module().state_dict()
    for name in ACTOR:
        np.testing.assert_array_equal(stored[name], trained[name])
    assert not any(array.dtype == np.float64 for array in stored.values())
    assert (run / "policy.onnx").stat().st_size < 1.2 * ACTOR_BYTES


@pytest.mark.parametrize(
    ("name", "opset"), [("policy.onnx", "0"), ("policy.onnx", "999"), ("policy.h", "18")]
)
def test_an_opset_that_cannot_be_had_is_refused(run, name, opset, capsys):
    need_module("onnxruntime", "onnxscript")
    assert export(run, name, "--opset", opset) == 2
    assert "--opset" in capsys.readouterr().err


def test_an_old_opset_holds_pictures_and_memory(tmp_path):
    need_module("onnxruntime", "onnxscript")
    import onnxruntime

    camera = spaces.Box(0, 255, (24, 24, 3), np.uint8, seed=0)
    env = functools.partial(Sampled, camera, spaces.Discrete(3))
    small = {"memory": "lstm", "memory_size": 2, "num_envs": 2, "ppo": {"fragment_steps": 4, "hidden": (4,)}}
    corral.train(corral.Config(env=env, steps=8, backend="inline", out=tmp_path, **small))
    assert export(tmp_path, "policy.onnx", "--opset", "11") == 0
    pictures = np.stack([camera.sample() for _ in range(5)])
    inputs = {"observation": pictures, "memory": np.zeros((5, 4), np.float32)}
    (found,) = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(["probabilities"], inputs)
    np.testing.assert_allclose(found, corral.load(tmp_path).distribution(pictures).probs, atol=1e-6)
