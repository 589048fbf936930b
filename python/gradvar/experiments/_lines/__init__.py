"""`lines`: end-to-end training against decomposition, on tuples of images."""

from functools import partial

from gradvar.experiments._lines.figure import FIGURE_SIZE, draw
from gradvar.experiments._lines.model import train
from gradvar.experiments._lines.snr import after_pretraining, at_initialisation
from gradvar.experiments._record import Trial
from gradvar.experiments._settings import Lines

__all__ = ["FIGURE_SIZE", "draw", "plan"]


def plan(settings: Lines) -> dict[str, Trial]:
    trials: dict[str, Trial] = {
        "SNR at initialisation": partial(at_initialisation, settings),
        "SNR after pretraining": partial(after_pretraining, settings),
    }
    for arm in ("decomposition", "end_to_end"):
        for k in settings.sizes:
            trials[f"{arm}, k = {k}"] = partial(train, settings, arm, k)
    return trials
