"""Which training samples lower a query's loss, from their sketches."""

import math
from collections.abc import Iterator
from numbers import Real
from typing import Any

from gradvar._backend import Algebra, Array, describe, require_room
from gradvar._core import Progress, part_of, progress_bar

_CHUNK_ENTRIES = 2**23  # 64 MB in float64
_LEAST_CHUNK = 1024  # rows, or adding up the chunks' products would cost more than forming them
_MOST_CONDITION = 1e12  # which leaves float64 four digits
_SMALLEST_TRACE = 1e-280  # below which squares may have underflowed


def _checked_matrix(value: Any, name: str) -> Array:
    array = describe(value, name)
    if len(shape := array.tensor.shape) != 2 or not shape[1]:
        way_out = f"pass {name}[None] for one sample" if len(shape) == 1 else "see gradvar.sketch"
        raise ValueError(f"{name} has shape {shape}, but sketches are (samples, size); {way_out}")
    return array


def _require_finite(algebra: Algebra, rows: Any, first: int, name: str) -> None:
    is_finite = algebra.module.isfinite(rows).all(1).tolist()
    if not all(is_finite):
        raise ValueError(
            f"row {first + is_finite.index(False)} of {name} is not finite; leave that sample out, "
            "or set its row to zero"
        )


class _Whitening:
    """F + ridge for a `train` with at least `size` rows. One with fewer takes the smaller matrix
    K = train @ train.T / N instead, since train @ inverse(F + ridge) = inverse(K + ridge) @ train.
    """

    def __init__(self, algebra: Algebra, damping: float, report: Progress) -> None:
        self._algebra, (count, size) = algebra, algebra.values.shape
        self.is_wide, side = count < size, min(count, size)
        total: Any = 0
        for _, chunk in self.chunks(side, report):
            total += chunk @ chunk.T if self.is_wide else chunk.T @ chunk
            if not math.isfinite(total.trace()):
                for first, rows in algebra.chunks(0, max(_CHUNK_ENTRIES // size, 1)):
                    _require_finite(algebra, rows, first, "train")
                raise ValueError("the squares of train overflow; scale train and query down alike")
        self.second_moment = total / count
        if (trace := float(self.second_moment.trace())) < _SMALLEST_TRACE:
            raise ValueError(
                "train is all zeros, or too small to be squared; were its rows written?"
            )
        self.damped = algebra.with_ridge(self.second_moment, damping * trace / size)
        if damping * _MOST_CONDITION < size:  # otherwise the ridge alone bounds the condition
            spectrum = algebra.module.linalg.eigvalsh(self.damped)
            if spectrum[0] * _MOST_CONDITION < spectrum[-1]:
                raise ValueError(
                    f"with damping={damping:g}, the second moment of train has no inverse in "
                    "float64; raise damping, whose default is 0.3"
                )

    def chunks(self, width: int, report: Progress) -> Iterator[tuple[int, Any]]:
        """Along the longer axis of `train`, for work on arrays of this width."""
        axis, values = int(self.is_wide), self._algebra.values
        length = max(_CHUNK_ENTRIES // max(width, 1), min(_LEAST_CHUNK, values.shape[1 - axis]))
        for first, chunk in self._algebra.chunks(axis, length):
            report(first / values.shape[axis])
            yield first, chunk

    def of_itself(self, report: Progress) -> Any:
        algebra, count = self._algebra, len(self._algebra.values)
        inverse = algebra.module.linalg.inv(self.damped)
        if self.is_wide:
            return count * (inverse * self.second_moment).sum(1)
        pieces = ((rows @ inverse * rows).sum(1) for _, rows in self.chunks(len(inverse), report))
        return algebra.joined(pieces, (count,))

    def on(self, query: Any, report: Progress) -> Any:
        algebra, solve = self._algebra, self._algebra.module.linalg.solve
        if self.is_wide:
            chunks = self.chunks(len(self.damped), report)
            return solve(self.damped, sum(c @ query.T[at : at + c.shape[1]] for at, c in chunks))
        directions = solve(self.damped, query.T)
        pieces = (rows @ directions for _, rows in self.chunks(max(query.shape), report))
        return algebra.joined(pieces, (len(algebra.values), len(query)))


def influence(train: Any, query: Any = None, *, damping: float = 0.3) -> Any:
    """How much each training sample lowers each query's loss: (N, M), in float64.

    `train` (N, size) and `query` (M, size) are sketches. With F = train.T @ train / N and a ridge
    of damping * trace(F) / size, it is train @ inverse(F + ridge) @ query.T. Without `query` it is
    each sample's influence on itself, (N,).

    `train` may be a memory map that is larger than memory. The result is in its library.
    """
    if isinstance(damping, bool) or not isinstance(damping, Real):
        raise TypeError(f"damping must be a number, not {damping!r}")
    if not 0 <= float(damping) < math.inf:
        raise ValueError(f"damping must be finite and at least 0, not {damping!r}")
    trained = _checked_matrix(train, "train")
    asked = None if query is None else _checked_matrix(query, "query")
    count, size = trained.tensor.shape
    queries, width = asked.tensor.shape if asked else (1, size)
    if width != size:
        raise ValueError(
            f"query has width {width}, but train has {size}; sketch both with one size and seed"
        )
    if not count:
        raise ValueError("train has no rows; pass the sketches of at least one sample")
    if trained.tensor.gpu < 0:
        entries = 4 * min(count, size) ** 2 + count * queries
        require_room(8 * entries, f"the influence of {count} sketches of {size} on {queries}")

    algebra = Algebra(train, trained)
    with algebra.context(), progress_bar(None, "influence") as report:
        rows = algebra.imported(asked) if asked else None
        if asked:
            _require_finite(algebra, rows, 0, "query")
        share = 1 / (1 + 2 * min(queries if asked else size, size) / size)  # of the multiply-adds
        whitening = _Whitening(algebra, float(damping), part_of(report, 0, share))
        rest = part_of(report, share, 1 - share)
        result = whitening.on(rows, rest) if asked else whitening.of_itself(rest)
    return algebra.finish(result)
