"""The fast Walsh-Hadamard transform."""

import sys
from typing import Any

from gradvar._backend import Array, Result, _native, floats, require_same_place, writable
from gradvar._core import one_of, whole_number

_NORMS = ("backward", "ortho", "forward")
_LONGEST = 2**30


def fwht(x: Any, axis: int = -1, *, norm: str | None = "backward", out: Any = None) -> Any:
    """The Walsh-Hadamard transform in Sylvester order: y[v] = sum of (-1)^popcount(u & v) x[u].

    The length n along `axis` is a power of two, up to 2^30. As in `numpy.fft`, `norm="backward"`
    leaves the sums as they are, "ortho" divides them by sqrt(n), and "forward" by n, which inverts
    "backward". The result has the dtype of `x`, or float64 for integers. It goes into `out` if
    that is given, and `out=x` works in place.
    """
    power = 0 if norm is None else one_of(norm, "norm", _NORMS) / 2
    source = floats(x, "x")
    shape = source.tensor.shape
    if not shape:
        raise ValueError("x is a single number; pass an array with at least one axis")
    axis = whole_number(axis, "axis", -len(shape), len(shape) - 1) % len(shape)
    length = shape[axis]
    if length.bit_count() != 1 or length > _LONGEST:  # here too, before a result is allocated
        raise ValueError(
            f"x has length {length} along axis {axis}; pad or cut it to a power of two, up to 2^30"
        )
    if out is not None:
        _transform_into(source, axis, length**-power, writable(out, "out"))
        return out
    result = Result(source.library, source.device, shape, source.tensor.dtype)
    _native.fwht(source.device, source.tensor, axis, length**-power, result.tensor)
    return result.finish()


def _transform_into(source: Array, axis: int, scale: float, target: Array) -> None:
    x, out, device = source.tensor, target.tensor, source.device
    require_same_place(source, target, "x and out")
    if out.shape != x.shape:
        raise ValueError(f"out has shape {out.shape}; it must have the shape of x, {x.shape}")
    if out.dtype != x.dtype:
        raise TypeError(f"out has dtype {out.dtype}; it must have the result's, {x.dtype}")
    # Only PyTorch and CuPy keep their later work and their frees in order with our stream.
    in_order = target.device == device and {source.library, target.library} <= {"torch", "cupy"}
    _native.fwht(device, x, axis, scale, out)
    if not in_order:
        device.wait()
    if target.library == "torch":  # so that autograd notices if it had saved the old values
        sys.modules["torch"].autograd.graph.increment_version(out.owner)
