"""Merging across the ranks of torch.distributed."""

from typing import Any

import torch.distributed as dist

from gradvar.statistics import Moments


def all_reduce_moments(moments: Moments, group: Any = None) -> Moments:
    """A new accumulator with the samples of every rank, the same on all. All must call it."""
    if not isinstance(moments, Moments):
        raise TypeError(f"moments must be a gradvar.Moments, not {type(moments).__name__}")
    total = Moments()
    # One rank at a time, so that memory does not grow with their number.
    for rank in dist.get_process_group_ranks(group or dist.group.WORLD):
        box = [moments if rank == dist.get_rank() else None]
        dist.broadcast_object_list(box, src=rank, group=group)
        total.merge(box[0])  # type: ignore[arg-type]
    return total
