"""The critical batch size by brute force: steps to a loss, at each size's best learning rate."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from bench.critical_tasks import Task

SEEDS = range(3)
_CHECK_SPACING = 1.05
_MOST_STEPS_AT_THE_LARGEST = 500
_TOLERATED = 1.25  # a rate is given up once it has taken this many times the best one's steps


class Training:
    def __init__(self, task: Task, rate: float, seed: int) -> None:
        self._task, (self._inputs, self._classes) = task, task.data()
        torch.manual_seed(seed)
        self.model, self._draws = task.model(), torch.Generator().manual_seed(seed)
        trained = [each for each in self.model.parameters() if each.requires_grad]
        self.optimizer = task.optimizer(trained, lr=rate)

    def _loss(self, rows: Tensor | slice) -> Tensor:
        logits = self.model(self._inputs[rows])
        return nn.functional.cross_entropy(logits.flatten(0, -2), self._classes[rows].flatten())

    def steps(self, size: int, count: int) -> Iterator[int]:
        """Yields between each backward pass and its update, with the number of updates so far."""
        for step in range(count):
            self.model.zero_grad()
            self._loss(torch.randint(len(self._inputs), (size,), generator=self._draws)).backward()
            yield step
            self.optimizer.step()

    def judged_loss(self) -> float:
        with torch.no_grad():
            return float(self._loss(slice(self._task.judged)))


def _steps_to(
    goal: float, start: Callable[[], Training], size: int, first_check: float, most: float
) -> float:
    """Interpolated between checks. Infinite if `most` are not enough."""
    training, due, earlier = start(), first_check, None
    for step in training.steps(size, int(most * _CHECK_SPACING) + 2):
        if step < due:
            continue
        if (loss := training.judged_loss()) < goal:
            if earlier is None:  # it got there sooner than was thought possible
                return _steps_to(goal, start, size, 0, most) if step else 0
            return float(np.interp(goal, [loss, earlier[1]], [step, earlier[0]]))
        if not math.isfinite(loss):
            break
        due, earlier = step * _CHECK_SPACING, (step, loss)
    return math.inf


class Tuned(NamedTuple):
    size: int
    rate: float
    steps: list[float]  # for each seed


def _tuned(task: Task, goal: float, size: int, guess: float, least: float, most: float) -> Tuned:
    """Among the guess times powers of sqrt(2). The best is not at either end of those tried."""
    tried: dict[int, Tuned] = {}

    def total(power: int) -> float:
        if power not in tried:
            rate, steps = guess * 2 ** (power / 2), list[float]()
            best = min((sum(each.steps) for each in tried.values()), default=math.inf)
            for seed in SEEDS:
                # One that is far behind on its first seeds is given up.
                allowed = _TOLERATED * best * (seed + 1.5) / (len(SEEDS) + 0.5) - sum(steps)
                if math.inf in steps or allowed <= 0:
                    steps.append(math.inf)
                    continue
                start = functools.partial(Training, task, rate, seed)
                steps.append(_steps_to(goal, start, size, least, min(most, allowed)))
            tried[power] = Tuned(size, rate, steps)
        return sum(tried[power].steps)

    best = next((power for power in range(0, -9, -1) if total(power) < math.inf), None)
    if best is None:
        raise RuntimeError(f"no rate reaches a loss of {goal} at a batch size of {size}")
    while True:
        near = [best, best - 1, best + 1]
        near += [
            best + 2 * way
            for way in (-1, 1)
            if total(best) * 1.05 > total(best + way) > total(best)
        ]
        if (better := min(near, key=total)) == best:
            return tried[best]
        best = better


def sweep(task: Task, goal: float) -> Iterator[Tuned]:
    """From the largest size down, each starting from what the one before has found."""
    rate, least, most = task.rate, 0.0, float(_MOST_STEPS_AT_THE_LARGEST)
    for size in sorted(task.sizes, reverse=True):
        yield (found := _tuned(task, goal, size, rate, least, most))
        rate, least, most = found.rate / 2**0.5, 0.7 * min(found.steps), 8 * max(found.steps)


def critical_size(sizes: Sequence[float], steps: Sequence[float]) -> tuple[float, float]:
    """The least-squares fit, in logarithms, of steps = fewest * (1 + critical / size)."""
    candidates = np.geomspace(0.5, 8192, 1000)
    fewest = np.log(steps) - np.log1p(candidates[:, None] / np.asarray(sizes))
    best = fewest.var(axis=1).argmin()
    return float(candidates[best]), math.exp(fewest[best].mean())
