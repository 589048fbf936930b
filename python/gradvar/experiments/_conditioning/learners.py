"""The four encoders of `conditioning`, and their training."""

import math
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from gradvar._core import Progress
from gradvar.experiments._conditioning.theory import (
    TAPS,
    Matrix,
    hessian_rows,
    ramps,
    window_map,
    windows,
)
from gradvar.experiments._data import piecewise_linear_curves
from gradvar.experiments._extra import compiled
from gradvar.experiments._networks import dense_layers, initialised
from gradvar.experiments._random import stream
from gradvar.experiments._record import Record, curve
from gradvar.experiments._schedule import learning_curve, logarithmic_stops
from gradvar.experiments._settings import Conditioning

_TEST_CURVES = 500
_STEPS_AT_ONCE = 10
_AUTOENCODER_RATE = 0.03


def snapshots(steps: int) -> list[int]:
    """When the decoded curve is kept: after 500, 10,000 and 50,000 of the paper's steps."""
    return sorted({math.ceil(steps / 100), math.ceil(steps / 5), steps})


class Encoder(Protocol):
    def learn(self, curves: Matrix, codes: Matrix) -> None:
        """One step for each batch of (steps, batch, n)."""

    def decoded(self, curves: Matrix) -> Matrix: ...

    def loss(self, curves: Matrix, codes: Matrix) -> float: ...


@compiled
def _filter_steps(curves: Matrix, codes: Matrix, taps: Matrix, mix: Matrix, rate: float) -> None:
    """SGD on the taps of `windows @ mix`, which mixes the taps rather than every window."""
    steps, batch, n = curves.shape
    padded = np.zeros(n + 2)
    for step in range(steps):
        a = b = c = 0.0
        for tap in range(TAPS):
            a += mix[0, tap] * taps[tap]
            b += mix[1, tap] * taps[tap]
            c += mix[2, tap] * taps[tap]
        by_a = by_b = by_c = 0.0
        for row in range(batch):
            for t in range(n):
                padded[t + 2] = curves[step, row, t]
            for t in range(n):
                error = a * padded[t] + b * padded[t + 1] + c * padded[t + 2] - codes[step, row, t]
                by_a += error * padded[t]
                by_b += error * padded[t + 1]
                by_c += error * padded[t + 2]
        for tap in range(TAPS):
            gradient = by_a * mix[0, tap] + by_b * mix[1, tap] + by_c * mix[2, tap]
            taps[tap] -= rate * gradient / (batch * n)


class Linear:
    """Least squares from zero weights, as in Theorem 3.

    The rate is 1 / (the Hessian's largest eigenvalue), and less for batches too noisy for that.
    """

    def __init__(self, settings: Conditioning, arm: str) -> None:
        n = settings.length
        rows = hessian_rows(arm, n, settings.seed)
        self.rate = min(1, settings.batch / 32) * len(rows) / float(np.linalg.norm(rows, 2)) ** 2
        self.dense = arm == "dense"
        self.weights = np.zeros((n, n) if self.dense else TAPS)
        self.mix = window_map(arm, n, settings.seed)

    def learn(self, curves: Matrix, codes: Matrix) -> None:
        if not self.dense:
            _filter_steps(curves, codes, self.weights, self.mix, self.rate)
            return
        for f, p in zip(curves, codes, strict=True):  # products this large belong to BLAS
            self.weights -= self.rate / len(f) * (f.T @ (f @ self.weights - p))

    def encoded(self, curves: Matrix) -> Matrix:
        if self.dense:
            return curves @ self.weights
        return (windows(curves) @ (self.mix @ self.weights)).reshape(curves.shape)

    def decoded(self, curves: Matrix) -> Matrix:
        return self.encoded(curves) @ ramps(curves.shape[1]).T

    def loss(self, curves: Matrix, codes: Matrix) -> float:
        return float(np.mean((self.encoded(curves) - codes) ** 2))


class Autoencoder:
    """Never sees the codes. Its curves are scaled to a mean square of 1."""

    def __init__(self, settings: Conditioning) -> None:
        n = settings.length
        layers = dense_layers(n, 500, 100, 6, 100, 100, n)
        self.network = initialised(stream(settings.seed, "autoencoder"), *layers)
        rate = _AUTOENCODER_RATE * min(1, settings.batch / 100)
        self.optimizer = torch.optim.SGD(self.network.parameters(), rate)
        self.scale = math.sqrt(np.mean(ramps(n) ** 2))

    def _scaled(self, curves: Matrix) -> Tensor:
        return torch.from_numpy(curves / self.scale).float()

    def learn(self, curves: Matrix, codes: Matrix) -> None:
        for f in self._scaled(curves):
            self.optimizer.zero_grad()
            torch.autograd.backward(torch.nn.functional.mse_loss(self.network(f), f) / 2)
            self.optimizer.step()

    def decoded(self, curves: Matrix) -> Matrix:
        with torch.no_grad():
            outputs: Matrix = self.network(self._scaled(curves)).double().numpy()
        return outputs * self.scale

    def loss(self, curves: Matrix, codes: Matrix) -> float:
        return float(np.mean((self.decoded(curves) - curves) ** 2))


def train(settings: Conditioning, arm: str, report: Progress) -> Record:
    n, batch, rng = settings.length, settings.batch, stream(settings.seed, "training")
    encoder: Encoder = Autoencoder(settings) if arm == "autoencoder" else Linear(settings, arm)
    curves, codes = piecewise_linear_curves(_TEST_CURVES, n, seed=stream(settings.seed, "test"))
    # The curve on show is the one that a straight line fits worst, for its size.
    bends = np.polyfit(np.arange(n), curves.T, 1, full=True)[1] / (curves**2).sum(1).clip(n**2)
    shown = int(bends.argmax())
    errors, examples = [], []

    def advance(count: int) -> None:
        f, p = piecewise_linear_curves(count * batch, n, seed=rng)
        encoder.learn(f.reshape(count, batch, n), p.reshape(count, batch, n))

    def measure() -> float:
        decoded = encoder.decoded(curves)
        errors.append(float(np.mean((decoded - curves) ** 2)))
        examples.append(decoded[shown].copy())
        return encoder.loss(curves, codes)

    stops = logarithmic_stops(settings.steps, snapshots(settings.steps))
    record = learning_curve((arm, n, "loss"), stops, advance, measure, report, _STEPS_AT_ONCE)
    record.summary[arm, n, "decoded_error"] = errors[-1]
    record.curves[arm, n, "decoded_error"] = curve(stops, errors)
    record.curves[arm, n, "true_curve"] = curve(range(n), curves[shown])
    for step in snapshots(settings.steps):
        record.curves[arm, n, f"decoded_after_{step}"] = curve(
            range(n), examples[stops.index(step)]
        )
    return record
