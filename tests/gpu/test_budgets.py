"""How often training waits for the GPU, and how much it moves, for each env step and each gradient step."""

import contextlib
import warnings

import pytest
import torch
from insides import bare_trainer
from senses import FindTheSquare
from tensor_toys import Choosing
from walkers import Walkers

import corral

pytestmark = pytest.mark.gpu
ROWS = 4096
SMALL = {"hidden": (8,)}


@contextlib.contextmanager
def counting():
    """Gives a table that gets the `waits`, and on the pretend GPU the `bytes`."""
    counts = {}
    if hasattr(torch.cuda, "is_pretend"):
        from pretend_cuda.places import ledger

        waits, moved = ledger.waits.total(), ledger.bytes_moved
        yield counts
        counts |= {"waits": ledger.waits.total() - waits, "bytes": ledger.bytes_moved - moved}
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield counts
        finally:
            torch.cuda.set_sync_debug_mode("default")
    counts["waits"] = sum("synchronizing" in str(one.message) for one in caught)


def cost_of_a_fragment(**chosen):
    with bare_trainer(corral.Config(**{"backend": "inline", "random_ages": False, **chosen})) as trainer:
        for _ in range(4):  # Until all graphs are captured.
            trainer.learn(trainer.collect())
        with counting() as counts:
            trainer.learn(trainer.collect())
    return counts


def cost_of_each(units, smaller, larger):
    return {name: (larger[name] - smaller[name]) / units for name in smaller}


@pytest.mark.parametrize(("resets_itself", "most_waits"), [(True, 0), (False, 1)])
@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_an_env_step_waits_only_to_tell_a_simulator_which_rows_to_reset(algo, resets_itself, most_waits):
    own = SMALL | ({"epochs": 1} if algo == "ppo" else {"batch": 64, "updates_per_step": 1 / ROWS})
    chosen = {"env": Walkers, "num_envs": ROWS, "algo": algo, "steps": 100 * ROWS}
    chosen["env_kwargs"] = {"resets_itself": resets_itself, "episode_steps": 4}
    short, long = (
        cost_of_a_fragment(**chosen, **{algo: own | {"fragment_steps": steps}}) for steps in (4, 12)
    )
    each = cost_of_each(8, short, long)
    assert each["waits"] == most_waits
    # Rewards and flags come down, and a replay's new slots for safety. One observation is 192 bytes.
    assert each.get("bytes", 0) / ROWS < (80 if algo == "ppo" else 420)


@pytest.mark.parametrize(("algo", "batch"), [("ppo", 8192), ("sac", 256), ("sac", 8192), ("td3", 8192)])
def test_a_gradient_step_never_waits_and_moves_nothing(algo, batch):
    def own(steps):
        if algo == "ppo":
            return SMALL | {"fragment_steps": 2, "minibatch": batch, "epochs": steps}
        return SMALL | {
            "fragment_steps": 2,
            "batch": batch,
            "updates_per_step": steps / batch,
            "warm_up_steps": 0,
        }

    chosen = {"env": Walkers, "num_envs": batch // 2, "algo": algo, "steps": 10 * batch}
    few, many = (cost_of_a_fragment(**chosen, **{algo: own(steps)}) for steps in (2, 8))
    assert few == many


def test_pictures_from_the_cpu_go_up_once_and_each_half_of_the_workers_waits_once_a_step():
    chosen = {"env": FindTheSquare, "num_envs": 8, "workers": 2, "backend": "process", "channels": (4,)}
    chosen["env_kwargs"] = {"reach": 100}
    short, long = (
        cost_of_a_fragment(**chosen, ppo=SMALL | {"epochs": 1, "fragment_steps": steps}) for steps in (4, 12)
    )
    each = cost_of_each(8, short, long)
    assert each["waits"] <= 2
    # Every step ends an episode, so it has two frames.
    assert each.get("bytes", 0) / 8 < 2.2 * FindTheSquare().observation_space.sample().nbytes


@pytest.mark.filterwarnings("ignore:This env has no time limit")
def test_masks_and_mixed_actions_make_no_step_wait():
    chosen = {"env": Choosing, "env_kwargs": {"device": "cuda:0"}, "num_envs": 64, "action_mask": True}
    short, long = (
        cost_of_a_fragment(**chosen, ppo=SMALL | {"epochs": 1, "minibatches": 1, "fragment_steps": steps})
        for steps in (4, 12)
    )
    assert cost_of_each(8, short, long)["waits"] == 0


def test_pictures_from_the_cpu_are_acted_on_by_a_cuda_graph_that_follows_the_weights(monkeypatch):
    chosen = {"env": FindTheSquare, "num_envs": 8, "workers": 2, "channels": (4,), "compile": False}
    chosen["ppo"] = SMALL | {"epochs": 1, "fragment_steps": 4, "learning_rate": 0.01}
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))

    def third_fragments_likelihoods(device):
        with bare_trainer(corral.Config(**chosen, device=device)) as trainer:
            for _ in range(2):
                trainer.learn(trainer.collect())
            replays.clear()
            return trainer.collect().extras["log_probability"].copy()

    on_cpu, on_gpu = map(third_fragments_likelihoods, ("cpu", "cuda:0"))
    assert len(replays) == 2 * 4
    assert on_gpu == pytest.approx(on_cpu, abs=1e-3)
