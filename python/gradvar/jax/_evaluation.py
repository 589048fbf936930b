"""Runs one example's gradient program on a batch, and reads its gradients as terms or totals.

Every operation is traced, as `vmap(grad)` would. What the terms make unnecessary, above all the N
gradients themselves, is left unused, and `jit` removes it.
"""

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from gradvar.jax._causes import cause_of_forming
from gradvar.jax._graph import (
    LOOKUPS,
    Graph,
    Node,
    Value,
    addends,
    first_scanned,
    increments,
    is_zero,
    unbroadcast,
)
from gradvar.jax._jaxpr import with_dtype
from gradvar.jax._moves import (
    Arrangement,
    arrangement,
    is_move,
    is_pieced_together,
    is_real,
    moved,
    wide_dtype,
)
from gradvar.jax._products import RULES
from gradvar.jax._terms import Formed, Product, Term, combined, scaled
from gradvar.jax._totals import Totals, squared, totals_of


def _has_product(terms: Sequence[Term]) -> bool:
    return any(isinstance(term, Product) for term in terms)


class Settings(NamedTuple):
    batch: Any  # any array with the samples on axis 0
    variance: bool | None  # whether totals have variances. With None, only terms are wanted
    weight_sizes: set[int]


class Evaluation:
    def __init__(self, graph: Graph, inputs: Sequence[Any], settings: Settings) -> None:
        self._settings = settings
        self._arrays = graph.constants | dict(zip(graph.inputs, inputs, strict=True))
        self._terms: dict[Value, list[Term]] = {}
        self._totals: dict[Value, Totals] = {}
        for node in graph.nodes:
            results = self._scan(node) if node.body else self._mapped(node)
            self._arrays.update(zip(node.outputs, results, strict=True))

    def array(self, value: Value, per_sample: bool) -> Any:
        array = self._arrays[value]
        return (
            array
            if value.varies or not per_sample
            else jax.vmap(lambda _: array)(self._settings.batch)
        )

    def _mapped(self, node: Node) -> Sequence[Any]:
        arrays = [self._arrays[value] for value in node.inputs]
        varying = {index: arrays[index] for index, v in enumerate(node.inputs) if v.varies}
        if node.name == "barrier" or not varying:
            return node.apply(*arrays)

        def of_one(own: dict[int, Any]) -> Sequence[Any]:
            return node.apply(*(own.get(index, array) for index, array in enumerate(arrays)))

        try:
            return list(jax.vmap(of_one)(varying))
        except Exception:  # JAX has no one type for an operation that it cannot batch
            return list(lax.map(of_one, varying))

    def _scan(self, node: Node) -> list[Any]:
        """Also gives the terms of what it stacks or adds up, and the totals of what it stacks.

        Totals taken in the body spare the memory of every layer's factors.
        """
        body, params = node.body, node.params
        assert body
        constants, scanned, count = params["num_consts"], first_scanned(node), params["num_carry"]
        arrays = [
            self.array(v, own.varies) for v, own in zip(node.inputs, body.inputs, strict=True)
        ]
        recipes: dict[int, list[Term]] = {}

        def swapped(each: Sequence[Any], varies: Sequence[bool]) -> list[Any]:
            return [x.swapaxes(0, 1) if flag else x for x, flag in zip(each, varies, strict=True)]

        def step(carry: list[Any], slices: list[Any]) -> Any:
            inputs = [*arrays[:constants], *carry, *slices]
            inner = Evaluation(body, inputs, self._settings)
            results, sources, totals = [], {}, {}
            for index, (own, outer) in enumerate(zip(body.outputs, node.outputs, strict=True)):
                results.append(inner.array(own, outer.varies))
                parts = increments(node, index) if index < count else [own]
                if not (parts and outer.uses and outer.avoidable_node and is_real(outer)):
                    continue
                terms = combined([term for part in parts for term in inner.terms(part)])
                if index >= count and self._settings.variance is not None:
                    totals[index] = inner.totals(own)
                if index >= count or all(isinstance(term, Product) for term in terms):
                    recipes[index] = [replace(term, sources=()) for term in terms]
                    sources[index] = [term.sources for term in terms]
            return results[:count], (results[count:], sources, totals)

        slices = swapped(arrays[scanned:], [value.varies for value in node.inputs[scanned:]])
        settings = {name: params[name] for name in ("length", "reverse", "unroll")}
        carry, (stacks, sources, totals) = lax.scan(
            step, arrays[constants:scanned], slices, **settings
        )
        for index, terms in recipes.items():
            found = list(self.terms(node.inputs[constants + index])) if index < count else []
            for term, own in zip(terms, sources[index], strict=True):
                join = term.summed if isinstance(term, Product) and index < count else term.stacked
                found.append(join(params["length"], swapped(own, term.varies)))
            self._terms[node.outputs[index]] = found
        for index, each in totals.items():
            whole = each._replace(norms=each.norms.sum(0), noise=each.noise.sum())
            self._totals[node.outputs[index]] = whole
        return [*carry, *swapped(stacks, [value.varies for value in node.outputs[count:]])]

    def terms(self, value: Value) -> list[Term]:
        """Terms that add up to the value."""
        if value not in self._terms:
            terms = [] if is_zero(value) else self._by_rule(value)
            if terms is None or (terms and not _has_product(terms)):
                cause = cause_of_forming(value, self._settings.weight_sizes)
                sources = (self._arrays[value],)
                terms = [Formed(value.shape, sources, (value.varies,), jnp.asarray, cause)]
            self._terms[value] = terms
        return self._terms[value]

    def causes(self, value: Value) -> set[str]:
        """The operations that keep the value, or a part of it, from the rules."""
        parts = [part for part in addends(value) if part.varies]
        if found := self._arrangement(parts):
            return set().union(*map(self.causes, found[0]))
        terms = (term for part in parts for term in self.terms(part))
        return {term.cause for term in terms if isinstance(term, Formed) and term.cause}

    def _by_rule(self, value: Value) -> list[Term] | None:
        node = value.avoidable_node
        if not node or not is_real(value) or not all(each.size for each in node.inputs):
            return None
        if (parts := addends(value)) != [value]:
            return [term for part in parts for term in self.terms(part)]
        if is_move(node):
            results = [
                moved(term, node, index, value)
                for index, source in enumerate(node.inputs)
                for term in self.terms(source)
            ]
            return [term for term in results if term] if all(results) else None
        if (multiple := self._multiple(node)) is not None:
            return multiple
        if node.name == "dynamic_update_slice" and not is_zero(node.inputs[0]):
            return None
        rows = node.inputs[1 if node.name == "dynamic_update_slice" else -1]
        if node.name in LOOKUPS and cause_of_forming(rows, self._settings.weight_sizes):
            return None
        product = RULES[node.name](node, self._arrays) if node.name in RULES else None
        earlier = self.terms(node.inputs[0]) if product and product.is_lookup else []
        return [*earlier, product] if product else None

    def _multiple(self, node: Node) -> list[Term] | None:
        """Of products, by one number."""
        if node.name == "neg":
            return [scaled(term, -1, False, operator.mul) for term in self.terms(node.inputs[0])]
        for index in {"mul": (0, 1), "div": (0,)}.get(node.name, ()):
            whole, (number, _) = node.inputs[index], unbroadcast(node.inputs[1 - index], 0)
            fits = number.size == 1 and whole.shape == node.outputs[0].shape
            if fits and _has_product(terms := self.terms(whole)):
                how = operator.mul if node.name == "mul" else operator.truediv
                return [scaled(term, self._arrays[number], number.varies, how) for term in terms]
        return None

    def totals(self, value: Value, offset: Any = None) -> Totals:
        """Of the value plus an array that all examples share, such as a weight penalty's gradient.

        Where the value is pieced together from others, each is summed up alone.
        """
        dtype, parts = wide_dtype(value), addends(value)
        for part in parts:
            if not (part.varies or is_zero(part)):
                shared = jnp.asarray(self._arrays[part], dtype)
                offset = shared if offset is None else offset + shared
        parts = [part for part in parts if part.varies]
        if offset is None and len(parts) == 1 and parts[0] in self._totals:
            return self._totals[parts[0]]
        if not value.size or not (found := self._arrangement(parts)):
            terms = combined([term for part in parts for term in self.terms(part)])
            samples, variance = len(self._settings.batch), bool(self._settings.variance)
            return totals_of(terms, offset, value.aval, dtype, samples, variance)
        sources, arrange = found
        offsets = [None] * len(sources)
        if offset is not None:
            examples = [with_dtype(source.aval, wide_dtype(source)) for source in sources]
            offsets = jax.linear_transpose(arrange, *examples)(offset)
        each = [self.totals(source, own) for source, own in zip(sources, offsets, strict=True)]
        mean, norms = arrange(*(own.mean for own in each)), sum(own.norms for own in each)
        if offset is not None and sum(source.size for source in sources) < value.size:
            rest = offset - arrange(*offsets)
            mean, norms = mean + rest, norms + squared(rest)
        variances = arrange(*(own.variance for own in each)) if self._settings.variance else None
        return Totals(mean, norms, sum(own.noise for own in each), variances)

    def _arrangement(self, parts: Sequence[Value]) -> Arrangement | None:
        """How their sum is put together, unless its own terms do as well."""
        found = arrangement(parts)
        if not found or is_pieced_together(parts):
            return found
        # Moving a product's factors is free, and moving its totals is not.
        return None if all(isinstance(t, Product) for t in self.terms(parts[0])) else found
