"""The emulator fails when it should."""

import contextlib
import shutil

import pytest

import gradvar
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
