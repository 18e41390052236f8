"""What a trained policy offers: samples, values, distributions, a module, exports, and a start for another run."""

import copy
import pickle

import gymnasium
import numpy as np
import pytest
import torch
from curricula import OWN, learned, lines, tiny, train_until
from gymnasium import spaces
from needs import need_module
from own_networks import Residual
from toys import HitTheMark, Sampled

import corral
from corral.cli import main

VECTOR = spaces.Box(-3, 3, (3,), np.float64)
BOX = spaces.Box(np.float32([2, -10]), np.float32([5, 10]))
PICTURE = spaces.Box(0, 255, (16, 16, 3), np.uint8)


def trained(out, algo="ppo", observations=VECTOR, actions=BOX, own=None, **settings):
    env = lambda: Sampled(copy.deepcopy(observations), actions)  # noqa: E731
    corral.train(tiny(out, algo, own, env=env, steps=48, backend="inline", **settings))
    return corral.load(out)


def batch_of(space, rows):
    batched = gymnasium.vector.utils.batch_space(space, rows)
    batched.seed(0)
    return batched.sample()


@pytest.mark.parametrize("algo", ["ppo", "sac", "td3", OWN])
def test_samples_follow_the_distribution_and_stay_in_the_space(algo, tmp_path):
    policy = trained(tmp_path, algo)
    observation = np.array([0.5, -1, 2])
    np.random.seed(0)
    torch.manual_seed(0)
    samples = policy(np.tile(observation, (20_000, 1)), deterministic=False)
    expected = policy.distribution(observation).sample((20_000,)).numpy().clip(BOX.low, BOX.high)
    assert samples.dtype == BOX.dtype and (samples >= BOX.low).all() and (samples <= BOX.high).all()
    quantiles = [0.25, 0.5, 0.75]
    difference = np.quantile(samples, quantiles, axis=0) - np.quantile(expected, quantiles, axis=0)
    assert (np.abs(difference) < 0.1 * expected.std(axis=0)).all()
    assert (
        policy.distribution([observation] * 2)
        .log_prob(torch.tensor(np.stack([BOX.low, BOX.high])))
        .isfinite()
        .all()
    )


def test_masks_rule_out_choices(tmp_path):
    policy = trained(tmp_path, actions=spaces.MultiDiscrete([3, 2], start=[5, 0]))
    observations = batch_of(VECTOR, 200)
    mask = [1, 0, 1, 0, 1]
    assert {tuple(one) for one in policy(observations, deterministic=False, mask=mask)} == {(5, 1), (7, 1)}
    assert policy(observations[0], mask=(np.array([0, 1, 0]), np.array([1, 0]))).tolist() == [6, 0]
    assert policy.distribution(observations[0], mask).log_prob(torch.tensor([6, 1])) == -np.inf
    assert set(policy.distribution(observations, mask).sample()[:, 0].tolist()) == {5, 7}
    assert (policy.distribution(observations).mode.numpy() == policy(observations)).all()
    with pytest.raises(corral.ConfigError, match="no legal action"):
        policy(observations, mask=[1, 1, 1, 0, 0])
    with pytest.raises(corral.ConfigError, match=r"Give \(200, 5\) booleans"):
        policy(observations, mask=[1, 1])


@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_values_are_in_the_envs_reward_units(algo, tmp_path):
    own = {"learning_rate": 1e-2, "epochs": 10, "fragment_steps": 64}
    if algo == "sac":
        own = {
            "reward_scale": 0.02,
            "temperature": 0,
            "tau": 0.2,
            "critic_learning_rate": 1e-2,
            "batch": 64,
            "updates_per_step": 1,
        }
    settings = {
        "env": "stored_envs:Recorder",
        "env_kwargs": {"wage": 50.0},
        "population": 1,
        "backend": "inline",
    }
    corral.train(tiny(tmp_path, algo, {**own, "gamma": 0.5, "hidden": (32,)}, steps=2000, **settings))
    observations = np.repeat(np.arange(4)[:, None] / 4, 2, axis=1)
    np.testing.assert_allclose(corral.load(tmp_path).value(observations), [93.75, 87.5, 75, 50], rtol=0.05)


def test_only_the_value_needs_privileged_groups_and_neither_moves_the_memory(tmp_path):
    space = spaces.Dict(policy=VECTOR, critic=VECTOR)
    policy = trained(tmp_path, observations=space, memory="gru", memory_size=4, own={"sequence_steps": 4})
    whole = batch_of(space, 3)
    first = policy({"policy": whole["policy"]})
    policy.reset()
    assert policy.value(whole).shape == (3,)
    assert (policy.value(whole) != policy.value({**whole, "critic": -whole["critic"]})).all()
    np.testing.assert_allclose(policy.distribution(whole).mean, first, rtol=1e-5)
    np.testing.assert_array_equal(policy(whole), first)
    with pytest.raises(corral.ConfigError, match=r"critic.* is missing"):
        policy.value({"policy": whole["policy"]})


KINDS = {
    "plain": {},
    "sac": {"algo": "sac"},
    "td3": {"algo": "td3"},
    "own actor": {"actor": Residual, "critic": Residual},
    "choices": {"observations": spaces.Discrete(5, start=2), "actions": spaces.Discrete(3, start=-1)},
    "dict": {"observations": spaces.Dict(seen=PICTURE, arm=VECTOR, critic=VECTOR), "channels": (4,)},
    "nested": {"observations": spaces.Tuple([VECTOR, spaces.Dict(flags=spaces.MultiBinary(2))])},
    "memory": {"memory": "lstm", "memory_size": 4, "own": {"sequence_steps": 4}},
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_module_and_torchscript_act_as_the_policy(kind, tmp_path):
    policy = trained(tmp_path, **KINDS[kind])
    observations = batch_of(KINDS[kind].get("observations", VECTOR), 5)
    expected = policy(observations)
    policy.reset()
    tensors = torch.utils._pytree.tree_map(torch.tensor, observations)
    module = pickle.loads(pickle.dumps(copy.deepcopy(policy.module())))
    assert main(["export", str(tmp_path), "--out", str(tmp_path / "policy.pt")]) == 0
    script = torch.jit.load(tmp_path / "policy.pt")
    if kind == "memory":
        results = module(tensors)[0], script(tensors, torch.zeros(5, 8))[0]
    elif kind == "nested":
        results = module(tensors), script(tensors[0], tensors[1]["flags"])
    else:
        results = module(tensors), script(dict(reversed(tensors.items())) if kind == "dict" else tensors)
    for actions in results:
        np.testing.assert_allclose(actions.detach(), expected, atol=1e-4)
    np.testing.assert_allclose(module.value(tensors).detach(), policy.value(observations), atol=1e-5)
    np.testing.assert_array_equal(module.as_policy()(observations), expected)
    if kind == "plain":
        with pytest.raises(RuntimeError):
            script(torch.zeros(3, 2))


@pytest.mark.parametrize("kind", ["choices", "dict"])
def test_onnx_takes_float32_on_request(kind, tmp_path):
    need_module("onnxruntime", "onnxscript")
    import onnx
    import onnxruntime

    policy = trained(tmp_path, **KINDS[kind])
    assert main(["export", str(tmp_path), "--out", str(tmp_path / "policy.onnx"), "--float32"]) == 0
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    observations = batch_of(KINDS[kind]["observations"], 5)
    leaves = (
        {f"observation.{key}": one for key, one in observations.items()}
        if kind == "dict"
        else {"observation": observations}
    )
    (actions,) = session.run(
        ["action"], {one.name: leaves[one.name].astype(np.float32) for one in session.get_inputs()}
    )
    np.testing.assert_allclose(actions, policy(observations), atol=1e-4)
    constants = onnx.load(tmp_path / "policy.onnx").graph.initializer
    assert onnx.TensorProto.DOUBLE not in {constant.data_type for constant in constants}


@pytest.mark.parametrize("algo", ["ppo", "appo", "a3c", "sac", "td3", OWN])
def test_init_starts_every_member_from_the_agent_and_all_else_afresh(algo, tmp_path):
    corral.train(tiny(tmp_path / "first", algo, backend="inline"))
    source = corral.load(tmp_path / "first", member=1)
    config = tiny(
        tmp_path / "second", algo, {"gamma": 0.5}, init=tmp_path / "first", init_member=1, population=3
    )
    observations = np.float32([[0, 1], [3, -1]])
    with corral.Training(config) as training:
        for member in range(3):
            np.testing.assert_array_equal(training.policy(member)(observations), source(observations))
            np.testing.assert_array_equal(
                training.policy(member).value(observations), source.value(observations)
            )
        assert training.run.step == 0
    state = learned(tmp_path / "second")
    assert not (state["second_moments"].any() or state["optimiser_steps"].any())
    assert state["setting.gamma"].tolist() == [0.5] * 3
    (tmp_path / "first").rename(tmp_path / "gone")
    assert corral.resume(tmp_path / "second", backend="inline").step >= 128


def test_init_takes_a_snapshot_and_a_new_deviation(tmp_path):
    corral.train(tiny(tmp_path / "first", snapshot_mode="all", epoch_steps=32, backend="inline"))
    settings = {"init": tmp_path / "first", "init_snapshot": 32, "backend": "inline"}
    with corral.Training(
        tiny(tmp_path / "second", "appo", {"initial_deviation": 0.25}, **settings)
    ) as training:
        distribution = training.policy().distribution([0, 1])
    assert distribution.mean.item() == pytest.approx(
        corral.load(tmp_path / "first", snapshot=32)([0, 1]).item()
    )
    assert distribution.stddev.item() == pytest.approx(0.25)


@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_a_cloned_module_is_still_good_after_training_starts(algo, tmp_path):
    own = {"hidden": (32,), "normalise_observations": True}
    settings = {"env": HitTheMark, "backend": "inline", "steps": 64}
    with corral.Training(tiny(tmp_path / "blank", algo, own, **settings)) as training:
        student = training.policy().module()
    observations = torch.linspace(999, 1001, 64, dtype=torch.float64)[:, None]
    student.fit_normaliser(observations)
    optimiser = torch.optim.Adam(student.parameters(), 1e-2)
    for _ in range(200):
        optimiser.zero_grad()
        (student(observations) - (observations - 996.5)).square().mean().backward()
        optimiser.step()
    train_until(tiny(tmp_path / "run", algo, own, init=student, **settings), 32)
    corral.resume(tmp_path / "run")
    assert corral.evaluate(tmp_path / "run", 20).mean_return > -0.1  # A constant action earns -0.5.
    assert lines(tmp_path / "run")[-1]["step"] == 64


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"own": {"hidden": (16,)}},
            r"actor.0.weight is of shape \(2, 8\) there, and of shape \(2, 16\) here",
        ),
        ({"env": "toys:Counter"}, r"actor.0.weight is of shape \(2, 8\) there, and of shape \(1, 8\) here"),
        (
            {"own": {"critic_hidden": (8, 8)}},
            r"critic.1.weight is of shape \(8, 1\) there, and of shape \(8, 8\)",
        ),
        ({"memory": "gru"}, r"init has memory=none\.$"),
        ({"own": {"critic_hidden": (16,)}}, r"init has critic_hidden=8\.$"),
        ({"algo": "sac"}, "another kind of algorithm"),
        ({"own": {"activation": "relu"}}, "its activation is tanh"),
        ({"own": {"normalise_observations": False}}, "Turn ppo.normalise_observations on"),
        ({"init_member": 2}, "member is 2"),
        ({"init": "nowhere"}, "Cannot start from init"),
        ({"init": torch.nn.Linear(2, 1)}, r"a module that Policy.module\(\) gave"),
    ],
)
def test_an_init_that_does_not_fit_is_explained(changes, message, tmp_path):
    corral.train(tiny(tmp_path / "first", steps=16, backend="inline"))
    with pytest.raises(corral.ConfigError, match=message):
        corral.train(
            tiny(tmp_path / "second", **{"init": tmp_path / "first", "backend": "inline", **changes})
        )
    assert not (tmp_path / "second").exists()


@pytest.mark.parametrize(
    ("algo", "before", "own"),
    [
        ("ppo", {}, {"normalise_rewards": False}),
        ("sac", {}, {"reward_scale": 5}),
        ("sac", {"normalise_rewards": True}, {"normalise_rewards": True, "reward_scale": 0.1}),
    ],
)
def test_an_init_with_another_reward_scale_is_warned_of(algo, before, own, tmp_path):
    corral.train(tiny(tmp_path / "first", algo, before, steps=32, backend="inline"))
    with pytest.warns(corral.CorralWarning, match="rewards on another scale"):
        corral.train(
            tiny(tmp_path / "second", algo, own=own, steps=32, init=tmp_path / "first", backend="inline")
        )
