"""The entry object of a worker that holds a batched simulator and trains beside it, on its device."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from corral.collection.collector import OUTCOMES
from corral.collection.device import exchange
from corral.collection.device.exchange import ProcessGroupBroken, RolloutReport, WorkerAssignment
from corral.collection.device.rollout import Rollout
from corral.collection.goal_judge import judge_here
from corral.data.shared import Arrays
from corral.data.tensors import to_numpy
from corral.devices.machine import usable_cores
from corral.devices.memory_account import MemoryAccount, gpu_budget
from corral.errors import ConfigError, PlacementError
from corral.host import progress
from corral.host.batched.holder import BatchHolder
from corral.host.envs.build import Refusal
from corral.learning.distributed import DistributedProcessGroup, ProcessGroupLost
from corral.learning.engines import make_engine
from corral.learning.fragment import Fragment
from corral.learning.learner import Learner, Metrics
from corral.learning.shards import Meeting, ProcessGroup, Shard
from corral.learning.torch_engine import TorchEngine, usable_device
from corral.policy.acting import extras_layout
from corral.policy.architecture import bind_torch
from corral.policy.noise import Stream, stream_keys
from corral.policy.torch.device_acting import DeviceActing


class LearningWorker:
    def __init__(self, host: BatchHolder) -> None:
        self._host = host
        self._revision: int | None = None
        """Of the run's learner, when this one last took its trained arrays. None until it has."""
        self._has_collected = False
        self.call = host.call
        self.close = host.close

    def attach(self, arrays: Arrays, assignment: WorkerAssignment) -> None:
        host, config = self._host, assignment.config
        self._arrays = arrays
        threads = config.threads or max(usable_cores() // assignment.neighbours, 1)
        host.prepare(len(arrays["reward"]), "training")
        with _refusing():
            device = usable_device(exchange.workers_device(config, host.description["device"]))
            self._learner = learner = _make_learner(assignment, host.description, device, threads)
        self._shared_state = exchange.state_in(arrays, slice(None), assignment.state_shapes)
        self._torch = TorchEngine(device, threads, acting=bind_torch, precision=config.precision)
        keys = stream_keys(config.seed, Stream.ACTIONS, config.population, config.envs_per_member)
        own_keys = keys[assignment.members, assignment.envs]
        self._acting = DeviceActing(learner.architecture, own_keys, self._torch.in_arithmetic)
        self._rollout = Rollout(host, arrays, extras_layout(learner.policy), device, learner.info_keys)
        learner.warn = functools.partial(host.notices.add, 0)
        if learner.hindsight:
            learner.hindsight.judge = functools.partial(judge_here, host.simulator)
            learner.hindsight.warn = learner.warn

    def device(self) -> str:
        return self._learner.engine.device

    def listen(self, address: str) -> int:
        assert isinstance(self._learner.process_group, DistributedProcessGroup)
        return self._learner.process_group.listen(address)

    def load_replay(self, chunk: Arrays) -> None:
        self._host.progress.enter(progress.UPDATE)
        assert self._learner.replay is not None
        self._learner.replay.load(chunk)

    def take_state(self, revision: int, written: np.ndarray | None) -> None:
        """Begin from the shared state, with the replay as it was when it had `written` so many slots."""
        self._host.progress.enter(progress.UPDATE)
        with _refusing():  # Its dataset may have changed since the run began.
            self._learner.write_state(self._shared_state)
        self._revision = revision
        if self._learner.replay and written is not None:
            self._learner.replay.written[:] = written

    def collect(self, number: int, share_done: float, restart: bool, revision: int) -> RolloutReport | None:
        """Collect the run's `number`th fragment. None asks for `take_state` first."""
        if self._revision is None:
            return None
        learner, arrays, acting = self._learner, self._arrays, self._acting
        self._host.progress.enter(progress.POLICY)
        up_to_date = learner.trained if revision == self._revision else {}
        learner.write_state(
            {name: array for name, array in self._shared_state.items() if name not in up_to_date}
        )
        learner.note_progress(share_done)
        self._revision = revision
        self._restarted = restart or (number > 0 and not self._has_collected)
        if restart:
            self._rollout.restart()
        with self._torch.on_its_hardware(), _refusing():
            acting.begin(learner.weights(number), number * learner.fragment_steps, learner.fragment_steps)
            if "memory" in arrays:  # The run clears it when it replaces a member.
                acting.memory.copy_(torch.from_numpy(self._by_member(arrays["memory"])))
            final_columns = self._rollout.collect(acting)
            if "memory" in arrays:
                self._by_member(arrays["memory"])[:] = to_numpy(acting.memory)
        own_leaves = self._rollout.observations[: learner.policy.mask_position]
        for seen, table in zip(exchange.seen_in(arrays), own_leaves, strict=True):
            if seen.size:
                seen[:] = to_numpy(table[:, -1:])
        self._has_collected = True
        return RolloutReport(final_columns, self._host.notices.take(), self._restarted)

    def learn(self, number: int, meeting: Meeting | None) -> Metrics | ProcessGroupBroken:
        """Learn from that fragment, and share the result. With `meeting`, first join the process group."""
        learner, replay = self._learner, self._learner.replay
        self._host.progress.enter(progress.UPDATE)
        written = replay.written.copy() if replay else None
        if self._restarted:
            learner.forget_episodes()
        try:
            if meeting:
                assert isinstance(learner.process_group, DistributedProcessGroup)
                learner.process_group.meet(meeting, learner.config.start_timeout_s / 2)
            with self._torch.active(), np.errstate(all="ignore"), _refusing():
                metrics = learner.update(self._fragment(number), number)
        except ProcessGroupLost as error:
            return ProcessGroupBroken(str(error))
        for name, array in exchange.reported(learner.read_state(), learner.shard).items():
            self._shared_state[name][:] = array
        if replay and written is not None:
            exchange.put_slots(self._arrays, replay.copy_out(replay.span(written)))
        return metrics

    def _fragment(self, number: int) -> Fragment:
        rollout = self._rollout
        is_fused = self._learner.engine.name == "fused"

        def table(tensor: torch.Tensor) -> Any:
            return self._by_member(tensor.numpy() if is_fused else tensor)

        return Fragment(
            observations=[table(leaf) for leaf in rollout.observations],
            final_observations=[table(leaf) for leaf in rollout.finals],
            actions=[],
            extras={name: table(tensor) for name, tensor in rollout.extras.items()},
            **{name: self._by_member(self._arrays[name]) for name in OUTCOMES},
            non_finite=self._by_member(self._arrays["non_finite"].sum(axis=1)),
            final_infos={},
            final_columns={},
            infos={key: self._by_member(to_numpy(numbers)) for key, numbers in rollout.infos.items()},
            version=number,
        )

    def _by_member(self, table: Any) -> Any:
        return table.reshape(self._learner.members, self._learner.envs, *table.shape[1:])


def _make_learner(
    assignment: WorkerAssignment, description: dict[str, Any], device: str, threads: int
) -> Learner:
    config, envs = assignment.config, assignment.envs
    own_envs = envs.stop - envs.start
    size = config.envs_per_member // own_envs
    rank = envs.start // own_envs
    process_group = DistributedProcessGroup(size, rank, device) if size > 1 else ProcessGroup()
    engine = make_engine(assignment.engine, device, config, threads)
    spaces = (description["observation_space"], description["action_space"])
    # The run has counted what this worker holds on the host, but does not open its GPU.
    account = MemoryAccount([] if device == "cpu" else [gpu_budget(engine.free_bytes())])
    shard = Shard(assignment.members, envs, process_group)
    learner: Learner = config.record.make_learner(config, *spaces, engine, shard, account, assignment.policy)
    learner.overlaps = False
    engine.threads = threads
    learner.add_shaping(dict.fromkeys(assignment.shaping, 0.0))
    return learner


@contextlib.contextmanager
def _refusing() -> Iterator[None]:
    """Turn an error of the settings into a `Refusal`, after which the worker is not replaced.

    A new worker would not cure a mistake in the settings, or in the user's networks.
    """
    try:
        yield
    except (ConfigError, PlacementError) as error:
        raise Refusal(str(error)) from None
