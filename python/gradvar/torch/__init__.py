"""Gradient statistics of unmodified PyTorch models."""

from gradvar.torch._distributed import all_reduce_moments
from gradvar.torch._functional import per_sample_gradients
from gradvar.torch._monitor import Monitor

__all__ = ["Monitor", "all_reduce_moments", "per_sample_gradients"]
