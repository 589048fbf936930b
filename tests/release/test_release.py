"""Programs written against a release still run, and what it stored still opens, whole."""

import json
import pickle
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import record
import torch

import gradvar
from gradvar._backend import _native

RELEASES = [path.parent for path in sorted(Path(__file__).parent.glob("*/signatures.json"))]
pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def pinned(release, name):
    return json.loads((release / f"{name}.json").read_text())


def assert_holds(now, before, where="results"):
    """A later version may add to a result, and round it differently."""
    if isinstance(before, dict):
        for key in before:
            assert_holds(now[key], before[key], f"{where}.{key}")
    elif isinstance(before, list):
        for index, pair in enumerate(zip(now, before, strict=True)):
            assert_holds(*pair, f"{where}[{index}]")
    elif isinstance(before, float):
        assert now == pytest.approx(before, rel=1e-12, abs=0, nan_ok=True), where
    else:
        assert now == before, where


def test_signatures(release):
    current = record.signatures()
    for name, before in pinned(release, "signatures").items():
        now = current[name]
        if before is None:
            assert now is None, name
            continue
        positional = [p for p in before if p[1] == "POSITIONAL_OR_KEYWORD"]
        assert now[: len(positional)] == positional, name
        assert [p for p in before if p not in now] == [], name
        assert [p for p in now if p not in before and p[2] is None] == [], name


def test_flags(release):
    current = record.flags()
    for flag, (*settings, choices) in (before := pinned(release, "flags")).items():
        assert current[flag][:3] == settings, flag
        assert set(choices) <= set(current[flag][3]), flag
    commands = {flag.rsplit(" -", 1)[0] for flag in before}
    added = [flag for flag in current if flag not in before and current[flag][2]]
    assert [flag for flag in added if flag.rsplit(" -", 1)[0] in commands] == []


def test_a_c_program_compiled_against_its_header(release, tmp_path):
    library = Path(_native.__file__).parents[1] / "lib"
    command = ["cc", "-std=c99", release / "program.c", f"-I{release}", "-o", tmp_path / "program"]
    linked = [f"-L{library}", f"-Wl,-rpath,{library}", "-lgradvar", "-lm"]
    subprocess.run(command + linked, check=True)
    subprocess.run([tmp_path / "program"], check=True)


def test_pickled_results(release):
    results = pickle.loads((release / "results.pickle").read_bytes())
    assert_holds(record.contents(results), pinned(release, "results"))
    assert gradvar.parity_variance(6, results["network"]) == pytest.approx(results["parity"])


def test_saved_moments(release):
    moments = gradvar.Moments.from_state_dict(np.load(release / "moments.npz"))
    assert_holds(record.contents(moments), pinned(release, "results")["moments"])
    moments.update(record.GRADS)
    np.testing.assert_allclose(moments.variance["w"], record.GRADS["w"].var(axis=0) * 10 / 9)


def test_a_checkpoint(release, tmp_path, monkeypatch):
    monkeypatch.delattr(_native, "parity_variance")  # so the result can only come from the file
    path = shutil.copy(release / "checkpoint.json", tmp_path)
    result = gradvar.parity_variance(6, record.NET, checkpoint=path)
    assert_holds(record.contents(result), pinned(release, "results")["parity"])


def test_a_model_saved_with_a_monitor_and_that_monitors_state(release):
    model = torch.load(release / "monitored_model.pt", weights_only=False)
    saved = pinned(release, "monitor")
    with gradvar.torch.Monitor(model) as monitor:
        monitor.load_state_dict(saved["state"])
        assert monitor.noise_scale == saved["noise_scale"]
        norms = record.train(model, monitor).squared_norms.tolist()
    assert norms == pytest.approx(pinned(release, "results")["report"]["squared_norms"], rel=1e-5)
