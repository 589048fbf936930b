"""Forward hooks that leave no trace in a model's copies, pickles or TorchScript."""

import contextlib
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

from torch import nn


class Onlooker:
    """A forward hook that changes nothing."""


def has_forward_hooks(module: nn.Module) -> bool:
    """Other than onlookers."""
    every = *module._forward_hooks.values(), *module._forward_pre_hooks.values()
    return not all(isinstance(hook, Onlooker) for hook in every)


class _Veil:
    """A call of a module reads its tables of hooks by items(). TorchScript, which would compile
    each hook, reads them by values(), and copies and pickles by __reduce_ex__. So a table gets
    those two as attributes of its own. It cannot be replaced, since users' handles refer to it."""

    def __init__(self, table: Any) -> None:
        self._table, self.hidden = table, set[int]()
        vars(table).update(veil=self, values=self._values, __reduce_ex__=self._reduce)

    def _shown(self) -> dict[int, Any]:
        return {key: value for key, value in self._table.items() if key not in self.hidden}

    def _values(self) -> Any:
        return self._shown().values()

    def _reduce(self, _: int) -> tuple[Any, ...]:
        return OrderedDict, (), None, None, iter(self._shown().items())

    def lift(self, key: int) -> None:
        self.hidden.remove(key)
        if not self.hidden:
            vars(self._table).clear()


@contextlib.contextmanager
def after_forward(module: nn.Module, hook: Any) -> Iterator[None]:
    """In here each call ends with hook(module, arguments, keywords, result)."""
    with contextlib.ExitStack() as stack:
        handle = module.register_forward_hook(hook, with_kwargs=True)
        for table in module._forward_hooks, module._forward_hooks_with_kwargs:
            veil = vars(table).get("veil") or _Veil(table)
            veil.hidden.add(handle.id)
            stack.callback(veil.lift, handle.id)
        stack.callback(handle.remove)
        yield
