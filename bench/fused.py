"""The fused bfloat16 product on GPT-2's layers, beside the plain one that it takes the place of."""

import functools
from typing import Any

import torch

from bench.harness import Contender, Run, relative_error
from gradvar import per_sample
from gradvar.torch._measure import fuse

_LAYERS = (768, 768), (768, 3072), (768, 50257)  # inputs and outputs


def _contenders(x: Any, delta: Any) -> dict[str, Contender]:
    gradients = per_sample.dense(x, delta)
    return {
        "gradvar": lambda: fuse(gradients, 1, False, None)[0],
        "gradvar, variances": lambda: fuse(gradients, 1, True, None)[0],
        "plain product": lambda: delta.flatten(0, 1).T @ x.flatten(0, 1),
    }


def main(run: Run) -> None:
    if not (run.on_gpu or run.quick):
        return  # many processors have no bfloat16 arithmetic, so the plain product says nothing
    torch.manual_seed(0)
    batch = (2, 16) if run.quick else (8, 1024)
    for widths in [(16, 24)] if run.quick else _LAYERS:
        x, delta = (torch.randn(*batch, width, device=run.device).bfloat16() for width in widths)
        exact = delta.flatten(0, 1).T.double() @ x.flatten(0, 1).double()
        title = "fused bfloat16 product, {} x {}, {} to {}".format(*batch, *widths)
        error = functools.partial(relative_error, exact=exact)
        seconds = run.compare(title, run.rotated(_contenders, x, delta), error)
        rate = 100 * seconds["plain product"] / seconds["gradvar"]
        run.goal(title, "of the plain product's rate", rate, "%", least=70)
