"""Gradient-statistics kernels: does my gradient carry signal, and how much?"""

from gradvar.parity._network import MLP
from gradvar.parity._variance import parity_variance

__all__ = ["MLP", "parity_variance"]
