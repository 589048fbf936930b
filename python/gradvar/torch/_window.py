"""The noise scale over some steps, and its interval. docs/noise-scale.md has the method."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gradvar._core import student_quantile

Array = NDArray[np.float64]

# A step's size is judged against this many before it. With fewer, chance alone would reach the cap.
NEIGHBOURS = 7
_CAP = 3.0
_LARGEST_SIZE = 1e100  # so that squares stay finite
# Up to this many steps, Student's quantile is so large that the steps' own bounds may be tighter.
_FEW_STEPS = 3.5
# Independent steps do not vary by so small a share of what their samples' norms imply.
_REPEATED = 1e-2
# These three trade width for coverage, as tests/torch/test_coverage.py measures them.
_TREND_STEPS = 9  # a trend counts from one standard error at this many steps, and sooner with more
_TREND_REACH = 1.25
_TAIL_MARGINS = 3.0


class Steps(NamedTuple):
    """A column for each figure, and an entry for each step with a gradient.

    Attributes:
        units: the gradients that were told apart, which are those of samples or of whole batches.
        tokens: NaN if there are none.
        stderr: of the SNR, in the worst Gaussian case.
        unevenness: the variance of the units' mean squared norm, over that mean's square.
    """

    batch_size: Array
    units: Array
    tokens: Array
    signal: Array
    noise: Array
    stderr: Array
    unevenness: Array
    heavy: Array


class Sums(NamedTuple):
    """Over steps, of their weighted signal s and noise n. A step's place counts from the first."""

    weight: float = 0.0
    squared_weight: float = 0.0
    tokens: float = 0.0
    heavy: float = 0.0  # the weight of the steps that were heavy-tailed
    signal: float = 0.0
    noise: float = 0.0
    floor: float = 0.0  # n / batch size, which s needs to become |mean gradient|^2
    signal_squares: float = 0.0
    noise_squares: float = 0.0
    products: float = 0.0
    most: float = 0.0  # the variance of s - SNR n in the worst Gaussian case
    degrees: float = 0.0
    least: float = 0.0  # the variance of n that the samples' norms show
    excess: float = 0.0  # that of the mean squared norm, less the most that Gaussian noise gives it
    crossed: float = 0.0  # s n / units, of which the signal may add 4 times to that
    signal_by_place: float = 0.0
    noise_by_place: float = 0.0
    noise_by_squared_place: float = 0.0

    @property
    def noise_scale(self) -> float:
        if self.signal > 0:
            return self.noise / self.signal
        return math.inf if self.noise else math.nan

    def _spread(self, steps: float) -> float | None:
        """The SNR's standard error, as in Fieller's interval. None for one step, or its repeats."""
        snr = self.signal / self.noise
        squares = self.signal_squares - 2 * snr * self.products + snr * snr * self.noise_squares
        least, rounding = snr * snr * self.least, 1e-12 * self.signal_squares
        if steps <= 1.5 or squares <= _REPEATED * least + rounding:
            return None
        return math.sqrt(max(squares * steps / (steps - 1), least)) / self.noise

    def _trend(self, now: int | None, margin: float) -> float:
        """From the SNR to the end of a line through the steps' own. 0 if chance explains it."""
        middle = self.noise_by_place / self.noise
        breadth = self.noise_by_squared_place / self.noise - middle**2
        tilt = (self.signal_by_place - middle * self.signal) / self.noise
        if now is None or breadth <= 0 or abs(tilt) <= margin * math.sqrt(breadth):
            return 0
        return _TREND_REACH * tilt / breadth * (now - middle)

    def interval(self, level: float, now: int | None) -> tuple[float, float]:
        """It holds the steps' mean, and what their trend gives at the place `now`, if any."""
        if not self.noise or not self.weight:
            return (0.0, 0.0) if self.weight and self.signal else (0.0, math.inf)
        steps = self.weight**2 / self.squared_weight
        bound = math.sqrt(self.most) / self.noise
        if (error := self._spread(steps)) is None:
            quantile, trend = student_quantile(level, 1), 0.0
            own = student_quantile(level, max(round(self.degrees / steps), 1))
            margin = own * bound * math.sqrt(steps)
        else:
            quantile = student_quantile(level, round(steps - 1))
            margin = quantile * error
            trend = self._trend(now, error * _TREND_STEPS / steps)
            if steps < _FEW_STEPS:
                margin = min(margin, student_quantile(level, round(self.degrees)) * bound)
        # |mean gradient|^2 is skewed, and where it has come out small, so has its spread.
        floor = self.floor / self.noise
        size = self.signal / self.noise + floor
        up, down = (min(x / size, 100) if size > 0 else 0 for x in (margin + max(trend, 0), margin))
        highest, lowest = size * math.exp(up) - floor, size * math.exp(-down) - floor
        # Of a heavy tail, the samples that carry most of the noise have usually not come yet.
        excess = self.excess - (1 if steps < _FEW_STEPS else 4) * self.crossed
        tail = math.sqrt(max(excess, 0)) / self.noise
        unseen = math.exp(-_TAIL_MARGINS * quantile * tail)
        # A signal that has come out negative is no evidence for one below the error.
        ends = max(highest, margin), (lowest + min(trend, 0)) * unseen
        low, high = (1 / end if end > 0 else math.inf for end in ends)
        return low, high


class Window(NamedTuple):
    """Two readings of some steps: a far larger one is a fluke, or it is part of the noise."""

    capped: Sums = Sums()
    whole: Sums = Sums()
    steps: int = 0

    def extended(self, terms: Array) -> "Window":
        capped, whole = np.add(terms.sum(-1), [self.capped, self.whole]).tolist()
        return Window(Sums(*capped), Sums(*whole), self.steps + terms.shape[-1])

    @property
    def noise_scale(self) -> float:
        return self.capped.noise_scale

    @property
    def tokens_per_sample(self) -> float:
        """NaN unless all the steps have tokens."""
        return self.capped.tokens / self.capped.weight if self.capped.tokens else math.nan

    @property
    def noise_scale_tokens(self) -> float:
        return self.noise_scale * self.tokens_per_sample

    def interval(self, level: float) -> tuple[float, float]:
        """It holds both readings."""
        lows, highs = zip(*(s.interval(level, self.steps - 1) for s in self[:2]), strict=True)
        return min(*lows, self.noise_scale), max(*highs, self.noise_scale)


def terms_of(steps: Steps, first_place: int = 0) -> Array:
    """What each step adds to a window's two `Sums`: (2, fields, steps).

    Dividing a step by its own size would bias the result, by up to 2 for small or heavy-tailed
    batches. So it is divided by the median of those before it, in which its samples have no part.
    """
    per_unit = steps.batch_size / steps.units
    energy = steps.signal + steps.noise / per_unit  # a unit's mean squared norm
    index = np.arange(len(energy))
    before = np.concatenate([np.full(NEIGHBOURS, math.inf), energy])
    before = np.sort(before[index[:, None] + np.arange(NEIGHBOURS)])
    known = index.clip(1, NEIGHBOURS)
    usual = (before[index, (known - 1) // 2] + before[index, known // 2]) / 2
    usual[:1] = energy[:1]
    size = np.maximum(energy / np.maximum(usual, energy / _LARGEST_SIZE), 1 / _CAP)
    sizes = np.minimum(size, [[_CAP], [math.inf]]) * steps.batch_size
    signal, noise = sizes * (steps.signal / energy), sizes * (steps.noise / energy)
    squares, place = noise * noise, first_place + index
    terms = {
        "weight": steps.batch_size,
        "squared_weight": steps.batch_size**2,
        "tokens": steps.tokens,
        "heavy": steps.heavy * steps.batch_size,
        "signal": signal,
        "noise": noise,
        "floor": noise / steps.batch_size,
        "signal_squares": signal * signal,
        "noise_squares": squares,
        "products": signal * noise,
        "most": squares * steps.stderr**2,
        "degrees": steps.units - 1,
        "least": squares * steps.unevenness,
        "excess": (sizes * per_unit) ** 2 * steps.unevenness - 2 * squares / steps.units,
        "crossed": np.maximum(signal, 0) * noise * per_unit / steps.units,
        "signal_by_place": signal * place,
        "noise_by_place": noise * place,
        "noise_by_squared_place": noise * place * place,
    }
    table = np.empty((2, len(terms), len(energy)))
    for field, name in enumerate(Sums._fields):
        table[:, field] = terms[name]
    return table
