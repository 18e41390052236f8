"""The pure rules of PBT, and the spaces that are refused."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import corral
from corral.config.search import contains
from corral.pbt import space
from corral.pbt.rules import Standings, select

SPACE = corral.Config(
    env="CartPole-v1",
    search={
        "learning_rate": {"low": 1e-5, "high": 1e-2, "scale": "log"},
        "gamma": {"low": 0.9, "high": 0.9999, "scale": "one-minus-log"},
        "clip": {"low": 0.1, "high": 0.3},
        "epochs": {"low": 1, "high": 30},
        "value_weight": {"choices": [0.25, 0.5, 1]},
    },
).search


def chosen(scores, errors=0.0, diverged=False, outdated=False, fraction=0.25, seed=0):
    scores = np.array(scores, float)
    others = {"errors": errors, "diverged": diverged, "outdated": outdated}
    standings = Standings(scores=scores, **{k: np.broadcast_to(v, scores.shape) for k, v in others.items()})
    return select(standings, fraction, np.random.default_rng(seed))


members = st.lists(
    st.tuples(st.integers(-1000, 1000) | st.just(math.nan), st.integers(0, 50), st.booleans(), st.booleans()),
    min_size=1,
    max_size=24,
)


@given(members, st.floats(0.01, 0.5), st.integers(0, 99))
def test_a_donor_is_sound_is_clearly_better_and_stays(members, fraction, seed):
    scores, errors, diverged, outdated = map(np.array, zip(*members, strict=True))
    copies = chosen(scores, errors, diverged, outdated, fraction, seed)
    assert not copies.keys() & set(copies.values())
    assert sum(not diverged[member] for member in copies) <= math.ceil(fraction * len(members))
    for member, donor in copies.items():
        assert np.isfinite(scores[donor]) and not diverged[donor] and not outdated[member]
        assert diverged[member] or scores[donor] - scores[member] > 2 * math.hypot(*errors[[member, donor]])


@given(members, st.integers(-5000, 5000), st.sampled_from([2.0**-30, 1, 1024]))
def test_neither_the_sign_nor_the_size_of_scores_matters(members, shift, scale):
    scores, errors, *flags = map(np.array, zip(*members, strict=True))
    assert chosen((scores + shift) * scale, errors * scale, *flags) == chosen(scores, errors, *flags)


def test_known_rounds():
    assert chosen([-3, -1, -2, -9]) == {3: 1}
    assert chosen([0, 1e-9, -1e-9, 0]) == {2: 1}
    assert chosen([5, 5, 5, 5]) == {}
    assert chosen([0, 1, 2, 2.8], errors=1) == {}
    assert chosen([0, 1, 2, 2.9], errors=1) == {0: 3}
    assert chosen([math.nan, 1, 2, math.nan], diverged=[True, False, False, False]) == {0: 2, 1: 2}
    assert chosen([math.nan] * 2, diverged=[True, False]) == {}


def test_dead_members_do_not_shield_the_living():
    assert chosen([0, 0, 0, 5, 9], outdated=[True] * 3 + [False] * 2) == {3: 4}
    assert chosen([99, 5, 9], outdated=[True, False, False]) == {1: 0}


def test_mutations_stay_in_range_and_reach_all_of_it():
    generator, seen = np.random.default_rng(0), {name: [] for name in SPACE}
    settings = {"learning_rate": 1.0, "gamma": 1.0, "clip": 0.3, "epochs": 1, "value_weight": 0.3}
    for _ in range(10_000):
        before, settings = settings, space.mutate(SPACE, settings, generator)
        assert settings != before and settings["gamma"] < 1 and settings["epochs"] % 1 == 0
        for name, value in settings.items():
            assert contains(SPACE[name], value)
            seen[name].append(value)
    assert set(seen["epochs"]) == set(range(1, 31)) and set(seen["value_weight"]) == {0.25, 0.5, 1}
    assert np.median(seen["learning_rate"]) == pytest.approx(10**-3.5, rel=0.4)
    assert 1 - np.median(seen["gamma"]) == pytest.approx(10**-2.5, rel=0.4)


def test_the_smallest_integer_can_move_up():
    tiny = {"epochs": {"scale": "integer", "low": 1, "high": 2}}
    assert {space.mutate(tiny, {"epochs": 1}, np.random.default_rng(n))["epochs"] for n in range(50)} == {2}


@given(st.integers(0, 999))
def test_members_start_in_different_parts_of_every_range(seed):
    starts = space.latin_hypercube(SPACE, 3, np.random.default_rng(seed))
    assert sorted(np.floor(np.log10(starts["learning_rate"]))) == [-5, -4, -3]
    assert sorted(np.floor(np.log10(1 - np.array(starts["gamma"])))) == [-4, -3, -2]
    assert sorted((np.array(starts["epochs"]) - 1) // 10) == [0, 1, 2]
    assert sorted(starts["value_weight"]) == [0.25, 0.5, 1]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"search": {"clip": {"low": 0.3, "high": 0.1}}}, "low must be below high"),
        ({"search": {"clipp": {"low": 0.1, "high": 0.3}}}, "Did you mean clip"),
        ({"search": {"hidden": {"choices": [32, 64]}}}, "shapes"),
        ({"search": {"minibatch": {"choices": [32, 64]}}}, "shapes"),
        ({"search": {"learning_rate": {"low": 0, "high": 1, "scale": "log"}}}, "above 0"),
        ({"search": {"gamma": {"low": 0.9, "high": 1, "scale": "one-minus-log"}}}, "below 1"),
        ({"search": {"gamma": {"low": 0.9, "high": 2}}}, "search.gamma.high"),
        ({"search": {"epochs": {"low": 1, "high": 2.5}}}, "search.epochs.high"),
        ({"search": {"clip": [0.1, 0.3]}}, "choices"),
        ({"search": {"clip": {"low": 0.1, "high": 0.3}}, "ppo": {"clip": 0.5}}, "outside search.clip"),
        ({"search": {"shaping.bonus": {"low": 0, "high": 1}}}, "Set rank_by"),
        ({"population": 1}, "members to compare"),
        ({"pbt": False, "workspace": "shared"}, "without pbt"),
        ({"schedule": [{"step": 0, "clip": 0.1}]}, "cannot go with pbt"),
        ({"pbt": False, "schedule": [{"step": 9}, {"step": 5}]}, "steps rise"),
    ],
)
def test_a_bad_space_is_refused_at_once(settings, words):
    with pytest.raises(corral.ConfigError, match=words):
        corral.Config(**{"env": "CartPole-v1", "pbt": True, "population": 4, **settings})
