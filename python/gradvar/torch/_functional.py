"""Per-sample gradients of a model in one call."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from gradvar.per_sample import PerSampleGradients
from gradvar.torch import _rules
from gradvar.torch._graph import visible_checkpoints
from gradvar.torch._probe import Anchor
from gradvar.torch._trace import UNSEEN, OwnPasses, Refusal, Trace


def _gradients_of(
    losses: Tensor, parameters: Mapping[str, Tensor], probes: dict[Any, Any]
) -> dict[str, PerSampleGradients]:
    """From one loss per sample, whose graph this uses up."""
    trace = Trace([Anchor(losses, 0)], len(losses), parameters, OwnPasses(), probes)
    sums = torch.autograd.grad(losses.sum(), list(parameters.values()), allow_unused=True)
    gradients, short = {}, {}
    for (name, parameter), total in zip(parameters.items(), sums, strict=True):
        if total is None:
            gradients[name] = _rules.zeros(parameter, len(losses))
        elif (taken := trace.take(name, parameter, total.to_dense())) and not any(taken[1]):
            gradients[name] = taken[0]
        else:
            short[name] = trace.reason_against(name) or UNSEEN
    if short:
        raise Refusal(short)
    return gradients


def _trainable(model: torch.nn.Module) -> dict[str, Tensor]:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    parameters: dict[str, Tensor] = {
        name: p for name, p in model.named_parameters() if p.requires_grad
    }
    if not parameters:
        raise ValueError("the model has no parameter that requires grad")
    return parameters


def per_sample_gradients(
    model: torch.nn.Module, loss_fn: Callable[[Any, Any], Tensor], inputs: Any, targets: Any
) -> dict[str, PerSampleGradients]:
    """Each trainable parameter's per-sample gradients, by name. `.grad` is left as it is.

    `loss_fn(outputs, targets)` gives one loss per sample, shape (N,). A tuple of `inputs` is passed
    to the model as positional arguments, and a dict as keywords. The results refer to `inputs` and
    to the parameters, so use them before either changes.
    """
    parameters = _trainable(model)
    with torch.enable_grad():
        with visible_checkpoints():
            if isinstance(inputs, Mapping):
                outputs = model(**inputs)
            else:
                outputs = model(*inputs) if isinstance(inputs, tuple) else model(inputs)
        losses = loss_fn(outputs, targets)
        if (
            not isinstance(losses, Tensor)
            or losses.ndim != 1
            or not losses.requires_grad
            or not len(losses)
        ):
            got = tuple(losses.shape) if isinstance(losses, Tensor) else type(losses).__name__
            raise ValueError(
                f"loss_fn must give one differentiable loss per sample, shape (N,), not {got}; "
                "use reduction='none', and sum over any other axes"
            )
        return _gradients_of(losses, parameters, {})
