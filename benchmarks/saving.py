"""What it costs to record running episodes, and to save and resume a run with a full replay store.

python benchmarks/saving.py [memory]
"""

import concurrent.futures
import multiprocessing
import re
import statistics
import sys
import tempfile
import time
import types
from pathlib import Path

import numpy as np
import psutil
from gymnasium import spaces

import corral
import corral.learning.replay
from corral.runs.store import SnapshotStore
from corral.training.building import build
from corral.training.saving import EPOCH_S, Saver

FRAME = (4, 84, 84)
REPLAY_BYTES = 400e6


def recording(env: str) -> None:
    """One worker's loop with its recorder and with one that does nothing, in turn."""
    with corral.make_vec(env, 32, backend="inline") as envs:
        envs.reset(seed=0)
        host = envs._pool._workers[0]._dispatcher._entry
        recorders = (
            host._recorder,
            types.SimpleNamespace(note_actions=lambda: None, note_reset=lambda *_: None),
        )
        actions = [envs.action_space.sample() for _ in range(10)]

        def seconds(recorder: object) -> float:
            host._recorder, started = recorder, time.perf_counter()
            for one in actions:
                envs.step(one)
            return time.perf_counter() - started

        cost = statistics.median(seconds(recorders[0]) / seconds(recorders[1]) for _ in range(300)) - 1
    print(f"Recording episodes of {env} costs {cost:.1%}")


def saving(new_steps: int = 50_000) -> None:
    """`new_steps` is about twice what SAC with its default networks takes in an epoch."""
    config = corral.Config(env="HalfCheetah-v5", algo="sac", steps=10**7)
    with tempfile.TemporaryDirectory(dir=".") as folder, build(config) as trainer:
        saver, replay = Saver(SnapshotStore(Path(folder)), trainer, None), trainer.learner.replay
        times_s = []
        for _ in range(2 * replay.slots // new_steps):
            trainer.learn(trainer.collect())
            replay.written += new_steps
            started = time.perf_counter()
            saver.save_now()
            times_s.append(time.perf_counter() - started)
    slowest = max(times_s[len(times_s) // 2 :])
    print(
        f"With a million steps of replay, a save takes at most {slowest:.3f} s: {slowest / EPOCH_S:.2%} of an epoch"
    )


class Cameras:
    """A batch of pictures as tensors, so that the loop can run in its worker."""

    single_observation_space = spaces.Box(0, 255, FRAME, np.uint8)
    single_action_space = spaces.Discrete(2)
    device = "cpu"

    def __init__(self, num_envs: int) -> None:
        import torch

        self.num_envs = num_envs
        self.metadata = {"autoreset_mode": "Disabled"}
        self._frames = torch.ones(num_envs, *FRAME, dtype=torch.uint8)
        self._never = torch.zeros(num_envs, dtype=torch.bool)

    def reset(self, seed: int | None = None, options: object = None) -> tuple:
        return self._frames, {}

    def step(self, actions: object) -> tuple:
        return self._frames, self._never.float(), self._never, self._never, {}


def peaks(folder: Path, steps: int, loop: str, piece_bytes: int | None = None) -> np.ndarray:
    """Fill a replay and save it, or resume the folder. Returns the peak bytes of this process and of its worker."""
    if piece_bytes:
        corral.learning.replay.PIECE_BYTES = piece_bytes
    if folder.exists():
        training = corral.Training.resume(folder, steps=steps + 256)
    else:
        dqn = {"warm_up_steps": 10**6, "replay_steps": steps, "fragment_steps": 8}
        small = {"num_envs": 16, "workers": 1, "channels": (1,), "max_episode_steps": 10**6}
        training = corral.Training(
            corral.Config(
                env="saving:Cameras", algo="dqn", dqn=dqn, steps=steps, loop=loop, out=folder, **small
            )
        )
    with training:
        for _ in training:
            in_worker = max(peak_bytes(child.pid) for child in psutil.Process().children())
    return np.array([peak_bytes("self"), in_worker])


def peak_bytes(process: int | str) -> int:
    found = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{process}/status").read_text())
    return 1024 * int(found[1]) if found else 0


def memory(title: str, loop: str, piece_bytes: int | None = None) -> None:
    """How far the peak of resident memory lies above that of a run with a tiny replay, in sizes of the replay."""
    steps = round(REPLAY_BYTES / np.prod(FRAME))
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory(dir=".") as folder,
        concurrent.futures.ProcessPoolExecutor(1, context, max_tasks_per_child=1) as fresh,
    ):
        tiny = fresh.submit(peaks, Path(folder, "tiny"), 256, loop).result()
        saved = fresh.submit(peaks, Path(folder, "full"), steps, loop, piece_bytes).result()
        resumed = fresh.submit(peaks, Path(folder, "full"), steps, loop).result()
    results = {"resuming": resumed} if piece_bytes else {"saving": saved, "resuming": resumed}
    for deed, peak in results.items():
        own, workers = np.maximum(peak - tiny, 0) / REPLAY_BYTES
        print(
            f"{title}, {deed} 400 MB of replay peaks at {own:.2f} times its size, and {workers:.2f} in the worker"
        )


if __name__ == "__main__":
    if sys.argv[1:] != ["memory"]:
        for name in ("CartPole-v1", "HalfCheetah-v5"):
            recording(name)
        saving()
    memory("With the loop in the main process", "main")
    memory("From one chunk, as format 2 wrote it", "main", piece_bytes=2**40)
    memory("With the loop in the worker", "worker")
