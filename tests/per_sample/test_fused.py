"""The fused product against the float64 reference, on every back end."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from test_per_sample import conv_case, dense_cases, embedding_cases, normal
from test_ragged import cases as ragged_cases

import gradvar
from arrays import factors, wide
from backends import CPUS, only
from gradvar import per_sample
from gradvar._backend import _native
from gradvar._core import Accumulator
from gradvar.reference import per_sample as reference

KEPT = ["nothing", "variances", "groups", "both"]
FACTOR, OFFSET = -3.0, 32000  # so that most parameters wrap around the buckets

counts = st.integers(1, 5) | st.integers(17, 36)
sides = st.integers(1, 20) | st.integers(46, 80)  # the emulated GPU forms a small parameter


def fused(gradients, kept, rounds=1):
    """The sum, the norms, and this parameter's part of the moments after that many batches."""
    device, size = gradients._device(), int(np.prod(gradients.shape[1:]))
    total = device.empty(gradients.shape[1:], gradients._dtype)
    norms = device.empty(gradients.shape[:1], "float64")
    state = (
        None if kept == "nothing" else Accumulator.empty(device, OFFSET + size, kept != "groups")
    )
    if kept == "variances":
        state.groups = None
    for _ in range(rounds):
        terms = [term.scaled(FACTOR) for term in gradients._terms]
        _native.fused_product(device, terms, total, norms, 0, state, OFFSET)
        if state:
            state.count += len(gradients)
    found = {"sum": device.download(total), "norms": device.download(norms)}
    for name in ("mean", "deviations", "groups") if state else ():
        if tensor := getattr(state, name):
            found[name] = device.download(tensor)[0 if name == "groups" else OFFSET :]
    return found


def groups_of(gradients):
    """As docs/snr.md describes them."""
    index = np.arange(OFFSET, OFFSET + gradients.shape[1], dtype=np.uint32)
    bits = index * np.uint32(0x9E3779B1)
    bits = (bits ^ bits >> 15) * np.uint32(0x85EBCA6B)
    signs = np.where((bits ^ bits >> 13) * np.uint32(0xC2B2AE35) >> 31, -1, 1)
    buckets, energies = min(OFFSET + gradients.shape[1], 32768), np.zeros(16)
    sums = np.zeros((16, buckets))
    for sample, gradient in enumerate(gradients):
        energies[sample % 16] += gradient @ gradient
        sums[sample % 16] += np.bincount(index % 32768, signs * gradient, buckets)
    return energies, sums.ravel()


def check(gradients, expected, kept, rounds=2, scale=1):
    found = fused(gradients, kept, rounds)
    tolerance = 2e-6 if found["sum"].dtype == np.float32 else 1e-13
    step = tolerance * (np.abs(expected).max() + 1)
    np.testing.assert_allclose(found["sum"], expected.sum(0), rtol=0, atol=step * len(expected))
    batch = FACTOR * (expected * scale).reshape(len(expected), -1)
    norms, step = np.square(batch).sum(1), abs(FACTOR) * step
    np.testing.assert_allclose(found["norms"], norms, rtol=10 * tolerance, atol=tolerance)
    seen = np.concatenate([batch] * rounds)
    if kept != "nothing":
        np.testing.assert_allclose(found["mean"], seen.mean(0), rtol=0, atol=step)
    if kept in ("variances", "both"):
        variance = seen.var(0)
        error = np.abs(found["deviations"] / len(seen) - variance)
        assert (error <= 50 * tolerance * variance + step * np.sqrt(variance) + step**2).all()
    if kept in ("groups", "both"):
        energies, sums = groups_of(seen)
        np.testing.assert_allclose(found["groups"][:16], energies, 10 * tolerance, tolerance)
        np.testing.assert_allclose(found["groups"][16:], sums, rtol=0, atol=step * len(seen))


@given(st.data(), counts, sides, sides, st.sampled_from(KEPT))
def test_dense(backend, data, samples, rows, columns, kept):
    check(*data.draw(dense_cases(backend, samples, rows, columns)), kept)


@given(st.data(), counts, st.integers(46, 80), st.integers(46, 80), st.sampled_from(KEPT))
def test_a_head_with_the_lookups_of_its_table(backend, data, samples, rows, columns, kept):
    head, of_head = data.draw(dense_cases(backend, samples, rows, columns))
    table, of_table = data.draw(embedding_cases(backend, samples, rows, columns))
    check(head + table, of_head + of_table, kept)


@given(st.data(), st.integers(1, 4) | st.just(18), st.integers(1, 2), st.sampled_from(KEPT))
def test_conv(backend, data, samples, groups, kept):
    axes = data.draw(st.integers(1, 2))

    def each(low, high):
        return np.array(data.draw(st.lists(st.integers(low, high), min_size=axes, max_size=axes)))

    kernel, stride, padding, dilation = each(2, 3), each(1, 2), each(0, 2), each(1, 2)
    span = (kernel - 1) * dilation + 1
    sizes = np.maximum(span - 2 * padding, 1) + each(0, [12, 3][axes - 1])
    results = (sizes + 2 * padding - span) // stride + 1
    inputs, outputs = data.draw(st.sampled_from([(1, 1), (3, 7), (23, 35), (11, 70)]))
    x, delta = data.draw(
        factors((samples, groups * inputs, *sizes), (samples, groups * outputs, *results))
    )
    check(*conv_case(backend, x, delta, kernel, stride, padding, dilation, groups), kept)


@given(st.data(), st.sampled_from(["dense", "conv"]), counts, sides, st.sampled_from(KEPT))
def test_ragged(backend, data, kind, samples, width, kept):
    check(*data.draw(ragged_cases(backend, kind, samples, width)), kept)


@pytest.mark.parametrize("kept", KEPT)
@pytest.mark.parametrize(
    ("samples", "length", "rows", "columns"),
    [(3, 300, 50, 45), (19, 30, 200, 270), (300, 9, 47, 50), (4200, 1, 3, 5), (4200, 2, 5, 3)],
    ids=["long samples", "tiles", "slabs", "rounds of rank one", "rounds"],
)
def test_past_one_block_tile_slab_and_round(backend, kept, samples, length, rows, columns):
    if backend.name == "emulator":
        rows, columns = min(rows, 70), min(columns, 70)
    x, delta = normal(samples, length, columns), normal(samples, length, rows)
    built = per_sample.dense(backend.put(x), backend.put(delta))
    check(built, reference.dense(wide(x), wide(delta)), kept, rounds=1)


@pytest.mark.parametrize("ratio", [1, 90, 300, 1e4])
@pytest.mark.parametrize("kind", ["dense", "conv"])
def test_variances_are_right_at_any_mean(backend, ratio, kind):
    generator = np.random.default_rng(1)
    # Only the first rows have the large mean, so that both precisions meet in one result.
    spread = np.where(np.arange(200) < 50, 1 / ratio, 1)
    x = (1.1 + generator.standard_normal((20, 6, 12)) / ratio).astype(np.float32)
    delta = (0.7 + generator.standard_normal((20, 6, 200)) * spread).astype(np.float32)
    if kind == "dense":
        built = per_sample.dense(backend.put(x), backend.put(delta))
        expected = reference.dense(wide(x), wide(delta))
    else:
        images = x.swapaxes(1, 2), delta.swapaxes(1, 2)
        built, expected = conv_case(backend, *images, [3], [1], [1], [1], 1)
    variance = FACTOR**2 * expected.var(axis=0).ravel()
    np.testing.assert_allclose(fused(built, "both")["deviations"] / 20, variance, rtol=1e-4)
    check(built, expected, "both")


@pytest.mark.parametrize(
    ("left", "right"), [(1e-15, 1e-17), (1e10, 1e9), (1e30, 1e-28), (1e-30, 1e30)]
)
@pytest.mark.parametrize("extreme", [slice(None), slice(7, 8)], ids=["all samples", "one"])
def test_gradients_whose_squares_leave_float32(backend, left, right, extreme):
    x, delta = normal(20, 40, 45), normal(20, 40, 50)
    x[extreme] *= right
    delta[extreme] *= left
    expected = FACTOR * reference.dense(wide(x), wide(delta)).reshape(20, -1)
    found = fused(per_sample.dense(backend.put(x), backend.put(delta)), "both")
    np.testing.assert_allclose(found["norms"], np.square(expected).sum(1), rtol=1e-6)
    variance, size = expected.var(axis=0), np.abs(expected).max()
    np.testing.assert_allclose(found["deviations"] / 20, variance, 1e-4, (1e-3 * size) ** 2)
    np.testing.assert_allclose(found["groups"][16:], groups_of(expected)[1], 0, 1e-5 * size)


def test_a_constant_has_exactly_no_variance(backend):
    x, delta = (backend.put(np.repeat(normal(1, 7, n), 19, axis=0)) for n in (45, 50))
    assert not fused(per_sample.dense(x, delta), "both", rounds=2)["deviations"].any()


def test_a_sample_that_is_not_finite_spoils_only_its_own_norm(backend):
    x, delta = normal(5, 40, 45), normal(5, 40, 50)
    x[2, 3, 4] = np.inf
    found = fused(per_sample.dense(backend.put(x), backend.put(delta)), "variances")
    assert np.isfinite(found["norms"]).tolist() == [True, True, False, True, True]
    assert (np.isfinite(found["sum"]) == (np.arange(45) != 4)).all()


@only(CPUS)
@pytest.mark.parametrize("shape", [(40, 70, 400, 300), (600, 20, 30, 40)], ids=["tiles", "slabs"])
def test_no_bit_depends_on_the_threads(backend, monkeypatch, shape):
    samples, length, rows, columns = shape
    built = per_sample.dense(normal(samples, length, columns), normal(samples, length, rows))
    results = []
    for threads in ("1", "2", "7"):
        monkeypatch.setenv("GRADVAR_NUM_THREADS", threads)
        results.append({**fused(built, "both"), "product": built.sum()})
    np.testing.assert_equal(results[1:], results[:-1])


@only(CPUS)
def test_a_tied_table_whose_tokens_repeat(backend):
    generator = np.random.default_rng(0)
    hidden, logits, rows = normal(20, 9, 70), normal(20, 9, 210), normal(20, 30, 70)
    indices = np.minimum(generator.zipf(1.3, (20, 30)) - 1, 209)
    tied = per_sample.dense(hidden, logits)
    expected = reference.dense(wide(hidden), wide(logits))
    for tokens, padding in ((indices, None), (209 - indices, 209)):
        tied += per_sample.embedding(tokens, rows, 210, padding_idx=padding)
        expected += reference.embedding(tokens, wide(rows), 210, padding)
    np.testing.assert_allclose(gradvar.moments(tied).variance, expected.var(0, ddof=1), rtol=1e-5)


def test_only_products_are_fused():
    with pytest.raises(ValueError, match="only GRADVAR_DENSE and GRADVAR_CONV"):
        fused(per_sample.bias(normal(3, 4)), "nothing")
