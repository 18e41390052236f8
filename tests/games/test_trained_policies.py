"""Masks and Dict actions in a trained policy, its module and its exports."""

import functools

import numpy as np
import pytest
import torch
from gymnasium import spaces
from insides import bare_trainer
from mask_envs import CUE, MIXED, Menu, Workbench, are_legal, choices_of, draw_masks, sizes_of
from mask_learners import Greedy
from needs import need_module
from toys import Sampled

import corral
from corral.cli import main

pytestmark = pytest.mark.filterwarnings("ignore:This env has no time limit", "ignore:.*Casting input x")

ROWS = 64
CUES = np.random.default_rng(0).uniform(-1, 1, (ROWS, 2)).astype(np.float32)
SMALL = {"fragment_steps": 8, "hidden": (8,), "epochs": 1, "sequence_steps": 4}


def trained(out, env, **chosen):
    usual = {"backend": "inline", "threads": 1, "num_envs": 2, "steps": 16} | (
        {} if "algo" in chosen else {"ppo": SMALL}
    )
    corral.train(corral.Config(env=env, out=out, **usual | chosen))
    return corral.load(out)


def masks_for(space):
    return draw_masks(np.random.default_rng(1), sizes_of(space), ROWS)


def flat(action):
    return [np.asarray(leaf) for leaf in torch.utils._pytree.tree_leaves(action)]


@pytest.mark.parametrize(("space", "chosen"), [(MIXED, {}), (spaces.Discrete(5, start=2), {"algo": Greedy})])
def test_a_policy_and_its_module_keep_to_the_mask(space, chosen, tmp_path):
    policy = trained(tmp_path, functools.partial(Menu, actions=space), action_mask=True, **chosen)
    masks, module = masks_for(space), policy.module()
    best = policy(CUES, mask=masks)
    distribution = policy.distribution(CUES, masks)
    for action in (best, policy(CUES, deterministic=False, mask=masks), distribution.sample()):
        assert are_legal(space, action, masks).all()
    with torch.no_grad():
        for action in (module(CUES, mask=masks), module.distribution(CUES, mask=masks).mode):
            np.testing.assert_array_equal(choices_of(space, action), choices_of(space, best))
    assert policy(CUES[0], mask=masks[0]) in space
    with pytest.raises(corral.ConfigError, match="trained with action_mask"):
        policy(CUES)


def test_dqns_value_is_that_of_the_best_legal_action(tmp_path):
    policy = trained(tmp_path, Menu, action_mask=True, algo="dqn", dqn={"hidden": (4,)})
    each = policy.value(np.tile(CUES[0], (5, 1)), mask=np.eye(5))
    assert np.ptp(each) > 0
    np.testing.assert_allclose(policy.value(CUES[0], mask=each < each.max()), np.sort(each)[-2], atol=1e-6)


def test_a_mask_in_the_observation_need_not_be_given_again(tmp_path):
    policy = trained(tmp_path, functools.partial(Menu, "observation"), action_mask=True)
    space = Menu().action_space
    masks = masks_for(space)
    assert are_legal(space, policy({"cue": CUES, "action_mask": masks}), masks).all()


def test_onnx_takes_the_mask_and_gives_each_part_of_the_action(tmp_path):
    need_module("onnxruntime", "onnxscript")
    import onnxruntime

    policy = trained(tmp_path / "run", functools.partial(Menu, actions=MIXED), action_mask=True)
    assert main(["export", str(tmp_path / "run"), "--out", str(tmp_path / "policy.onnx")]) == 0
    session, masks = onnxruntime.InferenceSession(tmp_path / "policy.onnx"), masks_for(MIXED)
    names = [one.name for one in session.get_outputs()]
    assert names == ["action.aim", "action.gear.0", "action.gear.1", "action.tools", "probabilities"]
    results = session.run(names[:-1], {"observation": CUES, "action_mask": masks})
    for ours, expected in zip(results, flat(policy(CUES, mask=masks)), strict=True):
        assert ours.dtype == expected.dtype
        np.testing.assert_allclose(ours, expected, atol=1e-5)
    _, gear, *_ = session.run(None, {"observation": CUES, "action_mask": np.zeros_like(masks)})
    assert (gear == 2).all()  # One past the last.


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("source", ["info", "observation"])
def test_torchscript_takes_the_mask_before_the_memory_and_gives_a_dict(source, tmp_path):
    space = spaces.Dict(aim=MIXED["aim"], tools=MIXED["tools"])
    env = functools.partial(Menu, source, space)
    trained(tmp_path / "run", env, action_mask=True, memory="gru", memory_size=3)
    assert main(["export", str(tmp_path / "run"), "--out", str(tmp_path / "policy.pt")]) == 0
    cues, masks = torch.tensor(CUES), torch.tensor(masks_for(space))
    inputs = (cues, masks) if source == "info" else ({"cue": cues, "action_mask": masks},)
    action, memory = torch.jit.load(tmp_path / "policy.pt")(*inputs, torch.zeros(ROWS, 3))
    assert are_legal(space, action, masks.numpy()).all() and memory.shape == (ROWS, 3)


@pytest.mark.parametrize("algo", ["ppo", "appo"])
def test_mixed_actions_are_learned(algo, tmp_path):
    own = {"fragment_steps": 32, "hidden": (16,), "learning_rate": 0.02}
    trained(tmp_path, "mask_envs:Workbench", algo=algo, num_envs=4, steps=3000, **{algo: own})
    assert corral.evaluate(tmp_path, 8).mean_return > 3.6


def test_the_parts_of_a_mixed_action_are_independent_and_scored_together():
    space = spaces.Tuple([spaces.Box(-1, 1, (1,)), spaces.Discrete(2)])
    config = corral.Config(env=lambda: Sampled(CUE, space), backend="inline", ppo={"fragment_steps": 128})
    with bare_trainer(config) as trainer:
        fragment = trainer.collect()
        choices, values = fragment.extras["sample"].reshape(-1, 2).T
        recorded = fragment.extras["log_probability"].ravel()
    # At first the choices are even, and the values standard normal.
    np.testing.assert_allclose(recorded, np.log(0.5) - values**2 / 2 - np.log(2 * np.pi) / 2, atol=0.1)
    for feature in (values, values**2):
        assert abs(np.corrcoef(choices, feature)[0, 1]) < 0.08


def test_a_distribution_scores_actions_in_the_envs_own_form(tmp_path):
    policy = trained(tmp_path, Workbench)
    distribution = policy.distribution(CUES)
    sample = distribution.sample()
    assert sample["gear"][0].dtype == torch.int64 and sample["aim"].shape == (ROWS, 2)
    assert (distribution.log_prob(distribution.mode) > distribution.log_prob(sample)).all()
    many = distribution.sample((500,))
    torch.testing.assert_close(
        -distribution.log_prob(many).mean(), distribution.entropy().mean(), atol=0.1, rtol=0
    )
    assert distribution.log_prob(policy(CUES)).shape == (ROWS,)


def test_a_dict_of_boxes_suits_sac(tmp_path):
    space = spaces.Dict(arm=spaces.Box(2, 3, (2,)), grip=spaces.Box(-1, 0, ()))
    own = {"hidden": (4,), "batch": 4, "warm_up_steps": 4}
    assert trained(tmp_path, lambda: Sampled(CUE, space), algo="sac", sac=own)(CUES[0]) in space


@pytest.mark.parametrize("algo", ["sac", "td3", "dqn"])
def test_algorithms_that_learn_from_replay_refuse_mixed_actions(algo, tmp_path):
    with pytest.raises(corral.ConfigError, match="Set algo to ppo"):
        trained(tmp_path, Workbench, algo=algo)
