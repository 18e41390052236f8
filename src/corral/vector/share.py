"""`share`: one batched simulator in a worker, cut into vector envs that other processes can use."""

import contextlib
import itertools
import os
import shutil
import signal
import tempfile
import threading
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self, cast

from gymnasium.error import ClosedEnvironmentError
from gymnasium.vector import AutoresetMode

from corral.config import values
from corral.config.settings import checked
from corral.config.simulators import MAX_ENVS, Source
from corral.data.steps import step_layout
from corral.errors import ConfigError, SimulatorError, also
from corral.host.batched.holder import CALL_AS_SENT
from corral.host.sharing import HOLDER
from corral.pool.incident import Incident
from corral.pool.supervisor import Pool, warn_of_incident
from corral.pool.worker import Request, WorkerFailed
from corral.vector.env import CorralVectorEnv, parse_mode
from corral.vector.link import FAILURE, SOCKET, Address, Link
from corral.vector.opening import as_list, open_pool

MAX_PARTS = 256
_LONGEST_FOLDER = 70
"""The path of a socket is limited to about 100 bytes."""
_STOP_TIMEOUT_S = 5.0


def share(
    env: Source,
    parts: int | Sequence[int],
    *,
    num_envs: int | None = None,
    autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
    deadline_s: float = 60.0,
    log_dir: str | Path | None = None,
    **settings: Any,
) -> "SharedParts":
    """Run one batched simulator in a background process, and cut it into vector envs that can be pickled.

    `parts` is a number of equal parts, or their sizes. The simulator steps when every attached part has sent
    actions; one that keeps the others waiting for `deadline_s` is detached. `settings` are those of `make_vec`,
    except `workers` and `backend`.
    """
    mode, deadline_s = parse_mode(autoreset_mode), checked("deadline_s", deadline_s, values.positive)
    if refused := sorted(settings.keys() & {"workers", "backend"}):
        raise ConfigError(f"A shared simulator is one background process. Leave {refused[0]} out.")
    listed = as_list(parts)
    sizes = checked("parts", listed or [], values.listed(values.whole(1, MAX_ENVS)))
    count = checked(
        "The number of parts", parts if listed is None else len(sizes), values.whole(1, MAX_PARTS)
    )
    if num_envs is not None:
        num_envs = checked("num_envs", num_envs, values.whole(1, MAX_ENVS))
    if sizes and num_envs not in (None, sum(sizes)):
        raise ConfigError(
            f"num_envs is {num_envs}, but the parts add up to {sum(sizes)}. Leave num_envs out."
        )
    keeper = _Keeper(env, sum(sizes) or num_envs, log_dir, {**settings, "workers": 1})
    try:
        size = keeper.pool.size
        if not keeper.pool.description["batched"]:
            raise ConfigError(
                "share needs a batched simulator, such as vector/CartPole-v1 or a factory that returns a "
                "VectorEnv. For single envs, give each process its own make_vec."
            )
        if not sizes and size % count:
            raise ConfigError(
                f"The simulator's {size} envs do not make {count} equal parts. Set num_envs, or list the sizes."
            )
        edges = [0, *itertools.accumulate(sizes or [size // count] * count)]
        return SharedParts(keeper, keeper.start(edges, deadline_s), mode)
    except BaseException:
        keeper.close()
        raise


class Part(CorralVectorEnv):
    """`reset` attaches it, also after `close`. A pickled copy starts detached."""

    def __init__(self, address: Address, mode: AutoresetMode, lease: object = None) -> None:
        self._address, self._lease = address, lease
        super().__init__(self.connect(), mode)

    def connect(self) -> Pool:
        """A new link to this part's rows."""
        return cast(Pool, Link(self._address, self._lease))

    def reset(self, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        self.closed = cast(Link, self._pool).closed = False
        return super().reset(**arguments)

    def __reduce__(self) -> tuple:
        return Part, (self._address, self.autoreset_mode)

    def _require_open(self) -> None:
        if self._pool.closed:
            raise also(
                ConfigError("This part is closed. Call reset() to attach it again."), ClosedEnvironmentError
            )


class _Lease:
    """The simulator runs until this is closed, or neither the parts nor their list is left in the owner."""

    def __init__(self, keeper: "_Keeper") -> None:
        self.close = weakref.finalize(self, keeper.close)


class SharedParts(Sequence[Part]):
    def __init__(self, keeper: "_Keeper", addresses: Sequence[Address], mode: AutoresetMode) -> None:
        self._pool, self._lease = keeper.pool, _Lease(keeper)
        self._parts = [Part(address, mode, self._lease) for address in addresses]

    @property
    def incidents(self) -> list[Incident]:
        """The last 100 failures of the simulator, oldest first."""
        return list(self._pool.incidents)

    def close(self) -> None:
        for part in self._parts:
            part.close()
        self._lease.close()

    def __getitem__(self, index: Any) -> Any:
        return self._parts[index]

    def __len__(self) -> int:
        return len(self._parts)

    def __reduce__(self) -> tuple:
        return list, (self._parts,)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _Keeper:
    """Supervises the simulator from a thread. The parts talk to its worker directly.

    They wait for this thread only in a call that may change the simulator, which goes into the pool's log.
    """

    def __init__(self, env: Source, rows: int | None, log_dir: str | Path | None, settings: dict) -> None:
        self._owner, self._closing = os.getpid(), False
        self._thread: threading.Thread | None = None
        self._serving = True
        self.pool = open_pool(env, rows, log_dir, settings, self._on_incident)
        # Only its owner can enter this folder, and so reach the socket.
        too_long = len(os.fsencode(tempfile.gettempdir())) > _LONGEST_FOLDER
        self._folder = Path(tempfile.mkdtemp(prefix="corral-", dir="/tmp" if too_long else None))

    def start(self, edges: Sequence[int], deadline_s: float) -> list[Address]:
        pool, portable = self.pool, self.pool.config.python is not None
        layout = step_layout(pool.description["observation_space"], pool.description["action_space"])
        layout[HOLDER] = ((), "i8")
        pool.attach(layout, lambda _: (False, "columns"))
        request = Request("share", (str(self._folder / SOCKET), edges, portable, deadline_s))
        self._thread = threading.Thread(target=self._supervise, args=(request,), daemon=True)
        self._thread.start()
        return [
            Address(
                folder=self._folder,
                owner=self._owner,
                number=number,
                rows=slice(start, stop),
                all_rows=pool.size,
                layout=layout,
                description=pool.description,
                portable=portable,
                placement=pool.placements[0],
            )
            for number, (start, stop) in enumerate(itertools.pairwise(edges))
        ]

    def close(self) -> None:
        if os.getpid() != self._owner:
            return
        self._closing = True
        shutil.rmtree(self._folder, ignore_errors=True)  # The worker's cue to stop serving.
        if self._thread is None:
            self.pool.close()
        elif self._thread is not threading.current_thread():
            self._thread.join(_STOP_TIMEOUT_S)
            for pid in self.pool.pids if self._serving else ():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(cast(int, pid), signal.SIGKILL)
            # Once the worker has stopped serving, the pool bounds the simulator's `close` as it does a step.
            self._thread.join(_STOP_TIMEOUT_S if self._serving else None)

    def _supervise(self, request: Request) -> None:
        reason = f"The shared simulator has stopped, because {self._folder} was removed."
        try:
            while outcome := self.pool.ask({0: request})[0]:
                if isinstance(outcome, WorkerFailed):
                    self.pool.replace(0, outcome)
                else:
                    name, message, effect = outcome
                    self.pool.changes.add(CALL_AS_SENT, name, {0: message}, effect)
        except Exception as error:
            reason = str(error)
        self._serving = False
        with contextlib.suppress(OSError):
            (self._folder / "partial").write_text(reason)
            (self._folder / "partial").rename(self._folder / FAILURE)
        self.pool.close()

    def _on_incident(self, incident: Incident, replacing: bool) -> None:
        if self._closing and replacing:
            raise SimulatorError("The shared simulator is closed.")
        warn_of_incident(incident, replacing)
