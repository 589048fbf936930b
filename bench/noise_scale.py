"""What the noise scale costs: from whole batches, with an optimizer, its history, and `scale=`."""

import copy
import functools
import gc
import tracemalloc
import warnings
from typing import Any

import torch

import gradvar
from bench.harness import Run, relative_error
from bench.monitor import case_for, in_own_turns, in_turn
from bench.monitor_models import Case
from bench.monitor_peers import Step
from gradvar import per_sample

_MODELS = ("MLP", "LeNet", "GPT-2", "Llama", "T5")
_PASSES = 4


def _training(case: Case, passes: int, options: dict[str, Any] | None = None) -> Step:
    """Accumulated passes, and Adam's step. With a rate of 0 the weights stay as they are."""
    model = copy.deepcopy(case.model)
    optimizer = torch.optim.Adam(model.parameters(), lr=0, fused=True)
    own = {"optimizer": optimizer} if options and options.get("optimizer") else {}
    monitor = options is not None and gradvar.torch.Monitor(model, **options | own)

    def step(inputs: Any, targets: Any) -> None:
        optimizer.zero_grad()
        for shift in range(passes):  # equal batches would have no noise
            case.loss(model, inputs, targets.roll(shift, 0)).backward()
        if monitor:
            monitor.step()
        optimizer.step()

    step(*case.batches[0])  # Adam then has a second moment
    return in_own_turns(monitor, step) if monitor else step


def _steps(run: Run, name: str) -> None:
    case = case_for(run, name)
    steps = {
        "plain step": _training(case, _PASSES),
        "gradvar, batches": _training(case, _PASSES, {"unit": "batch"}),
        "gradvar, batches, Adam's": _training(case, _PASSES, {"unit": "batch", "optimizer": True}),
        "plain step again": _training(case, _PASSES),  # shows the noise
    }
    title = f"{_PASSES} passes of {name}"
    seconds = run.compare(title, in_turn(case, steps), None, rounds=20, one_pool=True)
    ratio = seconds["gradvar, batches"] / seconds["plain step"]
    run.goal(title, "gradvar, batches", ratio, "steps", most=1.05)
    steps = {
        "plain step": _training(case, 1),
        "gradvar": _training(case, 1, {}),
        "gradvar, Adam's": _training(case, 1, {"optimizer": True}),
        "gradvar, Adam's, fused": _training(case, 1, {"optimizer": True, "fused": True}),
    }
    title = f"one pass of {name}"
    seconds = run.compare(title, in_turn(case, steps), None, rounds=20, one_pool=True)
    if name in ("GPT-2", "Llama"):
        ratio = seconds["gradvar, Adam's"] / seconds["plain step"]
        run.goal(title, "gradvar, Adam's", ratio, "steps", most=1.3)


def _norms(gradients: Any) -> Any:
    return torch.linalg.vector_norm(gradients.flatten(1), dim=1) ** 2


def _scaled_layer(run: Run, count: int, length: int, inputs: int, outputs: int) -> None:
    x, delta = (torch.randn(count, length, n, device=run.device) for n in (inputs, outputs))
    scale = torch.rand(outputs, inputs, device=run.device)

    def by_hand() -> Any:
        if length == 1:
            return (x[:, 0].square() @ scale.square().T * delta[:, 0].square()).sum(1)
        step = max(1, 2**21 // scale.numel())
        chunks = zip(delta.split(step), x.split(step), strict=True)
        return torch.cat([_norms((d.mT @ a).mul_(scale)) for d, a in chunks])

    exact = torch.cat(
        [_norms((d.double().T @ a.double() * scale)[None]) for d, a in zip(delta, x, strict=True)]
    )
    contenders = {
        "gradvar": lambda: gradvar.squared_norms(per_sample.dense(x, delta), scale=scale),
        "by hand": by_hand,
    }
    title = f"scaled norms, {count} x {length}, {inputs} to {outputs}"
    run.compare(title, contenders, functools.partial(relative_error, exact=exact), 20, True)


def _scaled_array(run: Run, count: int, width: int) -> None:
    rows, scale = torch.randn(count, width, device=run.device), torch.rand(width, device=run.device)
    contenders = {
        "gradvar": lambda: gradvar.squared_norms(rows, scale=scale),
        "by hand": lambda: torch.cat([_norms(each * scale) for each in rows.split(4)]),
    }
    error = functools.partial(relative_error, exact=_norms(rows.double() * scale))
    run.compare(f"scaled norms, array of {count} x {width}", contenders, error, 20, True)


def _history(run: Run, window: int | None) -> None:
    """What a monitor keeps for each further step."""
    layer, steps = torch.nn.Linear(8, 1, device=run.device), 50 if run.quick else 5000
    tracemalloc.start()
    with gradvar.torch.Monitor(layer, window=window) as monitor:
        held = []
        for _ in range(2):  # the first round fills the caches
            for _ in range(steps):
                layer(torch.randn(4, 8, device=run.device)).square().mean().backward()
                monitor.step()
            gc.collect()
            held.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    run.goal(f"history, window={window}", "a step", (held[1] - held[0]) / steps, "bytes", most=200)


def main(run: Run) -> None:
    torch.manual_seed(0)
    warnings.filterwarnings("ignore", category=UserWarning)
    shrink = 16 if run.quick else 1
    for count, length, inputs, outputs in [
        (256, 1, 1024, 1024),
        (32, 64, 128, 512),
        (8, 256, 768, 768),
    ]:
        _scaled_layer(run, count, length, inputs // shrink, outputs)
    _scaled_array(run, 256, 2**18 // shrink)
    for window in (20, None):
        _history(run, window)
    for name in _MODELS[: 1 if run.quick else None]:
        _steps(run, name)
