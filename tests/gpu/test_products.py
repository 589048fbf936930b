"""The ways in which only a GPU makes a product: tensor cores, planes, parts and sorted chunks."""

import contextlib

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gradvar
from arrays import laid_out, layouts, seeds, wide
from backends import GPUS, only
from gradvar import per_sample
from gradvar._backend import describe
from gradvar.reference import per_sample as reference

pytestmark = only(["emulator", *GPUS])
OPERANDS = [np.float16, ml_dtypes.bfloat16, np.float32]


def as_tf32(values):
    return ((values.view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32)


def normal(dtype, *shape, seed=0):
    """Values that tensor cores take as they are."""
    values = (0.3 + np.random.default_rng([seed, *shape]).standard_normal(shape)).astype(dtype)
    return as_tf32(values) if dtype == np.float32 else values


def allowing_tf32(gradients):
    return gradients._scaled(1, allow_tf32=True)


def dense(backend, x, delta, **ragged):
    return allowing_tf32(per_sample.dense(backend.put(x), backend.put(delta), **ragged))


@contextlib.contextmanager
def launching(backend, emulator, *kernels, but=None):
    """A card has other plans than the emulator, and keeps no list."""
    emulator.launched.clear()
    yield
    if backend.name == "emulator":
        assert set(kernels) <= set(emulator.launched)
        assert not [name for name in emulator.launched if but and but in name]


def check_norms(gradients, expected):
    norms = np.square(expected).reshape(len(expected), -1).sum(axis=1)
    np.testing.assert_allclose(gradients.squared_norms(), norms, rtol=2e-6)


def check(backend, gradients, expected):
    step, weights = 2e-6 * np.abs(expected).max(), np.linspace(-1.1, 2, len(expected))
    np.testing.assert_allclose(gradients.materialize(), expected, rtol=0, atol=step)
    check_norms(gradients, expected)
    total = gradients.sum(backend.put(weights))
    np.testing.assert_allclose(total, (expected.T @ weights).T, rtol=0, atol=step * len(expected))
    spread = np.sqrt(gradvar.moments(gradients).variance)
    np.testing.assert_allclose(spread, expected.std(axis=0, ddof=1), rtol=0, atol=step)


# Multiples of 8 can be loaded 16 bytes at a time.
sizes = st.sampled_from([1, 7, 48, 64, 75, 136, 139])


@pytest.mark.parametrize("dtype", OPERANDS)
@settings(max_examples=12)
@given(sizes, sizes, st.sampled_from([16, 33, 72, 136]), layouts, layouts, seeds)
def test_dense(backend, emulator, dtype, rows, columns, length, first, second, seed):
    x = laid_out(normal(dtype, 3, length, columns, seed=seed), first)
    delta = laid_out(normal(dtype, 3, length, rows, seed=seed + 1), second)
    with launching(backend, emulator, "product_matrix_tensor"):
        check(backend, dense(backend, x, delta), reference.dense(wide(x), wide(delta)))


@pytest.mark.parametrize("dtype", OPERANDS)
@pytest.mark.parametrize("left", ["dense", "last two swapped"])
@pytest.mark.parametrize("right", ["dense", "last two swapped"])
def test_runs_in_each_direction(backend, emulator, dtype, left, right):
    x, delta = laid_out(normal(dtype, 2, 136, 48), right), laid_out(normal(dtype, 2, 136, 72), left)
    with launching(backend, emulator, "per_sample_norms_tensor", "per_sample_fused_tensor"):
        check(backend, dense(backend, x, delta), reference.dense(wide(x), wide(delta)))


@contextlib.contextmanager
def executing(backend, emulator, instruction, is_expected=True):
    """Both by the plain product and by the fused ones."""
    before = emulator.executed(instruction) if backend.name == "emulator" else None
    yield
    if before:
        after = emulator.executed(instruction)
        assert [a > b for a, b in zip(after, before, strict=True)] == [is_expected] * 2


def as_block(values, layout):
    """Aligned, in an array whose other entries are NaN."""
    values = values if layout == "dense" else values.mT
    larger = np.full((len(values), *(size + 16 for size in values.shape[1:])), np.nan, values.dtype)
    larger[:, 8:-8, 8:-8] = values
    return larger[:, 8:-8, 8:-8] if layout == "dense" else larger[:, 8:-8, 8:-8].mT


@pytest.mark.parametrize(
    ("dtype", "layout", "allows_tf32"),
    [(dtype, layout, True) for dtype in OPERANDS for layout in ("dense", "last two swapped")]
    + [(np.float32, "dense", False), (np.float64, "dense", False)],
)
@settings(max_examples=3)
@given(*[st.sampled_from([56, 8, 136])] * 2, st.sampled_from([520, 64, 136]), seeds)
def test_the_strided_loop(backend, emulator, dtype, layout, allows_tf32, rows, more, length, seed):
    """The longest sums go round all the stages, and end within a slab."""
    x = as_block(normal(dtype, 2, length, 48 + more, seed=seed), layout)
    delta = as_block(normal(dtype, 2, length, rows, seed=seed + 1), layout)
    built = per_sample.dense(backend.put(x), backend.put(delta))._scaled(-0.5, allows_tf32)
    with executing(backend, emulator, "async_copies"):
        check(backend, built, -0.5 * reference.dense(wide(x), wide(delta)))


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("shape", [(50,), (5, 24)])
def test_a_sum_takes_adjacent_samples_as_one(backend, dtype, shape):
    """The emulator's small buffer leaves no room to sum this parameter in parts."""
    x, delta = normal(dtype, *shape, 128), normal(dtype, *shape, 136)
    expected = reference.dense(wide(x), wide(delta)).sum(axis=0)
    found = per_sample.dense(backend.put(x), backend.put(delta)).sum()
    np.testing.assert_allclose(found, expected, rtol=0, atol=2e-6 * np.abs(expected).max())


@pytest.mark.parametrize("dtype", [*OPERANDS, np.float64])
@pytest.mark.parametrize("layout", ["dense", "last two swapped"])
def test_rows_of_odd_length_take_wide_loads(backend, emulator, dtype, layout):
    """As those of GPT-2's 50257 logits do. Each starts at another offset within 16 bytes."""
    length, rows = (37, 281) if layout == "dense" else (281, 37)
    x, delta = normal(dtype, 2, length, 72), normal(dtype, 2, length, rows)
    x, delta = laid_out(x, layout), laid_out(delta, layout)
    with executing(backend, emulator, "funnel_shifts", is_expected=x.itemsize == 2):
        check(backend, dense(backend, x, delta), reference.dense(wide(x), wide(delta)))


@pytest.mark.parametrize("layout", ["dense", "last two swapped"])
def test_unaligned_rows_that_are_converted(backend, layout):
    x = laid_out(normal(np.float16, 1, 259, 263), layout)
    delta = laid_out(normal(np.float64, 1, 259, 257), layout)
    for other in (delta, delta.astype(np.float32, order="K")):
        found = per_sample.dense(backend.put(x), backend.put(other)).materialize()
        np.testing.assert_allclose(found, wide(other).mT @ wide(x), rtol=0, atol=2e-4)


@settings(max_examples=10)
@given(st.sampled_from(OPERANDS), st.integers(1, 2), st.integers(1, 2), layouts, layouts)
def test_convolutions(backend, emulator, dtype, groups, stride, first, second):
    x = laid_out(normal(dtype, 2, 9 * groups, 8 * stride, 5 * stride), first)
    delta = laid_out(normal(dtype, 2, 40 * groups, 8, 5), second)
    options = {"stride": stride, "padding": 1, "groups": groups}
    built = per_sample.conv(backend.put(x), backend.put(delta), 3, **options)
    expected = reference.conv(wide(x), wide(delta), (3, 3), (stride,) * 2, (1, 1), (1, 1), groups)
    with launching(backend, emulator, "product_matrix_tensor"):
        check(backend, allowing_tf32(built), expected)


@pytest.mark.parametrize("dtype", OPERANDS)
@pytest.mark.parametrize("middle", [(), (17,)])
def test_ragged_samples(backend, emulator, dtype, middle):
    ids = np.random.default_rng(0).choice([0, 1, 3], 9 if middle else 150)
    x, delta = normal(dtype, len(ids), *middle, 48), normal(dtype, len(ids), *middle, 50)
    rows = reference.dense(wide(x), wide(delta))
    expected = np.stack([rows[ids == n].sum(axis=0) for n in range(4)])
    with launching(backend, emulator, "product_matrix_tensor"):
        check(
            backend, dense(backend, x, delta, sample_ids=backend.put(ids), num_samples=4), expected
        )
    ids[-1] = 4  # a described array is not checked, as one that has changed since is not
    stray = dense(backend, x, delta, sample_ids=describe(backend.put(ids), "ids"), num_samples=4)
    assert np.isnan(stray.squared_norms()).tolist() == [True, False, False, False]


def test_a_long_sum_does_not_shrink(backend):
    x = np.abs(normal(np.float16, 1, 20000, 8))
    exact = reference.dense(wide(x), wide(x))
    assert abs(np.mean(dense(backend, x, x).materialize() / exact - 1)) < 5e-7


def test_float32_is_rounded_only_if_that_is_allowed(backend):
    x = np.random.default_rng(0).standard_normal((2, 40, 30), np.float32)
    exact = per_sample.dense(backend.put(x), backend.put(x))
    for built, seen in ((exact, x), (allowing_tf32(exact), as_tf32(x))):
        expected = reference.dense(wide(seen), wide(seen))
        np.testing.assert_allclose(built.materialize(), expected, rtol=0, atol=3e-5)


@pytest.mark.parametrize("size", [1e-30, 1e-20, 1e25, 1e36])
@pytest.mark.parametrize("dtype", OPERANDS[1:])
def test_squares_that_leave_float32(backend, dtype, size):
    x, delta = normal(dtype, 2, 70, 20), (size * wide(normal(dtype, 2, 70, 30))).astype(dtype)
    built = per_sample.dense(backend.put(x), backend.put(delta))
    check_norms(built, reference.dense(wide(x), wide(delta)))


@pytest.mark.parametrize("dtype", [*OPERANDS[1:], np.float64])
@pytest.mark.parametrize("tables", [1, 2, 3])
def test_a_tied_table_whose_tokens_repeat(backend, emulator, dtype, tables):
    hidden, logits = normal(dtype, 3, 40, 70), normal(dtype, 3, 40, 150)
    tied = per_sample.dense(backend.put(hidden), backend.put(logits))._scaled(0.5)
    expected = 0.5 * reference.dense(wide(hidden), wide(logits))
    for table in range(tables):
        tokens = np.minimum(np.random.default_rng(table).zipf(1.3, (3, 30)) - 1, 149)
        rows, skipped = normal(np.float32, 3, 30, 70, seed=table), [None, 0, 149][table]
        tied += per_sample.embedding(
            backend.put(tokens), backend.put(rows), 150, padding_idx=skipped
        )
        expected += reference.embedding(tokens, wide(rows), 150, skipped)
    check(backend, tied, expected)
    with launching(backend, emulator, but="scatter"):
        assert gradvar.snr(tied) == pytest.approx(gradvar.snr(expected), rel=1e-5)


@pytest.mark.parametrize(
    ("dtype", "samples", "length", "width"),
    [(np.float16, 1, 136, 1300), (np.float32, 2, 100, 650), (np.float64, 1, 70, 900)],
    ids=["two tiles", "planes", "float64"],
)
def test_gram_matrices(backend, emulator, dtype, samples, length, width):
    x, delta = normal(dtype, samples, length, width), normal(dtype, samples, length, width + 4)
    with launching(backend, emulator, "per_sample_gram_parts"):
        built = per_sample.dense(backend.put(x), backend.put(delta))
        check_norms(built, wide(delta).mT @ wide(x))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_symmetric_product_of_several_tiles(backend, dtype):
    x = normal(dtype, 150, 301)
    np.testing.assert_allclose(gradvar.gram(backend.put(x)), wide(x) @ wide(x).T, 0, 3e-4)


@pytest.mark.parametrize(("uses", "tables"), [(1, 0), (2, 0), (2, 3), (7, 0), (0, 2)])
def test_only_the_sample_that_cancels_needs_float64(backend, emulator, uses, tables):
    """With seven uses the terms no longer fit one launch's parameters."""
    side, terms, expected = 1000, [], 0
    for use in range(uses):
        x, delta = (normal(np.float16, 3, 2, side + more, seed=use) for more in (0, 10))
        x[1, 1], delta[1, 1] = x[1, 0], -1.001 * delta[1, 0]
        terms.append(per_sample.dense(backend.put(x), backend.put(delta)))
        expected += reference.dense(wide(x), wide(delta))
    for table in range(tables):
        tokens, rows = np.full((3, 2), 70 * table), normal(np.float16, 3, 2, side, seed=table)
        rows[1, 1] = -1.001 * rows[1, 0]
        terms.append(per_sample.embedding(backend.put(tokens), backend.put(rows), side + 10))
        expected += reference.embedding(tokens, wide(rows), side + 10, None)
    with launching(backend, emulator, "per_sample_redo_f64", but="reduce_norms"):
        check_norms(sum(terms[1:], terms[0]), expected)


def long_samples(backend, dtype, lengths, columns, rows):
    """A dense layer's gradients, ragged if the lengths differ, and the same formed as flat rows."""
    ids, count = np.repeat(range(len(lengths)), lengths), len(lengths)
    x, delta = normal(dtype, len(ids), columns), normal(dtype, len(ids), rows)
    formed = reference.ragged(reference.dense(wide(x), wide(delta)), ids, count).reshape(count, -1)
    if len(set(lengths)) > 1:
        owners = {"sample_ids": backend.put(ids), "num_samples": count}
        return per_sample.dense(backend.put(x), backend.put(delta), **owners), formed
    factors = (backend.put(each.reshape(count, lengths[0], -1)) for each in (x, delta))
    return per_sample.dense(*factors), formed


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("lengths", [(89, 89, 89), (70, 195, 0, 2)])
def test_inner_products_of_long_samples(backend, emulator, dtype, lengths):
    """Warps add up the positions' products with a direction."""
    built, rows = long_samples(backend, dtype, lengths, 30, 32)
    exact, direction = rows @ rows.T, rows[1].reshape(32, 30).astype(dtype)
    with launching(backend, emulator, "inner_sum_runs_f64", "reduce_row_dots"):
        found = gradvar.dot(built, backend.put(direction))
    np.testing.assert_allclose(found, exact[1], rtol=0, atol=1e-6 * exact.max())


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("lengths", [(20, 20, 20), (40, 3, 17)])
def test_the_gram_matrix_of_long_samples(backend, emulator, dtype, lengths):
    built, rows = long_samples(backend, dtype, lengths, 200, 210)
    with launching(backend, emulator, f"inner_sum_runs_f{np.finfo(dtype).bits}"):
        found = gradvar.gram(built._scaled(3))
    exact = 9 * rows @ rows.T
    np.testing.assert_allclose(found, exact, rtol=0, atol=1e-6 * exact.max())


@pytest.mark.parametrize("count", [2048, 2049, 35000])
def test_tokens_past_one_chunk_and_one_merge(backend, count):
    tokens = np.random.default_rng(count).integers(300, size=(count, 1))
    delta, ids = normal(np.float64, count, 1, 2), np.arange(count) * 7 % 5
    ragged = {"sample_ids": backend.put(ids), "num_samples": 5, "padding_idx": 3}
    expected = np.zeros((5, 300, 2))
    np.add.at(expected, (ids, tokens[:, 0]), delta[:, 0] * (tokens != 3))
    check_norms(
        per_sample.embedding(backend.put(tokens), backend.put(delta), 300, **ragged), expected
    )
