"""What the machine can do at best, measured in the same run as the kernels."""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

from bench.harness import Run
from gradvar._backend import _native


@functools.cache
def library() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/ceilings.so"
        flags = ["-O3", "-march=native", "-fopenmp", "-shared", "-fPIC", "-Wall", "-Werror"]
        subprocess.run(["cc", *flags, Path(__file__).with_suffix(".c"), "-o", path], check=True)
        loaded = ctypes.CDLL(path)
    for function in (loaded.multiply_adds, loaded.short_adds):
        function.argtypes, function.restype = [ctypes.c_long, ctypes.c_int], ctypes.c_double
    loaded.plain_sum.argtypes = [ctypes.c_void_p, ctypes.c_long, ctypes.c_int]
    return loaded


def threads() -> int:
    return _native.cpu_settings()[1]


def lane_rate(run: Run, name: str) -> float:
    """Lane operations a second, of "multiply_adds" (float32) or "short_adds" (int16)."""
    loop = functools.partial(getattr(library(), name), 10**6, threads())
    return float(loop() / run.time({name: loop})[name])


_FMA_KERNEL = """
extern "C" __global__ void multiply_adds(float* out, float factor, int rounds) {
  float sums[8];
  for (int i = 0; i < 8; ++i) sums[i] = threadIdx.x + i;
  #pragma unroll 32
  for (int round = 0; round < rounds; ++round)
    for (int i = 0; i < 8; ++i) sums[i] = sums[i] * factor + 1.0f;
  for (int i = 1; i < 8; ++i) sums[0] += sums[i];
  out[blockIdx.x * blockDim.x + threadIdx.x] = sums[0];
}
"""


def multiply_add_rate(run: Run) -> float:
    """float32 multiply-adds a second, on the run's device."""
    if not run.on_gpu:
        return lane_rate(run, "multiply_adds")
    import cupy

    blocks, rounds = 32 * cupy.cuda.Device().attributes["MultiProcessorCount"], 2**14
    arguments = (cupy.empty(blocks * 256, "float32"), cupy.float32(0.5), cupy.int32(rounds))
    loop = functools.partial(
        cupy.RawKernel(_FMA_KERNEL, "multiply_adds"), (blocks,), (256,), arguments
    )
    loop()
    return float(blocks * 256 * 8 * rounds / run.time({"loop": loop})["loop"])


def copy_bandwidth(run: Run) -> float:
    """Bytes read plus bytes written a second, by the faster of a GPU's two ways to copy."""
    import torch

    source = torch.randn(2**16 if run.quick else 2**29, device=run.device)
    target = torch.empty_like(source)
    copies = {
        "memcpy": functools.partial(target.copy_, source),
        "kernel": functools.partial(torch.neg, source, out=target),
    }
    for copy in copies.values():
        copy()
    bandwidth = 2 * source.nbytes / min(run.time(copies).values())
    run.note("ceiling", "copy bandwidth", bandwidth / 1e9, "GB/s")
    return float(bandwidth)
