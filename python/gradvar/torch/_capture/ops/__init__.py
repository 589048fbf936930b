"""The one registry of operations. To add one, add an entry to the file of its family."""

from gradvar.torch._capture.ops import (  # noqa: F401
    attention,
    conv,
    elementwise,
    embedding,
    indexing,
    linear,
    norm,
    reductions,
    rnn,
    views,
)
from gradvar.torch._capture.ops.registry import (
    COMPILED,
    REENTRANT,
    UNKNOWN,
    Operation,
    operation,
    register,
)

__all__ = ["COMPILED", "REENTRANT", "UNKNOWN", "Operation", "operation", "register"]
