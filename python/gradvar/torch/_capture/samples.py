"""From the rows that meet in each term to the samples. Plain index arithmetic, on the host.

The rows of all a pass's calls are numbered in one run.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from gradvar.torch._capture.node import NoPerSampleGradient
from gradvar.torch._capture.sample_index import Ids
from gradvar.torch._capture.terms import components


def unequal(counts: Iterable[int]) -> NoPerSampleGradient:
    return NoPerSampleGradient(
        f"the loss adds up separate parts over {' and '.join(map(str, counts))} samples, so no "
        "sample has a loss of its own; call backward() on each part by itself"
    )


class Joining(NamedTuple):
    """What one reduction does to the rows.

    Attributes:
        rows: those that it draws on. Some may be listed twice.
        partners: for each, the first that it meets in a term.
    """

    rows: Ids
    partners: Ids
    is_mean: bool


def samples_of(joinings: Sequence[Joining], calls: Ids) -> Ids:
    """Each row's sample, where `calls` has each row's call. They are numbered by their first rows.

    Parts of the loss that share no sample are streams, such as real and fake, and are aligned.
    """
    size = len(calls)
    rows, partners = (np.concatenate([calls[:0], *(each[i] for each in joinings)]) for i in (0, 1))
    first = components(size, rows, partners)
    is_first = first == np.arange(size)
    starts = np.concatenate([calls[:0], *(np.full_like(j.rows, j.rows[0]) for j in joinings)])
    stream = components(size, rows, starts)
    # One call holds several streams only if means cut it up, each over several samples.
    is_whole = np.bincount(stream[is_first], minlength=size)[stream] < 2
    for each in joinings:
        is_whole[each.rows] |= not each.is_mean
    whole = np.isin(calls, calls[is_whole]).nonzero()[0]
    stream = components(
        size, np.append(rows, whole), np.append(starts, calls.searchsorted(calls[whole]))
    )
    _, stream, counts = np.unique(stream[is_first], return_inverse=True, return_counts=True)
    if (counts != counts[0]).any():
        raise unequal(np.unique(counts))
    numbers = np.empty(size, np.int64)
    numbers[is_first.nonzero()[0][stream.argsort(kind="stable")]] = (
        np.arange(len(stream)) % counts[0]
    )
    return numbers[first]


def in_words(samples: Ids, word: str) -> str:
    """Such as "pairs of rows"."""
    sizes = set(np.bincount(samples).tolist())
    names = {1: "", 2: "pairs of ", 3: "triplets of "}
    return (names.get(sizes.pop(), "groups of ") if len(sizes) == 1 else "groups of ") + word
