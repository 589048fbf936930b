"""Small calls that launch every kernel between them: the set that compute-sanitizer runs.

Sizes end in the middle of a tile, and no framework is loaded.
"""

import re

import numpy as np
import pytest

import gradvar
from backends import FLOATS, GPUS, Backend, only
from gradvar import per_sample
from gradvar._backend import _native, describe
from gradvar._backend.runtimes import KERNEL_DIRECTORY
from networks import make_network
from normalization import norm_gradients

CPU = Backend("any", "cpu")


def normal(dtype, *shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def statistics(gradients):
    moments = gradvar.moments(gradients)
    moments.update(gradients)
    moments.merge(gradvar.moments(gradients))
    return [gradvar.squared_norms(gradients), moments.mean, moments.variance]


def everything(gradients):
    return [gradients.materialize(), gradients.sum(), *statistics(gradients)]


def arrays(backend, dtype):
    views = [normal(dtype, 37, 131), normal(dtype, 37, 136), normal(dtype, 67, 40).T]
    return [result for view in views for result in statistics(backend.put(view))]


def large_arrays(backend, dtype):
    tall, wide = backend.put(normal(dtype, 600, 3)), backend.put(normal(dtype, 2, 5001))
    scaled = gradvar.squared_norms(wide, scale=backend.put(normal(dtype, 5001)))
    return [*statistics(tall), gradvar.squared_norms(wide), scaled, gradvar.snr(tall).stderr]


def layers(backend, dtype):
    def given(*shape):
        return backend.put(normal(dtype, *shape))

    tokens = backend.put(np.arange(15).reshape(3, 5) * 7 % 11)
    ragged = {"sample_ids": backend.put(np.array([2, 0, 2, 4, 2])), "num_samples": 5}
    table = per_sample.embedding(tokens, given(3, 5, 9), 11)
    tied = per_sample.embedding(tokens, given(3, 5, 70), 99) + per_sample.dense(
        given(3, 2, 70), given(3, 2, 99)
    )
    return [
        *everything(per_sample.dense(given(19, 7), given(19, 5))),
        *everything(per_sample.conv(given(2, 3, 7), given(2, 5, 7), 3, padding=1)),
        *everything(per_sample.scale(given(3, 40, 7), given(3, 40, 7))),
        *everything(table),
        per_sample.dense(given(2, 37, 132), given(2, 37, 136)).materialize(),
        per_sample.bias(given(1, 1100)).materialize(),
        tied.squared_norms(),
        (tied + per_sample.embedding(tokens, given(3, 5, 70), 99)).squared_norms(),
        gradvar.squared_norms(per_sample.dense(given(19, 7), given(19, 5)), scale=given(5, 7)),
        gradvar.snr(per_sample.scale(given(3, 40, 7), given(3, 40, 7)), scale=given(7)).noise,
        # Large enough for the fused product on a card of 160 multiprocessors.
        gradvar.moments(per_sample.dense(given(2, 3, 410), given(2, 3, 401))).variance,
        *everything(per_sample.dense(given(5, 70), given(5, 90), **ragged)),
    ]


def deep_layers(backend, dtype):
    def given(*shape):
        return backend.put(normal(dtype, *shape))

    def tied(rows, length):
        tokens = backend.put(np.arange(2 * length).reshape(2, length) * 7 % 11)
        table = per_sample.embedding(tokens, given(2, length, rows + 3), rows)
        return table + per_sample.dense(given(2, length, rows + 3), given(2, length, rows))

    layer = per_sample.dense(given(2, 70, 136), given(2, 70, 75))
    tokens = backend.put(np.arange(2100).reshape(3, 700) * 7 % 11)
    rows = describe(given(2, 17000), "rows")
    totals = rows.device.empty((2,), "float64")
    _native.row_totals(rows.device, [(rows.tensor, totals, False)])
    return [
        layer.materialize(),
        layer.squared_norms(),
        gradvar.moments(per_sample.dense(given(2, 17, 410), given(2, 17, 401))).variance,
        tied(70, 70).squared_norms(),
        (tied(700, 5) + tied(700, 4)).squared_norms(),
        per_sample.bias(given(3, 70, 36)).materialize(),
        per_sample.embedding(tokens, given(3, 700, 2), 11).squared_norms(),
        rows.device.download(totals),
    ]


def norms_of_long_rows(backend, dtype):
    """Gram matrices are the quicker only where a parameter's tiles fill a card several times."""

    def given(*shape):
        return backend.put(normal(dtype, *shape))

    tokens = backend.put(np.arange(6).reshape(2, 3) * 7 % 11)
    head = per_sample.dense(given(2, 3, 2050), given(2, 3, 20000))
    table = per_sample.embedding(tokens, given(2, 3, 2050), 20000)
    return [(head + table).squared_norms()]


def normalizations(backend, dtype):
    def gradients(*shape):
        x, statistic = backend.put(normal(dtype, *shape)), backend.put(normal(dtype, *shape[:2], 1))
        return norm_gradients(x, x, statistic, statistic, [2], np.dtype(dtype).name)

    return [*gradients(2, 70, 36), *gradients(2, 70, 35)]


def inner_products(backend, dtype):
    def given(*shape):
        return backend.put(normal(dtype, *shape))

    tokens = backend.put(np.arange(15).reshape(3, 5) * 7 % 11)
    tied = per_sample.embedding(tokens, given(3, 5, 70), 99) + per_sample.dense(
        given(3, 2, 70), given(3, 2, 99)
    )
    return [
        gradvar.gram([tied, given(3, 7)]),
        gradvar.dot(tied, given(99, 70)),
        gradvar.gram(per_sample.dense(given(3, 9, 100), given(3, 9, 110))),
        gradvar.dot(per_sample.dense(given(2, 70, 5), given(2, 70, 9)), given(9, 5)),
        gradvar.clipped_sum(tied[[2, 0]], 1),
        gradvar.sketch([tied, given(3, 7)], 37),
        gradvar.sketch([per_sample.dense(given(1, 19, 70), given(1, 19, 99)), given(1, 9000)], 37),
    ]


def parities(backend, dtype):
    shallow, deep = make_network([9, 20, 1], dtype=dtype), make_network([5, 9, 7, 1], "tanh", dtype)
    device = backend.device
    return [
        gradvar.parity_variance(9, shallow, device=device),
        gradvar.parity_variance(9, shallow, loss="square", device=device),
        gradvar.parity_variance(5, deep, device=device),
        gradvar.parity_variance(5, make_network([5, 9, 7, 1], dtype=dtype), device=device),
        gradvar.parity_spectrum(9, shallow, device=device),
        gradvar.parity_spectrum(5, deep, device=device),
        *gradvar.parity_gradient(5, [0, 3], deep, device=device),
    ]


def transforms(backend, dtype):
    tiles = [gradvar.fwht(backend.put(normal(dtype, 2**bits))) for bits in range(12, 17)]
    ragged, strided = backend.put(normal(dtype, 8, 3)), backend.put(normal(dtype, 3, 16)[:, ::2])
    return [*tiles, gradvar.fwht(ragged, 0), gradvar.fwht(strided)]


def targets(backend, dtype):
    def plugin(count, classes, *widths):
        factors = [backend.put(normal(dtype, count, width)) for width in widths]
        grads = per_sample.dense(*factors) if len(factors) == 2 else factors[0]
        return gradvar.target_variance(grads, normal(dtype, classes, count)).plugin

    return [plugin(37, 70, 9, 20), plugin(9, 5, 3000), plugin(9000, 2, 3)]


CASES = [(arrays, dtype) for dtype in FLOATS] + [
    (calls, dtype)
    for calls in (
        large_arrays,
        layers,
        normalizations,
        inner_products,
        parities,
        transforms,
        targets,
    )
    for dtype in FLOATS[:2]
]
CASES += [(deep_layers, dtype) for dtype in FLOATS[:3]] + [(norms_of_long_rows, np.float16)]


def check(backend, calls, dtype):
    for result, expected in zip(calls(backend, dtype), calls(CPU, dtype), strict=True):
        assert np.abs(result - expected).max() <= 1e-5 * np.abs(expected).max()


@only(GPUS)
@pytest.mark.parametrize(("calls", "dtype"), CASES)
def test_the_gpu_agrees_with_the_cpu(backend, calls, dtype):
    check(backend, calls, dtype)


@only(["emulator"])
def test_no_kernel_is_left_out(backend, emulator, monkeypatch):
    monkeypatch.setattr(emulator, "multiprocessors", 132)  # an H100's, whose plans these then are
    emulator.launched.clear()
    for case in CASES:
        check(backend, *case)
    sources = "".join(path.read_text() for path in KERNEL_DIRECTORY.glob("*/*/*.cuh"))
    declared = re.findall(r"^GRADVAR_(?:KERNEL|FOR_EACH|REDUCE_EACH)\((\w+)", sources, re.M)
    assert set(emulator.launched) == set(declared)
