"""`Monitor`: statistics of per-sample gradients from an ordinary training step."""

import itertools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from numbers import Real
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from gradvar._core import one_of, whole_number
from gradvar.torch._batches import BatchPass
from gradvar.torch._capture import (
    Backward,
    Samples,
    Trace,
    data_of,
    reason_for,
    tensors_in,
    uncompiled,
)
from gradvar.torch._functional import this_thread, unwrapped
from gradvar.torch._messages import Refusal, warn_of_loops
from gradvar.torch._optimizer import Scales, checked_optimizer
from gradvar.torch._parallel import objection_to, require_same_shapes
from gradvar.torch._passes import Pass, Passes
from gradvar.torch._relay import Method, compiles_autograd, relay, retraced
from gradvar.torch._report import Report
from gradvar.torch._selection import Selection
from gradvar.torch._tally import Batch
from gradvar.torch._window import Window

STATE_VERSION = 2
_COMPILED_AUTOGRAD = (
    "compiled autograd cannot run the hooks that follow the samples; set "
    "torch._dynamo.config.compiled_autograd = False"
)


class _Hook:
    """Calls a method of the monitor. A copy or a pickle of the model gets one that does nothing."""

    def __init__(self, method: Method | None = None) -> None:
        self._method = method

    @uncompiled
    def __call__(self, _: nn.Module, *call: Any) -> None:
        if self._method is not None:  # a stored model may also have it as a pre-hook
            relay(self._method, *call)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, ()


class Monitor:
    """Measures per-sample gradient norms and their SNR while an unmodified model trains.

    Call `step()` after the backward passes of each optimizer step.

    Args:
        reduction: how each backward's loss combines its samples, "mean" or "sum".
        variance: also report each parameter's mean and variance.
        every: measure one step in this many, starting with the first. The others cost nothing.
        parameters: names, or a predicate on the name. None is all that require grad.
        scaler: a GradScaler, whose factor is removed.
        batch_axis: the axis of the model's first tensor argument that counts samples.
        distributed: True merges over all ranks once torch.distributed is initialised, and each must
            then call `step()`. A process group merges over that; False keeps to this rank.
        samples: a function of the model's own arguments, for batches whose first tensor does not
            count samples. It returns their number, or a tensor of sample indices that is shaped
            like the leading axes of the outputs, with -1 for padding.
        fused: gradvar's kernel makes a dense or convolution weight's gradient and its statistics
            in one product. `.grad` is then as without the monitor up to rounding, not to the bit.
        unit: "batch" takes the same statistics from the gradients of whole backward passes and
            ranks. It needs two or more per step, works on any model, and gives no squared_norms.
        optimizer: an Adam, AdamW, RMSprop or Adagrad. Each gradient is then divided by
            (sqrt(v) + eps) ** power, with the second moment v that it holds before this step.
        power: 1 measures the optimizer's update, and 0.5 the gradient in the optimizer's metric.
        window: about how many measured steps `noise_scale` covers. None is all of them, equally.

    Attributes:
        overflowed: how many measured steps gave no report because a gradient was not finite.
        routes: for each parameter in the last measured step, "factors", "fused", the slow "loop",
            or "batch".
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        reduction: str = "mean",
        variance: bool = False,
        every: int = 1,
        parameters: Iterable[str] | Callable[[str], bool] | None = None,
        scaler: Any = None,
        batch_axis: int = 0,
        distributed: Any = True,
        samples: Callable[..., Any] | None = None,
        fused: bool = False,
        unit: str = "sample",
        optimizer: Any = None,
        power: float = 1,
        window: int | None = 20,
    ) -> None:
        self._by_batches = one_of(unit, "unit", ("sample", "batch")) == 1
        self._optimizer, self._power = checked_optimizer(optimizer, power), power
        self._decay = 1.0 if window is None else 1 - 1 / whole_number(window, "window", 1)
        self._is_mean = one_of(reduction, "reduction", ("sum", "mean")) == 1
        self._every = whole_number(every, "every", 1)
        self._samples = Samples(whole_number(batch_axis, "batch_axis", 0), samples)
        if samples is not None and not callable(samples):
            raise TypeError(
                f"samples must be a function of the model's arguments, not {samples!r}; "
                "for a fixed number, pass lambda *arguments, **keywords: number"
            )
        if scaler is not None and not hasattr(scaler, "scale"):
            raise TypeError(
                f"scaler must be a GradScaler, not {scaler!r}; pass a fixed factor to step()"
            )
        self._selection = Selection(model, parameters, self._on_gradient, self._on_unit)
        self._model, self._variance = unwrapped(model), bool(variance)
        self._scaler, self._distributed, self._is_fused = scaler, distributed, bool(fused)
        self._hooks = ExitStack()
        self._hooked: dict[tuple[int, Method], nn.Module] = {}
        self._closed = self._is_shared_out = self._ranks_agree = False
        self._steps = self._pauses = self.overflowed = 0
        self._window, self._numbers = Window(), itertools.count()
        self.routes: dict[str, str] = {}
        self._told_of_loops: set[str] = set()
        self._told_of_discard = False
        self._begin_step()

    def _begin_step(self) -> None:
        self._samples.forget()
        self._passes: Passes | None = None
        self._objection: str | None = None
        is_measured = not self._closed and self._steps % self._every == 0
        self._selection.unwatch(but_latest=is_measured)
        if not is_measured:
            return
        is_mean = self._is_mean and not self._is_shared_out
        kind = BatchPass if self._by_batches else Pass
        scales = Scales(self._optimizer, self._power, self._selection) if self._optimizer else None
        self._passes = Passes(kind, self._variance, is_mean, self._scaler, scales)
        for module in self._model.modules():
            if isinstance(module, nn.EmbeddingBag):
                self._hook(module, self._after_bags)
        self._hook(self._model, self._after_forward)
        if not self._selection.is_watching:
            self._selection.watch()

    def _hook(self, module: nn.Module, method: Method) -> None:
        """It stays through skipped steps, or compiled code would come in two versions."""
        if (id(module), method) not in self._hooked:
            self._hooked[id(module), method] = module
            self._hooks.enter_context(module.register_forward_hook(_Hook(method), with_kwargs=True))
            self._hooks.enter_context(retraced(module))

    def _current(self, outer: Backward | None = None) -> Pass | None:
        """The backward pass that is running, unless it is to be ignored."""
        if self._passes is None or self._objection or self._pauses or this_thread.is_own:
            return None
        return self._passes.current(outer)

    def _after_bags(self, arguments: Any, keywords: Any, result: Any) -> None:
        if self._passes is not None:
            self._samples.note_bags(arguments, keywords, result)

    def _after_forward(self, arguments: Any, keywords: Any, result: Any) -> None:
        if self._passes is None:
            return
        if compiles_autograd():
            self._objection = _COMPILED_AUTOGRAD
            return
        is_transformed = torch._C._are_functorch_transforms_active()
        try:
            if torch.is_grad_enabled() and not this_thread.is_own and not is_transformed:
                self._trace(arguments, keywords, result)
        except Exception as error:
            self._mark(result, reason_for(error))
        finally:
            self._samples.forget()

    def _trace(self, arguments: Any, keywords: Any, result: Any) -> None:
        parameters = {} if self._pauses else self._selection.watch()
        if parameters:
            merged = self._group(), self._distributed is True
            layouts = self._selection.layouts
            self._objection = self._objection or objection_to(
                self._model, parameters, layouts, *merged
            )
        if not parameters or self._objection:
            return self._mark(result, None)
        if self._by_batches:
            count = self._samples.count(arguments, keywords, result)
            return self._mark(result, None, Batch(next(self._numbers), count, parameters))
        count, anchors = self._samples.find(self._model, arguments, keywords, result)
        if count:
            has_history = any(data_of(each).grad_fn for each in tensors_in([arguments, keywords]))
            Trace(anchors, count, parameters, self._current, has_history, self._is_fused)
        else:
            self._mark(result, None)

    def _mark(self, result: Any, objection: str | None, batch: Batch | None = None) -> None:
        """Tells the passes through a call without a trace to refuse it, to count it as a batch, or
        else to leave it out."""

        @uncompiled
        def tell(_: Any) -> None:
            if running := self._current():
                running.objection = running.objection or objection
                running.is_excused = True
                if batch and batch.samples and isinstance(running, BatchPass):
                    running.calls.append(batch)

        for output in tensors_in(result):
            if node := data_of(output).grad_fn:
                node.register_prehook(tell)

    @uncompiled
    def _on_unit(self, unit: Any, is_over: bool) -> None:
        layouts = {n: each for n, each in self._selection.layouts.items() if each.unit is unit}
        if self._passes and layouts and (running := self._current()):
            if is_over:
                self._passes.scatter(running, layouts)
            elif self._passes.scales:
                self._passes.scales.gather(layouts)

    @uncompiled
    def _on_gradient(self, name: str, parameter: Tensor, gradient: Tensor | None) -> None:
        if gradient is not None and (running := self._current()):
            running.receive(name, parameter, gradient)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Forward and backward passes in here are not counted."""
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1

    def _count_shares(self, is_shared_out: bool) -> None:
        """For trainers, before a step's first backward pass. True says that each pass's loss is its
        part of the mean over all the step's samples, on all ranks, whatever `reduction` is."""
        self._is_shared_out = is_shared_out
        if self._passes is not None:
            self._passes.is_mean = self._is_mean and not is_shared_out

    def _group(self) -> Any:
        if self._distributed is not True:
            return self._distributed or None
        several = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        return dist.group.WORLD if several else None

    @uncompiled
    def step(self, loss_scale: float = 1.0) -> Report | None:
        """Ends a step; call it after its backward passes.

        `loss_scale` is any further factor on the loss, such as 1 / K with K accumulated batches.
        Returns None on a step that `every` skips, whose gradients are not finite, or that comes
        before the optimizer has a second moment.
        """
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(self.step)(loss_scale)  # type: ignore[no-any-return,no-untyped-call]
        if self._closed:
            raise RuntimeError("this Monitor is closed; make a new one")
        if not isinstance(loss_scale, Real) or not 0 < float(loss_scale) < math.inf:
            raise ValueError(f"loss_scale must be a positive, finite number, not {loss_scale!r}")
        passes, objection, group = self._passes, self._objection, self._group()
        self._steps += 1
        self._begin_step()
        if passes is None:
            return None
        tally = passes.tally
        tally.parameters = tally.parameters or self._selection.latest
        layouts = {n: each for n, each in self._selection.layouts.items() if n in tally.parameters}
        if objection:  # to which all ranks have come
            raise Refusal(dict.fromkeys(tally.parameters, objection))
        if group is not None and not self._ranks_agree:
            require_same_shapes(tally.parameters, group)
            self._ranks_agree = True
        if passes.objection:
            tally.refused |= dict.fromkeys(layouts, passes.objection)
        usual = "batch" if self._by_batches else "factors"
        self.routes = {
            name: "loop" if name in tally.loops else "fused" if name in tally.fused else usual
            for name in tally.parameters
            if name not in tally.refused
        }
        with torch.no_grad():
            scale = passes.scale(next(iter(tally.parameters.values())).device) * float(loss_scale)
            report = tally.report(scale, group, self._is_shared_out, layouts, self._by_batches)
        if report is None:
            self.overflowed += not tally.is_early
            return None
        self._window.add(report.snr, self._decay)

        loops = {name: op for name, op in tally.loops.items() if name not in self._told_of_loops}
        self._told_of_loops.update(loops)
        if report.squared_norms is not None:
            warn_of_loops(loops, len(report.squared_norms), stacklevel=2)
        if not self._told_of_discard and any(passes.discarded):
            self._told_of_discard = True
            warnings.warn(
                "this step counts a backward pass whose gradients zero_grad() threw away; if it "
                "is no part of the update, run it under `with monitor.paused():`",
                stacklevel=2,
            )
        return report

    @property
    def noise_scale(self) -> float:
        """Noise / signal, each averaged over the `window`. NaN before the first measured step."""
        return self._window.noise_scale

    def noise_scale_interval(self, level: float = 0.95) -> tuple[float, float]:
        """For `noise_scale`. Its top is inf until the signal is resolved."""
        return self._window.interval(level)

    def __str__(self) -> str:
        return self._window.describe()

    def state_dict(self) -> dict[str, int | float]:
        """Plain numbers, to be saved between steps."""
        counts = {"version": STATE_VERSION, "steps": self._steps, "overflowed": self.overflowed}
        return {**counts, **self._window.state()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        try:
            if state["version"] not in range(1, STATE_VERSION + 1):
                raise KeyError("version")
            counts = [whole_number(state[name], name, 0) for name in ("steps", "overflowed")]
            window = Window.from_state(state)
        except KeyError:
            raise ValueError(
                f"state is not a whole Monitor.state_dict() of version {STATE_VERSION} or earlier; "
                "if it is a later one, upgrade gradvar"
            ) from None
        (self._steps, self.overflowed), self._window = counts, window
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
