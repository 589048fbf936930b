"""The sum over the finished shards of a run, in an order that does not depend on their timing."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from gradvar._backend import Device
from gradvar._core import Progress


class Part(NamedTuple):
    """One shard's addends, and the kernels that computed them."""

    values: tuple[float, ...]
    backend: str


class ShardedSum(Protocol):
    """A sum that is cut into shards in the same way on every machine. It must pickle."""

    @property
    def shards(self) -> int: ...

    def settings(self) -> dict[str, Any]:
        """Everything that decides the sum, as JSON values."""

    def open(self, device: Device | None) -> Callable[[int, Progress | None], Part]:
        """What computes a shard on this machine. With no device, it picks one."""


@dataclass(frozen=True)
class Ledger:
    """Immutable, so that Ctrl-C never finds a shard half entered."""

    summed: int = 0  # `totals` covers the shards below this one
    totals: tuple[float, ...] = ()
    waiting: Mapping[int, tuple[float, ...]] = field(default_factory=dict)  # finished out of turn
    backends: frozenset[str] = frozenset()

    @property
    def finished(self) -> int:
        return self.summed + len(self.waiting)

    @property
    def backend(self) -> str:
        return "+".join(sorted(self.backends))

    def missing(self, shards: int) -> Iterator[int]:
        return (shard for shard in range(self.summed, shards) if shard not in self.waiting)

    def including(self, shard: int, part: Part) -> "Ledger":
        """Entering a shard again changes nothing."""
        if shard < self.summed:
            return self
        summed, totals, waiting = self.summed, self.totals, {shard: part.values, **self.waiting}
        while summed in waiting:
            values = waiting.pop(summed)
            totals = tuple(a + b for a, b in zip(totals, values, strict=True)) if summed else values
            summed += 1
        return Ledger(summed, totals, waiting, self.backends | {part.backend})
