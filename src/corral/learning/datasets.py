"""Reads a Minari dataset as episodes that fit a policy. It downloads nothing, and runs no code that one names."""

import contextlib
import hashlib
import importlib
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from corral import storage
from corral.data import masks, spaces
from corral.data.shared import Arrays
from corral.data.spaces import CHOICE_KINDS, UNBOUNDED, Leaf
from corral.errors import ConfigError
from corral.host.infos import info_numbers
from corral.policy.spec import PolicySpec
from corral.terminal import printable

CHECKSUM = "demonstrations.checksum"
"""Names [P, 16] in a learner's state, by which it knows its dataset again."""
_ROUNDING = 1e-3
"""How far an action may be outside its bounds, as a share of half their distance. That allows for float16."""


class Episode(NamedTuple):
    """T steps. Only the last one ends it."""

    observations: list[np.ndarray]
    """Per leaf of the env's observation, [T + 1, ...] in the env's dtype, and then any mask, as in a `Fragment`."""
    samples: np.ndarray
    """[T, width] the actions, as a policy's samples."""
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    infos: Arrays
    """[T] for each key that was asked for."""


class _Flaw(Exception):
    """An episode cannot be learned from. The text completes the words "episode 3"."""


class Dataset:
    """A dataset on this machine whose spaces fit a policy's. Its episodes are checked as they are read."""

    fix = "Use a dataset with fewer episodes or smaller observations."
    """For the account of memory."""

    def __init__(self, name: str, spec: PolicySpec, needs_privileged: bool = True) -> None:
        """Without `needs_privileged`, it may lack the leaves that the actor does not read, which are then zeros."""
        self.folder = find_dataset(name)
        self._spec = spec
        self._actions = spec.actions()
        self._leaves = spaces.leaves(spec.observation_space)
        self._checksum = b""
        with self._reading():
            self._storage = self._open()
            self.episodes = int(self._storage.total_episodes)
            self.steps = int(self._storage.total_steps)
            """At most: what follows a termination is left out."""
        if min(self.episodes, self.steps) < 1:
            raise self._refusal("has no steps. Record some")

        read = list(zip(self._leaves, spec.readings, strict=True))
        stored = _by_path(self._storage.observation_space)
        self._absent = {
            leaf.path
            for leaf, reading in read
            if (reading.privileged or reading.kind == "ignored")
            and not needs_privileged
            and (leaf.path not in stored or _form(leaf) != _form(stored[leaf.path]))
        }
        self._pictures = {leaf.path for leaf, one in read if one.kind == "picture" and not one.is_grid}
        """Their bounds, like those of actions, say what the values mean."""
        self.has_privileged = not any(one.privileged and leaf.path in self._absent for leaf, one in read)
        self._require_fit(
            "observation", [one for one in self._leaves if one.path not in self._absent], stored
        )
        self._require_fit("action", spaces.leaves(spec.action_space), _by_path(self._storage.action_space))

    def read(self, info_keys: Sequence[str] = ()) -> Iterator[Episode]:
        """Each episode that has a step, up to its first termination. One that has none counts as cut off."""
        digest, steps = hashlib.sha256(), 0
        with self._reading():
            for number, stored in enumerate(self._storage.get_episodes(range(self.episodes))):
                if not len(stored["rewards"]):
                    continue
                try:
                    episode = self._checked(stored, info_keys)
                except _Flaw as flaw:
                    raise self._refusal(f"cannot be learned from: episode {number} {flaw}") from None
                steps += len(episode.reward)
                if steps > self.steps:
                    raise ValueError(f"it has more than the {self.steps:,} steps that metadata.json counts")
                for array in (*episode.observations, *episode[1:-1], *episode.infos.values()):
                    digest.update(array.tobytes())
                yield episode
        if not steps:
            raise self._refusal("has no steps. Record some")
        self._checksum = digest.digest()[:16]

    def add_checksum(self, state: Arrays) -> None:
        """After a whole `read`: let a learner's state say which episodes these were."""
        state[CHECKSUM] = np.tile(np.frombuffer(self._checksum, np.uint8), (len(state["parameters"]), 1))

    def _open(self) -> Any:
        require_minari("Reading demonstrations", "PIL")
        from minari.dataset.minari_storage import MinariStorage

        data = self.folder / "data" if _has_metadata(self.folder / "data") else self.folder
        # For a space that is not stored, Minari would import and build the env that the dataset names.
        if not {"observation_space", "action_space"} <= MinariStorage.read_raw_metadata(data).keys():
            raise self._refusal(
                "does not store its spaces, and only running the env that it names would tell them. If you trust "
                "it, minari.combine_datasets([dataset], new_id) writes a copy that does"
            )
        return MinariStorage.read(data)

    def _require_fit(self, root: str, wanted: Sequence[Leaf], stored: Mapping[tuple, Leaf]) -> None:
        """The dataset may observe more than the env does, but it must act just as the env does."""
        for leaf in wanted:
            there = stored.get(leaf.path)
            if there is None or (root == "action" and len(stored) != len(wanted)):
                sides = [_listed(root, side) for side in (list(stored.values()), wanted)]
            elif _form(there) != _form(leaf):
                sides = [_listed(root, [side]) for side in (there, leaf)]
            elif (root == "action" or leaf.path in self._pictures) and not _have_same_bounds(there, leaf):
                sides = [
                    f"{side.label(root)} {_range(side.space['low'], side.space['high'])}"
                    for side in (there, leaf)
                ]
            else:
                continue
            raise self._refusal(
                f"does not fit the env. It has {sides[0]}, and the env has {sides[1]}. Use the env, env_kwargs and "
                "wrappers that it was recorded with, or convert it"
            )

    def _checked(self, stored: Mapping[str, Any], info_keys: Sequence[str]) -> Episode:
        steps = len(stored["rewards"])
        reward, terminated = (
            _checked_values(np.reshape(stored[name], -1), name, (steps,), dtype)
            for name, dtype in (("rewards", "f4"), ("terminations", "?"))
        )
        observations = [
            np.zeros((steps + 1, *leaf.shape), leaf.dtype)
            if leaf.path in self._absent
            else _checked_leaf(stored["observations"], leaf, "observation", steps + 1)
            for leaf in self._leaves
        ]
        samples = self._samples(stored["actions"], steps)
        infos = stored["infos"] or {}
        # A recording may go on after its task is done, but the env's own episode would not.
        kept = int(terminated.argmax()) + 1 if terminated.any() else steps
        if self._spec.masked:
            observations.append(self._masks(stored["observations"], infos, samples[:kept], steps))
        return Episode(
            observations=[leaf[: kept + 1] for leaf in observations],
            samples=samples[:kept],
            reward=reward[:kept],
            terminated=terminated[:kept],
            truncated=(np.arange(kept) == kept - 1) & ~terminated[:kept],
            infos={key: _step_numbers(infos, key, steps)[:kept] for key in info_keys},
        )

    def _samples(self, stored: Any, steps: int) -> np.ndarray:
        """The actions, which must be within their bounds, as a policy's samples."""
        actions = self._actions
        given = np.zeros((steps, actions.width))
        for leaf, columns in zip(actions.leaves, actions.columns, strict=True):
            own = given[:, columns] = _checked_leaf(stored, leaf, "action", steps).reshape(steps, -1)
            low, high, room = actions.low[columns], actions.high[columns], _ROUNDING * actions.radius[columns]
            if len(outside := np.argwhere((own < low - room) | (own > high + room))):
                step, entry = outside[0]
                other_fix = ", or raise action_bound" if self._spec.action_bound else ""
                raise _Flaw(
                    f"has {own[step, entry]:g} in {leaf.label('action')} at step {step}, where the env takes values "
                    f"{_range(low[entry], high[entry])}. Clip the dataset's actions as the env did{other_fix}"
                )
        return actions.as_samples(given.clip(actions.low, actions.high)).astype(np.float32)

    def _masks(self, observations: Any, infos: Mapping[str, Any], samples: np.ndarray, steps: int) -> Any:
        """[T + 1, options] from where an env gives them: its observation, or else its info."""
        holder = observations if masks.has_mask_key(self._spec.observation_space) else infos
        if masks.KEY not in holder:
            raise _Flaw(
                f"has no {masks.KEY} in its infos, and the env has action masks. Record it with corral record, or "
                "with that key in each info and record_infos=True"
            )
        given, form = holder[masks.KEY], masks.MaskForm(self._spec.action_space)
        if (
            isinstance(given, Mapping) and self._spec.action_space["kind"] != "Dict"
        ):  # How infos store a tuple.
            given = tuple(given[key] for key in sorted(given, key=lambda key: (len(key), key)))
        try:
            legal = form.read(given, (steps + 1,))
        except masks.BadMask as problem:
            raise _Flaw(f"has an action mask that {problem}. Store one with each observation") from None
        taken = samples[:, : len(form.sizes)].astype(int) + np.cumsum([0, *form.sizes[:-1]])
        if not (allowed := np.take_along_axis(legal[: len(taken)], taken, axis=1).all(axis=1)).all():
            raise _Flaw(f"takes an action that its mask forbids, at step {allowed.argmin()}. Leave it out")
        legal[~form.has_legal(legal)] = True  # After an episode's end there may be nothing left to do.
        return legal

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        """Minari and its formats' libraries raise errors of all kinds for a damaged file."""
        try:
            yield
        except ConfigError:
            raise
        except ImportError as error:
            raise self._refusal(f"needs a library that is missing: {str(error).rstrip('.')}") from None
        except Exception as error:
            cause = f"{type(error).__name__}: {str(error).rstrip('.')}"
            raise self._refusal(f"cannot be read ({cause}). Record or download it again") from None

    def _refusal(self, problem: str) -> ConfigError:
        return ConfigError(printable(f"The dataset {self.folder} {problem}."))


def find_dataset(name: str) -> Path:
    """The folder that a path or the id of a local dataset stands for."""
    for folder in (Path(name), datasets_root() / name):
        if _has_metadata(folder / "data") or _has_metadata(folder):
            return storage.real_path(folder)
    raise ConfigError(
        f"demonstrations is {name!r}, but there is no Minari dataset in that folder, nor one with that id under "
        f"{datasets_root()}. Corral downloads nothing: `minari download ID` does, and `corral record` makes one."
    )


def datasets_root() -> Path:
    """Where Minari keeps datasets by their ids. Its own function for this would create the folder."""
    return Path(os.environ.get("MINARI_DATASETS_PATH", os.path.expanduser("~/.minari/datasets")))  # noqa: PTH111


def require_minari(purpose: str, *others: str) -> None:
    try:
        for module in ("minari", *others):
            importlib.import_module(module)
    except ImportError:
        raise ConfigError(f"{purpose} needs Minari. Run: pip install 'minari[hdf5]' pillow") from None


def require_same_dataset(state: Arrays, changes: Arrays, name: str | None) -> None:
    """Refuse to give a learner the state of one that has learned from other demonstrations."""
    if CHECKSUM in changes and not (changes[CHECKSUM] == state[CHECKSUM]).all():
        raise ConfigError(
            f"The dataset {name} no longer holds the episodes that this run has learned from. Put those back, or "
            "resume with demonstrations set to where they are now, or start a new run with init."
        )


def _has_metadata(folder: Path) -> bool:
    return storage.is_file(folder / "metadata.json")


def _by_path(space: Any) -> dict[tuple, Leaf]:
    return {leaf.path: leaf for leaf in spaces.leaves(spaces.describe(space))}


def _form(leaf: Leaf) -> tuple:
    """What must agree between a dataset's leaf and the env's. The width of their numbers need not."""
    kind = leaf.space["kind"]
    if kind in CHOICE_KINDS:
        return kind, leaf.shape, [part.tolist() for part in spaces.categories(leaf)]
    return kind, leaf.shape, np.dtype(leaf.dtype).kind == "f"


def _have_same_bounds(one: Leaf, other: Leaf) -> bool:
    """Other bounds mean other units. An open side tells nothing."""
    for side in ("low", "high") if one.space["kind"] == "Box" else ():
        first, second = one.space[side].astype(float), other.space[side].astype(float)
        is_open = np.maximum(abs(first), abs(second)) >= UNBOUNDED
        if not (is_open | np.isclose(first, second, rtol=_ROUNDING)).all():
            return False
    return True


def _listed(root: str, leaves: Sequence[Leaf]) -> str:
    return ", ".join(f"{leaf.label(root)} as a {spaces.summary(leaf.space)}" for leaf in leaves)


def _range(low: Any, high: Any) -> str:
    def brief(values: Any) -> str:
        distinct = np.unique(values)
        return f"{distinct[0]:g}" if len(distinct) == 1 else np.array2string(np.ravel(values), threshold=8)

    return f"from {brief(low)} to {brief(high)}"


def _checked_leaf(tree: Any, leaf: Leaf, root: str, rows: int) -> np.ndarray:
    values = _checked_values(spaces.pick(tree, leaf.path), leaf.label(root), (rows, *leaf.shape), leaf.dtype)
    if leaf.space["kind"] in CHOICE_KINDS:
        (sizes, starts), flat = spaces.categories(leaf), values.reshape(rows, -1)
        if len(outside := np.argwhere((flat < starts) | (flat >= starts + sizes))):
            step, entry = outside[0]
            raise _Flaw(
                f"has {flat[step, entry]} in {leaf.label(root)} at step {step}, where the env has a "
                f"{spaces.summary(leaf.space)}. Leave it out"
            )
    return values


def _checked_values(stored: Any, label: str, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """In the `dtype`. They must be finite there, and whole numbers must not change."""
    given = np.asarray(stored)
    if given.shape != shape:
        raise _Flaw(
            f"has {label} of shape {given.shape}, and needs {shape}. Store one more observation than actions, "
            "rewards and terminations"
        )
    with np.errstate(all="ignore"):
        values = given.astype(dtype, copy=False)
    is_sound = np.isfinite(values) if values.dtype.kind == "f" else values == given
    if not is_sound.all():
        place = tuple(np.argwhere(~is_sound)[0])
        raise _Flaw(
            f"has {given[place]:g} in {label} at step {place[0]}, which is no finite {values.dtype.name}. Leave it out"
        )
    return values


def _step_numbers(infos: Mapping[str, Any], key: str, steps: int) -> np.ndarray:
    """[T] from a column of the infos, which may begin with the reset's."""
    columns = {
        name: np.asarray(column)
        for name, column, _ in info_numbers.entries(infos, nested=True)
        if name == key
    }
    column = columns.get(key, np.zeros(0))
    if column.size not in (steps, steps + 1) or column.dtype.kind not in "biuf":
        raise _Flaw(
            f"has no number for each step under {key!r} in its infos, and your code reads batch.info[{key!r}]. "
            "Record it with record_infos=True"
        )
    return np.nan_to_num(column.ravel()[-steps:].astype(np.float32), posinf=0, neginf=0)
