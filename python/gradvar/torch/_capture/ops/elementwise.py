"""Operations on one entry at a time, with broadcasting."""

import re
from typing import Any

import torch

from gradvar.torch._capture import layers
from gradvar.torch._capture.factors import Use
from gradvar.torch._capture.node import Edge
from gradvar.torch._capture.ops import moves
from gradvar.torch._capture.ops.registry import Operation, register, register_family
from gradvar.torch._capture.parts import Part, PerSample, as_factors, wide_type


def _by_its_derivative(use: Use) -> PerSample | None:
    """The node itself knows that, and leaves the sum over the broadcast to its caller."""
    each = use.edge.node.rerun([use.gradient])[use.edge.slot]
    if each is None or each.shape != use.gradient.shape:
        return None
    return use._replace(gradient=each).summed(None, layers.broadcast(use.edge).kept)


_POINTWISE: dict[str, Any] = {
    "move": moves.broadcast,
    "factors": _by_its_derivative,
    "is_pointwise": True,
}


def _sum(name: str, sign: int) -> None:
    def coefficient(edge: Edge) -> float:
        return sign * edge.node.setting("alpha") if edge.slot else 1

    def push(edge: Edge, part: Part) -> Part:
        if coefficient(edge) == 1 and edge.input_shape == edge.output_shape:
            return part
        return as_factors(part).times(coefficient(edge)).unbroadcast(edge.input_shape)

    def layer(edge: Edge) -> layers.Layer | None:
        return layers.broadcast(edge) if coefficient(edge) == 1 else None

    register(name, **_POINTWISE, layer=layer, push=push, is_linear=True, is_exact=True)


_sum("Add", 1)
_sum("Sub", -1)


def _other(edge: Edge) -> str:
    return "self" if edge.slot else "other"


def _multiplied(edge: Edge, part: Part) -> Part:
    return as_factors(part).times(edge.node.saved(_other(edge))).unbroadcast(edge.input_shape)


def _divided(edge: Edge, given: Part) -> Part | None:
    if edge.slot:
        return None
    part = as_factors(given)
    divisor = torch.as_tensor(edge.node.saved("other")).to(wide_type(part.left))
    return part.times(1 / divisor).unbroadcast(edge.input_shape)


register(
    "Mul",
    **_POINTWISE,
    layer=lambda edge: layers.broadcast(edge, layers.saved(_other(edge))),
    push=_multiplied,
    factor=lambda edge: (edge.node.saved(_other(edge)), False),
    is_linear=True,
)
register(
    "Div",
    **_POINTWISE,
    push=_divided,
    factor=lambda edge: None if edge.slot else (edge.node.saved("other"), True),
    is_linear=True,
)
register("Neg", "Rsub", **_POINTWISE, is_linear=True)
register("NativeDropout", "Hardswish", "LogSigmoid", "Log1P", "Copy", "RoundedDiv", **_POINTWISE)
register("PreluKernel", "Tril", "Triu", "IndexFill", move=moves.broadcast)


def _tagged(name: str) -> Operation | None:
    """PyTorch has a tag for them."""
    packet = getattr(torch.ops.aten, re.sub(r"(?<=.)([A-Z])", r"_\1", name).lower(), None)
    overloads = [getattr(packet, each) for each in packet.overloads()] if packet else []
    is_tagged = any(torch.Tag.pointwise in each.tags for each in overloads)
    return Operation(**_POINTWISE) if is_tagged else None


register_family(_tagged)
