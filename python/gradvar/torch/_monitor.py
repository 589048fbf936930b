"""`Monitor`: statistics of per-sample gradients from an ordinary training step."""

import math
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from numbers import Real
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import nn

from gradvar._core import MOST_SKETCHED, checked_level, one_of, whole_number
from gradvar.torch._advice import describe
from gradvar.torch._compat import uncompiled
from gradvar.torch._history import DEFAULT_WINDOW, History
from gradvar.torch._messages import Refusal, warn_of_loops
from gradvar.torch._optimizer import checked_optimizer
from gradvar.torch._parallel import OTHER_RANKS, require_same_shapes
from gradvar.torch._pass import Options
from gradvar.torch._plot import figure_of
from gradvar.torch._ranks import Ranks
from gradvar.torch._report import Report
from gradvar.torch._step import Step
from gradvar.torch._summary import Summary, TooSmall, summary_of
from gradvar.torch._watcher import Watcher
from gradvar.torch._watcher import _Hook as _Hook  # which stored models name

if TYPE_CHECKING:
    from matplotlib.figure import Figure

STATE_VERSION = 3
_ROUNDED = "left out, since rounding had eaten its noise; the next is computed another way"


class Monitor:
    """Measures per-sample gradient norms and their SNR while an unmodified model trains.

    Call `step()` after the backward passes of each optimizer step. It stops with `close()`, or
    when nothing refers to it any more.

    Args:
        reduction: how each backward's loss combines its samples, "mean" or "sum". None reads it
            from the loss.
        variance: also report each parameter's mean and variance.
        every: measure one step in this many, starting with the first. The others cost nothing.
        parameters: names, or a predicate on the name. None is all that require grad and that any
            `optimizer` holds.
        scaler: a GradScaler, whose factor is removed. None finds one by itself.
        batch_axis: the axis of the model's first tensor argument that counts rows. None finds it.
        distributed: True merges over all ranks if each has such a monitor and calls `step()`, and
            otherwise keeps to this rank, as False does. A process group merges over that.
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
        sketch: the size of each sample's row in `report.sketches`. `optimizer` does not scale it.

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
        sketch: int | None = None,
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
        size = None if sketch is None else whole_number(sketch, "sketch", 1, MOST_SKETCHED)
        options = Options(reduction, bool(variance), bool(fused), by_batches, scaler, size)
        scaling = float(power) if self._optimizer else 0
        ranks = Ranks(distributed, f"{unit} {options.variance} {self._every} {scaling}")
        self._ranks_agree = self._is_overdue = False
        self._steps = self._small_steps = self.overflowed = 0
        self._accumulation = 1  # the passes of a whole step, as far as is known
        self._history, self._words, self._gap = History(length, scaling), "", ""
        self.routes: dict[str, str] = {}
        self._told_of_loops: set[str] = set()
        self._watcher = Watcher(
            model, parameters, self._optimizer, power, options, axis, samples, ranks
        )
        self._begin_step()

    def __del__(self) -> None:
        if "_watcher" in vars(self) and not sys.is_finalizing():
            self._watcher.drop()

    def _begin_step(self) -> None:
        self._watcher.begin(self._is_overdue or self._steps % self._every == 0)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Forward and backward passes in here are not counted."""
        self._watcher.pauses += 1
        try:
            yield
        finally:
            self._watcher.pauses -= 1

    @uncompiled
    def step(self, loss_scale: float | None = None) -> Report | None:
        """Ends a step; call it after its backward passes.

        `loss_scale` is a factor to take off the loss, in place of any that accumulation shows.
        Returns None on a step that `every` skips, that has one sample, whose gradients are not
        finite, or that comes before the optimizer has a second moment.
        """
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(self.step)(loss_scale)  # type: ignore[no-any-return,no-untyped-call]
        if self._watcher.is_closed:
            raise RuntimeError("this Monitor is closed; make a new one")
        is_number = isinstance(loss_scale, Real) and 0 < float(loss_scale) < math.inf
        if loss_scale is not None and not is_number:
            raise ValueError(f"loss_scale must be a positive, finite number, not {loss_scale!r}")
        step = self._watcher.step
        self._steps, self._is_overdue = self._steps + 1, False
        try:
            summary = step and self._summary(step, loss_scale)
        except TooSmall as small:
            self._pass_over(small)
            return None
        finally:
            self._begin_step()
        if not (step and summary):
            return None
        report, statistics = summary.report, step.totals.statistics
        self._small_steps, self._gap = 0, _ROUNDED if report.snr._is_rounding else ""
        if not report.snr._is_rounding:
            figures = report.snr, report.tokens, summary.unevenness, summary.noises
            self._history.add(self._steps - 1, *figures)
        loops = {n: op for n, op in statistics.loops.items() if n not in self._told_of_loops}
        self._told_of_loops.update(loops)
        warn_of_loops(loops, statistics.samples, stacklevel=2)
        return report

    def _summary(self, step: Step, loss_scale: float | None) -> Summary | None:
        watcher, options = self._watcher, self._watcher.options
        statistics = (totals := step.totals).statistics
        parameters = statistics.parameters = statistics.parameters or watcher.selection.latest
        layouts = {n: each for n, each in watcher.selection.layouts.items() if n in parameters}
        if step.objection:
            raise Refusal(dict.fromkeys(parameters, step.objection))
        group = watcher.ranks.in_step()
        if layouts and watcher.ranks.is_alone:
            raise Refusal(dict.fromkeys(parameters, OTHER_RANKS))
        if group is not None and not self._ranks_agree:
            require_same_shapes(parameters, group)
            self._ranks_agree = True
        usual = "batch" if options.by_batches or statistics.has_whole_batches else "factors"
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
            summary = summary_of(statistics, factor, totals.loss_scale, group, layouts, options)
        if summary is None:
            self._is_overdue = statistics.is_early  # the next step takes its turn
            self.overflowed += not statistics.is_early
            return None
        watcher.proved |= totals.proved
        watcher.options = options._replace(alike=summary.alike)
        self._words = totals.words or self._words
        return summary

    def _pass_over(self, small: TooSmall) -> None:
        """An epoch may end with such a step. One that comes before any other shows a mistake."""
        if small.samples != 1 and not self._history:
            raise small.error from None
        self._small_steps, self._gap = self._small_steps + 1, "too small for an SNR"
        if self._small_steps == 2:
            warnings.warn(f"two steps in a row gave no report: {small.error}", stacklevel=3)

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
        ranks = "this one alone" if self._watcher.ranks.is_alone else ""
        settings = {"scaled by": scaling or "", "samples": self._words, "ranks": ranks}
        return describe(self._history, settings | {"latest step": self._gap})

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
        self._watcher.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
