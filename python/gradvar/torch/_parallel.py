"""Models that are spread over ranks: `fully_shard`, and the kinds that are refused."""

import inspect
import math
import sys
import zlib
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from gradvar.torch._collectives import all_reduce
from gradvar.torch._compat import fsdp
from gradvar.torch._messages import Refusal

_TENSOR_PARALLEL = (
    "the model has DTensors that are not fully_shard's alone, as under tensor parallelism, where "
    "several ranks hold parts of one sample's gradient; use fully_shard or DistributedDataParallel"
)
_FLATTENED = "the first FSDP, FullyShardedDataParallel, has flattened it; use fully_shard"
OTHER_RANKS = (
    "fully_shard spreads it over other ranks than those that are merged; make a Monitor and call "
    "step() on every rank, or pass distributed= the process group of its whole mesh"
)
_ONE_STAGE = "pass distributed= the group of the ranks that hold the same stage, or False"
_PIPELINE = f"the model is a stage of a pipeline, and other ranks hold other stages; {_ONE_STAGE}"
_DIFFERENT = f"the ranks monitor parameters of different shapes, as in a pipeline; {_ONE_STAGE}"


class Layout:
    """A parameter that `fully_shard` manages. It has the fields of `fsdp.Managed`."""

    def __init__(self, managed: fsdp.Managed) -> None:
        _, self.unit, self.sharded, self.gathered, self.is_tensor_parallel = managed
        self._mesh, self._placements = self.sharded.device_mesh, self.sharded.placements

    @property
    def groups(self) -> list[Any]:
        """Reducing over each in turn reduces over the mesh."""
        return list(self._mesh.get_all_groups())

    @property
    def copies(self) -> int:
        """How many ranks hold each shard."""
        sizes = zip(self._mesh.shape, self._placements, strict=True)
        return math.prod(size for size, placement in sizes if placement.is_replicate())

    @property
    def whole(self) -> Tensor:
        """Zeros that are like the parameter and take no memory, on the device that computes."""
        zero = torch.zeros((), dtype=self.sharded.dtype, device=self.unit.device)
        return zero.expand(self.sharded.shape)

    @property
    def local(self) -> Tensor:
        """The same for this rank's shard."""
        return self.whole.new_zeros(()).expand(self.sharded.to_local().shape)

    def spans(self, group: Any) -> bool:
        merged = [dist.get_rank()] if group is None else dist.get_process_group_ranks(group)
        return sorted(self._mesh.mesh.flatten().tolist()) == sorted(merged)

    def on_any(self, is_true: bool) -> bool:
        """Of the mesh's ranks, all of which must ask."""
        count = self.whole.new_full((), is_true, dtype=torch.int64)
        for group in self.groups:
            all_reduce(count, group)
        return bool(count)

    def _spread(self, tensor: Tensor, placements: Any) -> Any:
        from torch.distributed.tensor import DTensor

        shape, strides = (
            self.sharded.shape,
            torch.empty(self.sharded.shape, device="meta").stride(),
        )
        return DTensor.from_local(tensor, self._mesh, placements, shape=shape, stride=strides)

    def _shard(self, whole: Tensor, placement: Any) -> Tensor:
        spread = self._spread(whole, [placement] * self._mesh.ndim)
        shard: Tensor = spread.redistribute(placements=self._placements).to_local()
        return shard.clone(memory_format=torch.contiguous_format)  # a view would keep the whole

    def shard_of(self, same_on_all_ranks: Tensor) -> Tensor:
        from torch.distributed.tensor import Replicate

        return self._shard(same_on_all_ranks, Replicate())

    def shard_of_sum(self, summand: Tensor) -> Tensor:
        from torch.distributed.tensor import Partial

        return self._shard(summand, Partial())

    def like_the_parameter(self, shard: Tensor) -> Any:
        return self._spread(shard, self._placements)


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def layouts_in(model: nn.Module) -> dict[int, Layout]:
    """By the id of what each module holds now, at times the shard and at times the whole."""
    if not is_distributed():
        return {}
    return {id(each.held): Layout(each) for each in fsdp.managed_in(model)}


def is_dtensor(parameter: Tensor) -> bool:
    return hasattr(parameter, "placements")


def is_sharded(parameter: Tensor) -> bool:
    return is_dtensor(parameter) or fsdp.is_flattened(parameter)


def objection_to(
    model: nn.Module,
    chosen: Mapping[str, Tensor],
    layouts: Mapping[str, Layout],
    group: Any,
    is_default: bool,
) -> str | None:
    """For a backward pass. `is_default` if the user has not said which ranks to merge."""
    if not is_distributed():
        return None
    if any(map(fsdp.is_flattened, chosen.values())):
        return _FLATTENED
    managed = layouts_in(model) if is_default else {}
    others = [p for name, p in chosen.items() if name not in layouts]
    others += [p for p in model.parameters() if id(p) not in managed] if is_default else []
    every = [*layouts.values(), *managed.values()]
    if any(map(is_dtensor, others)) or any(layout.is_tensor_parallel for layout in every):
        return _TENSOR_PARALLEL
    if is_default and group is not None and _is_in_pipeline():
        return _PIPELINE
    by_mesh = {layout._mesh: layout for layout in layouts.values()}
    return None if all(layout.spans(group) for layout in by_mesh.values()) else OTHER_RANKS


def _is_in_pipeline() -> bool:
    package = "torch.distributed.pipelining"
    frame = inspect.currentframe() if package in sys.modules else None
    while frame and not frame.f_globals.get("__name__", "").startswith(package):
        frame = frame.f_back
    return frame is not None


def require_same_shapes(parameters: Mapping[str, Tensor], group: Any) -> None:
    """Or the ranks' reductions would not match, and hang."""
    digest = zlib.crc32(repr([tuple(p.shape) for p in parameters.values()]).encode())
    extremes = torch.tensor([digest, -digest], device=next(iter(parameters.values())).device)
    all_reduce(extremes, group, dist.ReduceOp.MAX)
    if extremes.sum():
        raise Refusal(dict.fromkeys(parameters, _DIFFERENT))
