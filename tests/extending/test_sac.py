"""`corral.SAC`: a subclass is `--algo sac` until it changes something, and CrossQ is such a change."""

import inspect

import numpy as np
import pytest
import torch
from crossq import QUICK, CrossQ
from curricula import assert_same_run, tiny, train_until
from torch import nn

import corral

SMALL = {"hidden": (8,), "batch": 16, "warm_up_steps": 16, "fragment_steps": 8, "updates_per_step": 0.25}
METRICS = ("critic_loss", "actor_loss", "entropy", "value", "temperature")


class Unchanged(corral.SAC):
    pass


def configured(out, algo, own=None, **settings):
    usual = {"env": "toys:Counter", "steps": 64, "backend": "inline", "engine": "torch"}
    return tiny(out, algo, SMALL | (own or {}), **usual | settings)


def weights(folder):
    return corral.load(folder, member=1).module().state_dict()


def shown(**env_kwargs):
    return {"env": "fixture_envs:Shown", "env_kwargs": {"does": "force", **env_kwargs}}


OWN_CODE = {
    "actor": "fixture_envs:small_actor",
    "critic": "fixture_envs:small_actor",
    "extra_loss": "fixture_envs:small_outputs",
}
VARIANTS = {
    "plain": ({"reward_scale": (1, 3)}, {}),
    "preset": ({}, {"preset": "fast"}),
    "fixed temperature": ({"temperature": (0.1, 0.3)}, {}),
    "pictures": ({"tau": 0.3}, shown(sees="picture") | {"channels": (2, 2)}),
    "hindsight": ({}, shown(sees="goals") | {"hindsight": True}),
    "own code": ({}, OWN_CODE),
    "graphs": pytest.param({"policy_delay": 2}, {"device": "cuda:0"}, marks=pytest.mark.gpu),
}


@pytest.mark.parametrize(("own", "settings"), VARIANTS.values(), ids=VARIANTS)
def test_a_subclass_with_no_changes_trains_as_the_built_in_does(own, settings, tmp_path):
    built_in = corral.train(configured(tmp_path / "sac", "sac", own, **settings))
    subclass = corral.train(configured(tmp_path / "subclass", Unchanged, own, **settings))

    expected, found = weights(built_in.folder), weights(subclass.folder)
    torch.testing.assert_close({name: found[name] for name in expected}, dict(expected), atol=1e-5, rtol=0)
    assert subclass.metrics.keys() == built_in.metrics.keys()
    for name in METRICS:
        np.testing.assert_allclose(subclass.metrics[name], built_in.metrics[name], atol=1e-4, err_msg=name)
    if "env" not in settings:
        values = [corral.load(run.folder, member=1).value([[0], [2]]) for run in (built_in, subclass)]
        np.testing.assert_allclose(*values, atol=1e-4)


@pytest.mark.parametrize(("first", "second"), [("sac", Unchanged), (Unchanged, "sac")])
def test_each_starts_from_the_others_weights(first, second, tmp_path):
    corral.train(configured(tmp_path / "first", first))
    config = configured(tmp_path / "second", second, init=str(tmp_path / "first"), init_member=1)
    with corral.Training(config) as training:
        started, trained = training.policy(0), corral.load(tmp_path / "first", member=1)
    observations = np.array([[0], [2]], np.float32)
    np.testing.assert_allclose(started(observations), trained(observations), atol=1e-6)
    np.testing.assert_allclose(started.value(observations), trained.value(observations), atol=1e-6)


class Optimist(corral.SAC):
    """Its three critics take every next step to be worth 10."""

    def build_critics(self):
        return nn.ModuleList(nn.Linear(self.critic_observation_size + self.action_size, 1) for _ in range(3))

    def target(self, critic_observation, action):
        return torch.full_like(action, 10)


def test_an_overridden_target_is_what_the_critics_learn(tmp_path):
    own = {"gamma": 0.5, "temperature": 0.0, "critic_learning_rate": 0.1, "updates_per_step": 1}
    corral.train(configured(tmp_path, Optimist, own, env_kwargs={"ending": "truncated"}, steps=224))
    np.testing.assert_allclose(corral.load(tmp_path, member=0).value([[0], [2]]), 1 + 0.5 * 10, atol=0.3)


def test_a_method_loss_that_would_never_run_is_refused():
    class Mistaken(corral.SAC):
        def loss(self, batch):
            return self.critic_loss(batch)

    with pytest.raises(corral.ConfigError, match="critic_loss or actor_loss"):
        corral.Config(env="Pendulum-v1", algo=Mistaken)


def test_crossq_is_short():
    assert len(inspect.getsourcelines(CrossQ)[0]) < 30


def test_a_population_of_crossq_swings_the_pendulum_up_with_its_own_statistics(tmp_path):
    sizes = {"population": 2, "num_envs": 4, "steps": 6000, "threads": 1, "backend": "inline"}
    corral.train(corral.Config(env="Pendulum-v1", algo=CrossQ, algo_settings=QUICK, out=tmp_path, **sizes))
    variances = []
    for member in range(2):  # Random actions get about -1200.
        assert corral.evaluate(tmp_path, member=member, episodes=5, backend="inline").mean_return > -700
        variances.append(corral.load(tmp_path, member=member).module().state_dict()["critic.0.0.running_var"])
    # A cosine's variance is below 1, where the statistic starts, and that of the angular velocity above.
    assert all(variance[0] < 0.8 and variance[2] > 3 for variance in variances)
    assert not torch.equal(*variances)


@pytest.mark.parametrize("algo", [Unchanged, CrossQ])
def test_a_subclass_resumes_exactly(algo, tmp_path):
    settings = shown(sees="picture") | {"channels": (2, 2)}
    corral.train(configured(tmp_path / "whole", algo, **settings))
    train_until(configured(tmp_path / "cut", algo, **settings), 32)
    corral.resume(tmp_path / "cut")
    assert_same_run(tmp_path / "whole", tmp_path / "cut")


def batch_normalised(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 32), nn.ReLU(), nn.BatchNorm1d(32), nn.Linear(32, outputs))


def test_the_actor_learns_from_critics_that_end_in_batch_normalisation(tmp_path):
    own = {"batch": 64, "updates_per_step": 0.5, "temperature": 0.01, "warm_up_steps": 200}
    own |= dict.fromkeys(("actor_learning_rate", "critic_learning_rate"), 0.01)
    task = {"env": "toys:HitTheMark", "population": 1, "steps": 800}
    corral.train(configured(tmp_path, "sac", own, critic=batch_normalised, **task))
    np.testing.assert_allclose(corral.load(tmp_path)([[999.5], [1000.5]]), [[3], [4]], atol=0.2)
