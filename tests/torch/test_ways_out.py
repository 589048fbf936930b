"""Each way out that a refusal suggests gives the right numbers. Others are tested elsewhere."""

import contextlib

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradvar.torch import Monitor
from torch_checks import Model, unit

BATCHES = torch.tensor([[[1.0], [3]], [[5], [7]]])
WEIGHT = ["net.weight"]


def plain(model, x, _):
    model(x).mean().backward()


def way(forward=None, train=plain, **options):
    """A `forward` of None is the refused one's."""
    return forward, train, options


def alone(s, x):
    return s.net(x)


class Nested(torch.autograd.Function):
    """A checkpoint of somebody's own."""

    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x.clone()

    @staticmethod
    def backward(context, slope):
        with torch.enable_grad():
            x = context.saved_tensors[0].detach().requires_grad_()
            x.clone().backward(slope)
        return x.grad


def normalised(s, x):
    return s.net(x + 0 * s.norm(x))


def twice(model, x, _):
    outputs = model(x)
    outputs.mean().backward(retain_graph=True)
    (0 * outputs).mean().backward()


def summed_up(model, x, _):
    outputs = model(x)
    (outputs.mean() + (0 * outputs).mean()).backward()


def with_a_side_pass(around):
    def train(model, x, monitor):
        if model.gain.grad is None:
            with around(monitor):
                (model(x) * model.gain).mean().backward()
            model.net.zero_grad()
        plain(model, x, monitor)

    return train


def checkpointed(function, use_reentrant):
    def forward(s, x):
        x = x.clone().requires_grad_()
        halves = (checkpoint(function(s), x, use_reentrant=use_reentrant) for _ in range(2))
        return sum(halves) / 2

    return forward


def concealing(s):
    """It shows one module, and uses another."""
    shown, hidden = s.norm, [s.net]
    return lambda x: shown and hidden[0](x)


def evaluating(model, x, _):
    plain(model.eval(), x, _)


def as_a_list(model, x, _):
    model(x.tolist()).mean().backward()


# For each refusal: what it says, how it comes about, and the ways out beside unit="batch".
REFUSALS = {
    "BatchNorm": (
        "BatchNorm in training mode",
        way(normalised, parameters=[*WEIGHT, "norm.weight"]),
        [way(parameters=WEIGHT), way(train=evaluating, parameters=[*WEIGHT, "norm.weight"])],
    ),
    "complex": (
        "two real ones",
        way(lambda s, x: s.net(x) + 0 * (s.phase * x).real, parameters=[*WEIGHT, "phase"]),
        [way(lambda s, x: s.net(x) + 0 * s.gain * x, parameters=[*WEIGHT, "gain"])],
    ),
    "penalty": (
        "weight decay",
        way(alone, lambda m, x, _: (m(x).mean() + 0 * m.net.weight.sum() + m.gain).backward()),
        [way(alone)],
    ),
    "no tensor": (
        "say it with samples=",
        way(lambda s, x: s.net(torch.tensor(x)), as_a_list),
        [way(train=as_a_list, samples=len)],
    ),
    "flattened": (
        "sample indices of their leading axes",
        way(lambda s, x: s.net(x.expand(2, 3).reshape(6, 1))),
        [way(samples=lambda x: torch.arange(6) // 3)],
    ),
    "a nested pass": (
        "torch.utils.checkpoint",
        way(lambda s, x: Nested.apply(s.net(x))),
        [way(alone), way(lambda s, x: checkpoint(torch.clone, s.net(x), use_reentrant=True))],
    ),
    "two passes": ("add the losses up", way(alone, twice), [way(train=summed_up)]),
    "partly cleared": (
        "paused",
        way(alone, with_a_side_pass(contextlib.nullcontext)),
        [way(train=with_a_side_pass(Monitor.paused))],
    ),
    "a hidden use": (
        "use_reentrant=False",
        way(checkpointed(concealing, True)),
        [way(checkpointed(concealing, False)), way(checkpointed(lambda s: s.net, True))],
    ),
}


def measured(forward, train, options):
    gain, phase = nn.Parameter(torch.ones(())), nn.Parameter(torch.ones(1, dtype=torch.complex64))
    model = Model(forward, net=unit(), norm=nn.BatchNorm1d(1), gain=gain, phase=phase)
    with Monitor(model, **options) as monitor:
        for x in BATCHES:
            train(model, x, monitor)
        return monitor.step()


@pytest.mark.parametrize("name", REFUSALS)
def test_each_that_is_suggested(name):
    reason, (refused, train, options), ways = REFUSALS[name]
    with pytest.raises(RuntimeError, match=reason) as refusal:
        measured(refused, train, options)
    offers_batches = 'unit="batch"' in str(refusal.value)
    assert offers_batches == (name in ("BatchNorm", "penalty", "flattened", "a nested pass"))
    if offers_batches:  # the batches' means are 2 and 6
        snr = measured(refused, train, options | {"unit": "batch"}).parameters["net.weight"].snr
        assert (snr.count, snr.signal, snr.noise) == pytest.approx((4, 12, 16))
    for forward, train, options in ways:
        norms = measured(forward or refused, train, options).squared_norms
        assert norms.tolist() == pytest.approx([1, 9, 25, 49])


def test_a_row_that_holds_several_samples():
    model, row = unit(), BATCHES.view(1, 4, 1)
    with Monitor(model) as monitor, Monitor(model, samples=lambda x: x.shape[1]) as told:
        model(row).mean().backward()
        assert monitor.step() is None
        assert told.step().squared_norms.tolist() == pytest.approx([1, 9, 25, 49])
        model(row).mean().backward()
        with pytest.warns(UserWarning, match="two steps in a row.*samples= if a row holds several"):
            assert monitor.step() is None
