"""`parity_signal`: the squared norm of m = E_x parity(x) phi(x), for one target."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradvar._core import DetailedFloat, Progress, part_of, progress_bar
from gradvar.parity import _gradient
from gradvar.parity._exact import is_exact
from gradvar.parity._points import checked_bits, drawn, drawn_count, sums_at_once
from gradvar.parity._problem import Evaluator, Loss
from gradvar.parity._rounding import Estimate, error_of_square, floor_of, unrounded
from gradvar.parity._sampled import checked_samples
from gradvar.parity._subject import Subject
from gradvar.statistics import gram

_GROUPS = 32
_LEAST_SAMPLES = 1024
_PILOT_SAMPLES = 2**14
_TARGET_ERROR = 0.05  # with samples=None, as a share of the value
_MOST_DEFAULT_WORK = 2**39
_LEAST_MODULE_WORK = 2**17  # for a point, in PyTorch's calls
_SKETCH = 2**16  # entries that are kept of each group's estimate, for the error alone


class ParitySignal(DetailedFloat):
    """The signal. A sampled one is unbiased, and so can be negative.

    Attributes:
        stderr: its standard error, with a bound on its rounding where that is not negligible. So it
            is usually 0 when exact. Infinite if hardly any drawn point had a part in the signal.
        method: "exact" or "sampled".
        backend: the kernels that ran.
    """

    stderr: float
    method: str
    backend: str


def _squared_norm(vector: NDArray[np.float64]) -> float:
    # Not BLAS, whose threads would keep spinning beside the kernels'.
    return float(np.einsum("p,p", vector, vector))


def _standard_error(groups: NDArray[np.float64]) -> float:
    """Of the mean inner product of two different rows.

    Its variance has a first-order part, and a second-order one that the jackknife counts twice.
    """
    n, unit = len(groups), float(abs(groups).max()) or 1.0  # fourth powers would leave the range
    mean = groups.mean(axis=0) / unit
    offsets = groups / unit - mean
    products = gram(offsets) * (1 - np.eye(n))
    rows = products.sum(axis=1) / (n - 2)
    centred = products - rows - rows[:, None] + rows.sum() / (n - 1)
    second = 2 * np.square(centred * (1 - np.eye(n))).sum() / (n * (n - 3)) / (n * (n - 1))
    jackknife = 4 * np.var(rows + np.einsum("ap,p", offsets, mean), ddof=1) / n
    return unit**2 * math.sqrt(max(jackknife - second, second))


def _estimate(
    kernels: Evaluator,
    target: Sequence[int],
    samples: int,
    generator: np.random.Generator,
    floor: float,
    report: Progress,
) -> Estimate:
    """The mean inner product of estimates of m from separate points."""
    shape, count = kernels.shape, drawn_count(target, -(-samples // _GROUPS))
    # Entries that share a place get random signs, which keeps inner products right on average.
    folds = -(-shape.parameters // _SKETCH)
    signs = 1 - 2 * generator.integers(2, size=shape.parameters, dtype=np.int8) if folds > 1 else 1
    starts = np.arange(0, shape.parameters, folds)
    total, squares, sketches = np.zeros(shape.parameters), [], []
    step = sums_at_once(shape, count)
    for first in range(0, _GROUPS, step):
        targets = [target] * min(step, _GROUPS - first)
        progress = part_of(report, first / _GROUPS, len(targets) / _GROUPS)
        for own in kernels.gradient(drawn(generator, shape, targets, count, progress), False):
            estimate = own / count
            total += estimate
            squares.append(_squared_norm(estimate))
            sketches.append(np.add.reduceat(estimate * signs, starts) if folds > 1 else estimate)
    value = (_squared_norm(total) - sum(squares)) / (_GROUPS * (_GROUPS - 1))
    stderr, carriers = _standard_error(np.stack(sketches)), sum(each > floor for each in squares)
    return Estimate(value, stderr, error_of_square(value, floor), carriers)


def _sampled(
    target: Sequence[int], samples: int | None, seed: int, kernels: Evaluator, report: Progress
) -> Estimate:
    generator, floor, shape = np.random.default_rng([seed, 4]), floor_of(kernels), kernels.shape
    work = max(shape.work_per_gradient_point, _LEAST_MODULE_WORK * bool(shape.module_parameters))
    most = samples or _MOST_DEFAULT_WORK // work
    samples = samples or _PILOT_SAMPLES
    while True:  # each round starts afresh, so that a lucky one does not stay in the result
        found = _estimate(kernels, target, samples, generator, floor, report)
        value, stderr = found.value, found.error
        if stderr < math.inf:
            is_futile = found.is_rounded
        else:  # once it has been through the cube many times, there is no point left to find
            is_futile = samples >> shape.d >= 16 or bool(found.is_rounded and kernels.widened())
        if is_futile or stderr <= _TARGET_ERROR * value or 2 * samples > most:
            return found
        # Until the signal is resolved, the error falls faster than the root of the count.
        shortfall = (stderr / value if stderr < value else 1) / _TARGET_ERROR
        growth = min(max(1.2 * shortfall**1.4, 2), most / samples)
        samples = round(growth * samples / _PILOT_SAMPLES) * _PILOT_SAMPLES


def _exact(target: Sequence[int], kernels: Evaluator, report: Progress) -> Estimate:
    value = _squared_norm(_gradient.exact_mean(kernels, target, False, report))
    return Estimate(value, 0.0, error_of_square(value, floor_of(kernels)))


def parity_signal(
    d: int,
    bits: Iterable[int],
    net: Any = None,
    *,
    loss: Loss = "hinge",
    encoding: str = "binary",
    method: str = "auto",
    samples: int | None = None,
    seed: int = 0,
    device: str | None = None,
    progress: bool | None = None,
) -> ParitySignal:
    """The squared norm of the part of the gradient that this parity's labels put there.

    That is |grad F(parity) - grad F(-parity)|^2 / 4, for the parity of the coordinates `bits`.

    Args:
        method: "exact", "sampled", or "auto", which is exact up to a fixed amount of work that
            includes the default network at d = 24.
        samples: about how many points a sampled run draws, at least 1024. None draws until the
            error is 5% of the value, or a few seconds' work is spent.

    The other arguments are those of `parity_variance`.

    Returns:
        A float that also has `stderr`, `method` and `backend`.
    """
    samples = checked_samples(method, samples, _LEAST_SAMPLES)
    subject = Subject(d, net, loss, encoding, seed, device)
    target = checked_bits(bits, subject.shape.d)
    if exact := is_exact(method, _gradient.log2_work(subject.shape)):
        _gradient.check_limit(subject.shape, "use method='sampled'")
    kernels = subject.kernels()
    estimate = (
        functools.partial(_exact, target)
        if exact
        else functools.partial(_sampled, target, samples, subject.seed)
    )
    with progress_bar(progress, f"signal d={subject.shape.d}") as report:
        found = unrounded(kernels, estimate, report)
    if not math.isfinite(found.value):
        raise OverflowError("net's signal overflows float64; scale it down")
    method = "exact" if exact else "sampled"
    return ParitySignal(found.value, stderr=found.error, method=method, backend=kernels.backend)
