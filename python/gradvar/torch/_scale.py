"""From a pass's share of the loss to each sample's own loss. docs/pytorch.md has the rules.

A pass is measured, and may go to its shards, before the next is known. So it takes one factor at
once, from its own graph, and the step takes another at its end.
"""

import math
import threading
from typing import NamedTuple

from gradvar.torch._capture import Factor, Scaling


def _is_near(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=1e-5)


class Weight(NamedTuple):
    """How one pass's loss weighs its samples.

    Attributes:
        is_mean: whether it is a mean over them, times the `factors`. Otherwise it is their sum or,
            if not `is_sum`, their mean with a weight that may be their share of some tokens.
        written: all the factors in the loss, a mean's own divisor too.
        factor: what its gradients are multiplied by.
    """

    samples: int
    is_mean: bool
    is_sum: bool
    factors: list[Factor]
    written: tuple[Factor, ...]
    factor: float = 1.0

    @property
    def product(self) -> float:
        return math.prod(each.value for each in self.factors)

    def has(self, *values: float) -> bool:
        return any(_is_near(each.value, value) for each in self.factors for value in values)

    def is_share(self, accumulation: float, samples: int) -> bool:
        """Whether a sum is divided by more than `accumulation`, as its part of a mean is."""
        rest = list(self.factors)
        if accumulation != 1 and self.has(1 / accumulation):
            rest.remove(next(each for each in rest if _is_near(each.value * accumulation, 1)))
        return any(each.is_count or _is_near(each.value * samples, 1) for each in rest)


def _divisor_of_mean(scaling: Scaling, divisions: list[Factor], samples: int) -> Factor | None:
    """The one that makes a sum a mean over the pass's own samples or tokens."""
    for each in divisions:
        if _is_near(each.value * samples, 1):
            return each
        if not each.is_tensor and _is_near(each.value * scaling.terms, 1):
            return each
    is_divided_again = len(divisions) > 1 and not divisions[-1].is_tensor
    return divisions[0] if is_divided_again and divisions[0].value * samples <= 1 else None


class Weights:
    """Those of one step's passes. `reduction` is the user's word, and `world` counts all ranks."""

    def __init__(self, reduction: str | None, world: int) -> None:
        self._reduction, self._world = reduction, world
        self.passes: list[Weight] = []
        # All are weighed against the first that asks. On several threads it may not end first.
        self._first: Weight | None = None
        self._lock = threading.Lock()

    def of(self, scaling: Scaling, samples: int) -> Weight:
        with self._lock:
            weight = self._weighed(scaling, samples)
            self._first = self._first or weight
        return weight

    def count(self, weight: Weight) -> None:
        """For a pass that has ended."""
        self.passes.insert(0 if weight is self._first else len(self.passes), weight)

    def forget(self, weight: Weight) -> None:
        """For one that has failed."""
        if weight is self._first:
            self._first = self.passes[0] if self.passes else None

    def _weighed(self, scaling: Scaling, samples: int) -> Weight:
        # A loss that is multiplied by the number of ranks only undoes their averaging.
        undoing = next((each for each in scaling.factors if each.value == self._world > 1), None)
        factors = [each for each in scaling.factors if each is not undoing]
        divisions = [each for each in factors if each.value <= 1]
        kind = self._reduction or scaling.reduction
        is_sum = kind == "sum" or (not kind and any(each.is_tensor for each in divisions[:1]))
        if self._reduction:
            is_mean = not is_sum
        elif is_sum:
            divisor = _divisor_of_mean(scaling, divisions, samples)
            is_mean, factors = bool(divisor), [each for each in factors if each is not divisor]
        else:
            is_weighted = any(each.is_tensor for each in factors)
            is_mean = not is_weighted or any(not each.is_tensor for each in divisions)
        weight = Weight(samples, is_mean, is_sum, factors, scaling.factors)
        first = self._first or weight
        if is_sum and first.is_sum and first.is_mean != is_mean and not self._reduction:
            if first.written == weight.written:  # a common divisor happens to be one pass's size
                return first._replace(samples=samples)
            if samples == 1:  # a division by 1 does not show
                weight, is_mean = weight._replace(is_mean=True), True
        if not is_mean:
            return weight
        is_alike = _is_near(weight.product / samples, first.product / first.samples)
        if is_alike and weight is not first:  # they weigh each sample as one mean would
            return weight._replace(factor=first.factor)
        return weight._replace(factor=samples / (undoing.value if undoing else 1))

    @property
    def accumulation(self) -> int | None:
        """The number of passes, if each is divided by it."""
        count = len(self.passes)
        return count if count > 1 and all(each.has(1 / count) for each in self.passes) else None

    def short_groups_scale(self, usual: int) -> float | None:
        """An epoch's last step may have fewer passes, and still divide by the `usual` number."""
        written = Factor(1 / usual, is_tensor=False, is_divisor=True)
        is_short = len(self.passes) < usual and all(written in p.factors for p in self.passes)
        return written.value if is_short else None

    def final(self, loss_scale: float | None) -> tuple[float, float]:
        """(a, b), for a factor of a + b times the mean number of samples on a rank."""
        if not self.passes:
            return 0, 0
        first, count, given = self.passes[0], len(self.passes), 1 / (loss_scale or 1)
        samples = sum(each.samples for each in self.passes)
        is_one_mean = _is_near(sum(each.product for each in self.passes), 1)
        if first.is_mean:
            total = sum(each.samples / each.factor for each in self.passes)
            total *= first.factor / first.samples
            is_divided = all(each.has(1 / count, each.samples / samples) for each in self.passes)
            is_joint = (is_one_mean or (is_divided and count > 1)) and not loss_scale
            return total if is_joint else total / count * given, 0
        accumulation = given if loss_scale else self.accumulation or 1
        if self._reduction or (first.is_sum and not first.is_share(accumulation, samples)):
            return accumulation, 0
        # Each is a share of the step's mean, unless each pass had a divisor or a weight to itself.
        are_equal = all(_is_near(each.product, first.product) for each in self.passes)
        is_shared = are_equal if first.is_sum else is_one_mean or not are_equal
        return 0, (1 if is_shared and not loss_scale else given / count)
