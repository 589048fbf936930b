"""The noise scale beside the true critical batch size. It takes over an hour, on a CPU."""

import math
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import nn

import gradvar
from bench.critical_sweep import SEEDS, Training, Tuned, critical_size, sweep
from bench.critical_tasks import TASKS, Task
from bench.harness import Run

_STAGES = "early", "late"
_USUAL_SIZE, _READ_SIZES = 32, (8, 32, 128)
_PLAIN, _NORMS = "plain", "norm layers"
_LABELS = _PLAIN, "power=0.5", "power=1", _NORMS


class Result(NamedTuple):
    """`readings` has the noise scales by the run's batch size and the monitor's label."""

    title: str
    tuned: list[Tuned]
    critical: float
    fewest: float
    readings: dict[int, dict[str, float]]


def _options(training: Training) -> dict[str, dict[str, Any]]:
    model, optimizer = training.model, training.optimizer
    trained = [name for name, each in model.named_parameters() if each.requires_grad]
    options: dict[str, dict[str, Any]] = {_PLAIN: {"parameters": trained}}
    if isinstance(optimizer, torch.optim.Adam):
        options |= {f"power={p}": {"optimizer": optimizer, "power": p} for p in (0.5, 1)}
    norms = {n: m for n, m in model.named_modules() if isinstance(m, nn.LayerNorm | nn.GroupNorm)}
    for layer in norms.values():
        layer.requires_grad_()  # under LoRA the optimizer still leaves them as they are
    if norms:
        options[_NORMS] = {"parameters": lambda name: name.rpartition(".")[0] in norms}
    return options


def noise_scales(task: Task, tuned: Tuned) -> dict[str, float]:
    """What the tuned runs' own monitors show: the median over the steps, and then the seeds."""
    medians: dict[str, list[float]] = {}
    for seed, steps in zip(SEEDS, tuned.steps, strict=True):
        training = Training(task, tuned.rate, seed)
        with ExitStack() as stack:
            monitors = {
                label: stack.enter_context(gradvar.torch.Monitor(training.model, **options))
                for label, options in _options(training).items()
            }
            for _ in training.steps(tuned.size, math.ceil(steps)):
                for monitor in monitors.values():
                    monitor.step()
        for label, monitor in monitors.items():
            medians.setdefault(label, []).append(float(np.median(monitor.history["noise_scale"])))
    return {label: float(np.median(each)) for label, each in medians.items()}


def _study(run: Run, title: str, task: Task, goal: float) -> Result:
    tuned = []
    for each in sweep(task, goal):
        tuned.append(each)
        run.note(title, f"size {each.size}, rate {each.rate:.3g}", np.mean(each.steps), "steps")
    sizes, steps = [each.size for each in tuned], np.array([each.steps for each in tuned])
    critical, fewest = critical_size(sizes, steps.mean(1))
    by_seed = [critical_size(sizes, each)[0] for each in steps.T]
    run.note(title, "critical batch size", critical, "samples")
    run.note(title, "the same by seed", f"{min(by_seed):.0f} to {max(by_seed):.0f}", "samples")
    readings = {each.size: noise_scales(task, each) for each in tuned if each.size in _READ_SIZES}
    for size, found in readings.items():
        for label, value in found.items():
            run.note(title, f"noise scale at size {size}, {label}", value, "samples")
    return Result(title, tuned, critical, fewest, readings)


def _summarise(run: Run, results: list[Result]) -> None:
    """The powers are compared on the tasks that have them."""
    adaptive = [each for each in results if "power=1" in each.readings[_USUAL_SIZE]]
    for size in results[0].readings:
        for group, chosen in (("Adam", adaptive), ("all", results)):
            for label in _LABELS if chosen is adaptive else (_PLAIN, _NORMS):
                readings = [(each.readings[size].get(label), each.critical) for each in chosen]
                if logs := [math.log(found / truth) for found, truth in readings if found]:
                    case = f"{group}, size {size}, {label}"
                    run.note(case, "mean ratio to the critical size", math.exp(np.mean(logs)))
                    run.note(case, "mean miss", math.exp(np.mean(np.abs(logs))), "times")
                    run.goal(case, "worst miss", math.exp(np.max(np.abs(logs))), "times", most=2)


def _plot(results: list[Result], path: Path) -> None:
    figure = Figure(figsize=(10, 0.6 + 2.2 * math.ceil(len(results) / 4)), layout="constrained")
    handles = {}
    for number, (title, tuned, critical, fewest, readings) in enumerate(results, 1):
        axes = figure.add_subplot(math.ceil(len(results) / 4), 4, number)
        sizes = np.geomspace(tuned[-1].size, tuned[0].size)
        axes.loglog(sizes, fewest * (1 + critical / sizes), color="grey", linewidth=1)
        axes.loglog([t.size for t in tuned], [np.mean(t.steps) for t in tuned], "k.")
        handles["critical batch size"] = axes.axvline(critical, color="black", linestyle="--")
        for label, value in readings[_USUAL_SIZE].items():
            handles[label] = axes.axvline(value, color=f"C{_LABELS.index(label)}", linewidth=1)
        axes.minorticks_off()
        axes.set_title(title, fontsize="small")
    figure.supxlabel("batch size")
    figure.supylabel("steps to the loss, at the best learning rate")
    figure.legend(handles.values(), handles, loc="outside upper center", ncols=5, frameon=False)
    figure.savefig(path, dpi=100)


def main(run: Run) -> None:
    tasks, threads = TASKS, torch.get_num_threads()
    if run.quick:
        tasks = {"Digits, Adam": TASKS["Digits, Adam"]._replace(goals=(0.6, 0.3), sizes=(32, 128))}
    torch.set_num_threads(1)  # the models are tiny, and the steps then repeat to the bit
    try:
        results = [
            _study(run, f"{name}, {stage}", task, goal)
            for name, task in tasks.items()
            for stage, goal in zip(_STAGES, task.goals, strict=True)
        ]
    finally:
        torch.set_num_threads(threads)
    _summarise(run, results)
    _plot(results, run.output.with_name("batch-size.png"))
