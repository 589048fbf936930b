"""Sums over samples, for a whole tree."""

from collections.abc import Callable
from typing import Any

from gradvar._backend import Result
from gradvar._core import Tree


def like_parameters(tree: Tree, result_for: Callable[[tuple[Any, ...]], Result]) -> Any:
    """The tree's nesting, with a result for the path of each leaf that is not empty."""
    shapes = dict(tree.layout.leaves())

    def leaf(path: tuple[Any, ...]) -> Any:
        if path in tree.leaves:
            return result_for(path).finish()
        _, empty = tree.first._result(shapes[path], tree.first._dtype)
        return empty.finish()

    return tree.layout.build(leaf)


def weighted_sum(grads: Any, weights: Any) -> Any:
    """The sum over n of weights[n] times gradient n, as a tree of parameter-shaped arrays.

    Each is float64 if a factor of its leaf is, and otherwise float32.
    """
    tree = Tree(grads)
    dense = tree.first._dense_weights(weights)
    return like_parameters(tree, lambda path: tree.leaves[path]._sum(dense))
