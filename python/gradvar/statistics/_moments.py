"""Running per-parameter moments of per-sample gradients."""

import math
import threading
from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import numpy as np

from gradvar._backend import CPU, Tensor, _native
from gradvar._core import (
    Accumulator,
    CompactAccumulator,
    Layout,
    SignalToNoise,
    Tree,
    layout_of,
    whole_number,
)

STATE_VERSION = 1
_ARRAYS = ("mean", "squared_deviations", "groups")

_MISMATCH = "the earlier samples", "use a new Moments for another model"


class Moments:
    """The mean, variance and SNR of all the per-sample gradients that it has been given.

    The results do not depend, beyond rounding, on how the samples were split into updates and
    merges. They are float64, in the nesting, library and device of the latest update. A call that
    fails leaves the accumulator as it was.
    """

    def __init__(self) -> None:
        self._state: CompactAccumulator | None = None
        self._layout = Layout("none")
        self._library = "numpy"
        self._lock = threading.Lock()

    def update(self, grads: Any) -> None:
        """Adds a batch: an array (N, ...), a `PerSampleGradients`, or a tree of them."""
        tree = Tree(grads, known=self._layout)
        if len(tree.first) == 0:
            return
        with self._lock:
            if self._state is not None:
                self._layout.require_match(tree.layout, "grads", *_MISMATCH)
            state = CompactAccumulator.updated(self._state, tree)
            self._layout, self._library = tree.layout, tree.first._source.library
            self._state = state

    def merge(self, other: "Moments") -> None:
        """Adds the samples of another accumulator, which stays as it is."""
        if not isinstance(other, Moments):
            raise TypeError(
                f"other must be a Moments, not {type(other).__name__}; use update for gradients"
            )
        with other._lock:
            layout, library, state = other._layout, other._library, other._state
        if state is None:
            return
        with self._lock:
            if self._state is None:
                self._layout, self._library, self._state = layout, library, state
            else:
                self._layout.require_match(layout, "other", *_MISMATCH)
                merged = self._state.copy_on(self._state.held.device, {})
                merged.merge(state.whole())
                merged.device.wait()  # the next call may be on another stream
                self._state = CompactAccumulator.of(merged)

    @property
    def count(self) -> int:
        return self._state.held.count if self._state else 0

    @property
    def mean(self) -> Any:
        state = self._with_samples(1, "a mean")
        return self._read(state, state.held.mean, 1.0)

    @property
    def variance(self) -> Any:
        """Per parameter, with ddof = 1."""
        state = self._with_samples(2, "a variance")
        assert state.held.deviations is not None
        return self._read(state, state.held.deviations, 1 / (state.held.count - 1))

    @property
    def snr(self) -> SignalToNoise:
        """Over all parameters together."""
        return self._with_samples(2, "an SNR").whole().finish()

    def __repr__(self) -> str:
        return f"Moments(count={self.count}, parameters={self._layout.parameters})"

    def _with_samples(self, least: int, what: str) -> CompactAccumulator:
        if self._state is None or self.count < least:
            needed = "1 sample" if least == 1 else f"{least} samples"
            raise ValueError(
                f"{what} needs at least {needed}, and there are {self.count}; add more"
            )
        return self._state

    def _read(self, state: CompactAccumulator, tensor: Tensor, factor: float) -> Any:
        shapes = dict(self._layout.leaves())
        offsets = dict(
            zip(shapes, accumulate(map(math.prod, shapes.values()), initial=0), strict=False)
        )
        tree = self._layout.build(
            lambda path: state.read(tensor, offsets[path], shapes[path], self._library, factor)
        )
        # The state's memory may belong to another stream, which could reuse it under the copies.
        state.held.device.wait()
        return tree

    def _saved(self, layout: Layout) -> dict[str, Any]:
        state = self._state and self._state.whole()
        values = map(state.device.download, state.arrays) if state else [np.empty(0)] * 3
        return {
            "version": STATE_VERSION,
            "count": state.count if state else 0,
            "layout": np.frombuffer(layout.to_text().encode(), np.uint8).copy(),
            **{name: array.copy() for name, array in zip(_ARRAYS, values, strict=True)},
        }

    def state_dict(self) -> dict[str, Any]:
        """Numbers and NumPy arrays, fit for `numpy.savez(path, **state)`."""
        return self._saved(self._layout)

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> "Moments":
        """From `state_dict()`, or from `numpy.load` of a file that holds it."""
        moments = cls()
        try:
            version = whole_number(np.asarray(state["version"]).item(), "version")
            if version != STATE_VERSION:
                raise ValueError(f"its version {version} is not {STATE_VERSION}; upgrade gradvar")
            count = whole_number(np.asarray(state["count"]).item(), "count", 0)
            layout = Layout.from_text(np.asarray(state["layout"], np.uint8).tobytes().decode())
            values = [np.array(state[name], np.float64) for name in _ARRAYS]
            size = layout.parameters
            sizes = (size, size, _native.group_doubles(size) if count else 0)
            for name, array, expected in zip(_ARRAYS, values, sizes, strict=True):
                if array.shape != (expected,) or not np.isfinite(array).all():
                    raise ValueError(f"{name} is not {expected} finite numbers")
            if (values[1] < 0).any() or bool(count) != bool(size):
                raise ValueError("its numbers contradict each other")
        except (KeyError, IndexError, TypeError, ValueError, SyntaxError) as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"state is not a whole Moments.state_dict(): {reason}") from None
        if count:
            moments._layout = layout
            moments._state = CompactAccumulator.of(
                Accumulator(CPU, count, *map(CPU.upload, values))
            )
        return moments

    def __copy__(self) -> "Moments":
        """It stays on its device."""
        copy = Moments()
        copy.merge(self)
        return copy

    def __deepcopy__(self, _: Any) -> "Moments":
        return self.__copy__()

    def _outline(self) -> dict[str, Any]:
        """All but the numbers. An example of the nesting carries what text cannot: named tuples,
        and keys of any type."""
        shapes = dict(self._layout.leaves())
        example = self._layout.without_jax().build(lambda path: np.empty((0, *shapes[path])))
        return {"example": example, "library": self._library}

    def _restore(self, state: CompactAccumulator | None, outline: Mapping[str, Any]) -> None:
        self._state = state
        if state:
            self._layout, self._library = layout_of(outline["example"]), outline["library"]

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickles name only public things, so that they outlive changes inside the package.
        flat = Layout("leaf", (self._layout.parameters,)) if self._state else self._layout
        return Moments, (), {"state": self._saved(flat), **self._outline()}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        self._restore(Moments.from_state_dict(pickled["state"])._state, pickled)


Moments.__module__ = "gradvar"


def moments(grads: Any) -> Moments:
    """A new `Moments` that holds this batch."""
    accumulator = Moments()
    accumulator.update(grads)
    return accumulator
