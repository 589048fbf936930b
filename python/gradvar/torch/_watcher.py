"""The part of a Monitor that is hooked into the model and into PyTorch.

Those hold the `Watcher`, and never the Monitor. So the Monitor ends with the user's last reference.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from gradvar.torch._capture import Calls, as_refusal, tensors_in, watch_forward
from gradvar.torch._compat import compiler, engine, hooks, uncompiled
from gradvar.torch._functional import this_thread, unwrapped, version_objection
from gradvar.torch._optimizer import Scales
from gradvar.torch._parallel import layouts_in, objection_to
from gradvar.torch._pass import Options, Setup
from gradvar.torch._ranks import Ranks
from gradvar.torch._selection import Selection
from gradvar.torch._sketches import names_of
from gradvar.torch._step import Step

_COMPILED_AUTOGRAD = (
    "compiled autograd cannot run the hooks that follow the samples; set "
    "torch._dynamo.config.compiled_autograd = False"
)
# Passes may begin on several threads, and the first adds the hooks that all need.
_beginning = threading.RLock()


def _is_users_pass() -> bool:
    return not this_thread.is_own and not engine.is_transformed()


class _Hook(hooks.Onlooker):
    """Tells the watcher of a call. Stored models may have one that does nothing."""

    __module__ = "gradvar.torch._monitor"  # as those name it

    def __init__(self, note: Callable[[Any, Any, Any], None] | None = None) -> None:
        self._note = note

    @uncompiled
    def __call__(self, _: nn.Module, *call: Any) -> None:
        if self._note is None:  # a stored model may also have it as a pre-hook
            return
        if not torch.compiler.is_compiling():
            self._note(*call)
        elif torch.compiler.is_dynamo_compiling() and torch.is_grad_enabled():
            # As a list, since the result's own containers are filled only afterwards.
            later = functools.partial(self._note, call[0], call[1], [*tensors_in(call[2])])
            compiler.after_the_graph.register_hook(later)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, ()


class Watcher:
    """Nothing in here raises in the user's forward or backward pass.

    Attributes:
        step: None unless this one is measured.
        proved: see `Setup`.
    """

    def __init__(
        self,
        model: nn.Module,
        parameters: Any,
        optimizer: Any,
        power: float,
        options: Options,
        batch_axis: int | None,
        samples: Callable[..., Any] | None,
        ranks: Ranks,
    ) -> None:
        self.selection = Selection(model, parameters, optimizer, self._on_gradient, self._on_unit)
        if options.sketch:
            names_of(self.selection.latest)  # two of one name fail here, and not in a step
        self.options, self.ranks = options, ranks
        self._model, self._optimizer, self._power = unwrapped(model), optimizer, power
        self.calls = Calls(self._model, batch_axis, samples)
        self.step: Step | None = None
        self.proved: set[Any] = set()
        self.pauses, self.is_closed = 0, False
        self._is_dropped = False
        self._has_a_rank_dropped: bool | None = None  # None until this pass has asked them
        # It stays through skipped steps, or compiled code would come in two versions.
        self._hooks = ExitStack()
        self._hooks.enter_context(hooks.after_forward(self._model, _Hook(self._after_forward)))
        self._hooks.enter_context(compiler.retraced(self._model))
        ranks.announce()

    def begin(self, is_measured: bool) -> None:
        """A new step."""
        self.step, is_measured = None, is_measured and not self.is_closed
        engine.listen(self, is_measured)
        self.selection.unwatch(but_latest=is_measured)
        if is_measured:
            optimizer, selection = self._optimizer, self.selection
            scales = None if optimizer is None else Scales(optimizer, self._power, selection)
            self.step = Step(Setup(self.options, selection, self.calls, scales, self.proved))

    def close(self) -> None:
        self.is_closed = True
        self._hooks.close()
        self.ranks.withdraw()
        self.begin(False)

    def drop(self) -> None:
        """A garbage collector calls it, on each rank at another time. The ranks of a sharded model
        wait for each other in every pass, so they go on until they have agreed to stop."""
        self._is_dropped = True
        if not (self.step and layouts_in(self._model)):
            self.close()

    def _close_if_dropped(self, step: Step) -> None:
        if self._has_a_rank_dropped or (self._is_dropped and step.objection):
            self.close()

    def _after_forward(self, arguments: Any, keywords: Any, result: Any) -> None:
        is_live = self.step and torch.is_grad_enabled() and _is_users_pass()
        if is_live and not torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
            self.calls.note(self._model, arguments, keywords, result, bool(self.pauses))

    def before_backward(self, request: engine.Request, around: ExitStack) -> None:
        if (step := self.step) is None or not _is_users_pass():
            return
        try:
            with _beginning:
                self._enter(step, request, around)
        except Exception as error:
            step.fail(as_refusal(error))

    def _enter(self, step: Step, request: engine.Request, around: ExitStack) -> None:
        if running := step.running:  # a reentrant checkpoint's, say
            return step.join(running, request, around)
        if self.pauses or not (parameters := self.selection.watch()):
            return
        if request.inputs and not {*map(id, request.inputs)} & {*map(id, parameters.values())}:
            return
        layouts = self.selection.layouts
        if layouts:
            self._has_a_rank_dropped = None
            around.callback(self._close_if_dropped, step)
        merged = self.ranks.in_backward(is_sharded=bool(layouts)), self.ranks.is_default
        step.objection = (
            step.objection
            or version_objection()
            or (_COMPILED_AUTOGRAD if compiler.compiles_autograd() else None)
            or objection_to(self._model, parameters, layouts, *merged)
        )
        if not step.objection:
            step.enter(request, parameters, around)

    def before_function(
        self, metadata: dict[Any, Any], arguments: Sequence[Any], around: ExitStack
    ) -> None:
        if not (self.pauses or self.options.by_batches or engine.is_transformed()):
            watch_forward(metadata, arguments, self.selection.is_chosen, around)

    @uncompiled
    def _on_unit(self, unit: Any, is_over: bool) -> None:
        layouts = {n: each for n, each in self.selection.layouts.items() if each.unit is unit}
        if not (self.step and layouts and (running := self.step.running)):
            return
        if is_over:
            self.step.scatter(running, layouts)
            if self._has_a_rank_dropped is None:
                self._has_a_rank_dropped = next(iter(layouts.values())).on_any(self._is_dropped)
        elif self.step.scales:
            self.step.scales.gather(layouts)

    @uncompiled
    def _on_gradient(self, name: str, gradient: Tensor | None) -> Tensor | None:
        running = self.step and self.step.running
        return (
            running.backward.streams.in_order(running.receive)(name, gradient) if running else None
        )
