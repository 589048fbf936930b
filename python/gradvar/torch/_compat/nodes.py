"""Autograd's nodes: their names, their saved values, and running one again."""

import functools
import operator
import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint
from torch.utils._pytree import tree_map_only

Gradients = Sequence[Tensor | None]

CUSTOM = "custom "  # before the name of an autograd.Function, which may be that of a built-in
_REENTRANT = checkpoint.CheckpointFunction._backward_cls
_RENAMED = {"DivBackward2": "RoundedDiv", "DivBackward3": "RoundedDiv"}
_IN_PLACE = re.compile(r"(?!requires_grad)[a-z0-9_]*[a-z0-9]_|__(i(add|sub|mul|truediv)|setitem)__")

# For each of a node's outputs, an object with its `shape` and `dtype`.
outputs_of: Callable[[Any], Sequence[Any]] = operator.attrgetter("_input_metadata")


class NodeType(NamedTuple):
    """What the nodes of one class save.

    Attributes:
        operation: such as "Addmm", for an AddmmBackward0.
        settings: the names of the values that are no tensors. `read_settings` gives them in turn.
    """

    operation: str
    tensors: tuple[str, ...]
    settings: tuple[str, ...]
    read_settings: Callable[[Any], Any]


def _node_type(kind: type) -> NodeType:
    name = _RENAMED.get(kind.__name__) or re.sub(r"Backward[0-9s]?$", "", kind.__name__)
    if issubclass(kind, BackwardCFunction):
        # Other libraries have checkpoints of that name.
        is_namesake = name == "CheckpointFunction" and kind is not _REENTRANT
        return NodeType(CUSTOM + name + "'" * is_namesake, ("tensors",), (), type)
    saved = [each.removeprefix("_saved_") for each in dir(kind) if each.startswith("_saved_")]
    tensors = tuple(each for each in saved if f"_raw_saved_{each}" in dir(kind))
    # The shapes say what the symbolic sizes would.
    settings = tuple(each for each in saved if each not in tensors and "sym_" not in each)
    read = operator.attrgetter(*(f"_saved_{each}" for each in settings), "__class__")
    return NodeType(name, tensors, settings, read)


node_type: Callable[[type], NodeType] = functools.lru_cache(4096)(_node_type)


def metadata(tensor: Any) -> dict[Any, Any]:
    """That of the node which made it. It lasts as long as the graph."""
    found: dict[Any, Any] = tensor.grad_fn.metadata
    return found


def signed(setting: Any) -> Any:
    """PyTorch hands negative integers out as unsigned."""
    if isinstance(setting, tuple):
        return tuple(map(signed, setting))
    return setting - 2**64 if isinstance(setting, int) and setting >= 2**63 else setting


def saved(node: Any, name: str) -> Any:
    return getattr(node, "_saved_" + name)


def is_packed(node: Any, name: str) -> bool:
    """By a checkpoint or an offload. Reading it early would run the user's code again."""
    raw = getattr(node, "_raw_saved_" + name) if name in node_type(type(node)).tensors else ()
    return any(each and each.unpack_hook for each in (raw if isinstance(raw, tuple) else (raw,)))


class _Unforgetting(dict[Any, Any]):
    def __setitem__(self, key: Any, value: Any) -> None:
        if value is not None:
            super().__setitem__(key, value)


def keep_readable(node: Any) -> None:
    """A checkpoint forgets a recomputed tensor once it is read, and refuses a second reader. This
    makes it last as long as the node's other saved tensors."""
    for name in node_type(type(node)).tensors:
        raw = getattr(node, "_raw_saved_" + name)
        for each in raw if isinstance(raw, tuple) else (raw,):
            if each is not None and each.unpack_hook and isinstance(each.data, checkpoint._Holder):
                each.data.handles = _Unforgetting(each.data.handles)


class SideEffectError(RuntimeError):
    """A custom backward was about to call the function that this names."""


class _NoSideEffects(TorchFunctionMode):
    """Around a custom backward that is run again. It stops one that would add to .grad again, or
    wait for ranks that never come, and notes what one overwrites, such as running statistics."""

    def __init__(self) -> None:
        self.overwritten: list[tuple[Tensor, Tensor]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_collective = (getattr(func, "__module__", None) or "").startswith("torch.distributed")
        if is_collective or func in (torch.autograd.backward, Tensor.backward):
            raise SideEffectError(func.__name__)
        kwargs = kwargs or {}
        is_in_place = _IN_PLACE.fullmatch(getattr(func, "__name__", ""))
        target = args[0] if is_in_place and args else kwargs.get("out")
        if isinstance(target, Tensor) and not target.is_sparse:
            self.overwritten.append((target.data, target.clone()))
        return func(*args, **kwargs)


def forked_random_streams(device: torch.device) -> AbstractContextManager[Any]:
    return torch.random.fork_rng([] if device.type == "cpu" else [device])


def _without_trace(node: Any, grad_outputs: Gradients, device: torch.device) -> Any:
    guard = _NoSideEffects()
    try:
        with forked_random_streams(device), guard:
            results = node.apply(*grad_outputs)
        return tree_map_only(Tensor, Tensor.clone, results) if guard.overwritten else results
    finally:
        for tensor, before in reversed(guard.overwritten):
            tensor.copy_(before)


def _run_custom(node: Any, grad_outputs: Gradients) -> Gradients:
    device = next(each for each in grad_outputs if each is not None).device
    try:
        results = _without_trace(node, grad_outputs, device)
    except Exception:
        # A node does not tell whether its backward expects None or zeros for an unused output.
        if all(each is not None for each in grad_outputs):
            raise
        filled = [
            torch.zeros(like.shape, dtype=like.dtype, device=device) if each is None else each
            for each, like in zip(grad_outputs, outputs_of(node), strict=True)
        ]
        results = _without_trace(node, filled, device)
    # It returns one result for each argument, and the graph has a slot for each tensor.
    results = results if isinstance(results, tuple) else (results,)
    wanted = iter(r for r, needed in zip(results, node.needs_input_grad, strict=False) if needed)
    return [None if source is None else next(wanted) for source, _ in node.next_functions]


def rerun(node: Any, grad_outputs: Gradients) -> Gradients:
    """One node's backward, alone: no hook runs, and broadcast axes are not summed."""
    if isinstance(node, BackwardCFunction):
        return _run_custom(node, grad_outputs)
    results = node(*grad_outputs)
    return results if isinstance(results, tuple) else (results,)
