"""Demonstrations beside replay: what batches hold, what is learned, and what a resume needs."""

import shutil
import sys

import numpy as np
import pytest
import torch
from demonstration_envs import Lock, Stairs
from goal_envs import LineToTheGoal
from insides import bare_trainer
from minari_files import played, write_dataset, write_episodes
from needs import need_module
from senses import FindTheSquare
from short_runs import started, throwaway, updates

import corral
from corral.data.tensors import to_numpy
from corral.policy.normaliser import VALUE_LIMIT, reward_scale
from corral.reporting.comparison import Entry, grouped
from corral.runs.folder import RunFolder

pytestmark = pytest.mark.filterwarnings("error::corral.CorralWarning", "ignore:.*inside its warm-up")
PLAIN = {"hidden": (4,), "batch": 200, "warm_up_steps": 10**6, "gamma": 0.5, "normalise_observations": False}


@pytest.fixture(autouse=True)
def minari():
    need_module("minari", "h5py")


def upstairs(folder, action=(3,), **options):
    """Two episodes of steps that the run's own env never takes."""
    env = Stairs(**{"first": 100, **options})
    return write_dataset(folder / "upstairs-v0", env, lambda _: action, 2)


def config(dataset, algo="sac", own=(), **chosen):
    chosen = {"env": Stairs, "backend": "inline", "threads": 1, algo: PLAIN | dict(own), **chosen}
    return corral.Config(algo=algo, demonstrations=dataset, **chosen)


def batches_after(settings, fragments=1):
    """Each table [P, B, ...] of one batch, and the learner's state."""
    with bare_trainer(settings) as trainer:
        for _ in range(fragments):
            trainer.learn(trainer.collect())
        batches = trainer.learner.experience.sample(range(1))
    return {name: to_numpy(table)[:, 0] for name, table in batches.items()}, trainer.learner.state


def rows(batch, names=("features", "actions", "outcomes", "next_features")):
    return np.concatenate([batch[name] for name in names], axis=-1)


def distinct(table):
    return set(map(tuple, table.tolist()))


@pytest.mark.parametrize(
    "place",
    [{"engine": "fused"}, {"engine": "torch"}, pytest.param({"device": "cuda:0"}, marks=pytest.mark.gpu)],
)
def test_a_share_of_every_members_batch_is_demonstrated_long_after_replay_has_wrapped(place, tmp_path):
    own = {"replay_steps": 10, "fragment_steps": 4, "return_steps": 2}
    settings = config(upstairs(tmp_path), own=own, demonstration_share=0.25, population=2, **place)
    for table in rows(batches_after(settings, fragments=8)[0]):
        assert (table[:, 0] >= 100).sum() == 50
        assert distinct(table[table[:, 0] >= 100]) == {
            (100, 0.5, 101 + 102 / 2, 0.5, 1, 102),
            (101, 0.5, 102 + 103 / 2, 0.5, 1, 103),
            (102, 0.5, 103, 1, 1, 103),
        }


def test_hindsight_gives_them_the_goals_of_their_own_episodes_as_each_members_env_judges(tmp_path):
    env = LineToTheGoal(length=2)
    env.position = 400
    dataset = write_dataset(tmp_path / "line-v0", env, lambda _: [0], 2)
    chosen = {"hindsight": True, "hindsight_share": 1, "env": LineToTheGoal, "num_envs": 2}
    batch, _ = batches_after(config(dataset, population=2, member_env_kwargs=[{}, {"wage": 3}], **chosen))
    for table, wage in zip(rows(batch, ("features", "outcomes")), (1, 3), strict=True):
        assert distinct(table[100:] - [500, 500, 0, 0, 0]) == {
            (start + step, start + goal, wage * (step + 1 - goal), step + 1 != goal, 1)
            for start in (0, 100)
            for step, goal in ((0, 1), (0, 2), (1, 2))
        }
    with pytest.raises(
        corral.ConfigError, match="It pays 502 for a step for which the env's compute_reward gives 1004"
    ):
        updates(config(dataset, env_kwargs={"wage": 2}, **chosen))


def test_no_step_gets_a_goal_that_would_have_ended_its_episode_before(tmp_path):
    positions, goals = np.float32([[0], [1], [1], [2]]), np.float32([[-1]] * 4)
    episode = {"observations": {"achieved_goal": positions, "desired_goal": goals}, "rewards": [2, 2, 3]}
    episode |= {
        "actions": np.float32([[-1], [0], [1]]),
        "terminations": [False] * 3,
        "truncations": [True] * 3,
    }
    dataset = write_episodes(tmp_path / "pause-v0", LineToTheGoal(), [episode])
    batch, _ = batches_after(config(dataset, env=LineToTheGoal, hindsight=True, hindsight_share=1))
    actions_and_goals = distinct(rows(batch, ("actions", "features"))[0, 100:, ::2])
    assert actions_and_goals == {(-1, 1), (-1, 2), (0, -1), (0, 2), (1, 2)}


def test_sacs_defaults_for_them_give_way_to_a_preset(tmp_path):
    chosen = {
        "env": Stairs,
        "algo": "sac",
        "backend": "inline",
        "demonstrations": upstairs(tmp_path),
        "steps": 1,
    }
    assert [started(corral.Config(preset=one, **chosen)).sac.tau for one in (None, "fast")] == [0.02, 0.01]


@pytest.mark.parametrize(("had", "has"), [(True, True), (True, False), (False, True)])
def test_init_keeps_sacs_layers_whichever_run_has_them(had, has, tmp_path):
    dataset, seen = upstairs(tmp_path), np.float32([1])
    first = corral.train(config(dataset if had else None, steps=1, out=tmp_path / "first")).folder
    with throwaway(config(dataset if has else None, steps=1, init=first)) as training:
        assert training.config.sac.normalise_layers == had
        assert training.policy()(seen) == corral.load(first)(seen)


def test_priorities_stay_with_a_members_own_steps(tmp_path):
    dataset = upstairs(tmp_path, action=7, discrete=True)
    own = {"prioritised": True, "warm_up_steps": 0, "updates_per_step": 0.1}
    batch, _ = batches_after(config(dataset, "dqn", own, env_kwargs={"discrete": True}), fragments=3)
    assert len(np.unique(batch["weight"][0, :100])) > 1
    assert distinct(np.c_[batch["weight"][0, 100:], batch["actions"][0, 100:]]) == {(1, 2)}


def test_statistics_count_them_as_half_and_keep_the_last_digits_of_a_float64(tmp_path):
    dataset = upstairs(tmp_path, first=1e9 + 10, dtype="f8")
    chosen = {"env_kwargs": {"first": 1e9, "dtype": "f8"}, "population": 2}
    batch, state = batches_after(config(dataset, own={"normalise_observations": None}, **chosen), fragments=4)
    np.testing.assert_allclose(state["observation.mean"], 1e9 + 6, rtol=0, atol=0.2)
    for member, shown in enumerate(batch["features"][:, 100:]):
        mean, deviation = state["observation.mean"][member], state["observation.variance"][member] ** 0.5
        np.testing.assert_allclose(np.unique(shown), (1e9 + np.arange(10, 13) - mean) / deviation, rtol=1e-3)


def test_reward_scales_allow_for_rewards_that_only_they_have(tmp_path):
    dataset = upstairs(tmp_path, ending="terminated")
    _, state = batches_after(config(dataset, own={"normalise_rewards": True}, env_kwargs={"wage": 0}))
    assert VALUE_LIMIT / 2 < reward_scale(state)[0] * (101 + 102 / 2 + 103 / 4) <= VALUE_LIMIT
    dataset = upstairs(tmp_path / "discrete", action=5, discrete=True)
    batch, _ = batches_after(
        config(dataset, "dqn", {"return_steps": 1}, env_kwargs={"wage": 0, "discrete": True})
    )
    np.testing.assert_allclose(batch["outcomes"][0, 100:, 0], 1, atol=0.02)


class Reading(corral.TD3):
    """Logs how far the infos and raw observations of a batch are from what its rewards imply."""

    def loss(self, batch):
        from_info, from_observation = batch.info["twice"] / 2, batch.raw_observation[..., 0] + 1
        error = torch.abs(from_info - batch.reward) + torch.abs(from_observation - batch.reward)
        self.log(error=error, demonstrated=(from_info > 100).float())
        return super().loss(batch)


def test_an_algorithm_of_ones_own_gets_their_infos_and_raw_observations(tmp_path):
    own = PLAIN | {"warm_up_steps": 0, "updates_per_step": 0.1, "return_steps": 1}
    chosen = {"env": Stairs, "backend": "inline", "threads": 1, "algo": Reading, "algo_settings": own}
    (run,) = updates(corral.Config(demonstrations=upstairs(tmp_path), **chosen))
    assert run.metrics["error"] == 0
    assert run.metrics["demonstrated"] == pytest.approx(0.5, abs=0.02)
    bare = write_episodes(
        tmp_path / "bare-v0", Stairs(), [played(Stairs(), lambda _: [0], 0) | {"infos": {}}]
    )
    with pytest.raises(corral.ConfigError, match="no number for each step under 'twice'"):
        started(corral.Config(demonstrations=bare, **chosen))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_a_worker_that_learns_draws_from_them_too(device, tmp_path):
    from batched_goal_envs import Lines

    spaces = type("Spaces", (), {"observation_space": Lines.single_observation_space})
    spaces.action_space = Lines.single_action_space
    goals = {"achieved_goal": np.float32([[5], [6], [7]]), "desired_goal": np.float32([[7]] * 3)}
    steps = {"actions": np.float32([[0], [0]]), "rewards": [-1, 0], "terminations": [False, True]}
    episode = {"observations": goals, "truncations": [False, False], **steps}
    chosen = {
        "env": Lines,
        "env_kwargs": {"device": device},
        "device": device,
        "loop": "worker",
        "num_envs": 2,
    }
    own = {"warm_up_steps": 0, "updates_per_step": 0.1, "normalise_observations": True}
    settings = config(
        write_episodes(tmp_path / "lines-v0", spaces, [episode]), own=own, hindsight=True, **chosen
    )
    with bare_trainer(settings) as trainer:
        metrics = [trainer.learn(trainer.collect()) for _ in range(3)]
    assert np.isfinite(metrics[-1]["critic_loss"]).all()
    assert trainer.learner.state["observation.mean"][0, 0] == pytest.approx((1 + 5.5) / 2, abs=0.2)


def test_dqn_opens_a_lock_that_it_was_shown_once(tmp_path):
    dataset = write_dataset(tmp_path / "lock-v0", Lock(), Lock.CODE.__getitem__, 1)
    own = {"hidden": (32,), "batch": 32, "warm_up_steps": 100}
    for name, given in (("alone", None), ("shown", dataset)):
        chosen = {"backend": "inline", "threads": 1, "steps": 3000, "out": tmp_path / name}
        corral.train(corral.Config(env=Lock, algo="dqn", dqn=own, demonstrations=given, **chosen))
    assert [corral.evaluate(tmp_path / name, 1).mean_return for name in ("alone", "shown")] == [0, 1]


def test_a_resume_is_exact_follows_a_move_and_notices_other_episodes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    upstairs(tmp_path)
    own = {"warm_up_steps": 0, "batch": 16, "normalise_observations": True}
    chosen = {"steps": 256, "log_steps": 1, "population": 2, "pbt": True, "pbt_steps": 64, "own": own}
    corral.train(config("upstairs-v0", out="unbroken", **chosen))
    with corral.Training(config("upstairs-v0", out="stopped", **chosen)) as training:
        for run in training:
            if run.step >= 96:
                training.stop()

    monkeypatch.chdir("stopped")
    shutil.move(tmp_path / "upstairs-v0", tmp_path / "moved")
    with pytest.raises(corral.ConfigError, match="resume with demonstrations set to where it is now"):
        corral.resume(".")
    upstairs(tmp_path, action=[2])
    with pytest.raises(corral.ConfigError, match="no longer holds the episodes"):
        corral.resume(".")
    corral.resume(".", demonstrations="../moved")
    states = [
        RunFolder.open(tmp_path / name).snapshots.open("last").groups for name in ("stopped", "unbroken")
    ]
    np.testing.assert_equal(*(groups["learner"] for groups in states))

    shutil.rmtree(tmp_path / "moved")
    monkeypatch.setitem(sys.modules, "minari", None)
    assert corral.evaluate(".", 1).mean_return == 6
    assert corral.load(".")(np.float32([0])).shape == (1,)
    with pytest.raises(corral.ConfigError, match="needs Minari"):
        started(config(tmp_path / "upstairs-v0"))


@pytest.mark.parametrize("side", [36, 200])
def test_pictures_reach_the_encoder_as_the_envs_own_do(side, tmp_path):
    env = FindTheSquare(side=side)
    dataset = write_dataset(tmp_path / "squares-v0", env, lambda _: env.answer, 1, jpeg_encoding=False)
    batch, _ = batches_after(config(dataset, "dqn", env=FindTheSquare, env_kwargs={"side": side}))
    own, shown = np.split(batch["raw.0"][0], 2)
    assert (own == shown[0]).all(axis=(1, 2, 3)).any()


def test_runs_with_and_without_them_are_not_seeds_of_one_experiment(tmp_path):
    for seed, dataset in enumerate((None, upstairs(tmp_path))):
        corral.train(config(dataset, "td3", seed=seed, steps=1, out=tmp_path / str(seed)))
    runs = [Entry(RunFolder.open(tmp_path / name), name) for name in "01"]
    assert [list(group.differences) for group in grouped(runs)] == [["demonstrations"]] * 2


@pytest.mark.parametrize(
    ("chosen", "words"),
    [
        ({"algo": "ppo"}, "need an algorithm with replay"),
        ({"demonstrations": None, "demonstration_share": 0.1}, "demonstration_share is for"),
        (
            {"search": {"shaping.effort": {"low": 0, "high": 1}}, "rank_by": "twice"},
            "cannot follow reward weights",
        ),
    ],
)
def test_what_they_cannot_go_with_is_refused(chosen, words):
    with pytest.raises(corral.ConfigError, match=words):
        corral.Config(**{"env": Stairs, "algo": "sac", "demonstrations": "some-v0", **chosen})
