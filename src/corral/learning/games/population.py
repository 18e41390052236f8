"""A population that plays itself, and is ranked by its ratings."""

from typing import Any

import numpy as np

from corral.learning.games.learner import GameLearner
from corral.learning.population import Population


class RatedPopulation(Population):
    learner: GameLearner

    def standings(self, key: str | None = None) -> np.ndarray:
        return super().standings(key) if key else self.of_round()[0]

    def of_round(self) -> tuple[np.ndarray, np.ndarray]:
        assert self.learner.league
        ratings, errors = self.learner.league.standings()
        return np.where(self.learner.diverged(), np.nan, ratings), errors

    def details(self) -> dict[str, Any]:
        assert self.learner.league
        return {"league": self.learner.league.table()}
