"""The autograd graph of one forward pass, and the ways in which it uses each parameter."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor
from torch.utils import checkpoint

from gradvar.torch._rules import RULES

# Nodes that pass a parameter on with its elements in the same order.
_VIEWS = {"ViewBackward0", "UnsafeViewBackward0", "ReshapeAliasBackward0", "UnsqueezeBackward0"}
_COPIES = {"ToCopyBackward0", "CloneBackward0", "AliasBackward0"}


@dataclass(frozen=True)
class Route:
    """A way from a parameter to input `slot` of a node that has a rule."""

    node: Any
    slot: int
    source: Any  # the node just before it
    transposed: bool = False
    reshaped: bool = False
    through: tuple[Any, ...] = ()


class Graph:
    def __init__(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        """The part between these tensors."""
        outside = {tensor.grad_fn for tensor in inputs}
        self.consumers: dict[Any, list[tuple[Any, int]]] = defaultdict(list)
        self.leaves: dict[int, Any] = {}  # by the id of the parameter
        self.nodes = list(dict.fromkeys(t.grad_fn for t in outputs if t.grad_fn is not None))
        index = {node: i for i, node in enumerate(self.nodes)}
        structure: list[Any] = []
        for node in self.nodes:  # which grows as it is walked
            structure.append(type(node))
            if not node.next_functions and hasattr(node, "variable"):
                self.leaves[id(node.variable)] = node
            for slot, (source, _) in enumerate(node.next_functions):
                if source is None or source in outside:
                    continue
                if source not in index:
                    index[source] = len(self.nodes)
                    self.nodes.append(source)
                self.consumers[source].append((node, slot))
                structure.append(index[source])
        self.structure = tuple(structure)

    def routes(self, start: Any) -> list[Route] | None:
        """Every way on from a node; None if one of them meets a node without a rule."""
        found, pending = [], [Route(start, 0, None)]
        while pending:
            at = pending.pop()
            if not self.consumers.get(at.node):
                return None
            for node, slot in self.consumers[at.node]:
                name, step = node.name(), replace(at, node=node, slot=slot, source=at.node)
                if name in RULES:
                    found.append(step)
                    continue
                step = replace(step, through=(*at.through, node))
                if name == "TBackward0" and not at.reshaped and len(shape_of(node)) == 2:
                    pending.append(replace(step, transposed=not at.transposed))
                elif name in _VIEWS and not at.transposed:
                    pending.append(replace(step, reshaped=True))
                elif name in _COPIES:
                    pending.append(step)
                else:
                    return None
        return found


def shape_of(node: Any) -> tuple[int, ...]:
    """Of the tensor that the node's operation gave."""
    return tuple(node._input_metadata[0].shape)


@contextmanager
def visible_checkpoints() -> Iterator[None]:
    """Makes reentrant checkpoints behave as non-reentrant ones, which compute the same.

    A reentrant one builds its graph only in the middle of the backward pass, too late to be probed.
    """
    function: Any = checkpoint.CheckpointFunction
    original, is_outermost = function.apply, "apply" not in vars(function)

    def apply(run: Any, preserve_rng_state: bool, *arguments: Any) -> Any:
        if not any(isinstance(a, Tensor) and a.requires_grad for a in arguments):
            return original(run, preserve_rng_state, *arguments)  # which then has no gradient
        return checkpoint.checkpoint(
            run, *arguments, use_reentrant=False, preserve_rng_state=preserve_rng_state
        )

    if is_outermost:
        function.apply = apply
    try:
        yield
    finally:
        if is_outermost:
            del function.apply
