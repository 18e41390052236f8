"""Envs that draw from the process-wide generators follow the user's seed."""

import random

import numpy as np
import psutil
import pytest
from faulty_envs import Gambler
from listening import heard, trainer_for

import corral


def seen(seed, **settings):
    with trainer_for(Gambler, 150, seed=seed, num_envs=2, **settings) as trainer:
        return trainer.collect().observations[0][0].copy()


@pytest.mark.parametrize("where", [{"backend": "process", "workers": 2}, {}], ids=["workers", "inline"])
def test_a_seed_repeats_a_run_and_no_two_envs_draw_alike(where):
    first = seen(3, **where)
    assert np.array_equal(first, seen(3, **where))
    assert not np.isin(first[0, :, :3], first[1, :, :3]).any()
    assert not np.isin(first[..., :3], seen(4)[..., :3]).any()


def test_what_an_env_draws_when_built_and_first_reset_does_not_depend_on_the_workers():
    assert np.array_equal(seen(3)[:, 0], seen(3, backend="process", workers=2)[:, 0])


def test_inline_envs_leave_the_users_streams_alone():
    def draw():
        return random.random(), np.random.normal()

    def start():
        random.seed(1)
        np.random.seed(1)
        draw()

    start()
    expected = draw()
    with corral.make_vec(Gambler, 2, backend="inline") as envs:
        start()
        envs.reset(seed=0)
        for _ in range(150):
            envs.step([0, 0])
        assert draw() == expected


def test_torch_is_seeded_even_if_the_env_imports_it_later():
    with corral.make_vec(Gambler, 1, env_kwargs={"with_torch": True}) as envs:
        first, again, other = (envs.reset(seed=seed)[0][0, 1:] for seed in (5, 5, 6))
    assert (first == again).all()
    assert (first != other).all()


def test_a_replacement_builds_the_same_env_and_plays_new_episodes():
    with heard(), trainer_for(Gambler, num_envs=1, backend="process") as trainer:
        before = trainer.collect().observations[0][0, 0].copy()
        psutil.Process(trainer.source.pool.pids[0]).kill()
        after = trainer.collect().observations[0][0, 0, 1:]
        assert trainer.source.pool.restarts == 1
        assert (after[:, 0] == before[0, 0]).all()
        assert not np.isin(after[:, 1:3], before).any()
