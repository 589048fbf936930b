"""The transform's values on every back end, against its matrix."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gradvar
from arrays import float_dtypes, laid_out, layouts, seeds, wide
from backends import CPUS, FLOATS, GPUS, only
from gradvar._backend import arrays
from gradvar.reference import fwht as reference

HALVES = [np.float16, ml_dtypes.bfloat16]


def fetched(array):
    return wide(arrays.to_host(arrays.describe(array, "array")))


def integers(shape, dtype, seed=0):
    """Their sums are exact in float32, so a result has one right value in any dtype."""
    return np.random.default_rng(seed).integers(-3, 4, shape, np.int8).astype(dtype)


def assert_exact(result, x, axis=-1):
    expected = wide(reference.fwht(x, axis).astype(x.dtype))
    assert result.shape == expected.shape
    assert np.count_nonzero(fetched(result) != expected) == 0


@st.composite
def shapes(draw):
    """A shape, and the axis that has a power of two as its length."""
    others = draw(st.lists(st.sampled_from([1, 2, 3, 4, 5, 16, 36, 67]), max_size=2))
    room = 14 - int(np.prod(others)).bit_length()
    axis = draw(st.integers(0, len(others)))
    return (*others[:axis], 2 ** draw(st.integers(0, max(room, 1))), *others[axis:]), axis


def test_the_reference_is_sylvesters_matrix():
    matrix = np.ones((1, 1))
    while len(matrix) < 1024:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
        np.testing.assert_array_equal(reference.hadamard(len(matrix)), matrix)
        np.testing.assert_array_equal(reference.fwht(np.eye(len(matrix))), matrix)


def test_small_cases(backend):
    assert gradvar.fwht(backend.put(np.array([1.0, 2, 3, 4]))).tolist() == [10, -2, -4, 0]
    assert gradvar.fwht(backend.put(np.array([7.0])), norm="ortho").tolist() == [7]
    assert gradvar.fwht(backend.put(np.ones((0, 4)))).shape == (0, 4)


@settings(max_examples=2 * settings().max_examples)
@given(shapes(), float_dtypes, layouts, st.sampled_from(["backward", "ortho", "forward"]), seeds)
def test_any_axis_layout_and_norm(backend, case, dtype, layout, norm, seed):
    shape, axis = case
    x = np.random.default_rng(seed).standard_normal(shape).astype(dtype)
    given_x = backend.put(laid_out(x.copy(), layout))
    result = gradvar.fwht(given_x, axis - seed % 2 * len(shape), norm=norm)
    assert result.dtype == dtype
    expected = reference.fwht(x, axis, norm)
    # Each level rounds once in the working precision, and the result once in its own.
    working, limits = np.finfo(np.promote_types(dtype, np.float32)), ml_dtypes.finfo(dtype)
    summing = shape[axis].bit_length() * float(working.eps) * np.abs(expected).max()
    np.testing.assert_allclose(
        wide(result), expected, float(limits.eps) / 2, summing + float(limits.smallest_subnormal)
    )
    np.testing.assert_array_equal(fetched(given_x), wide(x))


@given(shapes(), float_dtypes, layouts, st.none() | layouts, seeds)
def test_into_any_layout_or_in_place(backend, case, dtype, layout, out_layout, seed):
    shape, axis = case
    x = integers(shape, dtype, seed)
    source = backend.put(laid_out(x.copy(), layout))
    out = backend.put(laid_out(np.full_like(x, np.nan), out_layout)) if out_layout else source
    assert gradvar.fwht(source, axis, out=out) is out
    assert_exact(out, x, axis)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_length(backend, dtype):
    for bits in range(18 if backend.name == "emulator" else 21):
        x = integers((3 if bits < 15 else 1, 2**bits), dtype, bits)
        assert_exact(gradvar.fwht(backend.put(x)), x)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((1, 2**9, 40), np.float32),  # on a GPU, the middle tile with columns left over
        ((1, 2**10, 32), np.float16),  # the largest tile
        ((2, 2**10, 10), np.float64),
        ((1, 2**16, 1), np.float16),  # two passes, with float32 between them
        ((2, 2**12, 3), ml_dtypes.bfloat16),  # the same, ragged
        ((1, 2**13, 2), np.float32),
        ((1, 2, 40_003), np.float64),  # on the CPU, rows that several tasks share
    ],
)
def test_wide_and_long_groups(backend, shape, dtype):
    x = integers(shape, dtype)
    assert_exact(gradvar.fwht(backend.put(x), 1), x, 1)


@only(["emulator"])
@pytest.mark.parametrize(
    ("bits", "dtype", "passes"),
    [(15, "float32", 1), (15, "float16", 1), (24, "float32", 2), (24, "float64", 2)],
)
def test_trips_through_gpu_memory(backend, emulator, monkeypatch, bits, dtype, passes):
    launches = []
    monkeypatch.setattr(emulator, "launch", lambda *launch: launches.append(launch))
    x = backend.put(np.zeros(2**bits, dtype))
    gradvar.fwht(x, out=x)
    assert len(launches) == passes


def view_of(memory, backend, view):
    """`view` is a function that takes a view of a NumPy array."""
    if backend.device == "cpu":
        return view(memory)
    model = np.empty(memory.shape, memory.dtype)
    part, whole = view(model), memory.__cuda_array_interface__
    pointer = whole["data"][0] + part.ctypes.data - model.ctypes.data
    interface = {**whole, "data": (pointer, False), "shape": part.shape, "strides": part.strides}
    return type("View", (), {"__cuda_array_interface__": interface, "shape": part.shape})()


@pytest.mark.parametrize(
    ("source", "target"),
    [
        (lambda m: m[:128], lambda m: m[64:192]),
        (lambda m: m[:128], lambda m: m[:128].T),
        (lambda m: m, lambda m: m[::-1]),
        (lambda m: m[:, ::2], lambda m: m[:, 1::2]),
        (lambda m: m.ravel()[:8192], lambda m: m.ravel()[8191:16383]),
        (lambda m: m.ravel()[1:16385], lambda m: m.ravel()[1:16385]),
    ],
    ids=["shifted", "transposed", "reversed", "interleaved", "by one element", "misaligned"],
)
def test_overlap_reads_x_first_and_writes_only_out(backend, source, target):
    expected = integers((192, 128), np.float32)
    memory = backend.put(expected.copy())
    target(expected)[...] = reference.fwht(source(expected))
    gradvar.fwht(view_of(memory, backend, source), out=view_of(memory, backend, target))
    np.testing.assert_array_equal(fetched(memory), expected)


@pytest.mark.parametrize("dtype", HALVES)
def test_halves_round_once_to_nearest_even(backend, dtype):
    step = 7 if backend.name == "emulator" else 1
    values = np.arange(0, 2**16, step, np.uint16).view(dtype)
    x = np.stack([values, np.roll(values, 1)], axis=1)  # means of neighbours are ties
    with np.errstate(all="ignore"):
        a, b = x.astype(np.float32).T
        for norm, scale in (("backward", 1), ("forward", 0.5)):
            expected = (np.stack([a + b, a - b], axis=1) * np.float32(scale)).astype(dtype)
            result = wide(gradvar.fwht(backend.put(x), norm=norm))
            # CuPy flushes float32 subnormals to zero.
            flushed = 4e-38 if backend.name == "cupy" else 0
            np.testing.assert_allclose(result, wide(expected), 0, flushed)


def test_float16_sums_may_pass_its_range_on_the_way(backend):
    result = gradvar.fwht(backend.put(np.full(2**16, 60_000, np.float16)), norm="forward")
    assert result[0] == 60_000
    assert not result[1:].any()


@pytest.mark.parametrize("axis", [0, 1])
def test_nan_stays_in_its_own_transform(backend, axis):
    x = np.ones((4, 4), np.float32)
    x[1, 2] = np.nan
    np.testing.assert_array_equal(gradvar.fwht(backend.put(x), axis), reference.fwht(x, axis))


@only([*CPUS, *GPUS])
@pytest.mark.parametrize("dtype", FLOATS)
def test_many_rows(backend, dtype):
    x = integers((70_001, 16), dtype)
    assert_exact(gradvar.fwht(backend.put(x)), x)


@only([CPUS[0], *GPUS])
def test_a_long_transform(backend):
    rows = np.array([0, 5, 0xABCDE, 2**22 - 1, 0x2C0F31])
    x = np.zeros(2**22, np.float32)
    x[rows] = weights = np.arange(1, 6)
    expected = sum(
        w * reference.hadamard(len(x), [v])[0] for w, v in zip(weights, rows, strict=True)
    )
    assert np.array_equal(gradvar.fwht(backend.put(x)), expected)


@only(CPUS)
@pytest.mark.parametrize("shape", [(1, 2**19, 1), (5, 2**17, 1), (1, 2**9, 1001)])
def test_threads_and_instruction_sets_change_no_bit(backend, monkeypatch, shape):
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    monkeypatch.setenv("GRADVAR_NUM_THREADS", "3")
    threaded = gradvar.fwht(x, 1, norm="ortho")
    monkeypatch.setenv("GRADVAR_NUM_THREADS", "1")
    monkeypatch.setenv("GRADVAR_ISA", "baseline")
    assert np.array_equal(gradvar.fwht(x, 1, norm="ortho"), threaded)


@only(CPUS)
def test_broadcast_misaligned_and_far_apart_elements(backend):
    x = integers((3, 64), np.float64)
    broadcast = np.broadcast_to(x[:, None], (3, 8, 64))
    assert_exact(gradvar.fwht(broadcast, 1), broadcast, 1)
    odd = np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    odd[...] = x
    assert_exact(gradvar.fwht(odd, out=odd), x)
    far = np.zeros((4, 2**28), np.float32)[:, -64:]  # only the pages that are touched exist
    far[...] = x = integers((4, 64), np.float32)
    assert_exact(gradvar.fwht(far, 0, out=far), x, 0)
