"""Settings in TOML files."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from corral.errors import ConfigError

_LIMIT_BYTES = 1 << 20


def read_settings(file: Path) -> dict[str, Any]:
    try:
        if file.stat().st_size > _LIMIT_BYTES:
            raise ConfigError(
                f"{file} is larger than 1 MB, so it is no config file. Name a TOML file of settings."
            )
        return tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise ConfigError(f"Cannot read {file}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(
            f'{file} is not valid TOML: {error}. Write each setting as key = value, with text in plain "quotes".'
        ) from None


def overlay(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`base` with `changes` applied, table by table. A changed key also replaces its spelling with dashes."""
    merged = {(key.replace("-", "_") if key.replace("-", "_") in changes else key): base[key] for key in base}
    for key, value in changes.items():
        nested = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
        merged[key] = overlay(merged[key], value) if nested else value
    return merged
