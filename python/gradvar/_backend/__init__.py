"""Array interchange, devices and kernel launchers. Private."""

from gradvar._backend import _native
from gradvar._backend._native import Tensor, Term
from gradvar._backend.algebra import Algebra
from gradvar._backend.arrays import (
    FLOATS,
    Array,
    converted,
    describe,
    floats,
    order_streams,
    require_same_place,
    to_host,
    writable,
)
from gradvar._backend.devices import CPU, Cpu, Device, Gpu, best_device, named_device, require_room
from gradvar._backend.results import Result
from gradvar._backend.runtimes import working_runtime

__all__ = [
    "CPU",
    "FLOATS",
    "Algebra",
    "Array",
    "Cpu",
    "Device",
    "Gpu",
    "Result",
    "Tensor",
    "Term",
    "_native",
    "best_device",
    "converted",
    "describe",
    "floats",
    "named_device",
    "order_streams",
    "require_room",
    "require_same_place",
    "to_host",
    "working_runtime",
    "writable",
]
