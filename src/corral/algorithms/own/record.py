"""The registry's record for a subclass of `corral.Algorithm`."""

import difflib
import functools
import inspect
from types import CodeType
from typing import Any

from corral.algorithms.own.settings import FromFragmentsConfig, FromReplayConfig, with_defaults
from corral.algorithms.record import AlgorithmRecord
from corral.config.algorithms import AlgorithmConfig
from corral.errors import ConfigError

_BASES: dict[str, type[AlgorithmConfig]] = {"fragments": FromFragmentsConfig, "replay": FromReplayConfig}
_MISSPELT = 0.88
"""How alike two names must be. `cost` and `costs` just are."""


def make_learner(algorithm: Any, *arguments: Any) -> Any:
    from corral.algorithms.own.fragments_learner import FragmentsLearner
    from corral.algorithms.own.replay_learner import ReplayLearner

    _require_sound_signals(algorithm)
    if hasattr(algorithm, "_learner_class"):
        _refuse_misspelt_overrides(algorithm)
    learner_class = FragmentsLearner if algorithm.learns_from == "fragments" else ReplayLearner
    return getattr(algorithm, "_learner_class", learner_class)(algorithm, *arguments)


def own_record(source: Any) -> AlgorithmRecord:
    """The record of a subclass of `corral.Algorithm`, given as the class or as `module:Name`."""
    from corral.policy.factories import find

    return _record(find(source, "algorithm"))


@functools.cache
def _record(algorithm: Any) -> AlgorithmRecord:
    _require_sound(algorithm)
    # A built-in algorithm declares its settings in full, with checks and help. Its subclasses start from those.
    base = getattr(algorithm, "_settings_class", _BASES[algorithm.learns_from])
    defaults: dict[str, Any] = {}
    if algorithm.learns_from == "fragments" and not hasattr(algorithm, "value"):
        # With no critic, anything less would only discount the return once more.
        defaults["gae_lambda"] = 1.0
    for ancestor in reversed(algorithm.__mro__):
        defaults |= vars(ancestor).get("defaults", {})
    return AlgorithmRecord(
        title=algorithm.__name__,
        settings=with_defaults(base, defaults, algorithm.__name__),
        make_learner=functools.partial(make_learner, algorithm),
        takes_memory=algorithm.learns_from == "fragments",
        takes_games=algorithm.learns_from == "fragments",
        takes_own_networks=hasattr(algorithm, "_learner_class"),
        maximises_return=not _signals(algorithm),
    )


def _signals(algorithm: Any) -> list[str]:
    return [method for method in ("rewards", "costs") if callable(getattr(algorithm, method, None))]


def _require_sound(algorithm: Any) -> None:
    from corral.algorithms.own.algorithm import Algorithm

    if not (isinstance(algorithm, type) and issubclass(algorithm, Algorithm)):
        raise ConfigError(f"algo is {algorithm!r}, which is no subclass of corral.Algorithm.")
    name = algorithm.__name__
    if getattr(algorithm, "learns_from", None) not in tuple(_BASES):
        raise ConfigError(f'{name}.learns_from must be "fragments" or "replay". Set it in the class.')
    if not isinstance(algorithm.defaults, dict):
        raise ConfigError(f"{name}.defaults must be a dict of settings and their default values.")
    if algorithm.__init__ is not Algorithm.__init__:
        raise ConfigError(
            f"{name}.__init__ runs before the sizes are known. Create the networks in build(self)."
        )
    if "loss" not in algorithm.loss_order and algorithm.loss is not Algorithm.loss:
        raise ConfigError(
            f"{name}.loss would never be called. Write {' or '.join(algorithm.loss_order)} instead, "
            'or add "loss" to loss_order.'
        )
    methods = {"build": (), "act": ("observation",), **dict.fromkeys(algorithm.loss_order, ("batch",))}
    if hasattr(algorithm, "value"):
        methods["value"] = ("critic_observation",)
    for method, parameters in methods.items():
        function = getattr(algorithm, method, None)
        wanted = f"{method}({', '.join(['self', *parameters])})"
        if function is None or function is getattr(Algorithm, method, None):
            raise ConfigError(f"{name}.{method} is missing. Write the method {wanted}.")
        may_take_mask = method == "act" or (method == "value" and algorithm.learns_from == "replay")
        if not _takes(function, parameters, may_take_mask):
            raise ConfigError(f"{name}.{method} has the wrong parameters. Write it as {wanted}.")


def _require_sound_signals(algorithm: Any) -> None:
    """Only training calls these, so a stored policy is evaluated whatever they are."""
    for method in _signals(algorithm):
        if method == "costs" and algorithm.learns_from != "fragments":
            problem = 'is for advantages, so it needs learns_from = "fragments". Read batch.info in the loss'
        elif not _takes(getattr(algorithm, method), ("batch",)):
            problem = f"has the wrong parameters. Write it as {method}(self, batch)"
        else:
            continue
        raise ConfigError(
            f"{algorithm.__name__}.{method} {problem}. If it is only a helper, give it another name."
        )


def _refuse_misspelt_overrides(algorithm: Any) -> None:
    """Refuse a method of a subclass of PPO or SAC that no method uses, and whose name is nearly one of Corral's."""
    depth = next(depth for depth, one in enumerate(algorithm.__mro__) if "_learner_class" in vars(one))
    held = [pair for ancestor in algorithm.__mro__[:depth] for pair in vars(ancestor).items()]
    own = {name for name, _ in held}
    used = {name for _, one in held if inspect.isfunction(one) for name in _names_in(one.__code__)}
    known = {*vars(algorithm.__mro__[depth]), "rewards", "costs", "cost_value"}
    for name in sorted(own - used - known):
        if nearest := difflib.get_close_matches(name, known - own, 1, _MISSPELT):
            raise ConfigError(
                f"{algorithm.__name__}.{name} would never be called. Did you mean {nearest[0]}? If not, rename it."
            )


def _names_in(code: CodeType) -> set[str]:
    inner = [one for one in code.co_consts if isinstance(one, CodeType)]
    return set(code.co_names).union(*map(_names_in, inner))


def _takes(function: Any, parameters: tuple[str, ...], may_take_mask: bool = False) -> bool:
    try:
        signature = inspect.signature(function)
        mask = {"mask": None} if may_take_mask and "mask" in signature.parameters else {}
        signature.bind("self", *parameters, **mask)
    except TypeError:
        return False
    return True
