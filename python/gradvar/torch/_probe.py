"""Finding where the samples lie in the gradients of a graph, by experiment.

Shapes cannot tell: a sequence may be as long as the batch, and models flatten, transpose and
broadcast. But a backward pass is linear. If each sample's output gradient is multiplied by its own
mark, every entry upstream that belongs to one sample is multiplied by that sample's mark, and an
entry that mixes samples is multiplied by none.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

_ENTRIES = 4096  # of each gradient, that are compared


class Anchor(NamedTuple):
    """An output of the model, and the axis on which it has one entry per sample."""

    tensor: Tensor
    axis: int


class SampleAxis(NamedTuple):
    """An axis whose length is outer * samples * inner."""

    axis: int
    outer: int
    inner: int

    def first(self, tensor: Tensor) -> Tensor:
        """A view with samples on a new first axis, and this axis split into outer and inner."""
        return torch.unflatten(tensor, self.axis, (self.outer, -1, self.inner)).movedim(
            self.axis + 1, 0
        )


def along(values: Tensor, tensor: Tensor, axis: int) -> Tensor:
    """A vector, shaped to multiply that axis of the tensor."""
    return values.to(tensor).reshape(-1, *[1] * (tensor.ndim - axis - 1))


def _marks(samples: int, generator: torch.Generator) -> Tensor:
    """Signed powers of two, which scale exactly, and differ within each run of eight samples."""
    choices = torch.tensor([1, -1, 2, -2, 4, -4, 8, -8], device="cpu")
    runs = torch.rand(-(-samples // 8), 8, generator=generator, device="cpu").argsort()
    return choices[runs.flatten()[:samples]]


def _entries(gradient: Tensor, generator: torch.Generator) -> Tensor:
    """Flat indices of some entries that are not zero."""
    flat = gradient.flatten()
    if len(flat) > _ENTRIES:
        picked = torch.randint(len(flat), (_ENTRIES,), generator=generator, device="cpu").to(
            flat.device
        )
        picked = picked[flat[picked] != 0]
        if len(picked) > _ENTRIES // 8:
            return picked
    found = flat.nonzero()[:, 0]
    return found[:: 1 + len(found) // _ENTRIES]


def _locate(
    shape: torch.Size, entries: Tensor, plain: Tensor, marked: Tensor, marks: Tensor
) -> SampleAxis | None:
    samples = len(marks)
    for axis, size in enumerate(shape):
        rest = size // samples
        if size % samples:
            continue
        index = entries // shape[axis + 1 :].numel() % size
        for inner in (inner for inner in range(rest, 0, -1) if rest % inner == 0):
            expected = plain * marks[index // inner % samples]
            # Not exact, because some GPU kernels add in a different order each time.
            slack = 0.02 * expected.abs() + 1e-3 * expected.abs().mean()
            if bool(((marked - expected).abs() <= slack).all()):
                return SampleAxis(axis, rest // inner, inner)
    return None


def find_sample_axes(
    anchors: Sequence[Anchor], nodes: Sequence[Any], samples: int
) -> tuple[list[SampleAxis | None], bool]:
    """For each node, where the samples lie in its output's gradient; None if they are mixed.

    The flag is False if some gradient was all zero, so that the answer holds for this step only.
    """
    generator = torch.Generator().manual_seed(0)  # the caller's random streams stay untouched
    marks = _marks(samples, generator)
    outputs = [anchor.tensor for anchor in anchors]
    noise = [torch.randn(t.shape, generator=generator, device="cpu").to(t) / 16 for t in outputs]
    edges = [GradientEdge(node, 0) for node in nodes]

    def backward(gradients: list[Tensor]) -> Sequence[Tensor | None]:
        return torch.autograd.grad(outputs, edges, gradients, retain_graph=True, allow_unused=True)

    def read(gradient: Tensor, entries: Tensor) -> Tensor:
        return gradient.take(entries).double().cpu()

    plain = [
        g if g is None else (at := _entries(g, generator), read(g, at)) for g in backward(noise)
    ]
    marked = backward([n * along(marks, n, a.axis) for n, a in zip(noise, anchors, strict=True)])
    axes: list[SampleAxis | None] = []
    lasting = True
    for seen, gradient in zip(plain, marked, strict=True):
        if seen is None or gradient is None:
            axes.append(None)
            continue
        entries, values = seen
        after = read(gradient, entries)
        finite = values.isfinite() & after.isfinite()
        lasting &= bool(finite.any())
        axes.append(
            _locate(gradient.shape, entries.cpu()[finite], values[finite], after[finite], marks)
        )
    return axes, lasting
