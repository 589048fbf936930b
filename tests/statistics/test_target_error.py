"""target_variance has no bias, and its standard error is the spread that it really has."""

import itertools

import numpy as np
import pytest

import gradvar


def truth(gradients, slopes):
    """The definition, where the points are uniform over the rows of `gradients`."""
    return (slopes @ gradients / len(gradients)).var(axis=0).sum()


def test_the_mean_over_every_possible_sample_is_the_truth():
    generator = np.random.default_rng(0)
    gradients, slopes = generator.standard_normal((4, 5)), generator.standard_normal((6, 4))
    results = [
        gradvar.target_variance(gradients[drawn, :], slopes[:, drawn])
        for drawn in itertools.product(range(4), repeat=3)
    ]
    assert np.mean(results) == pytest.approx(truth(gradients, slopes), rel=1e-12)
    # One in three of the plug-in value's pairs is a point with itself.
    floor = np.mean(slopes.var(axis=0) * np.square(gradients).sum(axis=1)) / 3
    plugin = np.mean([result.plugin for result in results])
    assert plugin == pytest.approx(2 / 3 * truth(gradients, slopes) + floor, rel=1e-12)


def periodic_class(frequency):
    """Random ReLU features and 24 targets cos(2 pi <v, x>), on 20,000 points that stand for all."""
    generator = np.random.default_rng(1)
    x, directions = generator.standard_normal((20_000, 6)), generator.standard_normal((24, 6))
    directions *= frequency / np.linalg.norm(directions, axis=1, keepdims=True)
    features = np.maximum(x @ generator.standard_normal((6, 16)), 0)
    return features, -np.cos(2 * np.pi * directions @ x.T)


@pytest.mark.parametrize("count", [40, 100, 1000])
@pytest.mark.parametrize("frequency", [0.15, 0.4, 2], ids=["strong", "weak", "hidden"])
def test_the_standard_error_is_calibrated(frequency, count):
    gradients, slopes = periodic_class(frequency)
    draws = np.random.default_rng(2).integers(len(gradients), size=(600, count))
    results = [gradvar.target_variance(gradients[drawn], slopes[:, drawn]) for drawn in draws]
    errors = np.array(results) - truth(gradients, slopes)
    stderrs = np.array([result.stderr for result in results])
    assert abs(errors.mean()) < 3.5 * errors.std() / len(draws) ** 0.5
    # A jackknife gives 1.41 where the truth is hidden.
    assert 0.85 < np.sqrt(np.mean(stderrs**2)) / errors.std() < 1.2
    assert 0.88 < np.mean(np.abs(errors) < 2 * stderrs) < 0.99
