"""Which parameters a monitor watches. They may be frozen, thawed or replaced at any time."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle, unserializable_hook

from gradvar.torch._functional import _trainable
from gradvar.torch._messages import Refusal

_SHARDED = "it is sharded, so no rank sees its gradient arrive; use DistributedDataParallel"


class Selection:
    """`latest` is the parameters that were chosen when there last were any."""

    def __init__(
        self, model: nn.Module, wanted: Iterable[str] | Callable[[str], bool] | None
    ) -> None:
        trainable = _trainable(model)
        self._is_wanted: Callable[[str], bool] = lambda _: True
        if callable(wanted):
            self._is_wanted = wanted
        elif wanted is not None:
            names = [wanted] if isinstance(wanted, str) else list(wanted)
            if unknown := [name for name in names if name not in trainable]:
                raise ValueError(
                    f"parameters names {unknown}, which are frozen or not in "
                    f"model.named_parameters(); those are like {next(iter(trainable))!r}"
                )
            self._is_wanted = set(names).__contains__
        self.latest = {name: p for name, p in trainable.items() if self._is_wanted(name)}
        if not self.latest:
            raise ValueError("parameters selects nothing; give names from model.named_parameters()")
        self._model = model
        self._handles: dict[tuple[str, int], RemovableHandle] = {}

    def watch(self, hook: Callable[[str, Tensor, Any], None]) -> dict[str, Tensor]:
        """The parameters that are chosen now. Each calls `hook` with its gradient from now on."""
        chosen: dict[str, Tensor] = {}
        for name, given in self._model.named_parameters():
            # Under functional_call, a function of the parameter may stand in for it.
            parameter = given if given.grad_fn is None else self.latest.get(name)
            if not isinstance(parameter, nn.Parameter) or nn.parameter.is_lazy(parameter):
                continue
            if parameter.requires_grad and parameter.numel() and self._is_wanted(name):
                chosen[name] = parameter
                if (name, id(parameter)) not in self._handles:
                    own = functools.partial(hook, name, parameter)
                    self._handles[name, id(parameter)] = _hook_first(parameter, own)
        self.latest = chosen or self.latest
        return chosen

    def unwatch(self, but_latest: bool = False) -> None:
        staying = {
            (name, id(p)) for name, p in self.latest.items() if but_latest and p.requires_grad
        }
        for key in self._handles.keys() - staying:
            self._handles.pop(key).remove()

    @property
    def is_watching(self) -> bool:
        return bool(self._handles)


def refuse_sharded(parameters: Mapping[str, Tensor]) -> None:
    """All ranks come to the same answer."""
    marks = ("placements", "_fsdp_flattened")  # of a DTensor, and of the first FSDP
    if names := [name for name, p in parameters.items() if any(hasattr(p, m) for m in marks)]:
        raise Refusal(dict.fromkeys(names, _SHARDED))


def _hook_first(parameter: Any, hook: Callable[[Any], None]) -> RemovableHandle:
    """Before the user's own hooks, which may clip or mask the gradient."""
    handle: RemovableHandle = parameter.register_hook(unserializable_hook(hook))  # type: ignore[no-untyped-call]
    hooks = parameter._backward_hooks
    for key in list(hooks)[:-1]:
        hooks[key] = hooks.pop(key)
    return handle
