"""Following the owners through a backward graph before it runs, to find where its taps go."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from gradvar.torch._capture import flow, moves, probe
from gradvar.torch._capture.compiled.operations import Link
from gradvar.torch._capture.compiled.program import Program
from gradvar.torch._capture.compiled.values import Values
from gradvar.torch._capture.graph import REARRANGING, Weight
from gradvar.torch._capture.nodes import Unsupported, is_pointwise
from gradvar.torch._capture.owners import NOBODY, Owners, Shape, joined

# None stands for a gradient that mixes the samples, and a reason for one that is refused.
State = Owners | str | None

_SPREADING = {*REARRANGING, "Add", "Cat", "Stack"}


class Source(NamedTuple):
    """An input of the compiled graph that leads to a monitored parameter.

    `shape` is that of the parameter, if the input is no more than a cast or a reshape of it.
    """

    is_weight: bool
    shape: Shape | None


class Tap(NamedTuple):
    """Shared gradients that hang together, with the tensors from which their factors follow.

    Attributes:
        shared: in the graph's order.
        results: those that leave the graph, by their place among its outputs.
    """

    shared: list[Node]
    inputs: tuple[Node, ...]
    results: dict[int, Node]


class Survey:
    """For one set of shapes and owners.

    Attributes:
        weights: how a gradient becomes that of one parameter, for those that do so plainly.
        mixed: the shared gradients that look like those of activations, and not of weights.
        is_lasting: whether it holds for any values of the saved tensors.
    """

    def __init__(
        self,
        program: Program,
        values: Values,
        samples: int,
        arriving: Mapping[Node, State],
        sources: Mapping[int, Source],
    ) -> None:
        self._links, self._samples = program.links, samples
        self.states: dict[Node, State] = dict(arriving)
        results = {p: program.results[p] for p in sources if program.results[p] is not None}
        self._users: dict[Node, list[tuple[Node, Link]]] = defaultdict(list)
        self._leaving: dict[Node, list[Source]] = defaultdict(list)
        for place, node in results.items():
            self._leaving[node].append(sources[place])
        self.weights: dict[Node, Weight] = {}
        self._of_weights: set[Node] = set()
        needed = [n for n in reversed(self._links) if self._trace_back(n, values)]
        self._spread: set[Node] = set()
        self.mixed: set[Node] = set()
        for node in reversed(needed):
            self.states[node] = self._state_of(node, values)
        for node in results.values():  # such as zeros, for an input that is not used
            self.states.setdefault(node, Owners.nobody(node.meta["val"].ndim))
        self.results, self.is_lasting = results, not values.has_read
        self.taps = self._taps(program)

    def _trace_back(self, node: Node, values: Values) -> bool:
        """Whether a wanted result needs it. If so, this notes how near to a parameter it is."""
        users, leaving = self._users.get(node, []), self._leaving.get(node, [])
        if not users and not leaving:
            return False
        for link in self._links[node]:
            self._users[link.source].append((node, link))
        if all(source.is_weight for source in leaving) and all(
            user in self._of_weights and link.operation in _SPREADING for user, link in users
        ):
            self._of_weights.add(node)
        if len(users) + len(leaving) > 1:
            return True
        if leaving and leaving[0].shape is not None:
            self.weights[node] = Weight(leaving[0].shape, [1])
        elif users and (weight := self.weights.get(users[0][0])):
            user, link = users[0]
            if found := _before(weight, link, values.shape(node), values.shape(user)):
                self.weights[node] = found
                weight.uses[0] += link.operation == "Add" and link.occurrence > 0
        return True

    def _state_of(self, node: Node, values: Values) -> State:
        links = self._links[node]
        before = [self.states[link.source] for link in links]
        if reason := next((state for state in before if isinstance(state, str)), None):
            return reason
        owners = [state for state in before if isinstance(state, Owners)]
        if len(owners) < len(links):
            return self._after_mixing(node, values)
        try:
            moved = [self._moved(k, node, o, values) for k, o in zip(links, owners, strict=True)]
        except Unsupported as error:
            return str(error)
        if (state := joined(moved)) is None and all(moved):
            self.mixed.add(node)
        return state

    def _after_mixing(self, node: Node, values: Values) -> str | None:
        """A batch statistic shows as a sum over samples that is spread out over them again."""
        size, is_spread, meets_samples = math.prod(values.shape(node)), False, False
        for link in self._links[node]:
            if isinstance(state := self.states[link.source], Owners):
                meets_samples |= bool(state.axes)
            else:
                grows = is_pointwise(link.operation) and math.prod(values.shape(link.source)) < size
                is_spread |= grows or link.source in self._spread
        if is_spread:
            self._spread.add(node)
        if is_spread or meets_samples or any(k.source in self.mixed for k in self._links[node]):
            self.mixed.add(node)
        return flow.BATCH_NORM if is_spread and meets_samples else None

    def _moved(self, link: Link, node: Node, owners: Owners, values: Values) -> Owners | None:
        edge, name = values.edge(link, node), link.operation
        if owners.sole == NOBODY or 0 in edge.output_shape or 0 in edge.input_shape:
            return Owners.nobody(len(edge.input_shape))
        if "BatchNorm" in name and moves.uses_batch_statistics(edge.node):
            flow.refuse_batch_statistics({0: owners})
        is_entrywise = name != "Expand" and is_pointwise(name) and link.call is node
        if node in self._of_weights and name not in _SPREADING and not is_entrywise:
            if name == "Mm" and link.slot == 1 and flow.mistakes_features(owners):
                raise Unsupported(flow.FEATURES)
            return None
        move = moves.move_for(name)
        if move and self._samples > 1 and (moved := move(edge, owners)):
            return moved
        if owners.sole is not None:
            return Owners.along(owners.sole, 0, len(edge.input_shape))
        if name in flow.VALUE_FREE or is_pointwise(name) or node in self._of_weights:
            return None
        # Where samples mix they may always be said to, so that verdict is kept.
        if (link.source, owners.axes) in (mixing := node.meta.setdefault("mixing", set())):
            return None
        had_read, run = values.has_read, values.run(link, node, _noise(values.zeros(link.source)))
        found = probe.find_owners(run, {0: owners}, self._samples, [link.slot], not move)[link.slot]
        if found is None:
            mixing.add((link.source, owners.axes))
            values.has_read = had_read
        return found

    def _taps(self, program: Program) -> list[Tap]:
        groups: dict[Node, set[Node]] = {}
        pending = [(node, node) for node in self.results.values() if self.states[node] is None]
        while pending:
            node, user = pending.pop()
            if node not in groups:
                sources = (link.source for link in self._links.get(node, ()))
                pending += [(source, node) for source in sources if self.states[source] is None]
            own, other = groups.setdefault(node, {node}), groups[user]
            if own is not other:
                other |= own
                groups |= dict.fromkeys(own, other)
        order = {node: place for place, node in enumerate(program.gradients)}
        taps = []
        for group in {id(group): group for group in groups.values()}.values():
            shared = sorted(group, key=order.__getitem__)
            results = {place: node for place, node in self.results.items() if node in group}
            inputs = list(results.values())
            for link in (link for node in shared for link in self._links.get(node, ())):
                inputs += [] if link.source in group else [link.source]
                inputs += [n for n in link.call.all_input_nodes if _is_data(n, program)]
            taps.append(Tap(shared, tuple(dict.fromkeys(inputs)), results))
        return taps


def _before(weight: Weight, link: Link, shape: Shape, after: Shape) -> Weight | None:
    """For the source of a link whose result is `weight`'s gradient."""
    name = link.operation
    is_added = name == "Add" and shape == after and link.saved.get("alpha", 1) == 1
    if name in moves.COPIES or is_added or (name in moves.RESHAPES and not weight.is_flipped):
        return weight
    if len(shape) == 2 and (name == "T" or link.saved.get("dims") == [1, 0]):
        return weight._replace(is_flipped=not weight.is_flipped) if name != "Flip" else None
    return None


def _is_data(node: Node, program: Program) -> bool:
    """A tensor that is no gradient, and cannot be made again from nothing as zeros can."""
    is_tensor = isinstance(node.meta.get("val"), Tensor)
    is_made = node.target is torch.ops.aten.full.default
    return is_tensor and node not in program.gradients and not is_made


def _noise(like: Tensor) -> Tensor:
    generator = torch.Generator(like.device).manual_seed(0)  # not the user's stream
    return torch.randn(like.shape, generator=generator, device=like.device).to(like.dtype)
