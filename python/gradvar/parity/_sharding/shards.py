"""Summing a sum's shards, here or on an executor, with or without a checkpoint."""

import time
from pathlib import Path
from typing import Any

from gradvar._backend import Device
from gradvar._core import Progress
from gradvar.parity._sharding.checkpoint import Checkpoint
from gradvar.parity._sharding.executors import Flight
from gradvar.parity._sharding.ledger import Ledger, Part, ShardedSum

# No shard is submitted this far past the first unfinished one. That bounds both the futures in
# flight and the parts that wait for their turn in a checkpoint.
WINDOW = 2048

# After a write, this many times its duration passes before the next: a GPU finishes a shard in
# about the time of an fsync.
_WRITE_SPACING = 20


class _Run:
    """A sum's ledger, kept in step with the checkpoint and the progress bar."""

    def __init__(self, sharded: ShardedSum, path: Path | None, report: Progress) -> None:
        self.shards, self._report = sharded.shards, report
        self._checkpoint = Checkpoint(path, sharded.settings()) if path else None
        self.ledger = self._checkpoint.load() if self._checkpoint else Ledger()
        # Unfinished work begins with a write, so that a bad path is refused before it.
        self._saved = self.ledger if self.complete else None
        self._save_at = 0.0
        self.save()

    @property
    def complete(self) -> bool:
        return self.ledger.summed == self.shards

    def enter(self, shard: int, part: Part) -> None:
        self.ledger = self.ledger.including(shard, part)

    def publish(self, shard_fraction: float = 0.0) -> None:
        if time.monotonic() >= self._save_at:
            self.save()
        self._report((self.ledger.finished + shard_fraction) / self.shards)

    def save(self) -> None:
        if self._checkpoint and self._saved is not self.ledger:
            start = time.monotonic()
            self._checkpoint.save(self.ledger)
            end = time.monotonic()
            self._saved, self._save_at = self.ledger, end + _WRITE_SPACING * (end - start)


def sum_here(
    sharded: ShardedSum, device: Device | None, checkpoint: Path | None, report: Progress
) -> Ledger:
    run = _Run(sharded, checkpoint, report)
    compute = sharded.open(device)
    try:
        for shard in run.ledger.missing(run.shards):
            run.enter(shard, compute(shard, run.publish))
            run.publish()
    finally:
        run.save()
    return run.ledger


def sum_on(
    executor: Any,
    sharded: ShardedSum,
    device: str | None,
    checkpoint: Path | None,
    report: Progress,
) -> Ledger:
    """`device` is a name, since it is the workers that look for it."""
    run = _Run(sharded, checkpoint, report)
    if run.complete:
        return run.ledger
    flight = Flight(executor, sharded, device)
    missing = run.ledger.missing(run.shards)
    upcoming = next(missing, None)
    try:
        while not run.complete:
            while upcoming is not None and upcoming < run.ledger.summed + WINDOW:
                flight.submit(upcoming)
                upcoming = next(missing, None)
            if received := flight.receive():
                run.enter(*received)
            run.publish()
    finally:
        for received in flight.abandon():
            run.enter(*received)
        run.save()
    return run.ledger
