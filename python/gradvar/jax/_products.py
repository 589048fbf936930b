"""Rules for the operations with which a backward pass makes a weight's gradient.

Each returns None for a form that it does not know, whose gradients are then formed.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from gradvar.jax._graph import LOOKUPS, Node, Value, is_outer_product, unbroadcast
from gradvar.jax._terms import BOTH, LEFT, RIGHT, Axis, Product

Arrays = Mapping[Value, Any]

_LONGEST_KERNEL = 64  # along one axis. Each offset is a slice to compile


def _product(
    node: Node,
    arrays: Arrays,
    values: Sequence[Value],
    build: Callable[..., Any],
    axes: Sequence[Axis],
    positions: int,
) -> Product:
    """`build` need only give each factor's entries in order."""
    sources, varies = tuple(arrays[v] for v in values), tuple(v.varies for v in values)
    precision = node.params.get("precision")
    # A named algorithm holds for its own types alone.
    precision = precision if isinstance(precision, tuple | None) else lax.Precision.HIGHEST
    layout = tuple(axes), positions, node.name in LOOKUPS

    def from_arrays(*given: Any) -> Any:
        return build(*map(jnp.asarray, given))  # a literal may be a Python number

    return Product(
        node.outputs[0].shape, sources, varies, from_arrays, *layout, precision
    ).changed()


def _dot(node: Node, arrays: Arrays) -> Product | None:
    left, right = node.inputs
    if not (left.varies and right.varies) and node.outputs[0].size <= max(left.size, right.size):
        return None  # an activation's gradient, which is no larger than its factors
    summed, batch = node.params["dimension_numbers"]
    axes, orders = [Axis(BOTH, left.shape[axis]) for axis in batch[0]], []
    for index, (value, side) in enumerate(((left, LEFT), (right, RIGHT))):
        used = (*summed[index], *batch[index])
        free = [axis for axis in range(len(value.shape)) if axis not in used]
        axes += [Axis(side, value.shape[axis]) for axis in free]
        orders.append((*used, *free))
    positions = math.prod(left.shape[axis] for axis in summed[0])
    return _product(
        node,
        arrays,
        node.inputs,
        lambda *xs: tuple(map(jnp.transpose, xs, orders)),
        axes,
        positions,
    )


def _ragged_dot(node: Node, arrays: Arrays) -> Product | None:
    """Of (rows, in) and (rows, out), summed over each group's rows. A row is given all the groups'
    inputs, of which only its own group's are not zero."""
    numbers, (left, right, sizes, *_) = node.params["ragged_dot_dimension_numbers"], node.inputs
    summed, batch = numbers.dot_dimension_numbers
    ranks = [len(each.shape) for each in node.inputs]
    if ranks != [2, 2, 1] or batch[0] or len(summed[0]) != 1 or numbers.rhs_group_dimensions:
        return None
    if list(numbers.lhs_ragged_dimensions) != list(summed[0]):
        return None
    positions = left.shape[summed[0][0]]

    def build(x: Any, delta: Any, counts: Any) -> tuple[Any, Any]:
        rows, ends = jnp.arange(positions)[:, None], jnp.cumsum(counts)
        is_own = (ends - counts <= rows) & (rows < ends)
        x, delta = jnp.moveaxis(x, summed[0][0], 0), jnp.moveaxis(delta, summed[1][0], 0)
        return jnp.where(is_own[..., None], x[:, None], 0), delta

    axes = map(Axis, (LEFT, LEFT, RIGHT), node.outputs[0].shape)
    return _product(node, arrays, (left, right, sizes), build, list(axes), positions)


def _outer(node: Node, arrays: Arrays) -> Product | None:
    if not is_outer_product(node):
        return None
    rank = len(node.outputs[0].shape)
    (left, one), (right, other) = (unbroadcast(value, rank) for value in node.inputs)
    axes = [
        Axis(BOTH if a == b else LEFT if a > b else RIGHT, max(a, b))
        for a, b in zip(one, other, strict=True)
    ]
    return _product(node, arrays, (left, right), lambda *factors: factors, axes, 1)


def _convolution(node: Node, arrays: Arrays) -> Product | None:
    """JAX convolves the inputs with the output's gradient. The kernel's offsets are its places."""
    params, (inputs, deltas) = node.params, node.inputs
    input_order, delta_order, result_order = params["dimension_numbers"]
    channels, features, *kernel = (node.outputs[0].shape[axis] for axis in result_order)
    _, images, *places = (deltas.shape[axis] for axis in delta_order)
    groups = params["batch_group_count"]
    is_known = params["feature_group_count"] == 1 and max(kernel, default=1) <= _LONGEST_KERNEL
    if not (is_known and inputs.varies and deltas.varies):
        return None
    rank, positions = len(kernel), images * math.prod(places)
    edges = zip(params["padding"], params["lhs_dilation"], strict=True)
    padding = [(0, 0, 0), *((low, high, gap - 1) for (low, high), gap in edges), (0, 0, 0)]
    windows = list(
        zip(kernel, params["window_strides"], places, params["rhs_dilation"], strict=True)
    )

    def build(x: Any, delta: Any) -> tuple[Any, Any]:
        x = lax.pad(jnp.transpose(x, (*input_order[1:], input_order[0])), x.dtype.type(0), padding)
        for axis, (offsets, stride, count, step) in enumerate(windows, 1):
            starts = range(0, offsets * stride, stride)
            span = (count - 1) * step + 1
            x = jnp.stack([lax.slice_in_dim(x, s, s + span, step, axis) for s in starts], -2)
        patches = x.reshape(positions, math.prod(kernel), groups, channels).swapaxes(1, 2)
        return patches, jnp.transpose(delta, (*delta_order[1:], delta_order[0]))

    axes = [Axis(BOTH, groups), *(Axis(LEFT, size) for size in (*kernel, channels))]
    axes.append(Axis(RIGHT, features // groups))
    built = [[rank + 1], [0, rank + 2], *([axis] for axis in range(1, rank + 1))]
    order = [axis for place in range(rank + 2) for axis in built[result_order.index(place)]]
    term = _product(node, arrays, node.inputs, build, axes, positions)
    return term.reordered(order, term.shape)


def _lookup_axes(shape: Sequence[int], indexed: Sequence[int]) -> list[Axis] | None:
    """Neighbouring axes that are indexed together count as one."""
    if not indexed or max(indexed) - min(indexed) >= len(indexed):
        return None
    start, end = min(indexed), max(indexed) + 1
    rows = Axis(LEFT, math.prod(shape[start:end]))
    axes = [Axis(RIGHT, math.prod(shape[:start])), rows, Axis(RIGHT, math.prod(shape[end:]))]
    return axes if 1 < rows.size < 2**31 else None


def _scatter(node: Node, arrays: Arrays) -> Product | None:
    """Of whole rows. The operand is a further addend."""
    table, indices, updates = node.inputs
    numbers = node.params["dimension_numbers"]
    indexed, window = numbers.scatter_dims_to_operand_dims, numbers.update_window_dims
    kept = [axis for axis in range(len(table.shape)) if axis not in numbers.inserted_window_dims]
    if numbers.operand_batching_dims or not (axes := _lookup_axes(table.shape, indexed)):
        return None
    sizes = {axis: updates.shape[own] for axis, own in zip(kept, window, strict=True)}
    if any(sizes.get(a, 1) != (1 if a in indexed else n) for a, n in enumerate(table.shape)):
        return None
    order = (*(axis for axis in range(len(updates.shape)) if axis not in window), *window)
    is_clipped = node.params["mode"] == lax.GatherScatterMode.CLIP

    def build(index: Any, values: Any) -> tuple[Any, Any]:
        index = index if index.dtype.itemsize >= 4 else index.astype("int32")
        row, is_inside = jnp.int32(0), True
        for axis in sorted(indexed):
            given = index[..., indexed.index(axis)]
            nearest = jnp.clip(given, 0, table.shape[axis] - 1)
            row = row * table.shape[axis] + nearest.astype("int32")
            is_inside &= is_clipped | (given == nearest)
        return jnp.where(is_inside, row, axes[1].size), jnp.transpose(values, order)

    return _product(node, arrays, (indices, updates), build, axes, math.prod(indices.shape[:-1]))


def _update(node: Node, arrays: Arrays) -> Product | None:
    """Of neighbouring rows. The operand has to be zero."""
    table, rows, *starts = node.inputs
    indexed = [axis for axis, size in enumerate(rows.shape) if size != table.shape[axis]]
    if len(indexed) != 1 or not (axes := _lookup_axes(table.shape, indexed)):
        return None
    axis, count = indexed[0], rows.shape[indexed[0]]

    def build(start: Any, values: Any) -> tuple[Any, Any]:
        start = start if start.dtype.itemsize >= 4 else start.astype("int32")
        first = jnp.clip(start, 0, table.shape[axis] - count).astype("int32")
        return first + jnp.arange(count, dtype="int32"), jnp.moveaxis(values, axis, 0)

    return _product(node, arrays, (starts[axis], rows), build, axes, count)


RULES: dict[str, Callable[[Node, Arrays], Product | None]] = {
    "dot_general": _dot,
    "ragged_dot_general": _ragged_dot,
    "mul": _outer,
    "conv_general_dilated": _convolution,
    "scatter-add": _scatter,
    "dynamic_update_slice": _update,
}
