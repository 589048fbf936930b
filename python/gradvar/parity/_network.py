"""The networks whose gradients the parity functions study."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradvar._backend import Device, describe, to_host
from gradvar._core import one_of, whole_number

ACTIVATIONS = ("relu", "tanh", "sigmoid", "gelu")  # in the order of gradvar.h

MAX_LAYERS = 128
MAX_WIDTH = 2**20
MAX_RANDOM_WEIGHTS = 2**30


class MLP:
    """A fully connected network with one output.

    `weights[l]` has shape (out, in) and `biases[l]` shape (out,); the last layer has out = 1.
    `activation` follows every layer but the last: "relu", "tanh", "sigmoid" or "gelu" (the exact
    one, z times the normal distribution function).

    Arrays of any library are kept as they are, so later changes to them count. Arithmetic is in
    float64 if any of them is float64 or holds integers, and otherwise in float32.
    """

    def __init__(
        self, weights: Iterable[Any], biases: Iterable[Any], activation: str = "relu"
    ) -> None:
        self.weights = _as_arrays(weights, "weights")
        self.biases = _as_arrays(biases, "biases")
        self.activation = activation
        snapshot(self)

    @classmethod
    def random(
        cls,
        widths: Iterable[int],
        seed: int = 0,
        *,
        activation: str = "relu",
        dtype: Any = "float32",
    ) -> "MLP":
        """N(0, 1 / fan_in) weights and zero biases, for `widths` such as [d, 10 * d, 1].

        A seed gives the same float32 values in either dtype.
        """
        if not isinstance(widths, Iterable):
            raise TypeError(f"widths must be a list such as [10, 100, 1], not {widths!r}")
        sizes = [whole_number(width, f"widths[{i}]", 1) for i, width in enumerate(widths)]
        check_random_widths(sizes)
        if np.dtype(dtype) not in (np.float32, np.float64):
            raise ValueError(f"dtype must be float32 or float64, not {dtype!r}")
        generator = np.random.default_rng(whole_number(seed, "seed", 0))
        weights = []
        for inputs, outputs in pairwise(sizes):
            matrix = generator.standard_normal((outputs, inputs), dtype=np.float32)
            matrix /= np.float32(math.sqrt(inputs))
            weights.append(matrix.astype(dtype, copy=False))
        return cls(weights, [np.zeros(outputs, dtype) for outputs in sizes[1:]], activation)

    def __repr__(self) -> str:
        widths = [self.weights[0].shape[1], *(matrix.shape[0] for matrix in self.weights)]
        return f"MLP(widths={widths}, activation={self.activation!r})"


@dataclass(frozen=True)
class Snapshot:
    """An MLP's checked values on the host, in the dtype of its arithmetic."""

    weights: list[NDArray[Any]]
    biases: list[NDArray[Any]]
    activation: str

    @property
    def widths(self) -> list[int]:
        return [self.weights[0].shape[1], *(len(matrix) for matrix in self.weights)]


def _as_arrays(layers: Iterable[Any], name: str) -> list[Any]:
    if not isinstance(layers, Iterable) or isinstance(layers, str):
        raise TypeError(f"{name} must be a list with one array per layer, not {layers!r}")
    return [
        layer if hasattr(layer, "dtype") else to_host(describe(layer, f"{name}[{i}]"))
        for i, layer in enumerate(layers)
    ]


def _check_widths(widths: Sequence[int]) -> None:
    if not 2 <= len(widths) <= MAX_LAYERS + 1:
        raise ValueError(f"widths must describe 1 to {MAX_LAYERS} layers, not {len(widths) - 1}")
    if widths[-1] != 1:
        raise ValueError(f"the last layer must have one output, not {widths[-1]}")
    if max(widths) > MAX_WIDTH:
        raise ValueError(f"a width of {max(widths)} is past the limit of {MAX_WIDTH}")


def check_random_widths(widths: Sequence[int]) -> None:
    count = sum(inputs * outputs for inputs, outputs in pairwise(widths))
    if count > MAX_RANDOM_WEIGHTS:
        raise ValueError(
            f"a random network of widths {list(widths)} has {count} weights, past the limit of "
            f"{MAX_RANDOM_WEIGHTS}; use a narrower one"
        )
    _check_widths(widths)


def snapshot(net: MLP) -> tuple[Snapshot, Device]:
    """The network as it is now, checked, and the device that it lives on."""
    one_of(net.activation, "activation", ACTIVATIONS)
    layers = len(net.weights)
    if layers == 0 or len(net.biases) != layers:
        raise ValueError(
            f"weights has {layers} layers and biases {len(net.biases)}; "
            "give one of each per layer, and at least one layer"
        )
    names = [f"{kind}[{i}]" for kind in ("weights", "biases") for i in range(layers)]
    inputs = [*map(describe, [*net.weights, *net.biases], names)]
    shapes = [array.tensor.shape for array in inputs]
    for i, shape in enumerate(shapes[:layers]):
        if len(shape) != 2 or 0 in shape:
            raise ValueError(f"weights[{i}] must be a matrix (out, in), not of shape {shape}")
        if i and shape[1] != shapes[i - 1][0]:
            raise ValueError(
                f"weights[{i}] has shape {shape}, but weights[{i - 1}] gives it "
                f"{shapes[i - 1][0]} inputs; each is (out, in)"
            )
        if shapes[layers + i] != shape[:1]:
            raise ValueError(f"biases[{i}] must have shape {shape[:1]}, not {shapes[layers + i]}")
    _check_widths([shapes[0][1], *(shape[0] for shape in shapes[:layers])])

    single = all(array.tensor.dtype in ("float16", "bfloat16", "float32") for array in inputs)
    dtype = np.float32 if single else np.float64
    values = [np.asarray(to_host(array), dtype) for array in inputs]
    for name, array in zip(names, values, strict=True):
        if not np.isfinite(array).all():
            raise ValueError(f"{name} holds NaN or infinity; every parameter must be finite")
    return Snapshot(values[:layers], values[layers:], net.activation), inputs[0].device
