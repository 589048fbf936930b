"""The values of a backward graph's nodes, and its links dressed up as autograd nodes."""

import functools
import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from gradvar.torch._capture.compiled.operations import Link, name_of
from gradvar.torch._capture.compiled.program import Program
from gradvar.torch._capture.nodes import Edge, Run, Unsupported
from gradvar.torch._capture.owners import Shape


class Sizes:
    """Those of one call, from the value of each symbolic length."""

    def __init__(self, symbols: Mapping[Any, int]) -> None:
        self._symbols = symbols
        self._numbers: dict[Any, Any] = {}
        self._shapes: dict[Node, Shape] = {}

    def number(self, size: Any) -> Any:
        if not isinstance(size, torch.SymInt):
            return size
        if (formula := size.node.expr) not in self._numbers:
            self._numbers[formula] = int(formula.xreplace(self._symbols))
        return self._numbers[formula]

    def shape(self, node: Node) -> Shape:
        if node not in self._shapes:
            self._shapes[node] = tuple(map(self.number, node.meta["val"].shape))
        return self._shapes[node]


class Values:
    """Some are given. Other constants are computed from those when they are asked for.

    Attributes:
        has_read: whether any tensor has been asked for.
    """

    def __init__(self, program: Program, sizes: Sizes, given: dict[Node, Any]) -> None:
        self._program, self._sizes, self._known = program, sizes, given
        self.shape, self.has_read = sizes.shape, False

    def __getitem__(self, node: Node) -> Any:
        if isinstance(size := node.meta.get("val"), int | torch.SymInt):
            return self._sizes.number(size)
        self.has_read = True
        if node not in self._known:
            if node in self._program.gradients:  # for its shape alone
                return self.zeros(node)
            if node.op == "get_attr":
                return getattr(self._program.module, str(node.target))
            self._known[node] = _called(node, self.__getitem__)
        return self._known[node]

    def resolved(self, saved: Any) -> Any:
        """An entry of `Link.saved`, as an autograd node would give it."""
        value = saved(self) if callable(saved) else map_arg(saved, self.__getitem__)
        return tuple(value) if isinstance(value, list) else value

    def zeros(self, node: Node) -> Tensor:
        """They take no memory."""
        like = node.meta["val"]
        return torch.zeros((), dtype=like.dtype, device=like.device).expand(self.shape(node))

    def through(self, link: Link, gradient: Tensor) -> Tensor:
        if "as_strided" in name_of(link.call) and not link.source.meta["val"].is_contiguous():
            raise Unsupported("a compiled graph reads a gradient by its strides; use no as_strided")
        occurrences = itertools.count()

        def operand(node: Node) -> Any:
            if node not in self._program.gradients:
                return self[node]
            own = gradient if next(occurrences) == link.occurrence else self.zeros(node)
            return own.contiguous()

        result: Tensor = functools.reduce(lambda r, i: r[i], link.path, _called(link.call, operand))
        return result

    def edge(self, link: Link, result: Node) -> Edge:
        node = _kind_of_node(link.operation, link.occurrence, tuple(link.saved))(link, self)
        return Edge(node, 0, link.slot, self.shape(link.source), self.shape(result))

    def run(self, link: Link, result: Node, gradient: Tensor) -> Run:
        leaving = [*[None] * link.slot, self.zeros(result)]
        return Run(self.edge(link, result).node, link.operation, [gradient], leaving)


def _called(node: Node, operand: Any) -> Any:
    target: Any = node.target
    is_random = torch.Tag.nondeterministic_seeded in getattr(target, "tags", ())
    is_collective = "c10d" in getattr(target, "namespace", "")
    if node.op != "call_function" or is_random or is_collective or node.is_impure():
        raise Unsupported(
            f"a compiled graph calls {target}, which cannot be run again to follow the samples; "
            "keep that part out of torch.compile"
        )
    return target(*map_arg(node.args, operand), **map_arg(node.kwargs, operand))


class _Node:
    next_functions = ((None, 0),) * 2  # as a matrix product without an addend has

    def __init__(self, link: Link, values: Values) -> None:
        self.link, self.values = link, values

    def __call__(self, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return *[None] * self.link.slot, self.values.through(self.link, gradient)


@functools.cache
def _kind_of_node(operation: str, occurrence: int, names: tuple[str, ...]) -> type[_Node]:
    """A class for each, because what a probe learns is kept by a node's class."""

    def saved(name: str) -> property:
        return property(lambda node: node.values.resolved(node.link.saved[name]))

    return type(operation, (_Node,), {f"_saved_{name}": saved(name) for name in names})
