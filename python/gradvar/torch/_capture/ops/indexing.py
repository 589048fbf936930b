"""Operations that read or write entries by an index or a mask."""

import math
from collections.abc import Callable

import numpy as np
from torch import Tensor

from gradvar.torch._capture.node import Edge
from gradvar.torch._capture.ops import embedding, moves
from gradvar.torch._capture.ops.registry import Move, register
from gradvar.torch._capture.sample_index import NO_SAMPLE, Ids, SampleIndex

Indices = dict[int, Tensor]  # of integers, for each indexed axis


def _on_one_axis(edge: Edge) -> Indices:
    return {edge.axis(): edge.node.saved("index").reshape(-1)}


def _advanced(edge: Edge) -> Indices:
    spread: list[Tensor | None] = []
    for each in edge.node.saved("indices"):
        is_mask = each is not None and each.element_size() == 1
        spread += each.nonzero().unbind(1) if is_mask else [each]
    return {axis: each for axis, each in enumerate(spread) if each is not None}


def _as_tuple(indices: Indices) -> tuple[Ids | slice, ...]:
    axes = range(max(indices) + 1)
    return tuple(moves.on_host(indices[a]) if a in indices else slice(None) for a in axes)


def _reading_and_writing(readers: str, writers: str, indices_of: Callable[[Edge], Indices]) -> None:
    def read(edge: Edge, index: SampleIndex) -> SampleIndex:
        if not edge.input_shape:
            return moves.broadcast(edge, index)
        indices = indices_of(edge)
        sources = moves.along(edge, list(indices), max(each.ndim for each in indices.values()))
        return moves.read(edge, index, sources, lambda x: x[_as_tuple(indices)])

    def table(edge: Edge) -> embedding.Lookup | None:
        indices, shape = indices_of(edge), edge.input_shape
        if not shape or list(indices) != list(range(len(indices))):
            return None
        flat, rows = indices[0] % shape[0], shape[0]
        for axis in range(1, len(indices)):
            flat, rows = flat * shape[axis] + indices[axis] % shape[axis], rows * shape[axis]
        return flat, rows, None

    def written(edge: Edge, index: SampleIndex) -> SampleIndex:
        """Slot 0 is the array that is written into."""
        if edge.slot == 0 or not edge.input_shape:
            return moves.broadcast(edge, index)
        indices = indices_of(edge)
        shape = [n if a in indices else index.ids.shape[a] for a, n in enumerate(edge.output_shape)]
        ids = np.broadcast_to(index.ids, shape)[_as_tuple(indices)]
        leading = (1,) * (len(edge.input_shape) - ids.ndim)
        return SampleIndex(ids.reshape(leading + ids.shape)).unbroadcast(edge.input_shape)

    register(*readers.split(), move=read, selects=True, **embedding.looking_up(table))
    register(*writers.split(), move=written)


_reading_and_writing("Index UnsafeIndex", "IndexPut IndexPutImpl", _advanced)
_reading_and_writing("IndexSelect", "IndexAdd IndexCopy IndexReduce", _on_one_axis)


def _take_along(values: Ids, places: Tensor, axis: int) -> Ids:
    """Unlike NumPy's, PyTorch's index may cover only the start of the other axes."""
    start = tuple(slice(None if a == axis else size) for a, size in enumerate(places.shape))
    return np.take_along_axis(values[start], moves.on_host(places), axis)


def _gathered(name: str) -> Move:
    def move(edge: Edge, index: SampleIndex) -> SampleIndex | None:
        if not edge.input_shape or not edge.output_shape:
            return index.mapped((None,) * len(edge.input_shape), edge.input_shape)
        axis = edge.axis()
        if any(edge.input_shape[a] != edge.output_shape[a] for a in index.axes if a != axis):
            return None
        sources = moves.along(edge, [axis])
        return moves.read(
            edge, index, sources, lambda x: _take_along(x, edge.node.saved(name), axis)
        )

    return move


def _scattered(edge: Edge, index: SampleIndex) -> SampleIndex:
    if edge.slot == 0 or edge.axis() not in index.axes:
        return moves.aligned(edge, index)
    return SampleIndex(_take_along(index.ids, edge.node.saved("index"), edge.axis()))


def _masked_in(edge: Edge, index: SampleIndex) -> SampleIndex | None:
    """The source's entries go in turn to those where the mask is set."""
    if edge.slot == 0:
        return moves.broadcast(edge, index)
    mask = np.broadcast_to(moves.on_host(edge.node.saved("mask")), edge.output_shape)
    ids = np.broadcast_to(index.ids, mask.shape)[mask]
    spare = math.prod(edge.input_shape) - len(ids)
    return SampleIndex(np.pad(ids, (0, spare), constant_values=NO_SAMPLE).reshape(edge.input_shape))


register("Gather", move=_gathered("index"), selects=True, reads_data=True)
register("Sort", "Topk", move=_gathered("indices"), selects=True)
register("MaskedSelect", selects=True)
register("MaskedScatter", move=_masked_in)
register("Scatter", "ScatterAdd", "ScatterReduce", move=_scattered)
