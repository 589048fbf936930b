"""What users are told about parameters that are refused, or slow."""

import warnings
from collections.abc import Iterable, Mapping

UNSEEN = (
    "part of the gradient belongs to no sample, as with a weight penalty in the loss, a loss on "
    "padding, or a hook that changes a weight's gradient on its way; use the optimizer's weight "
    "decay, mask the padding, or hook the parameter itself"
)

BY_BATCHES = (
    'Or pass unit="batch", which measures any model from two or more backward passes or ranks per '
    "step"
)


def _listed(names: Iterable[str]) -> str:
    names = sorted(names)
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")


class Refusal(RuntimeError):
    def __init__(self, reasons: Mapping[str, object], way_out: str = "") -> None:
        """From the reason for each parameter. It names all that share the first one."""
        reason = next(iter(reasons.values()))
        names = _listed(name for name in reasons if reasons[name] == reason)
        super().__init__(
            f"no per-sample gradients for {names}: {reason}. {way_out}".removesuffix(". ")
        )


def warn_of_loops(operations: Mapping[str, str], samples: int, stacklevel: int) -> None:
    """From the operation that ran once per sample for each parameter."""
    if operations:
        warnings.warn(
            f"{_listed(operations)} took the slow route: the backward of "
            f"{_listed(set(operations.values()))} ran once per sample, {samples} times, and each "
            "sample's gradient was formed; leave out these parameters, or measure fewer steps",
            stacklevel=stacklevel + 1,
        )
