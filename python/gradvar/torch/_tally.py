"""One step's running totals, over its backward passes and ranks. They stay on the device."""

import math
import warnings
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gradvar._backend import Result, Term, _native, describe
from gradvar._core import ARRAY, Accumulator, snr_from_totals
from gradvar.per_sample import PerSampleGradients
from gradvar.torch._capture import Shared, Trace, Unsupported, wide_type
from gradvar.torch._messages import UNSEEN, Refusal
from gradvar.torch._report import ParameterReport, Report

# Rounding to 16 bits averages out over many entries, but not over few.
_FEW_ENTRIES = 4096
_LARGEST_SNR_WITHOUT_VARIANCES = 1e4

_PASSED_TWICE = (
    "two backward passes went through one call of the model, so each holds only a part of a "
    "sample's gradient; add the losses up, and call the model once per backward()"
)


@dataclass
class _Running:
    """One parameter: either the sum of its gradients, or their mean and squared deviations."""

    count: int = 0
    total: Tensor | None = None
    factor: float = 1.0  # that `total` still lacks
    moments: Any = None  # the two as tensors
    flags: list[Tensor] = field(default_factory=list)

    def merge(self, later: "_Running") -> None:
        self.flags += later.flags
        if not self.count:
            self.total, self.factor, self.moments = later.total, later.factor, later.moments
        elif later.moments is not None:
            _accumulator(self.count, self.moments).merge(_accumulator(later.count, later.moments))
        elif later.total is not None:
            assert self.total is not None
            total = self.total if later.total.is_sparse else self.total.to_dense()
            self.total = total.to(wide_type(total))
            self.total.add_(later.total, alpha=later.factor / self.factor)
        self.count += later.count


@dataclass
class _Call:
    """One call's squared norms, [parameter][sample], and the rows that are filled."""

    rows: dict[str, int]
    norms: Tensor
    filled: set[str] = field(default_factory=set)


def _squared_norm(tensor: Tensor) -> Tensor:
    tensor = tensor.coalesce().values() if tensor.is_sparse else tensor
    if not tensor.numel():
        return tensor.new_zeros((), dtype=torch.float64)
    norm = tensor.new_empty((), dtype=torch.float64)
    array = describe(tensor.reshape(1, -1), "a gradient")
    _native.squared_norms(
        array.device, [Term(ARRAY, None, array.tensor)], False, describe(norm, "norm").tensor
    )
    return norm


def _accumulator(count: int, moments: Iterable[Tensor]) -> Accumulator:
    """One that works in these two tensors, the mean and the squared deviations."""
    mean, deviations = (describe(tensor.view(-1), "moments") for tensor in moments)
    return Accumulator(mean.device, count, mean.tensor, deviations.tensor, None)


def _add_alike(accumulator: Accumulator, count: int, gradient: Tensor) -> None:
    """Merges in `count` samples that all have this gradient."""
    accumulator.merge(_accumulator(count, (gradient, torch.zeros_like(gradient))))


def _is_coarse(gradients: PerSampleGradients, arrived: Tensor) -> bool:
    return gradients._source.tensor.dtype.endswith("16") or arrived.element_size() < 4


def _moments(
    blocks: list[tuple[int, PerSampleGradients]], factor: float, arrived: Tensor, norms: Tensor
) -> Tensor:
    """The mean and the squared deviations of one pass. It also fills `norms`."""
    moments: Tensor = Result(
        "torch", blocks[0][1]._device(), (2, *arrived.shape), "float64"
    ).finish()
    sizes = [math.prod(gradients.shape[1:]) for _, gradients in blocks]
    if sum(sizes) < arrived.numel():
        moments.zero_()
    for (first, gradients), size in zip(blocks, sizes, strict=True):
        is_usable = (
            (arrived.ndim == 2 or len(blocks) > 1)
            and not arrived.is_sparse
            and not _is_coarse(gradients, arrived)
        )
        known = None
        if is_usable and str(arrived.dtype).endswith(gradients._dtype):
            known = describe(arrived.reshape(-1)[first : first + size], "a gradient").tensor
        own = torch.empty_like(norms) if len(blocks) > 1 else norms
        _accumulator(0, moments.view(2, -1)[:, first : first + size].unbind()).update(
            gradients._scaled(factor), batch_sum=known, norms=describe(own, "norms").tensor
        )
        if own is not norms:
            norms += own
    return moments


class Tally:
    """Of one backward pass, or of several.

    Attributes:
        parameters: those that were monitored in any call that has been included.
        refused: the reason, for each parameter that has no per-sample gradients.
        loops: the operation that ran once per sample, for each parameter that needed one.
    """

    def __init__(self, variance: bool) -> None:
        self._variance = variance
        self.parameters: dict[str, Tensor] = {}
        self.refused: dict[str, str] = {}
        self.loops: dict[str, str] = {}
        self._running: dict[str, _Running] = defaultdict(_Running)
        self._calls: dict[int, _Call] = {}

    def include(self, trace: Trace) -> _Call:
        """Counts a call's samples. Their gradients are zero until some are added."""
        if trace.number not in self._calls:
            self.parameters |= trace.parameters
            rows = {name: row for row, name in enumerate(trace.parameters)}
            device = next(iter(self.parameters.values())).device
            norms = torch.zeros(len(rows), trace.samples, dtype=torch.float64, device=device)
            self._calls[trace.number] = _Call(rows, norms)
        return self._calls[trace.number]

    def add(self, trace: Trace, name: str, shared: Shared, arrived: Tensor, factor: float) -> None:
        """Once per parameter. `arrived` is the sum over samples, and both still lack `factor`."""
        running = self._running[name]
        running.flags += shared.flags
        if not shared.parts:
            return
        call = self.include(trace)
        if arrived.device != call.norms.device:
            raise Unsupported(
                f"it is on {arrived.device}, not {call.norms.device}; use a Monitor per device"
            )
        blocks, norms = shared.blocks(), call.norms[call.rows[name]]
        if self._variance:
            running.moments = _moments(blocks, factor, arrived, norms)
        else:
            out = describe(norms, name).tensor
            for _, gradients in blocks:
                _native.squared_norms(
                    gradients._device(), gradients._scaled(factor)._terms, True, out
                )
            first = blocks[0][1]
            if arrived.numel() <= _FEW_ENTRIES and _is_coarse(first, arrived):
                whole = first if first.shape[1:] == arrived.shape else shared.built()
                running.total = whole.sum()
            else:
                # A copy: `arrived` becomes .grad, which is clipped, reduced or zeroed in place.
                running.total = arrived.clone()
        running.count, running.factor = trace.samples, factor
        call.filled.add(name)
        if shared.looped:
            self.loops[name] = shared.looped

    def merge(self, later: "Tally") -> None:
        """Takes over its arrays."""
        self.parameters |= later.parameters
        self.refused |= later.refused
        self.loops |= later.loops
        for number, call in later._calls.items():
            if (own := self._calls.setdefault(number, call)) is not call:
                self.refused |= dict.fromkeys(own.filled & call.filled, _PASSED_TWICE)
                own.norms += call.norms
                own.filled |= call.filled
        for name, running in later._running.items():
            self._running[name].merge(running)

    def _norms(self, device: torch.device) -> Tensor:
        """[parameter][sample]. A parameter may have been frozen during some calls."""
        names = list(self.parameters)
        blocks = [torch.zeros(len(names), 0, dtype=torch.float64, device=device)]
        for call in self._calls.values():
            norms = call.norms.to(device)
            if list(call.rows) != names:
                zeros = torch.zeros_like(norms[0])
                norms = torch.stack(
                    [norms[call.rows[n]] if n in call.rows else zeros for n in names]
                )
            blocks.append(norms)
        return torch.cat(blocks, dim=1)

    def _totals(
        self, name: str, samples: int, count: Any, group: Any
    ) -> tuple[Tensor, Tensor | None]:
        """|mean|^2, and the sum of the squared deviations if they are kept.

        `count` is `samples` over all ranks. Samples whose pass left the parameter out are zeros.
        """
        running, parameter = self._running[name], self.parameters[name]
        if not self._variance:
            total = running.total
            if group is None:
                total = parameter.new_zeros(0) if total is None else total
                return _squared_norm(total) * (running.factor / count) ** 2, None
            total = torch.zeros_like(parameter) if total is None else total.to_dense()
            total = total.to(wide_type(total)) * running.factor
            dist.all_reduce(total := total.contiguous(), group=group)
            return _squared_norm(total) / count.to(total.device) ** 2, None

        if running.moments is None:
            running.moments = parameter.new_zeros((2, *parameter.shape), dtype=torch.float64)
        mean, deviations = running.moments
        if absent := samples - running.count:
            _add_alike(_accumulator(running.count, running.moments), absent, torch.zeros_like(mean))
        if group is not None:
            dist.all_reduce(overall := mean * samples, group=group)
            overall /= count
            # Countless samples at the overall mean turn the deviations into those from that mean.
            _add_alike(_accumulator(samples, running.moments), 2**52, overall)
            dist.all_reduce(deviations, group=group)
            mean = overall
        running.moments = mean, deviations
        return _squared_norm(mean), deviations.sum()

    def report(self, scale: Tensor | float, group: Any) -> Report | None:
        """None if a gradient is not finite. `scale` is the factor to be taken out of the loss."""
        names, refused = list(self.parameters), self.refused
        device = self.parameters[names[0]].device

        def number(value: float) -> Tensor:  # filled on the device: a copy to it would wait
            return torch.full((), value, dtype=torch.float64, device=device)

        norms = self._norms(device)
        samples, zero = norms.shape[1], number(0)
        faults = [
            number(1)
            if name in refused
            else sum((f.to(device) for f in self._running[name].flags), zero)
            for name in names
        ]
        shared = torch.cat([number(samples)[None], norms.sum(dim=1), torch.stack(faults)])
        if group is not None:
            dist.all_reduce(shared, group=group)
        overall = shared[0] if group is not None else max(samples, 1)
        totals = [self._totals(name, samples, overall, group) for name in names]
        columns = [scale if isinstance(scale, Tensor) else number(scale)]
        columns += [t for pair in zip(*totals, strict=True) for t in pair if t is not None]
        values = torch.cat(
            [shared, torch.stack([t.to(device) for t in columns])]
        ).cpu()  # the one wait

        count, size = int(values[0]), len(names)
        energies, failed, (removed,), means, spreads = torch.split(
            values[1:], [size, size, 1, size, size * self._variance]
        )
        if refused:
            raise Refusal(refused)
        if not bool(values.isfinite().all()):
            return None
        if short := [name for name, fault in zip(names, failed.tolist(), strict=True) if fault]:
            raise Refusal(dict.fromkeys(short, UNSEEN + (", on some rank" if group else "")))
        if count < 2:
            raise ValueError(
                f"an SNR needs at least 2 samples, and this step had {count}; "
                "call step() after backward(), with a larger or an accumulated batch, or with "
                "samples= if a row holds several"
            )

        unscale = 1 / float(removed)
        spreads = (
            spreads if self._variance else (energies - count * means).clamp(min=0)
        ) * unscale**2
        means = means * unscale**2
        parameters = {}
        for name, mean, spread in zip(names, means.tolist(), spreads.tolist(), strict=True):
            moments = self._running[name].moments
            if moments is not None:
                moments = (
                    moments[0] if unscale == 1 else moments[0].mul_(unscale),
                    moments[1].mul_(unscale**2 / (count - 1)),
                )
            parameters[name] = ParameterReport(snr_from_totals(count, mean, spread), moments)
        whole = snr_from_totals(count, float(means.sum()), float(spreads.sum()))
        if not self._variance and whole.plugin > _LARGEST_SNR_WITHOUT_VARIANCES:
            message = (
                "the gradients are so alike that rounding blurs their noise; use variance=True"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        return Report(whole, norms.sum(dim=0) * unscale**2, parameters)
