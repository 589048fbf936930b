"""Runs gradvar beside its peers, prints a table and writes JSON."""

import argparse
import importlib
import os
import platform
import sys
import traceback
from importlib.metadata import version
from pathlib import Path
from typing import Any

from bench.harness import Run
from gradvar._backend import _native
from gradvar._backend.runtimes import working_runtime

SUITES = (
    "parity",
    "classes",
    "closed_form",
    "targets",
    "fwht",
    "reductions",
    "per_sample",
    "fused",
    "normalization",
    "monitor",
    "samples",
    "launches",
    "loops",
    "compiled",
    "noise_scale",
    "inner",
    "sketch",
    "influence",
    "jax_step",
    "critical_batch",
)


def _machine(device: str) -> dict[str, Any]:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
    isa, threads = _native.cpu_settings()
    machine = {"cpu": models[0] if models else platform.machine(), "isa": isa, "threads": threads}
    if device != "cpu":
        import torch

        machine["gpu"] = torch.cuda.get_device_name(device)
        machine["launcher"] = working_runtime().name
    return machine | {name: version(name) for name in ("gradvar", "numpy", "torch")}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument(
        "suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)}; default: all"
    )
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--json", type=Path, help="default: bench-DEVICE.json")
    parser.add_argument("--quick", action="store_true", help="tiny sizes: checks that it all runs")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"no suite is called {', '.join(unknown)}")
    # Or JAX would take three quarters of a GPU's memory from the other contenders.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    output = options.json or Path(f"bench-{options.device}.json")
    run = Run(options.device, options.quick, output, _machine(options.device))
    print(*(f"{name}: {value}" for name, value in run.machine.items()), sep=", ")
    failed = False
    for suite in options.suites or SUITES:
        try:
            importlib.import_module(f"bench.{suite}").main(run)
        except Exception:  # one broken suite should not cost the others their results
            traceback.print_exc()
            failed = True
    return int(failed)


sys.exit(main())
