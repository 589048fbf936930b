"""torch.compile from inside: the backward graph behind one autograd node, and compiling it anew."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule

from gradvar.torch._compat.compiler import uncompiled

_aten = torch.ops.aten
RESHAPING_VIEWS = _aten.view.default, _aten._unsafe_view.default

# From the compiled backward, its arguments, and those who wait for it, to its results or None.
Replacement = Callable[[Any, list[Any], list[Any]], list[Any] | None]
_waiting: dict[Any, list[Any]] = {}  # by autograd node


def schema_of(target: Any) -> Any:
    return target._schema


class Backward(NamedTuple):
    """What PyTorch keeps of a compiled node's backward graph.

    Attributes:
        outputs: those of the node that have a tangent in the graph.
        varying: the axes whose lengths may change, by the place of each saved tensor.
    """

    module: GraphModule
    outputs: list[int]
    varying: Mapping[int, set[int]]


def function_of(node: Any) -> Any:
    """The class that torch.compile made for one graph."""
    return node._forward_cls


def backward_of(node: Any) -> Backward | None:
    """None for a graph with tensor subclasses."""
    function = function_of(node)
    if function.maybe_subclass_metadata is not None:
        return None
    metadata = function.metadata
    changed = [metadata.input_info[place] for place in metadata.mutated_inp_runtime_indices]
    kinds = ("non_alias", "unsafe_view_alias", "custom_function_view")
    # An output that is a view of another, or takes no gradient, has no tangent.
    has = [each.mutates_data and each.requires_grad for each in changed] + [
        each.output_type.name in kinds
        and issubclass(each.raw_type, Tensor)
        and _takes_gradient(each)
        for each in metadata.output_info
    ]
    has += [True] * metadata.num_intermediate_bases
    first = len(node.symints)
    return Backward(
        _stored_module(function._lazy_backward_info),
        [output for output, yes in enumerate(has) if yes],
        {first + place: axes for place, axes in metadata.dynamic_saved_tensors_idxs.items()},
    )


def _takes_gradient(output: Any) -> bool:
    is_told_apart = "requires_grad_for_backward" in vars(output)  # not yet in PyTorch 2.11
    return bool(output.requires_grad_for_backward if is_told_apart else output.requires_grad)


def _stored_module(stored: Any) -> Any:
    """Reading a graph from PyTorch's cache fills in each `full` as a constant, which for an
    embedding is as large as the table. They become operations again."""
    if "bw_module" in vars(stored):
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


@contextlib.contextmanager
def replacing(node: Any, replacement: Replacement, listener: Any) -> Iterator[None]:
    """In here, `replacement` may run in place of that node's compiled backward.

    PyTorch has compiled its own by then. Skipped steps thus compile nothing, and
    DistributedDataParallel counts on the order in which that happens.
    """
    from torch._functorch._aot_autograd import runtime_wrappers

    module: Any = runtime_wrappers
    original = inspect.unwrap(module.call_func_at_runtime_with_args, stop=_is_pytorchs)

    @uncompiled
    def call(own: Any, arguments: list[Any], **options: Any) -> Any:
        running = torch._C._current_autograd_node()
        # A checkpoint's forward pass comes through here too.
        if running in _waiting and own is function_of(running).compiled_bw:
            with torch._C._DisableAutocast():
                if (results := replacement(own, arguments, _waiting[running])) is not None:
                    return results
        return original(own, arguments, **options)

    vars(call)["__wrapped__"] = original
    _waiting.setdefault(node, []).append(listener)
    module.call_func_at_runtime_with_args = call
    try:
        yield
    finally:
        _waiting[node].remove(listener)
        if not _waiting[node]:
            del _waiting[node]
        if not _waiting:
            module.call_func_at_runtime_with_args = original


def _is_pytorchs(function: Any) -> bool:
    return bool(function.__module__ != __name__)


def is_inductors(compiled: Any) -> bool:
    from torch._inductor.output_code import OutputCode

    return isinstance(inspect.unwrap(compiled), OutputCode)


class Fakes:
    """A graph's arguments without values. `varying` has the axes whose lengths may change."""

    def __init__(
        self, module: GraphModule, arguments: Sequence[Any], varying: Mapping[int, set[int]]
    ) -> None:
        """Each of the graph's nodes gets its fake result, as meta["val"]."""
        from torch._subclasses import FakeTensorMode
        from torch.fx.experimental.symbolic_shapes import ShapeEnv
        from torch.fx.passes.fake_tensor_prop import FakeTensorProp

        self._sizes = ShapeEnv()
        self._mode = FakeTensorMode(shape_env=self._sizes, allow_non_fake_inputs=True)
        self._fakes = [self._fake(i, each, varying.get(i, ())) for i, each in enumerate(arguments)]
        FakeTensorProp(module, self._mode).propagate_dont_convert_inputs(*self._fakes)
        self._note_guards()

    def _fake(self, place: int, given: Any, varying: Any) -> Any:
        from torch._dynamo.source import ConstantSource
        from torch.fx.experimental.symbolic_shapes import DimDynamic, StatelessSymbolicContext

        source = ConstantSource(f"argument{place}")
        if isinstance(given, Tensor):
            kinds = [DimDynamic["DYNAMIC" if a in varying else "STATIC"] for a in range(given.ndim)]
            context: Any = StatelessSymbolicContext(kinds)
            return self._mode.from_tensor(given.detach(), source=source, symbolic_context=context)
        if isinstance(given, int):
            symbol = self._sizes.create_symbol(given, source, DimDynamic.DYNAMIC, positive=None)
            return self._sizes.create_symintnode(symbol, hint=given)
        return given

    def _note_guards(self) -> None:
        self._measured = [
            i for i, x in enumerate(self._fakes) if isinstance(x, Tensor | torch.SymInt)
        ]
        fakes = [self._fakes[place] for place in self._measured]
        code = self._sizes.produce_guards_expression(fakes, ignore_static=False)
        self._guards: Any = compile(code or "True", "<guards>", "eval")

    def symbols(self, arguments: Sequence[Any]) -> dict[Any, int] | None:
        """The value of each symbolic length, or None if the fakes do not stand for these."""
        fakes, given = ([each[i] for i in self._measured] for each in (self._fakes, arguments))
        fits = self._sizes.evaluate_guards_expression(self._guards, given)
        return self._sizes.bind_symbols(fakes, given) if fits else None

    def lowered(self, module: GraphModule, visible: list[int]) -> Any:
        """As Inductor lowers the user's own backward, so that it does the same arithmetic. That may
        narrow the shapes that the fakes stand for."""
        from torch._dynamo.convert_frame import compile_lock
        from torch._guards import TracingContext, tracing
        from torch._inductor import config
        from torch._inductor.compile_fx import compile_fx_inner
        from torch._inductor.virtualized import V

        module.graph.output_node().meta["user_visible_output_idxs"] = visible
        # Its cache of graphs keeps guards only for lengths that are arguments, as ours are not.
        caches = ["fx_graph_cache", "fx_graph_remote_cache"] if self._sizes.var_to_range else []
        with (
            compile_lock,
            config.patch(dict.fromkeys(caches, False)),
            tracing(TracingContext(self._mode)),
            V.set_fake_mode(self._mode),
        ):
            compiled = compile_fx_inner(module, self._fakes, is_backward=True)
        self._note_guards()
        return compiled
