"""The two ways to reach a GPU: the launcher built into the library, and CuPy."""

import functools
import hashlib
import importlib.util
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from gradvar._backend import _native
from gradvar._backend.driver import Driver

# launch(source, kernel, blocks, threads, shared_bytes, parameters)
Launch = Callable[[str, str, int, int, int, bytes], None]
Launcher = tuple[int, int, Launch]  # after the two numbers of Driver.properties

KERNEL_DIRECTORY = Path(_native.__file__).parents[1] / "kernels"
NVRTC_OPTIONS = ("--std=c++17", f"-I{KERNEL_DIRECTORY}")
_SHARED_BYTES_UNASKED = 48 << 10


class Runtime(Driver):
    """The driver, and a way to launch gradvar's kernels."""

    name: str

    def check(self) -> None:
        """Raises RuntimeError, saying what is missing, where this launcher cannot work."""

    def launcher(self, index: int, stream: int) -> Launcher | None:
        """None lets the library launch."""
        return None


class NativeRuntime(Runtime):
    name = "native"

    def check(self) -> None:
        _native.check_launcher()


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


class CupyRuntime(Runtime):
    name = "cupy"

    def __init__(self, *library: str) -> None:
        super().__init__(*library)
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

    def check(self) -> None:
        self._cupy.cuda.runtime.getDeviceCount()

    def _load(self, source: str, name: str) -> Any:
        """A RawKernel, which compiles itself for each GPU that it is called on."""
        if source not in self._modules:
            code = translation_unit(source)
            self._modules[source] = self._cupy.RawModule(code=code, options=NVRTC_OPTIONS)
        return self._modules[source].get_function(name)

    def _make_launcher(self, index: int, stream: int) -> Launcher:
        with self.selected(index):
            queue = self._cupy.cuda.Stream.from_external(_ForeignStream(stream))

        def launch(
            source: str, name: str, blocks: int, threads: int, shared: int, parameters: bytes
        ) -> None:
            # CuPy passes an array of one element by value, whatever the element's size.
            argument = np.frombuffer(parameters, dtype=f"V{len(parameters)}")
            with self.selected(index):  # leaving CuPy's own scope could make a context on GPU 0
                kernel = self._kernel(source, name)
                if shared > _SHARED_BYTES_UNASKED:
                    kernel.max_dynamic_shared_size_bytes = shared
                kernel((blocks,), (threads,), (argument,), shared_mem=shared, stream=queue)

        return *self.properties(index), launch

    def launcher(self, index: int, stream: int) -> Launcher:
        return self._launcher(index, stream)


RUNTIMES: dict[str, Runtime] = {"native": NativeRuntime(), "cupy": CupyRuntime()}


@functools.cache
def obstacle(runtime: Runtime) -> str | None:
    try:
        runtime.check()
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
        if obstacle(RUNTIMES[name]) is None:
            return RUNTIMES[name]
    reasons = "; ".join(f"{name} launcher: {obstacle(RUNTIMES[name])}" for name in names)
    raise RuntimeError(f"no usable CUDA GPU ({reasons})")
