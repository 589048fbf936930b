"""Whole models and awkward layers, against a float64 loop over single samples."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import gradvar
import torch_checks
from torch_checks import Model, assert_report, check_model, looped, perturbed, squared_error


def test_mlp():
    check_model(nn.Sequential(nn.Linear(7, 20), nn.ReLU(), nn.Linear(20, 3)), torch.randn(24, 7))


def test_cnn_with_in_place_relu_and_group_norm():
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1),
        nn.GroupNorm(2, 8),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(2),
        nn.Conv2d(8, 8, 3, padding=1, groups=4, padding_mode="reflect"),
        nn.ReLU(inplace=True),
        nn.ConvTranspose2d(8, 4, 3, stride=2, output_padding=1, groups=2),
        nn.Flatten(),
        nn.Linear(400, 5),
    )
    check_model(perturbed(model), torch.randn(5, 3, 8, 8))


def resnet():
    def normed(inputs, outputs, size, stride=1):
        return nn.Sequential(
            nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)
        )

    def block(self, x):
        y = self.second(self.first(x).relu_())
        y += self.skip(x)
        return y.relu_()

    return perturbed(
        nn.Sequential(
            normed(3, 4, 7, 2),
            nn.ReLU(inplace=True),
            nn.MaxPool2d(3, 2, 1),
            Model(block, first=normed(4, 4, 3), second=normed(4, 4, 3), skip=nn.Identity()),
            Model(block, first=normed(4, 8, 3, 2), second=normed(8, 8, 3), skip=normed(4, 8, 1, 2)),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(8, 3),
        )
    )


def test_resnet_in_eval_mode():
    check_model(resnet().eval(), torch.randn(4, 3, 20, 20))


def test_batch_norm_in_training_mode_is_refused():
    model, inputs = resnet(), torch.randn(4, 3, 20, 20)
    with gradvar.torch.Monitor(model) as monitor:
        model(inputs).sum().backward()
        with pytest.raises(
            RuntimeError, match=r"0\.0\.weight.*BatchNorm in training mode.*eval mode"
        ):
            monitor.step()
    with pytest.raises(RuntimeError, match="BatchNorm in training mode"):
        gradvar.torch.per_sample_gradients(model, lambda out, _: out.sum(1), inputs, None)


@pytest.mark.parametrize("axis", [0, 1])
def test_transformer_encoder_with_as_many_tokens_as_samples(axis):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=axis == 0)
    model = perturbed(nn.TransformerEncoder(layer, 2, enable_nested_tensor=False))
    check_model(model, torch.randn(4, 4, 8), lambda out: squared_error(out, axis), axis)


@pytest.mark.parametrize("length", [4, 7])
@pytest.mark.parametrize("family", ["GPT2", "Llama"])
def test_language_models_with_tied_heads_and_padding(family, length):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    extra = {"intermediate_size": 24, "num_key_value_heads": 1, "pad_token_id": 0}
    if family == "GPT2":
        extra = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "n_positions": 16}
    config = getattr(transformers, f"{family}Config")(
        **sizes, **extra, tie_word_embeddings=True, bos_token_id=1, eos_token_id=1
    )
    model = perturbed(transformers.AutoModelForCausalLM.from_config(config))
    assert model.lm_head.weight is model.get_input_embeddings().weight
    mask = torch.arange(length) < torch.tensor([length, 2, 3, length])[:, None]
    check_model(
        model,
        {"input_ids": torch.randint(1, 50, (4, length)) * mask, "attention_mask": mask.long()},
    )

    for reentrant in (False, True):
        inputs = torch.randint(1, 50, (4, length))
        expected, checkpointed = looped(model, inputs), copy.deepcopy(model)
        checkpointed.gradient_checkpointing_enable({"use_reentrant": reentrant})
        with gradvar.torch.Monitor(checkpointed) as monitor:
            squared_error(checkpointed(inputs)).mean().backward()
            assert_report(monitor.step(), expected, False)

    # A loss averaged over all tokens reads as N / tokens times each sample's summed loss.
    tokens = torch.randint(1, 50, (4, length))
    labels = tokens.masked_fill(~mask, -100)

    def summed(out, _):
        return functional.cross_entropy(out.logits[:, :-1].mT, labels[:, 1:], reduction="none").sum(
            1
        )

    own = gradvar.squared_norms(gradvar.torch.per_sample_gradients(model, summed, tokens, None))
    with gradvar.torch.Monitor(model) as monitor:
        model(tokens, labels=labels).loss.backward()
        torch.testing.assert_close(
            monitor.step().squared_norms, own * (4 / mask[:, 1:].sum()) ** 2, rtol=1e-4, atol=0
        )


def linear(inputs=4, outputs=4, **options):
    return nn.Linear(inputs, outputs, **options)


def added_in_place(self, x):
    y = self.a(x)
    y += x
    return self.b(y).relu_()


def frozen_weight():
    layer = linear()
    layer.weight.requires_grad_(False)
    return layer


def vector(*shape):
    return nn.Parameter(torch.randn(shape))


# Each takes (4, 4, 4), so that no axis can be told by its size. Then what takes the slow route.
LAYERS = {
    "in place": lambda: (Model(added_in_place, a=linear(), b=linear()), ()),
    "applied twice": lambda: (Model(lambda s, x: s.a(s.a(x).tanh()), a=linear()), ()),
    "flattened": lambda: (Model(lambda s, x: s.a(x.reshape(-1, 4)).view(x.shape), a=linear()), ()),
    "flattened time first": lambda: (
        Model(
            lambda s, x: s.a(x.transpose(0, 1).reshape(-1, 4)).view(4, -1, 4).transpose(0, 1),
            a=linear(),
        ),
        (),
    ),
    "shared positions": lambda: (
        Model(lambda s, x: (x + s.p(torch.arange(4))).tanh(), p=nn.Embedding(6, 4)),
        (),
    ),
    "shared positions, unsqueezed": lambda: (
        Model(lambda s, x: (s.p(torch.arange(4))[None] + x).tanh(), p=nn.Embedding(6, 4)),
        (),
    ),
    "bare parameters": lambda: (
        Model(
            lambda s, x: torch.cat([s.c.expand(len(x), 1, 4), (x * s.g + s.p) @ s.w], 1).cumsum(1),
            c=vector(1, 1, 4),
            g=vector(4, 1),
            p=vector(1, 4, 4),
            w=vector(4, 4),
        ),
        (),
    ),
    "a scalar": lambda: (Model(lambda s, x: x * s.g, g=vector()), ()),
    "attention": lambda: (
        Model(lambda s, x: s.a(x, x, x)[0], a=nn.MultiheadAttention(4, 2, batch_first=True)),
        (),
    ),
    "cross attention": lambda: (
        Model(
            lambda s, x: s.a(x, x.sin(), x.cos())[0],
            a=nn.MultiheadAttention(4, 2, batch_first=True),
        ),
        (),
    ),
    "frozen, keywords, unused": lambda: (
        Model(lambda s, x: s.a(input=x), a=frozen_weight(), unused=linear()),
        (),
    ),
    "same padding": lambda: (
        nn.Sequential(nn.Conv1d(4, 3, 2, padding="same"), nn.Conv1d(3, 2, 2, dilation=2)),
        (),
    ),
    "no rule": lambda: (
        nn.Sequential(linear(), nn.PReLU(4), nn.InstanceNorm1d(4, affine=True), linear()),
        ("1.weight",),
    ),
    "transformed weight": lambda: (
        Model(lambda s, x: s.a(x) @ s.a.weight.exp(), a=linear()),
        (),
    ),
    "shared layer": lambda: (
        Model(lambda s, x: x * s.a(s.q), a=linear(), q=vector(4, 4)),
        (),
    ),
    "checkpoint": lambda: (
        Model(
            lambda s, x: checkpoint(s.b, s.a(x), use_reentrant=False),
            a=linear(),
            b=nn.Sequential(linear(), nn.PReLU(), linear()),
        ),
        ("b.1.weight",),
    ),
    "reentrant checkpoint": lambda: (
        Model(
            lambda s, x: checkpoint(s.b, s.a(x), use_reentrant=True),
            a=linear(),
            b=nn.Sequential(linear(), nn.Tanh(), linear()),
        ),
        (),
    ),
}


@pytest.mark.filterwarnings("ignore:Using padding")
@pytest.mark.parametrize("name", LAYERS)
def test_layers(name, monkeypatch):
    model, slow = LAYERS[name]()
    if name == "reentrant checkpoint":  # which the oracle's autograd.grad cannot go through
        oracle = Model(lambda s, x: s.b(s.a(x)), a=model.a, b=model.b)
        monkeypatch.setattr(torch_checks, "looped", lambda _, *rest: looped(oracle, *rest))
    check_model(model, torch.randn(4, 4, 4), slow=slow)


def test_a_recurrent_network():
    model = Model(
        lambda s, x: s.head(s.lstm(x)[0][-1]), lstm=nn.LSTM(3, 5), head=linear(5, 2)
    ).double()
    check_model(model, torch.randn(6, 4, 3).double(), axis=1, tolerance=1e-10)


def test_modules_in_parity_variance():
    layers = [linear(11, 9), nn.Tanh(), linear(9, 5), nn.Tanh(), linear(5, 1)]
    plain = nn.Sequential(*layers).double()
    with torch.no_grad():
        plain[4].weight *= 6  # so that outputs lie on both sides of the hinge's margin
    wrapped = Model(lambda s, x: s.net(x)[:, 0], net=plain)
    for options in (
        {},
        {"loss": "square", "encoding": "sign"},
        {"loss": "logistic", "method": "sampled", "samples": 1500},
    ):
        native, general = (gradvar.parity_variance(11, net, **options) for net in (plain, wrapped))
        assert (native.backend[:4], general.backend) == ("cpu:", "torch:cpu")
        assert (general, general.bound) == pytest.approx((native, native.bound), rel=1e-11)
    assert all(p.grad is None for p in plain.parameters())
    assert gradvar.parity_variance(3, linear(3, 1, bias=False), loss="square") == 12 / 64


@pytest.mark.parametrize("loss", ["hinge", "square", "logistic"])
def test_modules_in_the_other_parity_functions(loss, monkeypatch):
    monkeypatch.setattr(gradvar.parity._problem, "_HELD_BYTES", 20 * 8 << 11)  # several passes
    plain = nn.Sequential(linear(11, 4), nn.Tanh(), linear(4, 1)).double()
    with torch.no_grad():
        plain[2].weight *= 6
    wrapped = Model(lambda s, x: s.net(x)[:, 0], net=plain)
    sampled = {"method": "sampled", "samples": 4096}
    for compute in (
        lambda net: gradvar.parity_spectrum(11, net, loss=loss),
        lambda net: gradvar.parity_gradient(11, [2, 10], net, loss=loss, encoding="sign"),
        lambda net: float(gradvar.parity_variance(11, net, loss=loss, degree=2)),
        lambda net: float(gradvar.parity_variance(11, net, loss=loss, degree=1, **sampled)),
    ):
        with torch.no_grad():
            torch.testing.assert_close(compute(wrapped), compute(plain), rtol=1e-10, atol=1e-14)
    assert all(p.grad is None for p in plain.parameters())


@pytest.mark.parametrize(
    ("net", "message"),
    [
        (nn.Sequential(linear(3, 4), nn.Dropout(), linear(4, 1)), "net.eval"),
        (linear(3, 3, bias=False), "one score each"),
        (linear(4, 1, bias=False), "d=3"),
        (linear(4, 1), "d is 3"),
    ],
)
def test_bad_modules_in_parity_variance(net, message):
    with pytest.raises(ValueError, match=message):
        gradvar.parity_variance(3, net)


@pytest.mark.parametrize(
    "settings",
    [
        {"stride": (2, 1), "output_padding": (1, 0)},
        {"stride": (1, 2), "dilation": 3, "output_padding": (2, 2), "padding": 2, "groups": 2},
    ],
)
@pytest.mark.parametrize("is_normalised", [False, True])
def test_a_transposed_convolution_with_any_output_padding(settings, is_normalised):
    layer = nn.ConvTranspose2d(4, 6, 3, **settings)
    if is_normalised:
        layer = nn.utils.parametrizations.weight_norm(layer)
    check_model(layer, torch.randn(5, 4, 3, 4))
