"""One backward pass of a measured step: from its per-sample gradients to its statistics."""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from gradvar.torch._capture import (
    COMPLEX,
    UNMONITORED,
    Backward,
    Calls,
    NoPerSampleGradient,
    Terms,
    Unnormalised,
    Use,
    as_refusal,
    changes,
)
from gradvar.torch._collectives import all_reduce
from gradvar.torch._compat import engine
from gradvar.torch._measure import LEAST_LAZY_ENTRIES, Summed, fuse, kept, totals_of
from gradvar.torch._messages import Refusal
from gradvar.torch._optimizer import Scales
from gradvar.torch._parallel import is_distributed
from gradvar.torch._proof import Proof
from gradvar.torch._scale import Weight, Weights
from gradvar.torch._selection import Selection
from gradvar.torch._small import TINY, Norm, is_small
from gradvar.torch._stats import Batch, Statistics

_MOST_WAITING = 128  # nodes
_UNEVEN_SHARDS = (
    "the ranks divide their losses in different ways, and their gradients have gone to the shards "
    "together; make each pass's loss its own mean, over the same number of passes"
)
_HIDDEN_USE = (
    "a reentrant checkpoint uses it through a function that does not show it; checkpoint the "
    "module itself, or pass use_reentrant=False"
)


class Options(NamedTuple):
    """The Monitor's arguments of these names, and the parameters whose gradients were so `alike`
    in the last step that only moments give their noise."""

    reduction: str | None
    variance: bool
    fused: bool
    by_batches: bool
    scaler: Any
    sketch: int | None
    alike: frozenset[str] = frozenset()

    def has_moments(self, name: str) -> bool:
        return self.variance or name in self.alike


class Setup(NamedTuple):
    """What the passes of a step share. `proved` has the signatures of the graphs whose factors have
    been seen to add up."""

    options: Options
    selection: Selection
    calls: Calls
    scales: Scales | None
    proved: set[Any]


class Totals:
    """Of some passes."""

    def __init__(self, options: Options) -> None:
        self.statistics = Statistics(options.has_moments, options.sketch)
        world = dist.get_world_size() if is_distributed() else 1
        self.weights = Weights(options.reduction, world)
        self.loss_scale: Tensor | float = 1.0  # a scaler's, from before its update()
        self.words, self.proved = "", set[Any]()

    def common_factor(self, loss_scale: float | None, group: Any, is_sharded: bool) -> float:
        """What all ranks' gradients still lack. If it differs, each takes its own now."""
        statistics, own = self.statistics, self.weights.final(loss_scale)
        rows = [[statistics.samples, *own]]
        if group is not None:
            # A rank without samples has seen no scaler, so that goes into the factor.
            own = own[0] / float(self.loss_scale), own[1] / float(self.loss_scale)
            self.loss_scale = 1.0
            table = torch.zeros(dist.get_world_size(group), 3, dtype=torch.float64)
            table[dist.get_rank(group)] = table.new_tensor([statistics.samples, *own])
            table = table.to(statistics.device)
            all_reduce(table, group)
            rows = table.tolist()
        mean = sum(samples for samples, _, _ in rows) / len(rows)
        factors = [fixed + each * mean for samples, fixed, each in rows if samples] or [1.0]
        if math.isclose(min(factors), max(factors), rel_tol=1e-9):
            return factors[0]
        if is_sharded:
            raise Refusal(dict.fromkeys(statistics.parameters, _UNEVEN_SHARDS))
        statistics.scale(own[0] + own[1] * mean or 1)
        return 1.0


class Pass:
    """One backward pass. Its statistics join the step's only if it comes to its end."""

    def __init__(
        self,
        setup: Setup,
        request: engine.Request,
        parameters: Mapping[str, Tensor],
        totals: Totals,
    ) -> None:
        self._setup, self._parameters, self.totals = setup, parameters, totals
        self._names, self._numbers = list(parameters), dict(zip(parameters, itertools.count()))
        self.accumulates = request.accumulates
        self.statistics = Statistics(setup.options.has_moments, setup.options.sketch)
        self.arrived: set[str] = set()
        self.offered: set[str] = set()  # those whose gradient was None
        self._taken: set[str] = set()  # before their gradient has arrived
        self._held: dict[str, Tensor] = {}  # sums that may still grow
        self._norms: dict[str, Tensor] = {}
        self._is_whole = setup.options.by_batches
        self._proof: Proof | None = None
        self._waiting: list[tuple[Tensor, list[Use]]] = []
        self._queued: dict[str, Tensor | None] = {}  # with the gradient that must arrive

    def begin(self, request: engine.Request, around: contextlib.ExitStack) -> bool:
        """Whether it has to do with the model."""
        leaves = dict.fromkeys(self._setup.selection.ids, UNMONITORED)
        asked = {id(each) for each in request.inputs}
        monitored = zip(map(id, self._parameters.values()), itertools.count())
        leaves.update(each for each in monitored if not asked or each[0] in asked)
        device, fuses = next(iter(self._parameters.values())).device, self._setup.options.fused
        self.backward = backward = Backward(request.roots, leaves, device, fuses, self)
        around.callback(backward.close)
        loss = backward.read_loss(self._setup.calls)
        self.is_left_out, self._tokens = loss.is_left_out, loss.tokens
        if not backward.reaches_parameters or self.is_left_out:
            return self.is_left_out
        if backward.operations not in self._setup.proved and not self._is_whole:
            self._proof = Proof()
        try:
            backward.follow_loss(request.gradients, self._is_whole)
        except Exception as error:
            backward.refuse(error)
        return True

    @property
    def _is_batch(self) -> bool:
        samples = self.backward.samples
        return self._is_whole or (samples is not None and samples.claims is None)

    @functools.cached_property
    def weight(self) -> Weight:
        return self.totals.weights.of(self.backward.scaling, self.backward.count)

    @functools.cached_property
    def _batch(self) -> Batch:
        backward = self.backward
        return Batch(backward.identity(), backward.count, self._is_batch, self._parameters)

    def _scale_of(self, name: str) -> Tensor | None:
        scales = self._setup.scales
        if scales is None:
            return None
        scale, is_blank = scales.of(name)
        self.statistics.is_early |= scale is None
        if is_blank is not None:
            self.statistics.blank[name] = is_blank
        return scale

    def fuse(self, parameter: int, terms: Terms) -> tuple[Tensor, Terms]:
        name, scale = self._names[parameter], None
        with contextlib.suppress(NoPerSampleGradient):  # it is refused when its gradient arrives
            scale = self._scale_of(name)
        has_moments = self.statistics.has_moments(name)
        total, found = fuse(terms.built(), self.weight.factor, has_moments, scale)
        return total, terms._replace(statistics=found)

    def is_queued(self, parameter: int, entries: int) -> bool:
        if self._proof or self._setup.scales or not self.backward.arrives_once(parameter):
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
        table, found, norms = self.statistics.include(self._batch), [], []
        flags: list[Tensor] = []
        try:
            for gradient, uses in waiting:
                table.require_device(gradient := gradient.detach().to_dense())
                norm = None
                for parameter, descriptor, inputs, _ in uses:  # a weight comes before its bias
                    name = self._names[parameter]
                    if isinstance(inputs, Unnormalised):
                        term = descriptor.term(inputs.inputs, gradient, flags)
                        norms.append(norm := Norm([name], term, descriptor.statistics(inputs)))
                    else:
                        inputs = descriptor.layer.conformed(inputs, gradient)
                        term = descriptor.term(inputs, gradient, flags)
                        norm.names.append(name) if norm else found.append((name, (term,)))
                    table.filled.add(name)
                    if flags:
                        self.statistics.flag({name: flags.pop()})
            self.statistics.small(self._batch, self.weight.factor).add(found, norms)
        except Exception as error:
            self.backward.refuse(error)

    def measure(self, parameter: int, gradient: Tensor) -> None:
        self._taken.add(self._names[parameter])
        self._measure(self._names[parameter], gradient, None)

    def receive(self, name: str, gradient: Tensor | None) -> Tensor | None:
        """It gives the gradient that is to take this one's place, if any."""
        if gradient is None:
            self.offered.add(name)
            return None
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
            scale = self._scale_of(name) if self._setup.scales else None
            self.statistics.add(self._batch, name, gradients, total, self.weight.factor, scale)
        except Exception as error:
            self.statistics.refused[name] = as_refusal(error)

    def _hold(self, name: str, gradient: Tensor) -> None:
        try:
            if gradient.is_complex():
                raise NoPerSampleGradient(COMPLEX)
            if self._is_batch and self._setup.options.sketch and self.backward.count:
                self.statistics.sketch_batch(self._batch, name, gradient, self.weight.factor)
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
            self.statistics.add_batch(self._batch, sums, self.weight.factor, self.backward.dtypes)
        else:
            for name, total in held.items():
                self._measure(name, total, total)
        self.statistics.catch_up()

    def abandon(self) -> None:
        if "weight" in vars(self):
            self.totals.weights.forget(self.weight)

    def finish(self) -> None:
        backward, statistics, totals = self.backward, self.statistics, self.totals
        self.catch_up(self._held)
        if backward.refusal:
            statistics.refused |= dict.fromkeys(self.arrived, backward.refusal)
        if self._proof:
            statistics.flag(self._proof.flags())
            totals.proved.add(backward.operations)
        for flag in backward.flags:
            statistics.flag(dict.fromkeys(self.arrived, flag))
        if backward.count and not backward.refusal:
            # Samples count even if none of them went to, say, the one expert that is monitored.
            if not totals.statistics.has(self._batch):
                totals.weights.count(self.weight)
                totals.statistics.tokens += self._tokens
            statistics.include(self._batch)
            totals.words = backward.samples.words if backward.samples else ""
            if (scaler := self._setup.options.scaler) is not None:
                one = torch.ones((), dtype=torch.float64, device=statistics.device)
                totals.loss_scale = scaler.scale(one)
            elif backward.scaling.loss_scale is not None:
                totals.loss_scale = backward.scaling.loss_scale
        totals.statistics.merge(statistics)
