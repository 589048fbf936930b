"""Merging across the ranks of torch.distributed."""

import copy
from typing import Any

import torch
import torch.distributed as dist

from gradvar._backend import describe
from gradvar._core import Accumulator, CompactAccumulator
from gradvar.statistics import Moments
from gradvar.torch._collectives import device_for


def _moments_of(rank: int, own: Moments, group: Any) -> Moments:
    """That rank's, where this rank has its own. Arrays on a GPU go from card to card."""
    state = own._state
    sent = CompactAccumulator.of(state.whole()) if state and rank == dist.get_rank() else None
    index = state.held.device.index if state else -1
    home = torch.device("cuda", index) if index >= 0 else torch.device("cpu")
    box: list[Any] = [None]
    if sent:
        box = [(sent.held.count, [a.shape for a in sent.held.arrays], home.type, own._outline())]
    dist.broadcast_object_list(box, src=rank, group=group, device=device_for(group, "cpu", home))
    moments = Moments()
    if box[0] is None:
        return moments
    count, shapes, kind, outline = box[0]
    device, received = device_for(group, kind, home), []
    for number, shape in enumerate(shapes):
        if sent:
            array = sent.read(sent.held.arrays[number], 0, shape, "torch", 1.0).to(device)
        else:
            array = torch.empty(shape, dtype=torch.float64, device=device)
        dist.broadcast(array, src=rank, group=group)
        received.append(describe(array.to(home) if state or kind == "cpu" else array, "moments"))
    received[0].device.wait()  # the next call may be on another stream
    whole = Accumulator(received[0].device, count, *(a.tensor for a in received))
    moments._restore(CompactAccumulator.of(whole), outline)
    return moments


def all_reduce_moments(moments: Moments, group: Any = None) -> Moments:
    """A new accumulator with the samples of every rank, the same on all. All must call it."""
    if not isinstance(moments, Moments):
        raise TypeError(f"moments must be a gradvar.Moments, not {type(moments).__name__}")
    total, own, group = Moments(), copy.copy(moments), group or dist.group.WORLD
    # One rank at a time, so that memory does not grow with their number.
    for rank in dist.get_process_group_ranks(group):
        total.merge(_moments_of(rank, own, group))
    return total
