"""`fused=True`: a layer's own backward runs, but gradvar's kernel stands in for its weight product.

A dispatch mode is in force for that one node. So the forward pass and the graph are the user's own,
and whatever does not match is simply left to PyTorch. Where nobody needs the summed gradient, a
placeholder stands in, and the product is never made.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from gradvar._core import PerSampleGradients
from gradvar.torch._capture import flow
from gradvar.torch._capture.flow import Delivery, Outcome
from gradvar.torch._capture.graph import Vertex
from gradvar.torch._capture.nodes import Edge, output_shape
from gradvar.torch._capture.parts import Built, Shared

# The slot of each operation's weight, and the name under which it saves its input.
LAYERS = {"Mm": (1, "self"), "Addmm": (2, "mat1"), "Convolution": (1, "input")}

_MM = torch.ops.aten.mm.default
_CONVOLUTION = torch.ops.aten.convolution_backward.default

# Not zero, so that a hook which rescales it is noticed. Tiny, so that it hides no gap beside it.
_PLACEHOLDER = 2.0**-40

Fuse = Callable[[PerSampleGradients], tuple[Tensor, Any]]


def stand_in(
    vertex: Vertex, gradient: Tensor, deliveries: list[Delivery], samples: int, fuse: Fuse | None
) -> "StandIn | None":
    """For the running node. To `fuse`, that must be the only use of its weight."""
    slot, saved = LAYERS[vertex.operation]
    source, node = vertex.sources[slot], torch._C._current_autograd_node()
    weight = source and source[0].weight
    if not weight or (fuse and weight.uses[0] > 1) or not gradient.numel():
        return None
    edge = Edge(node, 0, slot, gradient.shape, output_shape(*node.next_functions[slot]))
    owners = flow.owners_of(vertex, 0, deliveries, gradient)
    built = flow.directly(vertex, edge, gradient, owners, samples) if owners else None
    # With one position, the statistics repeat no product, and PyTorch's own is the quicker.
    if built is None or (fuse and built.rank_one):
        return None
    # The two products are told apart by their operands' addresses.
    inputs, matrix = edge.saved(saved), edge.saved("weight" if saved == "input" else "mat2")
    if inputs.data_ptr() in (gradient.data_ptr(), None if matrix is None else matrix.data_ptr()):
        return None

    def product() -> tuple[Tensor, Built]:
        if fuse is None:
            return gradient.new_full((), _PLACEHOLDER).expand(edge.input_shape), built
        total, statistics = fuse(built.gradients)
        shape, total = edge.input_shape, total.to(gradient.dtype)
        total = total.view(shape[::-1]).t() if weight.is_flipped else total.view(shape)
        return total, Built(built.gradients, statistics=statistics)

    return StandIn(slot, gradient, inputs, product)


class StandIn(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """`product` gives the weight's gradient in the shape of its slot. It runs at most once."""

    def __init__(
        self,
        slot: int,
        gradient: Tensor,
        inputs: Tensor,
        product: Callable[[], tuple[Tensor, Built]],
    ) -> None:
        # The base's constructor sets up what only `with` needs.
        self._slot, self._product = slot, product
        self._factors = gradient.data_ptr(), inputs.data_ptr()
        self._inputs = inputs  # so that no other tensor gets its address
        self._done: dict[int, Outcome] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first call would import the compiler

    def start(self) -> None:
        """If the node fails before `stop`, autograd's engine puts the stack of modes back."""
        torch._C._push_on_torch_dispatch_stack(self)

    def stop(self) -> dict[int, Outcome]:
        """The outcome for the weight's slot, if its product was asked for."""
        torch._C._pop_torch_dispatch_stack(None)
        return self._done

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_wanted = func is _MM or (func is _CONVOLUTION and args[-1][1])
        if is_wanted and not types and not self._done:
            # A failure comes again when the parameter is measured, and is reported from there.
            with contextlib.suppress(MemoryError, ValueError, RuntimeError):
                factors = args[0].data_ptr(), args[1].data_ptr()
                if func is _MM and factors in (self._factors, self._factors[::-1]):
                    return self._take().t() if factors == self._factors else self._take()
                if factors == self._factors:
                    return self._convolution_backward(*args)
        return func(*args, **(kwargs or {}))

    def _take(self) -> Tensor:
        total, built = self._product()
        self._done[self._slot] = Shared(direct=[built])
        return total

    def _convolution_backward(self, gradient: Tensor, *rest: Any) -> tuple[Tensor | None, ...]:
        *arguments, (wants_input, _, wants_bias) = rest
        weight = self._take()
        # Asked for the bias, PyTorch would do the weight's product too.
        bias = gradient.sum([0, *range(2, gradient.ndim)]) if wants_bias else None
        inputs = (
            _CONVOLUTION(gradient, *arguments, [True, False, False])[0] if wants_input else None
        )
        return inputs, weight, bias
