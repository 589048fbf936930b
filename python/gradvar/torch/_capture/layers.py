"""The layers that the kernels know, and the two ways from one's tensors to its factors.

A hook runs between two large kernels, with nothing of Python or PyTorch left in the caches, and
each view that it takes then costs 10 microseconds. So where the weight is a parameter, a plan holds
a `Descriptor`, which reads both tensors as they lie.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from gradvar._backend import Term, _native, describe
from gradvar._core import BIAS, CONV, DENSE, SCALE
from gradvar.torch._capture import factors
from gradvar.torch._capture.node import Edge, Node
from gradvar.torch._capture.parts import MOST_AXES, PerSample, Terms, is_significant, on_device
from gradvar.torch._capture.sample_index import Ids, SampleIndex, Shape


class Layer(NamedTuple):
    """How an operation uses a weight. It is plain data, and holds for all nodes of one kind.

    Attributes:
        kind: that of its term, in gradvar.h.
        inputs: reads the factor that multiplies the output's gradient.
        kept: the output's axes that are not summed over.
        settings: further keywords of `Term`.
        is_swapped: whether the two factors change places.
        fused: the name under which the node saves the weight, if its product can be replaced.
    """

    kind: int
    inputs: Callable[[Node], Any] | None
    kept: Shape
    settings: Mapping[str, Any] = {}
    is_swapped: bool = False
    fused: str | None = None

    def read(self, node: Node) -> Any:
        return self.inputs and self.inputs(node)

    def conformed(self, inputs: Any, gradient: Tensor) -> Tensor | None:
        """What `read` gave, as a factor."""
        if inputs is None or self.kind != SCALE:
            return inputs if inputs is None else inputs.detach().to_dense()
        factor = torch.as_tensor(inputs).detach().to_dense()
        if not (factor.ndim and factor.is_floating_point()):
            factor = factor.to(gradient)
        return factor if factor.shape == gradient.shape else factor.expand_as(gradient)


class Unnormalised(NamedTuple):
    """A norm's input, and its statistics with 1 on the weight's axes. A kernel takes them so."""

    inputs: Tensor
    mean: Tensor | None
    inverse_deviation: Tensor


@dataclass(frozen=True)
class Normalising:
    """A Layer's `inputs`, for those who need them normalised."""

    unnormalised: Callable[[Node], Unnormalised]

    def __call__(self, node: Node) -> Tensor:
        inputs, mean, inverse_deviation = self.unnormalised(node)
        if mean is None:
            return inputs * inverse_deviation
        return (inputs - mean).mul_(inverse_deviation)


def saved(name: str) -> Callable[[Node], Any]:
    return lambda node: node.saved(name)


def broadcast(edge: Edge, inputs: Callable[[Node], Any] | None = None) -> Layer:
    """A weight that is broadcast to the output's shape, and then added or multiplied."""
    lead = len(edge.output_shape) - len(edge.input_shape)
    kept = tuple(lead + axis for axis, size in enumerate(edge.input_shape) if size > 1)
    return Layer(SCALE if inputs else BIAS, inputs, kept)


def factors_of(layer: Layer, use: factors.Use) -> PerSample | None:
    """In a form that can go on through a function of weights."""
    edge, index = use.edge, use.sample_index
    if layer.kind == CONV:
        found = descriptor(layer, use.gradient.shape, index, use.samples, is_flipped=False)
        return found.per_sample(edge.node, use.gradient, edge.input_shape) if found else None
    inputs = layer.conformed(layer.read(edge.node), use.gradient)
    if layer.kind in (BIAS, SCALE):
        return use.summed(inputs, layer.kept)
    assert inputs is not None
    if layer.kind == DENSE:
        height, width = use.gradient.shape
        return use.viewed((height, 1, width)).summed(inputs.unsqueeze(-1), (1, 2))
    table = layer.settings["num_embeddings"], layer.settings["padding_idx"]
    return factors.looked_up(index, use.samples, use.gradient, inputs, *table)


class Descriptor:
    """For one kind of node and one sample index: from its tensors to the parameter's term.

    With `ids`, the first `lead` axes are rows, which those deal out.
    """

    def __init__(
        self, layer: Layer, samples: int, rank: int, place: tuple[int, int], ids: Ids | None = None
    ) -> None:
        """`place` is the index's `pattern`, or with `ids` the number of leading axes, and 0."""
        self.layer, self._samples, self._ids = layer, samples, ids
        self._lead, axis, inner = (1, *place) if ids is None else (place[0], 0, 0)
        shift = [1 + (a > axis) if inner else 1 - self._lead for a in range(rank)]
        axes = sum(1 << (a + shift[a]) for a in layer.kept) if layer.kind in (BIAS, SCALE) else 0
        prototype = Term(layer.kind, None, None, axes, **layer.settings)
        self._native = _native.Descriptor(prototype, axis, inner, samples, layer.is_swapped)
        self._on_device: _native.Tensor | None = None

    def term(self, inputs: Tensor | None, gradient: Tensor, flags: list[Tensor]) -> Term:
        """From two dense tensors without history."""
        if (ids := self._ids) is not None:
            gradient = gradient.flatten(0, self._lead - 1)
            inputs = None if inputs is None else inputs.flatten(0, self._lead - 1)
            if ids.min() < 0:  # such rows go to sample 0, and must be zeros
                flags.append(
                    is_significant(gradient[on_device((ids < 0).nonzero()[0], gradient)], gradient)
                )
            if self._on_device is None or self._on_device.gpu != gradient.get_device():
                self._on_device = describe(on_device(ids.clip(0), gradient), "samples").tensor
        exported = None if inputs is None else to_dlpack(inputs)
        return self._native.term(
            exported, to_dlpack(gradient), self._on_device, gradient.get_device()
        )

    def statistics(self, norm: Unnormalised) -> Term:
        """Its mean and its inverse deviation, with the axes that `term` gives the factors."""
        mean, factor = (
            None if each is None else to_dlpack(each.flatten(0, self._lead - 1))
            for each in norm[1:]
        )
        return self._native.term(mean, factor, None, norm.inputs.get_device())

    def per_sample(self, node: Node, gradient: Tensor, shape: Shape) -> PerSample:
        """`shape` is the parameter's."""
        gradient, result = gradient.detach().to_dense(), PerSample()
        inputs = self.layer.conformed(self.layer.read(node), gradient)
        like, rank_one = gradient, None
        if inputs is not None:
            like = inputs if inputs.dtype == torch.float64 else gradient
            if self.layer.kind == DENSE and self._ids is None and len(gradient) == self._samples:
                rank_one = (gradient, inputs) if self.layer.is_swapped else (inputs, gradient)
        term = self.term(inputs, gradient, result.flags)
        result.parts.append(Terms((term,), (self._samples, *shape), like, rank_one))
        return result


def descriptor(
    layer: Layer, shape: Shape, index: SampleIndex, samples: int, is_flipped: bool
) -> Descriptor | None:
    """For an output of `shape`, and a weight that is its parameter or that one's transpose."""
    if is_flipped and layer.kind != DENSE:
        return None
    layer = layer._replace(is_swapped=layer.is_swapped != is_flipped)
    if not 0 < len(shape) <= MOST_AXES - 2 or set(index.axes) & set(layer.kept):
        return None
    pattern = (0, 1) if samples == 1 and index.sole == 0 else index.pattern(samples)
    if pattern and pattern[0] not in layer.kept:
        if layer.kind != CONV:
            return Descriptor(layer, samples, len(shape), pattern)
        if shape[0] == samples:
            return Descriptor(layer, samples, len(shape), (0, 0))
    lead = 1 + max(index.axes, default=0)
    if min(layer.kept, default=lead) < lead:
        return None
    ids = np.broadcast_to(index.ids.reshape(index.ids.shape[:lead]), shape[:lead])
    return Descriptor(layer, samples, len(shape), (lead, 0), ids.reshape(math.prod(shape[:lead])))
