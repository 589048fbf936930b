"""Tables, whose rows are looked up."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradvar._core import EMBEDDING
from gradvar.torch._capture import factors, layers
from gradvar.torch._capture.factors import Use
from gradvar.torch._capture.node import Edge
from gradvar.torch._capture.ops import moves
from gradvar.torch._capture.ops.registry import register
from gradvar.torch._capture.parts import Part, PerSample, on_device
from gradvar.torch._capture.sample_index import SampleIndex

# The rows that were read, how many the table has, and the one that gets no gradient.
Lookup = tuple[Tensor, int, int | None]


def looking_up(lookup_of: Callable[[Edge], Lookup | None]) -> dict[str, Any]:
    """The fields of an operation that reads rows of its input."""

    def rule(use: Use) -> PerSample | None:
        found = lookup_of(use.edge)
        return found and factors.looked_up(use.sample_index, use.samples, use.gradient, *found)

    def push(edge: Edge, part: Part) -> Part | None:
        if (found := lookup_of(edge)) is None:
            return None
        stack, (places, table, padding) = part.stack(), found
        index = SampleIndex.counting(len(stack), 0, stack.ndim)
        places = places.expand(len(stack), *places.shape)
        result = factors.looked_up(index, len(stack), stack, places, table, padding)
        return result.parts[0].reshaped(edge.input_shape) if result else None

    return {"factors": rule, "push": push, "reads_data": True}


def _padding_row(edge: Edge) -> int | None:
    row = edge.node.setting("padding_idx")
    return row if 0 <= row < edge.input_shape[0] else None


def _lookup(edge: Edge) -> Lookup | None:
    if edge.node.setting("scale_grad_by_freq"):
        return None
    return edge.node.saved("indices"), edge.input_shape[0], _padding_row(edge)


def _last_axis(edge: Edge) -> tuple[int]:
    return (len(edge.output_shape) - 1,)


def _layer(edge: Edge) -> layers.Layer | None:
    if edge.node.setting("scale_grad_by_freq"):
        return None
    settings = {"num_embeddings": edge.input_shape[0], "padding_idx": _padding_row(edge)}
    return layers.Layer(EMBEDDING, layers.saved("indices"), _last_axis(edge), settings)


def _bag(use: Use) -> PerSample | None:
    edge, gradient, index, node = use.edge, use.gradient, use.sample_index, use.edge.node
    if edge.slot or node.setting("scale_grad_by_freq") or 1 in index.axes:
        return None
    (table, width), padding = edge.input_shape, _padding_row(edge)
    indices, mode = use.saved("indices"), ("sum", "mean", "max")[node.setting("mode")]
    places = np.arange(len(indices))
    bag_of = np.searchsorted(moves.on_host(use.saved("offsets")), places, "right") - 1
    bag_of = bag_of[bag_of < len(gradient)]  # the last offset may end the last bag
    indices, bags = indices[: len(bag_of)], on_device(bag_of, gradient)
    counted = torch.ones_like(indices) if padding is None else indices != padding
    sizes = torch.zeros_like(gradient[:, 0], dtype=torch.int64).index_add_(0, bags, counted.long())
    if mode == "max":  # each column reads a row of its own
        entries = use.saved("result3").long().clamp(min=0) * width
        entries += torch.arange(width, device=entries.device)
        filled = gradient * (sizes > 0)[:, None]
        return factors.looked_up(index, use.samples, filled, entries, table * width, None)
    rows = (gradient / sizes.clamp(min=1)[:, None] if mode == "mean" else gradient)[bags]
    if (weights := node.saved("per_sample_weights")) is not None:
        rows *= weights.detach()[: len(bags), None]
    if not len(rows):
        return PerSample()
    index = SampleIndex(np.broadcast_to(index.ids, (len(gradient), 1))[bag_of])
    return factors.looked_up(index, use.samples, rows, indices, table, padding)


register("Embedding", features=_last_axis, layer=_layer, is_exact=True, **looking_up(_lookup))
register("EmbeddingBag", features=_last_axis, factors=_bag, reads_data=True)
