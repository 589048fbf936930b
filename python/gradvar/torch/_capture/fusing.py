"""`fused=True`: a layer's own backward runs, but something else stands in for its weight product.

A dispatch mode is in force for that one node. So the forward pass and the graph are the user's own,
and whatever does not match is simply left to PyTorch.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradvar.torch._compat import tensors

_MM = torch.ops.aten.mm.default
_CONVOLUTION = torch.ops.aten.convolution_backward.default


class StandIn(tensors.Mode):  # type: ignore[no-untyped-call]
    """`product` gives the weight's gradient in the shape of its slot. It runs at most once."""

    def __init__(self, gradient: Tensor, inputs: Tensor, product: Callable[[], Tensor]) -> None:
        # The two products of a layer are told apart by their operands' addresses.
        self._factors = gradient.data_ptr(), inputs.data_ptr()
        self._inputs = inputs  # so that no other tensor gets its address
        self._product, self._is_done = product, False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_wanted = func is _MM or (func is _CONVOLUTION and args[-1][1])
        if is_wanted and not types and not self._is_done:
            # A failure comes again when the parameter is measured, and is reported from there.
            with contextlib.suppress(MemoryError, ValueError, RuntimeError):
                factors = args[0].data_ptr(), args[1].data_ptr()
                if func is _MM and factors in (self._factors, self._factors[::-1]):
                    return self._take().t() if factors == self._factors else self._take()
                if factors == self._factors:
                    return self._convolution_backward(*args)
        return func(*args, **(kwargs or {}))

    def _take(self) -> Tensor:
        self._is_done = True
        return self._product()

    def _convolution_backward(self, gradient: Tensor, *rest: Any) -> tuple[Tensor | None, ...]:
        *arguments, (wants_input, _, wants_bias) = rest
        weight = self._take()
        # Asked for the bias, PyTorch would do the weight's product too.
        bias = gradient.sum([0, *range(2, gradient.ndim)]) if wants_bias else None
        inputs = (
            _CONVOLUTION(gradient, *arguments, [True, False, False])[0] if wants_input else None
        )
        return inputs, weight, bias
