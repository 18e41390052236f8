"""Hindsight on batched simulators, in both loops."""

import gymnasium
import numpy as np
import pytest
from batched_goal_envs import Bits, Lines, Restless, Silent
from goal_envs import LineToTheGoal
from insides import bare_trainer

import corral
from corral.data.tensors import to_numpy

pytestmark = pytest.mark.filterwarnings("ignore:.*inside its warm-up")
MODES = ["SameStep", "NextStep", "Disabled"]
SITES = [("main", None), ("worker", "cpu"), pytest.param("worker", "cuda:0", marks=pytest.mark.gpu)]
BY_HAND = {  # Position, goal, reward, continuing.
    *[(0, 1, 0, 0), (0, 2, -1, 1), (0, 3, -1, 1)],
    *[(1, 2, 0, 0), (1, 3, -1, 1)],
    (2, 3, 0, 0),
}


def config(env=Lines, warm_up_steps=10**6, **chosen):
    sac = {"hidden": (8,), "batch": 200, "fragment_steps": 8, "normalise_observations": False}
    sac |= {"warm_up_steps": warm_up_steps, "updates_per_step": 0.1}
    usual = {"backend": "inline", "num_envs": 3, "hindsight": True, "hindsight_share": 1.0, "threads": 1}
    return corral.Config(env=env, algo="sac", sac=sac, **usual | chosen)


def relabelled(settings):
    with bare_trainer(settings) as trainer:
        for _ in range(2):
            trainer.learn(trainer.collect())
        batch = trainer.learner.experience.sample(range(1))
    table = np.concatenate([to_numpy(batch[name]) for name in ("features", "outcomes")], axis=-1)
    return {tuple(row) for *row, valid in table.reshape(-1, 5).tolist() if valid}


@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize("mode", MODES)
def test_relabelled_steps_are_those_worked_by_hand(mode, device):
    assert relabelled(config(env_kwargs={"mode": mode, "device": device}, loop="main")) == BY_HAND


def test_a_goal_function_cannot_move_the_live_goals():
    assert relabelled(config(Restless)) == BY_HAND


def test_a_vector_of_single_envs_is_judged_by_their_functions():
    def vector(num_envs):
        return gymnasium.vector.SyncVectorEnv([LineToTheGoal] * num_envs)

    found = relabelled(config(vector))
    assert {row for row in found if row[1] <= 3} == BY_HAND - {(0, 3, -1, 1)} | {
        (0, 3, -2, 1)
    }  # By distance.


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_the_worker_learns_what_the_main_loop_does(device):
    def learned(loop, device):
        chosen = {"env_kwargs": {"device": device}, "loop": loop, "population": 2}
        with bare_trainer(config(warm_up_steps=10, **chosen)) as trainer:
            first = trainer.learner.state["parameters"].copy()
            for _ in range(3):
                trainer.learn(trainer.collect())
        return trainer.learner.read_state()["parameters"] - first

    in_worker = learned("worker", device)
    assert abs(in_worker).max() > 1e-3
    np.testing.assert_allclose(in_worker, learned("main", "cpu"), atol=1e-4)


@pytest.mark.parametrize(("loop", "device"), SITES)
@pytest.mark.parametrize("mode", MODES)
def test_a_reward_that_only_a_success_gets_wrong_stops_the_run(mode, loop, device):
    settings = config(env_kwargs={"mode": mode, "device": device, "bonus": 5.0}, loop=loop, steps=100)
    with pytest.raises(corral.ConfigError, match="earned 5, but compute_reward gives 0"):
        corral.train(settings)


@pytest.mark.parametrize(("loop", "device"), SITES[:2])
def test_the_lack_of_compute_terminated_reaches_the_user(loop, device):
    with pytest.warns(corral.CorralWarning, match="has no compute_terminated"):
        corral.train(config(Silent, env_kwargs={"device": device}, loop=loop, steps=100))


def test_dqn_learns_to_flip_bits_in_the_worker():
    dqn = {"hidden": (128,), "learning_rate": 3e-3, "updates_per_step": 0.03}
    chosen = {"backend": "inline", "loop": "worker", "num_envs": 32, "steps": 50_000}
    run = corral.train(corral.Config(env=Bits, algo="dqn", dqn=dqn, hindsight=True, **chosen))
    assert run.returns[0] > -6  # The best is about -4, and chance gets -9.9.
