"""Influence against its definition, in chunks and from memory maps."""

import sys
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gradvar
from arrays import factors, wide
from backends import only
from gradvar._core import progress
from gradvar.reference import sketch as reference
from gradvar.statistics import _influence

ROWS = np.random.default_rng(0).standard_normal((40, 6)).astype(np.float32)


@pytest.fixture(autouse=True)
def small_chunks():
    with mock.patch.multiple(_influence, _CHUNK_ENTRIES=40, _LEAST_CHUNK=3):
        yield


def assert_close(found, expected):
    assert (type(found), found.dtype, found.shape) == (np.ndarray, np.float64, expected.shape)
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-9 * np.abs(expected).max(initial=0))


@given(st.data(), st.integers(1, 30), st.integers(0, 4), st.integers(1, 30), st.floats(1e-3, 10))
def test_the_definition(data, count, queries, size, damping):
    train, query = data.draw(factors((count, size), (queries, size)))
    expected = reference.influence(wide(train), wide(query), damping)
    assert_close(gradvar.influence(train, query, damping=damping), expected)
    own = reference.influence(wide(train), wide(train), damping).diagonal()
    assert_close(gradvar.influence(train, damping=damping), own)


@only(["emulator"])
def test_gpu_arrays_without_an_algebra_of_their_own(backend):
    found = gradvar.influence(backend.put(ROWS), backend.put(ROWS[:2]))
    assert_close(found, reference.influence(wide(ROWS), wide(ROWS[:2]), 0.3))


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_the_scale_of_the_gradients_does_not_matter(scale):
    np.testing.assert_allclose(gradvar.influence(ROWS * scale), gradvar.influence(ROWS), rtol=1e-5)


@pytest.mark.parametrize("mode", ["r", "r+", "c"])
def test_a_memory_map_keeps_what_was_written_to_it(tmp_path, mode):
    np.save(tmp_path / "sketches.npy", ROWS)
    train, rows = np.load(tmp_path / "sketches.npy", mmap_mode=mode), wide(ROWS)
    if mode != "r":
        train[30] = rows[30] = 7
    assert_close(
        gradvar.influence(train[2:], train[:2]), reference.influence(rows[2:], rows[:2], 0.3)
    )
    assert (train == rows).all()


def test_a_sample_that_is_like_the_query_lowers_its_loss():
    """In least squares, where leaving each sample out can be done exactly."""
    generator = np.random.default_rng(0)
    x = generator.standard_normal((401, 8))
    y = x.sum(1) + generator.standard_normal(401)

    def fitted(rows):
        return np.linalg.lstsq(x[rows], y[rows])[0]

    train = np.arange(1, 401)
    sketches = gradvar.sketch((x @ fitted(train) - y)[:, None] * x, 256)
    without = [(x[0] @ fitted(train[train != n]) - y[0]) ** 2 for n in train]
    assert np.corrcoef(gradvar.influence(sketches[1:], sketches[:1])[:, 0], without)[0, 1] > 0.9


def test_no_damping_needs_an_inverse():
    expected = reference.influence(wide(ROWS), wide(ROWS[:2]), 0)
    assert_close(gradvar.influence(ROWS, ROWS[:2], damping=0), expected)
    with pytest.raises(ValueError, match="raise damping"):
        gradvar.influence(ROWS[:, [0, 1, 1]], damping=0)


@pytest.mark.parametrize("bad", [np.nan, -np.inf])
@pytest.mark.parametrize("shape", [(40, 6), (12, 20)])
def test_a_row_that_is_not_finite_is_named(bad, shape):
    clean = ROWS.reshape(shape)
    spoiled = clean.copy()
    spoiled[9, -1] = spoiled[11, 0] = bad
    with pytest.raises(ValueError, match="row 9 of train is not finite"):
        gradvar.influence(spoiled)
    with pytest.raises(ValueError, match="row 9 of query is not finite"):
        gradvar.influence(clean, spoiled)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"query": ROWS[:, :5]}, ValueError, "query has width 5, but train has 6"),
        ({"query": ROWS[0]}, ValueError, r"pass query\[None\]"),
        ({"train": ROWS[None]}, ValueError, "train has shape"),
        ({"train": ROWS[:0]}, ValueError, "train has no rows"),
        ({"train": 0 * ROWS}, ValueError, "all zeros"),
        ({"train": 1e200 * wide(ROWS)}, ValueError, "overflow"),
        ({"train": np.broadcast_to(1.0, (10**7, 10**7))}, MemoryError, "influence of 10000000"),
        ({"train": {"w": ROWS}}, TypeError, "train has dtype object"),
        ({"damping": -1}, ValueError, "damping must be"),
        ({"damping": np.nan}, ValueError, "damping must be"),
        ({"damping": "0.3"}, TypeError, "damping must be"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        gradvar.influence(**{"train": ROWS} | arguments)


def test_long_work_shows_its_progress(monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    gradvar.influence(ROWS)
    assert "influence" in capsys.readouterr().err
