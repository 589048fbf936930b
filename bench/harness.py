"""Timing contenders side by side, and reporting them."""

import itertools
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Contender = Callable[[], Any]

# Thread pools spin for a while after their work, which would slow whoever is timed next.
_SETTLE_SECONDS = 0.15
_ROUND_SECONDS = 0.1
_ENOUGH_SECONDS = 2.5  # of samples from a slow contender
_SHORT_ROUND_SECONDS = 0.02
_BATCH_SECONDS = 0.005  # of calls between two events on a GPU


def _in_turn(contenders: Sequence[Contender]) -> Contender:
    turns = itertools.cycle(contenders)
    return lambda: next(turns)()


def _between_events(contender: Contender, calls: int) -> float:
    """Seconds a call. PyTorch, CuPy and gradvar all use the default stream; JAX must block."""
    import torch

    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    start.record()
    for _ in range(calls):
        contender()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3 / calls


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

    def rotated(
        self, contenders_for: Callable[..., Mapping[str, Contender]], *tensors: Any
    ) -> dict[str, Contender]:
        """On a GPU, copies of the tensors take turns, so that no call finds its input in L2."""
        sets = [contenders_for(*tensors)]
        if not self.on_gpu:
            return dict(sets[0])
        import torch

        cache = torch.cuda.get_device_properties(self.device).L2_cache_size
        copies = 2 if self.quick else 2 + 4 * cache // sum(tensor.nbytes for tensor in tensors)
        sets += [contenders_for(*(t.clone() for t in tensors)) for _ in range(copies - 1)]
        return {name: _in_turn([each[name] for each in sets]) for name in sets[0]}

    def _seconds(self, contender: Contender) -> float:
        if not self.on_gpu:
            start = time.perf_counter()
            contender()
            return time.perf_counter() - start
        # A lone short call would leave the card idle while Python prepares it, as no loop does.
        alone = _between_events(contender, 1)
        calls = 1 if self.quick else int(_BATCH_SECONDS / max(alone, 1e-5))
        return _between_events(contender, calls) if calls > 1 else alone

    def time(
        self, contenders: Mapping[str, Contender], rounds: int = 5, one_pool: bool = False
    ) -> dict[str, float]:
        """Median seconds. Contenders take turns, so that a noisy spell slows them all.

        Those with `one_pool` of threads need no pause between them, and so take short turns.
        """
        samples: dict[str, list[float]] = {name: [] for name in contenders}
        settle, length = (
            (0, _SHORT_ROUND_SECONDS)
            if self.on_gpu or one_pool
            else (_SETTLE_SECONDS, _ROUND_SECONDS)
        )
        for _ in range(1 if self.quick else rounds):
            for name, contender in contenders.items():
                if self.quick:
                    samples[name].append(self._seconds(contender))
                    continue
                if sum(samples[name]) > _ENOUGH_SECONDS and not one_pool:
                    continue
                time.sleep(settle)
                deadline = time.perf_counter() + length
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
        one_pool: bool = False,
    ) -> dict[str, float]:
        """Times each against the first. A yardstick, which has no error, returns None."""
        errors, working = {}, {}
        # CuPy and Triton have exceptions of their own, and no peer's should cost a card's time.
        excused = Exception if self.on_gpu else (RuntimeError, ImportError, NotImplementedError)
        for name, contender in contenders.items():  # this is the warm-up too
            try:
                result = contender()
            except excused as failure:
                if name.startswith("gradvar"):
                    raise
                self.note(
                    case, f"{name} failed", (str(failure) or repr(failure)).splitlines()[0][:100]
                )
                continue
            working[name] = contender
            errors[name] = error(result) if error and result is not None else None
            del result
        seconds = self.time(working, rounds, one_pool)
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

    def goal(
        self, case: str, name: str, value: float, unit: str, least: float = 0, most: float = 0
    ) -> None:
        """A figure and its goal: one of `least` and `most`. On a GPU, goals are for an H100."""
        goal, met = (f"<= {most:g}", value <= most) if most else (f">= {least:g}", value >= least)
        print(f"  {case}: {name}: {value:.4g} {unit}; the goal is {goal}", flush=True)
        self._save(case=case, name=name, value=value, unit=unit, goal=goal, met=bool(met))

    def lead(self, case: str, seconds: Mapping[str, float], least: float = 1) -> None:
        """The goal of beating every peer in a comparison. "plain ..." names a yardstick."""
        peers = [name for name in seconds if not name.startswith(("gradvar", "plain"))]
        best = min(peers, key=seconds.__getitem__)
        self.goal(case, f"over {best}", seconds[best] / seconds["gradvar"], "times", least=least)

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


_SETUP = """
def megabytes(field):
    return int(open("/proc/self/status").read().split(field)[1].split()[0]) * 1024 / 1e6
{setup}
"""
_PEAK = """
open("/proc/self/clear_refs", "w").write("5")  # resets the peak
before = megabytes("VmRSS:")
{work}
print(before, megabytes("VmHWM:"))
"""


def _sizes(setup: str, works: Sequence[str], **variables: str) -> list[tuple[float, float]]:
    program = _SETUP.format(setup=setup) + "".join(_PEAK.format(work=work) for work in works)
    command, environment = [sys.executable, "-c", program], os.environ | variables
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, env=environment).stdout
    pairs = (line.split() for line in printed.splitlines())
    return [(float(before), float(peak)) for before, peak in pairs]


def resident_megabytes(setup: str, work: str) -> tuple[float, float]:
    """In a new process: its size after `setup`, and its peak during `work`."""
    return _sizes(setup, [work])[0]


def growth_megabytes(setup: str, works: Sequence[str]) -> list[float]:
    """What each adds to one new process at its peak, with freed memory given back at once."""
    return [peak - before for before, peak in _sizes(setup, works, MALLOC_MMAP_THRESHOLD_="65536")]
