"""unit="batch": a backward pass as one gradient. It needs no more of a model than its outputs."""

import inspect
from collections.abc import Iterable

import torch
from torch import Tensor

from gradvar.torch._capture import COMPLEX, Unsupported, reason_for
from gradvar.torch._measure import LEAST_LAZY_ENTRIES, Summed, kept, totals_of
from gradvar.torch._optimizer import Scales
from gradvar.torch._passes import Pass
from gradvar.torch._tally import Batch

_NO_CALL = (
    "the pass came through no monitored call of the model, so its number of samples is unknown; "
    "call model(x) itself, and return tensors, or tuples, dicts or dataclasses of them"
)
_TOO_LATE = "more of its gradient arrived after its reduction; pass use_reentrant=False"


class BatchPass(Pass):
    """A gradient may arrive before any call, and so is held until the pass is done with it."""

    def __init__(self, variance: bool, is_mean: bool, scales: Scales | None) -> None:
        super().__init__(variance, is_mean, scales)
        self._batch: Batch | None = None
        self.calls: list[Batch] = []
        self._norms: dict[str, Tensor] = {}

    @property
    def is_ignored(self) -> bool:
        return super().is_ignored and not self.calls

    def is_continued(self) -> bool:
        """A reentrant checkpoint starts a backward() from within a custom function."""
        frame = inspect.currentframe()
        while frame and frame.f_globals.get("__name__") != "torch.autograd.function":
            frame = frame.f_back
        return frame is not None and bool(torch.autograd._is_checkpoint_valid())  # type: ignore[no-untyped-call]

    def _take_in(self, name: str, parameter: Tensor, gradient: Tensor, is_again: bool) -> None:
        try:
            if gradient.is_complex():
                raise Unsupported(COMPLEX)
            if (scale := self._scale_of(name)) is not None:
                gradient = gradient.to_dense() * scale
            if name in self._held:
                gradient = self._held[name].to_dense() + gradient
            elif is_again:
                raise Unsupported(_TOO_LATE)
            # A large one is in the CPU's cache now. The others are quicker in one call.
            if gradient.numel() >= LEAST_LAZY_ENTRIES and gradient.is_cpu:
                self._norms[name] = totals_of([Summed.whole(gradient)], gradient.device)[0]
            self._held[name] = kept(gradient)
        except Exception as error:
            self.tally.refused[name] = reason_for(error)

    def _counted(self) -> Batch | None:
        """Several calls are taken for views of the same samples, as in a contrastive loss."""
        self._batch = self._batch or max(self.calls, key=lambda call: call.samples, default=None)
        return self._batch

    def count_held(self, names: Iterable[str]) -> None:
        names = [name for name in names if name in self._held]
        if rest := {n: Summed.whole(self._held[n]) for n in names if n not in self._norms}:
            norms = totals_of([*rest.values()], self._held[names[0]].device)
            self._norms.update(zip(rest, norms, strict=True))
        held = {name: (self._held.pop(name), self._norms.pop(name)) for name in names}
        if self.objection or (batch := self._counted()) is None:
            self.tally.refused |= (
                {} if self.is_ignored else dict.fromkeys(held, self.objection or _NO_CALL)
            )
        else:
            self.tally.add_batch(batch, held, batch.samples if self._is_mean else 1)

    def finish(self) -> None:
        self.count_held(self._held)
