"""Results that are floats and carry details."""

from typing import Any, Self


class DetailedFloat(float):
    """Plots, compares, pickles and goes into JSON as its value; its repr shows the details."""

    def __new__(cls, value: float, **details: Any) -> Self:
        self = super().__new__(cls, value)
        vars(self).update(details)
        return self

    def __repr__(self) -> str:
        shown = [f"{name}={value!r}" for name, value in details_of(self).items()]
        return f"{type(self).__name__}({float(self)!r}, {', '.join(shown)})"

    def __str__(self) -> str:
        return repr(float(self))


def details_of(result: DetailedFloat) -> dict[str, Any]:
    return {name: value for name, value in vars(result).items() if not name.startswith("_")}
