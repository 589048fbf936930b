"""Results as arrays of the caller's library, on the caller's device."""

import importlib
import math
import sys
from typing import Any

import numpy as np

from gradvar._backend._native import Tensor
from gradvar._backend.devices import Cpu, Device, Gpu, require_room, storage_dtype
from gradvar._backend.library_gpus import library_gpu

_CHECKED_ELEMENTS = 2**26  # smaller results skip the system call that asks for the memory's size


class _GpuMemory:
    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        self.__cuda_array_interface__ = {
            "version": 3,
            "data": (tensor.pointer, False),
            "shape": tensor.shape,
            "strides": None,
            "typestr": storage_dtype(tensor.dtype).str,
        }


class Result:
    """A dense array that a kernel fills through `tensor`, and `finish` then hands over."""

    def __init__(self, library: str, device: Device, shape: tuple[int, ...], dtype: str) -> None:
        self._library, self._device = library, device
        self._array: Any = None
        if isinstance(device, Cpu) and math.prod(shape) > _CHECKED_ELEMENTS:
            require_room(
                math.prod(shape) * storage_dtype(dtype).itemsize, f"a result of shape {shape}"
            )
        if not isinstance(device, Gpu) or library not in ("torch", "cupy"):
            self.tensor = device.empty(shape, dtype)
            return
        # These two allocate for themselves, which ties the memory to their current stream.
        home = library_gpu(library, device.runtime, device.index)
        self._crosses_streams = home is not device and home.stream != device.stream
        if self._crosses_streams:
            home.wait()  # for whatever had this memory before
        pointer, self._array = home.new_array(shape, dtype)
        itemsize = storage_dtype(dtype).itemsize
        self.tensor = Tensor(pointer, shape, None, itemsize, 1, dtype, device.index, self._array)

    def finish(self) -> Any:
        if self._array is not None:
            if self._crosses_streams:
                self._device.wait()
            return self._array
        if isinstance(self._device, Cpu):
            return self._from_host(self.tensor.owner)
        if self._library not in ("jax", "numba"):
            return self._from_host(self._device.download(self.tensor))
        self._device.wait()  # these libraries have streams of their own
        memory = _GpuMemory(self.tensor)
        if self._library == "numba":
            assert isinstance(self._device, Gpu)
            with self._device.runtime.selected(self._device.index):  # or Numba would start GPU 0
                return importlib.import_module("numba.cuda").as_cuda_array(memory)
        return self._to_jax(memory)

    def _from_host(self, array: Any) -> Any:
        is_bfloat16 = self.tensor.dtype == "bfloat16"
        if self._library == "torch":
            torch = sys.modules["torch"]
            tensor = torch.from_numpy(array)
            return tensor.view(torch.bfloat16) if is_bfloat16 else tensor
        if self._library == "jax":
            return self._to_jax(array)
        # NumPy knows this name once ml_dtypes is loaded, as it is wherever such an input came from.
        return array.view(np.dtype("bfloat16")) if is_bfloat16 else array

    def _to_jax(self, source: Any) -> Any:
        jax = importlib.import_module("jax")
        narrow = self.tensor.dtype == "float64" and not jax.config.jax_enable_x64
        with jax.enable_x64(True):
            on_host = isinstance(source, np.ndarray)
            array = source if on_host else jax.numpy.array(source, copy=True).block_until_ready()
            # In its 32-bit mode JAX warns of float64, so that is kept only where values need it.
            if narrow and fits_float32(array):
                array = array.astype("float32")
            if on_host:
                array = jax.device_put(array, jax.devices("cpu")[0])
            return array.view(jax.numpy.bfloat16) if self.tensor.dtype == "bfloat16" else array


def fits_float32(array: Any) -> bool:
    size, limits = abs(array), np.finfo(np.float32)
    return not ((size > limits.max) | ((size > 0) & (size < limits.smallest_normal))).any()
