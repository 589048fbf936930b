"""How PyTorch's fused recurrent operations lay out their sequences, and so their owners.

oneDNN's node is one direction of one LSTM layer, time first. cuDNN's is a whole RNN, GRU or LSTM.
"""

from typing import Any

import numpy as np

from gradvar.torch._capture.nodes import Edge
from gradvar.torch._capture.owners import Ids, Owners, Shape

ONE_LAYER = "MkldnnRnnLayer"
OPERATIONS = (ONE_LAYER, "CudnnRnn")


def batch_axis(node: Any) -> int:
    """Of an input or an output that is not packed."""
    return 0 if hasattr(type(node), "_saved_weight") and node._saved_batch_first else 1


def packed_rows(sizes: Shape) -> Ids:
    """The sequence of each row, where step t has the first sizes[t] sequences."""
    return (np.arange(sizes[0]) < np.array(sizes)[:, None]).nonzero()[1]


def owners_of_sequences(node: Any, output: int, shape: Shape, owners: Owners) -> Owners | None:
    """From those of an output: the steps' outputs, or a last state. None if a sequence has two."""
    if output == 0 and (sizes := node._saved_batch_sizes):
        rows = owners.mapped((0,), shape[:1])
        return rows and rows.scattered(packed_rows(sizes), sizes[:1])
    axis = len(shape) - 2 if output else batch_axis(node)
    return owners.mapped((axis,), (shape[axis],))


def owners_of_rows(sequences: Owners, sizes: Shape, rank: int) -> Owners:
    """From those of the sequences, for packed rows on the first of `rank` axes."""
    return Owners.along(np.broadcast_to(sequences.ids, sizes[:1])[packed_rows(sizes)], 0, rank)


def move(edge: Edge, owners: Owners) -> Owners | None:
    """The first slot is the input, the last two are the first states, and the rest are weights."""
    node, rank = edge.node, len(edge.input_shape)
    if 0 < edge.slot < len(node.next_functions) - 2:
        return None
    if (sequences := owners_of_sequences(node, edge.output, edge.output_shape, owners)) is None:
        return None
    if edge.slot == 0 and (sizes := node._saved_batch_sizes):
        return owners_of_rows(sequences, sizes, rank)
    return Owners.along(sequences.ids, rank - 2 if edge.slot else batch_axis(node), rank)
