"""One backward pass, from its roots to each parameter's per-sample gradients."""

import contextlib
import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.utils.hooks import RemovableHandle

from gradvar.torch._capture import flow, ops
from gradvar.torch._capture.eager import EagerRun
from gradvar.torch._capture.flow import Delivery
from gradvar.torch._capture.graph import DATA, ROOT, AutogradGraph, Graph, Link, Output
from gradvar.torch._capture.layers import Descriptor
from gradvar.torch._capture.loss import Calls, Loss, Samples, Scaling, numbers, scaling_of, unequal
from gradvar.torch._capture.node import NoPerSampleGradient, as_refusal
from gradvar.torch._capture.parts import PerSample, Terms
from gradvar.torch._capture.sample_index import SampleIndex
from gradvar.torch._capture.streams import Streams

COMPLEX = "gradvar measures real parameters only; store it as two real ones"
_IDENTITY = "gradvar: number"

# Not zero, so that a hook which rescales it is noticed. Tiny, so that it hides no gap beside it.
_PLACEHOLDER = 2.0**-40


# A parameter, its descriptor, what its layer has read, and its gradient if that has to be checked.
Use = tuple[int, Descriptor, Any, Tensor | None]


class Consumer(Protocol):
    def is_queued(self, parameter: int, entries: int) -> bool:
        """Whether it wants the tensors of a sole use, whose output has so many entries."""

    def queue(self, gradient: Tensor, uses: list[Use]) -> None:
        """Takes those of one node."""

    def flush(self) -> None:
        """Is done with all that it has taken."""

    def fuse(self, parameter: int, terms: Terms) -> tuple[Tensor, Terms]:
        """Their sum, and the same with their statistics."""

    def measure(self, parameter: int, gradient: Tensor) -> None:
        """Takes its per-sample gradients now, since their memory will not last."""


class Backward:
    """`leaves` gives the number of each monitored parameter by its id, or UNMONITORED.
    They are on `device`.

    With `fuses`, the consumer makes the weights' products. If there is none, nobody does.

    Attributes:
        samples: None until the loss has been read, which for a compiled one is when it runs.
        flags: each is set, on the device, if a part of the gradient belongs to no sample.
        refusal: one that holds for all parameters.
    """

    def __init__(
        self,
        roots: Sequence[Any],
        leaves: dict[int, int],
        device: torch.device,
        fuses: bool,
        consumer: Consumer | None,
    ) -> None:
        self.streams = Streams(device)
        self.leaves, self.fuses, self.consumer = leaves, fuses, consumer
        self.inbox: dict[int, list[Delivery]] = defaultdict(list)
        self.handles: list[RemovableHandle] = []
        self.cleanup = contextlib.ExitStack()
        self.flags: list[Tensor] = []
        self.refusal: NoPerSampleGradient | None = None
        self.samples: Samples | None = None
        self.scaling, self.count = Scaling(), 0
        self.loss: Loss | None = None
        self._is_read_outside = False
        self._claims: dict[Output, SampleIndex] = {}
        self._owed: dict[int, Terms] = {}
        self._run = EagerRun(self, AutogradGraph(self.edges_of(roots), leaves))
        self.graph = self._run.graph
        self.operations, self._arrivals = self.graph.wiring.signature, self._count_arrivals()

    @staticmethod
    def edges_of(roots: Sequence[Any]) -> list[tuple[Any, int]]:
        return [
            (get_gradient_edge(each) if isinstance(each, Tensor) else each)[:2] for each in roots
        ]

    @property
    def reaches_parameters(self) -> bool:
        """A lone checkpoint around all of the model leaves that to the pass within it."""
        wiring = self.graph.wiring
        is_shown = max(wiring.leaves.values(), default=DATA) > DATA
        has_call = self.loss is not None and self.loss.has_call
        return is_shown or wiring.operations.count(ops.REENTRANT) > (not has_call)

    @property
    def dtypes(self) -> set[torch.dtype]:
        """Those that it may compute in. A node with a graph of its own shows none of them."""
        is_hidden = any(
            each in self.graph.wiring.operations for each in (ops.REENTRANT, ops.COMPILED)
        )
        return self.graph.dtypes | ({torch.bfloat16} if is_hidden else set())

    def identity(self) -> int:
        """The same for two passes over one forward pass."""
        if self.loss and self.loss.has_call:
            return self.loss.calls[0].number
        wiring = self.graph.wiring
        first = next(
            v for v in wiring.order[::-1] if wiring.takes_data[v] and v not in wiring.leaves
        )
        return self.graph.raw[first].metadata.setdefault(_IDENTITY, next(numbers))  # type: ignore[no-any-return]

    def close(self) -> None:
        """The hooks hold it, and it holds their nodes."""
        for handle in self.handles:
            handle.remove()
        self.cleanup.close()
        for call in self.loss.calls if self.loss and self.loss.has_call else ():
            call.release()
        vars(self).clear()

    def refuse(self, error: Exception) -> None:
        self.refusal = self.refusal or as_refusal(error)

    def follow_losses(self, count: int) -> None:
        """From a root that has one loss for each sample."""
        root = self.graph.wiring.target((ROOT, 0))
        self._adopt(Samples(count, "", {root: SampleIndex.counting(count, 0, 1)}))
        self._run.start({}, self.take_claims())

    def read_loss(self, calls: Calls) -> Loss:
        self.loss = Loss(self.graph, self.graph.wiring.links(ROOT), calls, self._run.plan.readings)
        return self.loss

    def follow_loss(self, gradients: Sequence[Tensor | None], is_whole: bool) -> None:
        """`gradients` are the roots'. With `is_whole` it only counts the samples."""
        assert self.loss
        samples = None
        if is_whole or not self.loss.is_compiled:
            samples = self.loss.batch() if is_whole else self.loss.samples()
        if main := (samples and samples.main) or next(iter(self.loss.reductions), None):
            self.scaling = scaling_of(self.graph, main)
            given = gradients[main.path[0][1]] if main.vertex == ROOT else None
            if given is not None and given.eq(1).all():  # as in losses.backward(ones)
                self.scaling = self.scaling._replace(reduction="sum")
        if samples:
            self._adopt(samples)
            if samples.is_one_term:  # the samples' own losses are added up
                self.scaling = self.scaling._replace(reduction="sum", terms=0)
        if not samples or samples.claims is not None:
            self._run.start({}, self.take_claims())

    def _adopt(self, samples: Samples) -> None:
        self.samples, self.count, self._claims = samples, samples.size, samples.claims or {}
        for output in samples.padded:
            self._run.guard_padding(output, self._claims[output])

    def take_claims(self) -> dict[Output, SampleIndex]:
        claims, self._claims = self._claims, {}
        return claims

    def read_compiled_loss(
        self, graph: Graph, roots: list[Link], kept: dict[Any, Any]
    ) -> Mapping[Output, SampleIndex] | None:
        """The claims in a graph with a part of the loss. None if it is not the one to tell."""
        if self.loss is None or not self.loss.is_compiled or self._is_read_outside:
            return None
        inner = Loss(graph, roots, self.loss.settings, kept, self.loss.calls * self.loss.has_call)
        if self.samples is None and inner.reductions:
            own, outer = scaling_of(graph, inner.reductions[0]), self.scaling
            self.scaling = own._replace(
                factors=own.factors + outer.factors, loss_scale=outer.loss_scale
            )
        try:
            samples = inner.samples()
        except NoPerSampleGradient:
            if self.samples or inner.has_call:
                raise
            self._is_read_outside = True
            self._adopt(self.loss.samples())
            return None
        if self.samples and self.samples.size != samples.size:
            raise unequal([self.samples.size, samples.size])
        self.samples, self.count = samples, samples.size
        return samples.claims or {}

    def _count_arrivals(self) -> Counter[int | None]:
        """Each reentrant checkpoint hands a parameter its share of the gradient separately.

        None counts for every parameter.
        """
        wiring, found = self.graph.wiring, Counter[int | None]()
        if ops.REENTRANT in wiring.operations:
            found.update(wiring.leaves.values())
            for node, operation in zip(self.graph.raw, wiring.operations, strict=True):
                if operation is ops.REENTRANT:
                    found.update(_parameters_of(node.run_function, self.leaves))
        return found

    def arrives_once(self, parameter: int) -> bool:
        return not self._arrivals or self._arrivals[parameter] + self._arrivals[None] <= 1

    def product_for(
        self, parameter: int, own: PerSample, is_sole: bool, is_tied: bool
    ) -> Callable[[torch.dtype], Tensor] | None:
        """What stands in for a weight's product. For one that is put off, it gives one number."""
        (terms,) = own.parts
        assert isinstance(terms, Terms)
        if (consumer := self.consumer) is None:
            return lambda dtype: terms.like.new_full((), _PLACEHOLDER, dtype=dtype)
        # With one position, the statistics repeat no product, and PyTorch's own is the quicker.
        if terms.rank_one or not (is_sole or (is_tied and self.arrives_once(parameter))):
            return None

        def product(dtype: torch.dtype) -> Tensor:
            if is_tied:  # the table's lookups come last, and then one product serves both
                self._owed[parameter] = terms
                return terms.like.new_zeros((), dtype=dtype)
            total, own.parts[0] = consumer.fuse(parameter, terms)
            return total.to(dtype)

        return product

    def settle(self, parameter: int, arrived: Tensor) -> Tensor | None:
        """The parameter's real gradient, if a product was put off and so is not in `arrived`."""
        if (owed := self._owed.pop(parameter, None)) is None:
            return None
        assert self.consumer
        with contextlib.suppress(Exception):
            found = flow.gathered(None, self.inbox[parameter], self.count)
            head, table = found.parts
            if head is owed and isinstance(table, Terms):
                total, found.parts[0] = self.consumer.fuse(
                    parameter, owed._replace(terms=(*owed.terms, *table.terms))
                )
                del found.parts[1]
                self.inbox[parameter] = [Delivery(0, None, found)]
                return total.to(arrived.dtype)
        product: Tensor = owed.built().sum()
        return product.to(arrived.dtype) + arrived

    def take(self, parameter: int, arrived: Tensor | None) -> PerSample:
        """The per-sample gradients behind what has arrived at a parameter."""
        if self.refusal:
            raise as_refusal(self.refusal)
        if arrived is not None and arrived.is_complex():
            raise NoPerSampleGradient(COMPLEX)
        return flow.gathered(arrived, self.inbox.pop(parameter, ()), self.count)


def _parameters_of(function: Any, leaves: Mapping[int, int]) -> set[int | None]:
    """Those that a checkpoint's function seems to use, or None if it shows none."""
    while isinstance(function, functools.partial):
        function = function.func
    cells = getattr(function, "__closure__", None) or ()
    held = [function, getattr(function, "__self__", None), *(c.cell_contents for c in cells)]
    modules = [each for each in held if isinstance(each, nn.Module)]
    return {leaves.get(id(p), -1) for m in modules for p in m.parameters()} if modules else {None}
