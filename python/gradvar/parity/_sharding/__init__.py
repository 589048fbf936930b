"""A long sum as shards: here or on an executor, with or without a checkpoint."""

from gradvar.parity._sharding.checkpoint import checkpoint_path
from gradvar.parity._sharding.executors import check_executor
from gradvar.parity._sharding.ledger import Ledger, Part, ShardedSum
from gradvar.parity._sharding.shards import sum_here, sum_on

__all__ = [
    "Ledger",
    "Part",
    "ShardedSum",
    "check_executor",
    "checkpoint_path",
    "sum_here",
    "sum_on",
]
