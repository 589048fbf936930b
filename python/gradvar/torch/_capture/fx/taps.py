"""The walk through a compiled graph, which is over before that runs, and what its taps then do."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, fx

from gradvar.torch._capture import flow, loop, probe
from gradvar.torch._capture.flow import Delivery, Outcome
from gradvar.torch._capture.fx.graph import CompiledGraph
from gradvar.torch._capture.fx.operations import adds_a_constant
from gradvar.torch._capture.fx.program import Program
from gradvar.torch._capture.graph import ROOT, Link, Output
from gradvar.torch._capture.node import NodeRun, NoPerSampleGradient, as_refusal
from gradvar.torch._capture.parts import PerSample
from gradvar.torch._capture.plan import Plan, Stage
from gradvar.torch._capture.run import Run
from gradvar.torch._capture.sample_index import SampleIndex
from gradvar.torch._capture.walk import Mark, State

if TYPE_CHECKING:
    from gradvar.torch._capture.backward import Backward


class Tap(NamedTuple):
    """Shared gradients that hang together, with the tensors from which their factors follow.

    Attributes:
        vertices: those that have them, and those that feed them, in order. The leaves are apart.
        is_linear: false where a custom backward may have been traced into the graph.
    """

    vertices: list[int]
    leaves: list[int]
    inputs: tuple[fx.Node, ...]
    is_linear: bool


class Taps(NamedTuple):
    """For one result of the walk. `pooled` are the vertices that lie behind a batch statistic."""

    taps: list[Tap]
    mixed: set[int]
    pooled: set[int]


class CompiledRun(Run):
    graph: CompiledGraph
    sees_gradients = False

    def __init__(self, backward: "Backward", graph: CompiledGraph, plan: Plan) -> None:
        super().__init__(backward, graph, plan)
        self._late: list[int] = []

    def advance(
        self, sent: dict[Link, State], vertex: int, claims: Mapping[Output, SampleIndex]
    ) -> Stage:
        stage = super().advance(sent, vertex, claims)
        self._late += stage.late
        return stage

    def taps(
        self, program: Program, roots: Mapping[int, Delivery], claims: Mapping[Output, SampleIndex]
    ) -> Taps:
        self.start(roots, claims)
        while self._late:
            vertex = self._late.pop()
            self.advance(
                {(vertex, s): self._probed(vertex, s) for s in self.wanted(vertex)}, vertex, {}
            )
        stages = self.walk.stages
        kept: tuple[list[Stage], Taps] | None = self.plan.readings.get(Taps)
        if not kept or [*map(id, kept[0])] != [*map(id, stages)]:
            mixed, pooled = self._mixing()
            taps = Taps(self._grouped(program, pooled), mixed, pooled)
            kept = self.plan.readings[Taps] = stages, taps
        self.graph.mixed = kept[1].mixed
        return kept[1]

    def _probed(self, vertex: int, slot: int) -> State:
        """With noise, since there is no gradient yet. Where samples mix they may always be said to,
        so that verdict is kept."""
        index, operation = self.walk.states(vertex)[0], self.wiring.operations[vertex]
        if not isinstance(index, SampleIndex) or operation.is_pointwise:
            return Mark.SHARED
        state = flow.propagate(self.graph, vertex, 0, slot, index)
        mixing = self.graph.layout.mixing
        if state is not Mark.LATE or (vertex, index.axes) in mixing:
            return Mark.SHARED if state is Mark.LATE else state
        like = self.graph.values.zeros(self.graph.layout.vertices[vertex].gradient)
        generator = torch.Generator(like.device).manual_seed(0)  # not the user's stream
        noise = torch.randn(like.shape, generator=generator, device=like.device).to(like.dtype)
        try:
            run, count = self._run_of(vertex, noise), self.backward.count
            found = probe.sample_indices(
                run, {0: index}, count, [slot], learn=not operation.move, is_head=False
            )
        except NoPerSampleGradient as error:
            return as_refusal(error)
        if found[slot] is None:
            mixing.add((vertex, index.axes))
        return found[slot] or Mark.SHARED

    def _run_of(self, vertex: int, gradient: Tensor) -> NodeRun:
        vertices, zeros = self.graph.layout.vertices, self.graph.values.zeros
        results = [up and zeros(vertices[up[0]].gradient) for up in self.wiring.sources[vertex]]
        return NodeRun(self.graph.node(vertex), [gradient], results, has_results=False)

    def _mixing(self) -> tuple[set[int], set[int]]:
        """A batch statistic shows as a sum over samples that is spread out over them again."""
        mixed, spread, pooled = set[int](), set[int](), set[int]()
        for vertex in (v for v in self.wiring.order[1:] if v in self.walk.arrived):
            users = [user for user, _ in self.wiring.consumers[vertex] if user != ROOT]
            shared = [user for user in users if not self.walk.is_settled(user)]
            states = (self.walk.states(user)[0] for user in users if user not in shared)
            meets_samples = bool(shared) and any(
                isinstance(s, SampleIndex) and s.axes for s in states
            )
            size = math.prod(self.graph.shape((vertex, 0)))
            pointwise = (user for user in shared if self.wiring.operations[user].is_pointwise)
            grows = any(math.prod(self.graph.shape((user, 0))) < size for user in pointwise)
            if grows or spread.intersection(shared):
                spread.add(vertex)
            is_conflict = self.walk.states(vertex)[0] is Mark.LATE
            if vertex in spread or meets_samples or is_conflict or mixed.intersection(shared):
                mixed.add(vertex)
            if (vertex in spread and meets_samples) or pooled.intersection(users):
                pooled.add(vertex)
        return mixed, pooled

    def _grouped(self, program: Program, pooled: set[int]) -> list[Tap]:
        wiring, is_settled = self.wiring, self.walk.is_settled
        groups: dict[int, set[int]] = {}
        pending = [
            (leaf, leaf)
            for leaf in wiring.leaves
            if leaf in self.walk.arrived and leaf not in pooled and not is_settled(leaf)
            if not isinstance(self.walk.states(leaf)[0], NoPerSampleGradient)
        ]
        while pending:
            vertex, above = pending.pop()
            if vertex not in groups and not is_settled(vertex):
                pending += [(user, vertex) for user, _ in wiring.consumers[vertex] if user != ROOT]
            own, other = groups.setdefault(vertex, {vertex}), groups[above]
            if own is not other:
                other |= own
                groups |= dict.fromkeys(own, other)
        return [self._tap(program, each) for each in {id(g): g for g in groups.values()}.values()]

    def _tap(self, program: Program, group: set[int]) -> Tap:
        wiring, is_linear = self.wiring, True
        inner, leaves, inputs = list[int](), list[int](), list[fx.Node]()
        for vertex in sorted(group, key=wiring.rank.__getitem__):
            gradient, _, step = self.graph.layout.vertices[vertex]
            operation, is_settled = wiring.operations[vertex], self.walk.is_settled(vertex)
            (leaves if vertex in wiring.leaves else inner).append(vertex)
            if is_settled or vertex in wiring.leaves:
                inputs.append(gradient)
            if step:
                inputs += [each for each in step.call.all_input_nodes if _is_data(each, program)]
                rule = (operation.layer or operation.factors) if is_settled else operation.push
                is_linear &= bool(rule) and not adds_a_constant(step.call, program.gradients)
        return Tap(inner, leaves, tuple(dict.fromkeys(inputs)), is_linear)

    def read(self, tap: Tap) -> dict[int, Outcome]:
        """For each of its leaves, from the graph's `values`."""
        values, vertices, found = self.graph.values, self.graph.layout.vertices, {}
        for vertex in (each for each in tap.vertices if each in self.tasks):
            self.finish(vertex, self._run_of(vertex, values[vertices[vertex].gradient]), {})
        for leaf in tap.leaves:
            found[leaf] = outcome = self.arrivals(leaf, {0: None})[0]
            if not tap.is_linear and isinstance(outcome, PerSample):
                outcome.flags.append(
                    _falls_short(outcome, values[vertices[leaf].gradient].to_dense())
                )
        return found


def _is_data(node: fx.Node, program: Program) -> bool:
    """A tensor that is no gradient, and cannot be made again from nothing as zeros can."""
    is_tensor = isinstance(node.meta.get("val"), Tensor)
    is_made = node.target is torch.ops.aten.full.default
    return is_tensor and node not in program.gradients and not is_made


def _falls_short(gradients: PerSample, real: Tensor) -> Tensor:
    parts = [PerSample([part]).built() for part in gradients.parts]
    total = sum((part.sum().reshape(real.shape) for part in parts), real.new_zeros(()))
    size = sum((part.squared_norms().sum().sqrt() for part in parts), real.new_zeros(()))
    return loop.falls_short(total, size, real)
