"""`MonitorCallback` for the Trainer of Transformers."""

import copy
import functools
import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

try:
    from transformers import PrinterCallback, ProgressCallback, Trainer, TrainerCallback
except ImportError as error:
    raise ImportError(
        f"gradvar.integrations.transformers needs Transformers and its Trainer ({error}); "
        'pip install "transformers[torch]"'
    ) from error
from torch import Tensor

from gradvar.integrations._callback import Measuring, of_whole_model
from gradvar.integrations._losses import is_multiplied_by, is_plain_mean

__all__ = ["MonitorCallback"]

# In TrainerState.stateful_callbacks. Under the name of its class, the Trainer would put a new
# callback in this one's place, and could not save after resuming from a checkpoint without it.
_KEY = "gradvar"


@dataclass
class _Loss:
    """One result of compute_loss().

    Attributes:
        is_share: whether it is a part of the step's mean, and not the mean of its own samples.
        inner: the factor that it has already, to undo the averaging over ranks.
        outer: the gradient that reached it, which is all that it was multiplied by afterwards.
    """

    is_share: bool
    inner: int
    outer: Tensor | None = None

    def note(self, gradient: Tensor) -> None:
        self.outer = gradient.detach()


def _running_trainer(state: Any) -> Any:
    """Callbacks are not given the Trainer, which alone knows how the loss is normalised."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        caller = frame.f_locals.get("self")
        if isinstance(caller, Trainer) and caller.state is state:
            return caller
    raise RuntimeError("MonitorCallback works only within transformers.Trainer.train()")


def _refuse_unknown_factors(trainer: Any) -> None:
    sizes = [getattr(trainer, f"get_{kind}_size", lambda: 1)() for kind in ("tp", "cp", "sp")]
    uses = {
        "DeepSpeed": trainer.is_deepspeed_enabled,
        "DataParallel": trainer.args.n_gpu > 1,
        "tensor, context or sequence parallelism": max(sizes) > 1,
    }
    for name, is_used in uses.items():
        if is_used:
            raise ValueError(
                f"MonitorCallback cannot tell each sample's gradient under {name}; train on one "
                "device, with DistributedDataParallel (torchrun) or FSDP2, or remove the callback"
            )


@contextmanager
def _wrapped(trainer: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """In here, a method of this trainer goes through wrapper(method, ...)."""
    method, was_own, is_open = getattr(trainer, name), name in vars(trainer), True

    @functools.wraps(method)
    def through(*arguments: Any, **keywords: Any) -> Any:
        return (functools.partial(wrapper, method) if is_open else method)(*arguments, **keywords)

    setattr(trainer, name, through)
    try:
        yield
    finally:
        is_open = False
        if vars(trainer).get(name) is through:  # or else somebody has wrapped it in turn
            setattr(trainer, name, method) if was_own else delattr(trainer, name)


class MonitorCallback(Measuring, TrainerCallback):
    """Logs the gradient's SNR and noise scale: `Trainer(..., callbacks=[MonitorCallback()])`.

    Args:
        every: measure one optimizer step in this many, starting with the first.
        monitor_arguments: any others of `gradvar.torch.Monitor`. `optimizer=True` stands for the
            trainer's own.

    Attributes:
        monitor: that of the latest `train()`, which closes it. None before the first.
        report: the last one that was logged.
    """

    def __init__(self, every: int = 10, **monitor_arguments: Any) -> None:
        super().__init__(every, **monitor_arguments)
        self._losses: list[_Loss] = []
        self._values: dict[str, float] = {}

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        trainer = _running_trainer(state)
        _refuse_unknown_factors(trainer)
        self._check_scaler(trainer.accelerator.scaler)
        self.monitor, self._saved = None, state.stateful_callbacks.get(_KEY, {})
        self._start(trainer.model, state.global_step, [trainer.optimizer])
        self._losses = []
        wrapper = functools.partial(self._training_step, trainer, state)
        self._run.enter_context(_wrapped(trainer, "training_step", wrapper))

    def _training_step(
        self, trainer: Any, state: Any, method: Any, *arguments: Any, **keywords: Any
    ) -> Any:
        if trainer.state is not state:  # an error ended the run, and this one has no such callback
            self._stop()
        if trainer.state is not state or not self._is_measured:
            return method(*arguments, **keywords)
        items = arguments[2] if len(arguments) > 2 else keywords.get("num_items_in_batch")
        wrapper = functools.partial(self._compute_loss, trainer, items is not None)
        self._set_counting(True)
        try:
            with _wrapped(trainer, "compute_loss", wrapper):
                return method(*arguments, **keywords)
        except BaseException:
            self._stop()  # the Trainer has no event for this
            raise
        finally:
            self._set_counting(False)

    def _compute_loss(
        self, trainer: Any, has_items: bool, method: Any, *arguments: Any, **keywords: Any
    ) -> Any:
        result = method(*arguments, **keywords)
        loss = result[0] if isinstance(result, tuple) else result
        if isinstance(loss, Tensor) and loss.grad_fn and self.monitor:
            with self._warning_instead():
                noted = self._read(trainer, has_items, loss)
                self.monitor._count_shares(noted.is_share)
                loss.register_hook(noted.note)  # type: ignore[no-untyped-call]
                self._losses.append(noted)
        return result

    def _read(self, trainer: Any, has_items: bool, loss: Tensor) -> _Loss:
        is_share = getattr(trainer, "loss_is_scaled_for_ga", None)
        if is_share is None:
            takes_items = has_items and trainer.model_accepts_loss_kwargs
            is_share = takes_items or trainer.compute_loss_func is not None
        ranks = trainer.args.world_size
        # Many models and loss functions are given the number of tokens, and ignore it.
        if is_share and self._arguments.get("reduction") != "sum" and not is_plain_mean(loss):
            assert self.monitor
            group = self.monitor._group()  # the ranks whose mean it is a share of
            return _Loss(True, group.size() if group else 1)
        may_be_undone = has_items and trainer.args.average_tokens_across_devices
        return _Loss(False, ranks if may_be_undone and is_multiplied_by(loss, ranks) else 1)

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        losses, self._losses, self._values = self._losses, [], {}
        readings = {(e.is_share, e.inner * float(e.outer)) for e in losses if e.outer is not None}
        factors = [factor for _, factor in readings]
        if not self._is_measured or not all(map(math.isfinite, factors)):
            self._step(1.0)  # what overflows here overflows in the gradients too
        elif len(factors) == 1:
            self._values = self._step(factors[0])
        else:
            self._skip(
                "the factor on the loss is unknown; training_step() must call backward on what "
                "compute_loss() returns, and scale all the micro-batches of a step alike"
            )

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        state.stateful_callbacks[_KEY] = self._state()
        if not self._values:
            return
        # Trainer.log() would print hundreds of numbers, and cancel the Trainer's own entry.
        values = self._values | {"epoch": state.epoch}
        # Each checkpoint holds the whole history, so the parameters' numbers stay out of it.
        state.log_history.append(of_whole_model(values) | {"step": state.global_step})
        handler = copy.copy(_running_trainer(state).callback_handler)
        printers = ProgressCallback, PrinterCallback
        handler.callbacks = [each for each in handler.callbacks if not isinstance(each, printers)]
        handler.on_log(args, state, copy.copy(control), values)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._stop()
