"""Forward hooks that see real tensors, also where torch.compile traces the module's call."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from gradvar.torch._capture import tensors_in, uncompiled

Method = Callable[[nn.Module, Any, Any, Any], None]


class Relay:
    """It makes a call at once or, if that is being traced, as soon as the graph has run.

    A call out of the graph would break it. But the compiler repeats assignments to attributes after
    each run, and one of those here drops the last reference to an object that has a finalizer.
    """

    def __init__(self) -> None:
        self._waiting: tuple[tuple[Any, ...], ...] = ()
        self._trigger: _Trigger | None = _Trigger(self)

    def call(
        self, method: Method, module: nn.Module, arguments: Any, keywords: Any, result: Any
    ) -> None:
        if not torch.compiler.is_compiling():
            method(module, arguments, keywords, result)
        elif torch.compiler.is_dynamo_compiling() and torch.is_grad_enabled():
            # As a list, since the result's own containers may be filled only after the trigger.
            outputs = [*tensors_in(result)]
            self._waiting = (*self._waiting, (method, module, arguments, keywords, outputs))
            self._trigger = None

    def flush(self) -> None:
        calls, self._waiting, self._trigger = self._waiting, (), _Trigger(self)
        for method, *arguments in calls:
            method(*arguments)


class _Trigger:
    def __init__(self, relay: Relay) -> None:
        self._relay = weakref.ref(relay)

    @uncompiled
    def __del__(self) -> None:
        if relay := self._relay():
            relay.flush()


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
