"""`parity`: gradients that say nothing about the target."""

from functools import partial

from matplotlib.figure import Figure

import gradvar
from gradvar._core import Progress
from gradvar.experiments._drawing import finish, intervals
from gradvar.experiments._parity import periodic
from gradvar.experiments._parity.training import train
from gradvar.experiments._record import Record, Trial, series
from gradvar.experiments._settings import Parity

FIGURE_SIZE = (9.6, 3.7)


def exact_variances(settings: Parity, report: Progress) -> Record:
    trained = (d for d in settings.sizes if d <= settings.exact_bits)
    sizes = sorted({*range(settings.exact_bits, 1, -2), *trained})
    record = Record()
    for d in sizes:
        variance = gradvar.parity_variance(d, method="exact", seed=settings.seed, progress=False)
        record.summary["exact", d, "variance"] = float(variance)
        record.summary["exact", d, "bound"] = variance.bound
        report(2.0 ** (d - settings.exact_bits))
    return record


def plan(settings: Parity) -> dict[str, Trial]:
    trials: dict[str, Trial] = {
        f"sgd, d = {d}": partial(train, settings, d) for d in settings.sizes
    }
    trials["exact variance"] = partial(exact_variances, settings)
    for d in settings.periodic_sizes:
        trials[f"linear_periodic, d = {d}"] = partial(periodic.variances, settings, d)
    return trials


def draw(figure: Figure, record: Record, settings: Parity) -> None:
    training, exact, waves = figure.subplots(1, 3)
    for d in settings.sizes:
        training.plot(*record.curves["sgd", d, "accuracy"], label=f"d = {d}")
    training.locator_params(axis="x", nbins=3)
    finish(training, "SGD on a random parity", "step", "test accuracy", loc="center right")

    exact.semilogy(*series(record, "exact", "bound"), "--", color="0.5", label="bound $G^2/|H|$")
    exact.semilogy(*series(record, "exact", "variance"), "k.-", label="exact")
    exact.locator_params(axis="x", integer=True)
    finish(exact, "Variance over parities", "input bits, d", "variance of the gradient")

    for number, d in enumerate(settings.periodic_sizes):
        radii, value = record.curves["linear_periodic", d, "variance"]
        margin = 2 * record.curves["linear_periodic", d, "variance_stderr"][1]
        style = {"color": f"C{number + 3}", "fmt": ".-", "label": f"d = {d}"}
        intervals(waves, radii, value, value - margin, value + margin, **style)
    waves.set_yscale("log")
    finish(waves, "Over linear-periodic targets", "radius, r", "variance ± 2 standard errors")
