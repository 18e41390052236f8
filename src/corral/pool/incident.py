"""What is known about one failure of a worker."""

import dataclasses
import json
import re
import textwrap
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from corral import storage
from corral.config import credentials, env_kwargs, trust, values
from corral.config.simulators import SimulatorConfig
from corral.devices.known_errors import KnownError, recognise
from corral.errors import ConfigError
from corral.pool import episodes
from corral.terminal import printable, redacted


@dataclasses.dataclass(frozen=True, kw_only=True)
class Incident:
    """The record of a worker's crash or hang."""

    worker: int
    env: int | None
    """Index among all envs of the pool, or None if no one env was running."""
    phase: str
    """import, construction, reset, step, call, close, policy, update or idle."""
    cause: str
    """exception, signal, exit, hang, or lost: Ray, or the workers that it trains with, no longer reach the worker."""
    summary: str
    stack: str = ""
    signal: str | None = None
    exit_status: int | None = None
    output: str = ""
    """The end of what the worker printed, from Python and from native code."""
    placement: Mapping[str, str] = dataclasses.field(default_factory=dict)
    pid: int | None = None
    time: float = dataclasses.field(default_factory=time.time)
    recipe: Mapping[str, Any] = dataclasses.field(default_factory=dict, repr=False)
    """The settings that build the env."""
    episode: Mapping[str, Any] | None = dataclasses.field(default=None, repr=False)
    """How the env's episode began, and its actions up to the fatal one."""
    signatures: Sequence[str] | None = dataclasses.field(default=None, repr=False, compare=False)
    """Those in the file that it was read from, by which its recipe is trusted. None if it happened here."""

    def __post_init__(self) -> None:
        for name in ("summary", "stack", "output"):
            object.__setattr__(self, name, redacted(getattr(self, name)))

    def save(self, file: str | Path) -> None:
        """Write a file for `corral replay`."""
        # As text, the recipe keeps an infinity, which strict JSON cannot.
        recipe = json.dumps(env_kwargs.encoded(self.recipe))
        # Saving someone else's incident again must not make it this user's.
        signatures = trust.signatures_of(self._risks({})) if self.signatures is None else self.signatures
        record = {**vars(self), "recipe": recipe, "signatures": signatures}
        storage.write_record(storage.given_path("file", file), record)

    def unsigned(self, given: Mapping[str, Any]) -> list[trust.Risk]:
        """What a replay would run and this user has not signed, unless `given` takes its place."""
        return [] if self.signatures is None else trust.unsigned(self._risks(given), vars(self))

    def _risks(self, given: Mapping[str, Any]) -> Iterator[trust.Risk]:
        return trust.risks_in(self.recipe, given)

    def save_in(self, folder: Path) -> Path:
        """Save under the next free number."""
        with storage.writing(folder):
            folder.mkdir(exist_ok=True)
        taken = [int(file.stem) for file in folder.glob("*.json") if file.stem.isdecimal()]
        file = folder / f"{max(taken, default=0) + 1:04d}.json"
        self.save(file)
        return file

    @classmethod
    def load(cls, file: str | Path) -> Self:
        file = storage.given_path("The incident", file)
        if not storage.is_file(file):
            raise ConfigError(f"{file} is not a file. Name an incident, such as DIR/incidents/0001.json.")
        record = storage.read_record(file)
        try:
            known = {
                field.name: record[field.name] for field in dataclasses.fields(cls) if field.name in record
            }
            recipe = _recipe_from(record["recipe"])
            incident = cls(**{**known, "recipe": recipe, "signatures": list(record.get("signatures", ()))})
            incident._check()
        except (LookupError, TypeError, ValueError, AttributeError):
            raise ConfigError(
                f"{file} is not an incident, or is damaged. Name a file such as DIR/incidents/0001.json."
            ) from None
        return incident

    def _check(self) -> None:
        """Raise now what a damaged record would raise when it is shown or played."""
        str(self)
        if self.episode is None:
            return
        actions = episodes.from_record(self.episode)["actions"]
        has_seed = isinstance(self.episode.get("seed"), int | None)
        if len({len(leaf) for leaf in actions}) != 1 or "finite" not in self.episode or not has_seed:
            raise ValueError("episode")

    @property
    def headline(self) -> str:
        subject = f"Worker {self.worker}" if self.env is None else f"Env {self.env} (worker {self.worker})"
        when = "while idle" if self.phase == "idle" else f"in {self.phase}"
        return printable(f"{subject} failed {when}: {self.summary}")

    @property
    def known_errors(self) -> list[KnownError]:
        return recognise("\n".join([self.summary, self.stack, self.output]))

    def __str__(self) -> str:
        sections = {
            "Python stack": self.stack,
            "End of the worker's output": self.output,
            "Placement": "\n".join(f"{name}={value}" for name, value in self.placement.items()),
            "Known errors (`corral doctor ENV` tries the fixes)": "\n".join(map(str, self.known_errors)),
        }
        shown = [
            f"{title}:\n{textwrap.indent(text.strip(), '  ')}"
            for title, text in sections.items()
            if text.strip()
        ]
        return printable("\n".join([self.headline, *shown]))


def _recipe_from(text: str) -> dict[str, Any]:
    """With each setting under the one spelling, and in the one form, by which it is checked for trust."""
    recipe = env_kwargs.decoded(json.loads(_renamed(text)))
    if recipe.keys() - SimulatorConfig.fields_by_key().keys() or not values.is_table(
        recipe.get("env_kwargs", {})
    ):
        raise ValueError("recipe")
    return env_kwargs.with_arguments(recipe, credentials.revealed)


def _renamed(recipe: str) -> str:
    """Older recipes name the preprocessing of Atari and MiniGrid where it then lay."""
    return re.sub(
        r"(corral|corral_host)(?:\.host)?(?:\.envs)?\.adapters\.(?=\w+:preprocess)",
        r"\1.host.simulators.",
        recipe,
    )
