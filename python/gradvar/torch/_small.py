"""Small parameters. A model has many, and each has little work, so their gradients are formed as
they come, and then measured together: in one call, and on a GPU in one launch."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from gradvar._backend import Array, Term, _native, describe
from gradvar._core import from_array
from gradvar.torch._measure import moments_of
from gradvar.torch._running import Running

# Of all samples. Past these the passes through memory outweigh the calls, or a GPU's launches.
MOST_ENTRIES = {"cpu": 2**15, "gpu": 2**19}
_MOST_FACTOR_ENTRIES = 2**14  # of a product, which is formed more slowly than it is fused
_HELD = 8  # times the largest


def is_small(samples: int, total: Tensor, like: Tensor) -> bool:
    """`like` is one of its factors."""
    if total.ndim > 1 and not (total.is_cpu and like.numel() <= _MOST_FACTOR_ENTRIES):
        return False
    return samples * total.numel() <= MOST_ENTRIES["cpu" if total.is_cpu else "gpu"]


class Small:
    """For one pass's `table` of norms. On a CPU they are formed in float64."""

    def __init__(
        self, table: Array, factor: float, running: Mapping[str, Running], variance: bool
    ) -> None:
        self._table, self._factor, self._running, self._variance = table, factor, running, variance
        self._samples, like = table.tensor.shape[1] - 1, table.tensor.owner
        self.dtype = torch.float64 if like.is_cpu else torch.float32
        size = _HELD * MOST_ENTRIES["cpu" if like.is_cpu else "gpu"]
        self._buffer = like.new_empty(size, dtype=self.dtype)
        self._described, self._used = describe(self._buffer, "gradients").tensor, 0
        self._waiting: list[tuple[str, int, Sequence[int], int]] = []

    def add(self, name: str, row: int, terms: Sequence[Term], shape: Sequence[int]) -> None:
        size = math.prod(shape)
        if self._used + self._samples * size > len(self._buffer):
            self.flush()
        _native.materialize(self._table.device, terms, self._described.part(self._used, ()))
        self._used += self._samples * size
        self._waiting.append((name, row, shape, size))

    def flush(self) -> None:
        """Fills their rows of the table, and gives each its sum or its moments."""
        if not self._waiting:
            return
        (names, rows, shapes, sizes), samples = zip(*self._waiting, strict=True), self._samples
        blocks = self._buffer[: self._used].split_with_sizes([samples * size for size in sizes])
        self._waiting, self._used = [], 0
        # A row for each sample, and one for their sum, as in the table.
        matrix = self._buffer.new_empty(samples + 1, sum(sizes))
        each, total = matrix[:-1], matrix[-1]
        torch.cat([block.view(samples, -1) for block in blocks], dim=1, out=each)
        torch.sum(each.mul_(self._factor), dim=0, out=total)
        _native.segment_norms(
            self._table.device, describe(matrix, "").tensor, sizes, rows, self._table.tensor
        )
        arrays = (
            moments_of([(0, from_array(each, ""))], 1, total, None)
            if self._variance
            else [total.clone()]
        )
        for name, shape, *own in zip(
            names, shapes, *(a.split_with_sizes(sizes) for a in arrays), strict=True
        ):
            own = own if len(shape) == 1 else [array.view(shape) for array in own]
            if self._variance:
                self._running[name].moments = own
            else:
                self._running[name].total = own[0]
