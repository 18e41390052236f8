"""Learning from fragments: the batch of advantages and targets that a fragment becomes."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from corral.config.algorithms import MOST_EPOCHS, OnPolicyConfig
from corral.data.shared import Arrays
from corral.data.tensors import contiguous, copied, is_tensor, library_of, like, picked, to_numpy
from corral.devices.memory_account import Need, Use
from corral.errors import ConfigError
from corral.learning import returns, symmetry
from corral.learning.experience import Experience
from corral.learning.fragment import Fragment
from corral.learning.fused_unrolling import unroll_memory
from corral.learning.learner import Learner
from corral.policy import noise
from corral.policy.normaliser import LIMIT, normalise

ESTIMATES = ("log_probability", "advantage", "target", "value")
"""The fields that a `Batch` has only from fragments."""
COST_FIELDS = ("cost", "cost_advantage", "cost_target")
"""The tables of a batch that come of an algorithm's `costs`."""
OLD_NORMAL = "old_normal"
"""The table of the policy's means and then its deviations before the update, from which an exact KL is found."""
_EVERY_STEP = np.s_[:, None, None]


class Samples(NamedTuple):
    """The columns of a batch's `samples` table, in the order that the kernels read them."""

    log_probability: Any
    """Of the action, under the weights that the update starts from."""
    advantage: Any
    target: Any
    """What the critic should say."""
    valid: Any
    """1, or 0 for a step that was no transition."""
    value: Any
    """What the critic said before the update."""


class _Steps(NamedTuple):
    """What advantages are made from: all arrays or all tensors, [P, N, T] unless noted."""

    reward: Any
    values: Any
    next_values: Any
    terminated: Any
    truncated: Any
    valid: Any
    gamma: Any
    gae_lambda: Any
    """[P] both."""
    ratio: Any
    """Of the present policy's probabilities to those of the one that acted, or None."""


@dataclass(frozen=True)
class PreparedFragment:
    """A fragment, ready for gradient steps."""

    tables: Arrays
    """Each member's n samples, env after env, as [P, n, ...]: normalised `features`, `actions` and `samples`.

    A trunk adds the leaves `raw.<i>` in their own dtype, the `memory` before each step, and where an episode `starts`.
    The user's own losses add each step's `reward`, whether it is `continuing`, and the `next_inputs` that it led to,
    and all that they have requested.
    Action masks add `mask`, and for those losses `next_mask`.
    """
    explained_variance: np.ndarray
    """[P] the share of the targets' variance that the critic explained."""


Values = Callable[[Any, np.ndarray], Any]
"""A critic: [rows] from its inputs [rows, width] and their members [rows], which are in rising order."""
LogProbability = Callable[[Any, Any, Any], Any]
"""[P, N, T] under the present weights, from the networks' inputs, which have one step more, actions and any masks."""
Signal = Callable[[Arrays], Any]
"""A number for each transition [P, n], from a `PreparedFragment`'s tables with the networks' `inputs` and `valid`."""


class Signals(NamedTuple):
    """What an algorithm makes of a fragment before its advantages are estimated. Each is optional."""

    rewards: Signal | None = None
    """In place of the env's, and in the same units."""
    costs: Signal | None = None
    """A second signal, which gets advantages of its own."""
    cost_critic: Values | None = None


class FromFragments(Experience):
    """Makes each fragment into one batch with advantages, which is learned from and then dropped."""

    normalises_advantages = False
    """Whether each member's advantages get a mean of 0 and a deviation of 1 over the fragment."""

    def __init__(self, learner: Learner) -> None:
        super().__init__(learner)
        assert isinstance(self.config.algorithm, OnPolicyConfig)
        self.algorithm = self.config.algorithm
        self.fragment_steps = self.algorithm.fragment_steps
        self.samples = self.envs * self.fragment_steps
        """Of one member in one fragment."""
        self.copies = 1 + len(self.mirrors)
        """How many samples each of those becomes, with its mirror images."""
        self._spares_agent = bool(self.mirrors) and self.config.init is not None
        """A trained agent has never met the images, so they decide neither its statistics nor its values."""
        self.keeps_transitions = self.config.extra_loss is not None or self.policy.algorithm is not None
        """Whether batches have the rewards and the next observations, as the user's losses need."""
        if self.policy.memory_width:
            self.sequence_steps = self._checked_sequence_steps()
        self._order_keys = self.engine.noise_keys(self.keys(noise.Stream.BATCHES))
        self._samples_on_device = self.engine.graphed(self._samples)

    def allocate(self) -> None:
        super().allocate()
        self._returns.add_arrays(self.members, self.envs)
        if self.mirrors and self.policy.memory_width:
            shape = (self.members, self.envs, len(self.mirrors), self.policy.memory_width)
            self.state[symmetry.MEMORY] = np.zeros(shape, np.float32)

    def prepare(
        self,
        fragment: Fragment,
        critic: Values,
        signals: Signals,
        present: LogProbability | None = None,
        normal: Callable[[Any], Any] | None = None,
        likelihood: LogProbability | None = None,
    ) -> PreparedFragment:
        """Compute advantages with the normaliser as it stands, then bring it up to date.

        Given the `present` policy, the targets are V-trace's, for a fragment that older weights collected.
        `normal` makes the table `OLD_NORMAL` from the networks' inputs [P, N, T, width].
        By its `likelihood`, a trained agent leaves out the mirror images that are far from what it does.
        """
        played, fragment = fragment, symmetry.with_images(fragment, self.mirrors, self.state)
        # Only a time limit's final observation has a value, but the user's loss may look at any.
        ends = np.nonzero(fragment.ended & fragment.valid if self.keeps_transitions else fragment.timed_out)
        tables, inputs, final_inputs = self._read(fragment, ends)
        tables |= self._masks(fragment, ends)

        actions = fragment.extras["sample"]  # The batch is made where these are.
        rewards = symmetry.repeated(self._rewards(played), self.copies)
        tables["actions"] = actions
        if normal:
            tables[OLD_NORMAL] = normal(inputs[:, :, :-1])
        if self.keeps_transitions:
            tables["next_inputs"] = copied(inputs[:, :, 1:])
            tables["next_inputs"][ends] = like(inputs, final_inputs)
            tables["reward"] = rewards.astype(np.float32)
            tables["continuing"] = (~fragment.terminated).astype(np.float32)
            tables |= self.requests.tables(fragment)
        transitions = tables | {"inputs": inputs[:, :, :-1], "valid": fragment.valid}
        if signals.rewards:
            rewards = _for_each_step(signals.rewards, transitions)
        rewards = self._scaled(rewards, played)

        log_probability = fragment.extras["log_probability"]
        ratio = None
        if present:
            acted, log_probability = log_probability, present(inputs, actions, tables.get("mask"))
            ratio = library_of(actions).exp(log_probability - acted)
        steps = _Steps(
            reward=like(actions, rewards),
            **_values(critic, inputs, final_inputs, ends, actions, self._shared),
            terminated=like(actions, fragment.terminated),
            truncated=like(actions, fragment.truncated),
            valid=like(actions, fragment.valid),
            gamma=like(actions, self._setting("gamma")),
            gae_lambda=like(actions, self._setting("gae_lambda")),
            ratio=ratio,
        )
        make_samples = self._samples_on_device if is_tensor(actions) else self._samples
        tables["samples"], explained = make_samples(steps, log_probability)
        if self._spares_agent and likelihood:
            now = log_probability if present else likelihood(inputs, actions, tables.get("mask"))
            is_near = symmetry.within_reach(now - fragment.extras["log_probability"], self.envs)
            tables["samples"][..., Samples._fields.index("valid")] *= is_near
        if self.keeps_transitions:
            tables["reward"] = rewards.astype(np.float32)
        if signals.costs and signals.cost_critic:
            costs = like(actions, _for_each_step(signals.costs, transitions))
            values = _values(signals.cost_critic, inputs, final_inputs, ends, actions, self._shared)
            tables |= _cost_tables(steps._replace(reward=costs, **values))
        if self.algorithm.follows_rsl_rl and self._normalises:
            # It learns through the statistics that the next fragment acts with.
            features = self.features.encode(fragment.observations, self.feature_dtype)
            tables["features"] = _normalised(features, self._normaliser(), _EVERY_STEP)[:, :, :-1]
        return PreparedFragment(
            {name: _by_sample(table) for name, table in tables.items()}, to_numpy(explained).copy()
        )

    def shuffled(self, number: int, epochs: int, samples: int) -> Any:
        """[P, epochs, copies * samples] each epoch's order of the `number`th fragment's samples.

        Sequences stay whole, and each is followed by its mirror images.
        """
        length = self.sequence_steps
        # Room for the most epochs allowed keeps a member's order independent of the others' settings.
        drawn = 1 if self.algorithm.follows_rsl_rl else epochs
        order = noise.permutations(self._order_keys, number * MOST_EPOCHS, drawn, samples // length)
        if drawn < epochs:
            order = library_of(order).tile(order, (1, epochs, 1))
        if length == self.copies == 1:
            return order
        within = np.add.outer(np.arange(self.copies) * samples, np.arange(length)).ravel()
        if not is_tensor(order):
            within = within.astype(order.dtype)
        return (order[..., None] * length + like(order, within)).reshape(*order.shape[:2], -1)

    def need(self) -> Need:
        sample_bytes = (
            24 * self.architecture.critic_inputs + 2 * self.features.raw_bytes + 12 * self.policy.memory_width
        )
        sample_bytes += 6 * self.actions.options * self.policy.masked
        sample_bytes += 32 * int(np.max(getattr(self.algorithm, "epochs", 1)))  # For the samples' orders.
        batch_bytes = self.members * self.copies * self.samples * sample_bytes
        if self.mirrors:  # The fragment is copied, to lie beside its images.
            batch_bytes += self.copies * self.fragment_bytes()
        fix = f"Lower population, num_envs or {self.algorithm.prefix}fragment_steps."
        return Need("One update's batch", Use.UPDATE, batch_bytes, fix)

    def _shared(self, values: Any) -> Any:
        return symmetry.shared_with_images(values, self.copies, of_played=self._spares_agent)

    def _checked_sequence_steps(self) -> int:
        prefix = self.algorithm.prefix
        steps = min(getattr(self.algorithm, "sequence_steps", self.fragment_steps), self.fragment_steps)
        if self.fragment_steps % steps:
            raise ConfigError(
                f"{prefix}fragment_steps is {self.fragment_steps}, which sequences of "
                f"{steps} steps do not fill. Make it a multiple of {prefix}sequence_steps."
            )
        return steps

    def _samples(self, steps: _Steps, log_probability: Any) -> tuple[Any, Any]:
        """The table [P, N, T, columns] of `Samples`, and the explained variance [P]."""
        follows_rsl_rl = self.algorithm.follows_rsl_rl
        if follows_rsl_rl:  # At a time limit, it takes the last step's own value for that of the next.
            next_values = library_of(steps.values).where(steps.truncated, steps.values, steps.next_values)
            steps = steps._replace(next_values=next_values, terminated=steps.terminated & ~steps.truncated)
        advantages = standardised = returns.advantages(**steps._asdict())
        if self.normalises_advantages:
            standardised = _standardised(advantages, steps.valid, correction=self.copies * follows_rsl_rl)
        samples = Samples(
            log_probability=log_probability,
            advantage=standardised,
            target=advantages + steps.values,
            valid=steps.valid,
            value=steps.values,
        )
        if is_tensor(advantages):
            table = library_of(advantages).stack([column.float() for column in samples], dim=-1)
        else:
            table = np.stack(samples, axis=-1, dtype=np.float32)
        return table, returns.explained_variance(samples.target, advantages, steps.valid)

    def _read(
        self, fragment: Fragment, ends: tuple[np.ndarray, ...]
    ) -> tuple[Arrays, np.ndarray, np.ndarray]:
        """The tables of the observations [P, N, T, ...], and the networks' inputs.

        Those are [P, N, T + 1, width] for the fragment, and [K, width] for the final observations at the K `ends`.
        """
        normaliser = self._normaliser()
        features = self.features.encode(fragment.observations, self.feature_dtype)
        counted = features[:, : self.envs] if self._spares_agent else features
        self._observe(counted[:, :, 1:] if self.algorithm.follows_rsl_rl else counted[:, :, :-1])
        final_leaves = [picked(leaf, ends) for leaf in fragment.final_observations]
        final_features = self.features.encode(final_leaves, self.feature_dtype)
        if normaliser:
            features = _normalised(features, normaliser, _EVERY_STEP)
            final_features = _normalised(final_features, normaliser, ends[0])
        if not self.policy.has_trunk:
            return {"features": features[:, :, :-1]}, features, final_features

        observed = {"features": features, **self._raw_tables(fragment.observations)}
        if self.engine.device != "cpu":  # Once, for the values and for all epochs.
            observed = {name: self.engine.upload(table) for name, table in observed.items()}
        starts = np.concatenate([np.zeros_like(fragment.ended[..., :1]), fragment.ended], axis=-1)
        memory = fragment.extras.get("memory", np.zeros((*fragment.ended.shape, 0), np.float32))
        inputs, final_inputs, unrolled = self._unroll(
            self.state["parameters"][:, self.architecture.parts.columns("trunk")],
            observed=list(observed.values()),
            first_memory=memory[:, :, 0],
            starts=starts,
            finally_observed=[final_features, *self._raw_tables(final_leaves).values()],
            ends=ends,
        )
        if symmetry.MEMORY in self.state:
            symmetry.remember_images(memory, unrolled, fragment, self.state)
        tables = {name: table[:, :, :-1] for name, table in observed.items()}
        return tables | {"memory": memory, "starts": starts[..., :-1]}, inputs, final_inputs

    @functools.cached_property
    def _unroll(self) -> Callable[..., tuple[Any, Any, Any]]:
        """The engine's way to run the trunk over a fragment."""
        memory = self.architecture.lone_memory
        if memory and self.engine.name == "fused":
            return functools.partial(unroll_memory, memory, self.engine.threads)
        from corral.learning.unrolling import compiled_encoding, unroll_trunk

        trunk = self.architecture.trunk
        assert trunk is not None
        compiles = self.config.compile and self.engine.device == "cpu" and self.features.raw
        compiled = compiled_encoding(self.architecture) if compiles else None
        return functools.partial(unroll_trunk, trunk, self.engine, compiled)

    def _masks(self, fragment: Fragment, ends: tuple[np.ndarray, ...]) -> Arrays:
        """The tables [P, N, T, options] of the action masks, if there are any."""
        if not self.policy.masked:
            return {}
        masks = self.policy.mask_in(fragment.observations)
        if not self.keeps_transitions:
            return {"mask": masks[:, :, :-1]}
        next_mask = copied(masks[:, :, 1:])
        next_mask[ends] = self.policy.mask_in(fragment.final_observations)[ends]
        return {"mask": masks[:, :, :-1], "next_mask": next_mask}

    def _scaled(self, rewards: np.ndarray, fragment: Fragment) -> np.ndarray:
        """Rewards over the running deviation of the discounted return."""
        if not self.algorithm.normalise_rewards:
            return rewards
        self._returns.observe(rewards[:, : fragment.reward.shape[1]], fragment, self._setting("gamma"))
        return np.clip(rewards * self._returns.scale[:, None, None], -LIMIT, LIMIT)


def _values(
    critic: Values,
    inputs: Any,
    final_inputs: Any,
    ends: tuple[np.ndarray, ...],
    template: Any,
    shared: Callable[[Any], Any],
) -> Arrays:
    """The `values` and `next_values` of `_Steps`, like the template, from the inputs that `_read` gives."""
    owners = np.repeat(np.arange(len(inputs)), inputs.shape[1] * inputs.shape[2])
    values = like(template, critic(contiguous(inputs).reshape(len(owners), -1), owners))
    values = values.reshape(inputs.shape[:-1])
    next_values = copied(values[..., 1:])
    next_values[ends] = like(template, critic(final_inputs, ends[0]))
    return {"values": shared(values[..., :-1]), "next_values": shared(next_values)}


def _for_each_step(signal: Signal, transitions: Arrays) -> np.ndarray:
    """[P, N, T] with 0 for a step that was no transition."""
    valid = transitions["valid"]
    numbers = signal({name: _by_sample(table) for name, table in transitions.items()})
    return np.where(valid, to_numpy(numbers).reshape(valid.shape), 0).astype(float)


def _cost_tables(steps: _Steps) -> Arrays:
    advantages = returns.advantages(**steps._asdict())
    tables = dict(zip(COST_FIELDS, (steps.reward, advantages, advantages + steps.values), strict=True))
    return {name: one.float() if is_tensor(one) else one.astype(np.float32) for name, one in tables.items()}


def _normalised(features: Any, normaliser: Arrays, members: Any) -> Any:
    """It overwrites the features. `members` is the index that lines the normaliser's arrays [P, F] up with them."""
    return normalise(features, **{name: like(features, array)[members] for name, array in normaliser.items()})


def _standardised(advantages: Any, valid: Any, correction: int) -> Any:
    """Standardise each member's advantages over its valid steps. The others are 0, before and after."""
    flat = contiguous(advantages).reshape(len(advantages), -1)
    counted = valid.reshape(flat.shape)
    count = counted.sum(axis=1, keepdims=True).clip(min=1)
    centred = (flat - flat.sum(axis=1, keepdims=True) / count) * counted
    divisor = (count - correction).clip(min=1)
    deviation = library_of(flat).sqrt((centred**2).sum(axis=1, keepdims=True) / divisor)
    return (centred / (deviation + 1e-8)).reshape(advantages.shape)


def _by_sample(table: np.ndarray) -> np.ndarray:
    members, envs, steps, *shape = table.shape
    return contiguous(table).reshape(members, envs * steps, *shape)
