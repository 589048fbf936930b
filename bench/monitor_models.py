"""`Monitor` on models whose shapes or routing change, or whose weights are computed."""

import copy
import functools
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, parametrize

import gradvar
from bench.harness import Contender, Run, relative_error

_WORDS, _WIDTH, _SAMPLES, _LENGTH = 2048, 256, 16, 64
_TEXT = {"vocab_size": _WORDS, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
_LAYERS = {**_TEXT, "hidden_size": _WIDTH, "num_hidden_layers": 2, "num_attention_heads": 4}


def _library_model(family: str, head: str, **settings: Any) -> nn.Module:
    import transformers

    config = getattr(transformers, f"{family}Config")(**settings)
    return getattr(transformers, f"AutoModelFor{head}").from_config(config).eval()


class _LowRank(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.up, self.down = (nn.Parameter(0.1 * torch.randn(s)) for s in ((size, 8), (8, size)))

    def forward(self, weight: Any) -> Any:
        return weight + self.up @ self.down


def _merged(layer: nn.Linear) -> nn.Module:
    layer.requires_grad_(False)
    return parametrize.register_parametrization(layer, "weight", _LowRank(_WIDTH))


def _stack(change: Callable[[nn.Linear], nn.Module]) -> nn.Module:
    layers = [nn.Sequential(change(nn.Linear(_WIDTH, _WIDTH)), nn.GELU()) for _ in range(4)]
    return nn.Sequential(nn.Embedding(_WORDS, _WIDTH).requires_grad_(False), *layers)


MODELS: dict[str, Callable[[], nn.Module]] = {
    "GPT-2": lambda: _library_model("GPT2", "CausalLM", **_LAYERS),
    "sequence classifier": lambda: _library_model("GPT2", "SequenceClassification", **_LAYERS),
    "mixture of experts": lambda: _library_model(
        "Mixtral", "CausalLM", **_LAYERS, intermediate_size=512, num_key_value_heads=4
    ),
    "T5": lambda: _library_model(
        "T5", "Seq2SeqLM", **_TEXT, d_model=_WIDTH, d_ff=1024, num_layers=2, num_heads=4
    ),
    "weight norm": lambda: _stack(parametrizations.weight_norm),
    "merged LoRA": lambda: _stack(_merged),
}


def _losses(model: nn.Module, tokens: Any) -> Any:
    is_seq2seq = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    outputs = model(tokens, decoder_input_ids=tokens) if is_seq2seq else model(tokens)
    scores = getattr(outputs, "logits", outputs)
    scores = scores.view(len(tokens), -1, scores.shape[-1])
    labels = tokens[:, : scores.shape[1]] % scores.shape[2]
    each = functional.cross_entropy(scores.flatten(0, 1), labels.flatten(), reduction="none")
    return each.view(len(tokens), -1).mean(1)


def _exact_norms(model: nn.Module, tokens: Any) -> Any:
    wide = copy.deepcopy(model).double()
    if hasattr(wide, "set_experts_implementation"):  # the grouped product has no float64
        wide.set_experts_implementation("eager")
    parameters = [p for p in wide.parameters() if p.requires_grad]
    rows = (
        torch.autograd.grad(_losses(wide, row[None]).sum(), parameters, materialize_grads=True)
        for row in tokens
    )
    return torch.stack([sum(g.square().sum() for g in row) for row in rows])


def _steps(model: nn.Module, batches: list[Any], is_monitored: bool) -> Contender:
    """One step on each batch."""
    monitor = gradvar.torch.Monitor(model) if is_monitored else None

    def run() -> Any:
        for batch in batches:
            model.zero_grad()
            _losses(model, batch).mean().backward()
            norms = monitor and monitor.step().squared_norms
        return norms

    return run


def _passes(steps: Contender) -> int:
    """How often autograd's engine is started, by anybody."""
    engine = torch.autograd._engine_run_backward
    with mock.patch.object(torch.autograd, "_engine_run_backward", wraps=engine) as counted:
        steps()
    return counted.call_count


def measure(run: Run, name: str) -> None:
    model = MODELS[name]().to(run.device)
    samples, length = (2, 3) if run.quick else (_SAMPLES, _LENGTH)
    batches = [
        torch.randint(2, _WORDS, (samples, length + n), device=run.device) for n in (-1, 1, 0)
    ]
    contenders = {
        label: _steps(copy.deepcopy(model), batches, label == "gradvar")
        for label in ("plain steps", "gradvar")
    }
    run.note(name, "backward passes", _passes(contenders["gradvar"]) / len(batches), "per step")
    error = functools.partial(relative_error, exact=_exact_norms(model, batches[-1]))
    run.compare(f"three steps of {name}, of three lengths", contenders, error, rounds=9)
