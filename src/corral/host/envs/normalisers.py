"""Refuses Gymnasium's normalising wrappers, whose statistics stay in their worker and are in no snapshot."""

from __future__ import annotations

from typing import Any, Iterator, NamedTuple

from ...data.refusal import Refusal
from .build import library_classes


class _Normaliser(NamedTuple):
    statistics: str
    """The attribute that holds them."""
    harm: str
    setting: str


_OBSERVATIONS = _Normaliser(
    "obs_rms",
    "A loaded, evaluated or resumed policy would see other values than it was trained on",
    "normalise_observations",
)
_REWARDS = _Normaliser(
    "return_rms",
    "Returns and scores would be in units that drift, and that differ between envs",
    "normalise_rewards, where it has one (TD3 and DQN need none)",
)
_CLASSES = {
    "NormalizeObservation": _OBSERVATIONS,
    "NormalizeObservationV0": _OBSERVATIONS,
    "NormalizeReward": _REWARDS,
    "NormalizeRewardV1": _REWARDS,
}
"""Those of Gymnasium and gym, single and vector forms alike. Gymnasium 0.29 also has them with versions."""


def refuse_normalisers(env: Any) -> None:
    """Raise a `Refusal` if the env is or holds such a wrapper. One that is frozen is the same in every copy."""
    for layer in _envs_within(env, set()):
        classes = library_classes(layer)
        for name in classes & _CLASSES.keys():
            if getattr(layer, "_update_running_mean", True):
                raise _refusal(type(layer).__name__, name)
        if "AsyncVectorEnv" in classes:
            _ask_other_processes(layer)


def _refusal(own_name: str, name: str) -> Refusal:
    normaliser = _CLASSES[name]
    subject = name if own_name == name else f"{own_name}, a {name},"
    return Refusal(
        f"The wrapper {subject} keeps running statistics that no snapshot can hold. {normaliser.harm}. "
        f"Remove it, and use the algorithm's {normaliser.setting}. To keep it, give it fixed statistics, "
        "and set its update_running_mean to False."
    )


def _envs_within(env: Any, seen: set[int]) -> Iterator[Any]:
    """The env, and every env that it holds in any attribute: alone, or in a list, tuple or dict of envs."""
    if id(env) in seen:
        return
    seen.add(id(env))
    yield env
    for value in list(getattr(env, "__dict__", {}).values()):
        parts = value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]
        for part in parts:
            if not (hasattr(type(part), "step") and hasattr(type(part), "reset")):
                break
            yield from _envs_within(part, seen)


def _ask_other_processes(vector: Any) -> None:
    """Its envs cannot be looked at, but they can hand over the statistics that these wrappers have."""
    if _is_before_one(vector):
        return
    for name in ("NormalizeObservation", "NormalizeReward"):
        attributes = (_CLASSES[name].statistics, "update_running_mean")
        have = [vector.call("has_wrapper_attr", attribute) for attribute in attributes]
        if not any(map(all, zip(*have))):
            continue
        # Asking an env for what it lacks would end its process.
        if not all(have[1]) or any(vector.call("update_running_mean")):
            raise _refusal(name, name)


def _is_before_one(vector: Any) -> bool:
    """Before Gymnasium 1.0 envs had no `has_wrapper_attr`, and a vector env was itself an `Env`."""
    return "Env" in library_classes(vector)
