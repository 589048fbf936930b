"""What the experiments' figures share."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import NDArray


def finish(axes: Axes, title: str, xlabel: str, ylabel: str, **legend: Any) -> None:
    axes.set_title(title, fontsize="medium", fontweight="bold", loc="left")
    axes.set(xlabel=xlabel, ylabel=ylabel)
    axes.grid(alpha=0.25)
    if axes.get_legend_handles_labels()[0]:
        axes.legend(fontsize="small", **legend)


def intervals(
    axes: Axes,
    x: NDArray[np.float64],
    value: NDArray[np.float64],
    low: NDArray[np.float64],
    high: NDArray[np.float64],
    **style: Any,
) -> None:
    """Estimates on a log axis. Where the interval reaches zero, an arrow hangs from its top."""
    resolved = low > 0
    errors = np.array([value - low, high - value])[:, resolved]
    axes.errorbar(x[resolved], value[resolved], errors, capsize=3, **style)
    bounded = ~resolved & (high > 0)
    if bounded.any():
        top = high[bounded]
        axes.errorbar(x[bounded], top, 0.6 * top, uplims=True, fmt="_", color=style["color"])
