"""One forward pass, with hooks on its graph that collect each parameter's per-sample gradients.

Hooks refer to no node, or the graph could never be freed.
"""

import functools
import operator
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gradvar._core import from_array
from gradvar.per_sample import PerSampleGradients
from gradvar.torch import _rules
from gradvar.torch._graph import Graph, Route, shape_of
from gradvar.torch._probe import Anchor, SampleAxis, along, find_sample_axes

_KEPT_PROBES = 256

UNSEEN = (
    "part of the gradient does not come through the model's outputs, as with a weight penalty in "
    "the loss or a use outside the model's forward(); use the optimizer's weight decay, or move "
    "that use into the model"
)


class Refusal(RuntimeError):
    def __init__(self, reasons: Mapping[str, str]) -> None:
        """From the reason for each parameter. It names all that share the first one."""
        reason = next(iter(reasons.values()))
        names = sorted(name for name in reasons if reasons[name] == reason)
        listed = ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")
        super().__init__(
            f"no per-sample gradients for {listed}: {reason}. Or leave out these parameters"
        )


class OwnPasses:
    """Marks the backward passes that gradvar runs for itself, which its hooks must ignore.

    It is one count for all threads, because autograd runs a GPU's hooks on a thread of its own.
    """

    def __init__(self) -> None:
        self.depth = 0
        self._lock = threading.RLock()

    @contextmanager
    def running(self) -> Iterator[None]:
        with self._lock:
            self.depth += 1
            try:
                yield
            finally:
                self.depth -= 1


@dataclass
class Collected:
    """What the backward pass has brought for one parameter so far."""

    gradients: list[PerSampleGradients] = field(default_factory=list)
    # What the graph's own nodes passed on, to be compared with what arrives at the parameter.
    sums: list[Tensor] = field(default_factory=list)
    unexplained: list[Tensor] = field(default_factory=list)
    spread: Tensor | float = 0  # how far rounding can take the general route's sum
    taken: bool = False
    failure: str | None = None


def differs(arrived: Tensor, parts: Sequence[Tensor], spread: Tensor | float = 0) -> list[Tensor]:
    """Nothing if `arrived` is plainly the sum of the parts; else a flag, left on the device."""
    if len(parts) == 1 and parts[0].data_ptr() == arrived.data_ptr():
        return []
    if not parts:
        return [arrived.count_nonzero() > 0]
    gap = arrived.to(torch.promote_types(arrived.dtype, torch.float32), copy=True)
    for part in parts:
        gap -= part.sum_to_size(arrived.shape)
    coarsest = max(torch.finfo(t.dtype).eps for t in (arrived, *parts))
    size = sum(torch.linalg.vector_norm(part, dtype=gap.dtype) for part in parts)
    return [torch.linalg.vector_norm(gap) > 8 * coarsest * size + spread]


class Trace:
    def __init__(
        self,
        anchors: Sequence[Anchor],
        samples: int,
        parameters: Mapping[str, Tensor],
        own: OwnPasses,
        probes: dict[Any, Any],
        inputs: Sequence[Tensor] = (),
    ) -> None:
        """`probes` keeps what was found for each structure and shape of graph."""
        self.samples = samples
        self._own = own
        graph = Graph([anchor.tensor for anchor in anchors], inputs)
        # An output that feeds another one gets its gradient through that one too.
        anchors = [a for a in anchors if a.tensor.grad_fn not in graph.consumers]
        used = {name: p for name, p in parameters.items() if id(p) in graph.leaves}
        self.collected = {name: Collected() for name in used}
        # The graph keeps its trace alive, down to the nodes that feed the parameters.
        for parameter in used.values():
            graph.consumers[graph.leaves[id(parameter)]][0][0].metadata[id(self)] = self

        routes = {name: graph.routes(graph.leaves[id(p)]) for name, p in used.items()}
        ends = [route.node for found in routes.values() for route in found or ()]
        onward = {node: graph.routes(node) for node in ends if node.name() == "EmbeddingBackward0"}
        ends += [route.node for found in onward.values() for route in found or ()]
        norms = [
            n
            for n in graph.nodes
            if "BatchNorm" in type(n).__name__ and getattr(n, "_saved_training", False)
        ]
        with own.running():
            where = self._sample_axes(graph, anchors, list(dict.fromkeys(ends + norms)), probes)
            if samples > 1 and (failure := _objection(where, norms, routes)):
                for collected in self.collected.values():
                    collected.failure = failure
                return
            general = {}
            for name, parameter in used.items():
                if not self._attach(
                    name, graph, graph.leaves[id(parameter)], routes[name], onward, where
                ):
                    general[name] = parameter
        for anchor in anchors if general else ():
            self._attach_general(anchor, general)

    def _sample_axes(
        self, graph: Graph, anchors: Sequence[Anchor], nodes: list[Any], probes: dict[Any, Any]
    ) -> dict[Any, Any]:
        key = (
            graph.structure,
            tuple(map(shape_of, nodes)),
            tuple((a.tensor.shape, a.axis) for a in anchors),
        )
        axes = probes.get(key)
        if axes is None and nodes:
            axes, lasting = find_sample_axes(anchors, nodes, self.samples)
            if len(probes) >= _KEPT_PROBES:
                del probes[next(iter(probes))]
            if lasting:
                probes[key] = axes
        return dict(zip(nodes, axes or (), strict=True))

    def _attach(
        self,
        name: str,
        graph: Graph,
        leaf: Any,
        routes: list[Route] | None,
        onward: Mapping[Any, list[Route] | None],
        where: Mapping[Any, SampleAxis | None],
    ) -> bool:
        """Hooks a parameter's uses, if a rule covers every one of them."""

        def rule_for(route: Route) -> _rules.Build | None:
            axis, kind = where[route.node], route.node.name()
            if axis is None:
                return None
            use = _rules.Use(route.node, route.slot, axis, shape_of(route.source), route.transposed)
            return _rules.RULES[kind](use)

        if routes is None:
            return False
        builds: list[tuple[Any, int, Any]] = []
        shared = {leaf}  # the nodes that all samples' gradients flow into together
        for route in routes:
            shared.update(route.through)
            later = onward.get(route.node)
            if where[route.node] is not None or not later or route.transposed or route.reshaped:
                builds.append((route.node, route.slot, rule_for(route)))
                continue
            shared.add(route.node)
            for step in later:
                shared.update(step.through)
                rows = rule_for(step)
                builds.append(
                    (step.node, step.slot, rows and _rules.after_shared_lookup(route.node, rows))
                )
        # Views could give two uses different matrix shapes, which cannot be added as factors.
        reshaped_twice = len(routes) > 1 and any(route.reshaped for route in routes)
        if reshaped_twice or any(build is None for *_, build in builds):
            return False

        collected = self.collected[name]
        for node, slot, build in builds:
            node.register_hook(functools.partial(_collect, self._own, collected, slot, [build]))
        for node in shared:
            passed = collected.sums if node is leaf else []
            for consumer, slot in graph.consumers[node]:
                consumer.register_hook(functools.partial(_note_passed, self._own, passed, slot))
            if node is not leaf:
                node.register_prehook(
                    functools.partial(_compare_arrived, self._own, collected, passed)
                )
        return True

    def _attach_general(self, anchor: Anchor, parameters: Mapping[str, Tensor]) -> None:
        """One backward pass per sample, just before the real one."""
        own, collected, axis = self._own, self.collected, anchor.axis
        output = anchor.tensor.output_nr
        tensors = (anchor.tensor, *parameters.values())
        is_coarse = (
            torch.is_autocast_enabled(anchor.tensor.device.type)
            or min(t.element_size() for t in tensors) < 4
        )
        rounding = (2e-2 if is_coarse else 1e-4) * self.samples**0.5

        def hook(arriving: Sequence[Tensor | None]) -> None:
            gradient = arriving[output]
            if own.depth or gradient is None:
                return
            edge = torch.autograd.graph.GradientEdge(torch._C._current_autograd_node(), output)
            try:
                with own.running():
                    stacks = _one_by_one(edge, gradient, axis, list(parameters.values()))
            except RuntimeError as error:  # the user's own backward pass must still go on
                for name in parameters:
                    collected[name].failure = f"one backward pass per sample failed ({error})"
                return
            for name, stack in zip(parameters, stacks, strict=True):
                collected[name].gradients.append(from_array(stack, name))
                collected[name].sums.append(stack.sum(0))
                collected[name].spread = collected[
                    name
                ].spread + rounding * torch.linalg.vector_norm(stack)

        assert anchor.tensor.grad_fn is not None
        anchor.tensor.grad_fn.register_prehook(hook)

    def reason_against(self, name: str) -> str | None:
        """Why this pass can give nothing for the parameter, if that is known."""
        return self.collected[name].failure if name in self.collected else None

    def take(
        self, name: str, parameter: Tensor, arrived: Tensor
    ) -> tuple[PerSampleGradients, list[Tensor]] | None:
        """A parameter's gradients and flags that are set if they fall short of `arrived`.

        None if this pass has brought nothing for it.
        """
        collected = self.collected.get(name)
        if collected is None or collected.taken or collected.failure or not collected.gradients:
            return None
        shape = (self.samples, *parameter.shape)
        total = functools.reduce(
            operator.add, (part._reshaped(shape) for part in collected.gradients)
        )
        flags = collected.unexplained + differs(arrived, collected.sums, collected.spread)
        for values in (collected.gradients, collected.sums, collected.unexplained):
            values.clear()
        collected.spread, collected.taken = 0, True
        return total, flags


def _objection(
    where: Mapping[Any, SampleAxis | None],
    norms: list[Any],
    routes: Mapping[str, list[Route] | None],
) -> str | None:
    """Why the graph's samples cannot be told apart, if so."""

    def is_on_axis_1(node: Any) -> bool:
        axis = where[node]
        return axis is not None and axis.axis == 1

    # Instance normalisation is a batch normalisation with the samples among the channels.
    if not all(map(is_on_axis_1, norms)):
        return "BatchNorm in training mode mixes the samples; use eval mode or GroupNorm"
    for route in (route for found in routes.values() for route in found or ()):
        is_weight = (route.node.name(), route.slot) in (("MmBackward0", 1), ("AddmmBackward0", 2))
        if is_weight and is_on_axis_1(route.node):
            return (
                "the output axis that was taken for the samples holds a layer's features; "
                "have the model return its samples on batch_axis"
            )
    return None


def _one_by_one(edge: Any, gradient: Tensor, axis: int, parameters: list[Tensor]) -> list[Tensor]:
    indices = torch.arange(gradient.shape[axis], device=gradient.device)
    stacks = [p.new_zeros(len(indices), *p.shape) for p in parameters]
    for sample in range(len(indices)):
        own_part = gradient * along(indices == sample, gradient, axis)
        parts = torch.autograd.grad(
            [edge], parameters, [own_part], retain_graph=True, allow_unused=True
        )
        for stack, part in zip(stacks, parts, strict=True):
            if part is not None:
                stack[sample] = part.to_dense()
    return stacks


def _collect(
    own: OwnPasses,
    collected: Collected,
    slot: int,
    build: list[_rules.Build],
    leaving: Sequence[Tensor | None],
    arriving: Sequence[Tensor],
) -> None:
    # A pass that only wants the gradient of the inputs leaves nothing in the parameter's slot.
    if not own.depth and leaving[slot] is not None and build:
        with torch.no_grad():  # popping lets go of the activations
            collected.gradients.append(build.pop()(arriving[0].detach()))


def _note_passed(
    own: OwnPasses, passed: list[Tensor], slot: int, leaving: Sequence[Tensor | None], _: Any
) -> None:
    if not own.depth and (gradient := leaving[slot]) is not None:
        passed.append(gradient.detach())


def _compare_arrived(
    own: OwnPasses, collected: Collected, passed: list[Tensor], arriving: Sequence[Tensor | None]
) -> None:
    if not own.depth and arriving[0] is not None:
        collected.unexplained += differs(arriving[0].detach(), passed)
        passed.clear()
