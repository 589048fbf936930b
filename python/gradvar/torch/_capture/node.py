"""One operation of a backward pass, as the rules see it. It may be eager or compiled."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradvar.torch._capture.sample_index import Shape
from gradvar.torch._compat import nodes

Gradients = nodes.Gradients


class NoPerSampleGradient(Exception):
    """The one way to say so. Its message has the cause, and a way out.

    It is raised, and it also travels through a graph in place of a gradient's sample index.
    With `batches_serve`, whole batches are another way out.
    """

    def __init__(self, reason: str, batches_serve: bool = False) -> None:
        super().__init__(reason, batches_serve)
        self.reason, self.batches_serve = reason, batches_serve

    def __str__(self) -> str:
        return self.reason

    def __eq__(self, other: object) -> bool:
        return isinstance(other, NoPerSampleGradient) and self.args == other.args

    def __hash__(self) -> int:
        return hash(self.args)


def as_refusal(error: Exception) -> NoPerSampleGradient:
    """A new one, without the frames, which would keep a graph alive."""
    if isinstance(error, NoPerSampleGradient):
        return NoPerSampleGradient(*error.args)
    if isinstance(error, nodes.SideEffectError):
        return NoPerSampleGradient(
            f"a custom autograd.Function on the way calls {error}() in its backward; write it with "
            "PyTorch's own operations, or with torch.utils.checkpoint",
            batches_serve=True,
        )
    return NoPerSampleGradient(
        f"gradvar could not follow the samples ({type(error).__name__}: {error})",
        batches_serve=True,
    )


class NotYet(Exception):
    """A saved tensor can be read only once its node runs, as in a checkpoint."""


class Node:
    """An autograd node.

    Attributes:
        name: of its operation in the registry.
        was_read: whether it has given an answer in which others of its kind may differ.
    """

    is_running = was_read = False

    def __init__(
        self, raw: Any, settings: Any, outputs: Any, sources: Any, shape_of: Callable[[Any], Shape]
    ) -> None:
        self.raw, self._type, self._settings = raw, nodes.node_type(type(raw)), settings
        self.name = self._type.operation
        self._outputs, self._sources, self._shape_of = outputs, sources, shape_of

    @functools.cached_property
    def shapes(self) -> Sequence[Shape]:
        """Of its outputs."""
        return [shape for shape, _ in self._outputs]

    @functools.cached_property
    def input_shapes(self) -> Sequence[Shape | None]:
        """For each slot, or None where the input takes no gradient."""
        return [source and self._shape_of(source) for source in self._sources]

    @property
    def is_custom(self) -> bool:
        return self.name.startswith(nodes.CUSTOM)

    def setting(self, name: str) -> Any:
        """A saved value that is no tensor. The graph's fingerprint covers those."""
        if name not in self._type.settings:
            raise AttributeError(f"in PyTorch {torch.__version__}, {self.name} saves no {name}")
        return nodes.signed(self._settings[self._type.settings.index(name)])

    def saved(self, name: str) -> Any:
        """A saved tensor, or a tuple of them."""
        self.was_read = True
        if not self.is_running and nodes.is_packed(self.raw, name):
            raise NotYet
        return nodes.saved(self.raw, name)

    def identity(self) -> tuple[Any, list[Any]]:
        """What its backward depends on: its code, and all that it has saved."""
        if self.is_custom:
            return type(self.raw), [self.raw.saved_tensors, *vars(self.raw).items()]
        return type(self.raw), [*map(self.saved, self._type.tensors + self._type.settings)]

    def rerun(self, grad_outputs: Gradients) -> Gradients:
        return nodes.rerun(self.raw, grad_outputs)

    def edge(self, output: int, slot: int) -> "Edge":
        return Edge(self, output, slot, self.shapes[output], self.input_shapes[slot] or ())


class Edge(NamedTuple):
    """The way of a gradient through a node, from one of its outputs to the input in `slot`."""

    node: Node
    output: int
    slot: int
    output_shape: Shape
    input_shape: Shape

    def axis(self, name: str = "dim") -> int:
        """A saved axis, of the input or the output, whichever has more."""
        return int(self.node.setting(name) % max(len(self.input_shape), len(self.output_shape), 1))


class NodeRun(NamedTuple):
    """A node's real backward: the gradients of its outputs, and those that it gave its inputs.

    Without `has_results`, those are only zeros of the right shapes.
    """

    node: Node
    grad_outputs: Gradients
    grad_inputs: Gradients
    has_results: bool = True

    def result(self, slot: int) -> Tensor | None:
        return (
            self.grad_inputs[slot] if self.has_results else self.again(self.grad_outputs, [slot])[0]
        )

    def again(self, grad_outputs: Gradients, slots: Sequence[int]) -> list[Tensor]:
        """What those slots would have got from other gradients, which the node may overwrite."""
        results, made = self.node.rerun(grad_outputs), []
        for slot in slots:
            result, real = results[slot], self.grad_inputs[slot]
            assert real is not None
            if result is None:
                result = torch.zeros(real.shape, dtype=real.dtype, device=real.device)
            # A custom backward may hand out one buffer each time.
            result = result.to_dense().sum_to_size(real.shape)
            made.append(result.to(real, copy=self.node.is_custom))
        return made

    @contextmanager
    def protected(self) -> Iterator[None]:
        """Around reruns. A custom backward may overwrite what it returned the first time."""
        given = self.grad_inputs if self.node.is_custom else ()
        real = [each for each in given if each is not None and not each.is_sparse]
        copies = [gradient.clone() for gradient in real]
        try:
            yield
        finally:
            for gradient, copy in zip(real, copies, strict=True):
                if 0 not in gradient.stride():
                    gradient.copy_(copy)
