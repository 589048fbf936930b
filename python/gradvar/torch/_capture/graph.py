"""The part of an autograd graph that leads to the monitored parameters.

A vertex refers to no node. Hooks hold vertices, so otherwise the graph could never be freed.
"""

import copy
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from gradvar.torch._capture import moves
from gradvar.torch._capture.nodes import (
    CUSTOM,
    Edge,
    Unsupported,
    is_pointwise,
    operation,
    output_shape,
)
from gradvar.torch._capture.owners import NOBODY, Owners, Shape

REENTRANT = CUSTOM + "CheckpointFunction"
REARRANGING = {*moves.RESHAPES, *moves.PERMUTATIONS, *moves.WINDOWS, *moves.COPIES}
_LOOKUPS = {"Embedding", "EmbeddingBag", "Gather", REENTRANT, *moves.INDEXING}
_OF_CONSTANTS = {"Mv", "Dot", "Vdot", "Cat", "Stack", "WeightNormInterface"}


class Weight(NamedTuple):
    """A parameter, perhaps cast or reshaped, and then perhaps transposed as a matrix.

    `uses` holds the number of operations that take the parameter in any such form.
    """

    shape: Shape
    uses: list[int]
    is_flipped: bool = False


class Vertex:
    """A node, or a parameter.

    Attributes:
        sources: for each slot, what feeds it.
        is_weight: whether it is a parameter, or one with its entries rearranged.
        weight: the parameter, if the rearrangement is no more than that of a `Weight`.
        claims: the owners of each output's gradient, as far as the graph's structure tells.
        is_settled: whether the claims are all there is to know, so that no consumer need deliver.
        is_hooked: whether its node has its hooks.
        takes_data: whether it may be an activation, once that has been asked.
    """

    __slots__ = (
        "claims",
        "is_hooked",
        "is_settled",
        "is_weight",
        "operation",
        "sources",
        "takes_data",
        "weight",
    )

    def __init__(self, name: str, sources: "list[Source]") -> None:
        self.operation, self.sources = name, sources
        only = sources[0] if name in REARRANGING else None
        self.is_weight: bool = not sources or (only is not None and only[0].is_weight)
        self.weight: Weight | None = None
        self.claims: dict[int, Owners] = {}
        self.is_settled = self.is_hooked = False
        self.takes_data: bool | None = None if sources else False


# A vertex and one of its outputs. None for a tensor that leads to no parameter.
Source = tuple[Vertex, int] | None


def leaf_for(parameter: torch.Tensor) -> Vertex:
    leaf = Vertex("", [])
    leaf.weight = Weight(parameter.shape, [0])
    return leaf


def _vertex_for(node: Any, name: str, sources: list[Source]) -> Vertex:
    vertex = Vertex(name, sources)
    weights = [source[0].weight for source in sources if source and source[0].weight]
    if vertex.is_weight and weights:
        vertex.weight = _rearranged(node, name, weights[0])
    for weight in () if vertex.weight else weights:
        weight.uses[0] += 1
    return vertex


def _rearranged(node: Any, name: str, weight: Weight) -> Weight | None:
    if name in moves.COPIES or (name in moves.RESHAPES and not weight.is_flipped):
        return weight
    if name != "T":
        shape = output_shape(node, 0)
        is_matrix = name in moves.PERMUTATIONS and len(shape) == 2
        if not is_matrix or moves.permutation(Edge(node, 0, 0, shape, shape)) != [1, 0]:
            return None
    return Weight(weight.shape, weight.uses, not weight.is_flipped)


def with_every_input(vertex: Vertex) -> Vertex:
    """The same node, as if an activation fed each slot that leads to no parameter."""
    activation = Vertex("", [None])
    activation.takes_data = True
    result = copy.copy(vertex)
    result.sources = [source or (activation, 0) for source in vertex.sources]
    return result


def is_reentrant(node: Any) -> bool:
    return getattr(node, "_forward_cls", None) is torch.utils.checkpoint.CheckpointFunction


def parameters_of(function: Any) -> set[int] | None:
    """The ids of the parameters that a checkpoint's function seems to use, if it shows any."""
    while isinstance(function, functools.partial):
        function = function.func
    cells = getattr(function, "__closure__", None) or ()
    held = [function, getattr(function, "__self__", None), *(c.cell_contents for c in cells)]
    modules = [each for each in held if isinstance(each, torch.nn.Module)]
    return {id(p) for module in modules for p in module.parameters()} if modules else None


def walk(
    roots: Iterable[Any],
    leaf: Callable[[Any], Source],
    known: Mapping[Any, Source],
    is_outside: Callable[[Any], bool] | None = None,
) -> dict[Any, Source]:
    """Each node above the roots, after its sources, with its vertex if it has one.

    The number is added to that of an output. `leaf` gives the pair for a tensor without history,
    and `known` for a node that has been walked before.
    """
    found: dict[Any, Source] = {None: None}
    pending: list[tuple[Any, Any]] = [(root, None) for root in roots]
    while pending:
        node, edges = pending.pop()
        if node in found:
            continue
        if edges is not None:
            sources = [(s[0], s[1] + n) if (s := found[above]) else None for above, n in edges]
            name = operation(node)
            is_needed = any(sources) or name == REENTRANT
            found[node] = (_vertex_for(node, name, sources), 0) if is_needed else None
        elif node in known:
            found[node] = known[node]
        elif not (edges := node.next_functions):
            found[node] = leaf(node.variable) if hasattr(node, "variable") else None
        elif is_outside and is_outside(node):
            found[node] = None
        else:
            pending.append((node, edges))
            pending += [(above, None) for above, _ in edges if above not in found]
    return found


def takes_data(node: Any, vertex: Vertex) -> bool:
    """Whether a tensor looks like an activation rather than a function of parameters alone.

    The graph does not show which inputs are data. A wrong guess costs time and no accuracy.
    """
    pending, seen = [(node, vertex)], {vertex}
    while pending and vertex.takes_data is None:
        at, own = pending.pop()
        if own.takes_data is False or own.is_weight:
            continue
        is_checkpoint_input = not at.next_functions  # whose history is in the outer graph
        if own.takes_data or is_checkpoint_input or _reads_data(at, own):
            vertex.takes_data = True
            break
        for (above, _), source in zip(at.next_functions, own.sources, strict=True):
            if source and source[0] not in seen:
                seen.add(source[0])
                pending.append((above, source[0]))
    vertex.takes_data = bool(vertex.takes_data)
    return vertex.takes_data


def grows(node: Any) -> bool:
    """Whether the output is larger than each input that has a gradient."""
    shapes = [output_shape(*edge) for edge in node.next_functions if edge[0] is not None]
    return math.prod(output_shape(node, 0)) > max(map(math.prod, shapes), default=0)


def _reads_data(node: Any, vertex: Vertex) -> bool:
    if vertex.operation in _LOOKUPS or all(vertex.sources):
        return vertex.operation in _LOOKUPS
    if is_pointwise(vertex.operation):  # a mask or a frozen weight is no larger than the parameter
        return grows(node)
    return vertex.operation not in _OF_CONSTANTS


def foresee(
    claims: Mapping[tuple[Any, int], Owners], follow: Callable[[Any], bool]
) -> Iterator[tuple[Any, int, Owners]]:
    """Owners above these outputs, before any gradient exists: (node, output, owners).

    It takes one path to each output, into the nodes that `follow` allows, as far as moves go.
    """
    seen = set(claims)
    pending = [
        (node, output, output_shape(node, output), o) for (node, output), o in claims.items()
    ]
    while pending:
        node, output, shape, owners = pending.pop()
        yield node, output, owners
        if (move := moves.move_for(operation(node))) is None or 0 in shape:
            continue
        for slot, source in enumerate(node.next_functions):
            if source[0] is None or source in seen or not follow(source[0]):
                continue
            above = output_shape(*source)
            try:
                moved = 0 not in above and move(Edge(node, output, slot, shape, above), owners)
            except Unsupported:
                continue
            if moved and moved.sole != NOBODY:
                seen.add(source)
                pending.append((source[0], source[1], above, moved))
