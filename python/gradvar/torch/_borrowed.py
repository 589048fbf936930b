"""Factors that lie in memory which the user may write to, such as a batch's."""

import bisect
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from torch import Tensor, nn, strided

from gradvar._backend import _native
from gradvar.per_sample import PerSampleGradients
from gradvar.torch._compat import tensors

_MOST_DEPTH = 6  # of containers and attributes


def _spans(value: Any, seen: set[int], depth: int = 0) -> Iterator[tuple[int, int]]:
    """The addresses of all the arrays that it holds."""
    if isinstance(value, Tensor):
        if value.layout is strided and tensors.has_memory(value):
            storage = value.untyped_storage()
            yield (start := storage.data_ptr()), start + storage.nbytes()
    elif isinstance(value, np.ndarray):
        yield byte_bounds(value)
    elif id(value) not in seen and depth < _MOST_DEPTH and not callable(value):
        seen.add(id(value))
        if not isinstance(value, Mapping | list | tuple):
            value = getattr(value, "__dict__", ())
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _spans(each, seen, depth + 1)


def with_own_memory(
    gradients: Mapping[str, PerSampleGradients], model: nn.Module, given: Any
) -> dict[str, PerSampleGradients]:
    """With copies of the factors that lie in the model's tensors, or in those that were `given`."""
    spans = sorted(_spans([given, tensors.held_by(model)], set()))
    starts = [start for start, _ in spans]
    ends = [0, *itertools.accumulate((end for _, end in spans), max)]

    def is_borrowed(factor: _native.Tensor) -> bool:
        return factor.pointer < ends[bisect.bisect(starts, factor.pointer)]

    return {name: each._with_copies(is_borrowed)._of(name) for name, each in gradients.items()}
