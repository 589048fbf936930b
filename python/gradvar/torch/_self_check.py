"""For a PyTorch that gradvar has not been tested with: a small model against a loop."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from gradvar.torch._compat import TESTED_VERSIONS

_SHAPES = {
    "table": (5, 4),
    "kernel": (4, 4, 3),
    "dense": (4, 4),
    "gain": (4,),
    "bias": (4,),
    "head": (5, 4),
}


def _losses(weights: dict[str, Tensor], tokens: Tensor) -> Tensor:
    """It has each family of operations. Its axes are equally long, so sizes prove nothing."""
    table, kernel, dense, gain, bias, head = weights.values()
    x = functional.conv1d(
        functional.embedding(tokens, table, padding_idx=0), kernel, bias, padding=1
    )
    x = functional.layer_norm(functional.group_norm(x, 2, gain), (4,), gain, bias).transpose(0, 1)
    x = torch.addmm(bias, x.flatten(0, 1), dense.t(), alpha=2).view(4, -1, 4).permute(1, 0, 2)
    x = x[:, None]
    x = functional.scaled_dot_product_attention(x, x, x, is_causal=True)[:, 0]
    x = torch.cat(torch.split((x * gain).add(bias, alpha=3), 2, dim=2)[::-1], dim=2)
    order = torch.arange(len(x), device=x.device).flip(0)
    logits = (x[order] @ head.t())[order]
    return functional.cross_entropy(logits.mT, tokens, reduction="none").sum(1)


@functools.cache
def objection(gradients_of: Callable[[Tensor, dict[str, Tensor]], Mapping[str, Any]]) -> str | None:
    generator = torch.Generator("cpu").manual_seed(0)  # not the user's stream
    options = {"generator": generator, "device": "cpu"}
    try:
        with torch.enable_grad(), torch.autocast("cpu", enabled=False):
            tokens = torch.randint(5, (4, 4), **options)  # type: ignore[call-overload]
            weights = {
                name: torch.randn(shape, dtype=torch.float64, **options).requires_grad_()  # type: ignore[call-overload]
                for name, shape in _SHAPES.items()
            }
            loop = [
                torch.autograd.grad(_losses(weights, row[None])[0], [*weights.values()])
                for row in tokens
            ]
            found = gradients_of(_losses(weights, tokens), weights)
        for (name, gradients), rows in zip(found.items(), zip(*loop, strict=True), strict=True):
            if not torch.allclose(gradients.materialize(), torch.stack(rows), 1e-7, 1e-9):
                raise ValueError(f"the gradients of its {name} are wrong")
    except Exception as error:
        return (
            f"gradvar has not been tested with PyTorch {torch.__version__}, and its self-check "
            f"fails there ({error}); upgrade gradvar, or use PyTorch {' or '.join(TESTED_VERSIONS)}"
        )
    return None
