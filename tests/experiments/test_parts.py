"""The data generators, whitening and the staircase, against their definitions."""

import numpy as np
import pytest
import torch

from gradvar import experiments as ex

LEVELS = [-2.0, -0.7, 0.1, 0.3, 3.0]

GENERATORS = {
    "parity": lambda seed: ex.parity_samples(20, 6, [0, 3], seed=seed),
    "lines": lambda seed: ex.line_images(5, 2, seed=seed),
    "stocks": lambda seed: ex.stock_samples(20, [2, 0, 1], 4, seed=seed),
    "curves": lambda seed: ex.piecewise_linear_curves(5, 10, seed=seed),
    "staircase": lambda seed: ex.staircase_samples(20, [1, 2], 0.5, LEVELS, seed=seed),
}


@pytest.mark.parametrize("draw", GENERATORS.values(), ids=GENERATORS)
def test_a_seed_repeats_and_a_generator_moves_on(draw):
    rng = np.random.default_rng(3)
    np.testing.assert_equal(draw(3), draw(rng))
    assert not np.array_equal(draw(3)[0], draw(rng)[0])


@pytest.mark.parametrize("bits", [[], [4], [0, 2, 5]])
def test_parity_labels(bits):
    x, y = ex.parity_samples(2000, 6, bits)
    assert len(np.unique(x, axis=0)) == 64
    np.testing.assert_array_equal(y, (-1) ** x[:, bits].sum(1))


def test_a_label_is_the_slope_of_the_drawn_segment():
    images, labels = ex.line_images(500, 2)
    assert set(np.unique(images)) == {0, 1}
    assert abs(labels.mean()) < 0.1
    slopes = []
    for image in images.reshape(-1, 28, 28):
        rows, columns = np.nonzero(image)
        assert 1 <= len(rows) <= 24
        for taken in (rows, columns):  # no holes
            assert len(set(taken)) == np.ptp(taken) + 1
        slopes.append(np.sign(rows.sum() * columns.sum() - len(rows) * rows @ columns))
    agreement = np.array(slopes) * labels.ravel()  # 0 where the pixels are level or upright
    assert agreement.min() >= 0
    assert agreement.mean() > 0.9


def test_only_the_tied_stock_has_a_mean_return():
    stocks = [2, 0, 2]
    x, z = ex.stock_samples(6000, stocks, 4)
    assert set(np.unique(z)) == {-1, 1}
    means = [z[x == i].mean(0) for i in range(3)]
    np.testing.assert_allclose(means, np.eye(4)[stocks], atol=0.1)


def test_curves_have_three_uniform_knots():
    f, p = ex.piecewise_linear_curves(20_000, 5)
    assert ((p != 0).sum(1) == 3).all()
    np.testing.assert_allclose(f, p.cumsum(1).cumsum(1), atol=1e-13)
    np.testing.assert_allclose(p.T @ p / len(p), np.eye(5) / 5, atol=0.01)


def test_whitening_a_known_spectrum():
    rng = np.random.default_rng(0)
    left, right = (np.linalg.qr(rng.normal(size=(rows, 3)))[0] for rows in (50, 3))
    x = left * [1, 1e-3, 1e-9] @ right  # C itself would be singular in float64
    found = ex.whitening(x)
    assert found.condition_before == pytest.approx(1e18, rel=1e-5)
    assert found.condition_after == pytest.approx(1, rel=1e-5)
    white = x @ found.matrix
    np.testing.assert_allclose(white.T @ white / 50, np.eye(3), atol=1e-5)


def test_a_ridge():
    found = ex.whitening([[4, 0], [0, 2]], ridge=2)  # C = diag(8, 2)
    np.testing.assert_allclose(found.matrix, np.diag([10**-0.5, 0.5]), atol=1e-15)
    assert (found.condition_before, found.condition_after) == pytest.approx((4, 1.6))
    singular = ex.whitening([[3, 0]], ridge=16)
    np.testing.assert_allclose(singular.matrix, np.diag([0.2, 0.25]), atol=1e-15)
    assert singular.condition_before == singular.condition_after == np.inf


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_the_staircase_rounds_down(dtype):
    z = np.array([[-np.inf, -5, -0.7, 0.0999, 0.1], [0.3, 2.9, 6e4, np.inf, np.nan]], dtype).T
    expected = np.array([[-2, -2, -0.7, -0.7, 0.1], [0.3, 0.3, 3, 3, np.nan]], dtype).T
    np.testing.assert_array_equal(ex.staircase(z, LEVELS), expected, strict=True)
    from_torch = ex.torch_staircase(torch.from_numpy(z), LEVELS).numpy()
    np.testing.assert_array_equal(from_torch, expected, strict=True)


def test_sgd_through_the_torch_staircase_is_the_forward_only_update():
    x, y = ex.staircase_samples(64, [1, -2], 0.5, LEVELS)
    x, start = x.astype(np.float64), np.array([0.3, 0.2])
    w, b = (torch.tensor(v, dtype=torch.float64, requires_grad=True) for v in (start, 0.15))
    outputs = ex.torch_staircase(torch.tensor(x) @ w + b, torch.tensor(LEVELS, dtype=w.dtype))
    ((outputs - torch.tensor(y)) ** 2 / 2).mean().backward()
    weights, bias = ex.forward_only_update(start, 0.15, x, y, LEVELS, rate=0.1)
    np.testing.assert_allclose(weights, (w - 0.1 * w.grad).detach())
    assert bias == pytest.approx((b - 0.1 * b.grad).item())
    assert start.tolist() == [0.3, 0.2]


def test_forward_only_updates_find_the_target():
    x, y = ex.staircase_samples(4000, [1, -2], 0.5, LEVELS)
    weights, bias = np.zeros(2), 0.0
    for _ in range(200):
        weights, bias = ex.forward_only_update(weights, bias, x, y, LEVELS, rate=0.3)
    np.testing.assert_allclose([*weights, bias], [1, -2, 0.5], atol=0.01)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ex.line_images(0), "count must be at least 1"),
        (lambda: ex.line_images(1, seed=None), "seed must be an integer"),
        (lambda: ex.parity_samples(1, 3, [3]), "each of bits must be at most 2"),
        (lambda: ex.parity_samples(1, 3, [1, 1]), "bits must name each coordinate once"),
        (lambda: ex.parity_samples(1, 3, 2), "bits must list coordinates"),
        (lambda: ex.stock_samples(1, [0, 4], 4), "stocks must hold whole numbers"),
        (lambda: ex.stock_samples(1, [0.5], 4), "stocks must hold whole numbers"),
        (lambda: ex.piecewise_linear_curves(1, 2), "n must be at least 3"),
        (lambda: ex.staircase_samples(1, [1], [0, 1], LEVELS), "bias must be one number"),
        (lambda: ex.staircase(0, [1, 1]), "levels must increase"),
        (lambda: ex.staircase(0, []), "levels must have the shape"),
        (lambda: ex.staircase(1j, LEVELS), "z must hold real numbers"),
        (lambda: ex.torch_staircase(np.ones(2), LEVELS), "for arrays, use staircase"),
        (lambda: ex.forward_only_update([1], 0, [[1]], [[1]], LEVELS, rate=1), "y must have"),
        (lambda: ex.forward_only_update([1], 0, [[1]], [1, 2], LEVELS, rate=1), "x must have"),
        (lambda: ex.forward_only_update([1], 0, [[1]], [1], LEVELS, rate=0), "rate must be"),
        (lambda: ex.whitening([[1, 2], [2, 4]]), "spans only 1 of its 2.*ridge"),
        (lambda: ex.whitening([[1, np.nan]]), "x must be finite"),
        (lambda: ex.whitening([[1]], ridge=-1), "ridge must be at least 0"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
