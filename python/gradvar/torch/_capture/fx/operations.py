"""Each operation of a backward graph, read as the backward of one that the registry knows.

A `sum` is the backward of an expansion, an `index_put` that of a lookup, and so on. So moves, rules
and pushes serve compiled graphs as they are. What is not in here is probed, or run per sample.
"""

import operator
from collections.abc import Callable, Container, Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from gradvar.torch._capture import ops
from gradvar.torch._capture.node import Edge
from gradvar.torch._capture.parts import Factors, Part
from gradvar.torch._compat import aot

POINTWISE = "Where"  # stands for all those that have no push of their own


def _masked(edge: Edge, part: Part) -> Part | None:
    """A graph's `where` broadcasts over the samples, and so need not run once for each."""
    is_alike = edge.input_shape == edge.output_shape
    result = edge.node.rerun([part.stack()])[0] if is_alike else None
    return None if result is None else Factors.of_stack(result)


ops.register("Masked", **vars(ops.operation(POINTWISE)) | {"push": _masked})

_aten = torch.ops.aten
_RESHAPES = ("reshape", "squeeze", "unsqueeze")
_COPIES = ("clone", "alias", "detach", "_to_copy", "convert_element_type")
_PUTS = ("index_put", "_unsafe_index_put")
_WRITES = (*_PUTS, "index_add", "scatter", "scatter_add", "slice_scatter", "select_scatter")
_FACTORS = ("mul", "div", "mm", "bmm")
_SAVED_AS = {"train": "training", "save_mean": "result1", "save_invstd": "result2"}
_SAVED_AS |= {"mean": "result1", "rstd": "result2", "maximum_indices": "result3"}
_SAVED_AS |= {"saved_v": "v", "saved_g": "g", "saved_norms": "result1"}


class Step(NamedTuple):
    """The way of one gradient through an operation, as if all its other gradients were zero.

    Attributes:
        call: the operation. `occurrence` is the place of `source` among its gradients, and `path`
            leads to the result among its outputs.
        saved: what the eager node would have saved: arguments of `call`, or functions of `Values`.
    """

    source: Node
    call: Node
    occurrence: int
    path: tuple[int, ...]
    operation: str
    slot: int
    saved: dict[str, Any]


Reading = tuple[str, int, dict[str, Any]]  # a step's last three


def name_of(node: Any) -> str:
    """Such as "add", for aten.add.Tensor. Empty for all that is not one of PyTorch's own."""
    target = getattr(node, "target", None)
    is_own = getattr(target, "namespace", "") in ("aten", "prims")
    return str(target.overloadpacket.__name__) if is_own and target else ""


def uses_values(node: Node) -> bool:
    """Of its arguments, and not only their shapes."""
    name = name_of(node)
    return not name.startswith(("new_", "sym_")) and not name.endswith("_like")


def _named(call: Node) -> dict[str, Any]:
    declared = aot.schema_of(call.target).arguments
    given = dict(zip((each.name for each in declared), call.args, strict=False)) | call.kwargs
    return {each.name: given.get(each.name, each.default_value) for each in declared}


def operands(arguments: Any) -> list[Node]:
    found: list[Node] = []
    map_arg(arguments, lambda node: found.append(node))
    return found


def _is_transpose(node: Any) -> bool:
    return name_of(node) == "t" or (name_of(node) == "permute" and list(node.args[1]) == [1, 0])


def restated(node: Node, gradients: Container[Node]) -> Node:
    """The same value, from new nodes of the kinds that `steps_of` knows, where it needs them."""
    name = name_of(node)
    given = _named(node) if name else {}

    def call(target: Any, *arguments: Any) -> Node:
        with node.graph.inserting_before(node):
            return node.graph.call_function(target, arguments)

    if name == "sum" and given.get("dim") and not given["keepdim"]:
        kept = call(_aten.sum.dim_IntList, given["self"], given["dim"], True)
        return call(_aten.squeeze.dims, kept, given["dim"])
    if name == "mm" and given["self"] in gradients and _is_transpose(given["self"]):
        inputs = call(_aten.permute.default, given["mat2"], [1, 0])  # the order of a dense layer
        product = call(_aten.mm.default, inputs, given["self"].args[0])
        return call(_aten.permute.default, product, [1, 0])
    if name == "_unsafe_masked_index_put_accumulate":
        values = call(_aten.mul.Tensor, given["values"], given["mask"])
        sizes = [call(_aten.sym_size.int, given["self"], a) for a in range(len(given["indices"]))]
        indices = [
            index and call(_aten.remainder.Scalar, index, size)  # masked ones may lie outside
            for index, size in zip(given["indices"], sizes, strict=True)
        ]
        return call(_aten.index_put.default, given["self"], indices, values, True)
    return node


def _transposed(matrix: Node) -> Callable[[Any], Any]:
    return lambda values: values[matrix].mT


def _window_of(pieces: list[Node], place: int, axis: int) -> dict[str, Any]:
    def end(count: int) -> Callable[[Any], int]:
        return lambda values: sum(s[axis] for s in map(values.shape, pieces[:count]) if 0 not in s)

    return {"dim": axis, "start": end(place), "end": end(place + 1), "step": 1}


def _place(given: dict[str, Any]) -> Callable[[Any], slice]:
    def place(values: Any) -> slice:
        ends = slice(values.resolved(given["start"]), values.resolved(given["end"]))
        return slice(*ends.indices(values.shape(given["self"])[given["dim"]])[:2])

    return place


def _is_whole(given: dict[str, Any]) -> bool:
    """Whether the values of an index_put have all the axes of what they are written to."""
    indices = [index.meta["val"] for index in given["indices"] if index is not None]
    masks = [index.ndim for index in indices if index.element_size() == 1]
    made = max(1 if index.element_size() == 1 else index.ndim for index in indices)
    rank = given["self"].meta["val"].ndim - len(indices) + len(masks) - sum(masks) + made
    return bool(given["values"].meta["val"].ndim == rank)


def _arithmetic(name: str, given: dict[str, Any], role: str, is_alone: bool) -> Reading | None:
    other = given.get("other" if role == "self" else "self")
    if name in ("add", "sub"):
        return name.title(), int(role == "other"), {"alpha": given.get("alpha", 1)}
    if name == "neg":
        return "Mul", 0, {"other": -1}
    if is_alone and (name == "mul" or (name == "div" and role == "self" and len(given) == 2)):
        return name.title(), 0, {"other": other}
    if is_alone and name in ("mm", "bmm"):
        side = int(role == "mat2")
        saved, matrix = ("self", other) if side else ("mat2", given["mat2"])
        return name.title(), side, {saved: _transposed(matrix)}  # type: ignore[arg-type]
    return None


def _rearranging(name: str, given: dict[str, Any], role: str, place: int) -> Reading | None:
    def only(*names: str) -> dict[str, Any]:
        return {each: given[each] for each in names}

    if name in _WRITES and role == "self":
        is_added = name.endswith("_add") or given.get("accumulate")
        return "Add" if is_added else POINTWISE, 0, {}
    match name:
        case "t":
            return "T", 0, {}
        case "transpose":
            return "Transpose", 0, only("dim0", "dim1")
        case "permute":
            order = [axis % len(given["dims"]) for axis in given["dims"]]
            return "Permute", 0, {"dims": sorted(range(len(order)), key=order.__getitem__)}
        case "sum" if given.get("keepdim") or not given.get("dim"):
            return "Expand", 0, {}
        case "cumsum":
            return "Cumsum", 0, only("dim")
        case "flip" | "rev":
            return "Flip", 0, only("dims")
        case "cat":
            return "Slice", 0, _window_of(given["tensors"], place, given["dim"])
        case "stack":
            return "Select", 0, {"dim": given["dim"], "index": place}
        case "slice" if given["step"] == 1:
            return "JoinedAt", 0, {"dim": given["dim"], "place": _place(given)}
        case "select" if isinstance(given["index"], int) and given["index"] >= 0:
            return "JoinedAt", 0, {"dim": given["dim"], "place": given["index"]}
        case "slice_scatter":
            return "Slice", 0, only("dim", "start", "end", "step")
        case "select_scatter":
            return "Select", 0, only("dim", "index")
        case "constant_pad_nd" if not given["value"]:
            return "ConstantPadNd", 0, {"pad": lambda v: [-n for n in v.resolved(given["pad"])]}
        case "index_put" | "_unsafe_index_put" if given["accumulate"] and _is_whole(given):
            return "Index", 0, only("indices")
        case "index" | "_unsafe_index":
            return "IndexPut", 1, only("indices")
        case "index_add" if given["alpha"] == 1:
            return "IndexSelect", 0, only("dim", "index")
        case "index_select":
            return "IndexAdd", 1, only("dim", "index")
        case "scatter" | "scatter_add" if "reduce" not in given:
            return "Gather", 0, only("dim", "index")
        case "gather":
            return "Scatter", 1, only("dim", "index")
    return None


def _by_name(name: str, given: dict[str, Any], slot: int) -> Reading | None:
    """Such as convolution_backward, whose arguments are named as the eager node's are."""
    operation = name.partition("_backward")[0].removesuffix("_dense").title().replace("_", "")
    if ops.operation(operation) is ops.UNKNOWN:
        return None
    names = _SAVED_AS if "mean" in given else _SAVED_AS | {"rstd": "result1"}
    return operation, slot, {names.get(key, key): value for key, value in [*given.items()][1:]}


def _read(call: Node, role: str, place: int, is_alone: bool, slot: int) -> Reading | None:
    name, given = name_of(call), _named(call)
    if name in _RESHAPES or name in _COPIES:
        return "View" if name in _RESHAPES else "Clone", 0, {}
    if found := _arithmetic(name, given, role, is_alone) or _rearranging(name, given, role, place):
        return found
    if name == "expand" and not given["self"].meta["val"].ndim:
        return "Sum", 0, {}
    if name == "where":
        return "Masked", 0, {}
    if name in ("expand", "copy", "fma") or torch.Tag.pointwise in call.target.tags:  # type: ignore[union-attr]
        return POINTWISE, 0, {}
    is_layer = "_backward" in name and is_alone and role == next(iter(given))
    return _by_name(name, given, slot) if is_layer else None


def steps_of(node: Node, gradients: Container[Node]) -> Iterator[Step]:
    """For a tensor that depends on some of the `gradients`."""
    call, path = node, tuple[int, ...]()
    while call.target is operator.getitem:
        call, path = call.args[0], (call.args[1], *path)  # type: ignore[assignment,arg-type]
    given = _named(call) if name_of(call) else {"": (call.args, call.kwargs)}
    roles = [
        (role, place, operand)
        for role, value in given.items()
        for place, operand in enumerate(operands(value))
        if operand in gradients
    ]
    for occurrence, (role, place, source) in enumerate(roles):
        known = name_of(call) and _read(call, role, place, len(roles) == 1, sum(path))
        settings = {
            "settings": map_arg(list(given.values()), lambda n: None if n in gradients else n)
        }
        reading = known or (f"{call.target}{list(path or '') or ''}", 0, settings)
        yield _with_factor(Step(source, call, occurrence, path, *reading), gradients)


def _with_factor(step: Step, gradients: Container[Node]) -> Step:
    """A sum of products keeps its two factors, which then need not be multiplied in memory."""
    if step.operation != "Expand" or name_of(step.source) != "mul":
        return step
    for source, factor in (step.source.args, step.source.args[::-1]):
        if isinstance(source, Node) and isinstance(factor, Node) and factor not in gradients:
            sides = source.meta["val"], factor.meta["val"], step.source.meta["val"]
            is_float = isinstance(sides[1], torch.Tensor) and sides[1].is_floating_point()
            if is_float and sides[1].ndim and str(sides[0].shape) == str(sides[2].shape):
                return step._replace(
                    source=source, call=step.source, operation="Mul", saved={"other": factor}
                )
    return step


def _is_zero(value: Any) -> bool:
    name = name_of(value)
    if name in ("full", "scalar_tensor"):
        return _is_zero(value.args[-1])
    return "zeros" in name or (isinstance(value, int | float) and value == 0)


def adds_a_constant(call: Node, gradients: Container[Node]) -> bool:
    """Then the result may be more than the sum of its steps."""
    name = name_of(call)
    if name in _FACTORS or "_backward" in name:
        return False
    if name in ("add", "sub"):
        addends = list(call.args[:2])
    else:
        values = ((node, node.meta.get("val")) for node in call.all_input_nodes)
        addends = [n for n, v in values if isinstance(v, torch.Tensor) and v.is_floating_point()]
    return any(each not in gradients and not _is_zero(each) for each in addends)
