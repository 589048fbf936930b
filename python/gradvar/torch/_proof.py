"""The check that a new plan's factors add up to the real gradients."""

import math

import torch
from torch import Tensor

from gradvar._backend import _native, describe
from gradvar.per_sample import PerSampleGradients
from gradvar.torch._capture import PerSample, wide_norm
from gradvar.torch._rounding import has_stalled

# Of a parameter's own size, past the rounding of bfloat16; and of the model's, for a parameter
# whose gradient is nothing but rounding.
_OWN, _WHOLE = 3e-2, 1e-3
_MOST_FORMED = 2**18  # entries


def _squared(values: Tensor) -> Tensor:
    return wide_norm(values).double() ** 2


def _squared_gap(gradients: PerSampleGradients, real: Tensor) -> Tensor:
    """Between their sum and `real`. A large sum is not formed: its gap is that along `real`."""
    if real.numel() <= _MOST_FORMED:
        return _squared(gradients.sum().sub_(real))
    direction = describe(real.to(getattr(torch, gradients._dtype)).contiguous(), "a gradient")
    dots, squared = real.new_empty(len(gradients), dtype=torch.float64), _squared(real)
    _native.dot(
        direction.device, [gradients._terms], [direction.tensor], describe(dots, "dots").tensor
    )
    gap = (dots.sum() - squared) ** 2 / squared
    return gap.where(squared > 0, 0)


class Proof:
    def __init__(self) -> None:
        self._squares: dict[str, Tensor] = {}  # the gap, and a bound on the sum

    def add(self, name: str, gradients: PerSample, real: Tensor) -> None:
        blocks = sorted(gradients.blocks(), key=lambda each: each[0])
        if has_stalled(blocks[0][1], real):
            return
        real, end = real.to_dense().reshape(-1), 0
        gap = size = real.new_zeros((), dtype=torch.float64)
        for first, block in blocks:
            gap = gap + _squared(real[end:first])
            end = first + math.prod(block.shape[1:])
            gap = gap + _squared_gap(block, real[first:end].view(block.shape[1:]))
            size = size + len(block) * block.squared_norms().sum()
        self._squares[name] = torch.stack([gap + _squared(real[end:]), size])

    def flags(self) -> dict[str, Tensor]:
        """Each is set, on the device, where they do not."""
        if not self._squares:
            return {}
        gaps, sizes = torch.stack(list(self._squares.values())).unbind(1)
        return dict(
            zip(self._squares, gaps > _OWN**2 * sizes + _WHOLE**2 * sizes.sum(), strict=True)
        )
