"""Following the owners through a graph before any gradient exists, in one sweep.

Most nodes then need no hook, which costs ten times as much inside a backward pass as its move does
here.
"""

from collections.abc import Mapping
from typing import Any

from gradvar.torch._capture import moves
from gradvar.torch._capture.graph import Vertex
from gradvar.torch._capture.nodes import Edge, Unsupported, output_shapes
from gradvar.torch._capture.owners import NOBODY, Owners, Shape


def settle(nodes: Mapping[Vertex, Any]) -> None:
    """Spreads the claims from the vertices that have some. Each vertex comes after its sources.

    A vertex is settled if the moves of all its consumers tell its owners, and agree.
    """
    shapes = {v: output_shapes(node) for v, node in nodes.items() if not v.is_weight}
    doubted: set[Vertex] = set()
    for vertex in reversed(shapes):
        vertex.is_settled = bool(vertex.claims) and vertex not in doubted
        move = moves.move_for(vertex.operation) if vertex.claims else None
        # What this move says holds only for some strides of the real gradient.
        is_sure = vertex.is_settled and vertex.operation != "AsStrided"
        for slot, pair in enumerate(vertex.sources):
            if pair is None or (source := pair[0]) not in shapes:
                continue
            shape = shapes[source][pair[1]]
            moved = move and _moved(move, nodes[vertex], vertex, slot, shapes[vertex], shape)
            if moved and (earlier := source.claims.setdefault(pair[1], moved)) is not moved:
                moved = earlier.joined(moved)
                source.claims[pair[1]] = moved or earlier
            if not (moved and is_sure):
                doubted.add(source)


def _moved(
    move: moves.Move, node: Any, vertex: Vertex, slot: int, outputs: list[Shape], shape: Shape
) -> Owners | None:
    total = None
    for output, owners in vertex.claims.items():
        if 0 in shape or 0 in outputs[output]:
            return None
        try:
            moved = move(Edge(node, output, slot, outputs[output], shape), owners)
        except Unsupported:
            return None
        if not (total := moved and (total.joined(moved) if total else moved)):
            return None
    return total if total and total.sole != NOBODY else None
