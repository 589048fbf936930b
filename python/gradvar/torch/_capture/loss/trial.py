"""What a graph says of a guess at the sample index, before there is any gradient."""

import contextlib
import enum
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradvar._core import BIAS, EMBEDDING, SCALE
from gradvar.torch._capture import ops
from gradvar.torch._capture.graph import Graph, Output
from gradvar.torch._capture.node import NotYet
from gradvar.torch._capture.sample_index import NO_SAMPLE, Mixed, SampleIndex
from gradvar.torch._capture.walk import Walk


class Verdict(enum.IntEnum):
    """What the graph says of a sample index."""

    EXCLUDED = 0  # it runs along the features of the nearest layer
    MIXES = 1
    DOUBTED = 2  # it mixes, unless zeros keep its samples apart
    HIDDEN = 3  # it leads into a compiled graph
    FREE = 4


class Trial:
    """A walk that goes on past all that it cannot tell.

    Attributes:
        compares_rows: whether a product sets the rows against each other.
    """

    def __init__(self, graph: Graph, claims: Mapping[Output, SampleIndex], count: int) -> None:
        self._graph, self._count, wiring = graph, count, graph.wiring
        self.verdict, self.compares_rows = Verdict.FREE, False
        inside = [
            v for v, _ in wiring.above(claims) if wiring.is_models[v] and wiring.takes_data[v]
        ]
        scope = wiring.scope([*inside, *(vertex for vertex, _ in claims)])
        self._walk = Walk(graph, scope, self._move, self._join).start(claims)
        has_met_layer, seen = False, set()
        for vertex, states in self._walk.arrived.items():
            operation = wiring.operations[vertex]
            if operation is ops.COMPILED:
                self._lower(Verdict.HIDDEN)
            if not operation.features or (key := (wiring.kinds[vertex], *states.items())) in seen:
                continue
            seen.add(key)
            for output, index in self._indices(vertex):
                edges = (graph.node(vertex).edge(output, slot) for slot in self._weights(vertex))
                axes = {axis for edge in edges for axis in operation.features(edge)}
                if index.differs_along(axes):
                    self._lower(Verdict.MIXES if has_met_layer else Verdict.EXCLUDED)
                has_met_layer |= bool(axes and operation.is_heavy)

    def _lower(self, verdict: Verdict) -> None:
        self.verdict = min(self.verdict, verdict)

    def _indices(self, vertex: int) -> list[tuple[int, SampleIndex]]:
        states = self._walk.states(vertex).items()
        return [(o, each) for o, each in states if isinstance(each, SampleIndex) and each.axes]

    def _weights(self, vertex: int) -> list[int]:
        """Its slots that take no data. Without any, the last may be a frozen weight."""
        sources, takes_data = self._graph.wiring.sources[vertex], self._graph.wiring.takes_data
        slots = [slot for slot, up in enumerate(sources) if up and not takes_data[up[0]]]
        is_frozen = not sources[-1] and len(sources) - 2 not in slots
        return [*slots, len(sources) - 1] if is_frozen else slots

    def _move(
        self, _: Walk, vertex: int, output: int, slot: int, index: SampleIndex
    ) -> SampleIndex:
        operation = self._graph.wiring.operations[vertex]
        edge = self._graph.node(vertex).edge(output, slot)
        try:
            has_entries = index.sole != NO_SAMPLE and 0 not in edge.input_shape
            if has_entries and operation.move and (moved := operation.move(edge, index)):
                return moved
        except NotYet:
            pass
        except Mixed:
            is_product = operation.is_heavy and not operation.is_exact
            if is_product and self._count in edge.input_shape and self._graph.joins(vertex):
                self.compares_rows = True
            if operation.is_heavy or not (operation.is_pointwise or operation.is_exact):
                self._lower(Verdict.MIXES if operation.is_exact else Verdict.DOUBTED)
        return SampleIndex.all_to(NO_SAMPLE, len(edge.input_shape))

    def _join(self, _: Walk, one: SampleIndex, other: SampleIndex) -> SampleIndex:
        try:
            return one.joined(other)
        except Mixed:
            self._lower(Verdict.DOUBTED)
            return one

    def leads_to(self, batch: Tensor, axis: int) -> bool:
        """Whether a layer's input is a view of the batch, and its addresses bear the index out."""
        for vertex in self._walk.arrived:
            if (layer_of := self._graph.wiring.operations[vertex].layer) is None:
                continue
            node = self._graph.node(vertex)
            for (_, index), slot in itertools.product(self._indices(vertex), self._weights(vertex)):
                layer = layer_of(node.edge(0, slot)) if node.input_shapes[slot] else None
                if layer and layer.inputs and layer.kind not in (BIAS, SCALE):
                    with contextlib.suppress(NotYet):
                        inputs = layer.inputs(node)
                        rank = inputs.ndim if layer.kind == EMBEDDING else 1
                        if max(index.axes) < rank and _agrees(batch, axis, inputs, index):
                            return True
        return False


def _agrees(batch: Tensor, axis: int, inputs: Tensor, index: SampleIndex) -> bool:
    if not inputs.layout == batch.layout == torch.strided:
        return False
    step = batch.stride(axis)
    extent = sum((n - 1) * s for n, s in zip(batch.shape, batch.stride(), strict=True) if s < step)
    if extent >= step or inputs.untyped_storage().data_ptr() != batch.untyped_storage().data_ptr():
        return False
    places = np.indices(index.ids.shape, sparse=True)
    offsets: Any = inputs.storage_offset() - batch.storage_offset()
    offsets = offsets + sum(places[each] * inputs.stride(each) for each in index.axes)
    for larger in sorted((s for s in batch.stride() if s > step), reverse=True):
        offsets = offsets % larger
    return bool(((offsets // step == index.ids) | (index.ids < 0)).all())
