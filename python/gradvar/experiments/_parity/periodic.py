"""The linear-periodic class: Gaussian x, targets cos(2 pi <v, x>) with |v| = r, the square loss."""

import numpy as np
from numpy.typing import NDArray

import gradvar
from gradvar._core import Progress
from gradvar.experiments._random import stream
from gradvar.experiments._record import Record, curve
from gradvar.experiments._settings import Parity

RADII = (0.25, 0.375, 0.5, 0.625, 0.75, 1.0)
SUMMARY_RADIUS = 0.75
TARGETS = 64


def directions(seed: int, d: int) -> NDArray[np.float64]:
    """The class at radius 1: (TARGETS, d), uniform on the sphere."""
    v: NDArray[np.float64] = stream(seed, f"directions {d}").standard_normal((TARGETS, d))
    v /= np.linalg.norm(v, axis=1, keepdims=True)
    return v


def variances(settings: Parity, d: int, report: Progress) -> Record:
    """For the same initial network as the parities. Each curve is against r."""
    net = gradvar.MLP.random([d, 10 * d, 1], seed=settings.seed)
    x = stream(settings.seed, f"points {d}").standard_normal((settings.samples, d), np.float32)
    hidden = np.maximum(x @ net.weights[0].T + net.biases[0], 0)
    outputs = hidden @ net.weights[1].T + net.biases[1]
    at_hidden, at_output = (hidden > 0) * net.weights[1], np.ones_like(outputs)
    grads = [
        gradvar.per_sample.dense(x, at_hidden),
        gradvar.per_sample.bias(at_hidden),
        gradvar.per_sample.dense(hidden, at_output),
        gradvar.per_sample.bias(at_output),
    ]
    phases = 2 * np.pi * directions(settings.seed, d).astype(np.float32) @ x.T
    found = []
    for radius in RADII:
        found.append(gradvar.target_variance(grads, outputs.T - np.cos(radius * phases)))
        report(len(found) / len(RADII))

    record = Record()
    for metric, values in (
        ("variance", [float(variance) for variance in found]),
        ("variance_stderr", [variance.stderr for variance in found]),
        ("plugin_variance", [variance.plugin for variance in found]),
    ):
        record.summary["linear_periodic", d, metric] = values[RADII.index(SUMMARY_RADIUS)]
        record.curves["linear_periodic", d, metric] = curve(RADII, values)
    return record
