"""A backward graph as plain records, and its fingerprint.

Vertices are numbered. Vertex 0 stands for the caller of backward(), and has a slot for each root.
"""

import functools
import itertools
import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any

from gradvar.torch._capture import ops
from gradvar.torch._capture.node import Node
from gradvar.torch._capture.sample_index import Shape
from gradvar.torch._compat import nodes

ROOT = 0
Output = tuple[int, int]  # a vertex and one of its outputs: a tensor of the forward pass
Link = tuple[int, int]  # a vertex and one of its slots: one use of a tensor
Scope = Mapping[int, Sequence[Link]]  # some vertices, each with the links that it waits for

# What a leaf is, unless it is a monitored parameter, which has its number. The last two are inputs
# of a graph that lies within another.
UNMONITORED, DATA, OUTER_ACTIVATION, OUTER_WEIGHT = -1, -2, -3, -4


class Wiring:
    """What all graphs with one fingerprint share. Each list has an entry for each vertex.

    Attributes:
        kinds: equal for vertices with the same operation, settings and shapes.
        sources: what feeds each slot, or None for a tensor that takes no gradient.
        order: the vertices, each before its sources.
        is_weight: whether it is a parameter, or one with its entries rearranged.
        takes_data: whether it looks like an activation, and not a function of weights alone.
        is_wanted: whether it leads to a monitored parameter.
        is_models: whether it leads to any parameter of the model.
    """

    def __init__(
        self,
        operations: list[ops.Operation],
        kinds: Sequence[int],
        sources: list[list[Output | None]],
        leaves: Mapping[int, int],
        shape: Callable[[Output], Shape] | None,
    ) -> None:
        """Without `shape`, all that is no weight is taken for an activation."""
        self.operations, self.kinds, self.sources, self.leaves = operations, kinds, sources, leaves
        waiting = [0] * len(sources)
        for vertex, _ in filter(None, itertools.chain.from_iterable(sources)):
            waiting[vertex] += 1
        self.order, self.consumers = [ROOT], [list[Link]() for _ in sources]
        for vertex in self.order:
            for slot, source in enumerate(sources[vertex]):
                if source:
                    self.consumers[source[0]].append((vertex, slot))
                    if len(self.consumers[source[0]]) == waiting[source[0]]:
                        self.order.append(source[0])

        self.is_weight, self.takes_data, self.is_wanted, self.is_models = (
            [False] * len(sources) for _ in range(4)
        )
        for vertex in reversed(self.order[1:]):
            if (leaf := leaves.get(vertex)) is not None:
                self.is_weight[vertex] = leaf not in (DATA, OUTER_ACTIVATION)
                self.takes_data[vertex] = not self.is_weight[vertex]
                self.is_wanted[vertex] = leaf not in (DATA, UNMONITORED)
                self.is_models[vertex] = leaf != DATA
                continue
            operation, above = operations[vertex], [s[0] for s in sources[vertex] if s]
            is_closed = operation is ops.REENTRANT  # its parameters show only when it runs
            self.is_wanted[vertex] = is_closed or any(self.is_wanted[v] for v in above)
            self.is_models[vertex] = is_closed or any(self.is_models[v] for v in above)
            self.is_weight[vertex] = operation.rearranges and all(self.is_weight[v] for v in above)
            self.takes_data[vertex] = not self.is_weight[vertex] and (
                shape is None
                or any(self.takes_data[v] for v in above)
                or self._reads_data(vertex, shape)
            )

    def _reads_data(self, vertex: int, shape: Callable[[Output], Shape]) -> bool:
        """The graph does not show which inputs are data. A wrong guess costs only time."""
        operation, sources = self.operations[vertex], self.sources[vertex]
        if operation.reads_data is not None or all(sources):
            return bool(operation.reads_data)
        if not operation.is_pointwise:
            return True
        # A mask or a frozen weight is no larger than the parameter.
        return math.prod(shape((vertex, 0))) > max(math.prod(shape(s)) for s in sources if s)

    def target(self, link: Link) -> Output:
        source = self.sources[link[0]][link[1]]
        assert source is not None
        return source

    def links(self, vertex: int) -> list[Link]:
        return [(vertex, slot) for slot, source in enumerate(self.sources[vertex]) if source]

    def above(self, outputs: Iterable[Output], ends: Container[Output] = ()) -> list[Output]:
        """These and all that they are made of, the nearest first, as far as the `ends`."""
        found = list(dict.fromkeys(outputs))
        seen = set(found)
        for output in found:
            for source in () if output in ends else self.sources[output[0]]:
                if source and source not in seen:
                    seen.add(source)
                    found.append(source)
        return found

    def scope(self, vertices: Iterable[int]) -> Scope:
        inside = set(vertices)
        return {v: [link for link in self.consumers[v] if link[0] in inside] for v in inside}

    @functools.cached_property
    def signature(self) -> frozenset[Any]:
        """Which operation feeds which. Graphs that only route their rows otherwise share it."""
        return frozenset(
            (operation, slot, self.operations[source[0]])
            for operation, sources in zip(self.operations, self.sources, strict=True)
            for slot, source in enumerate(sources)
            if source
        )

    @functools.cached_property
    def rank(self) -> dict[int, int]:
        return {vertex: place for place, vertex in enumerate(self.order)}

    @functools.cached_property
    def wanted_scope(self) -> Scope:
        return {v: self.consumers[v] for v in self.order if self.is_wanted[v]}


class Graph:
    """One pass's own nodes and sizes.

    Attributes:
        metadata: of the nodes that have any, by vertex.
        sizes: equal for two graphs of one plan if all their sizes and settings are.
        is_real: whether no tensor in it is complex.
    """

    wiring: Wiring
    metadata: dict[int, dict[Any, Any]]
    sizes: Any
    is_real = True

    def __init__(self) -> None:
        self.nodes: dict[int, Node] = {}  # those that have been asked for

    def shape(self, output: Output) -> Shape:
        raise NotImplementedError

    def new_node(self, vertex: int) -> Node:
        raise NotImplementedError

    def mixes_at(self, vertex: int) -> bool:
        """For a vertex with a shared gradient: whether that is an activation's."""
        return self.wiring.takes_data[vertex]

    def joins(self, vertex: int) -> bool:
        """Whether it may have several activations among its inputs."""
        return sum(self.wiring.takes_data[s[0]] for s in self.wiring.sources[vertex] if s) > 1

    def node(self, vertex: int) -> Node:
        if (node := self.nodes.get(vertex)) is None:
            node = self.nodes[vertex] = self.new_node(vertex)
        return node


class AutogradGraph(Graph):
    """It gets its `wiring` from a plan.

    Attributes:
        raw: autograd's own node for each vertex.
        records: for each kind of vertex: its class, its settings and its outputs.
        fingerprint: all of the graph but for the values of its sizes and settings. It tells which
            of those are equal, and which sizes are 0 or 1.
    """

    def __init__(self, roots: Sequence[tuple[Any, int]], leaves: Mapping[int, int]) -> None:
        """`leaves` says what each is, by the id of its tensor. The others are DATA."""
        super().__init__()
        self.raw: list[Any] = [_Caller(roots)]
        self.metadata, self._leaves = {}, {}
        vertices: dict[Any, int] = {None: -1}
        records: dict[Any, int] = {}
        kinds, edges = list[int](), list[int]()
        raw, node_type, outputs_of = self.raw, nodes.node_type, nodes.outputs_of
        # This loop is most of what a step costs that has a plan.
        for vertex, node in enumerate(raw):
            sources = node.next_functions
            for source, output in sources:
                if (known := vertices.get(source)) is None:
                    known = vertices[source] = len(raw)
                    raw.append(source)
                edges += known, output
            if not vertex:
                record: Any = None, None, (), len(sources)
            elif sources:
                outputs, kind = outputs_of(node), type(node)
                if len(outputs) == 1:
                    outputs = ((tuple(outputs[0].shape), outputs[0].dtype),)
                else:
                    outputs = tuple([(tuple(each.shape), each.dtype) for each in outputs])
                record = kind, node_type(kind).read_settings(node), outputs, len(sources)
                if node.metadata:
                    self.metadata[vertex] = node.metadata
            else:
                tensor = getattr(node, "variable", None)
                self._leaves[vertex] = leaves.get(id(tensor), DATA)
                record = None, None, ((() if tensor is None else tensor.shape, None),), 0
            kinds.append(records.setdefault(record, len(records)))
        self.records, self._kinds, self._edges = list(records), kinds, edges
        self.sizes = self.records
        # Not a method, or each node would hold the graph that holds it.
        self._shapes = functools.partial(_shape, self.records, kinds)
        outline = tuple(
            (kind, slots, *(tuple(min(size, 2) for size in shape) for shape, _ in outputs))
            for kind, _, outputs, slots in records
        )
        self.dtypes = {dtype for record in records for _, dtype in record[2] if dtype}
        self.is_real = not any(dtype.is_complex for dtype in self.dtypes)
        self.fingerprint = outline, tuple(kinds), tuple(edges), *self._leaves.values(), self.is_real

    def new_wiring(self) -> Wiring:
        names = [kind and nodes.node_type(kind).operation for kind, *_ in self.records]
        known = [ops.operation(name) if name else ops.UNKNOWN for name in names]
        pairs = zip(self._edges[::2], self._edges[1::2], strict=True)
        sources = [
            [pair if (pair := next(pairs))[0] >= 0 else None for _ in range(self.records[kind][3])]
            for kind in self._kinds
        ]
        operations = [known[kind] for kind in self._kinds]
        return Wiring(operations, self._kinds, sources, self._leaves, self.shape)

    def shape(self, output: Output) -> Shape:
        return self._shapes(output)

    def new_node(self, vertex: int) -> Node:
        _, settings, outputs, _ = self.records[self._kinds[vertex]]
        return Node(self.raw[vertex], settings, outputs, self.wiring.sources[vertex], self._shapes)


def _shape(records: list[Any], kinds: list[int], output: Output) -> Shape:
    return tuple(records[kinds[output[0]]][2][output[1]][0])


class _Caller:
    def __init__(self, roots: Sequence[tuple[Any, int]]) -> None:
        self.next_functions = roots
