"""Per-sample gradients and their statistics, with every gradient formed."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradvar.reference.parity import Array


def dense(inputs: Array, grad_outputs: Array) -> Array:
    x, delta = (a.reshape(len(a), -1, a.shape[-1]) for a in (inputs, grad_outputs))
    return delta.transpose(0, 2, 1) @ x


def conv(
    inputs: Array,
    grad_outputs: Array,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Array:
    samples, outputs, *sizes = grad_outputs.shape
    padded = np.pad(inputs, [(0, 0), (0, 0), *((amount, amount) for amount in padding)])
    gradients = np.zeros((samples, outputs, inputs.shape[1] // groups, *kernel_size))
    delta = grad_outputs.reshape(samples, groups, outputs // groups, -1)
    for tap in itertools.product(*map(range, kernel_size)):
        seen = [
            slice(k * gap, k * gap + (size - 1) * step + 1, step)
            for k, gap, size, step in zip(tap, dilation, sizes, stride, strict=True)
        ]
        x = padded[:, :, *seen].reshape(samples, groups, -1, delta.shape[-1])
        np.moveaxis(gradients, (0, 1, 2), (-3, -2, -1))[tap] = np.einsum(
            "ngot,ngit->ngoi", delta, x
        ).reshape(samples, outputs, -1)
    return gradients


def embedding(
    indices: Any, grad_outputs: Array, rows: int, padding_idx: int | None = None
) -> Array:
    gradients = np.zeros((len(indices), rows, grad_outputs.shape[-1]))
    for place in np.ndindex(indices.shape):
        if indices[place] != padding_idx:
            gradients[place[0], indices[place]] += grad_outputs[place]
    return gradients


def bias(grad_outputs: Array, axes: Sequence[int]) -> Array:
    summed = tuple(axis for axis in range(1, grad_outputs.ndim) if axis not in axes)
    return np.asarray(grad_outputs.sum(axis=summed))


def normalization(
    inputs: Array, grad_outputs: Array, mean: Array, inverse_deviation: Array, axes: Sequence[int]
) -> tuple[Array, Array]:
    """The gradients of a norm's weight and of its bias."""
    return bias(grad_outputs * (inputs - mean) * inverse_deviation, axes), bias(grad_outputs, axes)


def ragged(rows: Array, sample_ids: Any, num_samples: int) -> Array:
    """From each row's gradient to each sample's."""
    gradients = np.zeros((num_samples, *rows.shape[1:]))
    for row, sample in zip(rows, sample_ids, strict=True):
        gradients[sample] += row
    return gradients


def snr(gradients: Array) -> dict[str, float]:
    count = len(gradients)
    squared_mean = float(np.square(gradients.mean(axis=0)).sum())
    noise = float(gradients.var(axis=0, ddof=1).sum())
    signal = squared_mean - noise / count
    return {
        "signal": signal,
        "noise": noise,
        "plugin": squared_mean / (noise * (count - 1) / count),
        "noise_scale": noise / signal if signal > 0 else np.inf,
    }
