"""What `fully_shard` keeps to itself."""

import collections
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle


class Managed(NamedTuple):
    """A parameter of `fully_shard`.

    Attributes:
        held: what its module holds now, at times the shard and at times the whole.
        unit: the parameters that are gathered and reduced together with it.
        sharded: the DTensor that the optimizer holds.
        gathered: what stands in for it in the autograd graph, once its unit has run.
    """

    held: Tensor
    unit: Any
    sharded: Any
    gathered: Tensor | None
    is_tensor_parallel: bool


def managed_in(model: nn.Module) -> Iterator[Managed]:
    sharded: list[Any] = [m for m in model.modules() if hasattr(type(m), "_get_fsdp_state")]
    for state in dict.fromkeys(module._get_fsdp_state() for module in sharded):
        has_several = "_fsdp_param_groups" in vars(state)  # older versions have one
        for unit in state._fsdp_param_groups if has_several else [state._fsdp_param_group]:
            for each in unit.fsdp_params if unit else ():
                held = getattr(each._module_info.module, each._module_info.param_name)
                gathered = vars(each).get("_unsharded_param")
                yield Managed(held, unit, each.sharded_param, gathered, each.is_dtensor)


def is_flattened(parameter: Tensor) -> bool:
    """By the first FSDP."""
    return hasattr(parameter, "_fsdp_flattened")


def around_backward(unit: Any, hook: Callable[[Any, bool], None]) -> RemovableHandle:
    """Calls hook(unit, is_over) as a unit's backward starts, and again before its reduction. All
    ranks come there in one order, whatever their graphs."""

    def through(original: Callable[..., None], is_over: bool, *arguments: Any) -> None:
        # With neither, ranks may take different numbers of passes without waiting.
        if unit.reduce_grads or unit.reshard_after_backward:
            for each in list(unit._gradvar_hooks.values()):
                each(unit, is_over)
        original(*arguments)

    if "_gradvar_hooks" not in vars(unit):
        unit._gradvar_hooks = collections.OrderedDict()
        unit.pre_backward = functools.partial(through, unit.pre_backward, False)
        unit.post_backward = functools.partial(through, unit.post_backward, True)
    handle = RemovableHandle(unit._gradvar_hooks)
    unit._gradvar_hooks[handle.id] = hook
    return handle
