"""The sketches of one batch, to which each parameter adds its own as its gradient arrives."""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from gradvar._backend import Term, _native, describe
from gradvar._core import ARRAY, names_in_sketch
from gradvar.torch._measure import Blocks, scaled


def names_of(parameters: Mapping[str, Tensor]) -> dict[str, str]:
    paths = ((name,) for name in parameters)
    return dict(zip(parameters, names_in_sketch(paths, "parameters"), strict=True))


class Sketches:
    """They are of the plain gradients. An optimizer's scale changes with every step, so with it
    they could be compared neither with each other nor with a query's."""

    def __init__(self, parameters: Mapping[str, Tensor], rows: int, size: int) -> None:
        self._parameters, self._names = parameters, names_of(parameters)
        device = next(iter(parameters.values())).device
        self.values = torch.zeros(rows, size, dtype=torch.float32, device=device)
        self._array = describe(self.values, "sketches")
        self._added: set[str] = set()

    def _add(self, parts: Sequence[tuple[str, int, Sequence[Term]]]) -> None:
        """Each is a parameter's name, the first entry that the terms cover, and those."""
        leaves = [(self._names[n], self._parameters[n].shape, first) for n, first, _ in parts]
        every = [terms for _, _, terms in parts]
        _native.sketch(self._array.device, every, leaves, 0, True, self._array.tensor)

    def add(self, name: str, blocks: Blocks, factor: float) -> None:
        self._add([(name, first, scaled(each, factor)._terms) for first, each in blocks])
        self._added.add(name)

    def add_formed(self, gradients: Iterable[tuple[str, _native.Tensor]]) -> None:
        """Arrays (N, ...), but for the parameters that `add` has had."""
        rest = [(n, 0, [Term(ARRAY, None, each)]) for n, each in gradients if n not in self._added]
        if rest:
            self._add(rest)
