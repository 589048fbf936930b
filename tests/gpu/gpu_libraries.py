"""The four libraries whose GPU arrays gradvar takes, behind one interface, and calls to try."""

import numpy as np
import pytest

import gradvar
from gradvar import per_sample
from gradvar.reference import fwht as reference
from gradvar.reference import sketch as sketches

VALUES = np.random.default_rng(0).integers(-8, 9, (40, 3, 64)) / 4  # exact in every dtype

# The call, and its value for a NumPy array.
CALLS = {
    "norms": (gradvar.squared_norms, lambda x: np.square(x).sum(axis=(1, 2))),
    "variance": (lambda x: gradvar.moments(x).variance, lambda x: x.var(axis=0, ddof=1)),
    "materialize": (lambda x: per_sample.dense(x, x).materialize(), lambda x: x.mT @ x),
    "sum": (lambda x: per_sample.dense(x, x).sum(), lambda x: (x.mT @ x).sum(axis=0)),
    "sketch": (lambda x: gradvar.sketch(x, 4), lambda x: sketches.sketch(x, "[]", 4)),
    "fwht": (gradvar.fwht, reference.fwht),
    "layer norms": (
        lambda x: per_sample.dense(x, x).squared_norms(),
        lambda x: np.square(x.mT @ x).sum(axis=(1, 2)),
    ),
}

_DELAY_CYCLES = 10**9  # about half a second
_SPIN = """extern "C" __global__ void spin(long long cycles) {
  for (const long long start = clock64(); clock64() - start < cycles;) {}
}"""


class Torch:
    def __init__(self):
        self.module = torch = pytest.importorskip("torch")
        self.out_of_memory = torch.OutOfMemoryError

    def put(self, values, dtype="float32"):
        return self.module.tensor(values, dtype=getattr(self.module, dtype), device="cuda")

    def get(self, array):
        assert array.is_cuda
        return array.cpu().double().numpy()  # NumPy has no bfloat16

    def side_stream(self):
        return self.module.cuda.stream(self.module.cuda.Stream())

    def delay(self):
        self.module.cuda._sleep(_DELAY_CYCLES)

    def is_busy(self):
        return not self.module.cuda.current_stream().query()


class Cupy:
    out_of_memory = MemoryError

    def __init__(self):
        self.module = pytest.importorskip("cupy")

    def put(self, values, dtype="float32"):
        return self.module.asarray(values.astype(dtype))

    def get(self, array):
        assert isinstance(array, self.module.ndarray)
        return array.get()

    def side_stream(self):
        return self.module.cuda.Stream(non_blocking=True)

    def delay(self):
        self.module.RawKernel(_SPIN, "spin")((1,), (1,), (np.int64(_DELAY_CYCLES),))

    def is_busy(self):
        return not self.module.cuda.get_current_stream().done


class Jax:
    out_of_memory = MemoryError

    def __init__(self):
        self.module = pytest.importorskip("jax")
        self.device = self.module.devices("gpu")[0]

    def put(self, values, dtype="float32"):
        return self.module.device_put(values.astype(dtype), self.device)

    def get(self, array):
        assert array.devices() == {self.device}
        return np.asarray(array)


class Numba:
    out_of_memory = MemoryError

    def __init__(self):
        self.module = pytest.importorskip("numba.cuda")

    def put(self, values, dtype="float32"):
        return self.module.to_device(values.astype(dtype))

    def get(self, array):
        return array.copy_to_host()


def check(library, name, array, values=VALUES):
    call, expected = CALLS[name]
    np.testing.assert_allclose(library.get(call(array)), expected(values), rtol=1e-6)
