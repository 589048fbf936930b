"""`fused=True`, and what the monitor puts off. `check_model` runs every other model fused too."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils.checkpoint import checkpoint

from gradvar.torch import Monitor
from torch_checks import Model, assert_report, looped, mlp, squared_error, train_step


class Products(TorchDispatchMode):
    """Counts the matrix products that PyTorch makes, and its convolutions' weight products."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        is_convolution = func is torch.ops.aten.convolution_backward.default
        self.count += func is torch.ops.aten.mm.default or (is_convolution and any(args[-1][1:]))
        return func(*args, **(kwargs or {}))


def weight(*shape):
    return nn.Parameter(torch.randn(shape) / 3)


def layers():
    return nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6, bias=False))


def routed(self, x):
    rows = x.flatten(0, 1)
    chosen = (rows[:, 0] > 0).nonzero()[:, 0]
    return rows.index_add(0, chosen, self.expert(rows[chosen])).view_as(x)


# The model, and the parameters whose product is gradvar's. The input is (5, 6, 6).
MODELS = {
    "dense": lambda: (layers(), {"0.weight", "2.weight"}),
    "one position": lambda: (nn.Sequential(nn.Flatten(), nn.Linear(36, 30)), set()),
    "as it lies, and turned": lambda: (
        Model(lambda s, x: (x @ s.a).tanh() @ s.b.T, a=weight(6, 6), b=weight(4, 6)),
        {"a", "b"},
    ),
    "stored by columns": lambda: (
        Model(lambda s, x: x @ s.a, a=nn.Parameter(torch.randn(4, 6).T)),
        {"a"},
    ),
    "reshaped": lambda: (Model(lambda s, x: x @ s.a.view(4, 6).T, a=weight(2, 2, 6)), {"a"}),
    "convolutions": lambda: (
        nn.Sequential(
            nn.Conv1d(6, 4, 3, padding=1, groups=2), nn.Tanh(), nn.ConvTranspose1d(4, 3, 2, 2)
        ),
        {"0.weight", "2.weight"},
    ),
    "channels last": lambda: (
        nn.Sequential(nn.Unflatten(2, (2, 3)), nn.Conv2d(6, 4, 2, padding=1)).to(
            memory_format=torch.channels_last
        ),
        {"1.weight"},
    ),
    "an expert": lambda: (Model(routed, expert=nn.Linear(6, 6)), {"expert.weight"}),
    "checkpoint": lambda: (
        Model(lambda s, x: checkpoint(s.a, x, use_reentrant=False), a=layers()),
        {"a.0.weight", "a.2.weight"},
    ),
    "reentrant checkpoint": lambda: (
        Model(
            lambda s, x: checkpoint(s.b, s.a(x), use_reentrant=True),
            a=nn.Linear(6, 6),
            b=nn.Linear(6, 2),
        ),
        {"a.weight", "b.weight"},
    ),
    "used twice": lambda: (
        Model(lambda s, x: s.b(s.a(s.a(x).tanh())), a=nn.Linear(6, 6), b=nn.Linear(6, 2)),
        {"b.weight"},
    ),
}


@pytest.mark.parametrize("variance", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_each_fused_weight_spares_pytorch_a_product(name, variance):
    (model, fused), inputs = MODELS[name](), torch.randn(5, 6, 6)
    plain, counts = copy.deepcopy(model), []
    with Monitor(model, fused=True, variance=variance) as monitor:
        for each in (plain, model):
            loss = squared_error(each(inputs)).mean()
            with Products() as products:
                loss.backward()
            counts.append(products.count)
        report = monitor.step()
    assert {name for name, route in monitor.routes.items() if route == "fused"} == fused
    assert counts[0] - counts[1] == len(fused)
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, check_stride=True)
    if "reentrant" in name:  # which the oracle's autograd.grad cannot pass
        plain.function = lambda s, x: s.b(s.a(x))
    assert_report(report, looped(plain, inputs), variance)


@pytest.mark.parametrize("batches", [(1, 1, 1), (4, 1, 3)])
def test_accumulation(batches):
    model, inputs = layers(), torch.randn(sum(batches), 3, 6)
    with Monitor(model, fused=True, variance=True) as monitor:
        for batch in inputs.split(batches):
            squared_error(model(batch)).mean().backward()
        assert_report(monitor.step(), looped(model, inputs), True)
    assert monitor.routes["0.weight"] == "fused"


def test_autocast():
    model, inputs = layers(), torch.randn(8, 9, 6)
    plain = copy.deepcopy(model)
    with Monitor(model, fused=True, variance=True) as monitor:
        for each in (plain, model):
            with torch.autocast("cpu", torch.bfloat16):
                outputs = each(inputs)
            squared_error(outputs.float()).mean().backward()
        assert_report(monitor.step(), looped(plain, inputs), True, 3e-2)
    assert monitor.routes["0.weight"] == "fused"
    torch.testing.assert_close(model[0].weight.grad, plain[0].weight.grad, rtol=1e-2, atol=1e-5)


def test_variances_at_a_large_mean():
    model = nn.Linear(20, 3, bias=False)
    inputs = 1 + 1e-4 * torch.randn(40, 5, 20)
    with Monitor(model, fused=True, variance=True) as monitor:
        model(inputs).sum((1, 2)).mean().backward()
        report = monitor.step()
    expected = inputs.double().sum(1).var(0).expand(3, 20)
    torch.testing.assert_close(report.parameters["weight"].variance, expected, rtol=1e-4, atol=0)
    assert report.snr.noise == pytest.approx(expected.sum().item(), rel=1e-4)


def test_a_pass_that_fails_in_a_fused_node_leaves_no_mode_behind():
    model, inputs = nn.Conv1d(6, 2, 2), torch.randn(4, 6, 3)

    def fail(_):
        raise KeyError("the user's own")

    with Monitor(model, fused=True) as monitor:
        outputs = model(inputs)
        outputs.grad_fn.register_prehook(fail)
        with pytest.raises(KeyError):
            squared_error(outputs).mean().backward()
        assert not _get_current_dispatch_mode_stack()
        assert_report(train_step(model, monitor, inputs), looped(model, inputs), False)


def test_an_input_that_is_the_weight_itself():
    model = Model(lambda s, x: x @ s.weight.T, weight=weight(6, 6))
    gradients = []
    for fused in (False, True):
        model.zero_grad()
        inputs = model.weight.detach().view(3, 2, 6).requires_grad_()
        with Monitor(model, fused=fused):
            squared_error(model(inputs)).mean().backward()
        gradients.append([inputs.grad, model.weight.grad])
    torch.testing.assert_close(*gradients)


def test_a_refused_step_still_gets_its_gradient():
    model, inputs = layers(), torch.randn(4, 3, 6)
    plain = copy.deepcopy(model)
    with Monitor(model, fused=True) as monitor:
        for each in (plain, model):
            (squared_error(each(inputs)).mean() + each[0].weight.square().sum()).backward()
        with pytest.raises(RuntimeError, match=r"0\.weight: part of the gradient"):
            monitor.step()
    torch.testing.assert_close(model[0].weight.grad, plain[0].weight.grad)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("start", ["outputs", "hidden"])
def test_a_penalty_whose_first_pass_starts_anywhere(fused, start):
    def forward(self, x):
        self.seen["hidden"] = self.layers[:2](x).sin()
        self.seen["outputs"] = self.layers[2](self.seen["hidden"])
        return self.seen["outputs"]

    def losses(model, x):
        x = x.clone().requires_grad_()
        own = squared_error(model(x))
        (slope,) = torch.autograd.grad(model.seen.pop(start).sum(), x, create_graph=True)
        model.seen.clear()
        return own + slope.square().sum((1, 2))

    model, inputs = Model(forward, layers=mlp(), seen={}), torch.randn(6, 2, 5)
    wide = copy.deepcopy(model).double()
    rows = [
        torch.autograd.grad(losses(wide, x[None]).sum(), list(wide.parameters()))
        for x in inputs.double()
    ]
    names = [name for name, _ in model.named_parameters()]
    expected = dict(zip(names, map(torch.stack, zip(*rows, strict=True)), strict=True))
    with Monitor(model, fused=fused, variance=True) as monitor:
        losses(model, inputs).mean().backward()
        assert_report(monitor.step(), expected, True)


def test_moments_that_are_read_late_are_those_of_their_own_step():
    model, inputs = nn.Linear(300, 600), torch.randn(30, 300)
    expected = looped(model, inputs)
    with Monitor(model, variance=True) as monitor:
        report = train_step(model, monitor, inputs)
        inputs.normal_()
        model.zero_grad(set_to_none=False)
        train_step(model, monitor, inputs)
    for each in (pickle.loads(pickle.dumps(report)), copy.deepcopy(report), report, report):
        assert_report(each, expected, True)


@pytest.mark.parametrize("style", [{}, {"foreach": True}, {"fused": True}], ids=str)
@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW])
@pytest.mark.parametrize("is_last", [False, True])
def test_a_large_gradient_is_shared_with_the_monitor_until_it_changes(style, kind, is_last):
    model, inputs = nn.Linear(300, 200), torch.randn(6, 300)
    plain, expected = copy.deepcopy(model), looped(model, inputs)
    with Monitor(model) as monitor:
        for each in (plain, model):
            for batch in inputs.split(3) if is_last else [inputs]:
                squared_error(each(batch)).mean().backward()
            report = monitor.step() if each is model and not is_last else None
            kind(each.parameters(), lr=0.1, **style).step()
            nn.utils.clip_grad_norm_(each.parameters(), 1e-3, foreach=style.get("foreach"))
        assert_report(report or monitor.step(), expected, False)
    assert model.weight.equal(plain.weight)
    assert model.weight.grad.equal(plain.weight.grad)
