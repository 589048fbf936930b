"""The arrays behind `Moments`. A State never changes once it is complete, so it can be shared."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradvar import _native
from gradvar._backend.devices import CPU, Cpu, Device, require_room
from gradvar._backend.results import Result
from gradvar._native import Tensor, Term
from gradvar.per_sample._gradients import ARRAY
from gradvar.statistics._snr import SignalToNoise, from_fields
from gradvar.statistics._trees import Tree, leaf_name

GROUPS = 16


def copy_into(device: Device, source: Tensor, first: int, out: Tensor, factor: float = 1.0) -> None:
    """out = factor * source[first : first + out.size]."""
    if size := math.prod(out.shape):
        _native.materialize(
            device, [Term(ARRAY, None, source.part(first, (1, size))).scaled(factor)], out
        )


@dataclass(frozen=True)
class State:
    """The fields of a gradvar_moments, and their device."""

    device: Device
    count: int
    mean: Tensor
    deviations: Tensor | None
    groups: Tensor | None

    @classmethod
    def empty(
        cls, device: Device, parameters: int, deviations: bool = True, groups: bool = True
    ) -> "State":
        if isinstance(device, Cpu) and parameters > 2**26:
            require_room(
                8 * (1 + deviations) * parameters, f"the moments of {parameters} parameters"
            )
        state = cls(
            device,
            0,
            device.empty((parameters,), "float64"),
            device.empty((parameters,), "float64") if deviations else None,
            device.empty((_native.group_doubles(parameters),), "float64") if groups else None,
        )
        _native.moments_reset(device, state)
        return state

    def copy_on(self, device: Device) -> "State":
        def copied(tensor: Tensor | None) -> Any:
            if tensor is None:
                return None
            if device.index != self.device.index:
                return device.upload(self.device.download(tensor))
            copy = device.empty(tensor.shape, "float64")
            copy_into(device, tensor, 0, copy)
            return copy

        return State(device, self.count, *map(copied, (self.mean, self.deviations, self.groups)))

    def on_host(self) -> list[NDArray[np.float64]]:
        """mean, deviations and groups, which may share the state's memory."""
        tensors = (self.mean, self.deviations, self.groups)
        return [self.device.download(tensor) for tensor in tensors if tensor is not None]

    def filled(self, tree: Tree) -> "State":
        """Adds the tree's samples to this state's arrays, which must be the caller's alone."""
        offset = 0
        for leaf in tree.leaves.values():
            _native.moments_add(self.device, self, offset, leaf._terms, None, None)
            offset += math.prod(leaf.shape[1:])
        assert self.groups is not None
        if not np.isfinite(self.device.download(self.groups.part(0, (GROUPS,)))).all():
            raise ValueError(_not_finite(tree, self.device))
        return replace(self, count=self.count + len(tree.first))

    def read(
        self, tensor: Tensor, first: int, shape: tuple[int, ...], library: str, factor: float = 1.0
    ) -> Any:
        result = Result(library, self.device, shape, "float64")
        copy_into(self.device, tensor, first, result.tensor, factor)
        return result.finish()

    def snr(self) -> SignalToNoise:
        fields = self.device.empty((7,), "float64")
        _native.moments_snr(self.device, self, fields)
        return from_fields(self.device.download(fields).tolist(), self.count)


def _not_finite(tree: Tree, device: Device) -> str:
    norms = device.empty((len(tree.first),), "float64")
    for path, leaf in tree.leaves.items():
        _native.squared_norms(device, leaf._terms, False, norms)
        if (bad := np.flatnonzero(~np.isfinite(device.download(norms)))).size:
            return (
                f"{leaf_name(path)} holds NaN or infinity, or overflows, in sample {bad[0]}; "
                "drop or repair that sample"
            )
    return "the sum of grads overflows; scale it down, or use float64"


def merged(first: State, second: State) -> State:
    """As if the second's samples had been added after the first's. It is on the first's device."""
    (mean, deviations, groups), (other_mean, other_deviations, other_groups) = (
        first.on_host(),
        second.on_host(),
    )
    count = first.count + second.count
    gap, share = other_mean - mean, second.count / count
    # Sample n of the second becomes sample first.count + n, which turns its groups round.
    parts = [
        np.roll(part.reshape(GROUPS, -1), first.count % GROUPS, axis=0)
        for part in np.split(other_groups, [GROUPS])
    ]
    values = (
        mean + gap * share,
        deviations + other_deviations + gap * gap * (share * first.count),
        groups + np.concatenate([part.ravel() for part in parts]),
    )
    return State(first.device, count, *map(first.device.upload, values))


def from_host(count: int, *values: NDArray[np.float64]) -> State:
    return State(CPU, count, *map(CPU.upload, values))
