"""Operations along some axes, and losses."""

import numpy as np

from gradvar.torch._capture.node import Edge, Node
from gradvar.torch._capture.ops import moves
from gradvar.torch._capture.ops.registry import register
from gradvar.torch._capture.sample_index import SampleIndex


def _reduced(edge: Edge, index: SampleIndex) -> SampleIndex:
    rank, kept = len(edge.input_shape), len(edge.output_shape)
    if kept in (0, rank):
        return index.mapped((*range(kept), *[None] * rank)[:rank], edge.input_shape)
    reduced = {axis % rank for axis in np.ravel(edge.node.setting("dim")).tolist()}
    others = iter(range(rank))
    sources = tuple(None if axis in reduced else next(others) for axis in range(rank))
    return index.mapped(sources, edge.input_shape)


register("Sum", "Nansum", move=_reduced, reduction=lambda node: "sum", is_linear=True)
register("Mean", move=_reduced, reduction=lambda node: "mean", is_linear=True)
register(
    *("Prod", "Amax", "Amin", "Max", "Min", "Logsumexp", "Norm", "LinalgVectorNorm"),
    *("Var", "Std", "VarMean", "StdMean"),
    move=_reduced,
)
register(
    *("Softmax", "LogSoftmax", "SafeSoftmax", "Cumsum", "Cumprod", "Logcumsumexp", "Glu"),
    move=lambda edge, index: moves.aligned(edge, index, [edge.axis()]),
)


def _as_asked(node: Node) -> str | None:
    return (None, "mean", "sum")[int(node.setting("reduction"))]


def _class_scores(edge: Edge, index: SampleIndex) -> SampleIndex:
    rank = len(edge.input_shape)
    sources = (0, None, *range(1, rank - 1)) if edge.output_shape else (None,) * rank
    return index.mapped(sources, edge.input_shape)


def _entrywise(edge: Edge, index: SampleIndex) -> SampleIndex:
    return moves.broadcast(edge, index) if edge.output_shape else _reduced(edge, index)


register(
    *("NllLoss", "NllLoss2D", "MultiMarginLoss", "MultilabelMarginLoss"),
    move=_class_scores,
    reduction=_as_asked,
)
register(
    *("MseLoss", "SmoothL1Loss", "HuberLoss", "SoftMarginLoss"),
    *("BinaryCrossEntropy", "BinaryCrossEntropyWithLogits"),
    move=_entrywise,
    reduction=_as_asked,
)
