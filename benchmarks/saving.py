"""What it costs to record running episodes, and to save a run with a full replay store.

python benchmarks/saving.py
"""

import statistics
import tempfile
import time
import types
from pathlib import Path

import corral
from corral.runs.store import SnapshotStore
from corral.training.saving import EPOCH_S, Saver
from corral.training.trainer import Trainer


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
    with tempfile.TemporaryDirectory(dir=".") as folder, Trainer(config) as trainer:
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


if __name__ == "__main__":
    for name in ("CartPole-v1", "HalfCheetah-v5"):
        recording(name)
    saving()
