"""`corral record`: Minari opens what it writes, and finds the env's own episodes there."""

import numpy as np
import pytest
from demonstration_envs import Medley, Stairs
from mask_envs import Menu
from minari_files import played
from needs import need_module
from senses import Recall
from short_runs import updates

import corral
from corral.cli import main

pytestmark = pytest.mark.filterwarnings("ignore::corral.CorralWarning")


@pytest.fixture
def minari(tmp_path, monkeypatch):
    need_module("minari", "h5py")
    import minari

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "root"))
    return minari


def train(env, **chosen):
    usual = {"steps": 1, "num_envs": 2, "backend": "inline", "threads": 1, "ppo": {"fragment_steps": 16}}
    corral.train(corral.Config(env=env, out="run", **usual | chosen))


def record(*words, status=0):
    assert main(["record", "run", "--backend", "inline", *map(str, words)]) == status


def test_the_episodes_are_what_the_env_gives_for_the_policys_actions(minari):
    train(Medley, population=2)
    record("--episodes", 5, "--member", 1, "--out", "root/some/medley-v0")
    assert list(minari.list_local_datasets()) == ["some/medley-v0"]
    dataset, policy = minari.load_dataset("some/medley-v0"), corral.load("run", member=1)
    assert (dataset.total_episodes, dataset.total_steps) == (5, 15)
    assert (dataset.observation_space, dataset.action_space) == (
        Medley().observation_space,
        Medley.action_space,
    )
    for episode in dataset:
        truth = played(Medley(), policy, int(episode.observations["seed"][0, 0]))
        for name in ("observations", "terminations", "truncations"):
            np.testing.assert_equal(getattr(episode, name), truth[name])
        np.testing.assert_equal(episode.actions["keys"], truth["actions"]["keys"])
        np.testing.assert_allclose(episode.actions["aim"], truth["actions"]["aim"], atol=1e-5)
    returns = corral.evaluate("run", 5, member=1).returns
    assert sorted(episode.rewards.sum() for episode in dataset) == pytest.approx(sorted(returns))


def test_sampled_episodes_with_memory_are_those_of_an_evaluation(minari):
    train(Recall, memory="gru", memory_size=4)
    record("--episodes", 12, "--sample", "--out", "my demos")
    dataset, scored = minari.MinariDataset("my demos/data"), corral.evaluate("run", 12, deterministic=False)
    assert dataset.spec.dataset_id == "my_demos-v0"
    found = sorted((len(episode), episode.rewards.sum()) for episode in dataset)
    assert found == sorted(zip(scored.lengths, scored.returns, strict=True))


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_batched_simulators_masks_and_final_observations_are_kept(mode, minari):
    settings = {"env_kwargs": {"mode": mode}, "num_envs": 3, "action_mask": True}
    train("mask_envs:Menus", **settings)
    record("--episodes", 6, "--sample", "--out", "menus")
    episodes = list(minari.MinariDataset("menus/data"))
    ends = sorted((len(one), one.terminations.sum(), one.truncations.sum()) for one in episodes)
    assert ends == sorted([(3, 1, 0), (4, 0, 1), (5, 1, 0)] * 2)
    for episode in episodes:
        np.testing.assert_equal(episode.infos["action_mask"][:-1], episode.observations[:-1])
        assert episode.observations[-1].any() != episode.terminations[-1]
    chosen = {
        "algo": "dqn",
        "dqn": {"warm_up_steps": 0, "hidden": (4,)},
        "demonstrations": "menus",
        "threads": 1,
    }
    (run,) = updates(corral.Config(env="mask_envs:Menus", backend="inline", **settings, **chosen))
    assert np.isfinite(run.metrics["loss"]).all()


def test_an_episode_that_a_crash_cut_is_played_again_whole(minari):
    train(Menu, action_mask=True)
    record("--episodes", 4, "--out", "whole")
    record(
        "--episodes",
        4,
        "--out",
        "crashed",
        "--env-kwargs",
        "marker=failed",
        "--backend",
        "process",
        "--workers",
        1,
    )
    whole, crashed = (
        sorted(one.observations.tolist() for one in minari.MinariDataset(f"{name}/data"))
        for name in ("whole", "crashed")
    )
    assert whole == crashed


def test_nothing_is_replaced_or_left_half_written(minari, tmp_path, capsys):
    train(Stairs)
    record("--out", "run", status=2)
    record("--out", "root/no-version", status=2)
    record("--out", "spoilt", "--env-kwargs", "wage=nan", status=1)
    assert [file.name for file in tmp_path.iterdir()] == ["run"]
    errors = capsys.readouterr().err
    assert "never replaces" in errors
    assert "does not take 'no-version'" in errors
