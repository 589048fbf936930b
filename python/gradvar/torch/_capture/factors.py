"""From a gradient and its owners to the factors of a tensor that all samples share.

A layer's rule says which two tensors multiply and which axes the result keeps. The owners then say
which sample each of the summed entries belongs to.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradvar import per_sample
from gradvar._backend import describe
from gradvar.torch._capture.owners import NOBODY, Owners, Shape
from gradvar.torch._capture.parts import (
    MOST_AXES,
    Built,
    Outer,
    Rows,
    Shared,
    is_significant,
    new_zeros,
    on_device,
)


def by_sample(
    owners: Owners, samples: int, tensors: Sequence[Tensor], kept: Shape, positions: bool = True
) -> tuple[Rows, list[Tensor], list[Tensor]]:
    """The tensors with the axes (rows, *positions, *kept), as views where the owners allow it.

    The first is a gradient. The owners may not vary on `kept`, and the tensors must agree on the
    other axes. Without `positions`, axis 0 is the only other one. Last come the flags for `Shared`.
    """
    shape = tensors[0].shape
    summed = [axis for axis in range(len(shape)) if axis not in kept]
    pattern = owners.pattern(samples)
    if pattern and (positions or shape[0] == samples):
        axis, inner = pattern
        if shape[axis] > samples:
            tensors = [torch.unflatten(t, axis, (-1, samples, inner)) for t in tensors]
            summed = [axis + 1, *(a + 2 * (a > axis) for a in summed), axis + 2]
            kept = tuple(a + 2 * (a > axis) for a in kept)
        else:
            summed = [axis, *(a for a in summed if a != axis)]
        return Rows(samples), _permuted(tensors, [*summed, *kept]), []

    owned = list(owners.axes) if positions else [0]
    order = [*owned, *(axis for axis in summed if axis not in owned), *kept]
    count = math.prod(shape[axis] for axis in owned)
    tensors = [t.reshape(count, *t.shape[len(owned) :]) for t in _permuted(tensors, order)]
    ids, flags = np.broadcast_to(owners.ids.reshape(-1), count), []
    if ids.min() == NOBODY:
        gradient = tensors[0]
        unowned = gradient[on_device((ids < 0).nonzero()[0], gradient)]
        flags.append(is_significant(unowned, gradient))
        present = on_device((ids >= 0).nonzero()[0], gradient)
        tensors, ids = [tensor[present] for tensor in tensors], ids[ids >= 0]
    return Rows(samples, None if count == samples == 1 else ids), tensors, flags


def _permuted(tensors: Sequence[Tensor], order: list[int]) -> list[Tensor]:
    return list(tensors) if order == sorted(order) else [t.permute(order) for t in tensors]


def whole(owners: Owners, samples: int, gradient: Tensor) -> Shared:
    """A gradient whose entries have owners, spread out to one array for each sample."""
    gradient = gradient.to_dense()
    if owners.sole == NOBODY:
        return Shared([], [gradient.count_nonzero() > 0])
    if owners.sole is not None and not gradient.is_complex():
        return summed(owners, samples, gradient, None, tuple(range(gradient.ndim)))
    # Entries without an owner go to a spare sample at the end.
    stack = new_zeros(gradient, (samples + 1, *gradient.shape))
    index = on_device(owners.ids % (samples + 1), gradient).expand(gradient.shape)
    stack.scatter_(0, index[None], gradient[None])
    return Shared([Outer.of_stack(stack[:-1])], [is_significant(stack[-1], gradient)])


def summed(
    owners: Owners, samples: int, gradient: Tensor, other: Tensor | None, kept: Shape
) -> Shared:
    """Each sample's sum of gradient * other, over all axes but `kept`. The two have one rank."""
    tensors = [gradient]
    if other is not None:
        sizes = [
            -1 if a in kept else max(pair)
            for a, pair in enumerate(zip(gradient.shape, other.shape, strict=True))
        ]
        tensors = [t.expand(sizes) for t in (gradient, other)]
    if (varying := [a for a in owners.axes if a in kept]) and (
        same := owners.collapsed(varying)
    ) is not None:
        owners = Owners(same)  # they varied only where a slice left entries without an owner
    ids = owners.ids
    # An axis of the result on which the owners vary, such as that of experts, is summed over too.
    # A one-hot axis takes its place.
    for axis in (axis for axis in owners.axes if axis in kept):
        size, rank = ids.shape[axis], ids.ndim
        later = [a for a in kept if a > axis and any(t.shape[a] > 1 for t in tensors)]
        side = int(bool(later) and tensors[0].shape[later[0]] == 1)
        tensors = [t.expand(*[-1] * axis, size, *t.shape[axis + 1 :]) for t in tensors]
        spread = new_zeros(tensors[side], (*tensors[side].shape, size))
        spread.diagonal(0, axis, rank).copy_(tensors[side].movedim(axis, -1))
        tensors = [spread if i == side else t.unsqueeze(-1) for i, t in enumerate(tensors)]
        ids, kept = ids[..., None], tuple(rank if a == axis else a for a in kept)
    owners = owners if ids is owners.ids else Owners(ids)
    axes = tuple(max(t.shape[axis] for t in tensors) for axis in kept)
    rows, (left, *right), flags = by_sample(owners, samples, tensors, kept)
    return Shared([Outer(rows, left, right[0] if right else None, axes, axes)], flags)


def looked_up(
    owners: Owners, samples: int, gradient: Tensor, index: Tensor, table: int, padding: int | None
) -> Shared | None:
    """For `table` rows that were read at `index`. The gradient's further axes are a row's."""
    if owners.axes and owners.axes[-1] >= index.ndim:
        return None
    rows = gradient.reshape(*index.shape, -1)
    owners = owners.reshaped(gradient.shape, rows.shape)
    of, (rows, index), flags = by_sample(owners, samples, [rows, index[..., None]], (index.ndim,))
    if rows.ndim > MOST_AXES:
        rows, index = rows.flatten(1, -2), index.flatten(1, -2)
    indices = describe(index[..., 0], "indices")
    built = per_sample.embedding(indices, rows, table, padding_idx=padding, **of.keywords(rows))
    return Shared([Built(built)], flags)


def convolved(
    owners: Owners,
    samples: int,
    gradient: Tensor,
    inputs: Tensor,
    is_transposed: bool,
    **settings: Any,
) -> Shared | None:
    """For a convolution's weight. The settings are those of `per_sample.conv`."""
    if set(owners.axes) - {0}:
        return None
    image = tuple(range(1, gradient.ndim))
    rows, pair, flags = by_sample(owners, samples, [gradient, inputs], image, positions=False)
    x, delta = pair if is_transposed else pair[::-1]
    return Shared([Built(per_sample.conv(x, delta, **settings, **rows.keywords(x)))], flags)
