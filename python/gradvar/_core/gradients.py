"""One parameter's gradient for each sample."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradvar._backend import (
    Array,
    Device,
    Result,
    Tensor,
    Term,
    _native,
    floats,
    order_streams,
    require_same_place,
    to_host,
)
from gradvar._core.choice import chosen_samples, copy_of_rows, with_samples

# The kinds of gradvar.h.
ARRAY, DENSE, CONV, EMBEDDING, BIAS, SCALE = range(6)


class PerSampleGradients:
    """Made by the functions of `gradvar.per_sample`. Add two for a parameter that is used twice.

    `shape` is (N, *parameter shape), and `len()` is N.
    """

    __array_ufunc__ = None  # so that NumPy's operators refuse it instead of boxing it
    __iter__ = None  # or `[]` would make it a sequence
    _parameter: Any = None  # which of a model's it belongs to, if that is known

    def __init__(
        self, terms: Sequence[Term], shape: tuple[int, ...], source: Array, dtype: str
    ) -> None:
        self._terms = tuple(terms)
        self._source = source  # decides the device and the results' library
        self._dtype = dtype
        self.shape = shape

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> "PerSampleGradients":
        """The samples that a slice, a mask or indices choose, still as factors.

        A slice of samples that are not ragged copies nothing. Otherwise their rows are copied.
        """
        chosen = chosen_samples(index, len(self))
        terms = [with_samples(self._device(), term, chosen) for term in self._terms]
        source = self._source._replace(tensor=terms[0].grad_outputs)
        shape = len(chosen), *self.shape[1:]
        return PerSampleGradients(terms, shape, source, self._dtype)._of(self._parameter)

    def __repr__(self) -> str:
        return (
            f"PerSampleGradients(shape={self.shape}, dtype={self._dtype}, uses={len(self._terms)})"
        )

    def __add__(self, other: "PerSampleGradients") -> "PerSampleGradients":
        if not isinstance(other, PerSampleGradients):
            return NotImplemented
        if other.shape != self.shape:
            raise ValueError(
                f"per-sample gradients of shapes {self.shape} and {other.shape} cannot be added; "
                "two uses of a parameter have the same samples and the same shape"
            )
        require_same_place(self._source, other._source, "the two gradients")
        dtype = max(self._dtype, other._dtype)
        total = PerSampleGradients(self._terms + other._terms, self.shape, self._source, dtype)
        return total._of(self._parameter)

    def materialize(self) -> Any:
        """All the gradients, (N, *parameter shape): float64 if a factor is, else float32."""
        device, result = self._result(self.shape, self._dtype)
        _native.materialize(device, self._terms, result.tensor)
        return result.finish()

    def squared_norms(self) -> Any:
        """Each sample's squared norm, (N,), in float64."""
        device, result = self._result(self.shape[:1], "float64")
        _native.squared_norms(device, self._terms, False, result.tensor)
        return result.finish()

    def sum(self, weights: Any = None) -> Any:
        """The sum over n of weights[n] times gradient n, in the dtype of `materialize`."""
        return self._sum(None if weights is None else self._dense_weights(weights)).finish()

    def _sum(self, weights: Tensor | None) -> Result:
        device, result = self._result(self.shape[1:], self._dtype)
        _native.weighted_sum(device, self._terms, weights, result.tensor)
        return result

    def _of(self, parameter: Any) -> "PerSampleGradients":
        self._parameter = parameter
        return self

    def _device(self) -> Device:
        return self._source.device

    def _result(self, shape: tuple[int, ...], dtype: str) -> tuple[Device, Result]:
        device = self._device()
        return device, Result(self._source.library, device, shape, dtype)

    def _dense_weights(self, weights: Any) -> Tensor:
        array = floats(weights, "weights")
        if array.tensor.shape != self.shape[:1]:
            raise ValueError(
                f"weights must have shape {self.shape[:1]}, one each, not {array.tensor.shape}"
            )
        return self._dense(array, "float64")

    def _dense(self, array: Array, dtype: str) -> Tensor:
        """Row-major, on the gradients' device. It is copied only if it has to be."""
        device, tensor = self._device(), array.tensor
        if tensor.gpu != device.index:
            return device.upload(to_host(array).astype(dtype, order="C"))
        order_streams(self._source, array)
        item, shape = np.dtype(dtype).itemsize, tensor.shape
        strides = tuple(item * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        if (tensor.dtype, tensor.strides, tensor.pointer % item) == (dtype, strides, 0):
            return tensor
        dense = device.empty(shape, dtype)
        if 0 not in shape:
            layout = (1, *shape), (0, *tensor.strides), item, 1, tensor.dtype, tensor.gpu
            one_sample = Tensor(tensor.pointer, *layout, tensor)
            _native.materialize(device, [Term(ARRAY, None, one_sample)], dense)
        return dense

    def _with_scale(self, scale: Tensor) -> "PerSampleGradients":
        """Times a dense array with an entry for each of the parameter's."""
        terms = [term.with_scale(scale) for term in self._terms]
        return PerSampleGradients(terms, self.shape, self._source, max(self._dtype, scale.dtype))

    def _with_copies(self, is_wanted: Callable[[Tensor], bool]) -> "PerSampleGradients":
        """Of some of its factors."""
        terms: list[Term] = []
        for term in self._terms:
            pair: list[Any] = [term.inputs, term.grad_outputs]
            for side, factor in enumerate(pair):
                if factor is not None and is_wanted(factor):
                    pair[side] = copy_of_rows(self._device(), factor, np.arange(factor.shape[0]))
                    term = term.with_rows(pair[0], pair[1], term.sample_ids, len(self))
            terms.append(term)
        return PerSampleGradients(terms, self.shape, self._source, self._dtype)

    def _reshaped(self, shape: tuple[int, ...]) -> "PerSampleGradients":
        return PerSampleGradients(self._terms, shape, self._source, self._dtype)

    def _repeated(self, count: int) -> "PerSampleGradients":
        """The one sample of an array, `count` times and without a copy."""
        one = self._source.tensor
        layout = (count, *one.shape[1:]), (0, *one.strides[1:]), 0, 1, one.dtype, one.gpu
        terms = [Term(ARRAY, None, Tensor(one.pointer, *layout, one))]
        return PerSampleGradients(terms, layout[0], self._source, self._dtype)

    def _scaled(self, factor: float, allow_tf32: bool = False) -> "PerSampleGradients":
        terms = [term.scaled(factor, allow_tf32) for term in self._terms]
        return PerSampleGradients(terms, self.shape, self._source, self._dtype)


def from_array(value: Any, name: str) -> PerSampleGradients:
    """Gradients that are in memory already, as an array (N, ...)."""
    array = floats(value, name)
    tensor = array.tensor
    if not tensor.shape:
        raise ValueError(f"{name} is a single number; it needs an axis of samples, (N, ...)")
    dtype = "float64" if tensor.dtype == "float64" else "float32"
    return PerSampleGradients([Term(ARRAY, None, tensor)], tensor.shape, array, dtype)
