"""The moves that several families share."""

import math
from collections.abc import Callable, Collection, Sequence

import numpy as np
from torch import Tensor

from gradvar.torch._capture.node import Edge
from gradvar.torch._capture.ops.registry import Move
from gradvar.torch._capture.sample_index import Ids, SampleIndex


def on_host(index: Tensor) -> Ids:
    """An axis that was expanded comes back with length 1."""
    once = tuple(slice(None) if stride else slice(1) for stride in index.stride())
    return np.asarray(index[once].cpu().numpy())


def aligned(edge: Edge, index: SampleIndex, mixed: Collection[int] = ()) -> SampleIndex:
    """Axis i follows axis i, except for those along which the operation works."""
    axes = range(len(edge.input_shape))
    return index.mapped(tuple(None if a in mixed else a for a in axes), edge.input_shape)


def leading(count: int) -> Move:
    """Only the first axes are kept apart. A negative count leaves out the last ones."""
    return lambda edge, index: aligned(edge, index, range(len(edge.input_shape))[count:])


def first_input(move: Move) -> Move:
    """For a layer whose other inputs are shared by all that lies on its kept axes."""
    return lambda edge, index: None if edge.slot else move(edge, index)


def broadcast(edge: Edge, index: SampleIndex) -> SampleIndex:
    return index if edge.input_shape == edge.output_shape else index.unbroadcast(edge.input_shape)


def read(
    edge: Edge, index: SampleIndex, sources: Sequence[int | None], forward: Callable[[Ids], Ids]
) -> SampleIndex:
    """For an operation that reads entries from other places. `sources` is None for the axes that it
    indexes. `forward` is the operation itself, and is applied to the input's flat indices, of which
    one stands for each axis without samples."""
    if index.axes and set(index.axes) <= set(sources):
        return index.mapped(tuple(sources), edge.input_shape)
    pairs = zip(sources, edge.input_shape, strict=True)
    shape = tuple(n if source is None or source in index.axes else 1 for source, n in pairs)
    return index.scattered(forward(np.arange(math.prod(shape)).reshape(shape)), shape)


def along(edge: Edge, axes: Sequence[int], rank: int | None = None) -> list[int | None]:
    """`sources` where those axes are indexed. With `rank`, they turn into that many."""
    others = [axis for axis in range(len(edge.input_shape)) if axis not in axes]
    if rank is None:
        return [axis if axis in others else None for axis in range(len(edge.input_shape))]
    # As in NumPy, indices that are not adjacent put their axes first.
    first = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    places = {axis: i + (rank if axis > first or not first else 0) for i, axis in enumerate(others)}
    return [places.get(axis) for axis in range(len(edge.input_shape))]
