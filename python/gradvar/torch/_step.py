"""The backward passes of one measured step: which of them count, and what each brings."""

import contextlib
import functools
import threading
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gradvar.torch._capture import Backward, NoPerSampleGradient, as_refusal
from gradvar.torch._compat import engine, tensors, uncompiled
from gradvar.torch._parallel import Layout, is_dtensor
from gradvar.torch._pass import Pass, Setup, Totals

_HALF_SCATTERED = (
    "a backward pass failed after a part of its gradients had gone to their shards; the next step "
    "starts afresh"
)
_BYPASSED = (
    "a custom backward adds to its .grad or .main_grad itself; have it return that gradient "
    "instead, or leave these parameters out"
)
_PARTLY_CLEARED = (
    "zero_grad() threw away its gradient from an earlier pass of this step, but not all the "
    "others; run that pass under `with monitor.paused():`, or call step() after it"
)


class Step:
    """
    Attributes:
        objection: why it cannot be measured at all. All ranks come to the same.
    """

    def __init__(self, setup: Setup) -> None:
        self._setup, self.scales = setup, setup.scales
        self.objection: str | None = None
        self._backwards, self._grads = Totals(setup.options), Totals(setup.options)
        self._has_backward = False
        self._running: dict[int, Pass] = {}  # by the engine's number, nested passes included
        self._left: dict[str, tuple[Tensor, int]] = {}  # whose .grad a pass left at that version
        self._half_scattered: set[int] = set()  # passes that the shards hold a part of
        self._lock = threading.Lock()

    @property
    def totals(self) -> Totals:
        """Beside a backward(), autograd.grad serves a penalty or a log, and not the update."""
        totals = self._backwards if self._has_backward else self._grads
        if self._half_scattered:
            refusal = NoPerSampleGradient(_HALF_SCATTERED)
            totals.statistics.refused |= dict.fromkeys(self._setup.selection.layouts, refusal)
        return totals

    @property
    def running(self) -> Pass | None:
        return self._running.get(engine.running_pass())

    def enter(
        self,
        request: engine.Request,
        parameters: Mapping[str, Tensor],
        around: contextlib.ExitStack,
    ) -> None:
        """Before a pass that is no part of another."""
        if request.accumulates:
            with self._lock:
                self._forget_cleared()
        totals = self._backwards if request.accumulates else self._grads
        new = Pass(self._setup, request, parameters, totals)
        before = {name: _version(p.grad) for name, p in parameters.items() if p.grad is not None}
        if new.begin(request, around):
            self.join(new, request, around)
            if not new.is_left_out:
                around.push(functools.partial(self._end, new, parameters, before))

    def fail(self, refusal: NoPerSampleGradient) -> None:
        """For a pass that could not even be read."""
        self._has_backward = True
        self._backwards.statistics.refused |= dict.fromkeys(self._setup.selection.latest, refusal)

    def join(self, running: Pass, request: engine.Request, around: contextlib.ExitStack) -> None:
        """The engine tells its number for a pass only once that runs."""
        numbers: list[int] = []

        @uncompiled
        def note(_: Any) -> None:
            numbers.append(engine.running_pass())
            self._running[numbers[-1]] = running

        for node, _ in Backward.edges_of(request.roots):
            around.enter_context(node.register_prehook(note))
        around.callback(lambda: [self._running.pop(each, None) for each in numbers])

    def _end(
        self,
        ended: Pass,
        parameters: Mapping[str, Tensor],
        before: Mapping[str, Any],
        failure: Any,
        *_: Any,
    ) -> None:
        if failure:
            return ended.abandon()
        self._half_scattered.discard(id(ended))
        totals = ended.totals
        with self._lock, torch.no_grad():
            try:
                ended.backward.streams.in_order(ended.finish)()
            except Exception as error:
                totals.statistics.refused |= dict.fromkeys(parameters, as_refusal(error))
            bypassed = (
                name
                for name in ended.offered - ended.arrived
                if _is_written(parameters[name], before.get(name))
            )
            totals.statistics.refused |= dict.fromkeys(bypassed, NoPerSampleGradient(_BYPASSED))
            if ended.accumulates:
                self._has_backward = True
                holders = {name: self._setup.selection.holder(name) for name in ended.arrived}
                self._left |= {
                    n: (p, tensors.version(p.grad))
                    for n, p in holders.items()
                    if p.grad is not None
                }

    def _forget_cleared(self) -> None:
        """The passes that zero_grad() has thrown away are no part of the update."""
        cleared = [
            name for name, (p, version) in self._left.items() if _is_cleared(p.grad, version)
        ]
        if cleared and len(cleared) == len(self._left):
            self._backwards, self._left = Totals(self._setup.options), {}
        elif cleared:
            gone = [name for name in cleared if self._left[name][0].grad is None]
            self._backwards.statistics.refused |= dict.fromkeys(
                gone, NoPerSampleGradient(_PARTLY_CLEARED)
            )

    def scatter(self, running: Pass, layouts: Mapping[str, Layout]) -> None:
        """When a pass is done with these sharded parameters."""
        with torch.no_grad():
            is_counted = running.accumulates and not running.is_left_out
            if is_counted:
                running.catch_up(layouts)
                self._half_scattered.add(id(running))
            if self.scales:
                self.scales.release(layouts)
            self._backwards.statistics.scatter(layouts, running.statistics if is_counted else None)


def _version(gradient: Tensor) -> tuple[int, int]:
    return id(gradient), tensors.version(gradient)


def _is_written(parameter: Tensor, before: Any) -> bool:
    """For one to which autograd brought nothing. Megatron's layers keep a gradient of their own."""
    is_changed = parameter.grad is not None and _version(parameter.grad) != before
    return is_changed or hasattr(parameter, "main_grad")


def _is_cleared(gradient: Any, version: int) -> bool:
    if gradient is None or tensors.version(gradient) == version:
        return gradient is None
    local = gradient.to_local() if is_dtensor(gradient) else gradient
    return not local.to_dense().any()
