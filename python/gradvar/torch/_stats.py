"""One step's running totals, over its backward passes and ranks. They stay on the device."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradvar._backend import Array, _native, describe
from gradvar._core import from_array
from gradvar.torch import _rounding
from gradvar.torch._capture import MOST_AXES, NoPerSampleGradient, PerSample, Terms
from gradvar.torch._collectives import all_reduce
from gradvar.torch._measure import (
    Blocks,
    add_norms,
    can_wait,
    fused_statistics,
    kept,
    moments_later,
    moments_of,
    put_squared_norm,
    scaled,
    totals_of,
    unjoined_tiles,
    with_scale,
)
from gradvar.torch._parallel import Layout
from gradvar.torch._running import Running, pool
from gradvar.torch._sketches import Sketches
from gradvar.torch._small import Small, is_small

_PASSED_TWICE = (
    "two backward passes went through one call of the model, so each holds only a part of a "
    "sample's gradient; add the losses up, and call backward() once"
)


class Batch(NamedTuple):
    """The samples of one pass. Another pass over the same ones has the same `number`.

    If it `is_whole`, they are not told apart.
    """

    number: int
    samples: int
    is_whole: bool
    parameters: Mapping[str, Tensor]


@dataclass
class _Table:
    """One batch's squared norms, the rows that are filled, and any sketches.

    `norms` has a row for each parameter: those of the samples, and then that of their sum. A whole
    batch has one column for all its samples: their number times the squared norm of their mean.
    """

    batch: Batch
    rows: dict[str, int]
    norms: Tensor
    array: Array
    sketches: Sketches | None
    filled: set[str] = field(default_factory=set)

    def require_device(self, tensor: Tensor) -> None:
        if tensor.get_device() != self.array.tensor.gpu:
            raise NoPerSampleGradient(
                f"it or its layer is not on {self.norms.device}; use a Monitor per device"
            )


class Statistics:
    """Of one backward pass, or of several.

    Attributes:
        parameters: those that were monitored in any batch that has been included.
        refused: the reason, for each parameter that has no per-sample gradients.
        fused: those whose gradient has come from the fused product.
        loops: the operation that ran once per sample, for each parameter that needed one.
        running: each parameter's totals, which are moments if `has_moments` says so.
        rounding: that of each parameter's sum, as `_rounding` has it, but for the small ones.
        is_early: whether a gradient came before the optimizer had a second moment for it.
        blank: for some parameters, whether that second moment is all zero.
        tokens: those of each call of the model, or None for one that was not on token ids.
    """

    def __init__(self, has_moments: Callable[[str], bool], sketch: int | None) -> None:
        self.has_moments, self.is_early, self._sketch = has_moments, False, sketch
        self.rounding: dict[str, float] = {}
        self.blank: dict[str, Tensor] = {}
        self.tokens: list[Tensor | int | None] = []
        self.parameters: dict[str, Tensor] = {}
        self.refused: dict[str, NoPerSampleGradient] = {}
        self.fused: set[str] = set()
        self.loops: dict[str, str] = {}
        self.running: dict[str, Running] = defaultdict(Running)
        self._shards: dict[str, Running] = defaultdict(Running)  # of all ranks' samples
        self._tables: dict[int, _Table] = {}
        self._small: Small | None = None
        # Norms by tile, each with its place in a table.
        self._unjoined: list[tuple[_native.Tensor, _native.Tensor, bool]] = []

    def has(self, batch: Batch) -> bool:
        return batch.number in self._tables

    def include(self, batch: Batch) -> _Table:
        """Counts its samples. Their gradients are zero until some are added."""
        if batch.number not in self._tables:
            self.parameters |= batch.parameters
            rows = {name: row for row, name in enumerate(batch.parameters)}
            columns = 1 if batch.is_whole else batch.samples
            norms = torch.zeros(len(rows), columns + 1, dtype=torch.float64, device=self.device)
            sketches = Sketches(batch.parameters, columns, self._sketch) if self._sketch else None
            array = describe(norms, "a parameter")
            self._tables[batch.number] = _Table(batch, rows, norms, array, sketches)
        return self._tables[batch.number]

    def flag(self, flags: Mapping[str, Tensor]) -> None:
        for name, flag in flags.items():
            self.running[name].flags.append(flag)

    def add(
        self,
        batch: Batch,
        name: str,
        gradients: PerSample,
        arrived: Tensor,
        factor: float,
        scale: Tensor | None,
    ) -> None:
        """Once per parameter. `arrived` is the sum over samples, and both lack the last two."""
        running = self.running[name]
        running.flags += gradients.flags
        if not gradients.parts:
            return
        table, (part, *others) = self.include(batch), gradients.parts
        only = part if isinstance(part, Terms) and not others else None
        like = only.like if only else arrived
        table.require_device(arrived)
        table.require_device(like)
        if only:
            forms = not only.statistics and is_small(batch.samples, arrived, like.numel())
        else:
            forms = arrived.ndim < 2 and is_small(batch.samples, arrived, 0)
        blocks = [(0, gradients.built())] if forms else gradients.blocks()
        if table.sketches and (scale is not None or not forms):
            table.sketches.add(name, blocks, factor)
        if scale is not None:
            blocks = with_scale(blocks, scale)
        if forms:
            self.small(batch, factor).add([(name, blocks[0][1]._terms)])
        else:
            first = table.rows[name] * (batch.samples + 1)
            norms = table.array.tensor.part(first, (batch.samples,))
            self._measure(name, gradients, blocks, only, arrived, factor, scale, norms)
            running.count, running.factor = batch.samples, factor
        table.filled.add(name)
        if gradients.looped:
            self.loops[name] = gradients.looped

    def small(self, batch: Batch, factor: float) -> Small:
        if self._small is None:
            table = self.include(batch)
            results = table.array, table.rows, table.sketches, self.running
            self._small = Small(batch.parameters, *results, factor, self.has_moments)
        return self._small

    def _measure(
        self,
        name: str,
        gradients: PerSample,
        blocks: Blocks,
        built: Terms | None,
        arrived: Tensor,
        factor: float,
        scale: Tensor | None,
        norms: _native.Tensor,
    ) -> None:
        """`blocks` are the gradients times `scale`."""
        running, first = self.running[name], blocks[0][1]
        has_moments = self.has_moments(name)
        is_put_off = has_moments and built is not None and scale is None and can_wait(built)
        found = built and built.statistics
        if found:
            self.fused.add(name)
        elif not arrived.is_cpu and len(blocks) == 1 and first.shape[1:] == arrived.shape:
            whole = scaled(first, factor)
            if tiles := unjoined_tiles(whole, False, has_moments):
                found = fused_statistics(whole, has_moments, tiles)
        if found:
            running.moments = found.moments
            self._unjoined.append((found.norms, norms, True))
        elif has_moments and not is_put_off:
            running.moments = moments_of(blocks, factor, arrived, norms)
        else:
            add_norms(blocks, factor, norms)

        is_own = _rounding.needs_own_sum(first, arrived)
        uses = (len(gradients.parts) + gradients.joined) // len(blocks)
        self.rounding[name] = _rounding.of_sum(
            first, None if is_own else arrived, uses, self._rounding_of_float32
        )
        is_blurred = is_own or (has_moments and _rounding.is_coarse(first, arrived))
        if is_own and not has_moments:
            arrived = gradients.built().sum()
        if scale is not None:
            arrived = arrived.to_dense() * scale
        if arrived.is_cpu and not is_blurred and not arrived.is_sparse and arrived.ndim < MOST_AXES:
            # Now, while it is in the cache. Most steps have no further pass.
            put_squared_norm(describe(arrived, name), norms.part(len(first), ()))
            running.is_in_table = True
        # Last, because asking for the address of a tensor that has been `kept` would copy it.
        if built and is_put_off:
            running.put_off = moments_later(built, factor, arrived)
        elif not has_moments:
            running.total = kept(arrived)

    @functools.cached_property
    def _rounding_of_float32(self) -> float:
        return _rounding.of_products(not next(iter(self.parameters.values())).is_cpu)

    def catch_up(self) -> None:
        """Finishes what `add` has put off. It comes before a pass's totals go anywhere else."""
        if self._small:
            self._small.flush()
        if self._unjoined:
            _native.row_totals(next(iter(self._tables.values())).array.device, self._unjoined)
        self._unjoined = []

    def sketch_batch(self, batch: Batch, name: str, total: Tensor, factor: float) -> None:
        """A whole batch has one sketch, of its mean. `total` is a part of its sum, as below."""
        table = self.include(batch)
        table.require_device(total)
        assert table.sketches
        gradient = from_array(total.to_dense().reshape(1, -1), name)
        table.sketches.add(name, [(0, gradient)], factor / batch.samples)

    def add_batch(
        self,
        batch: Batch,
        gradients: Mapping[str, tuple[Tensor, Tensor]],
        factor: float,
        dtypes: Iterable[torch.dtype],
    ) -> None:
        """Takes over the sums over its samples, each with its squared norm. They lack `factor`, and
        were computed in `dtypes`."""
        table, count = self.include(batch), batch.samples
        rounding = _rounding.of_dtypes(dtypes, self._rounding_of_float32)
        self.rounding |= dict.fromkeys(gradients, rounding)
        if norms := [norm.to(table.norms.device) for _, norm in gradients.values()]:
            rows = [table.rows[name] for name in gradients]
            table.norms[rows, 0] = torch.stack(norms) * (factor**2 / count)
        for name, (total, _) in gradients.items():
            self.running[name] = running = Running(count, total, factor)
            if self.has_moments(name):
                running.moments = total.new_zeros(
                    (2, *total.shape), dtype=torch.float64, layout=torch.strided
                )
                running.moments[0].add_(total.to_dense(), alpha=factor / count)
                running.total = None
            table.filled.add(name)

    def merge(self, later: "Statistics") -> None:
        """Takes over its arrays."""
        self.parameters |= later.parameters
        self.refused |= later.refused
        self.fused |= later.fused
        self.is_early |= later.is_early
        self.blank |= later.blank
        self.loops |= later.loops
        both = self.rounding.keys() & later.rounding.keys()
        self.rounding |= later.rounding | {
            n: max(self.rounding[n], later.rounding[n]) for n in both
        }
        for number, table in later._tables.items():
            if (own := self._tables.setdefault(number, table)) is not table:
                is_alike = own.norms.shape == table.norms.shape
                twice = own.filled & table.filled if is_alike else table.filled
                self.refused |= dict.fromkeys(twice, NoPerSampleGradient(_PASSED_TWICE))
                own.norms += table.norms if is_alike else 0
                own.filled |= table.filled
                if is_alike and own.sketches and table.sketches:
                    own.sketches.values += table.sketches.values
        for name, running in later.running.items():
            if (own_running := self.running.setdefault(name, running)) is not running:
                own_running.merge(running)

    @property
    def device(self) -> torch.device:
        return next(iter(self.parameters.values())).device

    def norms(self) -> tuple[Tensor, Tensor]:
        """The norms, [parameter][sample], and each parameter's last column over all the batches.

        A parameter may have been frozen during some passes.
        """
        names, device, tables = list(self.parameters), self.device, []
        for each in self._tables.values():
            table = each.norms.to(device)
            if list(each.rows) != names:
                zeros = torch.zeros_like(table[0])
                table = torch.stack(
                    [table[each.rows[n]] if n in each.rows else zeros for n in names]
                )
            tables.append(table)
        if len(tables) == 1:
            return tables[0][:, :-1], tables[0][:, -1]
        tables.append(torch.zeros(len(names), 1, dtype=torch.float64, device=device))
        norms = torch.cat([table[:, :-1] for table in tables], dim=1)
        return norms, torch.stack([table[:, -1] for table in tables]).sum(dim=0)

    def sketches(self, factor: float) -> Tensor | None:
        """In the order of the norms."""
        if self._sketch is None:
            return None
        parts = [t.sketches.values.to(self.device) for t in self._tables.values() if t.sketches]
        if not parts:
            return torch.zeros(0, self._sketch, dtype=torch.float32, device=self.device)
        return torch.cat(parts).mul_(factor)

    def scatter(self, layouts: Mapping[str, Layout], running: "Statistics | None" = None) -> None:
        """Trades what this rank holds of these parameters, here and in a pass that is `running`,
        for its shards of what all ranks hold. All must call it."""
        held = {name: self._take(name) for name in layouts}
        for name in layouts if running else ():
            held[name].merge(running._take(name))  # type: ignore[union-attr]
        first = next(iter(layouts.values()))
        counts = first.whole.new_tensor([each.count for each in held.values()], dtype=torch.int64)
        for group in first.groups:
            all_reduce(counts, group)
        for (name, layout), count in zip(layouts.items(), counts.tolist(), strict=True):
            if count:
                shard = held.pop(name).scattered(layout, self.has_moments(name), count)
                self._shards[name].merge(shard)

    def _take(self, name: str) -> Running:
        taken = self.running[name]
        self.running[name], taken.flags = Running(flags=taken.flags), []
        return taken

    def totals_of_shards(self, layouts: Mapping[str, Layout], count: int, group: Any) -> Tensor:
        """As `totals`. From here on the shards stand for the wholes."""
        self.scatter(layouts)
        arrays, copies = [], []
        for name, layout in layouts.items():
            shard = self.running[name] = self._shards[name]
            has_moments = self.has_moments(name)
            arrays += shard.summed(layout.local, has_moments, count)
            copies += [layout.copies] * (1 + has_moments)
        totals = totals_of(arrays, layout.whole.device)
        totals /= totals.new_tensor(copies)
        if group is not None:
            all_reduce(totals, group)
        return totals

    def totals(self, names: list[str], count: Any, group: Any) -> Tensor:
        """Those of `Running.summed`, for each in turn, over the `count` samples of all ranks."""
        entries = [(self.running[n], self.parameters[n], self.has_moments(n)) for n in names]
        arrays, samples = [], self.samples
        if group is not None:
            pool(entries, samples, count, group)
        for running, like, has_moments in entries:
            arrays += running.summed(like, has_moments, samples)
        return totals_of(arrays, self.device)

    def not_in_table(self, names: list[str]) -> list[str]:
        """Those for which the last column of the norms is not enough, and `totals` are needed."""
        samples, running = self.samples, self.running
        return [
            name
            for name in names
            if not running[name].is_in_table
            or (running[name].count != samples and self.has_moments(name))
        ]

    @property
    def samples(self) -> int:
        return sum(table.batch.samples for table in self._tables.values())

    @property
    def has_whole_batches(self) -> bool:
        return any(table.batch.is_whole for table in self._tables.values())

    def scale(self, factor: float) -> None:
        """Multiplies the gradients that this rank holds."""
        for table in self._tables.values():
            table.norms *= factor**2
            if table.sketches:
                table.sketches.values *= factor
        for running in self.running.values():
            running.scale(factor)
