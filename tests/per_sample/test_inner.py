"""Inner products, sums and choices of samples against the float64 reference, on every back end."""

import numpy as np
import pytest
import test_ragged
from hypothesis import given
from hypothesis import strategies as st
from test_per_sample import bias_cases, conv_case, counts, dense_cases, embedding_cases, normal

import gradvar
from arrays import factors, seeds, wide
from backends import CPUS, only
from gradvar import per_sample
from gradvar._backend import describe
from gradvar.reference import inner as reference
from gradvar.reference import per_sample as formed

# Small layers are formed, and large ones go by their positions.
sides = st.integers(1, 12) | st.integers(60, 90)


def lengths(gradients):
    return np.sqrt(np.square(gradients).sum(tuple(range(1, gradients.ndim))))


def tolerance_for(*inputs):
    is_wide = any(
        getattr(each, "_dtype", None) == "float64" or getattr(each, "dtype", None) == np.float64
        for each in inputs
    )
    return 1e-12 if is_wide else 5e-6


def assert_close(found, exact, sizes, tolerance):
    """`sizes` are the products of the two norms."""
    assert found.shape == exact.shape
    assert found.dtype == np.float64
    assert (np.abs(found - exact) <= tolerance * (sizes + 1e-2 * sizes.max())).all()


def check_gram(built, exact, other=None, exact_other=None):
    found = gradvar.gram(built, other)
    if other is None:
        assert (found == found.T).all()
        exact_other = exact
    sizes = np.outer(lengths(exact), lengths(exact_other))
    assert_close(found, reference.gram(exact, exact_other), sizes, tolerance_for(built, other))


def check_dot(backend, built, exact, direction):
    sizes = lengths(exact) * lengths(wide(direction)[None])
    found = gradvar.dot(built, backend.put(direction))
    assert_close(
        found, reference.dot(exact, wide(direction)), sizes, tolerance_for(built, direction)
    )


def check(backend, data, built, exact):
    check_gram(built, exact)
    check_dot(backend, built, exact, data.draw(factors(exact.shape[1:]))[0])
    limit, weights = np.median(lengths(exact)) or 1, np.linspace(-1, 2, len(exact))
    for found, total in [
        (gradvar.clipped_sum(built, limit), reference.clipped_sum(exact, limit)),
        (gradvar.weighted_sum(built, weights), reference.weighted_sum(exact, weights)),
    ]:
        step = tolerance_for(built) * (np.abs(exact).max() + 1) * len(exact)
        np.testing.assert_allclose(found, total, rtol=0, atol=step)


@st.composite
def array_cases(draw, backend, samples, rows, columns):
    (array,) = draw(factors((samples, rows, columns)))
    return backend.put(array), wide(array)


@st.composite
def tied_cases(draw, backend, samples, rows, columns):
    kinds = st.sampled_from([dense_cases, embedding_cases] * 3 + [bias_cases])
    uses = draw(st.lists(kinds, min_size=2, max_size=3))
    built, exact = zip(*(draw(kind(backend, samples, rows, columns)) for kind in uses), strict=True)
    return sum(built[1:], built[0]), sum(exact)


KINDS = [array_cases, dense_cases, embedding_cases, tied_cases]


@pytest.mark.parametrize("kind", KINDS, ids=["array", "dense", "embedding", "tied"])
@given(st.data(), counts, sides, sides)
def test_each_kind(backend, kind, data, samples, rows, columns):
    check(backend, data, *data.draw(kind(backend, samples, rows, columns)))


@given(st.data(), st.sampled_from(test_ragged.KINDS), counts, st.integers(2, 9) | st.just(70))
def test_ragged_samples(backend, data, kind, samples, width):
    check(backend, data, *data.draw(test_ragged.cases(backend, kind, samples, width)))


@given(st.data(), st.integers(2, 4), st.integers(1, 2), st.sampled_from([1, 2, 5]), sides)
def test_convolutions(backend, data, samples, groups, size, outputs):
    arrays = data.draw(
        factors((samples, 9 * groups, size, size), (samples, outputs * groups, size, size))
    )
    check(backend, data, *conv_case(backend, *arrays, (3, 3), (1, 1), (1, 1), (1, 1), groups))


@given(st.data(), st.lists(st.sampled_from([*KINDS, None]), min_size=2, max_size=2), sides)
def test_two_sets_of_any_kinds(backend, data, kinds, side):
    def case(kind):
        samples = data.draw(counts)
        if kind is None:
            ragged = data.draw(st.sampled_from(["dense", "embedding"]))
            return data.draw(test_ragged.cases(backend, ragged, samples, side))
        return data.draw(kind(backend, samples, side, side))

    check_gram(*case(kinds[0]), *case(kinds[1]))


@pytest.mark.parametrize(
    "shape", [(401, 1, 3, 5), (3, 1, 1100, 9), (3, 40, 300, 270), (2, 2, 70, 5000)]
)
def test_past_one_tile_and_band(backend, shape):
    *front, rows, columns = shape
    x, delta = normal(*front, columns), normal(*front, rows)
    built = per_sample.dense(backend.put(x), backend.put(delta))
    exact = formed.dense(wide(x), wide(delta))
    check_gram(built, exact)
    check_gram(built[1:], exact[1:], backend.put(exact[:2]), exact[:2])
    check_dot(backend, built, exact, normal(rows, columns))


def test_samples_that_span_runs_of_positions(backend):
    """The table is so tall that 96 positions are taken at a time."""
    tokens = np.random.default_rng(0).zipf(1.5, (3, 41)) % 22_000
    x, delta, looked_up = normal(3, 35, 90), normal(3, 35, 22_000), normal(3, 41, 90)
    if backend.device != "cpu":  # the emulator is slow, and takes fewer positions at a time
        tokens, delta = tokens % 3000, delta[..., :3000]
    table = per_sample.embedding(backend.put(tokens), backend.put(looked_up), delta.shape[-1])
    built = table + per_sample.dense(backend.put(x), backend.put(delta))
    exact = formed.embedding(tokens, wide(looked_up), delta.shape[-1], None)
    exact += formed.dense(wide(x), wide(delta))
    check_gram(built, exact)
    check_gram(built, exact, built[:2], exact[:2])
    check_dot(backend, built, exact, normal(*exact.shape[1:]))


@only(CPUS)
def test_more_columns_than_one_tile(backend):
    rows = normal(2100, 4)
    check_gram(rows, wide(rows))
    check_gram(rows[:5], wide(rows[:5]), rows, wide(rows))


@pytest.mark.parametrize("positions", [1, 2, 40])
@pytest.mark.parametrize(
    ("inputs", "outputs"), [(1, 1e-25), (1e21, 1), (1e15, 1e-22), (1e-22, 1e15), (1e-30, 1e-30)]
)
def test_products_that_leave_the_range_of_float32(backend, positions, inputs, outputs):
    x, delta = (
        normal(4, positions, 50) * np.float32(inputs),
        normal(4, positions, 47) * np.float32(outputs),
    )
    built = per_sample.dense(backend.put(x), backend.put(delta))
    exact = formed.dense(wide(x), wide(delta))
    check_gram(built, exact)
    check_dot(backend, built, exact, normal(47, 50) * np.float32(1e-21))


@pytest.mark.parametrize("size", [1e-12, 1e-21, 1e-30, 0])
def test_a_tiny_sample_among_ordinary_ones_keeps_its_norm(backend, size):
    rows = normal(5, 30) * np.float32([1e9, 1, size, 1, 1])[:, None]
    found = gradvar.gram(backend.put(rows))
    np.testing.assert_allclose(found.diagonal(), lengths(wide(rows)) ** 2, rtol=1e-5)


def test_a_sample_that_is_not_finite_spoils_only_its_own_products(backend):
    x, delta = normal(4, 6), normal(4, 5)
    x[2, 3] = np.nan
    built, is_bad = per_sample.dense(backend.put(x), backend.put(delta)), np.arange(4) == 2
    assert (np.isnan(gradvar.gram(built)) == (is_bad | is_bad[:, None])).all()
    assert (np.isnan(gradvar.dot(built, normal(5, 6))) == is_bad).all()
    assert np.isnan(gradvar.clipped_sum(built, 1)).all()


@only(["emulator"])
def test_a_bad_index_on_a_gpu_gives_nan(backend):
    tokens = describe(backend.put(np.array([[1, 2], [3, 99]])), "trusted")
    table = per_sample.embedding(tokens, backend.put(normal(2, 2, 70)), 80)
    assert np.isnan(gradvar.dot(table, normal(80, 70))).tolist() == [False, True]
    assert np.isnan(gradvar.gram(table)).tolist() == [[False, True], [True, True]]


def test_trees(backend):
    x, delta = normal(7, 3, 70), normal(7, 3, 60)
    weight = per_sample.dense(backend.put(x), backend.put(delta))
    parts = [formed.dense(wide(x), wide(delta)), wide(delta).sum(1), wide(normal(7))]
    empty = backend.put(np.zeros((7, 0)))
    grads = {
        "w": weight,
        "rest": (per_sample.bias(backend.put(delta)), None, backend.put(normal(7)), empty),
    }
    exact = np.hstack([part.reshape(7, -1) for part in parts])
    check_gram(grads, exact)
    check_gram(grads, exact, dict(reversed(grads.items())), exact)

    clipped = gradvar.clipped_sum(grads, 100)
    assert list(clipped) == ["w", "rest"]
    assert clipped["rest"][1] is None
    assert isinstance(clipped["rest"], tuple)
    assert clipped["rest"][3].shape == (0,)
    flat = np.hstack([clipped["w"].ravel(), clipped["rest"][0], clipped["rest"][2]])
    np.testing.assert_allclose(flat, reference.clipped_sum(exact, 100), atol=1e-5)
    np.testing.assert_allclose(gradvar.dot(grads, clipped), exact @ flat, rtol=1e-5)


def test_no_samples(backend):
    some = per_sample.dense(backend.put(normal(3, 4)), backend.put(normal(3, 2)))
    assert gradvar.gram(some[:0]).shape == (0, 0)
    assert gradvar.gram(some, some[[]]).shape == (3, 0)
    assert gradvar.dot(some[:0], np.ones((2, 4))).shape == (0,)
    assert gradvar.clipped_sum(some[:0], 1).tolist() == [[0] * 4] * 2


@st.composite
def indices(draw, count):
    generator = np.random.default_rng(draw(seeds))
    numbers = generator.integers(-count, count, draw(st.integers(0, 2 * count)))
    return draw(
        st.slices(count)
        | st.sampled_from([generator.random(count) < 0.5, numbers, numbers.tolist()])
    )


@given(st.data(), st.sampled_from(test_ragged.KINDS), st.integers(2, 9), st.integers(2, 9))
def test_choosing_samples(backend, data, kind, samples, width):
    built, exact = test_ragged.build(backend, kind, *data.draw(factors(*[(samples, 2, width)] * 2)))
    if data.draw(st.booleans()):
        ragged, more = data.draw(test_ragged.cases(backend, kind, samples, width))
        built, exact = built + ragged, exact + more
    for _ in range(2):
        index = data.draw(indices(len(exact))) if len(exact) else []
        built, exact = built[index], exact[index]
        assert built.shape == exact.shape
        np.testing.assert_allclose(built.materialize(), exact, rtol=0, atol=1e-4)


def test_a_slice_copies_nothing():
    delta = np.ones((6, 2))
    chosen = per_sample.bias(delta)[::-2]
    delta[5] = 7
    assert chosen.materialize()[:, 0].tolist() == [7, 1, 1]


A, B = normal(4, 3), normal(4, 2)
G, TREE = per_sample.dense(A, B), {"w": per_sample.dense(A, B), "b": [B]}


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: gradvar.dot(TREE, {"w": A[:2]}), ValueError, r"direction\['b'\]\[0\] is absent"),
        (
            lambda: gradvar.dot(TREE, {"w": A, "b": [B[0]]}),
            ValueError,
            r"direction\['w'\] has shape \(4, 3\)",
        ),
        (
            lambda: gradvar.dot(TREE, {"w": A[:2], "b": [B[0], 1]}),
            ValueError,
            r"direction\['b'\]\[1\] has no gradients",
        ),
        (lambda: gradvar.dot(TREE, TREE), TypeError, r"direction\['w'\] is a PerSampleGradients"),
        (lambda: gradvar.gram(TREE, {"w": G}), ValueError, r"other\['b'\]\[0\] is absent"),
        (
            lambda: gradvar.gram(TREE, {"w": G, "b": [A]}),
            ValueError,
            r"other\['b'\]\[0\].*\(3,\).*\(2,\)",
        ),
        (
            lambda: gradvar.gram(TREE, {"w": G, "b": [B[1:]]}),
            ValueError,
            r"other\['w'\] have 3 and 4",
        ),
        (lambda: gradvar.weighted_sum(TREE, [1, 2]), ValueError, r"weights must have shape \(4,\)"),
        (lambda: gradvar.clipped_sum(TREE, 0), ValueError, "max_norm"),
        (lambda: gradvar.clipped_sum(TREE, float("nan")), ValueError, "max_norm"),
        (lambda: G[0], TypeError, r"g\[\[n\]\]"),
        (lambda: G[:, 0], TypeError, "one axis"),
        (lambda: G[[0.5]], TypeError, "integers or booleans"),
        (lambda: G[[-5]], IndexError, "only 4 samples"),
        (lambda: G[[True]], IndexError, "mask of 1"),
        (lambda: list(G), TypeError, "not iterable"),
    ],
)
def test_what_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()
