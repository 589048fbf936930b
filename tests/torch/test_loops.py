"""The loop around the model: which passes count, and that training goes on as it would."""

import copy
import gc
import itertools
import weakref
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils import checkpoint

import gradvar
from gradvar.torch import Monitor
from torch_checks import Model, assert_report, by_loss, looped, mlp, squared_error, train_step

pytestmark = pytest.mark.usefixtures("both_sizes")
both_modes = pytest.mark.parametrize("variance", [False, True])


def backward(model, inputs):
    squared_error(model(inputs)).mean().backward()


@both_modes
@pytest.mark.parametrize("batches", [1, 2])
def test_what_changes_grad_before_the_step(variance, batches):
    model, inputs = mlp(), torch.randn(6, 5)
    scaler, optimizer = (
        torch.amp.GradScaler("cpu", growth_interval=1),
        torch.optim.SGD(model.parameters(), 0),
    )
    model[0].weight.register_hook(lambda gradient: gradient.clamp_(-1e-3, 1e-3))
    expected = looped(model, inputs)
    changes = (
        lambda: nn.utils.clip_grad_norm_(model.parameters(), 1e-3),
        lambda: (scaler.unscale_(optimizer), scaler.step(optimizer), scaler.update()),
        lambda: optimizer.zero_grad(set_to_none=False),
    )
    with Monitor(model, variance=variance, scaler=scaler) as monitor:
        for order in itertools.permutations(changes):
            optimizer.zero_grad()
            for batch in inputs.chunk(batches):
                scaler.scale(squared_error(model(batch)).mean()).backward()
            for change in order:
                change()
            assert_report(monitor.step(), expected, variance)


def test_gradvars_own_passes_never_count():
    model = Model(lambda s, x: s.net(x)[:, :1], net=mlp())
    inputs = torch.randn(64, 5)
    with Monitor(model) as monitor:
        gradvar.torch.per_sample_gradients(model, lambda out, _: out[:, 0], inputs[:9], None)
        gradvar.parity_variance(5, model)
        gradvar.parity_gradient(5, [1], model)
        with pytest.raises(ValueError, match="this step had 0"):
            monitor.step()
        gradvar.parity_variance(5, model)
        assert_report(train_step(model, monitor, inputs), looped(model, inputs), False)


@both_modes
@pytest.mark.parametrize("is_first", [False, True])
def test_autograd_grad_counts_only_without_a_backward(variance, is_first):
    model, inputs = mlp(), torch.randn(6, 5)
    parameters, expected = list(model.parameters()), looped(model, inputs)
    with Monitor(model, variance=variance) as monitor:
        loss = squared_error(model(inputs)).mean()
        passes = [
            lambda: loss.backward(retain_graph=True),
            lambda: torch.autograd.grad(3 * loss, parameters, retain_graph=True),
            lambda: torch.autograd.grad(model(torch.randn(9, 5)).sum(), parameters),
            lambda: torch.autograd.grad(model[0].weight.square().sum(), model[0].weight),
        ]
        for run in passes[::-1] if is_first else passes:
            run()
        assert_report(monitor.step(), expected, variance)
        for batch in inputs.chunk(2):
            torch.autograd.grad(squared_error(model(batch)).mean(), parameters)
        assert_report(monitor.step(), expected, variance)


def test_backward_passes_for_different_parameters_share_their_samples():
    model, inputs = mlp(), torch.randn(6, 5)
    with Monitor(model) as monitor:
        loss = squared_error(model(inputs)).mean()
        torch.autograd.grad(model(inputs[:3]).sum(), model[0].weight)
        for layer in (model[0], model[2]):
            loss.backward(inputs=list(layer.parameters()), retain_graph=True)
        assert_report(monitor.step(), looped(model, inputs), False)


@both_modes
@pytest.mark.parametrize("is_same_graph", [False, True])
def test_a_pass_that_fails_is_dropped(variance, is_same_graph):
    failures = []

    def fail(_):
        if failures:
            raise failures.pop()

    def forward(self, x):
        hidden = self.a(x)
        hidden.register_hook(fail)
        return self.b(hidden.tanh())

    model, inputs = Model(forward, a=nn.Linear(5, 3), b=nn.Linear(3, 2)), torch.randn(6, 5)
    with Monitor(model, variance=variance) as monitor:
        backward(model, inputs[:2])
        failures.append(torch.OutOfMemoryError())
        loss = squared_error(model(inputs[2:])).mean()
        with pytest.raises(torch.OutOfMemoryError):
            loss.backward(retain_graph=True)
        (loss if is_same_graph else squared_error(model(inputs[2:])).mean()).backward()
        assert_report(monitor.step(), looped(model, inputs), variance)


@pytest.mark.parametrize("set_to_none", [False, True])
def test_a_pass_that_is_thrown_away_does_not_count(set_to_none):
    model, inputs = mlp(), torch.randn(6, 5)
    with Monitor(model) as monitor:
        backward(model, torch.randn(3, 5))
        model.zero_grad(set_to_none)
        backward(model, inputs[:2])
        nn.utils.clip_grad_norm_(model.parameters(), 1e-3)  # which throws nothing away
        assert_report(train_step(model, monitor, inputs[2:]), looped(model, inputs), False)


def test_a_sparse_gradient_that_is_thrown_away():
    model, tokens = nn.Embedding(9, 3, sparse=True), torch.randint(9, (6, 2))
    with Monitor(model) as monitor:
        for batch in tokens.chunk(3):
            backward(model, batch)
            model.zero_grad(set_to_none=False)
        assert_report(monitor.step(), looped(model, tokens[4:]), False)


def test_a_pass_that_is_thrown_away_in_part_is_refused_unless_it_is_paused():
    model, inputs = mlp(), torch.randn(6, 5)
    with Monitor(model) as monitor:
        backward(model, inputs)
        model[0].zero_grad()
        with pytest.raises(RuntimeError, match=r"0\.bias, 0\.weight: zero_grad.*paused"):
            train_step(model, monitor, inputs)
        with monitor.paused():
            backward(model, inputs)
        model[0].zero_grad()
        assert_report(train_step(model, monitor, inputs), looped(model, inputs), False)


def test_paused():
    model, inputs = mlp(), torch.randn(6, 5)
    with Monitor(model) as monitor:
        early = model(inputs).sum()
        with monitor.paused():
            with monitor.paused():
                early.backward()
            backward(model, torch.randn(9, 5))
            model[0].weight.sum().backward()
            late = model(inputs).sum()
        late.backward()
        model.zero_grad()
        with pytest.raises(KeyError), monitor.paused():
            raise KeyError
        assert_report(train_step(model, monitor, inputs), looped(model, inputs), False)


@both_modes
def test_an_empty_micro_batch(variance):
    model, inputs = mlp(), torch.randn(6, 5)
    with Monitor(model, variance=variance, reduction="sum") as monitor:
        for batch in inputs.split([0, 4, 0, 2]):
            (model(batch) - 0.5).square().mean(1).sum().backward()
        assert_report(monitor.step(), looped(model, inputs), variance)


def test_a_mean_over_tokens_with_unequal_micro_batches():
    model, tokens = nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 7)), torch.randint(7, (5, 6))
    labels = tokens.flip(1).masked_fill(
        torch.arange(6) >= torch.tensor([[6], [1], [3], [2], [5]]), -100
    )
    counted = (labels >= 0).sum()

    def losses(logits, labels=labels):
        return functional.cross_entropy(logits.mT, labels, reduction="none").sum(1) / counted

    with Monitor(model, reduction="sum", variance=True) as monitor:
        for batch, own in zip(tokens.split([2, 3]), labels.split([2, 3]), strict=True):
            losses(model(batch), own).sum().backward()
        report = monitor.step(loss_scale=1 / 5)
    assert_report(report, by_loss(model, (tokens,), lambda logits: 5 * losses(logits)), True)
    torch.testing.assert_close(report.parameters["1.weight"].mean.float(), model[1].weight.grad)


@pytest.mark.parametrize("named", [False, True])
def test_parameters_that_change_between_steps(named):
    model, inputs = mlp(), torch.randn(6, 5)
    changes = (
        lambda: model[0].requires_grad_(False),
        lambda: model[0].requires_grad_(True),
        lambda: setattr(model[2], "weight", nn.Parameter(torch.randn(2, 8))),
        lambda: model.__setitem__(2, nn.Linear(8, 3)),
    )
    with Monitor(model, parameters=dict(model.named_parameters()) if named else None) as monitor:
        for change in changes:
            change()
            assert_report(train_step(model, monitor, inputs), looped(model, inputs), False)


def test_parameters_that_change_within_a_step():
    model, inputs = mlp(), torch.randn(6, 5)
    expected = looped(model, inputs)
    for name in ("0.weight", "0.bias"):
        expected[name][3:] = 0
    with Monitor(model) as monitor:
        backward(model, inputs[:3])
        model[0].requires_grad_(False)
        backward(model, inputs[3:])
        model.requires_grad_(False)  # as a discriminator is, for the generator's pass
        backward(model, torch.randn(9, 5, requires_grad=True))
        assert_report(monitor.step(), expected, False)


def test_lazy_modules():
    model, inputs = nn.Sequential(nn.LazyLinear(3), nn.Tanh(), nn.Linear(3, 2)), torch.randn(6, 5)
    with Monitor(model) as monitor:
        assert_report(train_step(model, monitor, inputs), looped(model, inputs), False)


def test_functional_calls_are_left_alone():
    model, inputs = mlp(), torch.randn(6, 5)

    def loss(parameters, x):
        return torch.func.functional_call(model, parameters, x).sum()

    others = {name: p.detach().requires_grad_() for name, p in model.named_parameters()}
    with Monitor(model) as monitor:
        torch.func.vmap(torch.func.grad(loss), (None, 0))(others, inputs)
        loss(others, inputs).backward()
        assert_report(train_step(model, monitor, inputs), looped(model, inputs), False)


def test_a_sparse_input():
    model, inputs = mlp(), torch.randn(6, 5).relu()
    with Monitor(model) as monitor:
        assert_report(train_step(model, monitor, inputs.to_sparse()), looped(model, inputs), False)


def test_complex_weights_are_refused_by_the_step():
    model = Model(
        lambda s, x: s.b(s.a(x + 0j).abs()),
        a=nn.Linear(5, 3, dtype=torch.cfloat),
        b=nn.Linear(3, 2),
    )
    inputs, twin = torch.randn(6, 5), copy.deepcopy(model)
    with Monitor(model) as monitor:
        backward(model, inputs)
        with pytest.raises(RuntimeError, match=r"for a\.bias, a\.weight: .*real parameters"):
            monitor.step()
    backward(twin, inputs)
    assert torch.equal(model.a.weight.grad, twin.a.weight.grad)


def test_an_interrupt_leaves_nothing_patched():
    def forward(self, x):
        if len(x) == 2:
            raise KeyboardInterrupt
        return self.net(x)

    model, inputs = Model(forward, net=mlp()), torch.randn(6, 5)
    before = dict(vars(checkpoint.CheckpointFunction))
    with Monitor(model) as monitor:
        with pytest.raises(KeyboardInterrupt):
            model(inputs[:2])
        with pytest.raises(KeyboardInterrupt):
            gradvar.torch.per_sample_gradients(model, None, inputs[:2], None)
        assert dict(vars(checkpoint.CheckpointFunction)) == before
        assert_report(train_step(model, monitor, inputs), looped(model, inputs), False)


def test_a_loss_on_a_hidden_layer_and_an_output_changed_in_place():
    def forward(self, x):
        self.hidden = self.a(x).tanh()
        return self.b(self.hidden)

    model, inputs = Model(forward, a=nn.Linear(5, 3), b=nn.Linear(3, 2)), torch.randn(6, 4, 5)
    both = Model(lambda s, x: torch.cat([2 * forward(s, x), s.hidden], 2), a=model.a, b=model.b)
    expected = looped(both, inputs)
    hidden_only = looped(both, inputs, lambda outputs: squared_error(outputs[..., 2:]))
    with Monitor(model) as monitor:
        squared_error(torch.cat([model(inputs).mul_(2), model.hidden], 2)).mean().backward()
        assert_report(monitor.step(), expected, False)
        model(inputs)
        squared_error(model.hidden).mean().backward()
        assert_report(monitor.step(), hidden_only, False)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("through", ["module", "closure"])
def test_a_weight_inside_and_outside_checkpoints(reentrant, through):
    runs = []

    def forward(self, x, wrap):
        h = self.a(x)
        for _ in range(2):
            h = wrap(self.block if through == "module" else lambda h: self.block(h), h)
        return self.block(h)

    def wrap(function, h):
        return checkpoint.checkpoint(function, h, use_reentrant=reentrant)

    model, inputs = (
        Model(forward, a=nn.Linear(5, 3), block=nn.Sequential(nn.Linear(3, 3), nn.Tanh())),
        torch.randn(6, 5),
    )
    expected = by_loss(model, (inputs, lambda function, h: function(h)))
    model.block.register_forward_pre_hook(lambda *_: runs.append(1))
    with Monitor(model) as monitor:
        squared_error(model(inputs, wrap)).mean().backward()
        assert_report(monitor.step(), expected, False)
    assert len(runs) == 3 + 2  # as without the monitor


class Recomputed(torch.autograd.Function):
    """A checkpoint of the user's own, which starts a backward pass within its backward."""

    @staticmethod
    def forward(context, module, x):
        context.module, context.x = module, x.detach().requires_grad_()
        return module(x)

    @staticmethod
    def backward(context, gradient):
        with torch.enable_grad():
            context.module(context.x).backward(gradient)
        return None, context.x.grad


def test_a_reentrant_checkpoint_in_a_call_that_is_left_out():
    model = Model(
        lambda s, x: checkpoint.checkpoint(s.b, s.a(x), use_reentrant=True),
        a=nn.Linear(5, 5),
        b=mlp(),
    )
    inputs = torch.randn(6, 5)
    with Monitor(model) as monitor:
        model(inputs[:0]).sum().backward()
        backward(model, inputs)
        assert_report(
            monitor.step(),
            looped(nn.Sequential(OrderedDict(model.named_children())), inputs),
            False,
        )


def test_a_backward_with_side_effects_is_never_run_again():
    model = Model(lambda s, x: Recomputed.apply(s.b, s.a(x)), a=nn.Linear(5, 3), b=nn.Linear(3, 2))
    inputs, twin = torch.randn(6, 5), copy.deepcopy(model)
    with Monitor(model) as monitor:
        backward(model, inputs)
        with pytest.raises(RuntimeError, match="no per-sample gradients"):
            monitor.step()
    backward(twin, inputs)
    torch.testing.assert_close(
        *([p.grad for p in m.parameters()] for m in (model, twin)), rtol=0, atol=0
    )


def test_a_finished_or_failed_pass_keeps_no_activations():
    model = mlp()
    gc.collect()
    gc.disable()
    try:
        with Monitor(model):
            for fails in (False, True):
                batch = torch.randn(7, 5, requires_grad=fails)
                memory = weakref.ref(batch.untyped_storage())
                if fails:
                    batch.register_hook(lambda _: 1 / 0)
                    with pytest.raises(ZeroDivisionError):
                        backward(model, batch)
                    backward(model, torch.randn(2, 5))  # autograd itself lets go only now
                else:
                    backward(model, batch)
                del batch
                assert memory() is None
    finally:
        gc.enable()


@pytest.mark.filterwarnings("ignore:.*0.weight took the slow route")  # the convolution
def test_a_penalty_on_the_gradient_of_the_inputs():
    model = nn.Sequential(
        nn.Conv1d(2, 3, 2), nn.Tanh(), nn.Flatten(), nn.Linear(9, 4), nn.Softplus(), nn.Linear(4, 1)
    )
    inputs = torch.randn(6, 2, 4)

    def losses(self, x):
        outputs = self.net(x.requires_grad_())
        (slopes,) = torch.autograd.grad(outputs.square().sum(), x, create_graph=True)
        return outputs[:, 0] + 50 * slopes.square().sum((1, 2))

    whole = Model(losses, net=model)
    expected = by_loss(whole, (inputs.clone(),), lambda each: each)
    with Monitor(whole) as monitor:
        whole(inputs).mean().backward()
        assert_report(monitor.step(), expected, False)
    with Monitor(model) as monitor:
        whole(inputs).mean().backward()
        assert_report(monitor.step(), {name[4:]: g for name, g in expected.items()}, False)
