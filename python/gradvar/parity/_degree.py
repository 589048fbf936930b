"""The variance over the parities of exactly k bits.

With phi = b g, a target's gradient is a constant plus m_v = E_x parity_v(x) phi(x).
"""

import functools
import math
import warnings
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from gradvar._core import Progress, part_of
from gradvar.parity._points import drawn, sums_at_once, whole_cube
from gradvar.parity._problem import Evaluator
from gradvar.parity._result import ParityVariance, log2_of
from gradvar.parity._rounding import Estimate, error_of_square, unrounded
from gradvar.parity._sampled import MAX_DEFAULT_WORK, sampled_variance
from gradvar.parity._spectrum import mean_by_degree

LEAST_SAMPLES = 1024
_DEFAULT_SAMPLES = (2**14, 2**22)  # the least and the most
_LEAST_TARGETS = 32
_BOUND_SAMPLES = 16384
_ONE_MEMBER = Estimate(0.0, 0.0, 0.0)  # as degrees 0 and d have


def _result(
    kernels: Evaluator, k: int, found: Estimate, log2_norm: float, method: str
) -> ParityVariance:
    """`log2_norm` is that of G(w)^2."""
    value, stderr = found.value, found.error
    log2_bound = log2_norm - math.log2(math.comb(kernels.shape.d, k))
    return ParityVariance(
        value,
        bound=2.0**log2_bound,
        log2=log2_of(value),
        log2_bound=log2_bound,
        method=method,
        relative_error=stderr and (stderr / abs(value) if value else math.inf),
        backend=kernels.backend,
    )


def _mean_label(d: int, k: int, ones: int) -> float:
    """At a point with this many bits set, over the class: K_k(ones) / C(d, k)."""
    shared = range(min(k, ones) + 1)
    krawtchouk = sum((-1) ** j * math.comb(ones, j) * math.comb(d - ones, k - j) for j in shared)
    return float(Fraction(krawtchouk, math.comb(d, k)))


def _exact(k: int, norm: float, kernels: Evaluator, report: Progress) -> Estimate:
    """The mean of |m_v|^2 from the spectrum, less |the mean of m_v|^2 from one weighted pass."""
    d = kernels.shape.d
    spectrum = kernels.spectrum(False, "numpy", part_of(report, 0, 0.7))
    second_moment = float(mean_by_degree(spectrum)[k])
    labels = np.array([_mean_label(d, k, ones) for ones in range(d + 1)])
    points = whole_cube(
        kernels.shape,
        lambda high, low: labels[np.bitwise_count(high + low)],
        part_of(report, 0.7, 0.3),
    )
    mean = np.ldexp(kernels.gradient(points, labelled=False), -d)
    variance = max(0.0, second_moment - float(np.square(mean).sum()))
    # The points' roundings may all fall on this degree. The transform's own fall on every target.
    floor = kernels.epsilon**2 * norm * (1 / math.comb(d, k) + d / 2**d)
    return Estimate(variance, 0.0, error_of_square(second_moment, floor))


def exact_degree_variance(kernels: Evaluator, k: int, report: Progress) -> ParityVariance:
    d, bound = kernels.shape.d, 0.0  # over all parities
    for shard in range(kernels.shards):
        bound += float(kernels.sweep(shard, kernels.shards, None)[1])
        report(0.05 * shard / kernels.shards)
    found = _ONE_MEMBER
    if 0 < k < d:
        estimate = functools.partial(_exact, k, math.ldexp(bound, d))
        found = unrounded(kernels, estimate, part_of(report, 0.05, 0.95))
    return _result(kernels, k, found, log2_of(bound) + d, "exact")


def _increments(
    kernels: Evaluator, k: int, samples: int, seed: int, report: Progress
) -> NDArray[np.float64]:
    """Nearly uncorrelated summands, each of which has the variance as its expectation.

    Each random target gets two estimates of m_v from separate points, and the variance is their
    covariance over the targets, here in Welford's increments. No point meets itself in a product,
    so there is no floor.
    """
    d = kernels.shape.d
    # More targets average the class's own spread, and more points per target the products' noise.
    least_targets = max(_LEAST_TARGETS, math.isqrt(samples) // 2)
    count = 1 << (samples // (2 * least_targets)).bit_length() - 1
    targets = samples // (2 * count)
    generator = np.random.default_rng([seed, 2])
    increments, sums, of_sums = np.empty(targets), np.zeros((2, kernels.shape.parameters)), 0.0
    step = max(1, sums_at_once(kernels.shape, count) // 2)
    for first in range(0, targets, step):
        chosen = [generator.choice(d, k, replace=False) for _ in range(min(step, targets - first))]
        progress = part_of(report, first / targets, len(chosen) / targets)
        points = drawn(
            generator, kernels.shape, np.repeat(chosen, 2, axis=0).tolist(), count, progress
        )
        pairs = kernels.gradient(points, labelled=False).reshape(len(chosen), 2, -1)
        for seen, pair in enumerate(pairs, first):
            # The product of the two offsets from the means so far, in the fewest passes.
            own, cross = np.einsum("p,p", *pair), np.einsum("ap,ap", pair, sums[::-1])
            if seen:
                increments[seen] = (own - cross / seen + of_sums / seen**2) * seen / (seen + 1)
            of_sums += own + cross
            sums += pair
    return increments[1:] / count**2


def _sampled(
    k: int, samples: int, seed: int, norm: float, kernels: Evaluator, report: Progress
) -> Estimate:
    increments, floor = _increments(kernels, k, samples, seed, report), kernels.epsilon**2 * norm
    unit = float(abs(increments).max()) or 1.0  # squares of tiny or huge summands leave the range
    value = float(increments.mean())
    stderr = unit * float((increments / unit).std(ddof=1)) / math.sqrt(len(increments))
    return Estimate(
        value, stderr, error_of_square(value, floor), int((abs(increments) > floor).sum())
    )


def sampled_degree_variance(
    kernels: Evaluator, k: int, samples: int | None, seed: int, report: Progress
) -> ParityVariance:
    shape = kernels.shape
    least, most = _DEFAULT_SAMPLES
    samples = samples or min(most, max(least, MAX_DEFAULT_WORK // shape.work_per_gradient_point))
    overall = sampled_variance(kernels, min(samples, _BOUND_SAMPLES), seed, part_of(report, 0, 0))
    found, log2_norm = _ONE_MEMBER, overall.log2_bound + shape.d
    if 0 < k < shape.d:
        estimate = functools.partial(_sampled, k, samples, seed, 2.0**log2_norm)
        found = unrounded(kernels, estimate, report)
        if found.value <= 2 * found.error:
            warnings.warn(
                f"the variance over degree={k} is {found.value:.2g} with a standard error of "
                f"{found.error:.2g}, so it cannot be told from 0; raise samples from {samples}",
                RuntimeWarning,
                stacklevel=3,
            )
    return _result(kernels, k, found, log2_norm, "sampled")
