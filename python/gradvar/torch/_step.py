"""The backward passes of one measured step: which of them count, and what each brings."""

import contextlib
import functools
import itertools
import threading
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradvar.torch._capture import (
    COMPLEX,
    UNMONITORED,
    Backward,
    Calls,
    NoPerSampleGradient,
    Terms,
    Use,
    as_refusal,
    changes,
)
from gradvar.torch._compat import engine, tensors, uncompiled
from gradvar.torch._measure import LEAST_LAZY_ENTRIES, Summed, fuse, kept, totals_of
from gradvar.torch._optimizer import Scales
from gradvar.torch._parallel import Layout, is_distributed
from gradvar.torch._proof import Proof
from gradvar.torch._scale import Weight, Weights
from gradvar.torch._selection import Selection
from gradvar.torch._small import TINY, is_small
from gradvar.torch._stats import Batch, Statistics

_MOST_WAITING = 128  # nodes
_HALF_SCATTERED = (
    "a backward pass failed after a part of its gradients had gone to their shards; the next step "
    "starts afresh"
)
_HIDDEN_USE = (
    "a reentrant checkpoint uses it through a function that does not show it; checkpoint the "
    "module itself, or pass use_reentrant=False"
)
_BYPASSED = (
    "a custom backward adds to its .grad or .main_grad itself; have it return that gradient "
    "instead, or leave these parameters out"
)
_PARTLY_CLEARED = (
    "zero_grad() threw away its gradient from an earlier pass of this step, but not all the others; "
    "run that pass under `with monitor.paused():`, or call step() after it"
)


class Options(NamedTuple):
    """The Monitor's arguments of these names."""

    reduction: str | None
    variance: bool
    fused: bool
    by_batches: bool
    scaler: Any


class Totals:
    """Of some passes."""

    def __init__(self, options: Options) -> None:
        self.statistics = Statistics(options.variance)
        self.weights = Weights(
            options.reduction, torch.distributed.get_world_size() if is_distributed() else 1
        )
        self.loss_scale: Tensor | float = 1.0  # a scaler's, from before its update()
        self.words = ""


class Pass:
    """One backward pass. Its statistics join the step's only if it comes to its end."""

    def __init__(
        self,
        step: "Step",
        request: engine.Request,
        parameters: Mapping[str, Tensor],
        totals: Totals,
    ) -> None:
        self._step, self._parameters, self._totals = step, parameters, totals
        self._names, self._numbers = list(parameters), dict(zip(parameters, itertools.count()))
        self.accumulates, self.statistics = request.accumulates, Statistics(step.options.variance)
        self.arrived: set[str] = set()
        self.offered: set[str] = set()  # those whose gradient was None
        self._taken: set[str] = set()  # before their gradient has arrived
        self._held: dict[str, Tensor] = {}  # sums that may still grow
        self._norms: dict[str, Tensor] = {}
        self._is_whole = step.options.by_batches
        self._proof: Proof | None = None
        self._waiting: list[tuple[Tensor, list[Use]]] = []
        self._queued: dict[str, Tensor | None] = {}  # with the gradient that must arrive

    def begin(self, request: engine.Request, around: contextlib.ExitStack) -> bool:
        """Whether it has to do with the model."""
        leaves = dict.fromkeys(self._step.selection.ids, UNMONITORED)
        asked = {id(each) for each in request.inputs}
        monitored = zip(map(id, self._parameters.values()), itertools.count())
        leaves.update(each for each in monitored if not asked or each[0] in asked)
        self.backward = backward = Backward(request.roots, leaves, self._step.options.fused, self)
        around.callback(backward.close)
        loss = backward.read_loss(self._step.calls)
        self.is_left_out = loss.is_left_out
        if not backward.reaches_parameters or self.is_left_out:
            return self.is_left_out
        if backward.operations not in self._step.proved and not self._is_whole:
            self._proof = Proof()
        try:
            backward.follow_loss(self._is_whole)
        except Exception as error:
            backward.refuse(error)
        return True

    @property
    def _is_batch(self) -> bool:
        samples = self.backward.samples
        return self._is_whole or (samples is not None and samples.claims is None)

    @functools.cached_property
    def weight(self) -> Weight:
        return self._totals.weights.of(self.backward.scaling, self.backward.count)

    @functools.cached_property
    def _batch(self) -> Batch:
        return Batch(
            self.backward.identity(), self.backward.count, self._is_batch, self._parameters
        )

    def _scale_of(self, name: str) -> Tensor | None:
        scales = self._step.scales
        scale = scales.of(name) if scales else None
        self.statistics.is_early |= scales is not None and scale is None
        return scale

    def fuse(self, parameter: int, terms: Terms) -> tuple[Tensor, Terms]:
        scale = None
        with contextlib.suppress(NoPerSampleGradient):  # it is refused when its gradient arrives
            scale = self._scale_of(self._names[parameter])
        total, found = fuse(terms.built(), self.weight.factor, self._step.options.variance, scale)
        return total, terms._replace(statistics=found)

    def is_queued(self, parameter: int, entries: int) -> bool:
        if self._proof or self._step.scales or not self.backward.arrives_once(parameter):
            return False
        return is_small(self.backward.count, self._parameters[self._names[parameter]], entries)

    def queue(self, gradient: Tensor, uses: list[Use]) -> None:
        """Between a CPU's kernels this code is cold, and several times as slow as in a loop. So
        tiny factors wait, the gradient as a copy, which no hook can change."""
        for parameter, _, _, sent in uses:
            self._queued[self._names[parameter]] = sent
        waits = gradient.numel() <= TINY and gradient.is_cpu
        self._waiting.append((gradient.clone() if waits else gradient, uses))
        if not waits or len(self._waiting) >= _MOST_WAITING:
            self.flush()

    def flush(self) -> None:
        waiting, self._waiting = self._waiting, []
        if not waiting:
            return
        table, found, flags = self.statistics.include(self._batch), [], list[Tensor]()
        try:
            for gradient, uses in waiting:
                table.require_device(gradient := gradient.detach().to_dense())
                for parameter, descriptor, inputs, _ in uses:
                    inputs = (
                        inputs if inputs is None else descriptor.layer.conformed(inputs, gradient)
                    )
                    found.append(
                        (self._names[parameter], (descriptor.term(inputs, gradient, flags),))
                    )
                    if flags:
                        self.statistics.flag({found[-1][0]: flags.pop()})
            self.statistics.small(self._batch, self.weight.factor).add(found)
            table.filled.update(name for name, _ in found)
        except Exception as error:
            self.backward.refuse(error)

    def measure(self, parameter: int, gradient: Tensor) -> None:
        self._taken.add(self._names[parameter])
        self._measure(self._names[parameter], gradient, None)

    def receive(self, name: str, gradient: Tensor | None) -> Tensor | None:
        """It gives the gradient that is to take this one's place, if any."""
        if gradient is None:
            return self.offered.add(name)
        if name in self._queued and name not in self.arrived:
            self.arrived.add(name)
            if (sent := self._queued.pop(name)) is not None:
                for flag in changes(sent, gradient):
                    self.statistics.flag({name: flag})
            return None
        if torch.is_grad_enabled():  # under create_graph
            with torch.no_grad():
                return self.receive(name, gradient.detach())
        if self.is_left_out or (number := self._numbers.get(name)) is None:
            return None
        real = self.backward.settle(number, gradient)
        gradient, is_again = gradient if real is None else real, name in self.arrived
        self.arrived.add(name)
        if is_again and name not in self._held:
            self.statistics.refused[name] = NoPerSampleGradient(_HIDDEN_USE)
        elif self._is_batch or not self.backward.arrives_once(number):
            self._hold(name, gradient)
        elif name not in self._taken:
            self._measure(name, gradient, gradient)
        return real

    def _measure(self, name: str, total: Tensor, arrived: Tensor | None) -> None:
        try:
            gradients = self.backward.take(self._numbers[name], arrived)
            if self._proof and gradients.parts:
                self._proof.add(name, gradients, total)
            scale = self._scale_of(name) if self._step.scales else None
            self.statistics.add(self._batch, name, gradients, total, self.weight.factor, scale)
        except Exception as error:
            self.statistics.refused[name] = as_refusal(error)

    def _hold(self, name: str, gradient: Tensor) -> None:
        try:
            if gradient.is_complex():
                raise NoPerSampleGradient(COMPLEX)
            if self._is_batch and (scale := self._scale_of(name)) is not None:
                gradient = gradient.to_dense() * scale
            if name in self._held:
                gradient = self._held[name].to_dense() + gradient
            # A large one is in the CPU's cache now. The others are quicker in one call.
            if self._is_batch and gradient.numel() >= LEAST_LAZY_ENTRIES and gradient.is_cpu:
                self._norms[name] = totals_of([Summed.whole(gradient)], gradient.device)[0]
            self._held[name] = kept(gradient)
        except Exception as error:
            self.statistics.refused[name] = as_refusal(error)

    def catch_up(self, names: Iterable[str]) -> None:
        """Finishes all that has been put off for these."""
        self.flush()
        held = {name: self._held.pop(name) for name in list(names) if name in self._held}
        if held and self._is_batch and not self.backward.refusal:
            if rest := {n: Summed.whole(each) for n, each in held.items() if n not in self._norms}:
                norms = totals_of([*rest.values()], next(iter(held.values())).device)
                self._norms.update(zip(rest, norms, strict=True))
            sums = {name: (total, self._norms.pop(name)) for name, total in held.items()}
            self.statistics.add_batch(self._batch, sums, self.weight.factor)
        else:
            for name, total in held.items():
                self._measure(name, total, total)
        self.statistics.catch_up()

    def finish(self) -> None:
        backward, statistics, totals = self.backward, self.statistics, self._totals
        self.catch_up(self._held)
        if backward.refusal:
            statistics.refused |= dict.fromkeys(self.arrived, backward.refusal)
        if self._proof:
            statistics.flag(self._proof.flags())
            self._step.proving.add(backward.operations)
        for flag in backward.flags:
            statistics.flag(dict.fromkeys(self.arrived, flag))
        if backward.count and not backward.refusal:
            # Samples count even if none of them went to, say, the one expert that is monitored.
            if not totals.statistics.has(self._batch):
                totals.weights.passes.append(self.weight)
            statistics.include(self._batch)
            totals.words = (
                "whole batches"
                if self._is_batch or not backward.samples
                else backward.samples.words
            )
            scaler, device = self._step.options.scaler, next(iter(self._parameters.values())).device
            if scaler is not None:
                totals.loss_scale = scaler.scale(torch.ones((), dtype=torch.float64, device=device))
            elif backward.scaling.loss_scale is not None:
                totals.loss_scale = backward.scaling.loss_scale
        totals.statistics.merge(statistics)


class Step:
    """
    Attributes:
        objection: why it cannot be measured at all. All ranks come to the same.
        proved: the sets of operations whose plans have been seen to add up, in earlier steps.
    """

    def __init__(
        self,
        options: Options,
        selection: Selection,
        calls: Calls,
        scales: Scales | None,
        proved: set[Any],
    ) -> None:
        self.options, self.selection, self.calls, self.scales = options, selection, calls, scales
        self.proved, self.proving = proved, set[Any]()
        self.objection: str | None = None
        self._backwards, self._grads, self._has_backward = Totals(options), Totals(options), False
        self._running: dict[int, Pass] = {}  # by the engine's number, nested passes included
        self._left: dict[
            str, tuple[Tensor, int | None]
        ] = {}  # each .grad, as the last pass left it
        self._half_scattered: set[int] = set()  # passes that the shards hold a part of
        self._lock = threading.Lock()

    @property
    def totals(self) -> Totals:
        """Beside a backward(), autograd.grad serves a penalty or a log, and not the update."""
        totals = self._backwards if self._has_backward else self._grads
        if self._half_scattered:
            refusal = NoPerSampleGradient(_HALF_SCATTERED)
            totals.statistics.refused |= dict.fromkeys(self.selection.layouts, refusal)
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
            self._forget_cleared()
        new = Pass(
            self, request, parameters, self._backwards if request.accumulates else self._grads
        )
        before = {name: _version(p.grad) for name, p in parameters.items() if p.grad is not None}
        if new.begin(request, around):
            self.join(new, request, around)
            if not new.is_left_out:
                around.push(functools.partial(self._end, new, parameters, before))

    def fail(self, refusal: NoPerSampleGradient) -> None:
        """For a pass that could not even be read."""
        self._has_backward = True
        self._backwards.statistics.refused |= dict.fromkeys(self.selection.latest, refusal)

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
            return
        self._half_scattered.discard(id(ended))
        totals = self._backwards if ended.accumulates else self._grads
        with self._lock, torch.no_grad():
            try:
                ended.finish()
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
                holders = {name: self.selection.holder(name) for name in ended.arrived}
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
            self._backwards, self._left = Totals(self.options), {}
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


def _is_cleared(gradient: Any, version: int | None) -> bool:
    if gradient is None or tensors.version(gradient) == version:
        return gradient is None
    return (
        not (gradient.to_local() if hasattr(gradient, "placements") else gradient).to_dense().any()
    )
