"""An algorithm that learns from fragments gets memory, games, self-play and mixed actions with no code of its own."""

import numpy as np
import pytest
import torch
from curricula import assert_same_run, train_until
from game_envs import Nim
from mask_envs import Workbench
from own_agents import PolicyGradient
from short_runs import started, updates

import corral
from corral.cli import main

RECALL = {"env": "senses:Recall", "memory": "gru", "memory_size": 16}


def config_for(own=None, **chosen):
    usual = {"algo": PolicyGradient, "algo_settings": own or {}, "backend": "inline", "threads": 1}
    return corral.Config(**usual | chosen)


def score(folder):
    return corral.evaluate(folder, 32, backend="inline").mean_return


def exported(folder, *flags):
    assert main(["export", str(folder), "--out", str(folder / "policy.pt"), *flags]) == 0
    return torch.jit.load(folder / "policy.pt")


def test_it_learns_to_remember(tmp_path):
    corral.train(config_for(**RECALL, steps=6144, out=tmp_path))
    assert score(tmp_path) == 1  # Without memory the best is 0.5.
    policy, program, symbols = corral.load(tmp_path), exported(tmp_path), np.eye(4, dtype=np.float32)
    for cue in (0, 1):
        policy.reset()
        memory = torch.zeros(1, 16)
        for symbol in (cue, 2, 2, 3):
            action = policy(symbols[symbol])
            from_export, memory = program(torch.tensor(symbols[[symbol]]), memory)[:2]
        assert action == from_export == cue


def test_it_learns_mixed_actions(tmp_path):
    corral.train(config_for(env=Workbench, steps=6144, out=tmp_path))
    assert score(tmp_path) > 3.3  # Guessing earns about 1, and the best is 4.
    env, policy = Workbench(), corral.load(tmp_path)
    observation, _ = env.reset(seed=0)
    assert policy(observation) in env.action_space
    distribution = policy.distribution(observation)
    assert distribution.log_prob(distribution.sample()).isfinite()
    exported(tmp_path)  # An export is checked against the policy.


def test_each_group_of_a_game_learns(tmp_path):
    corral.train(config_for(env="game_envs:Cues", steps=4096, out=tmp_path))
    assert corral.load(tmp_path, agent="seer")(np.eye(3, dtype=np.float32)).tolist() == [0, 1, 2]
    cues = np.array([[-1], [0], [1]], np.float32)
    np.testing.assert_allclose(corral.load(tmp_path, agent="walker_0")(cues), cues, atol=0.25)
    np.testing.assert_allclose(exported(tmp_path, "--agent", "walker_0")(torch.tensor(cues)), cues, atol=0.25)


def test_self_play_finds_the_winning_moves(tmp_path):
    corral.train(config_for(env=Nim, self_play=True, steps=8192, out=tmp_path))
    policy = corral.load(tmp_path)
    for sticks in (2, 3, 5, 6, 7):
        mask = (np.arange(3) < sticks).astype(np.int8)
        assert policy({"sticks": sticks, "action_mask": mask}) + 1 == sticks % 4


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_the_loop_in_the_worker_learns_masked_mixed_actions_with_memory(device):
    chosen = {
        "env": "tensor_toys:Choosing",
        "env_kwargs": {"device": device},
        "memory": "lstm",
        "memory_size": 4,
    }
    config = config_for({"normalise_rewards": False}, **chosen, num_envs=8, population=2, loop="worker")
    first, *_, last = updates(config, 18)
    assert (last.metrics["reward"] > first.metrics["reward"] / 2).all()


@pytest.mark.parametrize(
    "chosen",
    [RECALL, {"env": Workbench}, {"env": Nim, "self_play": True, "memory": "lstm", "memory_size": 4}],
    ids=["memory", "mixed", "self-play"],
)
def test_the_loss_meets_the_policy_that_acted_and_a_resume_is_exact(chosen, tmp_path):
    chosen = chosen | {"population": 2, "num_envs": 2, "steps": 96, "log_steps": 32}
    (run,) = updates(config_for({"learning_rate": 0, "sequence_steps": 4}, **chosen))
    assert run.metrics["drift"].max() < 1e-5

    corral.train(config_for(**chosen, out=tmp_path / "unbroken"))
    train_until(config_for(**chosen, out=tmp_path / "stopped"), 32)
    corral.resume(tmp_path / "stopped")
    assert_same_run(tmp_path / "stopped", tmp_path / "unbroken")


def test_a_games_padding_does_not_tilt_a_plain_mean():
    class Counting(PolicyGradient):
        def loss(self, batch):
            is_real = batch.valid > 0
            self.log(real=batch.continuing[is_real], filled=batch.continuing, valid=batch.valid)
            return super().loss(batch)

    own = {"minibatch": 10_000, "epochs": 1, "fragment_steps": 32}
    (run,) = updates(config_for(own, algo=Counting, env=Nim, memory="gru", memory_size=4))
    assert run.metrics["valid"] < 0.8
    assert run.metrics["filled"] == pytest.approx(run.metrics["real"], abs=0.03)


def test_mixed_actions_need_the_helper():
    class OnlyChoices(PolicyGradient):
        def act(self, observation):
            return torch.distributions.Categorical(logits=self.actor(observation))

    with pytest.raises(corral.ConfigError, match=r"OnlyChoices\.act .* return self\.action_distribution"):
        started(config_for(algo=OnlyChoices, env=Workbench))
