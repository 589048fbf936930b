"""Sketches against the float64 reference, on every back end; and what the map promises."""

import json
from pathlib import Path

import numpy as np
import pytest
import test_ragged
from hypothesis import given, settings
from hypothesis import strategies as st
from test_inner import KINDS, lengths
from test_per_sample import conv_case, counts

import gradvar
from arrays import factors, seeds, wide
from backends import CPUS, GPUS, only
from gradvar import per_sample
from gradvar._backend import _native, describe
from gradvar._core import from_array
from gradvar.reference import per_sample as formed
from gradvar.reference import sketch as reference

SAMPLES = Path(__file__).parents[1] / "samples"

# Small layers and large sketches are formed. Otherwise a term is sketched from its factors.
sides = st.integers(1, 12) | st.integers(60, 90)
sizes = st.integers(1, 40) | st.just(300)
few = settings(max_examples=12)


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def assert_close(found, expected, norms):
    """Each entry is of about the norm over the root of the size."""
    assert (found.shape, found.dtype) == (expected.shape, np.float32)
    unit = (norms + 1e-2 * norms.max())[:, None] / np.sqrt(found.shape[1])
    assert (np.abs(found - expected) <= 2e-5 * unit).all()


def check(built, exact, size, seed=0, **options):
    found = gradvar.sketch({"w": built}, size, seed=seed, **options)
    assert_close(found, reference.sketch(exact, '["w"]', size, seed), lengths(exact))


@pytest.mark.parametrize("kind", KINDS, ids=["array", "dense", "embedding", "tied"])
@few
@given(st.data(), counts, sides, sides, sizes, seeds)
def test_each_kind(backend, kind, data, samples, rows, columns, size, seed):
    check(*data.draw(kind(backend, samples, rows, columns)), size, seed)


@given(st.data(), st.sampled_from(test_ragged.KINDS), counts, st.sampled_from([3, 90]), sizes)
def test_ragged_samples(backend, data, kind, samples, width, size):
    check(*data.draw(test_ragged.cases(backend, kind, samples, width)), size)


@few
@given(st.data(), st.integers(1, 3), st.integers(1, 3), st.sampled_from([1, 2, 5]), sides, sizes)
def test_convolutions(backend, data, samples, groups, length, outputs, size):
    shapes = [(samples, channels * groups, length, length) for channels in (9, outputs)]
    window = (3, 3), (1, 1), (1, 1), (1, 1)
    check(*conv_case(backend, *data.draw(factors(*shapes)), *window, groups), size)


@few
@given(st.data(), st.lists(st.integers(1, 9) | st.just(33), max_size=3), sizes)
def test_arrays_of_any_shape(backend, data, shape, size):
    (array,) = data.draw(factors((3, *shape)))
    check(backend.put(array), wide(array), size)


@few
@given(st.data(), st.sampled_from(KINDS), sides, sides, sizes)
def test_scale(backend, data, kind, rows, columns, size):
    built, exact = data.draw(kind(backend, 3, rows, columns))
    (scale,) = data.draw(factors((rows, columns)))
    check(built, exact * wide(scale), size, scale={"w": backend.put(scale)})


@few
@given(st.data(), st.sampled_from(KINDS), sides, sides, st.integers(0, 130), st.booleans(), sizes)
def test_terms_that_cover_a_part_of_their_leaf(backend, data, kind, rows, columns, at, whole, size):
    """As an expert's do, among stacked weights."""
    built, exact = data.draw(kind(backend, 2, rows, columns))
    built = built if isinstance(built, gradvar.PerSampleGradients) else from_array(built, "grads")
    shape, offset = (rows + 130, columns), at * columns if whole else at
    padded = np.zeros((2, shape[0] * columns))
    padded[:, offset : offset + rows * columns] = exact.reshape(2, -1)
    device, result = built._result((2, size), "float32")
    _native.sketch(device, [built._terms], [("w", shape, offset)], 0, False, result.tensor)
    expected = reference.sketch(padded.reshape(2, *shape), "w", size)
    assert_close(result.finish(), expected, lengths(exact))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("samples", "length", "rows", "columns", "size"),
    [(1, 3, 4500, 70, 50), (2, 2, 70, 2100, 50), (1, 300, 150, 130, 9), (2, 1, 300, 300, 4200)],
    ids=["tall", "wide", "long", "many draws"],
)
def test_past_one_run_part_or_block(backend, dtype, samples, length, rows, columns, size):
    x, delta = (normal(samples, length, side, dtype=dtype) for side in (columns, rows))
    exact = formed.dense(wide(x), wide(delta))
    check(per_sample.dense(backend.put(x), backend.put(delta)), exact, size)
    tokens = np.arange(samples * length).reshape(samples, length) * 1031 % rows
    table = per_sample.embedding(backend.put(tokens), backend.put(x), rows)
    check(table, formed.embedding(tokens, wide(x), rows, None), size)
    check(backend.put(exact[:, :70].astype(dtype)), wide(exact[:, :70].astype(dtype)), size)


@only(CPUS)
def test_gradients_that_are_formed_in_bands(backend):
    x, delta, scale = normal(2, 2, 1100), normal(2, 2, 2500), normal(2500, 1100)
    exact = formed.dense(wide(x), wide(delta)) * scale
    check(per_sample.dense(x, delta), exact, 20, scale={"w": scale})


def test_factors_that_split_the_leaf_another_way(backend):
    x, delta = normal(3, 2, 630), normal(3, 2, 4)
    built = per_sample.dense(backend.put(x), backend.put(delta))._reshaped((3, 4, 9, 70))
    check(built, formed.dense(wide(x), wide(delta)).reshape(3, 4, 9, 70), 30)


def test_a_table_that_could_never_be_formed(backend):
    rows, x = 2**31 - 1, normal(2, 1, 64)
    table = per_sample.embedding(
        backend.put(np.array([[rows - 1], [2**30 - 1]])), backend.put(x), rows
    )
    both = wide(gradvar.sketch(table))
    error = (both @ both.T - np.diag(lengths(wide(x)) ** 2)) / np.outer(*[lengths(wide(x))] * 2)
    assert np.abs(error).max() < 4 / 64


def test_float64_factors_beyond_float32(backend):
    x, delta = 1e60 * wide(normal(3, 70)), 1e-60 * wide(normal(3, 80))
    check(per_sample.dense(backend.put(x), backend.put(delta)), formed.dense(x, delta), 30)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_sample_that_is_not_finite_spoils_only_its_row(backend, bad):
    x, delta = normal(5, 70), normal(5, 80)
    x[3, 9] = bad
    for built in (per_sample.dense(backend.put(x), backend.put(delta)), backend.put(x)):
        is_finite = np.isfinite(gradvar.sketch(built, 30))
        assert is_finite[[0, 1, 2, 4]].all()
        assert not is_finite[3].any()


@only(CPUS[:1])
def test_threads_change_no_bit(backend, monkeypatch):
    built, found = per_sample.dense(normal(2, 700, 300), normal(2, 700, 2100)), []
    for threads in "137":
        monkeypatch.setenv("GRADVAR_NUM_THREADS", threads)
        found.append(gradvar.sketch(built, 100).tobytes())
    assert len(set(found)) == 1


def test_stored_sketches_are_still_made(backend):
    """A change here makes users' stored sketches useless."""
    stored = json.loads((SAMPLES / "sketches-v1.json").read_text())

    def ramp(*shape):
        return backend.put(np.cos(np.arange(2 * np.prod(shape, dtype=int))).reshape(2, *shape))

    tree = {"fc.weight": ramp(70, 130), "é": [ramp(5), ramp()], 3: {("a", 1): ramp(3, 3, 8, 20)}}
    for seed, expected in stored.items():
        np.testing.assert_allclose(gradvar.sketch(tree, 8, seed=int(seed)), expected, atol=1e-4)


def test_the_generator_is_splitmix64():
    assert [reference.word(0, n) for n in range(2)] == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]


def one_hot(*shape):
    return np.eye(2, np.prod(shape)).reshape(2, *shape)


HARD = {
    "constant": np.ones((2, 64, 64)),
    "constant, four axes": np.ones((2, 16, 16, 4, 4)),
    "one-hot": one_hot(50, 30),
    "Hadamard": gradvar.fwht(np.eye(64))[None].repeat(2, 0),
    "rank one": formed.dense(normal(2, 100), normal(2, 70)),
    "equal leaves": dict.fromkeys(range(6), normal(2, 9, 9)),
    "keys that print alike": {
        1: one_hot(3),
        "1": one_hot(3),
        "a.b": one_hot(3),
        "a": {"b": one_hot(3)},
    },
    "numbers": dict.fromkeys("abc", np.array([1.0, -2.0])),
}


@pytest.mark.parametrize("grads", HARD.values(), ids=HARD)
def test_inner_products_are_unbiased_and_close(grads):
    size, trials, exact = 256, 400, gradvar.gram(grads)
    sketches = np.array([gradvar.sketch(grads, size, seed=seed) for seed in range(trials)], float)
    errors = (sketches @ sketches.mT - exact) / np.sqrt(np.outer(*[exact.diagonal()] * 2))
    spread = np.sqrt(np.mean(errors**2, 0))
    assert spread.max() < 3.2 / np.sqrt(size)
    assert (np.abs(errors.mean(0)) <= 4 * spread / np.sqrt(trials) + 1e-6).all()


def test_the_map_depends_on_each_leaf_alone():
    a, b = normal(5, 7, 3), normal(5, 4)
    both = gradvar.sketch({"a": a, "b": b}, 64)
    assert (gradvar.sketch({"b": b, "none": None, "empty": a[:, :0], "a": a}, 64) == both).all()
    apart = gradvar.sketch({"a": a}, 64) + gradvar.sketch({"b": b}, 64)
    np.testing.assert_allclose(apart, both, atol=1e-5)
    np.testing.assert_allclose(gradvar.sketch({"a": a[3:], "b": b[3:]}, 64), both[3:], atol=1e-5)
    np.testing.assert_allclose(gradvar.sketch({"a": a, "b": b}, 16), 2 * both[:, :16], atol=1e-5)
    assert gradvar.sketch(a[:0]).shape == (0, 4096)


@pytest.mark.parametrize(
    "name", ["module.h.w", "_orig_mod.module.h.w", "h._checkpoint_wrapped_module._orig_mod.w"]
)
def test_wrappers_do_not_change_a_name(name):
    a = normal(2, 9)
    assert (gradvar.sketch({name: a}, 8) == gradvar.sketch({"h.w": a}, 8)).all()
    with pytest.raises(ValueError, match=r"grads\['h.w'\].* one name"):
        gradvar.sketch({name: a, "h.w": a})


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"size": 0}, ValueError, "size must be at least 1"),
        ({"size": 2**24 + 1}, ValueError, "size must be at most"),
        ({"size": 4096.0}, TypeError, "size must be an integer"),
        ({"seed": -1}, ValueError, "seed must be at least 0"),
        ({"seed": None}, TypeError, "seed must be an integer"),
        ({"grads": {object(): np.ones((2, 3))}}, TypeError, "another process could not repeat"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        gradvar.sketch(**{"grads": np.ones((2, 3))} | options)


@only(["emulator", *GPUS])
def test_a_gpu_marks_what_it_cannot_refuse(backend):
    def unchecked(indices):
        return describe(backend.put(np.array(indices)), "indices")

    x = backend.put(normal(3, 1, 70))
    table = per_sample.embedding(unchecked([[1], [99], [-1]]), x, 99)
    assert np.isnan(gradvar.sketch(table, 9)).all(1).tolist() == [False, True, True]
    ids = {"sample_ids": unchecked([1, 2, 1]), "num_samples": 2}
    assert np.isnan(gradvar.sketch(per_sample.dense(x, x, **ids), 9)).all(1).tolist() == [
        True,
        False,
    ]
