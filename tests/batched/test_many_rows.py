"""What a batched simulator changes in a run: defaults, logs, scores, ages and the order of its rows."""

import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
from batch_toys import Counting, LosingItsLevel
from insides import bare_trainer
from tensor_toys import Aiming, Grouped

import corral

loops = pytest.mark.parametrize("loop", ["worker", "main"])
SMALL = {"fragment_steps": 8, "hidden": (8,), "epochs": 1}
TASK = {
    "origin": "rsl_rl",
    "ppo": {"fragment_steps": 24, "minibatches": 4, "hidden": [8, 4], "gamma": 0.97, "activation": "selu"},
    "actor_groups": ["b"],
    "critic_groups": ["a", "b"],
    "action_clip": 2.0,
}


def resolved(env=Aiming, **chosen):
    with bare_trainer(corral.Config(env=env, backend="inline", **chosen)) as trainer:
        return trainer.config, trainer.learner


def test_thousands_of_rows_get_32_gradient_steps_and_few_keep_the_usual_defaults():
    assert resolved(num_envs=4096)[1].gradient_steps() == 32
    assert (
        resolved(num_envs=16)[0].ppo
        == resolved("Pendulum-v1", num_envs=64)[0].ppo
        == corral.Config(env="x", ppo={"learning_rate_schedule": "guarded", "horizon_growth": 2}).ppo
    )
    sac = resolved(num_envs=4096, algo="sac", steps=10_000)[0].sac
    assert (sac.batch, sac.fragment_steps) == (8192, 8)


def test_what_the_user_chooses_wins_over_its_rival_among_the_defaults():
    ppo = resolved(num_envs=64, ppo={"minibatch": 128, "learning_rate": 1e-4})[0].ppo
    assert (ppo.minibatch, ppo.minibatches, ppo.learning_rate_schedule, ppo.epochs) == (
        128,
        None,
        "linear",
        4,
    )


def test_a_tasks_own_configuration_is_followed_said_and_kept(tmp_path):
    chosen = {
        "env_kwargs": {"task": TASK},
        "num_envs": 2,
        "steps": 48,
        "backend": "inline",
        "ppo": {"gamma": 0.9},
    }
    run = corral.train(corral.Config(env=Grouped, out=tmp_path / "run", **chosen))
    stored = tomllib.loads((run.folder / "config.toml").read_text())
    assert [stored["ppo"][name] for name in ("fragment_steps", "hidden", "gamma")] == [24, [8, 4], 0.9]
    assert stored["read_as"] == {"a": "privileged", "c": "ignored"}
    assert "rsl_rl configuration, ppo.fragment_steps=24" in run.assumed["defaults"]
    assert "Corral has no activation=selu" in run.assumed["defaults"]
    assert "c is ignored" in run.assumed["observations"]
    assert corral.load(run.folder)({"b": [0.5]}).shape == (1,)

    chosen["task_defaults"] = False
    assert resolved(Grouped, **{key: one for key, one in chosen.items() if key != "backend"})[0].read_as == {}


def test_pbt_searches_around_a_tasks_settings_and_its_first_member_starts_from_them():
    config, _ = resolved(Grouped, env_kwargs={"task": TASK}, num_envs=2, population=4, pbt=True)
    assert config.ppo.gamma[0] == 0.97 and len(set(config.ppo.gamma)) == 4


def test_a_tasks_memory_gets_sequences_that_fit():
    task = TASK | {"memory": "lstm", "memory_size": 4}
    config, _ = resolved(Grouped, env_kwargs={"task": task}, num_envs=3)
    assert (config.memory, config.ppo.sequence_steps, config.ppo.minibatches) == ("lstm", 24, 3)


@pytest.mark.parametrize(("options", "bound"), [({}, 3), ({"task": TASK}, 2)])
def test_sac_gets_bounds_for_open_actions(options, bound):
    _, learner = resolved(Grouped, env_kwargs=options, algo="sac", steps=100)
    assert (learner.actions.low.tolist(), learner.actions.high.tolist()) == ([-bound], [bound])


@pytest.mark.parametrize(
    ("chosen", "words"),
    [({"ppo": {"minibatch": 16}, "steps": 10**8}, "8,192 gradient steps"), ({}, "only 31 updates")],
)
def test_settings_that_do_not_suit_many_rows_are_pointed_out(chosen, words, tmp_path):
    config = corral.Config(env=Aiming, num_envs=2048, backend="inline", out=tmp_path / "run", **chosen)
    with pytest.warns(corral.CorralWarning, match=words), corral.Training(config):
        pass


def last_metrics(tmp_path, **chosen):
    chosen = {"env": Aiming, "backend": "inline", "ppo": SMALL, "out": tmp_path / "run", **chosen}
    return corral.train(corral.Config(**chosen)).metrics


@loops
def test_the_simulators_log_becomes_metrics(loop, tmp_path):
    metrics = last_metrics(tmp_path, loop=loop, num_envs=2, steps=16, rank_by="Loss/all")
    assert metrics["info/steps"].tolist() == [6]  # Episodes ended at the steps 4 and 8.
    assert metrics["info/Loss/all"] == pytest.approx(metrics["info/miss"])


@loops
def test_ranking_members_by_a_number_that_they_all_share_is_refused(loop, tmp_path):
    with pytest.raises(corral.ConfigError, match="cannot tell members apart"):
        last_metrics(tmp_path, loop=loop, population=2, num_envs=2, steps=16, rank_by="Loss/all")


@loops
@pytest.mark.parametrize(
    ("metadata", "mean_rows"), [({}, [1.5, 5.5]), ({"interleave_members": True}, [3, 4])]
)
def test_rows_are_interleaved_only_for_a_simulator_that_asks(metadata, mean_rows, loop, tmp_path):
    metrics = last_metrics(
        tmp_path, env_kwargs={"metadata": metadata}, loop=loop, population=2, num_envs=4, steps=32
    )
    assert metrics["info/row"].tolist() == mean_rows


@loops
def test_first_episodes_start_at_random_ages_and_are_not_scored(loop):
    options = {"has_ages": True, "length": 8}
    with bare_trainer(
        corral.Config(env=Aiming, env_kwargs=options, num_envs=60, loop=loop, backend="inline", ppo=SMALL)
    ) as trainer:
        scores = trainer.population.scores
        trainer.learn(fragment := trainer.collect())
        assert fragment.ended.any(axis=1).all() and scores.state["episodes"].tolist() == [0]
        trainer.learn(trainer.collect())
    assert scores.state["episodes"].tolist() == [60]
    assert scores.means().keys() == {
        "return",
        "length",
        "info/miss",
        "info/size",
        "info/row",
        "info/steps",
        "info/Loss/all",
    }
    assert scores.means()["length"].tolist() == [8]


def test_a_score_covers_every_row_and_a_round_all_its_episodes():
    chosen = {"num_envs": 50, "backend": "inline", "ppo": SMALL, "rank_by": "steps"}
    with bare_trainer(corral.Config(env=Aiming, **chosen)) as trainer:
        scores = trainer.population.scores
        for fragment in range(3):
            if fragment == 1:
                scores.begin_round()
            trainer.learn(trainer.collect())
    assert scores.means()["info/row"].tolist() == [24.5]
    ends = np.repeat([12, 16, 20, 24], 50)
    mean, error = scores.of_round()
    assert (mean[0], error[0]) == pytest.approx((ends.mean(), ends.std(ddof=1) / np.sqrt(200)))


def test_a_fresh_copy_is_not_scored_on_its_failures_alone():
    """Row 0 ends every 2 steps, and the others last longer. Scored at once, the copy would have only those 2s."""
    options = {"length": 2, "spread": 40}
    own = SMALL | {"fragment_steps": 4}
    chosen = {"num_envs": 40, "backend": "inline", "ppo": own}
    with bare_trainer(corral.Config(env=Counting, env_kwargs=options, **chosen)) as trainer:
        scores = trainer.population.scores
        trainer.learn(trainer.collect())
        scores.forget_member(0)
        lengths = []
        for _ in range(12):
            trainer.learn(trainer.collect())
            lengths.append(scores.means()["length"][0])
    assert np.isnan(lengths[:8]).all() and lengths[-1] > 5


@loops
@pytest.mark.parametrize("follows_task", [True, False])
def test_actions_are_clipped_as_the_task_asks(loop, follows_task, tmp_path):
    options = {"task": {"origin": "own", "action_clip": 0.01}, "length": 1}
    metrics = last_metrics(
        tmp_path, env_kwargs=options, loop=loop, task_defaults=follows_task, num_envs=64, steps=64
    )
    assert (metrics["info/size"][0] < 0.011) == follows_task


@pytest.mark.filterwarnings("ignore::corral.CorralWarning")
def test_a_stored_run_resumes_in_the_worker_and_with_its_curriculum(tmp_path):
    fixtures = Path(__file__).parents[1] / "fixtures"
    older, newer = (shutil.copytree(fixtures / f"format-{n}/batched", tmp_path / str(n)) for n in (1, 2))
    assert "worker" in corral.resume(older, steps=96, backend="inline", trust=True).assumed["loop"]
    with corral.Training.resume(newer, steps=96, backend="inline", trust=True) as training:
        assert training.run.assumed["loop"] == "in the simulator's worker"
        assert training.call("get_training_state")[0] == 16


@pytest.mark.filterwarnings("ignore::corral.CorralWarning")
def test_a_run_resumes_when_a_worker_crashed_before_it_told_of_its_curriculum(tmp_path):
    failure = {"marker": str(tmp_path / "failed")}
    sizes = {"num_envs": 3, "workers": 2, "steps": 24, "ppo": SMALL}
    run = corral.train(corral.Config(env=LosingItsLevel, env_kwargs=failure, out=tmp_path / "run", **sizes))
    assert run.restarts == 1
    with corral.Training.resume(run.folder, steps=48) as training:
        assert set(training.call("get_training_state")) == {8}


def test_mistakes_in_a_tasks_defaults_are_named(tmp_path):
    task = {"ppo": {"fragment_steps": 8}, "memory": "gru", "actor_groups": ["aa"], "critic_group": ["b"]}
    own = {"env": Grouped, "env_kwargs": {"task": task}, "steps": 1, "backend": "inline"}
    with pytest.raises(corral.ConfigError, match="to read aa, but the observation's groups are a, b, c"):
        corral.train(corral.Config(**own, out=tmp_path / "refused"))
    run = corral.train(corral.Config(**own, read_as={"b": "privileged"}, out=tmp_path / "run"))
    assert "Corral has no critic_group" in run.assumed["defaults"]


def test_small_weights_are_a_hundredth_of_torchs_in_the_last_layer():
    own = {"hidden": (400,), "initial_weights": "small"}
    with bare_trainer(corral.Config(env=Aiming, backend="inline", ppo=own)) as trainer:
        last_layer = trainer.learner.part("actor")[0, 800:]
    assert 0.049 < 100 * abs(last_layer).max() <= 1 / 20
