"""The models on which `Monitor` is measured, each with its batches and its goals."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, parametrize

_WORDS, _WIDTH = 4096, 256
_TEXT = {"vocab_size": _WORDS, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
_LAYERS = {**_TEXT, "hidden_size": _WIDTH, "num_hidden_layers": 4, "num_attention_heads": 4}

Batch = tuple[Any, Any]  # inputs and targets


class Case(NamedTuple):
    """`goals` are in plain steps: the SNR alone and with variances read, and then both with fusing.

    A case without `peers` is only set against its plain step.
    """

    model: nn.Module
    batches: list[Batch]
    goals: tuple[float, ...] = ()
    autocast: bool = False
    peers: bool = True

    def loss(self, model: Any, inputs: Any, targets: Any) -> Any:
        is_narrow = self.autocast and next(model.parameters()).dtype != torch.float64
        with torch.autocast(inputs.device.type, torch.bfloat16, enabled=is_narrow):
            return functional.cross_entropy(model(inputs).flatten(0, -2), targets.flatten())

    def exact_norms(self) -> Any:
        """Of the last batch, from a float64 backward pass for each sample."""
        wide = copy.deepcopy(self.model).double()
        for part in wide.modules():  # the grouped product has no float64
            if hasattr(part, "set_experts_implementation") and "Mixtral" in type(part).__name__:
                part.set_experts_implementation("eager")
        parameters, norms = [p for p in wide.parameters() if p.requires_grad], []
        for x, y in zip(*self.batches[-1], strict=True):
            loss = self.loss(wide, (x.double() if x.is_floating_point() else x)[None], y[None])
            gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
            norms.append(sum(gradient.square().sum() for gradient in gradients))
        return torch.stack(norms)


class _Library(nn.Module):
    """One of the Transformers library's, as a function from tokens to logits."""

    def __init__(self, family: str, head: str, **settings: Any) -> None:
        import transformers

        super().__init__()
        config = getattr(transformers, f"{family}Config")(**settings)
        self.inner = getattr(transformers, f"AutoModelFor{head}").from_config(config).eval()

    def forward(self, tokens: Any) -> Any:
        if self.inner.config.is_encoder_decoder:
            return self.inner(tokens, decoder_input_ids=tokens).logits
        # Module hooks cannot tell the samples apart in a table of positions that is read once.
        positions = torch.arange(tokens.shape[1], device=tokens.device).repeat(len(tokens), 1)
        return self.inner(tokens, position_ids=positions).logits


class _Recurrent(nn.Module):
    def __init__(self, kind: type[nn.RNNBase]) -> None:
        super().__init__()
        self.table, self.head = nn.Embedding(_WORDS, _WIDTH), nn.Linear(_WIDTH, 10)
        self.cell = kind(_WIDTH, _WIDTH, 2, batch_first=True)

    def forward(self, tokens: Any) -> Any:
        return self.head(self.cell(self.table(tokens))[0])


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


def _text(samples: int, *lengths: int, classes: int = _WORDS) -> list[Batch]:
    shapes = [(samples, length) for length in lengths]
    return [(torch.randint(2, _WORDS, shape), torch.randint(classes, shape)) for shape in shapes]


def _mlp() -> Case:
    model = nn.Sequential(
        nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10)
    )
    return Case(model, [(torch.randn(256, 784), torch.randint(10, (256,)))], (1.15, 1.7, 1.1, 1.45))


def _lenet() -> Case:
    def stage(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)]

    head = [nn.Flatten(), nn.Linear(32 * 7 * 7, 400), nn.ReLU(), nn.Linear(400, 10)]
    batch = torch.randn(128, 1, 28, 28), torch.randint(10, (128,))
    return Case(
        nn.Sequential(*stage(1, 16), *stage(16, 32), *head), [batch], (1.3, 1.4, 1.15, 1.25)
    )


def _gpt2(head: str = "CausalLM") -> nn.Module:
    return _Library("GPT2", head, **_LAYERS, n_positions=256)


def _narrow_gpt2() -> nn.Module:
    """Its arithmetic costs next to nothing, as a larger model's does to the host of a GPU."""
    sizes = {"hidden_size": 16, "num_hidden_layers": 12, "num_attention_heads": 2}
    return _Library("GPT2", "CausalLM", **_TEXT, **sizes, n_positions=64)


def _llama() -> nn.Module:
    return _Library("Llama", "CausalLM", **_LAYERS, intermediate_size=688)


def _t5() -> nn.Module:
    return _Library(
        "T5", "Seq2SeqLM", **_TEXT, d_model=_WIDTH, d_ff=1024, num_layers=2, num_heads=4
    )


def _mixtral() -> nn.Module:
    settings = {**_LAYERS, "num_hidden_layers": 2, "num_key_value_heads": 4}
    return _Library("Mixtral", "CausalLM", **settings, intermediate_size=512)


CASES: dict[str, Callable[[], Case]] = {
    "GPT-2, host only": lambda: Case(_narrow_gpt2(), _text(4, 8), (1.5,), peers=False),
    "MLP": _mlp,
    "LeNet": _lenet,
    "GPT-2": lambda: Case(_gpt2(), _text(8, 128), (1.15, 1.35, 1.08, 1.2)),
    "Llama": lambda: Case(_llama(), _text(8, 128), (1.15, 1.35, 1.08, 1.2)),
    "GPT-2, new lengths": lambda: Case(
        _gpt2(), _text(8, *range(113, 144), 128), (1.2, 1.4, 1.12, 1.25)
    ),
    "GPT-2, bfloat16": lambda: Case(_gpt2(), _text(8, 128), (1.25, 1.5, 1.2, 1.35), autocast=True),
    "T5": lambda: Case(_t5(), _text(16, 64), (1.3, 1.5, 1.2, 1.35)),
    "LSTM": lambda: Case(_Recurrent(nn.LSTM), _text(32, 32, classes=10), (4, 4)),
    "GRU": lambda: Case(_Recurrent(nn.GRU), _text(32, 32, classes=10)),
    "sequence classifier": lambda: Case(
        _gpt2("SequenceClassification"), [(x, y[:, 0]) for x, y in _text(16, 63, 65, 64, classes=2)]
    ),
    "mixture of experts": lambda: Case(_mixtral(), _text(16, 63, 65, 64)),
    "weight norm": lambda: Case(
        _stack(parametrizations.weight_norm), _text(16, 64, classes=_WIDTH), (1.8,), peers=False
    ),
    "merged LoRA": lambda: Case(_stack(_merged), _text(16, 64, classes=_WIDTH)),
}


class _Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.first_norm = heads, nn.LayerNorm(width)
        self.attend, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        expand, shrink = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.feed = nn.Sequential(nn.LayerNorm(width), expand, nn.GELU(), shrink)

    def forward(self, x: Any) -> Any:
        parts = (
            self.attend(self.first_norm(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        )
        x = x + self.mix(
            functional.scaled_dot_product_attention(*parts, is_causal=True)
            .transpose(1, 2)
            .flatten(2)
        )
        return x + self.feed(x)


def transformer(words: int, width: int, heads: int, blocks: int, shape: tuple[int, int]) -> Case:
    """In plain PyTorch, for a machine that has nothing else."""
    layers = [_Block(width, heads) for _ in range(blocks)]
    model = nn.Sequential(
        nn.Embedding(words, width), *layers, nn.LayerNorm(width), nn.Linear(width, words)
    )
    return Case(model, [(torch.randint(words, shape), torch.randint(words, shape))])
