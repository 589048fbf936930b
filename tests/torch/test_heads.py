"""Custom functions: heads that fuse a dense layer with its loss, and gradients that are None."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from gradvar.torch import Monitor
from torch_checks import Model, assert_report, by_loss, unit, warns_of


def chunks(hidden, weight, bias, labels, slopes):
    """The gradients of the hidden rows, the weight and the bias, tile by tile."""
    gradients = torch.zeros_like(hidden), torch.zeros_like(weight), torch.zeros_like(bias)
    for rows in (slice(start, start + 5) for start in range(0, len(hidden), 5)):
        own = (hidden[rows] @ weight.T + bias).softmax(1)
        own[torch.arange(len(own)), labels[rows]] -= 1
        for words, tile in enumerate((own * slopes[rows, None]).tensor_split(2, dim=1)):
            part = slice(words * -(-len(weight) // 2), None if words else tile.shape[1])
            gradients[0][rows] += tile @ weight[part]
            gradients[1][part].addmm_(tile.t(), hidden[rows])
            gradients[2][part] += tile.sum(0)
    return gradients


def token_losses(hidden, weight, bias, labels):
    return functional.cross_entropy(hidden @ weight.T + bias, labels, reduction="none")


class Chunked(torch.autograd.Function):
    """A loss for each token, and a further output that nobody uses."""

    runs = 0

    @staticmethod
    def forward(context, *given):
        context.set_materialize_grads(False)
        context.save_for_backward(*given)
        return token_losses(*given), given[0].sum(1), None

    @staticmethod
    def backward(context, slopes, unused, _):
        assert unused is None
        Chunked.runs += 1
        return *chunks(*context.saved_tensors, slopes), None


class Ahead(torch.autograd.Function):
    """The mean loss, whose gradients it has formed by the time that it returns."""

    @staticmethod
    def forward(context, *given):
        context.save_for_backward(*chunks(*given, torch.ones(len(given[0]))))
        return token_losses(*given).mean()

    @staticmethod
    def backward(context, slope):
        return *(
            each * slope / len(context.saved_tensors[0]) for each in context.saved_tensors
        ), None


HEADS = {"chunked": lambda *given: Chunked.apply(*given)[0].mean(), "ahead": Ahead.apply}


def language_model(words, is_tied):
    def forward(self, tokens, head):
        hidden = self.body(self.table(tokens)).tanh().flatten(0, 1)
        return head(hidden, self.head.weight, self.head.bias, tokens.flip(1).flatten())

    model = Model(
        forward, table=nn.Embedding(words, 4), body=nn.Linear(4, 4), head=nn.Linear(4, words)
    )
    if is_tied:
        model.head.weight = model.table.weight
    return model


def truth(model, tokens):
    return by_loss(model, (tokens, token_losses), lambda each: each.view_as(tokens).mean(1))


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("head", HEADS)
def test_from_factors(head, is_tied):
    model = language_model(11, is_tied)
    with Monitor(model, variance=True) as monitor:
        for shape in [(3, 7), (4, 4), (2, 9)]:
            tokens, Chunked.runs = torch.randint(11, shape), 0
            model.zero_grad()
            model(tokens, HEADS[head]).backward()
            assert_report(monitor.step(), expected := truth(model, tokens), True)
            assert set(monitor.routes.values()) == {"factors"}
            torch.testing.assert_close(model.head.bias.grad, expected["head.bias"].mean(0).float())
    assert Chunked.runs <= 1  # only the first step may probe it


@pytest.mark.parametrize("head", HEADS)
def test_150_000_words_take_no_copy_for_each_sample(head):
    class Sizes(TorchDispatchMode):
        largest = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            self.largest = max(
                self.largest, result.numel() if isinstance(result, torch.Tensor) else 0
            )
            return result

    model, tokens = language_model(150_000, False), torch.randint(150_000, (6, 2))
    with Monitor(model) as monitor:
        with Sizes() as sizes:
            model(tokens, HEADS[head]).backward()
        assert_report(monitor.step(), truth(model, tokens), False)
    assert set(monitor.routes.values()) == {"factors"}
    assert sizes.largest == 12 * 150_000  # the logits, where N gradients would have twice as many


def test_a_head_whose_products_do_not_add_up_takes_the_loop():
    class Smoothed(Chunked):
        @staticmethod
        def backward(context, slopes, *_):
            hidden, weight, bias = chunks(*context.saved_tensors, slopes)
            return hidden, weight + (slopes @ context.saved_tensors[0]), bias, None

    def smoothed(hidden, weight, *rest):
        return token_losses(hidden, weight, *rest) + hidden.detach() @ weight.sum(0)

    model, tokens = language_model(11, False), torch.randint(11, (3, 7))
    expected = by_loss(model, (tokens, smoothed), lambda each: each.view_as(tokens).mean(1))
    with Monitor(model) as monitor, warns_of(["head.bias"]):
        model(tokens, lambda *given: Smoothed.apply(*given)[0].mean()).backward()
        assert_report(monitor.step(), expected, False)


class Aside(torch.autograd.Function):
    """It returns None for its weight, and may keep that gradient somewhere else."""

    @staticmethod
    def forward(context, x, weight, keep):
        context.x, context.weight, context.keep = x, weight, keep
        return x @ weight.T

    @staticmethod
    def backward(context, gradient):
        context.keep(context.weight, gradient.T @ context.x)
        return gradient @ context.weight, None, None


@pytest.mark.parametrize("place", [None, "main_grad", "grad"])
def test_a_weight_whose_gradient_is_none(place):
    def keep(weight, gradient):
        if place:
            setattr(weight, place, gradient)

    model = Model(lambda s, x: Aside.apply(s.a(x), s.b.weight, keep), a=unit(), b=unit())
    with Monitor(model) as monitor, Monitor(model, parameters=["a.weight"]) as without:
        model(torch.tensor([[1.0], [3]])).mean().backward()
        assert without.step().squared_norms.tolist() == [1, 9]
        if place:
            with pytest.raises(RuntimeError, match=r"for b\.weight: .*leave these parameters out"):
                monitor.step()
        else:
            assert monitor.step().squared_norms.tolist() == [1, 9]
