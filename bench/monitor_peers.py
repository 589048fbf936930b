"""Other libraries' ways to per-sample norms and variances. Each takes a case and gives a step."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from bench.monitor_models import Case

Step = Callable[[Any, Any], Any]  # from a batch to its squared norms


def plain(case: Case, model: nn.Module | None = None) -> Step:
    own = copy.deepcopy(case.model) if model is None else model

    def step(inputs: Any, targets: Any) -> None:
        own.zero_grad()
        case.loss(own, inputs, targets).backward()

    return step


def _reduced(gradients: Any) -> Any:
    norms = 0
    for each in gradients:
        norms += torch.linalg.vector_norm(each.flatten(1), dim=1) ** 2
        each -= each.mean(0)
        each.square_().sum(0)
    return norms


def vmapped(case: Case, model: nn.Module) -> Step:
    """It gives each parameter's per-sample gradients."""

    def loss(values: Any, x: Any, y: Any) -> Any:
        forward = functools.partial(torch.func.functional_call, model, values)
        return case.loss(forward, x[None], y[None])

    values = {name: p.detach() for name, p in model.named_parameters()}
    each = torch.func.vmap(torch.func.grad(loss), (None, 0, 0))
    return functools.partial(each, values)


def vmap(case: Case) -> Step:
    gradients = vmapped(case, copy.deepcopy(case.model))
    return lambda inputs, targets: _reduced(gradients(inputs, targets).values())


def _in_training_mode(case: Case) -> nn.Module:
    """Opacus looks at no other, so dropout is turned off by its rate."""
    model = copy.deepcopy(case.model).train()
    for part in model.modules():
        if isinstance(part, nn.Dropout):
            part.p = 0
        if isinstance(getattr(part, "dropout", None), float):
            part.dropout = 0.0
    return model


def opacus(case: Case) -> Step:
    wrapped = functools.cache(
        lambda: __import__("opacus").GradSampleModule(_in_training_mode(case))
    )

    def step(inputs: Any, targets: Any) -> Any:
        plain(case, wrapped())(inputs, targets)
        return _reduced(p.grad_sample for p in wrapped().parameters())

    return step


def ghost_module(case: Case) -> Any:
    """It takes no tied weights, so it gets them apart, and its norms lack their cross terms.

    GPT-2's transposed dense layers become the `Linear` ones for which it has a rule, and T5's table
    of position biases is left out.
    """
    from opacus.grad_sample import GradSampleModuleFastGradientClipping
    from opacus.validators import ModuleValidator

    model = _in_training_mode(case)
    for parent in list(model.modules()):
        for name, part in parent.named_children():
            if type(part).__name__ == "Conv1D":
                dense = nn.Linear(*part.weight.shape, device=part.weight.device)
                dense.weight.data, dense.bias = part.weight.data.T.contiguous(), part.bias
                setattr(parent, name, dense)
            elif name in ("relative_attention_bias", "shared"):  # T5 never calls the second
                part.weight = nn.Parameter(part.weight.detach(), False)
            elif isinstance(part, nn.Embedding):
                part.weight = nn.Parameter(part.weight.detach().clone(), part.weight.requires_grad)
            elif isinstance(part, nn.LSTM):
                setattr(parent, name, ModuleValidator.fix(part))
    return GradSampleModuleFastGradientClipping(model, strict=False)


def ghost_clipping(case: Case) -> Step:
    """The first of its two backward passes, which gives the norms."""
    wrapped = functools.cache(lambda: ghost_module(case))

    def step(inputs: Any, targets: Any) -> Any:
        try:
            plain(case, wrapped())(inputs, targets)
            return wrapped().get_norm_sample().detach() ** 2
        except (AttributeError, AssertionError, TypeError, ValueError, IndexError) as error:
            raise RuntimeError(repr(error)) from error

    return step


def backpack(case: Case) -> Step:
    model = copy.deepcopy(case.model)

    def step(inputs: Any, targets: Any) -> Any:
        from backpack import backpack, extend, extensions

        with backpack(extensions.BatchL2Grad(), extensions.Variance()):
            plain(case, extend(model))(inputs, targets)
        return sum(p.batch_l2 for p in model.parameters()) * len(inputs) ** 2

    return step
