"""What a loss's graph shows of how it was normalised."""

from typing import Any

import torch
from torch import Tensor

_MEAN = 1  # at::Reduction::Mean


def _scalar_inputs(node: Any) -> list[Any]:
    edges = node.next_functions
    return [above for above, output in edges if above and not above._input_metadata[output].shape]


def _scalar_nodes(loss: Tensor) -> list[Any]:
    """From the loss up to the reductions that it is made of."""
    nodes = [loss.grad_fn]
    for node in nodes:
        nodes += [above for above in _scalar_inputs(node) if above not in nodes]
    return nodes


def _constants(node: Any) -> list[Tensor]:
    """The operands of a product or a quotient that take no gradient."""
    if not node.name().startswith(("MulBackward", "DivBackward")):
        return []
    pairs = zip(("_saved_self", "_saved_other"), node.next_functions, strict=False)
    return [getattr(node, name) for name, (above, _) in pairs if above is None]


def _is_python_number(constant: Tensor) -> bool:
    """Autograd saves one as a tensor which, unlike any other, gives way to a narrower type."""
    narrow = torch.zeros((), dtype=torch.half if constant.is_floating_point() else torch.uint8)
    return constant.dtype != narrow.dtype == torch.result_type(constant, narrow)


def is_plain_mean(loss: Tensor) -> bool:
    """Whether it is made of means and Python numbers alone, and so of no count of tokens."""
    for node in _scalar_nodes(loss):
        is_mean = node.name().startswith("Mean") or getattr(node, "_saved_reduction", 0) == _MEAN
        if not (is_mean or _scalar_inputs(node)):
            return False
        if not all(map(_is_python_number, _constants(node))):
            return False
    return True


def is_multiplied_by(loss: Tensor, number: int) -> bool:
    products = (node for node in _scalar_nodes(loss) if node.name().startswith("MulBackward"))
    constants = (each for node in products for each in _constants(node))
    return any(_is_python_number(each) and each.item() == number for each in constants)
