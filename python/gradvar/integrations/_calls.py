"""Shows a Monitor the module calls of a training step as one call of one model."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Distribution


class _Call(NamedTuple):
    name: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    result: Any


def _outputs(value: Any) -> Iterator[Tensor]:
    """The tensors with a history, in all that a Monitor looks into."""
    if isinstance(value, Tensor):
        yield from [value] if value.grad_fn else []
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _outputs(item)
    elif isinstance(value, Distribution):
        yield from _outputs(vars(value))
    elif dataclasses.is_dataclass(value):
        yield from _outputs([getattr(value, f.name, None) for f in dataclasses.fields(value)])


def _reached(loss: Tensor, calls: list[_Call], is_end: Callable[[Tensor], bool]) -> list[_Call]:
    """The calls that the loss depends on, by ways that pass through no output that is an end."""
    ends = {t.grad_fn for call in calls for t in _outputs(call.result) if is_end(t)}
    pending: list[Any] = [loss.grad_fn]
    seen = set(pending)
    for node in pending:
        if node is not None and node not in ends:
            new = {above for above, _ in node.next_functions} - seen
            seen |= new
            pending += new
    return [call for call in calls if any(t.grad_fn in seen for t in _outputs(call.result))]


class _Hook:
    """Lists are all that it touches, so torch.compile can trace it. Its copies have their own."""

    def __init__(self, name: str, running: list[str], calls: list[Any], depth: int) -> None:
        self._name, self._running, self._calls, self._depth = name, running, calls, depth

    def __call__(self, module: nn.Module, arguments: Any, *keywords_and_result: Any) -> None:
        if not keywords_and_result:
            self._running.append(self._name)
        elif self._running:
            self._running.pop()
            if len(self._running) == self._depth:
                self._calls.append((self._name, arguments, *keywords_and_result))

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, ("", [], [], -1)


class Facade(nn.Module):
    """Has a module's parameters under their own names, and replays its calls to a Monitor."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        self._running: list[str] = []
        self._calls: list[Any] = []
        self._hooks = ExitStack()
        self._results: list[Any] = []
        self._only: str | None = None  # the module whose arguments forward() is given

    def named_modules(self, *arguments: Any, **keywords: Any) -> Any:
        return self.module.named_modules(*arguments, **keywords)

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        if torch.is_grad_enabled():
            return self._results
        # The Monitor is trying out, on a copy, which axis of an output counts the samples.
        if self._only is None:
            raise RuntimeError("several calls cannot be run again")
        return self.module.get_submodule(self._only).forward(*arguments, **keywords)

    def record(self, depth: int) -> None:
        """Notes the calls of trainable modules that lie within exactly `depth` other such calls."""
        for name, module in self.named_modules():
            is_trained = any(each.requires_grad for each in module.parameters())
            if is_trained and not isinstance(module, torch.jit.ScriptModule):  # it takes no hooks
                hook = _Hook(name, self._running, self._calls, depth)
                self._hooks.enter_context(module.register_forward_pre_hook(hook))
                self._hooks.enter_context(
                    module.register_forward_hook(hook, with_kwargs=True, always_call=True)
                )

    def forget(self) -> None:
        self._hooks.close()
        self._running.clear()
        self._calls.clear()
        self._results = []

    def replay(self, loss: Tensor, batch: Any) -> None:
        """Before the backward pass. Only the last calls before the loss say whose an output is,
        as only they would be returned by a forward(): an earlier one may have no samples."""
        try:
            used = _reached(loss, [_Call(*call) for call in self._calls], lambda _: False)
            last = _reached(loss, used, lambda output: output.ndim > 0)
            self._hooks.close()
            self._only = used[0].name if len(used) == 1 else None
            arguments, keywords = used[0][1:3] if len(used) == 1 else ((batch,), {})
            # Two calls of one module may hold different samples. Shown apart, they are refused.
            for group in [[call] for call in last] if self._has_repeats(used) else [last]:
                self._results = [call.result for call in group]
                self(*arguments, **keywords)
        finally:
            self.forget()

    def _has_repeats(self, calls: list[_Call]) -> bool:
        modules = [m for call in calls for m in self.module.get_submodule(call.name).modules()]
        trained = [m for m in modules if any(p.requires_grad for p in m.parameters(recurse=False))]
        return len(set(trained)) < len(trained)
