"""What is computed from per-sample gradients. The public names are in `gradvar`."""

from gradvar.statistics._alignment import alignment
from gradvar.statistics._clipping import clipped_sum
from gradvar.statistics._influence import influence
from gradvar.statistics._inner import dot, gram
from gradvar.statistics._moments import Moments, moments
from gradvar.statistics._norms import squared_norms
from gradvar.statistics._sketch import sketch
from gradvar.statistics._snr import snr
from gradvar.statistics._sums import weighted_sum
from gradvar.statistics._targets import TargetVariance, target_variance

__all__ = [
    "Moments",
    "TargetVariance",
    "alignment",
    "clipped_sum",
    "dot",
    "gram",
    "influence",
    "moments",
    "sketch",
    "snr",
    "squared_norms",
    "target_variance",
    "weighted_sum",
]
