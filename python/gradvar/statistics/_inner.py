"""Inner products of per-sample gradients."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from gradvar._backend import Array, Result, _native, require_same_place
from gradvar._core import Tree


def _in_range(
    tree: Tree, shape: tuple[int, ...], dtypes: list[str], fill: Callable[[str, Result], None]
) -> Result:
    """Products that may have left the range of float32 give NaN, and are formed again."""
    device, result = tree.first._result(shape, "float64")
    if 0 in shape:
        return result
    if "float64" not in dtypes:
        fill("float32", result)
        if not math.isnan(device.download(result.tensor.part(0, (1,)))[0]):
            return result
    fill("float64", result)
    return result


def dots_with(tree: Tree, direction: Sequence[Array]) -> Result:
    """`direction` has an array for each leaf."""
    leaves = tree.leaves.values()

    def fill(dtype: str, result: Result) -> None:
        dense = [leaf._dense(each, dtype) for leaf, each in zip(leaves, direction, strict=True)]
        _native.dot(tree.first._device(), [leaf._terms for leaf in leaves], dense, result.tensor)

    dtypes = [leaf._dtype for leaf in leaves] + [each.tensor.dtype for each in direction]
    return _in_range(tree, tree.first.shape[:1], dtypes, fill)


def dot(grads: Any, direction: Any) -> Any:
    """Each sample's inner product with a direction, over the whole tree: (N,), in float64.

    `direction` has the nesting of `grads`, with one parameter-shaped array for each leaf.
    """
    tree = Tree(grads)
    return dots_with(tree, tree.parameters_in(direction, "direction")).finish()


def comparable(tree: Tree, other: Any) -> Tree:
    """The argument `other`: further samples of the same parameters."""
    second = Tree(other, name="other")
    tree.layout.require_match(second.layout, "other", "grads", "give both the same parameters")
    require_same_place(tree.first._source, second.first._source, "grads and other")
    return second


def gram(grads: Any, other: Any = None) -> Any:
    """The inner products of all pairs of samples, over the whole tree: (N, M), in float64.

    Entry [n, m] is that of sample n of `grads` with sample m of `other`, which has the same
    parameters. Without `other` it is `grads` itself, at half the cost.
    """
    tree = Tree(grads)
    second = tree if other is None or other is grads else comparable(tree, other)
    own = list(tree.leaves.values())
    others = [] if second is tree else [second.leaves[path] for path in tree.leaves]

    def fill(dtype: str, result: Result) -> None:
        terms = [leaf._terms for leaf in own], [leaf._terms for leaf in others]
        _native.gram(tree.first._device(), *terms, dtype, result.tensor)

    shape = len(tree.first), len(second.first)
    return _in_range(tree, shape, [leaf._dtype for leaf in own + others], fill).finish()
