"""Shows a Monitor the module calls of a training step as one call of one model."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradvar.torch._capture import data_of, tensors_in, uncompiled
from gradvar.torch._relay import retraced


class _Call(NamedTuple):
    name: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    result: Any


def _outputs(result: Any) -> list[Tensor]:
    return [each for each in map(data_of, tensors_in(result)) if each.grad_fn]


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


class _Notes:
    """All that the hooks touch, which is simple enough for torch.compile to trace."""

    def __init__(self, depth: int) -> None:
        self.depth, self.is_traced = depth, False
        self.running: list[str] = []
        self.calls: list[Any] = []


class _Hook:
    """Both before a module and after it. Its copies note nothing."""

    def __init__(self, name: str = "", notes: _Notes | None = None) -> None:
        self._name, self._notes = name, notes

    @uncompiled
    def __call__(self, module: nn.Module, arguments: Any, *keywords_and_result: Any) -> None:
        if (notes := self._notes) is None or not torch.is_grad_enabled():
            return
        if torch.compiler.is_compiling():
            notes.is_traced = True
        if not keywords_and_result:
            notes.running.append(self._name)
        elif notes.running:
            notes.running.pop()
            if len(notes.running) == notes.depth:
                notes.calls.append((self._name, arguments, *keywords_and_result))

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, ()


class _Facade(nn.Module):
    """Has a module's parameters under their own names, and replays its calls to a Monitor.

    They are the calls of trainable modules that lie within exactly `depth` other such calls.
    """

    def __init__(self, module: nn.Module, depth: int) -> None:
        super().__init__()
        self.module = module
        self._notes, self._hooks = _Notes(depth), ExitStack()
        self._hooked: set[nn.Module] = set()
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

    def record(self) -> None:
        for name, module in self.named_modules():
            is_trained = any(each.requires_grad for each in module.parameters())
            takes_hooks = not isinstance(module, torch.jit.ScriptModule)
            if is_trained and takes_hooks and module not in self._hooked:
                self._hooked.add(module)
                hook, keep = _Hook(name, self._notes), self._hooks.enter_context
                keep(module.register_forward_pre_hook(hook))
                keep(module.register_forward_hook(hook, with_kwargs=True, always_call=True))
                keep(retraced(module))

    def forget(self) -> None:
        """Hooks that were compiled stay, or each change would compile the model again."""
        self._notes.running.clear()
        self._notes.calls.clear()
        self._results = []
        if not self._notes.is_traced:
            self.close()

    def close(self) -> None:
        self._hooks.close()
        self._hooked.clear()

    def replay(self, loss: Tensor, batch: Any) -> None:
        """Before the backward pass. Only the last calls before the loss say whose an output is,
        as only they would be returned by a forward(): an earlier one may have no samples."""
        try:
            used = _reached(loss, [_Call(*call) for call in self._notes.calls], lambda _: False)
            last = _reached(loss, used, lambda output: output.ndim > 0)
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
