"""`lines`: end-to-end training against decomposition, on tuples of images."""

from functools import partial

from gradvar.experiments._lines.model import train
from gradvar.experiments._record import Job
from gradvar.experiments._settings import Lines


def plan(settings: Lines) -> dict[str, Job]:
    jobs: dict[str, Job] = {}
    for arm in ("decomposition", "end_to_end"):
        for k in settings.sizes:
            jobs[f"{arm}, k = {k}"] = partial(train, settings, arm, k)
    return jobs
