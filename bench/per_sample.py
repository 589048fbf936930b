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
from bench import ceilings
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


def _by_hand_conv(x: Any, delta: Any, kernel: int) -> dict[str, dict[str, Contender]]:
    peers = _by_hand_product(
        lambda: delta.flatten(2).mT, lambda: functional.unfold(x, kernel, padding=kernel // 2).mT
    )
    if x.shape[-1] > 14:
        del peers["norms"]["by hand, Gram"]

    def grouped() -> Any:
        shape = (delta.shape[0] * delta.shape[1], x.shape[1], kernel, kernel)
        flat = [t.flatten(0, 1)[None] for t in (x, delta)]
        weights = nn.grad.conv2d_weight(flat[0], shape, flat[1], padding=kernel // 2, groups=len(x))
        return weights.view(len(x), -1)

    peers["norms"]["by hand, grouped"] = lambda: _norms(grouped())
    peers["moments"]["by hand, grouped"] = lambda: _variance(grouped())
    return peers


def _mean_and_variance(gradients: Any) -> Any:
    moments = gradvar.moments(gradients)
    return (moments.mean, moments.variance)[1]


def _fill_tables(weight: Any) -> None:
    """The mean and variance that a `Moments` hands out, in new memory."""
    _ = [torch.from_numpy(np.empty(weight.shape)).zero_() for _ in range(2)]


def _layer(
    run: Run, case: str, layer: nn.Module, x: Any, delta: Any, build: Any, by_hand: Any
) -> None:
    """`build` and `by_hand` take x and delta."""
    layer = layer.to(run.device)
    wide = build(x.double() if x.is_floating_point() else x, delta.double())
    exact = {"norms": wide.squared_norms(), "moments": gradvar.moments(wide).variance}

    def contenders_for(work: str, x: Any, delta: Any) -> dict[str, Contender]:
        ours = gradvar.PerSampleGradients.squared_norms if work == "norms" else _mean_and_variance
        reduce = _norms if work == "norms" else _variance
        contenders = {"gradvar": lambda: ours(build(x, delta)), **by_hand(x, delta)[work]}
        if len(x) * layer.weight.nbytes < 2**30:  # both form every gradient
            contenders["Opacus"] = lambda: reduce(_opacus(layer, x, delta))
            contenders["BackPACK"] = functools.partial(_backpack, work, layer, x, delta)
        if work == "moments" and isinstance(layer, nn.Embedding) and not run.on_gpu:
            contenders["plain fill of two tables"] = functools.partial(_fill_tables, layer.weight)
        if work == "norms" and not isinstance(layer, nn.Conv2d):
            contenders["Opacus, ghost"] = functools.partial(_opacus_ghost, layer, x, delta)
        return contenders

    for work, value in exact.items():
        contenders = run.rotated(functools.partial(contenders_for, work), x, delta)
        with torch.no_grad():
            run.compare(
                f"{work}, {case}", contenders, functools.partial(relative_error, exact=value)
            )


def _layers(run: Run, normal: Any) -> None:
    shrink = 8 if run.quick else 1
    grow = 8 if run.on_gpu and not run.quick else 1  # or a card would mostly wait for launches
    for count, length, inputs, outputs in [
        (32 * grow, 64, 128, 512),
        (8 * grow, 256, 768 // shrink, 768),
        (64 * grow, 8, 512 // shrink, 512),
    ]:
        _layer(
            run,
            f"sequence {count} x {length}, {inputs} to {outputs}",
            nn.Linear(inputs, outputs, bias=False),
            normal(count, length, inputs),
            normal(count, length, outputs),
            per_sample.dense,
            lambda x, delta: _by_hand_product(lambda: delta, lambda: x),
        )

    for count, inputs, outputs, size, kernel in [
        (128, 16, 32, 14, 5),
        (32, 64, 64, 32, 3),
        (32, 256, 256, 7, 3),
    ]:
        count = count * grow // shrink
        _layer(
            run,
            f"conv {count} x {size}^2, {inputs} to {outputs}, {kernel}^2",
            nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False),
            normal(count, inputs, size, size),
            normal(count, outputs, size, size),
            functools.partial(per_sample.conv, kernel_size=kernel, padding=kernel // 2),
            functools.partial(_by_hand_conv, kernel=kernel),
        )

    for length, rows, width in [(64, 2048, 128), (256, 50_000 // shrink, 256)]:
        count = 32 * grow
        _layer(
            run,
            f"embedding {count} x {length}, {rows} x {width}",
            nn.Embedding(rows, width),
            torch.randint(rows, (count, length), device=run.device),
            normal(count, length, width),
            functools.partial(per_sample.embedding, num_embeddings=rows),
            functools.partial(_by_hand_embedding, rows=rows),
        )


def _ragged(run: Run, normal: Any) -> None:
    """Rows in no order, as an expert gets them. Samples have from a few to 100."""
    count, side = (4, 32) if run.quick else (64, 512)
    lengths = torch.linspace(2, 100, count).long()
    ids = torch.arange(count).repeat_interleave(lengths)[torch.randperm(int(lengths.sum()))]
    ids, x, delta = ids.to(run.device), normal(len(ids), side), normal(len(ids), side)

    def padded(rows: Any) -> Any:
        return nn.utils.rnn.pad_sequence(rows[ids.argsort()].split(lengths.tolist()), True)

    def one_by_one() -> Any:
        order = ids.argsort()
        pairs = zip(*(t[order].split(lengths.tolist()) for t in (x, delta)), strict=True)
        return torch.stack([((a @ a.T) * (b @ b.T)).sum() for a, b in pairs])

    peers = _by_hand_product(lambda: padded(delta), lambda: padded(x))
    peers["norms"]["by hand, each sample"] = one_by_one
    wide = padded(delta.double()).mT @ padded(x.double())
    for work, ours, exact in [
        ("norms", gradvar.PerSampleGradients.squared_norms, _norms(wide)),
        ("moments", _mean_and_variance, wide.var(0)),
    ]:

        def ragged(ours: Any = ours) -> Any:
            return ours(per_sample.dense(x, delta, sample_ids=ids, num_samples=count))

        case = f"{work}, ragged {count} x 2 to 100, {side} to {side}"
        run.compare(
            case, {"gradvar": ragged, **peers[work]}, functools.partial(relative_error, exact=exact)
        )


def _outer(x: Any, delta: Any) -> Any:
    return delta[:, :, None] * x[:, None, :]


def _variance_by_squares(x: Any, delta: Any) -> Any:
    return _from_sums(delta.T @ x, delta.T**2 @ x**2, len(x))


_each_gradient = torch.func.vmap(torch.func.grad(lambda w, a, d: d @ (w @ a)), (None, 0, 0))
_compiled_outer = torch.compile(_outer, dynamic=False)
_compiled_variance = torch.compile(_variance_by_squares, dynamic=False)


def _materialize(run: Run, normal: Any) -> None:
    side = (64 if run.quick else 1024) // (1 if run.on_gpu else 2)
    x, delta, weight = normal(256, side), normal(256, side), normal(side, side)
    shape = (256, side, side)

    def fill() -> None:
        # NumPy asks for huge pages, which makes this the quickest way to a filled new array.
        fresh = (
            torch.empty(shape, device=run.device)
            if run.on_gpu
            else torch.from_numpy(np.empty(shape, np.float32))
        )
        fresh.fill_(1)

    contenders = {
        "gradvar": per_sample.dense(x, delta).materialize,
        "plain fill": fill,
        "PyTorch": lambda: _outer(x, delta),
    }
    if run.on_gpu:  # no rotation: each result alone sweeps L2 clean
        in_cupy = functools.cache(lambda: [__import__("cupy").from_dlpack(t) for t in (x, delta)])
        contenders["CuPy"] = lambda: _outer(*in_cupy())
        contenders["torch.compile"] = lambda: _compiled_outer(x, delta)
        contenders["vmap"] = lambda: _each_gradient(weight, x, delta)
    case, exact = (
        f"materialize, 256 x {side} x {side}",
        _outer(x[-1:].double(), delta[-1:].double()),
    )
    seconds = run.compare(case, contenders, lambda got: relative_error(got[-1], exact))
    if run.on_gpu:
        share = 256 * weight.nbytes / seconds["gradvar"] / ceilings.copy_bandwidth(run)
        run.goal(case, "of copy bandwidth", 100 * share, "%", least=85)
        run.lead(case, seconds)


def _dense_moments(run: Run, normal: Any) -> None:
    side = 64 if run.quick else 1024
    x, delta, weight = normal(256, side), normal(256, side), normal(side, side)

    def contenders_for(x: Any, delta: Any) -> dict[str, Contender]:
        return {
            "gradvar": lambda: _mean_and_variance(per_sample.dense(x, delta)),
            "vmap, var_mean": lambda: torch.var_mean(_each_gradient(weight, x, delta), 0)[0],
            "by hand, no SNR, can cancel": lambda: _variance_by_squares(x, delta),
            **({"the same, compiled": lambda: _compiled_variance(x, delta)} if run.on_gpu else {}),
        }

    run.compare(
        f"dense moments, 256 x {side} x {side}",
        run.rotated(contenders_for, x, delta),
        functools.partial(relative_error, exact=_variance_by_squares(x.double(), delta.double())),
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
    _materialize(run, normal)
    _dense_moments(run, normal)
    _layers(run, normal)
    _ragged(run, normal)
