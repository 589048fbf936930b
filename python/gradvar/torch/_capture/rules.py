"""The one table from an operation to the factors of an input that all samples share.

A rule takes the operation's saved values and its output's gradient. It gives None for a case that
it does not cover, and the operation is then run once per sample.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradvar.torch._capture import factors, moves
from gradvar.torch._capture.nodes import Edge, is_pointwise, rerun
from gradvar.torch._capture.owners import Owners
from gradvar.torch._capture.parts import Placed, Shared, as_outer, on_device


class Use(NamedTuple):
    """A shared input of an operation, with the gradient of the output and its owners."""

    edge: Edge
    gradient: Tensor
    owners: Owners
    samples: int

    def summed(self, other: Tensor | None, kept: tuple[int, ...]) -> Shared:
        return factors.summed(self.owners, self.samples, self.gradient, other, kept)

    def viewed(self, shape: tuple[int, ...]) -> "Use":
        owners = self.owners.reshaped(self.gradient.shape, shape)
        return Use(self.edge, self.gradient.reshape(shape), owners, self.samples)

    def saved(self, name: str) -> Tensor:
        tensor: Tensor = self.edge.saved(name).detach()
        return tensor.to_dense()


Rule = Callable[[Use], Shared | None]


def broadcast_axes(edge: Edge) -> tuple[int, ...]:
    """Those of the output along which a broadcast input varies."""
    lead = len(edge.output_shape) - len(edge.input_shape)
    return tuple(lead + axis for axis, size in enumerate(edge.input_shape) if size > 1)


def _broadcast(use: Use, other: Tensor | None = None) -> Shared:
    """An input that is broadcast to the output's shape, and then added or multiplied by `other`."""
    kept = broadcast_axes(use.edge)
    return use.summed(None if other is None else other.expand_as(use.gradient), kept)


def _pointwise(use: Use) -> Shared | None:
    """The node itself knows the derivative, and leaves the sum over the broadcast to its caller."""
    each = rerun(use.edge.node, [use.gradient])[use.edge.slot]
    is_whole = each is not None and each.shape == use.gradient.shape
    return _broadcast(use._replace(gradient=each)) if each is not None and is_whole else None


def _add(use: Use) -> Shared | None:
    is_plain = use.edge.slot == 0 or use.edge.node._saved_alpha == 1
    return _broadcast(use) if is_plain else _pointwise(use)


def _multiply(use: Use) -> Shared | None:
    other = use.edge.saved("self" if use.edge.slot else "other")
    is_factor = isinstance(other, Tensor) and other.is_floating_point() and other.ndim
    return _broadcast(use, other.detach()) if is_factor else _pointwise(use)


def _repeat(use: Use) -> Shared:
    split = moves.interleaved(use.edge)
    return use.viewed(split).summed(None, tuple(range(1, len(split), 2)))


def other_operand(edge: Edge) -> str:
    """The name under which a matrix product has saved the matrix that this input multiplies."""
    names = [("self", "mat2"), ("mat1", "mat2"), ("batch1", "batch2")]
    pair = next(pair for pair in names if hasattr(type(edge.node), f"_saved_{pair[0]}"))
    return pair[1 - moves.operand(edge)]


def coefficient(edge: Edge) -> float:
    """The number by which a matrix product multiplies the term that this input is in."""
    return getattr(edge.node, "_saved_beta" if moves.operand(edge) < 0 else "_saved_alpha", 1)


def _product(use: Use) -> Shared:
    side, factor = moves.operand(use.edge), coefficient(use.edge)
    use = use if factor == 1 else use._replace(gradient=use.gradient * factor)
    if side < 0:
        return _broadcast(use)
    # With the axes (*batch, rows, inner, columns), each operand keeps two of the last three.
    *batch, rows, columns = use.gradient.shape
    other = use.saved(other_operand(use.edge)).unsqueeze(-1 if side else -3)
    kept = (*range(len(batch)), len(batch) + side, len(batch) + side + 1)
    return use.viewed((*batch, rows, 1, columns)).summed(other, kept)


def _matrix_by_vector(use: Use) -> Shared:
    column = use.viewed((len(use.gradient), 1))
    if use.edge.slot:
        return column.summed(use.saved("self"), (1,))
    return column.summed(use.saved("vec")[None], (0, 1))


def _grouped_product(use: Use) -> Shared | None:
    """Experts' weights (E, in, out), for rows that are sorted by expert."""
    if use.edge.slot != 1 or (use.gradient.ndim, len(use.edge.input_shape)) != (2, 3):
        return None
    inputs, ends = use.saved("self"), use.saved("offs").tolist()
    if 1 in use.owners.axes:
        return None
    ids, result = np.broadcast_to(use.owners.ids, (len(inputs), 1)), Shared()
    for expert, (start, stop) in enumerate(itertools.pairwise([0, *ends])):
        if start < stop:
            owners = Owners(ids[start:stop, :, None, None])
            sides = use.gradient[start:stop, None, None], inputs[start:stop, None, :, None]
            own = factors.summed(owners, use.samples, *sides, (1, 2, 3))
            result.parts += [
                Placed(as_outer(part), expert, use.edge.input_shape) for part in own.parts
            ]
            result.flags += own.flags
    return result


def is_plain_convolution(node: Any) -> bool:
    """Whether a transposed one is the backward of a convolution with the same settings."""
    return not node._saved_transposed or max(node._saved_output_padding) < min(node._saved_stride)


def _convolution(use: Use) -> Shared | None:
    node = use.edge.node
    if use.edge.slot != 1:
        return use.summed(None, (1,)) if use.edge.slot else None
    names = ("stride", "padding", "dilation", "groups")
    settings = {name: getattr(node, f"_saved_{name}") for name in names}
    if not is_plain_convolution(node):
        return None
    return factors.convolved(
        use.owners,
        use.samples,
        use.gradient,
        use.saved("input"),
        node._saved_transposed,
        kernel_size=use.edge.input_shape[2:],
        **settings,
    )


def _padding_row(edge: Edge) -> int | None:
    row = edge.number("padding_idx")
    return row if 0 <= row < edge.input_shape[0] else None


def lookup(edge: Edge) -> tuple[Tensor, int, int | None] | None:
    """If the operation reads rows of its input: their indices, how many rows the input has, and the
    one that gets no gradient."""
    if hasattr(edge.node, "_saved_padding_idx"):
        if edge.node._saved_scale_grad_by_freq:
            return None
        return edge.saved("indices"), edge.input_shape[0], _padding_row(edge)
    index = moves.advanced_index(edge)
    if not edge.input_shape or list(index) != list(range(len(index))):
        return None
    flat, rows = index[0] % edge.input_shape[0], edge.input_shape[0]
    for axis in range(1, len(index)):
        size = edge.input_shape[axis]
        flat, rows = flat * size + index[axis] % size, rows * size
    return flat, rows, None


def _lookup(use: Use) -> Shared | None:
    found = lookup(use.edge)
    return found and factors.looked_up(use.owners, use.samples, use.gradient, *found)


def _bag(use: Use) -> Shared | None:
    edge, gradient = use.edge, use.gradient
    if edge.slot or edge.node._saved_scale_grad_by_freq or 1 in use.owners.axes:
        return None
    (table, width), padding = edge.input_shape, _padding_row(edge)
    indices, mode = use.saved("indices"), ("sum", "mean", "max")[edge.node._saved_mode]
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
        return factors.looked_up(use.owners, use.samples, filled, entries, table * width, None)
    rows = (gradient / sizes.clamp(min=1)[:, None] if mode == "mean" else gradient)[bags]
    if (weights := edge.saved("per_sample_weights")) is not None:
        rows *= weights.detach()[: len(bags), None]
    owners = Owners(np.broadcast_to(use.owners.ids, (len(gradient), 1))[bag_of])
    return (
        factors.looked_up(owners, use.samples, rows, indices, table, padding)
        if len(rows)
        else Shared()
    )


def normalized(edge: Edge) -> Tensor:
    """What a layer norm multiplies by its weight."""
    centred: Tensor = edge.saved("input").detach() - edge.saved("result1")
    return centred.mul_(edge.saved("result2"))


def _layer_norm(use: Use) -> Shared | None:
    if use.edge.slot != 1:
        return _broadcast(use) if use.edge.slot else None
    return _broadcast(use, normalized(use.edge))


def _rms_norm(use: Use) -> Shared | None:
    if use.edge.slot != 1:
        return None
    inputs, axes = use.saved("input"), len(use.edge.input_shape)
    return _broadcast(
        use, inputs * use.saved("result1").reshape(inputs.shape[:-axes] + (1,) * axes)
    )


def _channel_norm(use: Use) -> Shared | None:
    node = use.edge.node
    if use.edge.slot != 1:
        return use.summed(None, (1,)) if use.edge.slot else None
    inputs = use.saved("input")
    is_grouped = hasattr(node, "_saved_group")
    if is_grouped or moves.uses_batch_statistics(node):
        mean, inverse_deviation = use.saved("result1"), use.saved("result2")
    else:
        epsilon = node._saved_eps if hasattr(node, "_saved_eps") else node._saved_epsilon
        mean = use.saved("running_mean")
        inverse_deviation = (use.saved("running_var") + epsilon).rsqrt()
    grouped = inputs.reshape(len(inputs), node._saved_group if is_grouped else inputs.shape[1], -1)
    scaled = (grouped - mean[..., None]).mul_(inverse_deviation[..., None])
    return use.summed(scaled.view(inputs.shape), (1,))


RULES: dict[str, Rule] = {
    **dict.fromkeys(moves.PRODUCTS, _product),
    **dict.fromkeys(("Embedding", *moves.INDEXING), _lookup),
    **dict.fromkeys(("NativeGroupNorm", "NativeBatchNorm", "CudnnBatchNorm"), _channel_norm),
    "Mv": _matrix_by_vector,
    "GroupedMm": _grouped_product,
    "Convolution": _convolution,
    "EmbeddingBag": _bag,
    "NativeLayerNorm": _layer_norm,
    "FusedRmsNorm": _rms_norm,
    "Add": _add,
    "Mul": _multiply,
    "Expand": _broadcast,
    "Repeat": _repeat,
}


def factors_of(operation: str, use: Use) -> Shared | None:
    rule = RULES.get(operation) or (_pointwise if is_pointwise(operation) else None)
    shared = rule(use) if rule and not use.gradient.is_complex() else None
    if shared is not None:
        shared.parts = [part.reshaped(use.edge.input_shape) for part in shared.parts]
    return shared
