"""Reading .npy and .npz files a few samples at a time."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

BATCH_BYTES = 2**27
_SAVE_HINT = "save plain arrays of numbers with numpy.save or numpy.savez"


class _StoredArray:
    """An array whose header has been read from `stream`. `path` is set if it can be mapped."""

    def __init__(self, name: str, stream: IO[bytes], size: int, path: Path | None = None) -> None:
        self._stream, self._path = stream, path
        start = stream.read(len(npy.MAGIC_PREFIX))
        if start.startswith(b"\x80"):
            raise ValueError(f"{name} is pickled, which could run code if loaded; {_SAVE_HINT}")
        if not npy.MAGIC_PREFIX.startswith(start):
            raise ValueError(f"{name} is not in NumPy's format; {_SAVE_HINT}")
        stream.seek(0)
        try:
            is_old = npy.read_magic(stream) == (1, 0)
            header = (npy.read_array_header_1_0 if is_old else npy.read_array_header_2_0)(stream)
        except ValueError:
            raise ValueError(
                f"{name} is truncated or damaged in its header; save it again"
            ) from None
        self.shape, self._fortran, self._dtype = header
        if self._dtype.hasobject:
            raise ValueError(
                f"{name} holds pickled objects, which could run code if loaded; {_SAVE_HINT}"
            )
        if self._dtype.kind not in "fiub":
            raise ValueError(
                f"{name} is not numeric, or not real: its dtype is {self._dtype}; {_SAVE_HINT}"
            )
        if not self.shape:
            raise ValueError(f"{name} is a single number; each array needs an axis of samples")
        self._offset = stream.tell()
        expected = self._offset + math.prod(self.shape) * self._dtype.itemsize
        if size < expected:
            raise ValueError(
                f"{name} is truncated: it has {size} of {expected} bytes; save it again"
            )
        if size > expected:
            raise ValueError(
                f"{name} has {size - expected} bytes after its array; save one array per .npy file"
            )
        self._whole: NDArray[Any] | None = None

    def _read(self, shape: tuple[int, ...]) -> NDArray[Any]:
        data = self._stream.read(math.prod(shape) * self._dtype.itemsize)
        return np.frombuffer(data, self._dtype).reshape(shape, order="F" if self._fortran else "C")

    def rows(self, first: int, count: int) -> NDArray[Any]:
        """Calls must go through the array in order."""
        if self._path and math.prod(self.shape):
            # A new mapping each time lets go of the pages that were read before.
            mapped = np.memmap(
                self._path,
                self._dtype,
                "r",
                self._offset,
                self.shape,
                "F" if self._fortran else "C",
            )
            return mapped[first : first + count]
        if not self._fortran:
            return self._read((count, *self.shape[1:]))
        if self._whole is None:  # a sample is spread over the whole stream
            self._whole = self._read(self.shape)
        return self._whole[first : first + count]


def _open_archive(path: Path, files: ExitStack) -> dict[str | None, _StoredArray]:
    archive = files.enter_context(zipfile.ZipFile(path))
    members = archive.infolist()
    if any(member.filename.endswith(".pkl") for member in members):
        raise ValueError(f"{path} is pickled, as by torch.save; {_SAVE_HINT}")
    if not members:
        raise ValueError(f"{path} holds no arrays")
    return {
        member.filename.removesuffix(".npy"): _StoredArray(
            f"{member.filename} in {path}",
            files.enter_context(archive.open(member)),
            member.file_size,
        )
        for member in members
    }


def read_batches(path: Path) -> Iterator[tuple[Any, float]]:
    """Yields an array, or a dict of them, and the share of the file that has been read."""
    try:
        with ExitStack() as files:
            stream = files.enter_context(path.open("rb"))
            if stream.peek(2).startswith(b"PK"):
                stored = _open_archive(path, files)
            else:
                stored = {None: _StoredArray(str(path), stream, path.stat().st_size, path)}
            counts = {name: array.shape[0] for name, array in stored.items()}
            samples = max(counts.values())
            if min(counts.values()) != samples:
                raise ValueError(
                    f"the arrays in {path} differ in their number of samples (axis 0): {counts}"
                )
            width = sum(math.prod(array.shape[1:]) for array in stored.values())
            # Each update goes through the running moments, so it should bring a few samples.
            step = max(4, BATCH_BYTES // (8 * width + 1))
            for first in range(0, samples, step):
                count = min(step, samples - first)
                batch = {name: array.rows(first, count) for name, array in stored.items()}
                yield batch.get(None, batch), (first + count) / samples
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise ValueError(f"{path} is truncated or damaged ({error}); save it again") from None
