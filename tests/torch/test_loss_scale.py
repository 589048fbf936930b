"""However a step's loss is divided among its passes, each sample's gradient is its own."""

import pytest
import torch

from gradvar.torch import Monitor
from torch_checks import unit

INPUTS = torch.tensor([[1.0], [3], [5], [7]])

# The sizes of the passes, each one's loss from its outputs, and the factor that stays in it.
STEPS = {
    "a sum": ([4], lambda y: y.sum(), 1),
    "two sums": ([3, 1], lambda y: y.sum(), 1),
    "a sum by hand": ([4], lambda y: sum(each.mean() for each in y), 1),
    "a quotient": ([4], lambda y: y.sum() / 4, 1),
    "a quotient of tensors": ([3, 1], lambda y: y.sum() / torch.tensor(len(y)), 1),
    "terms that are divided": ([4], lambda y: (y / 4).sum(), 1),
    "two means": ([3, 1], lambda y: y.mean(), 1),
    "two halved means": ([2, 2], lambda y: y.mean() / 2, 1),
    "unequal halved means": ([3, 1], lambda y: y.mean() / 2, 1),
    "halved quotients": ([3, 1], lambda y: y.sum() / len(y) / 2, 1),
    "weighted means": ([3, 1], lambda y: y.mean() * (len(y) / 4), 1),
    "means weighted by tensors": ([3, 1], lambda y: y.mean() * torch.tensor(len(y) / 4), 1),
    "shares": ([3, 1], lambda y: y.sum() / 4, 1),
    "shares of one": ([1] * 4, lambda y: y.sum() / 4, 1),
    "shares of eight tokens": ([1, 3], lambda y: y.sum() / torch.tensor(8), 0.5),
    "half a mean": ([4], lambda y: 0.5 * y.mean(), 0.5),
    "half a sum": ([4], lambda y: 0.5 * y.sum(), 0.5),
    "a hundredth of a sum": ([4], lambda y: 0.01 * y.sum(), 0.01),
    "a sum that is halved": ([4], lambda y: y.sum() / 2, 0.5),
    "thirds of sums": ([2, 1, 1], lambda y: y.sum() / 3, 1),
    "a mean over fewer tokens than rows": ([4], lambda y: y.sum() / 3, 4 / 3),
    "a mean over one token": ([4], lambda y: y.sum() / torch.tensor(1), 4),
    "a weighted sum before a sum": ([4], lambda y: 0.1 * y.sum() + y.sum(), 1.1),
    "a weighted sum before the mean": ([4], lambda y: 0.5 * y.sum() + y.mean(), 3),
    "a third of accumulated means": ([2, 2], lambda y: y.mean() / 3 / 2, 1 / 3),
    "a sum beside the mean": ([4], lambda y: y.sum() + y.mean(), 5),
}


@pytest.mark.parametrize("has_scaler", [False, True])
@pytest.mark.parametrize("name", STEPS)
def test_1_3_5_7(name, has_scaler):
    (sizes, loss, factor), scaler = STEPS[name], torch.amp.GradScaler("cpu", enabled=has_scaler)
    with Monitor(model := unit(), variance=True) as monitor:
        for batch in INPUTS.split(sizes):
            scaler.scale(loss(model(batch))).backward()
        report = monitor.step()
    assert (report.squared_norms / factor**2).tolist() == pytest.approx([1, 9, 25, 49])
    assert report.snr.noise / factor**2 == pytest.approx(20 / 3)
    assert report.parameters["weight"].mean.item() == pytest.approx(4 * factor)


@pytest.mark.parametrize("weight", [1, 1 / 4])
def test_a_sum_or_a_mean_by_the_gradient_that_is_passed(weight):
    with Monitor(model := unit()) as monitor:
        model(INPUTS).backward(torch.full((4, 1), weight, dtype=torch.float32))
        assert monitor.step().squared_norms.tolist() == pytest.approx([1, 9, 25, 49])


@pytest.mark.parametrize("reduce", [torch.mean, torch.sum])
def test_a_short_last_group_is_known_by_the_whole_ones(reduce):
    with Monitor(model := unit()) as monitor:
        for sizes in ([1, 1, 2], [2, 2], [4]):
            for batch in INPUTS.split(sizes):
                (reduce(model(batch)) / 3).backward()
            assert monitor.step().squared_norms.tolist() == pytest.approx([1, 9, 25, 49])


def test_a_weight_on_one_pass_is_part_of_its_loss():
    with Monitor(model := unit()) as monitor:
        model(INPUTS[:3]).mean().backward()
        (0.5 * model(INPUTS[3:]).mean()).backward()
        assert monitor.step().squared_norms.tolist() == pytest.approx([1, 9, 25, 12.25])


@pytest.mark.parametrize(
    ("options", "loss", "loss_scale", "factor"),
    [
        ({"reduction": "mean"}, lambda y: y.sum(), None, 2),
        ({"reduction": "sum"}, lambda y: y.mean(), None, 0.5),
        ({"reduction": "sum"}, lambda y: y.sum() / 4, 1 / 4, 1),
        ({}, lambda y: y.mean() / 2, 1.0, 0.5),
        ({}, lambda y: y.mean() / 5, 1 / 5, 1),
        ({}, lambda y: y.sum() / 5, 1 / 5, 1),
    ],
)
def test_what_is_given_holds(options, loss, loss_scale, factor):
    with Monitor(model := unit(), **options) as monitor:
        for batch in INPUTS.chunk(2):
            loss(model(batch)).backward()
        norms = monitor.step(loss_scale).squared_norms
    assert (norms / factor**2).tolist() == pytest.approx([1, 9, 25, 49])
