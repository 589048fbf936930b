"""An experiment's output folder, in which every finished trial survives an interruption."""

import csv
import io
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gradvar._core import write_atomically
from gradvar.experiments._record import Record, merged

SETTINGS, SUMMARY, CURVES, FIGURE = "settings.json", "summary.csv", "curves.csv", "figure.png"
_TRIALS = "arms.json"  # the same numbers by trial, which is what a resumed run reads
_TRIALS_VERSION = 1

# The settings go last, so that an interrupted removal leaves no results without them.
_FILES = (FIGURE, _TRIALS, SUMMARY, CURVES, SETTINGS)

_WAY_OUT = "choose another folder, or pass --overwrite (overwrite=True)"


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([header, *rows])
    return text.getvalue().encode()


def _as_json(record: Record) -> dict[str, Any]:
    return {
        "summary": [[*key, float(value)] for key, value in record.summary.items()],
        "curves": [[*key, points.tolist()] for key, points in record.curves.items()],
    }


def _from_json(saved: Mapping[str, Any]) -> Record:
    return Record(
        {(arm, size, metric): value for arm, size, metric, value in saved["summary"]},
        {(arm, size, metric): np.array(points) for arm, size, metric, points in saved["curves"]},
    )


class Folder:
    """Starts a run in `path`, or takes up an unfinished one with the same settings."""

    def __init__(self, path: Path, settings: Mapping[str, Any], overwrite: bool) -> None:
        self.path = path
        self.finished: dict[str, Record] = {}
        if path.exists() and not path.is_dir():
            raise NotADirectoryError(f"out must be a folder, but {path} is a file")
        text = json.dumps(settings, indent=2) + "\n"
        present = [name for name in _FILES if (path / name).exists()]
        if overwrite:
            for name in present:
                (path / name).unlink()
        elif present:
            self._resume(present, json.loads(text))
        path.mkdir(parents=True, exist_ok=True)
        self.write(SETTINGS, text.encode())

    def _resume(self, present: Sequence[str], settings: Mapping[str, Any]) -> None:
        if FIGURE in present or SETTINGS not in present:
            raise FileExistsError(f"{self.path} already holds {present[0]}; {_WAY_OUT}")
        try:
            earlier = dict(json.loads((self.path / SETTINGS).read_bytes()))
            if _TRIALS in present:
                saved = json.loads((self.path / _TRIALS).read_bytes())
                if saved["version"] != _TRIALS_VERSION:
                    raise FileExistsError(
                        f"{self.path} already holds a run in format {saved['version']}, not "
                        f"{_TRIALS_VERSION}; upgrade gradvar to resume, {_WAY_OUT}"
                    )
                self.finished = {trial: _from_json(done) for trial, done in saved["jobs"].items()}
        except (ValueError, TypeError, KeyError, AttributeError):
            raise FileExistsError(
                f"{self.path} already holds a run that cannot be read; {_WAY_OUT}"
            ) from None
        for name, value in settings.items():
            if name != "gradvar" and earlier.get(name) != value:  # an upgrade loses no work
                raise FileExistsError(
                    f"{self.path} already holds an unfinished run whose {name} is "
                    f"{earlier.get(name)}, not {value}; repeat its settings to resume, {_WAY_OUT}"
                )

    def write(self, name: str, content: bytes) -> None:
        write_atomically(self.path / name, content)

    def keep(self, trial: str, record: Record) -> None:
        self.finished[trial] = record
        whole = merged(self.finished.values())
        rows = ((*key, float(value)) for key, value in whole.summary.items())
        self.write(SUMMARY, _table(("arm", "size", "metric", "value"), rows))
        points = (
            (*key, f"{x:.15g}", value)
            for key, curve in whole.curves.items()
            for x, value in curve.T.tolist()
        )
        self.write(CURVES, _table(("arm", "size", "metric", "x", "value"), points))
        # Last: a trial counts as finished only once the tables have it.
        trials = {name: _as_json(done) for name, done in self.finished.items()}
        self.write(_TRIALS, json.dumps({"version": _TRIALS_VERSION, "jobs": trials}).encode())
