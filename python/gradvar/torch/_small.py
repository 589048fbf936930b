"""Small parameters. A model has many, and each has little work, so their gradients are formed as
they come, and those of one shape are then measured together: in one call, or one launch."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gradvar._backend import Array, Term, _native, describe
from gradvar._core import from_array
from gradvar.torch._measure import moments_of
from gradvar.torch._running import Running
from gradvar.torch._sketches import Sketches

# Of all samples. Past these the passes through memory outweigh the calls, or a GPU's launches.
MOST_ENTRIES = {"cpu": 2**15, "gpu": 2**19}
TINY = 2**14  # entries of a factor. A larger product is formed more slowly than it is fused
_HELD = 16  # times the most entries, for each shape

Shape = tuple[int, ...]


def is_small(samples: int, parameter: Tensor, factor_entries: int) -> bool:
    if parameter.is_cpu:
        is_light = parameter.ndim < 2 or factor_entries <= TINY
        return is_light and samples * parameter.numel() <= MOST_ENTRIES["cpu"]
    is_light = parameter.ndim < 2 and parameter.dtype != torch.float64
    return is_light and samples * parameter.numel() <= MOST_ENTRIES["gpu"]


class Norm(NamedTuple):
    """A LayerNorm or an RMSNorm, whose weight and any bias are formed together."""

    names: list[str]
    term: Term
    statistics: Term


class _Group:
    """For each parameter, a row for each sample and one for their sum, as in the table."""

    def __init__(self, like: Tensor, count: int, samples: int, shape: Shape) -> None:
        self.size = (samples + 1) * math.prod(shape)
        count = min(
            count, max(1, _HELD * MOST_ENTRIES["cpu" if like.is_cpu else "gpu"] // self.size)
        )
        # On a CPU, float64 costs little here, and keeps the variance of alike samples.
        dtype = torch.float64 if like.is_cpu else torch.float32
        self.formed = like.new_empty((count, samples + 1, math.prod(shape)), dtype=dtype)
        self.described, self.count = describe(self.formed, "gradients").tensor, count
        self.names: list[str] = []


class Small:
    """For one pass, and its `table` of norms, whose `rows` are those of the `parameters`."""

    def __init__(
        self,
        parameters: Mapping[str, Tensor],
        table: Array,
        rows: Mapping[str, int],
        sketches: Sketches | None,
        running: Mapping[str, Running],
        factor: float,
        has_moments: Callable[[str], bool],
    ) -> None:
        self._table, self._rows, self._samples = table, rows, table.tensor.shape[1] - 1
        self._factor, self._running, self._has_moments = factor, running, has_moments
        self._parameters, self._sketches = parameters, sketches
        self._counts = Counter(parameter.shape for parameter in parameters.values())
        self._groups: dict[Shape, _Group] = {}

    def add(
        self, parameters: Iterable[tuple[str, Sequence[Term]]], norms: Iterable[Norm] = ()
    ) -> None:
        """It is done with their factors when it returns."""
        device, full = self._table.device, list[tuple[Shape, _Group]]()

        def place(name: str) -> tuple[_native.Tensor, int]:
            if (group := self._groups.get(shape := self._parameters[name].shape)) is None:
                group = _Group(self._table.tensor.owner, self._counts[shape], self._samples, shape)
                self._groups[shape] = group
            group.names.append(name)
            if len(group.names) == group.count:
                full.append((shape, self._groups.pop(shape)))
            return group.described, (len(group.names) - 1) * group.size

        if placed := [(terms, *place(name)) for name, terms in parameters]:
            _native.materialize_each(device, placed, self._factor)
        for names, term, statistics in norms:
            weight, *bias = (array.part(first, ()) for array, first in map(place, names))
            term = term.scaled(self._factor)
            _native.normalization_gradients(
                device, term, statistics, weight, next(iter(bias), None)
            )
        for shape, group in full:
            self._measure(shape, group)

    def flush(self) -> None:
        while self._groups:
            self._measure(*self._groups.popitem())

    def _measure(self, shape: Shape, group: _Group) -> None:
        """Fills their rows of the table, and gives each its sum or its moments."""
        names, formed = group.names, group.formed[: len(group.names)]
        each = formed[:, :-1]
        total = torch.sum(each, 1, out=formed[:, -1])
        rows = [self._rows[name] for name in names]
        _native.block_norms(self._table.device, group.described, rows, self._table.tensor)
        if self._sketches:
            own_shape = self._samples, math.prod(shape)
            parts = (group.described.part(i * group.size, own_shape) for i in range(len(names)))
            self._sketches.add_formed(zip(names, parts, strict=True))
        sums: Sequence[Tensor | None] = [None] * len(names)
        moments: Sequence[object] = sums
        wanted = list(map(self._has_moments, names))
        if any(wanted):
            both = moments_of([(0, from_array(each.transpose(0, 1), "gradients"))], 1, total, None)
            moments = list(zip(*(array.view(-1, *shape).unbind() for array in both), strict=False))
        if not all(wanted):
            sums = total.clone().view(-1, *shape).unbind()  # a view would keep all the samples
        for name, is_wanted, own_sum, own in zip(names, wanted, sums, moments, strict=False):
            running = self._running[name]
            running.total, running.moments = (None, own) if is_wanted else (own_sum, None)
            running.count, running.is_in_table = self._samples, True
