"""A network with a loss and an encoding, and its kernels on a device."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from gradvar._backend import Cpu, Device, Result, _native, require_room
from gradvar._core import ARRAY, Progress, part_of
from gradvar.parity._network import ACTIVATIONS, Snapshot

# In the order of gradvar.h.
LOSSES = ("hinge", "square", "logistic")
ENCODINGS = ("binary", "sign")

# Base-2 logarithms of work.
# The CPU polls for Ctrl-C within a shard. A GPU cannot, so its shards last a fraction of a second
# even on a small card; float64 runs up to 64 times slower on those.
_CPU_SHARD_WORK = 37
_GPU_SHARD_WORK = {4: 36, 8: 32}

# A spectrum holds rows of 2^d values: at least this many, or as many as fit in these bytes.
_LEAST_HELD_ROWS = 8
_HELD_BYTES = 2**28
_BATCH_VALUES = {"cpu": 2**20, "cuda": 2**22}  # transformed at once; they should stay in cache

MOST_FREE_BITS = 8

Loss = str | Callable[[Any, Any], Any]


class Subcubes(NamedTuple):
    """Weighted points for several sums, as gradvar_subcubes in gradvar.h."""

    points: NDArray[np.uint64]  # (sums, a power of two, words)
    free: NDArray[np.intp]  # (sums, bits)
    coefficients: NDArray[np.float64]  # (sums, points, corners)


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

    @property
    def parameters(self) -> int:
        return self.module_parameters or sum((a + 1) * b for a, b in pairwise(self.widths))

    @property
    def work_per_gradient_point(self) -> int:
        return 3 * self.parameters + 4096

    @property
    def work_per_spectrum_point(self) -> int:
        if self.module_parameters:
            passes = math.ceil(self.parameters / self.most_held_rows(8))
            return 64 * self.parameters + passes * self.work_per_swept_point
        later = 0 if self.one_relu_layer else self.parameters - (self.d + 1) * self.widths[1]
        return 64 * max(self.widths[1] + later, 64)

    def most_held_rows(self, itemsize: int) -> int:
        return max(_LEAST_HELD_ROWS, _HELD_BYTES // itemsize >> self.d)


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
    """What the parity functions need of a network. `Kernels` says what each method does."""

    shape: Shape
    device: Device
    backend: str
    epsilon: float  # of the network's arithmetic
    shards: int  # how many an exact run is cut into

    def sweep(self, shard: int, shards: int, report: Progress | None) -> NDArray[np.float64]: ...

    def summands(
        self, points: NDArray[np.uint64], report: Progress | None
    ) -> NDArray[np.float64]: ...

    def gradient(self, chunks: Iterable[Subcubes], labelled: bool) -> NDArray[np.float64]: ...

    def by_parameter(self, gradient: NDArray[np.float64]) -> list[NDArray[np.float64]]: ...

    def spectrum(self, centred: bool, library: str, report: Progress) -> Any: ...

    def widened(self) -> "Evaluator | None": ...


class Kernels:
    """A problem whose parameters are on the device."""

    def __init__(self, problem: Problem, device: Device) -> None:
        self._problem, self.device = problem, device
        self._dtype = problem.net.weights[0].dtype
        self.shape, self.backend = problem.shape, device.backend
        self.epsilon = float(np.finfo(self._dtype).eps)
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

    def sweep(self, shard: int, shards: int, report: Progress | None) -> NDArray[np.float64]:
        """This shard's part of (variance, bound)."""
        result = self.device.empty((2,), "float64")
        _native.parity_variance(self.device, self._native, shard, shards, result, report)
        return self._finite(result)

    def summands(self, points: NDArray[np.uint64], report: Progress | None) -> NDArray[np.float64]:
        """(b^2 |g|^2, |g|^2) for each row of packed bits."""
        result = self.device.empty((len(points), 2), "float64")
        _native.parity_summands(
            self.device, self._native, self.device.upload(points), result, report
        )
        return self._finite(result)

    def gradient(self, chunks: Iterable[Subcubes], labelled: bool) -> NDArray[np.float64]:
        """A row for each sum: of g times l'(p, coefficient) if `labelled`, else b coefficient."""
        upload, totals = self.device.upload, None
        for points, free, coefficients in chunks:
            totals = totals or upload(np.zeros((len(points), self.shape.parameters)))
            given = upload(points), free.ravel().tolist(), upload(coefficients)
            _native.parity_gradient(self.device, self._native, *given, labelled, totals)
        assert totals
        return self._finite(totals)

    def by_parameter(self, gradient: NDArray[np.float64]) -> list[NDArray[np.float64]]:
        parts = []
        for inputs, units in pairwise(self.shape.widths):
            layer, gradient = np.split(gradient, [units * (inputs + 1)])
            matrix = layer.reshape(units, inputs + 1)
            parts += [matrix[:, :-1].copy(), matrix[:, -1].copy()]
        return parts

    def spectrum(self, centred: bool, library: str, report: Progress) -> Any:
        """|E_x parity_v(x) b g|^2 for every v. Leaving the origin out centres it."""
        shape, device, itemsize = self.shape, self.device, self._dtype.itemsize
        on_cpu = isinstance(device, Cpu)
        useful = max([shape.widths[1], *(a + b + 1 for a, b in pairwise(shape.widths[1:]))])
        held = 1 if shape.one_relu_layer else min(useful, shape.most_held_rows(itemsize))
        batch = max(1, min(shape.parameters, _BATCH_VALUES["cpu" if on_cpu else "cuda"] >> shape.d))
        if on_cpu or library == "numpy":
            per_point = 8 + (itemsize * (held + batch) if on_cpu else 0)
            require_room(per_point << shape.d, f"the spectrum at d={shape.d}")
        result = Result(library, device, (1 << shape.d,), "float64")
        factors = device.empty((held, 1 << shape.d), self._dtype.name)
        work = shape.work_per_spectrum_point << shape.d
        shards = 1 if on_cpu else max(1, work >> _GPU_SHARD_WORK[itemsize])
        for shard in range(shards):
            step = part_of(report, shard / shards, 1 / shards)
            _native.parity_spectrum(
                device, self._native, centred, factors, batch, shard, shards, result.tensor, step
            )
            if not isinstance(device, Cpu):
                device.wait()
                step(1)
        # Any entry that is not finite spoils one of these sums, which are quick to fetch.
        width = 1 << min(shape.d, 12)
        entries = _native.Term(ARRAY, None, result.tensor.part(0, ((1 << shape.d) // width, width)))
        sums = device.empty((width,), "float64")
        _native.weighted_sum(device, [entries], None, sums)
        self._finite(sums)
        return result.finish()

    def widened(self) -> "Kernels | None":
        """The same network in float64, unless it is in that already."""
        if self._dtype == np.float64:
            return None
        net = self._problem.net
        weights, biases = ([x.astype(np.float64) for x in xs] for xs in (net.weights, net.biases))
        wide = Snapshot(weights, biases, net.activation)
        return Kernels(replace(self._problem, net=wide), self.device)

    def _finite(self, result: _native.Tensor) -> NDArray[Any]:
        values = self.device.download(result)
        if not np.isfinite(values).all():
            wider = "use float64 weights or " if self._dtype == np.float32 else ""
            raise OverflowError(f"net's gradient overflows {self._dtype}; {wider}scale it down")
        return values
