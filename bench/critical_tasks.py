"""Training runs that are small enough to repeat at every batch size and learning rate."""

import copy
import functools
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

_CONTEXT = 16  # characters
_ENCODER, _TUNED_LAYERS, _WORDS = "sentence-transformers/all-MiniLM-L6-v2", 2, 8


class Task(NamedTuple):
    """
    Attributes:
        data: inputs and classes, in random order. Batches are drawn from them with replacement.
        rate: a first guess, for the largest size.
        goals: an early and a late cross-entropy on the first `judged` of the data.
    """

    model: Callable[[], nn.Module]
    data: Callable[[], tuple[Tensor, Tensor]]
    optimizer: Callable[..., torch.optim.Optimizer]
    rate: float
    goals: tuple[float, float]
    sizes: tuple[int, ...]
    judged: int


def _shuffled(inputs: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
    order = torch.randperm(len(inputs), generator=torch.Generator().manual_seed(0))
    return inputs[order], classes[order]


@functools.cache
def _digits() -> tuple[Tensor, Tensor]:
    images, labels = load_digits(return_X_y=True)
    pixels = torch.tensor(images, dtype=torch.float32) / 16
    return _shuffled(pixels - pixels.mean(0), torch.tensor(labels))


@functools.cache
def _shifted_digits() -> tuple[Tensor, Tensor]:
    """Each at nine places in a frame of 10 x 10."""
    pixels, labels = _digits()
    margins = [(left, 2 - left, top, 2 - top) for left in range(3) for top in range(3)]
    images = [nn.functional.pad(pixels.view(-1, 1, 8, 8), each) for each in margins]
    return _shuffled(torch.cat(images), labels.repeat(len(margins)))


def _perceptron() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 10))


def _convolutional() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 8, 3), nn.GroupNorm(2, 8), nn.ReLU()),
        *(nn.Conv2d(8, 16, 4, stride=2), nn.GroupNorm(2, 16), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(16 * 3 * 3, 10)),
    )


@functools.cache
def _characters() -> tuple[Tensor, Tensor]:
    """Python's help topics, as ASCII."""
    text = " ".join(" ".join(topics.values()).split()).encode("ascii", "ignore")
    windows = torch.tensor(list(text)).unfold(0, _CONTEXT + 1, 1)
    return _shuffled(windows[:, :-1], windows[:, 1:])


class _LanguageModel(nn.Module):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.characters, self.places = nn.Embedding(128, width), nn.Embedding(_CONTEXT, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 2, 4 * width, 0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 128)

    def forward(self, ids: Tensor) -> Tensor:
        hidden = self.characters(ids) + self.places(torch.arange(_CONTEXT).expand_as(ids))
        mask = nn.Transformer.generate_square_subsequent_mask(_CONTEXT)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return self.head(self.norm(hidden))


@functools.cache
def _pretrained() -> nn.Module:
    import transformers

    return transformers.AutoModel.from_pretrained(_ENCODER).eval().requires_grad_(False)


@functools.cache
def _passages() -> tuple[Tensor, Tensor]:
    """From four of Python's help topics, as the frozen lower layers hand them on."""
    import transformers

    tokenizer, rows = transformers.AutoTokenizer.from_pretrained(_ENCODER), []
    for name in ("compound", "specialnames", "types", "string-methods"):
        words = " ".join(word for word in topics[name].split() if word.isalpha())
        ids = tokenizer(words, add_special_tokens=False, verbose=False)["input_ids"]
        rows.append(torch.tensor(ids).unfold(0, _WORDS, _WORDS // 4))
    classes = torch.cat([torch.full((len(each),), number) for number, each in enumerate(rows)])
    hidden = [
        _pretrained()(ids, output_hidden_states=True).hidden_states[-1 - _TUNED_LAYERS]
        for ids in torch.cat(rows).split(256)
    ]
    return _shuffled(torch.cat(hidden), classes)


class _Adapted(nn.Module):
    """The encoder's top layers, with LoRA on their queries and values, under a new head."""

    def __init__(self) -> None:
        import peft

        super().__init__()
        self.layers = copy.deepcopy(_pretrained().encoder.layer[-_TUNED_LAYERS:])
        peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["query", "value"]), self)
        self.head = nn.Linear(_pretrained().config.hidden_size, 4)

    def forward(self, hidden: Tensor) -> Tensor:
        for layer in self.layers:
            hidden = layer(hidden)
        return self.head(hidden.mean(1))


_SGD, _ADAM = torch.optim.SGD, functools.partial(torch.optim.Adam, fused=True)
_MOMENTUM = functools.partial(torch.optim.SGD, momentum=0.9)
_WIDE, _NARROW = (2, 8, 32, 128, 512, 2048), (2, 8, 32, 128, 512)
TASKS = {
    "Digits, SGD": Task(_perceptron, _digits, _SGD, 2, (0.3, 0.05), _WIDE, 1797),
    "Digits, Adam": Task(_perceptron, _digits, _ADAM, 0.05, (0.3, 0.05), _WIDE, 1797),
    "Convolutions, momentum": Task(
        _convolutional, _shifted_digits, _MOMENTUM, 0.1, (1, 0.2), _WIDE, 2048
    ),
    "Convolutions, Adam": Task(_convolutional, _shifted_digits, _ADAM, 0.02, (1, 0.2), _WIDE, 2048),
    "Language model, Adam": Task(_LanguageModel, _characters, _ADAM, 0.02, (2.6, 2), _NARROW, 512),
    "LoRA, Adam": Task(_Adapted, _passages, _ADAM, 0.01, (1, 0.7), _NARROW, 256),
}
