"""Builds gradvar offline, then tests, sanitizes and times it on this machine's GPU."""

import argparse
import contextlib
import importlib.util
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bench import GPU_SUITES

ROOT = Path(__file__).parents[1]
WORK = ROOT / "build/check-gpu"  # kept, so that a second run compiles only what changed
PARTS = ("tests", "memcheck", "racecheck", "bench")

_BUILD_SHARE = 0.5  # of the whole time, at most
_CHECK_SHARE = (
    0.5  # of what the build leaves, if benchmarks follow; otherwise the checks get it all
)
_GRACE_SECONDS = 4  # for an interrupted pytest to print its failures
_LARGEST_ERROR = 1e-3  # past it, a benchmark timed a wrong result

# An editable install comes before PYTHONPATH, and would be tested in place of this build.
_SITECUSTOMIZE = """import sys
sys.meta_path[:] = [f for f in sys.meta_path if "gradvar" not in type(f).__module__]
"""


@dataclass
class Check:
    """Runs commands against one deadline, and keeps summary.txt up to date."""

    output: Path
    deadline: float
    environment: dict[str, str]
    rows: dict[str, str] = field(default_factory=dict)
    results: dict[str, Any] = field(default_factory=lambda: {"results": []})
    failed: bool = False

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic() - _GRACE_SECONDS - 1

    def run(self, name: str, command: Sequence[Any], limit: float, log: str = "") -> bool:
        path, start = self.output / f"{log or name}.log", time.monotonic()
        with path.open("a") as file:
            print("$", *command, file=file, flush=True)
            first = file.tell()
            outcome = self._outcome(command, min(limit, self.seconds_left), file)
        text = path.read_bytes()[first:].decode(errors="replace")
        counts = re.findall(r"^(\d+ [a-z]+.*) in [\d.]+s|^=+ (.* SUMMARY: .*)", text, re.M)
        if outcome == "ok" and "pytest" in command and " passed" not in text:
            outcome = "FAILED"  # a sanitizer can exit with 0 without having run its program
        detail = "; ".join(map("".join, counts[-2:]))
        if outcome != "ok" and not detail:
            detail = text.strip().rpartition("\n")[2]
        row = f"{name:<20}{outcome:<10}{time.monotonic() - start:>4.0f} s  {detail[:110]}".rstrip()
        print(row, flush=True)
        self.rows[name] = row
        self.failed |= outcome != "ok"
        self.save()
        return outcome == "ok"

    def _outcome(self, command: Sequence[Any], limit: float, log: Any) -> str:
        if limit <= 0:
            return "NO TIME"
        try:
            process = subprocess.Popen(
                command, cwd=ROOT, env=self.environment, stdout=log, stderr=log, process_group=0
            )
        except OSError as error:
            print(error, file=log)
            return "MISSING"
        try:
            return "FAILED" if process.wait(limit) else "ok"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE_SECONDS)
            return "TIMED OUT"
        finally:  # a worker left on the GPU would slow the benchmarks
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def add_results(self, path: Path) -> None:
        with contextlib.suppress(FileNotFoundError, json.JSONDecodeError):  # killed as it wrote
            found = json.loads(path.read_text())
            self.results = {**found, "results": self.results["results"] + found["results"]}
            (self.output / "bench.json").write_text(json.dumps(self.results, indent=1))
        self.failed |= any(map(_is_wrong, self.results["results"]))
        self.save()

    def summary(self) -> str:
        lines = [*self.rows.values(), ""]
        lines += [", ".join(f"{k}: {v}" for k, v in self.results.get("machine", {}).items())]
        absent = set()
        # Several suites measure the same ceiling.
        records = {f"{r['case']}: {r['name']}": r for r in self.results["results"]}
        for label, record in records.items():
            if _is_wrong(record):
                lines.append(f"{label}: WRONG, with a relative error of {record['error']:.1e}")
            elif record["name"].endswith(" failed"):
                absent.add(record["name"].removesuffix(" failed"))
            elif "goal" in record or record["case"] == "ceiling":
                verdict = {True: "met", False: "MISSED", None: ""}[record.get("met")]
                value = f"{record['value']:>10.4g} {record['unit']:<8}"
                lines.append(f"{label:<68}{value}{record.get('goal', ''):<9}{verdict}".rstrip())
        if absent:
            lines.append(f"peers that did not run: {'; '.join(sorted(absent))}")
        return "\n".join(lines).strip() + "\n"

    def save(self) -> None:
        (self.output / "summary.txt").write_text(self.summary())


def _is_wrong(record: dict[str, Any]) -> bool:
    error = record.get("error")
    return record["name"].startswith("gradvar") and error is not None and not error < _LARGEST_ERROR


def _architectures() -> str:
    """Of the cards here: compiling for these alone takes a third of the time."""
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    try:
        listed = subprocess.run(query, capture_output=True, text=True, timeout=20).stdout
    except (OSError, subprocess.TimeoutExpired):
        listed = ""
    found = {"".join(pair) for pair in re.findall(r"^(\d+)\.(\d)$", listed, re.M)}
    return ";".join(sorted(found)) or "90"


def _build(check: Check, limit: float) -> bool:
    site, architectures = WORK / "site", _architectures()
    for name, cuda in (("build", "ON"), ("build without nvcc", "OFF")):  # CuPy's launcher is left
        shutil.rmtree(site, ignore_errors=True)
        command = [
            *(sys.executable, "-m", "pip", "install", "-v", "--no-index", "--no-deps"),
            *("--no-build-isolation", "--target", site, ".", f"-Cbuild-dir={WORK / cuda}"),
            f"-Ccmake.define.GRADVAR_CUDA={cuda}",
            f"-Ccmake.define.CMAKE_CUDA_ARCHITECTURES={architectures}",
        ]
        if check.run(name, command, limit, log="build"):
            (site / "sitecustomize.py").write_text(_SITECUSTOMIZE)
            return True
    return False


def _checks(selection: str | None) -> dict[str, list[str]]:
    pytest = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "--require-gpu", "--tb=short"]
    pytest += ["-p", "no:cacheprovider"]
    workers = min(6, len(os.sched_getaffinity(0)) // 2)
    tests = [*pytest, "--continue-on-collection-errors", "--durations=5"]
    tests += [f"-n{workers}"] if workers > 1 and importlib.util.find_spec("xdist") else []
    tests += ["-k", selection] if selection else []
    # gradvar's own arrays come from the driver, so the sanitizer knows where each of them ends.
    short_set = [*pytest, "tests/gpu/test_every_kernel.py", "-k", "native"]
    sanitizer = ["compute-sanitizer", "--error-exitcode=1", "--print-limit=20"]
    return {
        "tests": tests,
        "memcheck": [*sanitizer, "--tool=memcheck", "--padding=256", *short_set],
        "racecheck": [*sanitizer, "--tool=racecheck", *short_set],
    }


def _benchmark(check: Check, suites: Sequence[str], quick: bool) -> None:
    """A process each, because a fault in a kernel leaves its process no use of the GPU."""
    for index, suite in enumerate(suites):
        path = WORK / f"{suite}.json"
        path.unlink(missing_ok=True)
        command = [sys.executable, "-m", "bench", suite, "--device", "cuda", "--json", path]
        # A suite may take twice its share, so one that hangs leaves time for the others.
        limit = check.seconds_left * 2 / (len(suites) - index + 1)
        check.run(f"bench {suite}", command + ["--quick"] * quick, limit, log="bench")
        check.add_results(path)


def _environment() -> dict[str, str]:
    def joined(*paths: Any) -> str:
        return os.pathsep.join(str(path) for path in paths if path)

    nvcc = shutil.which("nvcc")
    toolkits = [nvcc and Path(nvcc).resolve().parent, "/usr/local/cuda/bin"]
    return {
        **os.environ,
        "PATH": joined(Path(sys.executable).parent, os.environ.get("PATH"), *toolkits),
        "PYTHONPATH": joined(WORK / "site", os.environ.get("PYTHONPATH")),
        "PYTHONUNBUFFERED": "1",
    }


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.check_gpu", description=__doc__)
    parser.add_argument(
        "parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS + GPU_SUITES)}; default: all"
    )
    parser.add_argument("--output", type=Path, default=Path("gpu-results"), help="a directory")
    parser.add_argument("--seconds", type=float, default=480, help="the limit on the whole run")
    parser.add_argument("-k", metavar="EXPRESSION", help="selects tests, as in pytest")
    parser.add_argument("--quick", action="store_true", help="benchmarks at tiny sizes")
    options = parser.parse_args()
    if unknown := set(options.parts) - {*PARTS, *GPU_SUITES}:
        parser.error(f"no part is called {', '.join(unknown)}")
    parts = options.parts or PARTS

    # A shell's background jobs ignore SIGINT, and the children would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    options.output.mkdir(parents=True, exist_ok=True)
    for name in ("bench.json", *(f"{part}.log" for part in ("build", *PARTS))):
        (options.output / name).unlink(missing_ok=True)
    check = Check(options.output, time.monotonic() + options.seconds, _environment())
    if _build(check, _BUILD_SHARE * options.seconds):
        suites = [suite for suite in GPU_SUITES if "bench" in parts or suite in parts]
        limit = check.seconds_left * (_CHECK_SHARE if suites else 1)
        wanted = [item for item in _checks(options.k).items() if item[0] in parts]
        with ThreadPoolExecutor() as pool:  # these time nothing, so they can share the card
            list(pool.map(lambda item: check.run(*item, limit), wanted))
        _benchmark(check, suites, options.quick)
    print(f"\n{check.summary()}\nThe logs are in {options.output}")
    return int(check.failed)


if __name__ == "__main__":
    sys.exit(main())
