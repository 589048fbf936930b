"""The one walk, which takes sample indices through a graph from its outputs towards its leaves.

It decides nothing by itself. It asks questions, each once for all vertices of a kind, and goes by
which answers are equal. So a plan can keep its result, and check it by asking the same again.
"""

import enum
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from gradvar.torch._capture.graph import Graph, Link, Output, Scope
from gradvar.torch._capture.node import NoPerSampleGradient
from gradvar.torch._capture.sample_index import Mixed, SampleIndex


class Mark(enum.Enum):
    SHARED = "the gradient mixes the samples, so their gradients travel in its place"
    LATE = "only the real gradient can tell"


State = SampleIndex | Mark | NoPerSampleGradient
Move = Callable[["Walk", int, int, int, Any], State]  # vertex, output, slot

# A walk refers to a value by its place in `values`, which start with these.
CONSTANTS = (None, False, True, Mark.SHARED, Mark.LATE)
NONE, FALSE, TRUE, SHARED, LATE = range(len(CONSTANTS))


class Question(NamedTuple):
    """function(walk, *where, *operands), with `where` starting at a vertex if it is not empty.

    It is `particular` if it read a saved tensor, and so may hold for that vertex alone.
    """

    function: Callable[..., Any]
    where: tuple[int, ...]
    operands: tuple[int, ...]
    answer: int
    is_particular: bool


def joined(_: "Walk", one: State, other: State) -> State:
    """For the sum of two gradients."""
    if isinstance(one, SampleIndex) and isinstance(other, SampleIndex):
        try:
            return one.joined(other)
        except Mixed:
            return Mark.LATE  # a move may name a sample for a zero
    refusals = (each for each in (one, other) if isinstance(each, NoPerSampleGradient))
    return next(refusals, Mark.SHARED if Mark.SHARED in (one, other) else Mark.LATE)


def filled(walk: "Walk", state: State, claim: State) -> State:
    """A claim holds for the entries to which no consumer gives a sample."""
    if not isinstance(state, SampleIndex):
        return state
    both = joined(walk, state, claim)
    return both if isinstance(both, SampleIndex) else state


class Walk:
    """It goes as far as it can each time that it is given something.

    Attributes:
        sent: the state of each link's gradient.
        arrived: the states of each vertex's outputs, once all its consumers have sent theirs.
        questions: all that it has asked, in turn.
    """

    def __init__(
        self, graph: Graph, scope: Scope, move: Move, join: Callable[..., State] = joined
    ) -> None:
        self.graph, self.scope, self._move, self._join = graph, scope, move, join
        self.values: list[Any] = list(CONSTANTS)
        self.places: dict[Any, int] = {value: place for place, value in enumerate(CONSTANTS)}
        self.answers: dict[Any, int] = {}
        self.questions: list[Question] = []
        self.claims: dict[int, dict[int, int]] = {}
        self.sent: dict[Link, int] = {}
        self.arrived: dict[int, dict[int, int]] = {}

    def place_of(self, value: Any) -> int:
        if (place := self.places.setdefault(value, len(self.values))) == len(self.values):
            self.values.append(value)
        return place

    def evaluate(
        self, function: Callable[..., Any], where: tuple[int, ...], operands: tuple[int, ...]
    ) -> tuple[Any, bool]:
        """A question's answer, and whether it is particular."""
        values = [self.values[place] for place in operands]
        if not where:
            return function(self, *values), False
        node = self.graph.node(where[0])
        was_read, node.was_read = node.was_read, False
        answer, is_particular = function(self, *where, *values), node.was_read
        node.was_read |= was_read
        return answer, is_particular

    def ask(
        self, function: Callable[..., Any], kind: Any, where: tuple[int, ...], *operands: int
    ) -> int:
        """`kind` is all that the answer takes from `where`, unless it is particular."""
        if (place := self.answers.get(key := (function, kind, operands))) is None:
            answer, is_particular = self.evaluate(function, where, operands)
            place = self.place_of(answer)
            self.questions.append(Question(function, where, operands, place, is_particular))
            if not is_particular:
                self.answers[key] = place
        return place

    def kind_of(self, link: Link) -> Any:
        wiring = self.graph.wiring
        above, output = wiring.target(link)
        about = wiring.is_weight[above], wiring.takes_data[above]
        return wiring.kinds[link[0]], link[1], wiring.kinds[above], output, about

    def states(self, vertex: int) -> dict[int, State]:
        return {output: self.values[place] for output, place in self.arrived[vertex].items()}

    def start(self, claims: Mapping[Output, SampleIndex]) -> "Walk":
        """From these alone."""
        for (vertex, output), index in claims.items():
            self.claims.setdefault(vertex, {})[output] = self.place_of(index)
        self.go_on(self.claims)
        del self._move, self._join, self.answers, self.questions  # which may hold its owner
        return self

    def go_on(self, vertices: Iterable[int]) -> None:
        pending = [vertex for vertex in vertices if vertex in self.scope]
        sources, sent = self.graph.wiring.sources, self.sent
        while pending:
            vertex = pending.pop()
            if vertex in self.arrived or not all(map(sent.__contains__, self.scope[vertex][::-1])):
                continue
            states = self.arrived[vertex] = self._gathered(vertex)
            slots = {s: up[0] for s, up in enumerate(sources[vertex]) if up and up[0] in self.scope}
            leaving = [self._leaving(vertex, slot, states) for slot in slots]
            if LATE not in leaving:
                sent.update(zip([(vertex, slot) for slot in slots], leaving, strict=True))
                pending += slots.values()

    def _both(self, one: int | None, other: int) -> int:
        return other if one is None or one == other else self.ask(self._join, None, (), one, other)

    def _gathered(self, vertex: int) -> dict[int, int]:
        states: dict[int, int] = {}
        for link in self.scope[vertex]:
            output = self.graph.wiring.target(link)[1]
            states[output] = self._both(states.get(output), self.sent[link])
        for output, claim in self.claims.get(vertex, {}).items():
            states[output] = self.ask(filled, None, (), states.get(output, claim), claim)
        return states

    def _leaving(self, vertex: int, slot: int, states: Mapping[int, int]) -> int:
        kind, total = self.kind_of((vertex, slot)), None
        if LATE in states.values():
            return LATE
        for output, state in states.items():
            moved = self.ask(self._move, (kind, output), (vertex, output, slot), state)
            total = self._both(total, moved)
        assert total is not None
        return total
