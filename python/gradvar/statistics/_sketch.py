"""Each sample's whole gradient, as a few thousand numbers."""

from typing import Any

from gradvar._backend import _native
from gradvar._core import MOST_SKETCHED, Tree, names_in_sketch, whole_number


def sketch(grads: Any, size: int = 4096, *, seed: int = 0, scale: Any = None) -> Any:
    """A random linear map of each sample's gradient, over the whole tree: (N, size), in float32.

    `s @ s.T` estimates `gram(grads)` without bias. Its standard error is at most 2.9 / sqrt(size)
    of the two norms' product. The map depends only on `size`, `seed`, and each leaf's name and
    shape, so sketches of other batches, devices and releases can be compared.

    With `scale`, a tree of arrays like the parameters, each gradient is first multiplied by that.
    """
    size = whole_number(size, "size", 1, MOST_SKETCHED)
    seed = whole_number(seed, "seed", 0, 2**64 - 1)
    tree = Tree(grads, scale)
    names, leaves = names_in_sketch(tree.leaves, "grads"), tree.leaves.values()
    named = [(name, leaf.shape[1:], 0) for name, leaf in zip(names, leaves, strict=True)]
    device, result = tree.first._result((len(tree.first), size), "float32")
    _native.sketch(device, [leaf._terms for leaf in leaves], named, seed, False, result.tensor)
    return result.finish()
