"""Normalisations, of activations and of weights."""

from collections.abc import Callable

import torch
from torch import Tensor

from gradvar._core import BIAS, SCALE
from gradvar.torch._capture import layers
from gradvar.torch._capture.node import Edge, Node
from gradvar.torch._capture.ops import moves
from gradvar.torch._capture.ops.registry import register
from gradvar.torch._capture.parts import PerSample
from gradvar.torch._capture.sample_index import SampleIndex
from gradvar.torch._compat.nodes import CUSTOM

Normalised = Callable[[Node], Tensor]  # what a norm multiplies by its weight


def _on_last_axes(name: str, normalised: Normalised) -> None:
    def axes(edge: Edge) -> range:
        return range(len(edge.output_shape))[-len(edge.node.setting("normalized_shape")) :]

    def layer(edge: Edge) -> layers.Layer | None:
        return layers.broadcast(edge, normalised if edge.slot == 1 else None) if edge.slot else None

    move = moves.first_input(lambda edge, index: moves.aligned(edge, index, axes(edge)))
    register(name, move=move, features=axes, layer=layer)


def _centred(node: Node) -> layers.Unnormalised:
    return layers.Unnormalised(
        node.saved("input").detach(), *map(node.saved, ("result1", "result2"))
    )


def _by_root_mean_square(node: Node) -> layers.Unnormalised:
    inputs, axes = node.saved("input").detach(), len(node.setting("normalized_shape"))
    factor = node.saved("result1").reshape(inputs.shape[:-axes] + (1,) * axes)
    return layers.Unnormalised(inputs, None, factor)


_on_last_axes("NativeLayerNorm", layers.Normalising(_centred))
_on_last_axes("FusedRmsNorm", layers.Normalising(_by_root_mean_square))


def _by_channel(normalised: Normalised) -> Callable[[Edge], layers.Layer | None]:
    uses = None, layers.Layer(SCALE, normalised, (1,)), layers.Layer(BIAS, None, (1,))
    return lambda edge: uses[edge.slot]


def _in_groups(node: Node, groups: int, mean: Tensor, inverse_deviation: Tensor) -> Tensor:
    inputs: Tensor = node.saved("input").detach()
    grouped = inputs.reshape(len(inputs), groups, -1)
    return (grouped - mean[..., None]).mul_(inverse_deviation[..., None]).view(inputs.shape)


def _group_normalised(node: Node) -> Tensor:
    return _in_groups(node, node.setting("group"), node.saved("result1"), node.saved("result2"))


register(
    "NativeGroupNorm",
    move=moves.first_input(moves.leading(1)),
    layer=_by_channel(_group_normalised),
)


def _batch_norm(*names: str, pools: Callable[[Node], bool], epsilon: str = "eps") -> None:
    """Instance normalisation is this too, with the samples among the channels."""

    def move(edge: Edge, index: SampleIndex) -> SampleIndex:
        if edge.slot:
            return index.mapped((1,), edge.input_shape)
        others = [axis for axis in range(len(edge.input_shape)) if axis != 1]
        return moves.aligned(edge, index, others if pools(edge.node) else ())

    def normalised(node: Node) -> Tensor:
        if pools(node):
            statistics = node.saved("result1"), node.saved("result2")
        else:
            variance = node.saved("running_var") + node.setting(epsilon)
            statistics = node.saved("running_mean"), variance.rsqrt()
        return _in_groups(node, node.shapes[0][1], *statistics)

    register(*names, move=move, layer=_by_channel(normalised), pools_batch=pools)


def _is_training(node: Node) -> bool:
    return bool(node.setting("training"))


_batch_norm("NativeBatchNorm", "NativeBatchNormLegit", pools=_is_training)
_batch_norm("CudnnBatchNorm", "MiopenBatchNorm", pools=_is_training, epsilon="epsilon")
_batch_norm("BatchNormWithUpdate", pools=lambda node: True)
_batch_norm("BatchNormNoUpdate", "NativeBatchNormLegitNoTraining", pools=lambda node: False)
register(CUSTOM + "SyncBatchNorm", pools_batch=lambda node: True)  # it exists only in training


def _weight_norm(node: Node, shared: PerSample) -> dict[int, Tensor]:
    """For w = g v / |v|, with v in slot 0 and g in slot 1, and a norm for each row."""
    if node.setting("dim"):
        return {}
    stack: Tensor = shared.built().materialize()  # a new array, which is changed in place
    rows = stack.view(*stack.shape[:2], -1)
    v, g, norms = (node.saved(name).detach().to(stack) for name in ("v", "g", "result1"))
    direction, gain = (v / norms).reshape(rows.shape[1:]), (g / norms).reshape(-1, 1)
    along = torch.bmm(direction[:, None], rows.permute(1, 2, 0))[:, 0].T
    rows.addcmul_(along[..., None], direction, value=-1).mul_(gain)
    return {0: stack, 1: along.reshape(len(rows), *g.shape)}


register("WeightNormInterface", push_all=_weight_norm, reads_data=False)
