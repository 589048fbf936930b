"""A plan and one pass's tensors in, per-sample gradients out.

Nothing in here raises in anybody's backward pass. A failure travels on as a refusal.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from torch import Tensor

from gradvar.torch._capture import flow
from gradvar.torch._capture.flow import Delivery, Outcome
from gradvar.torch._capture.graph import (
    DATA,
    OUTER_ACTIVATION,
    OUTER_WEIGHT,
    ROOT,
    Graph,
    Link,
    Output,
)
from gradvar.torch._capture.layers import Descriptor
from gradvar.torch._capture.node import NodeRun, NoPerSampleGradient, as_refusal
from gradvar.torch._capture.parts import PerSample
from gradvar.torch._capture.plan import Direct, Plan, PlannedWalk, Stage, Task
from gradvar.torch._capture.sample_index import NO_SAMPLE, Mixed, SampleIndex
from gradvar.torch._capture.walk import Mark, State, filled
from gradvar.torch._compat import tensors

if TYPE_CHECKING:
    from gradvar.torch._capture.backward import Backward

_MOST_WAITING = 4
_NO_TASK = Task()


def state_of(outcome: Outcome) -> State:
    return Mark.SHARED if isinstance(outcome, PerSample) else outcome


class Run:
    """One graph's part in a pass. What calls it at each node is left to its subclasses."""

    sees_gradients = True  # also those that the samples share

    def __init__(self, backward: "Backward", graph: Graph, plan: Plan) -> None:
        self.backward, self.graph, self.wiring, self.plan = backward, graph, graph.wiring, plan
        self.walk = PlannedWalk(graph, plan)
        self.tasks: dict[int, Task] = {}
        self.inbox: dict[int, list[Delivery]] = defaultdict(list)

    def start(self, roots: Mapping[int, Delivery], claims: Mapping[Output, SampleIndex]) -> None:
        """From what arrives at some of the root's slots. The others' gradient is of no sample."""
        links = self.wanted(ROOT)
        self.advance(
            {(ROOT, s): state_of(roots[s].outcome) for s in links if s in roots}, ROOT, claims
        )
        for slot in links & roots.keys():
            self.deliver((ROOT, slot), *roots[slot][1:])

    def advance(
        self, sent: dict[Link, State], vertex: int, claims: Mapping[Output, SampleIndex]
    ) -> Stage:
        for link in ((vertex, slot) for slot in self.wanted(vertex)):
            rank = len(self.graph.shape(self.wiring.target(link)))
            sent[link] = sent.pop(link, SampleIndex.all_to(NO_SAMPLE, rank))  # in a fixed order
        self.walk.samples = self.backward.count
        stage = self.walk.advance(sent, claims)
        self.tasks |= stage.tasks
        for settled in [each for each in self.inbox if self.walk.is_settled(each)]:
            del self.inbox[settled]
        return stage

    def wanted(self, vertex: int) -> set[int]:
        sources = enumerate(self.wiring.sources[vertex])
        return {slot for slot, source in sources if source and self.wiring.is_wanted[source[0]]}

    def inbox_of(self, vertex: int) -> list[Delivery]:
        return self.inbox[vertex]

    def deliver(self, link: Link, gradient: Tensor | None, outcome: Outcome) -> None:
        vertex, output = self.wiring.target(link)
        if isinstance(outcome, SampleIndex) and self.walk.is_settled(vertex):
            return
        if not isinstance(outcome, SampleIndex) and len(self.wiring.consumers[vertex]) > 1:
            gradient = None
        inbox = self.inbox_of(vertex)
        # A layer of experts sends many full-sized gradients to one tensor. Only a few stay alive.
        if len(inbox) >= _MOST_WAITING and isinstance(outcome, SampleIndex):
            earlier, other, index = inbox[-1]
            if earlier == output and isinstance(index, SampleIndex) and other is not None:
                assert gradient is not None
                with contextlib.suppress(Mixed):
                    outcome, gradient = index.joined(outcome), other.to_dense() + gradient
                    inbox.pop()
        inbox.append(Delivery(output, gradient, outcome))

    def arrivals(self, vertex: int, gradients: Mapping[int, Tensor | None]) -> dict[int, Outcome]:
        """For those of a vertex's outputs, each by itself. Their gradients may not be at hand."""
        deliveries, found = self.inbox.pop(vertex, []), dict[int, Outcome]()
        for output, state in self.walk.states(vertex).items():
            if output not in gradients:
                continue
            own = [each for each in deliveries if each.output == output]
            is_open = state is Mark.LATE and gradients[output] is not None
            if is_open and (index := flow.index_without_zeros(own)):
                claim = self.walk.claims.get(vertex, {}).get(output)
                state = filled(self.walk, index, self.walk.values[claim]) if claim else index
            is_own = isinstance(state, SampleIndex) and not self.wiring.is_weight[vertex]
            if not isinstance(state, Mark) and (is_own or isinstance(state, NoPerSampleGradient)):
                found[output] = state
                continue
            try:
                found[output] = flow.gathered(gradients[output], own, self.backward.count)
            except Exception as error:
                found[output] = as_refusal(error)
        return found

    def outcomes(
        self, vertex: int, run: NodeRun, slots: Iterable[int], is_late: bool
    ) -> dict[int, Outcome]:
        """For those of the slots that got a gradient."""
        slots = [slot for slot in slots if tensors.has_values(run.grad_inputs[slot])]
        given = {
            o: g for o, g in enumerate(run.grad_outputs) if g is not None and tensors.has_values(g)
        }
        found = self.arrivals(vertex, given if self.sees_gradients else dict.fromkeys(given))
        if not slots or not found:
            return {}
        samples = self.backward.count
        indices = {output: each for output, each in found.items() if isinstance(each, SampleIndex)}
        try:
            if len(indices) == len(found):
                return flow.from_indices(
                    self.graph, vertex, run, indices, samples, slots, not is_late
                )
            shared = {
                o: flow.gathered(None, [Delivery(o, given[o], each)], samples)
                for o, each in found.items()
            }
            return flow.from_shared(self.graph, vertex, run, shared, slots)
        except Exception as error:
            return dict.fromkeys(slots, as_refusal(error))

    def finish(self, vertex: int, run: NodeRun, found: dict[int, Outcome]) -> None:
        """Delivers what a node's task asks for. `found` has the outcomes that are known."""
        task = self.tasks.pop(vertex, _NO_TASK)
        for direct in task.direct:
            if tensors.has_values(sent := run.grad_inputs[direct.slot]):
                outcome = found.get(direct.slot) or self.directly(run, direct)
                assert sent is not None
                real = direct.unflipped(sent) if direct.is_sole and run.has_results else None
                self.inbox_of(direct.leaf).append(Delivery(0, real, outcome))
        if missing := [slot for slot in task.shared if slot not in found]:
            found |= self.outcomes(vertex, run, missing, False)
        for slot in task.shared:
            if slot in found:
                real = run.grad_inputs[slot] if run.has_results else None
                self.deliver((vertex, slot), real, found[slot])
        for slot in task.delivered:
            if tensors.has_values(run.grad_inputs[slot]):
                index = self.walk.values[self.walk.sent[vertex, slot]]
                self.deliver((vertex, slot), run.result(slot), index)

    def directly(self, run: NodeRun, direct: Direct) -> PerSample | NoPerSampleGradient:
        descriptor: Descriptor = self.walk.values[direct.descriptor]
        gradient = run.grad_outputs[0]
        try:
            assert gradient is not None
            return descriptor.per_sample(run.node, gradient, self.graph.shape((direct.leaf, 0)))
        except Exception as error:
            return as_refusal(error)

    def leaf_for(self, link: Link, is_direct: bool = False) -> int:
        """What an input is to the graph that lies within that vertex. `is_direct` keeps the number
        of a parameter."""
        if (source := self.wiring.sources[link[0]][link[1]]) is None:
            return DATA
        leaf = self.wiring.leaves.get(source[0], DATA)
        if not self.wiring.is_wanted[source[0]] or (is_direct and leaf >= 0):
            return leaf
        return OUTER_WEIGHT if self.wiring.is_weight[source[0]] else OUTER_ACTIVATION
