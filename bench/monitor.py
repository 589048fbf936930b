"""What `Monitor` adds to a forward and backward step, beside other ways to the same numbers."""

import copy
import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional

import gradvar
from bench import monitor_models
from bench.harness import Contender, Run, relative_error, resident_megabytes
from bench.monitor_hooks import Hooks


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.first_norm = heads, nn.LayerNorm(width)
        self.attend, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        expand, shrink = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.feed = nn.Sequential(nn.LayerNorm(width), expand, nn.GELU(), shrink)

    def forward(self, x: Any) -> Any:
        parts = (
            self.attend(self.first_norm(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        )
        x = x + self.mix(
            functional.scaled_dot_product_attention(*parts, is_causal=True)
            .transpose(1, 2)
            .flatten(2)
        )
        return x + self.feed(x)


def _transformer(
    words: int, width: int, heads: int, blocks: int, shape: tuple[int, int]
) -> tuple[Any, ...]:
    layers = [Block(width, heads) for _ in range(blocks)]
    model = nn.Sequential(
        nn.Embedding(words, width), *layers, nn.LayerNorm(width), nn.Linear(width, words)
    )
    return model, torch.randint(words, shape), torch.randint(words, shape)


def _mlp() -> tuple[Any, ...]:
    model = nn.Sequential(
        nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10)
    )
    return model, torch.randn(256, 784), torch.randint(10, (256,))


def _lenet() -> tuple[Any, ...]:
    def stage(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)]

    head = [nn.Flatten(), nn.Linear(32 * 7 * 7, 400), nn.ReLU(), nn.Linear(400, 10)]
    return (
        nn.Sequential(*stage(1, 16), *stage(16, 32), *head),
        torch.randn(128, 1, 28, 28),
        torch.randint(10, (128,)),
    )


MODELS: dict[str, Callable[[], tuple[Any, ...]]] = {
    "MLP": _mlp,
    "LeNet": _lenet,
    "transformer block": lambda: _transformer(2048, 128, 4, 1, (32, 64)),
}


def _loss(outputs: Any, targets: Any) -> Any:
    return functional.cross_entropy(outputs.flatten(0, -2), targets.flatten())


def plain_step(model: nn.Module, inputs: Any, targets: Any) -> None:
    model.zero_grad()
    _loss(model(inputs), targets).backward()


def monitored(model: nn.Module, inputs: Any, targets: Any, **options: Any) -> Contender:
    monitor = gradvar.torch.Monitor(model, **options)

    def step() -> Any:
        plain_step(model, inputs, targets)
        report = monitor.step()
        return report.squared_norms if report else None

    return step


def _hooked(model: nn.Module, inputs: Any, targets: Any, variance: bool) -> Contender:
    hooks = Hooks(model, variance)
    return lambda: (plain_step(model, inputs, targets), hooks.step())[1]


def _reduced(gradients: Any) -> Any:
    norms = 0
    for each in gradients:
        norms += torch.linalg.vector_norm(each.flatten(1), dim=1) ** 2
        each -= each.mean(0)
        each.square_().sum(0)
    return norms


def _vmap(model: nn.Module, inputs: Any, targets: Any) -> Any:
    def loss(parameters: Any, x: Any, y: Any) -> Any:
        return _loss(torch.func.functional_call(model, parameters, x[None]), y[None])

    parameters = {name: p.detach() for name, p in model.named_parameters()}
    return _reduced(
        torch.func.vmap(torch.func.grad(loss), (None, 0, 0))(parameters, inputs, targets).values()
    )


def _opacus(model: nn.Module, inputs: Any, targets: Any) -> Contender:
    @functools.cache
    def wrapped() -> Any:
        return __import__("opacus").GradSampleModule(model)

    def step() -> Any:
        plain_step(wrapped(), inputs, targets)
        return _reduced(p.grad_sample for p in model.parameters())

    return step


def _backpack(model: nn.Module, inputs: Any, targets: Any) -> Any:
    from backpack import backpack, extend, extensions

    if any(isinstance(part, nn.LayerNorm) for part in model.modules()):
        raise NotImplementedError("it has no rule for LayerNorm")
    with backpack(extensions.BatchL2Grad(), extensions.Variance()):
        plain_step(extend(model), inputs, targets)
    return sum(p.batch_l2 for p in model.parameters()) * len(inputs) ** 2


def _measure(run: Run, name: str) -> None:
    model, inputs, targets = (part.to(run.device) for part in MODELS[name]())
    if run.quick:
        inputs, targets = inputs[:4], targets[:4]

    def fresh() -> tuple[Any, ...]:
        return copy.deepcopy(model), inputs, targets

    contenders: dict[str, Contender] = {
        "plain step": functools.partial(plain_step, *fresh()),
        "gradvar, skipped step": monitored(*fresh(), every=10**9),
        "gradvar": monitored(*fresh()),
        "gradvar, variances": monitored(*fresh(), variance=True),
        "hooks": _hooked(*fresh(), variance=False),
        "hooks, variances": _hooked(*fresh(), variance=True),
    }
    wide_inputs = inputs.double() if inputs.is_floating_point() else inputs
    exact = _hooked(copy.deepcopy(model).double(), wide_inputs, targets, False)()
    error = functools.partial(relative_error, exact=exact)
    run.compare(f"a step of {name}", contenders, error, rounds=15)
    # Apart, because their gigabytes of temporary arrays disturb the allocator for the others.
    libraries = {
        "plain step": contenders["plain step"],
        "vmap, variances": functools.partial(_vmap, *fresh()),
        "Opacus, variances": _opacus(*fresh()),
        "BackPACK, variances": functools.partial(_backpack, *fresh()),
    }
    run.compare(f"other libraries on {name}", libraries, error)


def _autocast(step: Contender, device: str) -> Any:
    with torch.autocast(device, torch.bfloat16):
        return step()


def _gpt2_small(run: Run) -> None:
    """With float32 products, as gradvar's are, and under autocast, as such a model is trained."""
    sizes = (300, 32, 2, 1, (4, 8)) if run.quick else (50257, 768, 12, 12, (8, 1024))
    with torch.device(run.device):
        model, inputs, targets = _transformer(*sizes)
    # Two samples at a time, because attention in float64 keeps all its scores.
    wide = copy.deepcopy(model).double()
    hooks, exact = Hooks(wide, False), []
    for pair in zip(inputs.split(2), targets.split(2), strict=True):
        plain_step(wide, *pair)
        exact.append(hooks.step())
    del wide, hooks
    steps = {
        "plain step": functools.partial(plain_step, model, inputs, targets),
        "gradvar": monitored(copy.deepcopy(model), inputs, targets),
        "hooks": _hooked(copy.deepcopy(model), inputs, targets, variance=False),
    }
    case = "Monitor on GPT-2 small's size"
    error = functools.partial(relative_error, exact=torch.cat(exact))
    seconds = run.compare(case, steps, error)
    run.goal(case, "float32", seconds["gradvar"] / seconds["plain step"], "steps", most=1.35)
    mixed = {name: functools.partial(_autocast, step, run.device) for name, step in steps.items()}
    seconds = run.compare(f"{case}, autocast", mixed)
    run.goal(case, "autocast", seconds["gradvar"] / seconds["plain step"], "steps", most=1.35)
    variances = {
        "plain step": steps["plain step"],
        "gradvar, variances": monitored(copy.deepcopy(model), inputs, targets, variance=True),
        "hooks, variances": _hooked(copy.deepcopy(model), inputs, targets, variance=True),
    }
    run.compare(f"{case}, with variances", variances, error)


def _memory(run: Run, name: str) -> None:
    # Loading PyTorch's kernels is not the step's memory, so a tiny step goes first.
    setup = f"from bench.monitor import *; m, x, y = MODELS[{name!r}]()\n"
    setup += "monitored(copy.deepcopy(m), x[:2], y[:2])()"
    steps = {"plain": "plain_step(m, x, y)", "monitored": "monitored(m, x, y)()"}
    for label, step in steps.items():
        before, peak = resident_megabytes(setup, step)
        run.note(name, f"peak memory of a first {label} step", peak - before, "MB")


def main(run: Run) -> None:
    torch.manual_seed(0)
    warnings.filterwarnings("ignore", category=UserWarning)
    if run.on_gpu:
        _gpt2_small(run)
    for name in MODELS:
        _measure(run, name)
        if not run.on_gpu and not run.quick:
            _memory(run, name)
    for name in monitor_models.MODELS:
        monitor_models.measure(run, name)
