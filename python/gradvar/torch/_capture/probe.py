"""Experiments on one node, for the operations whose sample index no rule can tell.

A node's backward is linear. If each sample's share of an output's gradient is multiplied by its
own mark, an entry that belongs to one sample leaves multiplied by that mark, a mixed one by none.
Marks are signed powers of two, which scale exactly in any precision. One run shrinks what the other
enlarges, so that a faint leak between two samples stands out in one of them. With more samples than
marks, there is a pair of runs for each digit of a sample's index.
"""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradvar.torch._capture.node import NodeRun
from gradvar.torch._capture.parts import on_device, wide_type
from gradvar.torch._capture.sample_index import NO_SAMPLE, Ids, Mixed, SampleIndex

_FEWEST_MARKS, _MOST_MARKS, _FLOAT16_MARKS = 32, 256, 16
_MOST_GUESSES = 6
_MOST_LESSONS = 4096

# For a kind of node and a slot: the axis of the input that each indexed axis of an output leads to.
Lesson = dict[int, tuple[int | None, ...]]
_lessons: dict[Any, Lesson] = {}


class _Trial(NamedTuple):
    """A pair of runs. `marks` is [run][sample], with a last column for entries of no sample."""

    digits: Ids
    marks: NDArray[np.float64]
    results: dict[int, tuple[Tensor, Tensor]]


class _Experiment:
    def __init__(
        self,
        run: NodeRun,
        indices: Mapping[int, SampleIndex],
        samples: int,
        slots: list[int],
        narrow: bool,
    ) -> None:
        self._run, self._indices, self._slots, self._narrow = run, indices, slots, narrow
        wanted = min(max(_FEWEST_MARKS, 1 << (samples - 1).bit_length()), _MOST_MARKS)
        self._radix = _FLOAT16_MARKS if narrow else wanted
        self._gradients = {output: self._probe(run.grad_outputs[output]) for output in indices}
        # Spread out, so that even two samples have marks of different sizes.
        self._codes = np.arange(samples) * max(1, self._radix // samples)
        places = itertools.takewhile(
            lambda place: place <= self._codes[-1], (self._radix**i for i in itertools.count())
        )
        self._trials = [self._trial(self._codes // place % self._radix) for place in places]
        self._confirmation: list[_Trial] = []

    def _probe(self, gradient: Tensor | None) -> Tensor:
        """The real gradient. Where range is short, numbers near 1 that have its zeros."""
        assert gradient is not None
        gradient = gradient.to_dense()
        if not self._narrow:
            return gradient
        generator = torch.Generator(gradient.device).manual_seed(0)  # not the user's stream
        sizes = torch.rand(gradient.shape, generator=generator, device=gradient.device)
        return (sizes + 0.5).to(gradient.dtype) * gradient.sgn().nan_to_num()

    def _trial(self, digits: Ids) -> _Trial:
        power = digits // 2 - self._radix // 4
        marks = np.exp2([-(power // 2), power - power // 2])
        marks[1] *= 1 - 2 * (digits % 2)
        marks = np.pad(marks, [(0, 0), (0, 1)])
        runs = []
        for each in marks:
            marked: list[Tensor | None] = [None] * len(self._run.grad_outputs)
            for output, gradient in self._gradients.items():
                marked[output] = gradient * _like(each[self._indices[output].ids], gradient)
            results = self._run.again(marked, self._slots)
            runs.append([r.nan_to_num(0, 0, 0) for r in results] if self._narrow else results)
        return _Trial(digits, marks, dict(zip(self._slots, zip(*runs, strict=True), strict=True)))

    def is_finite(self) -> bool:
        results = (r for trial in self._trials for pair in trial.results.values() for r in pair)
        return all(bool(result.isfinite().all()) for result in results)

    def fits(self, slot: int, index: SampleIndex, trials: Sequence[_Trial] = ()) -> Tensor | None:
        """If the runs bear this index out: the size of the gradient under each of its ids."""
        for trial in trials or self._trials:
            low, high = (_widened(result) for result in trial.results[slot])
            # No ratio of marks is 3, so an entry of no sample fits only if it is zero.
            divisors = np.where(trial.marks, trial.marks, [[1], [3]])[:, index.ids]
            low, high = low / _like(divisors[0], low), high / _like(divisors[1], high)
            size, gap = (_largest(x, index.axes) for x in (low, low - high))
            # Not exact, because some GPU kernels add in a different order each time.
            limits = torch.finfo(trial.results[slot][0].dtype)
            tolerance = max(4 * limits.eps, min(4e-3, limits.eps**0.5))
            underflow = limits.tiny * (32 * limits.eps if self._narrow else 2**32)
            if not bool(((gap <= tolerance * size + underflow) & gap.isfinite()).all()):
                return None
        return size

    def decoded(self, slot: int) -> SampleIndex | None:
        """Reads the index off the ratios, with as few axes as will do."""
        shape = self._trials[0].results[slot][0].shape
        axes, found = [axis for axis, size in enumerate(shape) if size > 1], None
        for spared in [*axes[::-1], None]:
            if spared is None and found is not None:
                break
            fewer = [axis for axis in axes if axis != spared]
            index = self._ratios(slot, fewer)
            if index is not None and self.fits(slot, index) is not None:
                axes, found = fewer, index
        if found is None:
            return None
        # Among so many marks, a ratio of mixed entries can hit one by chance.
        if not self._confirmation:
            digits = np.random.default_rng(0).permutation(self._trials[0].digits[::-1])
            self._confirmation = [self._trial((digits + self._radix // 2 + 1) % self._radix)]
        return found if self.fits(slot, found, self._confirmation) is not None else None

    def _ratios(self, slot: int, axes: list[int]) -> SampleIndex | None:
        codes: Any = 0
        for place, trial in enumerate(self._trials):
            low, high = trial.results[slot]
            agreement = (low.sgn() * _widened(high).conj()).real
            others = [axis for axis in range(low.ndim) if axis not in axes]
            signs = (agreement.sum(others, keepdim=True) if others else agreement).cpu().numpy()
            sizes = [_largest(x, axes).double().cpu().numpy() for x in (low, high)]
            seen = (sizes[0] > 0) & (sizes[1] > 0) & np.isfinite(sizes[0] + sizes[1])
            powers = np.log2(np.where(seen, sizes[1], 1)) - np.log2(np.where(seen, sizes[0], 1))
            digits = 2 * (np.rint(powers).astype(np.int64) + self._radix // 4) + (signs < 0)
            codes = codes + digits * self._radix**place
        ids = np.searchsorted(self._codes, codes).clip(max=len(self._codes) - 1)
        return SampleIndex(np.where(seen & (self._codes[ids] == codes), ids, NO_SAMPLE))


def _like(values: Any, tensor: Tensor) -> Tensor:
    return on_device(values, tensor).to(tensor.dtype)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(wide_type(tensor))


def _largest(tensor: Tensor, kept: Sequence[int]) -> Tensor:
    others = [axis for axis in range(tensor.ndim) if axis not in kept]
    return tensor.abs().amax(others, keepdim=True) if others else tensor.abs()


def _guesses(index: SampleIndex, shape: tuple[int, ...]) -> Iterator[tuple[int | None, ...]]:
    """The ways to lay the indexed axes on axes of the same length."""
    fitting = [[a for a, n in enumerate(shape) if n == index.ids.shape[o]] for o in index.axes]
    for targets in itertools.islice(itertools.product(*fitting), _MOST_GUESSES):
        if len(set(targets)) == len(targets):
            sources = dict(zip(targets, index.axes, strict=True))
            yield tuple(sources.get(axis) for axis in range(len(shape)))


def _plain(value: Any, lengths: set[int]) -> Any:
    """What of a node's saved value can decide how it moves entries. Raises if that is data:
    an index, a mask, or a constant that has only indexed `lengths`, such as keys to sort by."""
    if isinstance(value, Tensor):
        if value.layout != torch.strided or not (value.is_floating_point() or value.is_complex()):
            raise LookupError
        if value.numel() > 1 and not value.requires_grad and set(value.shape) <= lengths:
            raise LookupError
        return value.ndim
    if isinstance(value, list | tuple):
        return tuple(_plain(each, lengths) for each in value)
    if not isinstance(value, int | float | str | torch.dtype | torch.device | None):
        raise LookupError
    return value


def _kind(run: NodeRun, indices: Mapping[int, SampleIndex], is_head: bool) -> Any:
    """Equal for nodes that keep the same axes apart, at any sizes. None if only a run can tell."""
    if len(indices) > 1 or run.node.name in ("CopySlices", "AsStrided", "CppFunction"):
        return None  # these hide their settings
    try:
        code, saved = run.node.identity()
        lengths = {1, *(n for each in indices.values() for n in each.ids.shape)}
        settings = None if is_head else _plain(saved, lengths)  # a head's indices are its labels
    except (LookupError, RuntimeError):
        return None
    gradients = [g for g in (*run.grad_outputs, *run.grad_inputs) if g is not None]
    singles = tuple(tuple(size == 1 for size in gradient.shape) for gradient in gradients)
    return code, settings, singles, *((output, o.axes) for output, o in indices.items())


def sample_indices(
    run: NodeRun,
    indices: Mapping[int, SampleIndex],
    samples: int,
    slots: list[int],
    *,
    learn: bool,
    is_head: bool,
) -> dict[int, SampleIndex | None]:
    """Those of the gradients in these slots; None where they are mixed.

    With `learn`, an answer that is a map of axes is kept for all nodes of this kind.
    """
    kind = _kind(run, indices, is_head) if learn else None
    output, first = next((o, each) for o, each in indices.items() if each.axes)
    shapes = {slot: run.node.edge(output, slot).input_shape for slot in slots}
    found: dict[int, SampleIndex | None] = {}
    for slot, sources in _lessons.get(kind, {}).items():
        if slot in shapes:
            with contextlib.suppress(Mixed):
                found[slot] = first.mapped(sources, shapes[slot])
    if not (slots := [slot for slot in slots if slot not in found]):
        return found

    gradients = (g for g in (*run.grad_outputs, *run.grad_inputs) if g is not None)
    narrow = any(gradient.dtype == torch.float16 for gradient in gradients)
    with run.protected():
        experiment = _Experiment(run, indices, samples, slots, narrow)
        if not narrow and not experiment.is_finite():  # it may use float16 inside
            experiment = _Experiment(run, indices, samples, slots, True)
        for slot in slots:
            for sources in _guesses(first, shapes[slot]):
                guess = first.mapped(sources, shapes[slot])
                if (size := experiment.fits(slot, guess)) is not None:
                    found[slot] = guess
                    # Zeros fit any guess, so they teach nothing.
                    seen = np.unique(guess.ids[size.cpu().numpy() > 0]) if kind else ()
                    if len(seen) >= (2 if is_head else samples):
                        if len(_lessons) >= _MOST_LESSONS:
                            _lessons.clear()
                        _lessons.setdefault(kind, {})[slot] = sources
                    break
            else:
                found[slot] = experiment.decoded(slot)
    return found
