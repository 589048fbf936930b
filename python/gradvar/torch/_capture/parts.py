"""The forms that per-sample gradients take on their way to a parameter. No autograd is here."""

import functools
import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from gradvar import per_sample
from gradvar._backend import Term, _native, describe, require_room
from gradvar._core import PerSampleGradients
from gradvar.torch._capture.sample_index import Ids, Shape, regrouped

MOST_AXES = 8  # that a kernel takes
_Part = TypeVar("_Part")


@dataclass(frozen=True)
class Rows:
    """What the first axis of some factors counts: the samples, or rows that `ids` deals out."""

    samples: int
    ids: Ids | None = None

    def keywords(self, like: Tensor) -> dict[str, Any]:
        """For the builders of `gradvar.per_sample`."""
        if self.ids is None:
            return {}
        ids = on_device(self.ids, like).long()
        return {"sample_ids": describe(ids, "sample_ids"), "num_samples": self.samples}


def new_zeros(like: Tensor, shape: Sequence[int]) -> Tensor:
    """For arrays that grow with samples times size. A few are alive at a time, and the kernel kills
    a process that takes more than there is."""
    if like.is_cpu and math.prod(shape) > 2**26:
        require_room(4 * math.prod(shape) * like.element_size(), "its per-sample gradients")
    return torch.zeros(shape, dtype=like.dtype, device=like.device)


def on_device(ids: Any, like: Tensor) -> Tensor:
    return torch.as_tensor(np.array(ids), device=like.device)


def wide_type(tensor: Tensor) -> torch.dtype:
    """Its own, but no 16-bit one: sums in those lose too much."""
    return torch.promote_types(tensor.dtype, torch.float32)


def wide_norm(tensor: Tensor) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(tensor, dtype=wide_type(tensor))
    return norm


def is_significant(part: Tensor, whole: Tensor) -> Tensor:
    """A flag that stays on the device."""
    return part.abs().max() > 8 * torch.finfo(whole.dtype).eps * whole.abs().max()


class Terms(NamedTuple):
    """Gradients in a form that only a kernel understands.

    Attributes:
        shape: (N, ...).
        like: a factor, in the wider of their dtypes.
        rank_one: the arguments of `per_sample.dense`, if each sample has just one row of them.
        statistics: whatever the fused product has found of them already.
    """

    terms: Sequence[Term]
    shape: Shape
    like: Tensor
    rank_one: tuple[Tensor, Tensor] | None = None
    statistics: Any = None

    @classmethod
    def of(cls, gradients: PerSampleGradients) -> "Terms":
        like = gradients._source.tensor.owner
        is_wide = gradients._dtype == "float64"
        return cls(
            gradients._terms, gradients.shape, like.new_empty(0).double() if is_wide else like
        )

    def reshaped(self, shape: Shape) -> "Terms":
        return Terms(self.terms, (self.shape[0], *shape), self.like)

    def built(self) -> PerSampleGradients:
        dtype = "float64" if self.like.dtype == torch.float64 else "float32"
        return PerSampleGradients(self.terms, self.shape, describe(self.like, "a factor"), dtype)

    def stack(self) -> Tensor:
        formed: Tensor = self.built().materialize()
        return formed


@dataclass(frozen=True)
class Factors:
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
    def of_stack(cls, stack: Tensor) -> "Factors":
        return cls(Rows(len(stack)), stack, None, stack.shape[1:], stack.shape[1:])

    @property
    def lead(self) -> int:
        """How many axes come before `axes`."""
        return self.left.ndim - len(self.axes)

    def changed(self, change: Callable[[Tensor], Tensor], shape: Shape) -> "Factors":
        """Both sides."""
        right = None if self.right is None else change(self.right)
        return Factors(self.rows, change(self.left), right, shape, shape)

    def reshaped(self, shape: Shape) -> "Factors":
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
        return Factors(self.rows, sides[0], sides[1], shape, shape)

    def _holder(self, axis: int) -> str | None:
        """The side that alone has an axis. One of length 1 goes with the next."""
        for at in range(self.lead + axis, self.left.ndim):
            left, right = (
                self.left.shape[at] > 1,
                self.right is not None and self.right.shape[at] > 1,
            )
            if left and right and at == self.lead + axis:
                return None
            if left or right:
                return "left" if left else "right"
        return "left"

    def on_axis(self, axis: int, length: int, change: Callable[[Tensor, int], Tensor]) -> "Factors":
        """A linear map of one axis. `change` gets a side, and the axis's place in it."""
        holder = self._holder(axis)
        if holder is None:
            return Factors.of_stack(self.stack()).on_axis(axis, length, change)
        shape = (*self.shape[:axis], length, *self.shape[axis + 1 :])
        side = change(getattr(self, holder), self.lead + axis)
        left, right = (side, self.right) if holder == "left" else (self.left, side)
        return Factors(self.rows, left, right, shape, shape)

    def padded(self, axis: int, length: int, place: slice) -> "Factors":
        def pad(side: Tensor, at: int) -> Tensor:
            result = new_zeros(side, (*side.shape[:at], length, *side.shape[at + 1 :]))
            result[(slice(None),) * at + (place,)] = side
            return result

        return self.on_axis(axis, length, pad)

    def times(self, factor: Tensor | float) -> "Factors":
        if not isinstance(factor, Tensor):
            return self if factor == 1 else replace(self, left=self.left * factor)
        varying = [axis for axis in range(-factor.ndim, 0) if factor.shape[axis] > 1]
        if all(self.left.shape[axis] > 1 for axis in varying):
            return replace(self, left=self.left * factor)
        if self.right is not None and all(self.right.shape[axis] > 1 for axis in varying):
            return replace(self, right=self.right * factor)
        return Factors.of_stack(self.stack() * factor)

    def unbroadcast(self, shape: Shape) -> "Factors":
        part, aligned = self, (1,) * (len(self.shape) - len(shape)) + tuple(shape)
        for axis, size in enumerate(aligned):
            if size != part.shape[axis]:
                part = part.on_axis(axis, 1, lambda side, at: side.sum(at, keepdim=True))
        return part.reshaped(shape)

    def stack(self) -> Tensor:
        """All the gradients, (N, *shape)."""
        if self.right is None and self.rows.ids is None and self.lead == 1:
            return self.left.reshape(len(self.left), *self.shape)
        return Terms.of(self.built()).stack()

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
            if left.ndim > MOST_AXES:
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
            lead = lead if len(lead) < MOST_AXES else (lead[0], -1)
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


@dataclass(frozen=True)
class Block:
    """Zeros, but for `inner` from index `start` of axis 0 on: one expert among stacked weights."""

    inner: Factors
    start: int
    shape: Shape

    @property
    def stop(self) -> int:
        return self.start + self.inner.shape[0]

    def padded(self) -> Factors:
        return as_factors(self.inner).padded(0, self.shape[0], slice(self.start, self.stop))

    def reshaped(self, shape: Shape) -> "Block | Factors":
        if shape[:1] != self.shape[:1]:
            return self.padded().reshaped(shape)
        return Block(self.inner.reshaped((self.inner.shape[0], *shape[1:])), self.start, shape)

    def stack(self) -> Tensor:
        return Block(Factors.of_stack(self.inner.stack()), self.start, self.shape).padded().stack()


Part = Factors | Terms | Block


def as_factors(part: Part) -> Factors:
    """With the axes of its shape. The gradients are formed if there is no other way."""
    if isinstance(part, Block):
        return part.padded()
    if isinstance(part, Factors) and part.axes == part.shape:
        return part
    return Factors.of_stack(part.stack())


@dataclass
class PerSample:
    """A tensor's per-sample gradients, as the sum of some parts.

    Attributes:
        flags: each is set, on the device, if the parts fall short of the tensor's real gradient.
        looped: the operation that was run once per sample for them, if that was costly.
        joined: how many more uses there were than there are parts.
    """

    parts: list[Part] = field(default_factory=list)
    flags: list[Tensor] = field(default_factory=list)
    looped: str | None = None
    joined: int = 0

    def add(self, other: "PerSample") -> None:
        self.parts += other.parts
        self.joined += other.joined
        if other.flags:
            self.flags = list({id(flag): flag for flag in self.flags + other.flags}.values())
        self.looped = self.looped or other.looped

    def stack(self) -> Tensor:
        return functools.reduce(operator.add, (part.stack() for part in concatenated(self.parts)))

    def built(self) -> PerSampleGradients:
        parts = [part.padded() if isinstance(part, Block) else part for part in self.parts]
        if len(parts) == 1:
            return parts[0].built()
        total = functools.reduce(operator.add, (part.built() for part in concatenated(parts)))
        try:
            _native.check_terms(total._terms)
        except ValueError:  # two uses see the parameter as matrices of different shapes
            return Factors.of_stack(self.stack()).built()
        return total

    def blocks(self) -> list[tuple[int, PerSampleGradients]]:
        """The same without padding, if that can be: each with its first flat index, and apart."""
        if len(self.parts) == 1 and isinstance(self.parts[0], Terms):
            return [(0, self.parts[0].built())]
        places: dict[tuple[int, int], PerSample] = defaultdict(PerSample)
        for part in self.parts:
            if not isinstance(part, Block):
                return [(0, self.built())]
            size = math.prod(part.shape[1:])
            places[part.start * size, part.stop * size].parts.append(part.inner)
        if any(one[1] > other[0] for one, other in itertools.pairwise(sorted(places))):
            return [(0, self.built())]
        return [(first, block.built()) for (first, _), block in places.items()]


def concatenated(parts: Sequence[_Part]) -> list[_Part | Factors]:
    """Many uses of one form, as in an unrolled loop, become one use with more positions."""
    alike: dict[Any, list[Factors]] = defaultdict(list)
    result: list[_Part | Factors] = [part for part in parts if not isinstance(part, Factors)]
    for part in parts:
        if isinstance(part, Factors):
            sides = [s for s in (part.left, part.right) if s is not None]
            alike[part.rows.ids is None, *((s.shape[part.lead :], s.dtype) for s in sides)].append(
                part
            )
    for (is_regular, *_), uses in alike.items():
        first = uses[0]
        if len(uses) <= 1 + is_regular:
            result += uses
        elif is_regular and first.right is None:
            result.append(
                Factors.of_stack(functools.reduce(operator.add, map(Factors.stack, uses)))
            )
        else:
            result.append(_end_to_end(uses))
    return result


def _end_to_end(uses: list[Factors]) -> Factors:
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
    return Factors(rows, left, right, first.axes, first.shape)
