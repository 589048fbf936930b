"""Reductions of arrays, and the accumulator."""

import collections
import copy
import enum
import gzip
import io
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gradvar
from arrays import factors, laid_out, wide
from backends import CPUS, only
from gradvar import per_sample
from gradvar.reference import per_sample as reference

SAMPLES = Path(__file__).parents[1] / "samples"
Pair = collections.namedtuple("Pair", "weight bias")
Layer = enum.Enum("Layer", "FIRST")


def check(moments, values):
    values = wide(values)
    assert moments.count == len(values)
    np.testing.assert_allclose(moments.mean, values.mean(axis=0), rtol=1e-12, atol=1e-13)
    np.testing.assert_allclose(moments.variance, values.var(axis=0, ddof=1), rtol=1e-11, atol=1e-30)
    if values.var(axis=0).any():
        for name, expected in reference.snr(values).items():
            assert getattr(moments.snr, name) == pytest.approx(expected, rel=1e-9)


def check_array(backend, values):
    check(gradvar.moments(backend.put(values)), values)
    norms = np.square(wide(values)).reshape(len(values), -1).sum(axis=1)
    np.testing.assert_allclose(gradvar.squared_norms(backend.put(values)), norms, rtol=1e-13)


@given(
    st.data(),
    st.integers(2, 20) | st.integers(250, 600),
    st.lists(st.integers(1, 4) | st.integers(30, 45), max_size=2),
)
def test_arrays(backend, data, samples, shape):
    check_array(backend, *data.draw(factors((samples, *shape))))


@pytest.mark.parametrize("layout", ["dense", "transposed", "sliced"])
@pytest.mark.parametrize("shape", [(5, 70_001), (40_003, 17), (700, 1500)])
def test_wide_and_tall_arrays(backend, shape, layout):
    values = laid_out(np.random.default_rng(0).standard_normal(shape, np.float32), layout)
    check_array(backend, values)
    # Every back end fills the same groups, so that their states can be merged.
    pieces = gradvar.moments(values[:2].copy())
    for piece in np.array_split(values[2:], 200):
        pieces.update(piece.copy())
    ours, theirs = gradvar.moments(backend.put(values)).state_dict(), pieces.state_dict()
    np.testing.assert_allclose(ours["groups"], theirs["groups"], rtol=1e-10, atol=1e-10)


@given(
    st.data(),
    st.lists(st.tuples(st.integers(0, 25), st.booleans()), min_size=2, max_size=6),
    st.sampled_from([3, 33_000]),
)
def test_any_split_into_updates_and_merges_gives_the_same(backend, data, parts, width):
    width = min(width, 200) if backend.name == "emulator" else width
    (values,) = data.draw(factors((4 + sum(size for size, _ in parts), width)))

    def tree(rows):
        return {"b": backend.put(rows[:, :1]), "a": backend.put(rows[:, 1:])}

    moments, first = gradvar.moments(tree(values[:4])), 4
    for size, by_merging in parts:
        part = dict(reversed(tree(values[first : first + size]).items()))
        moments.merge(gradvar.moments(part)) if by_merging else moments.update(part)
        first += size
    whole = gradvar.moments(tree(values))
    np.testing.assert_allclose(
        moments.variance["a"], wide(values)[:, 1:].var(axis=0, ddof=1), rtol=1e-11
    )
    np.testing.assert_allclose(moments.mean["b"], whole.mean["b"], rtol=0, atol=1e-14)
    assert vars(moments.snr) == pytest.approx(vars(whole.snr), rel=1e-7)


@only(CPUS)
def test_the_thread_count_changes_no_bit(backend, monkeypatch):
    generator = np.random.default_rng(1)
    x = generator.standard_normal((40, 9, 300), np.float32)
    tree = [
        x,
        x.reshape(40, 30, 90)[:, 0],
        per_sample.dense(x, x),
        per_sample.dense(x[:, 0], x[:, 1]),
    ]
    results = set()
    for threads in ("1", "2", "5"):
        monkeypatch.setenv("GRADVAR_NUM_THREADS", threads)
        state = gradvar.moments(tree).state_dict()
        results.add(
            (pickle.dumps(state), gradvar.squared_norms(tree).tobytes(), tree[2].sum().tobytes())
        )
    assert len(results) == 1


def test_updates_from_several_threads_all_count():
    values = np.random.default_rng(2).standard_normal((64, 5, 3000))
    moments = gradvar.Moments()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(moments.update, values))
    check(moments, values.reshape(-1, 3000))


def example_tree():
    values = np.arange(60.0).reshape(5, 12) ** 1.5
    return {
        "dense": Pair(values[:, :6].reshape(5, 2, 3), values[:, 6]),
        ("blocks", 0): [values[:, 7:], None, (), np.empty((5, 0))],
        3: [[1, 2], [3, 5], [2, 2], [0, 1], [7, 1]],
    }


def table_batch(backend, generator, count, rows, kind):
    """A tree with two large tables between other leaves, and the same as one array."""
    indices = generator.integers(rows, size=(count, 30)) * (2048 // rows)
    delta = generator.standard_normal((count, 30, 33))
    formed = reference.embedding(indices, delta, 2048)
    table = per_sample.embedding(backend.put(indices), backend.put(delta), 2048)
    other = {"table": table, "tied": table + table, "array": backend.put(formed)}[kind]
    grads = {"a": backend.put(delta[:, 0]), "b": table, "c": backend.put(delta[:, 1]), "d": other}
    parts = delta[:, 0], formed, delta[:, 1], formed * (1 + (kind == "tied"))
    return grads, np.concatenate([part.reshape(count, -1) for part in parts], axis=1)


@only(CPUS)
@pytest.mark.parametrize(
    "batches",
    [
        [(3, 64, "table"), (2, 2048, "table"), (4, 512, "table")],
        [(3, 2048, "table"), (60, 2048, "table"), (2, 8, "table")],
        [(2, 2048, "table"), (2, 2048, "tied"), (2, 2048, "table")],
        [(2, 64, "table"), (2, 2048, "array")],
    ],
    ids=["more rows", "most rows", "then tied", "then an array"],
)
def test_tables_of_which_few_rows_are_touched(backend, batches):
    generator, moments, whole = np.random.default_rng(0), gradvar.Moments(), gradvar.Moments()
    seen = []
    for batch in batches:
        grads, flat = table_batch(backend, generator, *batch)
        earlier = copy.copy(moments)
        moments.update(grads)
        whole.update(flat)
        earlier.merge(gradvar.moments(grads))
        seen.append(flat)
        values = np.concatenate(seen)
        for own in (moments, earlier, pickle.loads(pickle.dumps(moments))):
            for got, exact in ((own.mean, values.mean(0)), (own.variance, values.var(0, ddof=1))):
                got = np.concatenate([leaf.ravel() for leaf in got.values()])
                np.testing.assert_allclose(got, exact, rtol=1e-11, atol=1e-15)
            assert own.snr.stderr == pytest.approx(whole.snr.stderr, rel=1e-9)
            groups = [each.state_dict()["groups"] for each in (own, whole)]
            np.testing.assert_allclose(*groups, rtol=1e-11, atol=1e-13)


def test_a_table_takes_memory_for_its_touched_rows_alone():
    indices, delta = np.array([[5], [2**24 - 1]]), np.ones((2, 1, 2**12))
    moments = gradvar.moments(per_sample.embedding(indices, delta, 2**24))  # whole, 1 TB
    moments.update(per_sample.embedding(indices - 1, delta, 2**24))
    with pytest.raises(ValueError, match="NaN or infinity"):
        moments.update(per_sample.embedding(indices, delta * np.nan, 2**24))
    assert moments.count == 4
    with pytest.raises(MemoryError, match="a result of shape"):
        _ = moments.mean


def test_results_keep_the_nesting():
    tree = example_tree()
    mean = gradvar.moments(tree).mean
    assert list(mean) == list(tree)
    np.testing.assert_allclose(mean["dense"].weight, tree["dense"].weight.mean(axis=0))
    assert mean["blocks", 0][1:3] == [None, ()]
    assert mean["blocks", 0][3].shape == (0,)
    np.testing.assert_allclose(mean[3], [2.6, 2.2])
    norms = (np.arange(60.0).reshape(5, 12) ** 3).sum(axis=1) + np.square(tree[3]).sum(axis=1)
    np.testing.assert_allclose(gradvar.squared_norms(tree), norms)


def through_savez(moments):
    file = io.BytesIO()
    np.savez(file, **moments.state_dict())
    file.seek(0)
    return gradvar.Moments.from_state_dict(np.load(file, allow_pickle=False))


def assert_same(first, second):
    np.testing.assert_equal(first.state_dict(), second.state_dict())


@pytest.mark.parametrize(
    "restore", [through_savez, copy.copy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_a_restored_accumulator_carries_on(restore):
    assert restore(gradvar.Moments()).count == 0
    moments = gradvar.moments(example_tree())
    restored = restore(moments)
    assert_same(restored, moments)
    restored.update(example_tree())
    assert moments.count == 5
    moments.update(example_tree())
    assert_same(restored, moments)


def test_keys_that_only_pickle_can_keep():
    moments = gradvar.moments({Layer.FIRST: Pair([1, 2], [3, 5])})
    assert pickle.loads(pickle.dumps(moments)).mean[Layer.FIRST].bias == 4
    with pytest.raises(TypeError, match="use pickle"):
        moments.state_dict()


def sample_batch():
    """What the files in samples/ were made from; wide enough to share buckets."""
    columns = np.arange(33_000)
    return {
        "w": (np.arange(1, 6)[:, None] * (columns % 3)).astype(np.float32),
        "b": [[1.0, 2, 4, 8, 16], None],
    }


@pytest.mark.parametrize("name", ["moments-v1.npz", "moments-v1.pickle.gz"])
def test_stored_samples_of_every_format_version(name):
    if name.endswith(".npz"):
        stored = gradvar.Moments.from_state_dict(np.load(SAMPLES / name))
    else:
        stored = pickle.loads(gzip.decompress((SAMPLES / name).read_bytes()))
    assert stored.variance["b"][0] == pytest.approx(37.2)
    np.testing.assert_equal(
        stored.state_dict()["groups"], gradvar.moments(sample_batch()).state_dict()["groups"]
    )
    stored.update(sample_batch())
    np.testing.assert_allclose(stored.mean["w"][:3], [0, 3, 6])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "version 2.*upgrade"),
        ({"count": -1}, "count must be at least 0"),
        ({"mean": np.zeros(3)}, "mean is not 2 finite"),
        ({"groups": np.full(48, np.nan)}, "groups is not 48 finite"),
        ({"squared_deviations": -np.ones(2)}, "contradict"),
        ({"layout": np.uint8([40])}, "not a whole"),
    ],
)
def test_a_damaged_state_is_refused(change, message):
    state = gradvar.moments([[1, 2], [3, 5]]).state_dict()
    with pytest.raises(ValueError, match=message):
        gradvar.Moments.from_state_dict(state | change)
    with pytest.raises(ValueError, match="lacks 'version'"):
        gradvar.Moments.from_state_dict({})


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("count", [3, 20])
def test_a_refused_update_changes_nothing(backend, value, count):
    def tree(last):
        values = np.ones((count, 2, 40), np.float32)
        values[2, 1, 7] = last
        good, bad = backend.put(np.arange(count)), backend.put(values)
        flat = backend.put(values[:, 1])
        return [
            [good, bad],
            [good, per_sample.dense(bad, bad)],
            [good, per_sample.dense(flat, flat)],
        ]

    for good, bad in zip(tree(1), tree(value), strict=True):
        moments = gradvar.moments(good)
        before = copy.copy(moments)
        with pytest.raises(ValueError, match=r"grads\[1\] holds NaN or infinity.* sample 2"):
            moments.update(bad)
        with pytest.raises(ValueError, match=r"grads\[1\] has gradients of shape \(\), but"):
            moments.update({0: good[0], 1: good[0]})
        with pytest.raises(ValueError, match=r"other\[1\] is absent"):
            moments.merge(gradvar.moments(good[:1]))
        moments.update(np.empty((0, 9)))
        moments.update([])
        assert_same(moments, before)


def test_results_are_copies_and_inputs_are_left_alone():
    values = np.array([[1.0, 2], [3, 5]])
    moments = gradvar.moments(values)
    for array in (moments.mean, moments.variance, moments.state_dict()["mean"]):
        array += 1
    moments.merge(moments)
    check(moments, [[1, 2], [3, 5]] * 2)
    assert values.tolist() == [[1, 2], [3, 5]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gradvar.Moments().mean, "a mean needs at least 1 sample"),
        (lambda: gradvar.moments([[1, 2]]).variance, "a variance needs at least 2 samples"),
        (lambda: gradvar.moments([[1, 2]]).snr, "an SNR needs at least 2"),
        (lambda: gradvar.snr([1]), "an SNR needs at least 2"),
        (lambda: gradvar.snr(3.0), "needs an axis of samples"),
        (lambda: gradvar.snr({}), "no parameters"),
        (
            lambda: gradvar.snr({"a": [1, 2], "b": [1, 2, 3]}),
            r"grads\['a'\] and grads\['b'\] have 2 and 3",
        ),
        (lambda: gradvar.snr([[1, 2], [3]]), "not a rectangular"),
        (lambda: gradvar.snr({"a": [[1, 2], [3]]}), r"grads\['a'\] is not a rectangular"),
        (lambda: gradvar.snr("gradients.npy"), "grads has dtype"),
        (lambda: gradvar.snr(np.ma.array([1, 2], mask=[0, 1])), "masked"),
        (lambda: gradvar.snr([1, 2]).interval(95), "level must lie between 0 and 1"),
        (lambda: gradvar.Moments().merge(np.ones(3)), "use update"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
