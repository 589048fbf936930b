"""The two ways to reach a GPU: the launcher built into the library, and CuPy."""

import functools
import hashlib
import importlib.util
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from gradvar._backend import _native

# launch(source, kernel, blocks, threads, shared_bytes, parameters)
Launch = Callable[[str, str, int, int, int, bytes], None]

KERNEL_DIRECTORY = Path(_native.__file__).parents[1] / "kernels"
NVRTC_OPTIONS = ("--std=c++17", f"-I{KERNEL_DIRECTORY}")


class Runtime(Protocol):
    """Streams are raw handles, 0 being the default stream."""

    name: str

    def __hash__(self) -> int: ...

    def device_count(self) -> int:
        """Raises RuntimeError, saying what is missing, where this runtime cannot work."""

    def device_name(self, index: int) -> str: ...

    def device_of(self, pointer: int) -> int: ...

    def allocate(self, index: int, size: int) -> tuple[int, object]:
        """A pointer for work on the default stream, and the object that frees it."""

    def copy(self, index: int, stream: int, to: int, source: int, size: int) -> None:
        """Copies in either direction, and waits for the stream."""

    def launcher(self, index: int, stream: int) -> tuple[int, Launch] | None:
        """The multiprocessor count and a launch function; None to let the library launch."""


class NativeRuntime:
    name = "native"

    def device_count(self) -> int:
        return _native.cuda_device_count()

    def device_name(self, index: int) -> str:
        return _native.cuda_device_name(index)

    def device_of(self, pointer: int) -> int:
        return _native.cuda_device_of(pointer)

    def allocate(self, index: int, size: int) -> tuple[int, object]:
        memory = _native.DeviceMemory(index, size)
        return memory.pointer, memory

    def copy(self, index: int, stream: int, to: int, source: int, size: int) -> None:
        _native.cuda_copy(index, stream, to, source, size)

    def launcher(self, index: int, stream: int) -> None:
        return None


def translation_unit(source: str) -> str:
    """What NVRTC compiles. CuPy's cache key ignores headers, so their digest goes in the text."""
    digest = hashlib.sha256()
    for path in sorted(KERNEL_DIRECTORY.rglob("*.*h")):
        digest.update(path.read_bytes())
    return f'// {digest.hexdigest()}\n#include "{source}"\n'


class _ForeignStream:
    def __init__(self, handle: int) -> None:
        self._handle = handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._handle


class CupyRuntime:
    name = "cupy"

    def __init__(self) -> None:
        self._modules: dict[str, Any] = {}
        self._kernel = functools.cache(self._load)
        self._launcher = functools.lru_cache(64)(self._make_launcher)

    @functools.cached_property
    def _cupy(self) -> Any:
        if importlib.util.find_spec("cupy") is None:
            raise RuntimeError("CuPy is not installed; add gradvar's cuda12 or cuda13 extra")
        try:
            return importlib.import_module("cupy")
        except ImportError as error:
            raise RuntimeError(f"CuPy does not load: {' '.join(str(error).split())}") from error

    def device_count(self) -> int:
        return int(self._cupy.cuda.runtime.getDeviceCount())

    def device_name(self, index: int) -> str:
        return str(self._cupy.cuda.runtime.getDeviceProperties(index)["name"].decode())

    def device_of(self, pointer: int) -> int:
        return int(self._cupy.cuda.runtime.pointerGetAttributes(pointer).device)

    def allocate(self, index: int, size: int) -> tuple[int, object]:
        # The pool hands a block out again only on the stream that it was allocated on. Leaving a
        # `with stream` would not bring back one that the caller chose with `use`.
        cuda = self._cupy.cuda
        with cuda.Device(index):
            previous = cuda.get_current_stream()
            cuda.Stream.null.use()
            try:
                memory = cuda.alloc(size)
            finally:
                previous.use()
        return memory.ptr, memory

    def copy(self, index: int, stream: int, to: int, source: int, size: int) -> None:
        runtime = self._cupy.cuda.runtime
        with self._cupy.cuda.Device(index):
            if size:
                runtime.memcpyAsync(to, source, size, runtime.memcpyDefault, stream)
            runtime.streamSynchronize(stream)

    def _load(self, source: str, name: str) -> Any:
        """A RawKernel, which compiles itself for each GPU that it is called on."""
        if source not in self._modules:
            code = translation_unit(source)
            self._modules[source] = self._cupy.RawModule(code=code, options=NVRTC_OPTIONS)
        return self._modules[source].get_function(name)

    def _make_launcher(self, index: int, stream: int) -> tuple[int, Launch]:
        cuda = self._cupy.cuda
        device, queue = cuda.Device(index), cuda.Stream.from_external(_ForeignStream(stream))

        def launch(
            source: str, name: str, blocks: int, threads: int, shared: int, parameters: bytes
        ) -> None:
            # CuPy passes an array of one element by value, whatever the element's size.
            argument = np.frombuffer(parameters, dtype=f"V{len(parameters)}")
            with device:
                kernel = self._kernel(source, name)
                kernel((blocks,), (threads,), (argument,), shared_mem=shared, stream=queue)

        attribute = cuda.runtime.cudaDevAttrMultiProcessorCount
        return cuda.runtime.deviceGetAttribute(attribute, index), launch

    def launcher(self, index: int, stream: int) -> tuple[int, Launch]:
        return self._launcher(index, stream)


RUNTIMES: dict[str, Runtime] = {"native": NativeRuntime(), "cupy": CupyRuntime()}


@functools.cache
def _obstacle(runtime: Runtime) -> str | None:
    try:
        return None if runtime.device_count() else "it sees no GPU"
    except RuntimeError as error:
        return str(error)


def working_runtime() -> Runtime:
    """The runtime that GRADVAR_LAUNCHER names, or else the first that has a GPU."""
    names = list(RUNTIMES)
    if wanted := os.environ.get("GRADVAR_LAUNCHER"):
        if wanted not in names:
            raise ValueError(f"GRADVAR_LAUNCHER must be one of {str(names)[1:-1]}, not {wanted!r}")
        names = [wanted]
    for name in names:
        if _obstacle(RUNTIMES[name]) is None:
            return RUNTIMES[name]
    reasons = "; ".join(f"{name} launcher: {_obstacle(RUNTIMES[name])}" for name in names)
    raise RuntimeError(f"no usable CUDA GPU ({reasons})")
