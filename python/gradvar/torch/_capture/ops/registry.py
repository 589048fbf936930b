"""What an entry says of an operation. Every field may be left out, which costs only time."""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from gradvar.torch._capture.factors import Use
from gradvar.torch._capture.layers import Layer
from gradvar.torch._capture.node import Edge, Node, NodeRun
from gradvar.torch._capture.parts import Part, PerSample
from gradvar.torch._capture.sample_index import SampleIndex
from gradvar.torch._compat.nodes import CUSTOM

Move = Callable[[Edge, SampleIndex], SampleIndex | None]


@dataclass(frozen=True, eq=False)
class Operation:
    """
    Attributes:
        move: from the sample index of an output's gradient to that of an input's. It raises `Mixed`
            where samples meet, and gives None if it cannot tell. It may name a sample for a zero,
            but never a wrong one for anything else.
        features: the output's axes on which a batch cannot lie, if that input is a weight.
        layer: how that input is used, if it is a weight and the kernels know the use.
        factors: the per-sample gradients of a shared input, for any other use.
        all_factors: the same for several inputs at once. It runs before the node does.
        push: from a part of an output's per-sample gradients to the input's, in a function that
            all samples share.
        push_all: the same for all parts and all inputs at once. It gives formed gradients.
        flips: for one that keeps its input's entries: False if in their order, True if as the
            transposed matrix, and None if in some other way.
        reduction: "mean" or "sum", if it is one of those over its input's entries.
        factor: the constant by which it multiplies that input, and whether that is a divisor.
        pools_batch: whether it works with statistics of the batch.
        rearranges: each entry of its outputs is an entry of an input.
        selects: it picks entries by an index or a mask.
        is_pointwise: each entry of the output needs just that entry of the broadcast inputs.
        is_linear: in each input, if the others are constant.
        is_exact: where `move` says that samples meet, no zeros keep them apart after all.
        is_heavy: it costs as much as a layer does.
        reads_data: whether its result depends on the batch even if its inputs are all weights.
            None says so only if one of them takes no gradient.
    """

    move: Move | None = None
    features: Callable[[Edge], Collection[int]] | None = None
    layer: Callable[[Edge], Layer | None] | None = None
    factors: Callable[[Use], PerSample | None] | None = None
    all_factors: (
        Callable[[NodeRun, dict[int, SampleIndex], int, Sequence[int]], dict[int, PerSample]] | None
    ) = None
    push: Callable[[Edge, Part], Part | None] | None = None
    push_all: Callable[[Node, PerSample], dict[int, Tensor]] | None = None
    flips: Callable[[Edge], bool | None] | None = None
    reduction: Callable[[Node], str | None] | None = None
    factor: Callable[[Edge], tuple[Any, bool] | None] | None = None
    pools_batch: Callable[[Node], bool] | None = None
    rearranges: bool = False
    selects: bool = False
    is_pointwise: bool = False
    is_linear: bool = False
    is_exact: bool = False
    is_heavy: bool = False
    reads_data: bool | None = None


UNKNOWN = Operation()
# These two are graphs of their own.
COMPILED, REENTRANT = Operation(reads_data=True), Operation(reads_data=True)

_OPERATIONS = {CUSTOM + "CompiledFunction": COMPILED, CUSTOM + "CheckpointFunction": REENTRANT}
_FAMILIES: list[Callable[[str], Operation | None]] = []


def register(*names: str, **fields: Any) -> None:
    _OPERATIONS.update(dict.fromkeys(names, Operation(**fields)))


def register_family(find: Callable[[str], Operation | None]) -> None:
    """For operations that are too many to list. `find` is asked for names without an entry."""
    _FAMILIES.append(find)


@functools.lru_cache(4096)
def operation(name: str) -> Operation:
    if name in _OPERATIONS or name.startswith(CUSTOM):
        return _OPERATIONS.get(name, UNKNOWN)
    return next(filter(None, (find(name) for find in _FAMILIES)), UNKNOWN)
