"""Populations on one batched simulator: what reaches the learner, and that it learns."""

import json
from pathlib import Path

import numpy as np
import pytest
from batch_toys import ACTION, AGE, CONVENTIONS, ROW, Counting, Robots, Secretive, of_fixed_size
from insides import bare_trainer
from needs import need_module
from short_runs import started

import corral


def config(env=Counting, **settings):
    return corral.Config(env=env, **{"backend": "inline", "num_envs": 1, "loop": "main", **settings})


def transitions(fragment):
    """(age, next age) of the valid steps."""
    seen, final = fragment.observations[0][..., AGE], fragment.final_observations[0][..., AGE]
    pairs = np.stack([seen[..., :-1], np.where(fragment.ended, final, seen[..., 1:])], axis=-1)
    return [tuple(pair) for pair in pairs[fragment.valid].tolist()]


@pytest.mark.filterwarnings("error::corral.CorralWarning")
@pytest.mark.parametrize("tensors", [None, "cpu"])
@pytest.mark.parametrize("convention", CONVENTIONS)
def test_every_convention_gives_the_same_transitions_and_counts_no_reset(convention, tensors):
    options = {**CONVENTIONS[convention], "tensors": tensors}
    with bare_trainer(config(env_kwargs=options, ppo={"fragment_steps": 12})) as trainer:
        fragment = trainer.collect()
        episodes = 3 if convention == "next" else 4
        assert transitions(fragment) == [(0, 1), (1, 2), (2, 3)] * episodes
        trainer.learn(fragment)
        assert trainer.population.scores.state["steps"].tolist() == [3 * episodes]
        assert trainer.population.scores.means()["length"].tolist() == [3]


def test_a_memory_is_empty_at_the_first_observation_after_a_reset_step():
    with bare_trainer(config(memory="gru", ppo={"fragment_steps": 8, "sequence_steps": 8})) as trainer:
        fragment = trainer.collect()
    ages, memory = fragment.observations[0][0, 0, :-1, AGE], fragment.extras["memory"][0, 0]
    assert not memory[ages == 0].any() and memory[ages == 2].any()


@pytest.mark.parametrize(("finals", "last_age"), [(True, 3), (False, 2)])
def test_a_time_limit_bootstraps_from_the_final_observation_or_else_the_one_before(finals, last_age, recwarn):
    options = {"mode": "SameStep", "tensors": "cpu", "finals": finals}
    own = {"fragment_steps": 9, "normalise_observations": False, "normalise_rewards": False, "gamma": 0.5}
    with bare_trainer(config(env_kwargs=options, ppo={**own, "hidden": ()})) as trainer:
        trainer.learner.part("critic")[0] = [0, 10, 0, 0]  # 10 per step of age.
        for _ in range(2):
            fragment = trainer.collect()
        targets = trainer.learner.prepare(fragment).tables["samples"][0, 2::3, 2]
    np.testing.assert_allclose(targets, fragment.reward[0, 0, 2::3] + 0.5 * 10 * last_age, rtol=1e-5)
    assert len([one for one in recwarn if "final observation" in str(one.message)]) == (not finals)


def test_each_member_acts_on_its_own_rows_of_one_simulator(tmp_path):
    settings = {
        "population": 3,
        "num_envs": 2,
        "backend": "process",
        "ppo": {"fragment_steps": 6, "hidden": ()},
    }
    with bare_trainer(config(env_kwargs={"log": str(tmp_path / "log"), "length": 9}, **settings)) as trainer:
        actor = trainer.learner.part("actor")
        actor[:] = 0
        actor[:, -1] = [0.1, 0.2, 0.3]  # The bias, as a share of the action's bound.
        trainer.learner.part("log_std")[:] = -10
        fragment = trainer.collect()
    seen = fragment.observations[0]
    assert (seen[..., ROW] == np.arange(6).reshape(3, 2, 1)).all()
    for values in (seen[:, :, 1:, ACTION], fragment.reward):
        assert (np.round(values / 100) == np.reshape([1, 2, 3], (3, 1, 1))).all()
    assert [line.split()[0] for line in (tmp_path / "log").read_text().splitlines()] == ["6"]


@pytest.mark.parametrize(("fault", "backend"), [("segfault", "process"), ("garbage", "inline")])
def test_training_survives_the_simulators_failure_and_learns_nothing_from_it(fault, backend, tmp_path):
    failure = {"fails_at": 2, "fault": fault, "marker": str(tmp_path / "failed"), **CONVENTIONS["disabled"]}
    trainer = bare_trainer(config(env_kwargs=failure, backend=backend, ppo={"fragment_steps": 5}))
    with trainer, pytest.warns(corral.CorralWarning, match="SIGSEGV|not finite"):
        assert transitions(trainer.collect()) == [(0, 1), (0, 1), (1, 2), (2, 3)]


@pytest.mark.parametrize("env", ["vector/CartPole-v1", "envpool/CartPole-v1"])
def test_a_population_learns_cartpole_from_the_command_line(env, cli):
    need_module("envpool")
    own = [
        "--ppo.fragment-steps",
        "32",
        "--ppo.minibatch",
        "256",
        "--ppo.learning-rate",
        "0.002",
        "--ppo.epochs",
        "5",
    ]
    own += ["--env-kwargs", "num_threads=1"] * env.startswith(
        "envpool"
    )  # Its threads spin on a busy machine.
    cli("train", env, "--population", 2, "--num-envs", 32, "--steps", 60_000, "--out", "run", *own)
    for member in range(2):
        assert json.loads(cli("eval", "run", "--member", member, "--json").stdout)["mean_return"] > 300


def test_a_run_is_reproducible_and_resumes_with_new_episodes(tmp_path):
    results = []
    for name in "ab":
        corral.train(config("vector/CartPole-v1", num_envs=4, steps=1024, out=tmp_path / name))
        results.append(corral.evaluate(tmp_path / name, episodes=8).returns)
    assert results[0] == results[1] and len(set(results[0])) > 1
    with pytest.warns(corral.CorralWarning) as caught:
        corral.resume(tmp_path / "a", steps=2048)
    assert any("new episodes" in str(one.message) for one in caught)
    assert corral.evaluate(tmp_path / "a", episodes=2).step == 2048


@pytest.mark.parametrize("where", ["directly", "in Python 3.8"])
def test_each_of_64_robots_gets_a_policy_of_its_own(where, request, monkeypatch, tmp_path):
    monkeypatch.chdir(Path(__file__).parents[1])
    python = None if where == "directly" else request.getfixturevalue("old_python")
    own = {
        "hidden": (16,),
        "batch": 32,
        "warm_up_steps": 64,
        "actor_learning_rate": 0.01,
        "critic_learning_rate": 0.02,
    }
    settings = {"algo": "sac", "population": 64, "steps": 640, "sac": own, "out": tmp_path / "run"}
    corral.train(corral.Config(env="batch_toys:Robots", python=python, **settings))
    actions = [corral.load(tmp_path / "run", member=member)(np.ones(1))[0] for member in range(64)]
    misses = np.abs(actions - Robots(64).goals)
    assert misses.mean() < 0.06 and misses.max() < 0.3  # One policy for all would miss by 0.3 and 0.6.


def test_sac_takes_eight_updates_per_step_of_a_simulator_with_many_rows():
    own = {"hidden": (), "batch": 8, "warm_up_steps": 0, "fragment_steps": 1}
    with bare_trainer(config(algo="sac", num_envs=1024, sac=own, steps=10_000)) as trainer:
        for _ in range(5):
            trainer.learn(trainer.collect())
        assert (trainer.step, trainer.learner.read_state()["optimiser_steps"].tolist()) == (5 * 1024, [40])


LEARNERS = {
    "ppo": {"ppo": {"fragment_steps": 4, "learning_rate": 0.01, "hidden": (16,), "normalise_rewards": False}},
    "appo": {"algo": "appo", "appo": {"fragment_steps": 4, "hidden": (16,)}},
    "sac": {
        "algo": "sac",
        "sac": {"hidden": (16,), "batch": 64, "warm_up_steps": 0, "critic_learning_rate": 0.01},
    },
}
NETWORKS = {
    "mlp": {},
    "memory": {"memory": "gru", "memory_size": 4},
    "camera": {"env_kwargs": {"camera": True}},
}


@pytest.mark.parametrize(("algo", "loss"), [("ppo", "value_loss"), ("sac", "critic_loss")])
def test_the_critic_reads_the_privileged_group_and_both_engines_agree(algo, loss):
    metrics = {}
    for engine, rounds in (("fused", 60), ("torch", 1)):
        with bare_trainer(config(Secretive, num_envs=64, engine=engine, **LEARNERS[algo])) as trainer:
            metrics[engine] = [trainer.learn(trainer.collect()) for _ in range(rounds)]
    assert metrics["fused"][-1][loss] < 0.5  # Blind to the secret, it could not get under 5.
    for name, value in metrics["torch"][0].items():
        np.testing.assert_allclose(value, metrics["fused"][0][name], rtol=0.02, atol=1e-3)


def test_the_trained_policy_needs_no_privileged_group(tmp_path):
    corral.train(config(Secretive, num_envs=64, steps=20_000, out=tmp_path / "run", **LEARNERS["ppo"]))
    policy, cue = corral.load(tmp_path / "run"), np.full(5, 0.5)
    assert (
        policy({"policy": cue})
        == policy({"policy": cue, "critic": np.ones(7)})
        == pytest.approx(0.5, abs=0.15)
    )
    assert corral.evaluate(tmp_path / "run", episodes=4).mean_length == 1


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("algo", "network"),
    [("ppo", "mlp"), ("ppo", "memory"), ("appo", "camera"), ("sac", "mlp"), ("sac", "camera")],
)
def test_inline_observations_never_leave_the_simulators_device_and_give_the_same_update(
    algo, network, device
):
    import torch

    class Downloads(torch.overrides.TorchFunctionMode):
        shapes = set()

        def __torch_function__(self, function, types, arguments=(), keywords=None):
            if function.__name__ in ("numpy", "__array__"):
                self.shapes.add(arguments[0].shape)
            return function(*arguments, **(keywords or {}))

    def learn(where):
        chosen = {**NETWORKS[network], **LEARNERS[algo], "engine": "torch", "population": 2, "num_envs": 9}
        chosen["env_kwargs"] = {**chosen.get("env_kwargs", {}), "device": where}
        with bare_trainer(config(Secretive, **chosen)) as trainer, Downloads():
            for _ in range(2):
                trainer.learn(fragment := trainer.collect())
            return trainer.learner.state["parameters"], fragment

    parameters, fragment = learn(device)
    assert {str(leaf.device) for leaf in fragment.observations} == {device}
    # Networks' outputs come down, and each member's statistics [2, features]. No observation does.
    per_env = {shape[-1] for shape in Downloads.shapes if shape[:-1] not in ((), (2,))}
    assert per_env and per_env <= {0, 1, 2, 4}
    np.testing.assert_allclose(parameters, learn(None)[0], atol=2e-3)


def test_a_sampler_runs_the_users_policy_on_all_rows_at_once():
    def policy(observation, state):
        return observation[:, :1] + len(observation), {}, state

    with corral.Sampler(Counting, policy, num_envs=3, env_kwargs=CONVENTIONS["disabled"]) as sampler:
        batch = sampler.fragment()
    assert set(batch.reward.flatten().tolist()) == {3, 4, 5}


def test_unused_rows_and_a3c_are_pointed_out():
    with pytest.warns(corral.CorralWarning, match="8 envs, of which only 2"):
        started(config(of_fixed_size, num_envs=2))
    for env in ("isaaclab/Anything", of_fixed_size):
        with pytest.raises(corral.ConfigError, match="Set algo to ppo"):
            started(corral.Config(env=env, algo="a3c", num_envs=1))
