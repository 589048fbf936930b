"""What happens at a tap: from its tensors to the per-sample gradients of the results."""

import math
from collections import Counter
from collections.abc import Mapping

from torch import Tensor
from torch.fx import Node

from gradvar.torch._capture import direct, flow, loop, rules
from gradvar.torch._capture.compiled.operations import Link, adds_a_constant, name_of
from gradvar.torch._capture.compiled.program import Program
from gradvar.torch._capture.compiled.survey import Survey, Tap
from gradvar.torch._capture.compiled.values import Values
from gradvar.torch._capture.nodes import is_pointwise
from gradvar.torch._capture.owners import NOBODY, Owners
from gradvar.torch._capture.parts import Outer, Shared


class Reader:
    """For one run of a tap. `arrived` has the shared gradients that came from outside the graph."""

    def __init__(self, program: Program, survey: Survey, values: Values, samples: int) -> None:
        self._program, self._survey, self._values, self._samples = program, survey, values, samples
        self._is_linear = True

    def read(self, tap: Tap, arrived: Mapping[Node, Shared]) -> dict[int, Shared]:
        links, found = self._program.links, dict(arrived)
        users = Counter(link.source for node in tap.shared for link in links.get(node, ()))
        users.update(tap.results.values())
        for node in tap.shared:
            total = found.setdefault(node, Shared())
            for link in links.get(node, ()):
                if isinstance(owners := self._survey.states[link.source], Owners):
                    total.add(self._from_owned(link, node, owners))
                else:
                    total.add(self._from_shared(link, node, found[link.source]))
                    users[link.source] -= 1
                    if not users[link.source]:
                        del found[link.source]
                if "is_affine" not in link.call.meta:
                    link.call.meta["is_affine"] = adds_a_constant(
                        link.call, self._program.gradients
                    )
                self._is_linear &= not link.call.meta["is_affine"]
        for node in () if self._is_linear else tap.results.values():
            # A custom backward is traced into the graph, and need not be linear.
            found[node].flags.append(_falls_short(found[node], self._values[node].to_dense()))
        return {place: found[node] for place, node in tap.results.items()}

    def _from_owned(self, link: Link, node: Node, owners: Owners) -> Shared:
        gradient, samples = self._values[link.source], self._samples
        if owners.sole == NOBODY or not gradient.numel():
            return Shared([], [gradient.count_nonzero() > 0])
        edge, name = self._values.edge(link, node), link.operation
        weight = self._survey.weights.get(node)
        if weight and (built := direct.gradients_of(name, edge, gradient, owners, samples, weight)):
            return Shared(direct=[built])
        is_spread = is_pointwise(name) and math.prod(edge.input_shape) > gradient.numel()
        use = rules.Use(edge, gradient, owners, samples)
        if not is_spread and (shared := rules.factors_of(name, use)) is not None:
            return shared
        self._is_linear = False
        run = self._values.run(link, node, gradient)
        shared = loop.by_owner(run, {0: owners}, samples, [link.slot])[link.slot]
        shared.looped = shared.looped if owners.sole is None else None
        return shared

    def _from_shared(self, link: Link, node: Node, shared: Shared) -> Shared:
        result = Shared([], shared.flags, shared.looped, shared.direct)
        if not shared.parts:
            return result
        is_alike = self._values.shape(link.source) == self._values.shape(node)
        if name_of(link.call) == "where" and is_alike:  # it broadcasts over the samples
            result.parts = [Outer.of_stack(self._values.through(link, shared.stack()))]
            if flow.forms_too_much(shared.parts, result.parts):
                result.looped = result.looped or link.operation
            return result
        run = self._values.run(link, node, self._values.zeros(link.source))
        edge, pushed = run.edge(0, link.slot), Shared()
        is_spread = is_pointwise(link.operation) and (
            len(edge.input_shape) > len(edge.output_shape)
            or math.prod(edge.input_shape) > math.prod(edge.output_shape)
        )
        if is_spread or not flow.push(run, {0: shared}, link.slot, pushed):
            self._is_linear = False
            pushed = loop.by_stack(run, {0: shared.stack()}, [link.slot])[link.slot]
        result.parts = pushed.parts
        is_repeated = link.operation in flow.HEAVY and link.source in self._survey.mixed
        if is_repeated or flow.forms_too_much(shared.parts, pushed.parts):
            result.looped = result.looped or link.operation
        return result


def _falls_short(shared: Shared, real: Tensor) -> Tensor:
    parts = [Shared([part]).built() for part in (*shared.parts, *shared.direct)]
    total = sum((part.sum().reshape(real.shape) for part in parts), real.new_zeros(()))
    size = sum((part.squared_norms().sum().sqrt() for part in parts), real.new_zeros(()))
    return loop.falls_short(total, size, real)
