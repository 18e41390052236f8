"""The hand-differentiated C++ kernels give what torch's autograd gives, on every instruction set."""

import dataclasses

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from insides import bare_trainer
from mask_envs import MIXED, Menu
from needs import missing
from toys import Sampled

import corral
from corral import fused

pytestmark = pytest.mark.filterwarnings("ignore:This env has no time limit")

widths = st.sampled_from([1, 3, 7, 16, 17, 33, 64, 70, 130])
networks = st.fixed_dictionaries(
    {
        "hidden": st.lists(widths, max_size=3).map(tuple),
        "activation": st.sampled_from(["tanh", "relu", "elu", "silu"]),
        "critic_hidden": st.none() | st.lists(widths, max_size=3).map(tuple),
        "normalise_observations": st.booleans(),
    }
)
boxes = st.integers(1, 19).map(lambda size: spaces.Box(-1, 2, (size,)))
choices = st.lists(st.integers(2, 9), min_size=1, max_size=3).map(spaces.MultiDiscrete)
sac_parts = st.fixed_dictionaries(
    {
        "normalise_layers": st.booleans(),
        "critic_atoms": st.sampled_from([1, 2, 21, 48]),
        "policy_delay": st.integers(1, 3),
        "initial_temperature": st.sampled_from([0.1, 1]),
    }
).map(
    lambda parts: (
        parts | ({"normalise_rewards": True, "reward_scale": (1, 0.5)} if parts["critic_atoms"] > 1 else {})
    )
)
batch_sizes = st.sampled_from([2, 5, 16, 37, 64, 65, 150])


@pytest.fixture(params=["baseline", "avx2", "avx512"][: max(len(fused.supported()), 1)])
def instruction_set(request, monkeypatch):
    if not fused.supported():
        missing("Corral was installed without its C++ core")
    monkeypatch.setenv("CORRAL_INSTRUCTION_SET", request.param)
    assert fused.core().__name__.endswith(request.param)


def updates_on_both_engines(observation_space, action_space, seed, **settings):
    """Each engine's state before, and its state and metrics after, one update on the same real fragment."""
    config = corral.Config(
        env=lambda: (
            Menu(actions=action_space)
            if settings.get("action_mask")
            else Sampled(observation_space, action_space)
        ),
        backend="inline",
        num_envs=1,
        population=2,
        seed=seed,
        **settings,
    )
    results, fragment, generator = [], None, np.random.default_rng(seed)
    for engine in ("fused", "torch"):
        with bare_trainer(
            dataclasses.replace(
                config, engine=engine, device="cpu", threads=1 + seed % 4 if engine == "fused" else 1
            )
        ) as trainer:
            if "guarded_share" in trainer.learner.state:
                trainer.learner.write_state({"guarded_share": np.array([0.3, 1])})
            if fragment is None:
                fragment = trainer.collect()
                # As after some training, and some crashes: ratios that clip, and steps that do not count.
                fragment.extras["log_probability"][:] += generator.normal(0, 0.3, fragment.valid.shape)
                fragment.valid[..., 2:] &= generator.random(fragment.valid[..., 2:].shape) > 0.1
                parameters = trainer.learner.state["parameters"]
                start = parameters + generator.normal(0, 0.03, parameters.shape).astype(np.float32)
            trainer.learner.write_state({"parameters": start})
            metrics = trainer.learner.update(fragment, 0)
            results.append({**trainer.learner.read_state(), **metrics})
    return start, *results


def assert_close(ours, reference, tolerance):
    error, size = np.linalg.norm(ours - reference, axis=1), np.linalg.norm(reference, axis=1)
    assert (size > 0).all()
    assert (error <= tolerance * size).all(), error / size


def assert_same_gradient(_, ours, reference):
    """After one step from rest, Adam's first moment is a tenth of the gradient."""
    assert ours["optimiser_steps"].tolist() == reference["optimiser_steps"].tolist() == [1, 1]
    assert_close(ours["first_moments"], reference["first_moments"], 2e-5)
    for name in [name for name in reference if reference[name].ndim == 1]:
        np.testing.assert_allclose(ours[name], reference[name], rtol=1e-3, atol=1e-5, err_msg=name)


def assert_same_movement(start, ours, reference):
    """Adam divides by a gradient's size, which magnifies rounding errors where gradients nearly vanish."""
    assert ours["optimiser_steps"].tolist() == reference["optimiser_steps"].tolist()
    assert_close(ours["parameters"] - start, reference["parameters"] - start, 5e-3)
    assert_close(ours["second_moments"], reference["second_moments"], 1e-3)


PPO = {
    "clip": (0.1, 0.3),
    "entropy_weight": (0.05, 0.2),
    "value_weight": (0.3, 1),
    "max_gradient_norm": (0.1, 99),
}
SAC = {
    "warm_up_steps": 0,
    "fragment_steps": 40,
    "gamma": (0.5, 0.99),
    "reward_scale": (1, 5),
    "tau": (0.5, 0.01),
}


@settings(max_examples=25)
@given(boxes, boxes | choices, networks, batch_sizes, st.integers(0, 99))
def test_ppo_gradient(instruction_set, observations, actions, network, size, seed):
    own = {**PPO, **network, "fragment_steps": size, "minibatch": size, "epochs": 1}
    assert_same_gradient(*updates_on_both_engines(observations, actions, seed, ppo=own))


@pytest.mark.filterwarnings("ignore:.*Casting input x")
@settings(max_examples=12)
@given(
    choices | st.just(MIXED),
    st.booleans(),
    networks,
    batch_sizes.filter(lambda size: size > 5),
    st.integers(0, 99),
)
def test_ppo_gradient_with_masks_and_mixed_actions(instruction_set, actions, is_masked, network, size, seed):
    own = {**PPO, **network, "fragment_steps": size, "minibatch": size, "epochs": 1}
    action_mask = is_masked or actions is not MIXED
    assert_same_gradient(
        *updates_on_both_engines(spaces.Box(-1, 2, (3,)), actions, seed, ppo=own, action_mask=action_mask)
    )


def turned_round(observation, action):
    """For `MIXED`: an aim and the gears turn round, and the options of the tools go backwards."""
    aim, (gear, speed), tools = action["aim"], action["gear"], action["tools"]
    aim[:, 1] *= -1
    return observation.flip(1), {
        "aim": aim,
        "gear": (-gear, 9 - speed),
        "tools": tools.new_tensor([1, 3]) - tools,
    }


@pytest.mark.filterwarnings("ignore:.*Casting input x")
@settings(max_examples=5)
@given(st.booleans(), networks, batch_sizes.filter(lambda size: size > 5), st.integers(0, 99))
def test_ppo_gradient_with_symmetry(instruction_set, is_masked, network, size, seed):
    own = {**PPO, **network, "fragment_steps": size, "minibatch": size, "epochs": 1, "mirror_weight": (1, 30)}
    run = {"ppo": own, "action_mask": is_masked, "symmetry": turned_round}
    assert_same_gradient(*updates_on_both_engines(spaces.Box(-1, 2, (3,)), MIXED, seed, **run))


@settings(max_examples=10)
@given(boxes, boxes | choices, networks, batch_sizes, st.integers(0, 99))
def test_ppo_parameters_after_several_updates(instruction_set, observations, actions, network, size, seed):
    own = {**PPO, **network, "fragment_steps": 2 * size + 3, "minibatch": size, "epochs": (2, 3)}
    assert_same_movement(*updates_on_both_engines(observations, actions, seed, ppo=own))


memories = st.fixed_dictionaries(
    {
        "memory": st.sampled_from(["gru", "lstm"]),
        "memory_size": st.sampled_from([1, 7, 16, 33, 64]),
        "memory_layers": st.integers(1, 2),
        "max_episode_steps": st.integers(2, 12),
    }
)


@settings(max_examples=8)
@given(boxes, boxes | choices, networks, memories, st.integers(1, 7), st.integers(3, 30), st.integers(0, 99))
def test_ppo_gradient_with_memory(
    instruction_set, observations, actions, network, memory, steps, count, seed
):
    size = steps * count
    own = {**PPO, **network, "fragment_steps": size, "minibatch": size, "sequence_steps": steps, "epochs": 1}
    start, ours, reference = updates_on_both_engines(observations, actions, seed, ppo=own, **memory)
    assert_same_gradient(start, ours, reference)
    of_last_cell = np.s_[:, -3 * memory["memory_size"] * (memory["memory_size"] + 1) :]
    assert_close(ours["first_moments"][of_last_cell], reference["first_moments"][of_last_cell], 2e-4)


@pytest.mark.filterwarnings("ignore:.*Casting input x")
@pytest.mark.parametrize(
    ("run", "option"),
    [
        ({"memory": "gru", "symmetry": turned_round, "action_mask": True}, {"mirror_weight": (1, 30)}),
        ({"memory": "lstm", "memory_layers": 2}, {"variant": "rsl_rl", "epochs": (1, 2)}),
        ({"memory": "gru", "memory_size": 16}, {"critic_warm_up_steps": 999}),
        ({"memory": "lstm", "algo": "appo"}, {"target_kl": (0.01, 9)}),
    ],
    ids=["symmetry", "rsl_rl", "warm_up", "appo"],
)
def test_memory_after_several_updates_with_ppos_other_features(run, option):
    own = {**PPO, "fragment_steps": 100, "minibatch": 35, "sequence_steps": 5, "epochs": 2, **option}
    run = {"memory_size": 19, "max_episode_steps": 7, run.get("algo", "ppo"): own, **run}
    start, ours, reference = updates_on_both_engines(spaces.Box(-1, 2, (3,)), MIXED, 3, **run)
    assert ours["optimiser_steps"].tolist() == reference["optimiser_steps"].tolist()
    moved = reference["optimiser_steps"] > 0
    assert_close((ours["parameters"] - start)[moved], (reference["parameters"] - start)[moved], 5e-3)


@pytest.mark.parametrize(
    "option",
    [
        {"value_clip": (0.01, 0.1)},
        {"target_kl": (0.01, 9)},
        {"learning_rate_schedule": "adaptive", "desired_kl": 0.02},
    ],
    ids=["value_clip", "target_kl", "adaptive"],
)
@settings(max_examples=4)
@given(actions=boxes | choices, seed=st.integers(0, 99))
def test_ppos_optional_settings(instruction_set, option, actions, seed):
    own = {**PPO, **option, "fragment_steps": 150, "minibatch": 70, "epochs": 3, "learning_rate": 3e-3}
    start, ours, reference = updates_on_both_engines(spaces.Box(-1, 2, (3,)), actions, seed, ppo=own)
    assert ours["optimiser_steps"].tolist() == reference["optimiser_steps"].tolist()
    moved = reference["optimiser_steps"] > 0
    assert_close((ours["parameters"] - start)[moved], (reference["parameters"] - start)[moved], 5e-3)
    np.testing.assert_allclose(ours["learning_rate"], reference["learning_rate"], rtol=1e-5)


@settings(max_examples=25)
@given(boxes, boxes, networks, sac_parts, batch_sizes, st.integers(0, 99))
def test_sac_gradient(instruction_set, observations, actions, network, parts, size, seed):
    # With critics that stand still, the actor's gradient does not inherit the rounding of their first step.
    own = {
        **SAC,
        **network,
        **parts,
        "batch": size + 2,
        "updates_per_step": 1 / 40,
        "critic_learning_rate": 0,
    }
    assert_same_gradient(*updates_on_both_engines(observations, actions, seed, algo="sac", sac=own))


@settings(max_examples=10)
@given(boxes, boxes, networks, sac_parts, batch_sizes, st.integers(0, 99))
def test_sac_parameters_after_several_updates(
    instruction_set, observations, actions, network, parts, size, seed
):
    own = {**SAC, **network, **parts, "batch": size + 2, "updates_per_step": 0.125, "target_entropy": (-1, 2)}
    start, ours, reference = updates_on_both_engines(observations, actions, seed, algo="sac", sac=own)
    assert_same_movement(start, ours, reference)
    assert_close(ours["targets"], reference["targets"], 1e-4)
    np.testing.assert_allclose(ours["temperature"], reference["temperature"], rtol=1e-4)


@settings(max_examples=6)
@given(boxes, boxes, st.lists(widths, max_size=2), batch_sizes, st.integers(1, 3), st.integers(0, 99))
def test_td3_after_several_updates(instruction_set, observations, actions, hidden, size, delay, seed):
    own = {name: SAC[name] for name in ("warm_up_steps", "fragment_steps", "gamma", "tau")}
    own |= {"hidden": hidden, "batch": size + 2, "updates_per_step": 0.125, "policy_delay": delay}
    own |= {"target_noise": (0.2, 2), "target_noise_clip": (0.1, 1)}
    start, ours, reference = updates_on_both_engines(observations, actions, seed, algo="td3", td3=own)
    assert_same_movement(start, ours, reference)
    assert_close(ours["first_moments"], reference["first_moments"], 1e-3)
    for name in ("critic_loss", "actor_loss", "value"):
        np.testing.assert_allclose(ours[name], reference[name], rtol=1e-3, atol=1e-4, err_msg=name)


dqn_parts = st.fixed_dictionaries(
    {
        **dict.fromkeys(("double", "duelling", "prioritised", "normalise_layers"), st.booleans()),
        "huber_delta": st.sampled_from([None, (0.3, 9)]),
        "atoms": st.sampled_from([1, 1, 2, 21]),
        "hidden": st.lists(widths.filter(lambda width: width > 3), max_size=2),
        "target_period": st.integers(1, 3),
        "return_steps": st.integers(1, 3),
    }
)


@settings(max_examples=8)
@given(boxes, st.integers(2, 19), dqn_parts, batch_sizes, st.booleans(), st.integers(0, 99))
def test_dqn_after_several_updates(instruction_set, observations, options, parts, size, is_masked, seed):
    own = {name: SAC[name] for name in ("warm_up_steps", "fragment_steps", "gamma", "tau")}
    own |= {**parts, "batch": size + 2, "updates_per_step": 0.125}
    own |= {"lowest_return": -1, "highest_return": 2, "priority_exponent": (0.5, 1)}
    actions = spaces.Discrete(options)
    start, ours, reference = updates_on_both_engines(
        observations, actions, seed, algo="dqn", dqn=own, action_mask=is_masked
    )
    assert_same_movement(start, ours, reference)
    assert_close(ours["first_moments"], reference["first_moments"], 1e-3)
    for name in {"loss", "value", "env.priorities"} & reference.keys():
        np.testing.assert_allclose(ours[name], reference[name], rtol=1e-3, atol=1e-3, err_msg=name)
