"""The experiments of "Failures of Gradient-Based Deep Learning", and their reusable parts."""

from gradvar.experiments._data import (
    line_images,
    parity_samples,
    piecewise_linear_curves,
    staircase_samples,
    stock_samples,
)
from gradvar.experiments._run import run
from gradvar.experiments._settings import _EXPERIMENTS as _EXPERIMENTS
from gradvar.experiments._settings import _options_of as _options_of
from gradvar.experiments._staircase import forward_only_update, staircase, torch_staircase
from gradvar.experiments._whitening import whitening

__all__ = [
    "forward_only_update",
    "line_images",
    "parity_samples",
    "piecewise_linear_curves",
    "run",
    "staircase",
    "staircase_samples",
    "stock_samples",
    "torch_staircase",
    "whitening",
]
