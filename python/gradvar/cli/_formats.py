"""What .npy, .npz, .pt and .safetensors files hold, as trees of entries that are read later."""

import functools
import importlib
import math
import tarfile
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Literal

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from gradvar.cli import _pickles

_FORMATS = "save the gradients as .npy, .npz, .pt or .safetensors"
_SEVERAL = "save each in a file of its own, and name all the files"
_TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")
_BFLOAT16 = np.dtype("V2")  # what numpy.save makes of it

Rows = Callable[[int, int], Any]


@dataclass(frozen=True)
class Entry:
    """rows(first, count) must go through it in order. `fault` says why it cannot be read."""

    shape: tuple[int, ...] = ()
    rows: Rows = range
    is_integer: bool = False
    fault: str = ""


@contextmanager
def damage_reported(name: str) -> Iterator[None]:
    """Around a library's parser, each of which has exceptions of its own for bad bytes."""
    try:
        yield
    except Exception as error:
        if isinstance(error, MemoryError | ImportError):
            raise
        cause = str(error).partition("\n")[0][:120] or type(error).__name__
        raise ValueError(f"{name} is truncated or damaged ({cause}); save it again") from None


def _library(name: str, path: Path) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        raise ImportError(f"reading {path} needs {name}: pip install {name}") from None


def _array_entries(shape: tuple[int, ...], dtype: np.dtype[Any], rows: Rows) -> Any:
    """One for each field of a structured array."""
    if dtype.names:
        latest = functools.lru_cache(1)(rows)  # a stream gives the rows only once

        def field(name: str) -> Any:
            own = dtype[name]
            return _array_entries((*shape, *own.shape), own.base, lambda *at: latest(*at)[name])

        return {name: field(name) for name in dtype.names}
    if dtype == _BFLOAT16:
        return Entry(
            shape, lambda *at: (rows(*at).view(np.uint16).astype(np.uint32) << 16).view(np.float32)
        )
    if dtype.kind not in "fiub":
        return Entry(fault=f"is not numeric, or not real: its dtype is {dtype}")
    return Entry(shape, rows, dtype.kind in "iub")


def _loaded_entries(value: Any) -> Any:
    """From what `_pickles.plain` gives."""
    if value is None:  # as a parameter without a gradient has
        return {}
    if isinstance(value, _pickles.Foreign):
        return Entry(fault=f"is a pickled {value.name}, and no dense array")
    if isinstance(value, dict):
        return {key: _loaded_entries(child) for key, child in value.items()}
    if isinstance(value, list):
        return [_loaded_entries(child) for child in value]

    def rows(first: int, count: int) -> Any:
        return value[first : first + count]

    if isinstance(value, np.ndarray):
        return _array_entries(value.shape, value.dtype, rows)
    return Entry(tuple(value.shape), rows, not (value.is_floating_point() or value.is_complex()))


def _numpy_entries(name: str, stream: IO[bytes], size: int, path: Path | None = None) -> Any:
    """`path` is set if the stream can be mapped."""
    with damage_reported(name):
        start = stream.read(len(npy.MAGIC_PREFIX))
    if start.startswith(b"\x80"):
        return Entry(fault=f"is a plain pickle; {_FORMATS}")
    if not npy.MAGIC_PREFIX.startswith(start):
        return Entry(fault=f"is in no format that gradvar reads; {_FORMATS}")
    stream.seek(0)
    with damage_reported(f"the header of {name}"):
        is_old = npy.read_magic(stream) == (1, 0)
        read = npy.read_array_header_1_0 if is_old else npy.read_array_header_2_0
        shape, is_fortran, dtype = read(stream)
    if dtype.hasobject:
        with damage_reported(name):
            content, is_all = _pickles.plain(_pickles.load(stream)), not stream.read(1)
        return _loaded_entries(content) if is_all else Entry(fault=f"holds several; {_SEVERAL}")
    offset = stream.tell()
    order: Literal["F", "C"] = "F" if is_fortran else "C"
    expected = offset + math.prod(shape) * dtype.itemsize
    if min(shape, default=0) < 0 or size < expected:
        return Entry(fault=f"is truncated: it has {size} bytes for shape {shape}; save it again")
    if size > expected:
        return Entry(fault=f"has {size - expected} bytes after its array; {_SEVERAL}")
    whole: list[NDArray[Any]] = []

    def next_rows(count: int) -> NDArray[Any]:
        data = stream.read(count * math.prod(shape[1:]) * dtype.itemsize)
        return np.ndarray((count, *shape[1:]), dtype, data, order=order)

    def rows(first: int, count: int) -> NDArray[Any]:
        if path and math.prod(shape):
            # A new mapping each time lets go of the pages that were read before.
            return np.memmap(path, dtype, "r", offset, shape, order)[first : first + count]
        if is_fortran:  # a sample is spread over the whole stream
            whole[:] = whole or [next_rows(shape[0])]
            return whole[0][first : first + count]
        return next_rows(count)

    return _array_entries(shape, dtype, rows)


def _torch_entries(path: Path, stream: IO[bytes], archive: zipfile.ZipFile | None) -> Any:
    torch = _library("torch", path)
    with damage_reported(str(path)):
        # torch.load would pass these two on to loaders that do run code.
        if archive:
            is_code = "constants.pkl" in torch.PyTorchFileReader(str(path)).get_all_records()
            _check_sums(archive)
        else:
            is_code = tarfile.is_tarfile(path)
    if is_code:
        return Entry(fault=f"is a TorchScript model or a tar archive; {_FORMATS}")
    with damage_reported(str(path)), warnings.catch_warnings(action="ignore"):
        source, options = (path if archive else stream), {"mmap": bool(archive)}
        content = _pickles.plain(torch.load(source, "cpu", _pickles, weights_only=False, **options))
    if not archive and stream.read(1):
        return Entry(fault=f"holds the results of several calls of torch.save; {_SEVERAL}")
    return _loaded_entries(content)


def _check_sums(archive: zipfile.ZipFile) -> None:
    """PyTorch's reader does not. Its writer leaves them zero if it is told to skip them."""
    for member in archive.infolist():
        with archive.open(member) as stream:
            while member.CRC and stream.read(2**20):
                pass


def _safetensors_entries(path: Path, files: ExitStack) -> dict[str, Entry]:
    safetensors = _library("safetensors", path)
    with damage_reported(str(path)):
        file = files.enter_context(safetensors.safe_open(path, "np"))

    def entry(name: str) -> Entry:
        stored = file.get_slice(name)
        kind = stored.get_dtype()
        if kind[0] not in "IUB" and kind not in ("F16", "F32", "F64"):
            return Entry(
                fault=f"has the dtype {kind}; save it with 16 bits or more, as real numbers"
            )

        def rows(first: int, count: int) -> Any:
            if kind == "BF16":
                _library("ml_dtypes", path)  # which teaches NumPy that type
            return stored[first : first + count]

        return Entry(tuple(stored.get_shape()), rows, "F" not in kind)

    return {name: entry(name) for name in file.keys()}  # noqa: SIM118


def open_entries(path: Path, files: ExitStack) -> Any:
    """An `Entry`, or dicts and lists of them. They can be read while `files` is open."""
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is a folder or a pipe; name the files themselves")
    stream = files.enter_context(path.open("rb"))
    start = stream.peek(2)
    if path.suffix.lower() == ".safetensors":
        return _safetensors_entries(path, files)
    if not start.startswith(b"PK"):
        if path.suffix.lower() in _TORCH_SUFFIXES and start.startswith(b"\x80"):
            return _torch_entries(path, stream, None)
        return _numpy_entries(str(path), stream, path.stat().st_size, path)
    with damage_reported(str(path)):
        archive = files.enter_context(zipfile.ZipFile(path))
    members = archive.infolist()
    # Of archives that lie end to end, only the last is found.
    if min((member.header_offset for member in members), default=0):
        return Entry(fault=f"holds the results of several calls of save; {_SEVERAL}")
    if any(member.filename.endswith("/data.pkl") for member in members):
        return _torch_entries(path, stream, archive)
    entries = {}
    for member in members:
        with damage_reported(str(path)):
            own = files.enter_context(archive.open(member))
        name = member.filename.removesuffix(".npy")
        entries[name] = _numpy_entries(f"{member.filename} in {path}", own, member.file_size)
    return entries
