"""The cosine between the true gradients of two groups of samples."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradvar._backend import Array
from gradvar._core import DetailedFloat, Tree
from gradvar.statistics._inner import comparable, dots_with
from gradvar.statistics._norms import norms_of

_ROUNDING = {"float32": 1e-6, "float64": 1e-14}  # of an inner product, over the two norms


class Alignment(DetailedFloat):
    """A debiased cosine. Its noise can take it past -1 or 1.

    Attributes:
        stderr: its standard error; infinite if a group has only 2 samples.
    """

    stderr: float


class _Group:
    def __init__(self, tree: Tree, name: str) -> None:
        self._tree, self._device, self.count = tree, tree.first._device(), len(tree.first)
        if self.count < 2:
            raise ValueError(f"{name} has {self.count} samples, and at least 2 are needed")
        norms = self._device.download(norms_of(tree, self._device.empty((self.count,), "float64")))
        self.total: list[Array] = [
            leaf._source._replace(tensor=leaf._sum(None).tensor) for leaf in tree.leaves.values()
        ]
        # Each sample's mean inner product with the others of its group.
        self.pairs = (self.dots(self) - norms) / (self.count - 1)
        if not np.isfinite(self.pairs).all():
            raise ValueError(f"{name} holds NaN or infinity; drop those samples")
        self.signal = float(self.pairs.mean())

    def dots(self, other: "_Group") -> NDArray[np.float64]:
        return self._device.download(dots_with(self._tree, other.total).tensor)

    def variance(self, cosines: NDArray[np.float64]) -> float:
        """The jackknife's, to first order, of the mean of each sample's share of the cosine."""
        if self.count < 3:
            return math.inf
        on_signal = self.pairs / self.signal * (self.count - 1) / (self.count - 2)
        return float(np.var(cosines - cosines.mean() * on_signal, ddof=1)) / self.count


def alignment(grads: Any, other: Any) -> Alignment:
    """The cosine between the true mean gradients of two independent groups of samples.

    The inner product of the two means is divided by the roots of their debiased signals, where the
    plain cosine divides by their noisy norms. It is NaN unless both signals are positive.

    Returns:
        A float that also has `stderr`.
    """
    if other is grads:
        raise ValueError("other is grads itself; pass independent samples, such as its two halves")
    tree = Tree(grads)
    second = comparable(tree, other)
    one, two = _Group(tree, "grads"), _Group(second, "other")
    if min(one.signal, two.signal) <= 0:
        return Alignment(math.nan, stderr=math.nan)
    length = math.sqrt(one.signal) * math.sqrt(two.signal)
    cosines = one.dots(two) / two.count / length, two.dots(one) / one.count / length
    variance = one.variance(cosines[0]) + two.variance(cosines[1])
    rounding = max(
        _ROUNDING[leaf._dtype] for each in (tree, second) for leaf in each.leaves.values()
    )
    return Alignment(cosines[0].mean(), stderr=math.sqrt(variance + rounding**2))
