"""Gradient statistics of unmodified PyTorch models."""

from gradvar.torch._compat import hooks as _hooks  # noqa: F401
from gradvar.torch._compat import nodes as _nodes  # noqa: F401
from gradvar.torch._compat import tensors as _tensors  # noqa: F401
from gradvar.torch._distributed import all_reduce_moments
from gradvar.torch._functional import _gradients_of as _gradients_of
from gradvar.torch._functional import _own_passes as _own_passes
from gradvar.torch._functional import _whole_parameters as _whole_parameters
from gradvar.torch._functional import per_sample_gradients
from gradvar.torch._monitor import Monitor
from gradvar.torch._optimizer import _is_adaptive as _is_adaptive
from gradvar.torch._report import Report
from gradvar.torch._watcher import _Hook as _Hook

__all__ = ["Monitor", "Report", "all_reduce_moments", "per_sample_gradients"]
