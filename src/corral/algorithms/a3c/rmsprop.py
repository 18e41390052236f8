"""A3C's optimiser."""

from torch import Tensor

_DECAY = 0.99
_EPSILON = 1e-5


def apply_rmsprop(parameters: Tensor, squares: Tensor, gradient: Tensor, steps: Tensor, rate: Tensor) -> None:
    """Shared RMSProp (Mnih et al. 2016, section 7 of the supplement), in place and with no lock.

    The first three are [P, size]. `steps` [P] counts from 1, and corrects the average's start from zero, which
    would make the first steps ten times too large.
    """
    squared = gradient * gradient
    # The divisor is this actor's own copy, which has its gradient in it and so bounds the step. The shared
    # average forgets that gradient if the actor stands still here, and would then make the step enormous.
    divisor = squares.lerp(squared, 1 - _DECAY).sqrt_().add_(_EPSILON)
    squares.lerp_(squared, 1 - _DECAY)
    root = (1 - _DECAY**steps).sqrt()
    parameters.addcdiv_(gradient * (rate * root).float()[:, None], divisor, value=-1)
