"""The reductions that a loss is made of, and the rows that each of their terms draws on."""

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gradvar.torch._capture import ops
from gradvar.torch._capture.graph import ROOT, Graph, Link, Output, Wiring
from gradvar.torch._capture.node import Edge, NotYet
from gradvar.torch._capture.sample_index import NO_SAMPLE, Ids, Mixed, SampleIndex
from gradvar.torch._capture.walk import Walk


class Reduction(NamedTuple):
    """Each entry of its `inputs`, which have one shape, is a term.

    `path` leads to it from the root, and ends at the vertex that reduces.
    """

    path: tuple[Link, ...]
    inputs: list[Output]

    @property
    def vertex(self) -> int:
        return self.path[-1][0]


def reductions_of(graph: Graph, roots: Sequence[Link]) -> list[Reduction]:
    """Those in a compiled graph have no inputs. The first operand of a sum comes first."""
    return _reductions(graph, [(link,) for link in roots], False) or []


def inner_reductions(graph: Graph, outer: Reduction) -> list[Reduction] | None:
    """If its terms are no more than sums of those of other reductions, as in x.mean(0).sum()."""
    links = (link for each in outer.inputs for link in graph.wiring.links(each[0]))
    return _reductions(graph, [(*outer.path, link) for link in links], True)


def _reductions(
    graph: Graph, paths: list[tuple[Link, ...]], is_inner: bool
) -> list[Reduction] | None:
    wiring, seen, paths = graph.wiring, set(), paths[::-1]
    found: dict[object, Reduction] = {}
    while paths:
        path = paths.pop()
        user, (vertex, _) = path[-1][0], (output := wiring.target(path[-1]))
        shape, operation = graph.shape(output), wiring.operations[user]
        is_terms = math.prod(shape) != 1 or bool(shape and operation.reduction)
        if is_inner and any(graph.node(user).shapes):
            has_constant = len(wiring.links(user)) < len(wiring.sources[user])
            if not operation.is_linear or (operation.factor and not has_constant):
                return None
            is_terms &= bool(
                operation.reduction or (operation.factors and not operation.is_pointwise)
            )
        if is_terms and (user == ROOT or graph.node(user).is_custom):  # their inputs are unrelated
            found[output] = Reduction(path, [output])
        elif is_terms:
            found.setdefault((user, shape), Reduction(path, [])).inputs.append(output)
        elif wiring.operations[vertex] is ops.COMPILED:
            found.setdefault(output, Reduction((*path, (vertex, output[1])), []))
        elif vertex not in seen:
            seen.add(vertex)
            paths += [(*path, link) for link in wiring.links(vertex)[::-1]]
    return list(found.values())


def components(size: int, one: Ids, other: Ids) -> Ids:
    """For each of `size` things, the lowest that a chain of these pairs joins it to."""
    lowest = np.arange(size)
    while (apart := lowest[one] != lowest[other]).any():
        ends = lowest[one][apart], lowest[other][apart]
        np.minimum.at(lowest, np.maximum(*ends), np.minimum(*ends))
        while ((further := lowest[lowest]) != lowest).any():
            lowest = further
    return lowest


def pairs(one: Ids, other: Ids) -> tuple[Ids, Ids]:
    """The ids that two arrays have in the same place."""
    one, other = np.broadcast_arrays(one, other)
    both = (one >= 0) & (other >= 0)
    return one[both], other[both]


class _Unreadable(Exception):
    """An operation between the terms and the rows hides how it moves entries."""


def _by_size(edge: Edge, index: SampleIndex) -> SampleIndex:
    """A guess, for an operation without a move. It only groups rows: the pass itself probes."""
    sources: list[int | None] = [None] * len(edge.input_shape)
    for axis in index.axes:
        fitting = [a for a, size in enumerate(edge.input_shape) if size == edge.output_shape[axis]]
        if axis not in fitting and len(fitting) != 1:
            raise _Unreadable
        sources[axis if axis in fitting else fitting[0]] = axis
    return index.mapped(tuple(sources), edge.input_shape)


def _move(walk: Walk, vertex: int, output: int, slot: int, index: SampleIndex) -> SampleIndex:
    move = walk.graph.wiring.operations[vertex].move
    edge = walk.graph.node(vertex).edge(output, slot)
    if index.sole == NO_SAMPLE or 0 in edge.input_shape:
        return SampleIndex.all_to(NO_SAMPLE, len(edge.input_shape))
    try:
        return (move and move(edge, index)) or _by_size(edge, index)
    except NotYet:
        raise _Unreadable from None


def _entrywise_source(wiring: Wiring, output: Output, anchors: Collection[Output]) -> Output:
    while output not in anchors:
        operation, sources = (
            wiring.operations[output[0]],
            {*filter(None, wiring.sources[output[0]])},
        )
        is_entrywise = operation.flips or operation.is_pointwise or operation.selects
        if not is_entrywise or len(sources) != 1 or not wiring.takes_data[min(sources)[0]]:
            break
        (output,) = sources
    return output


class Labels(NamedTuple):
    """Terms that draw on one entry share a label.

    Attributes:
        at: the label of each entry of each anchor.
    """

    of_terms: SampleIndex
    at: dict[Output, SampleIndex]


class Terms:
    """A reduction, and the way from it to the `anchors`: tensors whose rows are known.

    Attributes:
        inputs: the reduction's, or what those are but for an operation on each entry or a choice
            among them. Such terms never join two rows, and may be far too many to number.
        is_closed: whether all of its gradient passes through the anchors.
    """

    def __init__(self, graph: Graph, reduction: Reduction, anchors: Collection[Output]) -> None:
        wiring, self.reduction, self.inputs = graph.wiring, reduction, reduction.inputs
        is_custom = reduction.vertex != ROOT and graph.node(reduction.vertex).is_custom
        if len(self.inputs) == 1 and not is_custom:
            self.inputs = [_entrywise_source(wiring, self.inputs[0], anchors)]
        self._inner: list[Terms] | None = None
        above = wiring.above(self.inputs, anchors)
        self.anchors, self._every_anchor = [each for each in above if each in anchors], anchors
        inside = {vertex for vertex, _ in self.anchors}
        for vertex in sorted({v for v, _ in above}, key=wiring.rank.__getitem__, reverse=True):
            if any(source and source[0] in inside for source in wiring.sources[vertex]):
                inside.add(vertex)
        self._scope = wiring.scope(inside)
        self.is_closed = not is_custom and not any(
            each not in anchors and each[0] in wiring.leaves and wiring.is_wanted[each[0]]
            for each in above
        )

    def inner(self, graph: Graph) -> "list[Terms]":
        if self._inner is None:
            found = inner_reductions(graph, self.reduction) or []
            self._inner = [Terms(graph, each, self._every_anchor) for each in found]
        return self._inner

    def labels(self, graph: Graph, rows: Mapping[Output, SampleIndex]) -> Labels | None:
        """None if they cannot be told. Each axis is tried alone first, since most are features."""
        if self.inputs == self.anchors[:1]:
            return Labels(rows[self.inputs[0]], {self.inputs[0]: rows[self.inputs[0]]})
        shape, carrying, is_readable = graph.shape(self.inputs[0]), [], True
        for axis in (axis for axis, size in enumerate(shape) if size > 1):
            try:
                found = self._spread(graph, SampleIndex.counting(shape[axis], axis, len(shape)))
            except _Unreadable:
                is_readable = False
                continue
            runs_along_rows = any({*found.at[each].axes} & {*rows[each].axes} for each in found.at)
            if runs_along_rows or self._lists_calls(graph, rows, found):
                carrying.append(found)
        if len(carrying) == 1 or not (carrying or is_readable):
            return next(iter(carrying), None)
        ids = functools.reduce(
            lambda ids, each: ids * (each.max() + 1) + each,
            (each.of_terms.ids for each in carrying),
            np.zeros((1,) * len(shape), np.int64),
        )
        try:
            return self._spread(graph, SampleIndex(ids))
        except _Unreadable:
            return None

    def _lists_calls(self, graph: Graph, rows: Mapping[Output, SampleIndex], found: Labels) -> bool:
        """Whether the labels set calls of one row each apart, none of which feeds another."""
        labels = {int(each.ids.max()) for each in found.at.values()} - {NO_SAMPLE}
        if len(labels) < 2 or any(rows[each].axes for each in self.anchors):
            return False
        feeding = (source for vertex, _ in self.anchors for source in graph.wiring.sources[vertex])
        return not any(each in rows for each in graph.wiring.above(filter(None, feeding)))

    def _spread(self, graph: Graph, labels: SampleIndex) -> Labels:
        while True:
            try:
                walk = Walk(graph, self._scope, _move, lambda _, one, other: one.joined(other))
                walk.start(dict.fromkeys(self.inputs, labels))
            except Mixed as mixed:
                labels = labels.renamed(components(labels.ids.max() + 1, *pairs(*mixed.args)))
            else:
                at = {each: walk.values[walk.arrived[each[0]][each[1]]] for each in self.anchors}
                return Labels(labels, at)
