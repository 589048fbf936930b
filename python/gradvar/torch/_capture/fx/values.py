"""The values of a backward graph's nodes."""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from gradvar.torch._capture.fx.operations import Step, name_of
from gradvar.torch._capture.fx.program import Program, Sizes
from gradvar.torch._capture.node import NoPerSampleGradient


class Values:
    """Some are given. Other constants are computed from those when they are asked for."""

    def __init__(self, program: Program, sizes: Sizes, given: dict[Node, Any]) -> None:
        self._program, self.sizes, self._known = program, sizes, given
        self.shape = sizes.shape

    def __getitem__(self, node: Node) -> Any:
        if isinstance(size := node.meta.get("val"), int | torch.SymInt):
            return self.sizes.number(size)
        if node not in self._known:
            if node in self._program.gradients:  # for its shape alone
                return self.zeros(node)
            if node.op == "get_attr":
                return getattr(self._program.module, str(node.target))
            self._known[node] = _called(node, self.__getitem__)
        return self._known[node]

    def resolved(self, saved: Any) -> Any:
        """An entry of `Step.saved`, as an autograd node would give it."""
        value = saved(self) if callable(saved) else map_arg(saved, self.__getitem__)
        return tuple(value) if isinstance(value, list) else value

    def zeros(self, node: Node) -> Tensor:
        """They take no memory."""
        like = node.meta["val"]
        return torch.zeros((), dtype=like.dtype, device=like.device).expand(self.shape(node))

    def through(self, step: Step, gradient: Tensor) -> Tensor:
        if "as_strided" in name_of(step.call) and not step.source.meta["val"].is_contiguous():
            raise NoPerSampleGradient(
                "a compiled graph reads a gradient by its strides; use no as_strided"
            )
        occurrences = itertools.count()

        def operand(node: Node) -> Any:
            if node not in self._program.gradients:
                return self[node]
            own = gradient if next(occurrences) == step.occurrence else self.zeros(node)
            return own.contiguous()

        result: Tensor = functools.reduce(lambda r, i: r[i], step.path, _called(step.call, operand))
        return result


def _called(node: Node, operand: Any) -> Any:
    target: Any = node.target
    is_random = torch.Tag.nondeterministic_seeded in getattr(target, "tags", ())
    is_collective = "c10d" in getattr(target, "namespace", "")
    if node.op != "call_function" or is_random or is_collective or node.is_impure():
        raise NoPerSampleGradient(
            f"a compiled graph calls {target}, which cannot be run again to follow the samples; "
            "keep that part out of torch.compile"
        )
    return target(*map_arg(node.args, operand), **map_arg(node.kwargs, operand))
