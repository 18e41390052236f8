"""Loads the C++ core that suits this processor."""

import functools
import importlib
import importlib.util
import os
from types import ModuleType

from corral.errors import ConfigError

_INSTRUCTION_SETS = ("baseline", "avx2", "avx512")
_CHOICE_VARIABLE = "CORRAL_INSTRUCTION_SET"


@functools.cache
def supported() -> tuple[str, ...]:
    """The builds that run here, slowest first. None do if Corral was installed without a compiler."""
    if importlib.util.find_spec("corral.fused._baseline") is None:
        return ()
    return _INSTRUCTION_SETS[: importlib.import_module("corral.fused._baseline").instruction_sets()]


def instruction_set() -> str | None:
    """The build in use."""
    chosen = os.environ.get(_CHOICE_VARIABLE)
    if chosen and supported() and chosen not in supported():
        raise ConfigError(
            f"{_CHOICE_VARIABLE} is {chosen!r}. Unset it, or use one of {', '.join(supported())}."
        )
    return (chosen or supported()[-1]) if supported() else None


def core() -> ModuleType:
    return importlib.import_module(f"corral.fused._{instruction_set()}")
