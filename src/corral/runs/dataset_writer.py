"""Writes a Minari dataset, whole or not at all."""

import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from corral import storage
from corral.data.spaces import Description
from corral.errors import ConfigError
from corral.learning.datasets import datasets_root, require_minari
from corral.terminal import printable
from corral.vector.spaces import rebuild

_VERSIONED = re.compile(r"[-\w]+-v\d+")


class DatasetWriter:
    """A dataset that is yet to be written. What can be refused without its episodes is refused at once."""

    def __init__(self, out: str | Path) -> None:
        require_minari("Recording", "PIL", "h5py")
        self.folder = storage.real_path(storage.given_path("out", out))
        self.id = _id_for(self.folder)
        with storage.writing(self.folder):
            if self.folder.exists() and not (self.folder.is_dir() and not any(self.folder.iterdir())):
                raise ConfigError(
                    f"{self.folder} exists, and a dataset never replaces anything. Choose another out."
                )

    def write(
        self,
        observation_space: Description,
        action_space: Description,
        episodes: Iterable[dict],
        **details: str,
    ) -> tuple[int, int]:
        """Store episodes, each as the arguments of Minari's `EpisodeBuffer`. Returns how many, and their steps."""
        import minari
        from minari.data_collector import EpisodeBuffer
        from minari.dataset.minari_storage import MinariStorage

        spaces = _storable(observation_space, "observation"), _storable(action_space, "action")
        partial = self.folder.with_name(f".{self.folder.name[:200]}.{os.getpid()}.partial")
        try:
            with storage.writing(self.folder):
                partial.mkdir(parents=True)
                stored = MinariStorage.new(partial / "data", *spaces, jpeg_encoding=False)
                stored.update_metadata(
                    {"dataset_id": self.id, "minari_version": minari.__version__, **details}
                )
                stored.update_episodes(EpisodeBuffer(**episode) for episode in episodes)
                counts = stored.total_episodes, stored.total_steps
                for written in (*partial.rglob("*"), partial):
                    storage.flush_folder(written)
                partial.rename(self.folder)  # This fails if anything has been put there since.
                storage.flush_folder(self.folder.parent)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        return counts


def _id_for(folder: Path) -> str:
    """Under Minari's root that is the rest of the path. Elsewhere, it is the nearest id to the folder's name."""
    from minari.dataset.minari_dataset import DATASET_ID_RE

    root = storage.real_path(datasets_root())
    if not folder.is_relative_to(root):
        name = re.sub(r"[^-\w]", "_", folder.name)
        return name if _VERSIONED.fullmatch(name) else f"{name}-v0"
    name = folder.relative_to(root).as_posix()
    if not (DATASET_ID_RE.fullmatch(name) and _VERSIONED.fullmatch(folder.name)):
        raise ConfigError(
            f"Under {root} a dataset's path is its id, and Minari does not take {name!r} as one. "
            "Choose one such as pusher/expert-v0."
        )
    return name


def _storable(space: Description, root: str) -> Any:
    """The Gymnasium space. Minari would write these keys, and then fail to read them."""
    for key in _keys(space):
        if not isinstance(key, str) or "/" in key or key in ("", "."):
            raise ConfigError(
                printable(f"Minari cannot store the key {key!r} of the {root}. Rename it in a wrapper.")
            )
    return rebuild(space)


def _keys(space: Description) -> list[Any]:
    return [*space.get("keys", ()), *(key for part in space.get("parts", ()) for key in _keys(part))]
