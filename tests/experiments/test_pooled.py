"""The pooled estimate of `lines`, against a list of every tuple."""

import numpy as np
import pytest
import torch

from gradvar.experiments._lines import pooled
from gradvar.experiments._lines.model import combiner, hinge
from gradvar.experiments._lines.pooled import mean_gradient
from gradvar.experiments._lines.snr import pooled_metrics
from gradvar.experiments._networks import initialised


def problem(count, k):
    rng = np.random.default_rng(k)
    labels = torch.tensor(np.stack([rng.permutation(count) % 2 * 2.0 - 1 for _ in range(k)], 1))
    features = torch.tensor(rng.normal(size=(count, k, 3))) + labels[..., None]
    last = initialised(rng, torch.nn.Linear(3, 1))[0].double()
    return last, combiner(0, k).double(), features, labels


@pytest.mark.slow
@pytest.mark.parametrize("k", [1, 2, 3, 4])
def test_the_grid_is_fine_enough_for_a_pool_of_real_size(k, monkeypatch):
    found = mean_gradient(*problem(4000, k))
    monkeypatch.setattr(pooled, "_NODES", 4 * pooled._NODES)
    finer = mean_gradient(*problem(4000, k))
    assert (found - finer).norm() < 0.01 * finer.norm()


@pytest.mark.parametrize("k", [1, 2, 3, 4])
def test_it_is_the_mean_over_all_tuples(k, monkeypatch):
    # A pool small enough to list needs a finer grid: each tuple near a kink counts for much.
    monkeypatch.setattr(pooled, "_NODES", 4 * pooled._NODES)
    last, second, features, labels = problem(10, k)
    rows = torch.cartesian_prod(*[torch.arange(10)] * k).reshape(-1, k)
    losses = []
    for turn in range(k):
        pools = torch.arange(k).roll(turn)
        outputs = second(last(features[rows, pools])[..., 0])[:, 0]
        assert outputs.abs().max() < 1
        losses.append(hinge(outputs, labels[rows, pools].prod(1)).mean())
    expected = torch.autograd.grad(sum(losses) / k, last.weight)[0][0]
    found = mean_gradient(last, second, features, labels)
    assert (found - expected).norm() < 0.01 * expected.norm()


def test_outputs_past_the_margin_have_no_gradient():
    last, second, features, labels = problem(200, 1)
    with torch.no_grad():
        second[-1].bias += 2
    outputs = second(last(features)[..., 0])
    assert (outputs > 1).all()
    expected = torch.autograd.grad(hinge(outputs, labels).mean(), last.weight)[0][0]
    found = mean_gradient(last, second, features, labels)
    assert (found - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("mean", [0.3, 3])
def test_the_interval_covers_the_truth_and_is_not_slack(mean):
    rng, truth = np.random.default_rng(0), 4 * mean**2 / 5
    trials = [pooled_metrics(rng.normal(mean, size=(16, 4)), noise=5) for _ in range(100)]
    value, low, high = np.array([list(trial.values()) for trial in trials]).T
    assert np.mean((low < truth) & (truth < high)) >= 0.9
    assert np.median(high - value) < 3 * value.std()
