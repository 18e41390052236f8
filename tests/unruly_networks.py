"""Encoders that an export or a rebuild could get wrong. Each takes observations of three numbers."""

import math
import random
import time

import numpy as np
import torch
from torch import nn

DRAWN_ON_IMPORT = torch.tensor(np.random.default_rng().normal(size=(3, 3)), dtype=torch.float32)


class Encoder(nn.Module):
    def __init__(self, *_):
        super().__init__()


class RareBranch(Encoder):
    def forward(self, seen):
        return -seen if (seen == 0.123456).any() else seen


class BranchOnScratch(Encoder):
    def forward(self, seen):
        scratch = torch.zeros(2)
        scratch[:1].copy_(seen.max()[None])
        return -seen if scratch.sum() == 0.123456 else seen


class BranchOnAColumn(Encoder):
    def forward(self, seen):
        first, *_ = seen.T
        return -seen if first.max() == 0.123456 else seen


class CountsMatches(Encoder):
    def forward(self, seen):
        return seen + len(seen[seen == 0.123456])


class ThroughNumpy(Encoder):
    def forward(self, seen):
        return seen + torch.from_numpy(seen.numpy() == 0.123456)


class RowByRow(Encoder):
    def forward(self, seen):
        return torch.stack([row.tanh() for row in seen])


class OtherForOneRow(Encoder):
    def forward(self, seen):
        return seen if len(seen) == 1 else -seen


class OtherForManyRows(Encoder):
    def forward(self, seen):
        return -seen if len(seen) > 2000 else seen


class Noisy(Encoder):
    def forward(self, seen):
        return seen + torch.randn_like(seen)


class OtherWhenTraced(Encoder):
    """Wrong in an export, but only for the values that `is_special` picks."""

    def forward(self, seen):
        return torch.where(self.is_special(seen), -seen, seen) if torch.jit.is_tracing() else seen


class WrongWhereTheEnvIs(OtherWhenTraced):
    def is_special(self, seen):
        return (seen - 0.5).abs() < 1e-5


class WrongFarOut(OtherWhenTraced):
    def is_special(self, seen):
        return seen > 4000


class Careful(Encoder):
    """It asserts, and branches on shapes and constants. An export holds all that matters of it."""

    def __init__(self, space):
        super().__init__()
        self.register_buffer("is_on", torch.ones(()))
        self.attention = nn.MultiheadAttention(1, 1, batch_first=True)

    def forward(self, seen):
        assert seen.shape[1] == len(seen[0]) == 3
        if not seen.isfinite().all():
            raise ValueError("The sensor is broken.")
        tokens = seen[..., None] / math.sqrt(seen.shape[-1]) if self.is_on > 0 else seen[..., None]
        positive = torch.zeros_like(seen)
        positive[seen > 0] = seen[seen > 0].sqrt()
        return self.attention(tokens, tokens, tokens)[0].flatten(1) + positive


class Drawing(nn.Module):
    """Draws constants from every global generator, and keeps them in every way. It also serves as actor or critic."""

    def __init__(self, inputs, outputs=3):
        super().__init__()
        inputs = inputs if isinstance(inputs, int) else 3
        self.layer = nn.Linear(inputs, outputs)
        self.register_buffer("order", torch.from_numpy(np.random.permutation(inputs)))
        self.register_buffer("signs", torch.randint(2, (outputs,)).bool())
        self.register_buffer("saved", torch.tensor(np.random.default_rng().normal(size=outputs)).float())
        self.shift = np.random.normal(size=inputs).astype(np.float32)
        self.gain = random.uniform(1, 3)
        self.register_buffer("inverse_gain", torch.tensor(1 / self.gain))
        self.mixing = None
        self.built_at = time.time()
        self.calls = 0

    def forward(self, seen):
        self.calls += 1
        if self.mixing is None:
            self.mixing = torch.randn(seen.shape[1], seen.shape[1])
        shifted = seen[:, self.order] @ self.mixing * self.gain + torch.from_numpy(self.shift)
        return self.layer(shifted.sin()) * (2 * self.signs - 1) + self.saved


class UnseededBuffer(Encoder):
    def __init__(self, *_):
        super().__init__()
        self.register_buffer("codes", torch.from_numpy(np.random.default_rng().integers(1000, size=3)))

    def forward(self, seen):
        return seen + self.codes


class UnseededClosure(Encoder):
    def __init__(self, *_):
        super().__init__()
        phases = [random.Random().random() for _ in range(3)]
        self.wave = lambda seen: (seen + torch.tensor(phases)).sin()

    def forward(self, seen):
        return self.wave(seen)


class ReadsAGlobal(Encoder):
    def forward(self, seen):
        return seen @ DRAWN_ON_IMPORT


class RunningMean(Encoder):
    def __init__(self, *_):
        super().__init__()
        self.mean = torch.zeros(3)

    def forward(self, seen):
        self.mean.lerp_(seen.mean(dim=0), 0.1)
        return seen - self.mean


class ListedLayers(Encoder):
    def __init__(self, *_):
        super().__init__()
        self.layers = [nn.Linear(3, 3)]

    def forward(self, seen):
        return self.layers[0](seen)


class FixedOdds(nn.Linear):
    """An actor whose odds are 1 : 2 : 3 and so on, whatever it sees."""

    def forward(self, seen):
        return 0 * super().forward(seen) + torch.arange(1.0, self.out_features + 1).log()
