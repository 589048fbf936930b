"""Owners through single operations: those that are probed, and random chains of all kinds."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from gradvar.torch import Monitor
from torch_checks import Model, check_calls


class Shuffle(torch.autograd.Function):
    """No table knows it, so it is probed. `jitter` is a GPU's changing order of additions."""

    @staticmethod
    def forward(context, x, order, jitter):
        context.order, context.jitter = order, jitter
        return x[order]

    @staticmethod
    def backward(context, gradient):
        noise = 1 + context.jitter * torch.randn_like(gradient)
        return (gradient * noise)[context.order.argsort()], None, None


@pytest.mark.parametrize(
    ("dtype", "jitter", "size", "tolerance"),
    [
        (torch.float32, 1e-6, 1, 1e-4),
        (torch.float16, 0, 2.0**-4, 2e-2),
        (torch.float16, 1e-3, 2.0**12, 2e-2),
        (torch.bfloat16, 4e-3, 1, 1e-1),
    ],
)
@pytest.mark.parametrize("samples", [2, 300])
def test_the_probe_in_short_formats_and_with_changing_rounding(
    dtype, jitter, size, tolerance, samples
):
    def forward(self, x, order):
        return Shuffle.apply(self.a(x).to(dtype), order, jitter).float()[order.argsort()]

    model = Model(forward, a=nn.Linear(3, 8))
    with Monitor(model, reduction="sum") as monitor:
        for _ in range(2):
            inputs, weights = torch.randn(samples, 3), size * torch.rand(samples, 8)
            (model(inputs, torch.randperm(samples)) * weights).sum().backward()
            expected = (inputs.square().sum(1) + 1) * weights.square().sum(1)
            torch.testing.assert_close(
                monitor.step().squared_norms, expected.double(), rtol=tolerance, atol=0
            )
            assert set(monitor.routes.values()) == {"factors"}


class SortByKey(torch.autograd.Function):
    @staticmethod
    def forward(context, x, key):
        context.save_for_backward(key)
        return x[key.argsort()]

    @staticmethod
    def backward(context, gradient):
        return gradient[context.saved_tensors[0].argsort().argsort()], None


@pytest.mark.parametrize(
    "move",
    [SortByKey.apply, lambda x, key: torch.eye(len(x), dtype=x.dtype)[key.argsort()] @ x],
    ids=["key", "matrix"],
)
def test_an_order_that_starts_as_the_identity_is_not_learned(move):
    model = Model(lambda s, x, key: move(s.a(x)[:, 0], key), a=nn.Linear(3, 1))
    keys = torch.arange(6.0), torch.tensor([0.0, 4, 2, 3, 1, 5])
    check_calls(model, [(torch.randn(6, 3), key) for key in keys])


class Observed(torch.autograd.Function):
    """Its backward keeps statistics and draws random numbers, as in low-precision training."""

    @staticmethod
    def forward(context, x, largest):
        context.largest = largest
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        context.largest += gradient.abs().max()
        context.largest[0] = torch.rand(())
        return gradient.clone().mul_(2), None


def test_a_probe_leaves_state_and_random_streams_as_they_were():
    model, inputs = (
        Model(lambda s, x, y: Observed.apply(s.a(x), y), a=nn.Linear(3, 2)),
        torch.randn(6, 3),
    )

    def train():
        torch.manual_seed(1)
        model(inputs, largest := torch.zeros(2)).sum().backward()
        return largest.tolist(), torch.rand(2).tolist()

    plain = train()
    with Monitor(model, reduction="sum") as monitor:
        assert train() == plain
        torch.testing.assert_close(
            monitor.step().squared_norms.float(), 8 * (inputs.square().sum(1) + 1)
        )


# ---- Random compositions. Each move takes rows and their owners, and gives the same.


def _by(choose):
    """A move that applies alike to the rows and to their owners, which are one column."""
    return lambda rows, owners, key: (choose(rows, key), choose(owners[:, None], key)[:, 0])


def _uniform(count, key):
    """From a tensor, since the compiler cannot follow a generator."""
    return (1e4 * (key * torch.arange(1, count + 1)).sin()).frac().abs()


def _some(x, key):
    return (len(x) * _uniform(len(x) + 1, key)).long()


def _order(x, key):
    return _uniform(len(x), key).argsort()


def _kept(x, key):
    return _order(x, key) <= 0.7 * len(x)


def _written(x, key):
    result = torch.zeros_like(x)
    result[_order(x, key)] = x
    return result


def _overwritten(x, _):
    result, half = x.clone(), len(x) // 2
    result[:half] = x[len(x) - half :]
    return result


def _sorted_by_value(rows, owners, _):
    order = rows[:, 0].topk(max(1, len(rows) - 1)).indices
    return rows[order], owners[order]


def _mixed_within_samples(rows, owners, _):
    return (owners[:, None] == owners).to(rows) @ rows / 3, owners


MOVES = {
    "index": _by(lambda x, g: x[_some(x, g)]),
    "index_select": _by(lambda x, g: x.index_select(0, _some(x, g))),
    "gather": _by(lambda x, g: x.gather(0, _some(x, g)[:, None].expand(-1, x.shape[1]))),
    "embedding": _by(lambda x, g: functional.embedding(_some(x, g), x)),
    "mask": _by(lambda x, g: x[_kept(x, g)]),
    "masked_select": _by(lambda x, g: x.masked_select(_kept(x, g)[:, None]).view(-1, x.shape[1])),
    "index_put": _by(_written),
    "slice assignment": _by(_overwritten),
    "index_copy": _by(lambda x, g: torch.zeros_like(x).index_copy(0, _order(x, g), x)),
    "scatter": _by(
        lambda x, g: torch.zeros_like(x).scatter(0, _order(x, g)[:, None].expand_as(x), x)
    ),
    "flip": _by(lambda x, g: x.flip(0)),
    "roll": _by(lambda x, g: x.roll(2, 0)),
    "slice": _by(lambda x, g: x[::2]),
    "split and cat": _by(lambda x, g: torch.cat(x.split(2)[::-1])),
    "unbind and stack": _by(lambda x, g: torch.stack(x.unbind()[::-1])),
    "repeat": _by(lambda x, g: x.repeat(2, 1)),
    "repeat_interleave": _by(lambda x, g: x.repeat_interleave(1 + _some(x, g)[1:] % 2, 0)),
    "transpose": _by(lambda x, g: torch.stack([x, x.flip(0)]).transpose(0, 1).flatten(0, 1)),
    "where": _by(lambda x, g: torch.where(_kept(x, g)[:, None], x, x.roll(1, 0))),
    "unfold": _by(lambda x, g: x.unfold(0, min(2, len(x)), 1).mT.flatten(0, 1)),
    "one-hot product": _by(lambda x, g: functional.one_hot(_some(x, g), len(x)).to(x) @ x),
    "topk": _sorted_by_value,
    "block product": _mixed_within_samples,
}


def moving(stages, samples, length):
    """A model with a layer after each list of moves, and two batches that move differently."""

    def forward(self, x, key):
        rows, owners = self.first(x).flatten(0, 1), torch.arange(samples).repeat_interleave(length)
        for layer, names in zip(self.layers, stages, strict=True):
            for name in names:
                key = key + 1
                rows, owners = MOVES[name](rows, owners, key)
            rows = layer(rows).tanh()
        return rows.new_zeros(samples, 3).index_add(0, owners, rows).repeat(1, 4)

    torch.manual_seed(0)
    layers = nn.ModuleList(nn.Sequential(nn.Linear(3, 3), nn.LayerNorm(3)) for _ in stages)
    model = Model(forward, first=nn.Linear(2, 3), layers=layers).double()
    return model, [(torch.randn(samples, length, 2).double(), k) for k in torch.rand(2).double()]


RANDOM_MOVES = {
    "stages": st.lists(st.lists(st.sampled_from(list(MOVES)), max_size=3), min_size=2, max_size=3),
    "samples": st.integers(2, 11),
    "length": st.integers(1, 4),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*slow route")
@settings(max_examples=80)
@given(**RANDOM_MOVES)
def test_random_moves_of_rows(stages, samples, length):
    check_calls(*moving(stages, samples, length), slow=None, tolerance=1e-7)
