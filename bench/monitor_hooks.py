"""The peer to beat: module hooks written for just the layers of the benchmark's models.

They take the cheapest float32 formula for each shape, and check nothing.
"""

import functools
from collections import Counter, defaultdict
from typing import Any

import torch
from torch import nn
from torch.nn import functional


def _squares(tensor: Any) -> Any:
    return torch.linalg.vector_norm(tensor.flatten(1), dim=1) ** 2


def _is_rms_norm(layer: nn.Module) -> bool:
    return hasattr(layer, "variance_epsilon")


class Hooks:
    """T5's small table of position biases is left out: its output has no axis of samples."""

    def __init__(self, model: nn.Module, variance: bool) -> None:
        self._variance = variance
        self._norms: list[Any] = []
        self._squares: dict[Any, Any] = {}
        self._tied: dict[Any, list[Any]] = defaultdict(list)  # each use's left and right factor
        layers = [
            layer
            for name, layer in model.named_modules()
            if list(layer.parameters(recurse=False)) and "relative_attention" not in name
        ]
        if any(isinstance(layer, nn.RNNBase) for layer in layers):
            raise NotImplementedError("module hooks see no gates")
        self._uses = Counter(layer.weight for layer in layers)
        self._parameters = {p for layer in layers for p in layer.parameters(recurse=False)}
        for layer in layers:
            layer.register_forward_hook(self._on_forward)

    def _on_forward(self, layer: nn.Module, inputs: Any, output: Any) -> None:
        output.register_hook(functools.partial(self._on_backward, layer, inputs[0].detach()))

    def _formed(self, parameter: Any, gradients: Any) -> None:
        if not self._variance:
            self._norms.append(_squares(gradients))
            return
        squares = gradients.square().flatten(1)
        self._norms.append(squares.sum(1))
        self._squares[parameter] = squares.sum(0)

    def _linear(self, layer: Any, x: Any, delta: Any) -> None:
        if x.ndim == 2:
            self._norms.append(_squares(x) * _squares(delta))
            if self._variance:
                self._squares[layer.weight] = delta.square().T @ x.square()
        elif not self._variance and x.shape[1] * sum(layer.weight.shape) < layer.weight.numel():
            self._norms.append(((x @ x.mT) * (delta @ delta.mT)).sum((1, 2)))
        else:
            self._formed(layer.weight, delta.mT @ x)

    def _embedding(self, layer: Any, indices: Any, delta: Any) -> None:
        count, rows = len(indices), layer.num_embeddings
        keys = indices + rows * torch.arange(count, device=indices.device)[:, None]
        keys, inverse = keys.flatten().unique(return_inverse=True)
        sums = delta.new_zeros(len(keys), delta.shape[-1]).index_add_(
            0, inverse, delta.flatten(0, 1)
        )
        self._norms.append(delta.new_zeros(count).index_add_(0, keys // rows, _squares(sums)))
        if self._variance:
            self._squares[layer.weight] = torch.zeros_like(layer.weight).index_add_(
                0, keys % rows, sums.square_()
            )

    def _table(self, weight: Any, uses: list[Any]) -> None:
        """An output head, which comes first, and the lookups that are tied to it."""
        (delta, x), *lookups = uses
        indices, rows = (torch.cat(side, 1) for side in zip(*lookups, strict=True))
        if self._variance:
            places = indices[..., None].expand_as(rows)
            self._formed(weight, (delta.mT @ x).scatter_add_(1, places, rows.to(x.dtype)))
            return
        picked = delta.gather(2, indices[:, None].expand(-1, delta.shape[1], -1))
        pairs = [
            (delta @ delta.mT) * (x @ x.mT),
            2 * picked * (x @ rows.to(x.dtype).mT),
            (indices[:, :, None] == indices[:, None]) * (rows @ rows.mT),
        ]
        self._norms.append(sum(each.sum((1, 2)) for each in pairs))

    def _on_backward(self, layer: Any, x: Any, delta: Any) -> None:
        # Under autocast too: a CPU without bfloat16 arithmetic is quicker in float32.
        if delta.is_cpu:
            delta = delta.float() if delta.element_size() < 4 else delta
        x = x.to(delta.dtype) if x.is_floating_point() else x
        if self._uses[layer.weight] > 1:
            self._tied[layer.weight].append((delta, x) if x.is_floating_point() else (x, delta))
            return
        if isinstance(layer, nn.Embedding):
            self._embedding(layer, x, delta)
            return
        if isinstance(layer, nn.Conv2d):
            shape = (len(x) * layer.out_channels, *layer.weight.shape[1:])
            inputs, outputs = x.flatten(0, 1)[None], delta.flatten(0, 1)[None]
            weights = nn.grad.conv2d_weight(
                inputs, shape, outputs, padding=layer.padding, groups=len(x)
            )
            self._formed(layer.weight, weights.view(len(x), -1))
            self._formed(layer.bias, delta.sum((2, 3)))
            return
        if isinstance(layer, nn.Linear):
            self._linear(layer, x, delta)
        elif isinstance(layer, nn.LayerNorm):
            self._formed(
                layer.weight, functional.layer_norm(x, layer.normalized_shape).mul_(delta).sum(1)
            )
        elif _is_rms_norm(layer):
            scale = (x.square().mean(2, keepdim=True) + layer.variance_epsilon).rsqrt_()
            self._formed(layer.weight, (scale.mT @ (x * delta))[:, 0])
        else:  # GPT-2's dense layer, whose weight is transposed
            self._linear(layer, delta, x)
        if getattr(layer, "bias", None) is not None:
            self._formed(layer.bias, delta.sum(1) if delta.ndim == 3 else delta)

    @torch.no_grad()
    def step(self) -> Any:
        while self._tied:
            self._table(*self._tied.popitem())
        count = len(self._norms[0])
        norms = sum(self._norms) * count**2
        squared_mean = sum(torch.linalg.vector_norm(p.grad) ** 2 for p in self._parameters)
        self.noise = float(norms.sum() - count * squared_mean) / (count - 1)
        for parameter, squares in self._squares.items():
            mean = parameter.grad.view_as(squares)
            squares.mul_(count**2 / (count - 1)).addcmul_(mean, mean, value=-count / (count - 1))
        self._norms, self._squares = [], {}
        return norms
