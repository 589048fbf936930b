"""Models that move rows about, so that who owns a row depends on the data."""

import threading

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import rnn

from gradvar.torch import Monitor
from torch_checks import Model, assert_report, by_loss, check_calls, squared_error, unit


def norms(model, monitor, *arguments):
    model(*arguments).sum().backward()
    return monitor.step().squared_norms.tolist()


def route_by_sign(self, x):
    tokens = x.reshape(-1, 1)
    outputs = torch.zeros_like(tokens)
    for expert, chosen in ((self.a, tokens[:, 0] > 0), (self.b, tokens[:, 0] <= 0)):
        outputs[chosen] = expert(tokens[chosen])
    return outputs.view(x.shape)


def test_two_experts():
    model = Model(route_by_sign, a=unit(), b=unit())
    with Monitor(model, reduction="sum") as monitor:
        assert norms(model, monitor, torch.tensor([[1.0, -2], [3, -4]])) == [5, 25]
        assert norms(model, monitor, torch.tensor([[1.0, 3], [-2, -4]])) == [16, 36]
        assert norms(model, monitor, torch.tensor([[1.0, 3], [2, 4]])) == [16, 36]


def test_samples_that_reach_no_monitored_expert_still_count():
    def route(self, x):
        return route_by_sign(self, x) if (x < 0).any() else self.a(x[..., None])[..., 0]

    model = Model(route, a=unit(), b=unit())
    with Monitor(model, reduction="sum", parameters=["b.weight"]) as monitor:
        model(torch.tensor([[1.0, 3, 1], [2, 4, 1]])).sum().backward()
        assert norms(model, monitor, torch.tensor([[1.0, -3, 1]])) == [0, 0, 9]


def pooled(self, nodes, owner):
    rows = self.a(nodes)
    return rows.new_zeros(int(owner.max()) + 1, rows.shape[1]).index_add_(0, owner, rows)


@pytest.mark.parametrize("samples", [None, lambda _, owner: owner.max() + 1])
def test_graphs_pooled_by_an_index(samples):
    model, nodes = Model(pooled, a=unit()), torch.tensor([[1.0], [2], [3], [4]])
    with Monitor(model, samples=samples) as monitor:
        assert norms(model, monitor, nodes, torch.tensor([0, 0, 1, 1])) == [9, 49]
        assert norms(model, monitor, nodes, torch.tensor([0, 1, 1, 1])) == [1, 81]


def test_features_that_are_as_many_as_the_nodes():
    model = Model(pooled, a=nn.Sequential(nn.Linear(1, 4), nn.LayerNorm(4)))
    check_calls(model, [(torch.randn(4, 1), torch.tensor([0, 1, 1, 1]))])


def test_graphs_whose_first_tensor_counts_them():
    model = Model(lambda s, x, owner: pooled(s, x.reshape(-1, 1), owner), a=unit())
    nodes = torch.tensor([[1.0, 2], [3, 4]])
    with Monitor(model, reduction="sum") as monitor:
        assert norms(model, monitor, nodes, torch.tensor([0, 0, 1, 1])) == [9, 49]
        assert norms(model, monitor, nodes, torch.tensor([0, 1, 1, 1])) == [1, 81]


@pytest.mark.parametrize("passing", ["index", "scatter", "dense", "sparse"])
def test_message_passing(passing):
    def forward(self, nodes, edges, owner):
        h = self.first(nodes).tanh()
        if passing == "index":
            h = torch.zeros_like(h).index_add(0, edges[1], self.message(h[edges[0]]))
        elif passing == "scatter":
            sent = self.message(h.index_select(0, edges[0]))
            index = edges[1][:, None].expand_as(sent)
            h = torch.zeros_like(h).scatter_reduce(0, index, sent, "amax", include_self=False)
        else:
            adjacency = torch.eye(len(h), dtype=h.dtype).index_put((*edges,), h.new_ones(()))
            h = (adjacency if passing == "dense" else adjacency.to_sparse()) @ self.message(h)
        return self.head(pooled(self, h.tanh(), owner))

    def graphs(count):
        owner = torch.cat([torch.arange(count), torch.randint(count, (3 * count,))]).sort().values
        linked = (owner[:, None] == owner) & (torch.rand(len(owner), len(owner)) < 0.6)
        return torch.randn(len(owner), 3), linked.nonzero().T, owner

    layers = {name: nn.Linear(4, 4) for name in ("message", "a", "head")}
    model = Model(forward, first=nn.Linear(3, 4), **layers)
    check_calls(model, [graphs(n) for n in (5, 40)])
    check_calls(model, [graphs(n) for n in (5, 5, 40)], samples=lambda x, e, o: int(o.max()) + 1)


def test_masked_rows():
    def forward(self, x, mask):
        outputs = x.new_zeros(*mask.shape, 2)
        outputs[mask] = self.a(x[mask]).tanh()
        return outputs

    masks = [
        torch.arange(7) < torch.tensor(n)[:, None] for n in ([4] * 4, [7, 1, 6, 2], [0, 7, 0, 3])
    ]
    check_calls(Model(forward, a=nn.Linear(3, 2)), [(torch.randn(4, 7, 3), m) for m in masks])


@pytest.mark.parametrize(("samples", "swapped"), [(16, [0, 8]), (16, [3, 4]), (600, [1, 513])])
def test_a_batch_that_is_sorted_and_put_back(samples, swapped):
    def forward(self, x, key):
        order = key.argsort()
        return self.a(x[order]).tanh()[order.argsort()]

    keys = torch.arange(samples).repeat(2, 1)
    keys[1, swapped] = keys[1, swapped[::-1]]
    check_calls(Model(forward, a=nn.Linear(3, 2)), [(torch.randn(samples, 3), k) for k in keys])


def test_batch_first_in_and_time_major_out():
    model = Model(lambda s, x: s.a(x[..., None]).transpose(0, 1), a=unit())
    with Monitor(model, reduction="sum") as monitor:
        assert norms(model, monitor, torch.tensor([[1.0, 3], [2, 4]])) == [16, 36]
    model = Model(lambda s, x: s.a(x.sin().T[..., None]), a=unit())  # no address tells
    with Monitor(model, reduction="sum") as monitor:
        inputs = torch.tensor([[1.0, 3], [2, 4]])
        assert norms(model, monitor, inputs) == pytest.approx(inputs.sin().sum(1).square().tolist())


def test_a_path_that_carries_only_zeros_does_not_choose_the_axis():
    def forward(self, x):
        h, always = self.a(x), torch.ones(3, 1, dtype=torch.bool)
        return self.norm(torch.where(always, h, h.roll(1, 0)) + torch.where(~always, h.flip(0), h))

    check_calls(Model(forward, a=nn.Linear(2, 3), norm=nn.LayerNorm(3)), [(torch.randn(3, 2),)])


def test_the_experiment_gets_past_batch_norm_and_changes_nothing():
    class Log:
        calls = 0

    def forward(self, x, log):
        log.calls += 1
        return self.a(self.norm(x)).softmax(1)

    model, log = Model(forward, norm=nn.BatchNorm1d(3), a=nn.Linear(3, 4)), Log()
    inputs, state = torch.randn(4, 3), torch.get_rng_state()
    with Monitor(model, parameters=["a.bias"]) as monitor:
        outputs = model(inputs, log)
        slopes = outputs[:, :1] * (torch.eye(4)[0] - outputs).detach()
        outputs[:, 0].mean().backward()
        torch.testing.assert_close(monitor.step().squared_norms.float(), slopes.square().sum(1))
    assert (log.calls, model.norm.num_batches_tracked) == (1, 1)
    assert torch.equal(state, torch.get_rng_state())


def test_an_axis_that_no_experiment_can_tell_is_refused():
    model = Model(lambda s, x, _: s.a(x.sin().T[..., None]), a=unit())
    inputs, lock = torch.randn(2, 2), threading.Lock()  # which cannot be copied
    with Monitor(model) as monitor, pytest.raises(RuntimeError, match=r"could each.*samples="):
        norms(model, monitor, inputs, lock)
    with Monitor(model, samples=lambda *_: torch.arange(2).expand(2, 2)) as monitor:
        expected = inputs.sin().sum(1).square().tolist()
        assert norms(model, monitor, inputs, lock) == pytest.approx(expected)


@pytest.mark.parametrize("samples", [2, 5])
def test_a_policy_with_a_shared_deviation(samples):
    def policy(self, x):
        return torch.distributions.Normal(self.a(x), self.log_std.exp())

    model = Model(policy, a=nn.Linear(3, 2), log_std=nn.Parameter(torch.randn(2)))
    check_calls(model, [(torch.randn(samples, 3),)], lambda out: out.log_prob(torch.ones(2)).sum(1))


def test_an_output_that_only_happens_to_have_the_size_of_the_batch_is_refused():
    model = Model(lambda s, x: (s.a(x), s.v.exp()), a=unit(), v=nn.Parameter(torch.randn(2)))
    with Monitor(model) as monitor:
        sum(output.sum() for output in model(torch.randn(2, 1))).backward()
        with pytest.raises(RuntimeError, match="for v: part of the gradient"):
            monitor.step()


def test_a_last_batch_of_one_that_is_squeezed():
    model = Model(lambda s, x: s.a(x).squeeze(), a=unit())
    with Monitor(model, reduction="sum") as monitor:
        model(torch.tensor([[1.0], [2]])).sum().backward()
        assert norms(model, monitor, torch.tensor([[3.0]])) == [1, 4, 9]


def pack(lengths):
    return rnn.pack_sequence([torch.randn(n, 3) for n in lengths], enforce_sorted=False)


def sequence_losses(outputs):
    if isinstance(outputs, rnn.PackedSequence):
        outputs = rnn.pad_packed_sequence(outputs, batch_first=True)[0]
    return squared_error(outputs)


@pytest.mark.parametrize("cell", [nn.GRU, nn.LSTM])
@pytest.mark.parametrize("returned", ["state", "sequence"])
def test_packed_sequences(cell, returned):
    def forward(self, packed):
        sequence, state = self.cell(packed._replace(data=self.a(packed.data)))
        return sequence if returned == "sequence" else (state[0] if cell is nn.LSTM else state)[-1]

    model = Model(forward, a=nn.Linear(3, 5), cell=cell(5, 5, bidirectional=True))
    batches = [(pack(lengths),) for lengths in ([2, 4, 1, 3, 2], [4, 1, 1, 2, 4], [1, 2, 1])]
    check_calls(model, batches, sequence_losses)


def test_sequences_that_the_model_packs():
    def forward(self, x, lengths):
        packed = rnn.pack_padded_sequence(self.a(x), lengths, True, enforce_sorted=False)
        return rnn.pad_packed_sequence(self.cell(packed)[0], True)[0].sum(1)

    model = Model(forward, a=nn.Linear(3, 5), cell=nn.GRU(5, 2))
    check_calls(model, [(torch.randn(4, 4, 3), torch.randint(1, 5, (4,))) for _ in range(3)])


def test_two_bags():
    model = nn.EmbeddingBag(2, 3, mode="sum")
    with Monitor(model, reduction="sum") as monitor:
        assert norms(model, monitor, torch.tensor([0, 1, 1]), torch.tensor([0, 1])) == [3, 12]


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("options", [{}, {"padding_idx": 1}, {"include_last_offset": True}])
def test_bags(mode, options):
    bag = nn.EmbeddingBag(6, 3, mode=mode, **options)
    model = Model(lambda s, *x: s.head(s.bag(*x).tanh()), bag=bag, head=nn.Linear(3, 2))
    last = [9] if bag.include_last_offset else []
    weights = [torch.randn(9)] if mode == "sum" else []
    batches = [
        (torch.randint(6, (9,)), torch.tensor(offsets + last), *weights)
        for offsets in ([0, 3, 6], [0, 1, 1, 7], [0, 0, 0, 2, 3, 4, 5, 8, 8])
    ]
    check_calls(model, [*batches, (torch.randint(6, (4, 5)),)])
    bag.requires_grad_(False)
    check_calls(model, batches)


@pytest.mark.parametrize("attention", ["fused", "plain"])
def test_documents_packed_into_rows(attention):
    def forward(self, tokens, documents):
        h = self.embed(tokens) + self.places(torch.arange(tokens.shape[1]))
        q, k, v = self.attend(h).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        mask = (documents[:, :, None] == documents[:, None]).tril()[:, None]
        if attention == "fused":
            mixed = functional.scaled_dot_product_attention(q, k, v, mask)
        else:
            mixed = (q @ k.mT).masked_fill(~mask, -torch.inf).softmax(-1) @ v
        return self.head(self.norm(h + mixed.transpose(1, 2).flatten(2)))

    model = Model(
        forward,
        embed=nn.Embedding(9, 8),
        places=nn.Embedding(7, 8),
        attend=nn.Linear(8, 24),
        norm=nn.LayerNorm(8),
        head=nn.Linear(8, 9),
    )
    layouts = (
        [[0, 0, 0, 1, 1, 2, 2]],
        [[0, 1, 1, 1, 1, 1, 2]],
        [[0, 0, 1, 1, 1, -1, -1], [2, 3, 3, 3, 4, 4, 5]],
    )
    with Monitor(model, samples=lambda tokens, documents: documents) as monitor:
        for documents in map(torch.tensor, layouts):

            def losses(logits, documents=documents):
                each = (logits - 0.5).square().mean(2)
                return torch.stack([each[documents == n].sum() for n in range(documents.max() + 1)])

            batch = torch.randint(9, documents.shape), documents
            losses(model(*batch)).mean().backward()
            assert_report(monitor.step(), by_loss(model, batch, losses), False)
            assert set(monitor.routes.values()) == {"factors"}
        model(*batch).sum().backward()  # a loss on the padding too
        with pytest.raises(RuntimeError, match="no per-sample gradients"):
            monitor.step()


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        (lambda x: 2.5, "samples= returned 2.5"),
        (lambda: 3, "samples= raised TypeError"),
        (lambda x: 7, r"for 7 samples, the nearest have the shapes \[\(3, 1\)\]"),
    ],
)
def test_a_bad_answer_from_samples_is_refused_by_step(samples, message):
    model = unit()
    with Monitor(model, samples=samples) as monitor:
        model(torch.ones(3, 1)).sum().backward()
        with pytest.raises(RuntimeError, match=message):
            monitor.step()
