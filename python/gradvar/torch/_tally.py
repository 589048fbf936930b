"""One step's running totals, over its backward passes and ranks. They stay on the device."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gradvar._backend import Result, Term, _native, describe
from gradvar._core import ARRAY, Accumulator, snr_from_totals
from gradvar.per_sample import PerSampleGradients
from gradvar.torch._report import ParameterReport, Report
from gradvar.torch._trace import UNSEEN, Refusal

# Rounding to 16 bits averages out over many entries, but not over few.
_FEW_ENTRIES = 4096
_LARGEST_SNR_WITHOUT_VARIANCES = 1e4


@dataclass
class _Running:
    """One parameter: either the sum of its gradients, or their mean and squared deviations."""

    count: int = 0
    total: Tensor | None = None
    factor: float = 1.0  # that `total` still lacks
    moments: Any = None  # the two as tensors
    flags: list[Tensor] = field(default_factory=list)


def _squared_norm(tensor: Tensor) -> Tensor:
    norm = tensor.new_empty((), dtype=torch.float64)
    array = describe(tensor.reshape(1, -1), "a gradient")
    _native.squared_norms(
        array.device, [Term(ARRAY, None, array.tensor)], False, describe(norm, "norm").tensor
    )
    return norm


def _accumulator(count: int, moments: tuple[Tensor, Tensor]) -> Accumulator:
    """One that works in these two tensors, the mean and the squared deviations."""
    mean, deviations = (describe(tensor.view(-1), "moments") for tensor in moments)
    return Accumulator(mean.device, count, mean.tensor, deviations.tensor, None)


def _add_alike(accumulator: Accumulator, count: int, gradient: Tensor) -> None:
    """Merges in `count` samples that all have this gradient."""
    accumulator.merge(_accumulator(count, (gradient, torch.zeros_like(gradient))))


class Tally:
    def __init__(self, parameters: Mapping[str, Tensor], variance: bool) -> None:
        self._parameters, self._variance = parameters, variance
        self._rows = {name: row for row, name in enumerate(parameters)}
        self._running = {name: _Running() for name in parameters}
        self._device = next(iter(parameters.values())).device
        self._norms: list[Tensor] = []  # of each backward pass: [parameter][sample]

    def begin_pass(self, samples: int) -> int:
        self._norms.append(
            torch.zeros(len(self._rows), samples, dtype=torch.float64, device=self._device)
        )
        return len(self._norms) - 1

    def add(
        self,
        index: int,
        name: str,
        gradients: PerSampleGradients,
        arrived: Tensor,
        factor: float,
        flags: list[Tensor],
    ) -> None:
        """`arrived` is the sum of `gradients`, and both are still to be multiplied by `factor`."""
        running, scaled = self._running[name], gradients._scaled(factor)
        running.flags += flags
        device = scaled._device()
        if arrived.device != self._device:
            raise ValueError(
                f"{name} is on {arrived.device}, not {self._device}; use a Monitor per device"
            )
        norms = describe(self._norms[index][self._rows[name]], name).tensor
        is_coarse = gradients._source.tensor.dtype.endswith("16") or arrived.element_size() < 4
        if self._variance:
            if running.moments is None:
                running.moments = Result("torch", device, (2, *arrived.shape), "float64").finish()
            usable = (
                arrived.ndim == 2 and not is_coarse and str(arrived.dtype).endswith(scaled._dtype)
            )
            known = describe(arrived.contiguous(), name).tensor if usable else None
            _accumulator(running.count, running.moments).update(
                scaled, batch_sum=known, norms=norms
            )
        else:
            _native.squared_norms(device, scaled._terms, False, norms)
            if is_coarse and arrived.numel() <= _FEW_ENTRIES:
                arrived = gradients.sum()
            if running.total is None:
                running.total, running.factor = arrived, factor
            else:
                wide = torch.promote_types(arrived.dtype, torch.float32)
                running.total = torch.add(
                    running.total.to(wide), arrived, alpha=factor / running.factor
                )
        running.count += len(gradients)

    def _totals(
        self, name: str, samples: int, count: Any, group: Any
    ) -> tuple[Tensor, Tensor | None]:
        """|mean|^2, and the sum of the squared deviations if they are kept.

        `count` is `samples` over all ranks. Samples whose pass left the parameter out are zeros.
        """
        running, parameter = self._running[name], self._parameters[name]
        if not self._variance:
            total = torch.zeros_like(parameter) if running.total is None else running.total
            if group is None:
                return _squared_norm(total) * (running.factor / count) ** 2, None
            total = total.to(torch.promote_types(total.dtype, torch.float32)) * running.factor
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

    def report(
        self, scale: Tensor | float, group: Any, refused: Mapping[str, str]
    ) -> Report | None:
        """None if a gradient is not finite. `scale` is the factor to be taken out of the loss."""
        names, device = list(self._rows), self._device

        def number(value: float) -> Tensor:  # filled on the device: a copy to it would wait
            return torch.full((), value, dtype=torch.float64, device=device)

        norms = torch.cat(self._norms, dim=1) if self._norms else number(0).expand(len(names), 0)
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
                "call step() after backward(), with a larger or an accumulated batch"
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
