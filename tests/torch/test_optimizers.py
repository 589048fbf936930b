"""`optimizer=`: the statistics of the gradient as an adaptive optimizer scales it."""

import copy
import itertools
from functools import partial

import pytest
import torch
from torch import nn, optim

from gradvar.torch import Monitor
from gradvar.torch._optimizer import _scale
from torch_checks import (
    MODES,
    Model,
    as_if_large,
    assert_report,
    looped,
    mlp,
    perturbed,
    preconditioned,
    squared_error,
    train_step,
)


def check(model, batches, make=optim.Adam, power=1, called=None, modes=MODES):
    """The optimizer steps before the monitor does, on two micro-batches."""
    for variance, fused in modes:
        optimizer = make(model.parameters(), lr=0.01)
        options = {"variance": variance, "fused": fused, "optimizer": optimizer, "power": power}
        with Monitor(model, **options) as monitor:
            for step, inputs in enumerate(batches):
                plain = looped(model, inputs)
                expected = step and preconditioned(plain, model, optimizer, power)
                optimizer.zero_grad()
                for half in inputs.chunk(2):
                    with as_if_large(step % 2):
                        squared_error((called or model)(half)).mean().div(2).backward()
                found = [p.grad.to_dense().double() for p in model.parameters()]
                torch.testing.assert_close(
                    found, [g.mean(0) for g in plain.values()], rtol=1e-4, atol=1e-6
                )
                optimizer.step()
                report = monitor.step(1 / 2)
                assert (report is None) == (step == 0)
                if report:
                    assert_report(report, expected, variance, 3e-4)
        assert monitor.overflowed == 0
    return monitor.routes


@pytest.mark.parametrize(
    "make",
    [
        partial(optim.Adam, betas=(0.8, 0.9), eps=1e-3),
        partial(optim.AdamW, amsgrad=True, betas=(0.5, 0.5)),
        partial(optim.AdamW, fused=True),
        optim.RMSprop,
        partial(optim.RMSprop, centered=True, alpha=0.7),
        optim.Adagrad,
    ],
)
@pytest.mark.parametrize("power", [1, 0.5])
def test_each_optimizer(make, power):
    check(mlp(), torch.randn(3, 8, 5), make, power, modes=MODES[:2])


def test_the_scale_is_the_one_in_the_optimizers_own_update():
    """The same gradient twice leaves the corrected second moment as it was."""
    layer, inputs = nn.Linear(5, 3).double(), torch.randn(8, 5).double()
    optimizer = optim.Adam(layer.parameters(), lr=1, betas=(0.0, 0.9))
    with Monitor(layer, optimizer=optimizer, variance=True) as monitor:
        for _ in range(2):
            layer.zero_grad()
            report, before = train_step(layer, monitor, inputs), copy.deepcopy(layer.state_dict())
            optimizer.step()
            update = before["weight"] - layer.weight
            layer.load_state_dict(before)
    sizes = layer.weight.grad.abs()
    is_raised = sizes < sizes.square().mean().sqrt() / 10
    found = report.parameters["weight"].mean
    torch.testing.assert_close(found[~is_raised], update[~is_raised])
    assert (found.abs() < update.abs())[is_raised].all()


def test_sequences_tied_tables_and_norms():
    table, head = nn.Embedding(5, 8), nn.Linear(8, 5, bias=False)
    head.weight = table.weight
    model = perturbed(nn.Sequential(table, nn.Linear(8, 8), nn.LayerNorm(8), head))
    assert check(model, torch.randint(5, (3, 6, 7)))["1.weight"] == "fused"


def test_convolutions_with_channels_last():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Conv2d(4, 2, 2))
    check(model.to(memory_format=torch.channels_last), torch.randn(2, 6, 3, 6, 6))


def test_stacked_experts_and_sparse_tables():
    model = Model(
        lambda s, x: s.table(x) @ s.experts[0] + s.table(x).sin() @ s.experts[2],
        table=nn.Embedding(3, 4, sparse=True),
        experts=nn.Parameter(torch.randn(3, 4, 2)),
    )
    check(model, torch.randint(3, (2, 6, 9)), optim.Adagrad)


@pytest.mark.usefixtures("graphs")
def test_a_compiled_model():
    model = mlp()
    called = torch.compile(model, backend="aot_eager", fullgraph=True)
    check(model, torch.randn(2, 8, 5), called=called, modes=MODES[:2])


def test_a_parameter_that_joins_later_or_is_not_in_the_optimizer():
    model, inputs = mlp(), torch.randn(8, 5)
    optimizer = optim.Adam(model[0].parameters())
    for options in [
        {"optimizer": optimizer, "parameters": lambda _: True},
        {"optimizer": optim.Adam(mlp().parameters())},
    ]:
        with (
            Monitor(model, **options) as monitor,
            pytest.raises(RuntimeError, match=r"2.bias, 2.weight.*: optimizer does not hold it"),
        ):
            train_step(model, monitor, inputs)
    optimizer.step()
    with Monitor(model, optimizer=optimizer, fused=True) as monitor:
        assert list(train_step(model, monitor, inputs).parameters) == ["0.weight", "0.bias"]
        optimizer.add_param_group({"params": model[2].parameters(), "eps": 0.1})
        assert train_step(model, monitor, inputs) is None
        optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
        expected = preconditioned(looped(model, inputs), model, optimizer)
        assert_report(train_step(model, monitor, inputs), expected, False)


def trained(model, batches, steps, start=0, **options):
    """Under AdamW, as if the monitor came at `start`. `batches()` gives inputs and targets."""
    torch.manual_seed(1)
    optimizer, reports = optim.AdamW(model.parameters(), lr=1e-3), []
    with Monitor(model, optimizer=optimizer, **options) as monitor:
        fresh = monitor.state_dict()
        for step in range(steps):
            inputs, targets = batches()
            optimizer.zero_grad()
            (model(inputs) - targets).square().mean().backward()
            reports.append(monitor.step())
            optimizer.step()
            if step < start:
                monitor.load_state_dict(fresh)
    return monitor, reports


@pytest.mark.parametrize("power", [0.5, 1])
def test_lora_waits_for_its_first_matrix(power):
    def run(start):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(20, 4, bias=False), nn.Linear(4, 3, bias=False))
        nn.init.zeros_(model[1].weight)
        batches = lambda: ((x := torch.randn(256, 20)), x[:, :3] + torch.randn(256, 3))  # noqa: E731
        return trained(model, batches, 15, start, power=power)

    (monitor, reports), (later, _) = run(0), run(5)
    assert [report is None for report in reports[:4]] == [True, True, False, False]
    assert (monitor.overflowed, monitor.history["step"][0]) == (0, 2)
    low, high = later.noise_scale_interval()
    assert low < monitor.noise_scale < high
    assert later.noise_scale / 2 < monitor.noise_scale < 2 * later.noise_scale


@pytest.mark.parametrize("power", [0.5, 1])
def test_new_words_do_not_outweigh_the_others(power):
    def noise(share):
        torch.manual_seed(0)
        table, new = nn.Embedding(2000, 4), itertools.count(20)

        def batches():
            words = torch.randint(20, (64, 5))
            is_new = torch.rand(words.shape) < share
            words[is_new] = torch.tensor([next(new) for _ in words[is_new]], dtype=torch.long)
            return words, 0

        monitor, _ = trained(table, batches, 30, power=power)
        return sum(monitor.history["noise"]), monitor.noise_scale

    for with_new, without in zip(noise(1 / 300), noise(0), strict=True):
        assert without < with_new < 2 * without


def test_a_parameter_that_is_never_updated_holds_up_ten_steps_and_one_without_a_gradient_none():
    for factor, first in [(1, 11), (0, 1)]:
        model = Model(
            lambda s, x, factor=factor: s.layer(x) + factor * s.held(x),
            layer=nn.Linear(5, 2),
            held=nn.Linear(5, 2, bias=False),
        )
        optimizer = optim.Adam(model.parameters())
        with Monitor(model, optimizer=optimizer, every=100) as monitor:
            for _ in range(13):
                optimizer.zero_grad()
                report = train_step(model, monitor, torch.randn(8, 5))
                assert report is None or report.parameters["held.weight"].snr.noise == 0
                model.held.weight.grad = None if factor else model.held.weight.grad
                optimizer.step()
        assert (monitor.history["step"], monitor.overflowed) == ([first], 0)


@pytest.mark.parametrize("step", [0, 3, 50])
@pytest.mark.parametrize("group", [{"eps": 1e-10}, {"eps": 0, "betas": (0.9, 0.99)}])
@pytest.mark.parametrize("moment", [[0.0, 0.0], [0.0, 4.0]])
def test_a_step_count_on_the_device_is_not_read_and_gives_the_same(step, group, moment):
    """Fused optimizers keep it there, even at 0."""

    class OnDevice(torch.Tensor):
        is_cpu = False

        def __float__(self):
            raise AssertionError("the host waits")

        __bool__ = __float__

    moment, count = torch.tensor(moment), torch.tensor(float(step))
    values, is_blank = _scale(moment.as_subclass(OnDevice), count.as_subclass(OnDevice), group, 1)
    assert is_blank.tolist() == (step == 0 or (step == 3 and not moment.any()))
    if not is_blank.tolist():
        assert values.tolist() == pytest.approx(_scale(moment, count, group, 1).values.tolist())
    assert values.isfinite().all().tolist()


def test_bad_arguments():
    model = mlp()
    with pytest.raises(TypeError, match="not SGD; leave it out"):
        Monitor(model, optimizer=optim.SGD(model.parameters()))
    with pytest.raises(ValueError, match="power must be"):
        Monitor(model, optimizer=optim.Adam(model.parameters()), power=-1)
    with pytest.raises(ValueError, match="without optimizer"):
        Monitor(model, power=0.5)
