"""A custom function that fuses a dense layer with its loss, as a chunked cross-entropy head does.

It shows no logits. But to form its weight's gradient, in the backward pass or already in the
forward one, it must multiply theirs by its input's rows. A dispatch mode notes those products, and
what they add up to is checked against the gradient that the function returns.
"""

import contextlib
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradvar.torch._capture import factors
from gradvar.torch._capture.graph import Graph
from gradvar.torch._capture.node import NodeRun
from gradvar.torch._capture.parts import PerSample, wide_type
from gradvar.torch._capture.sample_index import SampleIndex
from gradvar.torch._compat import compiler, tensors

FROM_FORWARD = "gradvar: head"  # in the metadata of a node whose forward pass made the products

_aten = torch.ops.aten
_PRODUCTS = _aten.mm, _aten.addmm, _aten.addmm_


class Slots(NamedTuple):
    weight: int
    bias: int | None
    hidden: int | None  # None if it takes no gradient


def slots_of(graph: Graph, vertex: int) -> Slots | None:
    """If that is a custom function of one matrix and one activation, with a loss for each of the
    activation's rows, or one for all."""
    wiring, node = graph.wiring, graph.node(vertex)
    if not node.is_custom:
        return None
    shapes = {slot: node.edge(0, slot).input_shape for _, slot in wiring.links(vertex)}
    weights = [s for s in shapes if wiring.is_weight[wiring.target((vertex, s))[0]]]
    matrices, others = [s for s in weights if len(shapes[s]) == 2], shapes.keys() - weights
    if len(matrices) != 1 or len(others) > 1:
        return None
    (words, width), hidden = shapes[matrices[0]], next(iter(others), None)
    if hidden is not None and (
        shapes[hidden][-1:] != (width,) or node.shapes[0] not in ((), shapes[hidden][:-1])
    ):
        return None
    return Slots(matrices[0], next((s for s in weights if shapes[s] == (words,)), None), hidden)


class Watch(tensors.Mode):  # type: ignore[no-untyped-call]
    """Gathers the other factors of the products with rows of one of the `candidates`.

    Attributes:
        hidden: the one that they multiplied, as a matrix.
        logits: their gradient, up to a factor. The chunks of each row are laid end to end.
    """

    def __init__(self, candidates: Iterable[Any], words: int, width: int) -> None:
        self._words, self._width = words, width
        self.hidden: Tensor | None = None
        self.logits: Tensor | None = None
        self._filled: dict[int, int] = {}  # columns, by a chunk's first row
        # Each with the candidate that it has rows of, and the first of those.
        self._known = [
            (each, each, 0)
            for each in candidates
            if isinstance(each, Tensor) and each.is_floating_point() and not each.is_sparse
            if each.ndim > 1 and each.shape[-1] == width and each.numel()
        ]

    def _rows_of(self, tensor: Tensor) -> tuple[Tensor, int] | None:
        if type(tensor) is not Tensor or tensor.is_sparse or tensor.shape[-1:] != (self._width,):
            return None
        for known, hidden, first in self._known:
            if tensor is known:
                return hidden, first
            rows, rest = divmod(tensor.data_ptr() - known.data_ptr(), known.itemsize * self._width)
            is_inside = 0 <= rows * self._width <= known.numel() - tensor.numel()
            if is_inside and not rest and known.is_contiguous() and tensor.is_contiguous():
                return hidden, first + rows
        return None

    def _note(self, gradient: Tensor, rows: Tensor) -> None:
        if rows.ndim != 2 or (found := self._rows_of(rows)) is None:
            return
        hidden, first = found
        if self.logits is None:
            self.hidden = hidden.detach().reshape(-1, self._width)
            self.logits = gradient.new_zeros(len(self.hidden), self._words)
        start = self._filled.get(first, 0)
        place = self.logits[first : first + len(rows), start : start + gradient.shape[1]]
        if place.shape == gradient.shape:
            self._filled[first] = start + gradient.shape[1]
            place.copy_(gradient)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not types and func.overloadpacket in _PRODUCTS:
            left, right = [each for each in args if isinstance(each, Tensor)][-2:]
            self._note(left.t(), right)
            self._note(right, left.t())
        elif func.overloadpacket in tensors.COPIES and (found := self._rows_of(args[0])):
            self._known.append((result, *found))
        return result

    def stop(self) -> None:
        super().stop()
        self._known = []


def _fitted(ours: Tensor, real: Tensor, is_coarse: bool) -> float | None:
    """The factor that makes one the other, if there is one."""
    size, fit, wanted = torch.stack([ours @ ours, ours @ real, real @ real]).tolist()
    if not size or not math.isfinite(size + wanted):
        return None if wanted and math.isfinite(wanted) else 1.0
    gap = torch.linalg.vector_norm(ours * (fit / size) - real)
    return fit / size if gap <= (3e-2 if is_coarse else 1e-3) * math.sqrt(wanted) else None


def factors_of(
    watch: Watch, slots: Slots, run: NodeRun, index: SampleIndex, shape: Sequence[int], samples: int
) -> dict[int, PerSample]:
    """For the weight and the bias. `index` is that of the rows, which have `shape`."""
    logits, hidden, real = watch.logits, watch.hidden, run.grad_inputs[slots.weight]
    if logits is None or hidden is None or real is None or math.prod(shape) != len(hidden):
        return {}
    wide, is_coarse = wide_type(real), min(logits.itemsize, real.itemsize) < 4 or not real.is_cpu
    generator = torch.Generator(real.device).manual_seed(0)  # not the user's stream
    direction = torch.randn(hidden.shape[1], generator=generator, device=real.device, dtype=wide)
    along = (hidden.to(wide) @ direction).to(logits.dtype) @ logits
    factor = _fitted(along.double(), (real.to(wide) @ direction).double(), is_coarse)
    if factor is None:
        return {}
    rows, found = index.reshaped(tuple(shape), (len(hidden), 1, 1)), {}
    # The factor goes with the smaller side, in a type that has the range for it.
    inputs = hidden if abs(factor - 1) < (1e-2 if is_coarse else 1e-5) else hidden.to(wide) * factor
    found[slots.weight] = factors.summed(rows, samples, logits[:, :, None], inputs[:, None], (1, 2))
    if slots.bias is not None and (real := run.grad_inputs[slots.bias]) is not None:
        own = _fitted(logits.sum(0, dtype=wide).double(), real.double(), is_coarse)
        if own is not None:
            each = real.new_full((len(hidden), 1, 1), own, dtype=wide)
            found[slots.bias] = factors.summed(rows, samples, logits[:, :, None], each, (1,))
    return found


def watch_forward(
    metadata: dict[Any, Any],
    arguments: Sequence[Any],
    is_monitored: Callable[[Tensor], bool],
    around: contextlib.ExitStack,
) -> None:
    """Before the forward pass of a custom function, whose node has that `metadata`."""
    given = [each for each in arguments if isinstance(each, Tensor)]
    weights = [each for each in given if each.ndim == 2 and is_monitored(each)]
    if len(weights) != 1 or FROM_FORWARD in metadata:
        return
    others = (each for each in given if each is not weights[0])
    metadata[FROM_FORWARD] = watch = Watch(others, *weights[0].shape)
    around.enter_context(compiler.eagerly())
    watch.start()

    @around.callback
    def stop() -> None:
        watch.stop()
        if watch.logits is None:
            del metadata[FROM_FORWARD]
