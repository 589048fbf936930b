"""Where autograd is entered: the start of a backward pass, a custom function, a scaled loss."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.autograd import Variable
from torch.autograd.function import BackwardCFunction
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
        self, metadata: dict[Any, Any], arguments: Sequence[Any], around: contextlib.ExitStack
    ) -> None:
        """For the forward pass of a custom function, whose node has this `metadata`."""


_listeners: "weakref.WeakKeyDictionary[Listener, None]" = weakref.WeakKeyDictionary()
_patches = contextlib.ExitStack()
_watched: set[type] = set()  # the custom functions whose `forward` is replaced just now
_converting: list[Callable[[], bool]] = []  # the calls, on any thread, that share `_conversion`
_conversion = contextlib.ExitStack()
_lock = threading.RLock()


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
def _begin_function(node: Any) -> None:
    """Function.apply cannot be patched: users keep aliases of it, and it may be written in C. But
    it makes the node first, and only then looks up `forward`, which is replaced for this call."""
    function, restore = node._forward_cls, contextlib.ExitStack()
    is_wanted = torch.is_grad_enabled() and function.__name__ != "CompiledFunction"
    if not is_wanted or torch.compiler.is_compiling():
        return
    forward = function.forward

    @transparent
    def watched(*arguments: Any, **keywords: Any) -> Any:
        with _around_forward(node, arguments, restore):
            return forward(*arguments, **keywords)

    with _lock:
        if function not in _watched:  # by another thread
            _watched.add(function)
            restore.callback(_watched.remove, function)
            wrapper = staticmethod(functools.wraps(forward)(watched))
            restore.enter_context(_replaced(function, "forward", wrapper))


@uncompiled
def _around_forward(
    node: Any, arguments: Sequence[Any], restore: contextlib.ExitStack
) -> contextlib.ExitStack:
    with _lock:
        restore.close()
    around = contextlib.ExitStack()
    for listener in list(_listeners):
        listener.before_function(node.metadata, arguments, around)
    return around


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
        _patches.enter_context(_replaced(BackwardCFunction, "__init__", _begin_function))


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

    with _lock:
        if not _converting:
            _conversion.enter_context(_replaced(checkpoint.CheckpointFunction, "apply", apply))
        _converting.append(is_wanted)
    try:
        yield
    finally:
        with _lock:
            _converting.remove(is_wanted)
            if not _converting:
                _conversion.close()


def recomputing_with(node: Any, function: Any) -> contextlib.AbstractContextManager[None]:
    """For the node of a reentrant checkpoint."""
    return _replaced(node, "run_function", function)
