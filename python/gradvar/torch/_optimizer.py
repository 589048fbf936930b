"""What an adaptive optimizer multiplies each gradient by."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor, optim

from gradvar.torch._capture import NoPerSampleGradient, wide_type
from gradvar.torch._parallel import Layout
from gradvar.torch._selection import Selection

_ADAPTIVE = optim.Adam, optim.AdamW, optim.RMSprop, optim.Adagrad
_NOT_OPTIMIZED = "optimizer does not hold it; choose the parameters that it holds with parameters="
_NOT_GATHERED = (
    "its second moment cannot be gathered in a pass with neither reduction nor resharding; call "
    "set_reshard_after_backward(True)"
)


def checked_optimizer(optimizer: Any, power: float) -> optim.Optimizer | None:
    """Without the wrappers that trainers put around it."""
    if isinstance(power, bool) or not isinstance(power, Real) or not 0 < float(power) < math.inf:
        raise ValueError(f"power must be a positive number, such as 1 or 0.5, not {power!r}")
    if optimizer is None:
        if power != 1:
            raise ValueError("power has no meaning without optimizer=; pass that too")
        return None
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    if not isinstance(optimizer, _ADAPTIVE):
        raise TypeError(
            "optimizer must be PyTorch's Adam, AdamW, RMSprop or Adagrad, not "
            f"{type(optimizer).__name__}; leave it out to measure the plain gradient, as for SGD"
        )
    return optimizer


def _root_of_second_moment(state: Mapping[str, Any], group: Mapping[str, Any]) -> Tensor:
    """As the optimizer's own step has it."""
    names = "max_exp_avg_sq", "exp_avg_sq", "square_avg", "sum"
    moment: Tensor = next(state[name] for name in names if name in state)
    moment = moment.to(wide_type(moment))
    if "grad_avg" in state:  # a centred RMSprop
        moment = (moment - state["grad_avg"].to(moment.dtype).square()).clamp_(min=0)
    if "betas" not in group:
        return moment.sqrt()
    step = state["step"] if state["step"].is_cuda else float(state["step"])  # without a wait
    return moment.sqrt().div_((1 - group["betas"][1] ** step) ** 0.5)


class Scales:
    """For one step. Each is made when its gradient arrives, which is before the optimizer steps."""

    def __init__(self, optimizer: optim.Optimizer, power: float, selection: Selection) -> None:
        self._optimizer, self._power, self._selection = optimizer, power, selection
        self._groups: dict[int, Mapping[str, Any]] = {}
        self._gathered: dict[str, Tensor | None] = {}

    def _group_of(self, parameter: Tensor) -> Mapping[str, Any] | None:
        if id(parameter) not in self._groups:
            self._groups = {id(p): g for g in self._optimizer.param_groups for p in g["params"]}
        return self._groups.get(id(parameter))

    def _made_for(self, parameter: Tensor) -> Tensor | None:
        group, state = self._group_of(parameter), self._optimizer.state.get(parameter)
        if not group or not state or (state["step"].is_cpu and not state["step"]):
            return None
        with torch.no_grad():
            return _root_of_second_moment(state, group).add_(group["eps"]).pow_(-self._power)

    def of(self, name: str) -> Tensor | None:
        """Dense and whole. None while the optimizer has no second moment for this parameter."""
        layout = self._selection.layouts.get(name)
        parameter = self._selection.holder(name)
        if self._group_of(parameter) is None:
            raise NoPerSampleGradient(_NOT_OPTIMIZED)
        if layout and name not in self._gathered:
            raise NoPerSampleGradient(_NOT_GATHERED)
        scale = self._gathered[name] if layout else self._made_for(parameter)
        return None if scale is None else scale.contiguous()

    def gather(self, layouts: Mapping[str, Layout]) -> None:
        """On all ranks, before these parameters' gradients arrive."""
        for name, layout in layouts.items():
            shard: Any = self._made_for(layout.sharded)
            whole = None if shard is None else shard.to(layout.unit.device).full_tensor()
            self._gathered[name] = whole

    def release(self, layouts: Mapping[str, Layout]) -> None:
        self._gathered = {n: each for n, each in self._gathered.items() if n not in layouts}
