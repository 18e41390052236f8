"""What the open parts cost: an algorithm on `corral.Algorithm`, which is TD3 here, and an idle callback.

python benchmarks/extending.py [--rounds N]
"""

import argparse
import copy
import tempfile
import time
from typing import Any

from rounds import Contender, Tick, compare, print_table
from training import corral_training, peer
from updates import mlp, population_updates, print_speeds

import corral
from corral.devices.machine import usable_cores

MEMBERS = 16
ON_TORCH = {"engine": "torch", "device": "cpu"}
"""TD3 also has a kernel, which a user's algorithm has not."""


def td3_loop(tick: Tick, threads: int) -> None:
    """Only gradient steps, agent after agent, on a batch that is ready."""
    import torch

    torch.set_num_threads(threads)
    agents = [_td3_agent(torch) for _ in range(MEMBERS)]
    while True:
        for moves_actor in (True, False):
            for update in agents:
                update(moves_actor)
        tick(2 * MEMBERS)


def _td3_agent(torch: Any) -> Any:
    actor = torch.nn.Sequential(mlp(torch, 3, 1, torch.nn.ReLU), torch.nn.Tanh())
    critics = torch.nn.ModuleList([mlp(torch, 4, 1, torch.nn.ReLU) for _ in range(2)])
    target_actor, target_critics = copy.deepcopy(actor), copy.deepcopy(critics)
    followed = [*actor.parameters(), *critics.parameters()]
    followers = [*target_actor.parameters(), *target_critics.parameters()]
    optimisers = {
        network: torch.optim.Adam(network.parameters(), 1e-3, fused=True) for network in (actor, critics)
    }
    observations, successors = torch.randn(2, 64, 3)
    actions, rewards = torch.randn(2, 64, 1)

    def descend(network: Any, loss: Any) -> None:
        optimisers[network].zero_grad()
        loss.backward(inputs=optimisers[network].param_groups[0]["params"])
        optimisers[network].step()

    def update(moves_actor: bool) -> None:
        with torch.no_grad():
            noise = (0.2 * torch.randn_like(actions)).clamp(-0.5, 0.5)
            following = torch.cat([successors, (target_actor(successors) + noise).clamp(-1, 1)], dim=-1)
            target = rewards + 0.99 * torch.minimum(*(critic(following) for critic in target_critics))
        taken = torch.cat([observations, actions], dim=-1)
        descend(critics, sum(((critic(taken) - target) ** 2).mean() for critic in critics))
        if moves_actor:
            descend(actor, -critics[0](torch.cat([observations, actor(observations)], dim=-1)).mean())
            with torch.no_grad():
                torch._foreach_lerp_(followers, followed, 0.005)

    return update


def idle_callback_share() -> float:
    """Of the PPO workload. Two runs could not tell so small a difference, so the callback is called many times."""
    copies = 10_000
    marks = []

    def mark(_training: Any, _run: Any) -> None:
        marks.append(time.perf_counter())

    callbacks = [mark, *[lambda training, run: None] * copies, mark]
    with tempfile.TemporaryDirectory() as out:
        config = corral.Config(
            env="HalfCheetah-v5", steps=100_000, ppo={"minibatch": 64}, callbacks=callbacks, out=out
        )
        with corral.Training(config) as training:
            *_, last = training
            started = time.perf_counter()
            for _ in range(1000):
                assert training.run
            standing_s = (time.perf_counter() - started) / 1000
    calls_s = sum(marks[1::2]) - sum(marks[::2])
    rows = len(marks) // 2
    return (calls_s / copies + rows * standing_s) / (last.elapsed_s - calls_s)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    for env, width in (("HalfCheetah-v5", 256), ("Pendulum-v1", 64)):
        workload = {"env": env, "algo": "td3", "width": width}
        entries = {
            "Corral": [Contender(corral_training, workload | ON_TORCH)],
            "Stable-Baselines3": peer("stable_baselines3", workload),
        }
        results = compare(entries, rounds, 1.5)
        rows = [[one, f"{results.rate(one):,.0f}", f"{results.ratio('Corral', one):.2f}x"] for one in entries]
        print_table([f"TD3-{width}", "Steps/s", "Corral's ratio"], rows)
    entries = {
        "Loop over agents": [
            Contender(td3_loop, {"threads": count}) for count in sorted({1, usable_cores()})
        ],
        "Corral": [Contender(population_updates, {"algo": "td3", "members": MEMBERS} | ON_TORCH)],
    }
    print_speeds(f"TD3-64, {MEMBERS} members", compare(entries, rounds, 0.5))
    print(
        f"An idle callback, with the Run that it is given, takes {idle_callback_share():.3%} of the PPO workload."
    )


if __name__ == "__main__":
    main()
