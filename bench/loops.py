"""Instructions in the products' whole main loops, beside CUTLASS's. This needs nvcc, and no GPU.

CUTLASS's headers come with `pip install --no-deps nvidia-cutlass`.
"""

import importlib.util
import subprocess
import tempfile
from pathlib import Path

from bench.harness import Run
from bench.machine_code import (
    Loop,
    count,
    instructions_per_work,
    library_for_hopper,
    strided_loops,
    tool,
    work_of,
)
from gradvar._backend.runtimes import KERNEL_DIRECTORY

KERNELS = {
    "primitives/product/cuda.cuh": ("product_matrix_tensor", "product_matrix_f32"),
    "ops/per_sample/cuda.cuh": (
        "per_sample_norms_tensor",
        "per_sample_fused_tensor",
        "per_sample_norms_f32",
        "per_sample_fused_f32",
    ),
}
GOALS = {"HMMA.16816.F32.BF16": 4, "HMMA.16816.F32": 4, "FFMA": 1.4}  # for each of these

# A weight's gradient, both of whose factors run along the features. It is CUTLASS's multistage
# kernel, which has the same instructions as gradvar's, and not its wgmma one.
_CUTLASS = """#include <cutlass/gemm/device/gemm.h>
using namespace cutlass;
using gemm::GemmShape;
using Kernel_ = gemm::device::Gemm<{0}, layout::ColumnMajor, {0}, layout::RowMajor, float,
    layout::RowMajor, float, arch::{1}, arch::Sm80, GemmShape<128, 128, {2}>,
    GemmShape<{3}, 64, {2}>, GemmShape<{4}>,
    epilogue::thread::LinearCombination<float, {5}, float, float>,
    gemm::threadblock::GemmIdentityThreadblockSwizzle<>, 3>::GemmKernel;
template __global__ void cutlass::Kernel<Kernel_>(Kernel_::Params);
"""
_PEERS = (
    ("bfloat16_t", "OpClassTensorOp", 64, 64, "16, 8, 16", 4),
    ("half_t", "OpClassTensorOp", 64, 64, "16, 8, 16", 4),
    ("float", "OpClassTensorOp", 32, 64, "16, 8, 8", 4),
    ("float", "OpClassSimt", 8, 32, "1, 1, 1", 1),
)


def _compiled(folder: Path, source: str, includes: Path) -> Path:
    (folder / "kernels.cu").write_text(source)
    options = ["-std=c++17", "-DNDEBUG", "--expt-relaxed-constexpr", "-arch=sm_90", "-cubin"]
    subprocess.run([tool("nvcc"), *options, f"-I{includes}", "kernels.cu"], cwd=folder, check=True)
    return folder / "kernels.cubin"


def _report(run: Run, kernel: str, loops: dict[str, Loop], has_goals: bool) -> None:
    for label, loop in loops.items():
        title, work, ratio = f"{kernel}, {label}", work_of(loop) or "", instructions_per_work(loop)
        if has_goals and work in GOALS:
            run.goal(title, "instructions for each", ratio, "", most=GOALS[work])
        else:
            run.note(title, "instructions for each", ratio)
        others = {"shared loads": "LDS", "copies": "LDGSTS", "branches": "BRA"}
        parts = [f"{loop[work]} of those", *(f"{count(loop, p)} {n}" for n, p in others.items())]
        run.note(title, "the loop", f"{loop.total()} instructions: {', '.join(parts)}")


def main(run: Run) -> None:
    library = library_for_hopper()
    with tempfile.TemporaryDirectory() as name:
        for source, kernels in KERNELS.items():
            binary = library or _compiled(Path(name), f'#include "{source}"', KERNEL_DIRECTORY)
            for kernel in kernels[-1:] if run.quick else kernels:
                _report(run, kernel, strided_loops(binary, kernel), has_goals=True)
        if not (found := importlib.util.find_spec("cutlass_library")):
            return run.note("CUTLASS", "CUTLASS failed", "nvidia-cutlass is not installed")
        headers = Path(found.origin or "").parent / "source/include"
        for settings in _PEERS[:1] if run.quick else _PEERS:
            binary = _compiled(Path(name), _CUTLASS.format(*settings), headers)
            _report(run, "CUTLASS", strided_loops(binary), has_goals=False)
