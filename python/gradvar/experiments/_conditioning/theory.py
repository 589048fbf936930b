"""Exact Hessians, and the closed form of SGD's expected iterate.

A curve is f = W p, and E[p p'] is the identity over n: three entries of n, each of variance 1/3.
"""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from gradvar._core import Progress
from gradvar.experiments._data import piecewise_linear_curves
from gradvar.experiments._random import stream
from gradvar.experiments._record import Record, curve
from gradvar.experiments._settings import Conditioning
from gradvar.experiments._whitening import whitening

Matrix = NDArray[np.float64]

TAPS = 3
RATES = (1.0, 1.9, 2.1)  # in units of 1 / (the Hessian's largest eigenvalue)

_WHITENING_CURVES = 2000


def ramps(n: int) -> Matrix:
    """W, whose column j is the ramp that starts at j."""
    return np.maximum(0.0, np.arange(n)[:, None] - np.arange(n) + 1.0)


def windows(curves: Matrix) -> Matrix:
    """(f[t - 2], f[t - 1], f[t]) for every curve and t, as rows. A curve is 0 before its start."""
    padded = np.pad(curves, ((0, 0), (TAPS - 1, 0)))
    return sliding_window_view(padded, TAPS, axis=1).reshape(-1, TAPS)


def window_map(arm: str, n: int, seed: int) -> Matrix:
    """What multiplies each window. `whitened` estimates it from curves, as a learner must."""
    if arm != "whitened":
        return np.eye(TAPS)
    curves, _ = piecewise_linear_curves(_WHITENING_CURVES, n, seed=stream(seed, "whitening"))
    return whitening(windows(curves)).matrix


def hessian_rows(arm: str, n: int, seed: int) -> Matrix:
    """Rows whose mean outer product is exactly the arm's Hessian: the inputs for each lone ramp."""
    return ramps(n).T if arm == "dense" else windows(ramps(n).T) @ window_map(arm, n, seed)


def condition_numbers(settings: Conditioning, arm: str, report: Progress) -> Record:
    record = Record()
    for done, n in enumerate(settings.sizes, 1):
        rows = hessian_rows(arm, n, settings.seed)
        record.summary[arm, n, "condition_number"] = whitening(rows).condition_before
        report(done / len(settings.sizes))
    return record


def expected_distance(n: int, rate: float, steps: NDArray[Any]) -> Matrix:
    """The spectral norm of E U_t - W^-1 for `dense` from U_0 = 0, after each number of steps.

    With S the singular values of W, it is the largest |1 - rate * S_i^2 / S_1^2|^t / S_i.
    """
    singular = np.linalg.svd(ramps(n), compute_uv=False)
    factors = np.abs(1 - rate * (singular / singular[0]) ** 2)
    with np.errstate(over="ignore"):  # divergence is one of the results
        distances: Matrix = (factors ** steps[:, None] / singular).max(axis=1)
    return distances


def expected_iterate(settings: Conditioning, report: Progress) -> Record:
    """Theorem 3. The summary has the distance after kappa / 2 steps."""
    n = settings.length
    kappa = whitening(ramps(n).T).condition_before
    steps = np.unique(np.geomspace(1, 10 * kappa, 200).round())
    record = Record({("expected_iterate", n, "half_kappa"): kappa / 2})
    for rate in RATES:
        key = ("expected_iterate", n, f"distance_at_rate_{rate:g}")
        record.summary[key] = float(expected_distance(n, rate, np.array([kappa // 2]))[0])
        record.curves[key] = curve(steps, expected_distance(n, rate, steps))
    return record
