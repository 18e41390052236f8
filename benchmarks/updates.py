"""The update alone: a population in Corral against an eager PyTorch loop over agents.

    python benchmarks/updates.py [--rounds N]

Corral's side is the learner's whole update, with advantages or replay sampling. The loop's side is only
gradient steps on a batch that is ready.
"""

import argparse
import copy
import functools
import itertools
from typing import Any

from rounds import Contender, Results, Tick, compare, print_table

import corral
from corral import fused
from corral.devices.machine import usable_cores
from corral.training.building import build

PPO_64 = {"epochs": 10, "minibatch": 64}
SAC_64 = {"hidden": (64, 64), "batch": 64, "warm_up_steps": 0, "replay_steps": 100_000}


def population_updates(tick: Tick, algo: str, members: int, graphs: bool = True, **settings: Any) -> None:
    own = {"env": "HalfCheetah-v5", algo: PPO_64} if algo == "ppo" else {"env": "Pendulum-v1", algo: SAC_64}
    with build(corral.Config(algo=algo, population=members, steps=10**9, **own, **settings)) as trainer:
        fragment = trainer.collect()
        if not graphs:
            trainer.learn(fragment)
            optimiser = trainer.learner._optimiser
            optimiser.apply = functools.partial(optimiser._apply, optimiser._step)
        gradient_steps = trainer.learner.gradient_steps() if algo == "ppo" else trainer.learner.fragment_steps
        for number in itertools.count(1):
            trainer.learner.update(fragment, number)
            tick(members * gradient_steps)


def agent_loop(tick: Tick, algo: str, members: int, threads: int, device: str = "cpu") -> None:
    import torch

    torch.set_num_threads(threads)
    torch.set_default_device(device)
    agents = [(_ppo_agent if algo == "ppo" else _sac_agent)(torch) for _ in range(members)]
    while True:
        for update in agents:
            update()
        if device != "cpu":
            torch.cuda.synchronize()
        tick(members)


def mlp(torch: Any, inputs: int, outputs: int, activation: Any) -> Any:
    linear = torch.nn.Linear
    return torch.nn.Sequential(
        linear(inputs, 64), activation(), linear(64, 64), activation(), linear(64, outputs)
    )


def _ppo_agent(torch: Any) -> Any:
    actor, critic = mlp(torch, 17, 6, torch.nn.Tanh), mlp(torch, 17, 1, torch.nn.Tanh)
    log_std = torch.zeros(6, requires_grad=True)
    parameters = [*actor.parameters(), *critic.parameters(), log_std]
    optimiser = torch.optim.Adam(parameters, 3e-4, fused=True)
    observations, actions, (before, advantage, target) = (
        torch.randn(64, 17),
        torch.randn(64, 6),
        torch.randn(3, 64),
    )

    def update() -> None:
        log_probability = (-0.5 * ((actions - actor(observations)) / log_std.exp()) ** 2 - log_std).sum(-1)
        ratio = (log_probability + 3 - 0.1 * before).exp()
        policy_loss = -torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
        optimiser.zero_grad()
        (policy_loss + 0.5 * ((critic(observations)[:, 0] - target) ** 2).mean()).backward()
        torch.nn.utils.clip_grad_norm_(parameters, 0.5)
        optimiser.step()

    return update


def _sac_agent(torch: Any) -> Any:
    actor = mlp(torch, 3, 2, torch.nn.ReLU)
    critics = torch.nn.ModuleList([mlp(torch, 4, 1, torch.nn.ReLU) for _ in range(2)])
    targets, log_temperature = copy.deepcopy(critics), torch.zeros((), requires_grad=True)
    groups = (critics.parameters(), actor.parameters(), [log_temperature])
    optimisers = [torch.optim.Adam(group, 3e-4, fused=True) for group in groups]
    (observations, successors), (actions, rewards) = torch.randn(2, 64, 3), torch.randn(2, 64, 1)

    def draw(inputs: Any) -> tuple:
        mean, log_std = actor(inputs).chunk(2, dim=-1)
        noise, log_std = torch.randn_like(mean), log_std.clamp(-5, 2)
        action = (mean + log_std.exp() * noise).tanh()
        return action, -0.5 * noise**2 - log_std - 0.919 - (1 - action**2 + 1e-6).log()

    def values(networks: Any, inputs: Any, chosen: Any) -> list:
        joined = torch.cat([inputs, chosen], dim=-1)
        return [network(joined) for network in networks]

    def descend(index: int, loss: Any) -> None:
        optimisers[index].zero_grad()
        loss.backward(inputs=optimisers[index].param_groups[0]["params"])
        optimisers[index].step()

    def update() -> None:
        with torch.no_grad():
            temperature, (action, log_probability) = log_temperature.exp(), draw(successors)
            target = rewards + 0.99 * (
                torch.min(*values(targets, successors, action)) - temperature * log_probability
            )
        descend(0, sum(((value - target) ** 2).mean() for value in values(critics, observations, actions)))
        action, log_probability = draw(observations)
        descend(1, (temperature * log_probability - torch.min(*values(critics, observations, action))).mean())
        descend(2, -log_temperature * (log_probability.detach() - 1).mean())
        with torch.no_grad():
            torch._foreach_lerp_(list(targets.parameters()), list(critics.parameters()), 0.005)

    return update


def print_speeds(title: str, results: Results) -> None:
    rows = [
        [one, f"{1e6 / results.rate(one):,.1f}", f"{results.ratio(one, 'Loop over agents'):.1f}x"]
        for one in results.rates
    ]
    print_table([title, "Microseconds per member update", "Speed"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    for algo, members in (("ppo", 8), ("sac", 16)):
        size = {"algo": algo, "members": members}
        entries = {
            "Loop over agents": [
                Contender(agent_loop, {**size, "threads": n}) for n in sorted({1, usable_cores()})
            ],
            "torch engine": [Contender(population_updates, {**size, "engine": "torch", "device": "cpu"})],
            **{
                f"fused, {name}": [
                    Contender(population_updates, size, variables={"CORRAL_INSTRUCTION_SET": name})
                ]
                for name in fused.supported()
            },
            "fused, 1 thread": [Contender(population_updates, {**size, "threads": 1})],
            f"fused, {10 * members} members": [
                Contender(population_updates, {**size, "members": 10 * members})
            ],
        }
        print_speeds(f"{algo.upper()}, {members} members", compare(entries, rounds, 0.3))


if __name__ == "__main__":
    main()
