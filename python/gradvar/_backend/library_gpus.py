"""GPUs on which work follows an array library: its current stream, and its allocator.

The stream is looked up at each use. A `Moments` outlives the `with stream:` that it was filled in,
and CuPy destroys a stream with its last reference. The library's allocator is faster than
cudaMalloc, and may be holding all the card's free memory.
"""

import functools
import sys
from typing import Any

from gradvar._backend import runtimes
from gradvar._backend.devices import Gpu


class TorchGpu(Gpu):
    def __init__(self, runtime: runtimes.Runtime, index: int) -> None:
        super().__init__(runtime, index)
        self._torch = sys.modules["torch"]
        self._place = self._torch.device("cuda", index)

    @property
    def stream(self) -> int:
        return int(self._torch.cuda.current_stream(self.index).cuda_stream)

    def new_array(self, shape: tuple[int, ...], dtype: str) -> tuple[int, Any]:
        array = self._torch.empty(shape, dtype=getattr(self._torch, dtype), device=self._place)
        return array.data_ptr(), array

    def allocate(self, size: int) -> tuple[int, object]:
        return self.new_array((size,), "uint8")


class CupyGpu(Gpu):
    def __init__(self, runtime: runtimes.Runtime, index: int) -> None:
        super().__init__(runtime, index)
        self._cupy = sys.modules["cupy"]

    @property
    def stream(self) -> int:
        return int(self._cupy.cuda.get_current_stream(self.index).ptr)

    def new_array(self, shape: tuple[int, ...], dtype: str) -> tuple[int, Any]:
        with self.runtime.selected(self.index):
            array = self._cupy.empty(shape, dtype)
        return array.data.ptr, array

    def allocate(self, size: int) -> tuple[int, object]:
        return self.new_array((size,), "uint8")


@functools.cache
def library_gpu(library: str, runtime: runtimes.Runtime, index: int) -> TorchGpu | CupyGpu:
    return TorchGpu(runtime, index) if library == "torch" else CupyGpu(runtime, index)
