"""The CUDA sources compile for real cards, and keep their hot loops short and in registers."""

import multiprocessing
import re
import subprocess
from concurrent.futures import ProcessPoolExecutor

import pytest

from bench import loops, machine_code
from gradvar._backend.runtimes import KERNEL_DIRECTORY, NVRTC_OPTIONS, translation_unit

pytestmark = pytest.mark.slow

CUPY_OPTIONS = ("-ftz=true", "--device-as-default-execution-space")  # what CuPy appends
SOURCES = sorted(
    str(p.relative_to(KERNEL_DIRECTORY)) for p in KERNEL_DIRECTORY.glob("*/*/cuda.cuh")
)


def tool(name):
    try:
        return machine_code.tool(name)
    except FileNotFoundError as error:
        pytest.skip(str(error))


def output_of(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def nvrtc_cubin(source, architecture, *options):
    """Compiled as CuPy does it, which needs no driver."""
    nvrtc = pytest.importorskip("cupy").cuda.nvrtc
    program = nvrtc.createProgram(translation_unit(source), "kernels.cu", [], [])
    try:
        nvrtc.compileProgram(
            program, [*NVRTC_OPTIONS, *CUPY_OPTIONS, f"-arch=sm_{architecture}", *options]
        )
    finally:
        assert nvrtc.getProgramLog(program).strip("\0") == ""
    return nvrtc.getCUBIN(program) + b"\0"  # CuPy strips the last byte, and cuobjdump needs it


def assert_no_local_memory(binary):
    usage = output_of(tool("cuobjdump"), "--dump-resource-usage", "-arch=sm_90", binary)
    stacks = dict(re.findall(r"Function (\w+):\s+REG:\d+ STACK:(\d+)", usage))
    assert stacks
    assert {name: size for name, size in stacks.items() if size != "0"} == {}


def assert_tight_main_loops(binary, kernels):
    """Tensor cores have one for each of three dtypes and two directions."""
    for kernel in kernels:
        found = machine_code.strided_loops(binary, kernel)
        assert len(found) == (6 if kernel.endswith("tensor") else 1), kernel
        for label, loop in found.items():
            assert machine_code.count(loop, "BRA") == 1, (kernel, label)
            if not label.startswith("HMMA.1688.F32.TF32"):
                goal = loops.GOALS[machine_code.work_of(loop)]
                assert machine_code.instructions_per_work(loop) <= goal, (kernel, label)


@pytest.fixture(scope="module")
def other_process():
    """After one program with --Ofast-compile, NVRTC optimises the rest of its process less."""
    pytest.importorskip("cupy")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield pool


@pytest.mark.parametrize("source", SOURCES)
def test_nvrtc_compiles_for_the_oldest_card(source, other_process):
    """The assembler checks that the card has every instruction, however little it optimises."""
    cubin = other_process.submit(nvrtc_cubin, source, 75, "--Ofast-compile=max").result()
    assert cubin.startswith(b"\x7fELF")


@pytest.mark.parametrize("source", SOURCES)
def test_nvrtc_makes_tight_code_for_hopper(source, tmp_path):
    (tmp_path / "kernels.cubin").write_bytes(nvrtc_cubin(source, 90))
    assert_no_local_memory(tmp_path / "kernels.cubin")
    assert_tight_main_loops(tmp_path / "kernels.cubin", loops.KERNELS.get(source, ()))


def test_nvcc_makes_tight_code_for_hopper():
    tool("cuobjdump")  # or else this is skipped
    if not (library := machine_code.library_for_hopper()):
        pytest.skip("the library was not built by nvcc for sm_90")
    assert_no_local_memory(library)
    assert_tight_main_loops(library, loops.KERNELS["ops/per_sample/cuda.cuh"][:2])
