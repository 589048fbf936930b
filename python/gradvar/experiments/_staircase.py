"""The staircase activation, and learning through it without its derivative."""

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gradvar.experiments._arrays import real_array
from gradvar.experiments._extra import require

if TYPE_CHECKING:
    from torch import Tensor

Reals = NDArray[np.floating[Any]]


def _checked_levels(levels: ArrayLike) -> Reals:
    values = real_array(levels, "levels", "(L,)")
    if (values[1:] <= values[:-1]).any():
        raise ValueError("levels must increase; numpy.unique(levels) sorts them and drops repeats")
    return values


def staircase(z: ArrayLike, levels: ArrayLike) -> Reals:
    """Rounds each entry of z down to a level, and entries below the lowest level up to it.

    The levels are first rounded to the precision of z, so each level maps to itself. NaN stays NaN.
    """
    values = real_array(z, "z")
    steps = _checked_levels(levels).astype(values.dtype)
    return np.where(np.isnan(values), values, steps[np.searchsorted(steps[1:], values, "right")])


def forward_only_update(
    weights: ArrayLike, bias: float, x: ArrayLike, y: ArrayLike, levels: ArrayLike, *, rate: float
) -> tuple[Reals, float]:
    """The new weights (d,) and bias after one step on inputs x (N, d) and targets y (N,).

    With u the staircase, the weights move by -rate * mean((u(x @ weights + bias) - y) * x). That is
    the gradient of the loss (u - y)^2 / 2 with u' replaced by 1.
    """
    w, b = real_array(weights, "weights", "(d,)"), float(real_array(bias, "bias", "()"))
    inputs, targets = real_array(x, "x", "(N, d)"), real_array(y, "y", "(N,)")
    if inputs.shape != (len(targets), len(w)):
        raise ValueError(
            f"x must have a row for each of y and a column for each of weights, "
            f"{(len(targets), len(w))}, but its shape is {inputs.shape}"
        )
    step = float(real_array(rate, "rate", "()"))
    if step <= 0:
        raise ValueError(f"rate must be positive, such as 0.1, not {rate}")
    errors = staircase(inputs @ w + b, levels) - targets
    return w - step * (errors / len(errors)) @ inputs, b - step * float(errors.mean())


def torch_staircase(z: "Tensor", levels: "ArrayLike | Tensor") -> "Tensor":
    """`staircase` for a tensor, whose backward pass takes the derivative to be 1.

    Under a squared loss, any optimizer then takes the forward-only update. Levels get no gradient.
    """
    require("torch")
    import torch

    if not isinstance(z, torch.Tensor) or not z.is_floating_point():
        got = z.dtype if isinstance(z, torch.Tensor) else type(z).__name__
        raise TypeError(f"z must be a floating-point tensor, not {got}; for arrays, use staircase")
    known = _checked_levels(levels.tolist() if isinstance(levels, torch.Tensor) else levels)
    steps = torch.tensor(known.tolist(), dtype=z.dtype, device=z.device)
    fixed = z.detach()
    rounded = steps[torch.bucketize(fixed.contiguous(), steps[1:], right=True)]
    # The last term is exactly 0 with derivative 1. The usual z + (rounded - z) misses the level.
    return rounded + torch.where(fixed.isinf(), 0, z - fixed)
