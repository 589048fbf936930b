"""Squared norms of per-sample gradients."""

from typing import Any

from gradvar._backend import Tensor, _native
from gradvar._core import Tree


def squared_norms(grads: Any, *, scale: Any = None) -> Any:
    """Each sample's squared norm over the whole tree: (N,), in float64.

    With `scale`, a tree of arrays like the parameters, each gradient is first multiplied by that.
    """
    tree = Tree(grads, scale)
    _, result = tree.first._result(tree.first.shape[:1], "float64")
    norms_of(tree, result.tensor)
    return result.finish()


def norms_of(tree: Tree, out: Tensor) -> Tensor:
    for index, leaf in enumerate(tree.leaves.values()):
        _native.squared_norms(tree.first._device(), leaf._terms, index > 0, out)
    return out
