"""The errors and the warning that Corral raises."""

import contextlib
import warnings
from typing import Any, TypeVar

from corral.terminal import printable, redacted


class CorralError(Exception):
    """Base of every error that Corral raises on purpose. The message gives the cause and the fix."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(redacted(one) if isinstance(one, str) else one for one in args))


class ConfigError(CorralError, ValueError):
    """A setting, argument or call cannot work as given."""


class PlacementError(CorralError):
    """A requested device is missing or cannot do the job."""


class SimulatorError(CorralError):
    """A simulator failed and was not replaced. `incident` holds what is known about the failure."""

    def __init__(self, message: str, incident: Any = None) -> None:
        super().__init__(message)
        self.incident = incident


class SnapshotError(CorralError):
    """Stored training state cannot be written or read."""


class CorralWarning(UserWarning):
    """Something went wrong or looks wrong, and Corral carried on."""


Error = TypeVar("Error", bound=CorralError)


def also(error: Error, *kinds: type[Exception]) -> Error:
    """The error, as an instance of the first of `kinds` that can be combined with its class too.

    So a handler that was written for another library's vector env still catches it.
    """
    plain = type(error)
    members = {
        "__module__": plain.__module__,
        "__str__": Exception.__str__,
        "__reduce__": lambda self: (plain, self.args, vars(self)),
    }
    for kind in kinds:
        with contextlib.suppress(TypeError):
            combined: Any = type(plain.__name__, (plain, kind), members)
            result: Error = combined.__new__(combined)
            result.args = error.args
            vars(result).update(vars(error))
            return result
    return error


def warn(text: str, once: set[str] | None = None, topic: str = "") -> None:
    """Give a `CorralWarning`, without secrets or escape sequences. If stderr is closed or full, it is dropped.

    Args:
        once: the topics that the caller has warned of. This one is added, or passed over if it is among them.
        topic: what the warning is about, where the text may vary.
    """
    if once is not None:
        if (topic or text) in once:
            return
        once.add(topic or text)
    with contextlib.suppress(OSError, ValueError):
        warnings.warn_explicit(printable(text), CorralWarning, "corral", 0, "corral")
