"""Where a call's rows lie in the graph. Equal sizes prove nothing, so this finds out."""

import functools
import itertools
import math
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from gradvar.torch._capture.graph import Graph, Output
from gradvar.torch._capture.loss.calls import DECLARED, DOCUMENTS, Call, Result, Rows
from gradvar.torch._capture.loss.trial import Trial, Verdict
from gradvar.torch._capture.node import NoPerSampleGradient
from gradvar.torch._capture.sample_index import SampleIndex, Shape

BY_IDS, WHOLE, PACKED = -1, -2, -3  # ways in which rows lie on a tensor, beside on one axis
_MOST_TRIES = 8  # of hidden tensors that have the right size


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
            if best := self._best(filter(None, map(look, candidates)), doubted):
                return best
            if doubted and self._results and doubted[0].candidate == candidates[0]:
                break  # the call itself mixes its rows
            candidates = candidates[:1] if self._results else candidates  # it pools them, if so
        if doubted and doubted[0].candidate == candidates[0]:
            return doubted[0]
        shapes, ids = [self._graph.shape(each) for each in self._nearest], every[first].ids
        wanted = (
            f"{every[first].number} samples" if ids is None else f"indices of shape {ids.shape}"
        )
        raise NoPerSampleGradient(
            f"no tensor on the way to the loss has an entry per sample: for {wanted}, the nearest "
            f"have the shapes {shapes}; give samples= a function that returns the sample indices "
            "of their leading axes",
            batches_serve=True,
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
        tensors = self._call.tensors
        having = [(t.numel(), place) for place, t in enumerate(tensors) if rows.number in t.shape]
        if not having or way < 0:
            return None
        largest = max(having)[1]
        axis = tensors[largest].shape.index(rows.number)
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
        fitting = [output for output in self._nearest if self._ways(candidate, output)]
        fitting = [output for output in fitting if takes_data[output[0]]] or fitting
        if rows.word == DECLARED:
            fitting = [
                each for each in fitting if self._ways(candidate, each) == [BY_IDS]
            ] or fitting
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
        if best < Verdict.HIDDEN and all(each.compares_rows for each in trials.values()):
            axes = axes[:1]  # a table of similarities
        if len(axes) > 1 or (best == Verdict.HIDDEN and not is_alone and axes[0] >= 0):
            axes = self._by_experiment(rows, output, axes, best == Verdict.HIDDEN, is_alone)
        if len(axes) > 1 and self._call.is_hint and rows.axis in axes:
            axes = [rows.axis]  # as it would be without any call
        if len(axes) > 1:
            raise NoPerSampleGradient(
                f"axes {axes} of a tensor of shape {shape} could each count the samples; give "
                "samples= a function that returns the sample indices of its leading axes",
                batches_serve=True,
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
        allowed = (0, 1) if batch_axis is None else (batch_axis,)
        for axis in (each for each in allowed if each < len(shape)):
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
