"""target_variance beside the two ways to write it with matrix products.

The peers give the debiased value alone, and gradvar its standard error too.
"""

import functools
from typing import Any

import numpy as np
import torch

import gradvar
from bench.harness import Contender, Run, resident_megabytes
from gradvar import per_sample

_BLOCK = 512
_HOPELESS = 20  # a formula with this many times the other's multiply-adds is not timed

# One array of gradients (N, P), or the inputs and the output gradients of a dense layer.
Factors = list[Any]


def _by_pairs(factors: Factors, slopes: Any) -> float:
    """Strips of the lower triangle, which halves the work and keeps the blocks in cache."""
    centred, count = (slopes - slopes.mean(0)).T, slopes.shape[1]
    block = 8 * _BLOCK if getattr(slopes, "is_cuda", False) else _BLOCK
    total = 0
    for first in range(0, count, block):
        rows = slice(first, first + block)
        for columns in (slice(0, first), rows):  # NumPy sees that the second is symmetric
            terms = centred[rows] @ centred[columns].T
            for factor in factors:
                terms *= factor[rows] @ factor[columns].T
            total += terms.sum() - terms.trace() if columns is rows else 2 * terms.sum()
    return float(total) / (len(slopes) * count * (count - 1))


def _by_targets(factors: Factors, slopes: Any) -> float:
    """Each target's summed gradient, less the terms n = m."""
    xp = torch if isinstance(slopes, torch.Tensor) else np
    centred, count = slopes - slopes.mean(0), slopes.shape[1]
    same = xp.einsum("hn,hn->n", centred, centred)
    for factor in factors:
        same *= (
            np.vecdot(factor, factor) if xp is np else torch.linalg.vector_norm(factor, dim=1) ** 2
        )
    if len(factors) == 1:
        sums = [centred @ factors[0]]
    else:
        sums = ((factors[1] * row[:, None]).T @ factors[0] for row in centred)
    total = sum(part.ravel() @ part.ravel() for part in sums)
    return float(total - same.sum()) / (len(slopes) * count * (count - 1))


def _measure(run: Run, count: int, targets: int, widths: list[int]) -> None:
    generator = np.random.default_rng(0)

    def normal(*shape: int) -> Any:
        return torch.from_numpy(generator.standard_normal(shape, np.float32)).to(run.device)

    factors = [normal(count, width) + 0.3 for width in widths]
    slopes = normal(targets, count) + normal(targets, 1)
    grads = factors[0] if len(factors) == 1 else per_sample.dense(*factors)
    work = {
        _by_pairs: count * (targets + sum(widths)) / 2,
        _by_targets: targets * np.prod(widths, dtype=float),
    }
    contenders: dict[str, Contender] = {"gradvar": lambda: gradvar.target_variance(grads, slopes)}
    for peer, name in ((_by_pairs, "by pairs"), (_by_targets, "by targets")):
        if work[peer] > _HOPELESS * min(work.values()):
            continue
        contenders[f"PyTorch, {name}"] = functools.partial(peer, factors, slopes)
        if not run.on_gpu:
            arrays = [factor.numpy() for factor in factors]
            contenders[f"NumPy, {name}"] = functools.partial(peer, arrays, slopes.numpy())
    exact = min(work, key=work.__getitem__)([f.double() for f in factors], slopes.double())
    kind = "array" if len(widths) == 1 else "dense layer"
    case = f"targets, {kind} of {' x '.join(map(str, widths))}, N={count}, H={targets}"
    run.compare(case, contenders, lambda value: abs(value / exact - 1))


def main(run: Run) -> None:
    for count, targets, widths in [
        (4096, 256, [256, 256]),
        (8192, 64, [32, 128]),
        (512, 1024, [2**16]),
        (2**15, 256, [1024]),
        (2**13, 16, [2**13]),
    ]:
        _measure(
            run, count // 32 if run.quick else count * 4 if run.on_gpu else count, targets, widths
        )
    if run.on_gpu or run.quick:
        return
    setup = (
        "import numpy, gradvar; x = numpy.random.default_rng(0).random((8192, 1024), 'float32');"
        "grads = gradvar.per_sample.dense(x, x)"
    )
    before, peak = resident_megabytes(setup, "gradvar.target_variance(grads, x.T[:64])")
    run.note("targets, 34 GB of factored gradients", "working memory", peak - before, "MB")
