"""Where work runs, and dense memory there."""

import ctypes
import functools
import math
import os
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradvar._backend import _native, runtimes
from gradvar._backend._native import Tensor

# NumPy has no bfloat16, so on the host its bits travel as uint16.
_STORAGE = {"bfloat16": "uint16"}


@functools.cache
def storage_dtype(dtype: str) -> np.dtype[Any]:
    return np.dtype(_STORAGE.get(dtype, dtype))


class _HostMemory:
    def __init__(self, tensor: Tensor, pointer: int, owner: object) -> None:
        self._owner = owner
        self.__array_interface__ = {
            "version": 3,
            # NumPy takes a null pointer, which empty tensors may have, to mean "no data given".
            "data": (pointer or 1, False),
            "shape": tensor.shape,
            "strides": tensor.strides,
            "typestr": storage_dtype(tensor.dtype).str,
        }


class Cpu:
    index = -1

    @property
    def backend(self) -> str:
        return f"cpu:{_native.cpu_settings()[0]}"

    def empty(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        return Tensor.from_numpy(np.empty(shape, storage_dtype(dtype)), dtype)

    def workspace(self, size: int) -> Tensor:
        require_room(size, "this call's working memory")
        return self.empty((size,), "uint8")

    def upload(self, array: NDArray[Any]) -> Tensor:
        """A dense tensor, which may share the array's memory."""
        return Tensor.from_numpy(np.require(array, requirements=("C", "A")), array.dtype.name)

    def download(self, tensor: Tensor) -> NDArray[Any]:
        """An array, which shares the tensor's memory."""
        return np.asarray(_HostMemory(tensor, tensor.pointer, tensor))

    def wait(self) -> None:
        """Work on the CPU is complete when it returns."""


class Gpu:
    """One GPU, with work on its default stream and memory from the runtime."""

    def __init__(self, runtime: runtimes.Runtime, index: int) -> None:
        self.runtime, self.index = runtime, index

    @property
    def stream(self) -> int:
        return 0

    @property
    def backend(self) -> str:
        return f"cuda:{self.runtime.name}"

    def launcher(self) -> tuple[int, runtimes.Launch] | None:
        return self.runtime.launcher(self.index, self.stream)

    def allocate(self, size: int) -> tuple[int, object]:
        """A pointer, and the object that frees it."""
        return self.runtime.allocate(self.index, size)

    def empty(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        itemsize = storage_dtype(dtype).itemsize
        pointer, owner = self.allocate(max(1, math.prod(shape) * itemsize))
        return Tensor(pointer, shape, None, itemsize, 1, dtype, self.index, owner)

    def workspace(self, size: int) -> Tensor:
        return self.empty((size,), "uint8")

    def upload(self, array: NDArray[Any]) -> Tensor:
        dense = CPU.upload(array)
        tensor = self.empty(dense.shape, dense.dtype)
        self.runtime.copy(self.index, self.stream, tensor.pointer, dense.pointer, array.nbytes)
        return tensor

    def download(self, tensor: Tensor) -> NDArray[Any]:
        """Waits for the stream. A strided tensor brings along all the bytes that it spans."""
        dtype = storage_dtype(tensor.dtype)
        if 0 in tensor.shape:
            return np.empty(tensor.shape, dtype)
        reaches = [(n - 1) * step for n, step in zip(tensor.shape, tensor.strides, strict=True)]
        start = sum(reach for reach in reaches if reach < 0)
        span = np.empty(sum(map(abs, reaches)) + dtype.itemsize, np.uint8)
        base = span.ctypes.data
        self.runtime.copy(self.index, self.stream, base, tensor.pointer + start, span.size)
        return np.asarray(_HostMemory(tensor, base - start, span))

    def wait(self) -> None:
        self.runtime.copy(self.index, self.stream, 0, 0, 0)


Device = Cpu | Gpu
CPU = Cpu()


def require_room(size: float, what: str) -> None:
    """Refuses host memory that the machine does not have, which it might grant and later take back
    by killing the process."""
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if size > total:
        raise MemoryError(
            f"{what} would need {size / 1e9:.3g} GB, and this machine has {total / 1e9:.3g} GB"
        )


def named_device(name: object) -> Device:
    """The device for "cpu", "cuda" or "cuda:1", or a torch.device that prints so."""
    match = re.fullmatch(r"cpu|cuda(?::([0-9]+))?", str(name))
    if not match:
        raise ValueError(f"device must be 'cpu', 'cuda' or like 'cuda:1', not {name!r}")
    if match[0] == "cpu":
        return CPU
    try:
        runtime = runtimes.working_runtime()
    except RuntimeError as error:
        raise RuntimeError(f"device={match[0]!r}: {error}. Use device='cpu'") from None
    index, count = int(match[1] or 0), runtime.device_count()
    if index >= count:
        raise ValueError(f"device={match[0]!r}: the last GPU here is 'cuda:{count - 1}'")
    return Gpu(runtime, index)


@functools.cache
def _has_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def best_device() -> Device:
    """A GPU if one works, and otherwise the CPU."""
    if os.environ.get("GRADVAR_LAUNCHER"):
        return named_device("cuda")
    # Looking for the driver first spares machines without one the import of CuPy.
    if _has_driver():
        try:
            return Gpu(runtimes.working_runtime(), 0)
        except RuntimeError:
            pass
    return CPU
