"""The loops in a CUDA binary's sm_90 machine code, as cuobjdump lists it."""

import os
import re
import shutil
import subprocess
from collections import Counter
from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, files
from pathlib import Path

from gradvar._backend.runtimes import KERNEL_DIRECTORY

Loop = Counter[str]  # of instructions, by their full names

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)([^;]*);")


def tool(name: str) -> str:
    """From NVIDIA's wheel, or else from the PATH."""
    try:
        return next(str(f.locate()) for f in files(f"nvidia-cuda-{name}") or () if f.name == name)
    except PackageNotFoundError:
        if found := shutil.which(name):
            return found
    raise FileNotFoundError(f"{name} is not installed")


def library_for_hopper() -> Path | None:
    """The installed C library, if nvcc has put sm_90 machine code in it."""
    library = KERNEL_DIRECTORY.parent / "lib/libgradvar.so"
    listed = subprocess.run([tool("cuobjdump"), "--list-elf", library], capture_output=True)
    return library if b"sm_90" in listed.stdout else None


def count(loop: Loop, prefix: str) -> int:
    return sum(number for name, number in loop.items() if name.startswith(prefix))


def innermost_loops(binary: Path, kernel: str | None = None) -> Iterator[Loop]:
    """Each runs from the target of a backward branch to that branch. Without a name, the binary
    must have only one kernel."""
    command = [tool("cuobjdump"), "-sass", "-arch=sm_90", *(["-fun", kernel] if kernel else [])]
    environment = os.environ | {"PATH": str(Path(tool("nvdisasm")).parent)}
    listing = subprocess.check_output([*command, binary], env=environment, text=True)
    listing = listing.replace(".FTZ", "")  # as CuPy compiles
    code = [(int(at, 16), name, rest) for at, name, rest in _INSTRUCTION.findall(listing)]
    last_end = -1
    for end, name, operands in code:
        if name.startswith("BRA") and (start := int(operands.split()[-1], 16)) < end:
            if start > last_end:
                yield Counter(each for at, each, _ in code if start <= at <= end)
            last_end = end


def strided_loops(binary: Path, kernel: str | None = None) -> dict[str, Loop]:
    """Those that both copy asynchronously and multiply, by their operands and their direction."""
    found = {}
    for loop in innermost_loops(binary, kernel):
        if count(loop, "LDGSTS") and (work := work_of(loop)):
            along_depth = loop["LDSM.16.M88.4"] > 0
            found[f"{work}, along the {'depth' if along_depth else 'features'}"] = loop
    return found


def work_of(loop: Loop) -> str | None:
    """The instruction that does its arithmetic."""
    kinds = (name for kind in ("HMMA", "DFMA", "FFMA") for name in loop if name.startswith(kind))
    return next(kinds, None)


def instructions_per_work(loop: Loop) -> float:
    return loop.total() / loop[work_of(loop) or ""]
