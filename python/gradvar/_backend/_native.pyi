from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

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
    def part(self, first: int, shape: Sequence[int], /) -> Tensor: ...
    def as_one_sample(self) -> Tensor: ...
    pointer: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    gpu: int
    owner: Any

def cpu_settings() -> tuple[str, int]: ...
def has_threads() -> bool: ...
def supported_isas() -> list[str]: ...
def check_launcher() -> None: ...
def fwht(device: Device, x: Tensor, axis: int, scale: float, out: Tensor, /) -> None: ...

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
def parity_summands(
    device: Device, problem: ParityProblem, points: Tensor, summands: Tensor, progress: _Progress, /
) -> None: ...
def parity_gradient(
    device: Device,
    problem: ParityProblem,
    points: Tensor,
    free: Sequence[int],
    coefficients: Tensor,
    are_labels: bool,
    total: Tensor,
    /,
) -> None: ...
def parity_spectrum(
    device: Device,
    problem: ParityProblem,
    centred: bool,
    factors: Tensor,
    batch: int,
    shard: int,
    shards: int,
    spectrum: Tensor,
    progress: _Progress,
    /,
) -> None: ...

class Term:
    def __init__(
        self,
        kind: int,
        inputs: Tensor | None,
        grad_outputs: Tensor | None,
        parameter_axes: int = 0,
        window: Sequence[Sequence[int]] | None = None,
        groups: int = 1,
        num_embeddings: int = 0,
        padding_idx: int | None = None,
        sample_ids: Tensor | None = None,
        num_samples: int = 0,
    ) -> None: ...
    kind: int
    inputs: Tensor | None
    grad_outputs: Tensor
    sample_ids: Tensor | None
    def with_rows(
        self, inputs: Tensor | None, grad_outputs: Tensor, ids: Tensor | None, num_samples: int, /
    ) -> Term: ...
    def scaled(self, factor: float, allow_tf32: bool = False) -> Term: ...
    def with_scale(self, scale: Tensor, /) -> Term: ...

class Descriptor:
    def __init__(
        self, prototype: Term, axis: int, inner: int, samples: int, is_swapped: bool, /
    ) -> None: ...
    def term(
        self, inputs: object, grad_outputs: object, sample_ids: Tensor | None, gpu: int, /
    ) -> Term: ...

_Model = Sequence[Sequence[Term]]

def check_terms(terms: Sequence[Term], /) -> None: ...
def materialize(device: Device, terms: Sequence[Term], out: Tensor, /) -> None: ...
def weighted_sum(
    device: Device, terms: Sequence[Term], weights: Tensor | None, out: Tensor, /
) -> None: ...
def row_totals(device: Device, arrays: Sequence[tuple[Tensor, Tensor, bool]], /) -> None: ...
def squared_norms(
    device: Device, terms: Sequence[Term], accumulate: bool, out: Tensor, /
) -> None: ...
def take_rows(device: Device, tensor: Tensor, rows: Tensor, out: Tensor, /) -> None: ...
def dot(
    device: Device, parameters: _Model, directions: Sequence[Tensor], out: Tensor, /
) -> None: ...
def gram(
    device: Device, parameters: _Model, others: _Model, dtype: str, out: Tensor, /
) -> None: ...
def sketch(
    device: Device,
    parameters: _Model,
    leaves: Sequence[tuple[str, Sequence[int], int]],
    seed: int,
    accumulate: bool,
    out: Tensor,
    /,
) -> None: ...
def target_variance(
    device: Device, parameters: _Model, slopes: Tensor, dtype: str, out: Tensor, /
) -> None: ...

class _Moments(Protocol):
    count: int
    mean: Tensor
    deviations: Tensor | None
    groups: Tensor | None

def group_doubles(parameters: int, /) -> int: ...
def moments_reset(device: Device, moments: _Moments, parameters: int, /) -> None: ...
def moments_add(
    device: Device,
    moments: _Moments,
    offset: int,
    terms: Sequence[Term],
    batch_sum: Tensor | None,
    norms: Tensor | None,
    /,
) -> None: ...
def moments_add_held(
    device: Device,
    moments: _Moments,
    parameters: int,
    offset: int,
    place: int,
    rows: Tensor | None,
    terms: Sequence[Term],
    /,
) -> None: ...
def materialize_each(
    device: Device, placed: Sequence[tuple[Sequence[Term], Tensor, int]], factor: float, /
) -> None: ...
def normalization_gradients(
    device: Device, term: Term, statistics: Term, weight: Tensor, bias: Tensor | None, /
) -> None: ...
def block_norms(device: Device, blocks: Tensor, rows: Sequence[int], table: Tensor, /) -> None: ...
def fused_tiles(
    device: Device, terms: Sequence[Term], has_sum: bool, has_moments: bool, /
) -> int: ...
def fused_product(
    device: Device,
    terms: Sequence[Term],
    batch_sum: Tensor | None,
    norms: Tensor | None,
    tiles: int,
    moments: _Moments | None,
    offset: int,
    /,
) -> None: ...
def moments_merge(device: Device, moments: _Moments, other: _Moments, /) -> None: ...
def moments_summary(device: Device, moments: _Moments, out: Tensor, /) -> None: ...
def snr_from_totals(count: int, squared_mean: float, deviations: float, /) -> list[float]: ...
