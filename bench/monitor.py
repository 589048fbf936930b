"""What `Monitor` adds to a forward and backward step, beside other ways to the same numbers."""

import contextlib
import copy
import cProfile
import functools
import itertools
import warnings
import weakref
from pathlib import Path
from typing import Any

import torch

import gradvar
from bench import monitor_peers as peers
from bench.harness import Contender, Run, growth_megabytes, relative_error
from bench.monitor_hooks import Hooks
from bench.monitor_models import CASES, Case, transformer
from bench.monitor_peers import Step

_GOAL_MODES = "gradvar", "gradvar, variances read", "gradvar, fused", "gradvar, fused, read"
MODES: dict[str, dict[str, bool]] = {
    "gradvar": {},
    "gradvar, variances": {"variance": True},
    "gradvar, fused": {"fused": True},
    "gradvar, fused, variances": {"fused": True, "variance": True},
}


def in_own_turns(monitor: Any, step: Step) -> Step:
    """A monitor reads every backward pass in its process, which would slow the other contenders."""
    pause = contextlib.ExitStack()
    pause.enter_context(monitor.paused())

    def own(*batch: Any) -> Any:
        pause.close()
        try:
            return step(*batch)
        finally:
            pause.enter_context(monitor.paused())

    weakref.finalize(own, monitor.close)  # or it would go on reading until it is collected
    return own


def monitored(case: Case, reads: bool = False, **options: Any) -> Step:
    """With `reads`, every variance is also read, which finishes it. It gives the sketches if
    there are any, and otherwise the squared norms."""
    model = copy.deepcopy(case.model)
    monitor, train = gradvar.torch.Monitor(model, **options), peers.plain(case, model)

    def step(inputs: Any, targets: Any) -> Any:
        train(inputs, targets)
        report = monitor.step()
        for each in report.parameters.values() if reads else ():
            _ = each.variance
        return report and (report.sketches if "sketch" in options else report.squared_norms)

    return in_own_turns(monitor, step)


def _hooked(case: Case, variance: bool) -> Step:
    model = copy.deepcopy(case.model)
    hooks, train = functools.cache(lambda: Hooks(model, variance)), peers.plain(case, model)
    return lambda *batch: (hooks(), train(*batch), hooks().step())[2]


def in_turn(case: Case, steps: dict[str, Step]) -> dict[str, Contender]:
    """Each call takes the next batch. The first, whose error is reported, takes the last."""

    def contender(step: Step) -> Contender:
        batches = itertools.cycle([case.batches[-1], *case.batches[:-1]])
        return lambda: step(*next(batches))

    return {name: contender(step) for name, step in steps.items()}


def case_for(run: Run, name: str, quick_rows: int = 2) -> Case:
    case = CASES[name]()

    def placed(tensor: Any) -> Any:
        if run.quick:
            tensor = tensor[:quick_rows]
            if tensor.ndim == 2 and not tensor.is_floating_point():  # text
                tensor = tensor[:, : max(tensor.shape[1] // 16, 2)].contiguous()
        return tensor.to(run.device)

    batches = [(placed(x), placed(y)) for x, y in case.batches]
    return case._replace(model=case.model.to(run.device), batches=batches)


def _measure(run: Run, name: str) -> None:
    case = case_for(run, name)
    steps = {"plain step": peers.plain(case), "gradvar, skipped step": monitored(case, every=10**9)}
    steps |= {mode: monitored(case, **options) for mode, options in MODES.items()}
    has_peers = bool(case.goals) and case.peers
    if case.goals:
        steps["gradvar, variances read"] = monitored(case, reads=True, variance=True)
        steps["gradvar, fused, read"] = monitored(case, reads=True, variance=True, fused=True)
    if has_peers:
        steps |= {"hooks": _hooked(case, False), "hooks, variances": _hooked(case, True)}
        steps["Opacus, ghost clipping"] = peers.ghost_clipping(case)
    error = functools.partial(relative_error, exact=case.exact_norms())
    rounds = 8 if case.autocast or not case.goals else 20
    seconds = run.compare(f"a step of {name}", in_turn(case, steps), error, rounds, one_pool=True)
    for mode, goal in zip(_GOAL_MODES, () if run.on_gpu else case.goals, strict=False):
        run.goal(name, mode, seconds[mode] / seconds["plain step"], "steps", most=goal)
    if name in ("GPT-2", "Llama"):
        _norm_layers(run, name, case)
    if name.startswith("GPT-2") and not run.quick:
        run.note(name, "calls of gradvar's Python", _python_calls(steps["gradvar"], case), "a step")
    if name in ("MLP", "LeNet"):
        # Apart, because their gigabytes of temporary arrays disturb the allocator for the others.
        libraries = {
            "plain step": steps["plain step"],
            "vmap, variances": peers.vmap(case),
            "Opacus, variances": peers.opacus(case),
            "BackPACK, variances": peers.backpack(case),
        }
        run.compare(f"other libraries on {name}", in_turn(case, libraries), error)
    if has_peers and not run.on_gpu and not run.quick:
        _memory(run, name, sum(p.nbytes for p in case.model.parameters()) / 1e6)


def _norm_layers(run: Run, name: str, case: Case) -> None:
    steps = {
        "plain step": peers.plain(case),
        "gradvar": monitored(case, parameters=lambda name: ".ln_" in name or "norm" in name),
    }
    title = f"the norm layers of {name}"
    seconds = run.compare(title, in_turn(case, steps), None, 30, one_pool=True)
    run.goal(title, "gradvar", seconds["gradvar"] / seconds["plain step"], "steps", most=1.04)


def _python_calls(step: Step, case: Case) -> int:
    """Of functions that gradvar defines, with a generator counted each time that it resumes."""
    with cProfile.Profile() as profile:
        step(*case.batches[0])
    package = str(Path(gradvar.__file__).parent)
    own = (each for each in profile.getstats() if not isinstance(each.code, str))
    return sum(each.callcount for each in own if each.code.co_filename.startswith(package))


def _memory(run: Run, name: str, weights: float) -> None:
    """The weights, and the most that a first step adds to them."""
    setup = f"from bench.monitor import *; case = CASES[{name!r}](); batch = case.batches[-1]\n"
    # Loading PyTorch's kernels is not the step's memory, so other copies of the model go first.
    setup += (
        "makers = [peers.plain, *(functools.partial(monitored, **m) for m in MODES.values())]\n"
    )
    setup += "[make(case)(*batch) for make in makers]; steps = [make(case) for make in makers]"
    plain, *others = growth_megabytes(setup, [f"steps[{i}](*batch)" for i in range(1 + len(MODES))])
    run.note(name, "peak memory of a plain step", weights + plain, "MB")
    for mode, growth in zip(MODES, others, strict=True):
        run.goal(
            name, f"memory, {mode}", (weights + growth) / (weights + plain), "times", most=1.25
        )


def _gpt2_small(run: Run) -> None:
    """In float32, and under autocast, as such a model is trained."""
    sizes = (300, 32, 2, 1, (4, 8)) if run.quick else (50257, 768, 12, 12, (8, 1024))
    with torch.device(run.device):
        case = transformer(*sizes)
    error = functools.partial(relative_error, exact=case.exact_norms())
    title = "Monitor on GPT-2 small's size"
    for label, each in (("float32", case), ("autocast", case._replace(autocast=True))):
        steps = {
            "plain step": peers.plain(each),
            "gradvar": monitored(each),
            "gradvar, fused": monitored(each, fused=True),
            "hooks": _hooked(each, False),
        }
        seconds = run.compare(
            f"{title}, {label}", in_turn(each, steps), None if each.autocast else error
        )
        for name, most in (("gradvar", 1.35), ("gradvar, fused", 1.15)):
            ratio = seconds[name] / seconds["plain step"]
            run.goal(title, f"{label}, {name}", ratio, "steps", most=most)
    variances = {
        "plain step": peers.plain(case),
        "gradvar, variances": monitored(case, variance=True),
        "gradvar, fused, variances": monitored(case, variance=True, fused=True),
        "hooks, variances": _hooked(case, True),
    }
    run.compare(f"{title}, with variances", in_turn(case, variances), error)


def main(run: Run) -> None:
    torch.manual_seed(0)
    warnings.filterwarnings("ignore", category=UserWarning)
    if run.on_gpu:
        _gpt2_small(run)
    for name in CASES:
        _measure(run, name)
