"""The backward passes of one step: which of them count, and what each brings."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from gradvar.per_sample import PerSampleGradients
from gradvar.torch._capture import (
    CALLED_TWICE,
    Backward,
    Shared,
    Trace,
    Unsupported,
    reason_for,
    uncompiled,
)
from gradvar.torch._measure import Fused, fuse
from gradvar.torch._optimizer import Scales
from gradvar.torch._parallel import Layout
from gradvar.torch._tally import Tally

_NOT_TRACED = (
    "the gradient does not come from a monitored call of the model with one output entry per "
    "sample. Call model(x) itself, once per backward(), and return a tensor with the samples on "
    "batch_axis. If compiled code calls the model, make the Monitor before that first runs"
)
_HALF_SCATTERED = (
    "a backward pass failed after a part of its gradients had gone to their shards; the next step "
    "starts afresh"
)
_HIDDEN_USE = (
    "a reentrant checkpoint uses it through a function that does not show it; checkpoint the "
    "module itself, or pass use_reentrant=False"
)


def _is_accumulated() -> bool:
    """In a parameter's hook: whether the pass is a backward(), and not autograd.grad."""
    try:
        return torch._C._will_engine_execute_node(torch._C._current_autograd_node())
    except RuntimeError:  # its answer under autograd.grad
        return False


class Pass(Backward):
    """One backward pass. Its tally joins the step's only if it comes to its end.

    Attributes:
        accumulates: whether it is a backward(), which adds to .grad.
        objection: why a call of the model that it has reached could not be traced.
        is_excused: whether it has reached a call that is not to be counted.
        is_over: whether it has come to its end.
        arrived: the parameters that it has reached.
    """

    def __init__(self, variance: bool, is_mean: bool, scales: Scales | None) -> None:
        super().__init__()
        self._scales = scales
        self.number = torch._C._current_graph_task_id()
        self.tally, self._variance, self._is_mean = Tally(variance), variance, is_mean
        # This guess stands only if no parameter is reached.
        self.accumulates = bool(torch.autograd._is_checkpoint_valid())  # type: ignore[no-untyped-call]
        self.objection: str | None = None
        self.is_excused = self.is_over = False
        self.arrived: dict[str, Tensor] = {}
        self._held: dict[str, Tensor] = {}  # sums that may still grow, or still find their call
        self._fed: Trace | None = None

    @property
    def is_ignored(self) -> bool:
        return self.is_excused and not self.traces and not self.objection

    def is_continued(self) -> bool:
        """Whether the pass that is starting is a part of this one, though no trace has said so."""
        return False

    def _scale_of(self, name: str) -> Tensor | None:
        scale = self._scales.of(name) if self._scales else None
        self.tally.is_early |= self._scales is not None and scale is None
        return scale

    def fuse(self, name: str, gradients: PerSampleGradients) -> tuple[Tensor, Fused]:
        scale = None
        with contextlib.suppress(Unsupported):  # it is refused when its gradient arrives
            scale = self._scale_of(name)
        return fuse(gradients, len(gradients) if self._is_mean else 1, self._variance, scale)

    def receive(self, name: str, parameter: Tensor, gradient: Tensor) -> None:
        if torch.is_grad_enabled():  # under create_graph
            with torch.no_grad():
                return self.receive(name, parameter, gradient.detach())
        if not self.arrived:
            self.accumulates = _is_accumulated()
        is_again, self.arrived[name] = name in self.arrived, parameter
        self._take_in(name, parameter, gradient, is_again)

    def _take_in(self, name: str, parameter: Tensor, gradient: Tensor, is_again: bool) -> None:
        if name in self._held:
            self._held[name] = self._held[name].to_dense() + gradient
        elif self.is_ignored:
            return
        elif is_again:
            self.tally.refused[name] = _HIDDEN_USE
        elif self.traces and all(trace.arrives_once(parameter) for trace in self.traces):
            self._count(name, gradient)
        else:
            self._held[name] = gradient.clone()

    def taker(self, trace: Trace, name: str) -> Callable[[Shared, Tensor], None]:
        return lambda shared, gradient: self._count(name, gradient, (trace, shared.of_parameter()))

    def _count(
        self, name: str, gradient: Tensor, early: tuple[Trace, Shared] | None = None
    ) -> None:
        try:
            if self.objection or not self.traces:
                raise Unsupported(self.objection or _NOT_TRACED)
            trace, shared = early or self.take(self.arrived[name], gradient)
            if shared.parts and (self._fed or trace) is not trace:
                raise Unsupported(CALLED_TWICE)
            if shared.parts:
                self._fed = trace
            factor, scale = trace.samples if self._is_mean else 1, self._scale_of(name)
            self.tally.add(trace, name, shared, gradient, factor, scale)
        except Exception as error:
            self.tally.refused[name] = reason_for(error)

    def count_held(self, names: Iterable[str]) -> None:
        for name in [name for name in names if name in self._held]:
            self._count(name, self._held.pop(name))

    def finish(self) -> None:
        self.count_held(self._held)
        self.tally.catch_up()
        # Samples count even if none of them went to, say, the one expert that is monitored.
        for trace in [self._fed] if self._fed else self.traces:
            self.tally.include(trace)


class Passes:
    """Those of one measured step.

    Attributes:
        discarded: each is true if zero_grad() threw away a pass that was counted.
    """

    def __init__(
        self, kind: type[Pass], variance: bool, is_mean: bool, scaler: Any, scales: Scales | None
    ) -> None:
        self._kind, self.scales = kind, scales
        self._variance, self.is_mean, self._scaler = variance, is_mean, scaler
        # Autograd owns each pass through its last callback, and so lets go of one that fails.
        self._running: weakref.WeakValueDictionary[int, Backward] = weakref.WeakValueDictionary()
        self._backwards, self._grads = Tally(variance), Tally(variance)
        self._has_backward = self._is_sharded = False
        self._witness: tuple[Tensor, int] | None = None  # a parameter, and its .grad's version
        self._scale: Tensor | None = None
        self.discarded: list[Tensor | bool] = []
        self._half_scattered: set[int] = set()  # passes that the shards hold a part of

    @property
    def tally(self) -> Tally:
        """Beside a backward(), autograd.grad serves a penalty or a log, and not the update."""
        has_grads = self._grads.parameters or self._grads.refused
        return self._grads if has_grads and not self._has_backward else self._backwards

    @property
    def objection(self) -> str | None:
        return _HALF_SCATTERED if self._half_scattered else None

    def scale(self, device: torch.device) -> Tensor | float:
        """The scaler's factor when this was first asked, since its update() may precede step()."""
        if self._scale is None and self._scaler is not None:
            self._scale = self._scaler.scale(torch.ones((), dtype=torch.float64, device=device))
        return 1.0 if self._scale is None else self._scale

    def current(self, outer: Backward | None = None) -> Pass:
        """The running pass. With `outer`, that is told to be a part of it."""
        task = torch._C._current_graph_task_id()
        if outer is not None:
            self._running[task] = outer
        running = self._running.get(task)
        if running is None:
            new = self._kind(self._variance, self.is_mean, self.scales)
            others = [p for p in self._running.values() if isinstance(p, Pass) and not p.is_over]
            # A reentrant checkpoint in a call that is left out runs a pass inside that call's.
            new.is_excused = any(each.is_ignored for each in others)
            own = others[-1] if others and others[-1].is_continued() else new
            running = self._running.setdefault(task, own)  # each device's hooks have a thread
            if running is new:
                end = functools.partial(self._end, new, self._was_cleared())
                torch.autograd.Variable._execution_engine.queue_callback(end)
        assert isinstance(running, Pass)
        return running

    def scatter(self, running: Pass, layouts: Mapping[str, Layout]) -> None:
        """When a pass is done with these sharded parameters."""
        with torch.no_grad():
            self._is_sharded = True
            running.count_held(layouts)
            running.tally.catch_up()
            if self.scales:
                self.scales.release(layouts)
            is_counted = running.accumulates and not running.is_over
            if is_counted:
                self._half_scattered.add(running.number)
            self._backwards.scatter(layouts, running.tally if is_counted else None)

    def _was_cleared(self) -> Tensor | bool:
        if self._witness is None or self._is_sharded:  # FSDP takes the gradients away itself
            return False
        gradient, version = self._witness[0].grad, self._witness[1]
        return gradient is None or (gradient._version != version and ~gradient.any())

    @uncompiled
    def _end(self, ended: Pass, was_cleared: Tensor | bool) -> None:
        ended.is_over = True
        self._half_scattered.discard(ended.number)
        if ended.is_ignored or not (ended.arrived or ended.accumulates):
            return
        total = self._backwards if ended.accumulates else self._grads
        first = next(iter(ended.arrived.values()), None)
        try:
            with torch.no_grad():
                ended.finish()
                total.merge(ended.tally)
            if first is not None:
                self.scale(first.device)
        except Exception as error:
            names = ended.arrived or ended.tally.parameters
            total.refused |= dict.fromkeys(names, reason_for(error))
        if ended.accumulates and first is not None:
            self._has_backward = True
            self.discarded.append(was_cleared)
            self._witness = None if first.grad is None else (first, first.grad._version)
