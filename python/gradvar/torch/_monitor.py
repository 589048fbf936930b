"""`Monitor`: statistics of per-sample gradients from an ordinary training step."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from numbers import Real
from typing import TYPE_CHECKING, Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from gradvar._core import checked_level, one_of, whole_number
from gradvar.torch._advice import describe
from gradvar.torch._capture import Calls, as_refusal, tensors_in, watch_forward
from gradvar.torch._compat import compiler, engine, uncompiled
from gradvar.torch._functional import this_thread, unwrapped, version_objection
from gradvar.torch._history import DEFAULT_WINDOW, History
from gradvar.torch._messages import Refusal, warn_of_loops
from gradvar.torch._optimizer import Scales, checked_optimizer
from gradvar.torch._parallel import is_distributed, objection_to, require_same_shapes
from gradvar.torch._pass import Options, Setup
from gradvar.torch._plot import figure_of
from gradvar.torch._report import Report
from gradvar.torch._selection import Selection
from gradvar.torch._step import Step
from gradvar.torch._summary import summary_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

STATE_VERSION = 3
_COMPILED_AUTOGRAD = (
    "compiled autograd cannot run the hooks that follow the samples; set "
    "torch._dynamo.config.compiled_autograd = False"
)


def _is_users_pass() -> bool:
    return not this_thread.is_own and not engine.is_transformed()


class _Hook:
    """Tells the monitor of a call. A copy or a pickle of the model gets one that does nothing."""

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


class Monitor:
    """Measures per-sample gradient norms and their SNR while an unmodified model trains.

    Call `step()` after the backward passes of each optimizer step.

    Args:
        reduction: how each backward's loss combines its samples, "mean" or "sum". None reads it
            from the loss.
        variance: also report each parameter's mean and variance.
        every: measure one step in this many, starting with the first. The others cost nothing.
        parameters: names, or a predicate on the name. None is all that require grad and that any
            `optimizer` holds.
        scaler: a GradScaler, whose factor is removed. None finds one by itself.
        batch_axis: the axis of the model's first tensor argument that counts rows. None finds it.
        distributed: True merges over all ranks once torch.distributed is initialised, and each must
            then call `step()`. A process group merges over that; False keeps to this rank.
        samples: a function of the model's own arguments, which says what the samples are in
            place of the loss. It returns their number, or a tensor of sample indices that is shaped
            like the leading axes of the outputs, with -1 for padding.
        fused: gradvar's kernel makes a dense or convolution weight's gradient and its statistics
            in one product. `.grad` is then as without the monitor up to rounding, not to the bit.
        unit: "batch" takes the same statistics from the gradients of whole backward passes and
            ranks. It needs two or more per step, works on any model, and gives no squared_norms.
        optimizer: an Adam, AdamW, RMSprop or Adagrad. Each gradient is then divided by
            (sqrt(v) + eps) ** power, with the second moment v that it holds before this step.
            sqrt(v) is first raised to a tenth of its typical size in that parameter.
        power: 1 measures the optimizer's update, and 0.5 the gradient in the optimizer's metric.
        window: how many of the latest measured steps `noise_scale` covers. None is all of them.

    Attributes:
        overflowed: how many measured steps gave no report because a gradient was not finite.
        routes: for each parameter in the last measured step, "factors", "fused", the slow "loop",
            or "batch".
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        reduction: str | None = None,
        variance: bool = False,
        every: int = 1,
        parameters: Iterable[str] | Callable[[str], bool] | None = None,
        scaler: Any = None,
        batch_axis: int | None = None,
        distributed: Any = True,
        samples: Callable[..., Any] | None = None,
        fused: bool = False,
        unit: str = "sample",
        optimizer: Any = None,
        power: float = 1,
        window: int | None = DEFAULT_WINDOW,
    ) -> None:
        by_batches = one_of(unit, "unit", ("sample", "batch")) == 1
        self._optimizer, self._power = checked_optimizer(optimizer, power), power
        length = None if window is None else whole_number(window, "window", 1)
        if reduction is not None:
            one_of(reduction, "reduction", ("sum", "mean"))
        self._every = whole_number(every, "every", 1)
        axis = None if batch_axis is None else whole_number(batch_axis, "batch_axis", 0)
        if samples is not None and not callable(samples):
            raise TypeError(
                f"samples must be a function of the model's arguments, not {samples!r}; "
                "for a fixed number, pass lambda *arguments, **keywords: number"
            )
        if scaler is not None and not hasattr(scaler, "scale"):
            raise TypeError(
                f"scaler must be a GradScaler, not {scaler!r}; pass a fixed factor to step()"
            )
        self._selection = Selection(
            model, parameters, self._optimizer, self._on_gradient, self._on_unit
        )
        self._options = Options(reduction, bool(variance), bool(fused), by_batches, scaler)
        self._model, self._distributed = unwrapped(model), distributed
        self._calls = Calls(self._model, axis, samples)
        self._closed = self._ranks_agree = self._is_overdue = False
        self._steps = self._pauses = self.overflowed = 0
        self._accumulation = 1  # the passes of a whole step, as far as is known
        self._history, self._words = History(length, float(power) if self._optimizer else 0), ""
        self.routes: dict[str, str] = {}
        self._told_of_loops: set[str] = set()
        self._proved: set[Any] = set()
        # It stays through skipped steps, or compiled code would come in two versions.
        self._hooks, hook = ExitStack(), _Hook(self._after_forward)
        self._hooks.enter_context(self._model.register_forward_hook(hook, with_kwargs=True))
        self._hooks.enter_context(compiler.retraced(self._model))
        self._listener = _Listener(self)
        self._begin_step()

    def _begin_step(self) -> None:
        self._step: Step | None = None
        is_measured = not self._closed and (self._is_overdue or self._steps % self._every == 0)
        engine.listen(self._listener, is_measured)
        self._selection.unwatch(but_latest=is_measured)
        if is_measured:
            optimizer, selection = self._optimizer, self._selection
            scales = None if optimizer is None else Scales(optimizer, self._power, selection)
            self._step = Step(Setup(self._options, selection, self._calls, scales, self._proved))

    def _after_forward(self, arguments: Any, keywords: Any, result: Any) -> None:
        if self._step and torch.is_grad_enabled() and _is_users_pass():
            self._calls.note(self._model, arguments, keywords, result, bool(self._pauses))

    def _before_backward(self, request: engine.Request, around: ExitStack) -> None:
        if (step := self._step) is None or not _is_users_pass():
            return
        if running := step.running:  # a reentrant checkpoint's, say
            return step.join(running, request, around)
        if self._pauses or not (parameters := self._selection.watch()):
            return
        if request.inputs and not {*map(id, request.inputs)} & {*map(id, parameters.values())}:
            return
        merged = self._group(), self._distributed is True
        step.objection = (
            step.objection
            or version_objection()
            or (_COMPILED_AUTOGRAD if compiler.compiles_autograd() else None)
            or objection_to(self._model, parameters, self._selection.layouts, *merged)
        )
        if not step.objection:
            step.enter(request, parameters, around)

    @uncompiled
    def _on_unit(self, unit: Any, is_over: bool) -> None:
        layouts = {n: each for n, each in self._selection.layouts.items() if each.unit is unit}
        if self._step and layouts and (running := self._step.running):
            if is_over:
                self._step.scatter(running, layouts)
            elif self._step.scales:
                self._step.scales.gather(layouts)

    @uncompiled
    def _on_gradient(self, name: str, gradient: Tensor | None) -> Tensor | None:
        running = self._step and self._step.running
        return running.receive(name, gradient) if running else None

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Forward and backward passes in here are not counted."""
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1

    def _group(self) -> Any:
        if self._distributed is not True:
            return self._distributed or None
        several = is_distributed() and dist.get_world_size() > 1
        return dist.group.WORLD if several else None

    @uncompiled
    def step(self, loss_scale: float | None = None) -> Report | None:
        """Ends a step; call it after its backward passes.

        `loss_scale` is a factor to take off the loss, in place of any that accumulation shows.
        Returns None on a step that `every` skips, whose gradients are not finite, or that comes
        before the optimizer has a second moment.
        """
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(self.step)(loss_scale)  # type: ignore[no-any-return,no-untyped-call]
        if self._closed:
            raise RuntimeError("this Monitor is closed; make a new one")
        is_number = isinstance(loss_scale, Real) and 0 < float(loss_scale) < math.inf
        if loss_scale is not None and not is_number:
            raise ValueError(f"loss_scale must be a positive, finite number, not {loss_scale!r}")
        step, group = self._step, self._group()
        self._steps, self._is_overdue = self._steps + 1, False
        self._begin_step()
        if step is None:
            return None
        statistics = (totals := step.totals).statistics
        parameters = statistics.parameters = statistics.parameters or self._selection.latest
        layouts = {n: each for n, each in self._selection.layouts.items() if n in parameters}
        if step.objection:
            raise Refusal(dict.fromkeys(parameters, step.objection))
        if group is not None and not self._ranks_agree:
            require_same_shapes(parameters, group)
            self._ranks_agree = True
        by_batches = self._options.by_batches
        usual = "batch" if by_batches or statistics.has_whole_batches else "factors"
        routes = dict.fromkeys(statistics.fused, "fused") | dict.fromkeys(statistics.loops, "loop")
        self.routes = {n: routes.get(n, usual) for n in parameters if n not in statistics.refused}
        self._accumulation = totals.weights.accumulation or self._accumulation
        loss_scale = (
            float(loss_scale)
            if loss_scale
            else totals.weights.short_groups_scale(self._accumulation)
        )
        with torch.no_grad():
            factor = totals.common_factor(loss_scale, group, bool(layouts))
            summary = summary_of(statistics, factor, totals.loss_scale, group, layouts, by_batches)
        if summary is None:
            if statistics.is_early:  # the next step takes its turn
                self._is_overdue = True
                self._begin_step()
            else:
                self.overflowed += 1
            return None
        self._proved |= totals.proved
        self._words = totals.words or self._words
        report, unevenness, noises = summary
        self._history.add(self._steps - 1, report.snr, report.tokens, unevenness, noises)
        loops = {n: op for n, op in statistics.loops.items() if n not in self._told_of_loops}
        self._told_of_loops.update(loops)
        warn_of_loops(loops, statistics.samples, stacklevel=2)
        return report

    @property
    def noise_scale(self) -> float:
        """Noise / signal over the `window`, in samples. NaN before the first measured step."""
        return self._history.window.noise_scale

    @property
    def noise_scale_tokens(self) -> float | None:
        """`noise_scale` times the window's tokens per sample. None if there are no tokens."""
        window = self._history.window
        return window.noise_scale_tokens if window.tokens_per_sample > 0 else None

    def noise_scale_interval(self, level: float = 0.95) -> tuple[float, float]:
        """For `noise_scale`. Its top is inf until the signal is resolved."""
        return self._history.window.interval(checked_level(level))

    @property
    def history(self) -> dict[str, list[Any]]:
        """Lists with an entry for each measured step, as pandas.DataFrame takes them.

        "step", "batch_size", "tokens", "snr", "signal" and "noise" are the step's own.
        "noise_scale", its 95% interval "low" to "high", and "noise_scale_tokens" are the window's.
        """
        return self._history.columns()

    def plot(self) -> "Figure":
        """The noise scale, its interval and the batch size by step, and the layers' shares."""
        return figure_of(self._history)

    def __str__(self) -> str:
        scaling = self._optimizer and f"{type(self._optimizer).__name__}, power={self._power:g}"
        return describe(self._history, {"scaled by": scaling or "", "samples": self._words})

    def state_dict(self) -> dict[str, Any]:
        """Plain data, which JSON can hold, to be saved between steps. It has the whole history."""
        counts = {"version": STATE_VERSION, "steps": self._steps, "overflowed": self.overflowed}
        return counts | {"overdue": self._is_overdue} | self._history.state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        try:
            if state["version"] not in range(1, STATE_VERSION + 1):
                raise KeyError("version")
            counts = [whole_number(state[name], name, 0) for name in ("steps", "overflowed")]
            history = self._history.restored(state)
        except KeyError:
            raise ValueError(
                f"state is not a whole Monitor.state_dict() of version {STATE_VERSION} or earlier; "
                "if it is a later one, upgrade gradvar"
            ) from None
        (self._steps, self.overflowed), self._history = counts, history
        self._is_overdue = bool(state.get("overdue"))
        self._begin_step()

    def close(self) -> None:
        """Removes every hook."""
        self._closed = True
        self._hooks.close()
        self._begin_step()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _Listener:
    """What the patches of PyTorch call. Nothing in here raises in the user's code."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor

    def before_backward(self, request: engine.Request, around: ExitStack) -> None:
        try:
            self._monitor._before_backward(request, around)
        except Exception as error:
            if step := self._monitor._step:
                step.fail(as_refusal(error))

    def before_function(
        self, metadata: dict[Any, Any], arguments: Sequence[Any], around: ExitStack
    ) -> None:
        monitor = self._monitor
        if not (monitor._pauses or monitor._options.by_batches or engine.is_transformed()):
            watch_forward(metadata, arguments, monitor._selection.is_chosen, around)
