"""What `Monitor.step` returns."""

import functools
import math
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from gradvar._core import SignalToNoise

_MOST_PRINTED = 8  # parameters


def _shown(snr: SignalToNoise) -> tuple[float, float, float, float]:
    """The SNR, signal, noise and noise scale, where no interval stands beside them."""
    if snr._is_rounding:
        return math.nan, snr.signal, math.nan, math.nan
    return float(snr), snr.signal, snr.noise, snr.noise_scale


class Unfinished:
    """A mean and a variance. Many are never read, so what is left to do waits until one is.

    `moments` gives two tensors, which then lack only their `factors`. Where they are shards,
    `wrap` makes each a DTensor.
    """

    def __init__(
        self, moments: Callable[[], Any], factors: list[float], wrap: Callable[[Tensor], Any] | None
    ) -> None:
        self._moments, self._factors, self._lock = moments, factors, threading.Lock()
        self._pair: list[Tensor] = []
        self._wrap = wrap

    def __getitem__(self, index: int) -> Tensor:
        with self._lock:
            if not self._pair:
                self._pair, self._moments = list(self._moments()), list
            if self._factors[index] != 1:
                self._pair[index].data.mul_(self._factors[index])
                self._factors[index] = 1
        return self._wrap(self._pair[index]) if self._wrap else self._pair[index]

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ([self[0], self[1]],)


class ParameterReport:
    """One parameter's statistics. `mean` and `variance` (ddof = 1) are float64, in its shape.

    They are sharded as it is. Like them, `snr` is made when it is first read.
    """

    def __init__(
        self, snr: Callable[[], SignalToNoise], moments: "tuple[Tensor, Tensor] | Unfinished | None"
    ) -> None:
        self._make_snr, self._moments = snr, moments

    @functools.cached_property
    def snr(self) -> SignalToNoise:
        return self._make_snr()

    def __getstate__(self) -> dict[str, Any]:
        return {"snr": self.snr, "_moments": self._moments}

    def __repr__(self) -> str:
        return f"ParameterReport(snr={self.snr!r})"

    def _moment(self, index: int) -> Tensor:
        if self._moments is None:
            raise AttributeError("mean and variance need Monitor(..., variance=True)")
        return self._moments[index]

    @property
    def mean(self) -> Tensor:
        return self._moment(0)

    @property
    def variance(self) -> Tensor:
        return self._moment(1)


@dataclass(frozen=True)
class Report:
    """One step's statistics of the gradients of single samples' own losses.

    Attributes:
        snr: over all monitored parameters, and all ranks.
        squared_norms: of this rank's samples, in the order of their backward passes; float64.
            None with unit="batch".
        parameters: by name.
        tokens: in the step, on all ranks and less padding. None unless the batch is token ids.
        sketches: with sketch=, `gradvar.sketch` of this rank's gradients under their parameters'
            names, in the order of squared_norms. With unit="batch", of each backward pass's mean.
    """

    snr: SignalToNoise
    squared_norms: Tensor | None = field(repr=False)
    parameters: dict[str, ParameterReport] = field(repr=False)
    tokens: int | None = None
    sketches: Tensor | None = field(default=None, repr=False)

    def __str__(self) -> str:
        whole = self.snr
        ranked = sorted(self.parameters.items(), key=lambda each: -each[1].snr.noise)
        shown = [("all parameters", whole), *((n, p.snr) for n, p in ranked[:_MOST_PRINTED])]
        width = max(len(name) for name, _ in shown)
        titles = "share of noise", "SNR", "signal", "noise", "noise scale"
        lines = [
            f"{whole.count} samples" + ("" if self.tokens is None else f", {self.tokens} tokens"),
            " " * width + f"{titles[0]:>16}" + "".join(f"{each:>13}" for each in titles[1:]),
        ]
        for name, snr in shown:
            share = snr.noise / whole.noise if whole.noise else 0
            figures = "".join(f"{each:>13.3g}" for each in _shown(snr))
            mark = "  (lost to rounding)" if snr._is_rounding else ""
            lines.append(f"{name:<{width}}{share:>16.1%}{figures}{mark}")
        if rest := len(ranked[_MOST_PRINTED:]):
            lines.append(f"and {rest} more in report.parameters")
        return "\n".join(lines)

    def to_dict(self, prefix: str = "") -> dict[str, float]:
        """Plain floats for a logger: "snr", "noise", ..., and "snr/fc.weight" and so on.

        A figure that rounding has eaten is NaN.
        """
        values = {"count": float(self.snr.count), "noise_scale": _shown(self.snr)[3]}
        for suffix, snr in [
            ("", self.snr),
            *((f"/{n}", p.snr) for n, p in self.parameters.items()),
        ]:
            names = f"snr{suffix}", f"signal{suffix}", f"noise{suffix}"
            values.update(zip(names, _shown(snr), strict=False))
        return {prefix + name: value for name, value in values.items()}
