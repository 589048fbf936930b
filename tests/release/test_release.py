"""Programs that follow a release's docs still run, and what it stored still opens, whole."""

import json
import pickle
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import record
import torch

import gradvar
from gradvar._backend import _native

HERE, INSTALLED = Path(__file__).parent, Path(_native.__file__).parents[1]


def each_release_with(pattern):
    paths = sorted(HERE.glob(f"*/{pattern}"))
    assert paths
    return pytest.mark.parametrize("path", paths, ids=lambda path: str(path.relative_to(HERE)))


def pinned(beside, name):
    return json.loads(beside.with_name(f"{name}.json").read_text())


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


@each_release_with("signatures.json")
def test_signatures(path):
    current = record.signatures()
    for name, before in pinned(path, "signatures").items():
        now = current[name]
        if before is None:
            assert now is None, name
            continue
        positional = [p for p in before if p[1] == "POSITIONAL_OR_KEYWORD"]
        assert now[: len(positional)] == positional, name
        assert [p for p in before if p not in now] == [], name
        assert [p for p in now if p not in before and p[2] is None] == [], name


@each_release_with("flags.json")
def test_flags(path):
    current = record.flags()
    for flag, (*settings, choices) in (before := pinned(path, "flags")).items():
        assert current[flag][:3] == settings, flag
        assert set(choices) <= set(current[flag][3]), flag
    commands = {flag.rsplit(" -", 1)[0] for flag in before}
    added = [flag for flag in current if flag not in before and current[flag][2]]
    assert [flag for flag in added if flag.rsplit(" -", 1)[0] in commands] == []


def run_c(program, headers, folder):
    command = ["cc", "-std=c99", program, f"-I{headers}", "-o", folder / "program"]
    linked = [f"-L{INSTALLED}/lib", f"-Wl,-rpath,{INSTALLED}/lib", "-lgradvar", "-lm"]
    subprocess.run(command + linked, check=True)
    return subprocess.run([folder / "program"], capture_output=True, text=True)


@each_release_with("program.c")
def test_a_c_program_works_once_it_is_recompiled(path, tmp_path):
    done = run_c(path, INSTALLED / "include", tmp_path)
    assert (done.returncode, done.stdout) == (0, "")


def test_a_binary_with_shorter_structs_is_told_to_recompile(tmp_path):
    done = run_c(HERE / "a3c3e8c/program.c", HERE / "a3c3e8c", tmp_path)
    assert done.returncode == 1  # and no signal
    assert re.search(r"terms->size is 440;.*recompile", done.stdout)


@each_release_with("gradvar.h")
def test_the_abi_version_is_raised_when_a_struct_changes(path):
    def read(header):
        code = re.sub(r"/\*.*?\*/|\s", "", header.read_text(), flags=re.S)
        version = re.search(r"GRADVAR_ABI_VERSION(\d+)", code)[1]
        return int(version), set(re.findall(r"typedefstruct.*?}", code))

    (old_version, old), (version, structs) = read(path), read(INSTALLED / "include/gradvar.h")
    assert old
    assert version >= old_version + bool(old - structs)


@each_release_with("results.pickle")
def test_pickled_results(path):
    results = pickle.loads(path.read_bytes())
    assert_holds(record.contents(results), pinned(path, "results"))
    assert gradvar.parity_variance(6, results["network"]) == pytest.approx(results["parity"])


@each_release_with("moments.npz")
def test_saved_moments(path):
    moments = gradvar.Moments.from_state_dict(np.load(path))
    assert_holds(record.contents(moments), pinned(path, "results")["moments"])
    moments.update(record.GRADS)
    np.testing.assert_allclose(moments.variance["w"], record.GRADS["w"].var(axis=0) * 10 / 9)


@each_release_with("checkpoint.json")
def test_a_checkpoint(path, tmp_path, monkeypatch):
    monkeypatch.delattr(_native, "parity_variance")  # so the result can only come from the file
    result = gradvar.parity_variance(6, record.NET, checkpoint=shutil.copy(path, tmp_path))
    assert_holds(record.contents(result), pinned(path, "results")["parity"])


@each_release_with("monitored_*.pt")
def test_a_model_saved_with_a_monitor_and_that_monitors_state(path):
    model, saved = torch.load(path, weights_only=False), pinned(path, "monitor")
    with gradvar.torch.Monitor(model) as monitor:
        monitor.load_state_dict(saved["state"])
        assert monitor.noise_scale == saved["noise_scale"]
        norms = record.train(model, monitor).squared_norms.tolist()
    assert norms == pytest.approx(pinned(path, "results")["report"]["squared_norms"], rel=1e-5)
