"""The noise scale over a window of steps: its interval, its text and its saved state."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from gradvar.torch import Monitor

SAMPLES = Path(__file__).parents[1] / "samples"
COUNT = 32


def fed(monitor, layer, batches):
    """The rows of each batch are its samples' gradients."""
    reports = []
    for rows in batches:
        layer(rows).mean().backward()
        reports.append(monitor.step())
    return reports


def gradients(snr, rank, steps):
    """The noise has a trace of 1."""
    return (snr**0.5 + torch.randn(steps, COUNT, rank)) / rank**0.5


def monitored(batches, **options):
    layer = nn.Linear(batches.shape[-1], 1, bias=False)
    with Monitor(layer, **options) as monitor:
        return monitor, fed(monitor, layer, batches)


@pytest.mark.slow
@pytest.mark.parametrize("snr", [0.002, 1 / COUNT, 0.5])
@pytest.mark.parametrize(("rank", "steps", "window"), [(2, 5, 20), (100, 5, None), (8, 16, 4)])
def test_the_interval_covers_and_is_no_wider_than_it_must_be(snr, rank, steps, window):
    """Widths are those of the inverse, which stays finite."""
    covers, widths, estimates = [], [], []
    for _ in range(300):
        monitor, _ = monitored(gradients(snr, rank, steps), window=window)
        (low, high), state = monitor.noise_scale_interval(), monitor.state_dict()
        assert low <= monitor.noise_scale <= high
        covers.append(low <= 1 / snr <= high)
        widths.append(1 / low - 1 / high)
        estimates.append(state["signal"] / state["noise"])
    ratio = np.median(widths) / (2 * 1.96 * np.std(estimates))
    print(f"covered {np.mean(covers):.3f}, width {ratio:.2f}")
    assert 0.9 <= np.mean(covers) <= 0.99
    assert ratio <= 1.5


@pytest.mark.parametrize("window", [1, 3, 20, None])
def test_the_window_weighs_the_steps(window):
    monitor, reports = monitored(gradients(0.5, 8, 9), window=window)
    weights = (1 - 1 / (window or math.inf)) ** np.arange(9)[::-1]
    noise, signal = (weights @ [getattr(r.snr, n) for r in reports] for n in ("noise", "signal"))
    assert monitor.noise_scale == pytest.approx(noise / signal)
    narrow, wide = monitor.noise_scale_interval(0.5), monitor.noise_scale_interval(0.99)
    assert wide[0] < narrow[0] < monitor.noise_scale < narrow[1] < wide[1]


def test_no_steps_no_signal_and_no_noise():
    for batches, interval in [
        (torch.zeros(0, COUNT, 2), (0, math.inf)),
        (torch.zeros(5, COUNT, 2), (0, math.inf)),
        (torch.ones(5, COUNT, 2), (0, 0)),
    ]:
        monitor, _ = monitored(batches, variance=True)
        assert monitor.noise_scale_interval() == interval
        assert ("unknown" in str(monitor)) == (not batches.any())
    monitor, _ = monitored(gradients(0, 8, 20))
    assert monitor.noise_scale_interval()[1] == math.inf
    assert "not resolved" in str(monitor)


@pytest.mark.parametrize(
    ("snr", "advice"), [(0.5, "a smaller batch"), (1 / COUNT, "within"), (0.005, "a larger batch")]
)
def test_printing(snr, advice):
    monitor, _ = monitored(gradients(snr, 100, 30))
    first, second, third, samples = (line.split() for line in str(monitor).splitlines())
    shown = float(first[2]), float(second[2]), float(second[4])
    assert shown == pytest.approx((monitor.noise_scale, *monitor.noise_scale_interval()), rel=5e-3)
    assert third[2] == f"{COUNT},"
    assert samples == ["samples", "rows"]
    assert advice in str(monitor)
    assert "heavy" not in str(monitor)


def test_heavy_tails_are_shown():
    batches = torch.randn(4, 256, 20) * torch.randn(4, 256, 1).exp()
    monitor, reports = monitored(batches)
    assert all(r.snr.heavy_tailed and r.parameters["weight"].snr.heavy_tailed for r in reports)
    assert "heavy-tailed" in str(monitor)


def test_a_resumed_run_has_the_interval_of_a_whole_one():
    batches, layer = gradients(0.1, 8, 12), nn.Linear(8, 1, bias=False)
    with Monitor(layer) as resumed:
        resumed.load_state_dict(json.loads(json.dumps(monitored(batches[:7])[0].state_dict())))
        fed(resumed, layer, batches[7:])
    assert resumed.noise_scale_interval() == monitored(batches)[0].noise_scale_interval()


def test_a_state_of_version_1_gains_an_interval_from_the_next_steps():
    layer = nn.Linear(8, 1, bias=False)
    with Monitor(layer) as monitor:
        old = {"version": 1, "steps": 9, "overflowed": 0, "signal": 0.8, "noise": 8.0}
        monitor.load_state_dict(old)
        assert (monitor.noise_scale, monitor.noise_scale_interval()) == (10, (0, math.inf))
        assert str(monitor).startswith("noise scale   10 samples")
        fed(monitor, layer, gradients(0.1, 8, 10))
    low, high = monitor.noise_scale_interval()
    assert 5 < low < 10 < high < 20


def test_the_stored_sample_of_version_2():
    saved = json.loads((SAMPLES / "monitor-v2.json").read_text())
    monitor = Monitor(nn.Linear(1, 1))
    monitor.load_state_dict(saved["state"])
    assert monitor.state_dict() == saved["state"]
    assert monitor.noise_scale_interval() == pytest.approx(saved["interval"])
    for damage in ({"bound": math.nan}, {"squared_weight": 0}, {"signal_squares": -1}):
        with pytest.raises(ValueError, match="damaged"):
            monitor.load_state_dict(saved["state"] | damage)
    assert monitor.state_dict() == saved["state"]


def test_bad_arguments():
    with pytest.raises(ValueError, match="window"):
        Monitor(nn.Linear(1, 1), window=0)
    with pytest.raises(ValueError, match="level"):
        Monitor(nn.Linear(1, 1)).noise_scale_interval(95)
