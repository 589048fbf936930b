"""The public functions."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from gradvar.jax._arguments import (
    check_batch,
    check_function,
    check_params,
    named_leaves,
)
from gradvar.jax._evaluation import Evaluation, Settings
from gradvar.jax._export import built, exported
from gradvar.jax._graph import Graph, Value
from gradvar.jax._jaxpr import Program
from gradvar.jax._moves import wide_dtype
from gradvar.jax._sharding import automatically, sample_spec, spec_of
from gradvar.jax._terms import Formed, combined
from gradvar.jax._totals import Totals, squared
from gradvar.jax._tracing import compiling


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Report:
    """Statistics of one sample's gradient, as `gradvar.snr` defines them. A pytree.

    Attributes:
        snr: signal / noise. It can be negative.
        signal: an unbiased estimate of the true gradient's squared norm.
        noise: the sum of all the variances.
        squared_norms: of each sample's gradient, (N,).
        variance: a tree like the parameters, with ddof = 1. None without `variance=True`.
    """

    snr: Any
    signal: Any
    noise: Any
    squared_norms: Any
    variance: Any


class _Pass(NamedTuple):
    evaluation: Evaluation
    losses: Any
    aux: Any
    gradients: list[Value]


@contextlib.contextmanager
def _running(
    program: Program, results: Any, params: Any, batch: Any, variance: bool | None
) -> Iterator[_Pass]:
    weights, arrays = jax.tree.leaves(params), jax.tree.leaves(batch)
    graph = Graph(program, [False] * len(weights) + [True] * len(arrays))
    outputs, gradients = graph.outputs[: -len(weights)], graph.outputs[-len(weights) :]
    graph.mark_needed(outputs)
    # A user's stricter rules have been applied to the loss, and are not meant for what follows.
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        settings = Settings(arrays[0], variance, graph.weight_sizes())
        evaluation = Evaluation(graph, [*weights, *arrays], settings)
        values = [evaluation.array(value, per_sample=True) for value in outputs]
        losses, aux = results.unflatten(values)
        yield _Pass(evaluation, losses, aux, gradients)


def _warn_of_forming(params: Any, causes: list[set[str]], named: set[str]) -> None:
    """`named` holds the parameters that have had their warning."""
    slow = []
    for (name, _), own in zip(named_leaves(params, "params"), causes, strict=True):
        if any(cause.startswith("psum") for cause in own):
            raise ValueError(
                f"under shard_map, the gradient of {name} is added up over devices, which mixes "
                "samples; call this outside shard_map, on the sharded batch"
            )
        if own and name not in named:
            slow.append(f"{name} ({', '.join(sorted(own))})")
            named.add(name)
    if slow:
        warnings.warn(
            f"{', '.join(slow)} took the slow route: there is no rule for the operation in "
            "brackets, so all samples' gradients are held in memory. The results are right; if "
            "that costs too much, measure fewer steps, or let the loss close over these parameters",
            stacklevel=1,  # the caller is JAX, which is tracing
        )


def _report(totals: list[Totals], count: int, variance: Any) -> Report:
    norms = sum(each.norms for each in totals)
    noise = sum(each.noise for each in totals)
    signal = sum(squared(each.mean) for each in totals) - noise / count
    # Each square that underflows loses up to `tiny`, and they must not add up to much of the noise.
    lost = sum(each.mean.size * float(jnp.finfo(each.mean.dtype).tiny) for each in totals)
    snr = jnp.where((noise < 1e3 * lost) & (signal < 1e6 * lost), jnp.nan, signal / noise)
    return Report(snr, signal, noise, norms, variance)


def value_and_grad(
    loss: Callable[..., Any], *, variance: bool = False, has_aux: bool = False
) -> Callable[..., tuple[Any, Any, Report]]:
    """A function (params, *batch) -> (mean loss, its gradient, report), which works inside `jit`.

    `loss(params, *example)` gives one example's scalar loss. Samples lie on axis 0 of every array
    in `batch`, and there are at least two. With `has_aux=True`, `loss` returns (loss, aux), and
    the first result is (mean loss, aux of each example).

    The report has `snr`, `signal`, `noise` and `squared_norms`, and with `variance=True` each
    parameter's `variance`. Outside `jit`, `loss` is traced in every call.
    """
    check_function(loss)
    named: set[str] = set()

    def compute(program: Program, results: Any, params: Any, batch: Any) -> tuple[Any, Any, Report]:
        with _running(program, results, params, batch, bool(variance)) as run:
            totals = [run.evaluation.totals(value) for value in run.gradients]
            _warn_of_forming(params, list(map(run.evaluation.causes, run.gradients)), named)
            like_params, count = jax.tree.structure(params).unflatten, len(run.losses)
            pairs = zip(totals, run.gradients, strict=True)
            grads = like_params([each.mean.astype(value.aval.dtype) for each, value in pairs])
            variances = like_params([each.variance for each in totals]) if variance else None
            value = run.losses.mean()
            return (value, run.aux) if has_aux else value, grads, _report(totals, count, variances)

    def measure(program: Program, results: Any, params: Any, batch: Any) -> Any:
        whole, each, own = PartitionSpec(), sample_spec(batch), jax.tree.map(spec_of, params)
        report = Report(whole, whole, whole, each, own if variance else None)
        specs = (whole, each) if has_aux else whole, own, report
        bound = functools.partial(compute, program, results)
        return automatically(bound, (params, batch), specs, only=each)

    compiled = compiling(measure, has_aux)

    def measured(params: Any, *batch: Any) -> tuple[Any, Any, Report]:
        check_params(params)
        check_batch(batch, least=2)
        results: tuple[Any, Any, Report] = compiled(loss, params, batch)
        return results

    return measured


def _exported(program: Program, results: Any, params: Any, batch: Any) -> list[Any]:
    with _running(program, results, params, batch, variance=None) as run:
        terms = [combined(run.evaluation.terms(value)) for value in run.gradients]
        causes = [{t.cause for t in own if isinstance(t, Formed) and t.cause} for own in terms]
        _warn_of_forming(params, causes, set())
        pairs = zip(terms, run.gradients, strict=True)
        return [
            exported(own, value.shape, wide_dtype(value), len(run.losses)) for own, value in pairs
        ]


def _factors(program: Program, results: Any, params: Any, batch: Any) -> Any:
    bound = functools.partial(_exported, program, results)
    return automatically(bound, (params, batch), PartitionSpec(), only=sample_spec(batch))


_compiled_factors = compiling(_factors, has_aux=False)


def per_sample_gradients(loss: Callable[..., Any], params: Any, *batch: Any) -> Any:
    """A tree like `params` of `PerSampleGradients`, which gradvar's functions take.

    The arguments are as for `value_and_grad`. Call it outside `jit`. It traces `loss` in every
    call, and compiles only if that gives a new program.
    """
    check_function(loss)
    check_params(params)
    check_batch(batch, least=1)
    factors = _compiled_factors(loss, params, batch)
    first = jax.tree.leaves(factors)[0]
    if isinstance(first, jax.core.Tracer):
        raise TypeError(
            "per_sample_gradients gives objects that JAX cannot trace; call it outside jit, vmap "
            "and grad, or use gradvar.jax.value_and_grad inside them"
        )
    device, count = min(first.devices(), key=lambda each: each.id), len(jax.tree.leaves(batch)[0])
    weights, structure = jax.tree.flatten(params)
    pairs = enumerate(zip(factors, weights, strict=True))
    return structure.unflatten(
        [built(own, (count, *jnp.shape(w)), device)._of(place) for place, (own, w) in pairs]
    )
