"""What the rest of Corral needs to know about an algorithm."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from corral.config.algorithms import AlgorithmConfig
from corral.config.run import RunSettings


def _accept(*_: Any) -> None:
    """The check of an algorithm that has no limit of its own."""


def open_usual_source(simulation: Any) -> Any:
    from corral.collection.fragment_sources import open_source

    return open_source(simulation)


@dataclass(frozen=True, kw_only=True)
class AlgorithmRecord:
    title: str
    """As messages name it."""
    settings: type[AlgorithmConfig]
    make_learner: Callable[..., Any]
    """Takes the arguments of a `Learner`, and imports it only then."""
    open_source: Callable[[Any], Any] = open_usual_source
    """How it collects: from a `Simulation`, a `Source`."""
    has_kernel: bool = False
    """Whether the fused engine serves it, where the networks are MLPs with at most a memory."""
    takes_memory: bool = False
    takes_games: bool = False
    """Whether its learner takes a `Share`, and fragments of any length, as an env with several agents needs."""
    takes_own_networks: bool = False
    """Whether `actor`, `critic` and `extra_loss` apply."""
    takes_teacher: bool = False
    maximises_return: bool = True
    """False if it may give up some of the env's return on purpose, for rewards or costs of its own."""
    needs_finals: bool = True
    """False if it can do without final observations, as PPO does in rsl_rl's `variant`."""
    learns_in_workers: bool = False
    """Then `device` is for the workers, and the trainer's process needs no GPU."""
    check: Callable[[RunSettings], None] = _accept
    """Refuses settings that do not suit it."""
    check_batched: Callable[[], None] = _accept
    """Refuses a batched simulator, if it must."""
