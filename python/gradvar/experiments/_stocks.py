"""`stocks`: two unbiased estimators of one gradient, with very different noise."""

from functools import partial
from itertools import product
from typing import Literal

import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from torch import Tensor, nn

import gradvar
from gradvar._core import Progress, SignalToNoise
from gradvar.experiments._data import stock_samples
from gradvar.experiments._drawing import finish
from gradvar.experiments._networks import stepper
from gradvar.experiments._random import stream
from gradvar.experiments._record import Record, Trial, series, snr_metrics
from gradvar.experiments._schedule import even_stops, learning_curve
from gradvar.experiments._settings import Stocks

FIGURE_SIZE = (9.6, 3.9)

_LINES: dict[str, Literal["-", "--"]] = {"decomposition": "-", "end_to_end": "--"}

# A one-hot input makes the bias redundant, but it is shared, so it couples the inputs' training.
_VARIANTS = {"": "Training", "_no_bias": "Without the bias"}


class Market:
    """The task, and a dense layer at its initial weights. A one-hot input picks a row."""

    def __init__(self, settings: Stocks, k: int) -> None:
        rng, d = stream(settings.seed, f"market {k}"), settings.inputs
        self.k, self.stocks = k, rng.integers(0, k, d)
        self.weight = nn.Parameter(torch.from_numpy(rng.normal(0, d**-0.5, (d, k))).float())
        self.bias = nn.Parameter(torch.zeros(k, dtype=torch.float32))

    def draw(self, count: int, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        x, z = stock_samples(count, self.stocks, self.k, seed=rng)
        return torch.from_numpy(x), torch.from_numpy(z)

    def logits(self, x: Tensor) -> Tensor:
        return nn.functional.embedding(x, self.weight) + self.bias

    def expected_losses(self, logits: Tensor, x: Tensor) -> Tensor:
        """The mean over z, which is also what `decomposition` differentiates."""
        return -logits.softmax(1).gather(1, torch.from_numpy(self.stocks)[x, None])[:, 0]

    def losses(self, arm: str, logits: Tensor, x: Tensor, z: Tensor) -> Tensor:
        if arm == "decomposition":
            return self.expected_losses(logits, x)
        return -(z * logits.softmax(1)).sum(1)


def train(settings: Stocks, arm: str, variant: str, k: int, report: Progress) -> Record:
    market, rng = Market(settings, k), stream(settings.seed, f"training {k}")
    market.bias.requires_grad_(not variant)
    every_input = torch.arange(settings.inputs)

    def batch_loss() -> Tensor:
        x, z = market.draw(settings.batch, rng)
        return market.losses(arm, market.logits(x), x, z).mean()

    @torch.no_grad()
    def loss() -> float:
        return float(market.expected_losses(market.logits(every_input), every_input).mean())

    adam = torch.optim.Adam([market.weight, market.bias], 0.1, (0.9, 0.99), 1e-5, fused=True)
    advance = stepper(adam, batch_loss)
    key = (arm + variant, k, "loss")
    return learning_curve(key, even_stops(settings.steps), advance, loss, report)


def at_initialisation(settings: Stocks, k: int, report: Progress) -> Record:
    market = Market(settings, k)
    x, z = market.draw(settings.samples, stream(settings.seed, f"noise {k}"))
    logits = market.logits(x)
    slopes = {
        arm: torch.autograd.grad(market.losses(arm, logits, x, z).sum(), logits)[0]
        for arm in _LINES
    }

    def snr(of: Tensor) -> SignalToNoise:
        weight = gradvar.per_sample.embedding(x, of, settings.inputs)
        return gradvar.snr([weight, gradvar.per_sample.bias(of)])

    record = Record()
    for arm, of_arm in slopes.items():
        found = snr(of_arm)
        metrics = {"noise": found.noise, "signal": found.signal, **snr_metrics(found)}
        record.summary |= {(arm, k, name): value for name, value in metrics.items()}
    # The squared distance between the two sample means, over what noise alone would make it.
    gap = snr(slopes["end_to_end"] - slopes["decomposition"])
    record.summary["end_to_end", k, "mean_gap"] = gap.plugin * gap.count
    return record


def plan(settings: Stocks) -> dict[str, Trial]:
    trials: dict[str, Trial] = {}
    for k in settings.sizes:
        trials[f"noise, k = {k}"] = partial(at_initialisation, settings, k)
        for variant, arm in product(_VARIANTS, _LINES):
            trials[f"{arm}{variant}, k = {k}"] = partial(train, settings, arm, variant, k)
    return trials


def draw(figure: Figure, record: Record, settings: Stocks) -> None:
    panels = dict(zip([*_VARIANTS, "noise"], figure.subplots(1, 3), strict=True))
    key = [Line2D([], [], color="black", linestyle=line, label=arm) for arm, line in _LINES.items()]
    colors = {k: f"C{number}" for number, k in enumerate(settings.sizes)}
    key += [Line2D([], [], color=c, linewidth=5, label=f"k = {k}") for k, c in colors.items()]
    figure.legend(handles=key, loc="outside lower center", ncols=6, fontsize="small")
    for variant, title in _VARIANTS.items():
        for (k, color), (arm, line) in product(colors.items(), _LINES.items()):
            panels[variant].plot(*record.curves[arm + variant, k, "loss"], line, color=color)
        finish(panels[variant], title, "step", "expected loss (best: −1)")

    noise = panels["noise"]
    for arm, line in _LINES.items():
        noise.loglog(*series(record, arm, "noise"), "o" + line, color="black", label=arm)
    sizes, quiet = series(record, "decomposition", "noise")
    noise.plot(sizes, sizes * quiet, "+", color="tab:red", markersize=14, label="k × decomposition")
    finish(
        noise, "Noise at initialisation", "stocks, k", "variance of one gradient", handlelength=3
    )
