"""What the monitor does otherwise on a GPU, with the emulator behind PyTorch's CPU tensors."""

import copy
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn

import gradvar
from bench.as_gpu import tensors_on
from gradvar.torch._capture import streams
from gradvar.torch._collectives import device_for
from torch_checks import (
    MODES,
    assert_batches,
    assert_report,
    looped,
    preconditioned,
    squared_error,
    train_step,
)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(60, 48), nn.Linear(48, 60, bias=False)
        self.body = nn.Sequential(nn.LayerNorm(48), nn.Linear(48, 48), nn.Tanh())
        self.head.weight = self.table.weight

    def forward(self, tokens):
        return self.head(self.body(self.table(tokens)))


def report_of(emulator, model, batches, precision="float32", **options):
    emulator.launched.clear()
    with (
        tensors_on(emulator, precision == "tf32"),
        gradvar.torch.Monitor(model, **options) as monitor,
    ):
        for batch in batches:
            with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bfloat16"):
                squared_error(model(batch).float()).mean().backward()
        return monitor.step()


@pytest.mark.parametrize(("variance", "fused"), MODES)
@pytest.mark.parametrize("passes", [1, 2])
def test_statistics_and_gradients(emulator, variance, fused, passes):
    model, tokens = Tied(), torch.randint(60, (6, 70))
    expected = looped(model, tokens)
    options = {"variance": variance, "fused": fused, "sketch": 24 if variance == fused else None}
    report = report_of(emulator, model, tokens.chunk(passes), **options)
    assert_report(report, expected, variance)
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(parameter.grad, passes * expected[name].mean(dim=0).float())
    assert not [name for name in emulator.launched if "tensor" in name]


@pytest.mark.parametrize("variance", [False, True])
def test_a_tied_head_is_fused(emulator, variance):
    """Where the kernel cannot take it, the results would be as right, by a plain product."""
    model, tokens = Tied(), torch.randint(60, (6, 70))
    expected = looped(model, tokens)
    with (
        tensors_on(emulator, False),
        gradvar.torch.Monitor(model, variance=variance, fused=True) as monitor,
    ):
        assert_report(train_step(model, monitor, tokens), expected, variance)
    assert monitor.routes["table.weight"] == "fused"


@pytest.mark.parametrize("variance", [False, True])
def test_a_convolution_with_alike_samples_and_an_optimizer(emulator, variance):
    """Its weights are in another order in memory, and its variances need the second read."""
    layers = nn.Conv2d(3, 4, 3), nn.GroupNorm(2, 4), nn.Flatten(), nn.Linear(36, 2)
    model, images = nn.Sequential(*layers), torch.randn(3, 5, 5) + 0.2 * torch.randn(5, 3, 5, 5)
    model.to(memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(model.parameters(), eps=1e-3)
    squared_error(model(images)).mean().backward()
    optimizer.step()
    expected = preconditioned(looped(model, images), model, optimizer)
    report = report_of(emulator, model, [images], variance=variance, optimizer=optimizer)
    assert_report(report, expected, variance)


def test_whole_batches(emulator):
    model, tokens = Tied(), torch.randint(60, (6, 5))
    means = {name: g.unflatten(0, (2, 3)).mean(dim=1) for name, g in looped(model, tokens).items()}
    assert_batches(report_of(emulator, model, tokens.chunk(2), unit="batch"), means, [3, 3], False)


@pytest.mark.parametrize(("variance", "fused"), MODES)
@pytest.mark.parametrize("precision", ["bfloat16", "tf32"])
def test_tensor_cores_follow_the_users_precision(emulator, variance, fused, precision):
    model, tokens = Tied(), torch.randint(60, (4, 70))
    expected = looped(model, tokens)
    copies = emulator.executed("async_copies")
    report = report_of(emulator, model, [tokens], precision, variance=variance, fused=fused)
    assert emulator.executed("async_copies") > copies  # by the strided loop
    assert_report(report, expected, variance, tolerance=2e-2 if precision == "bfloat16" else 1e-3)
    assert f"per_sample_{'fused' if variance else 'norms'}_tensor" in emulator.launched


def test_an_older_card_gets_no_tensor_cores(emulator, monkeypatch):
    monkeypatch.setattr(emulator, "architecture", 75)
    model, tokens = Tied(), torch.randint(60, (4, 70))
    report = report_of(emulator, copy.deepcopy(model), [tokens], "bfloat16")
    assert_report(report, looped(model, tokens), False, tolerance=2e-2)
    assert not [name for name in emulator.launched if "tensor" in name]


@pytest.mark.slow
@pytest.mark.parametrize("case", ["bfloat16", "bfloat16, fused", "bfloat16, variances"])
def test_the_launches_of_gpt2_small(case):
    launches = pytest.importorskip("bench.launches")
    found = launches.counts(launches.gpt2(), torch.randint(50257, (8, 1024)), case)
    assert 148 <= launches.added_in_all(found) <= 200
    assert (found["step()"] + found["step(), PyTorch"]).total() <= 10


class Stream:
    """It knows how many launches of each stream are sure to be done before its next."""

    def __init__(self):
        self.done = Counter()

    def wait_stream(self, other):
        self.done |= other.done


def test_hooks_on_two_streams_wait_for_each_other(emulator, monkeypatch):
    main, side, launched, early = Stream(), Stream(), Counter(), []

    def current():
        node = torch._C._current_autograd_node()
        return side if node and "AccumulateGrad" in node.name() else main

    def launch(*arguments, real=emulator.launch):
        early.append(current().done != launched)
        launched[current()] += 1
        current().done[current()] += 1
        real(*arguments)

    model, tokens = Tied(), torch.randint(60, (4, 70))
    # The layers' stream may reuse the memory of factors as soon as it goes on.
    check = lambda _: early.append(main.done != launched)  # noqa: E731
    model.table.register_forward_hook(lambda *call: call[2].register_hook(check) and None)
    monkeypatch.setattr(streams, "stream_getter", lambda device: current)
    monkeypatch.setattr(emulator, "launch", launch)
    with tensors_on(emulator), gradvar.torch.Monitor(model) as monitor:
        for _ in range(2):
            train_step(model, monitor, tokens)
    assert min(launched[main], launched[side]) > 0
    assert not any(early)


@pytest.mark.parametrize(
    ("backends", "kind", "own", "bound", "expected"),
    [
        ("cuda:nccl", "cuda", "cuda:3", None, "cuda:3"),
        ("cuda:nccl", "cpu", "cuda:3", None, "cuda:3"),
        ("cuda:nccl", "cpu", "cpu", "cuda:2", "cuda:2"),
        ("cuda:nccl", "cpu", "cpu", None, "cuda:1"),
        ("cpu:gloo,cuda:nccl", "cpu", "cuda:3", None, "cpu"),
        ("cpu:gloo", "cuda", "cuda:3", None, "cpu"),
    ],
)
def test_what_is_reduced_lies_on_the_ranks_own_device(
    monkeypatch, backends, kind, own, bound, expected
):
    monkeypatch.setattr(dist, "get_backend_config", lambda group: backends)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    group = SimpleNamespace(bound_device_id=bound and torch.device(bound))
    assert device_for(group, kind, torch.device(own)) == torch.device(expected)
