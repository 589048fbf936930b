"""From the rows that meet in each term to the samples. It is index arithmetic, on the host."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from gradvar.torch._capture.graph import Graph, Output
from gradvar.torch._capture.loss.calls import DECLARED
from gradvar.torch._capture.loss.scaling import kind_of, scaling_of
from gradvar.torch._capture.loss.terms import Reduction, Terms, components, pairs
from gradvar.torch._capture.node import NoPerSampleGradient
from gradvar.torch._capture.sample_index import NO_SAMPLE, Ids, SampleIndex

WHOLE_BATCHES = "whole batches"


def unequal(counts: Iterable[int]) -> NoPerSampleGradient:
    return NoPerSampleGradient(
        f"the loss adds up separate parts over {' and '.join(map(str, counts))} samples, so no "
        "sample has a loss of its own; call backward() on each part by itself",
        batches_serve=True,
    )


class AllRows(NamedTuple):
    """Those of all a pass's calls, numbered in one run.

    Attributes:
        counts: for each call.
        indices: the row of each entry of each anchor.
    """

    word: str
    counts: list[int]
    indices: dict[Output, SampleIndex]


class Samples(NamedTuple):
    """Those of one backward pass.

    Attributes:
        claims: the sample indices from which the walk starts. None if the loss couples the whole
            batch, whose rows `size` then counts.
        padded: those of the claims that have entries of no sample, where no gradient may arrive.
        main: the reduction that tells the scale.
        is_one_term: whether that one takes all its terms from a single sample.
    """

    size: int
    words: str
    claims: dict[Output, SampleIndex] | None
    padded: Sequence[Output] = ()
    main: Reduction | None = None
    is_one_term: bool = False


class _Meeting(NamedTuple):
    """What one reduction does to the rows.

    Attributes:
        labels: of its terms. Those that draw on one entry share a label.
        firsts: the first row of each label.
        rows: those that it draws on. Some may be listed twice.
        partners: for each of those, the first row that it meets in a term.
    """

    terms: Terms
    labels: SampleIndex
    firsts: Ids
    rows: Ids
    partners: Ids
    is_mean: bool


def samples_of(
    graph: Graph, rows: AllRows, reductions: Sequence[Terms], claims_terms: bool = False
) -> Samples | None:
    """None if the loss couples the whole batch. With `claims_terms`, the walk starts at the terms,
    and not only at the anchors."""
    meetings, has_coupled = _meetings(graph, rows, reductions)
    if has_coupled and not meetings:
        return None
    numbers = _numbered(meetings, np.repeat(np.arange(len(rows.counts)), rows.counts))
    claims = {at: index.renamed(numbers) for at, index in rows.indices.items()}
    for each in meetings:
        if claims_terms or not each.terms.is_closed:
            index = each.labels.renamed(np.append(numbers, NO_SAMPLE)[each.firsts])
            claims = dict.fromkeys(each.terms.inputs, index) | claims
    padded = [at for at, index in rows.indices.items() if index.ids.min() < 0]
    samples = Samples(int(numbers.max()) + 1, _in_words(numbers, rows.word), claims, padded)
    if not meetings:
        return samples
    main = _main(graph, meetings)
    is_one_term = samples.size > 1 and np.ptp(numbers[main.rows]) == 0
    return samples._replace(main=main.terms.reduction, is_one_term=bool(is_one_term))


def _meetings(
    graph: Graph, rows: AllRows, reductions: Sequence[Terms]
) -> tuple[list[_Meeting], bool]:
    """Those that tell what a sample is, and whether another couples the whole batch. All that are
    left out are split by the rows through which their gradient flows."""
    found, has_coupled, pending = [], False, list(reversed(reductions))
    while pending:
        terms = pending.pop()
        if (meeting := _meeting(graph, rows, terms)) is None:
            continue
        if rows.word == DECLARED and (meeting.rows != meeting.partners).any():
            continue
        lowest = components(sum(rows.counts), meeting.rows, meeting.partners)[meeting.rows]
        joins_all = lowest.max() == lowest.min() < meeting.rows.max()
        if joins_all and (inner := terms.inner(graph)):
            pending += reversed(inner)
        elif joins_all and graph.shape(terms.reduction.inputs[0])[0] > 1 and max(rows.counts) > 1:
            has_coupled = True
        else:
            found.append(meeting)
    return found, has_coupled


def _meeting(graph: Graph, rows: AllRows, terms: Terms) -> _Meeting | None:
    if not terms.anchors or (labels := terms.labels(graph, rows.indices)) is None:
        return None
    found = [pairs(own.ids, rows.indices[anchor].ids) for anchor, own in labels.at.items()]
    marks, drawn = map(np.concatenate, zip(*found, strict=True))
    if not len(drawn):
        return None
    firsts, order = np.full(labels.of_terms.ids.max() + 1, NO_SAMPLE), drawn.argsort()[::-1]
    firsts[marks[order]] = drawn[order]
    is_mean = kind_of(graph, terms.reduction) == "mean"
    return _Meeting(terms, labels.of_terms, firsts, drawn, firsts[marks], is_mean)


def _main(graph: Graph, meetings: list[_Meeting]) -> _Meeting:
    """The first that is a mean of some kind. A sum beside it does not make the loss a sum."""

    def is_mean(reduction: Reduction) -> bool:
        scaling = scaling_of(graph, reduction)
        return scaling.reduction != "sum" or any(each.is_count for each in scaling.factors)

    means = (each for each in meetings if is_mean(each.terms.reduction))
    return next(means, meetings[0]) if len(meetings) > 1 else meetings[0]


def _numbered(meetings: Sequence[_Meeting], calls: Ids) -> Ids:
    """Each row's sample, where `calls` has each row's call. They are numbered by their first rows.

    Parts of the loss that share no sample are streams, such as real and fake, and are aligned.
    """
    size, nothing = len(calls), calls[:0]
    rows = np.concatenate([nothing, *(each.rows for each in meetings)])
    partners = np.concatenate([nothing, *(each.partners for each in meetings)])
    starts = np.concatenate([nothing, *(np.full_like(m.rows, m.rows[0]) for m in meetings)])
    first, stream = components(size, rows, partners), components(size, rows, starts)
    is_first = first == np.arange(size)

    # One call holds several streams only if means cut it up, each over several samples.
    is_uncut = np.bincount(stream[is_first], minlength=size)[stream] < 2
    for each in meetings:
        is_uncut[each.rows] |= not each.is_mean
    uncut = np.isin(calls, calls[is_uncut]).nonzero()[0]
    call_starts = calls.searchsorted(calls[uncut])
    stream = components(size, np.append(rows, uncut), np.append(starts, call_starts))

    _, stream, counts = np.unique(stream[is_first], return_inverse=True, return_counts=True)
    if (counts != counts[0]).any():
        raise unequal(np.unique(counts))
    numbers, by_stream = np.empty(size, np.int64), stream.argsort(kind="stable")
    numbers[is_first.nonzero()[0][by_stream]] = np.arange(len(stream)) % counts[0]
    return numbers[first]


def _in_words(samples: Ids, word: str) -> str:
    """Such as "pairs of rows"."""
    sizes = set(np.bincount(samples).tolist())
    names = {1: "", 2: "pairs of ", 3: "triplets of "}
    return (names.get(sizes.pop(), "groups of ") if len(sizes) == 1 else "groups of ") + word
