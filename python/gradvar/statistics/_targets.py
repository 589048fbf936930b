"""The variance of the gradient over any class of targets."""

import math
from typing import Any

from gradvar._backend import _native, floats, order_streams, to_host
from gradvar._core import DetailedFloat, Tree


class TargetVariance(DetailedFloat):
    """The debiased variance of the gradient over targets. It can be negative.

    Attributes:
        plugin: the plain estimate, which has a floor of order 1 / N.
        stderr: the standard error that comes from sampling the points; infinite for N < 4.
    """

    __module__ = "gradvar"

    plugin: float
    stderr: float


def target_variance(grads: Any, slopes: Any) -> TargetVariance:
    """The variance of the gradient over a class of H targets: E_h |grad F_h - E_h' grad F_h'|^2.

    With c the slopes centred over the targets, it is estimated without bias by the mean over h,
    and over pairs of points n != m, of c[h, n] c[h, m] <g_n, g_m>.

    Args:
        grads: g_n, the gradient of the network's output at each of N independent points: an array
            (N, ...), a `PerSampleGradients`, or a tree of them.
        slopes: (H, N). Entry [h, n] is the derivative of the loss with respect to the output, at
            point n with the label that target h gives it.

    Returns:
        A float that also has `plugin` and `stderr`.
    """
    tree = Tree(grads)
    count = len(tree.first)
    if count < 2:
        raise ValueError(f"grads has {count} points, and at least 2 are needed; add more")
    given = floats(slopes, "slopes")
    shape = given.tensor.shape
    if len(shape) != 2 or shape[0] < 1 or shape[1] != count:
        way_out = "transpose it" if shape[:1] == (count,) and len(shape) == 2 else "one row each"
        raise ValueError(
            f"slopes has shape {shape}; it must be (H, {count}) for H >= 1 targets at the "
            f"{count} points of grads: {way_out}"
        )
    device, tensor = tree.first._device(), given.tensor
    if tensor.gpu != device.index:
        tensor = device.upload(to_host(given))
    else:
        order_streams(tree.first._source, given)

    leaves = tree.leaves.values()
    result = device.empty((3,), "float64")
    # Products that leave the range of float32 give NaN, and are then formed again in float64.
    for dtype in sorted({max(leaf._dtype for leaf in leaves), "float64"}):
        _native.target_variance(device, [leaf._terms for leaf in leaves], tensor, dtype, result)
        value, plugin, stderr = device.download(result).tolist()
        if not math.isnan(value):
            return TargetVariance(value, plugin=plugin, stderr=stderr)
    raise ValueError(
        "grads or slopes hold NaN, infinity or an embedding index out of range, or their products "
        "overflow float64; drop those points, or scale them down"
    )
