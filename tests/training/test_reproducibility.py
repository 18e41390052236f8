"""A seed fixes the result, and members share nothing."""

import dataclasses
import json

import numpy as np
import pytest
import safetensors.numpy
from insides import bare_trainer
from toys import Counter

import corral

SMALL = {
    "ppo": {"steps": 600, "num_envs": 5, "ppo": {"fragment_steps": 40, "epochs": 2}},
    "sac": {
        "algo": "sac",
        "steps": 300,
        "num_envs": 2,
        "sac": {"hidden": (80, 80), "batch": 130, "warm_up_steps": 100},
    },
}


def final_parameters(folder, **settings):
    run = corral.train(
        corral.Config(**{"env": "Pendulum-v1", "max_episode_steps": 30, "out": folder, **settings})
    )
    state = safetensors.numpy.load_file(run.folder / "snapshots" / f"step-{run.step}" / "state.safetensors")
    return state["learner/parameters"]


@pytest.mark.parametrize(
    ("env", "algo"), [("CartPole-v1", "ppo"), ("Pendulum-v1", "ppo"), ("Pendulum-v1", "sac")]
)
@pytest.mark.parametrize("population", [1, 2])
def test_workers_and_threads_do_not_change_the_weights(env, algo, population, tmp_path):
    same = {"env": env, "engine": "fused", "population": population, **SMALL[algo]}
    expected = final_parameters(tmp_path / "inline", backend="inline", threads=4, **same)
    for count in (1, 2, 3):
        found = final_parameters(tmp_path / str(count), workers=count, threads=count, **same)
        assert found.tobytes() == expected.tobytes()
    assert (
        final_parameters(tmp_path / "other", backend="inline", seed=1, **same).tobytes() != expected.tobytes()
    )


@pytest.mark.parametrize("algo", SMALL)
def test_the_torch_engine_repeats_itself(algo, tmp_path):
    first, second = (
        final_parameters(
            tmp_path / name, engine="torch", device="cpu", backend="inline", threads=1, **SMALL[algo]
        )
        for name in "ab"
    )
    assert first.tobytes() == second.tobytes()


@pytest.mark.parametrize("engine", ["fused", "torch"])
@pytest.mark.parametrize("algo", SMALL)
def test_a_member_learns_as_it_would_alone_even_beside_one_that_diverges(algo, engine, tmp_path):
    settings = {"engine": engine, "device": "cpu", "backend": "inline", "threads": 1, **SMALL[algo]}
    alone = final_parameters(tmp_path / "alone", **settings)
    differences = (
        {"learning_rate": (3e-4, 1e30, 1e-2), "epochs": (2, 5, 1)}
        if algo == "ppo"
        else {"critic_learning_rate": (1e-3, 1e30, 1e-2)}
    )
    with pytest.warns(corral.CorralWarning, match="Member 1 diverged"):
        together = final_parameters(
            tmp_path / "all", population=3, **{**settings, algo: settings[algo] | differences}
        )
    np.testing.assert_allclose(together[0], alone[0], rtol=0, atol=0 if engine == "fused" else 1e-4)
    assert np.isfinite(together).all(axis=1).tolist() == [True, False, True]
    events = [json.loads(line) for line in (tmp_path / "all/events.jsonl").read_text().splitlines()]
    assert [event["member"] for event in events if event["event"] == "diverged"] == [1]
    assert corral.load(tmp_path / "all").member != 1
    with pytest.raises(corral.SnapshotError, match="diverged"):
        corral.load(tmp_path / "all", member=1)


def test_a_run_in_which_every_member_diverges_fails(tmp_path):
    with pytest.raises(corral.CorralError, match="Lower the learning rate"):
        final_parameters(tmp_path, backend="inline", steps=5000, ppo={"learning_rate": 1e30})


def test_no_two_runs_members_or_evaluations_share_an_episode_seed(tmp_path):
    seeds = []

    class Noting(Counter):
        def reset(self, *, seed=None, options=None):
            seeds.append(seed)
            return super().reset(seed=seed)

    for seed in (0, 1):
        settings = {
            "env": Noting,
            "backend": "inline",
            "population": 2,
            "num_envs": 8,
            "ppo": {"fragment_steps": 9},
        }
        final_parameters(tmp_path / str(seed), seed=seed, steps=1, **settings)
        corral.evaluate(tmp_path / str(seed), 8, env=Noting)
    assert len(seeds) == len(set(seeds)) == 2 * (16 * 4 + 8 * 2)


def test_warm_up_fills_replay_the_same_way_in_process_and_on_workers():
    config = corral.Config(env="Pendulum-v1", algo="sac", num_envs=4, steps=4000, sac={"hidden": (4,)})
    tables = []
    for changes in ({"backend": "inline"}, {"workers": 2}):
        with bare_trainer(dataclasses.replace(config, **changes)) as trainer:
            while trainer.step < 4000:
                assert trainer.learn(trainer.collect()) == {}
            tables.append(trainer.learner.replay.tables)
    np.testing.assert_equal(*tables)
    counts = np.histogram(tables[0]["actions"][tables[0]["outcomes"][:, 2] == 1], bins=4, range=(-1, 1))[0]
    np.testing.assert_allclose(counts, 1000, rtol=0.1)
