"""What `Monitor.step` returns."""

from dataclasses import dataclass, field

from torch import Tensor

from gradvar._core import SignalToNoise


@dataclass(frozen=True)
class ParameterReport:
    """One parameter's statistics. `mean` and `variance` (ddof = 1) are float64, in its shape."""

    snr: SignalToNoise
    _moments: tuple[Tensor, Tensor] | None = field(repr=False)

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
        parameters: by name.
    """

    snr: SignalToNoise
    squared_norms: Tensor = field(repr=False)
    parameters: dict[str, ParameterReport] = field(repr=False)

    def to_dict(self, prefix: str = "") -> dict[str, float]:
        """Plain floats for a logger: "snr", "noise", ..., and "snr/fc.weight" and so on."""
        values = {"count": float(self.snr.count), "noise_scale": self.snr.noise_scale}
        for suffix, snr in [
            ("", self.snr),
            *((f"/{n}", p.snr) for n, p in self.parameters.items()),
        ]:
            values |= {
                f"snr{suffix}": float(snr),
                f"signal{suffix}": snr.signal,
                f"noise{suffix}": snr.noise,
            }
        return {prefix + name: value for name, value in values.items()}
