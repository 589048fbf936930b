"""Float64 linear algebra in an array's own library, for work that is no kernel of gradvar's."""

import contextlib
import mmap
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from gradvar._backend.arrays import Array, to_host
from gradvar._backend.results import fits_float32


def _drop_pages(values: Any) -> None:
    """A file's pages count as the process's memory once they are read. Those of a copy-on-write
    map may hold changes, and stay."""
    if isinstance(values, np.memmap) and values.mode != "c":
        while isinstance(values, np.ndarray):
            values = values.base
        if isinstance(values, mmap.mmap):
            values.madvise(mmap.MADV_DONTNEED)


class Algebra:
    """That of `value`, which `array` describes. What has none of its own gets NumPy's, on the host.

    Attributes:
        module: has the names that NumPy, CuPy, PyTorch and JAX share.
        values: `value` as an array of that.
    """

    def __init__(self, value: Any, array: Array) -> None:
        self._library = array.library if array.library in ("torch", "cupy", "jax") else "numpy"
        self.module: Any = sys.modules["jax.numpy" if self._library == "jax" else self._library]
        if self._library == "torch":
            self.values = value.detach()
        elif self._library != "numpy" or isinstance(value, np.memmap):
            self.values = value
        else:
            self.values = to_host(array)

    def context(self) -> contextlib.AbstractContextManager[Any]:
        """For all that follows. Numbers that are not finite raise no warning in it."""
        if self._library == "jax":
            return sys.modules["jax"].enable_x64(True)  # type: ignore[no-any-return]
        return self.values.device if self._library == "cupy" else np.errstate(all="ignore")

    def wide(self, values: Any) -> Any:
        """In float64, on the device of `self.values`."""
        if self._library == "torch":
            return self.module.as_tensor(values).to(self.values.device, self.module.float64)
        if self._library == "jax":
            return self.module.asarray(values, "float64", device=self.values.device)
        return self.module.asarray(values, "float64")

    def imported(self, array: Array) -> Any:
        """In float64, from any library and device."""
        return self.wide(np.array(to_host(array), np.float64))

    def chunks(self, axis: int, length: int) -> Iterator[tuple[int, Any]]:
        """Of the matrix `values`, in float64: each with its first index along the axis."""
        for first in range(0, self.values.shape[axis], length):
            chunk = self.wide(self.values[(slice(None),) * axis + (slice(first, first + length),)])
            _drop_pages(self.values)
            yield first, chunk

    def joined(self, pieces: Iterable[Any], shape: tuple[int, ...]) -> Any:
        """Along axis 0. Only JAX, whose arrays cannot be filled, holds the pieces all at once."""
        if self._library == "jax":
            return self.module.concatenate(list(pieces))
        is_torch = self._library == "torch"
        whole = self.wide([]).new_empty(shape) if is_torch else self.module.empty(shape)
        first = 0
        for piece in pieces:
            whole[first : first + len(piece)] = piece
            first += len(piece)
        return whole

    def with_ridge(self, square: Any, ridge: float) -> Any:
        return square + self.module.diag(self.module.full_like(square[0], ridge))

    def finish(self, result: Any) -> Any:
        """Outside `context`. In its 32-bit mode JAX warns of float64."""
        if self._library != "jax" or sys.modules["jax"].config.jax_enable_x64:
            return result
        with self.context():
            return result.astype("float32") if fits_float32(result) else result
