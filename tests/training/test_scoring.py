"""Evaluation samples when asked, weighs tasks equally, and is never flattered by a failure."""

import csv
import functools
import io
import itertools
import json

import gymnasium
import numpy as np
import pytest

import corral
from corral.cli import main

pytestmark = pytest.mark.filterwarnings("ignore::corral.CorralWarning")

TINY = {"backend": "inline", "threads": 1, "num_envs": 2, "steps": 16}
TINY |= {"ppo": {"fragment_steps": 8, "hidden": (4,), "learning_rate": 0}}


class Toll(gymnasium.Env):
    """Four steps that each pay `wage`, and `bonus` for action 1. Some episodes, by their luck, are hard.

    Those pay 10 less for each step, and their third step has the `flaw`.
    """

    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, wage=-1.0, bonus=0.0, hard_share=0.0, flaw=None):
        self.wage, self.bonus, self.hard_share, self.flaw = wage, bonus, hard_share, flaw

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age, self.is_hard = 0, self.np_random.random() < self.hard_share
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.age += 1
        reward = self.wage + self.bonus * action - 10 * self.is_hard
        if self.is_hard and self.age == 3 and self.flaw:
            if self.flaw == "crash":
                raise RuntimeError("no convergence")
            return np.zeros(1, np.float32), np.nan, self.flaw == "last nan", False, {"arrived": True}
        info = {"arrived": True, "fuel": 2.0} if self.age == 4 else {}
        return np.zeros(1, np.float32), reward, self.age == 4, False, info


ENV = f"{__name__}:Toll"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("toll")
    return corral.train(corral.Config(env=ENV, population=3, out=folder, **TINY)).folder


@pytest.fixture
def command(capsys):
    def run(*words):
        assert main([*map(str, words)]) == 0
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("flaw", ["nan", "last nan", "crash"])
def test_a_failed_episode_counts_as_the_worst_and_spares_its_neighbours(run, flaw):
    sound = corral.evaluate(run, env_kwargs={"hard_share": 0.4})
    is_hard = tuple(earned == -44 for earned in sound.returns)
    hard = sum(is_hard)
    result = corral.evaluate(run, env_kwargs={"hard_share": 0.4, "flaw": flaw})
    assert 1 < hard < 9
    assert result.failed == is_hard
    assert result.returns == tuple(-22 if failed else -4 for failed in is_hard)
    assert (result.crashed, result.non_finite) == ((hard, 0) if flaw == "crash" else (0, hard))
    assert (result.info, result.info_counts) == (
        {"arrived": (10 - hard) / 10, "fuel": 2},
        {"fuel": 10 - hard},
    )
    assert result.mean_length == 4


def test_a_crash_is_not_wiped_out_by_an_easier_episode(run):
    """This env ignores its seeds, so the episode that is played again is another."""
    resets = itertools.count()

    class HardOnce(Toll):
        def reset(self, *, seed=None, options=None):
            self.hard_share = next(resets) == 0
            return super().reset()

    result = corral.evaluate(run, 3, env=functools.partial(HardOnce, flaw="crash"), num_envs=1)
    assert (result.returns, result.crashed) == ((-22, -4, -4), 1)


def test_episodes_stay_the_same_when_crashes_follow_each_other(run):
    class AtOnce(Toll):
        def step(self, action):
            assert not self.is_hard
            return super().step(action)

    for seed in range(4):
        settings = {"seed": seed, "env_kwargs": {"hard_share": 0.4}, "max_restarts": 20}
        is_hard = tuple(earned == -44 for earned in corral.evaluate(run, **settings).returns)
        assert corral.evaluate(run, env=AtOnce, **settings).failed == is_hard


@pytest.mark.parametrize("flaw", ["nan", "crash"])
def test_a_batched_simulators_failures_count_too(run, flaw):
    def batch(num_envs):
        return gymnasium.vector.SyncVectorEnv([lambda: Toll(hard_share=0.2, flaw=flaw)] * num_envs)

    result = corral.evaluate(run, env=batch)
    assert result.returns == tuple(-22 if failed else -4 for failed in result.failed)
    assert 0 < sum(result.failed) == (result.crashed if flaw == "crash" else result.non_finite)


def test_a_member_whose_episodes_all_fail_has_no_score(run, command):
    words = ("eval", run, "--env-kwargs", "hard_share=1", "flaw=nan", "--episodes", 4)
    assert "no score, because all 4 episodes failed" in command(*words)
    result = json.loads(command(*words, "--member", "all", "--json"))["results"][0]
    assert (result["mean"], result["missing"], result["non_finite"]) == (None, 3, 12)
    lines = csv.DictReader(io.StringIO(command(*words, "--member", "all", "--csv")))
    of_returns = [line for line in lines if line["measure"] == "eval_return_mean"]
    assert [(line["value"], line["non_finite"]) for line in of_returns] == [("", "4")] * 3


@pytest.mark.parametrize(
    ("tasks", "envs", "episodes", "played"), [(3, 3, 1, 3), (3, 6, 7, 9), (4, 12, 10, 12)]
)
def test_listed_envs_weigh_equally(run, tasks, envs, episodes, played):
    listed = [functools.partial(Toll, wage=2**task) for task in range(tasks)]
    result = corral.evaluate(run, episodes, env=listed, num_envs=envs)
    assert (result.episodes, result.mean_return) == (played, pytest.approx(4 * (2**tasks - 1) / tasks))


def test_sampled_actions_follow_the_policys_chances_and_repeat(run):
    chance = corral.load(run).distribution(np.zeros(1)).probs[1].item()
    first, again = (corral.evaluate(run, 200, deterministic=False, env_kwargs={"bonus": 1}) for _ in range(2))
    assert first == again
    assert first.mean_return == pytest.approx(4 * chance - 4, abs=0.25)
    assert first.std_return == pytest.approx(2 * np.sqrt(chance * (1 - chance)), abs=0.2)


def test_eval_shows_the_sampled_score_only_where_it_clearly_differs(run, command):
    paid = ("eval", run, "--env-kwargs", "bonus=1")
    both, sampled = (json.loads(command(*paid, "--json", *more)) for more in ([], ["--sample"]))
    assert both["mean_return"] in (-4, 0) and both["sampled"]["returns"] == sampled["returns"]
    assert f"sampled ones (--sample): return {sampled['mean_return']:.2f}" in command(*paid)
    assert "eval_sampled_return_mean" in command(*paid, "--member", "all")
    assert "sampled" not in command("eval", run) + command("eval", run, "--member", "all")


def test_an_interval_has_the_luck_of_episodes_that_seeds_share(run, command, tmp_path):
    """All seeds earn the same, so the interval is Student's over the episodes."""

    def check(result, returns):
        margin = 2.262 * np.std(returns, ddof=1) / np.sqrt(10)
        assert margin > 1
        assert result["mean"]["interval"] == pytest.approx(
            np.mean(returns) + np.array([-margin, margin]), 1e-3
        )

    other = corral.train(corral.Config(env=ENV, seed=5, out=tmp_path / "other", **TINY)).folder
    for words in ([run], [run, other, "--seed", 1]):
        found = json.loads(
            command("eval", *words, "--member", "all", "--env-kwargs", "hard_share=0.5", "--json")
        )
        check(found["results"][0], found["evaluations"][0]["returns"])

    settings = {"population": 2, "eval_steps": 16, "eval_env_kwargs": {"hard_share": 0.5}}
    logged = corral.train(corral.Config(env=ENV, out=tmp_path / "logged", **settings, **TINY))
    hard = round((-4 - logged.metrics["eval_return_mean"][0]) / 4)
    command("report", logged.folder, "--out", tmp_path / "results.json")
    check(
        json.loads((tmp_path / "results.json").read_text())["results"][0], [-44] * hard + [-4] * (10 - hard)
    )


def test_the_report_counts_the_failures_of_the_last_evaluation(command, tmp_path):
    flawed = {"eval_steps": 16, "eval_episodes": 4, "eval_env_kwargs": {"hard_share": 1, "flaw": "nan"}}
    corral.train(corral.Config(env=ENV, population=2, out=tmp_path, **flawed, **TINY))
    command("report", tmp_path, "--out", tmp_path / "results.json")
    result = json.loads((tmp_path / "results.json").read_text())["results"][0]
    assert (result["measure"], result["mean"], result["non_finite"]) == ("eval_return_mean", None, 8)
    command("report", tmp_path)
    assert "8 non_finite" in (tmp_path / "report.html").read_text()
