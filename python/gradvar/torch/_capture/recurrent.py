"""Factors for the weights of a fused RNN, GRU or LSTM.

Its backward keeps the gradients of the gates to itself. So the layers run once more, step by step,
and every weight is then a dense layer's, over the rows of all steps.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from gradvar.torch._capture import factors, sequences
from gradvar.torch._capture.nodes import Edge, Run, output_shape
from gradvar.torch._capture.owners import Owners, Shape, joined
from gradvar.torch._capture.parts import Shared, wide_type

_RELU, _TANH, _LSTM, _GRU = range(4)  # the modes of both libraries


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


def _as_rows(node: object, steps: Tensor) -> Tensor:
    if steps.ndim == 2:
        return steps
    return steps.movedim(sequences.batch_axis(node), 1).flatten(0, 1)


def _network(run: Run) -> _Network | None:
    node, saved = run.node, Edge(run.node, 0, 0, (), ()).saved
    reversals: tuple[bool, ...]
    if run.operation == sequences.ONE_LAYER:
        weights = [saved(f"weight{i}") for i in range(4 if node._saved_has_biases else 2)]
        states, reversals = [saved("hx_"), saved("cx_")], (node._saved_reverse,)
    elif node._saved_dropout and node._saved_train and node._saved_num_layers > 1:
        return None  # its masks are cuDNN's secret
    else:
        weights = list(saved("weight"))
        states = [saved("hx"), saved("cx")][: 1 + (node._saved_mode == _LSTM)]
        reversals = (False, True)[: 1 + node._saved_bidirectional]
    inputs, count = _as_rows(node, saved("input")), states[0].shape[-2]

    def own(tensor: Tensor) -> Tensor:
        return tensor.detach().to(wide_type(tensor))

    return _Network(
        own(inputs).requires_grad_(),
        node._saved_batch_sizes or (count,) * (len(inputs) // count),
        [own(state).reshape(-1, *state.shape[-2:]).requires_grad_() for state in states],
        [own(weight) for weight in weights],
        node._saved_mode,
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


def factors_of(
    run: Run, owners: Mapping[int, Owners], samples: int, slots: Sequence[int]
) -> dict[int, Shared]:
    """For those of the slots that are weights, or for none."""
    node, arriving = run.node, {o: g for o in owners if (g := run.arriving[o]) is not None}
    of_sequences = joined(
        sequences.owners_of_sequences(node, o, g.shape, owners[o]) for o, g in arriving.items()
    )
    with (
        torch.enable_grad(),
        torch.autocast(next(iter(arriving.values())).device.type, enabled=False),
    ):
        if of_sequences is None or (net := _network(run)) is None:
            return {}
        outputs, uses = _run_again(net)
    if not _agrees(outputs[0], _as_rows(node, Edge(node, 0, 0, (), ()).saved("result0"))):
        return {}
    given = [(g if o else _as_rows(node, g)).reshape_as(outputs[o]) for o, g in arriving.items()]
    gradients = iter(
        torch.autograd.grad(
            [outputs[output] for output in arriving],
            [output for dense in uses for output in dense.outputs],
            given,
            materialize_grads=True,
        )
    )

    of_rows, found = sequences.owners_of_rows(of_sequences, net.sizes, 3), {}
    for dense in uses:
        if dense.outputs:
            delta = _joined([next(gradients) for _ in dense.outputs]).unsqueeze(2)
        inputs = _joined(dense.inputs).unsqueeze(1)
        for index, other, kept in ((dense.weight, inputs, (1, 2)), (dense.bias, None, (1,))):
            if index is not None and (slot := index + 1) in slots:
                found[slot] = shared = factors.summed(of_rows, samples, delta, other, kept)
                shape = output_shape(*node.next_functions[slot])
                shared.parts = [part.reshaped(shape) for part in shared.parts]
    return found
