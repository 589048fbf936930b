"""Which sample each entry of a gradient belongs to. Plain index arithmetic, on the host."""

import functools
import itertools
import math
import operator
from bisect import bisect_left
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.signedinteger[Any]]
Shape = tuple[int, ...]
_Method = TypeVar("_Method", bound=Callable[..., Any])

NO_SAMPLE = -1  # for the entries that no sample's loss reaches. They agree with any sample


class Mixed(Exception):
    """An entry would belong to several samples. Its arguments are two arrays of ids that broadcast
    to each other, and have such samples in the same place."""


class _Memory(dict[Any, Any]):
    """Layers repeat and so do steps, and with them the questions that are asked of an index.

    Equal indices are one object in here. A key holds all that an answer depends on, so nothing in
    it can go stale.
    """

    _BUDGET, _ENTRY = 2**24, 2**10  # bytes
    _spent = 0

    def canonical(self, index: "SampleIndex") -> "SampleIndex":
        self.charge(2 * index.ids.nbytes)
        same: SampleIndex = self.setdefault(index, index)
        return same

    def charge(self, size: int) -> None:
        self._spent += size + self._ENTRY
        if self._spent > self._BUDGET:
            self.clear()
            self._spent = 0


_memory = _Memory()


def _remembered(method: _Method) -> _Method:
    @functools.wraps(method)
    def look_up(*arguments: Any) -> Any:
        answer = _memory.get((method, arguments), _memory)
        if answer is _memory:
            try:
                answer = method(*arguments)
            except Mixed as mixed:
                answer = Mixed(*mixed.args)  # without the frames, which hold a graph
            answer = _memory.canonical(answer) if isinstance(answer, SampleIndex) else answer
            _memory.charge(
                sum(each.ids.nbytes for each in arguments if isinstance(each, SampleIndex))
            )
            _memory[method, arguments] = answer
        if isinstance(answer, Mixed):
            raise Mixed(*answer.args)
        return answer

    return cast(_Method, look_up)


@functools.lru_cache(4096)
def regrouped(small: Shape, old: Shape, new: Shape) -> tuple[Shape, Shape]:
    """For an array of shape `small` that broadcasts to `old`, when `old` is reshaped to `new`:
    the least that it must be expanded to, and its shape afterwards."""
    old_ends, new_ends = ([*itertools.accumulate(shape, operator.mul)] for shape in (old, new))
    ends = sorted({*old_ends} & {*new_ends})  # of the runs of axes that only mix with each other
    varying = {bisect_left(ends, end) for end, n in zip(old_ends, small, strict=True) if n > 1}

    def kept(shape: Shape, own_ends: list[int]) -> Shape:
        pairs = zip(shape, own_ends, strict=True)
        return tuple(size if bisect_left(ends, end) in varying else 1 for size, end in pairs)

    return kept(old, old_ends), kept(new, new_ends)


class SampleIndex:
    """Immutable. Methods raise `Mixed` where an entry would mix several samples.

    Attributes:
        ids: the sample of each entry. It has the gradient's rank, and broadcasts to its shape.
        axes: those on which `ids` is longer than 1.
    """

    __slots__ = ("_key", "axes", "ids")

    def __init__(self, ids: Any) -> None:
        ids = np.asarray(ids, np.int64)
        if not ids.size:
            ids = np.full((1,) * ids.ndim, NO_SAMPLE)
        for axis, size in enumerate(ids.shape):
            if size > 1:
                first = ids[(slice(None),) * axis + (slice(1),)]
                ids = first if ids.strides[axis] == 0 or (ids == first).all() else ids
        self.ids: Ids = ids
        self.axes = tuple(axis for axis, size in enumerate(ids.shape) if size > 1)
        self._key = ids.shape, ids.tobytes()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SampleIndex) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    @classmethod
    def along(cls, ids: Any, axis: int, rank: int) -> "SampleIndex":
        """From ids for the axes that start at `axis`."""
        shape = np.shape(ids)
        return cls(np.reshape(ids, (1,) * axis + shape + (1,) * (rank - axis - len(shape))))

    @classmethod
    @_remembered
    def counting(cls, samples: int, axis: int, rank: int) -> "SampleIndex":
        """One sample for each index of an axis."""
        return cls.along(np.arange(samples), axis, rank)

    @classmethod
    @_remembered
    def all_to(cls, sample: int, rank: int) -> "SampleIndex":
        return cls.along(sample, 0, rank)

    @property
    def sole(self) -> int | None:
        """The sample of all entries, if there is one."""
        return None if self.axes else int(self.ids.item())

    def collapsed(self, axes: Iterable[int]) -> Ids:
        """The ids of a sum over these axes, which stay, with length 1."""
        axes = tuple(axes)
        highest = self.ids.max(axis=axes, keepdims=True) if axes else self.ids
        if axes and ((self.ids != highest) & (self.ids >= 0)).any():
            raise Mixed(self.ids, highest)
        return highest

    def differs_along(self, axes: Iterable[int]) -> bool:
        try:
            self.collapsed(axis for axis in axes if axis in self.axes)
        except Mixed:
            return True
        return False

    @_remembered
    def mapped(self, sources: tuple[int | None, ...], shape: Shape) -> "SampleIndex":
        """For a gradient of `shape`, each of whose axes follows one of ours by index, or none.

        Each of its entries may draw on the whole of our other axes.
        """
        kept = {
            axis: source
            for axis, source in enumerate(sources)
            if source in self.axes and self.ids.shape[source] == shape[axis]
        }
        ids = self.collapsed(axis for axis in self.axes if axis not in kept.values())
        ids = np.moveaxis(ids, list(kept.values()), range(len(kept)))
        return SampleIndex(ids.reshape([n if axis in kept else 1 for axis, n in enumerate(shape)]))

    @_remembered
    def unbroadcast(self, shape: Shape) -> "SampleIndex":
        """For an input of `shape` that was broadcast to the gradient's."""
        return self.mapped(tuple(range(self.ids.ndim - len(shape), self.ids.ndim)), shape)

    @_remembered
    def reshaped(self, old: Shape, new: Shape) -> "SampleIndex":
        expanded, shape = regrouped(self.ids.shape, old, new)
        return SampleIndex(np.broadcast_to(self.ids, expanded).reshape(shape))

    def scattered(self, places: Ids, shape: Shape) -> "SampleIndex":
        """For an array of `shape`, from whose flat indices `places` our entries were read."""
        places, ids = np.broadcast_arrays(places, self.ids)
        places, ids = places[ids >= 0], ids[ids >= 0]
        result = np.full(math.prod(shape), NO_SAMPLE)
        result[places] = ids
        if (result[places] != ids).any():
            raise Mixed(result[places], ids)
        return SampleIndex(result.reshape(shape))

    def joined(self, other: "SampleIndex") -> "SampleIndex":
        """For the sum of two gradients."""
        return self if other is self else self._joined(other)

    @_remembered
    def _joined(self, other: "SampleIndex") -> "SampleIndex":
        if ((self.ids != other.ids) & (self.ids >= 0) & (other.ids >= 0)).any():
            raise Mixed(self.ids, other.ids)
        return SampleIndex(np.maximum(self.ids, other.ids))

    def renamed(self, names: Ids) -> "SampleIndex":
        """Sample n becomes names[n]."""
        return SampleIndex(np.append(names, NO_SAMPLE)[self.ids])

    @_remembered
    def pattern(self, samples: int) -> tuple[int, int] | None:
        """(axis, inner), if an entry's sample is its index on that axis // inner % samples.

        Such a gradient can be read in place, with the samples on an axis of their own.
        """
        for axis in self.axes:
            others = [other for other in self.axes if other != axis]
            if self.ids.shape[axis] % samples or self.differs_along(others):
                continue
            ids, rest = self.collapsed(others).reshape(-1), self.ids.shape[axis] // samples
            for inner in [rest, *(n for n in range(1, rest // 2 + 1) if rest % n == 0)]:
                if ((ids == np.arange(len(ids)) // inner % samples) | (ids < 0)).all():
                    return axis, inner
        return None


def joined(indices: Iterable[SampleIndex]) -> SampleIndex:
    """For the sum of one or more gradients."""
    return functools.reduce(SampleIndex.joined, indices)


def packed_rows(sizes: Shape) -> Ids:
    """The sequence of each row of a PackedSequence, whose step t has the first sizes[t]."""
    return (np.arange(sizes[0]) < np.array(sizes)[:, None]).nonzero()[1]
