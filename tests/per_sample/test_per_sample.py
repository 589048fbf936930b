"""Every builder and every result against the float64 reference, on every back end."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gradvar
from arrays import factors, laid_out, layouts, seeds, wide
from backends import CPUS, only
from gradvar import per_sample
from gradvar.reference import per_sample as reference

counts = st.integers(2, 5) | st.integers(17, 40)
middles = st.lists(st.integers(1, 6), max_size=2)


def check(backend, gradients, expected):
    materialized = gradients.materialize()
    tolerance = 2e-6 if materialized.dtype == np.float32 else 1e-13
    size = np.abs(expected).max() + 1
    assert gradients.shape == materialized.shape == expected.shape
    np.testing.assert_allclose(materialized, expected, rtol=0, atol=tolerance * size)

    norms = np.square(expected).reshape(len(expected), -1).sum(axis=1)
    np.testing.assert_allclose(
        gradients.squared_norms(), norms, rtol=10 * tolerance, atol=tolerance
    )

    weights = np.linspace(-1, 2, len(expected))
    for given_weights, total in [
        (None, expected.sum(axis=0)),
        (backend.put(weights), (expected.T @ weights).T),
    ]:
        np.testing.assert_allclose(
            gradients.sum(given_weights), total, rtol=0, atol=tolerance * size * len(expected)
        )

    moments = gradvar.moments(gradients)
    variance = expected.var(axis=0, ddof=1)
    for _ in range(2):  # the second round adds to a running state
        np.testing.assert_allclose(
            moments.mean, expected.mean(axis=0), rtol=0, atol=tolerance * size
        )
        # The absolute term is for gradients that cancel within a sample, as they do in autograd.
        error = np.abs(moments.variance - variance)
        assert (
            error
            <= 50 * tolerance * variance
            + tolerance * size * np.sqrt(variance)
            + (tolerance * size) ** 2
        ).all()
        moments.update(gradients)
        variance = np.concatenate([expected, expected]).var(axis=0, ddof=1)

    if variance.any():
        stored = gradvar.snr(expected)
        for result in (gradvar.snr(gradients), gradvar.moments(gradients).snr):
            assert result.noise == pytest.approx(
                reference.snr(expected)["noise"], rel=50 * tolerance
            )
            assert result.plugin == pytest.approx(stored.plugin, rel=50 * tolerance, abs=tolerance)
            assert result.stderr == pytest.approx(stored.stderr, rel=1e-3)


@st.composite
def dense_cases(draw, backend, samples, rows, columns):
    middle = draw(middles)
    x, delta = draw(factors((samples, *middle, columns), (samples, *middle, rows)))
    return per_sample.dense(backend.put(x), backend.put(delta)), reference.dense(
        wide(x), wide(delta)
    )


@st.composite
def embedding_cases(draw, backend, samples, rows, columns):
    middle = draw(middles)
    indices = np.random.default_rng(draw(seeds)).integers(rows, size=(samples, *middle))
    indices = laid_out(
        indices.astype(draw(st.sampled_from(["int64", "int32", "int16"]))), draw(layouts)
    )
    (delta,) = draw(factors((samples, *middle, columns)))
    skipped = draw(st.none() | st.integers(0, rows - 1))
    built = per_sample.embedding(
        backend.put(indices), backend.put(delta), rows, padding_idx=skipped
    )
    return built, reference.embedding(indices, wide(delta), rows, skipped)


@st.composite
def bias_cases(draw, backend, samples, rows, columns):
    (delta,) = draw(factors((samples, 3, rows, columns)))
    return per_sample.bias(backend.put(delta), axis=(-2, -1)), wide(delta).sum(axis=1)


@given(st.data(), counts, st.integers(1, 80), st.integers(1, 80))
def test_dense(backend, data, samples, rows, columns):
    check(backend, *data.draw(dense_cases(backend, samples, rows, columns)))


@given(st.data(), counts, st.integers(1, 30), st.integers(1, 80))
def test_embedding(backend, data, samples, rows, columns):
    check(backend, *data.draw(embedding_cases(backend, samples, rows, columns)))


@given(st.data(), counts, st.integers(1, 70), st.integers(1, 70))
def test_a_parameter_used_several_times(backend, data, samples, rows, columns):
    kinds = st.sampled_from([dense_cases, embedding_cases] * 3 + [bias_cases])
    uses = [
        data.draw(kind(backend, samples, rows, columns))
        for kind in data.draw(st.lists(kinds, min_size=2, max_size=3))
    ]
    built, expected = zip(*uses, strict=True)
    check(backend, sum(built[1:], built[0]), sum(expected))


@given(st.data(), st.integers(1, 2), st.integers(250, 290), st.integers(250, 290))
def test_norms_of_short_sequences_of_wide_layers(backend, data, uses, rows, columns):
    """Shapes for which Gram matrices cost less than the gradients."""
    built, expected, tolerance = [], 0, 2e-5
    for _ in range(uses):
        length = data.draw(st.integers(2, 13))
        x, delta = data.draw(factors((3, length, columns), (3, length, rows)))
        if data.draw(st.booleans()):
            x, delta = np.ascontiguousarray(x), np.ascontiguousarray(delta)
        built.append(per_sample.dense(backend.put(x), backend.put(delta)))
        expected += reference.dense(wide(x), wide(delta))
        if 8 in (x.itemsize, delta.itemsize):
            tolerance = 1e-12
    total = sum(built[1:], built[0])
    np.testing.assert_allclose(total.squared_norms(), np.square(expected).sum((1, 2)), tolerance)


def conv_case(backend, x, delta, kernel, stride, padding, dilation, groups):
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    built = per_sample.conv(backend.put(x), backend.put(delta), kernel, **options)
    return built, reference.conv(wide(x), wide(delta), kernel, **options)


@settings(max_examples=40)
@given(
    st.data(),
    st.integers(2, 4),
    st.integers(1, 3),
    st.integers(1, 3),
    st.integers(1, 5),
    st.integers(1, 20),
)
def test_conv(backend, data, samples, axes, groups, inputs, outputs):
    def each(low, high):
        return np.array(data.draw(st.lists(st.integers(low, high), min_size=axes, max_size=axes)))

    kernel, stride, padding, dilation = each(1, 3), each(1, 3), each(0, 3), each(1, 3)
    span = (kernel - 1) * dilation + 1
    sizes = np.maximum(span - 2 * padding, 1) + each(0, [30, 8, 3][axes - 1])
    results = (sizes + 2 * padding - span) // stride + 1
    x, delta = data.draw(
        factors((samples, groups * inputs, *sizes), (samples, groups * outputs, *results))
    )
    check(backend, *conv_case(backend, x, delta, kernel, stride, padding, dilation, groups))


@only(CPUS)
@given(st.data(), st.integers(1, 3), st.integers(40, 70))
def test_norms_of_small_images_with_many_channels(backend, data, axes, channels):
    """Shapes for which Gram matrices of gathered patches cost less than the gradients."""

    def each(low, high):
        return np.array(data.draw(st.lists(st.integers(low, high), min_size=axes, max_size=axes)))

    kernel, stride, dilation, padding = each(2, 3), each(1, 2), each(1, 2), each(0, 1)
    results = each(2, [20, 4, 2][axes - 1])
    sizes = (results - 1) * stride + (kernel - 1) * dilation + 1 - 2 * padding
    x, delta = data.draw(factors((2, channels, *sizes), (2, 300, *results)))
    built, expected = conv_case(backend, x, delta, kernel, stride, padding, dilation, 1)
    norms = np.square(expected).reshape(2, -1).sum(1)
    tolerance = 1e-12 if 8 in (x.itemsize, delta.itemsize) else 2e-5
    np.testing.assert_allclose(built.squared_norms(), norms, tolerance)


@given(
    st.data(),
    counts,
    st.lists(st.integers(1, 5) | st.integers(30, 40), min_size=1, max_size=2),
    st.booleans(),
)
def test_bias_and_scale(backend, data, samples, sizes, is_scale):
    sizes = data.draw(st.permutations([*sizes, 2]))
    axes = tuple(data.draw(st.sets(st.integers(1, len(sizes)))))
    x, delta = data.draw(factors(*[(samples, *sizes)] * 2))
    if is_scale:
        built = per_sample.scale(backend.put(x), backend.put(delta), axis=axes)
    else:
        built = per_sample.bias(backend.put(delta), axis=axes)
    check(backend, built, reference.bias(wide(delta) * (wide(x) if is_scale else 1), axes))


def normal(*shape):
    return (0.2 + np.random.default_rng(shape).standard_normal(shape)).astype(np.float32)


@pytest.mark.parametrize(
    ("samples", "middle", "rows", "columns"),
    [
        (20, (), 300, 600),
        (3, (300,), 40, 50),
        (35, (3,), 210, 530),
        (2, (2,), 1100, 1000),
        (4500, (), 3, 5),
    ],
)
def test_dense_past_one_tile_band_and_round(backend, samples, middle, rows, columns):
    if backend.name == "emulator":  # whose chunks are smaller
        rows, columns = min(rows, 500 if samples == 2 else 140), min(columns, 280)
    x, delta = normal(samples, *middle, columns), normal(samples, *middle, rows)
    check(
        backend,
        per_sample.dense(backend.put(x), backend.put(delta)),
        reference.dense(wide(x), wide(delta)),
    )


@pytest.mark.parametrize(
    ("inputs", "outputs", "settings"),
    [
        ((2, 2, 700), (2, 3, 700), ([3], [1], [1], [1], 1)),  # several boxes in a row
        ((2, 2, 30, 21), (2, 3, 30, 21), ([3, 3], [1, 1], [1, 1], [1, 1], 1)),
        ((2, 1, 9, 8, 8), (2, 2, 7, 6, 6), ([3] * 3, [1] * 3, [0] * 3, [1] * 3, 1)),
        ((3, 100, 2, 2), (3, 150, 2, 2), ([3, 3], [1, 1], [1, 1], [1, 1], 1)),  # Gram matrices
        ((2, 1, 30000), (2, 2, 3), ([300], [10000], [0], [1], 1)),
        (
            (2, 40, 130, 130),
            (2, 2, 2, 2),
            ([2, 2], [128, 128], [0, 0], [1, 1], 1),
        ),  # too sparse for boxes
    ],
)
def test_conv_routes(backend, inputs, outputs, settings):
    check(backend, *conv_case(backend, normal(*inputs), normal(*outputs), *settings))


@only(CPUS)
def test_an_embedding_tied_to_its_head(backend):
    indices = np.random.default_rng(0).integers(50_000, size=(3, 6))
    indices[:, 3] = indices[:, 0]
    rows, hidden, logits = normal(3, 6, 24), normal(3, 1, 6, 24)[:, 0], normal(3, 6, 50_000)
    tied = per_sample.embedding(indices, rows, 50_000) + per_sample.dense(hidden, logits)
    check(
        backend,
        tied,
        reference.embedding(indices, wide(rows), 50_000)
        + reference.dense(wide(hidden), wide(logits)),
    )


@pytest.mark.parametrize("padding", ["same", "valid", (2, 0)])
@pytest.mark.filterwarnings("ignore:Using padding")
def test_conv_means_what_it_does_in_pytorch(padding):
    torch = pytest.importorskip("torch")
    layer = torch.nn.Conv2d(4, 6, (2, 3), padding=padding, dilation=(1, 2), groups=2).double()
    x = torch.from_numpy(wide(normal(3, 4, 7, 8)))
    outputs = layer(x)
    expected = [
        torch.autograd.grad((row**2).sum() / 2, layer.weight, retain_graph=True)[0]
        for row in outputs
    ]
    built = per_sample.conv(x, outputs, (2, 3), padding=padding, dilation=(1, 2), groups=2)
    torch.testing.assert_close(built.materialize(), torch.stack(expected))


def test_no_samples(backend):
    empty = per_sample.dense(backend.put(np.ones((0, 3))), backend.put(np.ones((0, 2))))
    assert empty.materialize().shape == (0, 2, 3)
    assert empty.squared_norms().shape == (0,)
    np.testing.assert_array_equal(empty.sum(), np.zeros((2, 3)))


ones = np.ones


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (
            lambda: per_sample.dense(ones((3, 2)), ones((4, 2))),
            r"inputs has shape \(3, 2\) and grad_outputs \(4, 2\)",
        ),
        (lambda: per_sample.dense(ones((3, 5, 2)), ones((3, 2))), r"\(N, ..., in\)"),
        (lambda: per_sample.dense(ones(3), ones(3)), "inputs has 1 axes"),
        (lambda: per_sample.dense(ones((3, 0)), ones((3, 1))), "only the first axis may be empty"),
        (lambda: per_sample.dense(ones((1,) * 9), ones((1,) * 9)), "9 axes"),
        (lambda: per_sample.dense([["a"]], [[1]]), "inputs has dtype"),
        (
            lambda: per_sample.conv(ones((2, 1, 5)), ones((2, 1, 5)), 3),
            r"into \(N, out\) \+ \(3,\)",
        ),
        (lambda: per_sample.conv(ones((2, 3, 5)), ones((2, 2, 5)), 1, groups=2), "groups is 2"),
        (lambda: per_sample.conv(ones((2, 1, 5)), ones((2, 1, 5)), (1, 1)), "kernel_size has 2"),
        (
            lambda: per_sample.conv(ones((2, 1, 5)), ones((2, 1, 5)), 1, stride=0),
            "stride must be at least 1",
        ),
        (
            lambda: per_sample.conv(ones((2, 1, 5)), ones((2, 1, 3)), 1, stride=2, padding="same"),
            "needs stride=1",
        ),
        (lambda: per_sample.conv(ones((2, 5)), ones((2, 5)), 1), "spatial axes"),
        (lambda: per_sample.embedding([[0.0]], ones((1, 1, 2)), 3), "indices must hold integers"),
        (lambda: per_sample.embedding([[0]], ones((1, 2)), 3), r"\(N, ..., width\)"),
        (
            lambda: per_sample.embedding([0], ones((1, 2)), 3, padding_idx=3),
            "padding_idx must be at most 2",
        ),
        (lambda: per_sample.bias(ones((3, 2)), axis=0), "other than the first"),
        (lambda: per_sample.bias(ones(3)), "other than the first"),
        (lambda: per_sample.scale(ones((3, 2)), ones((3, 4))), "normalized has shape"),
        (lambda: per_sample.bias(ones((3, 2))) + per_sample.bias(ones((3, 4))), "cannot be added"),
        (lambda: per_sample.bias(ones((3, 2))).sum([1, 2]), r"weights must have shape \(3,\)"),
        (
            lambda: per_sample.dense(*[np.broadcast_to(1.0, (999, 10**5))] * 2).materialize(),
            "would need 7.99e.04 GB",
        ),
    ],
)
def test_bad_input(build, message):
    with pytest.raises((ValueError, TypeError, MemoryError), match=message):
        build()
