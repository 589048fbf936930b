"""From the loss to the samples. docs/capture.md has the rules."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from gradvar.torch._capture import rows, terms
from gradvar.torch._capture.calls import DECLARED, Call, Calls, Result, Rows
from gradvar.torch._capture.graph import ROOT, Graph, Link, Output
from gradvar.torch._capture.node import NoPerSampleGradient, NotYet, as_refusal
from gradvar.torch._capture.rows import Anchor, Verdict
from gradvar.torch._capture.sample_index import NO_SAMPLE, Ids, SampleIndex
from gradvar.torch._capture.samples import Joining, in_words, samples_of
from gradvar.torch._capture.terms import Reduction, Terms
from gradvar.torch._compat import engine, tensors

_MOST_READINGS = 8
_NO_ROWS = "no part of the loss comes from a batch; call the model, or a layer of it, on one"
_NO_CALL = (
    "samples= takes the arguments of a call of the model, and the loss comes from none; leave it "
    "out, or attach the monitor to the module that is called"
)


class Factor(NamedTuple):
    """A constant by which the loss is multiplied. It is positive."""

    value: float
    is_tensor: bool


class Scaling(NamedTuple):
    """How a loss comes from its terms.

    Attributes:
        reduction: "mean", "sum", or None if the graph does not show it.
        factors: the innermost first.
        loss_scale: a GradScaler's, which is not among them.
    """

    reduction: str | None = None
    terms: int = 0
    factors: tuple[Factor, ...] = ()
    loss_scale: Tensor | None = None


def scaling_of(graph: Graph, reduction: Reduction) -> Scaling:
    wiring, links, kind = graph.wiring, [*reduction.path[1:-1][::-1]], None
    if reduction.inputs and reduction.vertex != ROOT:
        reduces = wiring.operations[reduction.vertex].reduction
        kind = reduces(graph.node(reduction.vertex)) if reduces else None
        vertex = reduction.inputs[0][0]
        while kind != "mean" and wiring.operations[vertex].factor and vertex not in graph.metadata:
            links.insert(0, wiring.links(vertex)[0])  # the terms may be divided before the sum
            vertex = wiring.target(links[0])[0]
    factors, loss_scale = [], None
    for vertex, slot in links:
        read = wiring.operations[vertex].factor
        if (scale := graph.metadata.get(vertex, {}).get(engine.LOSS_SCALE)) is not None:
            loss_scale = scale
        elif read and len(wiring.links(vertex)) == 1:
            with contextlib.suppress(NotYet):
                constant, is_divisor = read(graph.node(vertex).edge(0, slot)) or (1, False)
                is_scalar = not isinstance(constant, Tensor) or constant.numel() == 1
                value = abs(float(constant)) if is_scalar else 1
                if value != 1 and 0 < value < math.inf:
                    is_tensor = isinstance(constant, Tensor) and not tensors.is_python_number(
                        constant
                    )
                    factors.append(Factor(1 / value if is_divisor else value, is_tensor))
    size = math.prod(graph.shape(reduction.inputs[0])) if reduction.inputs else 0
    return Scaling(kind, size, tuple(factors), loss_scale)


class Samples(NamedTuple):
    """Those of one backward pass.

    Attributes:
        claims: the sample indices from which the walk starts. None if the loss couples the whole
            batch, whose rows `size` then counts.
        padded: those of the claims that have entries of no sample, where no gradient may arrive.
        main: the reduction that tells the scale.
    """

    size: int
    words: str
    claims: dict[Output, SampleIndex] | None
    padded: Sequence[Output] = ()
    main: Reduction | None = None
    is_one_term: bool = False


class _Source(NamedTuple):
    """A call's rows, and where they lie. `call` is its place among the calls, if there was one."""

    call: int | None
    candidate: int
    anchors: list[Anchor]


class _Reading(NamedTuple):
    """All that follows from a graph's fingerprint and the layout of its calls.

    `latest` has the samples that it last gave, if they followed from sizes alone.
    """

    sources: list[_Source]
    terms: list[Terms]
    compares_rows: bool
    latest: dict[str, Any]


class Loss:
    """That of one graph, whose `roots` have a gradient.

    `kept` is for what it finds out. With `outer`, the graph lies in another that has these calls.
    """

    def __init__(
        self,
        graph: Graph,
        roots: Sequence[Link],
        calls: Calls,
        kept: dict[Any, Any],
        outer: Sequence[Call] = (),
    ) -> None:
        self._graph, self.settings, self._kept = graph, calls, kept
        self._results: dict[Output, Result] = {
            (vertex, result.output): result
            for vertex, metadata in graph.metadata.items()
            for result in metadata.get(calls.key, ())
        }
        self._marked = sorted({r.call for r in self._results.values()}, key=lambda c: c.number)
        self._is_strict = bool(outer and not self._marked)
        self.calls = self._marked or [*outer] or ([calls.batch] if calls.batch else [])
        if (key := tuple(roots)) not in kept:
            kept[key] = terms.reductions_of(graph, roots)
        self.reductions: list[Reduction] = kept[key]

    @property
    def has_call(self) -> bool:
        return bool(self._marked)

    @property
    def is_left_out(self) -> bool:
        """Whether it comes only from calls that were paused or empty."""
        return self.has_call and all(
            call.is_paused or (call.candidates and not call.candidates[0].number)
            for call in self.calls
        )

    @property
    def is_compiled(self) -> bool:
        """Whether all its reductions over data lie in compiled graphs."""
        takes_data = self._graph.wiring.takes_data
        is_open = (takes_data[each[0]] for r in self.reductions for each in r.inputs)
        return not any(is_open) and any(not each.inputs for each in self.reductions)

    def samples(self, is_whole: bool) -> Samples:
        """With `is_whole` they need only be counted, for which the largest call will do."""
        if not is_whole:
            return self._samples()
        try:
            return self._samples()._replace(claims=None, padded=())
        except NoPerSampleGradient:
            if not self.has_call or not all(call.candidates for call in self.calls):
                raise
        size = max(call.candidates[0].number for call in self.calls)
        return Samples(size, "", None, (), next(iter(self.reductions), None))

    def _samples(self) -> Samples:
        if refusal := next((c.refusal for c in self._marked if c.refusal), None):
            raise as_refusal(refusal)
        key = (
            tuple(
                (at, self.calls.index(r.call), r.rows is None) for at, r in self._results.items()
            ),
            tuple(
                tuple((r.word, r.argument, r.axis) for r in c.candidates[:1]) for c in self.calls
            ),
            self.settings.key,  # another model may lay its data out otherwise before the same graph
        )
        if (reading := self._kept.get(key)) is None or not self._fits(reading):
            reading = self._read()
            if len(self._kept) > _MOST_READINGS:
                self._kept.clear()
            self._kept[key] = reading
        every = [self._rows(source) for source in reading.sources]
        if any(each.ids is not None for each in every) or any(
            r.rows is not None for r in self._results.values()
        ):
            return self._grouped(reading)
        sizes, (earlier, samples) = (self._graph.sizes, every), reading.latest.get("", (None, None))
        if earlier != sizes:
            samples = self._grouped(reading)
            if not any(node.was_read for node in self._graph.nodes.values()):
                reading.latest[""] = sizes, samples
        return samples  # type: ignore[no-any-return]

    # ---- Where the rows are

    def _rows(self, source: _Source) -> Rows:
        if source.call is None:
            output, axis = source.anchors[0]
            return Rows("rows", self._graph.shape(output)[axis])
        return self.calls[source.call].candidates[source.candidate]

    def _fits(self, reading: _Reading) -> bool:
        return all(
            source.candidate < len(self.calls[source.call].candidates)
            and way in rows.ways(self._rows(source), self._graph.shape(at), self._results.get(at))
            for source in reading.sources
            for at, way in source.anchors
            if source.call is not None
        )

    def _read(self) -> _Reading:
        graph, wiring = self._graph, self._graph.wiring
        outputs = {at: r for at, r in self._results.items() if graph.shape(at) or _is_one(r.call)}
        nearest = [
            at
            for at in wiring.above(map(wiring.target, wiring.links(ROOT)), outputs)
            if at in outputs
        ]
        if not any(each.inputs for each in self.reductions):
            nearest = list(outputs)  # the loss is hidden, and the outputs beside it tell the rows
        sources, failure, is_open = [], None, True
        for place, call in enumerate(self._marked):
            if own := {at: outputs[at] for at in nearest if outputs[at].call is call}:
                try:
                    choice = rows.Search(graph, call, list(own), own).choice(
                        range(len(call.candidates))
                    )
                except NoPerSampleGradient as error:
                    failure = failure or as_refusal(error)
                else:
                    sources.append(_Source(place, choice.candidate, choice.anchors))
                    shape = graph.shape(choice.anchors[0].output)
                    is_square = shape.count(call.candidates[choice.candidate].number) > 1
                    is_open &= is_square and choice.verdict == Verdict.DOUBTED

        anchors = {at for source in sources for at, _ in source.anchors}
        found = [Terms(graph, each, anchors) for each in self.reductions if each.inputs]
        is_first = not any(each.anchors for each in found)
        explained = {vertex for vertex, _ in wiring.above(anchors)} if not is_first else set()
        for each in found:
            if not each.anchors and self._needs_rows(each.reduction, is_first, explained, outputs):
                try:
                    if not anchors.intersection(wiring.above(each.reduction.inputs)):
                        sources.append(self._source_for(each.reduction, sources))
                        anchors.update(at for at, _ in sources[-1].anchors)
                except NoPerSampleGradient as error:
                    failure = failure or as_refusal(error)
        if not sources:
            raise as_refusal(failure or NoPerSampleGradient(_NO_ROWS))
        found = [Terms(graph, each.reduction, anchors) for each in found]
        reading = _Reading(sources, [each for each in found if each.anchors], False, {})
        if is_open and self.settings.declare is None:
            # No call has returned an entry per row, so what sets rows against each other is loss.
            with contextlib.suppress(NoPerSampleGradient):
                result = self._grouped(reading, claims_terms=True)
                count = max(self._rows(source).number for source in sources)
                if result.claims and rows.Trial(graph, result.claims, count).compares_rows:
                    return reading._replace(compares_rows=True)
        return reading

    def _needs_rows(
        self,
        reduction: Reduction,
        is_first: bool,
        explained: set[int],
        outputs: dict[Output, Result],
    ) -> bool:
        """A penalty on a hidden layer does not: it takes the samples of the path that it joins."""
        wiring = self._graph.wiring
        if not any(wiring.takes_data[vertex] for vertex, _ in reduction.inputs):
            return False
        ends = (
            {(v, o) for v in explained for o in range(len(self._graph.node(v).shapes))}
            if explained
            else ()
        )
        above = wiring.above(reduction.inputs, ends)
        own = [v for v, _ in above if v not in explained and wiring.takes_data[v]]
        has_weights = any(s and not wiring.takes_data[s[0]] for v in own for s in wiring.sources[v])
        return is_first or (has_weights and not any(each in outputs for each in above))

    def _source_for(self, reduction: Reduction, known: list[_Source]) -> _Source:
        """For a reduction that comes through no output with an entry per row."""
        graph, inputs = self._graph, reduction.inputs
        passed = [(v, 0) for v, _ in reduction.path] + graph.wiring.above(inputs)
        calls = [self._results[each].call for each in passed if each in self._results] or self.calls
        if calls and calls[0].candidates:
            call, place = calls[0], self.calls.index(calls[0])
            chosen = [source.candidate for source in known if source.call == place]
            candidates = chosen[:1] or range(1 if self._is_strict else len(call.candidates))
            try:
                choice = rows.Search(graph, call, inputs, {}).choice(candidates)
                return _Source(place, choice.candidate, choice.anchors)
            except NoPerSampleGradient:
                # A flat list of indices is no batch, and a call that is not in the graph only a hint.
                if (
                    self._is_strict
                    or self.settings.declare
                    or (self.has_call and not call.is_index_list)
                ):
                    raise
        if self.settings.declare:
            raise NoPerSampleGradient(_NO_CALL)
        if (anchor := rows.without_call(graph, inputs, self.settings.batch_axis)) is None:
            raise NoPerSampleGradient(_NO_ROWS)
        return _Source(None, len(known), [anchor])

    # ---- Which rows make one sample

    def _grouped(self, reading: _Reading, claims_terms: bool = False) -> Samples:
        graph, indices, starts, sizes = self._graph, {}, {}, []
        for source in sorted(
            reading.sources, key=lambda each: math.inf if each.call is None else each.call
        ):
            own = self._rows(source)
            if (key := (source.call, source.candidate)) not in starts:
                starts[key] = sum(sizes)
                sizes.append(own.number)
            for at, way in source.anchors:
                index = rows.index_of(own, graph.shape(at), way, self._results.get(at))
                indices[at] = (
                    index.renamed(starts[key] + np.arange(own.number)) if starts[key] else index
                )
        word = self._rows(reading.sources[0]).word
        coupled = Samples(max(sizes), "whole batches", None, (), next(iter(self.reductions), None))
        if reading.compares_rows or not sum(sizes):
            return coupled

        joined, has_coupled, pending = [], False, reading.terms[::-1]
        while pending:
            each = pending.pop()
            labels = each.labels(graph, indices) if each.anchors else None
            joining, firsts = self._joining(each, labels, indices)
            if (
                labels is None
                or not len(joining.rows)
                or (word == DECLARED and (joining.rows != joining.partners).any())
            ):
                continue  # it is split by the rows through which its gradient flows
            lowest = terms.components(sum(sizes), joining.rows, joining.partners)[joining.rows]
            if lowest.max() == lowest.min() < joining.rows.max():
                if inner := each.inner(graph):
                    pending += inner[::-1]
                    continue
                if graph.shape(each.reduction.inputs[0])[0] > 1 and max(sizes) > 1:
                    has_coupled = True
                    continue
            joined.append((each, labels, joining, firsts))
        if has_coupled and not joined:
            return coupled

        calls = np.repeat(np.arange(len(sizes)), sizes)
        numbers = samples_of([joining for _, _, joining, _ in joined], calls)
        claims = {at: index.renamed(numbers) for at, index in indices.items()}
        for each, labels, _, firsts in joined:
            if claims_terms or not each.is_closed:
                index = labels.of_terms.renamed(np.append(numbers, NO_SAMPLE)[firsts])
                claims = dict.fromkeys(each.inputs, index) | claims
        padded = [at for at, index in indices.items() if index.ids.min() < 0]
        count = int(numbers.max()) + 1
        # A sum that is only added to the mean does not make the loss a sum.
        mains = [
            each for each in joined if each[2].is_mean and self._is_undivided(joined[0][0])
        ] or joined
        main = mains[0][0].reduction if mains else coupled.main
        is_one_term = bool(mains) and count > 1 and np.ptp(numbers[mains[0][2].rows]) == 0
        return Samples(count, in_words(numbers, word), claims, padded, main, bool(is_one_term))

    def _is_undivided(self, own: Terms) -> bool:
        if (reduces := self._graph.wiring.operations[own.reduction.vertex].reduction) is None:
            return False
        is_sum = reduces(self._graph.node(own.reduction.vertex)) == "sum"
        return is_sum and not scaling_of(self._graph, own.reduction).factors

    def _joining(
        self, own: Terms, labels: terms.Labels | None, indices: dict[Output, SampleIndex]
    ) -> tuple[Joining, Ids]:
        """And the first row of each label."""
        found = [
            terms.pairs(at.ids, indices[o].ids) for o, at in (labels.at.items() if labels else ())
        ]
        marks, drawn = (
            np.concatenate([np.arange(0), *(each[i] for each in found)]) for i in (0, 1)
        )
        firsts = np.full(labels.of_terms.ids.max() + 1 if labels else 0, NO_SAMPLE)
        order = drawn.argsort()[::-1]
        firsts[marks[order]] = drawn[order]
        reduces = self._graph.wiring.operations[own.reduction.vertex].reduction
        is_mean = (
            bool(reduces)
            and reduces is not None
            and reduces(self._graph.node(own.reduction.vertex)) == "mean"
        )
        return Joining(drawn, firsts[marks], is_mean), firsts


def _is_one(call: Call) -> bool:
    return bool(call.candidates) and call.candidates[0].number == 1
