"""Sums over samples, for a whole tree."""

from numbers import Real
from typing import Any

from gradvar._backend import Tensor, _native
from gradvar._core import Tree
from gradvar.statistics._norms import norms_of


def _summed(tree: Tree, weights: Tensor) -> Any:
    shapes = dict(tree.layout.leaves())

    def total(path: tuple[Any, ...]) -> Any:
        if path in tree.leaves:
            return tree.leaves[path]._sum(weights).finish()
        _, empty = tree.first._result(shapes[path], tree.first._dtype)
        return empty.finish()

    return tree.layout.build(total)


def weighted_sum(grads: Any, weights: Any) -> Any:
    """The sum over n of weights[n] times gradient n, as a tree of parameter-shaped arrays.

    Each is float64 if a factor of its leaf is, and otherwise float32.
    """
    tree = Tree(grads)
    return _summed(tree, tree.first._dense_weights(weights))


def clipped_sum(grads: Any, max_norm: float) -> Any:
    """`weighted_sum` with the weights min(1, max_norm / |g_n|), that norm being over the tree.

    A gradient that is not finite makes the sum NaN. This is a building block, and by itself gives
    no privacy.
    """
    if isinstance(max_norm, bool) or not isinstance(max_norm, Real) or not float(max_norm) > 0:
        raise ValueError(f"max_norm must be a positive number, not {max_norm!r}")
    tree = Tree(grads)
    device = tree.first._device()
    weights = norms_of(tree, device.empty(tree.first.shape[:1], "float64"))
    _native.clip_weights(device, weights, float(max_norm))
    return _summed(tree, weights)
