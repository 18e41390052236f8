"""DQN's speed beside Stable-Baselines3's, with the same network, batches and updates. It needs under a minute.

    python benchmarks/dqn.py [ENV] [--rounds N]

Both have Corral's default sizes, and have finished exploring. Corral's targets are double and span several steps,
which costs more than the plain ones of Stable-Baselines3.
"""

import argparse

from limit import make
from rounds import Contender, Tick, compare, print_table
from training import WARM_UP_STEPS, corral_training, ticking_callback

from corral.algorithms.dqn.settings import DQNConfig
from corral.devices.machine import usable_cores

ROUND_STEPS = 32
SHARED = {"exploration_fraction": 1e-9}


def peer_dqn(tick: Tick, env: str, threads: int) -> None:
    import torch
    from stable_baselines3 import DQN

    torch.set_num_threads(threads)
    ours = DQNConfig()
    model = DQN(
        "MlpPolicy",
        make(env),
        batch_size=ours.batch,
        train_freq=ROUND_STEPS,
        gradient_steps=round(ROUND_STEPS * ours.usual_updates_per_step),
        learning_starts=WARM_UP_STEPS,
        policy_kwargs={"net_arch": list(ours.hidden)},
        device="cpu",
        **SHARED,
    )
    model.learn(10**8, callback=ticking_callback(tick))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("env", nargs="?", default="CartPole-v1")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    own = {"warm_up_steps": WARM_UP_STEPS, "fragment_steps": ROUND_STEPS, **SHARED}
    workload = {"env": arguments.env, "algo": "dqn", "dqn": own, "log_steps": 512}
    entries = {
        "Corral": [Contender(corral_training, workload)],
        "Stable-Baselines3": [
            Contender(peer_dqn, {"env": arguments.env, "threads": threads})
            for threads in sorted({1, usable_cores()})
        ],
    }
    results = compare(entries, arguments.rounds, 1.0)
    rows = [[one, f"{results.rate(one):,.0f}", f"{results.ratio('Corral', one):.1f}x"] for one in entries]
    print_table([f"DQN, {arguments.env}", "Steps/s", "Corral's ratio"], rows)


if __name__ == "__main__":
    main()
