"""What the samples of one call of a model are, and which entries of its outputs belong to each."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.nn.utils.rnn import PackedSequence

from gradvar.torch._capture.axes import Call, SampleAxes
from gradvar.torch._capture.nodes import Unsupported, operation, output_shape
from gradvar.torch._capture.owners import NOBODY, Ids, Owners
from gradvar.torch._capture.sequences import packed_rows
from gradvar.torch._capture.trace import Anchor

_MOST_SAMPLES = 2**31 - 1


def tensors_in(value: Any, fields: bool = True) -> Iterator[Any]:
    """The tensors and packed sequences in nested containers, and with `fields` in objects."""
    if isinstance(value, Tensor | PackedSequence):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item, fields)
    elif fields and isinstance(value, Distribution):
        yield from tensors_in(vars(value))
    elif fields and dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from tensors_in(
            [getattr(value, each.name, None) for each in dataclasses.fields(value)]
        )


def data_of(value: Any) -> Tensor:
    tensor: Tensor = value.data if isinstance(value, PackedSequence) else value
    return tensor


def _packed_ids(packed: PackedSequence) -> Ids:
    ranks = packed_rows(tuple(packed.batch_sizes.tolist()))
    return ranks if packed.sorted_indices is None else packed.sorted_indices.cpu().numpy()[ranks]


def _declared(answer: Any) -> tuple[int, Ids | None]:
    try:
        ids = np.asarray(answer.cpu() if isinstance(answer, Tensor) else answer)
    except (TypeError, ValueError, RuntimeError):
        ids = np.asarray(None)
    if ids.dtype.kind not in "iu" or ids.min(initial=0) < (NOBODY if ids.ndim else 0):
        raise Unsupported(
            f"samples= returned {answer!r}; it must return the number of samples, or an integer "
            "tensor of sample indices, in which -1 stands for padding"
        )
    count = int(ids.astype(np.int64).max(initial=NOBODY)) + 1 if ids.ndim else int(ids)
    if count > _MOST_SAMPLES:
        raise Unsupported(f"samples= counts {count} samples; number them from 0 in each batch")
    return count, ids.astype(np.int64) if ids.ndim else None


def _bags(
    first: Tensor, outputs: Sequence[Tensor], seen: Sequence[tuple[Tensor, int]]
) -> int | None:
    """The number of bags, if the first tensor is an EmbeddingBag's flat indices or offsets.

    `seen` is from modules, which may be frozen. The function shows only in the graph.
    """
    if first.ndim != 1 or first.is_floating_point():
        return None
    pending: list[Any] = [output.grad_fn for output in outputs]
    visited, seen = set(pending), list(seen)
    for node in pending:
        if node is None:
            continue
        if operation(node) == "EmbeddingBag":
            bags = output_shape(node, 0)[0]
            seen += [(getattr(node, f"_saved_{name}"), bags) for name in ("indices", "offsets")]
        pending += [above for above, _ in node.next_functions if above not in visited]
        visited.update(above for above, _ in node.next_functions)
    same = (
        bags for given, bags in seen if given.shape == first.shape and given.to(first).equal(first)
    )
    return next(same, None)


class Samples:
    """For the calls of one model. `declare` is the Monitor's argument `samples`."""

    def __init__(self, batch_axis: int, declare: Callable[..., Any] | None) -> None:
        self._batch_axis, self._declare = batch_axis, declare
        self._axes = SampleAxes(batch_axis)
        self._bags: list[tuple[Tensor, int]] = []

    def note_bags(self, arguments: Any, keywords: Any, result: Any) -> None:
        """After a call of an EmbeddingBag module."""
        if torch.is_grad_enabled():
            given, bags = tensors_in([arguments, keywords]), len(next(tensors_in(result)))
            self._bags += [(each, bags) for each in given if not each.is_floating_point()]

    def forget(self) -> None:
        self._bags = []

    def _first(self, arguments: Any, keywords: Any) -> Any:
        given = [*tensors_in([arguments, keywords], False)] or tensors_in([arguments, keywords])
        return next(
            (t for t in given if isinstance(t, PackedSequence) or t.ndim > self._batch_axis), None
        )

    def count(self, arguments: Any, keywords: Any, result: Any) -> int:
        first = self._first(arguments, keywords)
        return self._count(first, _outputs_of(result), arguments, keywords)[0]

    def find(
        self, model: torch.nn.Module, arguments: Any, keywords: Any, result: Any
    ) -> tuple[int, list[Anchor]]:
        """The number of samples, and the outputs in which they can be told apart."""
        outputs = _distinct(result)
        first = self._first(arguments, keywords)
        count, ids = self._count(first, [data_of(each) for each in outputs], arguments, keywords)
        anchors, by_axis = [], {}
        for place, output in enumerate(outputs):
            tensor = data_of(output)
            if tensor.grad_fn is None or not tensor.numel():
                continue
            if isinstance(output, PackedSequence):
                if output.batch_sizes[0] == count:
                    anchors.append(
                        Anchor(tensor, Owners.along(_packed_ids(output), 0, tensor.ndim))
                    )
            elif ids is not None and tensor.shape[: ids.ndim] == ids.shape:
                anchors.append(Anchor(tensor, Owners.along(ids, 0, tensor.ndim)))
            elif count == 1 and (not tensor.ndim or operation(tensor.grad_fn) == "Squeeze"):
                anchors.append(Anchor(tensor, Owners.along(0, 0, tensor.ndim)))
            elif count in tensor.shape and (ids is None or self._declare is None or not anchors):
                by_axis[place] = tensor
        call = Call(model, arguments, keywords, None, None, count, _outputs_of)
        if isinstance(first, PackedSequence):
            call = call._replace(batch=first.data, row_ids=_packed_ids(first))
        elif first is not None and first.shape[self._batch_axis] == count:
            call = call._replace(batch=first)
        for place, axis in self._axes.find(call, by_axis, bool(anchors)).items():
            tensor = by_axis[place]
            anchors.append(Anchor(tensor, Owners.counting(count, axis, tensor.ndim)))
        if count and not anchors:
            shapes = [tuple(data_of(each).shape) for each in outputs]
            wanted = f"{count} samples" if ids is None else f"sample indices of shape {ids.shape}"
            raise Unsupported(
                f"the model must return a tensor with one output entry per sample, but for "
                f"{wanted} it returned the shapes {shapes}; return the logits too, or say what "
                "the samples are with samples="
            )
        return count, anchors

    def _count(
        self, first: Any, outputs: list[Tensor], arguments: Any, keywords: Any
    ) -> tuple[int, Ids | None]:
        if self._declare is not None:
            try:
                answer = self._declare(*arguments, **keywords)
            except Exception as error:
                raise Unsupported(
                    f"samples= raised {error!r}; it must take the model's own arguments"
                ) from error
            return _declared(answer)
        if isinstance(first, PackedSequence):
            count, ids = int(first.batch_sizes[0]), _packed_ids(first)
            return count, ids if len(ids) > count else None
        if first is None:
            raise Unsupported(
                "no argument of the model is a tensor with an axis batch_axis, so the number of "
                "samples is unknown; say it with samples="
            )
        bags = _bags(first, outputs, self._bags)
        return first.shape[self._batch_axis] if bags is None else bags, None


def _distinct(result: Any) -> list[Any]:
    return list({id(each): each for each in tensors_in(result)}.values())


def _outputs_of(result: Any) -> list[Tensor]:
    return [data_of(each) for each in _distinct(result)]
