"""What the trainers' callbacks share: one Monitor per training run, which never ends that run."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from gradvar.torch import Monitor, Report, _is_adaptive

PREFIX = "gradvar/"


def of_whole_model(values: Mapping[str, float]) -> dict[str, float]:
    return {name: value for name, value in values.items() if "/" not in name.removeprefix(PREFIX)}


class Measuring:
    """The monitor is paused but for the trainer's own passes, so evaluation never counts."""

    def __init__(self, every: int = 10, **monitor_arguments: Any) -> None:
        self._arguments = {"every": every, **monitor_arguments}
        wanted = self._arguments.get("parameters")
        if isinstance(wanted, Iterable) and not isinstance(wanted, str):
            self._arguments["parameters"] = list(wanted)  # each run reads them again
        # Bad arguments fail here. The stand-in draws no random number.
        stand_in = torch.nn.ParameterList([torch.zeros(1)])
        trial = self._arguments_for([torch.optim.Adam(stand_in.parameters())])
        trial["parameters"] = None
        Monitor(stand_in, **trial).close()
        self.monitor: Monitor | None = None
        self.report: Report | None = None
        self._saved: dict[str, Any] = {}
        self._told: set[str] = set()
        self._run, self._pause = ExitStack(), ExitStack()

    def __getstate__(self) -> dict[str, Any]:
        """A copy belongs to no run."""
        idle = {"monitor": None, "_run": ExitStack(), "_pause": ExitStack()}
        return vars(self) | idle | {"_saved": self._state()}

    def _arguments_for(self, optimizers: Sequence[Any]) -> dict[str, Any]:
        """`optimizers` are the trainer's, the first of which `optimizer=True` stands for."""
        given = self._arguments.get("optimizer", any(map(_is_adaptive, optimizers[:1])))
        own = (optimizers[0] if given else None) if isinstance(given, bool) else given
        return self._arguments | {"optimizer": own}

    def _state(self) -> dict[str, Any]:
        return self._saved or (self.monitor.state_dict() if self.monitor else {})

    def _check_scaler(self, scaler: Any) -> None:
        if self._arguments.get("scaler") not in (None, scaler):
            raise ValueError("scaler is not the trainer's own; leave it out, and that one is used")

    def _start(self, model: torch.nn.Module, step: int, optimizers: Sequence[Any]) -> None:
        """`step` counts the trainer's optimizer steps so far."""
        self._stop()
        state, self._saved = self._state(), {}
        with ExitStack() as run:
            monitor = run.enter_context(Monitor(model, **self._arguments_for(optimizers)))
            fresh = monitor.state_dict() | {"steps": step}
            monitor.load_state_dict(state or fresh)
            if monitor._steps != step:  # it is of another run, or outdated
                monitor.load_state_dict(fresh)
            self._run = run.pop_all()
        self.monitor, self.report, self._told = monitor, None, set()
        self._set_counting(False)

    def _stop(self) -> None:
        self._pause.close()
        self._run.close()

    def _set_counting(self, is_counting: bool) -> None:
        self._pause.close()
        if self.monitor and not is_counting:
            self._pause.enter_context(self.monitor.paused())

    @property
    def _is_measured(self) -> bool:
        return self.monitor is not None and self.monitor._watcher.step is not None

    def _step(self, loss_scale: float | None = None) -> dict[str, float]:
        """Ends a step, and returns what is to be logged."""
        assert self.monitor
        with self._warning_instead():
            if (report := self.monitor.step(loss_scale)) is not None:
                self.report = report
                low, high = self.monitor.noise_scale_interval()
                ends = {"": self.monitor.noise_scale, "_low": low, "_high": high}
                if (tokens := self.monitor.noise_scale_tokens) is not None:
                    ends["_tokens"] = tokens
                smoothed = {f"{PREFIX}smoothed_noise_scale{end}": x for end, x in ends.items()}
                return report.to_dict(PREFIX) | smoothed
        return {}

    @contextmanager
    def _warning_instead(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._warn(str(error))

    def _warn(self, reason: str) -> None:
        if reason not in self._told:
            self._told.add(reason)
            warnings.warn(
                f"gradvar logs nothing for this step, nor for others like it: {reason}",
                stacklevel=2,
            )
