"""A compiled backward graph in the form of an eager one, so that the same walk serves it.

Each step of a gradient through an operation is a vertex. So is each gradient that takes several
steps, or leaves the graph.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import fx

from gradvar.torch._capture import ops
from gradvar.torch._capture.fx.operations import Step, operands
from gradvar.torch._capture.fx.program import Program
from gradvar.torch._capture.fx.values import Values
from gradvar.torch._capture.graph import Graph, Output, Wiring
from gradvar.torch._capture.node import Gradients, Node
from gradvar.torch._capture.sample_index import Shape


class Vertex(NamedTuple):
    """`gradient` arrives at it. Without a `step`, it goes on as it is."""

    gradient: fx.Node
    name: str = "Clone"
    step: Step | None = None


def _is_literal(saved: Any) -> bool:
    return not callable(saved) and not operands(saved)


def _sizes(node: fx.Node) -> str:
    return str(node.meta["val"].shape)


def _name(step: Step, result: fx.Node) -> str:
    is_added = step.operation == "Add" and (not step.slot or step.saved["alpha"] == 1)
    return "Clone" if is_added and _sizes(step.source) == _sizes(result) else step.operation


class Layout:
    """Of one program, where `leaves` says what each of its wanted results is.

    Attributes:
        exits: the leaf of each result that depends on a tangent, by its place.
        mixing: the vertices that a probe has found to mix samples which lie on these axes.
    """

    def __init__(self, program: Program, leaves: Mapping[int, int]) -> None:
        self.vertices: list[Any] = [None]
        self.exits: dict[int, int] = {}
        self.mixing: set[tuple[int, Shape]] = set()
        sources: list[list[Output | None]] = [[]]
        users: dict[fx.Node, list[Output | None]] = defaultdict(list)

        def add(vertex: Vertex, own: list[Output | None]) -> Output:
            self.vertices.append(vertex)
            sources.append(own)
            return len(sources) - 1, 0

        def joined(node: fx.Node) -> Output | None:
            own = users[node]
            return add(Vertex(node), own) if len(own) > 1 else next(iter(own), None)

        fed = dict.fromkeys(program.tangents)
        fed |= {n: None for n, steps in program.steps.items() if steps}
        for place in leaves:
            if (node := program.results[place]) in fed:
                users[node].append(leaf := add(Vertex(node), []))
                self.exits[place] = leaf[0]
        for node in reversed(program.steps):
            if target := joined(node):
                for step in program.steps[node]:
                    slots = range(2 if step.operation == "Mm" else step.slot + 1)
                    own = [target if slot == step.slot else None for slot in slots]
                    vertex = Vertex(step.source, _name(step, node), step)
                    users[step.source].append(add(vertex, own))
        sources[0] = [joined(tangent) for tangent in program.tangents]

        records: dict[Any, int] = {}
        kinds = [-1]
        for (gradient, name, step), own in zip(self.vertices[1:], sources[1:], strict=True):
            saved = {k: v for k, v in step.saved.items() if _is_literal(v)} if step else {}
            record = name, len(own), _sizes(gradient), str(saved)
            kinds.append(records.setdefault(record, len(records)))
        operations = [ops.UNKNOWN, *(ops.operation(each.name) for each in self.vertices[1:])]
        codes = {vertex: leaves[place] for place, vertex in self.exits.items()}
        self.wiring = Wiring(operations, kinds, sources, codes, None)


class CompiledGraph(Graph):
    """
    Attributes:
        values: those that are at hand: the graph's arguments at first, and later a tap's.
        mixed: the vertices whose shared gradients look like those of activations.
    """

    def __init__(self, layout: Layout, values: Values) -> None:
        super().__init__()
        self.layout, self.wiring, self.values = layout, layout.wiring, values
        self.sizes = values.sizes
        self.metadata, self.mixed = {}, set[int]()

    def shape(self, output: Output) -> Shape:
        return self.values.shape(self.layout.vertices[output[0]].gradient)

    def new_node(self, vertex: int) -> Node:
        inputs = [source and self.shape(source) for source in self.wiring.sources[vertex]]
        return _Node(self, self.layout.vertices[vertex], [self.shape((vertex, 0))], inputs)

    def joins(self, vertex: int) -> bool:
        return True  # each step shows just one input

    def mixes_at(self, vertex: int) -> bool:
        return vertex in self.mixed and self.wiring.operations[vertex].is_heavy


class _Node(Node):
    def __init__(
        self,
        graph: CompiledGraph,
        vertex: Vertex,
        shapes: list[Shape],
        inputs: Sequence[Shape | None],
    ) -> None:
        self._graph, self._step = graph, vertex.step
        self.name, self.shapes, self.input_shapes = vertex.name, shapes, inputs

    def setting(self, name: str) -> Any:
        assert self._step
        self.was_read |= not _is_literal(self._step.saved[name])
        return self._graph.values.resolved(self._step.saved[name])

    def saved(self, name: str) -> Any:
        self.was_read = True
        return self.setting(name)

    def identity(self) -> tuple[Any, list[Any]]:
        assert self._step
        return (self.name, self._step.occurrence), [*map(self.saved, self._step.saved)]

    def rerun(self, grad_outputs: Gradients) -> Gradients:
        (gradient,), step = grad_outputs, self._step
        assert gradient is not None
        result = self._graph.values.through(step, gradient) if step else gradient
        return [result] * len(self.input_shapes)
