import json

import numpy as np
import own_encoders
import pytest
import torch
from insides import bare_trainer
from senses import FindTheSquare, Recall, score, train

import corral
from corral.config.files import read_settings

QUICK = {"fragment_steps": 16, "minibatch": 64, "epochs": 4, "learning_rate": 3e-3}
MIRRORED = {"env": FindTheSquare, "env_kwargs": {"mirror": True}, "encoder": own_encoders.Quadrants}


def test_a_population_learns_with_the_users_encoder_which_is_stored_by_name(tmp_path):
    run = train(tmp_path, **MIRRORED, population=2, steps=4096, ppo=QUICK)

    assert [score(run, member) for member in range(2)] == [1, 1]
    assert read_settings(run.folder / "config.toml")["encoder"] == "own_encoders:Quadrants"


def test_members_have_their_own_parameters_and_buffers_and_only_parameters_are_trained():
    before = torch.random.get_rng_state()
    with bare_trainer(corral.Config(**MIRRORED, population=2, backend="inline", ppo=QUICK)) as trainer:
        start = trainer.learner.weights(0)["trunk"]
        trainer.learn(trainer.collect())
        end = trainer.learner.weights(1)["trunk"]

    trained = 32 * 32 + 32
    assert (start[0] != start[1]).all()
    assert (start != end)[:, :trained].mean() > 0.5
    np.testing.assert_array_equal(start[:, trained:], end[:, trained:])
    assert torch.equal(torch.random.get_rng_state(), before)


def test_the_command_takes_an_encoder_by_name(cli):
    flags = [
        "--encoder",
        "own_encoders:embedding",
        "--memory",
        "gru",
        "--ppo.fragment-steps",
        16,
        "--workers",
        1,
    ]
    cli("train", "FrozenLake-v1", *flags, "--steps", 256, "--threads", 1, "--out", "run")

    assert json.loads(cli("eval", "run", "--episodes", 2, "--json").stdout)["episodes"] == 2


@pytest.mark.parametrize(
    ("algo", "own"), [("sac", {"warm_up_steps": 32, "batch": 8, "hidden": 8}), ("a3c", {})]
)
def test_other_algorithms_train_the_encoder_too(algo, own):
    config = corral.Config(
        env="Pendulum-v1", algo=algo, encoder=own_encoders.linear, backend="inline", **{algo: own}
    )
    with bare_trainer(config) as trainer:
        start = trainer.learner.weights(0)["trunk"]
        for _ in range(2):
            trainer.learn(trainer.collect())

        assert (trainer.learner.weights(2)["trunk"] != start).all()


def test_a_lambda_reaches_the_actors_and_must_be_given_again_to_load(tmp_path):
    factory = lambda space: torch.nn.Linear(space.shape[0], 8)  # noqa: E731
    run = train(tmp_path, Recall, encoder=factory, backend="process", workers=1, steps=256, ppo=QUICK)

    for reopen in (corral.load, corral.evaluate):
        with pytest.raises(corral.ConfigError, match=r"encoder=\.\.\."):
            reopen(run.folder)
    assert corral.load(run.folder, encoder=factory)(np.zeros(4)) in (0, 1)
    assert 0 < score(run, encoder=factory) < 1
    with pytest.raises(corral.ConfigError, match="not the encoder that was trained"):
        corral.load(run.folder, encoder=lambda space: torch.nn.Linear(4, 9))(np.zeros(4))


def test_an_encoder_that_cannot_be_stacked_is_refused_only_for_a_population(tmp_path):
    settings = {"encoder": own_encoders.Branching, "steps": 256, "ppo": QUICK}

    with pytest.raises(corral.ConfigError, match="set population to 1"):
        train(tmp_path, Recall, population=2, **settings)
    assert train(tmp_path, Recall, **settings).step == 256


@pytest.mark.parametrize(
    ("encoder", "message"),
    [
        ("resnet", "module:name"),
        (torch.nn.Linear(4, 4), "builds the module"),
        ("own_encoders:linaer", "Did you mean linear"),
        (lambda space: 3, "Return a torch.nn.Module"),
        (lambda space: torch.nn.Flatten(0), r"shape \(8,\)"),
        (lambda space: torch.nn.Linear(5, 4), "observation space"),
    ],
)
def test_mistaken_encoders_name_their_fix(encoder, message, tmp_path):
    with pytest.raises(corral.ConfigError, match=message):
        train(tmp_path, Recall, encoder=encoder)
