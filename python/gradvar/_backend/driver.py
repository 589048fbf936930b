"""GPUs, their memory and their contexts, through NVIDIA's driver. Both launchers share this.

The driver, unlike the CUDA runtime, makes a context only when asked to. So nothing here touches
a GPU that the work is not on.
"""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

# The numbers of cuda.h.
_OUT_OF_MEMORY, _STUB_LIBRARY, _NO_DEVICE = 2, 34, 100
_MULTIPROCESSORS, _MAJOR, _MINOR, _HAS_POOLS = 16, 75, 76, 115
_DEVICE_ORDINAL, _RELEASE_THRESHOLD = 9, 4

_KEPT_SHARE = 8  # the pool keeps up to an eighth of the card for later calls


class _PoolProperties(ctypes.Structure):
    _fields_ = (
        ("allocation_type", c_int),
        ("handle_types", c_int),
        ("location_type", c_int),
        ("device", c_int),
        ("rest", c_uint64 * 9),
    )


class _Memory:
    def __init__(self, driver: "Driver", index: int, pointer: int) -> None:
        self._driver, self._index, self._pointer = driver, index, pointer

    def __del__(self) -> None:
        # At exit, in a forked child or after a kernel's fault, there is nothing to give it back to.
        with contextlib.suppress(Exception):
            self._driver.free(self._index, self._pointer)


class Driver:
    """Streams are raw handles, 0 being the default stream."""

    def __init__(self, library: str = "libcuda.so.1") -> None:
        self._path = library
        self._context = functools.cache(self._retain_context)
        self._pool = functools.cache(self._make_pool)

    @functools.cached_property
    def _library(self) -> ctypes.CDLL:
        try:
            return ctypes.CDLL(self._path)
        except OSError:
            raise RuntimeError("no NVIDIA driver was found") from None

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._library, name)(*arguments):
            text = c_char_p()
            self._library.cuGetErrorString(status, byref(text))
            kind = MemoryError if status == _OUT_OF_MEMORY else RuntimeError
            raise kind(f"{name}: {(text.value or b'unknown error').decode()}")

    def _get(self, kind: Any, name: str, *arguments: Any) -> int:
        """For a function whose first argument takes its result."""
        result = kind()
        self._call(name, byref(result), *arguments)
        return result.value or 0

    @functools.cached_property
    def has_gpu(self) -> bool:
        """Even a broken one."""
        try:
            return self._library.cuInit(0) not in (_STUB_LIBRARY, _NO_DEVICE)
        except RuntimeError:
            return False

    def device_count(self) -> int:
        self._call("cuInit", 0)
        return self._get(c_int, "cuDeviceGetCount")

    def device_name(self, index: int) -> str:
        name = ctypes.create_string_buffer(256)
        self._call("cuDeviceGetName", name, len(name), index)
        return name.value.decode()

    def _attribute(self, attribute: int, index: int) -> int:
        return self._get(c_int, "cuDeviceGetAttribute", attribute, index)

    def properties(self, index: int) -> tuple[int, int]:
        """The multiprocessor count, and the compute capability times 10."""
        capability = 10 * self._attribute(_MAJOR, index) + self._attribute(_MINOR, index)
        return self._attribute(_MULTIPROCESSORS, index), capability

    def device_of(self, pointer: int) -> int:
        """Negative for memory that the driver does not know."""
        index = c_int(-1)
        places = (c_void_p * 1)(ctypes.addressof(index))
        wanted = (c_int * 1)(_DEVICE_ORDINAL)
        self._call("cuPointerGetAttributes", 1, wanted, places, c_uint64(pointer))
        return index.value

    def current_device(self) -> int:
        """This thread's, or else the first that the process uses, or else 0."""
        if self._get(c_void_p, "cuCtxGetCurrent"):
            return self._get(c_int, "cuCtxGetDevice")
        flags, is_active = c_uint(), c_int()
        for index in range(self._get(c_int, "cuDeviceGetCount")):
            self._call("cuDevicePrimaryCtxGetState", index, byref(flags), byref(is_active))
            if is_active:
                return index
        return 0

    def _retain_context(self, index: int) -> c_void_p:
        return c_void_p(self._get(c_void_p, "cuDevicePrimaryCtxRetain", index))

    @contextlib.contextmanager
    def selected(self, index: int) -> Iterator[None]:
        """Makes a GPU current for every library, and then puts back what was, even if none was."""
        previous = self._get(c_void_p, "cuCtxGetCurrent")
        if previous and self._get(c_int, "cuCtxGetDevice") == index:
            yield
            return
        self._call("cuCtxSetCurrent", self._context(index))
        try:
            yield
        finally:
            self._call("cuCtxSetCurrent", c_void_p(previous))

    def _make_pool(self, index: int) -> c_void_p | None:
        """One of its own, since the default pool gives all back at each wait."""
        if not self._attribute(_HAS_POOLS, index):
            return None
        pool = c_void_p(
            self._get(c_void_p, "cuMemPoolCreate", byref(_PoolProperties(1, 0, 1, index)))
        )
        kept = c_uint64(self._get(c_size_t, "cuDeviceTotalMem_v2", index) // _KEPT_SHARE)
        self._call("cuMemPoolSetAttribute", pool, _RELEASE_THRESHOLD, byref(kept))
        return pool

    def allocate(self, index: int, size: int) -> tuple[int, object]:
        """A pointer for work on the default stream, and the object that frees it."""
        try:
            with self.selected(index):
                if pool := self._pool(index):
                    pointer = self._get(
                        c_uint64, "cuMemAllocFromPoolAsync", c_size_t(size), pool, None
                    )
                else:
                    pointer = self._get(c_uint64, "cuMemAlloc_v2", c_size_t(size))
        except MemoryError:
            raise MemoryError(f"cuda:{index} has no room for {size} more bytes") from None
        return pointer, _Memory(self, index, pointer)

    def free(self, index: int, pointer: int) -> None:
        """After the work that is on the default stream."""
        with self.selected(index):
            if self._pool(index):
                self._call("cuMemFreeAsync", c_uint64(pointer), None)
            else:
                self._call("cuStreamSynchronize", None)
                self._call("cuMemFree_v2", c_uint64(pointer))

    def copy(
        self, index: int, stream: int, to: int, source: int, size: int, peer: int | None = None
    ) -> None:
        """From or to the host, or from the GPU `peer`. It waits for the stream."""
        target, origin, rest = c_uint64(to), c_uint64(source), (c_size_t(size), c_void_p(stream))
        with self.selected(index):
            if size and peer is not None:
                own, other = self._context(index), self._context(peer)
                self._call("cuMemcpyPeerAsync", target, own, origin, other, *rest)
            elif size:
                self._call("cuMemcpyAsync", target, origin, *rest)
            self._call("cuStreamSynchronize", c_void_p(stream))
