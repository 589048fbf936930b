"""The --scheduler and --checkpoint options."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gradvar.parity import checkpoint_path


@contextmanager
def dask_client(address: str | None) -> Iterator[Any]:
    """Yields a client of the scheduler at this address, or None where there is no address."""
    if address is None:
        yield None
        return
    if not address.strip():
        raise ValueError("--scheduler is empty; give an address such as tcp://127.0.0.1:8786")
    try:
        import distributed
    except ImportError:
        raise ImportError("--scheduler needs Dask: pip install distributed") from None
    try:
        client = distributed.Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ConnectionError(
            f"--scheduler {address}: {error}; give the address that `dask scheduler` prints"
        ) from None
    with client:
        try:
            yield client
        except distributed.KilledWorker as error:
            raise RuntimeError(f"--scheduler {address}: {error}") from None


def checkpoint_for(path: Path | None, d: int, sizes: Sequence[int]) -> Path | None:
    """A checkpoint holds one run, so each of several sizes gets a file of its own."""
    if path is None or len(sizes) == 1:
        return path
    checkpoint_path(path)
    return path.with_name(f"{path.stem}.d{d}{path.suffix}")
