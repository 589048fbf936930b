"""What `Monitor` adds to the step of a model under torch.compile, with Inductor and one graph."""

import copy
import functools
import time
import warnings
from typing import Any

import torch

import gradvar
from bench import monitor_peers as peers
from bench.harness import Run, relative_error
from bench.monitor import case_for, in_own_turns, in_turn, monitored
from bench.monitor_models import Case
from bench.monitor_peers import Step

_MODELS = ("MLP", "LeNet", "GPT-2", "Llama", "GPT-2, new lengths", "T5", "sequence classifier")


def _compiled(case: Case, **options: Any) -> Step:
    """With a monitor if there are options. It is warm when this returns."""
    model = torch.compile(copy.deepcopy(case.model), fullgraph=True)
    train = peers.plain(case, model)
    monitor = gradvar.torch.Monitor(model, **options) if options else None

    def step(inputs: Any, targets: Any) -> Any:
        train(inputs, targets)
        report = monitor and monitor.step()
        return report.squared_norms if report else None

    for batch in case.batches[:2]:  # a second length makes it dynamic
        step(*batch)
    return in_own_turns(monitor, step) if monitor else step


def _measure(run: Run, name: str) -> None:
    torch.compiler.reset()
    case, start = case_for(run, name), time.perf_counter()
    steps = {"plain step": _compiled(case)}
    plain_seconds = time.perf_counter() - start
    steps["gradvar"] = _compiled(case, variance=False)
    further = time.perf_counter() - start - plain_seconds
    steps |= {
        "gradvar, variances": _compiled(case, variance=True),
        "gradvar, skipped step": _compiled(case, every=10**9),
        "plain step again": _compiled(case),  # shows the noise
        "plain step, not compiled": peers.plain(case),
        "gradvar, not compiled": monitored(case),
    }
    error = functools.partial(relative_error, exact=case.exact_norms())
    title = f"a compiled step of {name}"
    seconds = run.compare(title, in_turn(case, steps), error, rounds=60, one_pool=True)
    for mode, goal in (("gradvar", 1.25), ("gradvar, skipped step", 1.02)):
        run.goal(title, mode, seconds[mode] / seconds["plain step"], "steps", most=goal)
    run.note(title, "compiling the plain step", plain_seconds, "s")
    run.note(title, "compiling the measured one too", further, "s")


def main(run: Run) -> None:
    torch.manual_seed(0)
    warnings.filterwarnings("ignore", category=UserWarning)
    for name in _MODELS[: 1 if run.quick else None]:
        _measure(run, name)
