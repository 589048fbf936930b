"""A monitor's history: as columns, as a figure and as a saved state. And a report as a table."""

import copy
import io
import json
import math
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from gradvar.torch import Monitor
from noise_scale_runs import COUNT, fed, gradients, monitored
from torch_checks import mlp, train_step

SAMPLES = Path(__file__).parents[1] / "samples"


def sample(version):
    return json.loads((SAMPLES / f"monitor-v{version}.json").read_text())


def through_json(state):
    return json.loads(json.dumps(state, allow_nan=False))


def test_the_history_has_what_was_read_at_each_measured_step():
    layer, rows = nn.Linear(8, 1, bias=False), []
    with Monitor(layer, every=2, window=3) as monitor:
        assert not any(monitor.history.values())
        for step, batch in enumerate(gradients(0.1, 8, 11)):
            (report,) = fed(monitor, layer, [batch * (math.inf if step == 4 else 1)])
            if report:
                snr, (low, high) = report.snr, monitor.noise_scale_interval()
                own = {"snr": float(snr), "signal": snr.signal, "noise": snr.noise, "tokens": None}
                smoothed = {"noise_scale": monitor.noise_scale, "noise_scale_tokens": None}
                rows.append(own | smoothed | {"low": low, "high": high, "step": step})
    assert monitor.history["step"] == [0, 2, 6, 8, 10]
    columns = {name: pytest.approx([row[name] for row in rows]) for name in rows[0]}
    assert monitor.history == columns | {"batch_size": [COUNT] * 5}
    assert pytest.importorskip("pandas").DataFrame(monitor.history).shape == (5, 10)


@pytest.mark.parametrize("steps", [1, 6])
def test_the_figure(steps):
    model = nn.Sequential(*(nn.Linear(5, 5) for _ in range(14)))
    model.add_module("a$^$", nn.Linear(5, 1))
    with Monitor(model) as monitor:
        reports = [train_step(model, monitor, torch.randn(8, 5) * 100) for _ in range(steps)]
    figure = monitor.plot()
    figure.savefig(io.BytesIO())
    scale, layers = figure.axes
    lines = {line.get_label(): list(line.get_ydata()) for line in scale.lines}
    assert lines == {"noise scale": monitor.history["noise_scale"], "batch size": [8] * steps}
    names = [label.get_text() for label in layers.get_yticklabels()]
    shares = dict(zip(names, (bar.get_width() for bar in layers.patches), strict=True))
    noise = lambda r: sum(p.snr.noise for n, p in r.parameters.items() if "$" in n)  # noqa: E731
    assert shares["a$^$"] == pytest.approx(
        sum(100 * noise(r) / r.snr.noise for r in reports) / steps
    )
    assert (names[-1], sum(shares.values())) == ("4 others", pytest.approx(100))


@pytest.mark.parametrize("batches", [torch.zeros(2, 4, 2), torch.eye(2).expand(2, 2, 2)])
def test_a_figure_with_nothing_resolved(batches):
    figure = monitored(batches)[0].plot()
    figure.savefig(io.BytesIO())
    bottom, top = figure.axes[0].get_ylim()
    assert bottom < batches.shape[1] < top < 1000


def test_no_figure_without_steps_or_matplotlib(monkeypatch):
    with pytest.raises(ValueError, match="no step has been measured"):
        monitored([], width=2)[0].plot()
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        monitored(gradients(1, 2, 1))[0].plot()


def test_a_report_prints_its_totals_and_its_noisiest_parameters():
    model = nn.Sequential(*(nn.Linear(5, 5) for _ in range(6)))
    with Monitor(model) as monitor:
        report = train_step(model, monitor, torch.randn(8, 5))
    title, _, whole, *rows, rest = str(report).splitlines()
    assert (title, rest) == ("8 samples", "and 4 more in report.parameters")
    ranked = sorted(report.parameters, key=lambda name: -report.parameters[name].snr.noise)
    assert [row.split()[0] for row in rows] == ranked[:8]
    for row, snr in [(whole, report.snr), (rows[0], report.parameters[ranked[0]].snr)]:
        shown = [float(each.rstrip("%")) for each in row.split()[-5:]]
        share = 100 * snr.noise / report.snr.noise
        assert shown == pytest.approx([share, snr, snr.signal, snr.noise, snr.noise_scale], 0.01)


@pytest.mark.parametrize("window", [5, 20, None])
def test_a_resumed_run_is_a_whole_one(window):
    batches = gradients(0.01, 8, 16) * torch.randn(16, 1, 1).exp()
    batches[[0, 8]] = 0
    state = through_json(monitored(batches[:11], window=window)[0].state_dict())
    resumed, whole = (
        monitored(batches[11:], state, window=window)[0],
        monitored(batches, window=window)[0],
    )
    assert math.inf in whole.history["high"]
    assert resumed.history == {n: pytest.approx(x, nan_ok=True) for n, x in whole.history.items()}
    assert str(resumed) == str(whole)


def test_a_run_may_resume_with_another_window():
    batches = gradients(0.1, 8, 9)
    state = monitored(batches, window=2)[0].state_dict()
    assert monitored([], state, 8)[0].noise_scale == monitored(batches)[0].noise_scale


def test_steps_of_another_power_stay_in_the_history_and_leave_the_window():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    with Monitor(model) as plain:
        train_step(model, plain, torch.randn(8, 5))
        optimizer.step()
    with Monitor(model, optimizer=optimizer) as scaled:
        scaled.load_state_dict(plain.state_dict())
        assert math.isnan(scaled.noise_scale)
        report = train_step(model, scaled, torch.randn(8, 5))
        scaled.load_state_dict(scaled.state_dict())
    assert scaled.history["noise_scale"] == pytest.approx([plain.noise_scale, scaled.noise_scale])
    assert scaled.noise_scale == pytest.approx(report.snr.noise_scale)
    assert "scaled by     Adam, power=" in str(scaled)


@pytest.mark.parametrize("window", [20, None])
@pytest.mark.parametrize("version", [1, 2])
def test_an_earlier_state_has_its_noise_scale_and_gives_way(version, window):
    saved = sample(version)
    state, interval = saved.get("state", saved), saved.get("interval", (0, math.inf))
    for _ in range(2):  # it may be saved again before any step
        monitor, _ = monitored([], state, 8, window=window)
        old = sample(version).get("state", saved)
        assert monitor.noise_scale == old["noise"] / old["signal"]
        assert monitor.noise_scale_interval() == pytest.approx(interval)
        assert str(monitor).startswith(f"noise scale   {monitor.noise_scale:.3g} samples")
        assert monitor.noise_scale_tokens is None
        state = through_json(monitor.state_dict())
    batches = gradients(0.1, 8, 3) * 1e-6
    resumed, fresh = (monitored(batches, each, window=window)[0] for each in (state, None))
    assert resumed.noise_scale_interval() == fresh.noise_scale_interval()
    assert resumed.history["step"][0] == old["steps"]


def test_the_stored_sample_of_version_3():
    saved = sample(3)
    monitor, _ = monitored([], saved["state"], 8)
    assert monitor.state_dict() == saved["state"]
    assert monitor.noise_scale_interval() == pytest.approx(saved["interval"])
    assert monitor.noise_scale_tokens == pytest.approx(saved["noise_scale_tokens"])


@pytest.mark.parametrize(
    ("version", "name", "value"),
    [
        (1, "noise", -1),
        (2, "bound", math.nan),
        (2, "squared_weight", 0),
        (2, "signal_squares", -1),
        (3, "noise", [-1] * 4),
        (3, "signal", ["nan"] * 4),
        (3, "units", [1] * 4),
        (3, "step", [0]),
        (3, "low", None),
        (3, "shares", [{"weight": 0}]),
    ],
)
def test_a_damaged_state_changes_nothing(version, name, value):
    state = copy.deepcopy(sample(version).get("state", sample(version)))
    (state if name in state else state["history"])[name] = value
    monitor, _ = monitored(gradients(0.1, 8, 2))
    before = monitor.state_dict()
    with pytest.raises(ValueError, match="damaged"):
        monitor.load_state_dict(state)
    assert monitor.state_dict() == before
