"""Sketches: the kernel, a monitored step, and other projections of the same gradients.

An error here is the root mean square of the squared norms' relative errors.
"""

import functools
import math
import warnings
from typing import Any

import torch

import gradvar
from bench import ceilings
from bench import monitor_peers as peers
from bench.harness import Run
from bench.inner import factors
from bench.monitor import case_for, in_turn, monitored
from bench.monitor_models import Case
from bench.sketch_peers import dense_projection, kronecker

_SIZE = 4096
_RANKS = 8, 16, 24, 32, 48, 64, 72, 80, 88, 96, 128, 192, 256


def _error(sketches: Any, exact: Any) -> float:
    return float((sketches.double().square().sum(-1) / exact - 1).square().mean().sqrt())


def _kernel(run: Run, rate: float, samples: int, length: int, rows: int, columns: int) -> None:
    """With no `length`, the gradients are an array. The ceiling counts the transforms' additions
    and a multiply-add for each draw."""
    normal = functools.partial(torch.randn, device=run.device)
    side = math.isqrt(_SIZE)
    left, right = (normal(each, side).sign_() / math.sqrt(side) for each in (rows, columns))
    if length:
        arrays = normal(samples, length, columns), normal(samples, length, rows)
        grads, title = gradvar.per_sample.dense(*arrays), f"factors, T = {length}"
        work = length * (rows * math.log2(rows) + columns * math.log2(columns) + _SIZE)
    else:
        arrays = (grads := normal(samples, rows, columns),)
        title, work = "an array", rows * columns * (math.log2(_SIZE) + 1)

    def by_kronecker() -> Any:
        return ((arrays[1] @ left).mT if length else left.T).matmul(arrays[0] @ right).flatten(1)

    contenders = {
        "gradvar": lambda: gradvar.sketch(grads, _SIZE),
        "Kronecker, of that size": by_kronecker,
        "plain sum of the input": lambda: [each.sum() for each in arrays] and None,
    }
    title = f"sketch of {title}, {samples} x {rows} x {columns}"
    error = functools.partial(_error, exact=gradvar.squared_norms(grads))
    seconds = run.compare(title, contenders, error, 30, one_pool=True)
    run.note(
        title, "of the arithmetic's peak", 100 * samples * work / seconds["gradvar"] / rate, "%"
    )


def _matching_rank(run: Run, name: str, case: Case, exact: Any) -> int:
    """The least at which Kronecker hooks are as accurate as a sketch, over several draws."""
    draws, grads = range(1 if run.quick else 16), factors(case)
    own = _error(torch.stack([gradvar.sketch(grads, _SIZE, seed=seed) for seed in draws]), exact)
    run.note(name, "error of a sketch", own)
    for rank in _RANKS[: 1 if run.quick else None]:
        rows = torch.stack([kronecker(case, rank, False)(*case.batches[0]) for _ in draws])
        if (error := _error(rows, exact)) <= own:
            break
    run.note(name, f"error of Kronecker hooks of rank {rank}, in {rows.shape[-1]} numbers", error)
    return rank


def _model(run: Run, name: str) -> None:
    case = case_for(run, name)
    exact, size = case.exact_norms(), 16 if run.quick else _SIZE
    rank, error = _matching_rank(run, name, case, exact), functools.partial(_error, exact=exact)
    snr_alone = monitored(case)
    steps = {
        "plain step": peers.plain(case),
        "gradvar, SNR alone": lambda *batch: (snr_alone(*batch), None)[1],
        "gradvar": monitored(case, sketch=size),
        "gradvar, fused": monitored(case, sketch=size, fused=True),
        "Kronecker hooks, no SNR": kronecker(case, rank, True),
    }
    title = f"sketches in a step of {name}"
    seconds = run.compare(title, in_turn(case, steps), error, 40, one_pool=True)
    if name == "GPT-2":
        alone, whole = (
            seconds[n] / seconds["plain step"] for n in ("gradvar, SNR alone", "gradvar")
        )
        run.goal(title, "gradvar", whole, "steps", most=1.35)
        run.goal(title, "over the SNR alone", whole - alone, "steps", most=0.15)

    steps = {
        "gradvar": lambda *_: gradvar.sketch(factors(case), size),
        "plain step": steps["plain step"],
        "Kronecker hooks": kronecker(case, rank, False),
    }
    title = f"sketches of {name}, without training"
    run.lead(title, run.compare(title, in_turn(case, steps), error, 40, one_pool=True))
    steps = {"gradvar": steps["gradvar"], "vmap and a projection": dense_projection(case, size)}
    run.lead(title, run.compare(title, in_turn(case, steps), error), 20)


def main(run: Run) -> None:
    torch.manual_seed(0)
    warnings.filterwarnings("ignore", category=UserWarning)
    rate = ceilings.multiply_add_rate(run)
    shapes = [(8, 128, 1024, 256), (4, 128, 50257, 768), (256, 1, 1024, 784), (8, 0, 2048, 2048)]
    for shape in [(2, 3, 70, 70), (2, 0, 9, 9)] if run.quick else shapes:
        _kernel(run, rate, *shape)
    for name in ("MLP",) if run.quick else ("GPT-2", "MLP"):
        _model(run, name)
