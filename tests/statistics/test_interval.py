"""The SNR's standard error and interval, over seeded trials with a known truth."""

import numpy as np
import pytest

import gradvar
from gradvar._core.snr import student_quantile

TRIALS, COUNT, WIDTH = 400, 256, 200


def noise(kind, generator, count, width):
    """Rows whose expected squared norm is 1."""
    if kind.startswith("rank"):
        rank = int(kind.split()[1])
        basis = np.linalg.qr(np.random.default_rng(0).standard_normal((width, rank)))[0]
        return generator.standard_normal((count, rank)) @ basis.T / rank**0.5
    values = generator.standard_normal((count, width)) / width**0.5
    if kind == "heavy rows":  # multivariate t with 5 degrees of freedom
        return values * np.sqrt(3 / generator.chisquare(5, (count, 1)))
    if kind == "heavy entries":
        return values * np.sqrt(3 / generator.chisquare(5, (count, width)))
    return values


def trials(kind, truth, count=COUNT, width=WIDTH, runs=TRIALS):
    generator = np.random.default_rng(7)
    # Half in the span of the low-rank noise, where it adds most to the spread.
    direction = noise("rank 1" if kind != "rank 4" else kind, generator, 1, width)[0]
    direction = direction / np.linalg.norm(direction) + noise("isotropic", generator, 1, width)[0]
    mean = direction * truth**0.5 / np.linalg.norm(direction)
    for _ in range(runs):
        moments = gradvar.Moments()
        for batch in np.array_split(mean + noise(kind, generator, count, width), 3):
            moments.update(batch)
        yield moments.snr


def coverage(results, truth):
    return np.mean([low <= truth <= high for low, high in (r.interval() for r in results)])


@pytest.mark.parametrize("truth", [0, 1 / COUNT, 1])
@pytest.mark.parametrize("kind", ["isotropic", "rank 1", "rank 4", "heavy rows", "heavy entries"])
def test_the_interval_covers_and_the_error_matches_the_spread(kind, truth):
    results = list(trials(kind, truth))
    ratio = np.median([result.stderr for result in results]) / np.std(results)
    print(f"{kind}, SNR {truth:.3g}: coverage {coverage(results, truth):.3f}, ratio {ratio:.2f}")
    assert coverage(results, truth) >= 0.9
    assert 1 / 1.5 <= ratio <= 1.5
    if truth == 0:
        assert abs(np.mean(results)) < 4 * np.std(results) / TRIALS**0.5
        assert np.mean([result.plugin for result in results]) > 0.5 / COUNT


@pytest.mark.parametrize("count", [2, 3, 5, 8, 17, 24])
@pytest.mark.parametrize("kind", ["isotropic", "rank 4"])
@pytest.mark.parametrize("truth", [0, 1])
def test_coverage_with_few_samples(kind, count, truth):
    assert coverage(list(trials(kind, truth, count, 50)), truth) >= 0.9


def test_shared_buckets_keep_the_error_of_correlated_noise():
    results = list(trials("rank 4", 0.05, 48, 70_000, 60))
    assert 1 / 1.5 <= np.median([result.stderr for result in results]) / np.std(results) <= 1.5


def test_a_huge_snr_is_resolved():
    result = gradvar.snr(1e4 + np.random.default_rng(0).standard_normal((64, 40_000), np.float32))
    low, high = result.interval()
    assert 0.5e8 < low < 1e8 < high < 1.5e8


@pytest.mark.parametrize(
    ("level", "degrees", "expected"),
    [
        (0.95, 1, 12.7062),
        (0.95, 2, 4.30265),
        (0.99, 5, 4.03214),
        (0.95, 15, 2.13145),
        (0.95, 5000, 1.96044),
    ],
)
def test_student_quantiles_against_tables(level, degrees, expected):
    assert student_quantile(level, degrees) == pytest.approx(expected, rel=1e-5)
