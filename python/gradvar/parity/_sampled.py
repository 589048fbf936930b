"""The variance from random points: Var = 2^-d (1 - 2^-d) E[b^2 |g|^2 given x != 0]."""

import math

import numpy as np
from numpy.typing import NDArray

from gradvar._core import Progress, one_of, part_of, whole_number
from gradvar.parity._problem import Evaluator
from gradvar.parity._result import ParityVariance, log2_of

METHODS = ("auto", "exact", "sampled")

# With samples=None, drawing stops at this relative error, or else at this much work.
TARGET_ERROR = 1e-3
MAX_DEFAULT_WORK = 2**38
MAX_SAMPLES = 2**40

_LEAST_DEFAULT_SAMPLES = 1024
_PILOT_SAMPLES = 16384
_BATCH_WORK = 2**36
_BATCH_WORDS = 2**18


def checked_samples(method: str, samples: int | None, least: int) -> int | None:
    one_of(method, "method", METHODS)
    if samples is None:
        return None
    samples = whole_number(samples, "samples", least, MAX_SAMPLES)
    if method == "exact":
        raise ValueError("samples has no use with method='exact'; drop one of them")
    return samples


def draw_points(generator: np.random.Generator, count: int, d: int) -> NDArray[np.uint64]:
    """Uniform points other than the origin, as rows of packed bits."""
    words = -(-d // 64)
    points = generator.integers(0, 2**64, (count, words), dtype=np.uint64)
    points[:, -1] >>= np.uint64(64 * words - d)
    origins = ~points.any(axis=1)
    if origins.any():
        points[origins] = draw_points(generator, int(origins.sum()), d)
    return points


class _Tally:
    """The means so far. The spread is kept relative to the first batch, against overflow."""

    def __init__(self) -> None:
        self.count = 0
        self._unit = 1.0
        self._offsets = self._squares = self._norms = 0.0

    def add(self, summands: NDArray[np.float64]) -> None:
        if not self.count:
            self._unit = float(summands[:, 0].mean()) or 1.0
        offsets = summands[:, 0] / self._unit - 1
        self.count += len(summands)
        self._offsets += float(offsets.sum())
        self._squares += float(np.square(offsets).sum())
        self._norms += float(summands[:, 1].sum())

    @property
    def signal(self) -> float:
        return self._unit * (1 + self._offsets / self.count)

    @property
    def norm(self) -> float:
        return self._norms / self.count

    @property
    def relative_error(self) -> float:
        variance = max(0.0, self._squares - self._offsets**2 / self.count) / (self.count - 1)
        return variance and math.sqrt(variance / self.count) * self._unit / self.signal


def sampled_variance(
    kernels: Evaluator, samples: int | None, seed: int, report: Progress
) -> ParityVariance:
    d, work = kernels.shape.d, kernels.shape.work_per_listed_point
    words = -(-d // 64)
    batch = max(1024, min(_BATCH_WORK // work, _BATCH_WORDS // words))
    affordable = max(_LEAST_DEFAULT_SAMPLES, MAX_DEFAULT_WORK // work)
    # A stream apart from the one that drew the default network's weights.
    generator = np.random.default_rng([seed, 1])

    tally = _Tally()
    goal = samples or min(affordable, _PILOT_SAMPLES)
    while tally.count < goal:
        count = min(batch, goal - tally.count)
        step = part_of(report, tally.count / goal, count / goal)
        tally.add(kernels.summands(draw_points(generator, count, d), step))
        if samples is None and tally.count == goal and tally.relative_error > TARGET_ERROR:
            needed = 1.05 * goal * (tally.relative_error / TARGET_ERROR) ** 2
            goal = min(affordable, math.ceil(needed))
        report(tally.count / goal)

    origin_share = math.ldexp(1.0, -d)
    signal, norm = (1 - origin_share) * tally.signal, (1 - origin_share) * tally.norm
    if origin_share:
        norm += origin_share * float(kernels.summands(np.zeros((1, words), np.uint64), None)[0, 1])
    return ParityVariance(
        math.ldexp(signal, -d),
        bound=math.ldexp(norm, -d),
        log2=log2_of(signal) - d,
        log2_bound=log2_of(norm) - d,
        method="sampled",
        relative_error=tally.relative_error if signal else math.inf,  # no point has had a part
        backend=kernels.backend,
    )
