"""Envs with several agents: each reward and end reaches the move that earned it, and each group its own policy."""

from dataclasses import replace
from itertools import accumulate
from pathlib import Path

import numpy as np
import pytest
from game_envs import Careless, Crowds, Cues, Flawed, Higher, Lives, Nim, Script
from game_moves import SCRIPT, SMALL, assert_repeats, config_for, moves_of
from insides import bare_trainer
from needs import need_module
from short_runs import started, updates

import corral

pytestmark = pytest.mark.filterwarnings("ignore:This env has no time limit")


@pytest.mark.parametrize(
    ("env", "fragment_steps"), [(Script, 1), (Script, 2), (Script, 5), (Script, 16), (Careless, 8)]
)
def test_a_move_earns_all_until_its_agents_next_turn_wherever_fragments_end(env, fragment_steps):
    ppo = SMALL | {"fragment_steps": fragment_steps}
    config = config_for(env, ppo=ppo, population=2, limit_outliers=False)
    assert_repeats(moves_of(config, 32 // fragment_steps), SCRIPT, at_least=4)


def test_a_time_limit_truncates_the_agents_that_wait_too():
    expected = {
        0: [(0, 111, 3, "truncated")],
        1: [(1, 110, 3, "truncated")],
        2: [(2, 100, 3, "truncated")],
    }
    assert_repeats(moves_of(config_for(Script, ppo=SMALL, max_episode_steps=3), 2), expected, at_least=5)


def test_agents_die_and_join_in_the_middle_of_a_game():
    expected = {
        0: [(0, 0, 1, ""), (1, 1, 2, ""), (2, 2, 3, ""), (3, 3, 4, ""), (4, 4, 5, "truncated")],
        1: [(0, 10, 1, ""), (1, 11, None, "terminated")],
        2: [(3, 23, 4, ""), (4, 24, 5, "truncated")],
    }
    config = config_for(Lives, ppo=SMALL, agent_groups={"visitors": "early,l*"})
    assert_repeats(moves_of(config, 3), expected, at_least=4)


def test_padding_counts_in_no_metric_and_a_group_without_moves_learns_nothing():
    """`late` moves only in steps 3 and 4 of each five. The first policy is uniform, over three actions."""
    ppo = SMALL | {"fragment_steps": 1, "learning_rate": 1e-5}
    with bare_trainer(config_for(Lives, ppo=ppo, agent_groups={"late": "late"})) as trainer:
        late = trainer.learner.learners[0]
        for step in range(7):
            before = {name: array.copy() for name, array in late.read_state().items()}
            metrics = trainer.learn(trainer.collect())
            assert metrics["entropy/agents"] == pytest.approx(np.log(3), rel=0.01)
            if step in (3, 4):
                assert metrics["entropy/late"] == pytest.approx(np.log(3), rel=0.01)
            else:
                assert np.isnan(metrics["entropy/late"])
                np.testing.assert_equal(late.read_state(), before)


@pytest.mark.parametrize("fragment_steps", [1, 7])
def test_padding_does_not_count_in_the_scale_of_rewards(fragment_steps):
    ppo = SMALL | {"fragment_steps": fragment_steps, "gamma": 0.5}
    with bare_trainer(config_for(Script, ppo=ppo, limit_outliers=False)) as trainer:
        for _ in range(7 // fragment_steps):
            trainer.learn(trainer.collect())
        state = trainer.learner.state
    paid = [[move[1] for move in moves] for moves in SCRIPT.values()]
    returns = [total for own in paid for total in accumulate(own, lambda total, new: total / 2 + new)]
    assert state["return.count"] == 2 * len(returns)
    assert state["return.variance"] == pytest.approx(np.var(returns))


def test_padding_does_not_make_ordinary_rewards_look_huge():
    class Rich(Lives):
        def step(self, actions):
            observations, rewards, *rest = super().step(actions)
            return observations, dict.fromkeys(rewards, 1e5), *rest

    with bare_trainer(config_for(Rich, ppo=SMALL | {"fragment_steps": 2})) as trainer:
        trainer.learn(trainer.collect())
        assert not trainer.learner.learners[0].outliers.reward.any()


@pytest.mark.parametrize("mode", ["SameStep", "NextStep"])
def test_a_batched_simulator_declares_its_agents(mode):
    config = config_for(Crowds, ppo=SMALL, env_kwargs={"mode": mode}, agent_groups={"red": "red_*"})
    rows = [[move._replace(reward=move.reward % 100) for move in row] for row in moves_of(config, 2)]
    expected = {
        seat: [(0, 10 * seat, 1, ""), (1, 10 * seat + 1, 2, ""), (2, 10 * seat + 2, 3, "truncated")]
        for seat in range(3)
    }
    assert_repeats(rows, expected, at_least=4)


def test_a_batched_simulators_agents_get_their_own_actions(tmp_path):
    ppo = {"fragment_steps": 12, "learning_rate": 0.01, "gamma": 0.5}
    config = config_for(Crowds, ppo=ppo, num_envs=16, steps=4000, agent_groups={"red": "red_*"}, out=tmp_path)
    info = corral.evaluate(corral.train(config).folder, 2).info
    assert info == {"return/red": 333, "return/blue": 333}


@pytest.mark.parametrize("python", [False, True], ids=["actor", "python38"])
def test_a_crash_cuts_the_whole_game_and_invents_no_move(tmp_path, python, request, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[1])
    where = {"python": request.getfixturevalue("old_python")} if python else {}
    settings = {"backend": "process", "num_envs": 1, "limit_outliers": False, **where}
    config = config_for(
        "game_envs:Script", ppo=SMALL, env_kwargs={"crashes_once": str(tmp_path / "x")}, **settings
    )
    with pytest.warns(corral.CorralWarning, match="replaced"):
        first, second, third = moves_of(config, 3)
    assert [move.time for move in first[:4]] == [0, 3, 0, 3]  # The move at 4 is lost.
    assert_repeats([first[2:], second, third], SCRIPT, at_least=2)  # So is b's at 1, which was still waiting.


@pytest.mark.parametrize("chosen", [{}, {"central_critic": True, "algo": "appo"}], ids=["ppo", "appo-state"])
def test_groups_with_different_spaces_each_learn_their_own_policy(tmp_path, chosen):
    settings = {chosen.get("algo", "ppo"): {"fragment_steps": 16, "learning_rate": 0.01, "gamma": 0.1}}
    run = corral.train(config_for(Cues, num_envs=8, steps=2500, out=tmp_path, **settings, **chosen))
    assert {"info/return/seer", "info/return/walker", "entropy/seer", "entropy/walker"} <= run.metrics.keys()
    info = corral.evaluate(tmp_path, 8).info
    assert info["return/seer"] == info["steps"] == 5
    assert info["return/walker"] > 4
    assert list(corral.load(tmp_path, agent="seer")(np.eye(3))) == [0, 1, 2]
    assert corral.load(tmp_path, agent="walker_1")([1.0])[0] > 0.7
    with pytest.raises(corral.ConfigError, match=r"has 2 policies.*seer, walker, walker_0"):
        corral.load(tmp_path)


def test_the_critic_reads_the_state_and_an_export_does_without_it(tmp_path):
    import torch

    from corral.cli import main

    corral.train(config_for(Cues, ppo=SMALL, central_critic=True, steps=16, out=tmp_path / "run"))
    policy = corral.load(tmp_path / "run", agent="walker")
    values = [policy.value({"observation": [0.0], "critic": state}) for state in np.eye(3)]
    assert len(set(values)) == 3
    main(["export", str(tmp_path / "run"), "--agent", "walker", "--out", str(tmp_path / "walker.pt")])
    exported = torch.jit.load(tmp_path / "walker.pt")
    assert exported(torch.ones(1, 1)).item() == pytest.approx(policy([1.0])[0], abs=1e-6)


def test_the_agents_infos_are_averaged_and_can_be_summed_up(tmp_path):
    run = corral.train(config_for(Cues, ppo=SMALL, steps=16, info_metrics=["steps:sum"], out=tmp_path))
    assert run.metrics["info/steps"] == 1 + 2 + 3 + 4 + 5


def test_one_group_may_see_pictures_and_all_may_remember(tmp_path):
    settings = {"memory": "gru", "memory_size": 4, "ppo": SMALL | {"sequence_steps": 4}, "steps": 32}
    run = corral.train(config_for(Cues, env_kwargs={"pictures": True}, out=tmp_path, **settings))
    assert [corral.load(tmp_path, agent=name).spec.encoder for name in ("seer", "walker")] == ["cnn", "flat"]
    assert run.metrics["approximate_kl/seer"] < 1e-9  # Its one gradient step saw what acting saw.


def test_memory_passes_over_the_turns_of_others_and_the_ends_of_fragments():
    ppo = {"hidden": (8,), "epochs": 1, "fragment_steps": 4, "sequence_steps": 2, "learning_rate": 0}
    config = config_for(Script, memory="lstm", memory_size=4, ppo=ppo | {"normalise_observations": False})
    with bare_trainer(config) as trainer:
        trainer.learner.change_members({0: {"parameters": trainer.learner.state["parameters"][0] * 20}})
        assert max(trainer.learn(trainer.collect())["approximate_kl"] for _ in range(6)) < 1e-9


@pytest.mark.parametrize("mask_in", ["observation", "info"])
def test_masks_are_used_without_asking(mask_in):
    with bare_trainer(config_for(Nim, env_kwargs={"mask_in": mask_in}, ppo=SMALL, max_restarts=0)) as trainer:
        assert trainer.learner.policy.masked
        assert all(trainer.learn(trainer.collect())["entropy"] > 0 for _ in range(4))


def test_one_group_may_have_masks_in_its_infos_and_another_none():
    chosen = {"env_kwargs": {"flaw": "mask"}, "agent_groups": {"masked": "player_1"}, "max_restarts": 0}
    with bare_trainer(config_for(Flawed, ppo=SMALL, **chosen)) as trainer:
        assert [spec.masked for spec in trainer.learner.policy.groups] == [True, False]
        assert trainer.learn(trainer.collect())["entropy/masked"] == 0


@pytest.mark.parametrize(
    ("flaw", "message"), [("late mask", "none after the first reset"), ("silence", "still in env.agents")]
)
def test_a_game_that_would_be_misread_is_refused(flaw, message, tmp_path):
    with pytest.raises(corral.ConfigError, match=message):
        corral.train(config_for(Flawed, env_kwargs={"flaw": flaw}, ppo=SMALL, steps=16, out=tmp_path))


@pytest.mark.parametrize(
    ("flaw", "outcome"),
    [
        ("fractions", lambda: pytest.raises(corral.ConfigError, match=r"gave 0\.5")),
        ("jackpot", lambda: pytest.warns(corral.CorralWarning, match=r"reward of 1e\+09")),
    ],
)
def test_a_later_groups_faults_are_found_too(flaw, outcome, tmp_path):
    chosen = {"env_kwargs": {"flaw": flaw}, "agent_groups": {"first": "player_0"}, "num_envs": 8}
    with outcome():
        corral.train(config_for(Flawed, ppo=SMALL, steps=64, out=tmp_path, **chosen))


@pytest.mark.parametrize(
    ("env", "chosen", "words"),
    [
        (Higher, {"population": 2, "pbt": True}, "was 0. So PBT has nothing to select by"),
        (Higher, {"population": 2}, "best member is an arbitrary one"),
        (Higher, {"self_play": True, "eval_steps": 64, "best_by": "eval_return_mean"}, "So best_by"),
        (Higher, {"self_play": True, "population": 2}, None),
        (Cues, {"population": 2}, None),
        (Lives, {"population": 2}, None),  # Its games all end alike.
    ],
)
def test_choosing_by_a_mean_return_that_cannot_change_gets_a_warning(env, chosen, words, tmp_path, recwarn):
    corral.train(config_for(env, ppo=SMALL, num_envs=8, steps=128, out=tmp_path, **chosen))
    found = [words in str(one.message) for one in recwarn if "lost what others won" in str(one.message)]
    assert found == ([True] if words else [])


def test_agents_with_bounded_actions_get_the_defaults_for_those():
    need_module("mpe2")
    config = config_for("mpe2.simple_reference_v3:parallel_env", env_kwargs={"continuous_actions": True})
    ppo = started(config).ppo
    assert (ppo.initial_deviation, ppo.learning_rate_schedule) == (0.35, "guarded")


@pytest.mark.parametrize(
    ("env", "chosen", "message"),
    [
        (Lives, {"algo": "sac"}, "several agents, which only training with algo ppo or appo takes"),
        (Lives, {"algo": "a3c", "self_play": True}, "A3C cannot train. Set algo to ppo or appo"),
        ("CartPole-v1", {"self_play": True}, "has a single agent"),
        (Lives, {"central_critic": True}, r"state\(\), which this env does not have"),
        (Lives, {"action_mask": True}, "no agent has discrete actions and a mask"),
        (Lives, {"agent_groups": {"a": "stedy"}}, "'stedy', which is no agent of this env. It has: steady"),
        (Lives, {"agent_groups": {"a": "*", "b": "late"}}, "late into two groups"),
        (Cues, {"agent_groups": {"all": "*"}}, "seer and walker_0, whose spaces differ"),
        (Crowds, {"loop": "worker"}, "several agents in an env"),
        (Lives, {"past_selves": 3}, "no effect without self_play"),
        (Lives, {"self_play": True, "rank_by": "wins"}, "ranks members by their rating"),
        (Lives, {"self_play": True, "pbt": True, "workspace": "shared"}, "no common rating"),
    ],
)
def test_what_cannot_work_is_refused(env, chosen, message):
    with pytest.raises(corral.ConfigError, match=message):
        started(config_for(env, **chosen))


@pytest.mark.parametrize("env", [Lives, Crowds])
def test_a_vector_env_names_what_does_take_a_game(env):
    with pytest.raises(corral.ConfigError, match="several agents, which only training with algo ppo or appo"):
        corral.make_vec(env, 2, backend="inline")


@pytest.mark.parametrize(
    ("env", "agents"),
    [
        ("mpe2.simple_tag_v4:parallel_env", "adversary plays adversary_0, adversary_1, adversary_2"),
        ("pettingzoo.classic.tictactoe_v3:env", "player plays player_1, player_2"),
        ("pettingzoo.sisl.pursuit_v6:env", "pursuer plays pursuer_0, pursuer_1 and 6 more"),
    ],
)
def test_pettingzoos_own_games_train(env, agents, tmp_path):
    need_module("pettingzoo", "mpe2")
    settings = {"ppo": SMALL, "steps": 24, "num_envs": 1, "max_episode_steps": 12, "encoder": "flat"}
    run = corral.train(config_for(env, out=tmp_path, **settings))
    assert agents in run.assumed["agents"]
    assert run.metrics["episodes"] >= 2
    assert all(np.isfinite(values).all() for name, values in run.metrics.items() if "loss" in name)


def test_a_failing_game_is_played_again_from_its_incident(tmp_path):
    kwargs = {"crashes_once": str(tmp_path / "crashed")}
    config = config_for("game_envs:Script", backend="process", num_envs=1, env_kwargs=kwargs, max_restarts=0)
    with pytest.raises(corral.SimulatorError) as stop:
        updates(replace(config, agent_groups={"last": "c"}))
    (tmp_path / "crashed").unlink()
    assert corral.replay(stop.value.incident).summary == stop.value.incident.summary


def test_a_new_learning_rate_restarts_every_groups_adapted_one():
    ppo = SMALL | {"learning_rate_schedule": "adaptive", "epochs": 2}
    with bare_trainer(config_for(Cues, ppo=ppo, population=2)) as trainer:
        learner = trainer.learner
        copy = {name: array[0] for name, array in learner.heritable_state().items()}
        learner.change_members({1: copy | {"setting.learning_rate": 0.25}})
        assert [own.state["adapted_rate"][1] for own in learner.learners] == [0.25, 0.25]
