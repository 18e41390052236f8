"""TD3's fused kernel."""

from typing import Any, NamedTuple

import numpy as np
import torch

from corral.algorithms.own.kernels import KernelLearner
from corral.algorithms.td3.acting import NoisyActor
from corral.algorithms.td3.settings import TD3Config
from corral.data.shared import Arrays
from corral.learning.engines import FusedEngine
from corral.policy.parameters import Mlp
from corral.policy.torch.seeding import seeded


class KernelSettings(NamedTuple):
    """The columns of a table [P, columns], in the order that the kernel has them."""

    actor_rate: Any
    critic_rate: Any
    gamma: Any
    tau: Any
    target_noise: Any
    target_noise_clip: Any


class KernelTotals(NamedTuple):
    """The same for the sums over the updates."""

    critic_loss: Any
    actor_loss: Any
    value: Any


class TD3Learner(KernelLearner):
    algorithm: TD3Config

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        if isinstance(self.engine, FusedEngine):
            self.numpy_actor = NoisyActor(
                Mlp((self.architecture.actor_inputs, *self.algorithm.hidden, self.actions.width), "relu"),
                order=self._to_kernel[self.parts.columns("actor")],
                noise_column=self.policy.member_settings.index("exploration_noise"),
            )

    def _run_kernel(
        self, engine: FusedEngine, state: Arrays, updates: range, number: int
    ) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        batches, has_data = self._valid_sample(updates)
        architecture = self.architecture
        width = self.actions.width
        delay = self.algorithm.policy_delay
        table = np.zeros((self.members, len(KernelTotals._fields)), np.float32)
        engine.core.td3(
            actor=(architecture.actor_inputs, *self.algorithm.hidden, width),
            critic=(architecture.critic_inputs + width, *self.algorithm.hidden, 1),
            **state,
            **batches,
            noise=self._target_noise(updates),
            first_update=updates.start,
            policy_delay=delay,
            settings=np.stack(self._kernel_settings(number), axis=1, dtype=np.float32),
            totals=table,
            threads=engine.threads_for(self.members, self.experience.batch, self._trained_size),
        )
        totals = KernelTotals(*table.T)
        critic_steps = has_data.sum(axis=1)
        actor_steps = has_data[:, -updates.start % delay :: delay].sum(axis=1)
        return {
            "critic_loss": (totals.critic_loss, critic_steps),
            "actor_loss": (totals.actor_loss, actor_steps),
            "value": (totals.value, critic_steps),
        }

    def _kernel_settings(self, number: int) -> KernelSettings:
        rate = self.setting("learning_rate") * self._rate_share(number)
        others = {name: self.setting(name) for name in ("gamma", "tau", "target_noise", "target_noise_clip")}
        return KernelSettings(actor_rate=rate, critic_rate=rate, **others)

    def _target_noise(self, updates: range) -> np.ndarray:
        """[updates, batch, actions] the very numbers that `TD3.loss` draws, so that the engines agree."""
        with seeded(self._own_code_seed(updates.start), "cpu"):
            return torch.stack(
                [torch.randn(self.experience.batch, self.actions.width, device="cpu") for _ in updates]
            ).numpy()
