"""What one node's backward does to the samples: from what arrived at it to what leaves it.

While each entry of a gradient belongs to one sample, only its owners travel with it. At an input
that the samples share, a rule turns it into per-sample gradients, and from there those travel.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeGuard

import numpy as np
import torch
from torch import Tensor

from gradvar.torch._capture import (
    direct,
    factors,
    functions,
    loop,
    moves,
    probe,
    recurrent,
    rules,
    sequences,
)
from gradvar.torch._capture.graph import Vertex, takes_data
from gradvar.torch._capture.nodes import Edge, Gradients, Run, Unsupported
from gradvar.torch._capture.owners import NOBODY, Owners, joined
from gradvar.torch._capture.parts import Built, Outer, Part, Shared, concatenated, wide_type

# A reason stands for a gradient that has no per-sample form.
Outcome = Owners | Shared | str

BATCH_NORM = (
    "BatchNorm in training mode mixes the samples; use eval mode or GroupNorm, or select the "
    "parameters after the last one"
)
FEATURES = (
    "the output axis that was taken for the samples holds a layer's features; have the model "
    "return its samples on batch_axis, or say how many there are with samples="
)
VALUE_FREE = ("Add", "Sub", "Expand", "Repeat", "Embedding")  # a probe would only say "mixed"
HEAVY = ("Convolution", *moves.PRODUCTS)
_MOST_WAITING = 6
_MANY_VALUES = 2**26  # in one tensor's formed gradients. From here on the user is told


class Delivery(NamedTuple):
    """One consumer's share of the gradient of a node's output."""

    output: int
    gradient: Tensor
    outcome: Outcome


def deliver(inbox: list[Delivery], delivery: Delivery) -> None:
    """An unrolled loop, or a layer of experts, sends many full-sized gradients to one tensor.
    They are added up as they come, in autograd's own order, so that only a few are alive."""
    inbox.append(delivery)
    last = inbox[-_MOST_WAITING:]
    if len(last) < _MOST_WAITING or any(each.output != delivery.output for each in last):
        return
    shares = [each.outcome for each in last if isinstance(each.outcome, Shared)]
    outcome: Outcome | None = Shared()
    if len(shares) < len(last):
        outcome = joined(
            each.outcome if isinstance(each.outcome, Owners) else None for each in last
        )
    if outcome is None or any(each.gradient.is_sparse for each in last):
        return
    for share in shares:
        assert isinstance(outcome, Shared)
        outcome.add(share)
    total = last[0].gradient.detach().clone()
    for each in last[1:]:
        total += each.gradient.detach()
    inbox[-_MOST_WAITING:] = [Delivery(delivery.output, total, outcome)]


def differs(arrived: Tensor, parts: Sequence[Tensor]) -> list[Tensor]:
    """Nothing if `arrived` is plainly the sum of the parts; else a flag, left on the device."""
    if len(parts) == 1 and parts[0] is arrived:
        return []
    arrived = arrived.to_dense()
    if not parts:
        return [arrived.count_nonzero() > 0]
    # Autograd adds in this order too, so they mostly agree to the bit, which a CPU can see at once.
    is_plain = arrived.is_cpu and not any(part.is_sparse for part in parts)
    if is_plain and arrived.equal(functools.reduce(torch.add, parts)):
        return []
    gap = arrived.to(wide_type(arrived), copy=True)
    for part in parts:
        gap -= part
    coarsest = max(torch.finfo(t.dtype).eps for t in (arrived, *parts))
    size = sum(torch.linalg.vector_norm(part.to_dense(), dtype=gap.dtype) for part in parts)
    return [torch.linalg.vector_norm(gap) > max(8, len(parts)) * coarsest * size]


def sole_share(arrived: Tensor | None, deliveries: Sequence[Delivery]) -> Shared | None:
    """If one consumer has sent all that has arrived."""
    if len(deliveries) == 1 and deliveries[0].gradient is arrived:
        outcome = deliveries[0].outcome
        return outcome if isinstance(outcome, Shared) else None
    return None


def gathered(arrived: Tensor, deliveries: Sequence[Delivery], samples: int) -> Shared:
    """The per-sample gradients of a shared tensor, checked against its real gradient."""
    if (only := sole_share(arrived, deliveries)) and not only.parts:
        return only
    total = Shared(flags=differs(arrived, [delivery.gradient for delivery in deliveries]))
    for _, gradient, outcome in deliveries:
        if isinstance(outcome, str):
            raise Unsupported(outcome)
        total.add(
            factors.whole(outcome, samples, gradient) if isinstance(outcome, Owners) else outcome
        )
    return total


def outcomes(
    run: Run, vertex: Vertex, deliveries: Sequence[Delivery], samples: int, wanted: Iterable[int]
) -> dict[int, Outcome]:
    """For each wanted slot that got a gradient."""
    leaving = run.leaving
    slots = [
        slot for slot in wanted if (gradient := leaving[slot]) is not None and gradient.numel()
    ]
    by_output: dict[int, list[Delivery]] = defaultdict(list)
    for delivery in deliveries:
        if isinstance(delivery.outcome, str):
            return dict.fromkeys(slots, delivery.outcome)
        by_output[delivery.output].append(delivery)
    if not slots:
        return {}
    arriving = {o: g for o, g in enumerate(run.arriving) if g is not None and _has_values(g)}
    owners = {}
    for output, gradient in arriving.items():
        found = None if vertex.is_weight else owners_of(vertex, output, by_output[output], gradient)
        if found is None:
            shared = {o: gathered(g, by_output[o], samples) for o, g in arriving.items()}
            return {**_from_shared(run, vertex, shared, slots)}
        owners[output] = found
    return _from_owned(run, vertex, owners, samples, slots)


def arrivals(
    vertex: Vertex, arriving: Gradients, deliveries: Sequence[Delivery], samples: int
) -> dict[int, Outcome]:
    """For each of a node's outputs by itself. One without a gradient still has its claim."""
    found: dict[int, Outcome] = {**vertex.claims}
    for output, gradient in enumerate(arriving):
        own = [delivery for delivery in deliveries if delivery.output == output]
        if gradient is not None and own:
            found[output] = owners_of(vertex, output, own, gradient) or gathered(
                gradient, own, samples
            )
    return found


def _has_values(gradient: Tensor) -> bool:
    return gradient.numel() > 0 and not gradient._is_zerotensor()


def owners_of(
    vertex: Vertex, output: int, deliveries: list[Delivery], gradient: Tensor
) -> Owners | None:
    """Gradient that no consumer has announced, as from a loss on a hidden layer, goes by these."""
    if not deliveries:
        return vertex.claims.get(output) or _all_to(NOBODY, gradient)
    each = [d.outcome for d in deliveries if isinstance(d.outcome, Owners)]
    if len(each) < len(deliveries):
        return None
    found = each[0] if len(each) == 1 else joined(each)
    if found is None:  # a move may name an owner for a zero
        zeros = ((d.gradient.to_dense() == 0).cpu().numpy() for d in deliveries)
        found = joined(Owners(np.where(z, NOBODY, o.ids)) for z, o in zip(zeros, each, strict=True))
    if found is not None and output in vertex.claims:
        return found.joined(vertex.claims[output]) or found
    return found


def _all_to(owner: int, gradient: Tensor | None) -> Owners:
    assert gradient is not None
    return Owners.along(owner, 0, gradient.ndim)


def _moved(run: Run, move: moves.Move, owners: dict[int, Owners], slot: int) -> Owners | None:
    leaving = run.leaving[slot]
    if run.operation == "AsStrided" and leaving is not None and not leaving.is_contiguous():
        return None
    return joined([move(run.edge(output, slot), each) for output, each in owners.items()])


def _from_owned(
    run: Run, vertex: Vertex, owners: dict[int, Owners], samples: int, slots: list[int]
) -> dict[int, Outcome]:
    name, move = run.operation, moves.move_for(run.operation)
    soles = {each.sole for each in owners.values()}
    if soles <= {NOBODY}:
        return {slot: _all_to(NOBODY, run.leaving[slot]) for slot in slots}
    if _is_training_batch_norm(run):
        if run.is_custom:
            raise Unsupported(BATCH_NORM)
        refuse_batch_statistics(owners)

    found: dict[int, Outcome] = {}
    shared, doubtful = [], []
    sole = soles.pop() if len(soles) == 1 else None
    for slot in slots:
        source = vertex.sources[slot]
        assert source is not None
        if source[0].is_weight:
            shared.append(slot)
        elif move and (moved := _moved(run, move, owners, slot)):
            found[slot] = moved
        elif sole is not None:
            found[slot] = _all_to(sole, run.leaving[slot])
        elif name not in VALUE_FREE and takes_data(run.node.next_functions[slot][0], source[0]):
            doubtful.append(slot)
        else:
            shared.append(slot)
    if doubtful:
        for slot, probed in probe.find_owners(run, owners, samples, doubtful, not move).items():
            if probed:
                found[slot] = probed
            else:
                shared.append(slot)

    if shared and name in sequences.OPERATIONS:
        found |= recurrent.factors_of(run, owners, samples, shared)
    without_rule = []
    for slot in (slot for slot in shared if slot not in found):
        if (outcome := _by_rule(run, vertex, owners, samples, slot)) is not None:
            found[slot] = outcome
        elif sole is not None:
            found[slot] = _all_to(sole, run.leaving[slot])
        else:
            without_rule.append(slot)
    if without_rule:
        for slot, stacked in loop.by_owner(run, owners, samples, without_rule).items():
            # A backward that is not linear defeats the marks, and may still keep samples apart.
            apart = loop.owners_of(stacked.stack()) if slot in doubtful and run.is_custom else None
            found[slot] = apart or stacked
    return found


def _is_training_batch_norm(run: Run) -> bool:
    """SyncBatchNorm is a custom function, which exists only in training mode."""
    return "BatchNorm" in run.operation and (run.is_custom or moves.uses_batch_statistics(run.node))


def refuse_batch_statistics(owners: dict[int, Owners]) -> None:
    """Instance normalisation has the same node, but each of its channels keeps to one sample."""
    if any(each.collapsed(set(each.axes) - {1}) is None for each in owners.values()):
        raise Unsupported(BATCH_NORM)


def mistakes_features(owners: Owners) -> bool:
    """For the output of a dense layer."""
    return 1 in owners.axes and owners.collapsed([1]) is None


def directly(
    vertex: Vertex, edge: Edge, gradient: Tensor, owners: Owners, samples: int
) -> Built | None:
    source = vertex.sources[edge.slot]
    if source is None or (weight := source[0].weight) is None:
        return None
    return direct.gradients_of(vertex.operation, edge, gradient, owners, samples, weight)


def _by_rule(
    run: Run, vertex: Vertex, owners: dict[int, Owners], samples: int, slot: int
) -> Outcome | None:
    gradient, source = run.arriving[0], vertex.sources[slot]
    if list(owners) != [0] or gradient is None or source is None:
        return None
    edge = run.edge(0, slot)
    if built := directly(vertex, edge, gradient, owners[0], samples):
        return Shared(direct=[built])
    is_layer = run.operation in ("Mm", "Addmm") and source[0].is_weight and moves.operand(edge) == 1
    if is_layer and mistakes_features(owners[0]):
        return FEATURES
    use = rules.Use(edge, gradient.detach().to_dense(), owners[0], samples)
    return rules.factors_of(run.operation, use)


def _from_shared(
    run: Run, vertex: Vertex, shared: dict[int, Shared], slots: list[int]
) -> dict[int, Shared]:
    inherited = Shared()
    for each in shared.values():
        inherited.add(Shared([], each.flags, each.looped, each.direct))
    if _is_training_batch_norm(run):
        raise Unsupported(BATCH_NORM)
    shared = {output: each for output, each in shared.items() if each.parts}
    before = [part for each in shared.values() for part in each.parts]
    found = {slot: Shared() for slot in slots}
    by_node = [slot for slot in slots if not push(run, shared, slot, found[slot])]
    if by_node:
        found |= loop.by_stack(
            run, {output: each.stack() for output, each in shared.items()}, by_node
        )
    for slot, result in found.items():
        result.add(inherited)
        if forms_too_much(before, result.parts) or (
            not vertex.is_weight and _repeats_the_model(run, vertex, slot, result)
        ):
            result.looped = result.looped or run.operation
    return found


def push(run: Run, shared: dict[int, Shared], slot: int, result: Shared) -> bool:
    for output, each in shared.items():
        edge = run.edge(output, slot)
        if any(g is not None and g.is_complex() for g in (run.arriving[output], run.leaving[slot])):
            return False
        parts = each.parts if len(each.parts) == 1 else concatenated(each.parts)
        for part in parts:
            if (pushed := functions.pushed(run.operation, edge, part)) is None:
                return False
            result.parts.append(pushed)
    return True


def is_formed(part: Part) -> TypeGuard[Outer]:
    return isinstance(part, Outer) and part.right is None


def forms_too_much(before: list[Part], after: list[Part]) -> bool:
    is_large = any(is_formed(part) and part.left.numel() > _MANY_VALUES for part in after)
    return is_large and not all(map(is_formed, before))


def _repeats_the_model(run: Run, vertex: Vertex, slot: int, result: Shared) -> bool:
    """Whether an operation on activations ran for each sample, as it must where samples mix."""
    formed = any(map(is_formed, result.parts))
    grew = _size([run.leaving[slot]]) > _size(run.arriving) and run.operation not in moves.WINDOWS
    is_costly = run.operation in HEAVY or (
        grew and run.operation not in ("Embedding", *moves.INDEXING)
    )
    return formed and is_costly and takes_data(run.node, vertex)


def _size(gradients: Iterable[Tensor | None]) -> int:
    return sum(gradient.numel() for gradient in gradients if gradient is not None)
