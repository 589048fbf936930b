"""Running a compiled node's backward graph with taps, in place of the one without.

The forward pass, and every backward pass that is not measured, is the user's own compiled code.
"""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradvar.torch._capture.compiled.program import (
    Handler,
    Program,
    Taps,
    backward_graph,
    is_tangent,
)
from gradvar.torch._capture.compiled.survey import Source, State, Survey, Tap
from gradvar.torch._capture.compiled.taps import Reader
from gradvar.torch._capture.compiled.values import Sizes, Values
from gradvar.torch._capture.flow import Outcome
from gradvar.torch._capture.graph import Vertex
from gradvar.torch._capture.nodes import CUSTOM, Unsupported, reason_for, uncompiled
from gradvar.torch._capture.owners import Owners
from gradvar.torch._capture.parts import Shared

OPERATION = CUSTOM + "CompiledFunction"

_MOST_SURVEYS = 256
_WAY_OUT = "run measured steps on the uncompiled model"
_HIDDEN = (
    "gradvar cannot see into this compiled backward pass, with tensor subclasses or "
    f"PyTorch {torch.__version__}; {_WAY_OUT}"
)


class Listener(NamedTuple):
    """One trace's interest in one run of a compiled node.

    Attributes:
        arriving: for each output of the node whose samples are known.
        sources: for each slot that is wanted.
        takers: for those of them whose per-sample gradients are used up at once, with their sum.
            Any other must outlive the memory that the compiled code reuses.
        outcomes: is filled, by slot.
    """

    samples: int
    arriving: Mapping[int, Outcome]
    sources: Mapping[int, Vertex]
    takers: Mapping[int, Callable[[Shared, Tensor], None]]
    outcomes: dict[int, Outcome]


def listen(node: Any, listener: Listener) -> None:
    """Call it just before the node runs."""
    listener.outcomes.update(dict.fromkeys(listener.sources, _HIDDEN))
    function = node._forward_cls
    if "_gradvar_backward" not in vars(function):
        function._gradvar_backward = None
        function._gradvar_backward = _Backward(function)
    if function._gradvar_backward:
        vars(node).setdefault("_gradvar_listeners", []).append(listener)


def _outputs_with_tangents(metadata: Any) -> list[int]:
    """An output that is a view of another, or takes no gradient, has none in the graph."""
    changed = [metadata.input_info[place] for place in metadata.mutated_inp_runtime_indices]
    kinds = ("non_alias", "unsafe_view_alias", "custom_function_view")
    has = [each.mutates_data and each.requires_grad for each in changed] + [
        each.output_type.name in kinds
        and issubclass(each.raw_type, Tensor)
        and getattr(each, "requires_grad_for_backward", each.requires_grad)
        for each in metadata.output_info
    ]
    return [
        output for output, yes in enumerate(has + [True] * metadata.num_intermediate_bases) if yes
    ]


class _Backward:
    """It takes the place of `_backward_impl` in the class that torch.compile made for one graph."""

    def __init__(self, function: Any) -> None:
        self._original, self._metadata = function._backward_impl, function.metadata
        self._compiler = inspect.getclosurevars(self._original).nonlocals["backward_compiler"]
        if function.maybe_subclass_metadata is not None:
            raise Unsupported(_HIDDEN)
        self._module = backward_graph(function._lazy_backward_info)
        self._outputs = _outputs_with_tangents(self._metadata)
        self._programs: list[Program] = []
        self._surveys: dict[Any, Survey] = {}
        self._sizes: dict[Any, Sizes] = {}
        self._varying: dict[int, set[int]] = {}
        self._first_shapes: Sequence[Any] = ()
        self._failure: str | None = None
        function._backward_impl = self

    @uncompiled
    def __call__(self, node: Any, arguments: list[Any]) -> Any:
        listeners: list[Listener] = vars(node).pop("_gradvar_listeners", [])
        if not listeners:
            return self._original(node, arguments)
        # The user's own is compiled first in any case. Skipped steps then compile nothing, and
        # DistributedDataParallel counts on the order in which that happens.
        is_kept = torch._C._autograd._get_current_graph_task_keep_graph()
        own = self._compiler.get_or_compile(saved_tensors_use_once=not is_kept)
        with torch._C._DisableAutocast():
            try:
                program, taps, handlers = self._prepared(node, arguments, listeners, own)
            except Exception as error:
                for listener in listeners:
                    listener.outcomes.update(dict.fromkeys(listener.sources, reason_for(error)))
            else:
                node.maybe_clear_saved_tensors()
                return program.run(taps, handlers, arguments)
        return self._original(node, arguments)

    def _prepared(
        self, node: Any, arguments: list[Any], listeners: list[Listener], own: Any
    ) -> tuple[Program, Taps, list[Handler]]:
        if self._failure:
            raise Unsupported(self._failure)
        shapes = tuple(
            each.shape if isinstance(each, Tensor) else each if isinstance(each, int) else None
            for each in arguments
        )
        program = next(
            (p for p in self._programs if p.symbols(arguments, shapes) is not None), None
        )
        is_new = program is None
        program = program or self._once(self._traced, node, arguments, shapes, own)
        if (program, shapes) not in self._sizes:
            self._sizes[program, shapes] = Sizes(program.symbols(arguments, shapes) or {})
        sizes, handlers, inputs = self._sizes[program, shapes], [], []
        for listener in listeners:
            for tap, handler in self._heard(program, sizes, node, arguments, listener):
                inputs.append(tap.inputs)
                handlers.append(handler)
        self._once(program.prepare, tuple(inputs))
        if program.symbols(arguments, shapes) is None:
            if is_new:
                self._failure = _HIDDEN
            return self._prepared(node, arguments, listeners, own)
        return program, tuple(inputs), handlers

    def _once(self, work: Callable[..., Any], *arguments: Any) -> Any:
        """What has failed to compile would take as long to fail in each step."""
        try:
            return work(*arguments)
        except Exception as error:
            self._failure = f"{reason_for(error)}; {_WAY_OUT}"
            raise Unsupported(self._failure) from error

    def _traced(self, node: Any, arguments: list[Any], shapes: Any, own: Any) -> Program:
        from torch._inductor.output_code import OutputCode

        nodes = self._module.graph.nodes
        saved = self._metadata.dynamic_saved_tensors_idxs
        self._first_shapes = self._first_shapes or shapes
        for place, (given, first) in enumerate(zip(nodes, self._first_shapes, strict=False)):
            if isinstance(first, torch.Size):
                axes = self._varying.setdefault(place, set())
                axes |= {a for a, size in enumerate(first) if size != shapes[place][a]}
                axes |= saved.get(place - len(node.symints), set())
                if is_tangent(given) and (saved or node.symints):
                    axes |= set(range(len(first)))
        # Inductor's own operations, such as its random numbers, mean something else outside it.
        uses_inductor = isinstance(inspect.unwrap(own), OutputCode) or any(
            str(each.target).startswith("prims.inductor") for each in nodes
        )
        self._programs.append(Program(self._module, arguments, self._varying, uses_inductor))
        return self._programs[-1]

    def _heard(
        self, program: Program, sizes: Sizes, node: Any, arguments: list[Any], listener: Listener
    ) -> list[tuple[Tap, Handler]]:
        """It also fills in those of the listener's outcomes that need no tap."""
        # The graph has a result for each argument, and the node a slot for each tensor.
        places = (place for place, is_needed in enumerate(node.needs_input_grad) if is_needed)
        slots = {next(places): s for s, (above, _) in enumerate(node.next_functions) if above}
        sources = {
            p: _source(listener.sources[s]) for p, s in slots.items() if s in listener.sources
        }
        states: dict[Any, State] = {}
        arrived = {}
        for tangent, output in zip(program.tangents, self._outputs, strict=True):
            outcome = listener.arriving.get(output) or Owners.nobody(tangent.meta["val"].ndim)
            if isinstance(outcome, Shared):
                arrived[tangent] = outcome
            states[tangent] = None if isinstance(outcome, Shared) else outcome
        key = sizes, listener.samples, *states.values(), *sources.items()
        if (survey := self._surveys.get(key)) is None:
            given = zip(program.placeholders, arguments, strict=True)
            values = Values(program, sizes, {n: x for n, x in given if n not in states})
            survey = Survey(program, values, listener.samples, states, sources)
            if len(self._surveys) + len(self._sizes) > _MOST_SURVEYS:
                self._surveys, self._sizes = {}, {}
            if survey.is_lasting:
                self._surveys[key] = survey
        for place, result in survey.results.items():
            listener.outcomes[slots[place]] = survey.states[result] or _HIDDEN

        def handle(tap: Tap, tensors: list[Tensor]) -> None:
            try:
                if not all(slots[place] in listener.takers for place in tap.results):
                    tensors = [tensor.clone() for tensor in tensors]
                values = Values(program, sizes, dict(zip(tap.inputs, tensors, strict=True)))
                found = Reader(program, survey, values, listener.samples).read(tap, arrived)
                for place, shared in found.items():
                    if take := listener.takers.get(slots[place]):
                        take(shared, values[tap.results[place]])
                    listener.outcomes[slots[place]] = Shared() if take else shared
            except Exception as error:
                listener.outcomes.update({slots[p]: reason_for(error) for p in tap.results})

        return [(tap, functools.partial(handle, tap)) for tap in survey.taps]


def _source(vertex: Vertex) -> Source:
    weight = vertex.weight
    return Source(vertex.is_weight, weight.shape if weight and not weight.is_flipped else None)
