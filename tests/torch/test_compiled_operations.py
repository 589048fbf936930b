"""Each use of a parameter and each move of rows, in a compiled graph.

The graphs are those that Inductor gets, or with "aot_eager" undecomposed ones. No code is made.
"""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from test_moves import RANDOM_MOVES, moving
from test_rules import FACTORS, LOOPS
from torch import nn

from gradvar.torch import Monitor
from torch_checks import Model, assert_report, by_loss, perturbed, squared_error, warns_of

DECOMPOSED = "aot_eager_decomp_partition"

pytestmark = pytest.mark.usefixtures("graphs")


def check(model, batches, backend=DECOMPOSED, tolerance=1e-4, **options):
    """Returns the routes. Some graph must have hidden its operations from the eager rules."""
    compiled = torch.compile(model, backend=backend, **options)
    for variance, batch in enumerate(batches):
        expected = by_loss(model, batch)
        with Monitor(model, variance=bool(variance), sketch=24) as monitor:
            outputs = compiled(*batch)
            assert any("Compiled" in node.name() for node in ancestors(outputs.grad_fn))
            squared_error(outputs).mean().backward()
            assert_report(monitor.step(), expected, bool(variance), tolerance)
    return monitor.routes


def ancestors(node):
    return [node, *(n for above, _ in node.next_functions if above for n in ancestors(above))]


def two(*shape):
    return [(torch.randn(shape),) for _ in range(2)]


@pytest.mark.parametrize("name", [name for name in FACTORS if name != "sparse embedding"])
def test_from_factors(name):
    assert set(check(perturbed(FACTORS[name]()), two(4, 4, 4)).values()) == {"factors"}


@pytest.mark.parametrize("backend", ["aot_eager", DECOMPOSED])
def test_layers_whole_and_decomposed(backend):
    images = nn.Sequential(
        nn.Conv2d(2, 4, 3, padding=1, padding_mode="reflect"),
        nn.GroupNorm(2, 4),
        nn.PReLU(4) if backend == DECOMPOSED else nn.SiLU(),
        nn.MaxPool2d(2),
        nn.BatchNorm2d(4).eval(),
        nn.Upsample(scale_factor=2, mode="bilinear"),
        nn.ConvTranspose2d(4, 2, 2, groups=2),
        nn.AdaptiveAvgPool2d(2),
    )
    assert set(check(perturbed(images), two(3, 2, 6, 6), backend).values()) == {"factors"}
    text = nn.Sequential(
        nn.Embedding(9, 8, padding_idx=2), nn.TransformerEncoderLayer(8, 2, 6, 0, batch_first=True)
    )
    tokens = [(torch.randint(9, (3, 5)),) for _ in range(2)]
    assert set(check(perturbed(text), tokens, backend).values()) == {"factors"}


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags_are_the_samples(mode):
    bag = nn.EmbeddingBag(6, 3, mode=mode)
    model = Model(lambda s, *x: s.head(s.bag(*x).tanh()), bag=bag, head=nn.Linear(3, 2))
    batches = [(torch.randint(6, (9,)), torch.tensor(o)) for o in ([0, 3, 6], [0, 1, 7])]
    assert set(check(model, batches, fullgraph=True).values()) == {"factors"}


def test_a_masked_position_bias():
    def forward(self, x):
        places = torch.arange(4)
        bias = self.table((places[:, None] - places).abs())[..., 0]
        return (x + torch.where(places[:, None] >= places, bias, -1.0)).tanh()

    model = Model(forward, table=nn.Embedding(4, 1))
    assert check(model, two(4, 4, 4)) == {"table.weight": "factors"}


def test_an_operation_without_a_rule_takes_the_loop():
    with warns_of(["table.weight"]):
        assert check(FACTORS["sparse embedding"](), two(4, 4, 4)) == {"table.weight": "loop"}


def test_a_custom_function_is_traced_and_needs_no_loop():
    assert set(check(LOOPS["a custom function"]()[0], two(4, 4, 4)).values()) == {"factors"}


@pytest.mark.parametrize("name", ["index", "index_put", "gather", "split and cat", "topk", "roll"])
def test_rows_that_move_keep_their_factors(name):
    assert set(check(*moving([[], [name]], 5, 3), tolerance=1e-7).values()) == {"factors"}


@pytest.mark.filterwarnings("ignore:.*slow route")
@settings(max_examples=12)
@given(**RANDOM_MOVES, backend=st.sampled_from(["aot_eager", DECOMPOSED]))
def test_random_moves_of_rows(stages, samples, length, backend):
    torch.compiler.reset()
    check(*moving(stages, samples, length), backend, tolerance=1e-7)


def test_samples_that_mix_take_the_loop():
    def forward(self, x):
        rows = self.a(x)
        return self.b((rows @ rows.T).softmax(1) @ rows)

    with warns_of(["a.weight"]):
        routes = check(Model(forward, a=nn.Linear(3, 5), b=nn.Linear(5, 2)), two(4, 3))
    assert (routes["a.weight"], routes["b.weight"]) == ("loop", "factors")


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(_, weight):
        return weight.clone()

    @staticmethod
    def backward(_, gradient):
        return gradient.clamp(-1e-3, 1e-3)


class Decayed(Clipped):
    @staticmethod
    def backward(_, gradient):
        return gradient + 1


def with_weight(function):
    return Model(function, w=nn.Parameter(torch.randn(3, 2)), v=nn.Parameter(torch.randn(4)))


REFUSED = {
    "BatchNorm in training": lambda: nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)),
    "for w: part of the gradient.*penalty": lambda: with_weight(
        lambda s, x: (x @ s.w, s.w.square().sum())
    ),
    "for w: part of the gradient": lambda: with_weight(lambda s, x: x @ Clipped.apply(s.w)),
    "for w: part of the": lambda: with_weight(lambda s, x: x @ Decayed.apply(s.w)),
    "for v: part of the gradient": lambda: with_weight(lambda s, x: (x @ s.w, s.v.exp())),
    "holds a layer's features": lambda: Model(
        lambda s, x: s.a(x.flatten()[None].repeat(2, 1)), a=nn.Linear(12, 4)
    ),
}


@pytest.mark.parametrize("backend", ["aot_eager", DECOMPOSED])
@pytest.mark.parametrize("message", REFUSED)
def test_what_has_no_per_sample_gradient_is_refused(message, backend):
    model = REFUSED[message]()
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    declared = (lambda x: torch.arange(4).expand(2, 4)) if "features" in message else None
    with Monitor(model, samples=declared) as monitor:
        outputs = compiled(torch.randn(4, 3))
        sum(each.sin().sum() for each in outputs).backward()
        with pytest.raises(RuntimeError, match=message):
            monitor.step()
