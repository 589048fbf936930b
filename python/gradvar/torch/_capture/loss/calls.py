"""The calls of a model. A graph shows no data, so these say what its rows may be."""

import copy
import dataclasses
import functools
import inspect
import itertools
import math
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.nn.utils.rnn import PackedSequence

from gradvar.torch._capture.loss.documents import documents_of
from gradvar.torch._capture.loss.tokens import token_table, tokens_of
from gradvar.torch._capture.node import NoPerSampleGradient, as_refusal
from gradvar.torch._capture.sample_index import NO_SAMPLE, Ids, packed_rows
from gradvar.torch._compat import fsdp, nodes, tensors

_MOST_SAMPLES = 2**31 - 1
numbers = itertools.count()

DECLARED, DOCUMENTS = "what samples= says", "documents"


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
        for each in dataclasses.fields(value):
            yield from tensors_in(getattr(value, each.name, None))


def data_of(value: Any) -> Tensor:
    tensor: Tensor = value.data if isinstance(value, PackedSequence) else value
    return tensor


def _distinct(result: Any) -> list[Any]:
    return list({id(each): each for each in tensors_in(result)}.values())


def _packed_ids(packed: PackedSequence) -> Ids:
    ranks = packed_rows(tuple(packed.batch_sizes.tolist()))
    return ranks if packed.sorted_indices is None else packed.sorted_indices.cpu().numpy()[ranks]


class Rows(NamedTuple):
    """One way to cut a call's data into rows.

    Attributes:
        ids: the row of each index of some leading axes, where rows are no axis of their own.
        argument: which of the call's tensors has them, on `axis`.
    """

    word: str
    number: int
    ids: Ids | None = None
    argument: int | None = None
    axis: int = 0


def _declared(declare: Callable[..., Any], arguments: Any, keywords: Any) -> Rows:
    try:
        answer = declare(*arguments, **keywords)
    except Exception as error:
        raise NoPerSampleGradient(
            f"samples= raised {error!r}; it must take the model's own arguments"
        ) from error
    try:
        ids = np.asarray(answer.cpu() if isinstance(answer, Tensor) else answer)
    except (TypeError, ValueError, RuntimeError):
        ids = np.asarray(None)
    is_valid = ids.dtype.kind in "iu" and ids.min(initial=0) >= (NO_SAMPLE if ids.ndim else 0)
    if not is_valid or (not ids.ndim and ids > _MOST_SAMPLES):
        raise NoPerSampleGradient(
            f"samples= returned {answer!r}; it must return the number of samples, or an integer "
            "tensor of sample indices, in which -1 stands for padding"
        )
    if not ids.ndim:
        return Rows(DECLARED, int(ids))
    present = np.unique(ids[ids >= 0])
    return Rows(DECLARED, len(present), np.where(ids < 0, NO_SAMPLE, present.searchsorted(ids)))


class Call:
    """The graph keeps it alive, so it holds nothing that could hold the graph.

    Attributes:
        candidates: what its rows may be, the likeliest first. Empty if `refusal` says why.
        tensors: its arguments that are tensors, until a backward pass is done with them.
        is_index_list: whether the first of those is a flat list of indices, which is no batch.
        tokens: their number, if it is on token ids.
        is_hint: whether it only stands in for a call that the graph does not show.
    """

    def __init__(self, model: nn.Module | None, arguments: Any, keywords: Any) -> None:
        self.number, self.is_paused = next(numbers), False
        self.candidates: list[Rows] = []
        self.refusal: NoPerSampleGradient | None = None
        self.model = model if model is None else weakref.ref(model)
        self.tensors: list[Tensor] = []
        self._held: dict[int, Tensor] = {}
        self._given = None if model is None else tensors.tree_map(self.hold, (arguments, keywords))
        self.is_index_list, self.is_hint = False, model is None
        self.tokens: Tensor | int | None = None

    @property
    def size(self) -> int | None:
        """The likeliest number of rows."""
        return self.candidates[0].number if self.candidates else None

    def hold(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self._held.setdefault(id(value), value.detach() if value.grad_fn else value)
        if isinstance(value, int | float | str | None) or not type(value).__weakrefoffset__:
            return value
        return weakref.ref(value)  # a cache, say

    def release(self) -> None:
        self.tensors, self._held, self._given = [], {}, None

    def changes(self, rows: Rows, row: int) -> dict[int, Tensor]:
        """How the outputs change when one row does, from two forward passes of a twin."""
        model = self.model() if self.model else None
        # A sharded twin would wait for the other ranks.
        if model is None or not self._given or rows.argument is None or any(fsdp.managed_in(model)):
            return {}
        batch = self.tensors[rows.argument]
        altered = batch.detach().clone()
        own: Any = (slice(None),) * rows.axis + (row,)
        if rows.word == "sequences" and rows.ids is not None:
            own = (torch.from_numpy(rows.ids == row),)
        if altered.is_floating_point():
            altered[own] = 0.75 * altered[own] + 0.125
        else:
            altered[own] = torch.where(altered[own] == altered.max(), altered.min(), altered.max())
        given = tensors.tree_map(lambda x: x() if isinstance(x, weakref.ref) else x, self._given)
        results = []
        for version in (batch.detach().clone(), altered):
            with torch.no_grad(), nodes.forked_random_streams(altered.device):
                try:
                    # Copies, because a pass may change its arguments, such as a cache.
                    copies = {id(each): each.clone() for each in self._held.values()}
                    arguments, keywords = copy.deepcopy(given, copies | {id(batch): version})
                    result = tensors.twin(model).forward(*arguments, **keywords)
                except Exception:
                    return {}
            results.append([data_of(each) for each in _distinct(result)])
        pairs = enumerate(zip(*results, strict=False))
        return {
            place: (a - b).abs()
            for place, (a, b) in pairs
            if a.shape == b.shape and a.is_floating_point()
        }


class Result(NamedTuple):
    """One of a call's outputs, in the metadata of the node that made it.

    `rows` has the sequence of each entry of its first axis, if it is packed.
    """

    call: Call
    output: int
    place: int
    rows: Ids | None


@functools.lru_cache(256)
def _parameter_names(forward: Any) -> list[str]:
    return list(inspect.signature(forward).parameters)[1:] if inspect.isfunction(forward) else []


def _by_name(model: nn.Module | None, arguments: Any, keywords: Any) -> dict[str, Any]:
    """A first argument that is a mapping, as a trainer's batch is, gives its entries too."""
    names = [] if model is None else _parameter_names(type(model).forward)
    entries = arguments[0] if arguments and isinstance(arguments[0], Mapping) else {}
    return {**dict(zip(names, arguments, strict=False)), **keywords, **entries}


class Calls:
    """Those of one monitor.

    Attributes:
        key: under which nodes have its `Result`s.
        batch: stands in where a graph shows no call: a trainer's batch, or else the latest call.
        found: the rows that the latest pass has settled on.
    """

    def __init__(
        self, model: nn.Module, batch_axis: int | None, declare: Callable[..., Any] | None
    ) -> None:
        self._table = token_table(model)
        self.key, self.batch_axis, self.declare = object(), batch_axis, declare
        self.batch: Call | None = None
        self.found: Rows | None = None
        self._has_batch = False

    def set_batch(self, batch: Any) -> None:
        self._has_batch = batch is not None
        self.batch = self._call(None, (batch,), {}, []) if self._has_batch else None

    def note(
        self, model: nn.Module, arguments: Any, keywords: Any, result: Any, is_paused: bool
    ) -> None:
        outputs = _distinct(result)
        if self._has_batch and arguments[:1] and not any(data_of(each).ndim for each in outputs):
            return  # a wrapper has run the trainer's whole step as one call
        call = self._call(model, arguments, keywords, [data_of(each) for each in outputs])
        call.is_paused = is_paused
        for place, output in enumerate(outputs):
            if (tensor := data_of(output)).grad_fn:
                rows = _packed_ids(output) if isinstance(output, PackedSequence) else None
                results = nodes.metadata(tensor).setdefault(self.key, [])
                results.append(Result(call, tensor.output_nr, place, rows))
        if not self._has_batch and not is_paused:
            self.batch = copy.copy(call)
            self.batch.release()
            self.batch.is_hint = True

    def _call(self, model: Any, arguments: Any, keywords: Any, outputs: list[Tensor]) -> Call:
        call, axis = Call(model, arguments, keywords), self.batch_axis or 0
        try:
            both = [arguments, keywords]
            given = [*tensors_in(both, fields=False)] or [*tensors_in(both)]
            given = [t for t in given if isinstance(t, PackedSequence) or t.ndim > axis]
            call.tensors = [call.hold(data_of(each)) for each in given]
            found, named = self._axes(given, outputs), _by_name(model, arguments, keywords)
            if self.declare is not None:
                rows = _declared(self.declare, arguments, keywords)
                is_first = found and found[0].number == rows.number and found[0].ids is None
                found = [rows._replace(argument=0, axis=axis) if is_first else rows]
            elif found:
                first = call.tensors[0]
                if (ids := documents_of(named, first)) is not None:
                    found.insert(0, Rows(DOCUMENTS, int(ids.max()) + 1, ids))
                call.is_index_list = first.ndim == 1 and not first.is_floating_point()
            else:
                raise NoPerSampleGradient(
                    "no argument of the model is a tensor with an axis batch_axis, so the number "
                    "of samples is unknown; say it with samples="
                )
            call.candidates = found
            if given:
                call.tokens = tokens_of(named, data_of(given[0]), found[0].ids, self._table)
        except Exception as error:
            call.refusal = as_refusal(error)
        return call

    def _axes(self, given: list[Any], outputs: list[Tensor]) -> list[Rows]:
        """The first tensor's first axis, and unless that was asked for, the other likely ones."""
        if not given:
            return []
        if isinstance(first := given[0], PackedSequence):
            count, ids = int(first.batch_sizes[0]), _packed_ids(first)
            return [Rows("sequences", count, ids if len(ids) > count else None, 0)]
        if self.batch_axis is not None:
            return [Rows("rows", first.shape[self.batch_axis], None, 0, self.batch_axis)]
        found = {first.shape[0]: Rows("rows", first.shape[0], None, 0)}
        # Any tensor would fit a batch of one, so that goes by where the rows were before.
        if (known := self.found) and known.argument is not None and known.argument < len(given):
            sizes = data_of(given[known.argument]).shape[known.axis :]
            if (known.argument or known.axis) and sizes[:1] == (1,):
                return [known._replace(number=1, ids=None)]
        tokens = {math.prod(first.shape[:end]) for end in range(2, first.ndim + 1)}
        for axis, (place, each) in itertools.product((0, 1), enumerate(map(data_of, given))):
            size = each.shape[axis] if each.ndim > axis else 0
            if size > 1 and size not in tokens:
                found.setdefault(size, Rows("rows", size, None, place, axis))
        rows, leading = list(found.values()), {each.shape[:1] for each in outputs}
        if rows[0].number == 1 and (1,) not in leading:  # which any output would fit
            rows.sort(key=lambda each: each.axis > 0 or (each.number,) not in leading)
        return rows
