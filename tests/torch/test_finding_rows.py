"""Where a batch's rows lie, if not on the first axis of a call's first argument and its output."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from gradvar.torch import Monitor
from torch_checks import (
    Model,
    check_samples,
    column,
    mlp,
    squared_error,
    unit,
)

# ---- Models that are not called for their outputs


class Container(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = unit()

    def forward(self, x):
        return self.layer(x).mean()

    def score(self, x):
        return self.layer(x)


@pytest.mark.parametrize(
    "loss",
    [lambda m, x: m(x), lambda m, x: m.layer(x).mean(), lambda m, x: m.score(x).mean()],
    ids=["only the loss", "children", "another method"],
)
def test_1_and_3_without_an_output_per_sample(loss):
    with Monitor(model := Container()) as monitor:
        loss(model, column(1, 3)).backward()
        assert monitor.step().squared_norms.tolist() == [1, 9]


@pytest.mark.parametrize("is_called", [False, True])
def test_flattened_tokens_behind_a_loss(is_called):
    def own(net, tokens, reduction="mean"):
        logits = net.head(net.table(tokens).tanh()).flatten(0, 1)
        return functional.cross_entropy(logits, tokens.flatten(), reduction=reduction)

    model = Model(own, table=nn.Embedding(7, 3), head=nn.Linear(3, 7))
    losses = lambda net, tokens: own(net, tokens, "none").view_as(tokens).mean(1)  # noqa: E731
    for shape in [(3, 5), (4, 4), (7, 2)]:
        check_samples(
            model, losses, torch.randint(7, shape), loss=Model.__call__ if is_called else own
        )


def test_a_weight_that_is_used_after_the_model():
    model = Model(lambda s, x: s.net(x), net=mlp(), log_std=nn.Parameter(torch.randn(2)))

    def losses(net, x):
        return -torch.distributions.Normal(net(x), net.log_std.exp()).log_prob(x[:, :2]).sum(1)

    check_samples(model, losses, torch.randn(6, 5))


def test_samples_needs_a_call_and_the_way_out_works():
    model = Container()
    with Monitor(model, samples=len) as monitor, Monitor(model.layer, samples=len) as inner:
        model.score(column(1, 3)).mean().backward()
        with pytest.raises(RuntimeError, match="attach the monitor to the module that is called"):
            monitor.step()
        assert inner.step().squared_norms.tolist() == [1, 9]


# ---- Other axes and arguments


@pytest.mark.parametrize("shape", [(12, 6, 3), (4, 4, 3)])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_recurrent_layer_in_its_default_layout(kind, shape):
    check_samples(kind(3, 4), lambda model, x: squared_error(model(x)[0], 1), torch.randn(shape))


@pytest.mark.parametrize(
    "pooled",
    [
        lambda y: squared_error(y.mean(0)),
        lambda y: functional.ctc_loss(
            y.log_softmax(2), torch.ones(6, 2, dtype=int), [9] * 6, [2] * 6, reduction="none"
        ),
    ],
    ids=["mean", "ctc"],
)
def test_time_steps_that_only_the_loss_pools(pooled):
    check_samples(mlp(), lambda model, x: pooled(model(x)), torch.randn(9, 6, 5))


@pytest.mark.parametrize(
    "forward", [lambda s, a, x: s.layer(a @ x), lambda s, a, x: a @ s.layer(x)]
)
def test_samples_in_the_second_argument(forward):
    model, batch = (
        Model(forward, layer=nn.Linear(3, 2)),
        (torch.rand(10, 10), torch.randn(6, 10, 3)),
    )
    check_samples(model, lambda net, *given: squared_error(net(*given)), *batch)
    with Monitor(model, unit="batch") as monitor:
        for factor in (1, 2):
            model(batch[0], factor * batch[1]).square().mean().backward()
        assert monitor.step().snr.count == 12


@pytest.mark.parametrize("copies", [1, 2])
def test_a_weight_on_the_left_with_as_many_samples_as_outputs(copies):
    model = Model(
        lambda s, x: [(s.w @ x.T).T for _ in range(copies)], w=nn.Parameter(torch.randn(4, 3))
    )
    check_samples(model, lambda net, x: sum(map(squared_error, net(x))), torch.randn(4, 3))
    model.function = lambda s, x: [s.w @ x.T] * copies
    check_samples(model, lambda net, x: sum(squared_error(y, 1) for y in net(x)), torch.randn(4, 3))


def test_flattened_tokens_are_refused_and_the_way_out_works():
    model, x = Model(lambda s, x: s.a(x.flatten(0, 1)), a=unit()), column(1, 0, 1, 2).view(2, 2, 1)
    with Monitor(model) as monitor:
        model(x).sum().backward()
        with pytest.raises(RuntimeError, match="sample indices of their leading axes"):
            monitor.step()
    with Monitor(model, samples=lambda x: torch.tensor([0, 0, 1, 1])) as monitor:
        model(x).sum().backward()
        assert monitor.step().squared_norms.tolist() == [1, 9]


def test_samples_may_give_a_datasets_ids_but_no_padding_with_a_loss():
    model, x = unit(), column(*range(1, 9))
    with Monitor(model, samples=lambda x: torch.arange(2000, 2008)) as monitor:
        model(x).mean().backward()
        assert monitor.step().squared_norms.tolist() == [n * n for n in range(1, 9)]
    ids = torch.tensor([0, -1, 1, -1, 2, -1, 3, -1])
    with Monitor(model, samples=lambda x: ids) as monitor:
        model(x).sum().backward()
        with pytest.raises(RuntimeError, match="mask the padding"):
            monitor.step()
        (model(x)[:, 0] * (ids >= 0)).sum().backward()
        assert monitor.step().squared_norms.tolist() == [1, 9, 25, 49]
