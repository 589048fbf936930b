"""How much of a noise may be rounding.

Without moments, the noise is the samples' squared norms less that of their sum, which is PyTorch's
own gradient. A rounding here is the largest relative error of that sum's squared norm.
"""

import math
from collections.abc import Iterable

import torch

from gradvar.torch._compat import tensors

# A 16-bit sum may be rounded twice, and TF32 may cut off both factors. The two wide types are
# allowed a few hundred roundings.
FLOAT64, FLOAT32 = 2.0**-45, 2.0**-16
_NARROW = {torch.bfloat16: 2.0**-6, torch.float16: 2.0**-9}
_PRECISIONS = {"bf16": _NARROW[torch.bfloat16], "tf32": 2.0**-8}
_MOST_BY_ADDENDS = 2.0**-7  # longer sums are cut into parts

# Shares of a noise that may be rounding. Past the first, the next step takes moments instead.
WORTH_MOMENTS, EATEN = 1 / 8, 1 / 4


def of_products(is_gpu: bool) -> float:
    """Of float32 ones, under the user's settings."""
    return max(_PRECISIONS.get(each, FLOAT32) for each in tensors.float32_precisions(is_gpu))


def of_dtypes(dtypes: Iterable[torch.dtype], of_float32: float) -> float:
    known = _NARROW | {torch.float32: of_float32}
    return max((known.get(dtype, FLOAT64) for dtype in dtypes), default=FLOAT64)


def of_sum(rounding: float, uses: int, addends: int) -> float:
    """PyTorch adds up a parameter's `uses` one by one. Within each it may do so with the `addends`
    too, in float32 or wider, where like numbers round one way again and again."""
    by_addends = min(rounding / FLOAT32, 1) * min(addends * 2.0**-25, _MOST_BY_ADDENDS)
    return max(rounding * max(1, math.sqrt(uses / 2)), by_addends)


def of_whole_batches(rounding: float, energy: float, spread: float) -> float:
    """How far the batches' own rounding may move their spread. `energy` sums their squares."""
    alone = (rounding / 4) ** 2 * energy
    return alone + 2 * math.sqrt(alone * spread)
