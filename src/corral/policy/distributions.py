"""How a network's outputs become actions: each distribution once, for NumPy and for torch.

Noise is drawn for a whole fragment at once. An instance samples with it in NumPy. Acting on a device, losses, loaded
policies and exports use the static methods, on tensors.

`outputs` is [..., outputs], and a sample is [..., width] in the network's units.
"""

import abc
import math
from typing import Any

import numpy as np

from corral.data.tensors import is_tensor, library_of, loaded_torch
from corral.policy.actions import Actions
from corral.policy.noise import Draws

HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)
_SMALLEST_RADIUS = 1e-6
"""Stands for that of a dimension whose bounds are equal, so that densities stay finite."""
LOG_STD_CENTRE = -1.5
LOG_STD_RADIUS = 3.5
"""A squashed Gaussian's log standard deviation lies in (-5, 2)."""
_LOWEST_LEGAL_LOGIT = -1e30
_ILLEGAL_LOGIT = -1e35
"""Its probability is exactly 0. It is finite, so that entropies and their gradients are."""


class Distribution(abc.ABC):
    """A family of distributions over actions.

    An instance samples for some rows and steps. `log_std` [rows, continuous] is empty unless it `has_log_std`.
    """

    has_log_std = False
    """Whether its deviations are parameters of their own, beside the network."""

    @abc.abstractmethod
    def __init__(self, actions: Actions, log_std: np.ndarray, draws: Draws) -> None: ...

    @abc.abstractmethod
    def sample(self, outputs: np.ndarray, step: int) -> tuple[np.ndarray, np.ndarray | float]:
        """A sample and its log-probability. `step` counts from the first of the draws."""

    @staticmethod
    def noise(actions: Actions, draws: Draws) -> Any:
        """[rows, steps, ...] what sampling needs."""
        return draws.normal(actions.width)

    @classmethod
    @abc.abstractmethod
    def sample_with(cls, actions: Actions, outputs: Any, log_std: Any, noise: Any) -> tuple[Any, Any]:
        """`sample` on tensors [P, B, ...], with one step's `noise`. `log_std` is [P, width]."""

    @staticmethod
    @abc.abstractmethod
    def outputs(actions: Actions) -> int:
        """How many outputs the network must give."""

    @classmethod
    @abc.abstractmethod
    def mode(cls, actions: Actions, outputs: Any) -> Any:
        """The most likely sample, of an array or a tensor."""

    @classmethod
    @abc.abstractmethod
    def to_torch(cls, actions: Actions, outputs: Any, log_std: Any) -> Any:
        """The distribution as a `torch.distributions` object, whose event is one whole sample."""

    @classmethod
    def in_env_units(cls, actions: Actions, outputs: Any, log_std: Any) -> Any:
        """As `to_torch`, but over the env's actions, flattened and not yet clipped."""
        samples = cls.to_torch(actions, outputs, log_std)
        distributions = loaded_torch().distributions
        centre = outputs.new_tensor(actions.centre)
        radius = outputs.new_tensor(np.maximum(actions.radius, _SMALLEST_RADIUS))
        if isinstance(samples, distributions.Independent):
            # It stays a normal, which has a mean and an entropy.
            return _independent_normal(samples.mean * radius + centre, samples.stddev * radius)
        from corral.policy.torch.transforms import SafeTanh

        stretch = distributions.AffineTransform(centre, radius, cache_size=1)
        transforms = [SafeTanh(cache_size=1), stretch]
        return distributions.TransformedDistribution(samples.base_dist, transforms, validate_args=False)


class Gaussian(Distribution):
    """A diagonal normal distribution. The outputs are the means, and the deviations are parameters of their own."""

    has_log_std = True

    def __init__(self, actions: Actions, log_std: np.ndarray, draws: Draws) -> None:
        unit = draws.normal(actions.width)
        self._offsets = np.ascontiguousarray((unit * np.exp(log_std)[:, None]).swapaxes(0, 1))
        self._log_probabilities = _normal_log_density(unit, log_std[:, None]).T

    def sample(self, outputs: np.ndarray, step: int) -> tuple[np.ndarray, np.ndarray]:
        return outputs + self._offsets[step], self._log_probabilities[step]

    @classmethod
    def sample_with(cls, actions: Actions, outputs: Any, log_std: Any, noise: Any) -> tuple[Any, Any]:
        return outputs + noise * log_std.exp()[:, None], _normal_log_density(noise, log_std[:, None])

    @staticmethod
    def outputs(actions: Actions) -> int:
        return actions.width

    @classmethod
    def mode(cls, actions: Actions, outputs: Any) -> Any:
        return outputs

    @classmethod
    def to_torch(cls, actions: Actions, outputs: Any, log_std: Any) -> Any:
        from corral.policy.torch.transforms import DiagonalNormal

        return DiagonalNormal(outputs, log_std)

    @staticmethod
    def log_probability(actions: Actions, outputs: Any, log_std: Any, samples: Any) -> Any:
        """[...] the log-probability of recorded samples, on arrays or tensors."""
        return _normal_log_density((samples - outputs) * library_of(log_std).exp(-log_std), log_std)


class Categorical(Distribution):
    """Independent discrete choices. The outputs are their logits, one choice after another."""

    def __init__(self, actions: Actions, log_std: np.ndarray, draws: Draws) -> None:
        self._actions = actions
        self._starts = _first_logits(actions)
        self._rows = np.arange(len(draws.keys))[:, None]
        self._row_starts = self._rows * actions.options
        self._gumbel = np.ascontiguousarray(self.noise(actions, draws).swapaxes(0, 1))

    def sample(self, outputs: np.ndarray, step: int) -> tuple[np.ndarray, np.ndarray]:
        if len(self._starts) == 1:
            return self._lone_sample(outputs, step)
        choices = self.mode(self._actions, outputs + self._gumbel[step])
        log_totals = np.logaddexp.reduceat(outputs, self._starts, axis=1)
        return choices, (outputs[self._rows, choices + self._starts] - log_totals).sum(1)

    def _lone_sample(self, outputs: np.ndarray, step: int) -> tuple[np.ndarray, np.ndarray]:
        """Several times quicker. No logit passes the chosen one by more than the noise, so nothing overflows."""
        choices = (outputs + self._gumbel[step]).argmax(1, keepdims=True)
        gaps = np.subtract(outputs.T, outputs.take(choices + self._row_starts).T, order="C")
        return choices, -np.log(np.add.reduce(np.exp(gaps, out=gaps)))

    @staticmethod
    def noise(actions: Actions, draws: Draws) -> Any:
        """Gumbel noise. The largest logit after adding it is a sample."""
        log = library_of(draws.keys).log
        return -log(-log(draws.uniform(actions.options)))

    @classmethod
    def sample_with(cls, actions: Actions, outputs: Any, log_std: Any, noise: Any) -> tuple[Any, Any]:
        choices = cls.mode(actions, outputs + noise).float()
        return choices, cls.log_probability(actions, outputs, log_std, choices)

    @staticmethod
    def outputs(actions: Actions) -> int:
        return actions.options

    @classmethod
    def mode(cls, actions: Actions, outputs: Any) -> Any:
        if is_tensor(outputs):
            each = outputs.split(list(actions.categories), -1)
            return loaded_torch().stack([logits.argmax(-1) for logits in each], -1)
        choices = np.empty((len(outputs), actions.width), np.int64)
        start = 0
        for index, size in enumerate(actions.categories):
            choices[:, index] = outputs[:, start : start + size].argmax(1)
            start += size
        return choices

    @classmethod
    def to_torch(cls, actions: Actions, outputs: Any, log_std: Any) -> Any:
        """As a torch `Categorical`. A lone choice has no axis of its own, as in a Discrete space."""
        from corral.policy.torch.private import categorical

        torch = loaded_torch()
        if not actions.shape:
            return categorical(outputs)
        most = max(actions.categories)
        padded = [
            torch.nn.functional.pad(logits, (0, most - logits.shape[-1]), value=-math.inf)
            for logits in outputs.split(list(actions.categories), -1)
        ]
        each = categorical(torch.stack(padded, -2))
        return torch.distributions.Independent(each, 1, validate_args=False)

    @classmethod
    def in_env_units(cls, actions: Actions, outputs: Any, log_std: Any) -> Any:
        from corral.policy.torch.transforms import ShiftedCategorical

        from_zero = cls.to_torch(actions, outputs, log_std)
        if not actions.low.any():
            return from_zero
        start = outputs.new_tensor(actions.low).long()
        if not actions.shape:
            return ShiftedCategorical(from_zero.logits, start[0])
        each = ShiftedCategorical(from_zero.base_dist.logits, start)
        return loaded_torch().distributions.Independent(each, 1, validate_args=False)

    @staticmethod
    def log_probability(actions: Actions, outputs: Any, log_std: Any, samples: Any) -> Any:
        if is_tensor(outputs):
            each = zip(outputs.split(list(actions.categories), -1), samples.long().split(1, -1), strict=True)
            return sum(logits.log_softmax(-1).gather(-1, choice)[..., 0] for logits, choice in each)
        starts = _first_logits(actions)
        taken = np.take_along_axis(outputs, samples.astype(np.int64) + starts, axis=-1)
        return (taken - np.logaddexp.reduceat(outputs, starts, axis=-1)).sum(-1)


class Mixed(Distribution):
    """A `Categorical` for the choices, and independent of it a `Gaussian` for the rest. The logits come first."""

    has_log_std = True
    _values: type[Distribution] = Gaussian

    def __init__(self, actions: Actions, log_std: np.ndarray, draws: Draws) -> None:
        self._actions = actions
        self._choices = Categorical(actions.only_choices, log_std, draws)
        self._continuous = self._values(actions.only_continuous, log_std, draws.others())

    def sample(self, outputs: np.ndarray, step: int) -> tuple[np.ndarray, np.ndarray]:
        logits, means = _split(outputs, self._actions.options)
        choices, of_choices = self._choices.sample(logits, step)
        values, of_values = self._continuous.sample(means, step)
        return _joined(choices, values), of_choices + of_values

    @staticmethod
    def noise(actions: Actions, draws: Draws) -> Any:
        gumbel = Categorical.noise(actions.only_choices, draws)
        return _joined(gumbel, Gaussian.noise(actions.only_continuous, draws.others()))

    @classmethod
    def sample_with(cls, actions: Actions, outputs: Any, log_std: Any, noise: Any) -> tuple[Any, Any]:
        logits, means = _split(outputs, actions.options)
        gumbel, unit = _split(noise, actions.options)
        choices, of_choices = Categorical.sample_with(actions.only_choices, logits, log_std, gumbel)
        values, of_values = cls._values.sample_with(actions.only_continuous, means, log_std, unit)
        return _joined(choices, values), of_choices + of_values

    @staticmethod
    def outputs(actions: Actions) -> int:
        return actions.options + actions.continuous

    @classmethod
    def mode(cls, actions: Actions, outputs: Any) -> Any:
        logits, means = _split(outputs, actions.options)
        return _joined(Categorical.mode(actions.only_choices, logits), means[..., : actions.continuous])

    @classmethod
    def to_torch(cls, actions: Actions, outputs: Any, log_std: Any) -> Any:
        from corral.policy.torch.transforms import Joint

        logits, means = _split(outputs, actions.options)
        choices = Categorical.to_torch(actions.only_choices, logits, log_std)
        return Joint(choices, cls._values.to_torch(actions.only_continuous, means, log_std))

    @classmethod
    def in_env_units(cls, actions: Actions, outputs: Any, log_std: Any) -> Any:
        from corral.policy.torch.transforms import Joint

        logits, means = _split(outputs, actions.options)
        choices = Categorical.in_env_units(actions.only_choices, logits, log_std)
        return Joint(choices, cls._values.in_env_units(actions.only_continuous, means, log_std))

    @staticmethod
    def log_probability(actions: Actions, outputs: Any, log_std: Any, samples: Any) -> Any:
        logits, means = _split(outputs, actions.options)
        choices, values = _split(samples, len(actions.categories))
        of_choices = Categorical.log_probability(actions.only_choices, logits, log_std, choices)
        return of_choices + Gaussian.log_probability(actions.only_continuous, means, log_std, values)


class Normal(Distribution):
    """A diagonal normal distribution whose outputs are the means, and then the standard deviations."""

    def __init__(self, actions: Actions, log_std: np.ndarray, draws: Draws) -> None:
        self._width = actions.width
        self._unit = draws.normal(actions.width)

    def sample(self, outputs: np.ndarray, step: int) -> tuple[np.ndarray, np.ndarray | float]:
        unit = self._unit[:, step]
        deviation = outputs[:, self._width :]
        with np.errstate(divide="ignore"):  # An algorithm may explore with no noise at all.
            return outputs[:, : self._width] + deviation * unit, _normal_log_density(unit, np.log(deviation))

    @classmethod
    def sample_with(cls, actions: Actions, outputs: Any, log_std: Any, noise: Any) -> tuple[Any, Any]:
        mean, deviation = outputs.chunk(2, dim=-1)
        return mean + deviation * noise, _normal_log_density(noise, deviation.log())

    @staticmethod
    def outputs(actions: Actions) -> int:
        return 2 * actions.width

    @classmethod
    def mode(cls, actions: Actions, outputs: Any) -> Any:
        return outputs[..., : actions.width]

    @classmethod
    def to_torch(cls, actions: Actions, outputs: Any, log_std: Any) -> Any:
        return _independent_normal(*outputs.chunk(2, dim=-1))


class MixedNormal(Mixed):
    """As `Mixed`, with a `Normal` for the continuous values."""

    has_log_std = False
    _values = Normal

    @staticmethod
    def outputs(actions: Actions) -> int:
        return actions.options + 2 * actions.continuous


class TanhNormal(Normal):
    """The tanh of a `Normal`'s sample."""

    def sample(self, outputs: np.ndarray, step: int) -> tuple[np.ndarray, np.ndarray | float]:
        raw, log_density = super().sample(outputs, step)
        log_slope = 2 * (math.log(2) - raw - np.logaddexp(0, -2 * raw))  # log(1 - tanh(raw)^2)
        return np.tanh(raw), log_density - log_slope.sum(-1)

    @classmethod
    def sample_with(cls, actions: Actions, outputs: Any, log_std: Any, noise: Any) -> tuple[Any, Any]:
        raw, log_density = super().sample_with(actions, outputs, log_std, noise)
        return raw.tanh(), log_density - _log_slope_of_tanh(raw).sum(-1)

    @classmethod
    def mode(cls, actions: Actions, outputs: Any) -> Any:
        means = super().mode(actions, outputs)
        return means.tanh() if is_tensor(means) else np.tanh(means)

    @classmethod
    def to_torch(cls, actions: Actions, outputs: Any, log_std: Any) -> Any:
        distributions = loaded_torch().distributions
        tanh = distributions.TanhTransform(cache_size=1)
        return distributions.TransformedDistribution(
            super().to_torch(actions, outputs, log_std), tanh, validate_args=False
        )


class SquashedGaussian(TanhNormal):
    """A `TanhNormal` whose outputs are the means, and then values that are squashed into log deviations."""

    def sample(self, outputs: np.ndarray, step: int) -> tuple[np.ndarray, float]:
        """A sample, and 0 for its log-probability: only learners from replay use it, and they need none."""
        deviation = np.exp(LOG_STD_CENTRE + LOG_STD_RADIUS * np.tanh(outputs[:, self._width :]))
        return np.tanh(outputs[:, : self._width] + deviation * self._unit[:, step]), 0.0

    @classmethod
    def sample_with(cls, actions: Actions, outputs: Any, log_std: Any, noise: Any) -> tuple[Any, Any]:
        return cls.draw(*cls.mean_and_log_std(outputs), noise)

    @classmethod
    def to_torch(cls, actions: Actions, outputs: Any, log_std: Any) -> Any:
        mean, log_std = cls.mean_and_log_std(outputs)
        return super().to_torch(actions, loaded_torch().cat([mean, log_std.exp()], dim=-1), log_std)

    @staticmethod
    def draw(mean: Any, log_std: Any, unit: Any) -> tuple[Any, Any]:
        """Samples [..., width] and log-probabilities [...] from standard normal noise, with gradients.

        This is equation 21 of Haarnoja et al. (2018).
        """
        raw = mean + log_std.exp() * unit
        log_slope = _log_slope_of_tanh(raw)
        return raw.tanh(), -(0.5 * unit**2 + log_std + HALF_LOG_2PI + log_slope).sum(-1)

    @staticmethod
    def mean_and_log_std(outputs: Any) -> tuple[Any, Any]:
        mean, unbounded = outputs.chunk(2, dim=-1)
        return mean, LOG_STD_CENTRE + LOG_STD_RADIUS * unbounded.tanh()


SCORED: dict[str, type[Gaussian | Categorical | Mixed]] = {
    "gaussian": Gaussian,
    "categorical": Categorical,
    "mixed": Mixed,
}
"""Those that give the `log_probability` of recorded samples, as an actor-critic needs."""
DISTRIBUTIONS: dict[str, type[Distribution]] = {
    **SCORED,
    "mixed-normal": MixedNormal,
    "normal": Normal,
    "tanh-normal": TanhNormal,
    "squashed": SquashedGaussian,
}
"""By the names that snapshots keep."""


def scored_for(actions: Actions) -> str:
    """The name of the one in `SCORED` that suits these actions."""
    if actions.is_mixed:
        return "mixed"
    return "categorical" if actions.categories else "gaussian"


def masked(outputs: Any, mask: Any, illegal: float = _ILLEGAL_LOGIT) -> Any:
    """Outputs that start with logits, with no chance left for the options that `mask` [..., options] rules out.

    A legal option stays ahead of those even if its own logit is -inf. A mask of None changes nothing.
    """
    if mask is None:
        return outputs
    logits, rest = _split(outputs, mask.shape[-1])
    if is_tensor(logits):
        logits = loaded_torch().where(mask, logits.clamp(min=_LOWEST_LEGAL_LOGIT), illegal)
    else:
        logits = np.where(mask, np.maximum(logits, _LOWEST_LEGAL_LOGIT), illegal)
    return _joined(logits, rest) if rest.shape[-1] else logits


def for_users(name: str, actions: Actions, outputs: Any, log_std: Any, mask: Any) -> Any:
    """The `torch.distributions` object of a trained policy, whose samples have the form of the env's actions."""
    from corral.policy.torch.transforms import OverTrees

    flat = DISTRIBUTIONS[name].in_env_units(actions, masked(outputs, mask, -math.inf), log_std)
    return OverTrees(flat, actions, outputs.device) if actions.is_tree else flat


def _split(values: Any, first: int) -> tuple[Any, Any]:
    return values[..., :first], values[..., first:]


def _joined(first: Any, second: Any) -> Any:
    """Side by side, in the dtype of the second."""
    if is_tensor(second):
        return loaded_torch().cat([first.to(second.dtype), second], dim=-1)
    return np.concatenate([first, second], axis=-1, dtype=second.dtype)


def _log_slope_of_tanh(raw: Any) -> Any:
    return 2 * (math.log(2) - raw - loaded_torch().nn.functional.softplus(-2 * raw))


def _normal_log_density(unit: np.ndarray, log_std: np.ndarray) -> np.ndarray:
    """[...] the log-density of samples that lie `unit` [..., width] deviations from the mean."""
    return -(0.5 * unit * unit + (log_std + np.float32(HALF_LOG_2PI))).sum(-1)


def _independent_normal(mean: Any, deviation: Any) -> Any:
    distributions = loaded_torch().distributions
    return distributions.Independent(distributions.Normal(mean, deviation, validate_args=False), 1, False)


def _first_logits(actions: Actions) -> np.ndarray:
    """Where each choice's logits begin among the outputs."""
    return np.cumsum([0, *actions.categories[:-1]])
