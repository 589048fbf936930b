"""Documents that are packed into rows."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from gradvar.torch._capture.sample_index import NO_SAMPLE, Ids

_ENDS = "cu_seqlens", "cu_seq_lens_q", "cu_seqlens_q"
IGNORED_LABEL = -100


def _on_host(value: Any, *shapes: Any) -> Ids | None:
    is_usable = isinstance(value, Tensor) and (not shapes or value.shape in shapes)
    return np.asarray(value.detach().cpu().long().numpy()) if is_usable else None


def _starts(named: Mapping[str, Any], first: Tensor) -> Ids | None:
    """Of the shape of the tokens, and true where a document starts."""
    for name in _ENDS:
        if (ends := _on_host(named.get(name))) is not None and ends.ndim == 1 and len(ends):
            shapes = (
                first.shape[:rank] for rank in (1, 2) if first.shape[:rank].numel() >= ends[-1]
            )
            if shape := next(shapes, None):
                return np.isin(np.arange(shape.numel()), ends[ends < ends[-1]]).reshape(shape)  # type: ignore[return-value]
    positions = _on_host(named.get("position_ids"))
    if positions is None or first.shape[: positions.ndim][-1:] != positions.shape[-1:]:
        return None
    if positions.ndim > 2 or positions.shape[:-1] not in ((), (1,), first.shape[:1]):
        return None
    steps = np.diff(positions)
    if not ((steps == 1) | (steps == 0) | (positions[..., 1:] <= 1)).all():
        return None  # they are some other order
    return np.broadcast_to(positions == 0, first.shape[: positions.ndim])


def _until_the_end(holds: Any) -> Any:
    return np.logical_and.accumulate(holds[:, ::-1], axis=1)[:, ::-1]


def documents_of(named: Mapping[str, Any], first: Tensor) -> Ids | None:
    """Each token's document, from a call's arguments by name. None if no row has two."""
    if (found := _starts(named, first)) is None:
        return None
    starts = np.atleast_2d(found).copy()
    mask, labels = (_on_host(named.get(n), found.shape) for n in ("attention_mask", "labels"))
    is_token = np.ones_like(starts) if mask is None else np.atleast_2d(mask != 0)
    # A row may be filled up with what looks like documents: without labels, or all at position 0.
    if labels is not None:
        is_last = _until_the_end(np.atleast_2d(labels == IGNORED_LABEL))
        is_token &= ~np.logical_or.accumulate(is_last & starts, axis=1) | is_last[:, :1]
    elif mask is None and not starts.all():
        is_last = _until_the_end(starts)
        is_token &= ~(is_last & (is_last.sum(1, keepdims=True) > 1))
    starts = is_token & (starts | (is_token.cumsum(1) == 1))
    if starts.sum(1).max() <= (found.ndim > 1):
        return None
    ids = starts.cumsum().reshape(starts.shape) - 1
    return np.where(is_token, ids, NO_SAMPLE).reshape(found.shape)
