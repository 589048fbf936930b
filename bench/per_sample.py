"""Per-sample gradients from factors, beside Opacus, BackPACK, vmap and hand-written PyTorch.

Every peer is handed the same inputs and output gradients, so only its own work is timed.
"""

import functools
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import gradvar
from bench.harness import Contender, Run, relative_error, resident_megabytes
from gradvar import per_sample


def _norms(gradients: Any) -> Any:
    return torch.linalg.vector_norm(gradients.flatten(1), dim=1) ** 2


def _variance(gradients: Any) -> Any:
    """In two passes that work in place, which is several times as fast as torch.var_mean."""
    gradients -= gradients.mean(0)
    return gradients.square_().sum(0) / (len(gradients) - 1)


def _from_sums(total: Any, squares: Any, count: int) -> Any:
    return (squares - total * total / count) / (count - 1)


def _opacus(layer: nn.Module, x: Any, delta: Any) -> Any:
    from opacus import GradSampleModule

    return GradSampleModule.GRAD_SAMPLERS[type(layer)](layer, [x], delta)[layer.weight]


def _opacus_ghost(layer: nn.Module, x: Any, delta: Any) -> Any:
    from opacus.grad_sample import GradSampleModuleFastGradientClipping as Fast

    return Fast.NORM_SAMPLERS[type(layer)](layer, [x], delta)[layer.weight] ** 2


def _backpack(work: str, layer: nn.Module, x: Any, delta: Any) -> Any:
    from backpack.extensions import BatchL2Grad, Variance

    extension = BatchL2Grad() if work == "norms" else Variance()
    layer.input0, layer.output = (
        x,
        SimpleNamespace(shape=delta.shape, dim=delta.dim, size=delta.size),
    )
    rule = extension._BackpropExtension__module_extensions[type(layer)]
    value = rule.weight(extension, layer, None, (delta,), None)
    return value if work == "norms" else value * (len(x) / (len(x) - 1))


def _by_hand_product(left: Any, right: Any) -> dict[str, dict[str, Contender]]:
    """For factors (N, positions, rows) and (N, positions, columns), each behind a function."""

    def grams() -> Any:
        a, b = left(), right()
        return ((a @ a.mT) * (b @ b.mT)).sum((1, 2))

    def formed() -> Any:
        return left().mT @ right()

    def in_chunks() -> Any:
        a, b = left(), right()
        step = max(1, 2**21 // (a.shape[2] * b.shape[2]))
        total = squares = 0
        for first in range(0, len(a), step):
            chunk = a[first : first + step].mT @ b[first : first + step]
            total += chunk.sum(0)
            squares += chunk.square_().sum(0)
        return _from_sums(total, squares, len(a))

    return {
        "norms": {"by hand, Gram": grams, "by hand, bmm": lambda: _norms(formed())},
        "moments": {"by hand, bmm": lambda: _variance(formed()), "by hand, chunks": in_chunks},
    }


def _by_hand_embedding(indices: Any, delta: Any, rows: int) -> dict[str, dict[str, Contender]]:
    count, width = len(indices), delta.shape[-1]

    def runs() -> tuple[Any, Any]:
        keys = indices + rows * torch.arange(count, device=indices.device)[:, None]
        unique, inverse = keys.flatten().unique(return_inverse=True)
        return unique, delta.new_zeros(len(unique), width).index_add_(
            0, inverse, delta.flatten(0, 1)
        )

    def norms() -> Any:
        keys, sums = runs()
        return delta.new_zeros(count).index_add_(0, keys // rows, _norms(sums))

    def variance() -> Any:
        keys, sums = runs()
        mean = delta.new_zeros(rows, width).index_add_(0, keys % rows, sums, alpha=1 / count)
        squares = delta.new_zeros(rows, width).index_add_(
            0, keys % rows, sums.square_(), alpha=1 / (count - 1)
        )
        return squares.addcmul_(mean, mean, value=-count / (count - 1))

    return {"norms": {"by hand, sparse": norms}, "moments": {"by hand, sparse": variance}}


def _layer(
    run: Run, case: str, layer: nn.Module, x: Any, delta: Any, build: Any, by_hand: Any
) -> None:
    layer = layer.to(run.device)
    wide = build(x.double() if x.is_floating_point() else x, delta.double())
    exact = {"norms": wide.squared_norms(), "moments": gradvar.moments(wide).variance}

    def our_moments() -> Any:
        moments = gradvar.moments(build(x, delta))
        return (moments.mean, moments.variance)[1]

    ours = {"norms": lambda: build(x, delta).squared_norms(), "moments": our_moments}
    for work, reduce in {"norms": _norms, "moments": _variance}.items():
        contenders = {"gradvar": ours[work], **by_hand[work]}
        if len(x) * layer.weight.nbytes < 2**30:  # both form every gradient
            contenders["Opacus"] = lambda reduce=reduce: reduce(_opacus(layer, x, delta))
            contenders["BackPACK"] = functools.partial(_backpack, work, layer, x, delta)
        if work == "norms" and not isinstance(layer, nn.Conv2d):
            contenders["Opacus, ghost"] = functools.partial(_opacus_ghost, layer, x, delta)
        with torch.no_grad():
            run.compare(
                f"{work}, {case}", contenders, functools.partial(relative_error, exact=exact[work])
            )


def _layers(run: Run, normal: Any) -> None:
    shrink = 8 if run.quick else 1
    for count, length, inputs, outputs in [
        (32, 64, 128, 512),
        (8, 256, 768 // shrink, 768),
        (64, 8, 512 // shrink, 512),
    ]:
        x, delta = normal(count, length, inputs), normal(count, length, outputs)
        by_hand = _by_hand_product(lambda delta=delta: delta, lambda x=x: x)
        case = f"sequence {count} x {length}, {inputs} to {outputs}"
        _layer(
            run, case, nn.Linear(inputs, outputs, bias=False), x, delta, per_sample.dense, by_hand
        )

    for count, inputs, outputs, size, kernel in [
        (128, 16, 32, 14, 5),
        (32, 64, 64, 32, 3),
        (32, 256, 256, 7, 3),
    ]:
        count //= shrink
        x, delta = normal(count, inputs, size, size), normal(count, outputs, size, size)
        padding = kernel // 2
        by_hand = _by_hand_product(
            lambda delta=delta: delta.flatten(2).mT,
            lambda x=x, kernel=kernel: functional.unfold(x, kernel, padding=kernel // 2).mT,
        )
        by_hand["norms"].pop("by hand, Gram") if size > 14 else None

        def grouped(x: Any = x, delta: Any = delta, kernel: int = kernel) -> Any:
            shape = (delta.shape[0] * delta.shape[1], x.shape[1], kernel, kernel)
            flat = [t.flatten(0, 1)[None] for t in (x, delta)]
            weights = nn.grad.conv2d_weight(
                flat[0], shape, flat[1], padding=kernel // 2, groups=len(x)
            )
            return weights.view(len(x), -1)

        by_hand["norms"]["by hand, grouped"] = lambda grouped=grouped: _norms(grouped())
        by_hand["moments"]["by hand, grouped"] = lambda grouped=grouped: _variance(grouped())
        layer = nn.Conv2d(inputs, outputs, kernel, padding=padding, bias=False)
        build = functools.partial(per_sample.conv, kernel_size=kernel, padding=padding)
        _layer(
            run,
            f"conv {count} x {size}^2, {inputs} to {outputs}, {kernel}^2",
            layer,
            x,
            delta,
            build,
            by_hand,
        )

    for count, length, rows, width in [(32, 64, 2048, 128), (32, 256, 50_000 // shrink, 256)]:
        indices = torch.randint(rows, (count, length), device=run.device)
        delta = normal(count, length, width)
        build = functools.partial(per_sample.embedding, num_embeddings=rows)
        case = f"embedding {count} x {length}, {rows} x {width}"
        _layer(
            run,
            case,
            nn.Embedding(rows, width),
            indices,
            delta,
            build,
            _by_hand_embedding(indices, delta, rows),
        )


def _dense(run: Run, normal: Any) -> None:
    side = 64 if run.quick else 1024
    half = side if run.on_gpu else side // 2
    x, delta = normal(256, half), normal(256, half)
    shape = (256, half, half)

    def fill() -> None:
        # NumPy asks for huge pages, which makes this the quickest way to a filled new array.
        fresh = (
            torch.empty(shape, device=run.device)
            if run.on_gpu
            else torch.from_numpy(np.empty(shape, np.float32))
        )
        fresh.fill_(1)

    exact = delta[-1].double()[:, None] * x[-1].double()
    run.compare(
        f"materialize, 256 x {half} x {half}",
        {
            "gradvar": per_sample.dense(x, delta).materialize,
            "plain fill": fill,
            "PyTorch": lambda: delta[:, :, None] * x[:, None, :],
        },
        lambda got: relative_error(got[-1], exact),
    )

    x, delta, weight = normal(256, side), normal(256, side), normal(side, side)
    each = torch.func.vmap(torch.func.grad(lambda w, a, d: d @ (w @ a)), (None, 0, 0))
    wide = _from_sums(delta.double().T @ x.double(), delta.double().T ** 2 @ x.double() ** 2, 256)

    def ours() -> Any:
        moments = gradvar.moments(per_sample.dense(x, delta))
        return (moments.mean, moments.variance)[1]

    run.compare(
        f"dense moments, 256 x {side} x {side}",
        {
            "gradvar": ours,
            "vmap, var_mean": lambda: torch.var_mean(each(weight, x, delta), 0)[0],
            "by hand, no SNR, can cancel": lambda: _from_sums(delta.T @ x, delta.T**2 @ x**2, 256),
        },
        functools.partial(relative_error, exact=wide),
    )
    if run.on_gpu or run.quick:
        return
    factors = {
        count: per_sample.dense(normal(count, side), normal(count, side)) for count in (256, 2560)
    }
    run.compare(
        "dense moments at ten times N",
        {f"gradvar, N={n}": functools.partial(gradvar.moments, g) for n, g in factors.items()},
    )
    for count in (256, 2560, 25600):
        setup = f"import numpy, gradvar; rng = numpy.random.default_rng(); n = {count}\n"
        setup += "x, d = rng.standard_normal((2, n, 1024), 'float32')"
        before, peak = resident_megabytes(
            setup, "gradvar.moments(gradvar.per_sample.dense(x, d)).variance"
        )
        run.note("dense moments", f"working memory at N={count}", peak - before, "MB")


def main(run: Run) -> None:
    torch.manual_seed(0)
    normal = functools.partial(torch.randn, device=run.device)
    _dense(run, normal)
    _layers(run, normal)
