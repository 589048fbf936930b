"""Seeded random models in which every axis has one size, so that none can be told by its size."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.nn import functional

from gradvar.torch import Monitor
from torch_checks import MODES, as_if_large, assert_report, by_loss, squared_error

SIZE = 4


def rows(x):
    return x.reshape(-1, SIZE)


def coefficient(draw):
    return draw.choice([1, 1, -2, 0.5])


def either_way(w, draw):
    return w.permute(draw.choice([(0, 1), (1, 0)]))


def convolved(x, w, v, draw):
    dilation = draw.choice([1, 2])
    return functional.conv1d(x, torch.stack([w, w.T, w * v], 2), v, 1, dilation, dilation)


def routed(x, w, v, draw):
    """Some tokens, which change from step to step, go through a layer."""
    chosen = torch.tensor(draw.sample(range(SIZE**2), draw.randint(2, 9)))
    return rows(x).index_add(0, chosen, functional.linear(rows(x)[chosen], w, v)).view_as(x)


def shuffled(x, w, v, draw):
    order = torch.tensor(draw.sample(range(SIZE), SIZE))
    return functional.linear(x[order], w, v)[order.argsort()]


def elsewhere(x, w, v, draw):
    """With the samples on another axis."""
    axis = draw.choice([0, 1])
    return functional.linear(x.transpose(0, axis), w, v).transpose(0, axis)


# Each takes (samples, SIZE, SIZE), a matrix, a vector, and this step's source of settings.
LAYERS = [
    lambda x, w, v, draw: x @ either_way(w, draw),
    lambda x, w, v, draw: either_way(w, draw) @ x,
    lambda x, w, v, draw: (w @ rows(x).T).T.reshape_as(x),
    lambda x, w, v, draw: torch.addmm(
        v, rows(x), w, alpha=coefficient(draw), beta=coefficient(draw)
    ).view_as(x),
    lambda x, w, v, draw: torch.addmm(
        v[:, None], w, rows(x).T, alpha=coefficient(draw)
    ).T.reshape_as(x),
    lambda x, w, v, draw: torch.einsum(
        draw.choice(["bti,io->bto", "bti,st->bsi", "bti,ti->bti"]), x, w
    ),
    lambda x, w, v, draw: torch.baddbmm(w, w.expand_as(x), x, alpha=coefficient(draw)),
    lambda x, w, v, draw: x.add(v.unsqueeze(draw.choice([0, 1])), alpha=coefficient(draw)),
    lambda x, w, v, draw: x * w - x / (2 + v.square()),
    lambda x, w, v, draw: functional.layer_norm(x, [SIZE], v, w[draw.randrange(SIZE)]),
    lambda x, w, v, draw: functional.group_norm(x, draw.choice([1, 2]), v, w[0]),
    lambda x, w, v, draw: (
        x + functional.embedding((x[..., 0] > 0) * draw.randrange(SIZE), w, draw.choice([None, 0]))
    ),
    lambda x, w, v, draw: functional.scaled_dot_product_attention(
        *[(x @ w)[:, None]] * 3, is_causal=draw.random() < 0.5
    )[:, 0],
    lambda x, w, v, draw: (
        (x @ w).softmax(draw.choice([1, 2])).roll(draw.randrange(3), draw.choice([1, 2]))
    ),
    lambda x, w, v, draw: torch.cat((x @ w).split(draw.choice([1, 2, 3]), 1)[::-1], 1).mT,
    convolved,
    routed,
    shuffled,
    elsewhere,
]


class RandomModel(nn.Module):
    """Its layers may share weights. Which of them are skipped or residual changes with the step."""

    def __init__(self, seed):
        super().__init__()
        draw = random.Random(seed)
        self.layers = [
            (draw.choice(LAYERS), draw.randrange(3), draw.randrange(3))
            for _ in range(draw.randint(2, 5))
        ]
        self.matrices = nn.ParameterList([*0.5 * torch.randn(3, SIZE, SIZE).double()])
        self.vectors = nn.ParameterList([*torch.randn(3, SIZE).double()])
        self.first = nn.Linear(SIZE, SIZE).double()

    def forward(self, x, wiring, settings):
        x, joints, draw = self.first(x), random.Random(wiring), random.Random(settings)
        for layer, matrix, vector in self.layers:
            y = layer(x, self.matrices[matrix], self.vectors[vector], draw).tanh()
            x = joints.choice([y, y, x + y, x])
        return x


def check(seed):
    torch.manual_seed(seed)
    model, (variance, fused) = RandomModel(seed), MODES[seed % 4]
    plain = copy.deepcopy(model)
    with Monitor(model, variance=variance, fused=fused) as monitor, as_if_large(seed // 4 % 2):
        for step in range(5):
            batch = torch.randn(SIZE, SIZE, SIZE).double(), seed + step // 3, 5 * seed + step
            for each in (model, plain):
                each.zero_grad()
                squared_error(each(*batch)).mean().backward()
            assert_report(monitor.step(), by_loss(plain, batch), variance, 1e-7)
            assert "loop" not in monitor.routes.values()
            gradients = ([p.grad for p in each.parameters()] for each in (model, plain))
            torch.testing.assert_close(*gradients, rtol=0, atol=1e-12 if fused else 0)


@pytest.mark.parametrize("seed", range(24))
def test_against_a_loop(seed):
    check(seed)


@pytest.mark.slow
def test_many_more():
    for seed in range(24, 200):
        check(seed)
