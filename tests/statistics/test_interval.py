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


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.parametrize("count", [2, 3, 5, 8, 17, 24])
@pytest.mark.parametrize("kind", ["isotropic", "rank 4"])
@pytest.mark.parametrize("truth", [0, 1])
def test_coverage_with_few_samples(kind, count, truth):
    assert coverage(list(trials(kind, truth, count, 50)), truth) >= 0.9


@pytest.mark.parametrize("truth", [0, 0.1, 1])
@pytest.mark.parametrize("kind", ["isotropic", "rank 1"])
def test_heavy_tails_are_flagged_and_gaussian_ones_are_not(kind, truth):
    generator, mean = np.random.default_rng(3), np.full(50, (truth / 50) ** 0.5)
    light = [mean + noise(kind, generator, COUNT, 50) for _ in range(300)]
    assert np.mean([gradvar.snr(each).heavy_tailed for each in light]) <= 0.02
    heavy = [gradvar.snr(each * generator.lognormal(size=(COUNT, 1))) for each in light]
    true_snr = truth / (np.e * (truth + 1) - truth)
    assert np.mean([r.heavy_tailed or coverage([r], true_snr) for r in heavy]) >= 0.95
    assert "heavy_tailed=True" in repr(next(r for r in heavy if r.heavy_tailed))


def test_tails_that_enough_samples_share_are_harmless():
    rows = np.random.default_rng(0).standard_normal((40_000, 20))
    rows[np.random.default_rng(1).random(len(rows)) < 0.9] = 0
    assert gradvar.snr(rows[:2000]).heavy_tailed
    assert not gradvar.snr(rows).heavy_tailed


def in_a_cycle(generator, classes, between, truth, count=1000, width=100):
    centres = generator.standard_normal((classes, width))
    centres = (centres - centres.mean(0)) * (between / width) ** 0.5
    within = noise("isotropic", generator, count, width)
    return centres[np.arange(count) % classes] + within + (truth / width) ** 0.5


@pytest.mark.parametrize(("between", "truth"), [(0.05, 0), (1, 0), (1, 0.1), (20, 1)])
@pytest.mark.parametrize("classes", [2, 4, 8, 10])
def test_labels_in_a_cycle_give_the_error_of_a_shuffled_order(classes, between, truth):
    generator, ratios = np.random.default_rng(0), []
    for _ in range(20):
        rows = in_a_cycle(generator, classes, between, truth)
        ratios.append(gradvar.snr(rows).stderr / gradvar.snr(generator.permutation(rows)).stderr)
    assert np.median(ratios) >= 0.5
    assert np.quantile(ratios, 0.9) <= 2


def test_a_cycle_as_long_as_the_groups_gives_the_worst_gaussian_case():
    result = gradvar.snr(in_a_cycle(np.random.default_rng(0), 16, 1, 0))
    assert result.stderr == pytest.approx(2**0.5 / 1000, rel=1e-2)


@pytest.mark.parametrize("is_heavy", [False, True])
def test_cycles_and_tails_on_every_back_end_and_in_any_split(backend, is_heavy):
    generator = np.random.default_rng(0)
    rows = in_a_cycle(generator, 10, 1, 0.1, 640, 30)
    rows *= generator.lognormal(size=(640, 1)) if is_heavy else 1
    whole, moments = gradvar.snr(rows), gradvar.moments(backend.put(rows[:7]))
    moments.merge(gradvar.moments(backend.put(rows[7:330])))
    moments.update(backend.put(rows[330:]))
    assert moments.snr.interval() == pytest.approx(whole.interval(), rel=1e-9)
    assert moments.snr.heavy_tailed == whole.heavy_tailed == is_heavy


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
