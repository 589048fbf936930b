"""The check of the reusable parts' array arguments."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def real_array(value: Any, name: str, shape: str | None = None) -> NDArray[np.floating[Any]]:
    """`value` as NumPy floats. Given a `shape` such as "(N, d)", also finite and not empty."""
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} must be an array that NumPy can read: {error}") from None
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold real numbers, not {array.dtype}")
    if shape is not None:
        axes = [axis for axis in shape.strip("()").split(",") if axis]
        if array.ndim != len(axes) or not array.size:
            wanted = f"have the shape {shape} with no empty axis" if axes else "be one number"
            raise ValueError(f"{name} must {wanted}, but its shape is {array.shape}")
        if not np.isfinite(array).all():
            raise ValueError(f"{name} must be finite; remove its NaN and infinite entries")
    return array if array.dtype.kind == "f" else array.astype(np.float64)
