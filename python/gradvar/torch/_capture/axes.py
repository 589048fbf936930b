"""Which axis of an output counts the samples. Equal sizes prove nothing, so this finds out."""

import copy
import enum
import functools
import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from gradvar.torch._capture import compiled, graph, moves
from gradvar.torch._capture.nodes import (
    Edge,
    Unsupported,
    forked_random_streams,
    operation,
    output_shape,
)
from gradvar.torch._capture.owners import Ids, Owners

# The name under which each kind of layer saves its input.
_LAYERS = {"Mm": "self", "Addmm": "mat1", "Convolution": "input", "Embedding": "indices"}


class Call(NamedTuple):
    """A call of the model. `batch` is the argument that holds the samples, if one does: on
    batch_axis, or else in the rows that `row_ids` deals out."""

    model: torch.nn.Module
    arguments: Any
    keywords: Any
    batch: Tensor | None
    row_ids: Ids | None
    samples: int
    outputs_of: Callable[[Any], list[Tensor]]


class _Verdict(enum.IntEnum):
    """What the graph says of an axis."""

    EXCLUDED = 0  # it is a layer's features
    DOUBTED = 1  # its indices reach no layer and no data, or lead to other samples
    HIDDEN = 2  # it leads into a compiled graph
    POSSIBLE = 3
    PROVED = 4  # it leads to the batch's samples


class SampleAxes:
    def __init__(self, batch_axis: int) -> None:
        self._batch_axis = batch_axis
        self._known: dict[tuple[int, int], int] = {}  # by an output's place and rank
        self._tried: dict[tuple[int, int], list[int]] = {}  # the same, for compiled outputs

    def find(self, call: Call, outputs: Mapping[int, Tensor], has_others: bool) -> dict[int, int]:
        """By the place of each output. One that only happens to have the right size is left out."""
        found, changes = {}, functools.cache(functools.partial(self._changes, call))
        for place, output in outputs.items():
            key = (place, output.ndim)
            axes = [axis for axis, size in enumerate(output.shape) if size == call.samples]
            if call.samples == 1:
                found[place] = axes[0]
                continue
            is_known, is_alone = self._known.get(key) in axes, len(outputs) == 1 and not has_others
            axes = [self._known[key]] if is_known else axes
            if not is_alone or not (is_known or axes in ([0], [self._batch_axis])):
                axes = self._narrowed(call, place, output, axes, is_alone, changes)
            if len(axes) > 1:
                raise Unsupported(
                    f"axes {axes} of the model's output of shape {tuple(output.shape)} could each "
                    "count the samples; give samples= a function that returns the sample indices "
                    "of the output's leading axes"
                )
            if axes:
                found[place] = self._known[key] = axes[0]
        return found

    def _narrowed(
        self,
        call: Call,
        place: int,
        output: Tensor,
        axes: list[int],
        is_alone: bool,
        changes: Callable[[int], dict[int, Tensor]],
    ) -> list[int]:
        """Those of the axes that may count the samples: by the graph, and then by experiment."""
        verdicts = {axis: self._verdict(call, output, axis, len(axes) > 1) for axis in axes}
        best = max(verdicts.values())
        likeliest = [axis for axis in axes if verdicts[axis] == best]
        if best == _Verdict.PROVED:
            return likeliest
        if best == _Verdict.EXCLUDED or (best == _Verdict.DOUBTED and not is_alone):
            return []
        axes = [axis for axis in axes if verdicts[axis] > _Verdict.EXCLUDED]
        if len(axes) == 1 and best == _Verdict.POSSIBLE:
            return axes
        is_hidden, key = best == _Verdict.HIDDEN, (place, output.ndim)
        if is_hidden and key in self._tried:
            return [axis for axis in axes if axis in self._tried[key]]
        # Where no twin can run, the leading axis of a compiled matrix is taken as a layer's rows.
        is_rows = is_hidden and axes == [0] and output.ndim > 1 and not changes(0)
        found = axes if len(axes) > 1 or is_rows else []
        for sample in (0, call.samples - 1):  # the first may be all padding, say
            change = changes(sample).get(place)
            confined = [axis for axis in axes if _is_confined(change, axis, sample)]
            if not is_alone and change is not None and not change.any():
                # A shared tensor, which must be broadcast along the samples.
                found = [axis for axis in likeliest if not (is_hidden and output.stride(axis))]
                break
            if len(confined) == 1:
                found = confined
                break
        if is_hidden and len(found) <= 1:
            self._tried[key] = found
        return found

    def _verdict(self, call: Call, output: Tensor, axis: int, is_thorough: bool) -> _Verdict:
        claim = {
            (output.grad_fn, output.output_nr): Owners.counting(call.samples, axis, output.ndim)
        }
        verdict = _Verdict.DOUBTED
        for node, _, owners in graph.foresee(claim, lambda node: bool(node.next_functions)):
            name = operation(node)
            if name == compiled.OPERATION:
                verdict = max(verdict, _Verdict.HIDDEN)
            elif name not in _LAYERS:
                if name == "Expand":  # of a shared tensor, if along this axis
                    is_spread = owners.unbroadcast(output_shape(*node.next_functions[0])) is None
                else:
                    is_spread = moves.move_for(name) is None or graph.grows(node)
                if is_spread:
                    verdict = _Verdict.POSSIBLE
            if name not in _LAYERS:
                continue
            features = owners.ids.ndim - 1 if name == "Embedding" else 1
            has_weight = name not in ("Mm", "Addmm") or _is_weight(node.next_functions[-1][0])
            if has_weight and owners.collapsed([features]) is None:
                return _Verdict.EXCLUDED
            verdict = _Verdict.POSSIBLE
            if not is_thorough:
                break
            if (
                call.batch is not None
                and call.row_ids is None
                and (agrees := self._agrees(call.batch, node, name, owners)) is not None
            ):
                # The one path that was taken may carry only zeros, as under torch.where.
                return _Verdict.PROVED if agrees else _Verdict.DOUBTED
        return verdict

    def _agrees(self, batch: Tensor, node: Any, name: str, owners: Owners) -> bool | None:
        """If the layer's input is a view of the batch, addresses tell which sample each row is."""
        try:
            inputs = Edge(node, 0, 0, (), ()).saved(_LAYERS[name])
        except Unsupported:
            return None
        is_plain = inputs is not None and inputs.layout == batch.layout == torch.strided
        if (
            not is_plain
            or inputs.untyped_storage().data_ptr() != batch.untyped_storage().data_ptr()
        ):
            return None
        if name == "Convolution" and owners.axes != (0,):
            return False
        step = batch.stride(self._batch_axis)
        extent = sum(
            (n - 1) * s for n, s in zip(batch.shape, batch.stride(), strict=True) if s < step
        )
        if extent >= step or not set(owners.axes) <= set(
            range(inputs.ndim if name == "Embedding" else 1)
        ):
            return None
        places = np.indices(owners.ids.shape, sparse=True)
        offsets = sum(places[axis] * inputs.stride(axis) for axis in owners.axes)
        offsets = offsets + inputs.storage_offset() - batch.storage_offset()
        for larger in sorted((s for s in batch.stride() if s > step), reverse=True):
            offsets = offsets % larger
        return bool(((offsets // step == owners.ids) | (owners.ids < 0)).all())

    def _changes(self, call: Call, sample: int) -> dict[int, Tensor]:
        """How the outputs change when one sample does, from two more forward passes."""
        # A sharded twin would wait for the other ranks.
        if call.batch is None or any(hasattr(m, "_get_fsdp_state") for m in call.model.modules()):
            return {}
        altered = call.batch.detach().clone()
        own: Any = (slice(None),) * self._batch_axis + (sample,)
        if call.row_ids is not None:
            own = torch.from_numpy(call.row_ids == sample)
        if altered.is_floating_point():
            altered[own] = 0.75 * altered[own] + 0.125
        else:
            altered[own] = torch.where(altered[own] == altered.max(), altered.min(), altered.max())
        results = []
        for batch in (call.batch.detach().clone(), altered):
            with torch.no_grad(), forked_random_streams(altered.device):
                try:
                    # Copies, because a pass may change its arguments, such as a cache.
                    given = call.arguments, call.keywords
                    tensors = (each for each in tree_leaves(given) if isinstance(each, Tensor))
                    copies = {id(tensor): tensor.clone() for tensor in tensors}
                    arguments, keywords = copy.deepcopy(given, copies | {id(call.batch): batch})
                    result = _twin(call.model).forward(*arguments, **keywords)
                except Exception:
                    return {}
            results.append(call.outputs_of(result))
        pairs = enumerate(zip(*results, strict=False))
        return {
            place: (a - b).abs()
            for place, (a, b) in pairs
            if a.shape == b.shape and a.is_floating_point()
        }


def _is_weight(node: Any) -> bool:
    while node is not None and operation(node) in ("T", "ToCopy"):
        node = node.next_functions[0][0]
    return node is None or not node.next_functions


def _is_confined(change: Tensor | None, axis: int, index: int) -> bool:
    """To that index of the axis, apart from rounding."""
    if change is None:
        return False
    sizes = change.nan_to_num().movedim(axis, 0).reshape(change.shape[axis], -1).amax(1)
    return int((sizes >= 1e-2 * sizes[index]).sum()) == 1


def _twin(module: torch.nn.Module) -> torch.nn.Module:
    """It has buffers and attributes of its own. It shares the parameters, except for those that
    start at zero, which could hide every change. It is not compiled."""
    if (inner := module._modules.get("_orig_mod")) is not None:
        module = inner
    twin = object.__new__(type(module))
    state = {
        k: copy.copy(v) if isinstance(v, dict | list | set) else v for k, v in vars(module).items()
    }
    vars(twin).update(state, _compiled_call_impl=None)
    if isinstance(own := state.get("forward"), types.MethodType) and own.__self__ is module:
        vars(twin)["forward"] = types.MethodType(own.__func__, twin)
    for name, parameter in module._parameters.items():
        if parameter is not None and parameter.is_floating_point() and not parameter.any():
            twin._parameters[name] = torch.nn.Parameter(0.02 * torch.randn_like(parameter))
    if isinstance(twin, torch.nn.modules.batchnorm._BatchNorm):
        twin.training = False  # or a change in one sample would reach all
    twin._buffers = {k: None if v is None else v.clone() for k, v in module._buffers.items()}
    twin._modules = {k: None if v is None else _twin(v) for k, v in module._modules.items()}
    return twin
