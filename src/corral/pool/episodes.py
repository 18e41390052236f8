"""The part of an incident that lets `corral replay` play the failing episode again, as plain JSON data."""

import base64
from collections.abc import Mapping
from typing import Any

import numpy as np

from corral.data.history import Episode


def to_record(episode: Episode) -> dict[str, Any]:
    """Actions are raw bytes, because a NaN or a last digit may be just what caused the failure."""
    actions = [
        {"dtype": array.dtype.str, "shape": array.shape, "base64": base64.b64encode(array.tobytes()).decode()}
        for array in episode["actions"]
    ]
    return {**episode, "actions": actions}


def from_record(record: Mapping[str, Any]) -> Episode:
    actions = [
        np.frombuffer(base64.b64decode(array["base64"]), array["dtype"]).reshape(array["shape"])
        for array in record["actions"]
    ]
    return {**record, "actions": actions}
