"""Norms, moments, the SNR and the variance over targets. Their public names are in `gradvar`."""

from gradvar.statistics._moments import Moments, moments
from gradvar.statistics._norms import squared_norms
from gradvar.statistics._snr import snr
from gradvar.statistics._targets import TargetVariance, target_variance

__all__ = ["Moments", "TargetVariance", "moments", "snr", "squared_norms", "target_variance"]
