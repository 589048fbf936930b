"""Running a compiled node's backward graph with taps, in place of the one without.

The forward pass, and every backward pass that is not measured, is the user's own compiled code.
"""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gradvar.torch._capture.flow import BATCH_NORM, Delivery, Outcome
from gradvar.torch._capture.fx.graph import CompiledGraph, Layout
from gradvar.torch._capture.fx.program import Handler, Program, Sizes, is_tangent
from gradvar.torch._capture.fx.taps import CompiledRun, Tap
from gradvar.torch._capture.fx.values import Values
from gradvar.torch._capture.graph import DATA, ROOT
from gradvar.torch._capture.loss import Result
from gradvar.torch._capture.node import NodeRun, NoPerSampleGradient, as_refusal
from gradvar.torch._capture.parts import PerSample
from gradvar.torch._capture.plan import MOST_PLANS, Plan
from gradvar.torch._capture.run import Run
from gradvar.torch._capture.walk import Mark
from gradvar.torch._compat import aot

_WAY_OUT = "run measured steps on the uncompiled model"
_HIDDEN = f"gradvar cannot see into a compiled backward pass with tensor subclasses; {_WAY_OUT}"
_UNREAD = NoPerSampleGradient(f"a compiled backward pass skipped gradvar's tap; {_WAY_OUT}")


def listen(
    outer: Run, vertex: int, arriving: Mapping[int, Delivery]
) -> Callable[[NodeRun], dict[int, Outcome]]:
    """Call it just before the node runs, and what it returns afterwards."""
    node = outer.graph.node(vertex).raw
    function = aot.function_of(node)
    if "_gradvar_backward" not in vars(function):
        function._gradvar_backward = _Backward(node)
    listener = _Listener(outer, vertex, arriving)
    during = outer.backward.cleanup.enter_context(contextlib.ExitStack())
    during.enter_context(aot.replacing(node, function._gradvar_backward.run, listener))

    def outcomes(_: NodeRun) -> dict[int, Outcome]:
        during.close()
        return listener.outcomes

    return outcomes


class _Listener:
    """One pass's interest in one run of a compiled node."""

    def __init__(self, outer: Run, vertex: int, arriving: Mapping[int, Delivery]) -> None:
        self.outer, self.vertex, self.arriving = outer, vertex, arriving
        self.node = outer.graph.node(vertex).raw
        self.refuse(NoPerSampleGradient(_HIDDEN, batches_serve=True))

    def refuse(self, error: Exception) -> None:
        self.outcomes: dict[int, Outcome] = dict.fromkeys(
            self.outer.wanted(self.vertex), as_refusal(error)
        )

    def taps(
        self, program: Program, sizes: Sizes, arguments: list[Any], outputs: list[int]
    ) -> list[tuple[Tap, Handler]]:
        """It also fills in those of its outcomes that need no tap."""
        outer, backward, vertex = self.outer, self.outer.backward, self.vertex
        # The graph has a result for each argument, and the node a slot for each tensor.
        places = (place for place, is_needed in enumerate(self.node.needs_input_grad) if is_needed)
        slots = {next(places): slot for _, slot in outer.wiring.links(vertex)}
        leaves = {
            place: outer.leaf_for((vertex, slot), is_direct=True) for place, slot in slots.items()
        }
        if (kind := tuple(leaves.items())) not in program.kept:
            if len(program.kept) >= MOST_PLANS:
                program.kept.clear()
            program.kept[kind] = (layout := Layout(program, leaves)), Plan(layout.wiring)
        layout, plan = program.kept[kind]
        given = dict(zip(program.placeholders, arguments, strict=True))
        graph = CompiledGraph(
            layout, Values(program, sizes, {n: x for n, x in given.items() if not is_tangent(n)})
        )

        tangents = {o: slot for slot, o in enumerate(outputs) if layout.wiring.sources[ROOT][slot]}
        for key, results in outer.graph.metadata.get(vertex, {}).items():
            for each in results if isinstance(results, list) else ():
                if isinstance(each, Result) and each.output in tangents:
                    inside = layout.wiring.target((ROOT, tangents[each.output]))[0]
                    moved = graph.metadata.setdefault(inside, {}).setdefault(key, [])
                    moved.append(each._replace(output=0))
        roots = {slot: self.arriving[o] for o, slot in tangents.items() if o in self.arriving}
        losses = [(ROOT, s) for s, (_, g, _) in roots.items() if g is not None and g.numel() == 1]
        claims = backward.read_compiled_loss(graph, losses, plan.readings) if losses else None
        self.outcomes = {}
        if backward.samples and backward.samples.claims is None:
            return []
        run = CompiledRun(backward, graph, plan)
        taps, _, pooled = run.taps(program, roots, claims or {})
        graph.values = Values(program, sizes, {})  # the compiled code frees each when it is done
        slot_of = {
            leaf: slots[place] for place, leaf in layout.exits.items() if leaf in run.walk.arrived
        }
        for leaf, slot in slot_of.items():
            state = BATCH_NORM if leaf in pooled else run.walk.states(leaf)[0]
            self.outcomes[slot] = _UNREAD if isinstance(state, Mark) else state
        return [
            (tap, functools.partial(self._handle, run, tap, slot_of, program, sizes))
            for tap in taps
        ]

    def _handle(
        self,
        run: CompiledRun,
        tap: Tap,
        slots: dict[int, int],
        program: Program,
        sizes: Sizes,
        tensors: list[Tensor],
    ) -> None:
        backward, parameters = run.backward, {leaf: self._taken(slots[leaf]) for leaf in tap.leaves}
        try:
            if None in parameters.values():  # its factors must outlive memory that is reused
                tensors = [tensor.clone() for tensor in tensors]
            values = run.graph.values = Values(
                program, sizes, dict(zip(tap.inputs, tensors, strict=True))
            )
            for leaf, outcome in run.read(tap).items():
                if (parameter := parameters[leaf]) is not None and backward.consumer:
                    backward.inbox[parameter].append(Delivery(0, None, outcome))
                    backward.consumer.measure(
                        parameter, values[run.graph.layout.vertices[leaf].gradient]
                    )
                    outcome = PerSample()
                self.outcomes[slots[leaf]] = outcome
        except Exception as error:
            self.outcomes |= {slots[leaf]: as_refusal(error) for leaf in tap.leaves}
        run.graph.values = Values(program, sizes, {})

    def _taken(self, slot: int) -> int | None:
        """The parameter in that slot, if this is its only use and it can be measured at once."""
        wiring, backward = self.outer.wiring, self.outer.backward
        above = wiring.target((self.vertex, slot))[0]
        parameter = wiring.leaves.get(above, DATA)
        if parameter < 0 or len(wiring.consumers[above]) > 1 or not backward.consumer:
            return None
        return parameter if backward.arrives_once(parameter) else None


class _Backward:
    """It is kept in the class that torch.compile made for one graph."""

    def __init__(self, node: Any) -> None:
        self._stored = aot.backward_of(node)
        self._programs: list[Program] = []
        self._varying: dict[int, set[int]] = {}
        self._first_shapes: Sequence[Any] = ()
        self._failure: str | None = None

    def run(self, own: Any, arguments: list[Any], listeners: list[_Listener]) -> list[Any] | None:
        try:
            program, taps = self._prepared(own, arguments, listeners)
        except Exception as error:
            for listener in listeners:
                listener.refuse(error)
            return None
        inputs = tuple(tap.inputs for tap, _ in taps)
        return program.run(inputs, [handler for _, handler in taps], arguments) if taps else None

    def _prepared(
        self, own: Any, arguments: list[Any], listeners: list[_Listener]
    ) -> tuple[Program, list[tuple[Tap, Handler]]]:
        if self._failure or not self._stored:
            raise NoPerSampleGradient(self._failure or _HIDDEN, batches_serve=True)
        shapes = tuple(
            each.shape if isinstance(each, Tensor) else each if isinstance(each, int) else None
            for each in arguments
        )
        known = next((each for each in self._programs if each.sizes(arguments, shapes)), None)
        program = known or self._once(self._traced, own, arguments, shapes)
        sizes, outputs = program.sizes(arguments, shapes), self._stored.outputs
        assert sizes is not None
        taps = [tap for each in listeners for tap in each.taps(program, sizes, arguments, outputs)]
        if taps:
            self._once(program.prepare, tuple(tap.inputs for tap, _ in taps))
        if program.sizes(arguments, shapes) is None:  # the compiler has narrowed it
            self._failure = None if known else f"the compiler gave up on its shapes; {_WAY_OUT}"
            return self._prepared(own, arguments, listeners)
        return program, taps

    def _once(self, work: Callable[..., Any], *arguments: Any) -> Any:
        """What has failed to compile would take as long to fail in each step."""
        try:
            return work(*arguments)
        except Exception as error:
            self._failure = f"{as_refusal(error)}; {_WAY_OUT}"
            raise NoPerSampleGradient(self._failure, batches_serve=True) from error

    def _traced(self, own: Any, arguments: list[Any], shapes: Any) -> Program:
        assert self._stored
        module, _, saved = self._stored
        nodes, is_dynamic = module.graph.nodes, bool(saved) or int in map(type, shapes)
        self._first_shapes = self._first_shapes or shapes
        for place, (given, first) in enumerate(zip(nodes, self._first_shapes, strict=False)):
            if isinstance(first, torch.Size):
                axes = self._varying.setdefault(place, set())
                axes |= {a for a, size in enumerate(first) if size != shapes[place][a]}
                axes |= saved.get(place, set())
                if is_tangent(given) and is_dynamic:
                    axes |= set(range(len(first)))
        # Inductor's own operations, such as its random numbers, mean something else outside it.
        uses_inductor = aot.is_inductors(own) or any(
            str(each.target).startswith("prims.inductor") for each in nodes
        )
        self._programs.append(Program(module, arguments, self._varying, uses_inductor))
        return self._programs[-1]
