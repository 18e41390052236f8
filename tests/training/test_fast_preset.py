"""SAC's preset `fast`, and the settings that it is made of."""

import tomllib

import numpy as np
import pytest
import senses
import torch
import toys
from curricula import assert_same_run, learned, tiny, train_until
from hypothesis import given, settings
from hypothesis import strategies as st
from needs import need_module

import corral
from corral.policy.torch import values

SMALL = {"hidden": (32, 32), "batch": 32, "warm_up_steps": 64}


def fast(out, own=None, **settings):
    usual = {"algo": "sac", "preset": "fast", "backend": "inline", "threads": 1, "device": "cpu"}
    return corral.Config(out=out, sac=SMALL | (own or {}), **usual | settings)


def test_a_return_between_atoms_is_divided_by_its_distances():
    returns = torch.tensor([-9.0, -1.0, 0.0, 3.75, 5.0])  # The atoms are at -5, -2.5, 0, 2.5 and 5.
    probabilities = torch.tensor([0.1, 0.5, 0.1, 0.2, 0.1])
    np.testing.assert_allclose(values.projected(returns, probabilities), [0.1, 0.2, 0.4, 0.1, 0.2], atol=1e-6)


@settings(max_examples=30)
@given(st.integers(2, 60), st.floats(-1, 1), st.floats(0, 0.8), st.integers(0, 99))
def test_the_distribution_that_a_critic_learns_has_the_mean_of_its_backup(atoms, shift, discount, seed):
    next_outputs = torch.randn(atoms, generator=torch.Generator().manual_seed(seed))
    outputs = torch.zeros(atoms, requires_grad=True)
    values.value_loss(outputs, torch.tensor(shift), torch.tensor(discount), next_outputs).backward()
    target = 1 / atoms - outputs.grad
    mean = (target * torch.linspace(-5, 5, atoms)).sum()
    assert float(target.sum()) == pytest.approx(1, abs=1e-5)
    assert float(mean) == pytest.approx(shift + discount * float(values.value_of(next_outputs)), abs=1e-4)


def test_own_values_win_and_the_folder_has_them_all(tmp_path):
    own = {"tau": 0.005, "normalise_layers": False}  # Both are plain SAC's defaults.
    run = corral.train(fast(tmp_path, own, env="toys:HitTheMark", steps=128))
    stored = tomllib.loads((tmp_path / "config.toml").read_text())
    assert (stored["preset"], stored["num_envs"]) == ("fast", 8)
    assert {name: stored["sac"][name] for name in own} == own
    assert stored["sac"]["critic_atoms"] > 1 and stored["sac"]["normalise_rewards"]
    assert "sac.critic_atoms=" in run.assumed["defaults"] and "sac.tau" not in run.assumed["defaults"]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"algo": "ppo", "preset": "fast"}, "PPO has no preset 'fast'. The presets are: fast for sac"),
        ({"algo": "sac", "preset": "quick"}, "no preset 'quick'"),
        ({"algo": "sac", "sac": {"critic_atoms": 51}}, "Turn sac.normalise_rewards on"),
        ({"algo": "sac", "preset": "fast", "sac": {"reward_scale": 5}}, "keep sac.reward_scale at 1 or less"),
    ],
)
def test_what_cannot_work_is_refused(settings, words, tmp_path):
    with pytest.raises(corral.ConfigError, match=words):
        corral.train(corral.Config(env="toys:HitTheMark", backend="inline", out=tmp_path, **settings))


def test_a_reward_scale_that_is_raised_later_is_warned_of(tmp_path):
    config = fast(tmp_path, env="toys:HitTheMark", steps=512, log_steps=1)
    with pytest.warns(corral.CorralWarning, match="clip the largest"), corral.Training(config) as training:
        for _ in training:
            training.set(reward_scale=3)


def values_for(out, **settings):
    with corral.Training(
        corral.Config(algo="sac", preset="fast", backend="inline", out=out, **settings)
    ) as training:
        return training.config.algorithm


@pytest.mark.parametrize(
    ("env", "width", "return_steps", "gamma"), [("Hopper-v5", 96, 3, 0.995), ("Ant-v5", 128, 1, 0.99)]
)
def test_the_width_follows_the_size_of_a_task_and_the_horizon_its_steps(
    env, width, return_steps, gamma, tmp_path
):
    """A step of Hopper takes 0.008 s, and one of Ant 0.05 s."""
    need_module("mujoco")
    found = values_for(tmp_path, env=env, num_envs=1)
    assert (found.hidden[0], found.return_steps, found.gamma) == (width, return_steps, gamma)


@pytest.mark.parametrize(
    ("dt", "return_steps"),
    [
        (0.025, 2),
        (np.float32(10), 1),
        (0, 3),
        (np.nan, 3),
        (1e-320, 3),
        ("soon", 3),
        (property(lambda _: 1 / 0), 3),
    ],
)
def test_an_env_may_mean_anything_by_dt(dt, return_steps, tmp_path):
    assert values_for(tmp_path, env=type("Timed", (toys.Counter,), {"dt": dt})).return_steps == return_steps


@pytest.mark.parametrize(
    ("budget", "updates_per_step"), [({"steps": 1000}, 1), ({"steps": 300_000}, 0.5), ({"minutes": 1}, 0.25)]
)
def test_few_steps_get_more_updates_each(budget, updates_per_step, tmp_path):
    assert values_for(tmp_path, env="toys:Counter", **budget).updates_per_step == updates_per_step


def test_it_takes_the_widths_of_init(tmp_path):
    corral.train(fast(tmp_path / "first", {"critic_hidden": (8,)}, env="toys:Counter", steps=64))
    found = values_for(tmp_path / "second", env="toys:Counter", init=tmp_path / "first")
    assert (found.hidden, found.critic_hidden) == ((32, 32), (8,))


def test_the_first_member_of_a_search_starts_at_the_recipe(tmp_path):
    def settings(name, **chosen):
        with corral.Training(fast(tmp_path / name, env="toys:HitTheMark", **chosen)) as training:
            return training.config.algorithm.tunables()

    searched = settings("searched", population=3, pbt=True)
    assert {name: np.ravel(values)[0] for name, values in searched.items()} == settings("alone")
    assert len(set(searched["tau"])) == 3
    assert min(settings("narrow", population=2, search={"tau": {"low": 0.1, "high": 0.2}})["tau"]) >= 0.1


def test_a_population_learns_with_selection(tmp_path):
    selection = {"population": 3, "pbt": True, "pbt_steps": 2000}
    corral.train(fast(tmp_path, {"updates_per_step": 0.5}, env="toys:HitTheMark", steps=6000, **selection))
    assert corral.evaluate(tmp_path, 50, backend="inline").mean_return > -0.15  # Always 3.5 earns -0.5.


@pytest.mark.parametrize("reward", [1e-3, 1e3])
def test_values_are_in_the_envs_own_units_whatever_their_size(reward, tmp_path):
    def make():
        import gymnasium
        from toys import Counter

        return gymnasium.wrappers.TransformReward(Counter(length=5), lambda one: reward * one)

    own = {"gamma": 0.5, "temperature": 0, "updates_per_step": 0.5}
    corral.train(fast(tmp_path, own, env=make, steps=3000))
    steps_left = np.arange(5, 0, -1)
    estimates = corral.load(tmp_path).value(np.arange(5, dtype=np.float32)[:, None])
    np.testing.assert_allclose(estimates, reward * 2 * (1 - 0.5**steps_left), rtol=0.05)


def test_the_atoms_reach_the_return_of_an_episode_that_goes_on_past_its_time_limit(tmp_path):
    arguments = {"env": "toys:Counter", "env_kwargs": {"length": 5, "ending": "truncated"}, "steps": 128}
    corral.train(fast(tmp_path, {"gamma": 0.99, "fragment_steps": 2}, **arguments))
    np.testing.assert_allclose(learned(tmp_path)["return.largest"], 1 / (1 - 0.99), rtol=1e-4)


@pytest.mark.parametrize("engine", ["fused", "torch"])
def test_a_resumed_run_is_exact(engine, tmp_path):
    def config(name):
        return tiny(
            tmp_path / name, "sac", {"policy_delay": 3}, preset="fast", engine=engine, backend="inline"
        )

    corral.train(config("whole"))
    train_until(config("halves"), 64)
    corral.resume(tmp_path / "halves")
    assert_same_run(tmp_path / "whole", tmp_path / "halves")
    assert learned(tmp_path / "whole")["return.largest"].all()


def test_it_learns_from_pictures(tmp_path):
    own = SMALL | {
        "updates_per_step": 0.125,
        "critic_learning_rate": 1e-3,
        "learning_rate_schedule": "constant",
    }
    arguments = {"env_kwargs": {"reach": 1}, "channels": (8,), "algo": "sac", "preset": "fast", "sac": own}
    run = senses.train(tmp_path, "senses:FindTheSquare", steps=2000, **arguments)
    assert senses.score(run) > 0.75  # A constant action earns 0.5.


def test_the_export_acts_as_the_policy_does(tmp_path, cli):
    corral.train(fast(tmp_path / "run", env="toys:HitTheMark", steps=512))
    cli("export", tmp_path / "run", "--out", "policy.pt")
    observations = np.linspace(999, 1001, 5)[:, None]
    exported = torch.jit.load(tmp_path / "policy.pt")(torch.from_numpy(observations))
    np.testing.assert_allclose(exported, corral.load(tmp_path / "run")(observations), rtol=1e-4)


@pytest.mark.parametrize(("earlier", "has_two"), [("always", True), ("auto", False)])
def test_a_start_from_an_agent_keeps_as_many_critics_as_it_had(earlier, has_two, tmp_path):
    """No episode terminates in either run, as none may in the warm-up of a robot that can walk."""
    usual = {"env": "Pendulum-v1", "steps": 256}
    corral.train(fast(tmp_path / "agent", {"second_critic": earlier}, **usual))
    corral.train(fast(tmp_path / "tuned", init=tmp_path / "agent", **usual))
    first, second = np.split(learned(tmp_path / "tuned")["targets"], 2, axis=1)
    assert (np.abs(first - second).mean() > 0.01) == has_two
