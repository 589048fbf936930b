"""The closed form for one ReLU layer, beside the same method in NumPy and Numba, and a sweep."""

import functools
import time
from typing import Any

import numba
import numpy as np

import gradvar
from bench.harness import Run, resident_megabytes


def _with_numpy(net: gradvar.MLP) -> float:
    """Square loss, binary inputs and zero biases, like the next one."""
    weights, head = np.float64(net.weights[0]), np.float64(net.weights[1][0])
    d = weights.shape[1]

    def sorted_sums(part: Any) -> tuple[Any, Any]:
        sums = np.zeros(1)
        for weight in part:
            sums = np.concatenate([sums, sums + weight])
        order = sums.argsort()
        return sums[order], np.bitwise_count(order).astype(np.float64)

    total = 2.0**d - 1
    for row, outer in zip(weights, head, strict=True):
        (low, low_ones), (high, high_ones) = sorted_sums(-row[: d // 2]), sorted_sums(row[d // 2 :])
        count = low.searchsorted(high)
        first, second, ones = (np.append(0, v.cumsum())[count] for v in (low, low**2, low_ones))
        total += (count * high - 2 * first) @ high + second.sum()
        total += outer**2 * (ones.sum() + count @ (high_ones + 1))
    return float(total) / 4.0**d


@numba.njit(fastmath=True)
def _merged_sums(weights: Any) -> tuple[Any, Any]:
    size = 2 ** len(weights) + 1
    sums, ones = np.empty(size), np.empty(size, np.uint8)
    next_sums, next_ones = np.empty(size), np.empty(size, np.uint8)
    sums[0], ones[0], length = 0, 0, 1
    for weight in weights:
        sums[length] = 1e300
        i = j = 0
        for k in range(2 * length):
            clear, shifted = sums[i], sums[j] + weight
            take = clear <= shifted
            next_sums[k] = min(clear, shifted)
            next_ones[k] = ones[i] * take + (ones[j] + 1) * (1 - take)
            i += take
            j += 1 - take
        sums, next_sums, ones, next_ones, length = next_sums, sums, next_ones, ones, 2 * length
    sums[length] = 1e300
    return sums, ones


@numba.njit(fastmath=True, parallel=True)
def _numba_units(weights: Any, head: Any) -> float:
    half, total = weights.shape[1] // 2, 0.0
    for unit in numba.prange(len(weights)):
        low, low_ones = _merged_sums(-weights[unit, :half])
        high, high_ones = _merged_sums(weights[unit, half:])
        count, first, second, ones, squares, factors = 0, 0.0, 0.0, 0.0, 0.0, 0.0
        for i in range(len(high) - 1):
            while low[count] < high[i]:
                first += low[count]
                second += low[count] ** 2
                ones += low_ones[count]
                count += 1
            squares += (count * high[i] - 2 * first) * high[i] + second
            factors += ones + count * (high_ones[i] + 1.0)
        total += squares + head[unit] ** 2 * factors
    return total


def _with_numba(net: gradvar.MLP) -> float:
    d = net.weights[0].shape[1]
    return (
        _numba_units(np.float64(net.weights[0]), np.float64(net.weights[1][0])) + 2.0**d - 1
    ) / 4.0**d


def _exact(net: gradvar.MLP, loss: str = "square") -> float:
    d = net.weights[0].shape[1]
    return gradvar.parity_variance(d, net, loss=loss, method="exact", device="cpu")


def main(run: Run) -> None:
    if run.on_gpu:  # the closed form runs on CPUs
        return
    d = 16 if run.quick else 40
    narrow = gradvar.MLP.random([d, 16, 1])
    expected = _with_numpy(narrow)
    peers = {"gradvar": _exact, "Numba": _with_numba, "NumPy": _with_numpy}
    run.compare(
        f"closed form, d={d}, 16 units",
        {name: functools.partial(peer, narrow) for name, peer in peers.items()},
        lambda value: abs(value / expected - 1),
    )
    case = f"closed form, default network, d={d}"
    net = gradvar.MLP.random([d, 10 * d, 1])
    run.compare(case, {"gradvar": functools.partial(_exact, net)})

    swept = d - 4 if run.quick else 28
    part = gradvar.MLP([net.weights[0][:, :swept], net.weights[1]], net.biases)
    seconds = run.time({"sweep": functools.partial(_exact, part, "hinge")})["sweep"]
    run.note(case, f"a hinge sweep, scaled up from d={swept}", seconds * 2 ** (d - swept), "s")
    if run.quick:
        return

    # Units are computed one after another in the same memory, so 8 show the peak of all 500.
    case, call = (
        "closed form, d=50",
        "gradvar.parity_variance(50, net, loss='square', method='exact')",
    )
    start = time.perf_counter()
    peak = resident_megabytes("import gradvar; net = gradvar.MLP.random([50, 8, 1])", call)[1]
    seconds = time.perf_counter() - start
    run.note(case, "peak size of the whole process, 8 units", peak, "MB")
    run.note(case, "default network, scaled up from 8 units", seconds * 500 / 8, "s")
