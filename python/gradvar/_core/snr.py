"""The signal-to-noise ratio and its interval."""

import functools
import math
from collections.abc import Sequence
from numbers import Real
from statistics import NormalDist
from typing import Self

from gradvar._backend import _native
from gradvar._core.detailed import DetailedFloat


def _central_probability(angle: float, degrees: int) -> float:
    """P(|T| < sqrt(degrees) tan(angle)) for Student's t: a finite sum for whole degrees."""
    odd = degrees % 2
    term = math.cos(angle) if odd else 1.0
    total = 0.0
    for power in range(odd, degrees - 1, 2):
        total += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    total *= math.sin(angle)
    return (angle + total) * 2 / math.pi if odd else total


@functools.lru_cache(maxsize=256)
def student_quantile(level: float, degrees: int) -> float:
    """The t for which P(|T| < t) = level."""
    if degrees > 100:  # the expansion in 1 / degrees, where the sum below has many terms
        z = NormalDist().inv_cdf((1 + level) / 2)
        terms = (
            z,
            (z**3 + z) / 4,
            (5 * z**5 + 16 * z**3 + 3 * z) / 96,
            (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
            (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
        )
        return sum(term / degrees**power for power, term in enumerate(terms))
    low, high = 0.0, math.pi / 2
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (
            (middle, high) if _central_probability(middle, degrees) < level else (low, middle)
        )
    return math.sqrt(degrees) * math.tan(low)


def checked_level(level: float) -> float:
    if not isinstance(level, Real) or not 0 < float(level) < 1:
        raise ValueError(f"level must lie between 0 and 1, such as 0.95, not {level!r}")
    return float(level)


class SignalToNoise(DetailedFloat):
    """The debiased SNR of one sample's gradient, signal / noise. It can be negative.

    With m the mean of N gradients and S their sample covariance (ddof = 1):

    Attributes:
        signal: |m|^2 - tr S / N, an unbiased estimate of the true gradient's squared norm.
        noise: tr S.
        plugin: the plain ratio |m|^2 / (tr S (N - 1) / N), which is never far below 1 / N.
        noise_scale: noise / signal, infinite unless the signal is positive.
        count: N.
        stderr: the standard error of the SNR. Infinite if rounding has eaten the noise.
        heavy_tailed: a few samples carry the norms, so `stderr` may be too small.
    """

    __module__ = "gradvar"  # so that pickles name the public path

    signal: float
    noise: float
    plugin: float
    noise_scale: float
    count: int
    stderr: float
    heavy_tailed: bool = False  # for results that were pickled without it
    _degrees: int
    _extremes: "tuple[SignalToNoise, SignalToNoise] | None" = None  # that rounding leaves possible

    def _between(
        self, lowest: "SignalToNoise", highest: "SignalToNoise", is_rounding: bool
    ) -> Self:
        self._extremes, self.stderr = (lowest, highest), math.inf if is_rounding else self.stderr
        return self

    @property
    def _is_rounding(self) -> bool:
        return self._extremes is not None and self.stderr == math.inf

    def interval(self, level: float = 0.95) -> tuple[float, float]:
        """The confidence interval for the true SNR. Like the SNR, it is not cut off at zero."""
        if self._extremes:
            return self._extremes[0].interval(level)[0], self._extremes[1].interval(level)[1]
        margin = student_quantile(checked_level(level), self._degrees) * self.stderr
        return self - margin, self + margin

    @property
    def resolved(self) -> bool:
        """Whether the 95% interval lies above zero, and rounding has not eaten the noise."""
        return self.interval()[0] > 0 and not self._is_rounding


def from_fields(fields: Sequence[float], count: int, heavy_tailed: bool) -> SignalToNoise:
    """From the fields of a gradvar_snr."""
    snr, signal, noise, plugin, noise_scale, stderr, degrees = fields
    return SignalToNoise(
        snr,
        signal=signal,
        noise=noise,
        plugin=plugin,
        noise_scale=noise_scale,
        count=count,
        stderr=stderr,
        heavy_tailed=heavy_tailed,
        _degrees=int(degrees),
    )


def snr_from_totals(
    count: int, batches: int, squared_mean: float, deviations: float, heavy_tailed: bool
) -> SignalToNoise:
    """From |m|^2 and the sum of n |g - m|^2, where g is the mean gradient of a batch of n samples,
    which may be 1. Its standard error is an upper bound."""
    size = count / batches
    snr, signal, noise, plugin, noise_scale, stderr, degrees = _native.snr_from_totals(
        batches, squared_mean, deviations / size
    )
    of_one = snr / size, signal, noise * size, plugin / size, noise_scale * size, stderr / size
    return from_fields((*of_one, degrees), count, heavy_tailed)
