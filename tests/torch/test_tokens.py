"""`report.tokens`, and the noise scale in tokens."""

import pytest
import torch
from torch import nn

from gradvar.torch import Monitor

IDS = torch.tensor([[3, 4, 5, 6], [1, 2, 0, 0], [0, 0, 0, 7]])
LABELS = torch.tensor([[-100, 4, 5, 6], [-100, 2, -100, -100], [-100, -100, 0, -100]])


class Reader(nn.Module):
    def __init__(self, padding=None):
        super().__init__()
        self.table, self.head = nn.Embedding(8, 3, padding).requires_grad_(False), nn.Linear(3, 1)

    def forward(self, words=None, attention_mask=None, input_ids=None, vectors=None, **_):
        given = input_ids if words is None else words
        return self.head(self.table(given) if vectors is None else vectors)


def tokens(model, *arguments, unit="sample", **keywords):
    """Of two passes."""
    with Monitor(model, unit=unit, variance=True) as monitor:
        for _ in range(2):
            model(*arguments, **keywords).square().mean().backward()
        return monitor.step().tokens


@pytest.mark.parametrize(
    ("padding", "arguments", "keywords", "expected"),
    [
        (None, [IDS], {}, 12),
        (None, [IDS.int()], {"unit": "batch"}, 12),
        (None, [IDS, IDS > 0], {}, 7),
        (None, [], {"attention_mask": (IDS > 0).float(), "input_ids": IDS}, 7),
        (None, [IDS], {"src_key_padding_mask": IDS == 0}, 7),
        (None, [IDS], {"labels": LABELS}, 9),
        (None, [IDS], {"labels": LABELS, "attention_mask": IDS > 0}, 7),
        (0, [IDS], {}, 7),
        (0, [IDS, torch.ones(3, 4)], {}, 12),
        (None, [IDS[0]], {"cu_seqlens": torch.tensor([0, 1, 4])}, 4),
    ],
)
def test_padding_is_left_out(padding, arguments, keywords, expected):
    assert tokens(Reader(padding), *arguments, **keywords) == 2 * expected


def test_other_batches_have_no_tokens():
    vectors = torch.randn(3, 4, 3)
    assert tokens(Reader(), IDS[0]) is None  # one id to a sample
    assert tokens(Reader(), vectors=vectors) is None
    assert tokens(Reader(), attention_mask=(IDS > 0).long(), vectors=vectors) is None
    assert tokens(nn.Linear(3, 1), vectors) is None


def test_only_the_passes_that_count():
    model = Reader()
    with Monitor(model) as monitor:
        model(IDS).mean().backward()
        model.zero_grad()
        with monitor.paused():
            model(IDS).mean().backward()
        model.zero_grad()
        (
            model(IDS[:, :1]).mean((1, 2)) - model(IDS[:, 1:3]).mean((1, 2))
        ).square().mean().backward()
        model(IDS)
        report = monitor.step()
    assert (report.snr.count, report.tokens) == (3, 9)
    assert str(report).startswith("3 samples, 9 tokens\n")


@pytest.mark.usefixtures("graphs")
def test_a_compiled_model():
    model = Reader()
    with Monitor(model) as monitor:
        torch.compile(model, backend="aot_eager", fullgraph=True)(IDS, IDS > 0).mean().backward()
        assert monitor.step().tokens == 7


def test_the_noise_scale_in_tokens():
    model = Reader()
    with Monitor(model, window=2) as monitor:
        assert monitor.noise_scale_tokens is None
        for shape in [(4, 20), (8, 3), (16, 6)]:
            model(torch.randint(8, shape)).square().mean().backward()
            monitor.step()
    assert monitor.history["tokens"] == [80, 24, 96]
    assert monitor.noise_scale_tokens == pytest.approx(monitor.noise_scale * 120 / 24)
    assert monitor.history["noise_scale_tokens"][-1] == monitor.noise_scale_tokens
    assert f"samples, or {monitor.noise_scale_tokens:.3g} tokens" in str(monitor)
