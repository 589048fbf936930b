"""RNN, GRU and LSTM take factors, whether PyTorch unrolls them or runs them as one operation."""

import subprocess

import pytest
import torch
from torch import nn

from gradvar.torch._capture.ops import rnn
from torch_checks import Model, check_calls, check_model, squared_error

SETTINGS = [
    {},
    {"bias": False},
    {"num_layers": 2, "bidirectional": True},
    {"num_layers": 2, "dropout": 0.0, "bias": False},
]


def last_states(self, x):
    """Learned first states, and a loss on every output."""
    count = self.cell.num_layers * (1 + self.cell.bidirectional)
    first = self.first.expand(2, count, len(x), 3)
    is_lstm = isinstance(self.cell, nn.LSTM)
    steps, last = self.cell(self.a(x), tuple(first) if is_lstm else first[0])
    return steps.sum((1, 2))[:, None] + (last[0] * last[1] if is_lstm else last).sum(0)


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
def test_factors(kind, settings):
    cell = kind(4, 3, batch_first=True, **settings)
    first = nn.Parameter(torch.randn(2, 1, 1, 3))
    check_model(Model(last_states, a=nn.Linear(4, 4), cell=cell, first=first), torch.randn(4, 4, 4))


def test_time_first_with_only_the_last_state_used():
    model = Model(lambda s, x: s.cell(x)[1][1], cell=nn.LSTM(3, 2, bidirectional=True))
    check_model(model, torch.randn(6, 5, 3), lambda out: squared_error(out, 1), axis=1)


def test_a_sample_of_several_sequences():
    model = Model(
        lambda s, x: s.cell(x.flatten(0, 1))[0].unflatten(0, (-1, 2)),
        cell=nn.LSTM(3, 2, batch_first=True),
    )
    check_calls(model, [(torch.randn(3, 2, 5, 3),), (torch.randn(4, 2, 2, 3),)])


def test_a_rerun_that_strays_from_the_real_one_takes_the_loop(monkeypatch):
    cell = rnn._cell
    monkeypatch.setattr(rnn, "_cell", lambda *given: [1.01 * each for each in cell(*given)])
    model = Model(lambda s, x: s.cell(x)[0], cell=nn.LSTM(4, 2, bias=False, batch_first=True))
    check_model(model, torch.randn(4, 4, 4), slow=["cell.weight_ih_l0", "cell.weight_hh_l0"])


@pytest.mark.slow
def test_the_node_of_cudnn(python):
    """The script gives it CPU kernels, which cannot be taken back."""
    subprocess.run(python("cudnn_rnn_worker.py"), check=True, timeout=300)
