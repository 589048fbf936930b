"""PyTorch modules as the `net` of the parity functions."""

import hashlib
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from gradvar._backend import Device, describe, require_room
from gradvar._core import Progress
from gradvar._fwht import fwht
from gradvar.parity._network import MLP
from gradvar.parity._problem import Loss, Shape, Subcubes
from gradvar.per_sample import PerSampleGradients
from gradvar.statistics import squared_norms
from gradvar.torch import _gradients_of, _hooks, _nodes, _own_passes, _tensors, _whole_parameters

_ACTIVATIONS = {nn.ReLU: "relu", nn.Tanh: "tanh", nn.Sigmoid: "sigmoid", nn.GELU: "gelu"}
_BATCH_BITS = 10
_BATCH = 2**_BATCH_BITS
_MATERIALIZED_VALUES = 2**25
_PROBE_POINTS = 64


def as_mlp(module: nn.Module) -> MLP | None:
    """The same network, if the module is a plain Sequential of distinct, trainable layers."""
    layers = list(module) if type(module) is nn.Sequential else [module]
    if layers and type(layers[-1]) is nn.Flatten:
        layers.pop()
    dense: list[Any] = layers[::2]
    kinds = {
        _ACTIVATIONS.get(type(layer)) if getattr(layer, "approximate", "none") == "none" else None
        for layer in layers[1::2]
    }
    plain = (
        len(layers) % 2 == 1
        and len(kinds) <= 1
        and None not in kinds
        and all(type(layer) is nn.Linear for layer in dense)
        and dense[-1].out_features == 1
        and sum(p.requires_grad for p in module.parameters()) == 2 * len(dense)
        and not any(map(_hooks.has_forward_hooks, module.modules()))
    )
    if not plain:
        return None
    return MLP(
        [layer.weight for layer in dense],
        [layer.bias for layer in dense],
        next(iter(kinds), None) or "relu",
    )


class ModuleKernels:
    """The counterpart of `Kernels` for any other module, through its per-sample gradients.

    With a function as the loss, a point's score is half the difference of the two labels' losses.
    Its gradient is then phi itself, and b is 1.
    """

    def __init__(
        self, module: nn.Module, d: int, loss: Loss, encoding: str, device: Device | None
    ) -> None:
        self._module, self._encoding, self._parameters = module, encoding, _whole_parameters(module)
        self._like = next(iter(self._parameters.values()))
        home = self._like.device
        if device is not None and device.index != (home.index if home.type == "cuda" else -1):
            raise ValueError(f"net is a module on {home}, and runs there; move it, or drop device")
        for name, parameter in self._parameters.items():
            if not bool(parameter.isfinite().all()):
                raise ValueError(
                    f"net's {name} holds NaN or infinity; every parameter must be finite"
                )
        for name, part in module.named_modules():
            is_random = isinstance(part, _tensors.DROPOUT) and part.p > 0
            if part.training and (is_random or isinstance(part, _tensors.BATCH_NORM)):
                raise ValueError(
                    f"net's {name} is random or mixes points in training mode; call net.eval()"
                )
        self._loss = loss if callable(loss) else None
        name = loss if isinstance(loss, str) else "function"
        self.shape = Shape((d, 1), "module", name, sum(p.numel() for p in module.parameters()))
        self.device = describe(self._like, "net").device
        self.epsilon = torch.finfo(self._like.dtype).eps
        self.backend = f"torch:{home.type}"
        self.shards = 1 << max(0, d - _BATCH_BITS)

    @torch.enable_grad()
    def require_a_function(self) -> None:
        """Of one point alone. A layer's class does not show what its `forward` does."""
        words, half = -(-self.shape.d // 64), _PROBE_POINTS // 2
        points = np.random.default_rng(0).integers(2**64, size=(3 * half, words), dtype=np.uint64)
        buffers = {buffer: buffer.clone() for buffer in self._module.buffers()}
        device = self._like.device
        with _nodes.forked_random_streams(device):
            before = _random_state(device)
            first, second = (self._scores(points[at:][: 2 * half]).detach() for at in (0, half))
            has_drawn = not torch.equal(before, _random_state(device))
        # The two batches share half of their points.
        gap = (first[half:] - second[:half]).abs().max()
        is_training = any(each.training for each in self._module.modules())
        if (has_drawn and is_training) or gap > self.epsilon**0.5 * max(first.abs().max(), 1):
            with torch.no_grad():
                for buffer, earlier in buffers.items():
                    buffer.copy_(earlier)
            raise ValueError(
                "net or loss is random, or mixes the points of a batch, as dropout and batch norm "
                "do in training mode; call net.eval(), and give such functions self.training"
            )

    def widened(self) -> None:
        """A module may cast to a dtype of its own, so its arithmetic is taken as it is."""

    def fingerprint(self) -> dict[str, Any]:
        """What tells this module from another. Code has no stable digest, so it is measured."""
        digest = hashlib.sha256()
        for name, tensor in (*self._module.named_parameters(), *self._module.named_buffers()):
            digest.update(
                f"{name} {tensor.dtype} {[*tensor.shape]} {tensor.requires_grad}".encode()
            )
            values = tensor.detach().to_dense().cpu().contiguous()
            digest.update(values.reshape(-1).view(torch.uint8).numpy().tobytes())
        # Fixed for ever, unlike the stream of a random generator.
        stream = hashlib.shake_128(b"probe").digest(8 * _PROBE_POINTS)
        points = np.frombuffer(stream, "<u8")[:, None] >> np.uint64(64 - self.shape.d)
        probe = float(self.summands(points, None).mean())
        return {"network": digest.hexdigest(), "network probe": probe}

    def sweep(self, shard: int, shards: int, report: Progress | None) -> NDArray[np.float64]:
        count = 2**self.shape.d // shards
        points = np.arange(shard * count, (shard + 1) * count, dtype=np.uint64)[:, None]
        summands = self.summands(points, None)
        sums = summands[int(shard == 0) :, 0].sum(), summands[:, 1].sum()
        return np.array([total / 4.0**self.shape.d for total in sums])

    def summands(self, points: NDArray[np.uint64], report: Progress | None) -> NDArray[np.float64]:
        parts = []
        for first in range(0, len(points), _BATCH):
            parts.append(self._batch_summands(points[first : first + _BATCH]))
            if report:
                report(first / len(points))
        return np.concatenate(parts)

    @torch.enable_grad()
    @_own_passes()
    def gradient(self, chunks: Iterable[Subcubes], labelled: bool) -> NDArray[np.float64]:
        totals = None
        for chunk in chunks:
            if totals is None:
                shape = len(chunk.points), self.shape.parameters
                totals = self._like.new_zeros(shape, dtype=torch.float64)
            for total, points, free, coefficients in zip(totals, *chunk, strict=True):
                corners, given = (
                    _corners(points, free),
                    torch.from_numpy(coefficients).to(total).ravel(),
                )
                for first in range(0, len(corners), _BATCH):
                    batch = slice(first, first + _BATCH)
                    self._add_gradient(total, corners[batch], given[batch], labelled)
        assert totals is not None
        return _finite(totals).cpu().numpy()

    def _add_gradient(
        self, total: Tensor, points: NDArray[np.uint64], given: Tensor, labelled: bool
    ) -> None:
        if labelled and self._loss:
            scores, weights = self._losses(self._outputs(points), given), torch.ones_like(given)
        else:
            scores = self._scores(points)
            weights = self._slopes(scores, given) if labelled else self._b(scores) * given
        parameters = list(self._parameters.values())
        sums = torch.autograd.grad(scores, parameters, weights.to(scores), allow_unused=True)
        pieces = torch.split(total, [parameter.numel() for parameter in parameters])
        for piece, part in zip(pieces, sums, strict=True):
            if part is not None:
                piece += part.to_dense().reshape(-1)

    def by_parameter(self, gradient: NDArray[np.float64]) -> list[NDArray[np.float64]]:
        parameters = self._parameters.values()
        parts = np.split(gradient, np.cumsum([parameter.numel() for parameter in parameters])[:-1])
        return [part.reshape(p.shape) for part, p in zip(parts, parameters, strict=True)]

    def spectrum(self, centred: bool, library: str, report: Progress) -> Any:
        """One transform per parameter, and one pass over the cube for each block of them."""
        d, parameters = self.shape.d, self.shape.parameters
        dtype = torch.promote_types(self._like.dtype, torch.float32)
        held = min(parameters, self.shape.most_held_rows(dtype.itemsize))
        if self._like.is_cpu:
            require_room(16 + held * dtype.itemsize << d, f"the spectrum at d={d}")
        largest = max(parameter.numel() for parameter in self._parameters.values())
        batch = max(1, min(_BATCH, _MATERIALIZED_VALUES // largest))
        total = self._like.new_zeros(2**d, dtype=torch.float64)
        room = self._like.new_empty(held << d, dtype=dtype)
        for start in range(0, parameters, held):
            columns = min(held, parameters - start)
            table = room[: columns << d].view(2**d, columns)
            for first in range(0, 2**d, batch):
                self._tabulate(table[first : first + batch], first, start)
                report((start + columns * first / 2**d) / parameters)
            if centred:
                table[0] = 0
            total += squared_norms(fwht(table, axis=0, norm="forward", out=table))
        return _finite(total) if library == "torch" else _finite(total).cpu().numpy()

    def _tabulate(self, table: Tensor, first_point: int, first_parameter: int) -> None:
        """Fills a block of the matrix b g, whose rows are points and columns parameters."""
        points = np.arange(first_point, first_point + len(table), dtype=np.uint64)[:, None]
        scores = self._scores(points)
        offset = -first_parameter
        for gradients in self._gradients(scores).values():
            size = math.prod(gradients.shape[1:])
            start, stop = max(offset, 0), min(offset + size, table.shape[1])
            if start < stop:
                values = gradients.materialize().reshape(len(table), size)
                table[:, start:stop] = values[:, start - offset : stop - offset]
            offset += size
        table *= self._b(scores)[:, None]

    def _batch_summands(self, points: NDArray[np.uint64]) -> NDArray[np.float64]:
        scores = self._scores(points)
        norms = _finite(squared_norms(self._gradients(scores)))
        return torch.stack([self._b(scores).square() * norms, norms], dim=1).cpu().numpy()

    def _outputs(self, points: NDArray[np.uint64]) -> Any:
        d = self.shape.d
        bits = np.unpackbits(points.view(np.uint8), axis=1, count=d, bitorder="little")
        dtype = torch.int64 if self._encoding == "tokens" else self._like.dtype
        inputs = torch.from_numpy(bits).to(self._like.device, dtype)
        try:
            return self._module(1 - 2 * inputs if self._encoding == "sign" else inputs)
        except (RuntimeError, IndexError) as error:
            raise ValueError(
                f"net fails on inputs of shape (N, d) with d={d} and encoding={self._encoding!r}, "
                f"which gives it {dtype}: {error}"
            ) from error

    def _losses(self, outputs: Any, labels: Tensor) -> Tensor:
        assert self._loss
        losses = self._loss(outputs, labels.to(self._like))
        if not isinstance(losses, Tensor) or losses.shape != labels.shape:
            got = tuple(losses.shape) if isinstance(losses, Tensor) else type(losses).__name__
            raise ValueError(
                f"loss must give one value per point, shape ({len(labels)},), not {got}; use "
                "reduction='none', and squeeze outputs of shape (N, 1) before they meet the labels"
            )
        if not losses.requires_grad:
            raise ValueError("loss has no gradient; compute it from the outputs without detaching")
        return _finite(losses)

    @torch.enable_grad()
    @_own_passes()
    def _scores(self, points: NDArray[np.uint64]) -> Tensor:
        outputs, count = self._outputs(points), len(points)
        if self._loss:
            ones = self._like.new_ones(count)
            return (self._losses(outputs, ones) - self._losses(outputs, -ones)) / 2
        if isinstance(outputs, Tensor) and outputs.numel() == count:
            return _finite(outputs).reshape(-1)
        if isinstance(outputs, Tensor) and outputs.numel() == 2 * count == 2 * len(outputs):
            logits = _finite(outputs).reshape(count, 2)
            return logits[:, 0] - logits[:, 1]
        raise ValueError(
            f"net must map (N, {self.shape.d}) to one score each, of shape (N,) or (N, 1), or to "
            "two logits, (N, 2); for anything else, pass a function as loss"
        )

    @torch.enable_grad()
    def _gradients(self, scores: Tensor) -> dict[str, PerSampleGradients]:
        return _gradients_of(scores, self._parameters)

    def _slopes(self, scores: Tensor, labels: Tensor) -> Tensor:
        """The loss's derivative in the score."""
        outputs = scores.detach().double()
        if self.shape.loss == "square":
            return outputs - labels
        margins = labels * outputs
        return -labels * (margins < 1 if self.shape.loss == "hinge" else (-margins).sigmoid())

    def _b(self, scores: Tensor) -> Tensor:
        """Half the difference between the two labels' slopes."""
        outputs = scores.detach().double()
        if self._loss:
            return torch.ones_like(outputs)
        if self.shape.loss == "hinge":
            return -0.5 - 0.5 * (outputs.abs() < 1).double()
        return torch.full_like(outputs, -1 if self.shape.loss == "square" else -0.5)


def _random_state(device: torch.device) -> Tensor:
    own = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
    return torch.cat([torch.get_rng_state(), *own])


def _corners(listed: NDArray[np.uint64], free: NDArray[np.intp]) -> NDArray[np.uint64]:
    """Every point of the subcubes."""
    points = listed[:, None]
    for coordinate in free.tolist():
        bit = np.zeros(points.shape[-1], np.uint64)
        bit[coordinate // 64] = 1 << coordinate % 64
        points = np.concatenate([points & ~bit, points | bit], axis=1)
    return points.reshape(-1, points.shape[-1])


def _finite(values: Tensor) -> Tensor:
    if not bool(values.isfinite().all()):
        raise OverflowError("net's output or gradient is not finite; use float64, or scale it down")
    return values
