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

from gradvar._core import PerSampleGradients
from gradvar.torch._capture import compiled, flow, fusing, graph, nodes, plan
from gradvar.torch._capture.flow import Delivery, Outcome
from gradvar.torch._capture.graph import Source, Vertex
from gradvar.torch._capture.nodes import Gradients, Run, Unsupported, reason_for
from gradvar.torch._capture.owners import Owners
from gradvar.torch._capture.parts import Shared

_numbers = itertools.count()
_AS_IT_IS = contextlib.nullcontext()

COMPLEX = "gradvar measures real parameters only; store it as two real ones"
CALLED_TWICE = (
    "one backward() covers several calls of the model, which may or may not hold the same samples; "
    "join them into one call, or call backward() after each"
)


class Anchor(NamedTuple):
    """An output of the model, and the samples that its entries belong to."""

    tensor: Tensor
    owners: Owners


class Backward:
    """What one backward pass has brought so far. Another pass over the same graph starts afresh.

    Without `needs_sums`, a trace that is `fused` leaves out the products that give them.
    """

    def __init__(self, needs_sums: bool = True) -> None:
        self.needs_sums = needs_sums
        self.inbox: dict[Vertex, list[Delivery]] = defaultdict(list)
        self.early: dict[Vertex, Mapping[int, Outcome]] = {}
        self.stand_ins: dict[Vertex, fusing.StandIn] = {}
        self.traces: dict[Trace, None] = {}  # those that it has reached
        self.walked: dict[Trace, dict[Any, Source]] = defaultdict(dict)  # under create_graph

    def take(self, parameter: Tensor, arrived: Tensor) -> "tuple[Trace, Shared]":
        """The per-sample gradients behind what has arrived at a parameter. Needs a trace."""
        leaves = {trace: trace.leaves.get(id(parameter)) for trace in self.traces}
        fed = {trace: self.inbox.pop(leaf) for trace, leaf in leaves.items() if leaf in self.inbox}
        if len(fed) > 1:
            raise Unsupported(CALLED_TWICE)
        if parameter.is_complex():
            raise Unsupported(COMPLEX)
        trace, deliveries = next(iter(fed.items()), (next(iter(self.traces)), []))
        shared = flow.gathered(arrived, deliveries, trace.samples)
        return trace, shared.of_parameter()

    def taker(self, trace: "Trace", name: str) -> Callable[[Shared, Tensor], None] | None:
        """What uses up a parameter's per-sample gradients and their sum before that has arrived."""
        return None

    def fuse(self, name: str, gradients: PerSampleGradients) -> tuple[Tensor, Any]:
        """Their sum, and their statistics. Only a trace that is `fused` asks for them."""
        raise NotImplementedError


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
        fused: bool = False,
    ) -> None:
        self.number, self.samples, self.parameters = next(_numbers), samples, parameters
        self._current, self._is_fused = current, fused
        self._is_planned = True  # until create_graph gives the settled vertices further consumers
        self.leaves = {
            id(parameter): graph.leaf_for(parameter) for parameter in parameters.values()
        }
        self._arrivals: Counter[int | None] = Counter()  # None counts for every parameter
        roots: list[Any] = list(dict.fromkeys(anchor.tensor.grad_fn for anchor in anchors))
        found, new = self._walk(
            roots, {}, {}, (lambda n: current in n.metadata) if has_history else None
        )
        for tensor, owners in anchors:
            if (pair := found[tensor.grad_fn]) and not pair[0].is_weight:
                pair[0].claims[tensor.output_nr] = owners
        # The claims also serve a loss that enters below the outputs, through a hidden layer or a
        # view changed in place.
        plan.settle(new)
        for vertex, node in new.items():
            if not vertex.is_settled or self._wanted(vertex) or graph.is_reentrant(node):
                self._attach(vertex, node)
        for root in roots:
            root.metadata[current] = True
            root.register_prehook(functools.partial(self._reach, found[root]))

    def arrives_once(self, parameter: Tensor) -> bool:
        """Each reentrant checkpoint hands a parameter its share of the gradient separately."""
        return self._arrivals[id(parameter)] + self._arrivals[None] <= 1

    def _walk(
        self,
        roots: list[Any],
        inputs: Mapping[int, Source],
        known: Mapping[Any, Source],
        is_outside: Callable[[Any], bool] | None = None,
    ) -> tuple[dict[Any, Source], dict[Vertex, Any]]:
        """As `graph.walk`, and the node of each new vertex.

        `inputs` is for a graph inside a reentrant checkpoint: where its inputs come from.
        """
        ends = set()

        def leaf(tensor: Tensor) -> Source:
            own = self.leaves.get(id(tensor))
            if own and not inputs:
                self._arrivals[id(tensor)] += 1
            pair = (own, 0) if own else inputs.get(id(tensor))
            ends.add(pair and pair[0])
            return pair

        found = graph.walk(roots, leaf, known, is_outside)
        pairs = found.items()
        return found, {p[0]: n for n, p in pairs if p and p[0] not in ends and n not in known}

    def _hook(
        self, roots: list[Any], inputs: Mapping[int, Source], known: Mapping[Any, Source]
    ) -> dict[Any, Source]:
        found, new = self._walk(roots, inputs, known)
        for vertex, node in new.items():
            self._attach(vertex, node)
        return found

    def _attach(self, vertex: Vertex, node: Any) -> None:
        vertex.is_hooked = True
        if graph.is_reentrant(node):
            used = graph.parameters_of(node.run_function)
            self._arrivals.update([None] if used is None else used)
            node.run_function = functools.partial(self._recompute, vertex, node.run_function)
            return
        nodes.keep_readable(node)
        if vertex.operation == compiled.OPERATION:
            node.register_prehook(functools.partial(self._listen, vertex))
        elif nodes.consumes_its_state(vertex.operation):
            node.register_prehook(functools.partial(self._before, vertex))
        elif self._is_fused and vertex.operation in fusing.LAYERS:
            source = vertex.sources[fusing.LAYERS[vertex.operation][0]]
            if source and source[0].weight:
                name = self._names[id(source[0].weight.uses)]
                node.register_prehook(functools.partial(self._stand_in, vertex, name))
        node.register_hook(functools.partial(self._after, vertex))

    def _drop_plan(self, vertex: Vertex) -> None:
        """Hooks the running node and all above it, so that every consumer delivers."""
        self._is_planned = False
        pending: list[tuple[Vertex, Any]] = [(vertex, torch._C._current_autograd_node())]
        while pending:
            vertex, node = pending.pop()
            vertex.is_settled = False
            if not vertex.is_hooked:
                self._attach(vertex, node)
            for source, (above, _) in zip(vertex.sources, node.next_functions, strict=True):
                if source and source[0].is_settled and above.next_functions:
                    pending.append((source[0], above))

    def _enter(self, vertex: Vertex | None) -> Backward | None:
        backward = self._current(None)
        if backward and vertex and (not self._is_planned or torch.is_grad_enabled()):
            with contextlib.suppress(Exception):  # what is then not announced is refused
                self._drop_plan(vertex)
        return backward

    @staticmethod
    def _wanted(vertex: Vertex) -> list[int]:
        """The slots whose sources wait for a delivery."""
        return [slot for slot, s in enumerate(vertex.sources) if s and not s[0].is_settled]

    def _outcomes(
        self,
        backward: Backward,
        vertex: Vertex,
        arriving: Gradients,
        leaving: Gradients | None,
        done: Mapping[int, Outcome],
    ) -> Mapping[int, Outcome]:
        deliveries = backward.inbox.pop(vertex, ())
        if not deliveries and not vertex.claims:
            return {}
        backward.traces[self] = None
        if vertex.weight and (only := flow.sole_share(arriving[0], deliveries)) and not only.parts:
            return {0: only}
        node, is_recorded = torch._C._current_autograd_node(), torch.is_grad_enabled()
        if is_recorded:
            vertex = graph.with_every_input(vertex)
        wanted = [slot for slot in self._wanted(vertex) if slot not in done]
        try:
            with torch.no_grad() if is_recorded else _AS_IT_IS:
                if leaving is None:
                    leaving = nodes.before_its_run(node, arriving)
                run = Run(node, vertex.operation, arriving, leaving)
                return {**flow.outcomes(run, vertex, deliveries, self.samples, wanted), **done}
        except Exception as error:
            return dict.fromkeys(self._wanted(vertex), reason_for(error))

    @nodes.uncompiled
    def _reach(self, root: Source, _: Gradients) -> None:
        if backward := self._enter(root and root[0]):
            backward.traces[self] = None

    @nodes.uncompiled
    def _before(self, vertex: Vertex, arriving: Gradients) -> None:
        if backward := self._enter(vertex):
            backward.early[vertex] = self._outcomes(backward, vertex, arriving, None, {})

    @nodes.uncompiled
    def _listen(self, vertex: Vertex, arriving: Gradients) -> None:
        if (backward := self._enter(vertex)) is None:
            return
        outcomes: dict[int, Outcome] = {}
        backward.early[vertex], deliveries = outcomes, backward.inbox.pop(vertex, [])
        if not deliveries and not vertex.claims:
            return
        backward.traces[self], node = None, torch._C._current_autograd_node()
        edges = zip(vertex.sources, node.next_functions, strict=True)
        sources = {slot: s[0] for slot, (s, (n, _)) in enumerate(edges) if s and nodes.will_run(n)}
        takers = {
            slot: taker
            for slot, source in sources.items()
            if (name := self._sole_uses.get(source)) and (taker := backward.taker(self, name))
        }
        try:
            found = flow.arrivals(vertex, arriving, deliveries, self.samples)
            compiled.listen(node, compiled.Listener(self.samples, found, sources, takers, outcomes))
        except Exception as error:
            outcomes.update(dict.fromkeys(sources, reason_for(error)) | outcomes)

    @functools.cached_property
    def _names(self) -> dict[int, str]:
        """By the count of uses, which a parameter shares with its casts and transposes."""
        weights = ((name, self.leaves[id(p)].weight) for name, p in self.parameters.items())
        return {id(weight.uses): name for name, weight in weights if weight}

    @functools.cached_property
    def _sole_uses(self) -> dict[Vertex, str]:
        """The parameters that one operation takes, by their vertices."""
        named = ((name, p, self.leaves[id(p)]) for name, p in self.parameters.items())
        return {
            leaf: name
            for name, parameter, leaf in named
            if leaf.weight and leaf.weight.uses[0] == 1 and self.arrives_once(parameter)
            if not parameter.is_complex()
        }

    @nodes.uncompiled
    def _stand_in(self, vertex: Vertex, name: str, arriving: Gradients) -> None:
        backward, gradient = self._current(None), arriving[0]
        if backward is None or gradient is None or torch.is_grad_enabled():
            return
        # What fails here is tried again after the node has run, and is reported from there.
        with contextlib.suppress(Exception):
            deliveries = backward.inbox.get(vertex, [])
            fuse = functools.partial(backward.fuse, name) if backward.needs_sums else None
            if mode := fusing.stand_in(vertex, gradient, deliveries, self.samples, fuse):
                mode.start()
                backward.stand_ins[vertex] = mode

    @nodes.uncompiled
    def _after(self, vertex: Vertex, leaving: Gradients, arriving: Gradients) -> None:
        if (backward := self._enter(vertex)) is None:
            return
        mode = backward.stand_ins.pop(vertex, None)
        done = mode.stop() if mode else {}
        found = backward.early.pop(vertex, None)
        if found is None:
            found = self._outcomes(backward, vertex, arriving, leaving, done)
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
