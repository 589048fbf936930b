"""The packages of the `experiments` extra, which are loaded on first use."""

import functools
import importlib
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

Arguments = ParamSpec("Arguments")
Value = TypeVar("Value")


def require(*packages: str) -> None:
    missing = []
    for package in packages:
        try:
            importlib.import_module(package)
        except ModuleNotFoundError:
            missing.append(package)
    if missing:
        raise ImportError(
            f"the experiments extra is missing: pip install {' '.join(missing)} "
            '(or pip install ".[experiments]" in a clone of gradvar)'
        )


def compiled(function: Callable[Arguments, Value]) -> Callable[Arguments, Value]:
    """`numba.njit`, put off until the first call. Such functions cannot call each other."""

    @functools.cache
    def native() -> Any:
        require("numba")
        import numba

        # Reordered sums vectorise; NaN and infinity keep their meaning.
        return numba.njit(function, fastmath={"reassoc", "contract"}, error_model="numpy")

    @functools.wraps(function)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Value:
        return cast(Value, native()(*arguments, **keywords))

    return call
