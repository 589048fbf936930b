"""What one node's backward does to the samples.

While each entry of a gradient belongs to one sample, only its sample index travels with it. At an
input that the samples share, a rule turns it into per-sample gradients, which then travel on.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeGuard

import numpy as np
import torch
from torch import Tensor

from gradvar.torch._capture import factors, heads, layers, loop, ops, probe
from gradvar.torch._capture.graph import Graph
from gradvar.torch._capture.node import NodeRun, NoPerSampleGradient, NotYet, as_refusal
from gradvar.torch._capture.parts import Factors, Part, PerSample, concatenated, wide_norm
from gradvar.torch._capture.sample_index import NO_SAMPLE, Mixed, SampleIndex, joined
from gradvar.torch._capture.walk import Mark, State

Outcome = SampleIndex | PerSample | NoPerSampleGradient

BATCH_NORM = NoPerSampleGradient(
    "BatchNorm in training mode mixes the samples; use eval mode or GroupNorm, or select the "
    "parameters after the last one",
    batches_serve=True,
)
_FEATURES = (
    "the axis that was taken for the samples holds a layer's features; say which axis counts them "
    "with batch_axis=, or what they are with samples="
)
_MANY_VALUES = 2**26  # in one tensor's formed gradients. From here on the user is told


def propagate(graph: Graph, vertex: int, output: int, slot: int, index: State) -> State:
    """All that can be said of an input's gradient without looking at it."""
    wiring, edge = graph.wiring, graph.node(vertex).edge(output, slot)
    operation, above = wiring.operations[vertex], wiring.target((vertex, slot))[0]
    if operation in (ops.COMPILED, ops.REENTRANT):
        return Mark.LATE
    if isinstance(index, NoPerSampleGradient):
        return index
    is_pooled = operation.pools_batch and operation.pools_batch(edge.node)
    if isinstance(index, Mark) or wiring.is_weight[vertex]:
        return BATCH_NORM if is_pooled else Mark.SHARED
    if index.sole == NO_SAMPLE or 0 in edge.output_shape or 0 in edge.input_shape:
        is_loss = edge.node.is_custom and not edge.output_shape and wiring.is_weight[above]
        return Mark.LATE if is_loss else SampleIndex.all_to(NO_SAMPLE, len(edge.input_shape))
    # Instance normalisation has the same node, but each of its channels keeps to one sample.
    if is_pooled and (edge.node.is_custom or index.differs_along(set(index.axes) - {1})):
        return BATCH_NORM
    if wiring.is_weight[above]:
        features = operation.features if operation.is_linear else None  # of a dense layer
        if features and index.differs_along(features(edge)):
            return NoPerSampleGradient(_FEATURES)
        return Mark.SHARED
    try:
        if moved := operation.move and operation.move(edge, index):
            return moved
    except NotYet:
        return Mark.LATE
    except Mixed:
        if operation.is_exact:
            return Mark.SHARED
    if index.sole is not None:
        return SampleIndex.all_to(index.sole, len(edge.input_shape))
    return Mark.LATE if wiring.takes_data[above] else Mark.SHARED


class Delivery(NamedTuple):
    """One consumer's share of the gradient of a node's output.

    Per-sample gradients come with the real one only from a sole consumer.
    """

    output: int
    gradient: Tensor | None
    outcome: Outcome


def changes(sent: Tensor | None, arrived: Tensor) -> list[Tensor]:
    """A flag, left on the device, unless one is plainly a view or a cast of the other."""
    if sent is None or sent is arrived or sent.dtype != arrived.dtype:
        return []
    if not (sent.is_sparse or arrived.is_sparse) and sent.data_ptr() == arrived.data_ptr():
        return []
    arrived, sent = arrived.to_dense(), sent.to_dense().reshape(arrived.shape)
    return [wide_norm(arrived - sent) > 8 * torch.finfo(sent.dtype).eps * wide_norm(sent)]


def gathered(arrived: Tensor | None, deliveries: Sequence[Delivery], samples: int) -> PerSample:
    """The per-sample gradients of a shared tensor. They are flagged if a hook, or a pass that
    gradvar has not seen, has made its real gradient something else."""
    total = PerSample()
    for _, gradient, outcome in deliveries:
        if isinstance(outcome, NoPerSampleGradient):
            raise as_refusal(outcome)
        if isinstance(outcome, SampleIndex):
            assert gradient is not None
            outcome = factors.whole(outcome, samples, gradient)
        total.add(outcome)
    if arrived is not None and not deliveries:
        total.flags.append(arrived.to_dense().count_nonzero() > 0)
    elif arrived is not None and len(deliveries) == 1:
        total.flags += changes(deliveries[0].gradient, arrived)
    return total


def index_without_zeros(deliveries: Sequence[Delivery]) -> SampleIndex | None:
    """For indices that disagree."""
    indices = []
    for _, gradient, index in deliveries:
        if gradient is None or not isinstance(index, SampleIndex):
            return None
        is_zero = (gradient.to_dense() == 0).cpu().numpy()
        indices.append(SampleIndex(np.where(is_zero, NO_SAMPLE, index.ids)))
    return _one_index(indices) if indices else None


def from_indices(
    graph: Graph,
    vertex: int,
    run: NodeRun,
    indices: dict[int, SampleIndex],
    samples: int,
    slots: Iterable[int],
    is_shared: bool,
) -> dict[int, Outcome]:
    """For a node whose outputs' gradients have sample indices. `is_shared` if the slots are."""
    found: dict[int, Outcome] = {}
    shared, doubtful = list(slots) if is_shared else [], []
    for slot in () if is_shared else slots:
        states = [propagate(graph, vertex, output, slot, each) for output, each in indices.items()]
        if refusals := [each for each in states if isinstance(each, NoPerSampleGradient)]:
            found[slot] = refusals[0]
        elif Mark.SHARED in states:
            shared.append(slot)
        elif moved := _one_index(states):
            found[slot] = moved
        elif any(each.axes for each in indices.values()):
            doubtful.append(slot)
        else:
            shared.append(slot)
    operation = graph.wiring.operations[vertex]
    if doubtful:
        is_head = heads.slots_of(graph, vertex) is not None
        probed = probe.sample_indices(
            run, indices, samples, doubtful, learn=not operation.move, is_head=is_head
        )
        found |= {slot: index for slot, index in probed.items() if index}
        shared += [slot for slot in doubtful if slot not in found]

    if shared and operation.all_factors:
        found |= operation.all_factors(run, indices, samples, shared)
    soles, without_rule = {each.sole for each in indices.values()}, []
    sole = soles.pop() if len(soles) == 1 else None
    for slot in (slot for slot in shared if slot not in found):
        if (outcome := _by_rule(operation, run, indices, samples, slot)) is not None:
            found[slot] = outcome
        elif sole is not None and (real := run.result(slot)) is not None:
            found[slot] = factors.whole(SampleIndex.all_to(sole, real.ndim), samples, real)
        else:
            without_rule.append(slot)
    for slot, stacked in loop.by_sample(run, indices, samples, without_rule).items():
        # A backward that is not linear defeats the probe, and may still keep samples apart.
        apart = loop.index_of(stacked.stack()) if slot in doubtful and run.node.is_custom else None
        found[slot] = apart or stacked
    return found


def _one_index(states: Sequence[State]) -> SampleIndex | None:
    indices = [each for each in states if isinstance(each, SampleIndex)]
    try:
        return joined(indices) if len(indices) == len(states) else None
    except Mixed:
        return None


def _by_rule(
    operation: ops.Operation,
    run: NodeRun,
    indices: Mapping[int, SampleIndex],
    samples: int,
    slot: int,
) -> PerSample | None:
    gradient, edge = run.grad_outputs[0], run.node.edge(0, slot)
    if (
        list(indices) != [0]
        or gradient is None
        or gradient.is_complex()
        or _spreads(operation, run, slot)
    ):
        return None
    if indices[0].sole == NO_SAMPLE:
        return None
    use = factors.Use(edge, gradient.detach().to_dense(), indices[0], samples)
    if layer := operation.layer and operation.layer(edge):
        result = layers.factors_of(layer, use)
    else:
        result = operation.factors(use) if operation.factors else None
    if result is not None:
        result.parts = [part.reshaped(edge.input_shape) for part in result.parts]
    return result


def _spreads(operation: ops.Operation, run: NodeRun, slot: int) -> bool:
    """In a compiled graph a gradient may be broadcast, which no eager rule expects."""
    _, _, _, output, given = run.node.edge(0, slot)
    return operation.is_pointwise and (
        len(given) > len(output) or math.prod(given) > math.prod(output)
    )


def from_shared(
    graph: Graph, vertex: int, run: NodeRun, shared: Mapping[int, PerSample], slots: Sequence[int]
) -> dict[int, Outcome]:
    """For a node that is part of a function which all samples share."""
    operation, inherited = graph.wiring.operations[vertex], PerSample()
    if operation.pools_batch and operation.pools_batch(run.node):
        raise as_refusal(BATCH_NORM)
    for each in shared.values():
        inherited.add(PerSample([], each.flags, each.looped))
    shared = {output: each for output, each in shared.items() if each.parts}
    before = [part for each in shared.values() for part in each.parts]
    found = {slot: PerSample() for slot in slots}
    stacks = (
        operation.push_all(run.node, shared[0]) if operation.push_all and [*shared] == [0] else {}
    )
    if stacks:
        found = {slot: PerSample([Factors.of_stack(stacks[slot])]) for slot in slots}
    elif by_node := [
        slot for slot in slots if not _push(operation, run, shared, slot, found[slot])
    ]:
        found |= loop.by_stack(
            run, {output: each.stack() for output, each in shared.items()}, by_node
        )
    for slot, result in found.items():
        result.add(inherited)
        formed = [part.left.numel() for part in result.parts if _is_formed(part)]
        is_large = max(formed, default=0) > _MANY_VALUES and not all(map(_is_formed, before))
        if is_large or (formed and _is_costly(operation, run, slot) and graph.mixes_at(vertex)):
            result.looped = result.looped or run.node.name
    return {**found}


def _push(
    operation: ops.Operation,
    run: NodeRun,
    shared: Mapping[int, PerSample],
    slot: int,
    to: PerSample,
) -> bool:
    for output, each in shared.items():
        gradients = run.grad_outputs[output], run.grad_inputs[slot]
        if not operation.push or any(g is not None and g.is_complex() for g in gradients):
            return False
        parts = each.parts if len(each.parts) == 1 else concatenated(each.parts)
        to.joined += each.joined + len(each.parts) - len(parts)
        for part in parts:
            pushed = (
                None
                if _spreads(operation, run, slot)
                else operation.push(run.node.edge(output, slot), part)
            )
            if pushed is None:
                return False
            to.parts.append(pushed)
    return True


def _is_formed(part: Part) -> TypeGuard[Factors]:
    return isinstance(part, Factors) and part.right is None


def _is_costly(operation: ops.Operation, run: NodeRun, slot: int) -> bool:
    """Whether to run it for each sample is like running a layer for each."""
    grows = math.prod(run.node.edge(0, slot).input_shape) > sum(map(math.prod, run.node.shapes))
    return operation.is_heavy or (grows and not operation.rearranges and not operation.reads_data)
