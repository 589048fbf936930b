"""Factors that lie in memory which the user may write to, such as a batch's."""

import bisect
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from torch import Tensor, nn

from gradvar._backend import _native
from gradvar.per_sample import PerSampleGradients
from gradvar.torch._compat import tensors

_MOST_DEPTH = 6  # of containers and attributes


def _arrays_in(value: Any, seen: set[int], depth: int = 0) -> Iterator[Any]:
    if isinstance(value, Tensor | np.ndarray):
        yield value
    elif id(value) not in seen and depth < _MOST_DEPTH and not callable(value):
        seen.add(id(value))
        if not isinstance(value, list | tuple | Mapping):
            value = getattr(value, "__dict__", ())
        for each in value if isinstance(value, list | tuple) else value.values():
            yield from _arrays_in(each, seen, depth + 1)


def with_own_memory(
    gradients: Mapping[str, PerSampleGradients], model: nn.Module, given: Any
) -> dict[str, PerSampleGradients]:
    """With copies of the factors that lie in the model's tensors, or in those that were `given`."""
    arrays = list(_arrays_in(given, set()))
    storages = *tensors.storages_in(arrays), *tensors.storages_of(model)
    spans = [(start := each.data_ptr(), start + each.nbytes()) for each in storages]
    spans += (byte_bounds(each) for each in arrays if isinstance(each, np.ndarray))
    spans.sort()
    starts = [start for start, _ in spans]
    ends = [0, *itertools.accumulate((end for _, end in spans), max)]

    def is_borrowed(factor: _native.Tensor) -> bool:
        return factor.pointer < ends[bisect.bisect(starts, factor.pointer)]

    return {name: each._with_copies(is_borrowed)._of(name) for name, each in gradients.items()}
