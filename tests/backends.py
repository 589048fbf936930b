"""The back ends that the `backend` fixture goes through, and getting arrays to them and back."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
import pytest
from numpy.lib.array_utils import byte_bounds

from gradvar._backend import _native
from gradvar._backend.devices import named_device

CPUS = _native.supported_isas()  # the best first
GPUS = [pytest.param(name, marks=pytest.mark.gpu) for name in ("native", "cupy")]
BACKENDS = [*CPUS, "emulator", *GPUS]

FLOATS = [np.float32, np.float64, np.float16, ml_dtypes.bfloat16]


def only(backends):
    return pytest.mark.parametrize("backend", backends, indirect=True)


class DeviceArray:
    """A copy of a NumPy view on the GPU, with its strides. Results for it come back as NumPy."""

    def __init__(self, array):
        low, high = byte_bounds(array)
        span = np.ctypeslib.as_array((np.ctypeslib.ctypes.c_uint8 * (high - low)).from_address(low))
        self.memory = named_device("cuda").upload(span)
        self.dtype, self.shape = array.dtype, array.shape
        self.__cuda_array_interface__ = {
            "version": 3,
            "data": (self.memory.pointer + array.ctypes.data - low, False),
            "shape": array.shape,
            "strides": array.strides,
            "typestr": array.dtype.name,
        }


@dataclass
class Backend:
    name: str
    device: str

    @property
    def label(self):
        return f"{self.device}:{self.name}"

    def put(self, array):
        return array if self.device == "cpu" else DeviceArray(np.asarray(array))
