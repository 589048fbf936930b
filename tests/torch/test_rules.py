"""Each way to use a parameter, and the route that it takes."""

import functools
import subprocess

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations

from gradvar.torch import Monitor
from gradvar.torch._capture import flow
from torch_checks import Model, assert_report, check_model, looped, perturbed, squared_error


def using(function, **shapes):
    return Model(
        function, **{name: nn.Parameter(0.5 * torch.randn(s)) for name, s in shapes.items()}
    )


def einsum(equation, *shape):
    return using(lambda s, x: torch.einsum(equation, x, s.w).tanh(), w=shape)


def lookup(table):
    return Model(lambda s, x: s.table(x.abs().long()).tanh(), table=table)


def relative_bias(self, x):
    places = torch.arange(4)
    return (x @ x.mT + self.table[(places[:, None] - places).abs()]).softmax(-1)


def with_a_constant_first(self, x):
    return self.a(torch.cat([x, x.new_ones(len(x), 1, 4)], 1))


# Each takes (4, 4, 4), so that no axis can be told by its size.
FACTORS = {
    "einsum": lambda: einsum("bti,io->bto", 4, 3),
    "einsum by head": lambda: einsum("bhi,hio->bho", 4, 4, 4),
    "einsum into heads": lambda: einsum("bti,hid->bhtd", 2, 4, 3),
    "einsum out of heads": lambda: einsum("bhd,ohd->bo", 5, 4, 4),
    "einsum over positions": lambda: einsum("bti,st->bsi", 3, 4),
    "einsum, diagonal": lambda: einsum("bti,ti->bt", 4, 4),
    "bmm": lambda: using(lambda s, x: torch.bmm(x, s.w.expand(len(x), 4, 3)), w=(4, 3)),
    "bmm by position": lambda: using(
        lambda s, x: torch.baddbmm(s.b, x.transpose(0, 1), s.w, alpha=2).transpose(0, 1),
        w=(4, 4, 3),
        b=(4, 1, 3),
    ),
    "weight on the left": lambda: using(lambda s, x: s.w @ x, w=(3, 4)),
    "a vector": lambda: using(lambda s, x: x @ s.w, w=(4,)),
    "InstanceNorm": lambda: nn.Sequential(
        nn.Linear(4, 4), nn.InstanceNorm1d(4, affine=True), nn.Softplus()
    ),
    "InstanceNorm2d": lambda: nn.Sequential(
        nn.Unflatten(2, (2, 2)),
        nn.Conv2d(4, 3, 1),
        nn.InstanceNorm2d(3, affine=True),
        nn.ReLU(),
    ),
    "RMSNorm": lambda: nn.Sequential(nn.Linear(4, 4), nn.RMSNorm([4, 4], eps=1e-5)),
    "one plus a scale": lambda: using(lambda s, x: x * (1 + s.g) - s.b, g=(4,), b=(4, 1)),
    "a temperature": lambda: using(lambda s, x: (x / s.t.exp()).softmax(-1), t=()),
    "a mask token": lambda: using(lambda s, x: torch.where(x[..., :1] > 0, s.m, x).sin(), m=(4,)),
    "a repeated token": lambda: using(
        lambda s, x: torch.cat([s.c.repeat(len(x), 1, 1), x], 1).cumsum(1), c=(1, 2, 4)
    ),
    "sparse embedding": lambda: lookup(nn.Embedding(9, 3, sparse=True)),
    "sparse bag": lambda: Model(
        lambda s, x: s.bag(x.abs().long().flatten(1)), bag=nn.EmbeddingBag(9, 3, sparse=True)
    ),
    "an indexed table": lambda: using(lambda s, x: s.t[x.abs().long()].sin(), t=(9, 2)),
    "a table gathered and broadcast": lambda: using(relative_bias, table=(5,)),
    "a slice of a table": lambda: using(lambda s, x: (x + s.p[1:5]).sin(), p=(7, 4)),
    "stacked experts": lambda: using(
        lambda s, x: (x @ s.w[0]).tanh() @ s.w[2].T @ s.w[0], w=(4, 4, 4)
    ),
    "overlapping slices": lambda: using(lambda s, x: (x @ s.w[:4]).tanh() @ s.w[2:], w=(6, 4)),
    "a long unrolled loop": lambda: using(
        lambda s, x: functools.reduce(
            lambda h, t: (h @ s.w + (x @ s.v)[:, t % 4] + x[:, 0] * s.g).tanh(), range(14), x[:, 0]
        ),
        w=(4, 4),
        v=(4, 4),
        g=(4,),
    ),
    "weight norm": lambda: parametrizations.weight_norm(nn.Linear(4, 3)),
    "weight norm of a convolution": lambda: parametrizations.weight_norm(nn.Conv1d(4, 3, 2)),
    "spectral norm": lambda: parametrizations.spectral_norm(nn.Linear(4, 3)).eval(),
    "merged low rank": lambda: using(
        lambda s, x: functional.linear(x, s.w + 0.5 * s.b @ s.a), w=(3, 4), b=(3, 2), a=(2, 4)
    ),
    "a masked weight": lambda: using(lambda s, x: x @ (s.w * torch.ones(4, 4).tril()), w=(4, 4)),
    "joined weights": lambda: using(
        lambda s, x: functional.linear(x, torch.cat([s.q, s.k])), q=(2, 4), k=(3, 4)
    ),
    "two shapes of one weight": lambda: using(
        lambda s, x: (x @ s.w).tanh().view(-1, 2, 8) @ s.w.view(8, 2), w=(4, 4)
    ),
    "a weight on its own output": lambda: using(lambda s, x: (x @ s.w).sin() @ s.w.T, w=(4, 4)),
    "a row of ones": lambda: Model(with_a_constant_first, a=nn.Linear(4, 2)),
    "an unrolled cell": lambda: Model(
        lambda s, x: s.cell(x[:, 2], s.cell(x[:, 1], s.cell(x[:, 0]))), cell=nn.GRUCell(4, 3)
    ),
    "a Fourier transform": lambda: Model(
        lambda s, x: torch.fft.irfft(torch.fft.rfft(s.a(x), dim=1) * 1j, dim=1), a=nn.Linear(4, 4)
    ),
    "a solve": lambda: Model(
        lambda s, x: torch.linalg.solve(s.a(x) + 9 * torch.eye(4), x), a=nn.Linear(4, 4)
    ),
}


@pytest.mark.parametrize("name", FACTORS)
def test_from_factors(name):
    check_model(perturbed(FACTORS[name]()), torch.randn(4, 4, 4))


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight):
        context.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(context, gradient):
        x, weight = context.saved_tensors
        return gradient * weight, (gradient * x).sum((0, 1))


LOOPS = {
    "a custom function": lambda: (
        Model(
            lambda s, x: Scale.apply(s.a(x), s.g), a=nn.Linear(4, 4), g=nn.Parameter(torch.randn(4))
        ),
        ["g"],
    ),
    "bilinear": lambda: (Model(lambda s, x: s.b(x, x.sin()), b=nn.Bilinear(4, 4, 2)), ["b.weight"]),
}


@pytest.mark.parametrize("name", LOOPS)
def test_what_has_no_rule_runs_one_operation_per_sample(name):
    model, slow = LOOPS[name]()
    check_model(model, torch.randn(4, 4, 4), slow=slow)


def test_forming_many_values_counts_as_slow(monkeypatch):
    monkeypatch.setattr(flow, "_MANY_VALUES", 40)
    model = parametrizations.weight_norm(nn.Linear(4, 3))
    check_model(model, torch.randn(4, 4, 4), slow=["parametrizations.weight.original1"])


@pytest.mark.slow
def test_the_fused_node_of_rms_norm(python):
    """CUDA's. The script gives its backward a CPU kernel, which cannot be taken back."""
    subprocess.run(python("fused_rms_worker.py"), check=True, timeout=120)


def test_layers_after_the_last_batch_norm_can_be_selected():
    body = nn.Sequential(nn.Linear(5, 6), nn.BatchNorm1d(6), nn.Tanh())
    model, inputs = (
        nn.Sequential(body, nn.Linear(6, 4), nn.Tanh(), nn.Linear(4, 2)),
        torch.randn(8, 5),
    )
    expected = looped(model[1:], body(inputs).detach())
    with Monitor(
        model, parameters=lambda name: not name.startswith("0."), variance=True
    ) as monitor:
        squared_error(model(inputs)).mean().backward()
        assert_report(monitor.step(), expected, True)
    with Monitor(model) as monitor:
        squared_error(model(inputs)).mean().backward()
        names = "0.0.bias, 0.0.weight, 0.1.bias, 0.1.weight"
        with pytest.raises(RuntimeError, match=f"for {names}: .*after the last one"):
            monitor.step()
