"""Moments and norms of arrays, beside the array libraries and a plain pass over the same bytes."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import gradvar
from bench import ceilings
from bench.harness import Contender, Run, relative_error, resident_megabytes


@functools.cache
def _jax_kernels() -> tuple[Any, Any]:
    import jax

    return jax.jit(lambda x: (x.mean(0), x.var(0, ddof=1))), jax.jit(lambda x: (x * x).sum(1))


def _rotating(run: Run, x: Any) -> Callable[[], Any]:
    """On a GPU, copies take turns, so that no call finds its input in L2."""
    return itertools.cycle([x, x.clone()] if run.on_gpu else [x]).__next__


def _yardstick(run: Run, x: Any) -> tuple[str, Contender, int]:
    """Its name, the work, and how many bytes that moves."""
    if run.on_gpu:
        target = torch.empty_like(x)
        return "plain copy", lambda: (target.copy_(x), None)[1], 2 * x.nbytes
    total = functools.partial(
        ceilings.library().plain_sum, x.data_ptr(), x.numel(), ceilings.threads()
    )
    return "plain sum", lambda: (total(), None)[1], x.nbytes


def _measure(run: Run, label: str, x: Any, with_norms: bool) -> None:
    pick = _rotating(run, x)
    xp = __import__("cupy") if run.on_gpu else np
    name = "CuPy" if run.on_gpu else "NumPy"

    def array() -> Any:
        return xp.from_dlpack(pick())

    @functools.cache
    def in_jax() -> Any:  # JAX has one layout, so a transposed input is a copy that is not timed
        return __import__("jax").dlpack.from_dlpack(x.contiguous())

    def ours() -> Any:
        moments = gradvar.moments(pick())
        return moments.mean, moments.variance

    def with_library() -> Any:
        values = array()
        mean = values.mean(0, keepdims=True)
        return mean, values.var(0, ddof=1, **({} if run.on_gpu else {"mean": mean}))

    compiled = torch.compile(lambda t: torch.var_mean(t, 0)[::-1], dynamic=False)
    stick, plain, moved = _yardstick(run, x)
    cases: dict[str, tuple[dict[str, Contender], Any]] = {
        "moments": (
            {
                "gradvar": ours,
                name: with_library,
                "torch.var_mean": lambda: torch.var_mean(pick(), 0)[::-1],
                "JAX": lambda: [part.block_until_ready() for part in _jax_kernels()[0](in_jax())],
                **({"torch.compile": lambda: compiled(pick())} if run.on_gpu else {}),
            },
            x.double().var(0),
        )
    }
    if with_norms:
        cases["squared norms"] = (
            {
                "gradvar": lambda: [gradvar.squared_norms(pick())],
                name: lambda: [
                    np.vecdot(array(), array())
                    if xp is np
                    else xp.linalg.norm(array(), axis=1) ** 2
                ],
                "PyTorch": lambda: [torch.linalg.vector_norm(pick(), dim=1) ** 2],
                "JAX": lambda: [_jax_kernels()[1](in_jax()).block_until_ready()],
            },
            x.double().square().sum(1),
        )
    for work, (contenders, exact) in cases.items():
        case = f"{work}, {label}"
        seconds = run.compare(
            case,
            {**contenders, stick: plain},
            lambda got, exact=exact: relative_error(got[-1], exact),
        )
        ceiling = moved / seconds[stick]
        share = 100 * x.nbytes / seconds["gradvar"] / ceiling
        run.note(case, f"share of the {stick}'s bandwidth", share, f"% of {ceiling / 1e9:.1f} GB/s")


def main(run: Run) -> None:
    scale = 2**-8 if run.quick else 4 if run.on_gpu else 1
    wide, long = int(2**18 * scale), int(2**22 * scale * (2 if run.on_gpu else 1))

    def normal(*shape: int) -> Any:
        values = np.random.default_rng(0).standard_normal(shape, np.float32)
        return torch.from_numpy(values).to(run.device)

    _measure(run, f"256 x {wide}", normal(256, wide), with_norms=True)
    _measure(run, f"tall, {long} x 8", normal(long, 8), with_norms=False)
    _measure(run, f"wide, 8 x {long}", normal(8, long), with_norms=False)
    _measure(run, f"transposed, 256 x {wide}", normal(wide, 256).T, with_norms=False)

    small = normal(32, 64)
    run.compare(
        "a small call, 32 x 64",
        {
            "gradvar norms": lambda: gradvar.squared_norms(small),
            "gradvar moments": lambda: gradvar.moments(small),
        },
    )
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
