"""From the loss to the samples and the scale. docs/capture.md has the rules."""

from gradvar.torch._capture.loss.calls import Calls, Result, numbers, tensors_in
from gradvar.torch._capture.loss.reading import Loss
from gradvar.torch._capture.loss.samples import Samples, unequal
from gradvar.torch._capture.loss.scaling import Factor, Scaling, scaling_of

__all__ = [
    "Calls",
    "Factor",
    "Loss",
    "Result",
    "Samples",
    "Scaling",
    "numbers",
    "scaling_of",
    "tensors_in",
    "unequal",
]
