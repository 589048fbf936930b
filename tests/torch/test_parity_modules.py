"""The parity functions on modules with a loss of their own, two logits, or tokens."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import gradvar
from gradvar.reference.parity import cube
from torch_checks import Model

D, BITS = 6, [0, 2, 3]


def cross_entropy(logits, labels):
    return functional.cross_entropy(logits, (labels < 0).long(), reduction="none")


def hinge(logits, labels):
    return (1 - labels * (logits[:, 0] - logits[:, 1])).relu()


def lopsided(outputs, labels):
    return (outputs.sum(1) - labels - 0.5).square() * (2 + labels) + outputs[:, 0].sin()


def mlp(outputs):
    return nn.Sequential(nn.Linear(D, 7), nn.Tanh(), nn.Linear(7, outputs))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.places = nn.Embedding(2, 4), nn.Parameter(torch.randn(D, 4))
        self.layer = nn.TransformerEncoderLayer(4, 2, 5, dropout=0.0, batch_first=True)
        self.head = nn.Linear(4, 2)

    def forward(self, tokens):
        return self.head(self.layer(self.table(tokens) + self.places).mean(1))


# The model, its encoding, the loss that is passed, and the same as a function.
CASES = {
    "a function": (lambda: mlp(1), "sign", lopsided, lopsided),
    "three outputs": (lambda: mlp(3), "binary", lopsided, lopsided),
    "two logits": (lambda: mlp(2), "binary", "logistic", cross_entropy),
    "two logits, hinge": (lambda: mlp(2), "sign", "hinge", hinge),
    "tokens": (Attention, "tokens", "logistic", cross_entropy),
    "tokens and a function": (Attention, "tokens", cross_entropy, cross_entropy),
}


def problem(name):
    """The model, the options, and the gradients for every parity and for its negation."""
    make, encoding, loss, function = CASES[name]
    torch.manual_seed(0)
    model, bits = make().double(), torch.tensor(cube(D))
    inputs = {"tokens": bits, "binary": bits.double(), "sign": 1 - 2 * bits.double()}[encoding]
    outputs, labels = model(inputs), 1 - 2 * (bits @ bits.T % 2).double()

    def gradient(y):
        parts = torch.autograd.grad(
            function(outputs, y).mean(), model.parameters(), retain_graph=True
        )
        return torch.cat([part.ravel() for part in parts]).numpy()

    each = [np.stack([gradient(sign * y) for y in labels]) for sign in (1, -1)]
    return model, {"loss": loss, "encoding": encoding}, *each


@pytest.mark.parametrize("name", CASES)
def test_all_four_functions(name):
    model, options, each, negated = problem(name)
    target = sum(1 << bit for bit in BITS)
    variance = gradvar.parity_variance(D, model, **options)
    assert variance == pytest.approx(each.var(axis=0).sum(), rel=1e-10)
    assert variance <= variance.bound
    pairs = gradvar.parity_variance(D, model, degree=2, **options)
    assert pairs == pytest.approx(each[cube(D).sum(1) == 2].var(axis=0).sum(), rel=1e-8)
    spectrum = np.square(each - each.mean(axis=0)).sum(axis=1)
    np.testing.assert_allclose(gradvar.parity_spectrum(D, model, **options), spectrum, rtol=1e-8)
    with torch.no_grad():
        parts = gradvar.parity_gradient(D, BITS, model, **options)
    np.testing.assert_allclose(
        torch.cat([part.ravel() for part in parts]), each[target], atol=1e-13
    )
    signal = np.square(each[target] - negated[target]).sum() / 4
    assert gradvar.parity_signal(D, BITS, model, **options) == pytest.approx(signal, rel=1e-8)

    sampled = gradvar.parity_signal(D, BITS, model, method="sampled", samples=4096, **options)
    assert abs(sampled - signal) < 4 * sampled.stderr < signal
    drawn = gradvar.parity_variance(D, model, method="sampled", samples=2048, **options)
    assert drawn == pytest.approx(variance, rel=4 * drawn.relative_error)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_checkpoint_tells_one_function_from_another(tmp_path):
    model, path = mlp(2), tmp_path / "run.json"
    first = gradvar.parity_variance(D, model, loss=hinge, checkpoint=path)
    assert gradvar.parity_variance(D, model, loss=hinge, checkpoint=path) == first
    with pytest.raises(ValueError, match="other settings"):
        gradvar.parity_variance(D, model, loss=cross_entropy, checkpoint=path)


@pytest.mark.parametrize("method", ["exact", "sampled"])
def test_a_loss_that_ignores_the_labels_has_no_signal(method):
    options = {"loss": lambda outputs, _: outputs.square().sum(1), "method": method}
    assert gradvar.parity_variance(D, mlp(2), **options) == 0
    assert gradvar.parity_signal(D, BITS, mlp(2), **options) == 0


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (
            mlp(1),
            {"loss": lambda p, y: (p - y).square()},
            r"shape \(64,\), not \(64, 64\).*squeeze",
        ),
        (mlp(2), {"loss": lambda p, y: hinge(p, y).mean()}, r"not \(\); use reduction='none'"),
        (mlp(2), {"loss": lambda p, y: 1.0}, "not float"),
        (mlp(2), {"loss": lambda p, y: hinge(p.detach(), y)}, "loss has no gradient"),
        (mlp(3), {}, "two logits.*pass a function as loss"),
        (mlp(1), {"encoding": "tokens"}, "encoding='tokens', which gives it torch.int64"),
        (Attention(), {}, "encoding='binary', which gives it torch.float32"),
    ],
)
def test_refusals(model, options, message):
    for function in (gradvar.parity_variance, gradvar.parity_spectrum):
        with pytest.raises(ValueError, match=message):
            function(D, model, **options)
    for function in (gradvar.parity_gradient, gradvar.parity_signal):
        with pytest.raises(ValueError, match=message):
            function(D, BITS, model, **options)


def own_noise(self, h):
    return h + torch.randn(h.shape, generator=self.generator)


@pytest.mark.parametrize(
    "layer",
    [
        lambda self, h: functional.dropout(h, 0.5, self.training),
        lambda self, h: (
            h + 0 * torch.rand(()) if self.training else h
        ),  # a layer that is seldom cut
        lambda self, h: own_noise(self, h) if self.training else h,
        lambda self, h: functional.batch_norm(h, self.mean, self.var, training=self.training),
    ],
)
def test_a_module_that_is_random_or_mixes_points_is_refused(layer):
    model = Model(lambda s, x: s.b(layer(s, s.a(x)).tanh()), a=nn.Linear(D, 7), b=nn.Linear(7, 1))
    model.generator, model.mean, model.var = torch.Generator(), *map(nn.Buffer, torch.ones(2, 7))
    state = torch.get_rng_state()
    for function in (gradvar.parity_signal, gradvar.parity_gradient):
        with pytest.raises(ValueError, match=r"random, or mixes.*net\.eval"):
            function(D, BITS, model)
    assert torch.equal(state, torch.get_rng_state())
    assert model.mean.tolist() == [1] * 7
    assert gradvar.parity_signal(D, BITS, model.eval()) > 0


def test_a_monitor_does_not_change_how_ties_fall():
    model = nn.Sequential(nn.Linear(10, 20), nn.ReLU(), nn.Linear(20, 1))
    with torch.no_grad():
        model[0].weight.copy_(0.1 * torch.randint(-1, 2, (20, 10)))
        model[0].bias.zero_()
    plain = gradvar.parity_signal(10, BITS, model)
    with gradvar.torch.Monitor(model):
        monitored = gradvar.parity_signal(10, BITS, model)
    assert (monitored, monitored.backend) == (plain, plain.backend)


def test_a_signal_below_a_modules_rounding_has_an_error_bar():
    model = nn.Sequential(nn.Linear(9, 8), nn.Softplus(), nn.Linear(8, 1))
    model[0].weight.data *= 0.3
    narrow = gradvar.parity_signal(9, range(8), model, loss="square")
    wide = gradvar.parity_signal(9, range(8), model.double(), loss="square")
    assert wide.stderr == 0
    assert 100 * wide < narrow < narrow.stderr < 1e-11


def test_a_sampled_variance_in_which_no_point_has_a_part():
    model = Model(lambda s, x: s.a(x) * x.prod(1, keepdim=True), a=nn.Linear(20, 1))
    found = gradvar.parity_variance(20, model, method="sampled", samples=256)
    assert (found, found.relative_error) == (0, np.inf)
