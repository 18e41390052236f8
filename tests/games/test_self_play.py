"""Self-play: who meets whom, who learns from what, the ratings, and an exact resume."""

import numpy as np
import pytest
from game_envs import Hands, Higher, Nim, Script
from hypothesis import given, settings
from hypothesis import strategies as st
from insides import bare_trainer, trainer_in

import corral
from corral.learning.games import ratings
from corral.runs.folder import RunFolder

FROZEN = {"hidden": (4,), "epochs": 1, "fragment_steps": 32, "learning_rate": 0}


def config_for(env, **chosen):
    return corral.Config(env=env, **{"backend": "inline", "threads": 1, "self_play": True} | chosen)


def set_habits(trainer, *chances):
    """Give each member fixed chances of its three actions."""
    learner = trainer.learner
    for member, own in enumerate(chances):
        parameters = np.zeros(learner.parts.size, np.float32)
        parameters[learner.parts.columns("actor")][-3:] = np.log(np.array(own) + 1e-20)
        learner.change_members({member: {"parameters": parameters}})


def test_a_member_learns_from_all_its_own_moves_and_from_nobody_elses():
    """Each member always says its own number, and the first past self says any."""
    with bare_trainer(config_for(Higher, population=2, ppo=FROZEN)) as trainer:
        set_habits(trainer, (1, 0, 0), (0, 1, 0))
        (learner,) = trainer.learner.learners
        given, update = [], learner.update
        learner.update = lambda fragment, number: given.append(fragment) or update(fragment, number)
        games = trainer.collect()
        played = games.actions[0].copy()
        trainer.learn(games)
    (fragment,) = given
    for member in range(2):
        learned = fragment.extras["sample"][member][fragment.valid[member]]
        assert set(learned.ravel()) == {member}
        assert set(played[member].ravel()) == {0, 1, 2}
        assert len(learned) == pytest.approx(0.75 * played[member].size, rel=0.08)  # Half have no guest.
        by_seat = fragment.valid[member].reshape(16, 2, -1).sum(axis=(0, 2))
        assert by_seat[0] == pytest.approx(by_seat[1], rel=0.15)


def test_ratings_recover_a_known_order_and_harder_opponents_are_met_more_often():
    habits = [(0.2, 0.3, 0.5), (0.7, 0.2, 0.1), (0.05, 0.15, 0.8), (0.4, 0.35, 0.25)]
    with bare_trainer(config_for(Higher, population=4, ppo=FROZEN)) as trainer:
        set_habits(trainer, *habits)
        for _ in range(4):
            games = trainer.collect()
            guests = np.bincount(games.extras["lineup"][0, ..., 0].astype(int).ravel())
            trainer.learn(games)
        standings = trainer.population.standings()
        assert trainer.population.best_member() == 2
    assert list(np.argsort(standings)) == [1, 3, 0, 2]
    assert standings[1] < 0 < standings[0]  # The untrained policy's is 0.
    assert guests[1 + 2] > 2 * guests[1 + 1] > guests[1 + 0] == 0


@settings(max_examples=20)
@given(st.lists(st.floats(-600, 600), min_size=1, max_size=5))
def test_the_fit_finds_the_ratings_that_gave_the_points(true):
    true, settled = np.array(true), np.array([0.0, 200])
    games = 1e6 * (1 - np.eye(len(true), len(true) + 2))
    points = games / (1 + 10 ** ((np.concatenate([true, settled]) - true[:, None]) / 400))
    found, errors = ratings.fitted(np.zeros(len(true)), settled, points, games)
    assert found == pytest.approx(true, abs=0.1)
    assert (errors < 2).all()


def test_nothing_but_wins_gives_a_finite_rating():
    found, _ = ratings.fitted(np.zeros(1), np.zeros(1), np.array([[0, 500.0]]), np.array([[0, 500.0]]))
    assert 500 < found[0] < 1200


def test_rock_paper_scissors_stays_near_uniform(tmp_path):
    corral.train(config_for(Hands, steps=8000, ppo={"fragment_steps": 32}, out=tmp_path))
    assert corral.load(tmp_path).distribution(np.ones(2)).probs.numpy() == pytest.approx(1 / 3, abs=0.1)


def test_pbt_selects_by_rating_and_a_copy_takes_it_along(tmp_path):
    settings = {
        "population": 4,
        "pbt": True,
        "pbt_steps": 1024,
        "steps": 1536,
        "ppo": FROZEN,
        "out": tmp_path,
    }
    with corral.Training(config_for(Higher, **settings)) as training:
        trainer = trainer_in(training)
        set_habits(trainer, (0, 1, 0), (1, 0, 0), (0, 0, 1), (0, 1, 0))
        before, after = (run.scores for run in training)
        assert training.config.search["entropy_weight"]["low"] >= 0.05
    assert np.isnan(before[1])  # It has just been replaced.
    assert after[1] == pytest.approx(after[2], abs=100)
    assert corral.load(tmp_path, member=1)(np.ones(2)) == 2


def test_a_crash_is_neither_a_win_nor_a_loss(tmp_path):
    """With five sticks a game has at least two moves, and the crash ends each env's first game."""
    kwargs = {"sticks": 5, "crashes_once": str(tmp_path / "crashed")}
    ppo = FROZEN | {"fragment_steps": 2}
    config = config_for("game_envs:Nim", backend="process", workers=1, env_kwargs=kwargs, ppo=ppo)
    with pytest.warns(corral.CorralWarning, match="replaced"), bare_trainer(config) as trainer:
        games = trainer.collect()
        assert games.ended[..., 1].all() and games.extras["lineup"][..., 0].any()
        assert np.isnan(trainer.learn(games)["rating"])
        assert not trainer.learner.state["league.games"].any()


@pytest.mark.parametrize("algo", ["ppo", "appo"])
def test_a_resumed_league_goes_on_bit_for_bit(algo, tmp_path):
    own = {"hidden": (8,), "epochs": 1, "fragment_steps": 5}
    chosen = {"algo": algo, algo: own, "num_envs": 4, "population": 4, "past_selves": 2, "steps": 700}
    chosen |= {"pbt": True, "pbt_steps": 160, "log_steps": 20, "env_kwargs": {"sticks": 9}}
    corral.train(config_for(Nim, out=tmp_path / "whole", **chosen))
    with corral.Training(config_for(Nim, out=tmp_path / "halves", **chosen)) as training:
        next(run for run in training if run.step == 420)
    corral.resume(tmp_path / "halves", backend="process", workers=2)
    whole, halves = (RunFolder.open(tmp_path / name).snapshots.open() for name in ("whole", "halves"))
    assert whole.groups["learner"]["league.origins"][:, 1].max() == 600
    for name, array in whole.groups["learner"].items():
        np.testing.assert_array_equal(array, halves.groups["learner"][name], name)


@pytest.mark.filterwarnings("ignore:.*returns grew over")
@pytest.mark.parametrize("engine", ["auto", "torch"])
def test_a_league_of_groups_with_memory_resumes(engine, tmp_path):
    ppo = {"hidden": (4,), "epochs": 1, "fragment_steps": 4, "sequence_steps": 2}
    chosen = {"agent_groups": {"first": "a"}, "memory": "gru", "memory_size": 2, "ppo": ppo, "num_envs": 2}
    chosen |= {"population": 2, "pbt": True, "pbt_steps": 32, "steps": 96, "log_steps": 8, "eval_steps": 96}
    chosen["engine"] = engine
    whole = corral.train(config_for(Script, out=tmp_path / "whole", **chosen))
    with corral.Training(config_for(Script, out=tmp_path / "halves", **chosen)) as training:
        next(run for run in training if run.step == 40)
    halves = corral.resume(tmp_path / "halves")
    assert (whole.metrics["eval_return_mean"] == (2 * 1_111_111 + 1111) / 3).all()
    for name in ("value_loss/first", "value_loss/agents", "rating"):
        np.testing.assert_array_equal(whole.metrics[name], halves.metrics[name])


def test_a_run_that_starts_from_another_has_that_as_its_first_past_self(tmp_path):
    settings = {"ppo": FROZEN, "num_envs": 1, "steps": 1}
    corral.train(config_for(Higher, seed=1, out=tmp_path / "first", **settings))
    corral.train(config_for(Higher, init=tmp_path / "first", out=tmp_path / "second", **settings))
    first, second = (RunFolder.open(tmp_path / name).snapshots.open().groups for name in ("first", "second"))
    assert (second["learner"]["league.frozen.parameters"][0] == first["weights"]["parameters"][0]).all()
