"""Biases and the weights of norms. A model has many, and each has little work, so on a GPU their
gradients are formed as they come, and then measured together."""

import itertools
from collections.abc import Mapping

import torch
from torch import Tensor

from gradvar._backend import Array, _native, describe
from gradvar._core import from_array
from gradvar.torch._measure import Blocks, moments_of, scaled
from gradvar.torch._running import Running

_MOST_ENTRIES = 2**19  # of all samples. Past this the passes through memory outweigh the launches


def is_small(blocks: Blocks, arrived: Tensor) -> bool:
    """Never on a CPU, which has no launches to save."""
    gradients = blocks[0][1]
    if arrived.is_cpu or arrived.ndim != 1 or gradients.shape[1:] != arrived.shape:
        return False
    return 0 < len(gradients) * arrived.numel() <= _MOST_ENTRIES


class Waiting:
    """What one backward pass still owes to its table of norms."""

    def __init__(self, table: Array) -> None:
        self._table = table
        self._totals: list[tuple[_native.Tensor, _native.Tensor, bool]] = []
        self._formed: dict[str, tuple[Tensor, _native.Tensor]] = {}

    def add_norms(self, found: _native.Tensor, norms: _native.Tensor) -> None:
        """For norms that only need copying."""
        self._totals.append((found.part(0, (*found.shape, 1)), norms, True))

    def add_small(self, name: str, blocks: Blocks, factor: float, norms: _native.Tensor) -> None:
        gradients = blocks[0][1]
        formed = self._table.tensor.owner.new_empty(gradients.shape)
        rows = describe(formed, name).tensor
        _native.materialize(gradients._device(), scaled(gradients, factor)._terms, rows)
        self._totals.append((rows, norms, False))
        self._formed[name] = formed, norms

    def finish(self, running: Mapping[str, Running], variance: bool) -> None:
        """Fills the table, and gives each small parameter its sum or its moments."""
        if self._formed:
            arrays, rows = zip(*self._formed.values(), strict=True)
            sizes, stacked = [array.shape[1] for array in arrays], torch.cat(arrays, dim=1)
            total = stacked.sum(dim=0)
            sums = describe(total, "a gradient").tensor
            self._totals += [
                (sums.part(end - size, (1, size)), norms.part(len(stacked), ()), False)
                for size, end, norms in zip(sizes, itertools.accumulate(sizes), rows, strict=True)
            ]
            if variance:
                moments = moments_of([(0, from_array(stacked, "a gradient"))], 1, total, None)
                for name, *pair in zip(
                    self._formed, *(m.split_with_sizes(sizes) for m in moments), strict=True
                ):
                    running[name].moments = pair
            else:
                for name, own in zip(self._formed, total.split_with_sizes(sizes), strict=True):
                    running[name].total = own
        _native.row_totals(self._table.device, self._totals)
