"""In training, a failure never improves a score or wins a selection."""

import json

import gymnasium
import numpy as np
import pytest
from info_envs import Fails

import corral

pytestmark = pytest.mark.filterwarnings("ignore::corral.CorralWarning")


def train(out, *members, env=Fails, **settings):
    quick = {"backend": "inline", "threads": 1, "ppo": {"fragment_steps": 16, "hidden": (4,), "epochs": 1}}
    settings = {"num_envs": 2, "steps": 64, "max_restarts": 1000, **quick, **settings}
    return corral.train(
        corral.Config(env=env, population=len(members), member_env_kwargs=members, out=out, **settings)
    )


@pytest.mark.parametrize("fault", ["nan", "crash"])
@pytest.mark.parametrize("ranking", [{}, {"rank_by": "spent", "rank_order": "lowest"}])
def test_a_member_whose_bad_episodes_fail_is_not_the_best(fault, ranking, tmp_path):
    run = train(tmp_path, {"cost": 1, "share": 0.4, "fault": fault}, {"cost": 5}, **ranking)
    whole, failed = run.metrics["episodes"][0], run.metrics["failed_episodes"][0]
    assert run.metrics["failed_episodes"][1] == 0 < failed
    assert run.returns == pytest.approx([(-2 * whole - 10 * failed) / (whole + failed), -10])
    assert abs(run.scores[0]) == pytest.approx(-run.returns[0])
    assert run.best_member == 1


def test_a_crash_is_laid_on_its_own_env_where_the_policy_acts_beside_the_learner(tmp_path, monkeypatch):
    from corral.collection import fragment_sources

    monkeypatch.setattr(fragment_sources, "ActorSource", fragment_sources.HostSource)
    monkeypatch.setattr(fragment_sources, "_ACTOR", fragment_sources.HOST)
    run = train(tmp_path, {"cost": 5}, {"cost": 1, "share": 0.4, "fault": "crash"})
    assert run.metrics["failed_episodes"][0] == 0 < run.metrics["failed_episodes"][1]
    assert run.best_member == 0


def test_pbt_replaces_it_by_the_sound_one(tmp_path):
    train(tmp_path, {"cost": 1, "share": 0.4}, {"cost": 5}, pbt=True, pbt_steps=64, steps=96)
    events = map(json.loads, (tmp_path / "events.jsonl").read_text().splitlines())
    assert [(one["member"], one["donor"]) for one in events if "donor" in one] == [(0, 1)]


def test_a_rare_crash_costs_a_good_member_little(tmp_path):
    run = train(tmp_path, {"cost": 5}, {"cost": 1, "share": 0.04, "fault": "crash"})
    assert run.metrics["failed_episodes"][1] in (1, 2)
    assert -2.6 < run.returns[1] < -2
    assert run.best_member == 1


def test_a_member_with_no_whole_episode_has_no_score(tmp_path):
    run = train(tmp_path, {"cost": 1, "share": 1}, {"cost": 5})
    np.testing.assert_array_equal(run.returns, [np.nan, -10])
    assert run.best_member == 1


def batch(num_envs, **kwargs):
    return gymnasium.vector.SyncVectorEnv([lambda: Fails(**kwargs)] * num_envs)


@pytest.mark.parametrize("loop", ["main", "worker"])
def test_a_batched_simulators_crash_is_one_failure_and_not_one_for_each_row(loop, tmp_path):
    settings = {"num_envs": 8, "steps": 256, "backend": "inline", "ppo": {"fragment_steps": 4}, "loop": loop}
    kwargs = {"cost": 1, "share": 0.06, "fault": "crash"}
    run = corral.train(corral.Config(env=batch, env_kwargs=kwargs, out=tmp_path, **settings))
    assert run.metrics["failed_episodes"].tolist() == [run.restarts] != [0]
    assert run.returns == (-2,)


@pytest.mark.parametrize("loop", ["main", "worker"])
def test_a_batched_simulators_nans_are_failures(loop, tmp_path):
    settings = {"num_envs": 4, "steps": 64, "backend": "inline", "ppo": {"fragment_steps": 16}, "loop": loop}
    run = corral.train(
        corral.Config(env=batch, env_kwargs={"cost": 1, "share": 0.2}, out=tmp_path, **settings)
    )
    assert run.metrics["failed_episodes"].tolist() == run.metrics["non_finite"].tolist() != [0]
    assert run.returns == (-2,)
