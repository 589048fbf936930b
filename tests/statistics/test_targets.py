"""target_variance against its definition, on every back end."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gradvar
from arrays import factors, wide
from backends import CPUS, GPUS, only
from gradvar import per_sample
from gradvar.reference import per_sample as layers
from gradvar.reference import targets as reference

# Below, around and past the 64 groups.
counts = st.integers(2, 9) | st.integers(60, 70) | st.integers(120, 200)


def fields(result):
    return {"value": float(result), "plugin": result.plugin, "stderr": result.stderr}


def check(backend, grads, formed, slopes, tolerance):
    """The value is a sum with both signs, so its error is measured against its terms' size."""
    formed = np.hstack([wide(part).reshape(len(part), -1) for part in formed])
    expected = reference.target_variance(formed, wide(slopes))
    floor = np.mean(wide(slopes).var(axis=0) * np.square(formed).sum(axis=1)) / len(formed)
    result = gradvar.target_variance(grads, backend.put(slopes))
    assert fields(result) == pytest.approx(expected, rel=tolerance, abs=tolerance * floor)


def tolerance_for(*arrays):
    return 1e-12 if any(array.dtype == np.float64 for array in arrays) else 1e-5


def normal(*shapes, dtype=np.float64):
    generator = np.random.default_rng(0)
    return [(0.3 + generator.standard_normal(shape)).astype(dtype) for shape in shapes]


def test_a_case_by_hand(backend):
    # c = (1, 2) and (-1, -2), so the loss's centred gradients are (1, 6) and (-1, -6).
    grads, slopes = np.array([1.0, 3.0]), np.array([[6.0, 2.0], [4.0, -2.0]])
    result = gradvar.target_variance(backend.put(grads), backend.put(slopes))
    assert fields(result) == {"value": 6, "plugin": 12.25, "stderr": np.inf}


@settings(max_examples=15)
@given(st.data(), counts, st.integers(1, 70), st.lists(st.integers(1, 9), max_size=2))
def test_arrays(backend, data, count, targets, shape):
    grads, slopes = data.draw(factors((count, *shape), (targets, count)))
    check(backend, backend.put(grads), [grads], slopes, tolerance_for(grads))


@settings(max_examples=10)
@given(st.data(), counts, st.integers(2, 20), st.integers(1, 12), st.integers(1, 12))
def test_a_tree_of_factored_gradients(backend, data, count, targets, rows, columns):
    shapes = (count, columns), (count, rows), (count, 3, columns), (count, 3, rows)
    *arrays, slopes = data.draw(factors(*shapes, (targets, count)))
    indices = np.arange(3 * count).reshape(count, 3) ** 2 % rows
    x, delta, xs, deltas = map(backend.put, arrays)
    grads = {
        "dense": [per_sample.dense(x, delta), per_sample.bias(delta), None],
        "tied": per_sample.dense(xs, deltas) + per_sample.embedding(backend.put(indices), xs, rows),
        "conv": per_sample.conv(xs, xs, 3, padding=1),
    }
    x, delta, xs, deltas = map(wide, arrays)
    formed = [
        layers.dense(x, delta),
        delta,
        layers.dense(xs, deltas) + layers.embedding(indices, xs, rows),
        layers.conv(xs, xs, [3], [1], [1], [1], 1),
    ]
    check(backend, grads, formed, slopes, tolerance_for(*arrays))


# (N, H, out, in). Each is large enough to cut the loops of an algorithm into several turns.
ALGORITHMS = {
    "pairs in several tiles": (230, 40, 9, 11),
    "deep pairs": (6, 1100, 2, 301),
    "sums": (700, 3, 2, 3),
}


@only(CPUS)
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize(("count", "targets", "width"), [(1500, 7, 4500), (2700, 201, 45)])
def test_sums_over_several_runs_of_rows_columns_and_targets(backend, count, targets, width, dtype):
    grads, slopes = normal((count, width), (targets, count), dtype=dtype)
    check(backend, grads, [grads], slopes, tolerance_for(grads))


@only(CPUS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("rows", "columns"), [(3, 32), (75, 59)])
def test_sums_of_a_dense_layer_that_is_not_formed(backend, rows, columns, dtype):
    x, delta, slopes = normal((2800, columns), (2800, rows), (2, 2800), dtype=dtype)
    grads = per_sample.dense(x, delta[::-1])._scaled(0.5)
    check(backend, grads, [layers.dense(wide(x), wide(delta[::-1])) / 2], slopes, tolerance_for(x))


@only(CPUS)
def test_pairs_whose_strips_go_to_a_thread_each(backend, monkeypatch):
    shapes = (1400, 24), (1400, 20), (1400, 210), (300, 1400)
    x, delta, stored, slopes = normal(*shapes, dtype=np.float32)
    grads, results = [per_sample.dense(x, delta), stored], []
    check(backend, grads, [layers.dense(wide(x), wide(delta)), stored], slopes, 1e-5)
    for threads in ("1", "3"):
        monkeypatch.setenv("GRADVAR_NUM_THREADS", threads)
        results.append(fields(gradvar.target_variance(grads, slopes)))
    assert results[0] == results[1]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_each_algorithm(backend, algorithm, dtype, request):
    count, targets, rows, columns = ALGORITHMS[algorithm]
    x, delta, slopes = normal((count, columns), (count, rows), (targets, count), dtype=dtype)
    formed = layers.dense(wide(x), wide(delta))
    dense = per_sample.dense(backend.put(x), backend.put(delta))
    launched = request.getfixturevalue("emulator").launched
    launched.clear()
    stored = formed.astype(dtype)
    grads = {"a": dense, "b": dense + dense, "c": backend.put(stored)}
    check(backend, grads, [formed, 2 * formed, stored], slopes, tolerance_for(x))
    if backend.name == "emulator":
        assert ("targets_fold_pairs" in launched) == (algorithm != "sums")
        assert "inner_join_planes" in launched or algorithm != "deep pairs"
        assert launched.count("targets_conclude") == 1  # float32 was not given up


# The loops over these are the same for every instruction set.
@only(["avx2", *GPUS])
@pytest.mark.parametrize(
    ("count", "targets", "rows", "columns"),
    [(2000, 500, 20, 21), (5, 7, 2, 70_001), (1500, 200, 1, 210), (450, 2, 4, 1900)],
    ids=["strips of several tiles", "several bands", "several blocks of targets", "several slices"],
)
def test_sizes_past_a_cpus_buffers(backend, count, targets, rows, columns):
    x, delta, slopes = normal((count, columns), (count, rows), (targets, count))
    formed, dense = layers.dense(x, delta), per_sample.dense(backend.put(x), backend.put(delta))
    grads = {"a": dense, "b": dense + dense, "c": backend.put(formed)}
    check(backend, grads, [6**0.5 * formed], slopes, 1e-12)


def test_parameters_on_different_algorithms_add_up(backend, request):
    x, delta, slopes = normal((260, 40), (260, 30), (2, 260))
    grads = [per_sample.dense(backend.put(x), backend.put(delta)), backend.put(x[:, :1] * 30)]
    launched = request.getfixturevalue("emulator").launched
    launched.clear()
    check(backend, grads, [layers.dense(x, delta), x[:, :1] * 30], slopes, 1e-12)
    if backend.name == "emulator":  # each tile adds one Gram matrix, and so does the one sum
        assert launched.count("inner_add_gram") == launched.count("targets_fold_pairs") + 1


@pytest.mark.parametrize("count", [9, 400], ids=["pairs", "sums"])
@pytest.mark.parametrize(
    ("left", "right", "slope"),
    [(1e19, 1, 1), (1e-20, 1e-3, 1), (1e-22, 1e17, 1), (1, 1, 1e-25), (1e-10, 1, 1e25)],
)
def test_float32_beyond_the_range_of_its_squares(backend, count, left, right, slope):
    x, delta, slopes = normal((count, 2), (count, 2), (3, count), dtype=np.float32)
    x, delta, slopes = right * x, left * delta, slope * slopes
    grads = per_sample.dense(backend.put(x), backend.put(delta))
    check(backend, grads, [layers.dense(wide(x), wide(delta))], slopes, 1e-5)


def test_slopes_are_centred_before_they_are_rounded(backend):
    (grads,), (slopes,) = normal((30, 5), dtype=np.float32), normal((6, 30))
    check(backend, backend.put(grads), [grads], slopes + 1e8, 1e-5)


def test_targets_that_agree_give_exactly_zero(backend):
    grads, slopes = normal((30, 5), 30, dtype=np.float32)
    for targets in (1, 7):
        same = backend.put(np.broadcast_to(slopes, (targets, 30)))
        assert set(fields(gradvar.target_variance(backend.put(grads), same)).values()) == {0}


@only(CPUS)
def test_bit_identical_for_any_thread_count(backend, monkeypatch):
    x, delta, slopes = normal((900, 60), (900, 50), (5, 900), dtype=np.float32)
    results = []
    for threads in ("1", "2", "5"):
        monkeypatch.setenv("GRADVAR_NUM_THREADS", threads)
        results.append(fields(gradvar.target_variance([per_sample.dense(x, delta), x], slopes)))
    assert results[0] == results[1] == results[2]


def test_factored_gradients_are_never_all_formed():
    count, side = 64, 2**17  # 4 TB of gradients
    x, slopes = normal((count, 1), (5, count), dtype=np.float32)
    repeated = np.broadcast_to(x, (count, side))
    result = gradvar.target_variance(per_sample.dense(repeated, repeated), slopes)
    expected = reference.target_variance(side * wide(x) ** 2, wide(slopes))
    assert fields(result) == pytest.approx(expected, rel=1e-4)


def test_integer_tensors_and_lists():
    torch = pytest.importorskip("torch")
    grads, slopes = np.arange(15).reshape(5, 3) % 4, np.arange(10).reshape(2, 5) % 3
    expected = pytest.approx(reference.target_variance(grads, slopes), rel=1e-12)
    for convert in (np.ndarray.tolist, torch.tensor):
        assert fields(gradvar.target_variance(convert(grads), convert(slopes))) == expected


def test_slopes_on_the_host_follow_the_gradients(backend):
    grads, slopes = normal((8, 3), (4, 8))
    result = gradvar.target_variance(backend.put(grads), slopes)
    assert fields(result) == pytest.approx(reference.target_variance(grads, slopes), rel=1e-12)


@pytest.mark.parametrize("count", [9, 400], ids=["pairs", "sums"])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("where", [0, 1], ids=["grads", "slopes"])
def test_values_that_are_not_finite_are_refused(backend, count, bad, where):
    arrays = normal((count, 3), (3, count), dtype=np.float32)
    arrays[where][1, 2] = bad
    with pytest.raises(ValueError, match="grads or slopes hold NaN"):
        gradvar.target_variance(*map(backend.put, arrays))


@pytest.mark.parametrize(
    ("grads", "slopes", "error", "message"),
    [
        (np.ones((1, 3)), np.ones((4, 1)), ValueError, "grads has 1 points"),
        (np.ones((5, 3)), np.ones((5, 4)), ValueError, r"must be \(H, 5\).*transpose it"),
        (np.ones((5, 3)), np.ones(5), ValueError, r"slopes has shape \(5,\)"),
        (np.ones((5, 3)), np.ones((0, 5)), ValueError, "H >= 1"),
        (np.ones((5, 3)), np.ones((2, 5), complex), TypeError, "slopes has dtype complex"),
        ([np.ones((5, 3)), np.ones(4)], np.ones((2, 5)), ValueError, "5 and 4 samples"),
        (np.broadcast_to(1.0, 2**21), np.broadcast_to(1.0, (2**21, 2**21)), MemoryError, "GB"),
    ],
)
def test_refusals(grads, slopes, error, message):
    with pytest.raises(error, match=message):
        gradvar.target_variance(grads, slopes)
