"""Rows that meet in a term of the loss are one sample, with no option passed."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

from gradvar.torch import Monitor
from torch_checks import (
    Model,
    assert_batches,
    assert_report,
    by_loss,
    by_own_losses,
    check_samples,
    column,
    mlp,
    squared_error,
    stacked,
    unit,
)


def scorer():
    return nn.Sequential(mlp(), nn.Linear(2, 1, bias=False), nn.Flatten(0))


def preference(chosen, rejected):
    return functional.softplus(rejected - chosen)


@pytest.mark.parametrize(
    "loss", [lambda y: (y[:2] - y[2:]).mean(), lambda y: y[:2].mean() - y[2:].mean()]
)
def test_the_first_half_less_the_second(loss):
    with Monitor(model := unit()) as monitor:
        loss(model(column(11, 13, 10, 10))).backward()
        snr = monitor.step().snr
    assert (snr.count, snr.signal, snr.noise) == pytest.approx((2, 3, 2))


ORDER = torch.tensor([[0, 7], [1, 4], [2, 11], [3, 6], [5, 10], [8, 9]])
GROUPS = {
    "halves": (lambda y: preference(*y.chunk(2)), "pairs of rows"),
    "interleaved": (lambda y: preference(y[::2], y[1::2]), "pairs of rows"),
    "viewed": (lambda y: preference(*y.view(-1, 2).unbind(1)), "pairs of rows"),
    "indexed": (lambda y: preference(y[ORDER[:, 0]], y[ORDER[:, 1]]), "pairs of rows"),
    "triplets": (
        lambda y: functional.triplet_margin_loss(*y[:, None].chunk(3), margin=9, reduction="none"),
        "triplets of rows",
    ),
    "lists": (lambda y: -y.view(3, 4).log_softmax(1)[:, 0], "groups of rows"),
    "one by one": (
        lambda y: torch.stack([preference(y[n], y[n + 6]) for n in range(6)]),
        "pairs of rows",
    ),
}


@pytest.mark.parametrize("name", GROUPS)
def test_rows_that_meet_in_a_term(name):
    losses, words = GROUPS[name]
    check_samples(scorer(), lambda model, x: losses(model(x)), torch.randn(12, 5), words=words)


def test_lists_of_unequal_lengths_whose_rows_are_each_in_several_terms():
    first, second = torch.tensor([[0, 0, 1, 3, 5, 5, 6], [1, 2, 2, 4, 6, 7, 7]])

    def terms(model, x):
        scores = model(x)
        return preference(scores[first], scores[second])

    def losses(model, x):
        return torch.stack([each.sum() for each in terms(model, x).split([3, 1, 3])]) * 3 / 7

    check_samples(scorer(), losses, torch.randn(8, 5), words="groups of rows", loss=terms)


def test_one_pair_in_each_pass():
    model, pairs = scorer(), torch.randn(3, 2, 5)
    expected = by_loss(model, (pairs.flatten(0, 1),), lambda y: preference(y[::2], y[1::2]))
    with Monitor(model) as monitor:
        for pair in pairs:
            preference(*model(pair).chunk(2)).mean().div(3).backward()
        assert_report(monitor.step(), expected, False)


def test_a_call_for_each_sample():
    def losses(model, x):
        return torch.cat([model(row[None]).log_softmax(1)[:, 0] for row in x])

    check_samples(mlp(), losses, torch.randn(6, 5))


def test_calls_that_hand_on_a_state_are_one_sample():
    def total(cell, steps):
        states = [torch.zeros(1, 2, dtype=steps.dtype)]
        for x in steps:
            states.append(cell(x[None], states[-1]))
        return torch.cat(states[1:]).square().sum()

    cell, sequences = nn.GRUCell(5, 2), torch.randn(3, 4, 5)
    expected = by_own_losses(cell, lambda net, x: [total(net, each) for each in x], sequences)
    with Monitor(cell) as monitor:
        for each in sequences:
            total(cell, each).backward()
        assert_report(monitor.step(), expected, False)


def test_two_calls_on_the_same_rows():
    with Monitor(model := unit()) as monitor:
        (model(column(1, 3)) + model(column(1, 3))).mean().backward()
        assert monitor.step().squared_norms.tolist() == [4, 36]


def test_pairs_in_two_calls_in_another_order():
    def losses(model, x, other):
        return preference(model(x), model(other)[torch.tensor([2, 0, 3, 1])])

    check_samples(scorer(), losses, torch.randn(4, 5), torch.randn(4, 5), words="pairs of rows")


def test_real_and_fake_are_aligned():
    def losses(model, real, fake):
        return functional.softplus(-model(real)) + functional.softplus(model(fake))

    def loss(model, real, fake):
        return functional.softplus(-model(real)).mean() + functional.softplus(model(fake)).mean()

    check_samples(
        scorer(), losses, torch.randn(4, 5), torch.randn(4, 5), words="pairs of rows", loss=loss
    )


def test_unequal_parts_are_refused_and_both_ways_out_work():
    with Monitor(model := unit()) as monitor, Monitor(model, unit="batch") as by_batches:
        for shift in (0, 2):
            (model(column(1, 3) + shift).mean() + model(column(1, 2, 3)).mean()).backward()
        with pytest.raises(RuntimeError, match=r'over 2 and 3 .* each part by itself.*"batch"'):
            monitor.step()
        assert_batches(
            by_batches.step(), {"weight": column(4, 6)[..., None].double()}, [3, 3], False
        )
        model(column(1, 3)).mean().backward()
        model(column(1, 2, 3)).mean().backward()
        assert monitor.step().squared_norms.tolist() == pytest.approx([1, 9, 1, 4, 9])


@pytest.mark.parametrize(
    "loss",
    [
        lambda e: e.mean(0).mean(),
        lambda e: e.mean(0).sum() / 2,
        lambda e: torch.stack([e[:, 0].mean(), e[:, 1].mean()]).mean(),
        lambda e: sum(each.mean() for each in e) / len(e),
        lambda e: e.flatten()[torch.ones(e.numel(), dtype=torch.bool)].mean(),
        lambda e: (e.new_full((1, len(e)), 1 / len(e)) @ e).mean(),
    ],
)
def test_other_ways_to_write_a_mean_over_rows(loss):
    check_samples(
        mlp(),
        lambda model, x: model(x).square().mean(1),
        torch.randn(6, 5),
        loss=lambda model, x: loss(model(x).square()),
    )


def test_rows_that_choose_their_own_mean_stay_apart():
    is_rare = torch.tensor([True, False, False, True, False, False])

    def loss(model, x):
        errors = squared_error(model(x))
        return errors[is_rare].mean() + errors[~is_rare].mean()

    weights = torch.where(is_rare, 3, 1.5)
    check_samples(
        mlp(), lambda model, x: squared_error(model(x)) * weights, torch.randn(6, 5), loss=loss
    )


def test_a_coupled_side_term_is_split_by_rows():
    def losses(model, x):
        y = model(x)
        return squared_error(y) + 2 * y @ y.mean(0).detach()

    def loss(model, x):
        y = model(x)
        return squared_error(y).mean() + y.mean(0).square().sum()

    check_samples(mlp(), losses, torch.randn(6, 5), loss=loss)


@pytest.mark.usefixtures("graphs")
@pytest.mark.parametrize("part", ["all", "the loss"])
@pytest.mark.parametrize("backend", ["aot_eager", "aot_eager_decomp_partition"])
def test_pairs_in_a_compiled_loss(backend, part):
    def of_scores(scores):
        return preference(*scores.chunk(2)).mean()

    compiled = torch.compile(
        of_scores if part != "all" else lambda m, x: of_scores(m(x)), backend=backend
    )
    loss = compiled if part == "all" else lambda model, x: compiled(model(x))
    losses = lambda model, x: preference(*model(x).chunk(2))  # noqa: E731
    check_samples(scorer(), losses, torch.randn(12, 5), words="pairs of rows", loss=loss)


# ---- Losses that couple the whole batch


def info_nce(one, other):
    return functional.cross_entropy(one @ other.T, torch.arange(len(one)))


COUPLED = {
    "two calls": lambda net, x: info_nce(net(x), net(x.tanh())),
    "by broadcasting": lambda net, x: (
        (net(x)[:, None] - net(x.tanh())).square().sum(2).logsumexp(1).mean()
    ),
    "distances": lambda net, x: torch.cdist(net(x), net(x.tanh())).amin(1).mean(),
    "children": lambda net, x: info_nce(net[2](net[0](x)), net[2](net[0](x.tanh()))),
    "covariances": lambda net, x: (lambda y: (y.T @ y).square().mean())(net(x)),
}


@pytest.mark.parametrize("name", [*COUPLED, "inside the model"])
def test_a_contrastive_loss_is_measured_by_whole_batches(name):
    loss, model, batches = COUPLED.get(name, Model.__call__), mlp(), torch.randn(3, 8, 5)
    if name not in COUPLED:
        model = Model(lambda s, x: COUPLED["two calls"](s.net, x), net=model)
    wide = copy.deepcopy(model).double()
    parameters = dict(wide.named_parameters())
    rows = [torch.autograd.grad(loss(wide, x.double()), [*parameters.values()]) for x in batches]
    with Monitor(model, variance=True) as monitor:
        loss(model, batches[0]).backward()
        with pytest.raises(RuntimeError, match=r"contrastive.*split the batch"):
            monitor.step()
        for x in batches:
            loss(model, x).div(3).backward()
        assert_batches(monitor.step(), stacked(parameters, rows), [8] * 3, True)
    assert str(monitor).endswith("whole batches")
    assert set(monitor.routes.values()) == {"batch"}
