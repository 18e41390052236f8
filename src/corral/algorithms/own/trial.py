"""Tries an algorithm on a made-up batch at the start of a run, to refuse its mistakes and learn what it asks for."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from corral.algorithms.own.losses import Leaves, Losses, LossResult
from corral.errors import ConfigError
from corral.learning.batches import NOISES, trial_fields
from corral.learning.on_policy import COST_FIELDS, ESTIMATES
from corral.policy.torch.agent import StackedAgent, overriding
from corral.policy.torch.seeding import seeded
from corral.policy.torch.stacked import form_of

_LOGGED_BY_CORRAL = {
    "step",
    "member",
    "time",
    "steps_per_s",
    "simulation_share",
    "learning_share",
    "episodes",
    "transitions",
    "return_mean",
    "length_mean",
    "eval_return_mean",
    "non_finite",
    "learning_rate",
    "explained_variance",
}
_ROWS = 7
"""Unlike any usual width, so that axes which are mixed up do not fit by chance."""
_OTHER_ROWS = 59
_SHAPED_LIKE = {**dict.fromkeys(NOISES, "action"), "target_observation": "next_critic_observation"}


@dataclasses.dataclass(frozen=True)
class Findings:
    metric_names: list[str]
    followed: dict[str, str]
    """For each target network, the network that it follows."""
    prioritises: bool


def try_out(losses: Losses, names: tuple[str, ...], settings: Tensor, parameters: Tensor) -> Findings:
    """`names` are the batch's fields, and `settings` and `parameters` the members' first ones."""
    agent = losses.agent
    with _Pairings(_ROWS) as pairings:
        leaves, steps = _two_steps(losses, names, settings[:1], parameters[:1].clone())
    if pairings.found:  # It may only have been an arm's seven joints.
        _refuse_pairings(losses, names, settings[:1], parameters[:1].clone())
    results = [result for step in steps for result in step]
    prioritises = any(result.priorities for result in steps[0])
    if prioritises and "weight" not in names:
        raise agent.mistake("loss", 'calls prioritise, which needs learns_from = "replay"')
    require_steady_priorities(agent, steps[1], prioritises)
    metric_names = list(dict.fromkeys(name for result in results for name in result.metrics))
    if taken := sorted(_LOGGED_BY_CORRAL.intersection(metric_names)):
        raise agent.mistake("loss", f"logs {taken[0]}, which Corral logs itself. Choose another name")
    if losses.extra_loss and "extra_loss" not in metric_names:
        raise agent.mistake(
            "loss", 'returns no loss for "actor", to which extra_loss is added. Leave that out'
        )
    followed = dict(pair for result in results for pair in result.follows)
    _require_fitting_targets(agent, followed)

    reached = set(followed)
    with agent.blaming("loss"):
        for name, loss in (pair for result in results for pair in result.losses.items()):
            reached |= losses.gradients(leaves, name, loss, torch.ones_like(loss), trains_trunk=False).keys()
    if idle := [name for name in losses.trained if name not in {*reached, "trunk"}]:
        raise agent.mistake(
            "loss", f"gives {idle[0]} no gradient. Train it, or in build call requires_grad_(False) on it"
        )
    if len(settings) > 1:
        _require_stackable(losses, names, settings, parameters)
    return Findings(metric_names, followed, prioritises)


def require_steady_priorities(agent: StackedAgent, step: list[LossResult], prioritises: bool) -> None:
    if any(result.priorities for result in step) != prioritises:
        raise agent.mistake("loss", "calls prioritise on some steps only. Call it on all or on none")


def _require_fitting_targets(agent: StackedAgent, followed: dict[str, str]) -> None:
    shapes = agent.parts.shapes
    for target, network in followed.items():
        if list(shapes[target].values()) != list(shapes[network].values()):
            raise agent.mistake("loss", f"lets {target} follow {network}, which has other shapes")
        if target in agent.trained:
            problem = f"lets {target} follow {network}, but would train it too"
            raise agent.mistake("loss", f"{problem}. In build, call requires_grad_(False) on it")


def _two_steps(
    losses: Losses, names: tuple[str, ...], settings: Tensor, parameters: Tensor, rows: int = _ROWS
) -> tuple[Leaves, list[list[LossResult]]]:
    """Try each method, and the losses twice: as step 0, where `every` says yes, and as step 1."""
    architecture, agent, members = losses.architecture, losses.agent, len(settings)
    fields = trial_fields(architecture, names, members, rows)
    fields |= {name: fields[like].clone() for name, like in _SHAPED_LIKE.items() if name in names}
    fields["valid"] = torch.ones_like(fields["action"][..., 0])
    transitions = {name: field for name, field in fields.items() if name not in (*ESTIMATES, *COST_FIELDS)}
    flat = parameters[:, architecture.acting_columns]
    leaves = losses.leaves_of({"parameters": parameters})

    def call(method: str, number: int) -> LossResult:
        with (
            agent.blaming(method, members),
            agent.module.state.learning(keeps_changes=False),
            overriding(agent.template, _guards(agent)),
        ):
            return losses.call(method, leaves, settings, fields, number, is_trial=True)

    with seeded(0, architecture.device), torch.enable_grad():
        if not losses.is_built_in:
            with agent.blaming("act", members):
                agent.require_repeatable_acting(flat, settings, fields["critic_observation"])
        for method in ("value", "cost_value") if agent.has_method("costs") else ("value",):
            if hasattr(agent.template, method):
                with agent.blaming(method, members):
                    agent.values(flat, settings, fields["critic_observation"], method=method)
        for method in filter(agent.has_method, ("rewards", "costs")):
            with agent.blaming(method, members), agent.module.state.learning(keeps_changes=False):
                losses.signal(method, leaves.tensors, settings, transitions, is_trial=True)
        return leaves, [[call(method, number) for method in agent.algorithm.loss_order] for number in (0, 1)]


def _guards(agent: StackedAgent) -> dict[str, Callable[..., Any]]:
    """What takes the place of some of the agent's methods while a loss is tried."""

    def per_sample(method: str, *arguments: Any, **keywords: Any) -> Tensor:
        result = getattr(agent.algorithm, method)(agent.template, *arguments, **keywords)
        if not isinstance(result, Tensor) or result.ndim != 1:
            raise agent.mistake(method, f"returned {form_of(result)}. Return a tensor of shape (batch,)")
        return result

    def refuse_rewards(*_: Any, **__: Any) -> None:
        problem = "calls rewards, whose result Corral has already put in batch.reward"
        raise agent.mistake("loss", f"{problem}. Read that, or give the method another name")

    if methods := agent.algorithm._per_sample:
        return {method: functools.partial(per_sample, method) for method in methods}
    # Outside PPO and SAC, it may well be a helper that only happens to have that name.
    return {"rewards": refuse_rewards} if agent.has_method("rewards") else {}


class _Pairings(TorchFunctionMode):
    """Notes the operations that broadcast [rows] against [rows, 1], and so pair each sample with every other."""

    def __init__(self, rows: int) -> None:
        self._rows = rows
        self.found: list[str] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, rows = func(*args, **kwargs or {}), self._rows
        mixes = {(rows,), (rows, 1)} <= {one.shape for one in args if isinstance(one, Tensor)}
        if mixes and (func.__name__.endswith("_loss") or getattr(result, "shape", ()) == (rows, rows)):
            self.found.append(func.__name__)
        return result


def _refuse_pairings(losses: Losses, names: tuple[str, ...], settings: Tensor, parameters: Tensor) -> None:
    with _Pairings(_OTHER_ROWS) as pairings:
        _two_steps(losses, names, settings, parameters, _OTHER_ROWS)
    if pairings.found:
        raise ConfigError(
            f"In your code, {pairings.found[0]} gets the shapes (batch,) and (batch, 1), and so pairs each sample with "
            "every other. Sum or squeeze the last axis, as a Normal's log_prob needs. For all pairs, write "
            "x[:, None] - y[None]."
        )


def _require_stackable(losses: Losses, names: tuple[str, ...], settings: Tensor, parameters: Tensor) -> None:
    if losses.architecture.trunk:  # So it is known before the first draw if members take turns.
        losses.architecture.trunk.require_stackable()
    _two_steps(losses, names, settings[:1].repeat(2, 1), parameters[:1].repeat(2, 1))
