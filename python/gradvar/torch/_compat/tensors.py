"""Tensors, their hooks, dispatch modes and modules."""

import contextlib
import copy
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.hooks import RemovableHandle, unserializable_hook

__all__ = ["tree_leaves", "tree_map"]

DROPOUT, BATCH_NORM = nn.modules.dropout._DropoutNd, nn.modules.batchnorm._BatchNorm
COPIES = torch.ops.aten._to_copy, torch.ops.aten.clone


def has_values(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.numel() > 0 and not tensor._is_zerotensor()


def version(tensor: Tensor) -> int:
    """It grows with each change in place."""
    return tensor._version


def is_python_number(constant: Tensor) -> bool:
    """Autograd saves one as a tensor which, unlike any other, gives way to a narrower type."""
    narrow = torch.zeros((), dtype=torch.half if constant.is_floating_point() else torch.uint8)
    return constant.dtype != narrow.dtype == torch.result_type(constant, narrow)


def lazy_copy(tensor: Tensor) -> Tensor:
    """The two share their memory until one is written to."""
    with contextlib.suppress(RuntimeError):  # for pinned memory, say
        return tensor._lazy_clone()
    return tensor.clone()


def has_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks)


def hook_first(parameter: Any, hook: Callable[[Any], Any]) -> RemovableHandle:
    """Before the user's own hooks, which may clip or mask the gradient."""
    handle: RemovableHandle = parameter.register_hook(unserializable_hook(hook))  # type: ignore[no-untyped-call]
    hooks = parameter._backward_hooks
    for key in list(hooks)[:-1]:
        hooks[key] = hooks.pop(key)
    return handle


def allows_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def float32_precisions(is_gpu: bool) -> set[str]:
    """What PyTorch may round the factors of a float32 product to, such as "tf32" or "bf16"."""
    cuda, cudnn, cpu = torch.backends.cuda, torch.backends.cudnn, torch.backends.mkldnn
    libraries: Any = (cudnn, cuda) if is_gpu else (cpu, cpu)
    kinds = libraries[0].conv, libraries[0].rnn, libraries[1].matmul
    return {each.fp32_precision for each in kinds}


class Mode(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """One that may start in one hook and stop in another. If the node between them fails,
    autograd's engine puts the stack of modes back."""

    def __init__(self) -> None:
        """The base's constructor sets up what only `with` needs."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first call would import the compiler

    def start(self) -> None:
        torch._C._push_on_torch_dispatch_stack(self)

    def stop(self) -> None:
        torch._C._pop_torch_dispatch_stack(None)


def twin(module: nn.Module) -> nn.Module:
    """It has buffers and attributes of its own. It shares the parameters, except for those that
    start at zero, which could hide every change. It is not compiled."""
    if (inner := module._modules.get("_orig_mod")) is not None:
        module = inner
    other = object.__new__(type(module))
    state = {
        k: copy.copy(v) if isinstance(v, dict | list | set) else v for k, v in vars(module).items()
    }
    vars(other).update(state, _compiled_call_impl=None)
    if isinstance(own := state.get("forward"), types.MethodType) and own.__self__ is module:
        vars(other)["forward"] = types.MethodType(own.__func__, other)
    for name, parameter in module._parameters.items():
        if parameter is not None and parameter.is_floating_point() and not parameter.any():
            other._parameters[name] = nn.Parameter(0.02 * torch.randn_like(parameter))
    if isinstance(other, BATCH_NORM):
        other.training = False  # or a change in one sample would reach all
    other._buffers = {k: None if v is None else v.clone() for k, v in module._buffers.items()}
    other._modules = {k: None if v is None else twin(v) for k, v in module._modules.items()}
    return other


def _modules_in(model: nn.Module) -> list[Any]:
    """Those of modules(), in another order and several times as quickly."""
    modules: list[Any] = [model]
    seen = {id(model), id(None)}
    for module in modules:
        for child in module._modules.values():
            if id(child) not in seen:
                seen.add(id(child))
                modules.append(child)
    return modules


def parameter_ids(model: nn.Module) -> list[Any]:
    """It changes if named_parameters() does, and is several times as quick."""
    found: list[Any] = []
    for module in _modules_in(model):
        found += module._parameters
        found += map(id, module._parameters.values())
        found += module._modules
    return found


def storages_of(model: nn.Module) -> list[torch.UntypedStorage]:
    """Those of its parameters, its buffers, and the tensors that are plain attributes."""
    found: list[Any] = []
    for module in _modules_in(model):
        found += *module._parameters.values(), *module._buffers.values(), *vars(module).values()
    return storages_in(found)


def storages_in(values: Iterable[Any]) -> list[torch.UntypedStorage]:
    """Of those that are dense tensors with memory of their own, which a wrapper lacks."""
    dense = (x for x in values if issubclass(type(x), Tensor) and x.layout is torch.strided)
    return [x.untyped_storage() for x in dense if not is_traceable_wrapper_subclass(x)]
