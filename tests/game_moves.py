"""Notes the moves that a game's learners are given, for games whose agents see their seat and the time."""

import collections

import numpy as np
from insides import bare_trainer

import corral

Move = collections.namedtuple("Move", "seat time reward next_time ending")
SMALL = {"hidden": (16,), "epochs": 1, "fragment_steps": 8}


def config_for(env, **chosen):
    return corral.Config(env=env, **{"backend": "inline", "threads": 1, "num_envs": 2} | chosen)


def moves_of(config, fragments):
    """By row, the valid moves that the learners are given, in an env whose agents see (their seat, the time)."""
    found = collections.defaultdict(list)

    def noting(group, update):
        def run(fragment, number):
            (seen,), (final,) = fragment.observations, fragment.final_observations
            for index in zip(*np.nonzero(fragment.valid), strict=True):
                ending = "terminated" * int(fragment.terminated[index]) + "truncated" * int(
                    fragment.truncated[index]
                )
                following = final[index] if ending else seen[(*index[:2], index[2] + 1)]
                next_time = None if ending == "terminated" else following[1]
                found[group, *index[:2]].append(Move(*seen[index], fragment.reward[index], next_time, ending))
            return update(fragment, number)

        return run

    with bare_trainer(config) as trainer:
        for group, learner in enumerate(trainer.learner.learners):
            learner.update = noting(group, learner.update)
        for _ in range(fragments):
            trainer.learn(trainer.collect())
    return list(found.values())


def assert_repeats(rows, expected, at_least):
    assert {row[0].seat for row in rows} == set(expected)
    for row in rows:
        episode = [Move(row[0].seat, *move) for move in expected[row[0].seat]]
        assert len(row) >= at_least * len(episode)
        assert row == (episode * len(row))[: len(row)]


SCRIPT = {
    0: [(0, 111, 3, ""), (3, 1000, 4, ""), (4, 110_000, 6, ""), (6, 1_000_000, 7, "truncated")],
    1: [(1, 11_110, 5, ""), (5, 1_100_000, 7, "truncated")],
    2: [(2, 1100, None, "terminated")],
}
"""By seat, the moves of `game_envs.Script`."""
