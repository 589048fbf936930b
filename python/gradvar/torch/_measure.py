"""One parameter's statistics over one backward pass, in as few calls as can be."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gradvar import per_sample
from gradvar._backend import Array, Result, Term, _native, describe
from gradvar._core import ARRAY, Accumulator
from gradvar.per_sample import PerSampleGradients
from gradvar.torch._capture import Terms
from gradvar.torch._compat import tensors
from gradvar.torch._rounding import is_coarse

# Below this a copy is quicker than a promise of one.
LEAST_LAZY_ENTRIES = 2**14

Blocks = list[tuple[int, PerSampleGradients]]


class Fused(NamedTuple):
    """What the fused product found beside the weight's gradient. Each sample has a row of
    `norms`, which are still to be added up: a GPU does that for many weights in one launch."""

    norms: _native.Tensor
    moments: Tensor | None


def put_squared_norm(array: Array, out: _native.Tensor) -> None:
    tensor = array.tensor
    _native.squared_norms(array.device, [Term(ARRAY, None, tensor.as_one_sample())], False, out)


class Summed(NamedTuple):
    """A matrix. Each row's total is the sum of its squares, or with `is_linear` of its entries."""

    rows: Tensor
    is_linear: bool = False

    @classmethod
    def whole(cls, tensor: Tensor, is_linear: bool = False) -> "Summed":
        if tensor.is_sparse:
            tensor = tensor.coalesce().values()
        elif not tensor.is_contiguous():  # in the order of its memory, so that nothing is copied
            tensor = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
        return cls(tensor.reshape(1, tensor.numel()), is_linear)


def totals_of(arrays: Sequence[Summed], device: torch.device) -> Tensor:
    """Those of all their rows, end to end, from one call."""
    ends = list(itertools.accumulate((each.rows.shape[0] for each in arrays), initial=0))
    totals = torch.empty(ends[-1], dtype=torch.float64, device=device)
    target, listed = describe(totals, "totals"), []
    for each, (first, end) in zip(arrays, itertools.pairwise(ends), strict=True):
        if not each.rows.numel():
            totals[first:end] = 0
        elif each.rows.device != device:
            totals[first:end] = totals_of([each], each.rows.device)
        else:
            rows = describe(each.rows, "a gradient").tensor
            listed.append((rows, target.tensor.part(first, ()), each.is_linear))
    _native.row_totals(target.device, listed)
    return totals


def scaled(gradients: PerSampleGradients, factor: float) -> PerSampleGradients:
    """Their products may use TF32 if the user lets PyTorch's own do so."""
    if gradients._source.tensor.gpu < 0:
        return gradients._scaled(factor)
    return gradients._scaled(factor, tensors.allows_tf32())


def kept(arrived: Tensor) -> Tensor:
    """A copy, since `arrived` becomes .grad, which is clipped, reduced or zeroed in place.

    On the CPU the two share their memory until one is written to, which most steps never do. A GPU
    would then copy outside the user's stream, and NumPy's views would be left behind.
    """
    is_large = type(arrived) is Tensor and arrived.numel() >= LEAST_LAZY_ENTRIES
    if is_large and arrived.is_cpu and not arrived.is_sparse:
        storage = arrived.untyped_storage()
        if storage.resizable() and not storage.is_shared():
            return tensors.lazy_copy(arrived)
    return arrived.clone()


def accumulator_in(count: int, moments: Iterable[Tensor]) -> Accumulator:
    """One that works in these two tensors, the mean and the squared deviations."""
    mean, deviations = (describe(tensor.view(-1), "moments") for tensor in moments)
    return Accumulator(mean.device, count, mean.tensor, deviations.tensor, None)


def _empty_accumulator(moments: Result, first: int, gradients: PerSampleGradients) -> Accumulator:
    """For the block of the parameter that starts at `first`."""
    size, half = math.prod(gradients.shape[1:]), math.prod(moments.tensor.shape[1:])
    mean, deviations = (moments.tensor.part(at + first, (size,)) for at in (0, half))
    return Accumulator(gradients._device(), 0, mean, deviations, None)


def add_norms(blocks: Blocks, factor: float, norms: _native.Tensor) -> None:
    for _, gradients in blocks:
        _native.squared_norms(gradients._device(), scaled(gradients, factor)._terms, True, norms)


def moments_of(
    blocks: Blocks, factor: float, arrived: Tensor, norms: _native.Tensor | None
) -> Tensor:
    """The mean and the squared deviations. It also fills `norms`, which start as zeros."""
    result = Result("torch", blocks[0][1]._device(), (2, *arrived.shape), "float64")
    moments: Tensor = result.finish()
    if sum(math.prod(gradients.shape[1:]) for _, gradients in blocks) < arrived.numel():
        moments.zero_()
    total = None
    if not arrived.is_sparse and not is_coarse(blocks[0][1], arrived) and arrived.is_contiguous():
        total = describe(arrived, "a gradient").tensor
    for first, gradients in blocks:
        is_usable = total is not None and total.dtype == gradients._dtype
        _empty_accumulator(result, first, gradients).update(
            scaled(gradients, factor),
            batch_sum=total.part(first, ()) if total and is_usable else None,
            norms=norms if len(blocks) == 1 else None,
        )
    if norms and len(blocks) > 1:
        add_norms(blocks, factor, norms)
    return moments


def can_wait(part: Terms) -> bool:
    """Whether the moments are best left until somebody asks. Those of rank-one gradients take a
    product of their own in any case, and their factors are often far smaller than they are."""
    if part.rank_one is None:
        return False
    size = math.prod(part.shape[1:])
    return part.rank_one[0].is_cpu and sum(side.nbytes for side in part.rank_one) < 8 * size


def moments_later(part: Terms, factor: float, arrived: Tensor) -> Callable[[], Tensor]:
    assert part.rank_one is not None
    # The inputs may be the user's own memory, which is left as it is.
    sides = [kept(side) if side is part.like else side.clone() for side in part.rank_one]
    total = kept(arrived)

    def moments() -> Tensor:
        return moments_of([(0, per_sample.dense(*sides))], factor, total, None)

    return moments


def with_scale(blocks: Blocks, scale: Tensor) -> Blocks:
    entries = describe(scale.view(-1), "the optimizer's second moment").tensor
    return [(first, each._with_scale(entries.part(first, ()))) for first, each in blocks]


def unjoined_tiles(gradients: PerSampleGradients, has_sum: bool, variance: bool) -> int:
    """Those of the fused product, if a GPU takes that for these statistics; otherwise 0."""
    if gradients._source.tensor.gpu < 0:
        return 0
    return _native.fused_tiles(gradients._device(), gradients._terms, has_sum, variance)


def fused_statistics(
    gradients: PerSampleGradients, variance: bool, tiles: int, total: _native.Tensor | None = None
) -> Fused:
    """From one product, which also puts the sum in `total`."""
    device, samples, shape = gradients._device(), len(gradients), gradients.shape[1:]
    norms = device.empty((samples, max(tiles, 1)), "float64")
    moments = Result("torch", device, (2, *shape), "float64") if variance else None
    accumulator = _empty_accumulator(moments, 0, gradients) if moments else None
    _native.fused_product(device, gradients._terms, total, norms, tiles, accumulator, 0)
    return Fused(norms, moments.finish() if moments else None)


def fuse(
    gradients: PerSampleGradients, factor: float, variance: bool, scale: Tensor | None
) -> tuple[Tensor, Fused]:
    """The sum of the gradients, without `factor` and `scale`, and their statistics."""
    if scale is not None:
        gradients = with_scale([(0, gradients)], scale.to(getattr(torch, gradients._dtype)))[0][1]
    gradients = scaled(gradients, factor)
    like: Tensor = gradients._source.tensor.owner
    total = like.new_empty(gradients.shape[1:], dtype=getattr(torch, gradients._dtype))
    tiles = unjoined_tiles(gradients, True, variance)
    return total, fused_statistics(gradients, variance, tiles, describe(total, "a gradient").tensor)
