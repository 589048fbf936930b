"""How a loss comes from its terms: by a mean or a sum, and then by constant factors."""

import math
from typing import NamedTuple

from torch import Tensor

from gradvar.torch._capture.graph import ROOT, Graph, Link
from gradvar.torch._capture.loss.terms import Reduction
from gradvar.torch._capture.node import NotYet
from gradvar.torch._compat import engine, tensors


class Factor(NamedTuple):
    """A positive constant. It `is_divisor` if the loss was divided by its reciprocal."""

    value: float
    is_tensor: bool
    is_divisor: bool

    @property
    def is_count(self) -> bool:
        """Whether it may be one over a number of samples or tokens. Half a sum is still a sum."""
        is_whole = math.isclose(self.value * round(1 / self.value), 1, rel_tol=1e-5)
        return self.is_tensor or (self.is_divisor and is_whole and self.value < 0.5)


class Scaling(NamedTuple):
    """
    Attributes:
        reduction: "mean", "sum", or None if the graph does not show it.
        factors: the innermost first.
        loss_scale: a GradScaler's, which is not among them.
    """

    reduction: str | None = None
    terms: int = 0
    factors: tuple[Factor, ...] = ()
    loss_scale: Tensor | None = None


def kind_of(graph: Graph, reduction: Reduction) -> str | None:
    read = graph.wiring.operations[reduction.vertex].reduction
    return read(graph.node(reduction.vertex)) if read else None


def scaling_of(graph: Graph, reduction: Reduction) -> Scaling:
    wiring, kind = graph.wiring, kind_of(graph, reduction)
    links = list(reversed(reduction.path[1:-1]))
    if reduction.inputs and reduction.vertex != ROOT and kind != "mean":
        vertex = reduction.inputs[0][0]  # the terms may be divided before the sum
        while wiring.operations[vertex].factor and vertex not in graph.metadata:
            links.insert(0, wiring.links(vertex)[0])
            vertex = wiring.target(links[0])[0]
    factors, loss_scale = [], None
    for link in links:
        if (scale := graph.metadata.get(link[0], {}).get(engine.LOSS_SCALE)) is not None:
            loss_scale = scale
        elif factor := _factor_at(graph, link):
            factors.append(factor)
    terms = math.prod(graph.shape(reduction.inputs[0])) if reduction.inputs else 0
    return Scaling(kind, terms, tuple(factors), loss_scale)


def _factor_at(graph: Graph, link: Link) -> Factor | None:
    vertex, slot = link
    read = graph.wiring.operations[vertex].factor
    if read is None or len(graph.wiring.links(vertex)) > 1:
        return None
    try:
        constant, is_divisor = read(graph.node(vertex).edge(0, slot)) or (1, False)
    except NotYet:
        return None
    if isinstance(constant, Tensor) and constant.numel() != 1:
        return None
    value = abs(float(constant))
    is_tensor = isinstance(constant, Tensor) and not tensors.is_python_number(constant)
    if not 0 < value < math.inf or (value == 1 and not (is_tensor and is_divisor)):
        return None
    return Factor(1 / value if is_divisor else value, is_tensor, is_divisor)
