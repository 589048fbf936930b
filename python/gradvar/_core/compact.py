"""An accumulator without the rows of embedding tables that no sample has touched.

Their moments are all 0, and a batch touches few of a large table's rows.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gradvar._backend import CPU, Device, Result, Tensor, Term, _native
from gradvar._core.accumulator import Accumulator, copy_into
from gradvar._core.gradients import EMBEDDING, PerSampleGradients
from gradvar._core.trees import Tree

_LEAST_TABLE = 2**16  # parameters; a smaller one costs less than finding its rows


class _Table(NamedTuple):
    length: int
    width: int
    rows: NDArray[np.intp]  # that are held, in ascending order


_Tables = Mapping[int, _Table]  # by their first parameter


def _touched(leaf: PerSampleGradients, earlier: _Table | None) -> _Table | None:
    """None if it is best held whole. Finding the rows on a GPU would make the host wait."""
    term, size = leaf._terms[0], math.prod(leaf.shape[1:])
    if len(leaf._terms) > 1 or term.kind != EMBEDDING or size < _LEAST_TABLE:
        return None
    width = term.grad_outputs.shape[-1]
    if term.inputs is None or term.inputs.gpu >= 0 or (earlier and earlier.width != width):
        return None
    is_touched = np.zeros(size // width, bool)
    is_touched.put(CPU.download(term.inputs), True, mode="clip")  # the kernel refuses bad ones
    is_touched[earlier.rows if earlier else 0] = True  # so that there is at least one
    rows = np.flatnonzero(is_touched)
    return _Table(len(is_touched), width, rows) if 2 * len(rows) <= len(is_touched) else None


def _place(tables: _Tables, parameter: int) -> int:
    """In the arrays, of a leaf's first parameter or of the end."""
    before = (table for first, table in tables.items() if first < parameter)
    return parameter - sum((table.length - len(table.rows)) * table.width for table in before)


@dataclass(frozen=True)
class CompactAccumulator:
    """It is never changed, so it can be shared. `held` has the arrays, and all the groups."""

    held: Accumulator
    parameters: int
    tables: _Tables = field(default_factory=dict)

    @classmethod
    def of(cls, whole: Accumulator) -> "CompactAccumulator":
        return cls(whole, whole.mean.shape[0])

    @classmethod
    def updated(cls, earlier: "CompactAccumulator | None", tree: Tree) -> "CompactAccumulator":
        device, parameters = tree.first._device(), tree.layout.parameters
        leaves, tables, first = {}, {}, 0
        for leaf in tree.leaves.values():
            before = earlier.tables.get(first) if earlier else None
            if (before or not earlier) and (table := _touched(leaf, before)):
                tables[first] = table
            if size := math.prod(leaf.shape[1:]):
                leaves[first] = leaf
            first += size
        if earlier is None:
            held = Accumulator.empty(device, parameters, held=_place(tables, parameters))
        else:
            held = earlier.copy_on(device, tables)
        for first, leaf in leaves.items():
            rows = CPU.upload(tables[first].rows) if first in tables else None
            place = _place(tables, first)
            _native.moments_add_held(device, held, parameters, first, place, rows, leaf._terms)
        held.count += len(tree.first)
        held.require_finite(tree)
        return cls(held, parameters, tables)

    def whole(self) -> Accumulator:
        """It must not be changed either."""
        return self.copy_on(self.held.device, {}) if self.tables else self.held

    def copy_on(self, device: Device, tables: _Tables) -> Accumulator:
        """With the rows of `tables`, which include those held here, and all of any other."""
        if not self.tables:
            return self.held.copy_on(device)
        if device.index != CPU.index:
            return self.whole().copy_on(device)
        copy = Accumulator.empty(CPU, self.parameters, held=_place(tables, self.parameters))
        copy.count = self.held.count
        *moments, groups = zip(self.held.arrays, copy.arrays, strict=True)
        copy_into(CPU, groups[0], 0, groups[1])
        ends = (first + table.length * table.width for first, table in self.tables.items())
        for first, end in pairwise(sorted({0, *self.tables, *ends, self.parameters})):
            place = _place(tables, first)
            for source, target in moments:
                out = target.part(place, (_place(tables, end) - place,))
                self._copy(source, first, out, 1.0, tables.get(first))
        return copy

    def read(
        self, array: Tensor, first: int, shape: tuple[int, ...], library: str, factor: float
    ) -> Any:
        """One leaf of an array of `held`, times the factor."""
        result = Result(library, self.held.device, shape, "float64")
        if math.prod(shape):
            self._copy(array, first, result.tensor, factor, None)
        return result.finish()

    def _copy(
        self, array: Tensor, first: int, out: Tensor, factor: float, wanted: _Table | None
    ) -> None:
        place = _place(self.tables, first)
        if first not in self.tables:
            copy_into(self.held.device, array, place, out, factor)
            return
        length, width, rows = self.tables[first]
        if wanted:
            length, rows = len(wanted.rows), np.searchsorted(wanted.rows, rows)
        values = array.part(place, (1, len(rows), width))
        lookup = Term(EMBEDDING, CPU.upload(rows[None]), values, num_embeddings=length)
        _native.materialize(CPU, [lookup.scaled(factor)], out)
