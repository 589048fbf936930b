"""A fused RNN, GRU or LSTM. oneDNN's node is one direction of one LSTM layer; cuDNN's is all of it.

Its backward keeps the gradients of the gates to itself. So the layers run once more, step by step,
and every weight is then a dense layer's, over the rows of all steps.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from gradvar.torch._capture import factors
from gradvar.torch._capture.node import Edge, Node, NodeRun
from gradvar.torch._capture.ops import moves
from gradvar.torch._capture.ops.registry import register
from gradvar.torch._capture.parts import PerSample, wide_type
from gradvar.torch._capture.sample_index import Mixed, SampleIndex, Shape, joined, packed_rows

_ONE_LAYER = "MkldnnRnnLayer"
_RELU, _TANH, _LSTM, _GRU = range(4)  # the modes of both libraries
_GATES = {_RELU: 1, _TANH: 1, _LSTM: 4, _GRU: 3}


def _batch_axis(node: Node, output: int = 0) -> int:
    """Of the steps' outputs, if they are not packed, or of a last state."""
    if output:
        return len(node.shapes[output]) - 2
    return 0 if node.name != _ONE_LAYER and node.setting("batch_first") else 1


def _of_sequences(node: Node, output: int, index: SampleIndex) -> SampleIndex:
    shape = node.shapes[output]
    if output == 0 and (sizes := node.setting("batch_sizes")):
        return index.mapped((0,), shape[:1]).scattered(packed_rows(sizes), sizes[:1])
    return index.mapped((_batch_axis(node, output),), (shape[_batch_axis(node, output)],))


def _of_rows(sequences: SampleIndex, sizes: Shape, rank: int) -> SampleIndex:
    """For packed rows on the first of `rank` axes."""
    return SampleIndex.along(np.broadcast_to(sequences.ids, sizes[:1])[packed_rows(sizes)], 0, rank)


def _move(edge: Edge, index: SampleIndex) -> SampleIndex | None:
    """The first slot is the input, the last two are the first states, and the rest are weights."""
    node, rank = edge.node, len(edge.input_shape)
    if 0 < edge.slot < len(node.input_shapes) - 2:
        return None
    sequences = _of_sequences(node, edge.output, index)
    if edge.slot == 0 and (sizes := node.setting("batch_sizes")):
        return _of_rows(sequences, sizes, rank)
    return SampleIndex.along(sequences.ids, rank - 2 if edge.slot else _batch_axis(node), rank)


def _features(edge: Edge) -> set[int]:
    is_packed = edge.output == 0 and edge.node.setting("batch_sizes")
    return {*range(len(edge.output_shape))} - {0 if is_packed else _batch_axis(*edge[:2])}


def _packed(edge: Edge, index: SampleIndex) -> SampleIndex:
    batch_first, sizes = edge.node.setting("batch_first"), edge.node.saved("result1").numpy()
    steps, sequences = (np.arange(edge.input_shape[not batch_first]) < sizes[:, None]).nonzero()
    places = (sequences, steps) if batch_first else (steps, sequences)
    return moves.read(edge, index, moves.along(edge, [0, 1], 1), lambda x: x[places])


class _Network(NamedTuple):
    """What a node has saved. The weights are in the order of its slots, from slot 1 on."""

    inputs: Tensor  # (rows, features), one step after another
    sizes: Shape  # each step's number of rows
    states: list[Tensor]  # the first h, and c for an LSTM: (layers x directions, sequences, width)
    weights: list[Tensor]
    mode: int
    reversals: tuple[bool, ...]  # one for each direction


class _Dense(NamedTuple):
    """The uses of one weight, and of its bias. Each list has rows in the order of the steps."""

    weight: int
    bias: int | None
    inputs: list[Tensor]
    outputs: list[Tensor]  # none if their gradient is that of the use before


def _as_rows(node: Node, steps: Tensor) -> Tensor:
    if steps.ndim == 2:
        return steps
    return steps.movedim(_batch_axis(node), 1).flatten(0, 1)


def _in_shape(node: Node, weights: Sequence[Tensor], directions: int) -> list[Tensor]:
    """Under autocast, cuDNN's node has copies of the weights, each as one column."""
    width = node.setting("hidden_size")
    rows, count = width * _GATES[node.setting("mode")], len(weights) // directions
    biases, projection = [(rows,)] * 2 * (count >= 4), [(-1, width)] * (count % 2)
    shapes = [(rows, -1), (rows, -1), *biases, *projection] * directions
    return [weight.reshape(shape) for weight, shape in zip(weights, shapes, strict=True)]


def _network(run: NodeRun) -> _Network | None:
    node, saved = run.node, run.node.saved
    reversals: tuple[bool, ...]
    if node.name == _ONE_LAYER:
        weights = [saved(f"weight{i}") for i in range(4 if node.setting("has_biases") else 2)]
        states, reversals = [saved("hx_"), saved("cx_")], (node.setting("reverse"),)
    elif node.setting("dropout") and node.setting("train") and node.setting("num_layers") > 1:
        return None  # its masks are cuDNN's secret
    else:
        states = [saved("hx"), saved("cx")][: 1 + (node.setting("mode") == _LSTM)]
        reversals = (False, True)[: 1 + node.setting("bidirectional")]
        weights = _in_shape(node, saved("weight"), len(states[0]))
    inputs, count = _as_rows(node, saved("input")), states[0].shape[-2]

    def own(tensor: Tensor) -> Tensor:
        return tensor.detach().to(wide_type(tensor))

    return _Network(
        own(inputs).requires_grad_(),
        node.setting("batch_sizes") or (count,) * (len(inputs) // count),
        [own(state).reshape(-1, *state.shape[-2:]).requires_grad_() for state in states],
        [own(weight) for weight in weights],
        node.setting("mode"),
        reversals,
    )


def _cell(mode: int, from_input: Tensor, from_state: Tensor, state: list[Tensor]) -> list[Tensor]:
    if mode == _GRU:
        gated, width = from_input + from_state, state[0].shape[1]
        reset, update = gated[:, : 2 * width].sigmoid().chunk(2, 1)
        new = torch.addcmul(from_input[:, 2 * width :], reset, from_state[:, 2 * width :]).tanh()
        return [new.lerp(state[0], update)]
    gates = from_input + from_state
    if mode != _LSTM:
        return [gates.tanh() if mode == _TANH else gates.relu()]
    enter, forget, candidate, leave = gates.chunk(4, 1)
    memory = torch.addcmul(forget.sigmoid() * state[1], enter.sigmoid(), candidate.tanh())
    return [leave.sigmoid() * memory.tanh(), memory]


def _direction(
    net: _Network, index: int, inputs: Tensor, uses: list[_Dense]
) -> tuple[Tensor, list[Tensor]]:
    """One direction of one layer: its rows of outputs, and its last state."""
    count = len(net.weights) // len(net.states[0])
    first, has_bias, has_projection = index * count, count >= 4, count % 2 == 1

    def use(weight: int, bias: int | None) -> _Dense:
        uses.append(_Dense(first + weight, first + bias if bias and has_bias else None, [], []))
        return uses[-1]

    def apply(dense: _Dense, rows: Tensor) -> Tensor:
        bias = None if dense.bias is None else net.weights[dense.bias]
        dense.inputs.append(rows)
        outputs = functional.linear(rows, net.weights[dense.weight], bias)
        if net.mode == _GRU or dense.weight != first + 1:  # the others just add their two products
            dense.outputs.append(outputs)
        return outputs

    steps = apply(use(0, 2), inputs).split(list(net.sizes))  # type: ignore[no-untyped-call]
    recurrent, projection = use(1, 3), use(count - 1, None) if has_projection else None
    is_reversed = net.reversals[index % len(net.reversals)]
    state, outputs = [each[index] for each in net.states], []
    for step in reversed(steps) if is_reversed else steps:
        is_whole = len(step) == len(state[0])  # or else the other sequences wait
        active = state if is_whole else [each[: len(step)] for each in state]
        new = _cell(net.mode, step, apply(recurrent, active[0]), active)
        new[0] = apply(projection, new[0]) if projection else new[0]
        outputs.append(new[0])
        pairs = zip(new, state, strict=True)
        state = new if is_whole else [torch.cat([own, old[len(own) :]]) for own, old in pairs]
    if is_reversed:
        for rows in (outputs, *recurrent[2:], *(projection[2:] if projection else ())):
            rows.reverse()
    return torch.cat(outputs), state


def _run_again(net: _Network) -> tuple[list[Tensor], list[_Dense]]:
    """The node's outputs, with the first as rows."""
    rows, states, directions = net.inputs, [], len(net.reversals)
    uses: list[_Dense] = []
    for layer in range(0, len(net.states[0]), directions):
        results = [_direction(net, layer + each, rows, uses) for each in range(directions)]
        rows = torch.cat([outputs for outputs, _ in results], 1)
        states += [state for _, state in results]
    return [rows, *map(torch.stack, zip(*states, strict=True))], uses


def _joined(steps: list[Tensor]) -> Tensor:
    return steps[0].detach() if len(steps) == 1 else torch.cat(steps)


def _agrees(rows: Tensor, real: Tensor) -> bool:
    """A chaotic network, run again, can end up elsewhere. cuDNN may have rounded to TF32."""
    tolerance = 1e-4 if real.is_cpu and real.element_size() >= 4 else 3e-2
    return not bool((rows - real).square().sum() > tolerance**2 * rows.square().sum())


def _factors(
    run: NodeRun, indices: Mapping[int, SampleIndex], samples: int, slots: Sequence[int]
) -> dict[int, PerSample]:
    """For those of the slots that are weights, or for none."""
    node, given_to = run.node, {o: g for o in indices if (g := run.grad_outputs[o]) is not None}
    try:
        of_sequences = joined(_of_sequences(node, o, indices[o]) for o in given_to)
    except Mixed:
        return {}
    with (
        torch.enable_grad(),
        torch.autocast(next(iter(given_to.values())).device.type, enabled=False),
    ):
        if (net := _network(run)) is None:
            return {}
        outputs, uses = _run_again(net)
    if not _agrees(outputs[0], _as_rows(node, node.saved("result0"))):
        return {}
    given = [(g if o else _as_rows(node, g)).reshape_as(outputs[o]) for o, g in given_to.items()]
    gradients = iter(
        torch.autograd.grad(
            [outputs[output] for output in given_to],
            [output for dense in uses for output in dense.outputs],
            given,
            materialize_grads=True,
        )
    )

    of_rows, found = _of_rows(of_sequences, net.sizes, 3), {}
    for dense in uses:
        if dense.outputs:
            delta = _joined([next(gradients) for _ in dense.outputs]).unsqueeze(2)
        inputs = _joined(dense.inputs).unsqueeze(1)
        for index, other, kept in ((dense.weight, inputs, (1, 2)), (dense.bias, None, (1,))):
            if index is not None and (slot := index + 1) in slots:
                found[slot] = result = factors.summed(of_rows, samples, delta, other, kept)
                shape = node.edge(0, slot).input_shape
                result.parts = [part.reshaped(shape) for part in result.parts]
    return found


register(_ONE_LAYER, "CudnnRnn", move=_move, features=_features, all_factors=_factors)
register("PackPaddedSequence", move=_packed)
