"""The command, its files, and what happens to earlier results."""

import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from gradvar import experiments
from gradvar.cli import main
from gradvar.experiments import _run, _stocks

SMALL = {"sizes": [3], "steps": 4, "inputs": 5, "samples": 64}
TYPED = ["--sizes", "3", "--steps", "4", "--inputs", "5", "--samples", "64"]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    return folder, experiments.run("stocks", folder, progress=False, **SMALL)


@pytest.fixture
def blank_figure(monkeypatch):
    """Drawing is most of a run this small."""
    monkeypatch.setattr(_stocks, "draw", lambda *arguments: None)


def test_the_files_hold_what_run_returns(finished):
    folder, results = finished
    header, *rows = csv.reader((folder / "summary.csv").read_text().splitlines())
    assert header == ["arm", "size", "metric", "value"]
    assert {(arm, int(n), name): float(value) for arm, n, name, value in rows} == results.summary
    last = (folder / "curves.csv").read_text().splitlines()[-1]
    assert last == f"end_to_end_no_bias,3,loss,4,{results.summary['end_to_end_no_bias', 3, 'loss']}"
    assert json.loads((folder / "settings.json").read_text()).items() >= SMALL.items()
    assert (folder / "figure.png").read_bytes().startswith(b"\x89PNG")


def test_the_command_repeats_python_and_overwrites_only_when_asked(
    finished, tmp_path, capsys, blank_figure
):
    command = ["experiment", "stocks", "--out", str(tmp_path), *TYPED]
    state = torch.get_rng_state()
    assert main([*command, "--seed", "1"]) == 0
    assert torch.equal(state, torch.get_rng_state())
    printed = capsys.readouterr()
    assert "stocks 2/5: decomposition, k = 3" in printed.err
    assert "mean_gap" in printed.out
    before = contents(tmp_path)
    assert before["summary.csv"] != contents(finished[0])["summary.csv"]

    assert main(command) == 1
    assert "--overwrite" in capsys.readouterr().err
    assert contents(tmp_path) == before

    (tmp_path / "notes.txt").write_text("mine")
    assert main([*command, "--overwrite", "--no-progress"]) == 0
    assert capsys.readouterr().err == ""
    assert contents(tmp_path)["summary.csv"] == contents(finished[0])["summary.csv"]
    assert contents(tmp_path)["notes.txt"] == b"mine"


def test_an_interrupted_run_keeps_its_arms_and_resumes(
    finished, tmp_path, monkeypatch, blank_figure
):
    real, started = _stocks.train, []

    def interrupted_once(settings, arm, variant, *rest):
        started.append(arm + variant)
        if len(started) == 2:
            raise KeyboardInterrupt
        return real(settings, arm, variant, *rest)

    monkeypatch.setattr(_stocks, "train", interrupted_once)
    command = ["experiment", "stocks", "--out", str(tmp_path), *TYPED]
    assert main(command) == 130
    assert "decomposition,3,loss" in (tmp_path / "summary.csv").read_text()
    with pytest.raises(FileExistsError, match="whose seed is 0, not 1"):
        experiments.run("stocks", tmp_path, seed=1, **SMALL)
    assert main(command) == 0
    assert started.count("decomposition") == 1
    for name in ("summary.csv", "curves.csv"):
        assert contents(tmp_path)[name] == contents(finished[0])[name]


def test_an_unfinished_run_of_version_1_resumes(tmp_path, capsys, blank_figure):
    folder = shutil.copytree(Path(__file__).parents[1] / "samples/experiment-v1", tmp_path / "run")
    saved = (folder / "summary.csv").read_text()
    results = experiments.run("stocks", folder, **SMALL)
    assert capsys.readouterr().err.count("kept from the earlier run") == 2
    assert (folder / "summary.csv").read_text().startswith(saved)
    assert ("end_to_end", 3, "loss") in results.summary


@pytest.mark.parametrize("name", ["summary.csv", "settings.json", "figure.png"])
def test_foreign_files_are_left_alone(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(FileExistsError, match="already holds"):
        experiments.run("stocks", tmp_path, **SMALL)
    assert contents(tmp_path) == {name: b"mine"}


def test_options_beat_quick_and_quick_beats_the_defaults():
    settings = _run.settings_for("stocks", True, 0, {"steps": 7})
    assert settings.steps == 7
    assert len(settings.sizes) < len(_run.settings_for("stocks", False, 0, {}).sizes)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("line", {}, "name must be one of 'parity', 'lines'"),
        ("flat", {"step": 3}, "flat has no option step; it has sizes, steps"),
        ("flat", {"steps": 0}, "steps must be at least 1"),
        ("flat", {"sizes": 3}, "sizes must be a list"),
        ("flat", {"sizes": []}, "sizes is empty"),
        ("stocks", {"sizes": [1]}, "each of sizes must be at least 2"),
        ("flat", {"seed": -1}, "seed must be at least 0"),
        ("flat", {"quick": "no"}, "quick must be True or False"),
    ],
)
def test_bad_settings_write_nothing(tmp_path, name, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        experiments.run(name, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_a_missing_extra_is_one_line(tmp_path):
    code = """
import sys
sys.modules.update(torch=None, numba=None, matplotlib=None)
from gradvar.cli import main
sys.exit(main(["experiment", "flat", "--out", "out"]))
"""
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    assert "pip install numba torch matplotlib" in line
    assert not (tmp_path / "out").exists()
