"""Has new workers build their envs, and checks what they describe: the spaces, and the memory that they need."""

from collections.abc import Sequence
from typing import Any

import psutil

from corral.config.simulators import Variant
from corral.errors import ConfigError
from corral.pool import agreement
from corral.pool.agreement import SpaceRange
from corral.pool.planning import PoolSpec
from corral.pool.switchboard import Switchboard
from corral.pool.worker import Request, WorkerFailed

SPACES = ("observation_space", "action_space")
_SAMPLE_ENVS = 4


class Survey:
    """Construction builds each worker's first env. Any method may raise a `WorkerFailed`."""

    def __init__(self, workers: Switchboard, rows: Sequence[slice]) -> None:
        self._workers = workers
        self._first_envs = [own.start for own in rows]
        self._counts = [own.stop - own.start for own in rows]
        answers = workers.require({index: Request("build", (1,)) for index in range(len(rows))})
        self.descriptions: list[dict[str, Any]] = [answers[index] for index in range(len(rows))]
        """Of each worker's first env."""

    @property
    def finds_batch(self) -> bool:
        return any(one["batched"] for one in self.descriptions)

    def common_description(self) -> dict[str, Any]:
        """The description that stands for all envs. Refuses first envs that cannot share arrays."""
        for name in SPACES:
            agreement.require_same_arrays(name, self._first_spaces(name))
        return {
            **self.descriptions[0],
            "keeps_state": any(one.get("keeps_state") for one in self.descriptions),
            "provenance": {name: own for one in self.descriptions for name, own in one["provenance"].items()},
        }

    def measure_env_bytes(self, first_pid: int | None) -> float:
        """The memory that one more env takes, from a few in the first worker. 0 if that has too few."""
        if self._counts[0] <= 2 * _SAMPLE_ENVS or self.descriptions[0]["batched"]:
            return 0.0
        process = psutil.Process(first_pid)
        # The second env may still load shared code, so the sample starts after it.
        self._build({0: 2})
        before = process.memory_info().rss
        self._build({0: 2 + _SAMPLE_ENVS})
        return max(process.memory_info().rss - before, 0) / _SAMPLE_ENVS

    def build_all(self, observation_mode: str | None) -> list[SpaceRange]:
        """Build the remaining envs, and check that all agree on their spaces. Returns their observation spaces."""
        self._build(dict(enumerate(self._counts)))
        observation_spaces = self._spaces("observation_space")
        agreement.check(observation_spaces, self._spaces("action_space"), observation_mode)
        return observation_spaces

    def _build(self, counts: dict[int, int]) -> None:
        try:
            self._workers.require({index: Request("build", (count,)) for index, count in counts.items()})
        except WorkerFailed as failure:
            if failure.refusal:  # If it is about spaces, this says which envs and keys differ.
                for name in SPACES:
                    agreement.require_same_arrays(name, self._spaces(name))
            raise

    def _first_spaces(self, name: str) -> list[SpaceRange]:
        return [
            SpaceRange(first, one[name])
            for first, one in zip(self._first_envs, self.descriptions, strict=True)
        ]

    def _spaces(self, name: str) -> list[SpaceRange]:
        if self.descriptions[0]["batched"]:
            return self._first_spaces(name)
        found = self._workers.require(
            {index: Request("describe_spaces", (name, count)) for index, count in enumerate(self._counts)}
        )
        return [
            SpaceRange(first + own, space)
            for index, first in enumerate(self._first_envs)
            for own, space in found[index]
        ]


def require_one_simulator(pool_spec: PoolSpec) -> None:
    """A batched simulator is built once, so it cannot serve several sources."""
    if isinstance(pool_spec.variants[0], Variant):
        raise ConfigError(
            "A batched simulator is built once for all members, so they cannot differ in env_kwargs. "
            "Give one table, or train each in a command of its own."
        )
    first, *others = pool_spec.sources
    if any(source != first for source in others):
        raise ConfigError("A batched simulator cannot be one of several factories. Pass it alone.")
