"""Two GPUs, made of the emulator and of stand-ins for the driver and for CuPy."""

import ctypes
import functools
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from gradvar._backend import devices, library_gpus, runtimes

_COUNTS = ["plain_allocations", "live", "host_copies", "peer_copies"]


class DriverState(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int) for name in ("start_status", "has_pools")),
        ("active", ctypes.c_int * 2),
        *((name, ctypes.c_int) for name in _COUNTS),
        ("kept_bytes", ctypes.c_uint64),
        ("wait_count", ctypes.c_int),
        ("streams", ctypes.c_size_t * 4096),
    )

    @property
    def waits(self):
        return self.streams[: self.wait_count]


@pytest.fixture(scope="session")
def built_driver(tmp_path_factory):
    nvcc = shutil.which("nvcc") or pytest.skip("cuda.h comes with nvcc")
    library = tmp_path_factory.mktemp("driver") / "driver.so"
    flags = ["--shared", "--cudart=none", "-Xcompiler=-fPIC,-fno-gnu-unique,-Wall,-Werror"]
    source = Path(__file__).with_name("driver_stand_in.cpp")
    subprocess.run([nvcc, *flags, source, "-o", library], check=True)
    return library


def like(real, **members):
    assert set(members) <= set(dir(real))
    return SimpleNamespace(**members)


class CupyArray:
    def __init__(self, runtime, index, shape, dtype):
        self.shape, self.dtype, self.device = shape, np.dtype(dtype), SimpleNamespace(id=index)
        size = max(1, int(np.prod(shape)) * self.dtype.itemsize)
        pointer, memory = runtime.allocate(index, size)
        buffer = (ctypes.c_char * size).from_address(pointer)
        buffer.memory = memory  # which then lives as long as the values do
        self.values = np.ndarray(shape, dtype, buffer)
        self.data, self.strides = SimpleNamespace(ptr=pointer), self.values.strides


class NoLauncher(runtimes.NativeRuntime):
    def check(self):
        raise RuntimeError("it was not built")


@pytest.fixture
def card(built_driver, emulator, tmp_path, monkeypatch):
    """`stream` is CuPy's current one, and `array` makes one of its arrays. Each launch adds its
    stream to `launches` and the current GPU to `gpus`, and raises `fault` if there is one."""
    real = pytest.importorskip("cupy")
    path = shutil.copy(built_driver, tmp_path)  # a copy has a state of its own
    runtime, library = runtimes.CupyRuntime(path), ctypes.CDLL(path)
    library.state.restype = ctypes.POINTER(DriverState)

    def current():
        index = ctypes.c_int()
        return None if library.cuCtxGetDevice(ctypes.byref(index)) else index.value

    def array(values, index=0):
        result = CupyArray(runtime, index, values.shape, values.dtype)
        result.values[...] = values
        return result

    card = SimpleNamespace(stream=0, launches=[], gpus=[], fault=None, array=array, current=current)
    card.driver, card.runtime = library.state().contents, runtime

    class Kernel:
        __slots__ = "max_dynamic_shared_size_bytes", "names"
        assert hasattr(real.RawKernel, __slots__[0])

        def __init__(self, *names):
            self.names, self.max_dynamic_shared_size_bytes = names, 48 << 10

        def __call__(self, grid, block, arguments, *, shared_mem, stream):
            (argument,) = arguments
            assert argument.size == 1
            assert shared_mem <= self.max_dynamic_shared_size_bytes
            card.launches.append(stream.ptr)
            card.gpus.append(current())
            if card.fault:
                raise card.fault
            emulator.launch(*self.names, *grid, *block, shared_mem, argument.tobytes())

    def raw_module(*, code, options):
        source = code.split('"')[1]
        return SimpleNamespace(get_function=functools.partial(Kernel, source))

    cuda = like(
        real.cuda,
        runtime=like(real.cuda.runtime, getDeviceCount=lambda: 2),
        get_current_stream=lambda index: SimpleNamespace(ptr=card.stream),
        Stream=SimpleNamespace(from_external=real.cuda.Stream.from_external),
    )
    runtime._cupy = like(
        real,
        cuda=cuda,
        RawModule=raw_module,
        ndarray=CupyArray,
        empty=lambda shape, dtype: CupyArray(runtime, current(), shape, dtype),
    )
    monkeypatch.setitem(sys.modules, "cupy", runtime._cupy)
    monkeypatch.setattr(runtimes, "RUNTIMES", {"native": NoLauncher(path), "cupy": runtime})
    monkeypatch.delenv("GRADVAR_LAUNCHER", raising=False)
    devices._tried.cache_clear()
    yield card
    devices._tried.cache_clear()
    library_gpus.library_gpu.cache_clear()
