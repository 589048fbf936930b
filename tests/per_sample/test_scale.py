"""`scale=` against the float64 reference, for each kind of term and on every back end."""

import numpy as np
import pytest
import test_fused
import test_ragged
from hypothesis import given
from hypothesis import strategies as st
from test_per_sample import bias_cases, conv_case, counts, dense_cases, embedding_cases, normal

import gradvar
from arrays import factors, wide
from gradvar import per_sample
from gradvar._core import Accumulator, Tree
from gradvar.reference import per_sample as reference


def check(backend, gradients, expected, scale, tolerance=None):
    is_narrow = getattr(gradients, "_dtype", "") == "float32" and scale.itemsize < 8
    tolerance = tolerance or (2e-5 if is_narrow else 1e-11)
    scaled, given_scale = expected * wide(scale), backend.put(scale)
    norms = np.square(scaled).reshape(len(scaled), -1).sum(1)
    found = gradvar.squared_norms(gradients, scale=given_scale)
    np.testing.assert_allclose(found, norms, tolerance, 1e-3 * tolerance * norms.max())
    if not scaled.var(0).any():
        return
    result, truth = gradvar.snr(gradients, scale=given_scale), reference.snr(scaled)
    assert result.noise == pytest.approx(truth["noise"], rel=5 * tolerance)
    assert result.plugin == pytest.approx(truth["plugin"], rel=5 * tolerance, abs=tolerance)
    assert result.stderr == pytest.approx(gradvar.snr(scaled).stderr, rel=1e-3)

    (leaf,) = Tree(gradients, given_scale).leaves.values()
    state = Accumulator.empty(leaf._device(), scale.size)
    for _ in range(2):  # the second adds to a running state, as C callers do
        state.update(leaf)
    mean, deviations, _ = map(state.device.download, state.arrays)
    step, variance = tolerance * np.abs(scaled).max(), scaled.var(0).ravel()
    np.testing.assert_allclose(mean, scaled.mean(0).ravel(), rtol=0, atol=step)
    error = np.abs(deviations / state.count - variance)
    assert (error <= 5 * tolerance * variance + step * np.sqrt(variance) + step**2).all()


def scale_for(data, expected):
    return data.draw(factors(expected.shape[1:]))[0]


@given(st.data(), counts, st.integers(1, 80), st.integers(1, 80))
def test_arrays(backend, data, samples, rows, columns):
    (array,) = data.draw(factors((samples, rows, columns)))
    check(backend, backend.put(array), wide(array), scale_for(data, array))


@pytest.mark.parametrize("uses", [1, 2])
@given(st.data(), counts, st.integers(1, 70), st.integers(1, 70))
def test_layers_that_are_used_once_or_tied(backend, uses, data, samples, rows, columns):
    kinds = st.sampled_from([dense_cases, embedding_cases] * 2 + [bias_cases])
    cases = [data.draw(data.draw(kinds)(backend, samples, rows, columns)) for _ in range(uses)]
    built, expected = zip(*cases, strict=True)
    check(backend, sum(built[1:], built[0]), sum(expected), scale_for(data, expected[0]))


@given(st.data(), st.sampled_from(test_ragged.KINDS), counts, st.integers(2, 24))
def test_ragged_samples(backend, data, kind, samples, width):
    built, expected = data.draw(test_ragged.cases(backend, kind, samples, width))
    check(backend, built, expected, scale_for(data, expected))


@st.composite
def convolutions(draw, backend, samples):
    groups, size = draw(st.integers(1, 2)), draw(st.integers(3, 7))
    inputs, outputs = draw(st.sampled_from([(1, 1), (3, 7), (11, 70)]))
    shapes = [(samples, groups * channels, size, size) for channels in (inputs, outputs)]
    return conv_case(backend, *draw(factors(*shapes)), (3, 3), (1, 1), (1, 1), (1, 1), groups)


@given(st.data(), st.integers(2, 4) | st.just(18), st.sampled_from(test_fused.KEPT), st.booleans())
def test_the_fused_product_leaves_it_out_of_the_sum(backend, data, samples, kept, is_conv):
    sides = data.draw(test_fused.sides), data.draw(test_fused.sides)
    cases = convolutions(backend, samples) if is_conv else dense_cases(backend, samples, *sides)
    built, expected = data.draw(cases)
    scale = np.random.default_rng(0).integers(-4, 5, expected.shape[1:]).astype(np.float32) / 4
    (leaf,) = Tree(built, backend.put(scale)).leaves.values()
    test_fused.check(leaf, expected, kept, scale=scale)


@pytest.mark.parametrize(
    "shape",
    [(1100, 1, 3, 5), (3, 1, 1100, 9), (2, 1, 70, 5000), (200, 1, 270, 290), (5, 9, 300, 270)],
)
def test_past_one_slice_band_and_tile(backend, shape):
    *front, rows, columns = shape
    x, delta = normal(*front, columns), normal(*front, rows)
    built = per_sample.dense(backend.put(x), backend.put(delta))
    check(backend, built, reference.dense(wide(x), wide(delta)), normal(rows, columns))


@pytest.mark.parametrize(("positions", "side"), [(1, 0), (1, 1), (3, 0)])
@pytest.mark.parametrize(
    ("inputs", "scales"), [(1e-25, 1e25), (1e22, 1e-22), (1, 1e-22), (1, 1e21)]
)
def test_squares_that_leave_the_range_of_float32(backend, positions, side, inputs, scales):
    x, delta = pair = normal(20, positions, 50), normal(20, positions, 47)
    pair[side][:] *= np.float32(inputs)
    built = per_sample.dense(backend.put(x), backend.put(delta))
    check(
        backend, built, reference.dense(wide(x), wide(delta)), normal(47, 50) * np.float32(scales)
    )


def test_trees_and_a_high_snr():
    grads = {"a": [1e3 + normal(9, 4), None], "b": normal(9)}
    scale = {"b": 2, "a": (np.arange(4),), "unused": None}
    scaled = np.column_stack([wide(grads["a"][0]) * np.arange(4), 2 * wide(grads["b"])])
    assert gradvar.snr(grads, scale=scale).noise == pytest.approx(reference.snr(scaled)["noise"])
    np.testing.assert_allclose(gradvar.squared_norms(grads, scale=scale), (scaled**2).sum(1))


@pytest.mark.parametrize(
    ("scale", "message"),
    [
        ({"v": np.ones(4)}, r"scale\['w'\] is absent"),
        ({"w": None}, "is absent"),
        (np.ones(4), "nesting of grads"),
        ({"w": np.ones((9, 4))}, r"has shape \(9, 4\).*\(4,\)"),
        ({"w": np.full(4, np.inf)}, r"times scale\['w'\] holds NaN"),
    ],
)
def test_bad_scales(scale, message):
    with pytest.raises(ValueError, match=message):
        gradvar.snr({"w": normal(9, 4)}, scale=scale)
