"""The loop in the simulator's worker, on the robot-sized toy, on a GPU if there is one.

    python benchmarks/on_device.py [trainers] [members] [--rounds N] [--tiny]

`trainers` sets it beside rsl_rl, if that is installed, with the settings of Isaac Lab's legged robots. `members` times
the update of 32 agents against that of one.
"""

import argparse
import importlib.util
import itertools
import os
import sys
from pathlib import Path
from typing import Any

import torch
from rounds import Contender, Tick, compare, print_table

import corral
from corral.training.building import build

EXAMPLES = str(Path(__file__).parents[1] / "examples")
VARIABLES = {"PYTHONPATH": os.pathsep.join(filter(None, [EXAMPLES, os.environ.get("PYTHONPATH")]))}
ROWS = 4096
STEPS = 24
PPO = {
    "fragment_steps": STEPS,
    "epochs": 5,
    "minibatches": 4,
    "activation": "elu",
    "learning_rate": 1e-3,
    "learning_rate_schedule": "adaptive",
    "value_clip": 0.2,
    "value_weight": 1.0,
    "entropy_weight": 0.01,
    "max_gradient_norm": 1.0,
    "normalise_rewards": False,
}


def simulator_alone(tick: Tick, rows: int) -> None:
    from walkers import JOINTS, Walkers

    env = Walkers(rows)
    env.reset()
    actions = torch.randn(rows, JOINTS, device=env.device)
    while True:
        for _ in range(STEPS):
            _, reward, *_ = env.step(actions)
        reward.sum().item()  # Waits for the device.
        tick(STEPS)


def corral_loop(tick: Tick, rows: int, hidden: list[int]) -> None:
    steps = itertools.count()
    config = corral.Config(
        env="walkers:Walkers",
        num_envs=rows,
        steps=10**10,
        log_steps=rows * STEPS,
        ppo=PPO | {"hidden": hidden},
        precision="tf32",
    )
    corral.train(config, lambda _: tick(STEPS) if next(steps) else None)


class WalkersForRslRl:
    def __init__(self, rows: int) -> None:
        from walkers import JOINTS, Walkers

        self._env = env = Walkers(rows)
        self.num_envs, self.num_actions, self.device, self.cfg = rows, JOINTS, env.device, {}
        self._observation, _ = env.reset()

    def get_observations(self) -> Any:
        from tensordict import TensorDict

        return TensorDict({"policy": self._observation}, [self.num_envs])

    def step(self, actions: torch.Tensor) -> tuple:
        self._observation, reward, fallen, timed_out, info = self._env.step(actions)
        return (
            self.get_observations(),
            reward,
            fallen | timed_out,
            {"time_outs": timed_out, "log": info["log"]},
        )


def rsl_rl_loop(tick: Tick, rows: int, hidden: list[int]) -> None:
    from rsl_rl.runners import OnPolicyRunner

    torch.backends.cuda.matmul.allow_tf32 = True  # As Isaac Lab's script for it does.
    network = {
        "class_name": "MLPModel",
        "hidden_dims": hidden,
        "activation": "elu",
        "obs_normalization": True,
    }
    algorithm = {"class_name": "PPO", "num_learning_epochs": 5, "num_mini_batches": 4, "entropy_coef": 0.01}
    settings = {
        "num_steps_per_env": STEPS,
        "save_interval": 10**9,
        "obs_groups": {"actor": ["policy"], "critic": ["policy"]},
        "actor": network | {"distribution_cfg": {"class_name": "GaussianDistribution"}},
        "critic": network,
        "algorithm": algorithm | {"rnd_cfg": None, "symmetry_cfg": None},
    }
    env = WalkersForRslRl(rows)
    runner = OnPolicyRunner(env, settings, "logs", env.device)
    log = runner.logger.log

    def log_and_tick(**values: Any) -> None:
        log(**values)
        tick(STEPS)

    runner.logger.log = log_and_tick
    runner.learn(10**9)


def print_trainers(rounds: int, tiny: bool) -> None:
    rows = 64 if tiny else ROWS
    trainers = {"Corral": corral_loop}
    if importlib.util.find_spec("rsl_rl"):
        trainers["rsl_rl"] = rsl_rl_loop
    else:
        print("rsl_rl is not installed, so it is left out.\n")
    for hidden in [[8]] if tiny else ([64, 64], [512, 256, 128]):
        entries = {"Simulator": [Contender(simulator_alone, {"rows": rows}, variables=VARIABLES)]}
        entries |= {
            name: [Contender(loop, {"rows": rows, "hidden": hidden}, variables=VARIABLES)]
            for name, loop in trainers.items()
        }
        results = compare(entries, rounds, 0.1 if tiny else 1.0)
        simulator_ms = 1000 / results.rate("Simulator")
        table = [
            [
                name,
                f"{rows * results.rate(name):,.0f}",
                f"{1000 / results.rate(name) - simulator_ms:,.2f}",
                f"{results.ratio('Corral', name):.2f}x",
            ]
            for name in trainers
        ]
        title = f"{rows:,} rows, {'-'.join(map(str, hidden))}"
        print_table([title, "Steps/s", "Trainer's ms per step", "Corral's ratio"], table)
        if "rsl_rl" in trainers:
            print(f"Result: {title}: {results.ratio('Corral', 'rsl_rl'):.2f}x rsl_rl's steps/s")


def update_ms(members: int, rows: int, updates: int) -> float:
    own = PPO | {"hidden": (64, 64)}
    with build(corral.Config(env="walkers:Walkers", population=members, num_envs=rows, ppo=own)) as trainer:
        for _ in range(3):
            trainer.learn(trainer.collect())
        before = trainer.learning_s
        for _ in range(updates):
            trainer.learn(trainer.collect())
        return 1000 * (trainer.learning_s - before) / updates


def print_members(rounds: int, tiny: bool) -> None:
    sys.path.append(EXAMPLES)
    times = {members: update_ms(members, *(4, 1) if tiny else (128, 3 * rounds)) for members in (1, 32)}
    rows = [[str(members), f"{ms:,.1f}", f"{ms / times[1]:.1f}x"] for members, ms in times.items()]
    print_table(["Members of 128 rows, 64-64", "ms per update", "Time"], rows)
    print(f"Result: {times[32] / times[1]:.2f}x one member's {times[1]:.1f} ms")


def main() -> None:
    parts = {"trainers": print_trainers, "members": print_members}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tiny", action="store_true", help="rehearse")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"{', '.join(unknown)} is not one of {', '.join(parts)}")
    print(f"On {torch.cuda.get_device_name() if torch.cuda.is_available() else 'the CPU'}.\n")
    for name in arguments.parts:
        parts[name](arguments.rounds, arguments.tiny)


if __name__ == "__main__":
    main()
