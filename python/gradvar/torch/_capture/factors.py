"""From a gradient and its sample index to the factors of a tensor that all samples share.

A layer's rule says which two tensors multiply and which axes the result keeps. The index then says
which sample each of the summed entries belongs to.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradvar import per_sample
from gradvar._backend import describe
from gradvar.torch._capture.node import Edge
from gradvar.torch._capture.parts import (
    MOST_AXES,
    Factors,
    PerSample,
    Rows,
    Terms,
    is_significant,
    new_zeros,
    on_device,
)
from gradvar.torch._capture.sample_index import NO_SAMPLE, SampleIndex, Shape


class Use(NamedTuple):
    """An input of an operation that all samples share, with the gradient of the output."""

    edge: Edge
    gradient: Tensor
    sample_index: SampleIndex
    samples: int

    def summed(self, other: Tensor | None, kept: Shape) -> PerSample:
        return summed(self.sample_index, self.samples, self.gradient, other, kept)

    def viewed(self, shape: Shape) -> "Use":
        index = self.sample_index.reshaped(self.gradient.shape, shape)
        return Use(self.edge, self.gradient.reshape(shape), index, self.samples)

    def saved(self, name: str) -> Tensor:
        tensor: Tensor = self.edge.node.saved(name).detach()
        return tensor.to_dense()


def by_sample(
    index: SampleIndex, samples: int, tensors: Sequence[Tensor], kept: Shape
) -> tuple[Rows, list[Tensor], list[Tensor]]:
    """The tensors with the axes (rows, *positions, *kept), as views where the index allows it.

    The first is a gradient. The index may not vary on `kept`, and the tensors must agree on the
    other axes. Last come any flags.
    """
    shape = tensors[0].shape
    summed = [axis for axis in range(len(shape)) if axis not in kept]
    if pattern := index.pattern(samples):
        axis, inner = pattern
        if shape[axis] > samples:
            tensors = [torch.unflatten(t, axis, (-1, samples, inner)) for t in tensors]
            summed = [axis + 1, *(a + 2 * (a > axis) for a in summed), axis + 2]
            kept = tuple(a + 2 * (a > axis) for a in kept)
        else:
            summed = [axis, *(a for a in summed if a != axis)]
        return Rows(samples), _permuted(tensors, [*summed, *kept]), []

    indexed = list(index.axes)
    order = [*indexed, *(axis for axis in summed if axis not in indexed), *kept]
    count = math.prod(shape[axis] for axis in indexed)
    tensors = [t.reshape(count, *t.shape[len(indexed) :]) for t in _permuted(tensors, order)]
    ids, flags = np.broadcast_to(index.ids.reshape(-1), count), []
    if ids.min() == NO_SAMPLE:
        gradient = tensors[0]
        strays = gradient[on_device((ids < 0).nonzero()[0], gradient)]
        flags.append(is_significant(strays, gradient))
        present = on_device((ids >= 0).nonzero()[0], gradient)
        tensors, ids = [tensor[present] for tensor in tensors], ids[ids >= 0]
    return Rows(samples, None if count == samples == 1 else ids), tensors, flags


def _permuted(tensors: Sequence[Tensor], order: list[int]) -> list[Tensor]:
    return list(tensors) if order == sorted(order) else [t.permute(order) for t in tensors]


def whole(index: SampleIndex, samples: int, gradient: Tensor) -> PerSample:
    """A gradient with a sample index, spread out to one array for each sample."""
    gradient = gradient.to_dense()
    if index.sole == NO_SAMPLE:
        return PerSample([], [gradient.count_nonzero() > 0])
    if index.sole is not None and not gradient.is_complex():
        return summed(index, samples, gradient, None, tuple(range(gradient.ndim)))
    # Entries of no sample go to a spare sample at the end.
    stack = new_zeros(gradient, (samples + 1, *gradient.shape))
    places = on_device(index.ids % (samples + 1), gradient).expand(gradient.shape)
    stack.scatter_(0, places[None], gradient[None])
    return PerSample([Factors.of_stack(stack[:-1])], [is_significant(stack[-1], gradient)])


def summed(
    index: SampleIndex, samples: int, gradient: Tensor, other: Tensor | None, kept: Shape
) -> PerSample:
    """Each sample's sum of gradient * other, over all axes but `kept`. The two have one rank."""
    tensors = [gradient]
    if other is not None:
        sizes = [
            -1 if a in kept else max(pair)
            for a, pair in enumerate(zip(gradient.shape, other.shape, strict=True))
        ]
        tensors = [t.expand(sizes) for t in (gradient, other)]
    varying = [axis for axis in index.axes if axis in kept]
    if varying and not index.differs_along(varying):  # but for what a slice has left out
        index = SampleIndex(index.collapsed(varying))
    ids = index.ids
    # An axis of the result on which the index varies, such as that of experts, is summed over too.
    # A one-hot axis takes its place.
    for axis in (axis for axis in index.axes if axis in kept):
        size, rank = ids.shape[axis], ids.ndim
        later = [a for a in kept if a > axis and any(t.shape[a] > 1 for t in tensors)]
        side = int(bool(later) and tensors[0].shape[later[0]] == 1)
        tensors = [t.expand(*[-1] * axis, size, *t.shape[axis + 1 :]) for t in tensors]
        spread = new_zeros(tensors[side], (*tensors[side].shape, size))
        spread.diagonal(0, axis, rank).copy_(tensors[side].movedim(axis, -1))
        tensors = [spread if i == side else t.unsqueeze(-1) for i, t in enumerate(tensors)]
        ids, kept = ids[..., None], tuple(rank if a == axis else a for a in kept)
    index = index if ids is index.ids else SampleIndex(ids)
    axes = tuple(max(t.shape[axis] for t in tensors) for axis in kept)
    rows, (left, *right), flags = by_sample(index, samples, tensors, kept)
    return PerSample([Factors(rows, left, right[0] if right else None, axes, axes)], flags)


def looked_up(
    index: SampleIndex,
    samples: int,
    gradient: Tensor,
    places: Tensor,
    table: int,
    padding: int | None,
) -> PerSample | None:
    """For `table` rows that were read at `places`. The gradient's further axes are a row's."""
    if index.axes and index.axes[-1] >= places.ndim:
        return None
    rows = gradient.reshape(*places.shape, -1)
    index = index.reshaped(gradient.shape, rows.shape)
    of, (rows, places), flags = by_sample(index, samples, [rows, places[..., None]], (places.ndim,))
    if rows.ndim > MOST_AXES:
        rows, places = rows.flatten(1, -2), places.flatten(1, -2)
    indices = describe(places[..., 0], "indices")
    built = per_sample.embedding(indices, rows, table, padding_idx=padding, **of.keywords(rows))
    return PerSample([Terms.of(built)], flags)
