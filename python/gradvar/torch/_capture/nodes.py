"""What the capture needs of PyTorch's autograd nodes: their names, saved values, and a rerun."""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import CheckpointError

from gradvar.torch._capture.owners import Shape

Gradients = Sequence[Tensor | None]
_T = TypeVar("_T")
_Function = TypeVar("_Function", bound=Callable[..., Any])

CUSTOM = "custom "  # before the name of an autograd.Function, which may be that of a built-in
_IN_PLACE = re.compile(r"(?!requires_grad)[a-z0-9_]*[a-z0-9]_|__(i(add|sub|mul|truediv)|setitem)__")


class Unsupported(Exception):
    """Its message is the reason why some parameters have no per-sample gradients, and a way out."""


def reason_for(error: Exception) -> str:
    if isinstance(error, Unsupported):
        return str(error)
    return f"gradvar could not follow the samples ({type(error).__name__}: {error})"


class Edge(NamedTuple):
    """The way of a gradient through a node, from one of its outputs to the input in `slot`."""

    node: Any
    output: int
    slot: int
    output_shape: Shape
    input_shape: Shape

    def number(self, name: str) -> Any:
        """A saved integer, or a tuple of them. PyTorch hands negative ones out as unsigned."""
        value = getattr(self.node, f"_saved_{name}")
        return tuple(map(_signed, value)) if isinstance(value, tuple) else _signed(value)

    def axis(self, name: str = "dim") -> int:
        """A saved axis, of the input or the output, whichever has more."""
        return int(self.number(name) % max(len(self.input_shape), len(self.output_shape), 1))

    def saved(self, name: str) -> Any:
        """A saved tensor, or a tuple of them."""
        if not in_backward() and any(map(_is_packed, _raw(self.node, f"_raw_saved_{name}"))):
            raise Unsupported("a checkpoint would run the user's code again")
        return _rereading(lambda: getattr(self.node, f"_saved_{name}"))


def _signed(value: int | None) -> int | None:
    return value - 2**64 if value is not None and value >= 2**63 else value


def uncompiled(function: _Function) -> _Function:
    """For a hook. Called from compiled code, it and all that it calls would be compiled too.

    Unlike torch.compiler.disable, this imports no compiler, and costs nothing per call.
    """
    frames: Any = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def will_run(node: Any) -> bool:
    """In the running pass, which may have been asked for some gradients only."""
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # its answer for an input of autograd.grad
        return True


def operation(node: Any) -> str:
    """Such as "Addmm", for an AddmmBackward0."""
    return _operation(node.__class__)


@functools.lru_cache(4096)
def _operation(kind: type) -> str:
    name = re.sub(r"Backward[0-9s]?$", "", kind.__name__)
    return CUSTOM + name if issubclass(kind, BackwardCFunction) else name


@functools.lru_cache(4096)
def is_pointwise(name: str) -> bool:
    """Whether each entry of the output depends on the same entry of the broadcast inputs alone."""
    if name in ("NativeDropout", "Hardswish", "LogSigmoid", "Log1P", "Copy", "ToCopy", "Alias"):
        return True
    packet = getattr(torch.ops.aten, re.sub(r"(?<=.)([A-Z])", r"_\1", name).lower(), None)
    overloads = [getattr(packet, each) for each in packet.overloads()] if packet else []
    # max and min are also reductions.
    return name not in ("Max", "Min") and any(torch.Tag.pointwise in o.tags for o in overloads)


def output_shape(node: Any, output: int) -> Shape:
    return tuple(node._input_metadata[output].shape)


def output_shapes(node: Any) -> list[Shape]:
    return [tuple(each.shape) for each in node._input_metadata]


def attributes(node: Any, prefix: str) -> tuple[str, ...]:
    return _attributes(node.__class__, prefix)


@functools.lru_cache(4096)
def _attributes(kind: type, prefix: str) -> tuple[str, ...]:
    return tuple(name for name in dir(kind) if name.startswith(prefix))


def _raw(node: Any, name: str) -> tuple[Any, ...]:
    value = getattr(node, name)
    return value if isinstance(value, tuple) else (value,)


def _is_packed(saved: Any) -> bool:
    return getattr(saved, "unpack_hook", None) is not None


class _Unforgetting(dict[Any, Any]):
    def __setitem__(self, key: Any, value: Any) -> None:
        if value is not None:
            super().__setitem__(key, value)


def keep_readable(node: Any) -> None:
    """A checkpoint forgets a recomputed tensor once it is read, and would recompute the whole block
    for a second reader. This makes it last as long as the node's other saved tensors."""
    for name in attributes(node, "_raw_saved_"):
        for saved in _raw(node, name):
            if _is_packed(saved) and hasattr(saved.data, "handles"):
                saved.data.handles = _Unforgetting(saved.data.handles)


def _rereading(read: Callable[[], _T]) -> _T:
    try:
        return read()
    except CheckpointError:  # in a PyTorch whose saved tensors `keep_readable` cannot see into
        return _in_retaining_pass(read)


def _in_retaining_pass(work: Callable[[], _T]) -> _T:
    """Inside a backward pass of its own, which tells nodes to keep what they have saved."""
    results: list[_T] = []
    with torch.enable_grad():
        start = torch.zeros((), device="cpu", requires_grad=True).clone()
    start.register_hook(lambda _: results.append(work()))  # type: ignore[no-untyped-call]
    start.backward(retain_graph=True)  # type: ignore[no-untyped-call]
    return results[0]


def consumes_its_state(name: str) -> bool:
    """Whether the node's real run leaves it unable to run again, so that reruns must come first."""
    return "Rnn" in name and not name.startswith(CUSTOM)


class _NoSideEffects(TorchFunctionMode):
    """Around a custom backward that is run again. It stops one that would add to .grad again, or
    wait for ranks that never come, and notes what one overwrites, such as running statistics."""

    def __init__(self) -> None:
        self.overwritten: list[tuple[Tensor, Tensor]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_collective = (getattr(func, "__module__", None) or "").startswith("torch.distributed")
        if is_collective or func in (torch.autograd.backward, Tensor.backward):
            raise Unsupported(
                f"a custom autograd.Function on the way calls {func.__name__}() in its backward; "
                "write it with PyTorch's own operations, or with torch.utils.checkpoint"
            )
        kwargs = kwargs or {}
        is_in_place = _IN_PLACE.fullmatch(getattr(func, "__name__", ""))
        target = args[0] if is_in_place and args else kwargs.get("out")
        if isinstance(target, Tensor) and not target.is_sparse:
            self.overwritten.append((target.data, target.clone()))
        return func(*args, **kwargs)


def forked_random_streams(device: torch.device) -> AbstractContextManager[Any]:
    return torch.random.fork_rng([] if device.type == "cpu" else [device])


def _without_trace(backward: Callable[[], Any], device: torch.device) -> Any:
    guard = _NoSideEffects()
    try:
        with forked_random_streams(device), guard:
            results = backward()
        return tree_map_only(Tensor, Tensor.clone, results) if guard.overwritten else results
    finally:
        for tensor, before in reversed(guard.overwritten):
            tensor.copy_(before)


def _run_custom(node: Any, arriving: Gradients) -> Gradients:
    filled = [
        torch.zeros(meta.shape, dtype=meta.dtype, device=getattr(meta, "device", given.device))
        if gradient is None
        else gradient
        for given in [next(g for g in arriving if g is not None)]
        for gradient, meta in zip(arriving, node._input_metadata, strict=True)
    ]
    results = _without_trace(lambda: node.apply(*filled), filled[0].device)
    # It returns one result for each argument, and the graph has a slot for each tensor.
    results = results if isinstance(results, tuple) else (results,)
    wanted = iter(r for r, needed in zip(results, node.needs_input_grad, strict=False) if needed)
    return [None if source is None else next(wanted) for source, _ in node.next_functions]


def rerun(node: Any, arriving: Gradients) -> Gradients:
    """One node's backward, alone: no hook runs, and broadcast axes are not summed."""
    if isinstance(node, BackwardCFunction):
        return _rereading(lambda: _run_custom(node, arriving))
    results = _rereading(lambda: node(*arriving))
    return results if isinstance(results, tuple) else (results,)


def before_its_run(node: Any, arriving: Gradients) -> Gradients:
    """Zeros in the shapes of what a node is about to give its inputs."""
    given = next((g for g in arriving if g is not None), None)
    wanted = (above and above._input_metadata[output] for above, output in node.next_functions)
    return [
        given.new_zeros((), dtype=each.dtype).expand(each.shape)
        if each and given is not None
        else None
        for each in wanted
    ]


class Run(NamedTuple):
    """A node's real backward: the gradients of its outputs, and those that it gave its inputs."""

    node: Any
    operation: str
    arriving: Gradients
    leaving: Gradients

    def edge(self, output: int, slot: int) -> Edge:
        arriving, leaving = self.arriving[output], self.leaving[slot]
        assert arriving is not None
        assert leaving is not None
        return Edge(self.node, output, slot, arriving.shape, leaving.shape)

    def again(self, arriving: Gradients, slots: Sequence[int]) -> list[Tensor]:
        """What those slots would have got from other gradients, which the node may overwrite."""
        results, made = rerun(self.node, arriving), []
        for slot in slots:
            result, real = results[slot], self.leaving[slot]
            assert real is not None
            if result is None:
                result = torch.zeros(real.shape, dtype=real.dtype, device=real.device)
            # A custom backward may hand out one buffer each time.
            made.append(result.to_dense().sum_to_size(real.shape).to(real, copy=self.is_custom))
        return made

    @property
    def is_custom(self) -> bool:
        return self.operation.startswith(CUSTOM)

    @contextmanager
    def protected(self) -> Iterator[None]:
        """Around reruns. A custom backward may overwrite what it returned the first time."""
        real = [g for g in self.leaving if self.is_custom and g is not None and not g.is_sparse]
        copies = [gradient.clone() for gradient in real]
        try:
            yield
        finally:
            for gradient, copy in zip(real, copies, strict=True):
                if 0 not in gradient.stride():
                    gradient.copy_(copy)
