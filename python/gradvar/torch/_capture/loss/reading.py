"""Reading one loss: which calls it comes from, and where their rows lie on the way to it.

That follows from the graph's fingerprint, so it is kept with the plan. What follows from an index,
such as the documents' ends or the order of pairs, is worked out in each step.
"""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from gradvar.torch._capture.graph import ROOT, Graph, Link, Output
from gradvar.torch._capture.loss import rows
from gradvar.torch._capture.loss.calls import Call, Calls, Result, Rows
from gradvar.torch._capture.loss.samples import WHOLE_BATCHES, AllRows, Samples, samples_of
from gradvar.torch._capture.loss.terms import Reduction, Terms, reductions_of
from gradvar.torch._capture.loss.trial import Trial, Verdict
from gradvar.torch._capture.node import NoPerSampleGradient, as_refusal

_MOST_READINGS = 8
_NO_ROWS = "no part of the loss comes from a batch; call the model, or a layer of it, on one"
_NO_CALL = (
    "samples= takes the arguments of a call of the model, and the loss comes from none; leave it "
    "out, or attach the monitor to the module that is called"
)


class _Source(NamedTuple):
    """A call's rows, and where they lie. `call` is its place among the calls, if there was one."""

    call: int | None
    candidate: int
    anchors: list[rows.Anchor]
    verdict: Verdict = Verdict.DOUBTED


@dataclass
class _Reading:
    """`latest` has the sizes and the samples of an earlier step, if those follow from sizes."""

    sources: list[_Source]
    terms: list[Terms]
    compares_rows: bool = False
    latest: tuple[Any, Samples] | None = None


class Loss:
    """That of one graph, whose `roots` have a gradient.

    `kept` is for what it finds out. With `outer`, the graph lies in another that has these calls.

    Attributes:
        calls: those whose outputs are in the graph, or else what stands in for them.
    """

    def __init__(
        self,
        graph: Graph,
        roots: Sequence[Link],
        settings: Calls,
        kept: dict[Any, Any],
        outer: Sequence[Call] = (),
    ) -> None:
        self._graph, self.settings, self._kept = graph, settings, kept
        self._results: dict[Output, Result] = {
            (vertex, result.output): result
            for vertex, metadata in graph.metadata.items()
            for result in metadata.get(settings.key, ())
        }
        own = sorted({each.call for each in self._results.values()}, key=lambda call: call.number)
        self.has_call, self._is_inside_call = bool(own), bool(outer and not own)
        self.calls = own or [*outer] or ([settings.batch] if settings.batch else [])
        if (key := tuple(roots)) not in kept:
            kept[key] = reductions_of(graph, roots)
        self.reductions: list[Reduction] = kept[key]

    @property
    def is_left_out(self) -> bool:
        """Whether it comes only from calls that were paused or empty."""
        return self.has_call and all(call.is_paused or call.size == 0 for call in self.calls)

    @property
    def tokens(self) -> list[Tensor | int | None]:
        """Of each call."""
        return [call.tokens for call in self.calls] or [None]

    @property
    def is_compiled(self) -> bool:
        """Whether all its reductions over data lie in compiled graphs."""
        takes_data = self._graph.wiring.takes_data
        is_open = (takes_data[each[0]] for r in self.reductions for each in r.inputs)
        return not any(is_open) and any(not each.inputs for each in self.reductions)

    def batch(self) -> Samples:
        """For a pass whose samples need only be counted. Where all else fails, the largest call
        will do."""
        try:
            return self.samples()._replace(words=WHOLE_BATCHES, claims=None, padded=())
        except NoPerSampleGradient:
            sizes = [call.size for call in self.calls if call.size is not None]
            if not self.has_call or len(sizes) < len(self.calls):
                raise
        return Samples(max(sizes), WHOLE_BATCHES, None)

    def samples(self) -> Samples:
        for call in self.calls if self.has_call else ():
            if call.refusal:
                raise as_refusal(call.refusal)
        reading = self._reading()
        every = [self._rows(source) for source in reading.sources]
        self.settings.found = every[0]
        has_ids = any(each.ids is not None for each in every)
        if has_ids or any(each.rows is not None for each in self._results.values()):
            return self._grouped(reading)
        sizes = self._graph.sizes, every
        if reading.latest and reading.latest[0] == sizes:
            return reading.latest[1]
        samples = self._grouped(reading)
        if not any(node.was_read for node in self._graph.nodes.values()):
            reading.latest = sizes, samples
        return samples

    def _grouped(self, reading: _Reading, claims_terms: bool = False) -> Samples:
        every, starts = AllRows(self._rows(reading.sources[0]).word, [], {}), {}
        for source in sorted(reading.sources, key=lambda s: math.inf if s.call is None else s.call):
            own = self._rows(source)
            if (key := (source.call, source.candidate)) not in starts:
                starts[key] = sum(every.counts)
                every.counts.append(own.number)
            for at, way in source.anchors:
                index = rows.index_of(own, self._graph.shape(at), way, self._results.get(at))
                names = starts[key] + np.arange(own.number)
                every.indices[at] = index.renamed(names) if starts[key] else index
        found = None
        if sum(every.counts) and not reading.compares_rows:
            found = samples_of(self._graph, every, reading.terms, claims_terms)
        return found or Samples(max(every.counts), WHOLE_BATCHES, None)

    def _rows(self, source: _Source) -> Rows:
        if source.call is None:
            output, axis = source.anchors[0]
            return Rows("rows", self._graph.shape(output)[axis])
        return self.calls[source.call].candidates[source.candidate]

    def _reading(self) -> _Reading:
        results = self._results.items()
        likeliest = (each for call in self.calls for each in call.candidates[:1])
        key = (
            tuple((at, self.calls.index(each.call), each.rows is None) for at, each in results),
            tuple((each.word, each.argument, each.axis) for each in likeliest),
            self.settings.key,  # another model may lay its data out otherwise before the same graph
        )
        reading: _Reading | None = self._kept.get(key)
        if reading is None or not all(map(self._fits, reading.sources)):
            reading = self._read()
            if len(self._kept) > _MOST_READINGS:
                self._kept.clear()
            self._kept[key] = reading
        return reading

    def _fits(self, source: _Source) -> bool:
        if source.call is None:
            return True
        return source.candidate < len(self.calls[source.call].candidates) and all(
            way in rows.ways(self._rows(source), self._graph.shape(at), self._results.get(at))
            for at, way in source.anchors
        )

    # ---- What follows runs once for a plan

    def _read(self) -> _Reading:
        """A loss that couples the likeliest rows may only pool them, as it does time steps."""
        reading = self._read_from(0)
        with contextlib.suppress(NoPerSampleGradient):
            has_others = self.has_call and all(len(call.candidates) > 1 for call in self.calls)
            if has_others and self._grouped(reading).claims is None:
                other = self._read_from(1)
                is_free = all(each.verdict == Verdict.FREE for each in other.sources)
                if is_free and self._grouped(other).claims is not None:
                    return other
        return reading

    def _read_from(self, first: int) -> _Reading:
        """`first` is the first of the calls' candidates to be tried."""
        graph, failures = self._graph, list[NoPerSampleGradient]()
        outputs = {at: r for at, r in self._results.items() if graph.shape(at) or r.call.size == 1}
        sources = self._sources_in(outputs, first, failures)
        are_tables = all(map(self._is_table, sources))

        anchors = {at for source in sources for at, _ in source.anchors}
        found = [Terms(graph, each, anchors) for each in self.reductions if each.inputs]
        has_anchors = any(each.anchors for each in found)
        explained = {vertex for vertex, _ in graph.wiring.above(anchors)} if has_anchors else None
        for reduction in (each.reduction for each in found if not each.anchors):
            is_reached = anchors.intersection(graph.wiring.above(reduction.inputs))
            if not is_reached and self._needs_rows(reduction, explained, outputs):
                try:
                    sources.append(self._source_for(reduction, sources, first))
                    anchors.update(at for at, _ in sources[-1].anchors)
                except NoPerSampleGradient as error:
                    failures.append(as_refusal(error))
        if not sources:
            raise as_refusal(failures[0]) if failures else NoPerSampleGradient(_NO_ROWS)

        found = [Terms(graph, each.reduction, anchors) for each in found]
        reading = _Reading(sources, [each for each in found if each.anchors])
        if are_tables and self.settings.declare is None:
            # No call has returned an entry per row, so what sets rows against each other is loss.
            with contextlib.suppress(NoPerSampleGradient):
                if claims := self._grouped(reading, claims_terms=True).claims:
                    count = max(self._rows(source).number for source in sources)
                    reading.compares_rows = Trial(graph, claims, count).compares_rows
        return reading

    def _sources_in(
        self, outputs: dict[Output, Result], first: int, failures: list[NoPerSampleGradient]
    ) -> list[_Source]:
        """Those of the calls' own outputs."""
        graph, wiring, nearest = self._graph, self._graph.wiring, list(outputs)
        if any(each.inputs for each in self.reductions):  # or else the loss is hidden
            above = wiring.above(map(wiring.target, wiring.links(ROOT)), outputs)
            nearest = [at for at in above if at in outputs]
        sources = []
        for place, call in enumerate(self.calls):
            if own := {at: outputs[at] for at in nearest if outputs[at].call is call}:
                search = rows.Search(graph, call, list(own), own)
                try:
                    sources.append(
                        _Source(place, *search.choice(range(first, len(call.candidates))))
                    )
                except NoPerSampleGradient as error:
                    failures.append(as_refusal(error))
        return sources

    def _is_table(self, source: _Source) -> bool:
        """Of similarities, as CLIP returns."""
        count, shape = self._rows(source).number, self._graph.shape(source.anchors[0].output)
        return shape.count(count) > 1 and source.verdict == Verdict.DOUBTED

    def _needs_rows(
        self, reduction: Reduction, explained: set[int] | None, outputs: dict[Output, Result]
    ) -> bool:
        """A penalty on a hidden layer does not: it takes the samples of the path that it joins,
        whose vertices are `explained`."""
        wiring, takes_data = self._graph.wiring, self._graph.wiring.takes_data
        if not any(takes_data[vertex] for vertex, _ in reduction.inputs):
            return False
        if explained is None:
            return True
        ends = {(v, o) for v in explained for o in range(len(self._graph.node(v).shapes))}
        above = wiring.above(reduction.inputs, ends)
        own = [vertex for vertex, _ in above if vertex not in explained and takes_data[vertex]]
        has_weights = any(s and not takes_data[s[0]] for v in own for s in wiring.sources[v])
        return has_weights and not any(each in outputs for each in above)

    def _source_for(self, reduction: Reduction, known: list[_Source], first: int) -> _Source:
        """For a reduction that comes through no output with an entry per row."""
        graph, inputs = self._graph, reduction.inputs
        passed = [(vertex, 0) for vertex, _ in reduction.path] + graph.wiring.above(inputs)
        calls = [self._results[each].call for each in passed if each in self._results] or self.calls
        if calls and calls[0].candidates:
            call, place = calls[0], self.calls.index(calls[0])
            chosen = [source.candidate for source in known if source.call == place]
            candidates = chosen[:1] or range(
                first, 1 if self._is_inside_call else len(call.candidates)
            )
            try:
                choice = rows.Search(graph, call, inputs, {}).choice(candidates)
                return _Source(place, *choice)
            except NoPerSampleGradient:
                # A flat list of indices is no batch, and a call outside the graph only a hint.
                is_binding = self.has_call and not call.is_index_list
                if is_binding or self._is_inside_call or self.settings.declare:
                    raise
        if self.settings.declare:
            raise NoPerSampleGradient(_NO_CALL)
        if (anchor := rows.without_call(graph, inputs, self.settings.batch_axis)) is None:
            raise NoPerSampleGradient(_NO_ROWS)
        return _Source(None, len(known), [anchor])
