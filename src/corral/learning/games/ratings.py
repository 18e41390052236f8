"""Ratings on Elo's scale, on which a lead of 400 means ten times the points."""

import math

import numpy as np

_PER_LOGIT = 400 / math.log(10)
_PRIOR_GAMES = 4
"""A rating's last value counts as much as this many even games, which keeps it finite after nothing but wins."""
_MOST_STEPS = 50
_LARGEST_STEP = 1.0
_TOLERANCE = 1e-6


def expected_score(lead: np.ndarray) -> np.ndarray:
    """The share of the points that a player with this lead in rating gets."""
    return 0.5 + 0.5 * np.tanh(lead / _PER_LOGIT / 2)


def fitted(
    ratings: np.ndarray, settled: np.ndarray, points: np.ndarray, games: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The most likely ratings [P] in the model of Bradley and Terry, and their standard errors, by Newton's method.

    Args:
        ratings: [P] the last ones.
        settled: [K] those of further players, which stay as they are.
        points: [P, P + K] what each of the P has scored against each player: 1 for a win, and 0.5 for a draw.
        games: [P, P + K] in how many games. A game between two of the P is in both their rows.
    """
    prior = _PRIOR_GAMES / 4
    present = ratings.astype(float)
    for _ in range(_MOST_STEPS):
        expected = expected_score(present[:, None] - np.concatenate([present, settled]))
        gradient = (points - games * expected).sum(axis=1) - prior * (present - ratings) / _PER_LOGIT
        spread = games * expected * (1 - expected)
        information = spread.sum(axis=1) + prior
        step = np.linalg.solve(np.diag(information) - spread[:, : len(present)], gradient)
        size = np.abs(step).max()
        present += _PER_LOGIT * step / max(size / _LARGEST_STEP, 1)
        if size < _TOLERANCE:
            break
    return present, _PER_LOGIT / np.sqrt(information)
