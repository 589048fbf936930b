"""The noise scale over many steps, and its interval. docs/batch-size.md has the method."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any

from gradvar._core import SignalToNoise, checked_level, student_quantile

# Up to this many steps, Student's quantile is so large that the steps' own bounds may be tighter.
_FEW_STEPS = 3.5


@dataclass
class Window:
    """Sums over the measured steps, each of which weighs `decay` times as much as the next.

    Attributes:
        signal, noise: all that a state of version 1 has. The others cover the steps since then.
        floor: the sum of noise / count, which the signal needs to become |mean gradient|^2.
        bound: the sum of each step's largest Gaussian variance, with the weights squared.
        heavy: the weight of the steps that were heavy-tailed.
    """

    signal: float = 0.0
    noise: float = 0.0
    weight: float = 0.0
    squared_weight: float = 0.0
    mean_signal: float = 0.0
    mean_noise: float = 0.0
    signal_squares: float = 0.0  # these three are of the deviations from the means
    noise_squares: float = 0.0
    products: float = 0.0
    floor: float = 0.0
    bound: float = 0.0
    degrees: float = 0.0
    heavy: float = 0.0
    batch_size: float = 0.0

    def add(self, step: SignalToNoise, decay: float) -> None:
        self.signal = decay * self.signal + step.signal
        self.noise = decay * self.noise + step.noise
        self.weight = decay * self.weight + 1
        self.squared_weight = decay**2 * self.squared_weight + 1
        signal, noise = step.signal - self.mean_signal, step.noise - self.mean_noise
        self.mean_signal += signal / self.weight
        self.mean_noise += noise / self.weight
        kept = 1 - 1 / self.weight
        self.signal_squares = decay * self.signal_squares + kept * signal * signal
        self.noise_squares = decay * self.noise_squares + kept * noise * noise
        self.products = decay * self.products + kept * signal * noise
        self.floor = decay * self.floor + step.noise / step.count
        error = step.stderr * step.noise
        self.bound = decay**2 * self.bound + error * error
        self.degrees = decay * self.degrees + step._degrees
        self.heavy = decay * self.heavy + step.heavy_tailed
        self.batch_size = step.count

    @property
    def noise_scale(self) -> float:
        if self.signal > 0:
            return self.noise / self.signal
        return math.inf if self.noise else math.nan

    @property
    def steps(self) -> float:
        """How many of equal weight would be as precise."""
        return self.weight**2 / self.squared_weight if self.weight else 0.0

    def _margin(self, snr: float, level: float) -> float:
        """Of the SNR. As in Fieller's interval, from the spread of signal - snr * noise."""
        steps, margin = self.steps, math.inf
        if steps > 1.5:
            squares = self.signal_squares - 2 * snr * self.products + snr**2 * self.noise_squares
            variance = max(squares, 0) / self.weight / (steps - 1)
            margin = student_quantile(level, round(steps - 1)) * math.sqrt(variance)
        if steps < _FEW_STEPS:
            quantile = student_quantile(level, round(self.degrees))
            margin = min(margin, quantile * math.sqrt(self.bound) / self.weight)
        return margin / self.mean_noise

    def interval(self, level: float) -> tuple[float, float]:
        level, estimate = checked_level(level), self.noise_scale
        if not self.mean_noise:
            return (0.0, 0.0) if self.weight and estimate == 0 else (0.0, math.inf)
        snr, floor = self.mean_signal / self.mean_noise, self.floor / self.weight / self.mean_noise
        margin, size = self._margin(snr, level), snr + floor
        # |mean gradient|^2 is skewed, and where it has come out small, so has its spread.
        ratio = min(margin / size, 100) if size > 0 else 0
        ends = [size * math.exp(sign * ratio) - floor for sign in (1, -1)]
        low, high = (1 / end if end > 0 else math.inf for end in ends)
        return min(low, estimate), max(high, estimate)

    def describe(self) -> str:
        if math.isnan(estimate := self.noise_scale):
            return "noise scale   unknown: no step with a gradient has been measured"
        low, high = self.interval(0.95)
        value = f"{_short(estimate)} samples" if estimate < math.inf else "too large to measure yet"
        top = f"to {_short(high)}" if high < math.inf else "and up: the signal is not resolved yet"
        lines = [f"noise scale   {value}", f"95% interval  {_short(low)} {top}"]
        if 2 * self.heavy > self.weight:
            lines[-1] += " (heavy-tailed, so it may be too narrow)"
        if self.batch_size:
            lines.append(
                f"batch size    {self.batch_size:.0f}, {_advice(self.batch_size, low, high)}"
            )
        return "\n".join(lines)

    def state(self) -> dict[str, float]:
        return asdict(self)

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "Window":
        """Raises KeyError for a missing number."""
        names = ["signal", "noise"] if state["version"] == 1 else [f.name for f in fields(cls)]
        numbers = {name: float(state[name]) for name in names}
        signed = "signal", "mean_signal", "products"
        window = cls(**numbers)
        is_whole = not window.weight or min(window.squared_weight, window.degrees) >= 1
        if not is_whole or not all(
            math.isfinite(value) and (value >= 0 or name in signed)
            for name, value in numbers.items()
        ):
            raise ValueError(
                "state is damaged: its sums must be finite, and its noise not negative"
            )
        return window


def _short(number: float) -> str:
    """Three digits, and no exponent for any batch size."""
    return f"{float(f'{number:.3g}'):.9g}"


def _advice(batch_size: float, low: float, high: float) -> str:
    if batch_size < low:
        return "below the noise scale: a larger batch would save steps"
    if batch_size > high:
        return "above the noise scale: a smaller batch would save compute"
    return "within that interval"
