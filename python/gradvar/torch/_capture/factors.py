"""Per-sample gradients of a tensor that all samples share, as factors. This file knows no autograd.

A layer's rule says which two tensors multiply and which axes the result keeps. The owners then say
which sample each of the summed entries belongs to.
"""

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradvar import per_sample
from gradvar._backend import _native, describe, require_room
from gradvar._core import PerSampleGradients
from gradvar.torch._capture.owners import NOBODY, Ids, Owners, Shape, regrouped

_MOST_AXES = 8  # that a kernel takes


@dataclass(frozen=True)
class Rows:
    """What the first axis of some factors counts: the samples, or rows that `ids` deals out."""

    samples: int
    ids: Ids | None = None

    def keywords(self, like: Tensor) -> dict[str, Any]:
        """For the builders of `gradvar.per_sample`."""
        if self.ids is None:
            return {}
        ids = mask_of(self.ids, like).long()
        return {"sample_ids": describe(ids, "sample_ids"), "num_samples": self.samples}


def new_zeros(like: Tensor, shape: Sequence[int]) -> Tensor:
    """For arrays that grow with samples times size. A few are alive at a time, and the kernel kills
    a process that takes more than there is."""
    if like.is_cpu and math.prod(shape) > 2**26:
        require_room(4 * math.prod(shape) * like.element_size(), "its per-sample gradients")
    return torch.zeros(shape, dtype=like.dtype, device=like.device)


def mask_of(ids: Any, like: Tensor) -> Tensor:
    return torch.as_tensor(np.array(ids), device=like.device)


def is_significant(part: Tensor, whole: Tensor) -> Tensor:
    """A flag that stays on the device."""
    return part.abs().max() > 8 * torch.finfo(whole.dtype).eps * whole.abs().max()


@dataclass(frozen=True)
class Built:
    """Gradients in a form that only a kernel understands: a convolution's, or a lookup's."""

    gradients: PerSampleGradients

    def reshaped(self, shape: Shape) -> "Built":
        return Built(self.gradients._reshaped((len(self.gradients), *shape)))

    def built(self) -> PerSampleGradients:
        return self.gradients

    def stack(self) -> Tensor:
        formed: Tensor = self.gradients.materialize()
        return formed


@dataclass(frozen=True)
class Outer:
    """A sample's gradient is the sum of left * right over its rows and positions.

    Both have the axes (rows, *positions, *axes), and broadcast to `axes` on the last ones. The
    result is then reshaped to `shape`. No `right` stands for ones.
    """

    rows: Rows
    left: Tensor
    right: Tensor | None
    axes: Shape
    shape: Shape

    @classmethod
    def of_stack(cls, stack: Tensor) -> "Outer":
        return cls(Rows(len(stack)), stack, None, stack.shape[1:], stack.shape[1:])

    @property
    def lead(self) -> int:
        """How many axes come before `axes`."""
        return self.left.ndim - len(self.axes)

    def changed(self, change: Callable[[Tensor], Tensor], shape: Shape) -> "Outer":
        """Both sides."""
        right = None if self.right is None else change(self.right)
        return Outer(self.rows, change(self.left), right, shape, shape)

    def reshaped(self, shape: Shape) -> "Outer":
        """A reshape that would join an axis of one side with one of the other is only noted."""
        if shape == self.axes:
            return self if shape == self.shape else replace(self, shape=shape)
        lead, sides = self.lead, []
        for side in (self.left, self.right):
            if side is not None:
                expanded, new = regrouped(side.shape[lead:], self.axes, shape)
                if expanded != side.shape[lead:]:
                    return replace(self, shape=shape)
                side = side.reshape(*side.shape[:lead], *new)
            sides.append(side)
        assert sides[0] is not None
        return Outer(self.rows, sides[0], sides[1], shape, shape)

    def stack(self) -> Tensor:
        """All the gradients, (N, *shape)."""
        if self.right is None and self.rows.ids is None and self.lead == 1:
            return self.left.reshape(len(self.left), *self.shape)
        return Built(self.built()).stack()

    def built(self) -> PerSampleGradients:
        """As the kernel that suits the way in which the sides share out the axes."""
        lead, left, right = self.lead, self.left, self.right
        ragged = self.rows.keywords(left)
        holders = "" if right is None else "".join(
            "b" if mine == theirs else "l" if mine > theirs else "r"
            for mine, theirs in zip(left.shape[lead:], right.shape[lead:], strict=True)
            if mine * theirs > 1
        )  # fmt: skip
        if right is not None and holders[-1:] in ("l", "r"):
            gradients = self._product(right, holders, ragged)
        else:
            full = [*map(max, left.shape, left.shape if right is None else right.shape)]
            sides = [left] if right is None else [right.expand(full), left.expand(full)]
            if left.ndim > _MOST_AXES:
                sides = [side.reshape(len(side), -1, math.prod(self.axes)) for side in sides]
                lead = 2
            builder: Any = per_sample.bias if right is None else per_sample.scale
            gradients = builder(*sides, axis=range(lead, sides[0].ndim), **ragged)
        return gradients._reshaped((self.rows.samples, *self.shape))

    def _product(self, right: Tensor, holders: str, ragged: dict[str, Any]) -> PerSampleGradients:
        """The last axes of one side are a matrix's columns, the other's before them its rows, and
        any before those count groups of such matrices."""
        rows, columns = (self.left, right) if holders[-1] == "r" else (right, self.left)
        grouped = len(holders.rstrip(holders[-1]).rstrip("l" if holders[-1] == "r" else "r"))
        lead: Shape = self.left.shape[: self.lead]
        if not grouped:
            lead = lead if len(lead) < _MOST_AXES else (lead[0], -1)
            flat = [s.reshape(*lead, math.prod(s.shape[self.lead :])) for s in (columns, rows)]
            return per_sample.dense(*flat, **ragged)
        groups = self.axes[: [a for a, size in enumerate(self.axes) if size > 1][grouped]]
        channels = [
            side.expand(*lead, *groups, *side.shape[self.lead + len(groups) :])
            .reshape(lead[0], math.prod(lead[1:]), -1)
            .mT
            for side in (columns, rows)
        ]
        return per_sample.conv(channels[0], channels[1], 1, groups=math.prod(groups), **ragged)


Part = Outer | Built


@dataclass
class Shared:
    """A tensor's per-sample gradients, as the sum of some parts.

    Attributes:
        flags: each is set, on the device, if the parts fall short of the tensor's real gradient.
        looped: the operation that was run once per sample for them, if that was costly.
    """

    parts: list[Part] = field(default_factory=list)
    flags: list[Tensor] = field(default_factory=list)
    looped: str | None = None

    def add(self, other: "Shared") -> None:
        self.parts += other.parts
        self.flags += [flag for flag in other.flags if all(flag is not own for own in self.flags)]
        self.looped = self.looped or other.looped

    def stack(self) -> Tensor:
        return functools.reduce(operator.add, (part.stack() for part in concatenated(self.parts)))

    def built(self) -> PerSampleGradients:
        if len(self.parts) == 1:
            return self.parts[0].built()
        total = functools.reduce(operator.add, (part.built() for part in concatenated(self.parts)))
        try:
            _native.check_terms(total._terms)
        except ValueError:  # two uses see the parameter as matrices of different shapes
            return Outer.of_stack(self.stack()).built()
        return total


def concatenated(parts: list[Part]) -> list[Part]:
    """Many uses of one form, as in an unrolled loop, become one use with more positions."""
    alike: dict[Any, list[Outer]] = defaultdict(list)
    result: list[Part] = [part for part in parts if isinstance(part, Built)]
    for part in parts:
        if isinstance(part, Outer):
            sides = [s for s in (part.left, part.right) if s is not None]
            alike[part.rows.ids is None, *((s.shape[part.lead :], s.dtype) for s in sides)].append(
                part
            )
    for (is_regular, *_), uses in alike.items():
        first = uses[0]
        if len(uses) <= 1 + is_regular:
            result += uses
        elif is_regular and first.right is None:
            result.append(Outer.of_stack(functools.reduce(operator.add, map(Outer.stack, uses))))
        else:
            result.append(_end_to_end(uses))
    return result


def _end_to_end(uses: list[Outer]) -> Outer:
    first = uses[0]
    front = (first.rows.samples, -1) if first.rows.ids is None else (-1,)
    flat = [
        use.changed(lambda side, lead=use.lead: side.reshape(*front, *side.shape[lead:]), use.axes)  # type: ignore[misc]
        for use in uses
    ]
    left = torch.cat([use.left for use in flat], len(front) - 1)
    rights = [use.right for use in flat if use.right is not None]
    ids = [
        use.rows.ids.repeat(math.prod(use.left.shape[1 : use.lead]))
        for use in uses
        if use.rows.ids is not None
    ]
    rows = Rows(first.rows.samples, np.concatenate(ids) if ids else None)
    right = torch.cat(rights, len(front) - 1) if rights else None
    return Outer(rows, left, right, first.axes, first.shape)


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
        flags.append(is_significant(gradient[mask_of((ids < 0).nonzero()[0], gradient)], gradient))
        present = mask_of((ids >= 0).nonzero()[0], gradient)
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
    index = mask_of(owners.ids % (samples + 1), gradient).expand(gradient.shape)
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
    if rows.ndim > _MOST_AXES:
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
