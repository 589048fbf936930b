"""The noise scale over a window of steps, and what `print(monitor)` says of it."""

import math
import statistics

import pytest
import torch
from torch import nn

from gradvar.torch import Monitor
from noise_scale_runs import COUNT, gradients, monitored
from torch_checks import Model, smoothed, train_step


def reading(monitor):
    return monitor.noise_scale, *monitor.noise_scale_interval()


def printed(monitor):
    return {line[:14].strip(): line[14:] for line in str(monitor).splitlines()}


@pytest.mark.parametrize("window", [1, 3, 20, None])
def test_the_window_has_the_latest_steps_and_nothing_older(window):
    sizes = torch.randint(8, 64, (25,)).tolist()
    batches = [gradients(0.5, 8, 1, size)[0] * torch.randn(()).exp() for size in sizes]
    batches[0] *= 1e12
    monitor, reports = monitored(batches, window=window)
    latest = slice(-(window or 0), None)
    assert monitor.noise_scale == pytest.approx(smoothed(reports[latest]))
    assert reading(monitor) == pytest.approx(reading(monitored(batches[latest], window=30)[0]))
    narrow, wide = monitor.noise_scale_interval(0.5), monitor.noise_scale_interval(0.99)
    assert wide[0] < narrow[0] < monitor.noise_scale < narrow[1] < wide[1]


def converging_regression():
    """And each step's true noise scale, which is 21 + 0.2 / |error in the weights|^2."""
    layer, truths = nn.Linear(20, 1, bias=False), []
    optimizer, best = torch.optim.SGD(layer.parameters(), 0.05), 10 * torch.eye(20)[:1]
    with Monitor(layer) as monitor:
        for _ in range(80):
            x = torch.randn(256, 20)
            optimizer.zero_grad()
            (layer(x) - x @ best.T - 0.1 * torch.randn(256, 1)).square().mean().backward()
            monitor.step()
            truths.append(21 + 0.2 / (layer.weight - best).square().sum().item())
            optimizer.step()
    return monitor, truths


def test_old_large_gradients_do_not_outweigh_those_of_a_converging_regression():
    """The truth climbs from about 500 to 5000 within the window."""
    estimates = []
    for monitor, truths in (converging_regression() for _ in range(5)):
        assert "a larger batch" in str(monitor)
        ends = zip(monitor.history["low"], truths, monitor.history["high"], strict=True)
        assert sum(low <= truth <= high for low, truth, high in ends) >= 0.9 * len(truths)
        estimates.append(monitor.noise_scale)
    assert 1000 < statistics.median(estimates) < 5000


def test_an_outlier_opens_the_interval_until_it_has_left():
    batches = gradients(1 / 22.8, 20, 70, 256)
    batches[49, 0] *= 1e4
    monitor, _ = monitored(batches)
    history = monitor.history
    assert history["noise_scale"][20:] == pytest.approx([22.8] * 50, rel=0.35)
    assert max(history["low"][49:69]) < 22.8
    assert [step for step in range(20, 70) if history["high"][step] > 40] == [*range(49, 69)]
    assert reading(monitor) == reading(monitored(batches[50:])[0])
    assert "far larger" in printed(monitored(batches[:55])[0])["to resolve it"]


def test_a_short_last_batch_weighs_little():
    batches = [*gradients(0.01, 20, 19, 256), torch.ones(2, 20) / 20**0.5]
    assert monitored(batches, variance=True)[0].noise_scale == pytest.approx(100, rel=0.2)


@pytest.mark.parametrize("factors", [[1, 0], [0, 1], [1] * 20, [1, 2, 0.5] * 5])
def test_one_batch_tells_no_more_for_being_repeated(factors):
    batch = gradients(0.2, 8, 1)
    monitor, _ = monitored(batch * torch.tensor(factors)[:, None, None])
    value, low, high = reading(monitored(batch)[0])
    assert monitor.noise_scale == pytest.approx(value)
    ends = monitor.noise_scale_interval()
    assert ends[0] <= 1.001 * low < high / 2 <= 1.001 * ends[1] / 2


@pytest.mark.parametrize("window", [20, None])
def test_no_steps_no_signal_and_no_noise(window):
    for batches, interval in [
        (torch.zeros(0, COUNT, 2), (0, math.inf)),
        (torch.zeros(5, COUNT, 2), (0, math.inf)),
        (torch.ones(5, COUNT, 2), (0, 0)),
    ]:
        monitor, _ = monitored(batches, width=2, variance=True, window=window)
        assert monitor.noise_scale_interval() == interval
        assert ("unknown" in str(monitor)) == (not batches.any())


@pytest.mark.parametrize("size", [1e-140, 1e60])
def test_the_size_of_the_gradients_does_not_matter(size):
    batches = gradients(0.1, 8, 6).double()
    layer = nn.Linear(8, 1, bias=False).double()
    with Monitor(layer) as monitor:
        for rows in batches * size:
            layer(rows).mean().backward()
            monitor.step()
    assert reading(monitor) == pytest.approx(reading(monitored(batches.float())[0]), rel=0.02)


@pytest.mark.parametrize(("steps", "way"), [(8, "measure more steps"), (20, "pass window=80")])
def test_an_unresolved_signal_has_a_lower_bound_and_a_way_out(steps, way):
    batches = gradients(0, 8, steps)
    monitor, _ = monitored(batches - 0.5 * batches.mean(1, keepdim=True))
    (low, high), lines = monitor.noise_scale_interval(), printed(monitor)
    assert (monitor.noise_scale, high) == (math.inf, math.inf)
    assert COUNT < low < 100 * COUNT
    assert lines["noise scale"].startswith("at least")
    assert float(lines["noise scale"].split()[2]) == pytest.approx(low, rel=5e-3)
    assert "not resolved" in lines["95% interval"]
    assert lines["to resolve it"].startswith(way)


def test_a_falling_signal_leaves_the_top_open():
    batches = torch.cat([gradients(0.7**step, 100, 1) for step in range(20)])
    assert "is falling" in printed(monitored(batches)[0])["to resolve it"]


@pytest.mark.parametrize(
    ("snr", "advice"),
    [
        (0.5, "a smaller batch"),
        (0.045, "keep it"),
        (1 / COUNT, "within"),
        (0.005, "a larger batch"),
    ],
)
def test_printing(snr, advice):
    monitor, _ = monitored(gradients(snr, 100, 30))
    first, second, third, samples = (line.split() for line in str(monitor).splitlines())
    shown = float(first[2]), float(second[2]), float(second[4])
    assert shown == pytest.approx(reading(monitor), rel=5e-3)
    assert third[2] == f"{COUNT},"
    assert samples == ["samples", "rows"]
    assert advice in str(monitor)
    assert "heavy" not in str(monitor)


@pytest.mark.parametrize(("factor", "line"), [(2, "67% of it is in 'second'"), (1, None)])
def test_a_layer_with_most_of_the_noise_is_named(factor, line):
    layers = {name: nn.Linear(5, 1) for name in ("first", "second", "third")}
    model = Model(lambda s, x: s.first(x) + factor * s.second(x) + s.third(x), **layers)
    with Monitor(model) as monitor:
        for _ in range(3):
            train_step(model, monitor, torch.randn(8, 5))
    assert printed(monitor).get("noise") == line


def test_heavy_tails_are_shown():
    batches = torch.randn(4, 256, 20) * torch.randn(4, 256, 1).exp()
    monitor, reports = monitored(batches)
    assert all(r.snr.heavy_tailed and r.parameters["weight"].snr.heavy_tailed for r in reports)
    assert "heavy-tailed" in str(monitor)


def test_bad_arguments():
    with pytest.raises(ValueError, match="window"):
        Monitor(nn.Linear(1, 1), window=0)
    with Monitor(nn.Linear(1, 1)) as monitor, pytest.raises(ValueError, match="level"):
        monitor.noise_scale_interval(95)
