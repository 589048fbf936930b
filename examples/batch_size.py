"""Finds the critical batch size by brute force, and sets the noise scale beside it.

A small network trains to a fixed loss on scikit-learn's digits, with SGD and with Adam, at each
batch size and its best learning rate. That takes a few minutes.

Usage: python examples/batch_size.py [FIGURE]
"""

import functools
import math
import sys
from contextlib import ExitStack

import numpy as np
import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import nn

import gradvar

SIZES = 2 ** np.arange(1, 12)
SEEDS, GOAL, MONITORED_SIZE = range(3), 0.05, 64
MEASURED_SAMPLES = 2048  # far more than the noise scale, so that each step's signal is resolved
OPTIMIZERS = {"SGD": (torch.optim.SGD, 1.0), "Adam": (torch.optim.Adam, 0.05)}  # a first guess

digits = load_digits()
IMAGES, LABELS = torch.tensor(digits.data, dtype=torch.float32) / 16, torch.tensor(digits.target)
IMAGES -= IMAGES.mean(0)


def started(kind, rate, seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 10))
    return model, kind(model.parameters(), lr=rate)


def backward(model, size):
    """Samples are drawn with replacement."""
    batch = torch.randint(len(IMAGES), (size,))
    model.zero_grad()
    nn.functional.cross_entropy(model(IMAGES[batch]), LABELS[batch]).backward()


def steps_to_goal(model, optimizer, size, most, monitors=()):
    """Infinite if `most` are not enough."""
    next_check = 1
    for step in range(1, most + 1):
        if monitors:
            backward(model, MEASURED_SAMPLES)
        with ExitStack() as pauses:
            for monitor in monitors:
                monitor.step()
                pauses.enter_context(monitor.paused())
            backward(model, size)
        optimizer.step()
        if step >= next_check:
            next_check = step * 1.02
            with torch.no_grad():
                if nn.functional.cross_entropy(model(IMAGES), LABELS) < GOAL:
                    return step
    return math.inf


def tuned(kind, size, guess, most):
    """The best rate among the guess times powers of sqrt(2), and its mean number of steps."""

    @functools.cache
    def steps(power):
        rate = guess * 2 ** (power / 2)
        return np.mean([steps_to_goal(*started(kind, rate, s), size, most) for s in SEEDS])

    best = 0
    while (better := min(range(best - 2, best + 3), key=lambda p: (steps(p), p != best))) != best:
        best = better
    return guess * 2 ** (best / 2), steps(best)


def critical_size(sizes, steps):
    """The least-squares fit, in logarithms, of steps = fewest * (1 + critical / size)."""
    candidates = np.geomspace(0.5, 8192, 1000)
    fewest = np.log(steps) - np.log1p(candidates[:, None] / sizes)
    best = fewest.var(axis=1).argmin()
    return candidates[best], math.exp(fewest[best].mean())


def noise_scales(kind, rate):
    """What a user reads at the end of one run: {label: (noise scale, low, high)}."""
    model, optimizer = started(kind, rate, SEEDS[0])
    options = {"plain": {}}
    if kind is torch.optim.Adam:
        options |= {f"power={p}": {"optimizer": optimizer, "power": p} for p in (0.5, 1)}
    monitors = {label: gradvar.torch.Monitor(model, **each) for label, each in options.items()}
    steps_to_goal(model, optimizer, MONITORED_SIZE, 10_000, monitors.values())
    return {label: (m.noise_scale, *m.noise_scale_interval()) for label, m in monitors.items()}


def study(kind, rate, sizes):
    rates, steps, most = {}, {}, 200
    for size in sorted(sizes, reverse=True):  # each starts from the rate of the one before
        rate, steps[size] = tuned(kind, int(size), rate, most)
        rates[size], most = rate, int(8 * steps[size])
    counts = np.array([steps[size] for size in sizes])
    return counts, critical_size(sizes, counts), noise_scales(kind, rates[MONITORED_SIZE])


def plot(sizes, results, path):
    figure = Figure(figsize=(10, 3.8), dpi=110, layout="constrained")
    for axes, name in zip(figure.subplots(1, len(results), sharey=True), results, strict=True):
        steps, (critical, fewest), predicted = results[name]
        axes.loglog(sizes, steps, "o", color="black")
        axes.loglog(sizes, fewest * (1 + critical / sizes), color="grey")
        axes.axvline(critical, color="black", ls="--", label=f"critical batch size {critical:.0f}")
        for number, (label, (value, low, high)) in enumerate(predicted.items()):
            axes.axvline(value, color=f"C{number}", label=f"noise scale {value:.0f}, {label}")
            axes.axvspan(low, min(high, max(sizes)), color=f"C{number}", alpha=0.15, lw=0)
        axes.set(title=name, xlabel="batch size", ylabel=f"steps to a loss of {GOAL}")
        axes.legend()
    figure.savefig(path)


if __name__ == "__main__":
    torch.set_num_threads(1)
    results = {name: study(*start, SIZES) for name, start in OPTIMIZERS.items()}
    for name, (steps, (critical, _), predicted) in results.items():
        print(f"{name}: steps {steps.round().tolist()}, critical batch size {critical:.0f}")
        for label, (value, low, high) in predicted.items():
            print(f"  noise scale, {label}: {value:.0f} ({low:.0f} to {high:.0f})")
    plot(SIZES, results, sys.argv[1] if len(sys.argv) > 1 else "batch_size.png")
