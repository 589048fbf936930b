"""Timing contenders side by side, and reporting them."""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Contender = Callable[[], Any]

# Thread pools spin for a while after their work, which would slow whoever is timed next.
_SETTLE_SECONDS = 0.05
_ROUND_SECONDS = 0.1
_ENOUGH_SECONDS = 2.5  # of samples from a slow contender


@dataclass
class Run:
    """One run of the benchmarks. Every result is printed and saved as soon as it is known."""

    device: str
    quick: bool
    output: Path
    machine: dict[str, Any]
    records: list[dict[str, Any]] = field(default_factory=list)

    @property
    def on_gpu(self) -> bool:
        return self.device != "cpu"

    def _seconds(self, contender: Contender) -> float:
        if not self.on_gpu:
            start = time.perf_counter()
            contender()
            return time.perf_counter() - start
        import torch

        start_event, end_event = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda.synchronize()
        start_event.record()
        contender()
        end_event.record()
        end_event.synchronize()
        return float(start_event.elapsed_time(end_event)) / 1e3

    def time(self, contenders: Mapping[str, Contender], rounds: int = 5) -> dict[str, float]:
        """Median seconds. Contenders take turns, so that a noisy spell slows them all."""
        samples: dict[str, list[float]] = {name: [] for name in contenders}
        for _ in range(1 if self.quick else rounds):
            for name, contender in contenders.items():
                if self.quick:
                    samples[name].append(self._seconds(contender))
                    continue
                if sum(samples[name]) > _ENOUGH_SECONDS:
                    continue
                time.sleep(_SETTLE_SECONDS)
                deadline = time.perf_counter() + _ROUND_SECONDS
                samples[name].append(self._seconds(contender))
                while time.perf_counter() < deadline:
                    samples[name].append(self._seconds(contender))
        return {name: statistics.median(times) for name, times in samples.items()}

    def compare(
        self,
        case: str,
        contenders: Mapping[str, Contender],
        error: Callable[[Any], float] | None = None,
        rounds: int = 5,
    ) -> dict[str, float]:
        """Times each against the first. A yardstick, which has no error, returns None."""
        errors, working = {}, {}
        for name, contender in contenders.items():  # this is the warm-up too
            try:
                result = contender()
            except (RuntimeError, ImportError, NotImplementedError) as failure:
                if name.startswith("gradvar"):
                    raise
                self.note(case, f"{name} failed", str(failure).splitlines()[0][:100])
                continue
            working[name] = contender
            errors[name] = error(result) if error and result is not None else None
            del result
        seconds = self.time(working, rounds)
        first = next(iter(seconds))
        print(f"\n{case}\n  {'':<28}{'ms':>11}{'ratio':>9}{'rel. error':>12}")
        for name, value in seconds.items():
            ratio = value / seconds[first]
            shown = "" if errors[name] is None else f"{errors[name]:.1e}"
            print(f"  {name:<28}{1e3 * value:>11.3f}{ratio:>9.2f}{shown:>12}", flush=True)
            self._save(case=case, name=name, seconds=value, ratio=ratio, error=errors[name])
        return seconds

    def note(self, case: str, name: str, value: float | str, unit: str = "") -> None:
        shown = value if isinstance(value, str) else f"{value:.4g}"
        print(f"  {case}: {name}: {shown} {unit}", flush=True)
        self._save(case=case, name=name, value=value, unit=unit)

    def _save(self, **record: Any) -> None:
        self.records.append(record)
        self.output.write_text(
            json.dumps({"machine": self.machine, "results": self.records}, indent=1)
        )


def relative_error(result: Any, exact: Any) -> float:
    """The largest error of any entry, as a share of the largest exact one."""
    import torch

    got = torch.from_dlpack(result).double().reshape(exact.shape)
    return float((got - exact).abs().max() / exact.abs().max())


_PEAK = """
def megabytes(field):
    return int(open("/proc/self/status").read().split(field)[1].split()[0]) * 1024 / 1e6
{setup}
open("/proc/self/clear_refs", "w").write("5")  # resets the peak
before = megabytes("VmRSS:")
{work}
print(before, megabytes("VmHWM:"))
"""


def resident_megabytes(setup: str, work: str) -> tuple[float, float]:
    """In a new process: its size after `setup`, and its peak during `work`."""
    command = [sys.executable, "-c", _PEAK.format(setup=setup, work=work)]
    before, peak = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.split()
    return float(before), float(peak)
