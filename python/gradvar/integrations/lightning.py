"""`MonitorCallback` for the Trainer of Lightning."""

import functools
from typing import Any

try:
    from lightning.pytorch import Callback, LightningModule, Trainer
    from lightning.pytorch.strategies import DeepSpeedStrategy
except ImportError as error:
    raise ImportError(
        f"gradvar.integrations.lightning needs Lightning ({error}); pip install lightning"
    ) from error
import torch

from gradvar.integrations._callback import Measuring, of_whole_model
from gradvar.torch import _Hook, _hooks

__all__ = ["MonitorCallback"]


class MonitorCallback(Measuring, Callback):
    """Logs the gradient's SNR and noise scale: `Trainer(..., callbacks=[MonitorCallback()])`.

    Args:
        every: measure one optimizer step in this many, starting with the first.
        monitor_arguments: any others of `gradvar.torch.Monitor`. `optimizer` is by default the
            trainer's own, if that is one that the Monitor takes. False measures the plain gradient.

    Attributes:
        monitor: that of the latest `fit()`, which closes it. None before the first.
        report: the last one that was logged.
    """

    def __init__(self, every: int = 10, **monitor_arguments: Any) -> None:
        super().__init__(every, **monitor_arguments)
        self._is_fitting = False
        self._calls: list[tuple[str, Any, Any, Any]] = []
        self._open_step: int | None = None  # the global step, while a batch may still add to it

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_is_fitting": False, "_calls": [], "_open_step": None}

    @property
    def state_key(self) -> str:
        return "gradvar"

    def state_dict(self) -> dict[str, Any]:
        return dict(self._state())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.monitor and self._is_fitting:  # a tuner rewinds in the middle of a run
            self.monitor.load_state_dict(state_dict)
        else:
            self._saved = dict(state_dict)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not pl_module.automatic_optimization:
            raise ValueError(
                "MonitorCallback cannot know the steps and loss factors of manual optimization, "
                "with one optimizer or several; use gradvar.torch.Monitor in training_step()"
            )
        if isinstance(trainer.strategy, DeepSpeedStrategy):
            raise ValueError(
                "MonitorCallback cannot tell each sample's gradient under DeepSpeed; use "
                'strategy="ddp", or remove the callback'
            )
        self._check_scaler(getattr(trainer.precision_plugin, "scaler", None))
        self._start(pl_module, trainer.global_step, trainer.optimizers)
        self._is_fitting = True
        # These two refer to a submodule's arguments, if the step has just one such call.
        if any(self._arguments.get(name) is not None for name in ("samples", "batch_axis")):
            for name, module in pl_module.named_modules():
                if any(each.requires_grad for each in module.parameters()):
                    hook = _Hook(functools.partial(self._note, name))
                    self._run.enter_context(_hooks.after_forward(module, hook))

    def _note(self, name: str, arguments: Any, keywords: Any, result: Any) -> None:
        if self._open_step is not None and self._is_measured and torch.is_grad_enabled():
            inner = f"{name}." if name else ""  # which have returned before it
            self._calls = [each for each in self._calls if not each[0].startswith(inner)]
            self._calls.append((name, arguments, keywords, result))

    def _stop(self) -> None:
        self._end_batch()
        self._is_fitting = False
        super()._stop()

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Starts the step afresh, as Lightning does with a group that was broken off."""
        assert self.monitor
        self._end_batch()
        self.monitor._begin_step()

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        assert self.monitor
        self._end_batch()
        self._open_step = trainer.global_step
        self._set_counting(self._is_measured)
        if self._is_measured:
            self.monitor._watcher.calls.set_batch(batch)

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: torch.Tensor
    ) -> None:
        calls, self._calls = self._calls, []
        if self.monitor and len(calls) == 1 and (name := calls[0][0]):
            self.monitor._watcher.calls.note(pl_module.get_submodule(name), *calls[0][1:], False)

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Any
    ) -> None:
        self._end_step(trainer)

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if trainer.global_step != self._open_step:  # an optimizer_step() may bypass the optimizer
            self._end_step(trainer)
        self._end_batch()

    def _end_batch(self) -> None:
        self._open_step, self._calls = None, []
        self._set_counting(False)
        if self.monitor:
            self.monitor._watcher.calls.set_batch(None)

    def _end_step(self, trainer: Trainer) -> None:
        """Once: LBFGS goes on to evaluate the batch at other weights, which does not count."""
        if (step := self._open_step) is None:
            return
        self._end_batch()
        # Lightning divides by this in a short last group too.
        batches = trainer.accumulate_grad_batches
        if values := self._step(1 / batches if batches > 1 else None):
            # pl_module.log() would drop all but the steps that log_every_n_steps picks.
            for logger in trainer.loggers:
                logger.log_metrics(dict(values), step=step)
            whole = of_whole_model(values)
            trainer.callback_metrics.update({n: torch.tensor(v) for n, v in whole.items()})

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stop()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._stop()
