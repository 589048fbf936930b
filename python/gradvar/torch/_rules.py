"""From an autograd node that consumes a parameter to that parameter's per-sample gradients.

A rule looks at the node once the forward pass is over and keeps the activations that it needs. It
returns a function of the node's output gradient, or None for a case that it does not cover.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradvar import per_sample
from gradvar._backend import describe
from gradvar._core import from_array
from gradvar.per_sample import PerSampleGradients
from gradvar.torch._probe import SampleAxis

Build = Callable[[Tensor], PerSampleGradients]


@dataclass(frozen=True)
class Use:
    """A parameter that reaches input `slot` of `node`, unchanged but for views and casts."""

    node: Any
    slot: int
    where: SampleAxis
    shape: tuple[int, ...]  # in which it arrives
    transposed: bool


def _matrix_product(use: Use) -> Build | None:
    node, first = use.node, use.where.first
    has_bias = node.name() == "AddmmBackward0"
    if use.where.axis != 0 or (has_bias and (node._saved_alpha, node._saved_beta) != (1, 1)):
        return None
    if has_bias and use.slot == 0:
        return _broadcast(use, None)
    if use.slot != 1 + has_bias:
        return None
    inputs = first((node._saved_mat1 if has_bias else node._saved_self).detach())
    if use.transposed:  # nn.Linear stores (out, in), and transformers' Conv1D (in, out)
        return lambda delta: per_sample.dense(inputs, first(delta))
    return lambda delta: per_sample.dense(first(delta), inputs)


def _batched(use: Use) -> bool:
    """Whether axis 0 of the node's output counts the samples and nothing else."""
    return use.where == (0, 1, 1) and not use.transposed


def _convolution(use: Use) -> Build | None:
    node = use.node
    if use.slot == 2:
        return _channel_bias(use)
    if use.slot != 1 or not _batched(use):
        return None
    inputs, kernel, is_transposed = (
        node._saved_input.detach(),
        use.shape[2:],
        node._saved_transposed,
    )
    settings = {
        name: getattr(node, f"_saved_{name}")
        for name in ("stride", "padding", "dilation", "groups")
    }
    if not is_transposed:
        return lambda delta: per_sample.conv(inputs, delta, kernel, **settings)
    if max(node._saved_output_padding) >= min(settings["stride"]):
        return None
    return lambda delta: per_sample.conv(delta, inputs, kernel, **settings)


def _channel_bias(use: Use) -> Build | None:
    first = use.where.first
    return (lambda delta: per_sample.bias(first(delta), axis=3)) if use.where.axis == 0 else None


def lookup_of(node: Any) -> tuple[Tensor, Callable[[Tensor, Tensor], PerSampleGradients]] | None:
    """An embedding node's indices, and its builder from per-sample indices and gradients."""
    if node._saved_scale_grad_by_freq or node._saved_sparse:
        return None
    rows, skipped = node._saved_weight_sym_argsize_0, node._saved_padding_idx

    def build(indices: Tensor, delta: Tensor) -> PerSampleGradients:
        padding = skipped if 0 <= skipped < rows else None
        return per_sample.embedding(describe(indices, "indices"), delta, rows, padding_idx=padding)

    return node._saved_indices, build


def _embedding(use: Use) -> Build | None:
    lookup, first = lookup_of(use.node), use.where.first
    if lookup is None or use.transposed or use.where.axis >= lookup[0].ndim:
        return None
    indices, build = lookup
    return lambda delta: build(first(indices), first(delta))


def _layer_norm(use: Use) -> Build | None:
    node = use.node
    if use.slot == 2:
        return _broadcast(use, None)
    if use.slot != 1:
        return None
    inputs, mean, inverse_deviation = (
        node._saved_input.detach(),
        node._saved_result1,
        node._saved_result2,
    )
    return _broadcast(use, lambda: (inputs - mean).mul_(inverse_deviation))


def _channel_norm(use: Use) -> Build | None:
    """Group normalisation, and batch normalisation with stored statistics."""
    node, first = use.node, use.where.first
    if use.slot == 2:
        return _channel_bias(use)
    if use.slot != 1 or use.where.axis != 0:
        return None
    inputs = node._saved_input.detach()
    if "GroupNorm" in node.name():
        grouped = (len(inputs), node._saved_group, -1)
        mean, inverse_deviation = node._saved_result1, node._saved_result2
    else:
        grouped = (len(inputs), inputs.shape[1], -1)
        epsilon = node._saved_eps if hasattr(node, "_saved_eps") else node._saved_epsilon
        mean, inverse_deviation = (
            node._saved_running_mean,
            (node._saved_running_var + epsilon).rsqrt(),
        )

    def build(delta: Tensor) -> PerSampleGradients:
        normalized = (inputs.reshape(grouped) - mean[..., None]).mul_(inverse_deviation[..., None])
        return per_sample.scale(first(normalized.view(inputs.shape)), first(delta), axis=3)

    return build


def _broadcast(use: Use, other: Callable[[], Tensor] | None, factor: float = 1) -> Build | None:
    """A parameter that is broadcast to the output's shape, and then added or multiplied."""
    where = use.where
    padding = len(use.node._input_metadata[0].shape) - len(use.shape)
    own_axes = [padding + axis for axis, size in enumerate(use.shape) if size > 1]
    if use.transposed or where.axis in own_axes or padding + len(use.shape) > 6:
        return None
    axes = [axis + (1 if axis < where.axis else 2) for axis in own_axes]

    def build(delta: Tensor) -> PerSampleGradients:
        if other is None:
            return per_sample.bias(where.first(delta), axis=axes)._scaled(factor)
        return per_sample.scale(
            where.first(other().expand_as(delta)), where.first(delta), axis=axes
        )

    return build


def _add(use: Use) -> Build | None:
    factor = use.node._saved_alpha if use.slot == 1 else 1
    return _broadcast(use, None, factor) if factor else None


def _multiply(use: Use) -> Build | None:
    other = getattr(use.node, "_saved_self" if use.slot else "_saved_other").detach()
    return _broadcast(use, lambda: other) if other.is_floating_point() and other.ndim else None


RULES: dict[str, Callable[[Use], Build | None]] = {
    "AddmmBackward0": _matrix_product,
    "MmBackward0": _matrix_product,
    "ConvolutionBackward0": _convolution,
    "EmbeddingBackward0": _embedding,
    "NativeLayerNormBackward0": _layer_norm,
    "NativeGroupNormBackward0": _channel_norm,
    "NativeBatchNormBackward0": _channel_norm,
    "CudnnBatchNormBackward0": _channel_norm,
    "AddBackward0": _add,
    "MulBackward0": _multiply,
    "ExpandBackward0": lambda use: _broadcast(use, None),
}


def after_shared_lookup(node: Any, build_rows: Build) -> Build | None:
    """For a table that is looked up once for all samples, as positions are.

    `build_rows` gives the per-sample gradients of the rows that were looked up.
    """
    if (lookup := lookup_of(node)) is None:
        return None
    indices, build_table = lookup

    def build(delta: Tensor) -> PerSampleGradients:
        rows = build_rows(delta).materialize()
        return build_table(
            indices.reshape(1, -1).expand(len(rows), -1), rows.view(len(rows), indices.numel(), -1)
        )

    return build


def zeros(parameter: Tensor, samples: int) -> PerSampleGradients:
    """For a parameter that a pass did not use. It takes no memory."""
    return from_array(
        torch.zeros((), dtype=parameter.dtype, device=parameter.device).expand(
            samples, *parameter.shape
        ),
        "zeros",
    )
