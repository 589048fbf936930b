"""A backward graph with its shapes, and that graph compiled again with taps in it.

A tap is an operation that hands some tensors to Python as soon as they exist. So a layer's factors
are measured while they are in the cache, and their memory is reused as it would be without it.
"""

import copy
import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from gradvar.torch._capture.fx import operations
from gradvar.torch._capture.fx.operations import Step
from gradvar.torch._capture.sample_index import Shape
from gradvar.torch._compat import aot

Taps = tuple[tuple[Node, ...], ...]
Handler = Callable[[list[Tensor]], None]

_MOST_KEPT = 256  # sets of sizes
_aten = torch.ops.aten
_running = threading.local()


def _tap(number: int, tensors: list[Tensor]) -> Tensor:
    _running.handlers[number](tensors)
    return tensors[0].new_empty(0)  # an output of the graph, or the tap would be dead code


@functools.cache
def _library() -> torch.library.Library:
    library: Any = torch.library.Library("gradvar", "FRAGMENT")  # type: ignore[no-untyped-call]
    library.define("tap(int number, Tensor[] tensors) -> Tensor", tags=[torch.Tag.flexible_layout])
    library.impl("tap", _tap, "CompositeExplicitAutograd")
    torch.library.register_fake(
        "gradvar::tap", lambda _, tensors: tensors[0].new_empty(0), lib=library
    )
    return library  # type: ignore[no-any-return]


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


class Program:
    """It serves all arguments for which it has `sizes`.

    Attributes:
        tangents: the placeholders for the gradients that arrive.
        gradients: those, and all that depends on their values.
        results: the gradient of each of the forward graph's arguments, or None.
        steps: where each of the gradients that is a tensor comes from, in the graph's order.
    """

    def __init__(
        self,
        module: GraphModule,
        arguments: Sequence[Any],
        varying: Mapping[int, set[int]],
        uses_inductor: bool,
    ) -> None:
        self.module = GraphModule(module, copy.deepcopy(module.graph))
        self._uses_inductor = uses_inductor
        graph = self.module.graph
        self.placeholders: list[Node] = graph.find_nodes(op="placeholder")
        self.tangents = [n for n in self.placeholders if is_tangent(n)]
        self.results: list[Any] = list(graph.output_node().args[0])  # type: ignore[arg-type]
        for node in graph.nodes:
            node.meta = {}
            # The strides that Inductor has given the saved tensors may not allow the view.
            if node.target in aot.RESHAPING_VIEWS:
                node.target = _aten.reshape.default
        self._find_gradients()
        forms = {n: operations.restated(n, self.gradients) for n in list(self.gradients)}
        self._find_gradients()

        self._fakes = aot.Fakes(self.module, arguments, varying)
        self.steps: dict[Node, list[Step]] = {
            node: list(operations.steps_of(forms.get(node, node), self.gradients))
            for node in self.gradients
            if isinstance(node.meta.get("val"), Tensor) and node.op != "placeholder"
        }
        self._compiled: dict[Taps, Callable[[list[Any]], Any]] = {}
        self._sizes: dict[Any, Sizes | None] = {}
        self.kept: dict[Any, Any] = {}  # its plans

    def _find_gradients(self) -> None:
        self.gradients = dict.fromkeys(self.tangents)
        for node in self.module.graph.nodes:
            is_fed = any(each in self.gradients for each in node.all_input_nodes)
            if is_fed and node.op != "output" and operations.uses_values(node):
                self.gradients[node] = None

    def sizes(self, arguments: Sequence[Any], shapes: Any) -> "Sizes | None":
        """None if it does not serve these arguments."""
        if shapes not in self._sizes:
            if len(self._sizes) > _MOST_KEPT:
                self._sizes.clear()
            symbols = self._fakes.symbols(arguments)
            self._sizes[shapes] = None if symbols is None else Sizes(symbols)
        return self._sizes[shapes]

    def prepare(self, taps: Taps) -> None:
        """The compiler may narrow the shapes that the program serves."""
        if taps in self._compiled:
            return
        _library()
        graph, copies = torch.fx.Graph(), dict[Node, Node]()
        waiting, tokens = {number: set(nodes) for number, nodes in enumerate(taps)}, []
        for node in self.module.graph.nodes:
            if node.op != "placeholder":
                for number in [n for n, nodes in waiting.items() if nodes <= copies.keys()]:
                    tapped = [copies[each] for each in taps[number]]
                    tokens.append(
                        graph.call_function(torch.ops.gradvar.tap.default, (number, tapped))
                    )
                    del waiting[number]
            if node.op != "output":
                copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output((*(copies.get(each) for each in self.results), *tokens))
        graph.eliminate_dead_code()
        module = GraphModule(self.module, graph)
        self._compiled[taps] = (
            self._lowered(module) if self._uses_inductor else lambda a: module(*a)
        )
        self._sizes.clear()

    def _lowered(self, module: GraphModule) -> Any:
        visible = [place for place, result in enumerate(self.results) if result is not None]
        return self._fakes.lowered(module, visible)

    def run(self, taps: Taps, handlers: Sequence[Handler], arguments: list[Any]) -> list[Any]:
        """It may empty `arguments`, to free each when it is done with."""
        _running.handlers = handlers
        try:
            return list(self._compiled[taps](arguments))[: len(self.results)]
        finally:
            _running.handlers = None


def is_tangent(placeholder: Node) -> bool:
    return placeholder.name.startswith("tangents") and "token" not in placeholder.name
