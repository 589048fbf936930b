"""The emulator fails when it should, and can stand in for the card under the CuPy launcher."""

import contextlib
import functools
import shutil
import subprocess
import sys
from types import SimpleNamespace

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


def test_the_cupy_launcher_against_a_stand_in(emulator, monkeypatch):
    real = pytest.importorskip("cupy")

    def launch(source, name, grid, block, arguments, *, shared_mem):
        (argument,) = arguments
        assert argument.size == 1
        emulator.launch(source, name, *grid, *block, shared_mem, argument.tobytes())

    def raw_module(*, code, options):
        source = code.split('"')[1]
        return SimpleNamespace(get_function=lambda name: functools.partial(launch, source, name))

    def alloc(size):
        pointer, memory = emulator.allocate(0, 0, size)
        return SimpleNamespace(ptr=pointer, memory=memory)

    def like(namespace, **members):
        assert set(members) <= set(dir(namespace))
        return SimpleNamespace(**members)

    runtime = like(
        real.cuda.runtime,
        getDeviceCount=lambda: 1,
        memcpyDefault=4,
        memcpyAsync=lambda to, source, size, kind, stream: emulator.copy(0, 0, to, source, size),
        streamSynchronize=lambda stream: None,
        cudaDevAttrMultiProcessorCount=16,
        deviceGetAttribute=lambda attribute, index: {(16, 0): 3}[attribute, index],
    )
    streams = like(real.cuda.Stream, null=contextlib.nullcontext())
    cuda = like(
        real.cuda, runtime=runtime, alloc=alloc, Device=contextlib.nullcontext, Stream=streams
    )
    launcher = runtimes.CupyRuntime()
    launcher._cupy = like(real, cuda=cuda, RawModule=raw_module)
    net = make_network([9, 20, 1])
    result = run_with(launcher, monkeypatch, net)
    assert result.backend == "cuda:cupy"
    assert result == pytest.approx(gradvar.parity_variance(9, net, device="cpu"), rel=1e-11)


def test_require_gpu_turns_skips_into_failures(request, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    command = [sys.executable, "-m", "pytest", "-qm", "gpu", "-k", "one_bit", "tests/parity"]
    statuses = [
        subprocess.run(
            command + switch, cwd=request.config.rootpath, capture_output=True
        ).returncode
        for switch in ([], ["--require-gpu"])
    ]
    assert statuses == [0, 1]
