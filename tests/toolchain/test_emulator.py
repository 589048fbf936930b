"""The emulator fails when it should."""

import contextlib
import shutil

import numpy as np
import pytest

import gradvar
from backends import DeviceArray
from emulator import Emulator
from gradvar._backend import runtimes
from networks import make_network


def run_with(runtime, monkeypatch, net):
    monkeypatch.setitem(runtimes.RUNTIMES, "under test", runtime)
    monkeypatch.setenv("GRADVAR_LAUNCHER", "under test")
    return gradvar.parity_variance(net.weights[0].shape[1], net, device="cuda")


@pytest.mark.parametrize(
    "barrier", ["// the rows are written", "// the previous rows are still being read"]
)
def test_a_removed_barrier_is_caught(barrier, emulator, tmp_path, monkeypatch):
    net = make_network([10, 300, 1])
    expected = pytest.approx(gradvar.parity_variance(10, net, device="cpu"), rel=1e-11)
    assert run_with(emulator, monkeypatch, net) == expected

    kernels = shutil.copytree(runtimes.KERNEL_DIRECTORY, tmp_path / "kernels")
    path = kernels / "ops/parity/cuda_sweep.cuh"
    lines = path.read_text().splitlines()
    kept = [line for line in lines if barrier not in line]
    assert len(kept) == len(lines) - 1
    path.write_text("\n".join(kept))
    with contextlib.suppress(OverflowError):  # which is how poisoned shared memory shows
        assert run_with(Emulator(tmp_path, kernels), monkeypatch, net) != expected


@pytest.mark.parametrize(
    ("file", "old", "new", "outcome"),
    [
        ("cuda_strided.cuh", "wait_for_copies<kStages - 2>", "wait_for_copies<kStages - 1>", None),
        ("cuda_tensor.cuh", "(line & 7) * 16", "(line & 3) * 16", "a bank conflict"),
    ],
)
def test_a_late_wait_and_a_bank_conflict_are_caught(file, old, new, outcome, tmp_path, monkeypatch):
    kernels = shutil.copytree(runtimes.KERNEL_DIRECTORY, tmp_path / "kernels")
    folder = kernels / "primitives/product"
    (folder / file).write_text((folder / file).read_text().replace(old, new))
    declarations = (folder / "cuda.cuh").read_text().splitlines()  # the others take long to compile
    kept = (s for s in declarations if not s.startswith("GRADVAR_KERNEL") or "_tensor" in s)
    (folder / "cuda.cuh").write_text("\n".join(kept))
    monkeypatch.setitem(runtimes.RUNTIMES, "under test", Emulator(tmp_path, kernels))
    monkeypatch.setenv("GRADVAR_LAUNCHER", "under test")
    x = DeviceArray(np.ones((1, 200, 8), np.float16))
    if outcome:
        with pytest.raises(RuntimeError, match=outcome):
            gradvar.per_sample.dense(x, x).materialize()
    else:
        assert np.isnan(gradvar.per_sample.dense(x, x).materialize()).all()
