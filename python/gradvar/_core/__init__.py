"""What every part of the API is built from. Private."""

from gradvar._core.accumulator import Accumulator
from gradvar._core.checks import one_of, whole_number
from gradvar._core.compact import CompactAccumulator
from gradvar._core.detailed import DetailedFloat, details_of
from gradvar._core.files import write_atomically
from gradvar._core.gradients import (
    ARRAY,
    BIAS,
    CONV,
    DENSE,
    EMBEDDING,
    SCALE,
    PerSampleGradients,
    from_array,
)
from gradvar._core.plotting import empty_figure, new_figure, save_figure
from gradvar._core.progress import Progress, part_of, progress_bar
from gradvar._core.sketches import MOST_SKETCHED, names_in_sketch
from gradvar._core.snr import SignalToNoise, checked_level, snr_from_totals, student_quantile
from gradvar._core.trees import Layout, Tree, layout_of

__all__ = [
    "ARRAY",
    "BIAS",
    "CONV",
    "DENSE",
    "EMBEDDING",
    "MOST_SKETCHED",
    "SCALE",
    "Accumulator",
    "CompactAccumulator",
    "DetailedFloat",
    "Layout",
    "PerSampleGradients",
    "Progress",
    "SignalToNoise",
    "Tree",
    "checked_level",
    "details_of",
    "empty_figure",
    "from_array",
    "layout_of",
    "names_in_sketch",
    "new_figure",
    "one_of",
    "part_of",
    "progress_bar",
    "save_figure",
    "snr_from_totals",
    "student_quantile",
    "whole_number",
    "write_atomically",
]
