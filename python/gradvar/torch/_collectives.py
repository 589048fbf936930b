"""Sums over ranks: where their tensors must lie, and how many share a collective."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

BUCKET_BYTES = 2**26


def device_for(group: Any, kind: str, own: torch.device) -> torch.device:
    """One of that kind, "cpu" or "cuda", if the group can use it. A GPU is this rank's: `own` if
    that is one. The current GPU comes last, since it is 0 on all ranks that have not set it."""
    kinds = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    if (kind if kind in kinds else kinds[0]) != "cuda":
        return torch.device("cpu")
    if own.type == "cuda":
        return own
    return getattr(group, "bound_device_id", None) or torch.device(
        "cuda", torch.cuda.current_device()
    )


def all_reduce(tensor: Tensor, group: Any, operation: Any = None) -> None:
    """In place; a sum by default. NCCL takes no tensor that has been offloaded to the CPU."""
    sent = tensor.to(device_for(group, tensor.device.type, tensor.device))
    dist.all_reduce(sent, dist.ReduceOp.SUM if operation is None else operation, group=group)
    if sent is not tensor:
        tensor.copy_(sent)


def sums_over_ranks(tensors: Iterable[Tensor], group: Any) -> Iterator[Tensor]:
    """In the same order. Adjacent ones of a dtype share a collective, and it takes only a bucket of
    them ahead. They must be contiguous, and may be overwritten."""
    bucket, size = list[Tensor](), 0
    for tensor in tensors:
        if bucket and (tensor.dtype != bucket[0].dtype or size + tensor.nbytes > BUCKET_BYTES):
            yield from _reduced(bucket, group)
            bucket, size = [], 0
        bucket.append(tensor)
        size += tensor.nbytes
    if bucket:
        yield from _reduced(bucket, group)


def _reduced(bucket: list[Tensor], group: Any) -> list[Tensor]:
    parts = [each.view(-1).to(bucket[0].device) for each in bucket]
    flat = parts[0] if len(parts) == 1 else torch.cat(parts)
    all_reduce(flat, group)
    sums = flat.split([len(part) for part in parts])  # type: ignore[no-untyped-call]
    return [own.view(each.shape).to(each.device) for own, each in zip(sums, bucket, strict=True)]
