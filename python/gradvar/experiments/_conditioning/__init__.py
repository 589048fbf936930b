"""`conditioning`: encoding piecewise-linear curves, with well and badly conditioned models."""

from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gradvar.experiments._conditioning.learners import snapshots, train
from gradvar.experiments._conditioning.theory import RATES, condition_numbers, expected_iterate
from gradvar.experiments._drawing import finish
from gradvar.experiments._record import Record, Trial, series
from gradvar.experiments._settings import Conditioning

FIGURE_SIZE = (8.6, 8.8)

_LINEAR_ARMS = ("dense", "conv", "whitened")
_ARMS = (*_LINEAR_ARMS, "autoencoder")


def plan(settings: Conditioning) -> dict[str, Trial]:
    trials: dict[str, Trial] = {"Theorem 3": partial(expected_iterate, settings)}
    for arm in _LINEAR_ARMS:
        trials[f"condition numbers of {arm}"] = partial(condition_numbers, settings, arm)
    return trials | {arm: partial(train, settings, arm) for arm in _ARMS}


def _draw_condition_numbers(axes: Axes, record: Record, sizes: tuple[int, ...]) -> None:
    for arm in _LINEAR_ARMS:
        points, label = series(record, arm, "condition_number"), arm
        if len(sizes) > 1 and arm != "whitened":
            label += f", $n^{{{np.polyfit(np.log(points[0]), np.log(points[1]), 1)[0]:.1f}}}$"
        axes.loglog(*points, "o-", label=label)
    axes.set_xticks(sizes, map(str, sizes))
    axes.minorticks_off()
    finish(axes, "The Hessian", "length of a curve, n", "condition number")


def _draw_expected_iterate(axes: Axes, record: Record, n: int) -> None:
    highest = 100
    for rate, color in zip(RATES, ("C0", "C9", "C6"), strict=True):
        steps, distance = record.curves["expected_iterate", n, f"distance_at_rate_{rate:g}"]
        label = rf"$\eta \lambda S_1^2$ = {rate:g}"
        axes.loglog(steps, distance.clip(max=10 * highest), color=color, label=label)
    half_kappa = record.summary["expected_iterate", n, "half_kappa"]
    axes.plot([1, half_kappa, half_kappa], [0.5, 0.5, 0.01], "k:", label="0.5, for κ/2 steps")
    axes.set_ylim(0.01, highest)
    title, distance_label = "Theorem 3: dense's expected iterate", "distance from $W^{-1}$"
    finish(axes, title, "step", distance_label, loc="lower left")


def draw(figure: Figure, record: Record, settings: Conditioning) -> None:
    n, steps = settings.length, snapshots(settings.steps)
    top, middle, bottom = figure.subfigures(3, 1, squeeze=False, height_ratios=(1, 0.9, 1.1))[:, 0]
    row = top.subplots(1, len(steps), sharey=True, squeeze=False)[0]
    for axes, step in zip(row, steps, strict=True):
        axes.plot(*record.curves["dense", n, "true_curve"], "0.8", linewidth=6, label="true curve")
        for arm in _ARMS:
            axes.plot(*record.curves[arm, n, f"decoded_after_{step}"], label=arm)
        finish(axes, f"Decoded after {step:,} steps", "x", "f(x)")
        axes.label_outer()
        axes.legend().remove()
    top.legend(*row[0].get_legend_handles_labels(), loc="outside lower center", ncols=5)

    errors = middle.subplots(1, 2)
    for arm in _ARMS:
        for axes, metric in zip(errors, ("loss", "decoded_error"), strict=True):
            if (arm, metric) != ("autoencoder", "loss"):  # it learns a code of its own
                width = 4 if (arm, metric) == ("dense", "loss") else None  # conv lies on top
                axes.semilogy(*record.curves[arm, n, metric], label=arm, linewidth=width)
    for axes, title in zip(
        errors, ("Error of the code", "Error of the decoded curve"), strict=True
    ):
        axes.set_xscale("symlog", linthresh=1, linscale=0.5)  # which has room for step 0
        axes.set(xlim=(0, None), ylim=(max(1e-8, axes.get_ylim()[0]), None))
        finish(axes, title, "step", "test squared error", loc="lower right")

    hessian, theorem = bottom.subplots(1, 2)
    _draw_condition_numbers(hessian, record, settings.sizes)
    _draw_expected_iterate(theorem, record, n)
