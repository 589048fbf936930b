"""Choosing some samples of a parameter's terms."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradvar._backend import Device, Tensor, Term, _native, describe, to_host

Chosen = range | NDArray[np.int64]


def chosen_samples(index: Any, count: int) -> Chosen:
    if isinstance(index, slice):
        return range(count)[index]
    values = None if isinstance(index, tuple | None) or index is ... else describe(index, "index")
    if values is None or len(values.tensor.shape) != 1:
        raise TypeError(
            "index must be a slice, or a mask or indices along one axis of samples; "
            "for one sample, use g[[n]]"
        )
    given = to_host(values)
    if given.dtype == bool:
        if len(given) != count:
            raise IndexError(f"index is a mask of {len(given)} entries; give it {count}, one each")
        return np.flatnonzero(given)
    if given.size and given.dtype.kind not in "iu":
        raise TypeError(f"index must hold integers or booleans, not {values.tensor.dtype}")
    for number in (int(given.min()), int(given.max())) if given.size else ():
        if not -count <= number < count:
            raise IndexError(f"index holds {number}, but there are only {count} samples")
    return given.astype(np.int64) % max(count, 1)


def _rows(device: Device, tensor: Tensor, rows: Chosen) -> Tensor:
    """A view if their addresses are evenly spaced, and otherwise a copy."""
    shape, (stride, *strides) = (len(rows), *tensor.shape[1:]), tensor.strides
    if isinstance(rows, range) or not stride or not len(rows):
        first, step = (int(rows[0]), int(rows[:2][-1] - rows[0])) if len(rows) else (0, 0)
        layout = shape, (step * stride, *strides), 0, 1, tensor.dtype, tensor.gpu
        return Tensor(tensor.pointer + first * stride, *layout, tensor)
    return copy_of_rows(device, tensor, rows)


def copy_of_rows(device: Device, tensor: Tensor, rows: NDArray[np.int64]) -> Tensor:
    copy = device.empty((len(rows), *tensor.shape[1:]), tensor.dtype)
    _native.take_rows(device, tensor, device.upload(rows), copy)
    return copy


def _rows_of_samples(
    ids: NDArray[Any], chosen: Chosen
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The rows of each chosen sample in turn, and its place among the chosen for each of them."""
    order = np.argsort(ids, kind="stable")
    starts, ends = (np.searchsorted(ids, chosen, side, order) for side in ("left", "right"))
    owners = np.repeat(np.arange(len(chosen)), ends - starts)
    return order[np.arange(len(owners)) + (ends - np.cumsum(ends - starts))[owners]], owners


def with_samples(device: Device, term: Term, chosen: Chosen) -> Term:
    rows, ids = chosen, None
    if term.sample_ids is not None:
        rows, owners = _rows_of_samples(device.download(term.sample_ids), chosen)
        ids = device.upload(owners)
    inputs = term.inputs and _rows(device, term.inputs, rows)
    return term.with_rows(inputs, _rows(device, term.grad_outputs, rows), ids, len(chosen))
