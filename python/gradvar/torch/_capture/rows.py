"""Where a call's rows lie in the graph. Equal sizes prove nothing, so this finds out."""

import contextlib
import enum
import functools
import itertools
import math
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradvar._core import BIAS, EMBEDDING, SCALE
from gradvar.torch._capture import ops
from gradvar.torch._capture.calls import DECLARED, DOCUMENTS, Call, Result, Rows
from gradvar.torch._capture.graph import Graph, Output
from gradvar.torch._capture.node import NoPerSampleGradient, NotYet
from gradvar.torch._capture.sample_index import NO_SAMPLE, Mixed, SampleIndex, Shape
from gradvar.torch._capture.walk import Walk

BY_IDS, WHOLE, PACKED = -1, -2, -3  # ways in which rows lie on a tensor, beside on one axis
_MOST_TRIES = 8  # of hidden tensors that have the right size


class Verdict(enum.IntEnum):
    """What the graph says of a sample index."""

    EXCLUDED = 0  # it runs along the features of the nearest layer
    MIXES = 1
    DOUBTED = 2  # it mixes, unless zeros keep its samples apart
    HIDDEN = 3  # it leads into a compiled graph
    FREE = 4


class Anchor(NamedTuple):
    """A tensor whose entries belong to a call's rows."""

    output: Output
    way: int


class Choice(NamedTuple):
    candidate: int
    anchors: list[Anchor]
    verdict: Verdict


def ways(rows: Rows, shape: Shape, result: Result | None) -> list[int]:
    """Those that fit by size."""
    if result and result.rows is not None:
        return [PACKED] if result.rows.max() + 1 == rows.number else []
    if rows.ids is not None and shape[: rows.ids.ndim] == rows.ids.shape:
        return [BY_IDS]
    if rows.word == DOCUMENTS or 0 in shape:
        return []
    return [WHOLE] if rows.number == 1 else [a for a, n in enumerate(shape) if n == rows.number]


def index_of(rows: Rows, shape: Shape, way: int, result: Result | None) -> SampleIndex:
    if way >= 0:
        return SampleIndex.counting(rows.number, way, len(shape))
    if way == WHOLE:
        return SampleIndex.all_to(0, len(shape))
    return SampleIndex.along(result.rows if result and way == PACKED else rows.ids, 0, len(shape))


class Trial:
    """A walk before there is any gradient, which goes on past all that it cannot tell.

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
                node = graph.node(vertex)
                axes = {
                    a
                    for s in self._weights(vertex)
                    for a in operation.features(node.edge(output, s))
                }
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
            describe = self._graph.wiring.operations[vertex].layer
            for (_, index), slot in itertools.product(self._indices(vertex), self._weights(vertex)):
                node = self._graph.node(vertex)
                layer = (
                    describe(node.edge(0, slot)) if describe and node.input_shapes[slot] else None
                )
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
    offsets = sum(places[each] * inputs.stride(each) for each in index.axes)
    offsets = offsets + inputs.storage_offset() - batch.storage_offset()
    for larger in sorted((s for s in batch.stride() if s > step), reverse=True):
        offsets = offsets % larger
    return bool(((offsets // step == index.ids) | (index.ids < 0)).all())


def _is_confined(change: Tensor, axis: int, index: int | None) -> bool:
    """To that index of the axis, or to any one, apart from rounding."""
    sizes = change.nan_to_num().movedim(axis, 0).reshape(change.shape[axis], -1).amax(1)
    return int((sizes >= 1e-2 * (sizes.max() if index is None else sizes[index])).sum()) == 1


class Search:
    """For the rows of one call, in `nearest`, or else in the tensors that those are made of.

    `results` has those of the nearest that the call has returned.
    """

    def __init__(
        self, graph: Graph, call: Call, nearest: Sequence[Output], results: Mapping[Output, Result]
    ) -> None:
        self._graph, self._call, self._nearest, self._results = graph, call, nearest, results
        self._changes: dict[tuple[int | None, int, int], dict[int, Tensor]] = {}

    def choice(self, candidates: Sequence[int]) -> Choice:
        every = self._call.candidates
        if every[first := candidates[0]].word == DOCUMENTS:
            found = self._in_nearest(first) or self._in_hidden(first)
            if found and found.verdict > Verdict.MIXES:
                return found
            candidates = candidates[1:]
        doubted: list[Choice] = []
        for look in (self._in_nearest, self._in_hidden):
            found = (choice for each in candidates if (choice := look(each)))
            if best := self._best(found, doubted):
                return best
            if doubted and self._results and doubted[0].candidate == candidates[0]:
                break  # the call itself mixes its rows
            candidates = candidates[:1] if self._results else candidates  # it pools them, if so
        if doubted and doubted[0].candidate == candidates[0]:
            return doubted[0]
        shapes = [self._graph.shape(each) for each in self._nearest]
        rows = every[first]
        wanted = (
            f"{rows.number} samples" if rows.ids is None else f"indices of shape {rows.ids.shape}"
        )
        raise NoPerSampleGradient(
            f"no tensor on the way to the loss has an entry per sample: for {wanted}, the nearest "
            f"have the shapes {shapes}; give samples= a function that returns the sample indices "
            "of their leading axes"
        )

    def _best(self, choices: Iterator[Choice], doubted: list[Choice]) -> Choice | None:
        """The first that is beyond doubt. Those that mix their rows are added to `doubted`."""
        waiting: Choice | None = None  # for an experiment, if another turns out to be possible
        for choice in choices:
            if choice.verdict < Verdict.HIDDEN:
                doubted.append(choice)
                waiting = waiting or (choice if choice.verdict == Verdict.DOUBTED else None)
            elif waiting:
                is_kept = self._keeps_rows_apart(waiting)
                is_kept = waiting.verdict >= Verdict.HIDDEN if is_kept is None else is_kept
                return waiting if is_kept else choice
            elif choice.anchors[0].way <= 0 or self._call.candidates[choice.candidate].axis:
                return choice
            else:  # the data may have been mixed along it before any layer
                waiting = choice
        return waiting if waiting and waiting.verdict >= Verdict.HIDDEN else None

    def _keeps_rows_apart(self, choice: Choice) -> bool | None:
        """By a change in the largest argument that has an axis of that size."""
        rows, (output, way) = self._call.candidates[choice.candidate], choice.anchors[0]
        having = [
            (t.numel(), i) for i, t in enumerate(self._call.tensors) if rows.number in t.shape
        ]
        if not having or way < 0:
            return None
        largest = max(having)[1]
        axis = self._call.tensors[largest].shape.index(rows.number)
        change = self._change(rows._replace(argument=largest, axis=axis), 0, output)
        return None if change is None or not change.any() else _is_confined(change, way, None)

    def _change(self, rows: Rows, row: int, output: Output) -> Tensor | None:
        if output not in self._results:
            return None
        if (key := (rows.argument, rows.axis, row)) not in self._changes:
            self._changes[key] = self._call.changes(rows, row)
        change = self._changes[key].get(self._results[output].place)
        return change if change is not None and change.shape == self._graph.shape(output) else None

    def _ways(self, candidate: int, output: Output) -> list[int]:
        rows = self._call.candidates[candidate]
        return ways(rows, self._graph.shape(output), self._results.get(output))

    def _in_nearest(self, candidate: int) -> Choice | None:
        rows, takes_data = self._call.candidates[candidate], self._graph.wiring.takes_data
        fitting = {o: found for o in self._nearest if (found := self._ways(candidate, o))}
        fitting = {o: found for o, found in fitting.items() if takes_data[o[0]]} or fitting
        if rows.word == DECLARED and [BY_IDS] in fitting.values():
            fitting = {output: found for output, found in fitting.items() if found == [BY_IDS]}
        found = [one for o in fitting if (one := self._in(candidate, o, len(fitting) == 1))]
        best = min(max((each.verdict for each in found), default=Verdict.FREE), Verdict.HIDDEN)
        good = [each for each in found if each.verdict >= best]
        return good[0]._replace(anchors=[each.anchors[0] for each in good]) if good else None

    @functools.cached_property
    def _hidden(self) -> list[Output]:
        above = self._graph.wiring.above(self._nearest)[len(self._nearest) :]
        return [each for each in above if self._graph.wiring.takes_data[each[0]]]

    def _in_hidden(self, candidate: int) -> Choice | None:
        fitting = (each for each in self._hidden if self._ways(candidate, each))
        first = None
        for output in itertools.islice(fitting, _MOST_TRIES):
            found = self._in(candidate, output, True)
            if found and (self._results or found.verdict > Verdict.DOUBTED):
                return found
            first = first or found
        return first

    def _in(self, candidate: int, output: Output, is_alone: bool) -> Choice | None:
        rows, shape = self._call.candidates[candidate], self._graph.shape(output)
        trials = {}
        for way in self._ways(candidate, output):
            index = index_of(rows, shape, way, self._results.get(output))
            trials[way] = Trial(self._graph, {output: index}, rows.number)
        best = max(trial.verdict for trial in trials.values())
        if best == Verdict.EXCLUDED:
            return None
        axes = [way for way, trial in trials.items() if trial.verdict == best]
        if len(axes) > 1 and rows.argument is not None and self._call.tensors:
            batch = self._call.tensors[rows.argument]
            axes = [a for a in axes if trials[a].leads_to(batch, rows.axis)] or axes
        if (
            len(axes) > 1
            and best < Verdict.HIDDEN
            and all(t.compares_rows for t in trials.values())
        ):
            axes = axes[:1]  # a table of similarities
        if len(axes) > 1 or (best == Verdict.HIDDEN and not is_alone and axes[0] >= 0):
            axes = self._by_experiment(rows, output, axes, best == Verdict.HIDDEN, is_alone)
        if len(axes) > 1 and self._call.is_hint and rows.axis in axes:
            axes = [rows.axis]  # as it would be without any call
        if len(axes) > 1:
            raise NoPerSampleGradient(
                f"axes {axes} of a tensor of shape {shape} could each count the samples; give "
                "samples= a function that returns the sample indices of its leading axes"
            )
        return Choice(candidate, [Anchor(output, axes[0])], best) if axes else None

    def _by_experiment(
        self, rows: Rows, output: Output, axes: list[int], is_hidden: bool, is_alone: bool
    ) -> list[int]:
        for row in (0, rows.number - 1):  # the first may be all padding, say
            if (change := self._change(rows, row, output)) is None:
                # Where no twin can run, a compiled output is read by its first axis.
                return [axis for axis in axes if not (is_hidden and axis)]
            if not is_alone and not change.any():
                return []  # all samples share it
            if len(confined := [axis for axis in axes if _is_confined(change, axis, row)]) == 1:
                return confined
        return axes if len(axes) > 1 else []


def without_call(graph: Graph, terms: Iterable[Output], batch_axis: int | None) -> Anchor | None:
    """Where no call says what the rows are: the first axis of the nearest layer's output that
    nothing mixes."""
    wiring = graph.wiring
    above = [each for each in wiring.above(terms) if wiring.takes_data[each[0]]]
    outputs = [
        each
        for each in above
        if wiring.operations[each[0]].features or wiring.operations[each[0]].reads_data
        if not wiring.operations[each[0]].selects and graph.shape(each)
    ]
    for output in (outputs or above)[:_MOST_TRIES]:
        output = _viewed_back(graph, output, above)
        shape, found = graph.shape(output), []
        for axis in (
            range(len(shape))[:2] if batch_axis is None else range(len(shape))[batch_axis:][:1]
        ):
            index = SampleIndex.counting(shape[axis], axis, len(shape))
            if verdict := Trial(graph, {output: index}, shape[axis]).verdict:
                found.append((min(verdict, Verdict.HIDDEN), -axis))
        if found:
            return Anchor(output, -max(found)[1])
    return None


def _viewed_back(graph: Graph, layer: Output, inside: Container[Output]) -> Output:
    """A dense layer flattens the leading axes of its input, and its output gets them back, perhaps
    after a change in place."""
    shape, output = graph.shape(layer), layer
    while len(users := graph.wiring.consumers[output[0]]) == 1 and (users[0][0], 0) in inside:
        output = users[0][0], 0
        if (own := graph.shape(output)) != shape:
            is_view = len(own) > len(shape) and math.prod(own) == math.prod(shape)
            return output if is_view and own[-1] == shape[-1] else layer
    return layer
