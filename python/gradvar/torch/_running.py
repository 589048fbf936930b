"""One parameter's running totals, and how they are joined across ranks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gradvar.torch._capture import wide_type
from gradvar.torch._collectives import all_reduce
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

    def _pooled(
        self, like: Tensor, samples: int, count: Any, groups: Sequence[Any]
    ) -> tuple[Tensor, Tensor]:
        """The mean of all ranks' `count` samples, and this rank's squared deviations from it."""
        mean, deviations = self._padded(like, samples)
        overall = mean * samples
        for group in groups:
            all_reduce(overall, group)
        overall /= count
        # Countless samples at the overall mean turn the deviations into those from that mean.
        self._merge_moments(samples, 2**52, (overall, torch.zeros_like(overall)))
        return overall, deviations

    def summed(
        self, like: Tensor, variance: bool, samples: int, count: Any, group: Any
    ) -> list[Summed]:
        """For |mean|^2 and the sum of the squared deviations; or without `variance`, for |total|^2.

        `count` is `samples` over all the ranks of the group.
        """
        if not variance and group is not None:
            self.total, self.factor = self._whole_total(like), 1.0
            all_reduce(self.total, group)
        if not variance:
            return [Summed.whole(like.new_zeros(0) if self.total is None else self.total)]
        if group is None:
            self.moments = self._padded(like, samples)
        else:
            self.moments = self._pooled(like, samples, count, [group])
            all_reduce(self.moments[1], group)
        return [Summed.whole(self.moments[0]), Summed.whole(self.moments[1], is_linear=True)]

    def scattered(self, layout: Layout, variance: bool, count: int) -> "Running":
        """This rank's shard of what all ranks hold, which is `count` samples."""
        if not variance:
            return Running(count, layout.shard_of_sum(self._whole_total(layout.whole)))
        mean, deviations = self._pooled(layout.whole, self.count, count, layout.groups)
        return Running(count, moments=(layout.shard_of(mean), layout.shard_of_sum(deviations)))
