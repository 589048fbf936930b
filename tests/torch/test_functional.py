"""What `per_sample_gradients` runs, and what it leaves out."""

import dataclasses

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import gradvar
from torch_checks import Model, assert_gradients, looped, squared_error


def gradients_of(model, inputs):
    return gradvar.torch.per_sample_gradients(
        model, lambda out, _: squared_error(out), inputs, None
    )


def test_one_forward_and_one_backward_pass_without_the_weights_products():
    model = nn.Sequential(
        nn.Conv1d(2, 3, 3), nn.Flatten(), nn.Linear(12, 7), nn.Tanh(), nn.Linear(7, 5)
    )
    inputs = torch.randn(9, 2, 6)
    with FlopCounterMode(display=False) as counter:
        gradients = gradients_of(model, inputs)
    convolution, dense = 3 * 4 * 2 * 3, 12 * 7 + 7 * 5  # the inputs need no gradient
    assert counter.get_total_flops() == 2 * 9 * (convolution + 2 * dense)
    assert_gradients(gradients, looped(model, inputs), 1e-5)


def test_a_hook_on_a_parameter_sees_its_real_gradient():
    layer, inputs, seen = nn.Linear(4, 3), torch.randn(6, 4), []
    layer.weight.register_hook(seen.append)
    total = gradients_of(layer, inputs)["weight"].sum()
    torch.testing.assert_close(seen, [total])


def rescaled(self, x):
    weight = self.layer.weight.t()
    weight.register_hook(lambda gradient: 2 * gradient)
    return x @ weight


def test_a_hook_that_changes_a_weights_gradient_is_refused():
    with pytest.raises(RuntimeError, match=r"layer\.weight"):
        gradients_of(Model(rescaled, layer=nn.Linear(4, 3, bias=False)), torch.randn(6, 4))


@dataclasses.dataclass
class Batch:
    values: np.ndarray
    tokens: torch.Tensor


def reads_what_is_reused(self, batch):
    x = self.dense(torch.from_numpy(batch.values)) + self.table(batch.tokens).sum(1)
    shared = self.query.expand(len(x), -1), self.constant.expand(len(x), -1)
    return (x + self.head(shared[0]) + self.other(shared[1])).tanh()


def test_the_results_stay_when_the_inputs_or_the_model_change():
    layers = {name: nn.Linear(4, 3) for name in ("dense", "head", "other")}
    model = Model(reads_what_is_reused, table=nn.Embedding(9, 3), **layers)
    model.query, model.constant = nn.Parameter(torch.randn(1, 4)), torch.randn(1, 4)
    batch = Batch(torch.randn(12, 4).numpy()[3:9], torch.randint(9, (6, 2)))
    gradients = gradients_of(model, batch)
    before = {name: each.materialize() for name, each in gradients.items()}
    batch.values[:] = 7
    for tensor in (batch.tokens, model.constant, *model.parameters()):
        tensor.data.zero_()
    torch.testing.assert_close(
        {name: each.materialize() for name, each in gradients.items()}, before
    )
    assert all(each.any() for each in before.values())


def test_a_list_of_its_results_is_one_of_parameters_or_is_refused():
    model = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(3)))
    first, second = (gradients_of(model, torch.randn(6, 4)) for _ in range(2))
    assert gradvar.snr([each[:] for each in first.values()]) == gradvar.snr(first)
    with pytest.raises(ValueError, match="2 like entries"):
        gradvar.snr([first, second])
