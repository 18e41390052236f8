"""What training reaches on games of several agents, by exact or outside measures.

    python benchmarks/games.py [TASK ...] [--seeds N ...] [--settings JSON] [--quick]

The tasks are tictactoe, kuhn, connect-four, connect-four-tuned and spread. All but the tuned one have the
default settings, with self-play where there are opponents, and --settings adds others. A run stops at its task's time
limit, which counts start-up and not the scoring. --quick only shows that a task runs.
Needs: pip install pettingzoo mpe2 open_spiel.
"""

import argparse
import functools
import importlib
import itertools
import json
import math
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv
from rounds import print_table

import corral

TICTACTOE = "pettingzoo.classic.tictactoe_v3:env"
CONNECT_FOUR = "pettingzoo.classic.connect_four_v3:env"
SPREAD = "mpe2.simple_spread_v4:parallel_env"
LINES = [(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)]
ROLLOUTS = 100

Figures = dict[str, float]


def built(name: str) -> Any:
    module, _, factory = name.partition(":")
    return getattr(importlib.import_module(module), factory)()


def score_tictactoe(folder: Path, quick: bool) -> Figures:
    """Over every line of play that an opponent can choose against the most likely moves: how many end in a loss."""
    policy = corral.load(folder)

    @functools.cache
    def losing_lines(own: frozenset[int], other: frozenset[int], is_to_move: bool) -> int:
        if any(other.issuperset(line) for line in LINES):
            return 1
        free = set(range(9)) - own - other
        if not free or any(own.issuperset(line) for line in LINES):
            return 0
        if not is_to_move:
            return sum(losing_lines(own, other | {square}, True) for square in free)
        planes = np.stack([np.isin(range(9), list(marks)) for marks in (own, other)], axis=1)
        observation = {"observation": planes.reshape(3, 3, 2), "action_mask": np.isin(range(9), list(free))}
        return losing_lines(own | {int(policy(observation))}, other, False)

    empty: frozenset[int] = frozenset()
    return {f"Losing lines as {name}": losing_lines(empty, empty, name == "X") for name in "XO"}


class Kuhn(AECEnv):
    """OpenSpiel's Kuhn poker. A player observes its information state."""

    metadata = {"name": "kuhn"}  # noqa: RUF012
    possible_agents = ["player_0", "player_1"]  # noqa: RUF012

    def __init__(self) -> None:
        self.game = importlib.import_module("pyspiel").load_game("kuhn_poker")

    def observation_space(self, agent: str) -> spaces.Space:
        return spaces.MultiBinary(self.game.information_state_tensor_size())

    def action_space(self, agent: str) -> spaces.Space:
        return spaces.Discrete(2)

    def reset(self, seed: int | None = None, options: Any = None) -> None:
        self.position = self.game.new_initial_state()
        for card in np.random.default_rng(seed).permutation(3)[:2]:
            self.position.apply_action(int(card))
        self.agents = list(self.possible_agents)
        self.terminations = dict.fromkeys(self.agents, False)
        self.truncations = dict.fromkeys(self.agents, False)
        self.rewards = dict.fromkeys(self.agents, 0.0)
        self._cumulative_rewards = dict(self.rewards)
        self.infos = {agent: {} for agent in self.agents}
        self.agent_selection = self.agents[0]

    def observe(self, agent: str) -> np.ndarray:
        return np.array(self.position.information_state_tensor(self.possible_agents.index(agent)), np.int8)

    def step(self, action: Any) -> None:
        if self.terminations[self.agent_selection]:
            self._was_dead_step(action)
            return
        self.position.apply_action(int(action))
        if self.position.is_terminal():
            self.rewards = dict(zip(self.agents, self.position.returns(), strict=True))
            self.terminations = dict.fromkeys(self.agents, True)
            self._accumulate_rewards()
        else:
            self.agent_selection = self.agents[self.position.current_player()]


def score_kuhn(folder: Path, quick: bool) -> Figures:
    from open_spiel.python.algorithms.exploitability import exploitability
    from open_spiel.python.policy import TabularPolicy

    game = Kuhn().game
    table = TabularPolicy(game)
    seen = np.array([state.information_state_tensor() for state in table.states])
    chances = corral.load(folder).distribution(seen).probs.double().numpy()
    table.action_probability_array[:] = chances / chances.sum(axis=1, keepdims=True)
    return {"Exploitability": exploitability(game, table)}


def tree_search() -> Callable[..., int]:
    """OpenSpiel's MCTS with one random rollout for each of its simulations, as an opponent at connect four."""
    import pyspiel

    game = pyspiel.load_game("connect_four")
    bot = pyspiel.MCTSBot(game, pyspiel.RandomRolloutEvaluator(1, 0), 2.0, ROLLOUTS, 1000, True, 0, False)

    def move(agent: str, observation: dict, mask: Any) -> int:
        planes = observation["observation"][::-1]  # From the bottom up, with the mover's stones first.
        colours = (
            planes[..., 0] + 2 * planes[..., 1]
            if agent == "player_0"
            else planes[..., 1] + 2 * planes[..., 0]
        )
        position = game.new_initial_state()
        for column in an_order_of_play(colours):
            position.apply_action(column)
        return bot.step(position)

    return move


def an_order_of_play(colours: np.ndarray) -> tuple[int, ...]:
    """Columns that lead to a board [rows, columns], on which the first player's stones are 1 and the other's 2."""
    stones = np.count_nonzero(colours)

    @functools.cache
    def rest(heights: tuple[int, ...]) -> tuple[int, ...] | None:
        if sum(heights) == stones:
            return ()
        for column, height in enumerate(heights):
            if height < len(colours) and colours[height, column] == 1 + sum(heights) % 2:
                following = rest((*heights[:column], height + 1, *heights[column + 1 :]))
                if following is not None:
                    return (column, *following)
        return None

    order = rest((0,) * colours.shape[1])
    assert order is not None
    return order


def score_connect_four(folder: Path, quick: bool) -> Figures:
    figures = {}
    for name, opponent, games in (("random", "random", 1000), ("MCTS", tree_search(), 200)):
        match = corral.play(folder, opponent, 4 if quick else games, deterministic=True, workers=1)
        figures[f"Share won against {name}"] = match.wins / (match.wins + match.draws + match.losses)
    return figures


def spread_return(choose: Callable[[dict], dict], episodes: int) -> float:
    """The mean return for each agent, on the same episodes whoever plays."""
    env, total = built(SPREAD), 0.0
    for seed in range(episodes):
        observations, _ = env.reset(seed=seed)
        while env.agents:
            observations, rewards, *_ = env.step(choose(observations))
            total += statistics.fmean(rewards.values())
    return total / episodes


def assigned_moves(observations: dict) -> dict:
    """Give each agent a landmark, by the least total distance. It heads there, and allows for its momentum."""
    offsets = np.array([seen[4:10].reshape(3, 2) for seen in observations.values()])
    distances = np.linalg.norm(offsets, axis=-1)
    targets = min(itertools.permutations(range(3)), key=lambda order: distances[range(3), order].sum())
    moves = {}
    for number, (agent, seen) in enumerate(observations.items()):
        right, up = offsets[number, targets[number]] - 0.4 * seen[:2]  # It glides 0.4 times its speed.
        moves[agent] = int(np.argmax([0.1, -right, right, -up, up]))
    return moves


def score_spread(folder: Path, quick: bool) -> Figures:
    policy, generator = corral.load(folder, snapshot="last"), np.random.default_rng(0)
    players = {
        "Random": lambda observations: {agent: generator.integers(5) for agent in observations},
        "Scripted": assigned_moves,
        "Trained": lambda observations: {agent: policy(seen) for agent, seen in observations.items()},
    }
    returns = {name: spread_return(choose, 10 if quick else 200) for name, choose in players.items()}
    closed = (returns["Trained"] - returns["Random"]) / (returns["Scripted"] - returns["Random"])
    return returns | {"Share of the gap closed": closed}


class Task(NamedTuple):
    settings: dict[str, Any]
    minutes: float
    score: Callable[[Path, bool], Figures]


TUNED_FOR_CONNECT_FOUR = {
    "steps": 9_000_000,
    "num_envs": 128,
    "encoder": "flat",
    "ppo": {
        "hidden": (256, 256),
        "activation": "relu",
        "fragment_steps": 64,
        "minibatch": 512,
        "entropy_weight": 0.15,
        "gamma": 0.9,
        "gae_lambda": 0.5,
    },
}

TASKS = {
    "tictactoe": Task({"env": TICTACTOE, "self_play": True, "steps": 2_000_000}, 3, score_tictactoe),
    "kuhn": Task({"env": "games:Kuhn", "self_play": True}, math.inf, score_kuhn),
    "connect-four": Task(
        {"env": CONNECT_FOUR, "self_play": True, "population": 4, "pbt": True}, 20, score_connect_four
    ),
    "connect-four-tuned": Task(
        {"env": CONNECT_FOUR, "self_play": True, **TUNED_FOR_CONNECT_FOUR}, 20, score_connect_four
    ),
    "spread": Task({"env": SPREAD}, math.inf, score_spread),
}


def trained_and_scored(task: Task, settings: dict[str, Any], quick: bool) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        started = time.monotonic()
        with corral.Training(corral.Config(out=folder, **task.settings | settings)) as training:
            for _ in training:
                if time.monotonic() - started > 60 * task.minutes:
                    training.stop()
            figures = {"Steps": training.run.step, "Minutes": (time.monotonic() - started) / 60}
        return figures | task.score(Path(folder), quick)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tasks", nargs="*", default=[*TASKS])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--settings", type=json.loads, default={})
    parser.add_argument("--quick", action="store_true")
    arguments = parser.parse_args()
    if unknown := {*arguments.tasks} - {*TASKS}:
        parser.error(f"there is no task {unknown.pop()}")
    short = {"steps": 32, "num_envs": 2, "ppo": {"fragment_steps": 16}} if arguments.quick else {}
    for name in arguments.tasks:
        rows = {
            seed: trained_and_scored(
                TASKS[name], short | arguments.settings | {"seed": seed}, arguments.quick
            )
            for seed in arguments.seeds[: 1 if arguments.quick else None]
        }
        cells = [
            [str(seed), *(f"{round(value, 3):,}" for value in row.values())] for seed, row in rows.items()
        ]
        print_table([f"{name}, seed", *next(iter(rows.values()))], cells)


if __name__ == "__main__":
    main()
