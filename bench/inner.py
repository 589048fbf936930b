"""Clipped sums, inner products and Gram matrices, each starting from the model and the batch."""

import copy
import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import gradvar
from bench import monitor_peers as peers
from bench.harness import Run, growth_megabytes, relative_error
from bench.monitor import case_for
from bench.monitor_models import Case


def _losses(outputs: Any, targets: Any) -> Any:
    each = functional.cross_entropy(outputs.flatten(0, -2), targets.flatten(), reduction="none")
    return each.view(len(targets), -1).mean(1)


def factors(case: Case) -> Any:
    return gradvar.torch.per_sample_gradients(case.model, _losses, *case.batches[0])


def _one_by_one(case: Case) -> Any:
    """The gradients as rows, from a float64 backward pass for each sample."""
    wide = copy.deepcopy(case.model).double()
    for x, y in zip(*case.batches[0], strict=True):
        loss = case.loss(wide, (x.double() if x.is_floating_point() else x)[None], y[None])
        yield _flat(torch.autograd.grad(loss, list(wide.parameters())))


def _flat(tensors: Any) -> Any:
    return torch.cat([each.flatten() for each in tensors])


def _ghost_clipping(case: Case, max_norm: float) -> Callable[[], None]:
    """Both passes. With tied weights apart its sum is another one, and so has no error here."""
    wrapped = functools.cache(lambda: peers.ghost_module(case))

    def step() -> None:
        model, (inputs, targets) = wrapped(), case.batches[0]
        model.enable_hooks()
        model.zero_grad()
        losses = _losses(model(inputs), targets)
        losses.mean().backward(retain_graph=True)
        weights = (max_norm / model.get_norm_sample().detach()).clamp(max=1)
        model.zero_grad()
        model.disable_hooks()
        (weights @ losses).backward()

    return step


def _clipping(run: Run, name: str, case: Case, goal: float) -> None:
    limit, plain = float(case.exact_norms().median().sqrt()), peers.plain(case)
    exact = sum(row * min(1, limit / float(row.norm())) for row in _one_by_one(case))
    contenders = {
        "plain step": lambda: plain(*case.batches[0]),
        "gradvar": lambda: gradvar.clipped_sum(factors(case), limit),
        "Opacus, ghost clipping": _ghost_clipping(case, limit),
    }
    title = f"clipped sum, {name}"
    seconds = run.compare(
        title, contenders, lambda total: relative_error(_flat(total.values()), exact), 20, True
    )
    run.goal(title, "gradvar", seconds["gradvar"] / seconds["plain step"], "steps", most=goal)


def _dot(run: Run, name: str, case: Case) -> None:
    values = {key: p.detach() for key, p in case.model.named_parameters()}
    direction = {key: torch.randn_like(value) for key, value in values.items()}
    (inputs, targets), plain, held = case.batches[0], peers.plain(case), factors(case)

    def losses(parameters: Any) -> Any:
        return _losses(torch.func.functional_call(case.model, parameters, inputs), targets)

    def forward_mode() -> Any:
        with sdpa_kernel(SDPBackend.MATH):  # the others have no forward derivative
            return torch.func.jvp(losses, (values,), (direction,))[1]

    flat = _flat(direction.values()).double()
    exact = torch.stack([row @ flat for row in _one_by_one(case)])
    contenders = {
        "plain step": lambda: plain(inputs, targets),
        "gradvar": lambda: gradvar.dot(factors(case), direction),
        "gradvar, one more direction": lambda: gradvar.dot(held, direction),
        "torch.func.jvp": forward_mode,
    }
    title = f"dot, {name}"
    seconds = run.compare(
        title, contenders, functools.partial(relative_error, exact=exact), 20, True
    )
    run.lead(title, seconds)
    further = seconds["gradvar, one more direction"] / seconds["plain step"]
    run.goal(title, "one more direction", further, "steps", most=1 / 3)


def gram_by_vmap(case: Case) -> Any:
    if hasattr(case.model, "inner"):
        case.model.inner.config.pad_token_id = None  # vmap cannot follow the search for padding
    rows = (each.flatten(1) for each in peers.vmapped(case, case.model)(*case.batches[0]).values())
    return sum(each @ each.T for each in rows)


def with_samples(case: Case, count: int) -> Case:
    """Further ones are the first with their inputs in another order."""
    inputs, targets = case.batches[0]
    shifts = range(-(-count // len(inputs)))
    batch = torch.cat([inputs.roll(s, 1) for s in shifts]), torch.cat([targets for _ in shifts])
    return case._replace(batches=[(batch[0][:count], batch[1][:count])])


def _gram(run: Run, name: str, case: Case, count: int, goal: float) -> None:
    case = with_samples(case, count)
    rows = torch.stack([row.float() for row in _one_by_one(case)])
    exact = sum(part.double() @ part.double().T for part in rows.split(2**16, 1))
    del rows
    contenders = {
        "gradvar": lambda: gradvar.gram(factors(case)),
        "vmap and a product": lambda: gram_by_vmap(case),
        "vmap, plain attention": sdpa_kernel(SDPBackend.MATH)(lambda: gram_by_vmap(case)),
    }
    title = f"gram, {name}, N = {count}"
    run.lead(
        title, run.compare(title, contenders, functools.partial(relative_error, exact=exact)), goal
    )
    if run.on_gpu or run.quick:
        return
    setup = f"""
from bench.inner import *
from bench.monitor_models import CASES
case = with_samples(CASES[{name!r}](), {count})
warnings.simplefilter("ignore")
factors(with_samples(case, 2)), gram_by_vmap(with_samples(case, 2))  # loads PyTorch's kernels"""
    works = ["gradvar.gram(factors(case))", "gram_by_vmap(case)"]
    works.append("peers.plain(case, case.model)(*case.batches[0])")
    own, peer, plain = growth_megabytes(setup, works)
    run.note(title, "memory", own, "MB")
    run.note(title, "memory of a plain step", plain, "MB")
    run.goal(title, "memory", own / peer, "of vmap's", most=0.1)


def main(run: Run) -> None:
    torch.manual_seed(0)
    warnings.filterwarnings("ignore", category=UserWarning)
    for name, clipping_goal, count, gram_goal in [("MLP", 1.3, 256, 20), ("GPT-2", 1.4, 32, 1.5)]:
        case = case_for(run, name)
        _clipping(run, name, case, clipping_goal)
        _dot(run, name, case)
        _gram(run, name, case, 2 if run.quick else count, gram_goal)
