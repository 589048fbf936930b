"""Moments and norms of arrays, beside the array libraries and a plain pass over the same bytes."""

import functools
import os
from typing import Any
from unittest import mock

import numpy as np
import torch

import gradvar
from bench import ceilings
from bench.harness import Contender, Run, relative_error, resident_megabytes


@functools.cache
def _jax_kernels() -> tuple[Any, Any]:
    import jax

    moments = jax.jit(lambda x: (x.mean(0), x.var(0, ddof=1)))
    return moments, jax.jit(lambda x: (x * x).sum(1, dtype="float32"))


@functools.cache
def _cupy_norms() -> Any:
    """Fused, which cupy.linalg.norm is not."""
    return __import__("cupy").ReductionKernel(
        "T x", "float32 y", "float(x) * float(x)", "a + b", "y = a", "0", "squared_norms"
    )


_compiled_moments = torch.compile(lambda x: torch.var_mean(x, 0)[::-1], dynamic=False)
_compiled_norms = torch.compile(lambda x: [x.float().square().sum(1)], dynamic=False)


def _views(run: Run, x: Any) -> tuple[Contender, Contender]:
    """x in NumPy or CuPy, and in JAX. Made on first use, so that a missing one fails alone."""

    def in_jax() -> Any:  # JAX has one layout, so a transposed input is a copy that is not timed
        return __import__("jax").dlpack.from_dlpack(x.contiguous())

    library = "cupy" if run.on_gpu else "numpy"
    return functools.cache(lambda: __import__(library).from_dlpack(x)), functools.cache(in_jax)


def _moments(run: Run, x: Any) -> dict[str, Contender]:
    array, in_jax = _views(run, x)

    def ours() -> Any:
        moments = gradvar.moments(x)
        return moments.mean, moments.variance

    def with_library() -> Any:
        mean = array().mean(0, keepdims=True)
        return mean, array().var(0, ddof=1, **({} if run.on_gpu else {"mean": mean}))

    return {
        "gradvar": ours,
        "CuPy" if run.on_gpu else "NumPy": with_library,
        "torch.var_mean": lambda: torch.var_mean(x, 0)[::-1],
        "JAX": lambda: [part.block_until_ready() for part in _jax_kernels()[0](in_jax())],
        **({"torch.compile": lambda: _compiled_moments(x)} if run.on_gpu else {}),
    }


def _norms(run: Run, x: Any) -> dict[str, Contender]:
    array, in_jax = _views(run, x)
    on_gpu = {
        "CuPy": lambda: [_cupy_norms()(array(), axis=1)],
        "torch.compile": lambda: _compiled_norms(x),
    }
    return {
        "gradvar": lambda: [gradvar.squared_norms(x)],
        **(on_gpu if run.on_gpu else {"NumPy": lambda: [np.vecdot(array(), array())]}),
        "PyTorch": lambda: [torch.linalg.vector_norm(x, dim=1, dtype=torch.float32) ** 2],
        "JAX": lambda: [_jax_kernels()[1](in_jax()).block_until_ready()],
    }


def _measure(run: Run, copy_bandwidth: float, label: str, x: Any, with_norms: bool) -> None:
    def plain_sum() -> None:
        ceilings.library().plain_sum(x.data_ptr(), x.numel(), ceilings.threads())

    def plain_passes() -> None:
        """The least that moments take: the sum, and a state and its copy in new memory."""
        plain_sum()
        state = torch.from_numpy(np.empty((2, x.shape[1]))).fill_(1)
        _ = [torch.from_numpy(np.empty(x.shape[1])).copy_(row) for row in state]

    # The contenders, the exact result, and how many arrays like it a call writes.
    cases = {"moments": (_moments, x.double().var(0), 2)}
    if with_norms:
        cases["squared norms"] = (_norms, x.double().square_().sum(1), 1)
    for work, (contenders, exact, results) in cases.items():
        case = f"{work}, {label}"
        if run.on_gpu:
            torch.cuda.empty_cache()  # CuPy and JAX cannot use what PyTorch holds
        seconds = run.compare(
            case,
            run.rotated(functools.partial(contenders, run), x)
            | ({} if run.on_gpu else {"plain sum": plain_sum}),
            lambda got, exact=exact: relative_error(got[-1], exact),
        )
        if run.on_gpu:
            share = (x.nbytes + results * exact.nbytes) / seconds["gradvar"] / copy_bandwidth
            run.goal(case, "of copy bandwidth", 100 * share, "%", least=85)
            run.lead(case, seconds)
        else:
            share = 100 * seconds["plain sum"] / seconds["gradvar"]
            unit = f"% of {x.nbytes / seconds['plain sum'] / 1e9:.1f} GB/s"
            run.note(case, "share of the plain sum's bandwidth", share, unit)
    if len(x) <= 8 and not run.on_gpu:  # apart: pages come slowly after the peers' large arrays
        limits = {"plain sum": plain_sum, "plain passes": plain_passes}
        run.compare(f"the limit, {label}", {"gradvar": _moments(run, x)["gradvar"], **limits})


def _small_calls(run: Run, small: Any) -> None:
    contenders: dict[str, Contender] = {
        "gradvar norms": lambda: gradvar.squared_norms(small),
        "gradvar moments": lambda: gradvar.moments(small),
    }
    if not run.on_gpu:
        run.compare("a small call, 32 x 64", contenders)
        return
    contenders["PyTorch norms"] = lambda: torch.linalg.vector_norm(small, dim=1) ** 2
    for launcher in ("native", "cupy"):
        case = f"a small call, {launcher} launcher"
        with mock.patch.dict(os.environ, GRADVAR_LAUNCHER=launcher):
            try:
                seconds = run.compare(case, contenders)
            except RuntimeError as failure:
                run.note(case, f"{launcher} launcher failed", str(failure))
                continue
        run.goal(case, "squared_norms", 1e6 * seconds["gradvar norms"], "us", most=30)


def main(run: Run) -> None:
    scale = 2**-8 if run.quick else 4 if run.on_gpu else 1
    wide, long = int(2**18 * scale), int(2**22 * scale * (2 if run.on_gpu else 1))

    def normal(*shape: int) -> Any:
        if run.on_gpu:
            return torch.randn(shape, device=run.device)
        return torch.from_numpy(np.random.default_rng(0).standard_normal(shape, np.float32))

    torch.manual_seed(0)
    measure = functools.partial(_measure, run, ceilings.copy_bandwidth(run) if run.on_gpu else 0)
    measure(f"256 x {wide}", normal(256, wide), with_norms=True)
    _small_calls(run, normal(32, 64))
    measure(f"tall, {long} x 8", normal(long, 8), with_norms=False)
    measure(f"wide, 8 x {long}", normal(8, long), with_norms=False)
    measure(f"transposed, 256 x {wide}", normal(wide, 256).T, with_norms=False)
    if run.on_gpu:  # at 4 GiB, the time in Python counts for less
        measure(f"float16, 2048 x {wide}", normal(2048, wide).half(), with_norms=True)
    if run.on_gpu or run.quick:
        return
    arrays = {count: normal(count, 2**14) for count in (1000, 10_000)}
    run.compare(
        "moments at ten times N",
        {f"gradvar, N={n}": functools.partial(gradvar.moments, x) for n, x in arrays.items()},
    )
    for count in arrays:
        setup = f"import numpy, gradvar; x = numpy.ones(({count}, 2**14), 'float32')"
        before, peak = resident_megabytes(setup, "gradvar.moments(x).variance")
        run.note("array moments", f"working memory at N={count}", peak - before, "MB")
