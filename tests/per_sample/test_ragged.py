"""Ragged samples against the float64 reference, on every back end."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from test_per_sample import check, normal

import gradvar
from arrays import factors, laid_out, layouts, seeds, wide
from gradvar import per_sample
from gradvar._backend import describe
from gradvar.reference import per_sample as reference

KINDS = ["dense", "conv", "embedding", "bias", "scale"]


def build(backend, kind, x, delta, **ragged):
    """From arrays (rows, T, C), a parameter of C x C entries, and each row's gradient of it."""
    width, given_x, given_delta = x.shape[-1], backend.put(x), backend.put(delta)
    if kind == "dense":
        return per_sample.dense(given_x, given_delta, **ragged), reference.dense(
            wide(x), wide(delta)
        )
    if kind == "conv":
        x, delta = x.swapaxes(1, 2), delta.swapaxes(1, 2)
        built = per_sample.conv(backend.put(x), backend.put(delta), 3, padding=1, **ragged)
        return built, reference.conv(wide(x), wide(delta), [3], [1], [1], [1], 1)
    if kind == "embedding":
        indices = (1000 * abs(wide(x)[..., 0])).astype(int) % width
        built = per_sample.embedding(
            backend.put(indices), given_delta, width, padding_idx=0, **ragged
        )
        return built, reference.embedding(indices, wide(delta), width, 0)
    if kind == "bias":
        return per_sample.bias(given_delta, **ragged), wide(delta).sum(axis=1)
    return per_sample.scale(given_x, given_delta, **ragged), (wide(x) * wide(delta)).sum(axis=1)


@st.composite
def cases(draw, backend, kind, samples, width):
    rows, length = draw(st.integers(1, 3 * samples)), draw(st.integers(1, 3))
    generator = np.random.default_rng(draw(seeds))
    shares = generator.dirichlet(np.full(samples, draw(st.sampled_from([0.1, 10]))))
    ids = generator.choice(samples, rows, p=shares)
    ids = laid_out(ids.astype(draw(st.sampled_from(["int64", "int32", "int16"]))), draw(layouts))
    arrays = draw(factors(*[(rows, length, width)] * 2))
    built, each = build(backend, kind, *arrays, sample_ids=backend.put(ids), num_samples=samples)
    return built, reference.ragged(each, ids, samples)


@pytest.mark.parametrize("kind", KINDS)
@given(st.data(), st.integers(2, 5) | st.integers(33, 40), st.integers(2, 24))
def test_each_builder(backend, kind, data, samples, width):
    check(backend, *data.draw(cases(backend, kind, samples, width)))


@given(st.data(), st.integers(2, 6), st.integers(2, 40))
def test_ragged_and_plain_uses_add_up(backend, data, samples, width):
    kinds = st.sampled_from(["dense", "embedding"])
    ragged, expected = data.draw(cases(backend, data.draw(kinds), samples, width))
    arrays = data.draw(factors(*[(samples, 2, width)] * 2))
    plain, more = build(backend, data.draw(kinds), *arrays)
    check(backend, ragged + plain if data.draw(st.booleans()) else plain + ragged, expected + more)


@pytest.mark.parametrize("longest", [5, 64, 65, 300])
def test_short_samples_of_a_wide_layer_beside_a_long_one(backend, longest):
    ids = np.random.default_rng(0).permutation([7] * longest + [*range(8, 60)] * 2)
    arrays = normal(len(ids), 1, 131), normal(len(ids), 131)[:, None]
    built, each = build(backend, "dense", *arrays, sample_ids=ids, num_samples=70)
    check(backend, built, reference.ragged(each, ids, 70))


def test_rows_that_cancel_leave_an_exact_norm(backend):
    x, delta = np.ones((3, 200)), np.array([[1e9], [-1e9], [1]]) * np.ones(200)
    built = per_sample.dense(backend.put(x), backend.put(delta), sample_ids=[1] * 3, num_samples=2)
    assert built.squared_norms().tolist() == [0, 200 * 200]


def test_no_rows_at_all(backend):
    delta = backend.put(np.ones((1, 4)))
    none = {"sample_ids": [], "num_samples": 3}
    if backend.device == "cpu":
        delta, indices = delta[:0], np.zeros(0, int)
    else:
        indices = backend.put(np.zeros(1, int))
        delta.__cuda_array_interface__["shape"] = (0, 4)
        indices.__cuda_array_interface__["shape"] = (0,)
    check(backend, per_sample.dense(delta, delta, **none), np.zeros((3, 4, 4)))
    check(backend, per_sample.scale(delta, delta, **none), np.zeros((3, 4)))
    check(backend, per_sample.embedding(indices, delta, 5, **none), np.zeros((3, 5, 4)))


@pytest.mark.parametrize("samples", [9, 700])
def test_target_variance(backend, samples):
    ids, slopes = np.arange(2 * samples) ** 2 % samples, normal(4, samples)
    arrays = normal(len(ids), 1, 3), normal(len(ids), 3)[:, None]
    built, each = build(backend, "dense", *arrays, sample_ids=ids, num_samples=samples)
    expected = gradvar.target_variance(reference.ragged(each, ids, samples), slopes)
    assert gradvar.target_variance(built, slopes).plugin == pytest.approx(expected.plugin, rel=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_an_id_that_goes_bad_later_writes_nothing_out_of_bounds(backend, kind):
    ids = describe(backend.put(np.array([1, 10**6, -1])), "sample_ids")
    built, _ = build(backend, kind, *[normal(3, 1, 90)] * 2, sample_ids=ids, num_samples=2)
    for result in (built.materialize, built.sum, built.squared_norms):
        if backend.device == "cpu":
            with pytest.raises(ValueError, match="sample_ids holds 1000000"):
                result()
        else:  # a kernel cannot raise
            assert np.isnan(result()).any()


@pytest.mark.parametrize(
    ("ids", "samples", "message"),
    [
        ([0, 1, 2], 2, "sample_ids holds 2; with num_samples=2"),
        ([0, -1, 1], 2, "sample_ids holds -1"),
        ([0, 1], 2, "one entry for each of the 3 rows"),
        ([[0, 1, 1]], 2, "one id for each row"),
        (0, 2, "one id for each row"),
        ([0.0, 1, 1], 2, "sample_ids must hold integers"),
        ([True, False, True], 2, "sample_ids must hold integers"),
        ([0, 1, 1], None, "sample_ids and num_samples together"),
        (None, 3, "sample_ids and num_samples together"),
        ([0, 1, 1], 2.0, "num_samples must be an integer"),
        ([0, 1, 1], 2**31, "num_samples must be at most"),
    ],
)
def test_bad_input(ids, samples, message):
    with pytest.raises((ValueError, TypeError), match=message):
        per_sample.bias(np.ones((3, 2)), sample_ids=ids, num_samples=samples)
