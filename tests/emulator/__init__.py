"""A GPU runtime whose kernels are the installed CUDA sources, run on the host."""

import contextlib
import ctypes
import fcntl
import functools
import hashlib
import mmap
import subprocess
from pathlib import Path

from gradvar._backend.runtimes import KERNEL_DIRECTORY, Runtime

_DRIVER = Path(__file__).with_name("emulator.cpp")
# UBSan is what sees an index past a shared array, or a misaligned 16-byte access.
_FLAGS = [
    *("-std=c++17", "-O2", "-shared", "-fPIC", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE"),
    *("-fno-gnu-unique", "-Wl,-Bsymbolic", "-Wall", "-Werror", "-Wno-unknown-pragmas"),
    *("-Wno-unused-function", "-fsanitize=alignment,bounds-strict,shift,signed-integer-overflow"),
    *("-fno-sanitize-recover=all", "-ffp-contract=off"),
    "-fno-ipa-ra",  # other fibers run inside a call, and use every register
]
_libc = ctypes.CDLL(None)


class Emulator(Runtime):
    name = "emulator"
    multiprocessors = 2  # few, so that small inputs go round the kernels' grid-stride loops
    architecture = 90

    def __init__(self, cache, kernels=KERNEL_DIRECTORY):
        self._cache, self._kernels = Path(cache), Path(kernels)
        self._library = functools.cache(self._compile)
        self.launched = []

    def _compile(self, source):
        headers = ["g++", "-E", "-P", f"-I{self._kernels}", f'-DKERNEL_SOURCE="{source}"', _DRIVER]
        text = subprocess.run(headers, check=True, capture_output=True).stdout
        library = self._cache / f"{hashlib.sha256(text + repr(_FLAGS).encode()).hexdigest()}.so"
        with library.with_suffix(".lock").open("w") as lock:  # pytest's workers share the cache
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not library.exists():
                subprocess.run(["g++", *_FLAGS, *headers[3:], "-o", library], check=True)
        loaded = ctypes.CDLL(str(library))
        loaded.async_copies.restype = loaded.funnel_shifts.restype = ctypes.c_long
        entry = loaded.emulate
        entry.argtypes = [ctypes.c_char_p, *[ctypes.c_uint] * 3, ctypes.c_char_p, ctypes.c_size_t]
        entry.restype = ctypes.c_char_p
        return loaded

    def executed(self, instruction):
        """How many "async_copies" or "funnel_shifts" the products have taken so far."""
        sources = "primitives/product/cuda.cuh", "ops/per_sample/cuda.cuh"
        return [getattr(self._library(source), instruction)() for source in sources]

    def launch(self, source, kernel, blocks, threads, shared, parameters):
        self.launched.append(kernel)
        entry = self._library(source).emulate
        if error := entry(kernel.encode(), blocks, threads, shared, parameters, len(parameters)):
            raise RuntimeError(f"{kernel}: {error.decode()}")

    def launcher(self, index, stream):
        return self.multiprocessors, self.architecture, self.launch

    def device_count(self):
        return 1

    def device_name(self, index):
        return "host emulator"

    def device_of(self, pointer):
        return 0

    def current_device(self):
        return 0

    def selected(self, index):
        return contextlib.nullcontext()

    def allocate(self, index, size):
        """Memory that starts as NaN and ends at an unmapped page."""
        size = -(-size // 16) * 16
        mapped = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        memory = mmap.mmap(-1, mapped + mmap.PAGESIZE)
        end = ctypes.addressof(ctypes.c_char.from_buffer(memory)) + mapped
        assert _libc.mprotect(ctypes.c_void_p(end), mmap.PAGESIZE, 0) == 0
        ctypes.memset(end - size, 0xFF, size)
        return end - size, memory

    def copy(self, index, stream, to, source, size, peer=None):
        ctypes.memmove(to, source, size)
