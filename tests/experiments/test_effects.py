"""Each failure and its remedy, at small sizes."""

import numpy as np
import pytest
import torch

import gradvar
from gradvar import experiments
from gradvar.experiments import _stocks
from gradvar.experiments._conditioning import learners, theory
from gradvar.experiments._parity import periodic, training
from gradvar.experiments._settings import Conditioning, Parity, Stocks


@pytest.fixture
def run(tmp_path):
    return lambda name, **options: experiments.run(name, tmp_path, progress=False, **options)


@pytest.mark.slow
def test_parity(run):
    small = {"exact_bits": 12, "periodic_sizes": [2, 6], "samples": 60_000}
    results = run("parity", sizes=[5, 24], steps=3000, **small)
    found = results.summary
    assert found["sgd", 5, "accuracy"] == 1
    assert abs(found["sgd", 24, "accuracy"] - 0.5) < 0.02
    assert found["exact", 5, "variance"] == pytest.approx(gradvar.parity_variance(5))
    assert found["exact", 12, "variance"] < found["exact", 12, "bound"]
    assert found["exact", 12, "variance"] < found["exact", 5, "variance"] / 2**5
    narrow, wide = (results.curves["linear_periodic", d, "variance"][1] for d in (2, 6))
    assert abs(wide[-1]) < wide[0] / 100
    assert abs(wide[-1]) < narrow[-1] / 10


def test_the_parity_loop_takes_autograds_steps():
    x, y = experiments.parity_samples(3 * 16, 4, [1, 2])
    x, y, rng = x.reshape(3, 16, 4), y.reshape(3, 16), np.random.default_rng(0)
    start = rng.standard_normal((5, 9), np.float32), rng.standard_normal(10, np.float32)
    first, second = (torch.tensor(values, requires_grad=True) for values in start)
    optimizer = torch.optim.SGD([first, second], training.RATE)
    for inputs, labels in zip(torch.tensor(x), torch.tensor(y), strict=True):
        optimizer.zero_grad()
        outputs = (inputs @ first[:-1] + first[-1]).relu() @ second[:-1] + second[-1]
        (1 - labels * outputs).relu().mean().backward()
        optimizer.step()
    training.hinge_steps(x, y, *start)
    np.testing.assert_allclose(start[0], first.detach(), atol=1e-6)
    np.testing.assert_allclose(start[1], second.detach(), atol=1e-6)


def test_the_periodic_variance_is_that_of_a_quadrature():
    # Gaussian x in polar coordinates, which suit ReLU units whose edges pass through 0.
    lengths, angles = np.meshgrid((np.arange(70) + 0.5) / 10, np.arange(360) * np.pi / 180)
    x = (lengths * [np.cos(angles), np.sin(angles)]).reshape(2, -1).T
    mass = (lengths * np.exp(-(lengths**2) / 2)).ravel()
    w, a = gradvar.MLP.random([2, 20, 1], seed=0).weights
    slopes = (x @ w.T > 0) * a
    g = np.hstack([slopes * x[:, :1], slopes * x[:, 1:], slopes, (x @ w.T).clip(0), x[:, :1] ** 0])
    phases = 2 * np.pi * periodic.directions(0, 2) @ x.T
    exact = [(np.cos(r * phases) * mass / mass.sum() @ g).var(0).sum() for r in periodic.RADII]

    curves = periodic.variances(Parity(0, samples=40_000), 2, lambda fraction: None).curves
    found, stderr = (curves["linear_periodic", 2, m][1] for m in ("variance", "variance_stderr"))
    assert (abs(found - exact) < 4 * stderr).all()
    assert (stderr < 0.2 * found).all()


@pytest.mark.slow
def test_lines(run):
    training = {"steps": 250, "decomposition_steps": 250, "batch": 32, "test_tuples": 200}
    found = run("lines", sizes=[3], images=24_000, check_images=24_000, **training).summary
    assert found["decomposition", 3, "accuracy"] > 0.7
    assert found["end_to_end", 3, "accuracy"] < 0.6

    assert found["decomposition", 3, "snr_low"] > 1e-4
    assert 0 < found["end_to_end", 3, "snr_high"] < 1e-5 * found["end_to_end", 3, "plugin_floor"]
    assert found["end_to_end", 3, "sampled_snr_low"] < 0
    assert found["end_to_end", 3, "plugin_snr"] > found["end_to_end", 3, "plugin_floor"] / 100

    low, high = (found["pretrained", 3, f"sampled_snr_{end}"] for end in ("low", "high"))
    assert 0 < low < found["pretrained", 3, "snr"] < high


@pytest.mark.slow
def test_stocks(run):
    found = run("stocks", sizes=[400], inputs=100, batch=20, steps=500, samples=2000).summary
    ratio = found["end_to_end", 400, "noise"] / found["decomposition", 400, "noise"]
    assert ratio == pytest.approx(400, rel=0.1)
    assert found["end_to_end_no_bias", 400, "loss"] < -0.95


@pytest.mark.slow
def test_end_to_end_stalls_on_stocks():
    # With a few hundred inputs it does not, so these are the paper's sizes.
    def final_loss(arm):
        return _stocks.train(Stocks(0), arm, "", 500, lambda done: None).summary[arm, 500, "loss"]

    assert final_loss("decomposition") < -0.95
    assert final_loss("end_to_end") > -0.8


def test_the_stock_estimators_have_one_mean():
    # With few stocks, the mean itself is hundreds of times the noise of this many samples.
    found = _stocks.at_initialisation(Stocks(0, inputs=10, samples=50_000), 4, None).summary
    assert found["end_to_end", 4, "snr"] * 50_000 > 100
    assert found["end_to_end", 4, "mean_gap"] < 3


@pytest.mark.slow
def test_conditioning(run):
    results = run("conditioning", sizes=[50, 100], length=25, steps=300)
    found = results.summary
    for arm, power in (("dense", 4), ("conv", 3), ("whitened", 0)):
        growth = found[arm, 100, "condition_number"] / found[arm, 50, "condition_number"]
        assert np.log2(growth) == pytest.approx(power, abs=0.15)
    assert found["whitened", 100, "condition_number"] < 1.1
    assert found["whitened", 25, "loss"] < 1e-20
    assert min(found["dense", 25, "loss"], found["conv", 25, "loss"]) > 0.01
    errors = results.curves["autoencoder", 25, "loss"][1]
    assert errors[-1] < errors[0] / 10
    assert 0.5 < found["expected_iterate", 25, "distance_at_rate_1"] < 4
    assert found["expected_iterate", 25, "distance_at_rate_1.9"] < 4
    assert found["expected_iterate", 25, "distance_at_rate_2.1"] == np.inf


def test_sgd_follows_the_expected_iterate():
    encoder = learners.Linear(Conditioning(0, length=4), "dense")
    curves, codes = experiments.piecewise_linear_curves(300 * 100, 4)
    encoder.learn(curves.reshape(300, 100, 4), codes.reshape(300, 100, 4))
    distance = np.linalg.norm(encoder.weights.T - np.linalg.inv(theory.ramps(4)), 2)
    start, expected = theory.expected_distance(4, 1, np.array([0, 300]))
    assert expected < 0.7 * start
    assert distance == pytest.approx(expected, rel=0.02)


@pytest.mark.slow
def test_flat(run):
    results = run("flat", sizes=[30], steps=700, batch=64)
    loss = {arm: curve[1] for (arm, _, _), curve in results.curves.items()}
    assert results.summary["gradient", 30, "squared_gradient_norm"] == 0
    for stuck in ("gradient", "smooth_bias_45"):
        assert loss[stuck][-1] == loss[stuck][0] > 50
    for learner in ("smooth", "end_to_end", "multiclass", "forward_only"):
        assert loss[learner][-1] < loss["gradient"][-1] / 10
    assert loss["forward_only"][-1] < min(loss["end_to_end"][-1], loss["multiclass"][-1])
