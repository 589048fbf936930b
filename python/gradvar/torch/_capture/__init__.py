"""Finding per-sample gradients in a backward pass. docs/capture.md has the design."""

from gradvar.torch._capture.nodes import Unsupported, reason_for, uncompiled
from gradvar.torch._capture.owners import Owners
from gradvar.torch._capture.parts import MOST_AXES, Built, Shared, wide_type
from gradvar.torch._capture.samples import Samples, data_of, tensors_in
from gradvar.torch._capture.trace import CALLED_TWICE, COMPLEX, Anchor, Backward, Trace

__all__ = [
    "CALLED_TWICE",
    "COMPLEX",
    "MOST_AXES",
    "Anchor",
    "Backward",
    "Built",
    "Owners",
    "Samples",
    "Shared",
    "Trace",
    "Unsupported",
    "data_of",
    "reason_for",
    "tensors_in",
    "uncompiled",
    "wide_type",
]
