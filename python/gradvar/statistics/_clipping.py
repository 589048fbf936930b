"""`clipped_sum`, whose bound must hold whatever rounding does.

The norms and the weighted sum are two products of the factors, and round in two ways. Where that
could matter, a sample's gradient is formed once, and both come from those very numbers.
"""

import itertools
import math
from collections.abc import Iterator
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradvar._backend import Array, Device, Result, Tensor, Term, _native, to_host
from gradvar._core import ARRAY, BIAS, CONV, DENSE, EMBEDDING, PerSampleGradients, Tree
from gradvar.statistics._sums import like_parameters

Floats = NDArray[np.float64]

# How far a weighted sample's terms may exceed the bound. Their rounding is then under 1e-6 of it.
_MOST_CANCELLATION = 16
# With weights, bounds and factors' norms within this of 1, no product that counts leaves the range.
_RANGE = {"float32": 2.0**40, "float64": 2.0**300}


def _values_of(term: Term) -> list[Tensor]:
    """Its factors, but for an embedding's indices."""
    if term.inputs is None or term.kind == EMBEDDING:
        return [term.grad_outputs]
    return [term.grad_outputs, term.inputs]


def _row_squares(device: Device, factors: list[Tensor]) -> tuple[list[Floats], float]:
    """Each one's sums of squares by row, and the largest. Those that are the same share a pass."""
    keys = [(each.pointer, each.shape, each.strides, each.dtype) for each in factors]
    distinct = dict(zip(keys, factors, strict=True))
    *firsts, end = itertools.accumulate((shape[0] for _, shape, _, _ in distinct), initial=0)
    starts, totals = dict(zip(distinct, firsts, strict=True)), device.empty((end,), "float64")
    listed = [(each, totals.part(starts[key], ()), False) for key, each in distinct.items()]
    _native.row_totals(device, listed)
    values = device.download(totals)
    return [values[starts[key] :][: key[1][0]] for key in keys], values.max(initial=0)


def _uncancelled(leaf: PerSampleGradients, term: Term, rows: Iterator[Floats]) -> Floats:
    """About each sample's squared norm in this term, if none of its positions cancelled. It takes
    its factors' own from `rows`."""
    squares, kind = next(rows), term.kind
    if term.inputs is not None and kind != EMBEDDING:
        share = 1 / math.prod(term.inputs.shape[1:])  # for their mean square
        if kind in (DENSE, CONV):  # each output meets a row's worth of inputs
            share *= math.prod(leaf.shape[1:]) / term.grad_outputs.shape[-1 if kind == DENSE else 1]
        squares = squares * (share * next(rows))
    if term.sample_ids is None:
        return squares
    return np.bincount(leaf._device().download(term.sample_ids), squares, len(leaf)).astype(float)


def _has_one_position(leaf: PerSampleGradients) -> bool:
    """Then `_uncancelled` is its very norm."""
    term, *others = leaf._terms
    if others or term.sample_ids is not None or term.kind not in (DENSE, BIAS):
        return False
    shape = term.grad_outputs.shape
    return math.prod(shape[1:]) == (shape[-1] if term.kind == DENSE else math.prod(leaf.shape[1:]))


def _weights(tree: Tree, max_norm: float) -> tuple[Floats, NDArray[np.bool_]]:
    """Each sample's, and whether a sum with it keeps the bound."""
    device, leaves = tree.first._device(), tree.leaves.values()
    factored, others = list[PerSampleGradients](), list[PerSampleGradients]()
    for leaf in leaves:
        is_stored = len(leaf._terms) == 1 and leaf._terms[0].kind == ARRAY
        (others if is_stored else factored).append(leaf)
    factors = [each for leaf in factored for term in leaf._terms for each in _values_of(term)]
    row_squares, largest = _row_squares(device, factors)
    rows, (known, sizes) = iter(row_squares), np.zeros((2, len(tree.first)))
    for leaf in factored:
        if _has_one_position(leaf):
            known += _uncancelled(leaf, leaf._terms[0], rows)
        else:
            sizes += sum(_uncancelled(leaf, term, rows) for term in leaf._terms)
            others.append(leaf)
    squares = device.upload(known)
    for leaf in others:
        _native.squared_norms(device, leaf._terms, True, squares)

    weights = np.minimum(1, max_norm / np.sqrt(device.download(squares)))
    reach = min(_RANGE[leaf._dtype] for leaf in leaves)
    is_in_range = max_norm > 1 / reach and largest <= reach**2
    has_not_cancelled = weights * np.sqrt(sizes) <= _MOST_CANCELLATION * max_norm
    return weights, (weights > 1 / reach) & has_not_cancelled & is_in_range


def _normalised(values: NDArray[Any]) -> tuple[Floats, float]:
    """At most 1, and the exponent of two that has come off: -inf for zeros."""
    largest = float(np.abs(values).max(initial=0))
    if not math.isfinite(largest):
        raise FloatingPointError
    exponent = math.frexp(largest)[1]
    return np.ldexp(values, -exponent, dtype=np.float64), exponent if largest else -math.inf


def _formed(sample: PerSampleGradients) -> tuple[Floats, float]:
    """The gradient of its one sample, flat and normalised, however large or small it is."""
    device, terms = sample._device(), []
    for term in sample._terms:
        on_host = (to_host(Array(each, device, "numpy")) for each in _values_of(term))
        arrays, exponents = zip(*map(_normalised, on_host), strict=True)
        outputs, *inputs = map(device.upload, arrays)
        wide = term.with_rows(inputs[0] if inputs else term.inputs, outputs, term.sample_ids, 1)
        terms.append((wide, sum(exponents)))
    top = max(exponent for _, exponent in terms)
    kept = [term.scaled(2.0 ** (own - top)) for term, own in terms if own > top - 1000]
    if not kept:
        return np.zeros(math.prod(sample.shape[1:])), top
    formed = device.empty((math.prod(sample.shape[1:]),), "float64")
    _native.materialize(device, kept, formed)
    values, exponent = _normalised(device.download(formed))
    return values, top + exponent


def _add_formed(tree: Tree, sample: int, max_norm: float, totals: list[Floats]) -> None:
    parts = [_formed(leaf[sample : sample + 1]) for leaf in tree.leaves.values()]
    top = max(exponent for _, exponent in parts)
    if top == -math.inf:
        return
    # The norm is `length` times 2^top.
    length = math.sqrt(sum(np.einsum("p,p", v, v) * 4.0 ** (own - top) for v, own in parts))
    is_clipped = math.log2(length) + top > math.log2(max_norm)
    for total, (values, own) in zip(totals, parts, strict=True):
        if own > -math.inf:
            clipped = values * (max_norm * 2.0 ** (own - top) / length)
            total += clipped if is_clipped else np.ldexp(values, int(own))


def _with_formed(tree: Tree, weights: Floats, is_safe: NDArray[np.bool_], max_norm: float) -> Any:
    """The samples that are not safe are formed on the host, one at a time."""
    device = tree.first._device()
    safe_weights = device.upload(weights[is_safe])
    sums = (leaf[is_safe]._sum(safe_weights).tensor for leaf in tree.leaves.values())
    totals = [device.download(each).astype(np.float64).reshape(-1) for each in sums]
    try:
        for sample in np.flatnonzero(~is_safe).tolist():
            _add_formed(tree, sample, max_norm, totals)
    except FloatingPointError:
        totals = [np.full_like(total, math.nan) for total in totals]
    by_path = dict(zip(tree.leaves, totals, strict=True))

    def result_for(path: tuple[Any, ...]) -> Result:
        leaf, total = tree.leaves[path], device.upload(by_path[path][None])
        _, result = leaf._result(leaf.shape[1:], leaf._dtype)
        _native.materialize(device, [Term(ARRAY, None, total)], result.tensor)
        return result

    return like_parameters(tree, result_for)


def clipped_sum(grads: Any, max_norm: float) -> Any:
    """`weighted_sum` with the weights min(1, max_norm / |g_n|), that norm being over the tree.

    A gradient that is not finite makes the sum NaN. This is a building block, and by itself gives
    no privacy.
    """
    if isinstance(max_norm, bool) or not isinstance(max_norm, Real) or not float(max_norm) > 0:
        raise ValueError(f"max_norm must be a positive number, not {max_norm!r}")
    tree, limit = Tree(grads), float(max_norm)
    with np.errstate(all="ignore"):
        weights, is_safe = _weights(tree, limit)
        if not is_safe.all():
            return _with_formed(tree, weights, is_safe, limit)
    dense = tree.first._device().upload(weights)
    return like_parameters(tree, lambda path: tree.leaves[path]._sum(dense))
