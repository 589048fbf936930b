"""The mean gradient over all k-tuples from pools of scored images, without listing the tuples.

With labels y_j, squashed scores u_j and a second network f(u) = c + sum_m a_m relu(w_m . u + b_m),
the hinge is 1 - y_1 ... y_k f(u) inside its margin. The images of a tuple are independent, so
unit m sees the convolution of k distributions: those of w_mj u_j, each signed by its label. That
makes the k-dimensional integral one FFT per unit, and PyTorch differentiates it.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

# Scores are spread over one grid, and each unit's input over another. At initialisation, grids 8
# times as fine change the gradient by at most 0.4%.
_NODES = 1024


def _spread(positions: Tensor, masses: Tensor, nodes: int) -> Tensor:
    """Shares each mass between the two nearest nodes of the last axis, which keeps its mean."""
    below = positions.detach().floor().clamp(0, nodes - 2)
    upper_share = masses * (positions - below)
    grid = positions.new_zeros(*positions.shape[:-1], nodes)
    grid = grid.scatter_add(-1, below.long(), masses - upper_share)
    return grid.scatter_add(-1, below.long() + 1, upper_share)


def signed_masses(labels: Tensor) -> Tensor:
    """Each label has probability 1/2 exactly, so the masses sum to 0 and not to 1 / sqrt(N).

    That imbalance would be most of the estimate's noise.
    """
    positive = labels > 0
    counts = torch.where(positive, positive.sum(), (~positive).sum())
    return labels.double() / (2 * counts)


def mean_margin(
    second: nn.Sequential, scores: Sequence[Tensor], labels: Sequence[Tensor]
) -> Tensor:
    """The mean of y_1 ... y_k f over the tuples that take image j from pool j, in float64."""
    squash, hidden, _, output = second
    assert isinstance(hidden, nn.Linear)
    assert isinstance(output, nn.Linear)
    pools = [squash(pool) for pool in scores]
    everything = torch.cat(pools).detach()
    lowest, span = everything.min(), everything.max() - everything.min()
    weights, biases = hidden.weight.detach(), hidden.bias.detach()

    # Unit m's input lies on start[m] + spacing[m] * (0, 1, ...), which spans all that it can be.
    start = biases + lowest * weights.sum(1) + span * weights.clamp(max=0).sum(1)
    spacing = span * weights.abs().sum(1) / _NODES
    length = _NODES + len(pools) + 1  # each term can be rounded up by a node
    fractions = torch.linspace(0, 1, _NODES, dtype=torch.float64)
    spectrum = torch.ones((), dtype=torch.complex128)
    for pool, signs, column in zip(pools, labels, weights.T, strict=True):
        masses = _spread((pool - lowest) / span * (_NODES - 1), signed_masses(signs), _NODES)
        terms = span * (column[:, None] * fractions - column.clamp(max=0)[:, None])
        spectrum = spectrum * torch.fft.rfft(_spread(terms / spacing[:, None], masses, length))
    inputs = start[:, None] + spacing[:, None] * torch.arange(length)
    units = (torch.fft.irfft(spectrum, length) * inputs.relu()).sum(1)
    margin: Tensor = output.weight.detach()[0] @ units  # the bias meets a total mass of 0
    return margin


def mean_gradient(
    last: nn.Linear, second: nn.Sequential, features: Tensor, labels: Tensor
) -> Tensor:
    """The end-to-end hinge's mean gradient for the weights of `last`, unbiased up to the grid.

    `features` (N, k, width) and `labels` (N, k) are N independent tuples, in float64 like the
    networks. Column j is pool j, so no image meets itself, and each pool takes each place in turn.
    """
    scores = last(features)[..., 0]
    k = scores.shape[1]
    margins = [
        mean_margin(second, scores.roll(turn, 1).unbind(1), labels.roll(turn, 1).unbind(1))
        for turn in range(k)
    ]
    # relu(1 - z) = 1 - z + relu(z - 1). The last term does not split by unit, so it is sampled.
    # It is zero unless an output passes 1, which is rare at initialisation.
    past_margin = torch.relu(second(scores)[:, 0] * labels.prod(1) - 1).mean()
    (gradient,) = torch.autograd.grad(past_margin - torch.stack(margins).mean(), last.weight)
    return gradient[0]
