"""Other ways to project per-sample gradients. Each takes a case and gives a step."""

import copy
import functools
import math
from typing import Any

import torch
from torch import nn

from bench import monitor_peers as peers
from bench.monitor_hooks import Hooks
from bench.monitor_models import Case
from bench.monitor_peers import Step

_BLOCK = 2**13  # rows of the dense projection


class KroneckerHooks(Hooks):
    """As in LoGra: a weight's gradient G becomes P G Q^T, of rank x rank, from projected factors.

    The layers' results lie side by side. Biases and scales are kept whole, and so have no error.
    """

    def __init__(self, model: nn.Module, rank: int) -> None:
        super().__init__(model, False)
        self._rank, self._matrices, self._parts = rank, {}, {}

    def _on_forward(self, layer: nn.Module, inputs: Any, output: Any) -> None:
        super()._on_forward(layer, inputs, output.requires_grad_())  # the weights may be frozen

    def _projected(self, weight: Any, side: int, factor: Any) -> Any:
        if weight.shape[side] <= self._rank and factor.is_floating_point():
            return factor
        if (weight, side) not in self._matrices:
            signs = torch.randn(weight.shape[side], self._rank, device=weight.device).sign_()
            self._matrices[weight, side] = signs / math.sqrt(self._rank)
        matrix = self._matrices[weight, side]
        return factor @ matrix if factor.is_floating_point() else matrix[factor]

    def _product(self, weight: Any, left: Any, right: Any) -> None:
        left, right = self._projected(weight, 0, left), self._projected(weight, 1, right)
        product = left.mT @ right if left.ndim == 3 else left[:, :, None] * right[:, None]
        self._parts[weight] = product + self._parts[weight] if weight in self._parts else product

    def _formed(self, parameter: Any, gradients: Any) -> None:
        self._parts[parameter] = gradients

    def _linear(self, layer: Any, x: Any, delta: Any) -> None:
        self._product(layer.weight, delta, x)

    def _embedding(self, layer: Any, indices: Any, delta: Any) -> None:
        self._product(layer.weight, indices, delta)

    @torch.no_grad()
    def step(self) -> Any:
        while self._tied:
            weight, uses = self._tied.popitem()
            for use in uses:
                self._product(weight, *use)
        rows, self._parts = torch.cat([each.flatten(1) for each in self._parts.values()], 1), {}
        return rows.mul_(len(rows))


def kronecker(case: Case, rank: int, trains: bool) -> Step:
    model = copy.deepcopy(case.model).requires_grad_(trains)
    hooks, backward = KroneckerHooks(model, rank), peers.plain(case, model)
    return lambda *batch: (backward(*batch), hooks.step())[1]


def dense_projection(case: Case, size: int) -> Step:
    """As TRAK and dattri do it on a CPU. Their matrix would not fit in memory, so they draw each
    block of it anew. Here one block is drawn beforehand and reused under other signs."""
    model = copy.deepcopy(case.model)
    if hasattr(model, "inner"):
        model.inner.config.pad_token_id = None  # vmap cannot follow the search for padding
    signs = {name: torch.randn_like(p).sign_().flatten() for name, p in model.named_parameters()}
    draw = functools.partial(torch.randn, device=case.batches[0][0].device)
    gradients, block = peers.vmapped(case, model), draw(_BLOCK, size).sign_() / math.sqrt(size)

    def step(inputs: Any, targets: Any) -> Any:
        rows = block.new_zeros(len(inputs), size)
        for name, each in gradients(inputs, targets).items():
            for part in (each.flatten(1) * signs[name]).split(_BLOCK, 1):
                rows.addmm_(part, block[: part.shape[1]])
        return rows

    return step
