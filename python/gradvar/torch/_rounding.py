"""How much of a noise may be rounding.

Without moments, the noise is the samples' squared norms less that of their sum, which is PyTorch's
own gradient. A rounding here is the largest relative error of that sum's squared norm.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from gradvar._backend import Term
from gradvar._core import CONV, DENSE, EMBEDDING, PerSampleGradients
from gradvar.torch._compat import tensors

# A 16-bit sum may be rounded twice, and TF32 may cut off both factors. The two wide types are
# allowed a few hundred roundings.
FLOAT64, FLOAT32 = 2.0**-45, 2.0**-16
_NARROW = {torch.bfloat16: 2.0**-6, torch.float16: 2.0**-9}
_PRECISIONS = {"bf16": _NARROW[torch.bfloat16], "tf32": 2.0**-8}
_MOST_BY_ADDENDS = 2.0**-7  # longer sums are cut into parts
_FEW_ENTRIES = 4096  # rounding to 16 bits averages out over many entries, but not over few
_FEATURE_AXES = {DENSE: -1, EMBEDDING: -1, CONV: 1}  # of grad_outputs

# Shares of a noise that may be rounding. Past the first, the next step takes moments instead.
WORTH_MOMENTS, EATEN = 1 / 8, 1 / 4


def of_products(is_gpu: bool) -> float:
    """Of float32 ones, under the user's settings."""
    return max(_PRECISIONS.get(each, FLOAT32) for each in tensors.float32_precisions(is_gpu))


def of_dtypes(dtypes: Iterable[torch.dtype], of_float32: float) -> float:
    each = (of_float32 if one is torch.float32 else _NARROW.get(one, FLOAT64) for one in dtypes)
    return max(each, default=FLOAT64)


def is_coarse(gradients: PerSampleGradients, arrived: Tensor) -> bool:
    return gradients._source.tensor.dtype.endswith("16") or arrived.element_size() < 4


def has_stalled(gradients: PerSampleGradients, arrived: Tensor) -> bool:
    """On a CPU, PyTorch adds up the rows of a 16-bit table in 16 bits, until they add nothing."""
    is_narrow = arrived.element_size() < 4 and arrived.is_cpu
    return is_narrow and all(term.kind == EMBEDDING for term in gradients._terms)


def needs_own_sum(gradients: PerSampleGradients, arrived: Tensor) -> bool:
    """Whether gradvar sums it too, in float32, where that is cheap and PyTorch's sum is coarse."""
    is_few = arrived.numel() <= _FEW_ENTRIES
    return (is_few and is_coarse(gradients, arrived)) or has_stalled(gradients, arrived)


def _addends(term: Term, size: int) -> int:
    """That it adds to one entry of a parameter of this size, at most."""
    shape, axis = term.grad_outputs.shape, _FEATURE_AXES.get(term.kind)
    return math.prod(shape) // (size if axis is None else shape[axis])


def of_sum(gradients: PerSampleGradients, arrived: Tensor | None, uses: int, least: float) -> float:
    """Of PyTorch's, or without `arrived` of gradvar's own. `least` is that of float32 products.

    A parameter's uses are added up one by one. So may each one's addends be, in float32 or wider,
    where like numbers round one way again and again.
    """
    rounding, size = least, math.prod(gradients.shape[1:])
    if arrived is not None:
        dtypes = arrived.dtype, getattr(torch, gradients._source.tensor.dtype)
        rounding = of_dtypes(dtypes, least)
    addends = max(_addends(term, size) for term in gradients._terms)
    by_addends = min(rounding / FLOAT32, 1) * min(addends * 2.0**-25, _MOST_BY_ADDENDS)
    return max(rounding * max(1, math.sqrt(uses / 2)), by_addends)


def of_whole_batches(rounding: float, energy: float, spread: float) -> float:
    """How far the batches' own rounding may move their spread. `energy` sums their squares."""
    alone = (rounding / 4) ** 2 * energy
    return alone + 2 * math.sqrt(alone * spread)
