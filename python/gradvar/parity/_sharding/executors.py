"""Handing a sum's shards to an executor, which does all the scheduling and retrying."""

import functools
import sys
from concurrent.futures import Executor, Future
from queue import Empty, SimpleQueue
from typing import Any

from gradvar._backend import named_device
from gradvar.parity._sharding.ledger import Part, ShardedSum

_WAIT_SECONDS = 0.25


def _is_dask_client(executor: Any) -> bool:
    distributed = sys.modules.get("distributed")
    return distributed is not None and isinstance(executor, distributed.Client)


def check_executor(executor: Any) -> None:
    if _is_dask_client(executor):
        if executor.asynchronous:
            raise ValueError("executor is an asynchronous Dask client; pass a blocking one")
    elif not isinstance(executor, Executor):
        raise TypeError(
            "executor must be a concurrent.futures.Executor, a dask.distributed.Client or None, "
            f"not {executor!r}"
        )


def _run_shard(sharded: ShardedSum, shard: int, device: str | None) -> Part:
    return sharded.open(None if device is None else named_device(device))(shard, None)


def _hold(sharded: ShardedSum) -> ShardedSum:
    return sharded


class Flight:
    """The shards that an executor has been given, and whose parts are not yet entered."""

    def __init__(self, executor: Any, sharded: ShardedSum, device: str | None) -> None:
        self._submit, self._device = executor.submit, device
        self._sharded: Any = sharded
        if _is_dask_client(executor):
            # Not get_executor(): it raises a result as an error if its worker dies as it arrives.
            self._submit = functools.partial(executor.submit, pure=False)
            # The weights travel once. Unlike scattered data, a task's result outlives its worker.
            self._sharded = self._submit(_hold, sharded)
        self._futures: dict[int, Future[Part]] = {}
        # Callbacks, because concurrent.futures.wait never wakes for a future that was cancelled
        # by its executor's shutdown.
        self._ended: SimpleQueue[int] = SimpleQueue()

    def submit(self, shard: int) -> None:
        future = self._submit(_run_shard, self._sharded, shard, self._device)
        self._futures[shard] = future
        future.add_done_callback(lambda _: self._ended.put(shard))

    def receive(self) -> tuple[int, Part] | None:
        """The next shard to end, or None after a short wait. Raises what that shard raised."""
        try:
            shard = self._ended.get(timeout=_WAIT_SECONDS)
        except Empty:
            return None
        future = self._futures.pop(shard)
        if future.cancelled():
            raise RuntimeError(
                f"executor cancelled shard {shard}; keep it running until the call returns"
            )
        return shard, future.result()

    def abandon(self) -> list[tuple[int, Part]]:
        """Cancels the shards that have not ended, and returns those that have succeeded."""
        futures, self._futures, self._sharded = self._futures, {}, None
        for future in reversed(futures.values()):  # from the back, so that no new one starts
            if not future.done():  # Dask would throw a result away
                future.cancel()
        return [
            (shard, future.result())
            for shard, future in futures.items()
            if future.done() and not future.cancelled() and future.exception() is None
        ]
