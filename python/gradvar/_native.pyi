from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from gradvar._backend.devices import Device

_Progress: TypeAlias = Callable[[float], None] | None

class Tensor:
    def __init__(
        self,
        pointer: int,
        shape: Sequence[int],
        strides: Sequence[int] | None,
        itemsize: int,
        stride_unit: int,
        dtype: str,
        gpu: int,
        owner: object,
        /,
    ) -> None: ...
    @staticmethod
    def from_dlpack(capsule: object, /) -> Tensor: ...
    @staticmethod
    def from_numpy(array: object, dtype: str, /) -> Tensor: ...
    pointer: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    gpu: int
    owner: Any

class DeviceMemory:
    def __init__(self, device: int, size: int, /) -> None: ...
    pointer: int

def cpu_settings() -> tuple[str, int]: ...
def supported_isas() -> list[str]: ...
def cuda_device_count() -> int: ...
def cuda_device_name(device: int, /) -> str: ...
def cuda_device_of(pointer: int, /) -> int: ...
def cuda_copy(device: int, stream: int, to: int, source: int, size: int, /) -> None: ...

class ParityProblem:
    def __init__(
        self,
        weights: Sequence[Tensor],
        biases: Sequence[Tensor],
        activation: int,
        loss: int,
        encoding: int,
        /,
    ) -> None: ...

def parity_variance(
    device: Device,
    problem: ParityProblem,
    shard: int,
    shards: int,
    result: Tensor,
    progress: _Progress,
    /,
) -> None: ...
def parity_terms(
    device: Device, problem: ParityProblem, points: Tensor, terms: Tensor, progress: _Progress, /
) -> None: ...
