"""The variance over the parities of exactly k bits.

With phi = b g, a target's gradient is a constant plus m_v = E_x parity_v(x) phi(x).
"""

import math
import warnings
from collections.abc import Iterator
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from gradvar._core import Progress, part_of
from gradvar.parity._gradient import chunk_bits, whole_cube
from gradvar.parity._problem import Evaluator, Shape, WeightedPoints
from gradvar.parity._result import ParityVariance
from gradvar.parity._sampled import MAX_DEFAULT_WORK, sampled_variance
from gradvar.parity._spectrum import mean_by_degree

LEAST_SAMPLES = 1024
_DEFAULT_SAMPLES = (2**14, 2**22)  # the least and the most
_LEAST_TARGETS = 32
_MOST_SUBCUBE_BITS = 8
_BOUND_SAMPLES = 16384
_BATCH_WORDS = 2**18
_ROUNDING_MARGIN = 100


def _result(
    kernels: Evaluator, k: int, value: float, stderr: float, log2_norm: float, method: str
) -> ParityVariance:
    """`log2_norm` is that of G(w)^2."""
    log2_bound = log2_norm - math.log2(math.comb(kernels.shape.d, k))
    return ParityVariance(
        value,
        bound=2.0**log2_bound,
        log2=math.log2(value) if value > 0 else math.nan if value else -math.inf,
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


def exact_degree_variance(kernels: Evaluator, k: int, report: Progress) -> ParityVariance:
    """The mean of |m_v|^2 from the spectrum, less |the mean of m_v|^2 from one weighted pass."""
    d = kernels.shape.d
    second_moment = variance = 0.0
    if 0 < k < d:  # the other two classes have one member
        spectrum = kernels.spectrum(False, "numpy", part_of(report, 0, 0.7))
        second_moment = float(mean_by_degree(spectrum)[k])
        labels = np.array([_mean_label(d, k, ones) for ones in range(d + 1)])
        points = whole_cube(
            kernels.shape, lambda x: labels[np.bitwise_count(x)], part_of(report, 0.7, 0.25)
        )
        mean = np.ldexp(kernels.gradient(points, labelled=False), -d)
        variance = max(0.0, second_moment - float(np.square(mean).sum()))
    bound = 0.0  # over all parities
    for shard in range(kernels.shards):
        bound += float(kernels.sweep(shard, kernels.shards, None)[1])
        report(0.95 + 0.05 * shard / kernels.shards)

    # Rounding leaves every entry of a transform some noise, and the subtraction may cancel.
    rounding = kernels.epsilon * (kernels.epsilon * d * bound + second_moment)
    if 0 < k < d and variance < _ROUNDING_MARGIN * rounding:
        warnings.warn(
            f"the variance over degree={k}, {variance:.2g}, is near the rounding error of net's "
            f"dtype, about {rounding:.2g}; read it as an upper bound, or use float64 weights",
            RuntimeWarning,
            stacklevel=3,
        )
    return _result(kernels, k, variance, 0.0, math.log2(bound) + d, "exact")


def _packed(coordinates: NDArray[np.intp], words: int) -> NDArray[np.uint64]:
    """One row of packed bits for each coordinate, with that bit alone set."""
    rows = np.zeros((len(coordinates), words), np.uint64)
    rows[np.arange(len(rows)), coordinates // 64] = 1 << (coordinates % 64).astype(np.uint64)
    return rows


def _subcubes(
    generator: np.random.Generator, shape: Shape, target: NDArray[np.intp], count: int
) -> Iterator[WeightedPoints]:
    """`count` uniform points with the target's labels, in whole subcubes over its coordinates.

    The part of phi that does not involve all those coordinates cancels over such a subcube, and it
    is most of the noise of independent points.
    """
    words = -(-shape.d // 64)
    size = min(count, 1 << chunk_bits(shape), 1 << max(7, (_BATCH_WORDS // words).bit_length() - 1))
    singles = _packed(target, words)
    corners = np.zeros((1, words), np.uint64)
    for single in singles[: min(_MOST_SUBCUBE_BITS, size.bit_length() - 1)]:
        corners = np.concatenate([corners, corners ^ single])
    mask = np.bitwise_or.reduce(singles)
    for _ in range(count // size):
        bases = generator.integers(0, 2**64, (size // len(corners), 1, words), dtype=np.uint64)
        bases[..., -1] >>= np.uint64(64 * words - shape.d)
        points = (bases ^ corners).reshape(size, words)
        yield points, 1.0 - 2 * (np.bitwise_count(points & mask).sum(axis=1) & 1)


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
    increments, means = np.empty(targets), None
    for seen in range(targets):
        target = generator.choice(d, k, replace=False)
        halves = [_subcubes(generator, kernels.shape, target, count) for _ in range(2)]
        estimates = np.stack([kernels.gradient(half, labelled=False) for half in halves]) / count
        means = estimates if means is None else means
        offsets = estimates - means
        increments[seen] = np.einsum("p,p", *offsets) * seen / (seen + 1)
        means = means + offsets / (seen + 1)
        report((seen + 1) / targets)
    return increments[1:]


def sampled_degree_variance(
    kernels: Evaluator, k: int, samples: int | None, seed: int, report: Progress
) -> ParityVariance:
    shape = kernels.shape
    least, most = _DEFAULT_SAMPLES
    samples = samples or min(most, max(least, MAX_DEFAULT_WORK // shape.work_per_gradient_point))
    overall = sampled_variance(kernels, min(samples, _BOUND_SAMPLES), seed, part_of(report, 0, 0))
    value = stderr = 0.0
    if 0 < k < shape.d:
        increments = _increments(kernels, k, samples, seed, report)
        unit = (
            float(abs(increments).max()) or 1.0
        )  # squares of tiny or huge summands leave the range
        value = float(increments.mean())
        stderr = unit * float((increments / unit).std(ddof=1)) / math.sqrt(len(increments))
        if value <= 2 * stderr:
            warnings.warn(
                f"the variance over degree={k} is {value:.2g} with a standard error of "
                f"{stderr:.2g}, so it cannot be told from 0; raise samples from {samples}",
                RuntimeWarning,
                stacklevel=3,
            )
    return _result(kernels, k, value, stderr, overall.log2_bound + shape.d, "sampled")
