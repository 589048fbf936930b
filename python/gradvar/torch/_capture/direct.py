"""The commonest layers, straight from a node to a kernel's term for the parameter itself.

A hook runs between two large kernels, with nothing of Python or PyTorch left in the caches, and
each view that it takes then costs 10 microseconds. So these work on strides alone. They give None
for all that is out of the ordinary, and rules.py, which covers these layers too, takes over.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradvar._backend import Array, Term, describe
from gradvar._core import BIAS, CONV, DENSE, SCALE, PerSampleGradients
from gradvar.torch._capture import moves, rules
from gradvar.torch._capture.graph import Weight
from gradvar.torch._capture.nodes import Edge
from gradvar.torch._capture.owners import NOBODY, Owners
from gradvar.torch._capture.parts import MOST_AXES, Built, Rows

# More uses than these, as in an unrolled loop, are better laid end to end.
MOST_USES = 2


class _Use(NamedTuple):
    edge: Edge
    gradient: Array
    owners: Owners
    samples: int
    weight: Weight

    def pattern(self) -> tuple[int, int] | None:
        if self.samples == 1 and self.owners.sole == 0:
            return 0, 1
        return self.owners.pattern(self.samples)

    def built(self, term: Term, other: Array | None, rank_one: Any = None) -> Built:
        dtypes = (self.gradient.tensor.dtype, other and other.tensor.dtype)
        dtype = "float64" if "float64" in dtypes else "float32"
        shape = (self.samples, *self.weight.shape)
        return Built(PerSampleGradients([term], shape, self.gradient, dtype), rank_one)


def _described(value: Any) -> Array | None:
    is_plain = isinstance(value, Tensor) and value.layout is torch.strided
    return describe(value, "a factor") if is_plain and value.is_floating_point() else None


def _product(
    use: _Use, kind: int, inputs: Array, is_swapped: bool, **settings: Any
) -> Built | None:
    """Both factors have the owners on their first axis."""
    if use.owners.axes not in ((), (0,)):
        return None
    sides, pattern = [inputs.tensor, use.gradient.tensor], use.pattern()
    if pattern and kind == DENSE:
        sides = [side.by_sample(0, use.samples, pattern[1]) for side in sides]
    elif not pattern or use.edge.output_shape[0] != use.samples:
        ids = use.owners.ids.reshape(-1)
        if not use.owners.axes or ids.min() == NOBODY:
            return None
        settings |= Rows(use.samples, ids).keywords(use.gradient.tensor.owner)
        settings["sample_ids"] = settings["sample_ids"].tensor
    first, second = sides[is_swapped], sides[not is_swapped]
    is_rank_one = kind == DENSE and not settings and use.edge.output_shape[0] == use.samples
    rank_one = (first.owner, second.owner) if is_rank_one else None
    return use.built(Term(kind, first, second, **settings), inputs, rank_one)


def _broadcast(
    use: _Use, other: Array | None = None, kept: tuple[int, ...] | None = None
) -> Built | None:
    """The parameter lies along the axes `kept`, or else along the last ones."""
    shape, pattern = use.edge.output_shape, use.pattern()
    kept = rules.broadcast_axes(use.edge) if kept is None else kept
    if not pattern or use.weight.is_flipped or not 0 < len(shape) <= MOST_AXES - 2:
        return None
    axis, inner = pattern
    if {axis, *use.owners.axes} & set(kept) or (other and other.tensor.shape != shape):
        return None
    factor, gradient = (
        each and each.tensor.by_sample(axis, use.samples, inner) for each in (other, use.gradient)
    )
    assert gradient is not None
    axes = sum(1 << (a + 1 + (a > axis)) for a in kept)
    return use.built(Term(SCALE if other else BIAS, factor, gradient, axes), other)


def _dense(use: _Use) -> Built | None:
    side = moves.operand(use.edge)
    if side == 0 or rules.coefficient(use.edge) != 1:
        return None
    if side < 0:
        return _broadcast(use)
    described = _described(use.edge.saved(rules.other_operand(use.edge)))
    # The operand is (in, out), and a term is (out, in).
    return described and _product(use, DENSE, described, not use.weight.is_flipped)


def _convolution(use: _Use) -> Built | None:
    node = use.edge.node
    if use.edge.slot != 1:
        return _broadcast(use, None, (1,)) if use.edge.slot else None
    inputs, axes = _described(use.edge.saved("input")), len(use.edge.input_shape) - 2
    if not inputs or use.weight.is_flipped or not rules.is_plain_convolution(node):
        return None
    given = use.edge.input_shape[2:], node._saved_stride, node._saved_padding, node._saved_dilation
    window = [[*(values * axes)[:axes], 0, 0][:3] for values in given]
    groups = node._saved_groups
    return _product(use, CONV, inputs, node._saved_transposed, window=window, groups=groups)


def _layer_norm(use: _Use) -> Built | None:
    if use.edge.slot != 1:
        return _broadcast(use) if use.edge.slot else None
    return _broadcast(use, describe(rules.normalized(use.edge), "a factor"))


def _multiply(use: _Use) -> Built | None:
    other = _described(use.edge.saved("self" if use.edge.slot else "other"))
    return other and _broadcast(use, other)


_LAYERS: dict[str, Callable[[_Use], Built | None]] = {
    "Mm": _dense,
    "Addmm": _dense,
    "Convolution": _convolution,
    "NativeLayerNorm": _layer_norm,
    "Mul": _multiply,
    "Expand": _broadcast,
}


def gradients_of(
    operation: str, edge: Edge, gradient: Tensor, owners: Owners, samples: int, weight: Weight
) -> Built | None:
    """What this use adds to the per-sample gradients of the weight's parameter."""
    layer = _LAYERS.get(operation)
    if layer is None or weight.uses[0] > MOST_USES or not (described := _described(gradient)):
        return None
    return layer(_Use(edge, described, owners, samples, weight))
