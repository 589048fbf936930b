"""Operations that lay entries out anew, whatever their values."""

from collections.abc import Callable

import numpy as np

from gradvar.torch._capture import layers
from gradvar.torch._capture.factors import Use
from gradvar.torch._capture.node import Edge
from gradvar.torch._capture.ops import moves
from gradvar.torch._capture.ops.registry import register
from gradvar.torch._capture.parts import Block, Factors, Part, PerSample, as_factors
from gradvar.torch._capture.sample_index import NO_SAMPLE, SampleIndex, Shape
from gradvar.torch._compat.nodes import CUSTOM

register(
    *("View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze", "ToCopy", "Clone", "Alias"),
    move=lambda edge, index: index.reshaped(edge.output_shape, edge.input_shape),
    push=lambda edge, part: part.reshaped(edge.input_shape),
    flips=lambda edge: False,
    rearranges=True,
    is_linear=True,
)


def _permutation(name: str, order: Callable[[Edge, list[int]], list[int]]) -> None:
    """`order` gives, for each of the input's axes, its axis in the output."""

    def axes(edge: Edge) -> list[int]:
        return order(edge, list(range(len(edge.input_shape)))) if edge.input_shape else []

    def permuted(edge: Edge, part: Factors) -> Factors:
        every = [*range(part.lead), *(part.lead + axis for axis in axes(edge))]
        return part.changed(
            lambda side: side.permute(every), tuple(part.shape[a] for a in axes(edge))
        )

    def push(edge: Edge, part: Part) -> Part:
        if isinstance(part, Block) and not axes(edge)[0]:
            return Block(permuted(edge, as_factors(part.inner)), part.start, edge.input_shape)
        return permuted(edge, as_factors(part))

    register(
        name,
        move=lambda edge, index: index.mapped(tuple(axes(edge)), edge.input_shape),
        push=push,
        flips=lambda edge: axes(edge) == [1, 0] or None,
        rearranges=True,
        is_linear=True,
    )


def _swapped(edge: Edge, axes: list[int]) -> list[int]:
    first, second = edge.axis("dim0"), edge.axis("dim1")
    axes[first], axes[second] = second, first
    return axes


def _inverse(edge: Edge, axes: list[int]) -> list[int]:
    return sorted(axes, key=lambda axis: edge.node.setting("dims")[axis] % len(axes))


_permutation("T", lambda edge, axes: axes[::-1])
_permutation("Transpose", _swapped)
_permutation("Permute", _inverse)


def _window(*names: str, place: Callable[[Edge], slice | int]) -> None:
    """`place` is that of the output, on the input's axis `dim`."""

    def move(edge: Edge, index: SampleIndex) -> SampleIndex:
        axis, keeps_axis = edge.axis(), len(edge.output_shape) == len(edge.input_shape)
        sources = moves.along(edge, [axis], None if keeps_axis else 0)
        return moves.read(edge, index, sources, lambda x: x[(slice(None),) * axis + (place(edge),)])

    def push(edge: Edge, given: Part) -> Part:
        axis, where, part = edge.axis(), place(edge), as_factors(given)
        length = edge.input_shape[axis]
        if isinstance(where, int):
            part = part.reshaped((*part.shape[:axis], 1, *part.shape[axis:]))
            where = slice(where % length, where % length + 1)
        if part.shape[axis] == length:
            return part
        start, _, step = where.indices(length)
        if (axis, step) == (0, 1):
            return Block(part, start, edge.input_shape)
        return part.padded(axis, length, where)

    register(*names, move=move, push=push, rearranges=True)


def _piece(edge: Edge) -> slice:
    start = sum(shape[edge.axis()] for shape in edge.node.shapes[: edge.output])
    return slice(start, start + edge.output_shape[edge.axis()])


_window("Slice", place=lambda edge: slice(*map(edge.node.setting, ("start", "end", "step"))))
_window("Select", place=lambda edge: edge.node.setting("index"))
_window("Unbind", place=lambda edge: edge.output)
_window("Split", "SplitWithSizes", "UnsafeSplit", "UnsafeSplitWithSizes", place=_piece)


def _join(name: str, place: Callable[[Edge], slice | int | None], rearranges: bool) -> None:
    """`place` is that of the input, on the output's axis `dim`."""

    def move(edge: Edge, index: SampleIndex) -> SampleIndex | None:
        axis, is_stack = edge.axis(), len(edge.output_shape) > len(edge.input_shape)
        if axis not in index.axes:
            return SampleIndex(index.ids.squeeze(axis)) if is_stack else index
        where = place(edge)
        return None if where is None else SampleIndex(index.ids[(slice(None),) * axis + (where,)])

    def push(edge: Edge, part: Part) -> Part | None:
        if (where := place(edge)) is None:
            return None
        span = where if isinstance(where, slice) else slice(where, where + 1)
        return (
            as_factors(part)
            .on_axis(
                edge.axis(), span.stop - span.start, lambda x, a: x[(slice(None),) * a + (span,)]
            )
            .reshaped(edge.input_shape)
        )

    register(name, move=move, push=push, rearranges=rearranges, is_linear=True, reads_data=False)


def _in_cat(edge: Edge) -> slice | None:
    """None if inputs on both sides take no gradient, since the node then hides their lengths."""
    axis, shapes = edge.axis(), edge.node.input_shapes
    length, edge.node.was_read = edge.input_shape[axis], True
    for others, is_before in ((shapes[: edge.slot], True), (shapes[edge.slot + 1 :], False)):
        if None not in others:
            taken = sum(shape[axis] for shape in others if shape and 0 not in shape)
            start = taken if is_before else edge.output_shape[axis] - taken - length
            return slice(start, start + length)
    return None


_join("Cat", _in_cat, False)
_join("Stack", lambda edge: edge.slot, False)
_join("JoinedAt", lambda edge: edge.node.setting("place"), True)  # either, in a compiled graph


def _interleaved(edge: Edge) -> Shape:
    """The output of `repeat` with each axis split in two: the repeats, and the input's own."""
    sizes = (1,) * (len(edge.output_shape) - len(edge.input_shape)) + tuple(edge.input_shape)
    return tuple(n for pair in zip(edge.node.setting("repeats"), sizes, strict=True) for n in pair)


def _repeated(edge: Edge, index: SampleIndex) -> SampleIndex:
    split = _interleaved(edge)
    sources = tuple(range(len(split) + 1 - 2 * len(edge.input_shape), len(split), 2))
    return index.reshaped(edge.output_shape, split).mapped(sources, edge.input_shape)


def _repeated_factors(use: Use) -> PerSample:
    split = _interleaved(use.edge)
    return use.viewed(split).summed(None, tuple(range(1, len(split), 2)))


register("Repeat", move=_repeated, factors=_repeated_factors, is_exact=True)
register(
    "Expand",
    move=moves.broadcast,
    layer=layers.broadcast,
    push=lambda edge, part: as_factors(part).unbroadcast(edge.input_shape),
    is_exact=True,
)


def _axes(edge: Edge) -> Shape:
    return tuple(axis % len(edge.input_shape) for axis in edge.node.setting("dims"))


def _rolled(edge: Edge, index: SampleIndex) -> SampleIndex | None:
    shifts = np.negative(edge.node.setting("shifts"))
    return SampleIndex(np.roll(index.ids, shifts, _axes(edge))) if _axes(edge) else None


def _padded(edge: Edge, index: SampleIndex) -> SampleIndex:
    ids, pads = index.ids, edge.node.setting("pad")[::2]
    for axis, before in zip(range(ids.ndim - 1, -1, -1), pads, strict=False):
        if axis in index.axes:
            places = before + np.arange(edge.input_shape[axis])  # a negative pad crops
            inside = SampleIndex.along((places >= 0) & (places < ids.shape[axis]), axis, ids.ndim)
            ids = np.where(inside.ids, ids.take(places, axis, mode="clip"), NO_SAMPLE)
    return index if ids is index.ids else SampleIndex(ids)


def _passed_on(edge: Edge, index: SampleIndex) -> SampleIndex:
    """Output i is input i."""
    is_own = edge.output == edge.slot
    return index if is_own else SampleIndex.all_to(NO_SAMPLE, len(edge.input_shape))


def _diagonal(edge: Edge, index: SampleIndex) -> SampleIndex:
    axes, offset = [edge.axis("dim1"), edge.axis("dim2")], edge.node.setting("offset")
    others = iter(range(len(edge.input_shape)))
    sources = [None if axis in axes else next(others) for axis in range(len(edge.input_shape))]
    return moves.read(edge, index, sources, lambda x: x.diagonal(offset, *axes))


register("Flip", move=lambda edge, index: SampleIndex(np.flip(index.ids, _axes(edge))))
register("Roll", move=_rolled)
register("ConstantPadNd", move=_padded)
register("Diagonal", move=_diagonal)
_WRAPPERS = "BackwardHookFunction", "_DDPSink", "RegisterPostBackwardFunction"
register(*(CUSTOM + name for name in _WRAPPERS), move=_passed_on)
