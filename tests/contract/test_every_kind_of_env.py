"""One task gives the same metrics, evaluation and transitions through every kind of env, and those of a plain loop."""

from typing import Any, NamedTuple

import numpy as np
import pytest

pytest.importorskip("pettingzoo")

from errand_envs import AllAtOnce, Batch, BatchedGame, InTurns, Runner, Single, gymnasium_batch

import corral

RULES = ["costs/fuel:sum", "speed:max", "bump:mean"]


class Kind(NamedTuple):
    env: Any
    steps: int
    """That one env takes for the four errands."""
    mean_length: float = 3
    timed_share: float = 0.5
    """Of the episodes, those in which some agent tells its `time_taken`."""
    settings: dict = {}


KINDS = {
    "single env": Kind(Single, 12),
    "Gymnasium's batch, same step": Kind(gymnasium_batch, 12, settings={"env_kwargs": {"mode": "SameStep"}}),
    "Gymnasium's batch, next step": Kind(gymnasium_batch, 12, settings={"env_kwargs": {"mode": "NextStep"}}),
    "NumPy batch": Kind(Batch, 12),
    "tensor batch": Kind(Batch, 12, settings={"env_kwargs": {"tensors": True}, "loop": "main"}),
    "loop in the worker": Kind(Batch, 12, settings={"env_kwargs": {"tensors": True}, "loop": "worker"}),
    "parallel game": Kind(AllAtOnce, 14, mean_length=3.5, timed_share=1),
    "turn-based game": Kind(InTurns, 24, mean_length=6, timed_share=1),
    "batched game": Kind(BatchedGame, 12, settings={"read_as": {"action_mask": "ignored"}}),
}


def plain_loop():
    """The means over the four errands, and the set of their transitions."""
    runner, episodes, transitions = Runner(), [], set()
    for _ in range(4):
        runner.begin()
        outcomes = []
        while not runner.is_done:
            place, mask = runner.place(), runner.mask()
            outcomes.append(outcome := runner.move(mask.argmax()))
            continuing = not outcome.terminated
            transitions.add((*place, *mask, mask.argmax(), outcome.reward, *runner.place(), continuing))
        infos = [outcome.info for outcome in outcomes]
        episodes.append(
            {
                "return": sum(outcome.reward for outcome in outcomes),
                "costs/fuel": sum(info["costs"]["fuel"] for info in infos),
                "speed": max(info["speed"] for info in infos),
                "bump": np.mean(["bump" in info for info in infos]),
                "load": infos[-1]["load"],
                "is_success": infos[-1].get("is_success", False),
                "time_taken": infos[-1].get("time_taken", np.nan),
            }
        )
    return {key: np.nanmean([episode[key] for episode in episodes]) for key in episodes[0]}, transitions


def under(prefix, numbers):
    """Without a game's returns by group."""
    return {
        name.removeprefix(prefix): float(np.squeeze(value))
        for name, value in numbers.items()
        if name.startswith(prefix) and not name.startswith(f"{prefix}return/")
    }


SEEN = []


def watching(networks, batch):
    fields = (
        batch.observation,
        batch.mask,
        batch.action,
        batch.reward,
        batch.next_observation,
        batch.continuing,
    )
    rows = np.column_stack([field.detach().numpy().reshape(len(batch.reward), -1) for field in fields])
    SEEN[:] = map(tuple, rows.tolist())
    return 0 * networks.critic(batch.critic_observation).mean()


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_a_task_is_the_same_through_every_kind_of_env(kind, tmp_path):
    means, transitions = plain_loop()
    mean_return = means.pop("return")
    assert (means["is_success"], means["time_taken"], len(transitions)) == (0.25, 2.5, 12)
    raw = {"normalise_observations": False, "normalise_rewards": False}
    config = corral.Config(
        env=kind.env,
        num_envs=2,
        steps=4 * kind.steps,
        ppo={"fragment_steps": kind.steps, "epochs": 1, "minibatch": 256, "hidden": (4,), **raw},
        extra_loss=watching,
        info_metrics=RULES,
        action_mask=True,
        backend="inline",
        threads=1,
        out=tmp_path,
        **kind.settings,
    )

    run = corral.train(config)
    evaluation = corral.evaluate(tmp_path, 8)

    assert set(SEEN) == transitions
    row = {name: run.metrics[name][0] for name in ("episodes", "return_mean", "length_mean")}
    assert row == pytest.approx({"episodes": 16, "return_mean": mean_return, "length_mean": kind.mean_length})
    assert (evaluation.mean_return, evaluation.mean_length) == pytest.approx((mean_return, kind.mean_length))
    assert under("info/", run.metrics) == pytest.approx(means)
    assert under("", evaluation.info) == pytest.approx(means)
    for counts, episodes in ((under("info_count/", run.metrics), 16), (evaluation.info_counts, 8)):
        assert counts == ({"time_taken": episodes * kind.timed_share} if kind.timed_share < 1 else {})
