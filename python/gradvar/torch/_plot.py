"""What `Monitor.plot` draws."""

import math
from typing import TYPE_CHECKING

import numpy as np

from gradvar._core import empty_figure
from gradvar.torch._history import LEVEL, History

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_LAYERS = 12
_LONGEST_NAME = 40


def _draw_noise_scale(axes: "Axes", history: History) -> None:
    columns = history.columns()
    names = "step", "batch_size", "noise_scale", "low", "high"
    step, size, scale, low, high = (np.array(columns[name], np.float64) for name in names)
    # An unresolved step's estimate and a wide interval's top can be of any size.
    shown = np.concatenate([size, scale[(scale > 0) & (high < math.inf)]])
    bottom, top = shown.min() / 4, max(shown.max(), low[low < math.inf].max(initial=0)) * 4
    band = low.clip(bottom, top), high.clip(bottom, top)
    label = f"{LEVEL:.0%} interval"
    if len(step) > 1:
        axes.fill_between(step, *band, alpha=0.25, linewidth=0, label=label)
    else:
        axes.vlines(step, *band, alpha=0.25, linewidth=8, label=label)
    marker = "." if len(step) < 50 else ""
    axes.plot(step, np.where(scale < math.inf, scale, np.nan), marker=marker, label="noise scale")
    axes.step(step, size, "--", where="post", marker=marker, color="black", label="batch size")
    axes.set(ylim=(bottom, top), yscale="log", xlabel="step", ylabel="samples")
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3, frameon=False)


def _draw_shares(axes: "Axes", shares: dict[str, float]) -> None:
    ranked = sorted(shares.items(), key=lambda each: -each[1])
    if len(ranked) > _MOST_LAYERS:
        ranked, rest = ranked[: _MOST_LAYERS - 1], ranked[_MOST_LAYERS - 1 :]
        ranked.append((f"{len(rest)} others", sum(share for _, share in rest)))
    names = [n if len(n) <= _LONGEST_NAME else "…" + n[1 - _LONGEST_NAME :] for n, _ in ranked]
    axes.barh(range(len(ranked)), [100 * share for _, share in ranked])
    axes.set_yticks(range(len(ranked)), names, fontsize="small", parse_math=False)
    axes.invert_yaxis()
    axes.set(xlabel="share of the noise in the latest steps (%)")


def figure_of(history: History) -> "Figure":
    if not len(history):
        raise ValueError(
            "there is nothing to plot: no step has been measured; call monitor.step() after "
            "backward() in some training steps first"
        )
    figure = empty_figure((11, 4))
    scale, layers = figure.subplots(1, 2, width_ratios=[5, 3])
    _draw_noise_scale(scale, history)
    _draw_shares(layers, history.layer_shares())
    return figure
