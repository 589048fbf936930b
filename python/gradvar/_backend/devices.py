"""Where work runs, and dense memory there."""

import contextlib
import functools
import math
import operator
import os
import re
import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradvar._backend import _native, runtimes
from gradvar._backend._native import Tensor

# NumPy has no bfloat16, so on the host its bits travel as uint16.
_STORAGE = {"bfloat16": "uint16"}

_name_of = functools.cache(operator.attrgetter("name"))  # of a dtype, which NumPy works out slowly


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
        dense = array if array.flags.c_contiguous and array.flags.aligned else array.copy()
        return Tensor.from_numpy(dense, _name_of(array.dtype))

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

    def launcher(self) -> runtimes.Launcher | None:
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

    def fetch(self, other: "Gpu", tensor: Tensor) -> Tensor:
        """A copy of another GPU's dense tensor, which is complete when this returns."""
        copy = self.empty(tensor.shape, tensor.dtype)
        size = math.prod(tensor.shape) * storage_dtype(tensor.dtype).itemsize
        other.wait()
        self.runtime.copy(self.index, self.stream, copy.pointer, tensor.pointer, size, other.index)
        return copy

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
    """The device for "cpu", "cuda" or "cuda:1", or a torch.device that prints so. Plain "cuda" is
    the GPU that is in use."""
    match = re.fullmatch(r"cpu|cuda(?::([0-9]+))?", str(name))
    if not match:
        raise ValueError(f"device must be 'cpu', 'cuda' or like 'cuda:1', not {name!r}")
    if match[0] == "cpu":
        return CPU
    try:
        runtime = runtimes.working_runtime()
    except RuntimeError as error:
        raise RuntimeError(f"device={match[0]!r}: {error}. Use device='cpu'") from None
    index, count = int(match[1] or runtime.current_device()), runtime.device_count()
    if index >= count:
        raise ValueError(f"device={match[0]!r}: the last GPU here is 'cuda:{count - 1}'")
    return Gpu(runtime, index)


def _fault_of(gpu: Gpu) -> str | None:
    """Only a launch shows that the kernels suit the card, and that it is open to this process."""
    try:
        x = gpu.upload(np.array([3.0, 1.0]))
        _native.fwht(gpu, x, 0, 1.0, x)
        return None if gpu.download(x).tolist() == [4, 2] else "a trial gave a wrong result"
    except Exception as error:  # CuPy and NVRTC have exceptions of their own
        return " ".join(str(error).split())[:300] or type(error).__name__


@functools.cache
def _tried(index: int, process: int) -> Device:
    """Again in a forked child, which cannot use its parent's GPU."""
    reasons = []
    for runtime in runtimes.RUNTIMES.values():
        gpu = Gpu(runtime, index)
        if (reason := runtimes.obstacle(runtime) or _fault_of(gpu)) is None:
            return gpu
        reasons.append(f"{runtime.name} launcher: {reason}")
    warnings.warn(
        f"gradvar uses the CPU, because cuda:{index} does not work ({'; '.join(reasons)}). "
        "Pass device='cpu' to ask for that",
        stacklevel=1,
    )
    return CPU


def best_device() -> Device:
    """The GPU that is in use, if a launch works there, and otherwise the CPU."""
    if os.environ.get("GRADVAR_LAUNCHER"):
        return named_device("cuda")
    driver = runtimes.RUNTIMES["native"]
    if not driver.has_gpu:  # which spares such a machine the import of CuPy
        return CPU
    index = 0
    with contextlib.suppress(RuntimeError):  # the trial then fails too, and says why
        index = driver.current_device()
    return _tried(index, os.getpid())
