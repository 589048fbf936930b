"""PyTorch modules as the `net` of the parity functions."""

import hashlib
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from gradvar._backend.devices import Device
from gradvar._progress import Report
from gradvar.parity._network import MLP
from gradvar.parity._problem import Shape
from gradvar.statistics._reductions import squared_norms
from gradvar.torch._functional import gradients_of, trainable

_ACTIVATIONS = {nn.ReLU: "relu", nn.Tanh: "tanh", nn.Sigmoid: "sigmoid", nn.GELU: "gelu"}
_BATCH_BITS = 10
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
        and sum(p.requires_grad for p in module.parameters()) == 2 * len(dense)
        and not any(part._forward_hooks or part._forward_pre_hooks for part in module.modules())
    )
    if not plain:
        return None
    return MLP(
        [layer.weight for layer in dense],
        [layer.bias for layer in dense],
        next(iter(kinds), None) or "relu",
    )


class ModuleKernels:
    """The counterpart of `Kernels` for any other module, through its per-sample squared norms."""

    def __init__(
        self, module: nn.Module, d: int, loss: str, encoding: str, device: Device | None
    ) -> None:
        self._module, self._encoding, self._parameters = module, encoding, trainable(module)
        self._like = next(iter(self._parameters.values()))
        self._probes: dict[Any, Any] = {}
        home = self._like.device
        if device is not None and device.index != (home.index if home.type == "cuda" else -1):
            raise ValueError(f"net is a module on {home}, and runs there; move it, or drop device")
        for name, parameter in self._parameters.items():
            if not bool(parameter.isfinite().all()):
                raise ValueError(
                    f"net's {name} holds NaN or infinity; every parameter must be finite"
                )
        for name, part in module.named_modules():
            is_random = isinstance(part, nn.modules.dropout._DropoutNd) and part.p > 0
            if part.training and (is_random or isinstance(part, nn.modules.batchnorm._BatchNorm)):
                raise ValueError(
                    f"net's {name} is random or mixes points in training mode; call net.eval()"
                )
        self.shape = Shape((d, 1), "module", loss, sum(p.numel() for p in module.parameters()))
        self.backend = f"torch:{home.type}"
        self.shards = 1 << max(0, d - _BATCH_BITS)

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
        probe = float(self.terms(points, None).mean())
        return {"network": digest.hexdigest(), "network probe": probe}

    def sweep(self, shard: int, shards: int, report: Report | None) -> NDArray[np.float64]:
        count = 2**self.shape.d // shards
        points = np.arange(shard * count, (shard + 1) * count, dtype=np.uint64)[:, None]
        terms = self.terms(points, None)
        sums = terms[int(shard == 0) :, 0].sum(), terms[:, 1].sum()
        return np.array([total / 4.0**self.shape.d for total in sums])

    def terms(self, points: NDArray[np.uint64], report: Report | None) -> NDArray[np.float64]:
        parts = []
        for first in range(0, len(points), 2**_BATCH_BITS):
            parts.append(self._batch_terms(points[first : first + 2**_BATCH_BITS]))
            if report:
                report(first / len(points))
        return np.concatenate(parts)

    def _batch_terms(self, points: NDArray[np.uint64]) -> NDArray[np.float64]:
        d, loss = self.shape.d, self.shape.loss
        bits = np.unpackbits(points.view(np.uint8), axis=1, count=d, bitorder="little")
        inputs = torch.from_numpy(bits).to(self._like)
        with torch.enable_grad():
            try:
                scores = self._module(1 - 2 * inputs if self._encoding == "sign" else inputs)
            except RuntimeError as error:
                raise ValueError(
                    f"net fails on inputs of shape (N, d) with d={d}: {error}"
                ) from error
            if not isinstance(scores, torch.Tensor) or scores.numel() != len(points):
                raise ValueError(
                    f"net must map (N, {d}) to one score each, of shape (N,) or (N, 1)"
                )
            norms = squared_norms(gradients_of(scores.reshape(-1), self._parameters, self._probes))
        outputs, norms = scores.detach().reshape(-1).double().cpu().numpy(), norms.cpu().numpy()
        if not np.isfinite(outputs + norms).all():
            raise OverflowError(
                "net's output or gradient is not finite; use float64, or scale it down"
            )
        slopes = (
            np.where(abs(outputs) < 1, 1, 0.25)
            if loss == "hinge"
            else 1
            if loss == "square"
            else 0.25
        )
        return np.stack([slopes * norms, norms], axis=1)
