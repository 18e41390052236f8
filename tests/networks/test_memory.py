import os
import pickle
import signal

import numpy as np
import pytest
import torch
from insides import bare_trainer
from senses import Recall, metrics, score, train

import corral
from corral.policy.memory import Memory
from corral.policy.torch.acting import ActingNetwork
from corral.policy.torch.memory import unroll
from corral.policy.torch.networks import run as run_network

PPO = {"fragment_steps": 16, "sequence_steps": 8, "minibatch": 128, "epochs": 4, "learning_rate": 3e-3}
SETTINGS = {"ppo": PPO, "appo": PPO, "a3c": {"learning_rate": 3e-3, "fragment_steps": 10}}


def trainer_for(memory, **settings):
    usual = {"backend": "inline", "num_envs": 2, "memory_size": 8, "ppo": PPO, "threads": 1, "device": "cpu"}
    return bare_trainer(corral.Config(env=Recall, memory=memory, **usual | settings))


@pytest.mark.parametrize(("kind", "reference"), [("gru", torch.nn.GRU), ("lstm", torch.nn.LSTM)])
def test_cells_equal_torchs_own(kind, reference):
    torch.manual_seed(0)
    members, inputs = [reference(3, 5, batch_first=True) for _ in range(2)], torch.randn(2, 4, 6, 3)
    parts = [(m.weight_ih_l0.T, m.bias_ih_l0, m.weight_hh_l0.T, m.bias_hh_l0) for m in members]
    parameters = torch.stack([torch.cat([part.flatten() for part in own]) for own in parts])
    state = torch.zeros(2, 4, 5 if kind == "gru" else 10)

    outputs, _ = unroll(
        Memory(kind, 3, 5, 1), parameters, inputs, state, torch.zeros(2, 4, 6, dtype=torch.bool)
    )

    expected = torch.stack([member(own)[0] for member, own in zip(members, inputs, strict=True)])
    torch.testing.assert_close(outputs, expected)


@pytest.mark.parametrize(
    ("algo", "memory"), [("ppo", "gru"), ("ppo", "lstm"), ("appo", "gru"), ("a3c", "gru"), ("a3c", "lstm")]
)
def test_a_memory_task_is_solved(algo, memory, tmp_path):
    run = train(
        tmp_path, Recall, algo=algo, memory=memory, memory_size=16, steps=8192, **{algo: SETTINGS[algo]}
    )

    assert score(run) == 1


def test_a_plain_policy_cannot_solve_it(tmp_path):
    assert score(train(tmp_path, Recall, steps=8192, ppo=PPO)) < 0.7


@pytest.mark.parametrize("memory", ["gru", "lstm"])
def test_only_the_state_of_an_env_whose_episode_ended_is_cleared(memory):
    with trainer_for(memory, ppo=PPO | {"fragment_steps": 64}) as trainer:
        first = trainer.collect()
        ended, states = first.ended[0].copy(), first.extras["memory"][0].copy()
        carried = trainer.source.arrays["memory"].copy()
        following = trainer.collect().extras["memory"][0, :, 0]

    assert (ended[0] & ~ended[1]).any() and (ended[1] & ~ended[0]).any()
    np.testing.assert_array_equal(~states[:, 1:].any(axis=-1), ended[:, :-1])
    np.testing.assert_array_equal(following, carried * ~ended[:, -1:])


@pytest.mark.parametrize("memory", ["gru", "lstm"])
@pytest.mark.parametrize("image", [False, True])
def test_replaying_a_fragment_reproduces_its_log_probabilities(memory, image):
    kwargs = {"image": image, "time_out": True}
    with trainer_for(
        memory, env_kwargs=kwargs, population=2, num_envs=3, workers=2, engine="torch"
    ) as trainer:
        learner = trainer.learner
        learner.state["parameters"][:, : learner.architecture.actor.size] *= (
            5  # So that the memory sways the actions.
        )
        trainer.collect()
        batch = learner.prepare(trainer.collect())

    tables = {name: torch.from_numpy(table) for name, table in batch.tables.items()}

    def replay(tables):
        inputs = learner._step.losses._inputs(torch.from_numpy(learner.part("trunk")), tables)
        logits = run_network(learner.architecture.actor, torch.from_numpy(learner.part("actor")), inputs)
        return torch.distributions.Categorical(logits=logits).log_prob(tables["actions"][..., 0])

    sampled = tables["samples"][..., 0]
    torch.testing.assert_close(replay(tables), sampled, atol=2e-5, rtol=0)
    for forgotten in ("memory", "starts"):
        spoiled = replay(tables | {forgotten: torch.zeros_like(tables[forgotten])})
        assert (spoiled - sampled).abs().max() > 5e-4


def test_the_logged_divergence_is_zero_when_nothing_is_learned(tmp_path):
    run = train(tmp_path, Recall, memory="lstm", steps=1024, log_steps=256, ppo=PPO | {"learning_rate": 0})

    assert all(abs(row["approximate_kl"]) < 1e-7 and row["clip_fraction"] == 0 for row in metrics(run))


def test_a_time_limit_continues_from_the_memory_of_the_episode_that_it_ends():
    ppo = PPO | {"gae_lambda": 0, "normalise_rewards": False, "normalise_observations": False}
    with trainer_for("gru", env_kwargs={"time_out": True}, ppo=ppo) as trainer:
        fragment, learner = trainer.collect(), trainer.learner
        targets = learner.prepare(fragment).tables["samples"][0, :, 2].reshape(2, -1)

    step = int(np.argmax(fragment.timed_out[0, 1]))
    seen = [*fragment.observations[0][0, 1, : step + 1], fragment.final_observations[0][0, 1, step]]
    trunk, critic = (torch.from_numpy(learner.part(name)) for name in ("trunk", "critic"))
    never = torch.zeros(1, 1, len(seen), dtype=torch.bool)
    inputs, _ = learner.architecture.trunk.remember(
        trunk, torch.tensor(np.array(seen))[None], torch.zeros(1, 1, 8), never
    )
    values = run_network(learner.architecture.critic, critic, inputs)
    assert targets[1, step] == pytest.approx(
        fragment.reward[0, 1, step] + 0.99 * values[0, -1].item(), abs=1e-5
    )


def test_a_dead_actors_envs_start_with_no_memory_and_the_others_keep_theirs():
    with trainer_for("gru", backend="process", workers=2, num_envs=16) as trainer:
        trainer.collect()
        os.kill(trainer.source.pool.pids[0], signal.SIGKILL)
        with pytest.warns(corral.CorralWarning, match="SIGKILL"):
            fragment = trainer.collect()
        remembers = fragment.extras["memory"][0, :, 1].any(axis=-1)

        assert not fragment.valid[0, :8, 0].any() and not remembers[:8].any() and remembers[8:].any()
        assert np.isfinite(trainer.learn(fragment)["policy_loss"]).all()


def test_a_loaded_policy_remembers_until_it_is_reset(tmp_path):
    policy = corral.load(train(tmp_path, Recall, memory="gru", memory_size=16, steps=8192, ppo=PPO).folder)
    symbols = np.eye(4, dtype=np.float32)

    for cue in (0, 1, 0):
        policy.reset()
        assert [policy(symbols[one]) for one in (cue, 2, 2, 3)][-1] == cue
    with pytest.raises(corral.ConfigError, match=r"Call reset\(\) first"):
        policy(symbols[:2])
    policy.reset()
    policy(symbols[[0, 0, 1]])
    policy.reset(np.array([True, False, False]))
    assert [policy(symbols[row]) for row in ([1, 2, 2], [2, 2, 2], [3, 3, 3])][-1].tolist() == [1, 0, 1]
    with pytest.raises(corral.ConfigError, match="one boolean for each of the 3 envs"):
        policy.reset([0, 1, 2])

    policy.reset()
    policy(symbols[[0, 1]])
    copy = pickle.loads(pickle.dumps(policy))
    policy.reset()
    assert [copy(symbols[[one, one]]) for one in (2, 2, 3)][-1].tolist() == [0, 1]


@pytest.mark.parametrize("env", ["CartPole-v1", "FrozenLake-v1", "Blackjack-v1"])
def test_the_pure_acting_network_agrees_with_plain_policies(env):
    with bare_trainer(
        corral.Config(env=env, backend="inline", population=2, ppo=PPO, max_episode_steps=50)
    ) as trainer:
        trainer.learn(trainer.collect())
        fragment, weights = trainer.collect(), trainer.learner.weights(1)

    observations = dict(enumerate(torch.tensor(leaf[:, :, 0]) for leaf in fragment.observations))
    tensors = {name: torch.from_numpy(array) for name, array in weights.items()}
    logits, _ = ActingNetwork(trainer.learner.architecture)(tensors, observations, torch.zeros(2, 16, 0))
    taken = logits.log_softmax(-1).gather(-1, torch.tensor(fragment.extras["sample"][:, :, 0]).long())
    np.testing.assert_allclose(taken[..., 0], fragment.extras["log_probability"][:, :, 0], atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"algo": "sac"}, "SAC has no memory"),
        ({"ppo": {"fragment_steps": 20}}, "multiple of ppo.sequence_steps"),
    ],
)
def test_mistakes_with_memory_name_their_fix(settings, message, tmp_path):
    with pytest.raises(corral.ConfigError, match=message):
        train(tmp_path, Recall, memory="gru", **settings)
