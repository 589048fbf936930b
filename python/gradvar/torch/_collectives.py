"""Where the tensors of a collective operation must lie."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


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
