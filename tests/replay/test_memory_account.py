"""A run is refused if all that it will hold does not fit together, though each part would."""

import tracemalloc

import psutil
import pytest
from short_runs import started

import corral

MB = 10**6
# A slot of CartPole's takes 32 bytes: 4 features, the action and 3 outcomes.
REPLAY_OF_96_MB = {"replay_steps": 3 * MB, "hidden": (4,)}
# The actor has a million parameters.
POLICY_OF_4_MB = {
    "hidden": (1000, 1000),
    "critic_hidden": (4,),
    "initial_weights": "small",
    "fragment_steps": 8,
}


@pytest.fixture
def start(monkeypatch):
    """Builds a run on a machine with so much memory available."""

    def start(available_mb, **settings):
        memory = psutil.virtual_memory()._replace(available=available_mb * MB)
        monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
        started(corral.Config(**{"steps": 10**9, "backend": "inline", "num_envs": 2, **settings}))

    return start


def test_priorities_count_beside_replay(start):
    start(110, env="CartPole-v1", algo="dqn", dqn=REPLAY_OF_96_MB)
    with pytest.raises(
        corral.ConfigError, match=r"Replay for .* 0\.11 GB is available\. Lower dqn\.replay_steps"
    ):
        start(110, env="CartPole-v1", algo="dqn", dqn={**REPLAY_OF_96_MB, "prioritised": True})


def test_a_worker_that_learns_on_the_cpu_holds_replay_again(start):
    sac = {"replay_steps": 5 * MB, "hidden": (4,)}  # 20 bytes a slot.
    start(150, env="tensor_toys:Aiming", algo="sac", sac=sac, loop="main")
    with pytest.raises(corral.ConfigError, match=r"Replay for .* about 0\.20 GB"):
        start(150, env="tensor_toys:Aiming", algo="sac", sac=sac, loop="worker")


def test_networks_and_replay_add_up_and_are_refused_before_either_is_allocated(start):
    wide = {"hidden": (1000, 1000), "critic_hidden": (4,)}
    start(110, env="Pendulum-v1", algo="sac", sac={**wide, "replay_steps": 1000})
    start(110, env="Pendulum-v1", algo="sac", sac={"hidden": (4,), "replay_steps": 3 * MB})
    tracemalloc.start()
    try:
        with pytest.raises(corral.ConfigError, match="the whole run"):
            start(110, env="Pendulum-v1", algo="sac", sac={**wide, "replay_steps": 3 * MB})
        assert tracemalloc.get_traced_memory()[1] < 4 * MB
    finally:
        tracemalloc.stop()


def test_past_selves_count(start):
    game = {"env": "game_envs:Hands", "self_play": True, "ppo": POLICY_OF_4_MB}
    start(150, past_selves=2, **game)
    with pytest.raises(corral.ConfigError, match=r"40 past selves .* Lower past_selves"):
        start(150, past_selves=40, **game)


@pytest.mark.gpu
def test_a_replay_on_a_gpu_is_held_to_the_gpus_memory_and_not_to_the_hosts(start):
    on_gpu = {"env": "Pendulum-v1", "algo": "sac", "device": "cuda"}
    start(10, sac={"hidden": (4,), "replay_steps": MB}, **on_gpu)
    with pytest.raises(corral.ConfigError, match=r"Replay for .* of the GPU's memory"):
        start(10, sac={"hidden": (4,), "replay_steps": 10**11}, steps=10**11, **on_gpu)
