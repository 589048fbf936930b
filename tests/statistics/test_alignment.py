"""`alignment` against its definition, and its error over seeded trials with a known truth."""

import math
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from test_interval import noise

import gradvar
from arrays import factors, wide
from gradvar import per_sample
from gradvar.reference import inner as reference
from gradvar.reference import per_sample as formed


@given(st.data(), st.integers(2, 20), st.integers(2, 20), st.integers(5, 40))
def test_against_the_definition(backend, data, count, other_count, width):
    x, delta, rows = data.draw(factors((count, 4, width), (count, 4, 7), (other_count, 7, width)))
    x, delta, rows = (array + np.ones((), array.dtype) for array in (x, delta, rows))
    built = per_sample.dense(backend.put(x), backend.put(delta))
    exact = reference.alignment(formed.dense(wide(x), wide(delta)), wide(rows))
    assert gradvar.alignment([built], [backend.put(rows)]) == pytest.approx(exact, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("cosine", [1, 0.5, 0, -0.8])
@pytest.mark.parametrize(("kind", "snr"), [("isotropic", 0.02), ("isotropic", 1), ("rank 4", 0.2)])
def test_the_error_matches_the_spread(kind, snr, cosine):
    generator, width = np.random.default_rng(0), 200
    axes = np.linalg.qr(
        (noise(kind, generator, 2, width) + noise("isotropic", generator, 2, width)).T
    )[0]
    means = snr**0.5 * axes @ [1, 0], snr**0.5 * axes @ [cosine, (1 - cosine**2) ** 0.5]
    results = [
        gradvar.alignment(
            *(
                mean + noise(kind, generator, n, width)
                for mean, n in zip(means, (100, 150), strict=True)
            )
        )
        for _ in range(300)
    ]
    errors = np.array([result.stderr for result in results])
    covered, ratio = (
        np.mean(abs(np.array(results) - cosine) < 2 * errors),
        np.median(errors) / np.std(results),
    )
    print(f"covered {covered:.3f}, ratio {ratio:.2f}, bias {np.mean(results) - cosine:.3f}")
    assert covered >= 0.9
    assert 1 / 1.5 <= ratio <= 1.5
    assert abs(np.mean(results) - cosine) < 0.3 * np.std(results)


def test_it_sees_what_the_plain_cosine_misses():
    one, two = 0.03 + np.random.default_rng(0).standard_normal((2, 100, 20_000))
    plain = one.mean(0) @ two.mean(0) / np.linalg.norm(one.mean(0)) / np.linalg.norm(two.mean(0))
    result = pickle.loads(pickle.dumps(gradvar.alignment(one, two)))
    assert plain < 0.1
    assert abs(result - 1) < 3 * result.stderr < 0.6


def test_too_little_to_tell():
    assert math.isnan(gradvar.alignment([1, -1, 0], [1, 1, 2]))
    assert gradvar.alignment([1, 2], [-1, -1, -2]).stderr == math.inf


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ([1], "other has 1 samples"),
        ([1, math.nan], "other holds NaN"),
        ([[1], [2]], r"shape \(1,\)"),
        (None, "independent"),
    ],
)
def test_what_is_refused(other, message):
    grads = [1, 2, 3]
    with pytest.raises(ValueError, match=message):
        gradvar.alignment(grads, other or grads)


def test_the_error_of_alike_samples_is_at_least_their_rounding():
    generator = np.random.default_rng(0)
    mean = generator.normal(size=500)
    one, two = (mean + 1e-5 * generator.normal(size=(2, 16, 500))).astype(np.float32)
    found = gradvar.alignment(one, two)
    assert abs(found - 1) < 2 * found.stderr < 1e-5
