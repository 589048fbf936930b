"""torch.compile from outside: keeping hooks out of its graphs, and seeing calls that are in one."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import nn

_Function = TypeVar("_Function", bound=Callable[..., Any])
_frames: Any = torch._C._dynamo.eval_frame


def _skipped(function: _Function, callees: Any) -> _Function:
    strategy = _frames._FrameExecStrategy(_frames._FrameAction.SKIP, callees)
    _frames.set_code_exec_strategy(function.__code__, strategy)
    return function


def uncompiled(function: _Function) -> _Function:
    """For a hook. Called from compiled code, it and all that it calls would be compiled too.

    Unlike torch.compiler.disable, this imports no compiler, and costs nothing per call.
    """
    return _skipped(function, _frames._FrameAction.SKIP)


def transparent(function: _Function) -> _Function:
    """For a wrapper around the user's code, which is compiled as it would be without it."""
    return _skipped(function, _frames._FrameAction.DEFAULT)


class _CalledAtOnce(dict[int, Any]):
    @uncompiled
    def __setitem__(self, _: int, hook: Callable[[], None]) -> None:
        hook()


# A call out of a graph would break it. But the compiler registers a tensor's hook anew after each
# run of the graph, and this tensor calls a hook at once instead of keeping it.
after_the_graph: Any = torch.empty(0, device="cpu", requires_grad=True)
after_the_graph._backward_hooks = _CalledAtOnce()


def compiles_autograd() -> bool:
    """Then a hook on a node would make the user's backward pass fail."""
    compiler: Any = sys.modules.get("torch._dynamo.compiled_autograd")
    return compiler is not None and bool(compiler.compiled_autograd_enabled)


def eagerly() -> contextlib.AbstractContextManager[Any]:
    """In here compiled functions run as they are written, which they must under a dispatch mode."""
    if "torch._dynamo" not in sys.modules:
        return contextlib.nullcontext()
    return torch.compiler.set_stance("force_eager")  # type: ignore[no-any-return]


@contextlib.contextmanager
def retraced(module: nn.Module) -> Iterator[None]:
    """Code that was compiled with this module's call inside it does not notice a new hook.

    It does notice a `forward` that is the instance's own, and is then compiled once more.
    """
    was_traced = any(hasattr(p, "_dynamo_static_input_type") for p in module.parameters())
    own = None
    if was_traced and "forward" not in vars(module):
        own = vars(module)["forward"] = module.forward
    try:
        yield
    finally:
        if own is not None and vars(module).get("forward") is own:
            del vars(module)["forward"]
