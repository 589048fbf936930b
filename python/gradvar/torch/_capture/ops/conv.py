"""Convolutions, and the other operations on images."""

from gradvar._core import BIAS, CONV
from gradvar.torch._capture import layers
from gradvar.torch._capture.node import Edge
from gradvar.torch._capture.ops import moves
from gradvar.torch._capture.ops.registry import Operation, register, register_family


def _image_axes(edge: Edge) -> tuple[int, ...]:
    return tuple(range(1, len(edge.output_shape)))


def _features(edge: Edge) -> tuple[int, ...]:
    """Groups of channels may be samples, as in a convolution with a kernel for each."""
    return _image_axes(edge)[edge.node.setting("groups") > 1 :]


def _layer(edge: Edge) -> layers.Layer | None:
    if edge.slot != 1:
        return layers.Layer(BIAS, None, (1,)) if edge.slot else None
    setting, axes = edge.node.setting, len(edge.input_shape) - 2
    given = edge.input_shape[2:], setting("stride"), setting("padding"), setting("dilation")
    window = [[*(values * axes)[:axes], 0, 0][:3] for values in given]
    settings = {"window": window, "groups": setting("groups")}
    inputs = layers.saved("input")
    return layers.Layer(CONV, inputs, _image_axes(edge), settings, setting("transposed"), "weight")


register(
    "Convolution",
    move=moves.first_input(moves.leading(1)),
    features=_features,
    layer=_layer,
    is_heavy=True,
)


def _spatial(name: str) -> Operation | None:
    if "Backward" in name or not any(kind in name for kind in ("Pool", "Pad", "Upsample")):
        return None
    return next((Operation(moves.leading(-n)) for n in (1, 2, 3) if f"{n}D" in name), None)


register_family(_spatial)
