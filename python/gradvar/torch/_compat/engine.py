"""Where autograd is entered: the start of a backward pass, a custom function, a scaled loss."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.autograd import Variable
from torch.autograd.function import _SingleLevelFunction
from torch.utils import checkpoint

from gradvar.torch._compat.compiler import transparent, uncompiled
from gradvar.torch._compat.nodes import metadata

LOSS_SCALE = "gradvar: loss scale"  # in the metadata of the node that GradScaler.scale() makes

running_pass: Callable[[], int] = torch._C._current_graph_task_id  # -1 outside any


def is_transformed() -> bool:
    """Inside torch.func's vmap, grad and so on."""
    return torch._C._are_functorch_transforms_active()


class Request(NamedTuple):
    """A backward pass that is about to run. It `accumulates` if it is a backward()."""

    roots: Sequence[Any]
    gradients: Sequence[Tensor | None]
    inputs: Sequence[Any]
    accumulates: bool


class Listener(Protocol):
    """Each method may add to `around`, which is left when the call has returned or failed."""

    def before_backward(self, request: Request, around: contextlib.ExitStack) -> None: ...

    def before_function(
        self, arguments: Sequence[Any], around: contextlib.ExitStack
    ) -> Callable[[Any], None] | None:
        """For a custom function. What it returns is called with that function's result."""


_listeners: "weakref.WeakKeyDictionary[Listener, None]" = weakref.WeakKeyDictionary()
_patches = contextlib.ExitStack()


@uncompiled
def _run_backward(run: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    names = "tensors grad_tensors keep_graph create_graph inputs allow_unreachable accumulate_grad"
    given = dict(zip(names.split(), arguments, strict=False)) | keywords
    inputs = given.get("inputs") or ()
    request = Request(given["tensors"], given["grad_tensors"], inputs, given["accumulate_grad"])
    with contextlib.ExitStack() as around:
        for listener in list(_listeners):
            listener.before_backward(request, around)
        return run(*arguments, **keywords)


@uncompiled
def _watchers(arguments: Any, around: contextlib.ExitStack) -> list[Callable[[Any], None]]:
    return [f for each in list(_listeners) if (f := each.before_function(arguments, around))]


@transparent
def _apply(cls: Any, *arguments: Any, **keywords: Any) -> Any:
    around = contextlib.ExitStack()
    watchers = [] if cls.__name__ == "CompiledFunction" else _watchers(arguments, around)
    if not watchers:
        return super(_SingleLevelFunction, cls).apply(*arguments, **keywords)
    with around:
        result = super(_SingleLevelFunction, cls).apply(*arguments, **keywords)
    for watcher in watchers:
        watcher(result)
    return result


def _noting_its_scale(scale: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(scale)
    def noting(scaler: Any, outputs: Any) -> Any:
        scaled = scale(scaler, outputs)
        is_real = not torch.compiler.is_compiling() and isinstance(scaled, Tensor)
        if is_real and scaler.is_enabled() and scaled.grad_fn:
            metadata(scaled)[LOSS_SCALE] = scaler._scale.clone()
        return scaled

    return noting


@contextlib.contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if vars(owner).get(name) is value:  # or else somebody has wrapped it in turn
            delattr(owner, name) if before is None else setattr(owner, name, before)


def listen(listener: Listener, is_listening: bool) -> None:
    """PyTorch is patched while anybody listens."""
    was_patched = bool(_listeners)
    _listeners.setdefault(listener) if is_listening else _listeners.pop(listener, None)
    if was_patched and _listeners:
        return
    _patches.close()
    if _listeners:
        # The engine's own object, since some frameworks call it without torch.autograd.backward.
        run = functools.partial(_run_backward, Variable._execution_engine.run_backward)
        engine = type("Engine", (torch._C._ImperativeEngine,), {"run_backward": staticmethod(run)})
        scaler = torch.amp.GradScaler
        _patches.enter_context(_replaced(Variable, "_execution_engine", engine()))
        _patches.enter_context(_replaced(scaler, "scale", _noting_its_scale(scaler.scale)))
        # Below Function.apply, on which compiled code has guards and of which users keep aliases.
        _patches.enter_context(_replaced(_SingleLevelFunction, "apply", classmethod(_apply)))


@contextlib.contextmanager
def differentiable_checkpoints(is_wanted: Callable[[], bool]) -> Iterator[None]:
    """autograd.grad cannot go through a reentrant checkpoint. The other kind computes the same."""
    original: Any = checkpoint.CheckpointFunction.apply

    def apply(run: Any, preserve_rng_state: bool, *arguments: Any) -> Any:
        has_gradient = any(isinstance(a, Tensor) and a.requires_grad for a in arguments)
        if not has_gradient or not is_wanted():
            return original(run, preserve_rng_state, *arguments)
        return checkpoint.checkpoint(
            run, *arguments, use_reentrant=False, preserve_rng_state=preserve_rng_state
        )

    is_patched = "apply" in vars(checkpoint.CheckpointFunction)  # by an outer call
    patch = _replaced(checkpoint.CheckpointFunction, "apply", apply)
    with contextlib.nullcontext() if is_patched else patch:
        yield


def recomputing_with(node: Any, function: Any) -> contextlib.AbstractContextManager[None]:
    """For the node of a reentrant checkpoint."""
    return _replaced(node, "run_function", function)
