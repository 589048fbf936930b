"""RNN, GRU and LSTM with the autograd node that they have on CUDA, and PyTorch's CPU kernels."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn
from torch.nn.utils import rnn

from torch_checks import Model, check_calls

FUNCTIONS = [torch.rnn_relu, torch.rnn_tanh, torch.lstm, torch.gru]
MODES = ["RNN_RELU", "RNN_TANH", "LSTM", "GRU"]
# Autograd is switched off inside a kernel, but not on another thread.
elsewhere = ThreadPoolExecutor(1)
shapes_in_use = []


def unfused(x, weights, stride, h, c, mode, _, __, layers, batch_first, ___, ____, both, sizes):
    weights = [each.view(shape) for each, shape in zip(weights, shapes_in_use, strict=True)]
    settings = (h, c) if mode == 2 else h, weights, stride >= 4, layers, 0.0, True, both
    if sizes:
        return FUNCTIONS[mode](x, torch.tensor(sizes), *settings)
    return FUNCTIONS[mode](x, *settings, batch_first)


def forward(x, weights, stride, _, h, c, *settings):
    outputs = unfused(x, weights, stride, h, c, *settings[:-1])
    return *outputs, *[x.new_empty(0) for _ in range(5 - len(outputs))]


def backward(x, weights, stride, _, h, c, __, *rest):
    def work():
        own = [None if t is None else t.detach().requires_grad_() for t in (x, h, c, *weights)]
        outputs = unfused(own[0], own[3:], stride, own[1], own[2], *rest[3:-3])
        sum((o * g).sum() for o, g in zip(outputs, rest, strict=False) if g is not None).backward()
        gradients = [x.new_empty(0) if t is None else t.grad for t in own]
        return *gradients[:3], gradients[3:]

    return elsewhere.submit(work).result()


library = torch.library.Library("aten", "IMPL")
library.impl("_cudnn_rnn", forward, "CPU")
library.impl("_cudnn_rnn_backward", backward, "CPU")


def as_under_autocast(weight):
    """There the node gets a copy, as one column."""
    return weight.new_empty(weight.numel(), 1).copy_(weight.view(-1, 1))


def run(self, x, lengths):
    cell, count, sizes = self.cell, len(x), []
    directions, x = cell.num_layers * (1 + cell.bidirectional), self.a(x)
    if lengths is not None:
        packed = rnn.pack_padded_sequence(x, lengths, batch_first=True)
        x, sizes = packed.data, packed.batch_sizes.tolist()
    elif not cell.batch_first:
        x = x.transpose(0, 1)
    h = self.first[: cell.proj_size or None].expand(directions, count, -1)
    c = self.first.sin().expand(directions, count, -1) if cell.mode == "LSTM" else None
    weights = [*map(as_under_autocast, cell.parameters())] if self.is_cast else [*cell.parameters()]
    shapes = cell.hidden_size, cell.proj_size, cell.num_layers, cell.batch_first
    rest = cell.dropout, True, cell.bidirectional, sizes, None
    steps, h, c = torch._cudnn_rnn(
        x, weights, len(weights) // directions, None, h, c, MODES.index(cell.mode), *shapes, *rest
    )[:3]
    assert not torch.is_grad_enabled() or steps.grad_fn.name() == "CudnnRnnBackward0"
    if lengths is not None:
        steps = rnn.pad_packed_sequence(packed._replace(data=steps), batch_first=True)[0]
    elif not cell.batch_first:
        steps = steps.transpose(0, 1)
    return steps.sum((1, 2)) + h.sum((0, 2)) + (c.square().sum((0, 2)) if c.numel() else 0)


def check(cell, slow=(), is_cast=False):
    model = Model(run, a=nn.Linear(2, 3), cell=cell, first=nn.Parameter(torch.randn(4)))
    batches = [(torch.randn(5, 6, 2), None), (torch.randn(4, 5, 2), torch.tensor([5, 3, 3, 1]))]
    shapes_in_use[:] = (each.shape for each in cell.parameters())
    model.is_cast = is_cast
    check_calls(model, batches, slow=slow)


torch.manual_seed(0)
warnings.simplefilter("ignore")
check(nn.RNN(3, 4, nonlinearity="relu", bias=False))
check(nn.RNN(3, 4, 2, batch_first=True))
check(nn.GRU(3, 4, 2, bidirectional=True, batch_first=True))
check(nn.LSTM(3, 4, 2, bidirectional=True))
check(nn.LSTM(3, 4, 2, proj_size=2, bidirectional=True, batch_first=True))
check(nn.LSTM(3, 4, proj_size=2, bias=False))
check(nn.LSTM(3, 4, 2, proj_size=2, bidirectional=True), is_cast=True)
check(nn.GRU(3, 4, bias=False), is_cast=True)
dropping = nn.GRU(3, 4, 2, dropout=0.5)
check(dropping, slow=[f"cell.{name}" for name, _ in dropping.named_parameters()])
