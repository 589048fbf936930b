"""Running an experiment's trials into a folder."""

import dataclasses
import importlib
import io
import os
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any

from gradvar._core import new_figure, progress_bar
from gradvar.experiments._extra import require
from gradvar.experiments._folder import FIGURE, Folder
from gradvar.experiments._record import Record, merged
from gradvar.experiments._settings import settings_for


def run(
    name: str,
    out: str | os.PathLike[str],
    *,
    quick: bool = False,
    seed: int = 0,
    overwrite: bool = False,
    progress: bool | None = None,
    **options: Any,
) -> Record:
    """Runs one experiment, and writes summary.csv, curves.csv, settings.json and figure.png.

    Args:
        name: "parity", "lines", "stocks", "conditioning" or "flat".
        out: the folder. An unfinished run there is resumed if its settings are the same.
        quick: small settings that still show the effect, instead of the paper's.
        seed: for the data, the targets and the initial weights.
        overwrite: whether to replace an earlier run in `out`.
        progress: None names each arm on stderr, with a bar on a terminal. True always shows the
            bar, and False nothing.
        **options: such as `sizes` and `steps`; see `gradvar experiment NAME --help`.

    Returns:
        An object whose dicts `summary` and `curves` have the keys (arm, size, metric).
    """
    flags = {"quick": quick, "overwrite": overwrite, "progress": progress}
    for flag, value in flags.items():
        if not isinstance(value, bool) and (flag, value) != ("progress", None):
            raise TypeError(f"{flag} must be True or False, not {value!r}")
    if not isinstance(out, str | os.PathLike):
        raise TypeError(f"out must be the path of a folder, not {out!r}")
    settings = settings_for(name, quick, seed, options)
    require("numba", "torch", "matplotlib")
    import torch

    experiment = importlib.import_module(f"gradvar.experiments._{name}")
    trials = experiment.plan(settings)
    described = {"experiment": name, "gradvar": version("gradvar"), **dataclasses.asdict(settings)}
    folder = Folder(Path(out), described, overwrite)

    # A layer's constructor draws from PyTorch's global stream, which belongs to the caller.
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        for number, (label, trial) in enumerate(trials.items(), 1):
            kept = label in folder.finished
            if progress is not False:
                note = " (kept from the earlier run)" if kept else ""
                print(f"{name} {number}/{len(trials)}: {label}{note}", file=sys.stderr, flush=True)
            if not kept:
                with progress_bar(progress, label) as report:
                    folder.keep(label, trial(report))

    results = merged(folder.finished[label] for label in trials)
    figure = new_figure(folder.path / FIGURE, experiment.FIGURE_SIZE)
    experiment.draw(figure, results, settings)
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=110)
    folder.write(FIGURE, image.getvalue())
    return results
