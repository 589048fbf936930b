"""Nested dicts, lists and tuples of gradients, and JAX's other trees."""

import ast
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from numbers import Number
from typing import Any

import numpy as np

from gradvar._backend import Array, floats, order_streams, require_same_place
from gradvar._core.gradients import PerSampleGradients, from_array

Path = tuple[Any, ...]


@dataclass(frozen=True)
class Layout:
    """A tree's nesting, with parameter shapes for leaves."""

    kind: str  # "leaf", "none", "dict", "list" or "tuple"
    shape: tuple[int, ...] = ()
    children: tuple[tuple[Any, "Layout"], ...] = ()
    named_tuple: Any = None  # its class, which a saved state does not keep
    jax_node: Any = None  # the treedef that makes it of its children, or wraps a leaf; nor this

    def leaves(self, path: Path = ()) -> Iterator[tuple[Path, tuple[int, ...]]]:
        """In an order that does not depend on how a dict was filled."""
        if self.kind == "leaf":
            yield path, self.shape
        by_key = self.kind == "dict"
        for key, child in sorted(self.children, key=lambda item: repr(item[0]) if by_key else 0):
            yield from child.leaves((*path, key))

    @property
    def parameters(self) -> int:
        return sum(math.prod(shape) for _, shape in self.leaves())

    def build(self, leaf: Callable[[Path], Any], path: Path = ()) -> Any:
        if self.kind == "none":
            return None
        if self.kind == "leaf":
            return self.jax_node.unflatten([leaf(path)]) if self.jax_node else leaf(path)
        built = {key: child.build(leaf, (*path, key)) for key, child in self.children}
        if self.jax_node:
            return self.jax_node.unflatten(built.values())
        if self.named_tuple:
            return self.named_tuple(*built.values())
        return (
            built
            if self.kind == "dict"
            else (list if self.kind == "list" else tuple)(built.values())
        )

    def series_lengths(self, names: Mapping[Path, Any], path: Path = ()) -> set[int]:
        """Each K for which this could also be K samples or K batches: every leaf lies in a list of
        K like entries. Leaves that `names` tells apart are not alike."""
        filled = [((*path, key), child) for key, child in self.children if any(child.leaves())]
        if not filled:
            return set()
        lengths = set.intersection(*(child.series_lengths(names, at) for at, child in filled))
        if self.kind != "dict" and not self.named_tuple and len(filled) > 1:
            first, *others = (
                [(inner, shape, names.get(at + inner)) for inner, shape in child.leaves()]
                for at, child in filled
            )
            if all(other == first for other in others):
                lengths.add(len(filled))
        return lengths

    def without_jax(self) -> "Layout":
        """With dicts for JAX's objects, which may hold functions that no pickle can."""
        children = tuple((key, child.without_jax()) for key, child in self.children)
        return replace(self, children=children, jax_node=None)

    def _plain(self) -> tuple[Any, ...]:
        return self.kind, self.shape, tuple((key, child._plain()) for key, child in self.children)

    def to_text(self) -> str:
        text = repr(self._plain())
        try:
            ast.literal_eval(text)
        except (ValueError, SyntaxError):
            raise TypeError(
                "a state can be saved only if the keys of grads are strings, numbers or tuples of "
                "them; use pickle for other keys"
            ) from None
        return text

    @classmethod
    def from_text(cls, text: str) -> "Layout":
        def parse(kind: str, shape: Any, children: Any) -> Layout:
            if kind not in ("leaf", "none", "dict", "list", "tuple") or min(shape, default=0) < 0:
                raise ValueError(f"its layout has a {kind!r} of shape {shape}")
            return cls(kind, tuple(map(int, shape)), tuple((k, parse(*c)) for k, c in children))

        return parse(*ast.literal_eval(text))

    def require_match(self, other: "Layout", name: str, own_name: str, way_out: str) -> None:
        mine, theirs = dict(self.leaves()), dict(other.leaves())
        for path in mine | theirs:
            if mine.get(path) != theirs.get(path):
                now, before = (
                    f"has gradients of shape {shapes[path]}" if path in shapes else "is absent"
                    for shapes in (theirs, mine)
                )
                raise ValueError(
                    f"{leaf_name(path, name)} {now}, but in {own_name} it {before}; {way_out}"
                )
        if list(mine) != list(theirs):
            raise ValueError(
                f"{name} has a dict where {own_name} had a list, or the reverse, and so another "
                "order; give both the same nesting"
            )


def leaf_name(path: Path, root: str = "grads") -> str:
    return root + "".join(f"[{key!r}]" for key in path)


def _only_numbers(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return not hasattr(value, "_fields") and all(map(_only_numbers, value))
    return isinstance(value, Number | np.bool_)


def _has_number(value: Any) -> bool:
    return not isinstance(value, list | tuple) or any(map(_has_number, value))


def _jax_node(value: Any) -> tuple[dict[Any, Any], Any] | None:
    """The children and treedef of an object that JAX can open, such as a Flax module."""
    jax = sys.modules.get("jax")
    if not jax or isinstance(value, dict | list | tuple | np.ndarray | PerSampleGradients | None):
        return None
    children, node = jax.tree_util.tree_flatten_with_path(value, lambda each: each is not value)
    if node.node_data() is None:
        return None
    keys = [path[0] for path, _ in children]
    names = [getattr(key, "name", getattr(key, "key", getattr(key, "idx", key))) for key in keys]
    return dict(zip(names, (child for _, child in children), strict=True)), node


def _is_wrapper(value: Any) -> bool:
    """Whether it stands for the one array that it holds, as a Flax variable does."""
    return hasattr(type(value), "__jax_array__")


def _visit(value: Any, path: Path, name: str, found: dict[Path, PerSampleGradients]) -> Layout:
    """Fills `found`. As a closure, it would hold the arrays until a garbage collection."""
    if value is None:
        return Layout("none")
    held, node = _jax_node(value) or ({}, None)
    if _is_wrapper(value):
        if len(held) == 1:
            return replace(_visit(next(iter(held.values())), path, name, found), jax_node=node)
    elif node or isinstance(value, Mapping):
        pairs = (held if node else value).items()
        items = [(k.item() if isinstance(k, np.generic) else k, v) for k, v in pairs]
        children = tuple((k, _visit(v, (*path, k), name, found)) for k, v in items)
        return Layout("dict", (), children, jax_node=node)
    # Below the root, an empty list is a layer without parameters, as in JAX.
    if isinstance(value, list | tuple) and not (
        _only_numbers(value) and (not path or any(map(_has_number, value)))
    ):
        children = tuple((i, _visit(v, (*path, i), name, found)) for i, v in enumerate(value))
        named = type(value) if hasattr(value, "_fields") else None
        return Layout("list" if isinstance(value, list) else "tuple", (), children, named)
    is_ready = isinstance(value, PerSampleGradients)
    found[path] = value if is_ready else from_array(value, leaf_name(path, name))
    return Layout("leaf", found[path].shape[1:])


def layout_of(grads: Any) -> Layout:
    return _visit(grads, (), "grads", {})


def _require_one_reading(
    layout: Layout, found: Mapping[Path, PerSampleGradients], name: str
) -> None:
    if lengths := layout.series_lengths({path: leaf._parameter for path, leaf in found.items()}):
        raise ValueError(
            f"{name} has a list of {max(lengths)} like entries, which can be read as samples, as "
            "batches or as parameters. For samples, stack each parameter's arrays into one "
            "(N, ...). For batches, concatenate them, or give each to Moments.update. For "
            "parameters, use a dict, such as dict(enumerate(the_list))"
        )


class Tree:
    """The argument `grads`, checked. `leaves` is in the layout's order, without the empty ones.

    They are multiplied by `scale`, if that tree is given. `known` is a layout that is known to be
    one of parameters.
    """

    def __init__(
        self, grads: Any, scale: Any = None, name: str = "grads", known: Layout | None = None
    ) -> None:
        found: dict[Path, PerSampleGradients] = {}
        self.layout = _visit(grads, (), name, found)
        self.leaves = {path: found[path] for path, shape in self.layout.leaves() if 0 not in shape}
        if not self.leaves:
            raise ValueError(
                f"{name} holds no parameters; pass an array (N, ...) or a tree of them"
            )
        first_path, self.first = next(iter(self.leaves.items()))
        if int in map(type, first_path) and self.layout != known:
            _require_one_reading(self.layout, found, name)
        for path, leaf in found.items():
            if (
                len(leaf) != len(self.first)
                or leaf._source.tensor.gpu != self.first._source.tensor.gpu
            ):
                names = f"{leaf_name(first_path, name)} and {leaf_name(path, name)}"
                require_same_place(self.first._source, leaf._source, names)
                raise ValueError(
                    f"{names} have {len(self.first)} and {len(leaf)} samples; "
                    "axis 0 of every array must count the same samples"
                )
            order_streams(self.first._source, leaf._source)
        self.is_scaled = scale is not None
        if self.is_scaled:
            for path, array in zip(self.leaves, self.parameters_in(scale, "scale"), strict=True):
                leaf, is_wide = self.leaves[path], array.tensor.dtype == "float64"
                dense = leaf._dense(array, "float64" if is_wide else "float32")
                self.leaves[path] = leaf._with_scale(dense)

    def parameters_in(self, tree: Any, name: str) -> list[Array]:
        """The arrays of a parameter tree, in the order of `leaves`."""
        found = dict(_arrays_like(self.layout, tree, (), name))
        return [found[path] for path in self.leaves]


def _arrays_like(layout: Layout, value: Any, path: Path, root: str) -> Iterator[tuple[Path, Array]]:
    name, way_out = leaf_name(path, root), f"give {root} the nesting of grads"
    if layout.kind == "leaf":
        if value is None:
            raise ValueError(f"{name} is absent; {way_out}")
        if isinstance(value, Mapping | PerSampleGradients):
            raise TypeError(f"{name} is a {type(value).__name__}; pass one parameter-shaped array")
        array = floats(value, name)
        if array.tensor.shape != layout.shape:
            raise ValueError(
                f"{name} has shape {array.tensor.shape}; give it that of one sample's gradient, "
                f"{layout.shape}"
            )
        yield path, array
        return
    value = (_jax_node(value) or [value])[0]
    is_nested = isinstance(value, Mapping | list | tuple)
    given = (
        dict(enumerate(value) if isinstance(value, list | tuple) else value) if is_nested else {}
    )
    for key, child in layout.children:
        yield from _arrays_like(child, given.pop(key, None), (*path, key), root)
    further = [(*path, key) for key, each in given.items() if each is not None]
    if further or not (is_nested or value is None):
        extra = further[0] if further else path
        raise ValueError(f"{leaf_name(extra, root)} has no gradients in grads; {way_out}")
