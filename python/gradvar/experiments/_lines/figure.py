"""The figure of `lines`."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gradvar.experiments._drawing import finish, intervals
from gradvar.experiments._record import Record, series
from gradvar.experiments._settings import Lines

FIGURE_SIZE = (8.6, 7.0)

_POOLED: dict[str, Any] = {"color": "black", "fmt": "o-", "markersize": 4}
_SAMPLED: dict[str, Any] = {"color": "tab:purple", "fmt": "D", "markersize": 4}
_BESIDE = 0.1  # sampled values stand this far from pooled ones


def _estimate(
    axes: Axes, record: Record, arm: str, metric: str, shift: float = 0, **style: Any
) -> None:
    sizes, value = series(record, arm, metric)
    low, high = (series(record, arm, f"{metric}_{end}")[1] for end in ("low", "high"))
    intervals(axes, sizes + shift, value, low, high, **style)


def draw(figure: Figure, record: Record, settings: Lines) -> None:
    (whole, parts), (initial, check) = figure.subplots(2, 2, height_ratios=(2, 3))
    for axes, arm, title in (
        (whole, "end_to_end", "End-to-end training"),
        (parts, "decomposition", "Decomposition"),
    ):
        for k in settings.sizes:
            axes.plot(*record.curves[arm, k, "accuracy"], label=f"k = {k}")
        axes.set_ylim(0.45, 1.01)
        finish(axes, title, "step", "test accuracy", loc="center right")

    _estimate(initial, record, "decomposition", "snr", color="tab:cyan", label="decomposition")
    _estimate(initial, record, "end_to_end", "snr", label="end-to-end, pooled", **_POOLED)
    plugin, floor = (series(record, "end_to_end", name) for name in ("plugin_snr", "plugin_floor"))
    initial.plot(*plugin, "s", color="tab:brown", fillstyle="none", label="end-to-end, plug-in")
    initial.plot(*floor, ":", color="tab:brown", label="the plug-in's floor, 1/N")

    _estimate(check, record, "pretrained", "snr", label="pooled", **_POOLED)
    _estimate(check, record, "pretrained", "sampled_snr", _BESIDE, label="sampled", **_SAMPLED)
    for axes, title in (
        (initial, "Signal-to-noise ratio at initialisation"),
        (check, "Check, with a pretrained first network"),
    ):
        axes.set(yscale="log", xticks=settings.sizes)
        finish(axes, title, "images in a tuple, k", "SNR, 95% interval", loc="lower left")
