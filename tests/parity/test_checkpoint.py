"""checkpoint=: resuming, the file's format, and what is refused."""

import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import gradvar
from gradvar.cli import main
from gradvar.parity import _problem
from gradvar.parity._sharding import checkpoint, shards
from networks import make_network
from sharding import RUNS, SHARD_WORK, cut_finely, everything, torch_module, watch_sweeps

SAMPLE = Path(__file__).parents[1] / "samples" / "checkpoint-v1.json"
SAMPLE_NET = gradvar.MLP(
    [np.arange(140).reshape(10, 14) % 9 / 8 - 0.5, np.arange(10)[None] % 4 / 2 - 0.75],
    [np.arange(10) % 3 / 4, np.zeros(1)],
)


@pytest.fixture(autouse=True)
def _many_shards(monkeypatch):
    cut_finely(monkeypatch)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.json"


def interrupt(path, monkeypatch, after=3, **run):
    def stop(_):
        if len(swept) == after:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        swept = watch_sweeps(patch, stop)
        with pytest.raises(KeyboardInterrupt):
            gradvar.parity_variance(**run, checkpoint=path)


def assert_refused(path, message, **run):
    before = path.read_bytes(), path.stat().st_ino, os.listdir(path.parent)
    with pytest.raises(ValueError, match=message):
        gradvar.parity_variance(**run, checkpoint=path)
    assert (path.read_bytes(), path.stat().st_ino, os.listdir(path.parent)) == before


@pytest.mark.parametrize("name", RUNS)
def test_an_interrupted_run_resumes_and_a_finished_one_is_read(name, path, monkeypatch):
    expected = everything(gradvar.parity_variance(**RUNS[name]))
    interrupt(path, monkeypatch, **RUNS[name])
    swept = watch_sweeps(monkeypatch)
    assert everything(gradvar.parity_variance(**RUNS[name], checkpoint=path)) == expected
    assert everything(gradvar.parity_variance(**RUNS[name], checkpoint=str(path))) == expected
    assert len(swept) == json.loads(path.read_text())["settings"]["shards"] - 3
    assert os.listdir(path.parent) == [path.name]


def test_a_killed_process_resumes_on_an_executor(path, monkeypatch):
    code = f"""
import sys, time, gradvar
from gradvar.parity import _problem
_problem._CPU_SHARD_WORK = {SHARD_WORK}
sweep = _problem.Kernels.sweep
def endless_at_the_sixth(self, shard, shards, report):
    while shard == 5:
        report(0.5)
        time.sleep(0.01)
    return sweep(self, shard, shards, report)
_problem.Kernels.sweep = endless_at_the_sixth
gradvar.parity_variance(14, device="cpu", checkpoint=sys.argv[1])
"""
    with subprocess.Popen([sys.executable, "-c", code, path]) as child:
        try:
            while not path.exists() or json.loads(path.read_text())["summed"] < 5:
                assert child.poll() is None
                time.sleep(0.01)
        finally:
            child.kill()
    expected = gradvar.parity_variance(14, device="cpu")
    swept = watch_sweeps(monkeypatch)
    with ThreadPoolExecutor(2) as threads:
        resumed = gradvar.parity_variance(14, device="cpu", executor=threads, checkpoint=path)
    assert everything(resumed) == everything(expected)
    assert sorted(swept) == list(range(5, 32))


def test_a_file_of_version_1_resumes(path, monkeypatch):
    shutil.copy(SAMPLE, path)
    swept = watch_sweeps(monkeypatch)
    resumed = gradvar.parity_variance(14, SAMPLE_NET, checkpoint=path)
    assert swept == [3, 4, 6, 7]
    monkeypatch.undo()
    assert resumed == pytest.approx(gradvar.parity_variance(14, SAMPLE_NET), rel=1e-12, abs=0)


def test_the_result_names_every_backend_that_took_part(path, monkeypatch):
    usual = gradvar.parity_variance(**RUNS["layers"]).backend
    with monkeypatch.context() as patch:
        patch.setenv("GRADVAR_ISA", "baseline")
        interrupt(path, monkeypatch, **RUNS["layers"])
    resumed = gradvar.parity_variance(**RUNS["layers"], checkpoint=path)
    assert set(resumed.backend.split("+")) == {usual, "cpu:baseline"}


def test_the_size_does_not_grow_with_the_shards(path, monkeypatch):
    monkeypatch.setattr(_problem, "_CPU_SHARD_WORK", 6)
    monkeypatch.setattr(shards, "_WRITE_SPACING", 0)
    sizes, save = [], checkpoint.Checkpoint.save

    def measured(self, ledger):
        save(self, ledger)
        sizes.append(path.stat().st_size)

    monkeypatch.setattr(checkpoint.Checkpoint, "save", measured)
    gradvar.parity_variance(6, make_network([6, 3, 1]), checkpoint=path)
    assert len(sizes) == 65
    assert max(sizes) < sizes[1] + 20


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"d": 13}, "d is 12"),
        ({"loss": "square"}, "loss is 'hinge', and this run's is 'square'"),
        ({"encoding": "sign"}, "encoding"),
        ({"seed": 1}, "network"),
        ({"net": gradvar.MLP.random([12, 119, 1])}, "widths"),
        ({"net": gradvar.MLP.random([12, 120, 1], activation="gelu")}, "activation"),
        ({"net": gradvar.MLP.random([12, 120, 1], dtype="float64")}, "dtype"),
    ],
)
def test_other_settings_are_refused(change, named, path, monkeypatch):
    interrupt(path, monkeypatch, d=12, device="cpu")
    assert_refused(path, f"other settings: its {named}", **{"d": 12, **change})


def test_a_torch_module_is_known_by_its_weights_and_its_code(path):
    pytest.importorskip("torch")
    first = gradvar.parity_variance(6, torch_module(), checkpoint=path)
    again = gradvar.parity_variance(6, torch_module(), checkpoint=path)
    assert everything(again) == everything(first)
    assert_refused(path, "its network probe", d=6, net=torch_module(scale=1.01))
    nudged, frozen = torch_module(), torch_module()
    nudged.head.bias.data += 1e-12
    frozen.head.bias.requires_grad = False
    for net in (nudged, frozen):
        assert_refused(path, "its network is", d=6, net=net)


def test_a_damaged_file_is_refused(path):
    good = SAMPLE.read_bytes().strip()
    damaged = [good[:length] for length in range(0, len(good), 37)]
    damaged += [good + b"}", b"[]", b"{}", b"\xff" * 99, b"[" * 10**5]
    damaged += [
        good[:at] + bytes([good[at] ^ 4]) + good[at + 1 :]
        for at in range(0, len(good), 5)
        if not good[at : at + 1].isdigit()  # a float's last digit may not change its value
    ]
    damaged += [good.replace(b'"summed": 3', b'"summed": 4'), good.replace(b'"5"', b'"6"')]
    for content in damaged:
        path.write_bytes(content)
        assert_refused(path, "damaged|has version None", d=14, net=SAMPLE_NET)
    path.write_bytes(good.replace(b'"version": 1', b'"version": 2'))
    assert_refused(path, "has version 2", d=14, net=SAMPLE_NET)


def test_a_failed_write_leaves_the_last_good_file(path, monkeypatch):
    interrupt(path, monkeypatch, **RUNS["layers"])
    before = path.read_bytes()

    def full_disk(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="cannot be written: No space"):
        gradvar.parity_variance(**RUNS["layers"], checkpoint=path)
    assert (path.read_bytes(), os.listdir(path.parent)) == (before, [path.name])


def test_a_link_stays_a_link(path, tmp_path):
    link = tmp_path / "link"
    link.symlink_to(path)
    result = gradvar.parity_variance(8, checkpoint=link)
    assert link.is_symlink()
    assert json.loads(path.read_text())["totals"] == [result, result.bound]


def test_bad_arguments_are_refused_before_any_work(path, tmp_path, monkeypatch):
    swept = watch_sweeps(monkeypatch)
    for arguments, error, message in [
        ({"checkpoint": tmp_path / "missing" / "run.json"}, FileNotFoundError, "cannot be written"),
        ({"checkpoint": tmp_path}, ValueError, "is a folder"),
        ({"checkpoint": True}, TypeError, "checkpoint must be a path"),
        ({"checkpoint": path, "method": "sampled"}, ValueError, "drop checkpoint"),
    ]:
        with pytest.raises(error, match=message):
            gradvar.parity_variance(8, **arguments)
    assert (swept, os.listdir(tmp_path)) == ([], [])


def test_the_command_line_keeps_one_file_for_each_d(path, monkeypatch, capsys):
    line = ["--json", "--checkpoint", str(path)]
    assert main(["parity", "9", "11", *line]) == 0
    first = capsys.readouterr().out
    assert sorted(os.listdir(path.parent)) == ["run.d11.json", "run.d9.json"]
    swept = watch_sweeps(monkeypatch)
    assert main(["parity", "9", "11", *line]) == 0
    assert (capsys.readouterr().out, swept) == (first, [])
    assert main(["parity", "9", *line]) == 0
    assert main(["parity", "10", *line]) == 1
    assert "its d is 9" in capsys.readouterr().err
