"""What was only ever met on one side is learned for both."""

import dataclasses

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from mirror_envs import LEFT, RIGHT, Lane, other_lanes
from short_runs import started, updates
from torch import nn
from toys import Sampled

import corral

pytestmark = pytest.mark.filterwarnings("ignore:This env has no time limit")

FEELER = corral.Config(
    env="mirror_envs:Feeler", symmetry="mirror_envs:swap_feelers", backend="inline", threads=1
)
QUICK_PPO = {"fragment_steps": 16, "epochs": 4, "learning_rate": 3e-3}
QUICK_REPLAY = {"hidden": (16,), "batch": 32, "warm_up_steps": 64}
QUICK_SAC = QUICK_REPLAY | {
    "actor_learning_rate": 3e-3,
    "critic_learning_rate": 3e-3,
    "initial_temperature": 0.1,
}
QUICK_REPLAY |= {"learning_rate": 3e-3}
WAYS = {
    "ppo": {"steps": 6000, "ppo": QUICK_PPO},
    "ppo-without-mirror-loss": {"steps": 6000, "ppo": QUICK_PPO | {"mirror_weight": 0}},
    "ppo-choices": {"steps": 3000, "ppo": QUICK_PPO, "env_kwargs": {"choices": True}},
    "appo": {"algo": "appo", "steps": 6000, "appo": QUICK_PPO},
    "a3c": {"algo": "a3c", "steps": 6000, "a3c": {"learning_rate": 3e-3}, "env_kwargs": {"choices": True}},
    "sac": {"algo": "sac", "steps": 2000, "sac": QUICK_SAC},
    "td3": {"algo": "td3", "steps": 2000, "td3": QUICK_REPLAY},
    "dqn": {"algo": "dqn", "steps": 2000, "dqn": QUICK_REPLAY, "env_kwargs": {"choices": True}},
    "memory": {
        "steps": 4000,
        "memory": "gru",
        "memory_size": 8,
        "ppo": {"fragment_steps": 8, "sequence_steps": 4, "epochs": 2, "learning_rate": 1e-2},
        "env_kwargs": {"choices": True, "delay": 2},
    },
}


def returns_on_both_sides(folder):
    return [
        corral.evaluate(folder, episodes=4, backend="inline", env_kwargs={"side": side}).mean_return
        for side in (LEFT, RIGHT)
    ]


@pytest.mark.parametrize("way", WAYS)
def test_the_side_that_was_never_seen_is_learned(way, tmp_path):
    corral.train(dataclasses.replace(FEELER, out=tmp_path, **WAYS[way]))
    assert min(returns_on_both_sides(tmp_path)) > 0.6


def test_without_symmetry_it_is_not(tmp_path):
    corral.train(dataclasses.replace(FEELER, out=tmp_path, symmetry="none", **WAYS["ppo"]))
    left, right = returns_on_both_sides(tmp_path)
    assert left > 0.6 and right < 0


class Unchanged(corral.PPO):
    pass


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("algo", ["ppo", Unchanged])
def test_a_trained_agent_keeps_a_way_that_its_image_contradicts(algo, device, tmp_path):
    """This mirror leaves the observation alone, so the image of pushing left is pushing right in the same place."""
    first = dataclasses.replace(FEELER, symmetry=None, out=tmp_path / "first", **WAYS["ppo"])
    own = QUICK_PPO | {"mirror_weight": 30, "initial_deviation": 0.2}
    tuned = dataclasses.replace(
        first,
        symmetry=lambda observation, action: (observation, action.flip(1)),
        init=corral.train(first).folder,
        algo=algo,
        **({"ppo": own} if algo == "ppo" else {"ppo": {}, "algo_settings": own}),
        device=device,
        steps=3000,
        out=tmp_path / "tuned",
    )
    policy = corral.load(corral.train(tuned).folder, snapshot="last")
    left, right = policy(np.float32([0.8, 0, 0]))
    assert left > 0.8 and right < -0.8


def test_a_student_learns_the_images_of_its_lessons(tmp_path):
    teacher = corral.train(
        dataclasses.replace(FEELER, out=tmp_path / "teacher", symmetry=None, **WAYS["ppo"])
    )
    student = dataclasses.replace(
        FEELER, algo="imitate", teacher=teacher.folder, steps=8000, out=tmp_path / "student"
    )
    assert min(returns_on_both_sides(corral.train(student).folder)) > 0.6


def recorder(source):
    """An algorithm that changes nothing, and a list of the batches that it has been given."""
    batches = []

    class Recorder(corral.Algorithm):
        learns_from = source
        defaults = {"learning_rate": 0.0}

        def build(self):
            self.actor = nn.Linear(self.observation_size, self.action_size)

        def act(self, observation):
            return torch.distributions.Categorical(logits=self.actor(observation))

        def loss(self, batch):
            batches.append((batch, batch.raw_observation))
            return self.actor(batch.observation).sum()

    return Recorder, batches


class Flattened(nn.Module):
    def __init__(self, space):
        super().__init__()

    def forward(self, observation):
        lane, tyres = (
            nn.functional.one_hot(observation["lane"] - 1, 6),
            nn.functional.one_hot(observation["tyres"], 3),
        )
        parts = (lane, observation["offset"] - Lane.MIDDLE, tyres, observation["view"])
        return torch.cat([part.flatten(1).float() for part in parts], dim=1)


@pytest.mark.parametrize("source", ["fragments", "replay"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("encoder", ["flat", Flattened])
def test_every_image_is_a_step_that_the_other_side_could_have_made(source, device, encoder):
    algo, batches = recorder(source)
    own = (
        {"warm_up_steps": 16, "batch": 64, "updates_per_step": 0.125} if source == "replay" else {"epochs": 1}
    )
    own |= {"fragment_steps": 16} | ({} if source == "replay" else {"normalise_rewards": False})
    config = corral.Config(
        env=Lane,
        algo=algo,
        algo_settings=own,
        symmetry=other_lanes,
        backend="inline",
        num_envs=2,
        device=device,
    )
    updates(dataclasses.replace(config, encoder=encoder), 3)

    batch, raw = batches[-1]
    lanes, moves = raw["lane"].cpu().numpy(), batch.action.cpu().numpy() - 1
    assert (lanes > 3).any() and (lanes <= 3).any()
    for key in Lane.observation_space:
        np.testing.assert_array_equal(raw[key].cpu(), [Lane.seen_in(lane)[key] for lane in lanes])
    outward = np.sign(lanes - 3.5)
    np.testing.assert_allclose(batch.reward.cpu(), outward * (lanes - 3.5 + 0.25 * moves))
    for inputs, mask, own_lanes in (
        (batch.observation, batch.mask, lanes),
        (batch.next_observation, batch.next_mask, lanes + moves),
    ):
        lane, offset, tyres, view = inputs.detach().cpu().split([6, 1, 6, 36], dim=1)
        expected = [Lane.seen_in(one) for one in own_lanes]
        np.testing.assert_array_equal(view, [one["view"].ravel() for one in expected])
        np.testing.assert_array_equal(lane, np.eye(6)[own_lanes - 1])
        np.testing.assert_array_equal(tyres, [np.eye(3)[one["tyres"]].ravel() for one in expected])
        np.testing.assert_array_equal(mask.cpu(), [Lane.legal_in(one) for one in own_lanes])
        if encoder == "flat":  # An encoder gets float32, which cannot tell these offsets apart.
            by_lane = offset[:, 0].numpy() / (own_lanes - 3.5)
            np.testing.assert_allclose(by_lane / by_lane[0], 1, rtol=1e-4)


@pytest.mark.parametrize("memory", ["gru", "lstm"])
def test_an_image_has_the_memory_that_its_own_history_would_have_left(memory):
    """Episodes outlast fragments. The images of a run on the left are what a run on the right really meets."""

    def inputs_on(side):
        algo, batches = recorder("fragments")
        own = {"fragment_steps": 4, "sequence_steps": 2, "epochs": 1, "minibatch": 64}
        kwargs = {"side": side, "choices": True, "delay": 6}
        changes = {"algo": algo, "algo_settings": own, "env_kwargs": kwargs, "memory": memory, "num_envs": 2}
        updates(dataclasses.replace(FEELER, memory_size=4, **changes), 5)
        return torch.stack([batch.observation.detach() for batch, _ in batches[-5:]]).unflatten(1, (-1, 2, 2))

    left, right = inputs_on(LEFT), inputs_on(RIGHT)
    torch.testing.assert_close(left[:, :, 1], right[:, :, 0])
    assert not torch.allclose(left[1, :, 0], left[1, :, 1])


@st.composite
def involutions(draw, size):
    """Which entry each swaps with, and with which sign."""
    order, pairs = draw(st.permutations(range(size))), draw(st.integers(0, size // 2))
    source, sign = (
        np.arange(size),
        np.array(draw(st.lists(st.sampled_from([-1, 1]), min_size=size, max_size=size))),
    )
    for first, second in zip(order[:pairs], order[pairs : 2 * pairs], strict=True):
        source[first], source[second], sign[second] = second, first, sign[first]
    return source, sign.astype(np.float32)


class Still(Sampled):
    """It always shows the same."""

    SEEN = np.array([0.3, -0.7, 0.9], np.float32)

    def reset(self, **keywords):
        return self.SEEN, super().reset(**keywords)[1]

    def step(self, action):
        return self.SEEN, *super().step(action)[1:]


@settings(max_examples=6, deadline=None, derandomize=True)
@given(involutions(4), st.sampled_from(["fused", "torch"]), st.booleans())
def test_the_mirror_loss_is_how_far_the_policy_is_from_its_image(
    tmp_path_factory, involution, engine, is_open
):
    """Each action has its own centre, about which it turns."""
    source, sign = map(torch.as_tensor, involution)
    centre = torch.tensor([1.0, -2, 0, 5])
    bounds = (-np.inf, np.inf) if is_open else ((centre - 2).numpy(), (centre + 2).numpy())

    def mirror(observation, action):
        return observation.flip(1), centre + sign * (action - centre)[:, source]

    ppo = {
        "learning_rate": 0,
        "normalise_observations": False,
        "fragment_steps": 4,
        "initial_weights": "orthogonal",
    }
    config = corral.Config(
        env=lambda: Still(spaces.Box(-1, 1, (3,)), spaces.Box(*bounds, (4,))),
        **{"symmetry": mirror, "engine": engine, "backend": "inline", "num_envs": 2, "steps": 8, "ppo": ppo},
    )
    run = corral.train(dataclasses.replace(config, out=tmp_path_factory.mktemp("run")))
    policy, seen = corral.load(run.folder), torch.tensor(Still.SEEN[None])
    image, wanted = mirror(seen, torch.as_tensor(policy(seen.numpy())))
    error = (policy(image.numpy()) - wanted.numpy()) / (1 if is_open else 2)
    assert run.metrics["mirror_loss"][0] == pytest.approx(np.mean(error**2), rel=1e-3)


def test_the_mirror_loss_brings_the_images_closer():
    def asymmetry(weight):
        config = dataclasses.replace(FEELER, ppo=QUICK_PPO | {"mirror_weight": weight})
        return np.mean([run.metrics["mirror_loss"] for run in updates(config, 12)[6:]])

    assert asymmetry(30) < asymmetry(0) / 3


def test_a_subclass_that_loses_the_mirror_loss_is_refused():
    class OnlyValues(corral.PPO):
        def loss(self, batch):
            return (
                self.value(batch.critic_observation).mean()
                - self.act(batch.observation).log_prob(batch.action).mean()
            )

    with pytest.raises(corral.ConfigError, match=r"self\.mirror_loss"):
        started(dataclasses.replace(FEELER, algo=OnlyValues))
    assert updates(dataclasses.replace(FEELER, algo=OnlyValues, algo_settings={"mirror_weight": 0}))


MISTAKES = {
    r"mirrored twice, observation\[0\]": lambda seen, action: (seen.roll(1, 1), action.flip(1)),
    r"mirrored twice, action\[0\]": lambda seen, action: (seen, action.flip(1) * torch.tensor([1, -1])),
    "stay within the action space": lambda seen, action: (seen, 0.5 - action),
    "same in every observation": lambda seen, action: (seen, torch.where(seen[:, :1] > 0, -action, action)),
    r"returned a Tensor\. Return \(observation, action\)": lambda seen, action: seen,
    "Return only the mirror image": lambda seen, action: (seen.repeat(2, 1), action.repeat(2, 1)),
    r"failed at line \d+ of .*test_symmetry\.py: IndexError": lambda seen, action: (seen[:, [3, 2]], action),
    "symmetry failed: TypeError": lambda seen: seen,
    "no tensor for action": lambda seen, action: (seen, None),
}


@pytest.mark.parametrize("algo", ["ppo", "sac"])
@pytest.mark.parametrize("message", MISTAKES)
def test_a_function_that_is_no_mirror_is_refused_before_anything_is_learned(algo, message):
    with pytest.raises(corral.ConfigError, match=message):
        updates(dataclasses.replace(FEELER, algo=algo, symmetry=MISTAKES[message]))


def test_choices_must_stay_in_their_space():
    lanes = corral.Config(env=Lane, backend="inline", encoder="flat")
    with pytest.raises(corral.ConfigError, match=r"observation\['lane'\] a value that its"):
        updates(
            dataclasses.replace(
                lanes, symmetry=lambda seen, action: (seen | {"lane": -seen["lane"]}, -action)
            )
        )
    with pytest.raises(corral.ConfigError, match="stay within the action space"):
        started(dataclasses.replace(lanes, symmetry=lambda seen, action: (seen, 1 - action)))


@pytest.mark.filterwarnings("ignore:.*inside its warm-up")
def test_replay_refuses_a_mirror_that_needs_what_is_ignored():
    def from_the_lane(observation, action):
        images, action = other_lanes(observation, action)
        return images | {"offset": Lane.MIDDLE + (images["lane"][:, None].double() - 3.5) / 64}, action

    lanes = corral.Config(env=Lane, algo="dqn", backend="inline", encoder="flat", read_as={"lane": "ignored"})
    with pytest.raises(
        corral.ConfigError, match=r"needs observation\['lane'\] to mirror observation\['offset'\]"
    ):
        updates(dataclasses.replace(lanes, symmetry=from_the_lane))
    assert updates(dataclasses.replace(lanes, symmetry=from_the_lane, read_as={"lane": "privileged"}))
    assert updates(dataclasses.replace(lanes, symmetry=other_lanes))


@pytest.mark.parametrize("way", ["sac", "memory"])
def test_a_population_under_pbt_resumes_exactly(way, tmp_path):
    """Episodes end with the fragments, so that a resume cuts none short."""
    config = dataclasses.replace(FEELER, **WAYS[way] | {"steps": 768, "env_kwargs": {"delay": 3}})
    config = dataclasses.replace(config, population=3, pbt=True, pbt_steps=256, log_steps=128)
    corral.train(dataclasses.replace(config, out=tmp_path / "whole"))
    with corral.Training(dataclasses.replace(config, out=tmp_path / "resumed")) as training:
        next(run for run in training if run.step >= 384)
    corral.resume(tmp_path / "resumed")
    whole, resumed = (
        corral.load(tmp_path / name, member=2, snapshot="last") for name in ("whole", "resumed")
    )
    np.testing.assert_array_equal(whole(np.float32([0, 0.8, 0])), resumed(np.float32([0, 0.8, 0])))


def test_only_training_needs_the_function_or_trust_in_it(tmp_path):
    corral.train(dataclasses.replace(FEELER, steps=64, ppo={"fragment_steps": 4}, out=tmp_path))
    settings = tmp_path / "config.toml"
    settings.write_text(settings.read_text().replace("mirror_envs:swap_feelers", "gone:mirror"))
    assert len(returns_on_both_sides(tmp_path)) == 2
    with pytest.raises(corral.CorralError, match="gone:mirror"):
        corral.resume(tmp_path, steps=128)
