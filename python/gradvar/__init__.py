"""Gradient-statistics kernels: does my gradient carry signal, and how much?"""

import importlib
from types import ModuleType

from gradvar import per_sample
from gradvar._core import SignalToNoise
from gradvar._fwht import fwht
from gradvar.parity import (
    MLP,
    ParityVariance,
    parity_gradient,
    parity_signal,
    parity_spectrum,
    parity_variance,
)
from gradvar.per_sample import PerSampleGradients
from gradvar.statistics import (
    Moments,
    TargetVariance,
    alignment,
    clipped_sum,
    dot,
    gram,
    influence,
    moments,
    sketch,
    snr,
    squared_norms,
    target_variance,
    weighted_sum,
)

__all__ = [
    "MLP",
    "Moments",
    "ParityVariance",
    "PerSampleGradients",
    "SignalToNoise",
    "TargetVariance",
    "alignment",
    "clipped_sum",
    "dot",
    "fwht",
    "gram",
    "influence",
    "moments",
    "parity_gradient",
    "parity_signal",
    "parity_spectrum",
    "parity_variance",
    "per_sample",
    "sketch",
    "snr",
    "squared_norms",
    "target_variance",
    "weighted_sum",
]


def __getattr__(name: str) -> ModuleType:
    if name in ("jax", "torch"):  # loaded on first use, because each imports its framework
        return importlib.import_module(f"gradvar.{name}")
    raise AttributeError(f"module 'gradvar' has no attribute {name!r}")
