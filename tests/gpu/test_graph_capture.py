"""A CUDA graph captures the C ABI's calls; tests/c/graph_test.c has the checks."""

import shutil
import subprocess
from pathlib import Path

import pytest

from backends import GPUS, only
from gradvar._backend import _native

INSTALLED = Path(_native.__file__).parents[1]


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    nvcc = shutil.which("nvcc") or pytest.skip("nvcc is not installed")
    path = tmp_path_factory.mktemp("graph") / "graph_test"
    command = [nvcc, Path(__file__).parents[1] / "c/graph_test.c", "-o", path]
    command += ["-Xcompiler=-Wall,-Wextra,-Werror", f"-I{INSTALLED}/include"]
    command += [f"-L{INSTALLED}/lib", "-lgradvar", f"-Xlinker=-rpath={INSTALLED}/lib"]
    subprocess.run(command, check=True)
    return path


@only(GPUS[:1])  # C has only the native launcher
def test_a_graph_replays_with_new_inputs(backend, program):
    result = subprocess.run([program], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "3 replays agree with the CPU\n")


def test_the_program_builds_and_fails_without_a_gpu(program, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    result = subprocess.run([program], capture_output=True, text=True)
    assert result.returncode == 1
    assert "cudaStreamCreate" in result.stdout
