"""The hooks on autograd's own nodes. They last for one pass."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from gradvar.torch._capture import fx, heads, ops
from gradvar.torch._capture.flow import Delivery, Outcome
from gradvar.torch._capture.fusing import StandIn
from gradvar.torch._capture.graph import DATA, AutogradGraph, Link, Output
from gradvar.torch._capture.layers import Descriptor, Normalising
from gradvar.torch._capture.node import Gradients, Node, NodeRun, as_refusal
from gradvar.torch._capture.parts import PerSample, is_significant, on_device
from gradvar.torch._capture.plan import Direct, Stage, Task, plan_for
from gradvar.torch._capture.run import Run, state_of
from gradvar.torch._capture.sample_index import SampleIndex
from gradvar.torch._capture.walk import State
from gradvar.torch._compat import engine, nodes, uncompiled

if TYPE_CHECKING:
    from gradvar.torch._capture.backward import Backward


class EagerRun(Run):
    graph: AutogradGraph

    def __init__(self, backward: "Backward", graph: AutogradGraph) -> None:
        super().__init__(backward, graph, plan_for(graph))
        self._hooked: set[int] = set()
        self._late: set[int] = set()
        # What has been begun before a node's run. It gives outcomes afterwards.
        self._begun: dict[int, Callable[[NodeRun], dict[int, Outcome]]] = {}

    def advance(
        self, sent: dict[Link, State], vertex: int, claims: Mapping[Output, SampleIndex]
    ) -> Stage:
        stage = super().advance(sent, vertex, claims)
        self._late.update(stage.late)
        for leaf in stage.refused:
            refusal = self.walk.values[self.walk.arrived[leaf][0]]
            self.inbox_of(leaf).append(Delivery(0, None, refusal))
        for each in (*stage.tasks, *stage.late):
            if each not in self._hooked:
                self._hooked.add(each)
                self._hook(each)
        return stage

    def inbox_of(self, vertex: int) -> list[Delivery]:
        parameter = self.wiring.leaves.get(vertex, DATA)
        return self.backward.inbox[parameter] if parameter >= 0 else self.inbox[vertex]

    def _hook(self, vertex: int) -> None:
        node, operation = self.graph.raw[vertex], self.wiring.operations[vertex]
        handles, in_order, before = self.backward.handles, self.backward.streams.in_order, None
        nodes.keep_readable(node)
        if operation is ops.REENTRANT:
            before = self._enter
        elif operation is ops.COMPILED:
            before = self._open
        elif operation.all_factors:
            before = self._run_first
        elif operation is ops.UNKNOWN:
            before = self._watch
        elif self.backward.fuses and operation.is_heavy and vertex not in self._late:
            before = self._stand_in
        if before:
            prehook = in_order(functools.partial(self._before, before, vertex))
            handles.append(node.register_prehook(prehook))
        after: Any = functools.partial(self._after, vertex)
        if (task := self.tasks.get(vertex)) and (queued := self._queued(vertex, task)):
            rest = [each for each in task.direct if each.slot not in queued]
            self.tasks[vertex] = Task(rest, task.shared, task.delivered)
            after = after if rest or task.shared or task.delivered or before else None
            after = functools.partial(self._hand_over, self.graph.node(vertex), queued, after)
        handles.append(node.register_hook(in_order(after)))

    def _queued(self, vertex: int, task: Task) -> dict[int, tuple[int, Descriptor, Direct]]:
        """The slots whose tensors the consumer takes as they are."""
        backward, found = self.backward, {}
        entries = math.prod(self.graph.shape((vertex, 0)))
        for direct in task.direct if backward.consumer else ():
            parameter = self.wiring.leaves[direct.leaf]
            descriptor = self.walk.values[direct.descriptor]
            is_plain = direct.is_sole and not (backward.fuses and descriptor.layer.fused)
            if is_plain and backward.consumer.is_queued(parameter, entries):  # type: ignore[union-attr]
                found[direct.slot] = parameter, descriptor, direct
        return found

    @uncompiled
    def _hand_over(
        self,
        node: Node,
        queued: dict[int, tuple[int, Descriptor, Direct]],
        after: Any,
        grad_inputs: Gradients,
        grad_outputs: Gradients,
    ) -> None:
        node.is_running, uses = True, []
        try:
            for slot, (parameter, descriptor, direct) in queued.items():
                if (sent := grad_inputs[slot]) is not None:
                    read = descriptor.layer.inputs
                    read = read.unnormalised if isinstance(read, Normalising) else read
                    sent = direct.unflipped(sent) if direct.has_views else None
                    uses.append((parameter, descriptor, read and read(node), sent))
            if uses:
                self.backward.consumer.queue(grad_outputs[0], uses)  # type: ignore[arg-type,union-attr]
        except Exception as error:
            self.backward.refuse(error)
        if after:
            after(grad_inputs, grad_outputs)

    @uncompiled
    def _before(self, begin: Callable[..., Any], vertex: int, grad_outputs: Gradients) -> None:
        self.graph.node(vertex).is_running = True
        try:
            if self.backward.consumer and self.graph.node(vertex).is_custom:
                self.backward.consumer.flush()  # it may overwrite a tensor that is waiting
            if begun := begin(vertex, grad_outputs):
                self._begun[vertex] = begun
        except Exception as error:
            refused: dict[int, Outcome] = dict.fromkeys(self.wanted(vertex), as_refusal(error))
            self._begun[vertex] = lambda _: refused

    @uncompiled
    def _after(self, vertex: int, grad_inputs: Gradients, grad_outputs: Gradients) -> None:
        if torch.is_grad_enabled():  # under create_graph
            with torch.no_grad():
                return self._after(vertex, grad_inputs, grad_outputs)
        run = NodeRun(self.graph.node(vertex), grad_outputs, grad_inputs)
        run.node.is_running = True
        try:
            found = self._begun.pop(vertex)(run) if vertex in self._begun else {}
            if vertex in self._late:
                if self.wiring.operations[vertex] not in (ops.COMPILED, ops.REENTRANT):
                    missing = sorted(self.wanted(vertex) - found.keys())
                    found |= self.outcomes(vertex, run, missing, is_late=True)
                sent = {(vertex, slot): state_of(each) for slot, each in found.items()}
                self.advance(sent, vertex, self.backward.take_claims())
            self.finish(vertex, run, found)
        except Exception as error:
            self.backward.refuse(error)

    def guard_padding(self, output: Output, index: SampleIndex) -> None:
        @uncompiled
        def check(gradients: Gradients) -> None:
            if (gradient := gradients[output[1]]) is not None:
                gradient = gradient.detach().to_dense()
                strays = gradient.where(on_device(index.ids < 0, gradient), 0)
                self.backward.flags.append(is_significant(strays, gradient))

        self.backward.handles.append(self.graph.raw[output[0]].register_prehook(check))

    # ---- What must come before some nodes. Each may give a function for afterwards.

    def _run_first(self, vertex: int, grad_outputs: Gradients) -> Any:
        """The node's real run leaves it unable to run again."""
        node, like = self.graph.node(vertex), next((g for g in grad_outputs if g is not None), None)
        if like is None:
            return None
        zeros = [None if s is None else like.new_zeros(()).expand(s) for s in node.input_shapes]
        is_late = vertex in self._late
        slots = sorted(self.wanted(vertex)) if is_late else self.tasks[vertex].shared
        with torch.no_grad():
            found = self.outcomes(vertex, NodeRun(node, grad_outputs, zeros, False), slots, is_late)
        return lambda _: found

    def _stand_in(self, vertex: int, grad_outputs: Gradients) -> Any:
        gradient, node, values = grad_outputs[0], self.graph.node(vertex), self.walk.values
        fusable = (
            each for each in self.tasks[vertex].direct if values[each.descriptor].layer.fused
        )
        direct = next(fusable, None)
        if direct is None or gradient is None or not gradient.numel() or torch.is_grad_enabled():
            return None
        layer = values[direct.descriptor].layer
        own = self.directly(NodeRun(node, grad_outputs, ()), direct)
        found: dict[int, Outcome] = {direct.slot: own}
        inputs, weight = layer.inputs(node), node.saved(layer.fused)
        if not isinstance(own, PerSample) or inputs.is_sparse or gradient.is_sparse:
            return None
        uses = [self.wiring.operations[user] for user, _ in self.wiring.consumers[direct.leaf]]
        is_tied = len(uses) > 1 and ops.operation("Embedding") in uses
        parameter = self.wiring.leaves[direct.leaf]
        product = self.backward.product_for(parameter, own, len(uses) == 1, is_tied)
        others = [each.data_ptr() for each in (gradient, weight) if each is not None]
        if not product or inputs.data_ptr() in others:  # its product is known by that address
            return lambda _: found

        def in_its_slot() -> Tensor:
            total, shape = product(gradient.dtype), node.edge(0, direct.slot).input_shape
            if not total.ndim:
                return total.expand(shape)
            return total.view(shape[::-1]).t() if direct.is_flipped else total.view(shape)

        mode = StandIn(gradient, inputs, in_its_slot)
        mode.start()

        def stop(_: NodeRun) -> dict[int, Outcome]:
            mode.stop()
            return found

        return stop

    def _watch(self, vertex: int, grad_outputs: Gradients) -> Any:
        node, slots = self.graph.node(vertex), heads.slots_of(self.graph, vertex)
        if slots is None or slots.weight not in self.wanted(vertex):
            return None
        made = self.graph.metadata.get(vertex, {}).get(heads.FROM_FORWARD)
        weight = node.raw.next_functions[slots.weight][0]
        saved = (each for each in node.raw.saved_tensors if not _comes_from(each, weight))
        watch = made or heads.Watch(saved, *node.edge(0, slots.weight).input_shape)
        if not made:
            watch.start()

        def factors(run: NodeRun) -> dict[int, Outcome]:
            if not made:
                watch.stop()
            index, shape = self.walk.states(vertex).get(0), node.shapes[0]
            if not shape and slots.hidden is not None:  # the loss has its terms in the input
                above, output = self.wiring.target((vertex, slots.hidden))
                index = self.walk.values[self.walk.claims.get(above, {}).get(output, 0)]
                shape = self.graph.shape((above, output))[:-1]
                index = index and index.mapped(tuple(range(len(shape))), shape)
            if not isinstance(index, SampleIndex) or not shape:
                return {}
            return {**heads.factors_of(watch, slots, run, index, shape, self.backward.count)}

        return factors

    def arriving(self, vertex: int, grad_outputs: Gradients) -> dict[int, Delivery]:
        """At a vertex that is a graph of its own. An output without a gradient keeps its claim."""
        found = self.arrivals(vertex, dict(enumerate(grad_outputs)))
        return {o: Delivery(o, grad_outputs[o], outcome) for o, outcome in found.items()}

    def _open(self, vertex: int, grad_outputs: Gradients) -> Any:
        return fx.listen(self, vertex, self.arriving(vertex, grad_outputs))

    def _enter(self, vertex: int, grad_outputs: Gradients) -> None:
        node, arriving = self.graph.raw[vertex], self.arriving(vertex, grad_outputs)
        recompute = functools.partial(self._recompute, vertex, arriving, node.run_function)
        self.backward.cleanup.enter_context(engine.recomputing_with(node, recompute))

    @uncompiled
    def _recompute(
        self, vertex: int, arriving: dict[int, Delivery], function: Any, *arguments: Any
    ) -> Any:
        """A reentrant checkpoint builds its graph only now, and runs a backward pass of its own."""
        result = function(*arguments)
        try:
            outputs = result if isinstance(result, tuple) else (result,)
            edges = {
                output: get_gradient_edge(each)[:2]
                for output, each in enumerate(outputs)
                if isinstance(each, Tensor) and each.requires_grad
            }
            inputs = [each for each in arguments if isinstance(each, Tensor)]
            leaves = {id(each): self.leaf_for((vertex, slot)) for slot, each in enumerate(inputs)}
            inner = EagerRun(
                self.backward, AutogradGraph([*edges.values()], self.backward.leaves | leaves)
            )
            inner.start({slot: arriving[o] for slot, o in enumerate(edges) if o in arriving}, {})
            arriving.clear()
            self._begun[vertex] = functools.partial(inner.results, inputs)
        except Exception as error:
            self.backward.refuse(error)
        return result

    def results(self, inputs: list[Tensor], run: NodeRun) -> dict[int, Outcome]:
        """Of a graph within another, for the node's slots."""
        leaves = {
            id(self.graph.raw[v].variable): v
            for v, leaf in self.wiring.leaves.items()
            if leaf < DATA
        }
        return {
            slot: self.arrivals(leaves[id(each)], {0: None})[0]
            for slot, each in enumerate(inputs)
            if id(each) in leaves and run.grad_inputs[slot] is not None
        }


def _comes_from(tensor: Tensor | None, node: Any) -> bool:
    return tensor is not None and tensor.requires_grad and get_gradient_edge(tensor).node is node
