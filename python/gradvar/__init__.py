"""Gradient-statistics kernels: does my gradient carry signal, and how much?"""

import importlib
from types import ModuleType

from gradvar import per_sample
from gradvar._fwht import fwht
from gradvar.parity._gradient import parity_gradient
from gradvar.parity._network import MLP
from gradvar.parity._spectrum import parity_spectrum
from gradvar.parity._variance import parity_variance
from gradvar.per_sample import PerSampleGradients
from gradvar.statistics._moments import Moments
from gradvar.statistics._reductions import moments, snr, squared_norms
from gradvar.statistics._targets import target_variance

__all__ = [
    "MLP",
    "Moments",
    "PerSampleGradients",
    "fwht",
    "moments",
    "parity_gradient",
    "parity_spectrum",
    "parity_variance",
    "per_sample",
    "snr",
    "squared_norms",
    "target_variance",
]


def __getattr__(name: str) -> ModuleType:
    if name == "torch":  # loaded on first use, because it imports PyTorch
        return importlib.import_module("gradvar.torch")
    raise AttributeError(f"module 'gradvar' has no attribute {name!r}")
