"""How often the noise scale's 95% interval holds the truth. `-rP` shows the figures.

The steps' statistics come from NumPy, since a backward pass for each would take minutes.
"""

import math

import numpy as np
import pytest

from gradvar._core import snr_from_totals
from gradvar.torch._window import Steps, Window, terms_of

pytestmark = pytest.mark.slow
RUNS = 1000


def gaussian(rng, snr, steps, rank=20, count=32, tail=0):
    """The noise has a trace of 1. Each sample's has a log-normal factor, whose sigma is `tail`."""
    factors = np.exp(tail * rng.standard_normal((steps, count, 1)) - tail**2)
    noise = factors * rng.standard_normal((steps, count, rank))
    return (np.sqrt(np.broadcast_to(snr, steps))[:, None, None] + noise) / rank**0.5


def window_over(batches):
    count, means, norms = batches.shape[1], batches.mean(1), np.square(batches).sum(2)
    totals = np.square(means).sum(1), count * batches.var(1).sum(1)
    snrs = [snr_from_totals(count, count, *each, False) for each in zip(*totals, strict=True)]
    own = {n: np.array([getattr(s, n) for s in snrs]) for n in ("signal", "noise", "stderr")}
    sizes, unevenness = np.full(len(snrs), count), norms.var(1, ddof=1) / count / norms.mean(1) ** 2
    steps = Steps(sizes, sizes, tokens=0 * sizes, heavy=0 * sizes, unevenness=unevenness, **own)
    return Window().extended(terms_of(steps))


def simulated(draw):
    """Each run's SNR, and the ends of its interval."""
    rng = np.random.default_rng(0)
    windows = [window_over(draw(rng)) for _ in range(RUNS)]
    low, high = np.array([each.interval(0.95) for each in windows]).T
    return np.array([each.capped.signal / each.capped.noise for each in windows]), 1 / high, 1 / low


def coverage(runs, snr):
    found = np.mean((runs[1] <= snr) & (snr <= runs[2]))
    print(f"covered {found:.3f}")
    return found


@pytest.mark.parametrize("snr", [0.002, 1 / 32, 0.5])
@pytest.mark.parametrize(
    ("rank", "count", "steps"), [(2, 32, 6), (100, 32, 5), (8, 32, 20), (8, 2, 20), (8, 32, 50)]
)
def test_steady(snr, rank, count, steps):
    """Widths are those of the inverse, which stays finite."""
    estimates, lowest, highest = runs = simulated(lambda r: gaussian(r, snr, steps, rank, count))
    width = np.median(highest - lowest) / (2 * 1.96 * estimates.std())
    print(f"width {width:.2f}")
    assert 0.9 <= coverage(runs, snr) <= 0.99
    assert width <= 1.5
    assert estimates.mean() == pytest.approx(snr, abs=0.03 * snr + 3 * estimates.std() / RUNS**0.5)


@pytest.mark.parametrize("snr", [0.002, 1 / 32, 0.5])
@pytest.mark.parametrize("rank", [1, 100])
@pytest.mark.parametrize("steps", [1, 2, 3])
def test_the_first_steps(snr, rank, steps):
    assert coverage(simulated(lambda rng: gaussian(rng, snr, steps, rank)), snr) >= 0.9


@pytest.mark.parametrize("factor", [0.5, 0.9, 2])
def test_gradients_that_shrink_or_grow(factor):
    sizes = factor ** np.arange(20.0)[:, None, None]
    assert coverage(simulated(lambda rng: gaussian(rng, 0.05, 20) * sizes), 0.05) >= 0.9


@pytest.mark.parametrize("factor", [0.01, 0.25, 0.7, 2, 10])
def test_a_drift_by_this_factor_within_the_window(factor):
    """A drift that is about as large as the error is not always told from chance."""
    path, sizes = 0.1 * factor ** np.linspace(-0.5, 0.5, 20), 0.9 ** np.arange(20)[:, None, None]
    runs = simulated(lambda rng: gaussian(rng, path, 20) * sizes)
    assert coverage(runs, path.mean()) >= 0.9
    assert coverage(runs, path[-1]) >= (0.85 if abs(math.log(factor)) < math.log(2) else 0.9)


@pytest.mark.parametrize("factor", [10, 1e4])
@pytest.mark.parametrize("steps", [2, 5, 20])
def test_an_outlier(factor, steps):
    def draw(rng):
        batches = gaussian(rng, 0.05, steps)
        batches[rng.integers(steps), 0] *= factor
        return batches

    assert coverage(simulated(draw), 0.05) >= 0.9


@pytest.mark.parametrize("snr", [0.002, 1 / 32, 0.5])
@pytest.mark.parametrize("tail", [0.5, 1, 1.5])
@pytest.mark.parametrize("steps", [2, 5, 20])
def test_log_normal_tails(snr, tail, steps):
    assert coverage(simulated(lambda rng: gaussian(rng, snr, steps, tail=tail)), snr) >= 0.9
