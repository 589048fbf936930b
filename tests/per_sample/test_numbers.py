"""Inputs that break packages of this kind: cancellation, range, strides and size."""

import math
import mmap

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import gradvar
from arrays import wide
from backends import CPUS, only
from gradvar import per_sample
from gradvar.reference import per_sample as reference


def as_every_kind(backend, samples):
    """One parameter whose gradients are `samples`, through each algorithm."""
    column = samples.reshape(-1, 1)
    ones, put = np.ones_like(column), backend.put
    padded = np.stack([column, 0 * column], axis=1)
    return [
        put(samples),
        per_sample.dense(put(column), put(ones)),
        per_sample.dense(put(ones), put(column)),
        per_sample.dense(put(padded), put(np.ones_like(padded))),
        per_sample.conv(put(padded.swapaxes(1, 2)), put(ones[:, None]), 1, stride=2),
        per_sample.embedding(put(np.zeros(len(column), int)), put(column), 1),
        per_sample.scale(put(padded), put(np.ones_like(padded))),
    ]


@pytest.mark.parametrize("repeats", [1, 20])
@pytest.mark.parametrize(
    "samples",
    [
        np.float32([10000, 10001, 10002]),
        np.float16([300, -300]),
        np.float32([1e19, -1e19] * 500),
        np.float32([1e-20, -1e-20]),
        np.float32([1e-30, -1e-30]),
        np.float16([6e-8, -6e-8]),
    ],
    ids=lambda samples: f"{samples.dtype} {samples[0]:g}",
)
def test_variances_survive_cancellation_and_range(backend, samples, repeats):
    samples = np.tile(samples, repeats if len(samples) < 100 else 1)
    expected = pytest.approx(wide(samples).var(ddof=1), rel=1e-6, abs=0)
    for gradients in as_every_kind(backend, samples):
        assert gradvar.moments(gradients).variance.item() == expected
        assert gradvar.snr(gradients).noise == expected
        np.testing.assert_allclose(gradvar.squared_norms(gradients), wide(samples) ** 2, rtol=1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("count", [3, 37])
def test_a_constant_has_exactly_no_variance(backend, dtype, count):
    constant = np.full(count, 0.1, dtype)
    product = per_sample.dense(*[backend.put(np.full((count, 20), 0.1, dtype))] * 2)
    for gradients in [*as_every_kind(backend, constant), product]:
        moments = gradvar.moments(gradients)
        moments.update(gradients)
        moments.merge(gradvar.moments(gradients))
        assert not moments.variance.any()
        assert (moments.snr, moments.snr.noise_scale, moments.snr.resolved) == (math.inf, 0, True)


@pytest.mark.parametrize("ratio", [1, 2.5, 10, 90, 300, 1e4])
@pytest.mark.parametrize("middle", [(), (5,)])
def test_factored_variances_are_right_at_any_mean(backend, ratio, middle):
    generator = np.random.default_rng(1)
    # Only some rows have the large mean, so that both precisions meet in one result.
    spread = np.where(np.arange(24) % 5, 1 / ratio, 1)
    x = (1.1 + generator.standard_normal((48, *middle, 40)) / ratio).astype(np.float32)
    delta = (0.7 + generator.standard_normal((48, *middle, 24)) * spread).astype(np.float32)
    expected = reference.dense(wide(x), wide(delta)).var(axis=0, ddof=1)
    for step in (48, 24, 1):
        moments = gradvar.Moments()
        for first in range(0, 48, step):
            moments.update(
                per_sample.dense(*(backend.put(a[first : first + step]) for a in (x, delta)))
            )
        np.testing.assert_allclose(moments.variance, expected, rtol=1e-4)


@pytest.mark.parametrize(("left", "right"), [(1e-24, 1e20), (1e25, 1e-22), (1, 1)])
def test_gram_matrices_that_cancel_or_leave_the_range(backend, left, right):
    generator = np.random.default_rng(2)
    x = np.repeat(right * generator.standard_normal((3, 1, 200)), 2, axis=1).astype(np.float32)
    delta = left * generator.standard_normal((3, 1, 200))
    delta = np.concatenate([delta, -delta * (1.0001 if left == 1 else 3)], axis=1).astype(
        np.float32
    )
    expected = np.square(reference.dense(wide(x), wide(delta))).sum(axis=(1, 2))
    norms = per_sample.dense(backend.put(x), backend.put(delta)).squared_norms()
    np.testing.assert_allclose(norms, expected, rtol=1e-6)


def test_the_smallest_cases_by_hand(backend):
    result = gradvar.snr(backend.put([1, 3]))
    assert (result.noise, result.signal, result.noise_scale, result.count) == (2, 3, 2 / 3, 2)
    assert (result, result.plugin) == (1.5, 4)
    result = gradvar.snr(backend.put([1, -1]))
    assert (result.noise, result.signal, result.resolved, result.noise_scale) == (
        2,
        -1,
        False,
        math.inf,
    )
    result = gradvar.snr(backend.put([0, 0, 0, 0]))
    assert math.isnan(result)
    assert not result.resolved


def test_layers_by_hand(backend):
    def put(values):
        return backend.put(np.array(values))

    signal = put([[[1, 2, 3]]])
    assert per_sample.conv(
        signal, put([[[1, 1, 1]]]), 2, padding="same"
    ).materialize().tolist() == [[[[6, 5]]]]
    assert per_sample.conv(signal, put([[[1]]]), 2, dilation=2).materialize().tolist() == [
        [[[1, 3]]]
    ]
    table = per_sample.embedding(
        put([[0, 1, 1], [2, 0, 0]]), put(np.ones((2, 3, 1))), 3, padding_idx=0
    )
    assert table.squared_norms().tolist() == [4, 1]
    twice = per_sample.dense(put([[1], [3]]), put([[2], [2]])) + per_sample.dense(
        put([[2], [6]]), put([[1], [1]])
    )
    assert twice.squared_norms().tolist() == [16, 144]


@only(CPUS)
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_broadcast_misaligned_and_read_only_views(backend, dtype):
    values = np.random.default_rng(3).standard_normal((20, 70)).astype(dtype)
    misaligned = np.frombuffer(b"\0" + values.tobytes(), dtype, offset=1).reshape(values.shape)
    records = np.zeros(values.shape, [("flag", "u1"), ("value", dtype)])
    records["value"] = values
    broadcasts = [np.broadcast_to(part, values.shape) for part in (values[:1], values[:, :1])]
    for view in (misaligned, records["value"], *broadcasts):
        for wrap in (lambda a: a, lambda a: per_sample.dense(a, a)):
            ours, dense = wrap(view), wrap(view.copy())
            np.testing.assert_allclose(
                gradvar.squared_norms(ours), gradvar.squared_norms(dense), rtol=1e-14
            )
            np.testing.assert_allclose(
                gradvar.moments(ours).variance, gradvar.moments(dense).variance, rtol=1e-14
            )


def test_more_rows_than_a_grid_has_in_y(backend):
    values = np.random.default_rng(4).standard_normal((70_000, 3)).astype(np.float32)
    np.testing.assert_allclose(
        gradvar.moments(backend.put(values)).variance, wide(values).var(axis=0, ddof=1), rtol=1e-12
    )
    norms = np.square(wide(values)).sum(axis=1)
    np.testing.assert_allclose(gradvar.squared_norms(backend.put(values)), norms, rtol=1e-14)
    np.testing.assert_allclose(
        per_sample.dense(*[backend.put(values)] * 2).squared_norms(), norms**2, rtol=1e-14
    )


@only([*CPUS, "emulator"])
@pytest.mark.parametrize("far_axis", [0, 1, 2])
def test_a_small_view_with_offsets_past_2_to_the_31(backend, far_axis):
    memory = mmap.mmap(
        -1, 2**34 + 2**20, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x4000
    )  # MAP_NORESERVE
    strides = [400, 40, 4]
    strides[far_axis] = 2**33 + 4096
    view = as_strided(np.frombuffer(memory, np.float32), (3, 3, 3), strides)
    view[...] = np.random.default_rng(5).standard_normal(view.shape)
    given = view
    if backend.name == "emulator":  # whose device memory is the host's
        given = type("Far", (), {"__cuda_array_interface__": view.__array_interface__})()
    np.testing.assert_allclose(
        gradvar.moments(given).variance, wide(view).var(axis=0, ddof=1), rtol=1e-12
    )
    np.testing.assert_allclose(gradvar.squared_norms(given), np.square(wide(view)).sum(axis=(1, 2)))
    np.testing.assert_allclose(
        per_sample.dense(given, given).materialize(),
        reference.dense(wide(view), wide(view)),
        atol=1e-5,
    )


@pytest.mark.parametrize("index", [-1, 5, 2**40])
def test_an_index_out_of_range_is_refused(backend, index):
    indices, delta = np.array([[1, 2], [index, 0]]), backend.put(np.ones((2, 2, 3)))
    with pytest.raises(ValueError, match=f"indices holds {index}; with num_embeddings=5"):
        per_sample.embedding(backend.put(indices), delta, 5)


@pytest.mark.parametrize("uses", [1, 2])
def test_an_index_that_goes_bad_later_writes_nothing_out_of_bounds(backend, uses):
    indices = gradvar._backend.arrays.describe(
        backend.put(np.array([[1, 2], [10**6, 0]])), "indices"
    )
    built = per_sample.embedding(indices, backend.put(np.ones((2, 2, 300))), 500)
    built = built + built if uses == 2 else built
    for result in (built.materialize, built.sum, built.squared_norms):
        if backend.device == "cpu":
            with pytest.raises(ValueError, match="indices holds 1000000"):
                result()
        else:  # a kernel cannot raise
            assert np.isnan(result()).any()
    with pytest.raises(ValueError, match=r"indices holds|NaN"):
        gradvar.moments(built)
