"""What an adaptive optimizer multiplies each gradient by."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor, optim

from gradvar.torch._capture import NoPerSampleGradient, wide_type
from gradvar.torch._parallel import Layout
from gradvar.torch._selection import Selection

_ADAPTIVE = optim.Adam, optim.AdamW, optim.RMSprop, optim.Adagrad
# Of a parameter's typical sqrt(v). Adam adds a gradient to v before it divides, so its step is
# bounded. A division by the v from before is not, and one rare word would outweigh the model.
_LEAST_ROOT = 0.1
# For this long a step waits for a parameter's first second moment, as for LoRA's. Later that would
# let one parameter that is never updated hold up all reports, so its gradient counts as zero.
_MOST_BLANK_STEPS = 10
_NOT_OPTIMIZED = "optimizer does not hold it; choose the parameters that it holds with parameters="
_NOT_GATHERED = (
    "its second moment cannot be gathered in a pass with neither reduction nor resharding; call "
    "set_reshard_after_backward(True)"
)


def _unwrapped(optimizer: Any) -> Any:
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    return optimizer


def _is_adaptive(optimizer: Any) -> bool:
    """Whether its scale is certain. A subclass may step in another way."""
    return type(_unwrapped(optimizer)) in _ADAPTIVE


def checked_optimizer(optimizer: Any, power: float) -> optim.Optimizer | None:
    """Without the wrappers that trainers put around it."""
    if isinstance(power, bool) or not isinstance(power, Real) or not 0 < float(power) < math.inf:
        raise ValueError(f"power must be a positive number, such as 1 or 0.5, not {power!r}")
    if optimizer is None:
        if power != 1:
            raise ValueError("power has no meaning without optimizer=; pass that too")
        return None
    if not isinstance(optimizer := _unwrapped(optimizer), _ADAPTIVE):
        raise TypeError(
            "optimizer must be PyTorch's Adam, AdamW, RMSprop or Adagrad, not "
            f"{type(optimizer).__name__}; leave it out to measure the plain gradient, as for SGD"
        )
    return optimizer


class Scale(NamedTuple):
    """`values` is None without a second moment. `is_blank` is whether that is still all zero and
    worth waiting for, or None if it is known not to be."""

    values: Tensor | None = None
    is_blank: Tensor | None = None


def _second_moment(state: Mapping[str, Any]) -> Tensor:
    """As the optimizer's own step has it, before the correction for bias."""
    names = "max_exp_avg_sq", "exp_avg_sq", "square_avg", "sum"
    moment: Tensor = next(state[name] for name in names if name in state)
    moment = moment.to(wide_type(moment))
    if "grad_avg" in state:  # a centred RMSprop
        moment = (moment - state["grad_avg"].to(moment.dtype).square()).clamp_(min=0)
    return moment


def _scale(moment: Tensor, step: Tensor, group: Mapping[str, Any], power: float) -> Scale:
    """Without a wait for the device."""
    steps: Any = float(step) if step.is_cpu else step
    is_full = moment.is_cpu and moment.amin() > 0  # which is far quicker to find than a count
    nonzero = moment.numel() if is_full else moment.count_nonzero()
    mean: Any = (moment.sum() / nonzero).nan_to_num_(math.inf)
    is_blank = None
    if not step.is_cpu or (steps <= _MOST_BLANK_STEPS and not is_full):
        is_blank = (nonzero * steps == 0) & (steps <= _MOST_BLANK_STEPS)
        mean.masked_fill_(is_blank, 1)
    root = moment.clamp(min=_LEAST_ROOT**2 * (float(mean) if mean.is_cpu else mean)).sqrt_()
    if "betas" in group:
        root.div_((1 - group["betas"][1] ** (steps + (steps == 0))) ** 0.5)
    return Scale(root.add_(group["eps"]).pow_(-power).contiguous(), is_blank)


class Scales:
    """For one step. Each is made when its gradient arrives, which is before the optimizer steps."""

    def __init__(self, optimizer: optim.Optimizer, power: float, selection: Selection) -> None:
        self._optimizer, self._power, self._selection = optimizer, power, selection
        self._groups: dict[int, Mapping[str, Any]] = {}
        self._gathered: dict[str, Scale] = {}

    def _group_of(self, parameter: Tensor) -> Mapping[str, Any] | None:
        if id(parameter) not in self._groups:
            self._groups = {id(p): g for g in self._optimizer.param_groups for p in g["params"]}
        return self._groups.get(id(parameter))

    def _made_for(self, parameter: Tensor, layout: Layout | None = None) -> Scale:
        states, group = self._optimizer.state, self._group_of(parameter)
        state = states.get(parameter)
        oldest = state or next(filter(None, states.values()), None)
        if not group or not oldest or (oldest["step"].is_cpu and not oldest["step"]):
            return Scale()
        with torch.no_grad():
            moment: Any = _second_moment(state or {"sum": torch.zeros_like(parameter)})
            whole = moment.to(layout.unit.device).full_tensor() if layout else moment
            return _scale(whole, oldest["step"], group, self._power)

    def of(self, name: str) -> Scale:
        """Dense and whole."""
        layout = self._selection.layouts.get(name)
        parameter = self._selection.holder(name)
        if self._group_of(parameter) is None:
            raise NoPerSampleGradient(_NOT_OPTIMIZED)
        if layout and name not in self._gathered:
            raise NoPerSampleGradient(_NOT_GATHERED)
        return self._gathered[name] if layout else self._made_for(parameter)

    def gather(self, layouts: Mapping[str, Layout]) -> None:
        """On all ranks, before these parameters' gradients arrive."""
        self._gathered |= {n: self._made_for(each.sharded, each) for n, each in layouts.items()}

    def release(self, layouts: Mapping[str, Layout]) -> None:
        self._gathered = {n: each for n, each in self._gathered.items() if n not in layouts}
