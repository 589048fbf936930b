"""The last resort: running one node once for each sample."""

from collections.abc import Callable, Iterable, Mapping

import numpy as np
import torch
from torch import Tensor

from gradvar.torch._capture.node import NodeRun
from gradvar.torch._capture.parts import (
    Factors,
    PerSample,
    is_significant,
    new_zeros,
    on_device,
    wide_norm,
)
from gradvar.torch._capture.sample_index import NO_SAMPLE, SampleIndex

_NONLINEAR = 3e-2  # of the gradients' size: past this, a gap is not the rounding of bfloat16


def _looped(
    run: NodeRun,
    slots: list[int],
    samples: int,
    present: Iterable[int],
    shares: Callable[[int], Mapping[int, Tensor]],
) -> dict[int, PerSample]:
    reals = [gradient for slot in slots if (gradient := run.grad_inputs[slot]) is not None]
    stacks = [new_zeros(real, (samples, *real.shape)) for real in reals]
    with run.protected():
        for sample in present:
            own = shares(sample)
            results = run.again([own.get(output) for output in range(len(run.grad_outputs))], slots)
            for stack, result in zip(stacks, results, strict=True):
                stack[sample] = result
    found = {}
    for slot, stack, real in zip(slots, stacks, reals, strict=True):
        found[slot] = PerSample([Factors.of_stack(stack)])
        if run.node.is_custom and run.has_results:  # whose backward need not be linear
            found[slot].flags.append(falls_short(stack.sum(0), wide_norm(stack), real.to_dense()))
    return found


def falls_short(total: Tensor, size: Tensor, real: Tensor) -> Tensor:
    """A flag, for per-sample gradients with this sum and this norm."""
    return wide_norm(total - real) > _NONLINEAR * (size + wide_norm(real))


def by_sample(
    run: NodeRun, indices: Mapping[int, SampleIndex], samples: int, slots: list[int]
) -> dict[int, PerSample]:
    """From gradients with sample indices."""
    if not slots:
        return {}
    gradients = {o: g.to_dense() for o in indices if (g := run.grad_outputs[o]) is not None}
    ids = {output: on_device(indices[output].ids, g) for output, g in gradients.items()}

    def shares(sample: int) -> dict[int, Tensor]:
        return {output: g.where(ids[output] == sample, 0) for output, g in gradients.items()}

    present = {int(sample) for each in indices.values() for sample in np.unique(each.ids)}
    found = _looped(run, slots, samples, sorted(present - {NO_SAMPLE}), shares)
    strays = shares(NO_SAMPLE) if NO_SAMPLE in present else {}
    for result in found.values():
        result.flags += [is_significant(stray, gradients[o]) for o, stray in strays.items()]
        result.looped = run.node.name
    return found


def by_stack(run: NodeRun, stacks: Mapping[int, Tensor], slots: list[int]) -> dict[int, PerSample]:
    """From each output's per-sample gradients, (N, ...)."""
    samples = len(next(iter(stacks.values())))

    def shares(sample: int) -> dict[int, Tensor]:
        return {o: stack[sample].to(run.grad_outputs[o], copy=True) for o, stack in stacks.items()}

    return _looped(run, slots, samples, range(samples), shares)


def index_of(stack: Tensor) -> SampleIndex | None:
    """If no entry of these per-sample gradients is other than zero for two samples."""
    present = stack != 0
    if bool((present.sum(0) > 1).any()):
        return None
    return SampleIndex(
        torch.where(present.any(0), present.byte().argmax(0), NO_SAMPLE).cpu().numpy()
    )
