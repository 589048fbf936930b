"""Hooks on one forward pass's graph, which follow the samples through its real backward pass."""

import contextlib
import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from gradvar.torch._capture import flow, graph, nodes
from gradvar.torch._capture.flow import Delivery, Outcome
from gradvar.torch._capture.graph import Source, Vertex
from gradvar.torch._capture.nodes import Gradients, Run, Unsupported
from gradvar.torch._capture.owners import Owners
from gradvar.torch._capture.parts import Shared

_numbers = itertools.count()

CALLED_TWICE = (
    "one backward() covers several calls of the model, which may or may not hold the same samples; "
    "join them into one call, or call backward() after each"
)


class Anchor(NamedTuple):
    """An output of the model, and the samples that its entries belong to."""

    tensor: Tensor
    owners: Owners


def reason_for(error: Exception) -> str:
    if isinstance(error, Unsupported):
        return str(error)
    return f"gradvar could not follow the samples ({type(error).__name__}: {error})"


class Backward:
    """What one backward pass has brought so far. Another pass over the same graph starts afresh."""

    def __init__(self) -> None:
        self.inbox: dict[Vertex, list[Delivery]] = defaultdict(list)
        self.early: dict[Vertex, Mapping[int, Outcome]] = {}
        self.traces: dict[Trace, None] = {}  # those that it has reached
        self.walked: dict[Trace, dict[Any, Source]] = defaultdict(dict)  # under create_graph

    def take(self, parameter: Tensor, arrived: Tensor) -> "tuple[Trace, Shared]":
        """The per-sample gradients behind what has arrived at a parameter. Needs a trace."""
        leaves = {trace: trace.leaves.get(id(parameter)) for trace in self.traces}
        fed = {trace: self.inbox.pop(leaf) for trace, leaf in leaves.items() if leaf in self.inbox}
        if len(fed) > 1:
            raise Unsupported(CALLED_TWICE)
        if parameter.is_complex():
            raise Unsupported("gradvar measures real parameters only; store it as two real ones")
        trace, deliveries = next(iter(fed.items()), (next(iter(self.traces)), []))
        return trace, flow.gathered(arrived, deliveries, trace.samples)


class Trace:
    """It lives as long as its graph does, and raises nothing in anybody's backward pass.

    `current` gives the running pass, or None for one to be ignored. When it is given a pass, the
    running one is nested in that. With `has_history`, the inputs may come from an earlier call,
    whose graph is then left to its own trace.
    """

    def __init__(
        self,
        anchors: Sequence[Anchor],
        samples: int,
        parameters: Mapping[str, Tensor],
        current: Callable[[Backward | None], Backward | None],
        has_history: bool = False,
    ) -> None:
        self.number, self.samples, self.parameters = next(_numbers), samples, parameters
        self._current = current
        self.leaves = {id(parameter): Vertex("", []) for parameter in parameters.values()}
        self._arrivals: Counter[int | None] = Counter()  # None counts for every parameter
        claims = {(a.tensor.grad_fn, a.tensor.output_nr): a.owners for a in anchors}
        roots: list[Any] = list(dict.fromkeys(node for node, _ in claims))
        found = self._hook(
            roots, {}, {}, (lambda n: current in n.metadata) if has_history else None
        )
        for root in roots:
            root.metadata[current] = True
            root.register_prehook(self._reach)

        def follow(node: Any) -> bool:
            return (pair := found[node]) is not None and not pair[0].is_weight

        # A loss may enter below the outputs, through a hidden layer or a view changed in place.
        claims = {edge: owners for edge, owners in claims.items() if follow(edge[0])}
        for node, output, owners in graph.foresee(claims, follow):
            found[node][0].claims[output] = owners  # type: ignore[index]

    def arrives_once(self, parameter: Tensor) -> bool:
        """Each reentrant checkpoint hands a parameter its share of the gradient separately."""
        return self._arrivals[id(parameter)] + self._arrivals[None] <= 1

    def _hook(
        self,
        roots: list[Any],
        inputs: Mapping[int, Source],
        known: Mapping[Any, Source],
        is_outside: Callable[[Any], bool] | None = None,
    ) -> dict[Any, Source]:
        """`inputs` is for a graph inside a reentrant checkpoint: where its inputs come from."""
        ends = set()

        def leaf(tensor: Tensor) -> Source:
            own = self.leaves.get(id(tensor))
            if own and not inputs:
                self._arrivals[id(tensor)] += 1
            pair = (own, 0) if own else inputs.get(id(tensor))
            ends.add(pair and pair[0])
            return pair

        found = graph.walk(roots, leaf, known, is_outside)
        for node, pair in found.items():
            if pair is None or (vertex := pair[0]) in ends or node in known:
                continue
            if graph.is_reentrant(node):
                used = graph.parameters_of(node.run_function)
                self._arrivals.update([None] if used is None else used)
                node.run_function = functools.partial(self._recompute, vertex, node.run_function)
                continue
            nodes.keep_readable(node)
            if nodes.consumes_its_state(vertex.operation):
                node.register_prehook(functools.partial(self._before, vertex))
            node.register_hook(functools.partial(self._after, vertex))
        return found

    def _outcomes(
        self, backward: Backward, vertex: Vertex, arriving: Gradients, leaving: Gradients | None
    ) -> Mapping[int, Outcome]:
        deliveries = backward.inbox.pop(vertex, ())
        if not deliveries and not vertex.claims:
            return {}
        backward.traces[self] = None
        node = torch._C._current_autograd_node()
        if torch.is_grad_enabled():
            vertex = graph.with_every_input(vertex)
        try:
            with torch.no_grad():
                if leaving is None:
                    leaving = nodes.rerun(node, [g if g is None else g.clone() for g in arriving])
                run = Run(node, vertex.operation, arriving, leaving)
                return flow.outcomes(run, vertex, deliveries, self.samples)
        except Exception as error:
            return dict.fromkeys(range(len(vertex.sources)), reason_for(error))

    def _reach(self, _: Gradients) -> None:
        if backward := self._current(None):
            backward.traces[self] = None

    def _before(self, vertex: Vertex, arriving: Gradients) -> None:
        if backward := self._current(None):
            backward.early[vertex] = self._outcomes(backward, vertex, arriving, None)

    def _after(self, vertex: Vertex, leaving: Gradients, arriving: Gradients) -> None:
        if (backward := self._current(None)) is None:
            return
        found = backward.early.pop(vertex, None)
        if found is None:
            found = self._outcomes(backward, vertex, arriving, leaving)
        for slot, outcome in found.items():
            if (source := vertex.sources[slot]) and (gradient := leaving[slot]) is not None:
                flow.deliver(backward.inbox[source[0]], Delivery(source[1], gradient, outcome))
        if torch.is_grad_enabled():
            # If this fails, nothing announces the later gradient, and so that is refused.
            with contextlib.suppress(Exception):
                self._extend(backward.walked[self], vertex, leaving, found)

    def _extend(
        self,
        known: dict[Any, Source],
        vertex: Vertex,
        leaving: Gradients,
        found: Mapping[int, Outcome],
    ) -> None:
        """Under create_graph the gradients are outputs too, on which a penalty may depend."""
        node = torch._C._current_autograd_node()
        known[node] = vertex, 0
        for (above, output), source in zip(node.next_functions, vertex.sources, strict=True):
            known[above] = source and (source[0], source[1] - output)
        for slot, outcome in found.items():
            gradient = leaving[slot]
            if isinstance(outcome, Owners) and gradient is not None and gradient.grad_fn:
                known |= self._hook([gradient.grad_fn], {}, known)
                if (source := known[gradient.grad_fn]) and not source[0].is_weight:
                    source[0].claims.setdefault(gradient.output_nr, outcome)

    def _recompute(self, vertex: Vertex, function: Callable[..., Any], *arguments: Any) -> Any:
        """A reentrant checkpoint builds its graph only now, and runs a backward pass of its own."""
        result = function(*arguments)
        if (backward := self._current(None)) is None:
            return result
        backward.traces[self] = None
        deliveries = backward.inbox.pop(vertex, [])
        tensors = [each for each in arguments if isinstance(each, Tensor)]
        try:
            inputs = dict(zip(map(id, tensors), vertex.sources, strict=True))
            outputs = {
                output: get_gradient_edge(each)
                for output, each in enumerate(result if isinstance(result, tuple) else [result])
                if isinstance(each, Tensor) and each.requires_grad
            }
            roots = [edge.node for edge in outputs.values()]
            for root in roots:
                root.register_prehook(lambda _: self._current(backward) and None)
            found = self._hook(roots, inputs, {})
            for output, edge in outputs.items():
                if pair := found[edge.node]:
                    inner, number = pair[0], pair[1] + edge.output_nr
                    own = [d._replace(output=number) for d in deliveries if d.output == output]
                    backward.inbox[inner] += own
                    if output in vertex.claims:
                        inner.claims[number] = vertex.claims[output]
        except Exception as error:
            for leaf in self.leaves.values():
                backward.inbox[leaf].append(Delivery(0, torch.zeros(()), reason_for(error)))
        return result
