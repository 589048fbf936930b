"""Forward hooks that see real tensors, also where torch.compile traces the module's call."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from gradvar.torch._capture import tensors_in, uncompiled

Method = Callable[[Any, Any, Any], None]


class _CalledAtOnce(dict[int, Any]):
    @uncompiled
    def __setitem__(self, _: int, hook: Callable[[], None]) -> None:
        hook()


# A call out of a graph would break it. But the compiler registers a tensor's hook anew after each
# run of the graph, and this tensor calls a hook at once instead of keeping it.
_after_the_graph: Any = torch.empty(0, device="cpu", requires_grad=True)
_after_the_graph._backward_hooks = _CalledAtOnce()


def relay(method: Method, arguments: Any, keywords: Any, result: Any) -> None:
    """Calls the method at once or, if this is being traced, as soon as the graph has run."""
    if not torch.compiler.is_compiling():
        method(arguments, keywords, result)
    elif torch.compiler.is_dynamo_compiling() and torch.is_grad_enabled():
        # As a list, since the result's own containers are filled only afterwards.
        outputs = [*tensors_in(result)]
        _after_the_graph.register_hook(functools.partial(method, arguments, keywords, outputs))


def compiles_autograd() -> bool:
    """Then a hook on a node would make the user's backward pass fail."""
    compiler: Any = sys.modules.get("torch._dynamo.compiled_autograd")
    settings: Any = sys.modules.get("torch._dynamo.config")
    return bool(
        getattr(settings, "compiled_autograd", False)
        or getattr(compiler, "compiled_autograd_enabled", False)
    )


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
