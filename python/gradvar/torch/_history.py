"""A monitor's measured steps, the window over the latest of them, and their saved form."""

import math
from array import array
from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Any

import numpy as np

from gradvar._core import SignalToNoise, whole_number
from gradvar.torch._window import NEIGHBOURS, Array, Steps, Sums, Window, terms_of

DEFAULT_WINDOW = 20
LEVEL = 0.95

_SMOOTHED = "noise_scale", "low", "high", "noise_scale_tokens"
_COLUMNS = "step", *Steps._fields, *_SMOOTHED
_OWN = slice(1, 1 + len(Steps._fields))
# After a training step this code is cold, and three times as slow as in a loop.
_MOST_WAITING = 32
_MOST_SHARES = 20  # steps, each of which has a figure for every parameter
_DAMAGED = "state is damaged: its figures must be finite numbers, and its noise not negative"


class History:
    """
    Attributes:
        length: of the window, in measured steps. None is all.
        power: of the optimizer's scale, or 0 without one. Steps of two powers share no window.
    """

    def __init__(self, length: int | None, power: float) -> None:
        self.length, self.power, self._window = length, power, Window()
        self._values = array("d")  # a row of _COLUMNS for each step
        self._waiting: list[list[float]] = []  # rows that lack the window's figures
        self._first = 0  # the row before which no window reaches
        self._recent = np.empty((0, len(Steps._fields)))
        self._shares = deque[Mapping[str, float]](maxlen=min(length or _MOST_SHARES, _MOST_SHARES))
        self._inherited: dict[str, float] = {}  # a state without steps, until one comes
        self.batch_size = 0.0

    def __len__(self) -> int:
        return len(self._values) // len(_COLUMNS) + len(self._waiting)

    def add(
        self,
        step: int,
        snr: SignalToNoise,
        tokens: int | None,
        unevenness: float,
        noises: Mapping[str, float],
    ) -> None:
        """`noises` are proportional to the parameters' own."""
        own = {
            "batch_size": snr.count,
            "units": snr._degrees + 1,
            "tokens": math.nan if tokens is None else tokens,
            "signal": snr.signal,
            "noise": snr.noise,
            "stderr": snr.stderr,
            "unevenness": unevenness,
            "heavy": snr.heavy_tailed,
        }
        self._waiting.append([step, *(own[name] for name in Steps._fields)])
        if self._inherited:
            self._inherited, self._window = {}, Window()
        self.batch_size = float(snr.count)
        if snr.noise:
            self._shares.append(noises)
        if len(self._waiting) >= _MOST_WAITING:
            self._catch_up()

    def _catch_up(self) -> None:
        waiting, self._waiting = self._waiting, []
        for row in waiting:
            self._advance(np.array([row[_OWN]], np.float64))
            window = self._window
            smoothed = window.noise_scale, *window.interval(LEVEL), window.noise_scale_tokens
            self._values.extend([*row, *smoothed])

    @property
    def window(self) -> Window:
        self._catch_up()
        return self._window

    def _advance(self, rows: Array) -> None:
        if self.length:
            self._recent = np.concatenate([self._recent, rows])[-self.length :]
            rows = _with_gradient(self._recent)
            self._window = Window().extended(terms_of(Steps(*rows.T)))
        else:  # nothing ever leaves, so the sums need only grow
            known, rows = len(self._recent), np.concatenate([self._recent, _with_gradient(rows)])
            terms = terms_of(Steps(*rows.T), self._window.steps - known)
            self._window = self._window.extended(terms[..., known:])
            self._recent = rows[-NEIGHBOURS:]

    def layer_shares(self) -> dict[str, float]:
        """Each module's mean share of the noise in the latest steps, in the model's order."""
        shares = defaultdict[str, float](float)
        for noises in self._shares:
            total = sum(noises.values()) * len(self._shares)
            for name, noise in noises.items():
                shares[name.rpartition(".")[0] or name] += noise / total
        return dict(shares)

    def _table(self) -> dict[str, Array]:
        self._catch_up()
        columns = np.array(self._values).reshape(-1, len(_COLUMNS)).T
        return dict(zip(_COLUMNS, columns, strict=True))

    def columns(self) -> dict[str, list[Any]]:
        table = self._table()
        with np.errstate(divide="ignore", invalid="ignore"):
            table["snr"] = table["signal"] / table["noise"]
        floats = "snr", "signal", "noise", "noise_scale", "low", "high"
        found = {name: table[name].astype(int).tolist() for name in ("step", "batch_size")}
        found |= {name: table[name].tolist() for name in floats}
        for name, kind in (("tokens", int), ("noise_scale_tokens", float)):
            found[name] = [None if math.isnan(x) else kind(x) for x in table[name].tolist()]
        return found

    def state(self) -> dict[str, Any]:
        """JSON has no number for infinity or NaN, so those are the words that float() reads."""
        columns = {
            name: [x if math.isfinite(x) else str(x) for x in column.tolist()]
            for name, column in self._table().items()
        }
        return {
            "power": self.power,
            "history": columns,
            "first": self._first,
            "shares": [dict(each) for each in self._shares],
            "inherited": dict(self._inherited),
            "batch_size": self.batch_size,
        }

    def restored(self, state: Mapping[str, Any]) -> "History":
        """A new one with these settings. Raises KeyError if the state lacks an entry."""
        new = History(self.length, self.power)
        try:
            new._load(state if state["version"] >= 3 else _migrated(state) | {"power": self.power})
        except (TypeError, ValueError, AttributeError):
            raise ValueError(_DAMAGED) from None
        return new

    def _load(self, state: Mapping[str, Any]) -> None:
        rows = np.array([[*map(float, state["history"][name])] for name in _COLUMNS]).T
        steps, self.batch_size = Steps(*rows[:, _OWN].T), float(state["batch_size"])
        unsigned = steps.noise, steps.stderr, steps.unevenness, steps.signal + steps.noise
        _require_sizes([*unsigned, steps.units - 2, steps.batch_size - steps.units])
        self._values.frombytes(rows.tobytes())
        self._first = whole_number(state["first"], "first", 0)
        if state["power"] != self.power:
            self._first = len(rows)
            return
        if self._first < len(rows):
            self._advance(rows[self._first :, _OWN])
        self._shares.extend({n: float(x) for n, x in each.items()} for each in state["shares"])
        for noises in self._shares:
            _require_sizes([*noises.values(), any(noises.values()) - 1])
        if state["inherited"]:
            self._inherited, sums = dict(state["inherited"]), _sums_of(state["inherited"])
            self._window = Window(sums, sums)


def _with_gradient(rows: Array) -> Array:
    steps = Steps(*rows.T)
    return rows[(steps.noise > 0) | (steps.signal > 0)]


def _require_sizes(values: Any) -> None:
    numbers = np.asarray(values, np.float64)
    if not (np.isfinite(numbers) & (numbers >= 0)).all():
        raise ValueError


def _migrated(state: Mapping[str, Any]) -> dict[str, Any]:
    """Versions 1 and 2 hold no steps, but sums in which each weighs a share of the next."""
    empty = {"history": dict.fromkeys(_COLUMNS, ()), "first": 0, "shares": []}
    numbers = {name: float(value) for name, value in state.items()}
    return empty | {"inherited": numbers, "batch_size": state.get("batch_size", 0)}


def _sums_of(state: Mapping[str, float]) -> Sums:
    """Of version 1 or 2."""
    signed = "signal", "mean_signal", "products"
    _require_sizes([abs(value) if name in signed else value for name, value in state.items()])
    sums = Sums(signal=state["signal"], noise=state["noise"])
    if state["version"] == 1 or not (weight := state["weight"]):
        return sums
    _require_sizes([state["squared_weight"] - 1, state["degrees"] - 1])
    signal, noise = state["mean_signal"], state["mean_noise"]
    # Sums that began in version 1 cover more steps than the other figures.
    scale = state["noise"] / (weight * noise) if noise else 1
    squares = scale**2 * state["squared_weight"]
    return sums._replace(
        weight=weight,
        squared_weight=state["squared_weight"],
        floor=scale * state["floor"],
        signal_squares=squares * (state["signal_squares"] / weight + signal * signal),
        noise_squares=squares * (state["noise_squares"] / weight + noise * noise),
        products=squares * (state["products"] / weight + signal * noise),
        most=scale**2 * state["bound"],
        degrees=state["degrees"],
        heavy=state["heavy"],
    )
