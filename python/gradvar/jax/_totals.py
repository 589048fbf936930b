"""The statistics of one parameter's terms, without holding its N gradients.

There are two algorithms. One works on the factors alone and subtracts sums of squares. The other
forms a few samples' gradients at a time and takes their deviations from a running mean. It works on
any terms and loses no digits, so it also redoes what the first one cannot vouch for.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from gradvar.jax import _arithmetic as arithmetic
from gradvar.jax._sharding import automatically, lanes_for
from gradvar.jax._terms import BOTH, LEFT, RIGHT, Product, Term, sources_of, with_sources

_FORMING_COST = 100  # of an entry's passes through memory, in a matrix product's operations
_CHUNK_ON_CPU, _CHUNK_ELSEWHERE = 2**20, 2**24  # entries that are formed at a time
_LARGEST_LOSS = 100  # a difference is trusted if its operands are at most this many times as large
_LARGEST_LOSS_IF_ROUNDED = 8  # where an accelerator may multiply in TF32 or bfloat16
_LARGEST_LOSS_OF_ONE = 1000  # the same for one sample's norm, which weighs less


class Totals(NamedTuple):
    """A gradient's mean, its samples' squared norms, and its variances' sum."""

    mean: Any
    norms: Any
    noise: Any
    variance: Any  # None unless it was asked for


def squared(array: Any) -> Any:
    return jnp.square(array).sum()


def _factor_size(term: Product) -> int:
    left = 1 if term.is_lookup else term.extent(LEFT)
    return term.positions * term.extent(BOTH) * (left + term.extent(RIGHT))


class _Parameter(NamedTuple):
    terms: Sequence[Term]
    offset: Any
    shape: tuple[int, ...]
    dtype: Any
    samples: int
    variance: bool

    @property
    def varies(self) -> list[bool]:
        return [flag for term in self.terms for flag in term.varies]

    def gradient(self, *arrays: Any) -> Any:
        """Of one sample, without the offset."""
        return arithmetic.gradient_of(self.terms, self.shape, self.dtype, *arrays)

    def shifted(self, array: Any) -> Any:
        return array if self.offset is None else array + self.offset


def _chunk(parameter: _Parameter, samples: int) -> int:
    products = [term for term in parameter.terms if isinstance(term, Product)]
    size = max(math.prod(parameter.shape) + sum(map(_factor_size, products)), 1)
    room = _CHUNK_ON_CPU if jax.default_backend() == "cpu" else _CHUNK_ELSEWHERE
    return next(n for n in range(min(max(room // size, 1), samples), 0, -1) if samples % n == 0)


def _sum_of_rows(array: Any) -> Any:
    if len(array) == 1 or jax.default_backend() != "cpu":
        return array.sum(0)
    # There, XLA sums along the first of three axes several times slower than it multiplies.
    return jnp.tensordot(jnp.ones(len(array), array.dtype), array, 1)


def _each(function: Callable[[Any], Any], arrays: dict[int, Any]) -> Any:
    """As vmap, but XLA's products are faster without a batch axis of length 1."""
    if len(next(iter(arrays.values()))) > 1:
        return jax.vmap(function)(arrays)
    return jax.tree.map(lambda x: x[None], function({i: x[0] for i, x in arrays.items()}))


def _moments(rows: Any, variance: bool) -> tuple[Any, Any]:
    """The mean along axis 0, and the squared deviations from it: for each entry, or of them all."""
    if len(rows) == 1:
        return rows[0], 0
    mean = _sum_of_rows(rows) / len(rows)
    return mean, _sum_of_rows(jnp.square(rows - mean)) if variance else squared(rows - mean)


def _by_forming(parameter: _Parameter) -> Totals:
    varies, variance, lanes = parameter.varies, parameter.variance, lanes_for(parameter.samples)
    samples = parameter.samples // lanes
    chunk, arrays = _chunk(parameter, samples), sources_of(parameter.terms)

    def of_chunk(own: dict[int, Any]) -> tuple[Any, Any, Any]:
        def of_sample(own: dict[int, Any]) -> tuple[Any, Any]:
            formed = parameter.gradient(*(own.get(i, x) for i, x in enumerate(arrays)))
            return formed, squared(parameter.shifted(formed))

        gradients, norms = _each(of_sample, own)
        return *_moments(gradients, variance), norms

    def add_chunk(state: tuple[Any, Any, Any], own: dict[int, Any]) -> tuple[Any, Any]:
        (mean, deviations, done), (own_mean, own_deviations, norms) = state, of_chunk(own)
        step, share = own_mean - mean, 1 / (done + 1)
        between = (jnp.square(step) if variance else squared(step)) * (chunk * done * share)
        return (mean + step * share, deviations + own_deviations + between, done + 1), norms

    def of_lane(own: dict[int, Any]) -> tuple[Any, Any, Any]:
        like = next(iter(own.values()))  # under shard_map, a carry must vary as this does
        shapes = parameter.shape, parameter.shape if variance else (), ()
        zeros = tuple(jnp.zeros_like(like, parameter.dtype, shape) for shape in shapes)
        if chunk == samples:
            mean, deviations, norms = of_chunk({index: x[0] for index, x in own.items()})
            return mean, zeros[1] + deviations, norms
        (mean, deviations, _), norms = lax.scan(add_chunk, zeros, own)
        return mean, deviations, norms

    layout = (lanes, samples // chunk, chunk)
    own = {i: x.reshape(*layout, *x.shape[1:]) for i, x in enumerate(arrays) if varies[i]}
    means, within, norms = _each(of_lane, own)
    mean, between = _moments(means, variance)
    spread = (_sum_of_rows(within) + samples * between) / (parameter.samples - 1)
    mean, norms = parameter.shifted(mean), norms.reshape(-1)
    return Totals(mean, norms, spread.sum(), spread if variance else None)


def _fit_for_factors(parameter: _Parameter) -> list[Product]:
    """The terms, if they are one product, or a lookup and its tied product, and that is cheaper."""
    products = [term for term in parameter.terms if isinstance(term, Product)]
    products.sort(key=lambda term: not term.is_lookup)
    size = math.prod(parameter.shape)
    if len(products) != len(parameter.terms) or len(products) > (1 if parameter.variance else 2):
        return []
    if len(products) == 2:
        lookup, other = products
        products[1] = other if other.axes == lookup.axes else other.swapped()
        if not lookup.is_lookup or other.is_lookup or products[1].axes != lookup.axes:
            return []
    last = products[-1]
    if last.is_lookup:
        return products
    has_variances = last.positions == 1 or not parameter.variance
    is_cheaper = 2 * last.positions * _factor_size(last) < _FORMING_COST * size
    return products if has_variances and is_cheaper and _factor_size(last) < size else []


def _divided(factor: Any, count: int, dtype: Any) -> tuple[Any, int]:
    """Dividing a factor is cheaper than dividing the product, but must not round a narrow one."""
    return (factor / count, 1) if factor.dtype == dtype else (factor, count)


def _variance(term: Product, factors: Any, mean: Any) -> Any:
    """Where no entry of a gradient sums several positions. NaN marks what cannot be trusted."""
    (left, right), count, dtype = factors, len(factors[0]), mean.dtype
    left = left if term.is_lookup else jnp.square(left.astype(dtype))
    right = right.astype(dtype) * (right.astype(dtype) / (count - 1))
    subtracted = mean * (mean * (count / (count - 1)))
    variance = arithmetic.entries(term, left, right, dtype, arithmetic.EXACT) - subtracted
    underflow = jnp.finfo(dtype).tiny / jnp.finfo(dtype).eps
    is_trusted = subtracted <= _LARGEST_LOSS * variance + underflow
    return jnp.where(is_trusted, jnp.maximum(variance, 0), jnp.nan)


def _may_be_rounded(term: Product, factors: Any) -> bool:
    """Whether its mean, which is made at the loss's own precision, may have lost digits."""
    is_exact = term.is_lookup or term.precision in (arithmetic.EXACT, (arithmetic.EXACT,) * 2)
    has_float32 = any(factor.dtype == jnp.float32 for factor in factors)
    return has_float32 and not is_exact and jax.default_backend() != "cpu"


def _from_factors(parameter: _Parameter, terms: Sequence[Product]) -> Totals:
    dtype, count, offset = parameter.dtype, parameter.samples, parameter.offset
    mean, norms, magnitudes, factors = 0, 0, 0, []
    for term in terms:
        axes = [0 if flag else None for flag in term.varies]
        left, right = pair = jax.vmap(term.matrices, axes)(*term.sources)
        precision = arithmetic.EXACT if parameter.variance else term.precision
        right, divisor = _divided(right, count, dtype)
        mean += arithmetic.entries(term, left, right, dtype, precision) / divisor
        if term.is_lookup:
            pair = jax.vmap(partial(arithmetic.without_repeats, term, dtype=dtype))(*pair)
        own, magnitude = jax.vmap(partial(arithmetic.norms, term, dtype=dtype))(*pair)
        norms, magnitudes = norms + own, magnitudes + magnitude
        factors.append(pair)
    if len(terms) == 2:
        norms += 2 * jax.vmap(partial(arithmetic.tied_overlap, dtype=dtype))(*chain(*factors))
    if parameter.variance:
        variance = _variance(terms[0], factors[0], mean)
        noise = variance.sum()
    else:
        noise, variance = (jnp.sum(norms) - count * squared(mean)) / (count - 1), None
    largest = jnp.maximum(norms, magnitudes).mean()
    is_rounded = not parameter.variance and any(map(_may_be_rounded, terms, factors))
    most = _LARGEST_LOSS_IF_ROUNDED if is_rounded else _LARGEST_LOSS
    is_trusted = jnp.isfinite(noise) & (noise * most >= largest)
    if offset is not None:
        norms, magnitudes = norms + squared(offset), magnitudes + squared(offset)
        for term, pair in zip(terms, factors, strict=True):
            norms += 2 * jax.vmap(partial(arithmetic.overlap, term, array=offset))(*pair)
    is_trusted &= jnp.all(norms * _LARGEST_LOSS_OF_ONE >= magnitudes)
    return Totals(
        parameter.shifted(mean), *_unless(is_trusted, (norms, noise, variance), parameter)
    )


def _unless(is_trusted: Any, found: tuple[Any, ...], parameter: _Parameter) -> Any:
    """The totals after the mean: as found, or else by forming."""
    if not parameter.variance:
        return lax.cond(is_trusted, lambda: found, lambda: _by_forming(parameter)[1:])

    # cond would copy the variances, and a loop that runs once at most does not. The barrier keeps
    # XLA from moving the body out of it.
    def redo(state: tuple[Any, Any]) -> tuple[Any, Any]:
        is_done, arrays = lax.optimization_barrier((state[0], sources_of(parameter.terms)))
        terms = with_sources(parameter.terms, arrays)
        return ~is_done, _by_forming(parameter._replace(terms=terms))[1:]

    return lax.while_loop(lambda state: ~state[0], redo, (is_trusted, found))[1]


def totals_of(
    terms: Sequence[Term], offset: Any, aval: Any, dtype: Any, samples: int, variance: bool
) -> Totals:
    """Of the sum of the terms and `offset`, which all samples share. `aval` is the gradient's."""

    def compute(offset: Any, *arrays: Any) -> Totals:
        parameter = _Parameter(
            with_sources(terms, arrays), offset, aval.shape, dtype, samples, variance
        )
        if not any(parameter.varies):
            mean = parameter.shifted(parameter.gradient(*arrays))
            norms, zeros = jnp.full(samples, squared(mean)), jnp.zeros_like(mean)
            return Totals(mean, norms, zeros.sum(), zeros if variance else None)
        products = _fit_for_factors(parameter)
        return _from_factors(parameter, products) if products else _by_forming(parameter)

    spec = aval.sharding.spec
    specs = Totals(spec, PartitionSpec(), PartitionSpec(), spec if variance else None)
    totals: Totals = automatically(compute, (offset, *sources_of(terms)), specs)
    return totals
