"""Pushing per-sample gradients through a function that all samples share, towards its parameters.

Such a function is a transpose or a cast, a merged low-rank update, a weight norm, or a table that
is read once and then broadcast. Factors stay factors wherever an operation acts on one side at a
time. Elsewhere the gradients of that one tensor are formed, and the operation runs on each.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from gradvar.torch._capture import factors, moves, rules
from gradvar.torch._capture.nodes import Edge
from gradvar.torch._capture.owners import Owners
from gradvar.torch._capture.parts import Outer, Part, Placed, as_outer, wide_type

Push = Callable[[Edge, Outer], Part | None]


def _times(part: Outer, factor: Tensor | float) -> Outer:
    if not isinstance(factor, Tensor):
        return part if factor == 1 else replace(part, left=part.left * factor)
    varying = [axis for axis in range(-factor.ndim, 0) if factor.shape[axis] > 1]
    if all(part.left.shape[axis] > 1 for axis in varying):
        return replace(part, left=part.left * factor)
    if part.right is not None and all(part.right.shape[axis] > 1 for axis in varying):
        return replace(part, right=part.right * factor)
    return Outer.of_stack(part.stack() * factor)


def _unbroadcast(edge: Edge, part: Outer) -> Outer:
    aligned = (1,) * (len(part.shape) - len(edge.input_shape)) + tuple(edge.input_shape)
    for axis, size in enumerate(aligned):
        if size != part.shape[axis]:
            part = part.on_axis(axis, 1, lambda side, at: side.sum(at, keepdim=True))
    return part.reshaped(edge.input_shape)


def _permuted(edge: Edge, part: Outer) -> Outer:
    order = [*range(part.lead), *(part.lead + axis for axis in moves.permutation(edge))]
    shape = tuple(part.shape[axis - part.lead] for axis in order[part.lead :])
    return part.changed(lambda side: side.permute(order), shape)


def _window(edge: Edge, part: Outer) -> Part:
    axis, place = moves.window(edge)
    length = edge.input_shape[axis]
    if isinstance(place, int):
        part = part.reshaped((*part.shape[:axis], 1, *part.shape[axis:]))
        place = slice(place % length, place % length + 1)
    if part.shape[axis] == length:
        return part
    start, _, step = place.indices(length)
    return (
        Placed(part, start, edge.input_shape)
        if (axis, step) == (0, 1)
        else part.padded(axis, length, place)
    )


def _joined(edge: Edge, part: Outer) -> Part | None:
    if (found := moves.joined_window(edge)) is None:
        return None
    axis, place = found
    span = place if isinstance(place, slice) else slice(place, place + 1)
    part = part.on_axis(
        axis, span.stop - span.start, lambda side, at: side[(slice(None),) * at + (span,)]
    )
    return part.reshaped(edge.input_shape)


def _added(sign: int) -> Push:
    def push(edge: Edge, part: Outer) -> Part:
        return _unbroadcast(
            edge, _times(part, sign * edge.node._saved_alpha) if edge.slot else part
        )

    return push


def _multiplied(edge: Edge, part: Outer) -> Part:
    return _unbroadcast(edge, _times(part, edge.saved("self" if edge.slot else "other")))


def _divided(edge: Edge, part: Outer) -> Part | None:
    if edge.slot or getattr(edge.node, "_saved_rounding_mode", None):
        return None
    divisor = torch.as_tensor(edge.saved("other")).to(wide_type(part.left))
    return _unbroadcast(edge, _times(part, 1 / divisor))


def _product(edge: Edge, part: Outer) -> Part | None:
    side = moves.operand(edge)
    part = _times(part, rules.coefficient(edge))
    if side < 0:
        return _unbroadcast(edge, part)
    matrix = edge.saved(rules.other_operand(edge)).to_dense()
    matrix = matrix if side else matrix.mT

    def contracted(factor: Tensor, at: int) -> Tensor:
        wide = torch.promote_types(factor.dtype, matrix.dtype)
        return torch.matmul(factor.movedim(at, -1).to(wide), matrix.to(wide)).movedim(-1, at)

    return part.on_axis(1 - side, matrix.shape[1], contracted)


def _lookup(edge: Edge, part: Outer) -> Part | None:
    if (found := rules.lookup(edge)) is None:
        return None
    stack, (index, table, padding) = part.stack(), found
    owners = Owners.counting(len(stack), 0, stack.ndim)
    index = index.expand(len(stack), *index.shape)
    shared = factors.looked_up(owners, len(stack), stack, index, table, padding)
    return shared.parts[0].reshaped(edge.input_shape) if shared else None


_PUSHES: dict[str, Push] = {
    **dict.fromkeys(moves.PERMUTATIONS, _permuted),
    **dict.fromkeys(moves.WINDOWS, _window),
    **dict.fromkeys(("Embedding", *moves.INDEXING), _lookup),
    **dict.fromkeys(("Mm", "Addmm"), _product),
    **dict.fromkeys(("Cat", "Stack"), _joined),
    "Expand": _unbroadcast,
    "Add": _added(1),
    "Sub": _added(-1),
    "Mul": _multiplied,
    "Div": _divided,
}


def pushed(operation: str, edge: Edge, part: Part) -> Part | None:
    """From a part of an output's gradients to the input's. None if the node itself must do it."""
    if operation in moves.RESHAPES or operation in moves.COPIES:
        return part.reshaped(edge.input_shape)
    is_summand = operation == "Add" and (not edge.slot or edge.node._saved_alpha == 1)
    if is_summand and edge.input_shape == edge.output_shape:
        return part
    if operation not in _PUSHES or not math.prod(edge.input_shape):
        return None
    if (
        isinstance(part, Placed)
        and operation in moves.PERMUTATIONS
        and not moves.permutation(edge)[0]
    ):
        return Placed(_permuted(edge, as_outer(part.inner)), part.start, edge.input_shape)
    return _PUSHES[operation](edge, as_outer(part))
