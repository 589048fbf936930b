"""The check that a new plan's factors add up to the real gradients."""

import torch
from torch import Tensor

from gradvar.torch._capture import PerSample

# Of a parameter's own size, past the rounding of bfloat16; and of the model's, for a parameter
# whose gradient is nothing but rounding.
_OWN, _WHOLE = 3e-2, 1e-3


class Proof:
    def __init__(self) -> None:
        self._squares: dict[str, Tensor] = {}  # the gap, and a bound on the sum

    def add(self, name: str, gradients: PerSample, real: Tensor) -> None:
        gap, size = real.to_dense().reshape(-1), 0
        gap = gap.to(torch.promote_types(gap.dtype, torch.float32), copy=True)
        for first, block in gradients.blocks():
            total = block.sum().reshape(-1)
            gap[first : first + len(total)] -= total
            size = size + len(block) * block.squared_norms().sum()
        self._squares[name] = torch.stack([torch.linalg.vector_norm(gap).double() ** 2, size])  # type: ignore[list-item]

    def flags(self) -> dict[str, Tensor]:
        """Each is set, on the device, where they do not."""
        if not self._squares:
            return {}
        gaps, sizes = torch.stack(list(self._squares.values())).unbind(1)
        return dict(
            zip(self._squares, gaps > _OWN**2 * sizes + _WHOLE**2 * sizes.sum(), strict=True)
        )
