"""SGD on one random parity."""

import numpy as np

import gradvar
from gradvar._core import Progress
from gradvar.experiments._data import Floats, parity_samples
from gradvar.experiments._extra import compiled
from gradvar.experiments._random import stream
from gradvar.experiments._record import Record
from gradvar.experiments._schedule import even_stops, learning_curve
from gradvar.experiments._settings import Parity

RATE = 0.01
_TEST_SAMPLES = 10_000
_STEPS_AT_ONCE = 50


@compiled
def hinge_steps(x: Floats, y: Floats, first: Floats, second: Floats) -> None:
    """One step in place for each batch of x (steps, batch, d), which must hold only 0 and 1.

    `first` is (d + 1, width) and `second` is (width + 1,); each ends with its biases. With such
    inputs, a product is a sum of rows.
    """
    steps, batch, d = x.shape
    width = first.shape[1]
    hidden, delta = np.zeros(width, np.float32), np.zeros(width, np.float32)
    by_first, by_second = np.zeros_like(first), np.zeros_like(second)
    rows, zero = np.zeros(d + 1, np.int64), np.float32(0)
    for step in range(steps):
        for n in range(batch):
            rows[0], used = d, 1
            for i in range(d):  # with no branch, which would be mispredicted half of the time
                rows[used] = i
                used += int(x[step, n, i])
            for unit in range(width):
                hidden[unit] = zero
            for row in rows[:used]:
                for unit in range(width):
                    hidden[unit] += first[row, unit]
            output, label = second[width], y[step, n]
            for unit in range(width):
                hidden[unit] = hidden[unit] if hidden[unit] > zero else zero
                output += second[unit] * hidden[unit]
            if label * output >= 1:
                continue
            by_second[width] -= label
            for unit in range(width):
                by_second[unit] -= label * hidden[unit]
                slope = -label * second[unit]
                delta[unit] = slope if hidden[unit] > zero else zero
            for row in rows[:used]:
                for unit in range(width):
                    by_first[row, unit] += delta[unit]
        for weights, gradient in ((first.ravel(), by_first.ravel()), (second, by_second)):
            for i in range(len(weights)):
                weights[i] -= np.float32(RATE / batch) * gradient[i]
                gradient[i] = zero


def train(settings: Parity, d: int, report: Progress) -> Record:
    """From the network whose variance `parity_variance(d, seed=seed)` gives."""
    net = gradvar.MLP.random([d, 10 * d, 1], seed=settings.seed)
    first = np.ascontiguousarray(np.vstack([net.weights[0].T, net.biases[0]]))
    second = np.append(net.weights[1], net.biases[1])
    rng = stream(settings.seed, f"training {d}")
    bits: list[int] = []
    while not bits:  # the empty parity is a constant
        bits = np.flatnonzero(rng.integers(0, 2, d)).tolist()
    test_x, test_y = parity_samples(_TEST_SAMPLES, d, bits, seed=rng)

    def advance(count: int) -> None:
        x, y = parity_samples(count * settings.batch, d, bits, seed=rng)
        hinge_steps(x.reshape(count, -1, d), y.reshape(count, -1), first, second)

    def accuracy() -> float:
        outputs = np.maximum(test_x @ first[:-1] + first[-1], 0) @ second[:-1] + second[-1]
        return float(np.mean((outputs > 0) == (test_y > 0)))

    stops = even_stops(settings.steps)
    record = learning_curve(
        ("sgd", d, "accuracy"), stops, advance, accuracy, report, _STEPS_AT_ONCE
    )
    record.summary["sgd", d, "target_bits"] = len(bits)
    return record
