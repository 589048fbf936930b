"""Per-sample gradients of a model in one call."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from gradvar._core import from_array
from gradvar.per_sample import PerSampleGradients
from gradvar.torch import _compat, _self_check
from gradvar.torch._borrowed import with_own_memory
from gradvar.torch._capture import UNMONITORED, Backward, NoPerSampleGradient, PerSample
from gradvar.torch._compat import engine, tensors
from gradvar.torch._messages import UNSEEN, Refusal, warn_of_loops
from gradvar.torch._parallel import is_distributed, is_sharded, layouts_in
from gradvar.torch._selection import Wanted, chosen_parameters


class _ThisThread(threading.local):
    is_own = False


this_thread = _ThisThread()


@contextmanager
def _own_passes() -> Iterator[None]:
    """Monitors ignore the passes in here. Autograd keeps to this thread, so that they can tell."""
    before, this_thread.is_own = this_thread.is_own, True
    try:
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        this_thread.is_own = before


def version_objection() -> str | None:
    if _compat.is_tested():
        return None
    with _own_passes():
        return _self_check.objection(_captured)


def _gradients_of(
    losses: Tensor, parameters: Mapping[str, Tensor], others: Iterable[Tensor] = ()
) -> dict[str, PerSampleGradients]:
    """From one loss per sample, whose graph this uses up. `others` are weights too, and no data."""
    if objection := version_objection():
        raise Refusal(dict.fromkeys(parameters, objection))
    return _captured(losses, parameters, others)


def _captured(
    losses: Tensor, parameters: Mapping[str, Tensor], others: Iterable[Tensor] = ()
) -> dict[str, PerSampleGradients]:
    samples, gradients, refused, loops = len(losses), {}, {}, {}
    leaves = dict.fromkeys(map(id, others), UNMONITORED)
    leaves |= {id(parameter): number for number, parameter in enumerate(parameters.values())}
    is_watched = any(map(tensors.has_hooks, parameters.values()))  # those get the real sums
    with (
        closing(Backward([losses], leaves, losses.device, not is_watched, None)) as backward,
        _own_passes(),
    ):
        backward.follow_losses(samples)
        sums = torch.autograd.grad(
            losses, [*parameters.values()], torch.ones_like(losses), allow_unused=True
        )
        for number, ((name, parameter), total) in enumerate(
            zip(parameters.items(), sums, strict=True)
        ):
            try:
                found = PerSample() if total is None else backward.take(number, total)
                if any(found.flags):
                    raise NoPerSampleGradient(UNSEEN)
                gradients[name] = found.built() if found.parts else _zeros(parameter, samples)
                if found.looped:
                    loops[name] = found.looped
            except NoPerSampleGradient as error:
                refused[name] = str(error)
    if refused:
        raise Refusal(refused)
    warn_of_loops(loops, samples, stacklevel=4)
    return gradients


def _zeros(parameter: Tensor, samples: int) -> PerSampleGradients:
    """They take no memory."""
    return from_array(parameter.new_zeros(()).expand(samples, *parameter.shape), "zeros")


def _whole_parameters(model: torch.nn.Module, wanted: Wanted = None) -> dict[str, Tensor]:
    parameters, _ = chosen_parameters(model, wanted)
    if is_distributed() and (any(map(is_sharded, model.parameters())) or layouts_in(model)):
        raise TypeError(
            "model is sharded across ranks, by FSDP or as DTensors, so no rank can hold its "
            "per-sample gradients; pass a whole copy of it, or use a Monitor"
        )
    return parameters


def unwrapped(model: torch.nn.Module) -> torch.nn.Module:
    """A call of DistributedDataParallel itself prepares a reduction, and waits for other ranks."""
    is_wrapper = isinstance(model, torch.nn.parallel.DistributedDataParallel)
    return model.get_submodule("module") if is_wrapper else model


def per_sample_gradients(
    model: torch.nn.Module,
    loss_fn: Callable[[Any, Any], Tensor],
    inputs: Any,
    targets: Any,
    parameters: Wanted = None,
) -> dict[str, PerSampleGradients]:
    """Each trainable parameter's per-sample gradients, by name. `.grad` is left as it is.

    `loss_fn(outputs, targets)` gives one loss per sample, shape (N,). A tuple of `inputs` is passed
    to the model as positional arguments, and a dict as keywords. The results stay as they are when
    the inputs or the model change.

    `parameters` keeps to some: their names, or a predicate on the name.
    """
    chosen, model = _whole_parameters(model, parameters), unwrapped(model)
    with torch.enable_grad(), _own_passes():
        with engine.differentiable_checkpoints(lambda: this_thread.is_own):
            if isinstance(inputs, Mapping):
                outputs = model(**inputs)
            elif isinstance(inputs, tuple) and not isinstance(inputs, PackedSequence):
                outputs = model(*inputs)
            else:
                outputs = model(inputs)
        losses = loss_fn(outputs, targets)
        if (
            not isinstance(losses, Tensor)
            or losses.ndim != 1
            or not losses.requires_grad
            or not len(losses)
        ):
            got = tuple(losses.shape) if isinstance(losses, Tensor) else type(losses).__name__
            raise ValueError(
                f"loss_fn must give one differentiable loss per sample, shape (N,), not {got}; "
                "use reduction='none', and sum over any other axes"
            )
        gradients = _gradients_of(losses, chosen, model.parameters())
        return with_own_memory(gradients, model, (inputs, targets))
