"""Where each of PyTorch's operations takes the owners: from an output's gradient to an input's.

A move never claims too much. Where it gives None, the entries may still turn out to have one owner
each, because of zeros in a mask or an operand; probe.py finds that out, as it does for operations
that are not here.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from gradvar.torch._capture import sequences
from gradvar.torch._capture.nodes import CUSTOM, Edge, attributes, is_pointwise, output_shape
from gradvar.torch._capture.owners import NOBODY, Ids, Owners

Move = Callable[[Edge, Owners], Owners | None]

RESHAPES = ("View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze")
COPIES = ("ToCopy", "Clone", "Alias")
PERMUTATIONS = ("T", "Transpose", "Permute")
WINDOWS = ("Slice", "Select", "Unbind", "Split", "SplitWithSizes", "UnsafeSplit")
PRODUCTS = ("Mm", "Addmm", "Bmm", "Baddbmm")
INDEXING = ("Index", "UnsafeIndex", "IndexSelect")


def on_host(index: Tensor) -> Ids:
    """An axis that was expanded comes back with length 1."""
    once = tuple(slice(None) if stride else slice(1) for stride in index.stride())
    return np.asarray(index[once].cpu().numpy())


def _aligned(edge: Edge, owners: Owners, mixed: Sequence[int] = ()) -> Owners | None:
    """Axis i follows axis i, except for those along which the operation works."""
    axes = range(len(edge.input_shape))
    return owners.mapped(tuple(None if a in mixed else a for a in axes), edge.input_shape)


def _leading(count: int) -> Move:
    """Only the first axes are kept apart. A negative count leaves out the last ones."""
    return lambda edge, owners: _aligned(edge, owners, range(len(edge.input_shape))[count:])


def _broadcast(edge: Edge, owners: Owners) -> Owners | None:
    return owners if edge.input_shape == edge.output_shape else owners.unbroadcast(edge.input_shape)


def permutation(edge: Edge) -> list[int]:
    """For each axis of the input, its axis in the output."""
    rank = len(edge.input_shape)
    order = list(range(rank))
    if hasattr(edge.node, "_saved_dims"):
        return sorted(order, key=[axis % rank for axis in edge.number("dims")].__getitem__)
    if hasattr(edge.node, "_saved_dim0") and rank:
        first, second = edge.axis("dim0"), edge.axis("dim1")
        order[first], order[second] = second, first
        return order
    return order[::-1]


def _reduced(edge: Edge, owners: Owners) -> Owners | None:
    rank = len(edge.input_shape)
    given = edge.number("dim") if hasattr(edge.node, "_saved_dim") else None
    if not edge.output_shape or len(edge.output_shape) == rank or given is None:
        return owners.mapped(
            (*range(len(edge.output_shape)), *[None] * rank)[:rank], edge.input_shape
        )
    reduced = {axis % rank for axis in np.ravel(given).tolist()}
    others = iter(range(rank))
    sources = tuple(None if axis in reduced else next(others) for axis in range(rank))
    return owners.mapped(sources, edge.input_shape)


def _extreme(edge: Edge, owners: Owners) -> Owners | None:
    """max(x, y) is pointwise, and the other forms reduce."""
    return (_broadcast if hasattr(edge.node, "_saved_other") else _reduced)(edge, owners)


# ---- Operations that read entries of their input from other places


def _read(
    edge: Edge,
    owners: Owners,
    sources: Sequence[int | None],
    forward: Callable[[Ids], Ids],
) -> Owners | None:
    """`sources` is None for the axes that the operation indexes. `forward` is the operation itself,
    and is applied to the input's flat indices, of which one stands for each axis without owners."""
    if owners.axes and set(owners.axes) <= set(sources):
        return owners.mapped(tuple(sources), edge.input_shape)
    pairs = zip(sources, edge.input_shape, strict=True)
    shape = tuple(n if source is None or source in owners.axes else 1 for source, n in pairs)
    return owners.scattered(forward(np.arange(math.prod(shape)).reshape(shape)), shape)


def _along(edge: Edge, axes: Sequence[int], rank: int | None = None) -> list[int | None]:
    """`sources` where those axes are indexed. With `rank`, they turn into that many."""
    others = [axis for axis in range(len(edge.input_shape)) if axis not in axes]
    if rank is None:
        return [axis if axis in others else None for axis in range(len(edge.input_shape))]
    # As in NumPy, indices that are not adjacent put their axes first.
    first = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    places = {axis: i + (rank if axis > first or not first else 0) for i, axis in enumerate(others)}
    return [places.get(axis) for axis in range(len(edge.input_shape))]


def window(edge: Edge) -> tuple[int, slice | int]:
    """For the operations in WINDOWS: an axis of the input, and the output's place on it."""
    node, axis = edge.node, edge.axis()
    if hasattr(node, "_saved_step"):
        return axis, slice(edge.number("start"), edge.number("end"), edge.number("step"))
    if len(edge.output_shape) < len(edge.input_shape):
        return axis, edge.number("index") if hasattr(node, "_saved_index") else edge.output
    if hasattr(node, "_saved_split_size"):
        start = edge.output * edge.number("split_size")
    else:
        start = sum(node._saved_split_sizes[: edge.output])
    return axis, slice(start, start + edge.output_shape[axis])


def _window(edge: Edge, owners: Owners) -> Owners | None:
    axis, place = window(edge)
    sources = _along(edge, [axis], None if isinstance(place, slice) else 0)
    return _read(edge, owners, sources, lambda x: x[(slice(None),) * axis + (place,)])


def advanced_index(edge: Edge) -> dict[int, Tensor]:
    """For the operations in INDEXING and their inverses: the integer index of each indexed axis."""
    if hasattr(edge.node, "_saved_dim"):
        return {edge.axis(): edge.saved("index").reshape(-1)}
    spread: list[Tensor | None] = []
    for index in edge.saved("indices"):
        is_mask = index is not None and index.element_size() == 1
        spread += index.nonzero().unbind(1) if is_mask else [index]
    return {axis: index for axis, index in enumerate(spread) if index is not None}


def _as_tuple(index: dict[int, Tensor]) -> tuple[Any, ...]:
    return tuple(on_host(index[a]) if a in index else slice(None) for a in range(max(index) + 1))


def _indexed(edge: Edge, owners: Owners) -> Owners | None:
    if not edge.input_shape:
        return _broadcast(edge, owners)
    index = advanced_index(edge)
    sources = _along(edge, list(index), max(each.ndim for each in index.values()))
    return _read(edge, owners, sources, lambda x: x[_as_tuple(index)])


def _take_along(values: Ids, index: Tensor, axis: int) -> Ids:
    """Unlike NumPy's, PyTorch's index may cover only the start of the other axes."""
    start = tuple(slice(None if a == axis else size) for a, size in enumerate(index.shape))
    return np.take_along_axis(values[start], on_host(index), axis)


def _gathered(edge: Edge, owners: Owners) -> Owners | None:
    if not edge.input_shape or not edge.output_shape:
        return owners.mapped((None,) * len(edge.input_shape), edge.input_shape)
    axis, name = edge.axis(), "index" if attributes(edge.node, "_saved_index") else "indices"
    if any(edge.input_shape[a] != edge.output_shape[a] for a in owners.axes if a != axis):
        return None
    sources = _along(edge, [axis])
    return _read(edge, owners, sources, lambda x: _take_along(x, edge.saved(name), axis))


def _flipped_or_rolled(edge: Edge, owners: Owners) -> Owners | None:
    axes = [axis % len(edge.input_shape) for axis in edge.number("dims")]
    if not hasattr(edge.node, "_saved_shifts"):
        return Owners(np.flip(owners.ids, tuple(axes)))
    return Owners(np.roll(owners.ids, np.negative(edge.number("shifts")), axes)) if axes else None


def interleaved(edge: Edge) -> tuple[int, ...]:
    """The output of `repeat` with each axis split in two: the repeats, and the input's own."""
    sizes = (1,) * (len(edge.output_shape) - len(edge.input_shape)) + tuple(edge.input_shape)
    return tuple(n for pair in zip(edge.number("repeats"), sizes, strict=True) for n in pair)


def _repeated(edge: Edge, owners: Owners) -> Owners | None:
    split = interleaved(edge)
    sources = tuple(range(len(split) + 1 - 2 * len(edge.input_shape), len(split), 2))
    return owners.reshaped(edge.output_shape, split).mapped(sources, edge.input_shape)


def _packed(edge: Edge, owners: Owners) -> Owners | None:
    batch_first = edge.node._saved_batch_first
    sizes = edge.saved("result1").numpy()[:, None]
    steps, sequences = (np.arange(edge.input_shape[not batch_first]) < sizes).nonzero()
    index = (sequences, steps) if batch_first else (steps, sequences)
    return _read(edge, owners, _along(edge, [0, 1], 1), lambda x: x[index])


def _strided(edge: Edge, owners: Owners) -> Owners | None:
    """What stands for a view once it has been changed in place. Usually it is a plain reshape, but
    that shows only in the strides of its input, which the caller checks."""
    shape, strides = edge.output_shape, edge.number("stride")
    is_dense = all(n == 1 or strides[a] == math.prod(shape[a + 1 :]) for a, n in enumerate(shape))
    is_whole = is_dense and math.prod(shape) == math.prod(edge.input_shape)
    return owners.reshaped(shape, edge.input_shape) if is_whole else None


# ---- Operations that write an input to other places


def joined_window(edge: Edge) -> tuple[int, slice | int] | None:
    """For cat and stack: an axis of the output, and the input's place on it. None if another input
    needs no gradient, since the node then hides its length."""
    axis = edge.axis()
    if hasattr(edge.node, "_saved_place"):  # in a compiled graph
        return axis, edge.node._saved_place
    if len(edge.output_shape) > len(edge.input_shape):
        return axis, edge.slot
    sources, length = edge.node.next_functions, edge.input_shape[axis]
    for others, is_before in ((sources[: edge.slot], True), (sources[edge.slot + 1 :], False)):
        if all(node is not None for node, _ in others):
            shapes = [output_shape(*source) for source in others]
            taken = sum(shape[axis] for shape in shapes if 0 not in shape)
            start = taken if is_before else edge.output_shape[axis] - taken - length
            return axis, slice(start, start + length)
    return None


def _joined(edge: Edge, owners: Owners) -> Owners | None:
    axis, is_stack = edge.axis(), len(edge.output_shape) > len(edge.input_shape)
    if axis not in owners.axes:
        return Owners(owners.ids.squeeze(axis)) if is_stack else owners
    found = joined_window(edge)
    return found and Owners(owners.ids[(slice(None),) * axis + (found[1],)])


def _padded(edge: Edge, owners: Owners) -> Owners | None:
    ids = owners.ids
    for axis, before in zip(range(ids.ndim - 1, -1, -1), edge.number("pad")[::2], strict=False):
        if axis in owners.axes:
            places = before + np.arange(edge.input_shape[axis])  # a negative pad crops
            inside = Owners.along((places >= 0) & (places < ids.shape[axis]), axis, ids.ndim).ids
            ids = np.where(inside, ids.take(places, axis, mode="clip"), NOBODY)
    return owners if ids is owners.ids else Owners(ids)


def _put(edge: Edge, owners: Owners) -> Owners | None:
    """Slot 0 is the array that is written into."""
    if edge.slot == 0 or not edge.input_shape:
        return _broadcast(edge, owners)
    index = advanced_index(edge)
    shape = [n if a in index else owners.ids.shape[a] for a, n in enumerate(edge.output_shape)]
    written = np.broadcast_to(owners.ids, shape)[_as_tuple(index)]
    leading = (1,) * (len(edge.input_shape) - written.ndim)
    return Owners(written.reshape(leading + written.shape)).unbroadcast(edge.input_shape)


def _scattered(edge: Edge, owners: Owners) -> Owners | None:
    axis = edge.axis()
    if edge.slot == 0 or axis not in owners.axes:
        return _aligned(edge, owners)
    return Owners(_take_along(owners.ids, edge.saved("index"), axis))


# ---- Layers


def operand(edge: Edge) -> int:
    """For the operations in PRODUCTS: 0 for the left matrix, 1 for the right, -1 for the addend."""
    return edge.slot + 2 - len(edge.node.next_functions)


def _product(edge: Edge, owners: Owners) -> Owners | None:
    side = operand(edge)
    if side < 0:
        return _broadcast(edge, owners)
    return _aligned(edge, owners, [len(edge.input_shape) - 1 - side])


def _grouped_product(edge: Edge, owners: Owners) -> Owners | None:
    """Rows that are sorted by expert, times the experts' matrices."""
    is_rows = edge.slot == 0 and len(edge.output_shape) == len(edge.input_shape) == 2
    return _aligned(edge, owners, [1]) if is_rows else None


def _first_input(move: Move) -> Move:
    """For a layer whose other inputs are shared by all that lies on its kept axes."""
    return lambda edge, owners: None if edge.slot else move(edge, owners)


def _normalised(edge: Edge, owners: Owners) -> Owners | None:
    return _leading(-len(edge.node._saved_normalized_shape))(edge, owners)


def uses_batch_statistics(node: Any) -> bool:
    return bool(getattr(node, "_saved_training", "WithUpdate" in type(node).__name__))


def _batch_norm(edge: Edge, owners: Owners) -> Owners | None:
    """Instance normalisation is this too, with the samples among the channels."""
    if edge.slot:
        return owners.mapped((1,), edge.input_shape)
    others = [axis for axis in range(len(edge.input_shape)) if axis != 1]
    return _aligned(edge, owners, others if uses_batch_statistics(edge.node) else ())


def _attention(edge: Edge, owners: Owners) -> Owners | None:
    """A query keeps to its own position, and so does a row of the bias. Keys and values do not."""
    if len(edge.input_shape) != len(edge.output_shape):
        return None
    return _leading(-2 if edge.slot in (1, 2) else -1)(edge, owners)


def _class_scores(edge: Edge, owners: Owners) -> Owners | None:
    rank = len(edge.input_shape)
    sources = (0, None, *range(1, rank - 1)) if edge.output_shape else (None,) * rank
    return owners.mapped(sources, edge.input_shape)


def _passed_on(edge: Edge, owners: Owners) -> Owners | None:
    """Output i is input i."""
    is_own = edge.output == edge.slot
    return owners if is_own else Owners.nobody(len(edge.input_shape))


_REDUCTIONS = (
    "Sum Mean Nansum Prod Amax Amin Var Std VarMean StdMean Norm LinalgVectorNorm Logsumexp"
)
_FAMILIES: dict[tuple[str, ...], Move] = {
    RESHAPES: lambda edge, owners: owners.reshaped(edge.output_shape, edge.input_shape),
    PERMUTATIONS: lambda edge, owners: owners.mapped(tuple(permutation(edge)), edge.input_shape),
    WINDOWS: _window,
    INDEXING: _indexed,
    PRODUCTS: _product,
    ("GroupedMm",): _grouped_product,
    ("Expand", "PreluKernel", "Tril", "Triu", "IndexFill"): _broadcast,
    (*_REDUCTIONS.split(),): _reduced,
    ("Max", "Min"): _extreme,
    ("Softmax", "LogSoftmax", "SafeSoftmax", "Cumsum", "Cumprod", "Logcumsumexp", "Glu"): (
        lambda edge, owners: _aligned(edge, owners, [edge.axis()])
    ),
    ("Gather", "Sort", "Topk"): _gathered,
    ("Flip", "Roll"): _flipped_or_rolled,
    ("Repeat",): _repeated,
    ("PackPaddedSequence",): _packed,
    sequences.OPERATIONS: sequences.move,
    ("AsStrided",): _strided,
    ("Cat", "Stack"): _joined,
    ("ConstantPadNd",): _padded,
    ("IndexPut", "IndexPutImpl", "IndexAdd", "IndexCopy", "IndexReduce"): _put,
    ("Scatter", "ScatterAdd", "ScatterReduce"): _scattered,
    ("Convolution", "NativeGroupNorm"): _first_input(_leading(1)),
    ("NativeLayerNorm", "FusedRmsNorm"): _first_input(_normalised),
    ("Embedding",): lambda edge, owners: None,
    ("NllLoss", "NllLoss2D"): _class_scores,
    ("MseLoss", "BinaryCrossEntropyWithLogits", "SmoothL1Loss", "HuberLoss"): _broadcast,
    (CUSTOM + "BackwardHookFunction", CUSTOM + "_DDPSink"): _passed_on,
    (CUSTOM + "RegisterPostBackwardFunction",): _passed_on,
}
_MOVES = {name: move for names, move in _FAMILIES.items() for name in names}


@functools.lru_cache(4096)
def move_for(operation: str) -> Move | None:
    if operation in _MOVES or operation.startswith(CUSTOM):
        return _MOVES.get(operation)
    if "BatchNorm" in operation and "Backward" not in operation:
        return _batch_norm
    if operation.startswith("ScaledDotProduct"):
        return _attention
    for spatial in (1, 2, 3):
        is_spatial = any(kind in operation for kind in ("Pool", "Pad", "Upsample"))
        if is_spatial and f"{spatial}D" in operation and "Backward" not in operation:
            return _leading(-spatial)
    return _broadcast if is_pointwise(operation) else None
