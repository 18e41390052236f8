"""PBT in one run: what a copy moves, what it leaves, and what can be made of it afterwards."""

import json
import tomllib

import numpy as np
import pytest
from insides import bare_trainer
from pbt_envs import PPO, check_batched_rounds, events, stopped

import corral
from corral.pbt.selector import Selector
from corral.runs.folder import RunFolder

pytestmark = pytest.mark.filterwarnings("ignore:This env has no time limit")

RATES = {"learning_rate": {"low": 1e-6, "high": 3e-2, "scale": "log"}}
SMALL_SAC = {"hidden": [16], "batch": 16, "warm_up_steps": 32}
SHAPED = {"search": {"shaping.bonus": {"low": 0, "high": 1}}, "rank_by": "objective"}


def newest(folder):
    return RunFolder.open(folder).snapshots.open()


def rows(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def advance(trainer, steps):
    while trainer.step < steps:
        trainer.learn(trainer.collect())


def test_a_copy_moves_weights_optimiser_and_normalisers_but_not_scores_or_counters():
    own = {**PPO["ppo"], "learning_rate": [1e-6, 1e-2], "epochs": [2, 3]}
    search = {**RATES, "epochs": {"low": 1, "high": 9}}
    config = corral.Config(
        **PPO | {"env": "toys:HitTheMark", "ppo": own}, population=2, pbt=True, pbt_steps=1280, search=search
    )
    told = []
    with bare_trainer(config) as trainer:
        advance(trainer, 1280)
        before = {name: array.copy() for name, array in trainer.learner.read_state().items()}
        Selector(
            trainer.population, trainer.rollouts, lambda kind, step, **details: told.append((kind, details))
        ).act()
        state = trainer.learner.read_state()
        for name in ("parameters", "first_moments", "second_moments", "optimiser_steps", "observation.mean"):
            assert not np.array_equal(*before[name]), name
            np.testing.assert_array_equal(state[name], before[name][[1, 1]])
        assert np.isnan(trainer.population.returns()).tolist() == [True, False]
        assert trainer.population.scores.state["steps"].tolist() == [1280, 1280]
    (kind, copy), *mutations = told
    assert (kind, copy["member"], copy["donor"]) == ("copy", 0, 1) and mutations
    for _, one in mutations:
        assert state[f"setting.{one['setting']}"].tolist() == [one["after"], one["before"]]


@pytest.mark.parametrize("engine", ["fused", "torch"])
def test_the_update_after_a_copy_uses_the_new_settings(engine):
    new = {"learning_rate": 6e-4, "clip": 0.05, "gae_lambda": 0.5, "epochs": 3}
    settings = {**PPO, "population": 2, "engine": engine, "device": "cpu", "backend": "inline"}
    with bare_trainer(corral.Config(**settings)) as trainer:
        advance(trainer, 128)
        donor = {name: array[1].copy() for name, array in trainer.learner.heritable_state().items()}
        trainer.population.replace_members({0: donor | {f"setting.{name}": one for name, one in new.items()}})
        state = {name: array.copy() for name, array in trainer.learner.read_state().items()}
        fragment = trainer.collect()
        trainer.learner.update(fragment, 2)
        results = [trainer.learner.read_state()["parameters"][0].copy()]
        for own in (new, {}):
            with bare_trainer(corral.Config(**settings | {"ppo": PPO["ppo"] | own})) as built:
                built.learner.write_state({k: v for k, v in state.items() if not k.startswith("setting.")})
                built.learner.update(fragment, 2)
                results.append(built.learner.read_state()["parameters"][0])
    np.testing.assert_allclose(results[0], results[1], atol=1e-7)
    assert np.abs(results[0] - results[2]).max() > 1e-4


def test_an_episode_that_was_running_at_a_copy_is_not_scored():
    config = corral.Config(**PPO | {"env": "toys:Counter"}, env_kwargs={"length": 20}, population=2)
    with bare_trainer(config) as trainer:
        advance(trainer, 64)
        trainer.population.replace_members({0: {}})
        advance(trainer, 128)
        assert trainer.population.scores.state["episodes"].tolist() == [0, 4]
        advance(trainer, 192)
        assert trainer.population.scores.state["episodes"].tolist() == [4, 8]


def test_a_diverged_member_is_revived_and_never_copied(tmp_path):
    own = {**PPO["ppo"], "learning_rate": [1e38, 1e-3, 1e-3, 1e-3]}
    search = {"learning_rate": {"choices": [1e-3, 2e-3, 3e-3, 4e-3, 5e-3, 6e-3, 1e38]}}
    settings = {"population": 4, "pbt": True, "pbt_steps": 512, "steps": 1024, "search": search}
    with pytest.warns(corral.CorralWarning, match="Member 0 diverged"):
        run = corral.train(corral.Config(**PPO | {"ppo": own}, **settings, out=tmp_path))
    copies = events(tmp_path, "copy")
    assert copies[0]["member"] == 0 and 0 not in [one["donor"] for one in copies]
    assert np.isfinite(run.returns).all()


@pytest.mark.filterwarnings("error::corral.CorralWarning")
@pytest.mark.parametrize(
    "own",
    [
        {"ppo": PPO["ppo"]},
        {"algo": "appo", "appo": PPO["ppo"]},
        {"algo": "sac", "sac": SMALL_SAC},
        {"algo": "sac", "sac": SMALL_SAC, "env": "pbt_envs:Shaped", **SHAPED},
    ],
    ids=["ppo", "appo", "sac", "shaped"],
)
def test_pbt_resumes_exactly(own, tmp_path):
    settings = {"env": "toys:HitTheMark", "max_episode_steps": 9, "num_envs": 4, "population": 4, **own}
    settings |= {
        "pbt": True,
        "pbt_steps": 256,
        "pbt_fraction": 0.5,
        "steps": 2560,
        "log_steps": 64,
        "workers": 2,
    }
    corral.train(corral.Config(**settings, out=tmp_path / "unbroken"))
    copies = events(tmp_path / "unbroken", "copy")
    assert len({one["step"] for one in copies}) > 1
    for stop in (copies[0]["step"], copies[0]["step"] + 64):
        folder = tmp_path / str(stop)
        stopped(corral.Config(**settings, out=folder), stop)
        corral.resume(folder, workers=1)
        np.testing.assert_equal(*(newest(one).groups["learner"] for one in (folder, tmp_path / "unbroken")))
        for kind in ("copy", "mutation"):
            assert events(folder, kind) == events(tmp_path / "unbroken", kind)


def test_a3c_takes_part(tmp_path):
    own = {"learning_rate": [1e-6, 1e-2]}
    settings = {"population": 2, "pbt": True, "pbt_steps": 1500, "steps": 3000, "search": RATES}
    config = corral.Config(
        env=PPO["env"], algo="a3c", a3c=own, num_envs=4, workers=2, out=tmp_path, **settings
    )
    assert min(corral.train(config).returns) > 3
    assert [(one["member"], one["donor"]) for one in events(tmp_path, "copy")] == [(0, 1)]


@pytest.mark.parametrize("backend", ["process", "inline"])
def test_members_on_one_batched_simulator(backend, tmp_path):
    check_batched_rounds(tmp_path, backend=backend)


@pytest.mark.filterwarnings("ignore:(?s).*The worker is replaced")
@pytest.mark.parametrize("env", ["Shaped", "ShapedRows", "shaped_vector", "shaped_and_failing"])
def test_reward_weights_reach_each_members_envs_and_climb_the_true_objective(env, tmp_path):
    failure = {"fault": "segfault", "at": 10, "marker": str(tmp_path / "failed")} if "fail" in env else {}
    settings = {"population": 4, "pbt": True, "pbt_steps": 192, "steps": 3840, "env_kwargs": failure}
    run = corral.train(
        corral.Config(**PPO | {"env": f"pbt_envs:{env}"}, **settings, **SHAPED, out=tmp_path / "run")
    )
    assert run.restarts == bool(failure)
    first, last = rows(run.folder)[:4], rows(run.folder)[-4:]
    for row in last:
        assert row["return_mean"] == pytest.approx(3 * row["setting/shaping.bonus"], abs=1e-5)
    misses = [sorted(abs(row["setting/shaping.bonus"] - 0.3) for row in own) for own in (first, last)]
    assert misses[1][0] <= misses[0][0] and sum(misses[1]) < sum(misses[0]) / 2


def test_a_copied_sac_member_keeps_its_replay_unless_its_rewards_change():
    config = corral.Config(
        env="pbt_envs:Shaped",
        algo="sac",
        sac=SMALL_SAC | {"batch": 64},
        population=3,
        pbt=True,
        pbt_steps=128,
        **SHAPED,
    )
    with bare_trainer(config) as trainer:
        advance(trainer, 128)
        with trainer.rollouts.following_settings():
            trainer.population.replace_members(
                {0: {"setting.tau": 0.01}, 1: {"setting.shaping.bonus": 0.123}}
            )
        slots = 128 + 128 // 3  # Each episode's final observation has one too.
        assert trainer.learner.replay.start.tolist() == [[0], [slots], [0]]
        before = trainer.learner.state["parameters"].copy()
        advance(trainer, 160)
        assert (trainer.learner.state["parameters"] != before).any(axis=1).tolist() == [True, False, True]


@pytest.mark.parametrize(
    ("settings", "words"),
    [({"rank_by": "is_succes"}, "Did you mean is_success"), (SHAPED, "set_reward_shaping")],
)
def test_what_the_env_lacks_is_named(settings, words, tmp_path):
    with pytest.raises(corral.ConfigError, match=words):
        corral.train(corral.Config(**PPO, population=2, pbt=True, steps=2560, out=tmp_path, **settings))


def test_a_space_without_pbt_is_a_random_search_from_the_same_start(tmp_path):
    for pbt in (False, True):
        corral.train(
            corral.Config(**PPO, population=4, steps=2560, search=RATES, pbt=pbt, out=tmp_path / str(pbt))
        )
    searched, selected = (
        [row["setting/learning_rate"] for row in rows(tmp_path / a)] for a in ("False", "True")
    )
    assert len(set(searched)) == 4 and searched[:4] == searched[-4:] == selected[:4] != selected[-4:]
    assert not events(tmp_path / "False", "copy")


def test_the_winners_schedule_runs_through_all_its_ancestors_and_trains_one_agent(cli, tmp_path):
    (tmp_path / "pbt.toml").write_text(
        'env = "pbt_envs:Shaped"\nnum_envs = 4\nrank_by = "objective"\npbt_steps = 192\n'
        "[ppo]\nfragment_steps = 16\n"
        "[search]\nshaping.bonus = { low = -9, high = 0.3 }\nclip = { low = 0.1, high = 0.3 }\n"
    )
    cli("train", "--config", "pbt.toml", "--pbt", "--population", 4, "--steps", 3840, "--out", "run")
    cli("export", "run", "--out", "winner.toml")
    schedule = tomllib.loads((tmp_path / "winner.toml").read_text())["schedule"]

    holder, held = newest(tmp_path / "run").best_member, {}
    copies = {(one["step"], one["member"]): one["donor"] for one in events(tmp_path / "run", "copy")}
    for row in reversed(rows(tmp_path / "run")):
        if row["member"] == 3:  # The last row of a step.
            holder = copies.get((row["step"], holder), holder)
        if row["member"] == holder:
            held[row["step"]] = row["setting/shaping.bonus"], row["setting/clip"]
    assert len(schedule) == len(set(held.values())) >= 3
    for member in range(4):
        counts = [row["transitions"] for row in rows(tmp_path / "run") if row["member"] == member]
        assert counts == sorted(set(counts))

    cli("train", "--config", "winner.toml", "--log-steps", 192, "--out", "again")
    again = {
        row["step"]: (row["setting/shaping.bonus"], row["setting/clip"]) for row in rows(tmp_path / "again")
    }
    assert again.items() <= held.items() and len(again) == 20

    cli("report", "run")
    page = (tmp_path / "run/report.html").read_text()
    assert f"each of the {len(copies)} copies" in page and "shaping.bonus" in page
