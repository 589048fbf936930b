"""The arguments that all the parity functions share, checked."""

import functools
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradvar._backend import CPU, Device, Result, _native, best_device, describe, named_device
from gradvar._core import ARRAY, one_of, whole_number
from gradvar.parity._network import MLP, Snapshot, snapshot
from gradvar.parity._problem import ENCODINGS, LOSSES, Evaluator, Kernels, Loss, Problem, Shape


class Subject:
    """The network under study. Nothing is drawn or uploaded until it is needed, so that a request
    past a limit is refused at once.

    Attributes:
        module: the kernels of a PyTorch module that the native ones cannot take.
        chosen: the device that was asked for, or else the network's; None for the default network.
        library, home: whose arrays the results are, and on which device.
    """

    def __init__(
        self, d: int, net: Any, loss: Loss, encoding: str, seed: int, device: str | None
    ) -> None:
        d = whole_number(d, "d", 1)
        if not callable(loss):
            one_of(loss, "loss", LOSSES)
        one_of(encoding, "encoding", (*ENCODINGS, "tokens"))
        is_native = not callable(loss) and encoding in ENCODINGS
        self.encoding, self.seed = encoding, whole_number(seed, "seed", 0)
        self.chosen = None if device is None else named_device(device)
        self.module: Evaluator | None = None
        self.library = "numpy"
        self.home: Device = CPU
        self._given: Snapshot | None = None

        if (torch := sys.modules.get("torch")) and isinstance(net, torch.nn.Module):
            from gradvar.parity._modules import ModuleKernels, as_mlp

            if is_native and (mlp := as_mlp(net)):
                net = mlp
            else:
                self.module = kernels = ModuleKernels(net, d, loss, encoding, self.chosen)
                kernels.require_a_function()
        if self.module:
            self.shape, self.library = self.module.shape, "torch"
            self.chosen = self.home = self.module.device
        elif not isinstance(loss, str) or not is_native:
            given = "a function as loss" if callable(loss) else "encoding='tokens'"
            raise ValueError(
                f"{given} needs a torch.nn.Module as net; pass one, or use a loss of {LOSSES} "
                f"and an encoding of {ENCODINGS}"
            )
        elif net is None:
            self.shape = Shape((d, 10 * d, 1), "relu", loss)
        elif isinstance(net, MLP):
            self._given, self.home = snapshot(net)
            self.library = describe(net.weights[0], "weights[0]").library
            self.shape = Shape(tuple(self._given.widths), self._given.activation, loss)
            self.chosen = self.chosen or self.home
            if self.shape.d != d:
                raise ValueError(f"d is {d}, but net takes {self.shape.d} inputs; make them agree")
        else:
            raise TypeError(
                f"net must be a gradvar.MLP, a torch.nn.Module or None, not {type(net).__name__}"
            )

    @functools.cached_property
    def problem(self) -> Problem:
        values = self._given or snapshot(MLP.random(self.shape.widths, self.seed))[0]
        return Problem(values, self.shape.loss, self.encoding)

    def kernels(self, device: Device | None = None) -> Evaluator:
        return self.module or Kernels(self.problem, device or self.chosen or best_device())

    def like_net(self, values: NDArray[np.float64]) -> Any:
        """The values as an array of the network's library, on its device."""
        if self.library == "numpy":
            return values
        result = Result(self.library, self.home, values.shape, "float64")
        source = _native.Term(ARRAY, None, self.home.upload(values.reshape(1, -1)))
        _native.materialize(self.home, [source], result.tensor)
        return result.finish()
