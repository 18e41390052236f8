"""The run's side of the workers that train a member together: where they meet, and what a break between them means."""

import shutil
import tempfile
import uuid
import weakref
from collections.abc import Sequence
from pathlib import Path

from corral.devices.variables import MASK
from corral.errors import SimulatorError
from corral.learning.shards import Meeting, Shard
from corral.pool.incident import Incident
from corral.pool.supervisor import Pool
from corral.pool.worker import Request, WorkerFailed

_LOOPBACK = "127.0.0.1"


class ProcessGroups:
    """A group goes by the index of its first worker. A worker that has whole members is a group of one."""

    def __init__(self, pool: Pool, shards: Sequence[Shard]) -> None:
        self._pool = pool
        members = [shard.members.start for shard in shards]
        self.first_of = [members.index(member) for member in members]
        """By worker, its group."""
        self.joined: set[int] = set()
        """The workers whose present process has been sent to a meeting. It can go to no other."""
        self.proven: set[int] = set()
        """The groups that have made an update since they last lost touch."""
        self._places: dict[int, Path | tuple[str, int]] = {}
        self._folder: Path | None = None

    def workers_with(self, index: int) -> list[int]:
        """All of this worker's group."""
        return [other for other, first in enumerate(self.first_of) if first == self.first_of[index]]

    def prepare(self, index: int) -> WorkerFailed | None:
        """For a new worker: if it is the first of several, make the place at which they will meet."""
        if self.first_of[index] != index or len(self.workers_with(index)) == 1:
            return None
        address = self._address(index)
        if address == _LOOPBACK:  # A port would be open to every user of the machine.
            self._places[index] = self._private_folder() / uuid.uuid4().hex
            return None
        port = self._pool.ask({index: Request("listen", (address,))})[index]
        if isinstance(port, WorkerFailed):
            return port
        self._places[index] = address, port
        return None

    def send_to_meeting(self, index: int) -> Meeting | None:
        """What a worker needs to join its group. None if it has done so, or is alone."""
        if index in self.joined or self.first_of[index] not in self._places:
            return None
        self.joined.add(index)
        placements, workers = self._pool.placements, self.workers_with(index)
        gpus = {(placements[one].get("node"), placements[one].get(MASK)) for one in workers}
        return Meeting(self._places[self.first_of[index]], self._address(index), len(gpus) == len(workers))

    def lost_touch(self, index: int, cause: str) -> WorkerFailed:
        """The failure of a group whose workers all still live. Raises if new workers would do no better."""
        placements = self._pool.placements
        hosts = sorted({placements[one].get("host", "this machine") for one in self.workers_with(index)})
        summary = f"the workers that train one agent together on {', '.join(hosts)} lost touch"
        if self.first_of[index] not in self.proven:
            advice = " Let these nodes reach each other on every TCP port." if len(hosts) > 1 else ""
            raise SimulatorError(f"Stopping, because {summary} before their first update.{advice}\n{cause}")
        self.proven.remove(self.first_of[index])
        incident = Incident(
            worker=index,
            env=None,
            phase="update",
            cause="lost",
            summary=summary,
            output=cause,
            placement=placements[index],
        )
        return WorkerFailed(incident)

    def _address(self, index: int) -> str:
        return self._pool.placements[index].get("address", _LOOPBACK)

    def _private_folder(self) -> Path:
        if self._folder is None:
            self._folder = Path(tempfile.mkdtemp(prefix="corral-"))
            weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)
        return self._folder
