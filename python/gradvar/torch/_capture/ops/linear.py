"""Matrix products."""

import itertools

import numpy as np
import torch
from torch import Tensor

from gradvar._core import DENSE
from gradvar.torch._capture import factors, layers
from gradvar.torch._capture.factors import Use
from gradvar.torch._capture.node import Edge
from gradvar.torch._capture.ops import moves
from gradvar.torch._capture.ops.registry import register
from gradvar.torch._capture.parts import Block, Part, PerSample, as_factors
from gradvar.torch._capture.sample_index import SampleIndex

_ADDEND, _LEFT, _RIGHT = -1, 0, 1


def _product(name: str, left: str, right: str, has_addend: bool, is_batched: bool) -> None:
    """`left` and `right` are the names under which it saves its two matrices."""

    def coefficient(edge: Edge) -> float:
        return edge.node.setting("alpha" if edge.slot else "beta") if has_addend else 1

    def move(edge: Edge, index: SampleIndex) -> SampleIndex:
        if (side := edge.slot - has_addend) == _ADDEND:
            return moves.broadcast(edge, index)
        return moves.aligned(edge, index, [len(edge.input_shape) - 1 - side])

    def layer(edge: Edge) -> layers.Layer | None:
        if coefficient(edge) != 1:
            return None
        if (side := edge.slot - has_addend) == _ADDEND:
            return layers.broadcast(edge)
        if side == _LEFT or is_batched:
            return None
        # The operand is (in, out), and a term is (out, in).
        return layers.Layer(DENSE, layers.saved(left), (1,), is_swapped=True, fused=right)

    def rule(use: Use) -> PerSample:
        if (factor := coefficient(use.edge)) != 1:
            use = use._replace(gradient=use.gradient * factor)
        if (side := use.edge.slot - has_addend) == _ADDEND:
            return use.summed(None, layers.broadcast(use.edge).kept)
        # With the axes (*batch, rows, inner, columns), each operand keeps two of the last three.
        *batch, rows, columns = use.gradient.shape
        other = use.saved(left).unsqueeze(-1) if side else use.saved(right).unsqueeze(-3)
        kept = (*range(len(batch)), len(batch) + side, len(batch) + side + 1)
        return use.viewed((*batch, rows, 1, columns)).summed(other, kept)

    def push(edge: Edge, given: Part) -> Part:
        part = as_factors(given).times(coefficient(edge))
        if (side := edge.slot - has_addend) == _ADDEND:
            return part.unbroadcast(edge.input_shape)
        matrix = edge.node.saved(left).to_dense() if side else edge.node.saved(right).to_dense().mT

        def contracted(factor: Tensor, at: int) -> Tensor:
            wide = torch.promote_types(factor.dtype, matrix.dtype)
            return torch.matmul(factor.movedim(at, -1).to(wide), matrix.to(wide)).movedim(-1, at)

        return part.on_axis(1 - side, matrix.shape[1], contracted)

    def features(edge: Edge) -> tuple[int, ...]:
        return ((), (0,), (1,))[edge.slot - has_addend + 1]

    plain = {} if is_batched else {"features": features, "push": push}
    register(name, move=move, layer=layer, factors=rule, is_linear=True, is_heavy=True, **plain)


_product("Mm", "self", "mat2", has_addend=False, is_batched=False)
_product("Addmm", "mat1", "mat2", has_addend=True, is_batched=False)
_product("Bmm", "self", "mat2", has_addend=False, is_batched=True)
_product("Baddbmm", "batch1", "batch2", has_addend=True, is_batched=True)


def _matrix_by_vector(use: Use) -> PerSample:
    column = use.viewed((len(use.gradient), 1))
    if use.edge.slot:
        return column.summed(use.saved("self"), (1,))
    return column.summed(use.saved("vec")[None], (0, 1))


register(
    "Mv",
    move=lambda edge, index: index.mapped((None,) if edge.slot else (0, None), edge.input_shape),
    factors=_matrix_by_vector,
    is_linear=True,
    reads_data=False,
)
register("Dot", "Vdot", reduction=lambda node: "sum", is_linear=True, reads_data=False)


def _distances(edge: Edge, index: SampleIndex) -> SampleIndex:
    """Between each row of one input and each of the other."""
    rank = len(edge.input_shape)
    return index.mapped((*range(rank - 2), rank - 2 + edge.slot, None), edge.input_shape)


register("Cdist", "EuclideanDist", move=_distances, is_heavy=True)


def _grouped_move(edge: Edge, index: SampleIndex) -> SampleIndex | None:
    is_rows = edge.slot == 0 and len(edge.output_shape) == len(edge.input_shape) == 2
    return moves.aligned(edge, index, [1]) if is_rows else None


def _grouped_factors(use: Use) -> PerSample | None:
    """Experts' weights (E, in, out), for rows that are sorted by expert."""
    is_weights = use.edge.slot == 1 and (use.gradient.ndim, len(use.edge.input_shape)) == (2, 3)
    if not is_weights or 1 in use.sample_index.axes:
        return None
    inputs, ends = use.saved("self"), use.saved("offs").tolist()
    ids, result = np.broadcast_to(use.sample_index.ids, (len(inputs), 1)), PerSample()
    for expert, (start, stop) in enumerate(itertools.pairwise([0, *ends])):
        if start < stop:
            index = SampleIndex(ids[start:stop, :, None, None])
            sides = use.gradient[start:stop, None, None], inputs[start:stop, None, :, None]
            own = factors.summed(index, use.samples, *sides, (1, 2, 3))
            result.parts += [Block(as_factors(p), expert, use.edge.input_shape) for p in own.parts]
            result.flags += own.flags
    return result


register("GroupedMm", move=_grouped_move, factors=_grouped_factors)
