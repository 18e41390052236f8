"""What the command that began a run asked for, so that the same command again can go on with it."""

import dataclasses
import hashlib
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from corral import storage
from corral.algorithms.config import Config
from corral.config import credentials
from corral.config.run import LENGTHS, RESUMABLE
from corral.errors import ConfigError, SnapshotError, warn
from corral.runs.fingerprints import fingerprints
from corral.runs.stored_settings import as_flat
from corral.terminal import printable

FILE = "command.json"
PLACEMENT = (
    *("workers", "threads", "backend", "engine", "device", "compile", "loop", "gpus", "gpu_share", "python"),
    *("max_restarts", "step_timeout_s", "start_timeout_s"),
)
"""The settings that say where a run executes. A job that is queued again may get another machine."""
_MOST_CHARACTERS = 200


@dataclasses.dataclass(frozen=True)
class Command:
    settings: Mapping[str, str]
    """As text, by their full keys. Those left to Corral are missing, so a new default makes no other command."""
    code: Mapping[str, Mapping[str, str]]
    """As `fingerprints` gives it."""

    @classmethod
    def of(cls, config: Config) -> Self:
        """That of a config as the user gave it."""
        settings = {key: text for key, text in as_text(config).items() if _is_chosen(config, key)}
        return cls(settings, fingerprints(config))

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """None for a folder of an older Corral."""
        if not storage.is_file(folder / FILE):
            return None
        record = storage.read_record(folder / FILE)
        settings, code = record.get("settings"), record.get("code")
        tables: list[Any] = [settings, *code.values()] if isinstance(code, dict) else [code]
        is_text = all(isinstance(one, dict) and {*map(type, one.values())} <= {str} for one in tables)
        if not (is_text and all(one.keys() == {"name", "checksum"} for one in tables[1:])):
            raise SnapshotError(f"{folder / FILE} is damaged. Undo any edit, or restore it from a backup.")
        return cls(record["settings"], record["code"])

    def write(self, folder: Path) -> None:
        storage.write_record(folder / FILE, dataclasses.asdict(self))


def require_same(
    folder: Path,
    command: Command,
    in_use: Mapping[str, str],
    free: Collection[str] = (),
    resumable: Collection[str] = RESUMABLE,
) -> None:
    """Refuse a command that is not the one that began the run in `folder`.

    A setting may also be given with the value that is `in_use` in the run. Those that are `free` may have any.
    For those that are `resumable`, the refusal says how to go on with the change.
    """
    first = Command.read(folder)
    if first is None:
        raise ConfigError(
            f"{folder} holds a run of an older Corral, and is never overwritten. Choose another out, or go on with: "
            f"{resuming_line(folder)}"
        )
    others = {
        key: f"{key} is {now or 'not given'}, but it was {then or in_use.get(key, 'not given')}"
        for key in {**first.settings, **command.settings}
        for then, now in [(first.settings.get(key), command.settings.get(key))]
        if key not in free and now != then and (now is None or now != in_use.get(key))
    }
    changes = [line for key, line in _changed_code(first, command) if key not in others]
    if others or changes:
        can_resume = all(key.partition(".")[0] in resumable for key in others)
        lengths = [
            f"--{key} {command.settings[key]}" for key in LENGTHS if key in others.keys() & command.settings
        ]
        raise other_command(folder, [*others.values(), *changes], can_resume, lengths)


def other_command(
    folder: Path, differences: list[str], can_resume: bool = True, flags: Sequence[str] = ()
) -> ConfigError:
    """The refusal of a command whose `out` holds a run that differs in these ways."""
    lines = [f"{folder} holds a run that differs from this one, and is never overwritten:"]
    lines += [f"  {difference}" for difference in differences]
    lines.append("For a new run, choose another out. To go on with this one, undo the change.")
    if can_resume:
        line = " ".join([resuming_line(folder), *flags])
        lines.append(f"Or go on with the change, by `{line}` or corral.resume, with any new settings.")
    return ConfigError(printable("\n".join(lines)))


def warn_of_finished(folder: Path, step: int) -> None:
    warn(
        f"{folder} is finished already, at step {step:,}, so nothing is trained. To train further, give "
        f"more --steps or --minutes to: {resuming_line(folder)}"
    )


def resuming_line(folder: Path) -> str:
    return f"corral resume {shlex.quote(str(folder))}"


def _changed_code(first: Command, command: Command) -> Iterator[tuple[str, str]]:
    for key in sorted(first.code.keys() & command.code.keys()):
        then, now = first.code[key], command.code[key]
        if then["name"] != now["name"]:
            yield key, f"{key} is {now['name']}, but it was {then['name']}"
        elif then != now and key != "callbacks":  # They often name a clock, or the job's id.
            yield key, f"{key} is {now['name']}, whose code or values have changed"


def _is_chosen(config: Config, key: str) -> bool:
    setting, _, name = key.partition(".")
    if setting == config.algo:
        return name in config.algorithm.chosen()
    if setting == "start_timeout_s":  # Its default follows from the env's name.
        return setting in config.given
    return bool(name) or getattr(config, setting) != config.usual(setting)


def as_text(config: Config) -> dict[str, str]:
    """The settings by their full keys, without their secrets. Of a long value, the start and a checksum are kept."""
    texts = {key: credentials.PLACEHOLDER.sub("<secret>", _text(one)) for key, one in as_flat(config).items()}
    for key, text in texts.items():
        if len(text) > _MOST_CHARACTERS:
            checksum = hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]
            texts[key] = f"{text[:_MOST_CHARACTERS]}... (checksum {checksum})"
    return texts


def _text(value: Any) -> str:
    """Text gets quotes only where it could pass for a number, or for nothing."""
    is_plain = isinstance(value, str) and not (value in ("", "True", "False") or value[0] in "-0123456789")
    return value if is_plain else repr(value)
