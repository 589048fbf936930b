"""The Walsh-Hadamard transform, beside fht-cpu with as many threads and a plain copy."""

import os
from typing import Any
from unittest import mock

import numpy as np
import torch

import gradvar
from bench import ceilings
from bench.harness import Contender, Run, relative_error
from gradvar.reference import fwht as reference


def _in_place(transform: Any, x: Any) -> Contender:
    """The first call, whose error is reported, sees x. Repeated calls would overflow, so the timed
    ones see zeros in the same memory; additions take as long on those."""
    own, calls = x.copy(), 0

    def contender() -> Any:
        nonlocal calls
        calls += 1
        transform(own)
        if calls > 1:
            return own
        result = own.copy()
        own.fill(0)
        return result

    return contender


def _fht_cpu(x: Any, threads: int, out: Any = None) -> Any:
    import fht_cpu

    # Its threads share out rows, so a single vector gets one whatever is asked.
    return fht_cpu.fht(x, out=out, num_threads=threads)


def _on_cpu(run: Run, shape: tuple[int, ...], dtype: str, threads: int) -> None:
    x = np.random.default_rng(0).standard_normal(shape, dtype)
    exact, out = torch.from_numpy(reference.fwht(x)), np.empty_like(x)
    source, target = torch.from_numpy(x), torch.from_numpy(out)
    label = f"{' x '.join(map(str, shape))} {dtype}, {threads} thread{'s' * (threads > 1)}"
    cases: dict[str, dict[str, Contender]] = {
        "in place": {
            "gradvar": _in_place(lambda own: gradvar.fwht(own, out=own), x),
            "fht-cpu": _in_place(lambda own: _fht_cpu(own, threads), x),
        },
        "into out": {
            "gradvar": lambda: gradvar.fwht(x, out=out),
            "fht-cpu": lambda: _fht_cpu(x, threads, out),
        },
    }

    def plain_copy() -> None:
        np.copyto(out, x) if threads == 1 else target.copy_(source)

    with mock.patch.dict(os.environ, GRADVAR_NUM_THREADS=str(threads)):
        for mode, contenders in cases.items():
            run.compare(
                f"fwht {mode}, {label}",
                {**contenders, "plain copy": plain_copy},
                lambda got: relative_error(got, exact),
                rounds=3,
            )


def _on_gpu(run: Run, rows: int, bits: int, dtype: str) -> None:
    x = torch.randn(rows, 2**bits, device=run.device).to(getattr(torch, dtype))
    exact = torch.from_numpy(reference.fwht(x[-1].double().cpu().numpy())).to(run.device)
    case = f"fwht, {rows} x 2^{bits} {dtype}"

    def contenders_for(x: torch.Tensor, out: torch.Tensor) -> dict[str, Contender]:
        return {
            "gradvar": lambda: gradvar.fwht(x, out=out),
            "plain copy": lambda: (out.copy_(x), None)[1],
        }

    contenders = run.rotated(contenders_for, x, torch.empty_like(x))
    seconds = run.compare(case, contenders, lambda got: relative_error(got[-1], exact), rounds=3)
    copies = seconds["gradvar"] / seconds["plain copy"]
    if bits <= 15:
        run.goal(case, "share of copy bandwidth", 100 / copies, "%", least=80)
    else:
        run.goal(case, "time", copies, "copies", most=3)


def main(run: Run) -> None:
    shrink = 8 if run.quick else 0
    if run.on_gpu:
        # 2^28 elements outlast the Python around a launch.
        for dtype in ("float32", "float16", "float64"):
            for bits in range(8, 16) if dtype == "float32" else (8, 12, 15):
                _on_gpu(run, 2 ** (28 - shrink - bits), bits, dtype)
            for rows in (1, 16):
                _on_gpu(run, rows, 24 - shrink, dtype)
        return
    for threads in sorted({1, ceilings.threads()}):
        for dtype in ("float32", "float64"):
            for shape in ((1024 >> shrink, 2**12), (2**20 >> shrink,), (2**24 >> shrink,)):
                _on_cpu(run, shape, dtype, threads)
