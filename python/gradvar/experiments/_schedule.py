"""The outer loop of every training run: advance, measure, report."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from gradvar._core import Progress
from gradvar.experiments._record import Key, Record, curve

_POINTS = 50
_SHORTEST_GAP = 25  # so that a short run does not spend its time on the test set


def even_stops(steps: int) -> list[int]:
    return [*range(0, steps, max(steps // _POINTS, _SHORTEST_GAP)), steps]


def logarithmic_stops(steps: int, also: Iterable[int] = ()) -> list[int]:
    return sorted({0, *also, *np.geomspace(1, steps, _POINTS).round().astype(int).tolist()})


def learning_curve(
    key: Key,
    stops: Sequence[int],
    advance: Callable[[int], object],
    measure: Callable[[], float],
    report: Progress,
    stride: int = 1,
) -> Record:
    """Measures at each stop. `advance(count)` takes that many steps, at most `stride` at once."""
    values, done = [], 0
    for stop in stops:
        while done < stop:
            count = min(stride, stop - done)
            advance(count)
            done += count
            report(done / stops[-1])
        values.append(float(measure()))
    return Record({key: values[-1]}, {key: curve(stops, values)})
