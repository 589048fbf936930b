"""Per-sample gradients of common layers, kept as the factors that a backward pass has at hand.

Samples are on axis 0, and `grad_outputs` is the gradient of each sample's own loss. Nothing is
computed or copied until a result is asked for, so leave the arrays unchanged until then.
"""

from gradvar._core import PerSampleGradients
from gradvar.per_sample._builders import bias, conv, dense, embedding, scale

__all__ = ["PerSampleGradients", "bias", "conv", "dense", "embedding", "scale"]
