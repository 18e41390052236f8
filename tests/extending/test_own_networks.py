"""`actor=`, `critic=` and `extra_loss=`."""

import numpy as np
import pytest
import torch
from curricula import assert_same_run, learned, lines, tiny, train_until
from own_networks import Branching, Residual, nothing, towards_a_half

import corral

ALGOS = ["ppo", "appo", "sac"]
OWN_CODE = {"actor": Residual, "critic": Residual, "extra_loss": nothing}


@pytest.mark.parametrize("algo", ALGOS)
def test_a_population_learns_with_the_users_networks(algo, tmp_path):
    own = {
        "fragment_steps": 32,
        "epochs": 4,
        "minibatch": 64,
        "learning_rate": 1e-2,
        "initial_deviation": 0.5,
    }
    if algo == "sac":
        own = {"batch": 64, "actor_learning_rate": 1e-2, "critic_learning_rate": 1e-2, "temperature": 0.01}
    settings = {"env": "toys:HitTheMark", "env_kwargs": {"centre": 0.0}, "num_envs": 4, "backend": "inline"}
    steps = 1200 if algo == "sac" else 4000
    corral.train(tiny(tmp_path, algo, own, actor=Residual, critic=Residual, steps=steps, **settings))
    for member in (0, 1):
        assert (
            corral.evaluate(tmp_path, 20, member=member).mean_return > -0.15
        )  # A constant action earns -0.5.
    module = corral.load(tmp_path).module()
    assert module.get_buffer("actor.gain").tolist() == [0.5]


@pytest.mark.parametrize("algo", ALGOS)
def test_an_extra_loss_moves_every_members_actor(algo, tmp_path):
    rate = {"actor_learning_rate" if algo == "sac" else "learning_rate": 3e-2}
    corral.train(tiny(tmp_path, algo, rate, extra_loss=towards_a_half, steps=640, backend="inline"))
    for member in (0, 1):
        np.testing.assert_allclose(corral.load(tmp_path, member=member)([[0, -1], [0, 1]]), 0.5, atol=0.1)
    losses = [row["extra_loss"] for row in lines(tmp_path) if "extra_loss" in row]
    assert losses[-1] < losses[0] / 10


@pytest.mark.parametrize("algo", ALGOS)
def test_an_extra_loss_of_zero_changes_nothing(algo, tmp_path):
    corral.train(tiny(tmp_path / "plain", algo, engine="torch", backend="inline"))
    corral.train(tiny(tmp_path / "extra", algo, engine="torch", backend="inline", extra_loss=nothing))
    np.testing.assert_allclose(
        *(learned(tmp_path / name)["parameters"] for name in ("plain", "extra")), atol=1e-6
    )


@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_the_batch_holds_real_transitions(algo, tmp_path):
    seen = []

    def record(networks, batch):
        seen.append(torch.stack([batch.observation[:, 0], batch.next_observation[:, 0], batch.continuing], 1))
        return nothing(networks, batch)

    settings = {"env": "toys:Counter", "population": 1, "backend": "inline"}
    corral.train(tiny(tmp_path, algo, {"normalise_observations": False}, extra_loss=record, **settings))
    real = torch.cat([batch for batch in seen if len(batch) != 7])  # Those are trials on made-up values.
    transitions = {tuple(row) for row in real.tolist()}
    assert {(0, 1, 1), (1, 2, 1)} < transitions
    assert {(before, continuing) for before, _, continuing in transitions} == {(0, 1), (1, 1), (2, 0)}


@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_own_code_goes_through_pbt_and_an_exact_resume(algo, tmp_path):
    settings = {**OWN_CODE, "population": 4, "pbt": True, "pbt_steps": 48, "backend": "inline"}
    corral.train(tiny(tmp_path / "unbroken", algo, **settings))
    train_until(tiny(tmp_path / "stopped", algo, **settings), 64)
    corral.resume(tmp_path / "stopped")
    assert_same_run(tmp_path / "stopped", tmp_path / "unbroken")


def test_code_with_no_import_name_reaches_workers_and_is_asked_for_only_where_needed(tmp_path):
    code = {role: lambda *arguments, own=own: own(*arguments) for role, own in OWN_CODE.items()}
    train_until(tiny(tmp_path, **code), 32)
    with pytest.raises(corral.ConfigError, match="actor="):
        corral.load(tmp_path)
    with pytest.raises(corral.ConfigError, match="critic="):
        corral.load(tmp_path, actor=Residual).value([0, 0])
    assert corral.evaluate(tmp_path, 1, actor=Residual, backend="inline").step == 32
    with pytest.raises(corral.ConfigError, match="extra_loss="):
        corral.resume(tmp_path, actor=Residual, critic=Residual)
    assert corral.resume(tmp_path, backend="inline", **code).step == 128


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ({"actor": lambda inputs, outputs: torch.nn.Linear(inputs, 9)}, r"The actor .* shape \(batch, 1\)"),
        ({"critic": lambda inputs: None}, r"critic\(inputs, outputs\)"),
        ({"actor": Branching}, "The actor cannot be stacked"),
        ({"actor": torch.nn.Linear(2, 1)}, "already built"),
        ({"extra_loss": lambda networks, batch: networks.actor(batch.observation)}, "Return one number"),
        ({"extra_loss": lambda networks, batch: batch.reward.mean()}, "does not depend on the networks"),
        ({"extra_loss": lambda networks, batch: batch.obs}, "the batch has no 'obs'"),
        ({"extra_loss": nothing, "engine": "fused"}, "need torch"),
    ],
)
def test_a_mistake_is_found_at_the_start(code, message, tmp_path):
    with pytest.raises(corral.ConfigError, match=message):
        corral.train(tiny(tmp_path / "run", backend="inline", **code))
    assert not (tmp_path / "run").exists()
