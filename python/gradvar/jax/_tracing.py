"""One example's gradient program, traced in every call and compiled only when it is new.

`jit` knows a function by its identity. It would keep the values that a loss closed over when it was
first seen, and compile each new lambda. Here a program is known by what it does, and the arrays
that it closes over are arguments.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
from jax.sharding import PartitionSpec

from gradvar.jax._arguments import checked_loss
from gradvar.jax._jaxpr import Program, traced
from gradvar.jax._sharding import automatically, sample_spec

_MOST_COMPILED = 64


@dataclass(frozen=True)
class Gradient:
    """`results` is the structure of the loss and its aux. The program lacks its arrays."""

    outline: Hashable
    results: Any
    program: Program = field(compare=False)

    def with_arrays(self, arrays: Sequence[Any]) -> Program:
        given, constants = iter(arrays), self.program.constants.items()
        filled = {each: next(given) if value is None else value for each, value in constants}
        return replace(self.program, constants=filled)


def _gradient_of(
    loss: Callable[..., Any], has_aux: bool, params: Any, batch: Any
) -> tuple[Gradient, list[Any]]:
    found = []

    def checked(*arguments: Any) -> tuple[Any, Any]:
        return checked_loss(loss(*arguments), has_aux)

    def trace(params: Any, batch: Any) -> float:
        # Under vmap, so that an example has the type which it would have there.
        gradient = jax.value_and_grad(checked, has_aux=True)
        jax.vmap(lambda example: found.append(traced(gradient, params, *example)))(batch)
        return 0.0

    def on_the_mesh(*arguments: Any) -> Any:
        return automatically(trace, arguments, PartitionSpec(), only=sample_spec(arguments[1]))

    jax.eval_shape(on_the_mesh, params, batch)
    program, outline, (results, _) = found.pop()
    arrays = [array for each, array in program.constants.items() if each.literal is None]
    program.constants = {each: each.literal for each in program.constants}
    return Gradient(outline, jax.tree.structure(results), program), arrays


def compiling(
    function: Callable[[Program, Any, Any, Any], Any], has_aux: bool
) -> Callable[[Callable[..., Any], Any, Any], Any]:
    """From function(program, results, params, batch) to one of (loss, params, batch)."""

    @functools.lru_cache(_MOST_COMPILED)
    def compiled(gradient: Gradient) -> Any:
        def measure(arrays: Sequence[Any], params: Any, batch: Any) -> Any:
            return function(gradient.with_arrays(arrays), gradient.results, params, batch)

        return jax.jit(measure)

    def run(loss: Callable[..., Any], params: Any, batch: Any) -> Any:
        gradient, arrays = _gradient_of(loss, has_aux, params, batch)
        return compiled(gradient)(arrays, params, batch)

    return run
