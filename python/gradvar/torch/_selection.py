"""Which parameters are measured. A monitor's may be frozen, thawed or replaced at any time."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn, optim
from torch.utils.hooks import RemovableHandle

from gradvar.torch._compat import fsdp, tensors
from gradvar.torch._parallel import Layout, is_distributed, layouts_in

Wanted = Iterable[str] | Callable[[str], bool] | None


def chosen_parameters(
    model: nn.Module, wanted: Wanted
) -> tuple[dict[str, Tensor], Callable[[str], bool]]:
    """Those that the argument `parameters` chooses now, and its test of a name."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
    if not trainable:
        raise ValueError("the model has no parameter that requires grad")
    if wanted is None:
        return dict(trainable), lambda _: True
    if not callable(wanted):
        names = [wanted] if isinstance(wanted, str) else list(wanted)
        if not all(isinstance(name, str) for name in names):
            raise TypeError("parameters must be names, not tensors; see model.named_parameters()")
        if unknown := [name for name in names if name not in trainable]:
            raise ValueError(
                f"parameters names {unknown}, which are frozen or not in "
                f"model.named_parameters(); those are like {next(iter(trainable))!r}"
            )
        wanted = set(names).__contains__
    chosen: dict[str, Tensor] = {name: p for name, p in trainable.items() if wanted(name)}
    if not chosen:
        raise ValueError("parameters selects nothing; give names from model.named_parameters()")
    return chosen, wanted


class Selection:
    """Each calls `on_gradient` with its gradient, and each unit of sharded ones `on_unit`.

    Unless some are `wanted`, they are those that require grad and that any `optimizer` holds.

    Attributes:
        latest: the parameters that were chosen when there last were any.
        layouts: of those among them that are sharded.
        ids: of all the model's parameters.
    """

    def __init__(
        self,
        model: nn.Module,
        wanted: Wanted,
        optimizer: optim.Optimizer | None,
        on_gradient: Callable[[str, Tensor | None], Tensor | None],
        on_unit: Callable[[Any, bool], None],
    ) -> None:
        self.latest, self._is_wanted = chosen_parameters(model, wanted)
        if type(model).__module__.startswith("torch.jit."):  # whose names PyTorch is removing
            raise TypeError(
                "model is TorchScript, which hides its layers from autograd; measure the module "
                "that it was made from, which you may script or trace while it is monitored"
            )
        self._optimizer = optimizer if wanted is None else None
        self.layouts: dict[str, Layout] = {}
        self.ids: list[int] = []
        self._held: list[Any] = []
        self._every: dict[str, nn.Parameter] = {}
        self._model, self._on_gradient, self._on_unit = model, on_gradient, on_unit
        self._units: dict[Any, RemovableHandle] = {}
        self._handles: dict[tuple[str, int], RemovableHandle] = {}

    def watch(self) -> dict[str, Tensor]:
        """The parameters that are chosen now, which have their hooks from now on."""
        chosen: dict[str, Tensor] = {}
        managed, layouts = layouts_in(self._model), {}
        if (held := tensors.parameter_ids(self._model)) != self._held:
            self._held, self._every = held, dict(self._model.named_parameters())
        every = self._every
        self.ids = [*map(id, every.values()), *(id(each.gathered) for each in managed.values())]
        groups = self._optimizer.param_groups if self._optimizer else []
        trained = {id(parameter) for group in groups for parameter in group["params"]}
        if groups and trained.isdisjoint([*self.ids, *(id(e.sharded) for e in managed.values())]):
            trained = set()  # it is another model's, which is refused when the gradients arrive
        for name, given in every.items():
            # Under functional_call, a function of the parameter may stand in for it.
            parameter = given if given.grad_fn is None else self.latest.get(name)
            if not isinstance(parameter, nn.Parameter) or nn.parameter.is_lazy(parameter):
                continue
            layout = managed.get(id(parameter))
            if trained and id(layout.sharded if layout else parameter) not in trained:
                continue
            if parameter.requires_grad and parameter.numel() and self._is_wanted(name):
                if layout:
                    layouts[name], unit = layout, layout.unit
                    if unit not in self._units:
                        self._units[unit] = fsdp.around_backward(unit, self._on_unit)
                    if layout.gathered is not None and layout.gathered.requires_grad:
                        parameter = layout.gathered
                chosen[name] = parameter
                if (name, id(parameter)) not in self._handles:
                    own = functools.partial(self._on_gradient, name)
                    self._handles[name, id(parameter)] = tensors.hook_first(parameter, own)
        if chosen:
            self.latest, self.layouts = chosen, layouts
        return chosen

    def is_chosen(self, tensor: Tensor) -> bool:
        """Or may be, if it is what a sharded parameter has been gathered into."""
        is_parameter = isinstance(tensor, nn.Parameter) and tensor.requires_grad
        return is_parameter and (is_distributed() or any(tensor is p for p in self.latest.values()))

    def holder(self, name: str) -> Tensor:
        """The tensor whose .grad the optimizer reads."""
        return self.layouts[name].sharded if name in self.layouts else self.latest[name]

    def unwatch(self, but_latest: bool = False) -> None:
        staying = {
            (name, id(p)) for name, p in self.latest.items() if but_latest and p.requires_grad
        }
        for key in self._handles.keys() - staying:
            self._handles.pop(key).remove()
        while self._units and not but_latest:
            self._units.popitem()[1].remove()
