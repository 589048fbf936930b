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

from gradvar.torch._capture.compiled import operations
from gradvar.torch._capture.compiled.operations import Link

Taps = tuple[tuple[Node, ...], ...]
Handler = Callable[[list[Tensor]], None]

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


def _fakes(mode: Any, arguments: Sequence[Any], varying: Mapping[int, set[int]]) -> list[Any]:
    """`varying` has the axes of each argument whose lengths may change."""
    from torch._dynamo.source import ConstantSource
    from torch.fx.experimental.symbolic_shapes import DimDynamic, StatelessSymbolicContext

    fakes = []
    for place, given in enumerate(arguments):
        source = ConstantSource(f"argument{place}")
        if isinstance(given, Tensor):
            axes = varying.get(place, ())
            kinds = [
                DimDynamic.DYNAMIC if a in axes else DimDynamic.STATIC for a in range(given.ndim)
            ]
            context: Any = StatelessSymbolicContext(kinds)
            given = mode.from_tensor(given.detach(), source=source, symbolic_context=context)
        elif isinstance(given, int):
            symbol = mode.shape_env.create_symbol(given, source, DimDynamic.DYNAMIC, positive=None)
            given = mode.shape_env.create_symintnode(symbol, hint=given)
        fakes.append(given)
    return fakes


class Program:
    """It serves all arguments that it `fits`.

    Attributes:
        tangents: the placeholders for the gradients that arrive.
        gradients: those, and all that depends on their values.
        results: the gradient of each of the forward graph's arguments, or None.
        links: where each of the gradients that is a tensor comes from, in the graph's order.
    """

    def __init__(
        self,
        module: GraphModule,
        arguments: Sequence[Any],
        varying: Mapping[int, set[int]],
        uses_inductor: bool,
    ) -> None:
        from torch._subclasses import FakeTensorMode
        from torch.fx.experimental.symbolic_shapes import ShapeEnv
        from torch.fx.passes.fake_tensor_prop import FakeTensorProp

        self.module, self._uses_inductor = (
            GraphModule(module, copy.deepcopy(module.graph)),
            uses_inductor,
        )
        graph = self.module.graph
        self.placeholders: list[Node] = graph.find_nodes(op="placeholder")
        self.tangents = [n for n in self.placeholders if is_tangent(n)]
        self.results: list[Any] = list(graph.output_node().args[0])  # type: ignore[arg-type]
        for node in graph.nodes:
            node.meta = {}
            # The strides that Inductor has given the saved tensors may not allow the view.
            if node.target in (_aten.view.default, _aten._unsafe_view.default):
                node.target = _aten.reshape.default
        self._find_gradients()
        forms = {n: operations.restated(n, self.gradients) for n in list(self.gradients)}
        self._find_gradients()

        self._sizes = ShapeEnv()
        self._mode = FakeTensorMode(shape_env=self._sizes, allow_non_fake_inputs=True)
        self._fakes = _fakes(self._mode, arguments, varying)
        FakeTensorProp(self.module, self._mode).propagate_dont_convert_inputs(*self._fakes)
        self.links: dict[Node, list[Link]] = {
            node: list(operations.links_of(forms.get(node, node), self.gradients))
            for node in self.gradients
            if isinstance(node.meta.get("val"), Tensor) and node.op != "placeholder"
        }
        self._compiled: dict[Taps, Callable[[list[Any]], Any]] = {}
        self._note_guards()

    def _find_gradients(self) -> None:
        self.gradients = dict.fromkeys(self.tangents)
        for node in self.module.graph.nodes:
            is_fed = any(each in self.gradients for each in node.all_input_nodes)
            if is_fed and node.op != "output" and operations.uses_values(node):
                self.gradients[node] = None

    def _note_guards(self) -> None:
        self._measured = [
            i for i, x in enumerate(self._fakes) if isinstance(x, Tensor | torch.SymInt)
        ]
        fakes = [self._fakes[place] for place in self._measured]
        code = self._sizes.produce_guards_expression(fakes, ignore_static=False)
        self._guards: Any = compile(code or "True", "<guards>", "eval")
        self._fitting: dict[Any, dict[Any, int] | None] = {}

    def symbols(self, arguments: Sequence[Any], shapes: Any) -> dict[Any, int] | None:
        """The value of each symbolic length, or None if it does not serve these arguments."""
        if shapes not in self._fitting:
            fakes, given = ([each[i] for i in self._measured] for each in (self._fakes, arguments))
            fits = self._sizes.evaluate_guards_expression(self._guards, given)
            self._fitting[shapes] = self._sizes.bind_symbols(fakes, given) if fits else None
        return self._fitting[shapes]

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
        self._note_guards()

    def _lowered(self, module: GraphModule) -> Any:
        """As Inductor lowers the user's own backward, so that it does the same arithmetic."""
        from torch._dynamo.convert_frame import compile_lock
        from torch._guards import TracingContext, tracing
        from torch._inductor import config
        from torch._inductor.compile_fx import compile_fx_inner
        from torch._inductor.virtualized import V

        visible = [place for place, result in enumerate(self.results) if result is not None]
        module.graph.output_node().meta["user_visible_output_idxs"] = visible
        # Its cache of graphs keeps guards only for lengths that are arguments, as ours are not.
        caches = ["fx_graph_cache", "fx_graph_remote_cache"] if self._sizes.var_to_range else []
        with (
            compile_lock,
            config.patch(dict.fromkeys(caches, False)),
            tracing(TracingContext(self._mode)),
            V.set_fake_mode(self._mode),
        ):
            return compile_fx_inner(module, self._fakes, is_backward=True)

    def run(self, taps: Taps, handlers: Sequence[Handler], arguments: list[Any]) -> list[Any]:
        """It may empty `arguments`, to free each when it is done with."""
        _running.handlers = handlers
        try:
            return list(self._compiled[taps](arguments))[: len(self.results)]
        finally:
            _running.handlers = None


def is_tangent(placeholder: Node) -> bool:
    return placeholder.name.startswith("tangents") and "token" not in placeholder.name


def backward_graph(stored: Any) -> Any:
    """From what PyTorch keeps of it. Reading one from its cache fills in each `full` as a constant,
    which for an embedding is as large as the table. They become operations again."""
    if hasattr(stored, "bw_module"):
        return stored.bw_module
    module = stored.bw_module_fn()
    for node in module.graph.find_nodes(op="get_attr"):
        value = getattr(module, node.target)
        is_dense = isinstance(value, Tensor) and value.is_contiguous() and value.numel()
        if is_dense and bool((value == value.view(-1)[0]).all()):
            node.op, node.target = "call_function", _aten.full.default
            node.args = list(value.shape), value.view(-1)[0].item()
            node.kwargs = {"dtype": value.dtype, "device": value.device}
    return GraphModule(module, module.graph)
