"""Finding per-sample gradients in a backward pass. docs/capture.md has the design."""

from gradvar.torch._capture.backward import COMPLEX, Backward, Use
from gradvar.torch._capture.flow import changes
from gradvar.torch._capture.graph import UNMONITORED
from gradvar.torch._capture.heads import watch_forward
from gradvar.torch._capture.layers import Unnormalised
from gradvar.torch._capture.loss import Calls, Factor, Scaling, tensors_in
from gradvar.torch._capture.node import NoPerSampleGradient, as_refusal
from gradvar.torch._capture.parts import MOST_AXES, PerSample, Terms, wide_norm, wide_type

__all__ = [
    "COMPLEX",
    "MOST_AXES",
    "UNMONITORED",
    "Backward",
    "Calls",
    "Factor",
    "NoPerSampleGradient",
    "PerSample",
    "Scaling",
    "Terms",
    "Unnormalised",
    "Use",
    "as_refusal",
    "changes",
    "tensors_in",
    "watch_forward",
    "wide_norm",
    "wide_type",
]
