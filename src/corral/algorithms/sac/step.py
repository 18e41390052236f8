"""The gradient step of `--algo sac` on the torch engine."""

from torch import Tensor

from corral.algorithms.own.step import GradientStep, Pace
from corral.policy.torch.networks import Tensors


class SharedCountStep(GradientStep):
    """As the kernel does, it counts only the critics' steps. The other networks' counts follow from that."""

    def _count(self, state: Tensors, network: str, pace: Pace) -> Tensor:
        count = state["optimiser_steps"]
        if network == "critic":
            count.add_(1)
        delay = self.losses.architecture.spec.algorithm_settings["policy_delay"]
        return count if network in ("critic", "trunk") or delay == 1 else (count - 1) // delay + 1
