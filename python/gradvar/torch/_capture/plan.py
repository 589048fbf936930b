"""Which nodes get a hook, and what each hook does. A plan is made once, and holds no tensor.

The walk stops at a node whose sample index only the real gradient can tell, and goes on from that
node's hook. Each stretch is a stage. Before a kept stage is used, its questions are asked again of
this pass's sizes, settings and indices, and it stands only if the answers fall out as they did.
"""

import itertools
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from gradvar.torch._capture import flow, layers, ops
from gradvar.torch._capture.graph import ROOT, AutogradGraph, Graph, Link, Output, Wiring
from gradvar.torch._capture.node import NoPerSampleGradient
from gradvar.torch._capture.sample_index import SampleIndex
from gradvar.torch._capture.walk import FALSE, LATE, NONE, SHARED, TRUE, Question, State, Walk

MOST_PLANS = 32
_MOST_DIRECT_USES = 2  # more, as in an unrolled loop, are better laid end to end


class Direct(NamedTuple):
    """A slot whose factors go straight to a parameter, by a descriptor."""

    slot: int
    descriptor: int  # its place among the walk's values
    leaf: int
    is_flipped: bool
    is_sole: bool  # as the parameter's use
    has_views: bool  # between the two, on which a user could hang a hook

    def unflipped(self, gradient: Tensor) -> Tensor:
        return gradient.t() if self.is_flipped else gradient


@dataclass
class Task:
    """What one node's hook does.

    Attributes:
        shared: the slots whose per-sample gradients it makes and delivers.
        delivered: those whose real gradient it delivers, with its sample index.
    """

    direct: list[Direct] = field(default_factory=list)
    shared: list[int] = field(default_factory=list)
    delivered: list[int] = field(default_factory=list)


class Stage(NamedTuple):
    """What the walk was given, and what that led to.

    Attributes:
        types: of the values that it added.
        additions: to the walk's tables.
        late: the vertices at which it stopped.
        refused: the leaves that a refusal has reached.
        latest: the sizes and values with which it last held, and its answers then. Empty if those
            came from saved tensors.
    """

    given: tuple[Any, ...]
    places: list[int]
    questions: list[Question]
    types: list[type]
    additions: tuple[dict[Any, Any], ...]
    tasks: dict[int, Task]
    late: list[int]
    refused: list[int]
    latest: list[Any]


class Plan:
    """For all graphs with one fingerprint. `readings` has what was found out about their losses."""

    def __init__(self, wiring: Wiring) -> None:
        self.wiring = wiring
        self.stages: list[Stage] = []
        self.readings: dict[Any, Any] = {}


_plans: OrderedDict[Any, Plan] = OrderedDict()
_lock = threading.Lock()


def plan_for(graph: AutogradGraph) -> Plan:
    """It also gives the graph its wiring."""
    with _lock:
        plan = _plans.pop(graph.fingerprint, None) or Plan(graph.new_wiring())
        _plans[graph.fingerprint] = plan
        if len(_plans) > MOST_PLANS:
            _plans.popitem(last=False)
    graph.wiring = plan.wiring
    return plan


def _propagate(walk: Walk, vertex: int, output: int, slot: int, state: State) -> State:
    return flow.propagate(walk.graph, vertex, output, slot, state)


def _flips(walk: Walk, vertex: int, slot: int) -> bool | None:
    flips = walk.graph.wiring.operations[vertex].flips
    return flips(walk.graph.node(vertex).edge(0, slot)) if flips else None


def _reshapes(walk: Walk, vertex: int, slot: int) -> bool:
    edge = walk.graph.node(vertex).edge(0, slot)
    return edge.input_shape != edge.output_shape


def _descriptor(
    walk: "PlannedWalk", vertex: int, slot: int, index: SampleIndex, is_flipped: bool
) -> layers.Descriptor | None:
    edge, of = walk.graph.node(vertex).edge(0, slot), walk.graph.wiring.operations[vertex].layer
    layer = of(edge) if of and walk.graph.is_real else None
    return layer and layers.descriptor(layer, edge.output_shape, index, walk.samples, is_flipped)


class PlannedWalk(Walk):
    """One pass's way through a plan. What it has to find out for itself becomes the plan."""

    def __init__(self, graph: Graph, plan: Plan) -> None:
        super().__init__(graph, plan.wiring.wanted_scope, _propagate)
        self.samples, self._plan = 0, plan
        self._kept, self.stages = plan.stages, list[Stage]()

    def advance(self, sent: Mapping[Link, State], claims: Mapping[Output, SampleIndex]) -> Stage:
        first, given = len(self.values), (*sent, None, *claims)
        places = [self.place_of(state) for state in (*sent.values(), *claims.values())]
        self.sent.update(zip(sent, places, strict=False))
        for (vertex, output), place in zip(claims, places[len(sent) :], strict=True):
            self.claims.setdefault(vertex, {})[output] = place
        stage = self._kept[len(self.stages)] if len(self.stages) < len(self._kept) else None
        if stage and (stage.given, stage.places) == (given, places) and self._holds(stage, first):
            for own, added in zip(self._tables(), stage.additions, strict=True):
                own.update(added)
        else:
            stage = self._new_stage(given, places, first, list(sent))
            self._kept, self._plan.stages = [], self.stages
        self.stages.append(stage)
        return stage

    def _tables(self) -> tuple[dict[Any, Any], ...]:
        return self.sent, self.arrived, self.answers

    def _holds(self, stage: Stage, first: int) -> bool:
        values, given, types = self.values, len(self.values), stage.types
        known = self.graph.sizes, self.samples, values[:]
        for earlier, answers in stage.latest[:1]:
            if earlier == known:
                values += answers
                self.places = dict(zip(values[::-1], range(len(values))[::-1], strict=True))
                return True
        holds = [*map(type, values[first:])] == types[: given - first]
        for function, where, operands, place, was_particular in stage.questions:
            if not holds:
                break
            answer, is_particular = self.evaluate(function, where, operands)
            if place == len(values):
                holds = type(answer) is types[place - first]
                self.places.setdefault(answer, place)
                values.append(answer)
            holds = holds and values[place] == answer and is_particular <= was_particular
        if not holds:
            del values[given:]
            self.places = {value: place for value, place in self.places.items() if place < given}
        elif not any(each.is_particular for each in stage.questions):
            stage.latest[:] = [(known, values[given:])]
        return holds

    def _new_stage(self, given: Any, places: list[int], first: int, sent: list[Link]) -> Stage:
        wiring, sizes = self.graph.wiring, [len(table) for table in self._tables()]
        self.questions = []
        self.go_on(wiring.target(link)[0] for link in sent)
        tasks = self._tasks(sent, [*itertools.islice(self.sent, sizes[0], None)])
        additions = tuple(
            dict(itertools.islice(table.items(), size, None))
            for table, size in zip(self._tables(), sizes, strict=True)
        )
        late = [
            vertex
            for vertex in additions[1]
            if wiring.operations[vertex] is ops.REENTRANT
            or any(
                link not in self.sent and wiring.target(link)[0] in self.scope
                for link in wiring.links(vertex)
            )
        ]
        refused = [
            vertex
            for vertex in additions[1]
            if vertex in wiring.leaves and isinstance(self.states(vertex)[0], NoPerSampleGradient)
        ]
        types = [*map(type, self.values[first:])]
        return Stage(given, places, self.questions, types, additions, tasks, late, refused, [])

    def is_settled(self, vertex: int) -> bool:
        """Whether its sample indices are all there is to know, so that it needs no delivery."""
        if vertex not in self.arrived or self.graph.wiring.is_weight[vertex]:
            return False
        return not any(place in (SHARED, LATE) for place in self.arrived[vertex].values())

    def _tasks(self, given: list[Link], found: list[Link]) -> dict[int, Task]:
        tasks: dict[int, Task] = defaultdict(Task)
        skipped = {ROOT}  # the views between a direct use and its parameter come after that use
        for number, (vertex, slot) in enumerate(given + found):
            place = self.sent[vertex, slot]
            if vertex in skipped:
                continue
            if place != SHARED:
                above = self.graph.wiring.target((vertex, slot))[0]
                if isinstance(self.values[place], SampleIndex) and not self.is_settled(above):
                    tasks[vertex].delivered.append(slot)
            elif number >= len(given) and (direct := self._direct(vertex, slot, skipped)):
                tasks[vertex].direct.append(direct)
            else:
                tasks[vertex].shared.append(slot)
        return dict(tasks)

    def _direct(self, vertex: int, slot: int, skipped: set[int]) -> Direct | None:
        wiring, is_flipped, is_reshaped, views = self.graph.wiring, False, False, []
        above = wiring.target((vertex, slot))[0]
        is_settled = self.is_settled(vertex) and self.arrived[vertex].keys() == {0}
        if not (wiring.is_weight[above] and is_settled):
            return None
        while above not in wiring.leaves:
            link = wiring.links(above)[0]
            if len(wiring.consumers[above]) > 1:
                return None
            flips = self.ask(_flips, self.kind_of(link), link)
            # A term can be the transpose of a reshaped parameter, but not the reverse.
            if flips == NONE or (flips == TRUE and is_reshaped):
                return None
            is_flipped ^= flips == TRUE
            is_reshaped |= flips == FALSE and self.ask(_reshapes, self.kind_of(link), link) == TRUE
            views.append(above)
            above = wiring.target(link)[0]
        if wiring.leaves[above] < 0 or len(wiring.consumers[above]) > _MOST_DIRECT_USES:
            return None
        operands = self.arrived[vertex][0], TRUE if is_flipped else FALSE
        descriptor = self.ask(_descriptor, self.kind_of((vertex, slot)), (vertex, slot), *operands)
        if descriptor == NONE:
            return None
        skipped.update(views)
        is_sole = len(wiring.consumers[above]) == 1
        return Direct(slot, descriptor, above, is_flipped, is_sole, bool(views))
