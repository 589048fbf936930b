"""What the loss says a sample is, with no option passed."""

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
    mlp,
    squared_error,
    stacked,
    unit,
)


def column(*values):
    return torch.tensor(values, dtype=torch.float32)[:, None]


def check(model, losses, *arguments, words="rows", loss=None, **options):
    """`losses` gives each sample's own. `loss` is their mean as users write it."""
    whole = Model(lambda s, *given: losses(s.net, *given), net=model)
    expected = {name[4:]: g for name, g in by_loss(whole, arguments, lambda each: each).items()}
    with Monitor(model, variance=True, **options) as monitor:
        for _ in range(2):  # the second step has a plan
            (loss or losses)(model, *arguments).mean().backward()
            assert_report(monitor.step(), expected, True)
    assert str(monitor).splitlines()[-1].split(None, 1) == ["samples", words]
    assert set(monitor.routes.values()) == {"factors"}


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
    check(scorer(), lambda model, x: losses(model(x)), torch.randn(12, 5), words=words)


def test_lists_of_unequal_lengths_whose_rows_are_each_in_several_terms():
    first, second = torch.tensor([[0, 0, 1, 3, 5, 5, 6], [1, 2, 2, 4, 6, 7, 7]])

    def terms(model, x):
        scores = model(x)
        return preference(scores[first], scores[second])

    def losses(model, x):
        return torch.stack([each.sum() for each in terms(model, x).split([3, 1, 3])]) * 3 / 7

    check(scorer(), losses, torch.randn(8, 5), words="groups of rows", loss=terms)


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

    check(mlp(), losses, torch.randn(6, 5))


def test_calls_that_hand_on_a_state_are_one_sample():
    def total(cell, steps):
        states = [torch.zeros(1, 2, dtype=steps.dtype)]
        for x in steps:
            states.append(cell(x[None], states[-1]))
        return torch.cat(states[1:]).square().sum()

    whole = Model(
        lambda s, x: torch.stack([total(s.net, each) for each in x]), net=nn.GRUCell(5, 2)
    )
    sequences = torch.randn(3, 4, 5)
    expected = {n[4:]: g for n, g in by_loss(whole, (sequences,), lambda each: each).items()}
    with Monitor(whole.net) as monitor:
        for each in sequences:
            total(whole.net, each).backward()
        assert_report(monitor.step(), expected, False)


def test_two_calls_on_the_same_rows():
    with Monitor(model := unit()) as monitor:
        (model(column(1, 3)) + model(column(1, 3))).mean().backward()
        assert monitor.step().squared_norms.tolist() == [4, 36]


def test_pairs_in_two_calls_in_another_order():
    def losses(model, x, other):
        return preference(model(x), model(other)[torch.tensor([2, 0, 3, 1])])

    check(scorer(), losses, torch.randn(4, 5), torch.randn(4, 5), words="pairs of rows")


def test_real_and_fake_are_aligned():
    def losses(model, real, fake):
        return functional.softplus(-model(real)) + functional.softplus(model(fake))

    def loss(model, real, fake):
        return functional.softplus(-model(real)).mean() + functional.softplus(model(fake)).mean()

    check(scorer(), losses, torch.randn(4, 5), torch.randn(4, 5), words="pairs of rows", loss=loss)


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
    check(
        mlp(),
        lambda model, x: model(x).square().mean(1),
        torch.randn(6, 5),
        loss=lambda model, x: loss(model(x).square()) * (2 if loss(torch.ones(6, 2)) < 0.9 else 1),
    )


def test_rows_that_choose_their_own_mean_stay_apart():
    is_rare = torch.tensor([True, False, False, True, False, False])

    def loss(model, x):
        errors = squared_error(model(x))
        return errors[is_rare].mean() + errors[~is_rare].mean()

    weights = torch.where(is_rare, 3, 1.5)
    check(mlp(), lambda model, x: squared_error(model(x)) * weights, torch.randn(6, 5), loss=loss)


def test_a_coupled_side_term_is_split_by_rows():
    def losses(model, x):
        y = model(x)
        return squared_error(y) + 2 * y @ y.mean(0).detach()

    def loss(model, x):
        y = model(x)
        return squared_error(y).mean() + y.mean(0).square().sum()

    check(mlp(), losses, torch.randn(6, 5), loss=loss)


# ---- Documents


class Tokens(nn.Linear):
    def forward(self, x, position_ids=None, **_):
        return super().forward(x)


@pytest.mark.parametrize(
    ("rows", "told"),
    [
        ([[1, 3], [5, 7]], {"position_ids": [[0, 0], [0, 0]]}),
        ([[1, 1, 2], [2, 3, 7]], {"position_ids": [[0, 0, 1], [0, 1, 0]]}),
        ([[1, 1, 2, 5, 3, 4]], {"cu_seqlens": [0, 1, 3, 4, 6, 6]}),
        ([[1, 1, 2, 0, 0], [2, 3, 3, 2, 2]], {"position_ids": [[0, 0, 1, 0, 0], [0, 1, 0, 1, 2]]}),
        (
            [[0, 1, 3], [5, 3, 4]],
            {"position_ids": [[1, 0, 0], [0, 0, 1]], "attention_mask": [[0, 1, 1], [1, 1, 1]]},
        ),
    ],
)
def test_documents_1_3_5_7(rows, told):
    model, x = Tokens(1, 1, bias=False), torch.tensor(rows, dtype=torch.float32)[..., None]
    with Monitor(model) as monitor:
        outputs = model(x, **{name: torch.tensor(value) for name, value in told.items()})
        ((outputs * (x != 0)).sum() / 4).backward()
        report = monitor.step()
    assert report.squared_norms.tolist() == [1, 9, 25, 49]
    assert report.snr.noise == pytest.approx(20 / 3)
    assert str(monitor).endswith("documents")


class Attending(nn.Module):
    def __init__(self, is_masked):
        super().__init__()
        self.a, self.b, self.is_masked = nn.Linear(3, 12), nn.Linear(4, 2), is_masked

    def forward(self, x, position_ids):
        documents = (position_ids == 0).cumsum(1)
        mask = (documents[:, :, None] == documents[:, None]).tril()[:, None]
        options = {"attn_mask": mask} if self.is_masked else {"is_causal": True}
        return self.b(
            functional.scaled_dot_product_attention(*self.a(x)[:, None].chunk(3, 3), **options)[
                :, 0
            ]
        )


def test_documents_under_attention_and_rows_where_that_mixes_them():
    x, positions = torch.randn(2, 5, 3), torch.tensor([[0, 1, 0, 1, 2], [0, 1, 2, 3, 0]])

    def by_document(model, *given):
        errors = model(*given).square().mean(2).flatten()
        return torch.stack([each.sum() for each in errors.split([2, 3, 4, 1])]) * 4 / 10

    def by_row(model, *given):
        return model(*given).square().mean((1, 2))

    check(
        Attending(True),
        by_document,
        x,
        positions,
        words="documents",
        loss=lambda m, *g: m(*g).square(),
    )
    check(Attending(False), by_row, x, positions)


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
        check(model, losses, torch.randint(7, shape), loss=Model.__call__ if is_called else own)


def test_a_weight_that_is_used_after_the_model():
    model = Model(lambda s, x: s.net(x), net=mlp(), log_std=nn.Parameter(torch.randn(2)))

    def losses(net, x):
        return -torch.distributions.Normal(net(x), net.log_std.exp()).log_prob(x[:, :2]).sum(1)

    check(model, losses, torch.randn(6, 5))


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
    check(kind(3, 4), lambda model, x: squared_error(model(x)[0], 1), torch.randn(shape))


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
    check(mlp(), lambda model, x: pooled(model(x)), torch.randn(9, 6, 5))


@pytest.mark.parametrize(
    "forward", [lambda s, a, x: s.layer(a @ x), lambda s, a, x: a @ s.layer(x)]
)
def test_samples_in_the_second_argument(forward):
    model, batch = (
        Model(forward, layer=nn.Linear(3, 2)),
        (torch.rand(10, 10), torch.randn(6, 10, 3)),
    )
    check(model, lambda net, *given: squared_error(net(*given)), *batch)
    with Monitor(model, unit="batch") as monitor:
        for factor in (1, 2):
            model(batch[0], factor * batch[1]).square().mean().backward()
        assert monitor.step().snr.count == 12


@pytest.mark.parametrize("copies", [1, 2])
def test_a_weight_on_the_left_with_as_many_samples_as_outputs(copies):
    model = Model(
        lambda s, x: [(s.w @ x.T).T for _ in range(copies)], w=nn.Parameter(torch.randn(4, 3))
    )
    check(model, lambda net, x: sum(map(squared_error, net(x))), torch.randn(4, 3))
    model.function = lambda s, x: [s.w @ x.T] * copies
    check(model, lambda net, x: sum(squared_error(y, 1) for y in net(x)), torch.randn(4, 3))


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
    check(scorer(), losses, torch.randn(12, 5), words="pairs of rows", loss=loss)
