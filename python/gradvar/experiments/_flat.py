"""`flat`: learning through a staircase, whose derivative is zero."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

import gradvar
import gradvar.torch
from gradvar._core import Progress
from gradvar.experiments._data import staircase_samples
from gradvar.experiments._drawing import finish
from gradvar.experiments._networks import dense_layers, initialised, stepper
from gradvar.experiments._random import stream
from gradvar.experiments._record import Record, Trial
from gradvar.experiments._schedule import even_stops, learning_curve
from gradvar.experiments._settings import Flat
from gradvar.experiments._staircase import torch_staircase

FIGURE_SIZE = (8.6, 3.9)
_LEGEND = {"loc": "lower center", "ncols": 3, "columnspacing": 0.8}

_LEVELS = 56
_STEEPNESS = 10  # a sigmoid rises from 0.1 to 0.9 within 0.44, under half of the mean step's width
_LINEAR_RATE, _DEEP_RATE = 0.01, 0.001
_TEST_SAMPLES = 4096

_ARMS = ("gradient", "smooth", "end_to_end", "multiclass", "forward_only")
# Further starts: inside the levels, at their edge and beyond them, with forward_only as a control.
_STARTS = (("smooth", 15), ("smooth", 30), ("smooth", 45), ("forward_only", 45))


class Task:
    """Levels about 1 apart and centred on 0, and a target whose output has deviation 10."""

    def __init__(self, seed: int, d: int) -> None:
        rng = stream(seed, "target")
        levels = rng.uniform(0.5, 1.5, _LEVELS).cumsum()
        self.levels = (levels - levels.mean()).astype(np.float32)
        self.bias, direction = rng.standard_normal(), rng.standard_normal(d)
        self.weights = 10 * direction / math.hypot(*direction)

    def draw(self, count: int, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        x, y = staircase_samples(count, self.weights, self.bias, self.levels, seed=rng)
        return torch.from_numpy(x), torch.from_numpy(y)


@dataclass
class Learner:
    network: nn.Module
    losses: Callable[[Tensor, Tensor], Tensor]  # of outputs and targets, one per sample
    predictions: Callable[[Tensor], Tensor]
    rate: float = _DEEP_RATE


def _name(arm: str, bias: int) -> str:
    return f"{arm}_bias_{bias}" if bias else arm


def _squared(activation: Callable[[Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda outputs, y: (activation(outputs)[:, 0] - y) ** 2 / 2


def _learner(arm: str, bias: int, task: Task, rng: np.random.Generator) -> Learner:
    d, levels = len(task.weights), torch.from_numpy(task.levels)
    if arm == "end_to_end":
        network = initialised(rng, *dense_layers(d, 100, 100, 100, 1))
        return Learner(network, _squared(nn.Identity()), lambda outputs: outputs[:, 0])
    if arm == "multiclass":
        return Learner(
            initialised(rng, *dense_layers(d, 100, 100, _LEVELS)),
            lambda outputs, y: nn.functional.cross_entropy(
                outputs, torch.bucketize(y, levels), reduction="none"
            ),
            lambda outputs: levels[outputs.argmax(1)],
        )

    def sum_of_steps(step: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        return lambda z: levels[0] + step(z - levels[1:]) @ levels.diff()[:, None]

    layer = nn.Linear(d, 1)
    network = initialised(rng, layer)
    nn.init.constant_(layer.bias, bias)
    forward_only = partial(torch_staircase, levels=task.levels)
    if arm == "forward_only":
        losses = _squared(forward_only)
    elif arm == "gradient":
        losses = _squared(sum_of_steps(lambda z: (1 + z.sign()) / 2))
    else:
        losses = _squared(sum_of_steps(lambda z: torch.sigmoid(_STEEPNESS * z)))
    # All three are tested through the true staircase.
    return Learner(network, losses, lambda outputs: forward_only(outputs)[:, 0], _LINEAR_RATE)


def train(settings: Flat, arm: str, bias: int, d: int, report: Progress) -> Record:
    task, rng = Task(settings.seed, d), stream(settings.seed, "training")
    learner = _learner(arm, bias, task, stream(settings.seed, "weights"))
    name, network = _name(arm, bias), learner.network
    test_x, test_y = task.draw(_TEST_SAMPLES, stream(settings.seed, "test"))
    initial = gradvar.torch.per_sample_gradients(network, learner.losses, test_x, test_y)
    squared_norm = float(gradvar.squared_norms(initial).mean())

    def batch_loss() -> Tensor:
        x, y = task.draw(settings.batch, rng)
        return learner.losses(network(x), y).mean()

    @torch.no_grad()
    def loss() -> float:
        return float(((learner.predictions(network(test_x)) - test_y) ** 2).mean())

    advance = stepper(torch.optim.Adam(network.parameters(), learner.rate, fused=True), batch_loss)
    record = learning_curve((name, d, "loss"), even_stops(settings.steps), advance, loss, report)
    record.summary[name, d, "squared_gradient_norm"] = squared_norm
    return record


def plan(settings: Flat) -> dict[str, Trial]:
    return {
        f"{_name(arm, bias)}, d = {d}": partial(train, settings, arm, bias, d)
        for d in settings.sizes
        for arm, bias in (*((arm, 0) for arm in _ARMS), *_STARTS)
    }


def draw(figure: Figure, record: Record, settings: Flat) -> None:
    figure.set_figheight(FIGURE_SIZE[1] * len(settings.sizes))
    rows = figure.subplots(len(settings.sizes), 2, sharey="row", squeeze=False)
    for d, (arms, biases) in zip(settings.sizes, rows, strict=True):
        for arm in _ARMS:
            arms.semilogy(*record.curves[arm, d, "loss"], label=arm)
        finish(arms, f"Five ways to learn, d = {d}", "step", "test squared error", **_LEGEND)
        lines = ("-", "--", "-.", ":", ":")
        for (arm, bias), line in zip((("smooth", 0), *_STARTS), lines, strict=True):
            style = {"color": f"C{_ARMS.index(arm)}", "label": f"{arm}, {bias}"}
            biases.semilogy(*record.curves[_name(arm, bias), d, "loss"], line, **style)
        finish(biases, "By initial bias", "step", "", **_LEGEND)
        biases.set_ylim(bottom=biases.get_ylim()[0] / 15)  # room for the legends
