"""The errors and the warning that Corral raises."""

from typing import Any


class CorralError(Exception):
    """Base of every error that Corral raises on purpose. The message gives the cause and the fix."""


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
