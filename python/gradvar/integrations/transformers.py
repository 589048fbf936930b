"""`MonitorCallback` for the Trainer of Transformers."""

import copy
import functools
import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

try:
    from transformers import PrinterCallback, ProgressCallback, Trainer, TrainerCallback
except ImportError as error:
    raise ImportError(
        f"gradvar.integrations.transformers needs Transformers and its Trainer ({error}); "
        'pip install "transformers[torch]"'
    ) from error

from gradvar.integrations._callback import Measuring, of_whole_model

__all__ = ["MonitorCallback"]

# In TrainerState.stateful_callbacks. Under the name of its class, the Trainer would put a new
# callback in this one's place, and could not save after resuming from a checkpoint without it.
_KEY = "gradvar"


def _running_trainer(state: Any) -> Any:
    """Callbacks are not given the Trainer, which alone knows when its own passes run."""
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
        monitor_arguments: any others of `gradvar.torch.Monitor`. `optimizer` is by default the
            trainer's own, if that is one that the Monitor takes. False measures the plain gradient.

    Attributes:
        monitor: that of the latest `train()`, which closes it. None before the first.
        report: the last one that was logged.
    """

    def __init__(self, every: int = 10, **monitor_arguments: Any) -> None:
        super().__init__(every, **monitor_arguments)
        self._values: dict[str, float] = {}

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        trainer = _running_trainer(state)
        _refuse_unknown_factors(trainer)
        self._check_scaler(trainer.accelerator.scaler)
        self._saved, self.monitor = state.stateful_callbacks.get(_KEY, {}), None
        self._start(trainer.model, state.global_step, [trainer.optimizer])
        assert self.monitor
        # A run may have no whole step, from which the monitor would learn this.
        self.monitor._accumulation = args.gradient_accumulation_steps
        wrapper = functools.partial(self._training_step, trainer, state)
        self._run.enter_context(_wrapped(trainer, "training_step", wrapper))
        # The state grows with the history, so it is made only for a checkpoint and at the end.
        saving = functools.partial(self._save_model, state)
        self._run.enter_context(_wrapped(trainer, "save_model", saving))
        self._run.callback(self._store, state)

    def _store(self, state: Any) -> None:
        state.stateful_callbacks[_KEY] = self._state()

    def _save_model(self, state: Any, method: Any, *arguments: Any, **keywords: Any) -> Any:
        self._store(state)
        return method(*arguments, **keywords)

    def _training_step(
        self, trainer: Any, state: Any, method: Any, *arguments: Any, **keywords: Any
    ) -> Any:
        if trainer.state is not state:  # an error ended the run, and this one has no such callback
            self._stop()
        if trainer.state is not state or not self._is_measured:
            return method(*arguments, **keywords)
        self._set_counting(True)
        try:
            return method(*arguments, **keywords)
        except BaseException:
            self._stop()  # the Trainer has no event for this
            raise
        finally:
            self._set_counting(False)

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._values = self._step()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not self._values:
            return
        # Trainer.log() would print hundreds of numbers, and cancel the Trainer's own entry.
        values = self._values | {"epoch": state.epoch}
        # Each checkpoint holds the whole history, so the parameters' numbers stay out of it.
        # It is saved as JSON, which has no infinity and no NaN.
        whole = of_whole_model(values).items()
        entry = {name: value if math.isfinite(value) else None for name, value in whole}
        state.log_history.append(entry | {"step": state.global_step})
        handler = copy.copy(_running_trainer(state).callback_handler)
        printers = ProgressCallback, PrinterCallback
        handler.callbacks = [each for each in handler.callbacks if not isinstance(each, printers)]
        handler.on_log(args, state, copy.copy(control), values)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._stop()
