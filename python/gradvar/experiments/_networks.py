"""Building and stepping the PyTorch networks."""

import math
from collections.abc import Callable
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn


def dense_layers(*widths: int) -> list[nn.Module]:
    """ReLU follows every layer but the last."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return layers[:-1]


def initialised(rng: np.random.Generator, *layers: nn.Module) -> nn.Sequential:
    """The layers in sequence, with N(0, 1 / fan_in) weights and zero biases in float32."""
    network = nn.Sequential(*layers).float()
    with torch.no_grad():
        for name, parameter in network.named_parameters():
            if name.endswith("bias"):
                parameter.zero_()
            else:
                values = rng.standard_normal(parameter.shape) / math.sqrt(parameter[0].numel())
                parameter.copy_(torch.from_numpy(values))
    return network


def stepper(
    optimizer: torch.optim.Optimizer, batch_loss: Callable[[], Tensor]
) -> Callable[[int], None]:
    """A function that takes a number of steps, each on a new `batch_loss()`."""

    def advance(count: int) -> None:
        for _ in range(count):
            optimizer.zero_grad()
            torch.autograd.backward(batch_loss())
            optimizer.step()

    return advance
