"""One example's gradient program as a flat graph, and what can be read from its structure.

It is read after JAX has differentiated it, so custom derivatives have become plain operations.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from gradvar.jax._jaxpr import Operation, Program

PRODUCTS = ("dot_general", "conv_general_dilated", "ragged_dot_general")
LOOKUPS = ("scatter-add", "dynamic_update_slice")
SUMS = ("add", "add_any")


@dataclass(eq=False)
class Value:
    """An array of one example.

    Attributes:
        varies: it depends on the example. Otherwise all share one copy.
        is_needed: it has to be computed, because it does more than lead to a parameter's gradient.
    """

    aval: Any
    varies: bool
    node: "Node | None" = None
    literal: Any = None
    is_needed: bool = False
    uses: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.aval.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def avoidable_node(self) -> "Node | None":
        """What makes it for each example, if only gradients use it."""
        return self.node if self.varies and not self.is_needed else None


@dataclass(eq=False)
class Node:
    """An `Operation` between values. A scan has a `body`."""

    name: str
    params: Mapping[str, Any]
    apply: Callable[..., Sequence[Any]]
    inputs: list[Value]
    outputs: list[Value] = field(default_factory=list)
    body: "Graph | None" = None


class Graph:
    """A program's values. `varies` says which of its inputs depend on the example."""

    def __init__(self, program: Program, varies: Sequence[bool]) -> None:
        known = {v: Value(v.aval, flag) for v, flag in zip(program.inputs, varies, strict=True)}
        known |= {v: Value(v.aval, False, literal=v.literal) for v in program.constants}
        self.nodes: list[Node] = []
        for operation in program.operations:
            self.nodes.append(_node(operation, [known[each] for each in operation.inputs]))
            known.update(zip(operation.outputs, self.nodes[-1].outputs, strict=True))
        self.constants = {known[each]: array for each, array in program.constants.items()}
        self.inputs = [known[each] for each in program.inputs]
        self.outputs = [known[each] for each in program.outputs]
        for value in (*self.outputs, *(value for node in self.nodes for value in node.inputs)):
            value.uses += 1

    def mark_needed(self, outputs: Sequence[Value]) -> None:
        """Sets `is_needed`, given the outputs that are no gradients."""
        for value in outputs:
            value.is_needed = True
        for node in reversed(self.nodes):
            needed = node.inputs
            if node.body:
                pairs = zip(node.body.outputs, node.outputs, strict=True)
                node.body.mark_needed([inner for inner, outer in pairs if outer.is_needed])
                starts = range(node.params["num_consts"], first_scanned(node))
                needed = [
                    value
                    for index, value in enumerate(node.inputs)
                    if index not in starts or increments(node, index - starts.start) is None
                ]
            elif not any(value.is_needed for value in node.outputs):
                needed = factors_of(node)
            for value in needed:
                value.is_needed = True

    def weight_sizes(self) -> set[int]:
        """Of the arrays that all examples share, but for mere repetitions."""
        sizes = {value.size for value in self.inputs if not value.varies}
        for node in self.nodes:
            if node.body:
                sizes |= node.body.weight_sizes()
            elif node.name != "broadcast_in_dim":
                sizes |= {value.size for value in node.outputs if not value.varies}
        return sizes


def _node(operation: Operation, inputs: list[Value]) -> Node:
    node = Node(operation.name, operation.params, operation.apply, inputs)
    varies = [value.varies for value in inputs]
    if operation.body:
        node.body, varies = _scan_body(node, operation.body)
    elif node.name != "barrier":  # which passes each array on by itself
        varies = [any(varies)] * len(operation.outputs)
    pairs = zip(operation.outputs, varies, strict=True)
    node.outputs = [Value(variable.aval, flag, node) for variable, flag in pairs]
    return node


def first_scanned(scan: Node) -> int:
    """The index of the first input that is neither a constant nor a carry."""
    return int(scan.params["num_consts"] + scan.params["num_carry"])


def _scan_body(scan: Node, program: Program) -> tuple[Graph, list[bool]]:
    """The body, and which outputs vary. A carry varies if any step can make it."""
    varies = [value.varies for value in scan.inputs]
    carry, count = slice(scan.params["num_consts"], first_scanned(scan)), scan.params["num_carry"]
    while True:
        body = Graph(program, varies)
        outputs = [value.varies for value in body.outputs]
        carried = [a or b for a, b in zip(varies[carry], outputs[:count], strict=True)]
        if carried == varies[carry]:
            return body, carried + outputs[count:]
        varies[carry] = carried


def addends(value: Value) -> list[Value]:
    """Values of the same shape that add up to this one."""
    found, waiting = [], [value]
    while waiting:
        each = waiting.pop()
        node = each.avoidable_node
        is_sum = node and node.name in SUMS and (each is value or each.uses == 1)
        if node and is_sum and all(part.shape == value.shape for part in node.inputs):
            waiting += reversed(node.inputs)
        else:
            found.append(each)
    return found


def increments(scan: Node, index: int) -> list[Value] | None:
    """What each step adds to a carry that is only ever added to, and otherwise None."""
    assert scan.body
    before, after = scan.body.inputs[scan.params["num_consts"] + index], scan.body.outputs[index]
    parts = addends(after)
    is_sum = before.uses == after.uses == 1 and before in parts
    return [part for part in parts if part is not before] if is_sum else None


def unbroadcast(value: Value, rank: int) -> tuple[Value, tuple[int, ...]]:
    """What a value repeats, and that array's shape with ones where it is repeated."""
    if not value.node or value.node.name != "broadcast_in_dim":
        return value, value.shape or (1,) * rank
    source = value.node.inputs[0]
    sizes = dict(zip(value.node.params["broadcast_dimensions"], source.shape, strict=True))
    return source, tuple(sizes.get(axis, 1) for axis in range(rank))


def is_zero(value: Value) -> bool:
    keeps_zero = ("broadcast_in_dim", "convert_element_type", "pvary", "reshard")
    while value.node and value.node.name in keeps_zero:
        value = value.node.inputs[0]
    return value.literal is not None and not value.shape and bool(value.literal == 0)


def is_outer_product(node: Node) -> bool:
    """A multiplication whose result is larger than any of its examples' own operands."""
    if node.name != "mul":
        return False
    result = node.outputs[0]
    parts = [unbroadcast(value, len(result.shape)) for value in node.inputs]
    is_covered = tuple(map(max, parts[0][1], parts[1][1])) == result.shape
    return is_covered and all(value.size < result.size for value, _ in parts if value.varies)


def factors_of(node: Node) -> list[Value]:
    """The inputs, if this is how a backward pass makes a weight's gradient from activations."""
    if node.name in LOOKUPS:  # where all examples read the same place, it may hold a layer's weight
        return node.inputs[1:] if sum(value.varies for value in node.inputs[1:]) > 1 else []
    is_product = node.name in PRODUCTS or is_outer_product(node)
    return node.inputs if is_product and all(value.varies for value in node.inputs[:2]) else []
