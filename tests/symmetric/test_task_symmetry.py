"""A task's own `symmetry_cfg` is followed, in the forms that rsl_rl has had."""

import dataclasses
import sys
import types

import numpy as np
import pytest
import torch
from short_runs import started, updates

import corral

TURNS = torch.tensor([[1.0, 1], [-1, 1], [1, -1], [-1, -1]])


def by_group(env, obs=None, actions=None, obs_type="policy"):
    """rsl_rl 2. It asks the env, as Isaac Lab's functions do."""
    turns = TURNS[: env.copies, None].to(obs.device)
    return (obs * turns).flatten(0, 1), (actions * turns.flip(-1)).flatten(0, 1)


def all_at_once(env, obs=None, actions=None):
    images, action_images = by_group(env, obs["policy"], actions)
    return {"policy": images}, action_images


class Corner:
    """The goal is always up and to the right. The first action goes up, and the second to the right."""

    num_actions, max_episode_length = 2, 1

    def __init__(self, num_envs, device="cpu", copies=2, function=by_group, **symmetry):
        self.num_envs, self.device, self.copies = num_envs, device, copies
        self.episode_length_buf = torch.zeros(num_envs, dtype=torch.long, device=device)
        self.goal = torch.ones(num_envs, 2, device=device)
        symmetry = {"use_data_augmentation": True, "data_augmentation_func": function} | symmetry
        algorithm = {
            "learning_rate": 1e-2,
            "num_learning_epochs": 2,
            "num_mini_batches": 2,
            "clip_param": 0.2,
        }
        algorithm |= {"schedule": "adaptive", "desired_kl": 0.02}
        self.train_cfg = {
            "num_steps_per_env": 4,
            "policy": {"actor_hidden_dims": [16], "critic_hidden_dims": [16], "activation": "elu"},
            "algorithm": algorithm | {"symmetry_cfg": symmetry},
        }

    def get_observations(self):
        return self.goal

    def step(self, actions):
        ended = torch.ones(self.num_envs, dtype=torch.bool, device=self.device)
        return self.goal, -(actions - self.goal).square().sum(1), ended, {"time_outs": ~ended}


CORNER = corral.Config(env=Corner, num_envs=32, steps=9600, backend="inline", threads=1)


def with_task(**changes):
    return dataclasses.replace(CORNER, env_kwargs=changes)


@pytest.mark.parametrize(
    "changes",
    [
        {"env_kwargs": {"copies": 2}},
        {"env_kwargs": {"copies": 4}, "loop": "main"},
        pytest.param(
            {"env_kwargs": {"copies": 4, "device": "cuda:0"}, "population": 2}, marks=pytest.mark.gpu
        ),
    ],
    ids=["one-mirror", "three-mirrors", "gpu"],
)
def test_every_mirror_is_learned(changes, tmp_path):
    corral.train(dataclasses.replace(CORNER, out=tmp_path, ppo={"mirror_weight": 1}, **changes))
    goals = TURNS[: changes["env_kwargs"]["copies"]].numpy()
    np.testing.assert_allclose(corral.load(tmp_path)(goals), goals[:, ::-1], atol=0.2)


def test_a_resumed_run_asks_the_task_again(tmp_path):
    corral.train(dataclasses.replace(CORNER, out=tmp_path, steps=128))
    assert "mirror_loss" in corral.resume(tmp_path, steps=256).metrics


def test_the_function_may_take_a_tensordict_and_be_given_by_name(monkeypatch):
    stand_in = types.SimpleNamespace(TensorDict=lambda groups, batch_size: groups)
    monkeypatch.setitem(sys.modules, "tensordict", stand_in)
    functions = (by_group, f"{__name__}.all_at_once", f"{__name__}:all_at_once")
    losses = [updates(with_task(function=function))[0].metrics["mirror_loss"][0] for function in functions]
    assert losses[0] == losses[1] == losses[2] > 0


def test_its_mirror_loss_is_taken_only_where_it_is_on():
    assert started(with_task(mirror_loss_coeff=5.0)).ppo.mirror_weight == 0
    assert started(with_task(mirror_loss_coeff=5.0, use_mirror_loss=True)).ppo.mirror_weight == 5
    assert started(with_task(use_data_augmentation=False)).symmetry is None


@pytest.mark.parametrize("changes", [{"symmetry": "none"}, {"task_defaults": False}, {"algo": "sac"}])
def test_it_can_be_left_out(changes):
    assert not started(dataclasses.replace(CORNER, **changes)).has_symmetry


def test_replay_needs_a_function_that_mirrors_everything():
    with pytest.raises(corral.ConfigError, match="written for PPO"):
        started(dataclasses.replace(CORNER, algo="sac", symmetry="task"))


def quarter_turn(env, obs, actions, obs_type):
    return torch.cat([obs, obs.flip(1) * TURNS[1]]), actions.repeat(2, 1)


def squared(env, obs, actions, obs_type):
    return torch.cat([obs, obs**2]), actions.repeat(2, 1)


@pytest.mark.parametrize(("function", "cause"), [(quarter_turn, "own inverse"), (squared, "more than swap")])
def test_one_that_is_no_mirror_is_refused_with_a_way_on(function, cause):
    with pytest.raises(corral.ConfigError, match=f"symmetry_cfg cannot be used.*{cause}.*or to none"):
        started(with_task(function=function))
    assert started(dataclasses.replace(with_task(function=function), symmetry="none")).symmetry == "none"
