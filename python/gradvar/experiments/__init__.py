"""The experiments of "Failures of Gradient-Based Deep Learning", and their reusable parts."""

from gradvar.experiments._data import line_images
from gradvar.experiments._run import run

__all__ = ["line_images", "run"]
