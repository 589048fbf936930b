"""`Monitor`: statistics of per-sample gradients from an ordinary training step."""

import functools
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from numbers import Real
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from gradvar._core import one_of, whole_number
from gradvar.torch._functional import _trainable
from gradvar.torch._graph import visible_checkpoints
from gradvar.torch._probe import Anchor
from gradvar.torch._report import Report
from gradvar.torch._tally import Tally
from gradvar.torch._trace import OwnPasses, Trace

STATE_VERSION = 1
_DECAY = 0.95  # of the smoothed signal and noise, per measured step

_NOT_TRACED = (
    "the gradient does not come from a monitored call of the model with one output entry per "
    "sample. Call model(x) itself, once per backward(); return a tensor with the samples on "
    "batch_axis; and run measured steps without torch.compile"
)
_CALLED_TWICE = (
    "one backward() covers several calls of the model, which may or may not hold the same samples; "
    "join them into one call, or call backward() after each"
)


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(item)


class _Hook:
    """Calls a method of the monitor. A copy or a pickle of the model gets one that does nothing."""

    def __init__(self, method: Callable[..., None] | None = None) -> None:
        self._method = method

    def __call__(self, *arguments: Any) -> None:
        if self._method and torch.compiler.is_compiling():
            torch.compiler.disable(self._method)(*arguments)  # type: ignore[no-untyped-call]
        elif self._method:
            self._method(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, ()


def _selected(model: torch.nn.Module, wanted: Any) -> dict[str, Tensor]:
    parameters = _trainable(model)
    if callable(wanted):
        parameters = {name: p for name, p in parameters.items() if wanted(name)}
    elif wanted is not None:
        names = [wanted] if isinstance(wanted, str) else list(wanted)
        if unknown := [name for name in names if name not in parameters]:
            raise ValueError(
                f"parameters names {unknown}, which are frozen or not in model.named_parameters(); "
                f"those are like {next(iter(parameters))!r}"
            )
        parameters = {name: p for name, p in parameters.items() if name in names}
    if not parameters:
        raise ValueError("parameters selects nothing; give names from model.named_parameters()")
    return {name: p for name, p in parameters.items() if p.numel()}


class Monitor:
    """Measures per-sample gradient norms and their SNR while an unmodified model trains.

    Call `step()` after the backward passes of each optimizer step.

    Args:
        reduction: how each backward's loss combines its samples, "mean" or "sum".
        variance: also report each parameter's mean and variance.
        every: measure one step in this many, starting with the first. The others run unhooked.
        parameters: names, or a predicate on the name. None is all that require grad.
        scaler: a GradScaler, whose factor is removed.
        batch_axis: the axis of the model's first tensor argument that counts samples.
        distributed: True merges over all ranks once torch.distributed is initialised, and each must
            then call `step()`. A process group merges over that; False keeps to this rank.

    Attributes:
        overflowed: how many measured steps gave no report because a gradient was not finite.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        *,
        reduction: str = "mean",
        variance: bool = False,
        every: int = 1,
        parameters: Iterable[str] | Callable[[str], bool] | None = None,
        scaler: Any = None,
        batch_axis: int = 0,
        distributed: Any = True,
    ) -> None:
        self._is_mean = one_of(reduction, "reduction", ("sum", "mean")) == 1
        self._every = whole_number(every, "every", 1)
        self._batch_axis = whole_number(batch_axis, "batch_axis", 0)
        if scaler is not None and not hasattr(scaler, "scale"):
            raise TypeError(
                f"scaler must be a GradScaler, not {scaler!r}; pass a fixed factor to step()"
            )
        self._wanted = (
            parameters
            if parameters is None or callable(parameters) or isinstance(parameters, str)
            else list(parameters)
        )
        self._model, self._variance = model, bool(variance)
        self._scaler, self._distributed = scaler, distributed
        self._own = OwnPasses()
        self._probes: dict[Any, Any] = {}
        self._hooks, self._forward = ExitStack(), ExitStack()
        self._closed = False
        self._steps = self.overflowed = 0
        self._signal = self._noise = 0.0
        self._begin_step()

    def _begin_step(self) -> None:
        self._hooks.close()
        self._tally: Tally | None = None
        self._refused: dict[str, str] = {}
        # A trace lives as long as its graph does. Each has the index of its pass once that starts.
        self._traces: weakref.WeakKeyDictionary[Trace, int | None] = weakref.WeakKeyDictionary()
        if self._closed or self._steps % self._every:
            return
        self._parameters = _selected(self._model, self._wanted)
        self._tally = Tally(self._parameters, self._variance)
        handles = [
            self._model.register_forward_pre_hook(_Hook(self._before_forward)),
            self._model.register_forward_hook(
                _Hook(self._after_forward), with_kwargs=True, always_call=True
            ),
        ]
        for name, parameter in self._parameters.items():
            hook = torch.utils.hooks.unserializable_hook(functools.partial(self._on_gradient, name))  # type: ignore[no-untyped-call]
            handles.append(parameter.register_hook(hook))  # type: ignore[no-untyped-call]
        for handle in handles:
            self._hooks.callback(handle.remove)

    def _is_tracing(self) -> bool:
        in_backward = torch._C._current_graph_task_id() != -1
        return torch.is_grad_enabled() and not self._own.depth and not in_backward

    def _before_forward(self, *_: Any) -> None:
        if self._is_tracing():
            self._forward.enter_context(visible_checkpoints())

    def _after_forward(self, _: Any, arguments: Any, keywords: Any, output: Any) -> None:
        self._forward.close()
        if not self._is_tracing():
            return
        axis = self._batch_axis
        inputs = list(_tensors([arguments, keywords]))
        outputs = [t for t in dict.fromkeys(_tensors(output)) if t.grad_fn is not None]
        samples = next((t.shape[axis] for t in inputs if t.ndim > axis), 0)
        anchors = [
            Anchor(
                t, axis if t.ndim > axis and t.shape[axis] == samples else t.shape.index(samples)
            )
            for t in outputs
            if samples and samples in t.shape
        ]
        if anchors:
            trace = Trace(anchors, samples, self._parameters, self._own, self._probes, inputs)
            self._traces[trace] = None

    def _on_gradient(self, name: str, arrived: Tensor | None) -> None:
        if self._own.depth or self._tally is None or arrived is None:
            return
        arrived, parameter = arrived.detach().to_dense(), self._parameters[name]
        with torch.no_grad():
            taken = [
                (trace, got)
                for trace in list(self._traces)
                if (got := trace.take(name, parameter, arrived))
            ]
            if len(taken) != 1:
                known = filter(None, (trace.reason_against(name) for trace in self._traces))
                self._refused[name] = next(known, _CALLED_TWICE if taken else _NOT_TRACED)
                return
            ((trace, (gradients, flags)),) = taken
            if (index := self._traces[trace]) is None:
                index = self._traces[trace] = self._tally.begin_pass(trace.samples)
            self._tally.add(
                index, name, gradients, arrived, trace.samples if self._is_mean else 1, flags
            )

    def _group(self) -> Any:
        if self._distributed is not True:
            return self._distributed or None
        several = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        return dist.group.WORLD if several else None

    def step(self, loss_scale: float = 1.0) -> Report | None:
        """Ends a step; call it before the optimizer's and the scaler's.

        `loss_scale` is any further factor on the loss, such as 1 / K with K accumulated batches.
        Returns None on a step that `every` skips, or whose gradients are not finite.
        """
        if self._closed:
            raise RuntimeError("this Monitor is closed; make a new one")
        if not isinstance(loss_scale, Real) or not 0 < float(loss_scale) < math.inf:
            raise ValueError(f"loss_scale must be a positive, finite number, not {loss_scale!r}")
        tally, refused = self._tally, self._refused
        self._steps += 1
        self._begin_step()
        if tally is None:
            return None
        scale: Tensor | float = float(loss_scale)
        if self._scaler is not None:
            device = next(iter(self._parameters.values())).device
            scale = self._scaler.scale(
                torch.full((), float(loss_scale), dtype=torch.float64, device=device)
            )
        with torch.no_grad():
            report = tally.report(scale, self._group(), refused)
        if report is None:
            self.overflowed += 1
            return None
        self._signal = _DECAY * self._signal + report.snr.signal
        self._noise = _DECAY * self._noise + report.snr.noise
        return report

    @property
    def noise_scale(self) -> float:
        """Noise / signal, each smoothed over about 20 measured steps. NaN before the first."""
        if self._signal > 0:
            return self._noise / self._signal
        return math.inf if self._noise else math.nan

    def state_dict(self) -> dict[str, int | float]:
        """Plain numbers, to be saved between steps."""
        counts = {"version": STATE_VERSION, "steps": self._steps, "overflowed": self.overflowed}
        return {**counts, "signal": self._signal, "noise": self._noise}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.get("version") != STATE_VERSION or not set(self.state_dict()) <= set(state):
            raise ValueError(
                f"state is not a whole Monitor.state_dict() of version {STATE_VERSION}; "
                "if it is a later one, upgrade gradvar"
            )
        counts = [whole_number(state[name], name, 0) for name in ("steps", "overflowed")]
        signal, noise = float(state["signal"]), float(state["noise"])
        if not math.isfinite(signal + noise) or noise < 0:
            raise ValueError("state is damaged: its signal and noise must be finite")
        (self._steps, self.overflowed), self._signal, self._noise = counts, signal, noise
        self._begin_step()

    def close(self) -> None:
        """Removes every hook."""
        self._closed = True
        self._begin_step()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
