"""Other ways to get the hinge variance, all from Var = 4^-d * sum over x != 0 of b^2 |g|^2.

Each takes binary inputs, computes in the network's dtype and sums in float64. Pre-activations come
from a table of the low bits plus one row for the high bits, as in gradvar's own kernels.
"""

import functools
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch

import gradvar
from gradvar.parity._sampled import draw_points


def _bits(count: int, dtype: Any) -> Any:
    return (np.arange(2**count)[:, None] >> np.arange(count) & 1).astype(dtype)


def _tables(net: gradvar.MLP, low_bits: int) -> tuple[Any, ...]:
    """low, and |x|^2 of its points; then the high bits, their weights and the bias."""
    first = net.weights[0]
    low_bits = min(low_bits, first.shape[1])
    low, high = _bits(low_bits, first.dtype), _bits(first.shape[1] - low_bits, first.dtype)
    rest = np.ascontiguousarray(first[:, low_bits:].T)
    return low @ first[:, :low_bits].T, low.sum(axis=1), high, rest, net.biases[0]


def _relu_block(xp: Any, z: Any, factor: Any, layers: list[Any]) -> tuple[Any, Any]:
    head, bias = layers[0][0], layers[1]
    if xp is np:
        values = np.maximum(z, 0, out=z)
        squares, output = np.vecdot(values, values), values @ head + bias
        gates = (values > 0).astype(z.dtype)
    else:
        values = z.relu_()
        squares, output = torch.linalg.vector_norm(values, dim=1) ** 2, values @ head + bias
        gates = values.sign_()
    return output, squares + 1 + factor * (gates @ (head * head))


def _through_tanh(xp: Any, values: Any, delta: Any) -> Any:
    if xp is not np:
        return torch.ops.aten.tanh_backward(delta.expand_as(values), values)
    values *= values
    np.subtract(1, values, out=values)
    return np.multiply(values, delta, out=values)


def _through_relu(xp: Any, values: Any, delta: Any) -> Any:
    if xp is not np:
        return torch.ops.aten.threshold_backward(delta.expand_as(values), values, 0)
    return np.multiply(values > 0, delta, out=values)


def _deep_block(is_relu: bool, xp: Any, z: Any, factor: Any, layers: list[Any]) -> tuple[Any, Any]:
    def squares(matrix: Any) -> Any:
        return (
            np.vecdot(matrix, matrix) if xp is np else torch.linalg.vector_norm(matrix, dim=1) ** 2
        )

    values, factors = [], [factor]
    for matrix, bias in zip(layers[::2], layers[1::2], strict=True):
        values.append(xp.clip(z, 0, None, out=z) if is_relu else xp.tanh(z, out=z))
        factors.append(squares(z) + 1)
        z = z @ matrix.T
        z += bias
    norm, delta = factors.pop(), layers[-2]
    for layer in reversed(range(len(values))):
        slope = (_through_relu if is_relu else _through_tanh)(xp, values[layer], delta)
        norm = norm + squares(slope) * factors[layer]
        delta = slope @ layers[2 * layer - 2] if layer else None
    return z[:, 0], norm


def _blocked(xp: Any, convert: Any, net: gradvar.MLP, low_bits: int, block: Any) -> float:
    low, low_ones, high, rest, bias = map(convert, _tables(net, low_bits))
    layers = [
        convert(a) for pair in zip(net.weights[1:], net.biases[1:], strict=True) for a in pair
    ]
    rows, factors = high @ rest + bias, high.sum(1) + 1
    total = 0
    for index in range(len(rows)):
        terms = block(low, rows[index], low_ones + factors[index], layers)
        total = total + terms[int(index == 0) :].sum(dtype=xp.float64)
    return float(total) / 4.0 ** net.weights[0].shape[1]


def _terms(xp: Any, net: gradvar.MLP) -> Callable[..., Any]:
    is_relu = net.activation == "relu"
    evaluate = (
        _relu_block
        if is_relu and len(net.weights) == 2
        else functools.partial(_deep_block, is_relu)
    )

    def terms(low: Any, row: Any, factor: Any, layers: list[Any]) -> Any:
        output, norm = evaluate(xp, low + row, factor, layers)
        return xp.where(abs(output) < 1, norm, norm / 4)

    return terms


def with_numpy(net: gradvar.MLP, low_bits: int) -> float:
    return _blocked(np, np.asarray, net, low_bits, _terms(np, net))


def with_torch(net: gradvar.MLP, low_bits: int, device: str) -> float:
    def convert(array: Any) -> Any:
        return torch.as_tensor(array, device=device)

    return _blocked(torch, convert, net, low_bits, _terms(torch, net))


def sampled(xp: Any, samples: int, net: gradvar.MLP, block_bits: int) -> float:
    """From the points that gradvar draws with its default seed."""
    first, d = net.weights[0], net.weights[0].shape[1]
    convert, terms = np.asarray if xp is np else torch.as_tensor, _terms(xp, net)
    layers = [convert(a) for pair in zip(net.weights, net.biases, strict=True) for a in pair]
    words, total = draw_points(np.random.default_rng([0, 1]), samples, d), 0
    for start in range(0, samples, 2**block_bits):
        bits = np.unpackbits(words[start : start + 2**block_bits].view(np.uint8), 1, d, "little")
        x = convert(bits.astype(first.dtype))
        total += terms(x @ layers[0].T, layers[1], x.sum(1) + 1, layers[2:]).sum(dtype=xp.float64)
    return float(total) / samples * (1 - 2.0**-d) * 2.0**-d


@torch.compile(dynamic=False)
def _compiled_relu_terms(low: Any, row: Any, factor: Any, layers: list[Any]) -> Any:
    head, values = layers[0][0], (low + row).relu()
    output = (values * head).sum(1) + layers[1]
    norm = 1 + (values * values + torch.where(values > 0, head * head * factor[:, None], 0)).sum(1)
    return torch.where(output.abs() < 1, norm, norm / 4)


def with_compiled_torch(net: gradvar.MLP, low_bits: int, device: str) -> float:
    def convert(array: Any) -> Any:
        return torch.as_tensor(array, device=device)

    return _blocked(torch, convert, net, low_bits, _compiled_relu_terms)


@numba.njit(parallel=True, fastmath=True)
def _numba_sweep(low: Any, low_ones: Any, rows: Any, row_ones: Any, head: Any, bias: Any) -> Any:
    """Lanes run across points. Four units per pass cut the traffic to the three running sums."""
    units, points = low.shape
    zero = np.float32(0)
    total = 0.0
    for index in numba.prange(len(rows)):
        sums = np.zeros((3, points), np.float32)
        outputs, squares, gates = sums[0], sums[1], sums[2]
        for j in range(0, units, 4):
            low0, low1, low2, low3 = low[j], low[j + 1], low[j + 2], low[j + 3]
            h0, h1, h2, h3 = (
                rows[index, j],
                rows[index, j + 1],
                rows[index, j + 2],
                rows[index, j + 3],
            )
            u0, u1, u2, u3 = head[j], head[j + 1], head[j + 2], head[j + 3]
            v0, v1, v2, v3 = u0 * u0, u1 * u1, u2 * u2, u3 * u3
            for x in range(points):
                a0, a1 = max(low0[x] + h0, zero), max(low1[x] + h1, zero)
                a2, a3 = max(low2[x] + h2, zero), max(low3[x] + h3, zero)
                outputs[x] += u0 * a0 + u1 * a1 + u2 * a2 + u3 * a3
                squares[x] += a0 * a0 + a1 * a1 + a2 * a2 + a3 * a3
                gates[x] += (
                    (v0 if a0 > 0 else zero)
                    + (v1 if a1 > 0 else zero)
                    + (v2 if a2 > 0 else zero)
                    + (v3 if a3 > 0 else zero)
                )
        part = 0.0
        for x in range(1 if index == 0 else 0, points):
            norm = 1.0 + squares[x] + gates[x] * (1.0 + low_ones[x] + row_ones[index])
            part += norm if abs(outputs[x] + bias) < 1 else norm / 4
        total += part
    return total


def with_numba(net: gradvar.MLP, low_bits: int) -> float:
    """For one hidden ReLU layer whose width is a multiple of 4."""
    low, low_ones, high, rest, bias = _tables(net, low_bits)
    arguments = np.ascontiguousarray(low.T), low_ones, _numba_rows(rest, bias), high.sum(axis=1)
    total = _numba_sweep(*arguments, net.weights[1][0], net.biases[1][0])
    return float(total) / 4.0 ** net.weights[0].shape[1]


@numba.njit(fastmath=True)
def _numba_rows(rest: Any, bias: Any) -> Any:
    """Not a BLAS product, whose threads would keep spinning beside Numba's."""
    rows = np.empty((2 ** len(rest), len(bias)), np.float32)
    rows[0] = bias
    for i in range(len(rest)):
        for x in range(2**i):
            for j in range(len(bias)):
                rows[2**i + x, j] = rows[x, j] + rest[i, j]
    return rows
