"""One parameter's running totals, and how they are joined across ranks."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gradvar.torch._capture import wide_type
from gradvar.torch._collectives import all_reduce, sums_over_ranks
from gradvar.torch._measure import Summed, accumulator_in
from gradvar.torch._parallel import Layout


@dataclass
class Running:
    """Either the sum of the gradients, or their mean and squared deviations."""

    count: int = 0
    total: Tensor | None = None
    factor: float = 1.0  # that `total` still lacks
    moments: Any = None  # the two as tensors
    put_off: Callable[[], Tensor] | None = None  # gives the moments, if they are not made yet
    is_in_table: bool = False  # whether its call's table has the squared norm of all its sum
    flags: list[Tensor] = field(default_factory=list)

    def finished(self) -> Any:
        if self.put_off is not None:
            self.moments, self.put_off = self.put_off(), None
        return self.moments

    def merge(self, later: "Running") -> None:
        self.flags += later.flags
        if later.count:
            self.is_in_table = later.is_in_table and not self.count
        if not self.count:
            self.total, self.factor, self.moments = later.total, later.factor, later.moments
            self.put_off = later.put_off
        elif later.finished() is not None:
            self._merge_moments(self.count, later.count, later.moments)
        elif later.total is not None:
            assert self.total is not None
            total = self.total if later.total.is_sparse else self.total.to_dense()
            self.total = total.to(wide_type(total))
            self.total.add_(later.total, alpha=later.factor / self.factor)
        self.count += later.count

    def scale(self, factor: float) -> None:
        self.factor *= factor
        if self.finished() is not None:
            self.moments[0].mul_(factor)
            self.moments[1].mul_(factor**2)

    def _merge_moments(self, own_count: int, count: int, moments: Any) -> None:
        if self.finished()[0].numel():  # a shard may be empty
            accumulator_in(own_count, self.moments).merge(accumulator_in(count, moments))

    def _whole_total(self, like: Tensor) -> Tensor:
        if self.total is None:
            return torch.zeros(like.shape, dtype=wide_type(like), device=like.device)
        return (self.total.to_dense().to(wide_type(like)) * self.factor).contiguous()

    def _padded(self, like: Tensor, samples: int) -> tuple[Tensor, Tensor]:
        """The moments of that many samples. Those whose pass left the parameter out are zeros."""
        if self.finished() is None:
            self.moments = torch.zeros((2, *like.shape), dtype=torch.float64, device=like.device)
        mean, deviations = self.moments
        if samples > self.count:
            self._merge_moments(self.count, samples - self.count, [torch.zeros_like(mean)] * 2)
        self.count = samples
        return mean, deviations

    def _summand(self, like: Tensor, variance: bool, samples: int) -> Tensor:
        """The sum of this rank's `samples` gradients."""
        return self._padded(like, samples)[0] * samples if variance else self._whole_total(like)

    def _centre(self, total: Tensor, count: Any) -> None:
        """Takes the mean of all ranks' `count` samples, and its own deviations from that."""
        overall = total.div_(count)
        # Countless samples at the overall mean turn the deviations into those from that mean.
        self._merge_moments(self.count, 2**52, (overall, torch.zeros_like(overall)))
        self.moments = overall, self.moments[1]

    def summed(self, like: Tensor, variance: bool, samples: int) -> list[Summed]:
        """For |mean|^2 and the summed squared deviations, or without `variance` for |total|^2."""
        if not variance:
            return [Summed.whole(like.new_zeros(0) if self.total is None else self.total)]
        self.moments = self._padded(like, samples)
        return [Summed.whole(self.moments[0]), Summed.whole(self.moments[1], is_linear=True)]

    def scattered(self, layout: Layout, variance: bool, count: int) -> "Running":
        """This rank's shard of what all ranks hold, which is `count` samples."""
        total = self._summand(layout.whole, variance, self.count)
        if not variance:
            return Running(count, layout.shard_of_sum(total))
        for group in layout.groups:
            all_reduce(total, group)
        self._centre(total, count)
        mean, deviations = self.moments
        return Running(count, moments=(layout.shard_of(mean), layout.shard_of_sum(deviations)))


def pool(
    entries: Iterable[tuple[Running, Tensor, bool]], samples: int, count: Any, group: Any
) -> None:
    """Gives each the totals of all ranks. It comes with its parameter, and whether it has moments.
    `count` is `samples` over all the ranks."""
    entries = sorted(entries, key=lambda entry: (entry[2], wide_type(entry[1]).itemsize))
    summands = (running._summand(like, variance, samples) for running, like, variance in entries)
    for (running, _, variance), total in zip(
        entries, sums_over_ranks(summands, group), strict=True
    ):
        if variance:
            running._centre(total, count)
        else:
            running.total, running.factor = total, 1.0
    centred = [running for running, _, variance in entries if variance]
    deviations = sums_over_ranks((running.moments[1] for running in centred), group)
    for running, own in zip(centred, deviations, strict=True):
        running.moments = running.moments[0], own
