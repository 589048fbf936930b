"""The last resort: running one node once for each sample."""

from collections.abc import Callable, Iterable, Mapping

import numpy as np
import torch
from torch import Tensor

from gradvar.torch._capture.nodes import Run
from gradvar.torch._capture.owners import NOBODY, Owners
from gradvar.torch._capture.parts import (
    Outer,
    Shared,
    is_significant,
    new_zeros,
    on_device,
    wide_type,
)

_NONLINEAR = 3e-2  # of the gradients' size: past this, a gap is not the rounding of bfloat16


def _looped(
    run: Run,
    slots: list[int],
    samples: int,
    present: Iterable[int],
    shares: Callable[[int], Mapping[int, Tensor]],
) -> dict[int, Shared]:
    reals = [gradient for slot in slots if (gradient := run.leaving[slot]) is not None]
    stacks = [new_zeros(real, (samples, *real.shape)) for real in reals]
    with run.protected():
        for sample in present:
            own = shares(sample)
            results = run.again([own.get(output) for output in range(len(run.arriving))], slots)
            for stack, result in zip(stacks, results, strict=True):
                stack[sample] = result
    found = {}
    for slot, stack, real in zip(slots, stacks, reals, strict=True):
        found[slot] = Shared([Outer.of_stack(stack)])
        if run.is_custom:  # whose backward need not be linear
            found[slot].flags.append(falls_short(stack.sum(0), _norm(stack), real.to_dense()))
    return found


def falls_short(total: Tensor, size: Tensor, real: Tensor) -> Tensor:
    """A flag, for per-sample gradients with this sum and this norm."""
    return _norm(total - real) > _NONLINEAR * (size + _norm(real))


def _norm(tensor: Tensor) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(tensor, dtype=wide_type(tensor))
    return norm


def by_owner(
    run: Run, owners: Mapping[int, Owners], samples: int, slots: list[int]
) -> dict[int, Shared]:
    """From gradients whose entries have owners."""
    gradients = {o: g.to_dense() for o in owners if (g := run.arriving[o]) is not None}
    ids = {output: on_device(owners[output].ids, g) for output, g in gradients.items()}

    def shares(sample: int) -> dict[int, Tensor]:
        return {output: g.where(ids[output] == sample, 0) for output, g in gradients.items()}

    present = {int(sample) for each in owners.values() for sample in np.unique(each.ids)}
    found = _looped(run, slots, samples, sorted(present - {NOBODY}), shares)
    strays = shares(NOBODY) if NOBODY in present else {}
    for shared in found.values():
        shared.flags += [is_significant(stray, gradients[o]) for o, stray in strays.items()]
        shared.looped = run.operation
    return found


def by_stack(run: Run, stacks: Mapping[int, Tensor], slots: list[int]) -> dict[int, Shared]:
    """From each output's per-sample gradients, (N, ...)."""
    samples = len(next(iter(stacks.values())))

    def shares(sample: int) -> dict[int, Tensor]:
        return {o: stack[sample].to(run.arriving[o], copy=True) for o, stack in stacks.items()}

    return _looped(run, slots, samples, range(samples), shares)


def owners_of(stack: Tensor) -> Owners | None:
    """If no entry of these per-sample gradients is other than zero for two samples."""
    present = stack != 0
    if bool((present.sum(0) > 1).any()):
        return None
    return Owners(torch.where(present.any(0), present.byte().argmax(0), NOBODY).cpu().numpy())
