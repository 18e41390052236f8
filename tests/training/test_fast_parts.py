"""The settings of SAC that its preset brings for steadiness and exploration."""

import dataclasses
import types

import numpy as np
import pytest
import torch
from insides import bare_trainer

import corral
from corral.learning import spare_time
from corral.policy import noise

SMALL = {"hidden": (8, 8), "batch": 16, "warm_up_steps": 16, "fragment_steps": 16, "updates_per_step": 0.25}


def configured(own, **settings):
    usual = {"env": "toys:Counter", "algo": "sac", "backend": "inline", "threads": 1, "device": "cpu"}
    return corral.Config(sac=SMALL | own, **usual | settings)


def state_after(config, fragments=4):
    """Each tensor [P, ...] of the networks."""
    with bare_trainer(config) as trainer:
        for number in range(fragments):
            trainer.learner.update(trainer.collect(), number)
        parameters = trainer.learner.read_state()["parameters"]
        return {name: parameters[:, columns] for name, _, columns in trainer.learner.parts.tensors()}


@pytest.mark.parametrize(("noise_steps", "likeness"), [(1, 0), (2, 0.25), (16, 0.61)])
def test_actions_are_like_their_neighbours_as_far_as_noise_lasts(noise_steps, likeness):
    """A part that is held for k steps is shared by k - 1 of k neighbours."""
    own = {"noise_steps": noise_steps, "warm_up_steps": 0, "fragment_steps": 128, "normalise_layers": True}
    with bare_trainer(configured(own, env_kwargs={"length": 1}, num_envs=32)) as trainer:
        raw = np.arctanh(trainer.collect().actions[0][0, :, :, 0])

    def correlation(lag):
        return np.corrcoef(raw[:, lag:].ravel(), raw[:, :-lag].ravel())[0, 1]

    assert correlation(1) == pytest.approx(likeness, abs=0.05)
    assert correlation(16) == pytest.approx(0, abs=0.08)


@pytest.mark.parametrize("longest_hold", [3, 16])
def test_lasting_noise_is_standard_normal_however_and_wherever_it_is_drawn(longest_hold):
    keys = noise.stream_keys(0, noise.Stream.ACTIONS, 1, 64)[0]
    whole = noise.pink(keys, 0, 200, 3, longest_hold)
    assert (whole.mean(), whole.std()) == pytest.approx((0, 1), abs=0.03)
    np.testing.assert_array_equal(noise.pink(keys, 37, 5, 3, longest_hold), whole[:, 37:42])
    as_tensor = noise.pink(torch.from_numpy(keys.view(np.int64)), 37, 5, 3, longest_hold)
    np.testing.assert_allclose(as_tensor, whole[:, 37:42], atol=1e-5)


@pytest.mark.parametrize(("replay_steps", "oldest"), [(1000, 0), (200, 200)])
def test_half_of_a_batch_is_from_the_newest_quarter_of_replay(replay_steps, oldest):
    own = {"favour_recent_steps": True, "replay_steps": replay_steps, "normalise_observations": False}
    own |= {"fragment_steps": 50, "batch": 4096, "warm_up_steps": 1000}
    with bare_trainer(configured(own, env_kwargs={"length": 1000})) as trainer:
        for number in range(8):
            trainer.learner.update(trainer.collect(), number)
        batch = trainer.learner.experience.sample(range(4))
    steps = batch["features"][batch["outcomes"][..., 2] == 1]
    assert (steps.min(), steps.max()) == (oldest, 399)
    assert np.mean(steps >= 400 - (400 - oldest) / 4) == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize("threads", [1, 3])
def test_only_a_member_whose_episodes_terminate_keeps_its_second_critic_on_either_engine(threads):
    endings = [{"ending": "truncated"}, {"ending": "terminated"}]
    own = {"second_critic": "auto", "normalise_layers": True, "normalise_weights": True, "batch": 96}
    fused, autograd = (
        state_after(configured(own | {"hidden": (96, 96)}, population=2, member_env_kwargs=endings, **engine))
        for engine in ({"engine": "fused", "threads": 2 * threads}, {"engine": "torch"})
    )
    for state in (fused, autograd):
        gap = np.abs(state["critic.0.1.weight"] - state["critic.1.1.weight"]).mean(axis=1)
        assert gap[0] < 1e-6 and gap[1] > 0.01
    for name in fused:
        assert np.abs(fused[name] - autograd[name]).mean() < 1e-4, name


def test_normalised_weights_keep_their_size_where_others_grow():
    def lengths(normalises):
        own = {"normalise_layers": True, "normalise_weights": normalises, "updates_per_step": 1 / 16}
        state = state_after(
            configured(own | {"actor_learning_rate": 0.03, "critic_learning_rate": 0.03}), 100
        )
        layers = [f"{network}.{layer}" for network in ("actor", "critic.0", "critic.1") for layer in (0, 1)]
        return [
            np.hypot(*(np.linalg.norm(state[f"{one}.{part}"]) for part in ("weight", "bias")))
            for one in layers
        ]

    np.testing.assert_allclose(lengths(True), np.sqrt(8), rtol=0.05)
    assert max(lengths(False)) > 1.3 * np.sqrt(8)


@pytest.mark.parametrize("engine", ["fused", "torch"])
def test_a_linear_schedule_has_lowered_every_rate_by_the_share_of_the_run_that_is_done(engine):
    def movement(schedule):
        """Adam's first step is as long as its rate. It comes after one quarter of the run."""
        config = configured(
            {"learning_rate_schedule": schedule, "updates_per_step": 1 / 16}, steps=64, engine=engine
        )
        before, after = state_after(config, 1), state_after(config, 2)
        return [
            np.abs(after[name] - before[name]).max()
            for name in ("actor.2.bias", "critic.0.2.bias", "log_temperature")
        ]

    np.testing.assert_allclose(movement("constant"), [3e-4, 1e-3, 1e-3], rtol=1e-2)
    np.testing.assert_allclose(movement("linear"), 0.75 * np.array([3e-4, 1e-3, 1e-3]), rtol=1e-2)


@pytest.mark.parametrize("engine", ["fused", "torch"])
@pytest.mark.parametrize(("steps", "rises"), [(160, True), (20, False)])
def test_extra_entropy_raises_the_temperature_only_early_in_a_run(engine, steps, rises):
    """The first update comes after 16 steps. Its target is then 8 or -6, and an action's entropy at most log(2)."""
    own = {"target_entropy": -10, "extra_entropy": 20, "updates_per_step": 1 / 16}
    state = state_after(configured(own, steps=steps, engine=engine), 2)
    assert state["log_temperature"].item() == pytest.approx(1e-3 if rises else -1e-3, rel=1e-2)


@pytest.mark.gpu
def test_a_gpu_learns_with_all_the_presets_parts_as_the_kernel_does():
    endings = [{"ending": "truncated"}, {"ending": "terminated"}]
    settings = {"preset": "fast", "num_envs": 1, "steps": 128, "population": 2, "member_env_kwargs": endings}
    fused, on_gpu = (state_after(configured({}, device=device, **settings)) for device in ("cpu", "cuda:0"))
    for name in fused:
        assert np.abs(fused[name] - on_gpu[name]).mean() < 2e-4, name


@pytest.mark.parametrize(
    ("own", "wait_s", "updates"),
    [({}, 0, 4), ({}, 10, 10), ({}, 1000, 16), ({"updates_per_step": 0.125}, 1000, 2)],
)
def test_a_timed_preset_fills_its_wait_for_slow_envs_with_updates(own, wait_s, updates, monkeypatch):
    """By this clock, a first round of four updates takes four seconds."""
    times = iter([0, 0, 0, 4, 4 + wait_s, 4 + wait_s, 2000])
    monkeypatch.setattr(spare_time, "time", types.SimpleNamespace(monotonic=lambda: next(times)))
    sac = {"hidden": (8,), "warm_up_steps": 0, "fragment_steps": 2} | own
    config = dataclasses.replace(configured({}, preset="fast", minutes=1), sac=sac)
    with bare_trainer(config) as trainer:
        counts = []
        for number in range(2):
            trainer.learner.update(trainer.collect(), number)
            counts.append(trainer.learner.read_state()["optimiser_steps"].item())
    assert counts[1] - counts[0] == updates


def test_a_short_run_of_the_preset_still_learns(tmp_path):
    config = corral.Config(
        env="toys:Counter", algo="sac", preset="fast", steps=400, backend="inline", out=tmp_path
    )
    assert "critic_loss" in corral.train(config).metrics
