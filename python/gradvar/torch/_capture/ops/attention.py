"""Fused attention."""

import numpy as np
import torch

from gradvar.torch._capture.node import Edge
from gradvar.torch._capture.ops import moves
from gradvar.torch._capture.ops.registry import Move, register
from gradvar.torch._capture.parts import on_device
from gradvar.torch._capture.sample_index import Mixed, SampleIndex

_MASKED = 5e3  # a score this far below its row's largest has a weight of zero


def _of_keys(edge: Edge, queries: SampleIndex, mask: torch.Tensor) -> SampleIndex:
    """Where the samples share a row, as documents do: each key goes with those who may read it."""
    mask = mask[tuple(slice(None) if stride else slice(1) for stride in mask.stride()[:-2])]
    is_read = mask > mask.amax(-1, keepdim=True) - _MASKED
    # Numbered from both ends, so that an unread key and a query of no sample both give 0.
    count = int(queries.ids.max()) + 1
    ends = np.where(queries.ids < 0, 0, [queries.ids + 1, count - queries.ids])
    narrow = next(kind for kind in (np.uint8, np.int16, np.int64) if count <= np.iinfo(kind).max)
    found = (is_read * on_device(ends.astype(narrow), mask)).amax((-3, -2), keepdim=True)
    highest, lowest = found.mT.cpu().numpy().astype(np.int64)
    if (count - lowest < highest - 1).any():
        raise Mixed(highest - 1, np.where(lowest > 0, count - lowest, -1))
    return moves.aligned(edge, SampleIndex(highest - 1))


def _attention(mask_name: str | None) -> Move:
    def move(edge: Edge, index: SampleIndex) -> SampleIndex | None:
        """A query keeps to its own position, and so does a row of the bias."""
        rank = len(edge.output_shape)
        if len(edge.input_shape) != rank:
            return None
        is_key = edge.slot in (1, 2)
        if is_key and mask_name and rank == 4 and set(index.axes) - {0} == {2}:
            mask = edge.node.saved(mask_name)
            if mask is not None and mask.ndim > 1 and mask.shape[-1] > 1:
                return _of_keys(edge, index, mask.detach())
        return moves.leading(-2 if is_key else -1)(edge, index)

    return move


for _kind, _mask in {
    "FlashAttention": None,
    "FlashAttentionForCpu": "attn_mask",
    "EfficientAttention": "attn_bias",
    "CudnnAttention": "attn_bias",
    "FusedAttentionOverrideable": "attn_bias",
}.items():
    register("ScaledDotProduct" + _kind, move=_attention(_mask), is_exact=True, is_heavy=True)
