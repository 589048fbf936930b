"""The one accumulator behind `snr`, `Moments` and the Monitor: update, merge, finish."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradvar._backend import Cpu, Device, Gpu, Tensor, Term, _native, require_room
from gradvar._core.gradients import ARRAY, PerSampleGradients
from gradvar._core.snr import SignalToNoise, from_fields
from gradvar._core.trees import Tree, leaf_name

_GROUPS = 16


@dataclass
class Accumulator:
    """The fields of a gradvar_moments, and their device. Its methods work in place."""

    device: Device
    count: int
    mean: Tensor
    deviations: Tensor | None
    groups: Tensor | None

    @classmethod
    def empty(
        cls, device: Device, parameters: int, deviations: bool = True, held: int | None = None
    ) -> "Accumulator":
        """With `held`, there are groups for all the parameters and moments for only that many."""
        held = parameters if held is None else held
        if isinstance(device, Cpu) and held > 2**26:
            require_room(8 * (1 + deviations) * held, f"the moments of {held} parameters")
        # One block, which is large enough for huge pages sooner, and which malloc then keeps.
        groups, moments = _native.group_doubles(parameters), (1 + deviations) * held
        block = device.empty((groups + moments,), "float64")
        accumulator = cls(
            device,
            0,
            block.part(groups, (held,)),
            block.part(groups + held, (held,)) if deviations else None,
            block.part(0, (groups,)),
        )
        _native.moments_reset(device, accumulator, parameters)
        return accumulator

    def update(
        self,
        *parts: PerSampleGradients,
        batch_sum: Tensor | None = None,
        norms: Tensor | None = None,
    ) -> None:
        """Adds a batch whose parts lie end to end, without waiting for the device.

        The last two are those of gradvar_moments_add, for a batch of one part.
        """
        offset = 0
        for part in parts:
            _native.moments_add(self.device, self, offset, part._terms, batch_sum, norms)
            offset += math.prod(part.shape[1:])
        self.count += len(parts[0])

    def require_finite(self, tree: Tree) -> None:
        """After an update with that tree. Waits for the device."""
        assert self.groups is not None
        if not np.isfinite(self.device.download(self.groups.part(0, (_GROUPS,)))).all():
            raise ValueError(_not_finite(tree, self.device))

    def merge(self, other: "Accumulator") -> None:
        """As if the other's samples had come after these."""
        if other.device.index != self.device.index:
            other = other.copy_on(self.device)
        _native.moments_merge(self.device, self, other)
        self.count += other.count

    def finish(self) -> SignalToNoise:
        fields = self.device.empty((8,), "float64")
        _native.moments_summary(self.device, self, fields)
        *snr, heavy_tailed = self.device.download(fields).tolist()
        return from_fields(snr, self.count, bool(heavy_tailed))

    def copy_on(self, device: Device) -> "Accumulator":
        def copied(tensor: Tensor | None) -> Any:
            if tensor is None:
                return None
            if device.index != self.device.index:
                if isinstance(device, Gpu) and isinstance(self.device, Gpu):
                    return device.fetch(self.device, tensor)
                return device.upload(self.device.download(tensor))
            copy = device.empty(tensor.shape, "float64")
            copy_into(device, tensor, 0, copy)
            return copy

        return Accumulator(
            device, self.count, *map(copied, (self.mean, self.deviations, self.groups))
        )

    @property
    def arrays(self) -> list[Tensor]:
        return [each for each in (self.mean, self.deviations, self.groups) if each is not None]


def copy_into(device: Device, source: Tensor, first: int, out: Tensor, factor: float = 1.0) -> None:
    """out = factor * source[first : first + out.size]."""
    if size := math.prod(out.shape):
        _native.materialize(
            device, [Term(ARRAY, None, source.part(first, (1, size))).scaled(factor)], out
        )


def _not_finite(tree: Tree, device: Device) -> str:
    norms = device.empty((len(tree.first),), "float64")
    for path, leaf in tree.leaves.items():
        _native.squared_norms(device, leaf._terms, False, norms)
        if (bad := np.flatnonzero(~np.isfinite(device.download(norms)))).size:
            scale = f" times {leaf_name(path, 'scale')}" if tree.is_scaled else ""
            return (
                f"{leaf_name(path)}{scale} holds NaN or infinity, or overflows, in sample "
                f"{bad[0]}; drop or repair that sample"
            )
    return "the sum of grads overflows; scale it down, or use float64"
