"""What it costs that a sample is a pair or a document, beside the same model's ordinary rows."""

import copy
import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

import gradvar
from bench.harness import Contender, Run, relative_error
from bench.monitor import case_for, in_own_turns

Losses = Callable[[Any, Any, Any], Any]  # from the model, tokens and positions; one for each sample


def _token_losses(model: Any, tokens: Any, positions: Any) -> Any:
    logits = model(tokens, position_ids=positions, use_cache=False).logits
    each = functional.cross_entropy(logits.flatten(0, 1), tokens.flatten(), reduction="none")
    return each.view_as(tokens)


def _rows(*given: Any) -> Any:
    return _token_losses(*given).mean(1)


def _preference(token_losses: Any) -> Any:
    chosen, rejected = token_losses.sum(1).chunk(2)
    return functional.softplus(0.01 * (chosen - rejected))


def _pairs(*given: Any) -> Any:
    """A preference loss with no reference, so that the plain step is that of the rows."""
    return _preference(_token_losses(*given))


def _dpo(model: Any, *batch: Any) -> Any:
    """As at its first step, where the frozen reference is still the model."""
    with torch.no_grad():
        reference = _token_losses(model, *batch)
    return _preference(_token_losses(model, *batch) - reference)


def _documents(model: Any, tokens: Any, positions: Any) -> Any:
    each, documents = _token_losses(model, tokens, positions), (positions == 0).flatten().cumsum(0)
    return each.new_zeros(int(documents[-1])).index_add(0, documents - 1, each.flatten())


def _packed(tokens: Any) -> Any:
    """Positions of documents with 32 tokens on average."""
    places = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
    starts = places * (torch.rand(tokens.shape, device=tokens.device) < 1 / 32)
    starts[:, -1] = 0  # or the last would look like padding
    return places - starts.cummax(1).values


def _step(model: Any, losses: Losses, batches: list[Any], is_measured: bool) -> Contender:
    own, turns = copy.deepcopy(model), itertools.cycle(batches)
    monitor = gradvar.torch.Monitor(own) if is_measured else None

    def step() -> Any:
        own.zero_grad()
        losses(own, *next(turns)).mean().backward()
        report = monitor and monitor.step()
        return report.squared_norms if report else None

    return in_own_turns(monitor, step) if monitor else step  # type: ignore[arg-type,return-value]


def _without_result(step: Contender) -> Contender:
    def own() -> None:
        step()

    return own


def _exact(model: Any, losses: Losses, batch: Any) -> Any:
    wide = copy.deepcopy(model).double()
    gradients = functools.partial(
        torch.autograd.grad, inputs=[*wide.parameters()], retain_graph=True
    )
    return torch.stack(
        [sum(g.square().sum() for g in gradients(each)) for each in losses(wide, *batch)]
    )


def main(run: Run) -> None:
    torch.manual_seed(0)
    case = case_for(run, "Llama", quick_rows=4)
    model, tokens = case.model.inner, case.batches[0][0]
    plain = [(tokens, torch.arange(tokens.shape[1], device=run.device).expand_as(tokens))]
    packed = [(tokens, _packed(tokens)) for _ in range(16)]
    kinds = {"DPO": (_dpo, plain), "pairs": (_pairs, plain), "documents": (_documents, packed)}
    for name, (losses, batches) in kinds.items():
        steps = {
            "plain step": _step(model, losses, batches, False),
            "gradvar": _step(model, losses, batches, True),
            "plain step by rows": _step(model, _rows, plain, False),
            "gradvar by rows": _without_result(_step(model, _rows, plain, True)),
        }
        error = functools.partial(relative_error, exact=_exact(model, losses, batches[0]))
        seconds = run.compare(f"a step of Llama, {name}", steps, error, 30, one_pool=True)
        own, usual = (
            seconds[f"gradvar{by}"] / seconds[f"plain step{by}"] for by in ("", " by rows")
        )
        run.goal(name, "over the ordinary row", own - usual, "steps", most=0.05)
