"""What an experiment is made of: trials, each of which fills a record."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from gradvar._core import Progress, SignalToNoise

Key = tuple[str, int, str]  # arm, size, metric


@dataclass(repr=False)
class Record:
    """Measurements, each under the key (arm, size, metric).

    Attributes:
        summary: one float per key.
        curves: one array (2, points) per key, which unpacks into x and the values.
    """

    summary: dict[Key, float] = field(default_factory=dict)
    curves: dict[Key, NDArray[np.float64]] = field(default_factory=dict)

    def __repr__(self) -> str:
        rows = [("arm", "size", "metric", "value")]
        rows += [(arm, str(n), name, f"{v:.4g}") for (arm, n, name), v in self.summary.items()]
        a, b, c, d = (max(map(len, column)) for column in zip(*rows, strict=True))
        return "\n".join(f"{w:<{a}}  {x:>{b}}  {y:<{c}}  {z:>{d}}" for w, x, y, z in rows)


Trial = Callable[[Progress], Record]


def curve(x: Iterable[float], values: Iterable[float]) -> NDArray[np.float64]:
    return np.array([list(x), list(values)], dtype=np.float64)


def merged(records: Iterable[Record]) -> Record:
    whole = Record()
    for record in records:
        whole.summary |= record.summary
        whole.curves |= record.curves
    return whole


def series(record: Record, arm: str, metric: str) -> NDArray[np.float64]:
    """One metric of the summary as a curve against the size."""
    found = {n: v for (a, n, m), v in record.summary.items() if (a, m) == (arm, metric)}
    return curve(sorted(found), (found[size] for size in sorted(found)))


def snr_metrics(snr: SignalToNoise, name: str = "snr") -> dict[str, float]:
    low, high = snr.interval(0.95)
    return {name: float(snr), f"{name}_low": low, f"{name}_high": high}
