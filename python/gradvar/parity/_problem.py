"""A network with a loss and an encoding, and its kernels on a device."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from gradvar import _native
from gradvar._backend.devices import Cpu, Device
from gradvar._progress import Report
from gradvar.parity._network import ACTIVATIONS, Snapshot

# In the order of gradvar.h.
LOSSES = ("hinge", "square", "logistic")
ENCODINGS = ("binary", "sign")

# Base-2 logarithms of work.
# The CPU polls for Ctrl-C within a shard. A GPU cannot, so its shards last a fraction of a second
# even on a small card; float64 runs up to 64 times slower on those.
_CPU_SHARD_WORK = 37
_GPU_SHARD_WORK = {4: 36, 8: 32}


@dataclass(frozen=True)
class Shape:
    """What decides a problem's cost; known before any weight is drawn or copied."""

    widths: tuple[int, ...]
    activation: str
    loss: str
    module_parameters: int = 0  # of a PyTorch module that the native kernels cannot take

    @property
    def d(self) -> int:
        return self.widths[0]

    @property
    def one_relu_layer(self) -> bool:
        return len(self.widths) == 3 and self.activation == "relu"

    @property
    def has_closed_form(self) -> bool:
        """Whether the CPU needs no sweep: the loss's slope has one size at every point."""
        return self.one_relu_layer and self.loss != "hinge"

    @property
    def work_per_swept_point(self) -> int:
        """In units of one fused unit evaluation, or about one multiply-add of a deeper network."""
        if self.module_parameters:
            return 16 * self.module_parameters + 2**17
        if self.one_relu_layer:
            return max(self.widths[1], 64)
        inner = sum(a * b for a, b in pairwise(self.widths[1:]))
        return max(2 * inner + 32 * sum(self.widths[1:]), 256)

    @property
    def work_per_listed_point(self) -> int:
        return self.d * (self.widths[1] + 32) + self.work_per_swept_point


def cpu_shard_count(log2_work: float) -> int:
    """Into how many shards a CPU cuts this much work: a power of two."""
    return 1 << max(0, math.ceil(log2_work) - _CPU_SHARD_WORK)


@dataclass(frozen=True)
class Problem:
    net: Snapshot
    loss: str
    encoding: str

    @property
    def shape(self) -> Shape:
        return Shape(tuple(self.net.widths), self.net.activation, self.loss)


class Evaluator(Protocol):
    """What the exact and the sampled method need of a network."""

    shape: Shape
    backend: str
    shards: int  # how many an exact run is cut into

    def sweep(self, shard: int, shards: int, report: Report | None) -> NDArray[np.float64]: ...

    def terms(self, points: NDArray[np.uint64], report: Report | None) -> NDArray[np.float64]: ...


class Kernels:
    """A problem whose parameters are on the device."""

    def __init__(self, problem: Problem, device: Device) -> None:
        self.device = device
        self._dtype = problem.net.weights[0].dtype
        self.shape, self.backend = problem.shape, device.backend
        on_cpu = isinstance(device, Cpu)
        shard_work = _CPU_SHARD_WORK if on_cpu else _GPU_SHARD_WORK[self._dtype.itemsize]
        excess = self.shape.d + math.ceil(math.log2(self.shape.work_per_swept_point)) - shard_work
        self.shards = (
            1 if on_cpu and self.shape.has_closed_form else 1 << min(self.shape.d, max(0, excess))
        )
        self._native = _native.ParityProblem(
            [device.upload(matrix) for matrix in problem.net.weights],
            [device.upload(vector) for vector in problem.net.biases],
            ACTIVATIONS.index(problem.net.activation),
            LOSSES.index(problem.loss),
            ENCODINGS.index(problem.encoding),
        )

    def sweep(self, shard: int, shards: int, report: Report | None) -> NDArray[np.float64]:
        """This shard's part of (variance, bound)."""
        result = self.device.empty((2,), "float64")
        _native.parity_variance(self.device, self._native, shard, shards, result, report)
        return self._finite(result)

    def terms(self, points: NDArray[np.uint64], report: Report | None) -> NDArray[np.float64]:
        """(b^2 |g|^2, |g|^2) for each row of packed bits."""
        result = self.device.empty((len(points), 2), "float64")
        _native.parity_terms(self.device, self._native, self.device.upload(points), result, report)
        return self._finite(result)

    def _finite(self, result: _native.Tensor) -> NDArray[Any]:
        values = self.device.download(result)
        if not np.isfinite(values).all():
            wider = "use float64 weights or " if self._dtype == np.float32 else ""
            raise OverflowError(f"net's gradient overflows {self._dtype}; {wider}scale it down")
        return values
