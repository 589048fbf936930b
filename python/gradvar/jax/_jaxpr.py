"""All that gradvar knows of JAX's private structures, which change between its versions.

A jaxpr leaves this module as a `Program`, whose form is the same for every version.
"""

import functools
import hashlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

# CI runs the newest, and .ci/versions the oldest.
OLDEST, NEWEST = "0.8.0", "0.12.2"

_CALLS = ("jit", "closed_call", "eval_jaxpr", "remat2")

# The settings that rules read, by primitive. They see no others.
_SETTINGS = {
    **dict.fromkeys(("add", "add_any", "neg", "mul", "div", "dynamic_update_slice"), ()),
    "broadcast_in_dim": ("broadcast_dimensions",),
    "concatenate": ("dimension",),
    "conv_general_dilated": (
        *("dimension_numbers", "window_strides", "padding", "lhs_dilation", "rhs_dilation"),
        *("batch_group_count", "feature_group_count", "precision"),
    ),
    "dot_general": ("dimension_numbers", "precision"),
    "pad": ("padding_config",),
    "ragged_dot_general": ("ragged_dot_dimension_numbers", "precision"),
    "reduce_sum": ("axes",),
    "reshape": ("dimensions",),
    "rev": ("dimensions",),
    "scan": ("length", "reverse", "unroll", "num_consts", "num_carry"),
    "scatter-add": ("dimension_numbers", "mode"),
    "slice": ("start_indices", "limit_indices", "strides"),
    "split": ("axis", "sizes"),
    "stack": ("axis",),
    "transpose": ("permutation",),
    "unstack": ("axis",),
}
# Those that only repeat the result's type, advise the compiler, or are read in here.
_OTHER_SETTINGS = {
    *("shape", "new_sizes", "sharding", "out_sharding", "out_dtype", "preferred_element_type"),
    *("indices_are_sorted", "unique_indices", "linear", "_split_transpose"),
    *("update_jaxpr", "update_consts", "jaxpr", "ft_in", "ft_out"),
}
# Functions that each trace makes anew, and that only a further derivative would call.
_FOR_DERIVATIVES = {"policy", "jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees"}


@dataclass(frozen=True, eq=False)
class Variable:
    """`aval` has a shape, a dtype and a sharding. `literal` is a number written in the program."""

    aval: Any
    literal: Any = None


class Operation(NamedTuple):
    """A primitive, or a checkpoint's "barrier". A scan has a `body`."""

    name: str
    params: Mapping[str, Any]
    inputs: list[Variable]
    outputs: list[Variable]
    apply: Callable[..., Sequence[Any]]
    body: "Program | None" = None


@dataclass
class Program:
    """A jaxpr with its calls inlined."""

    inputs: list[Variable]
    outputs: list[Variable] = field(default_factory=list)
    constants: dict[Variable, Any] = field(default_factory=dict)
    operations: list[Operation] = field(default_factory=list)


def _unsupported(reason: str) -> str:
    return (
        f"gradvar.jax cannot read the programs of JAX {jax.__version__} ({reason}). It works with "
        f'JAX {OLDEST} to {NEWEST}: pip install "jax>={OLDEST},<={NEWEST}", or upgrade gradvar'
    )


def check_version() -> None:
    """A newer JAX is tried, since most releases change nothing that is read here."""
    if jax.__version_info__ < tuple(map(int, OLDEST.split("."))):
        raise ImportError(_unsupported("it is too old"))


def traced(function: Callable[..., Any], *arguments: Any) -> tuple[Program, Hashable, Any]:
    """The function's program, an outline of it, and its results as a tree of shapes.

    Programs with equal outlines differ only in the values of their constants that are no literals.
    """
    closed, results = jax.make_jaxpr(function, return_shape=True)(*arguments)
    try:
        return _program(closed), _outline(closed, is_inlined=True), results
    except (AttributeError, ImportError, LookupError, TypeError, ValueError) as error:
        raise RuntimeError(_unsupported(f"{type(error).__name__}: {error}")) from error


def with_dtype(aval: Any, dtype: Any) -> Any:
    return aval.update(dtype=dtype)


def _digest(array: Any) -> bytes:
    if hasattr(array, "dtype") and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    return hashlib.sha256(np.asarray(array).tobytes()).digest()


def _outline(closed: Any, is_inlined: bool) -> Hashable:
    """The arrays of a jaxpr that is not inlined stay inside it, so their values count."""
    from jax.extend.core import Literal

    jaxpr, constants = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
    numbers: dict[Any, int] = {}

    def of_atom(atom: Any) -> Hashable:
        if not isinstance(atom, Literal):
            return atom.aval, numbers.setdefault(atom, len(numbers))
        return atom.aval, None if is_inlined and atom.aval.shape else _digest(atom.val)

    def of_setting(value: Any, is_call: bool) -> Any:
        if isinstance(value, tuple | list):
            return tuple(of_setting(each, is_call) for each in value)
        return _outline(value, is_inlined and is_call) if hasattr(value, "eqns") else value

    parts: list[Hashable] = [*map(of_atom, (*jaxpr.invars, *jaxpr.constvars))]
    parts += () if is_inlined else map(_digest, constants)
    for equation in jaxpr.eqns:
        is_call = equation.primitive.name in _CALLS
        settings = equation.params.items()
        parts += equation.primitive, *map(of_atom, (*equation.invars, *equation.outvars))
        parts += ((k, of_setting(v, is_call)) for k, v in settings if k not in _FOR_DERIVATIVES)
    return (*parts, *map(of_atom, jaxpr.outvars))


def _program(closed: Any) -> Program:
    program = Program([Variable(aval) for aval in closed.in_avals])
    program.outputs = _inline(program, closed, program.inputs)
    return program


def _inline(program: Program, closed: Any, inputs: Sequence[Variable]) -> list[Variable]:
    """Adds a jaxpr's operations, and gives its outputs."""
    from jax.extend.core import Literal  # here, so that its absence gets the clear error too

    # In older versions a jaxpr holds no constants, and may come wrapped with some.
    jaxpr, constants = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
    known = dict(zip(jaxpr.invars, inputs, strict=True))
    for atom, array in zip(jaxpr.constvars, constants, strict=True):
        known[atom] = Variable(atom.aval)
        program.constants[known[atom]] = array

    def read(atom: Any) -> Variable:
        if not isinstance(atom, Literal):
            return known[atom]
        variable = Variable(atom.aval, None if atom.aval.shape else atom.val)
        program.constants[variable] = atom.val
        return variable

    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        given = [read(atom) for atom in equation.invars]
        if name == "remat2" and params["differentiated"]:
            given = _behind_barrier(program, given, params["prevent_cse"])
        if name in _CALLS:
            outputs = _inline(program, params.get("jaxpr") or params["call_jaxpr"], given)
        else:
            program.operations.append(_operation(equation, given))
            outputs = program.operations[-1].outputs
        known.update(zip(equation.outvars, outputs, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _behind_barrier(
    program: Program, inputs: list[Variable], chosen: bool | Sequence[bool]
) -> list[Variable]:
    """As JAX lowers a checkpoint, so that XLA cannot undo the recomputation."""
    flags = [chosen] * len(inputs) if isinstance(chosen, bool) else chosen
    before = [variable for variable, flag in zip(inputs, flags, strict=True) if flag]
    after = [Variable(variable.aval) for variable in before]
    if before:
        program.operations.append(Operation("barrier", {}, before, after, _barrier))
    behind = iter(after)
    return [next(behind) if flag else v for v, flag in zip(inputs, flags, strict=True)]


def _barrier(*arrays: Any) -> Sequence[Any]:
    return tuple(lax.optimization_barrier(arrays))


def _operation(equation: Any, inputs: list[Variable]) -> Operation:
    name, params, apply = equation.primitive.name, equation.params, _binding(equation)
    outputs = [Variable(atom.aval) for atom in equation.outvars]
    if name not in _SETTINGS:
        return Operation(name, {}, inputs, outputs, apply)
    if name == "scan" and "ft_in" in params:  # from JAX 0.11 on
        constants, carry, _ = params["ft_in"].unpack()
        params = {**params, "num_consts": len(constants), "num_carry": len(carry)}
    settings = {key: params[key] for key in _SETTINGS[name]}
    # A new setting may change what the primitive means. Under another name, no rule takes it.
    for key in sorted(params.keys() - settings.keys() - _OTHER_SETTINGS):
        if params[key] is not None:
            return Operation(f"{name} with {key}", {}, inputs, outputs, apply)
    body = _program(params["jaxpr"]) if name == "scan" else None
    operation = Operation(name, settings, inputs, outputs, apply, body)
    if body:
        _check_scan(operation, body)
    return operation


def _check_scan(scan: Operation, body: Program) -> None:
    """Its inputs must be constants, carries and stacks in turn; its outputs carries and stacks."""

    def shapes(variables: Sequence[Variable], first_stack: int | None = None) -> list[Any]:
        own = [variable.aval.shape for variable in variables]
        if first_stack is not None:
            own[first_stack:] = [(scan.params["length"], *shape) for shape in own[first_stack:]]
        return own

    start, count = scan.params["num_consts"], scan.params["num_carry"]
    if (
        shapes(scan.inputs) != shapes(body.inputs, start + count)
        or shapes(scan.outputs) != shapes(body.outputs, count)
        or shapes(scan.inputs[start : start + count]) != shapes(scan.outputs[:count])
    ):
        raise ValueError("a scan's arrays are in an unknown order")


def _binding(equation: Any) -> Callable[..., Sequence[Any]]:
    """What applies the equation to other arrays. A missing attribute shows here, and not there."""
    primitive, manager = equation.primitive, equation.ctx.manager
    bind, is_multiple = primitive.bind, primitive.multiple_results
    bind_params = functools.partial(primitive.get_bind_params, equation.params)

    def apply(*arrays: Any) -> Sequence[Any]:
        settings = bind_params()
        # The oldest versions give a pair: functions that go before the arrays, and the settings.
        functions, settings = ((), settings) if isinstance(settings, dict) else settings
        with manager:
            results = bind(*functions, *arrays, **settings)
        return list(results) if is_multiple else [results]

    return apply
