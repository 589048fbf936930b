"""Two ranks, which hold the gradients 1, 3 and 5, 7, 9."""

import contextlib
import functools
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import gradvar
import ranks
from gradvar.torch import _collectives, _ranks
from torch_checks import Model, assert_sketches, looped, mlp, squared_error

rank = ranks.fork(2)
dist.init_process_group("gloo")
inputs = torch.tensor([[1.0, 3], [5.0, 7, 9]][rank])[:, None]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
results = {}

with gradvar.torch.Monitor(model, variance=True) as monitor:
    with model.no_sync():
        model(inputs[:1]).mean().backward()
    model(inputs[1:]).mean().backward()
    report = monitor.step()
    weight = report.parameters["module.weight"]
    results["variances"] = [report.snr.count, weight.mean.item(), weight.variance.item()]
    results["norms"] = report.squared_norms.tolist()

    # A fault on one rank alone must stop both, not hang one.
    (model(inputs).mean() + (model.module.weight.sum() if rank else 0)).backward()
    try:
        monitor.step()
    except RuntimeError as error:
        results["refusal"] = str(error)


def summary(monitor):
    snr = monitor.step().snr
    return [snr.count, (snr.signal + snr.noise / snr.count) ** 0.5, snr.noise]


def refusal(monitor):
    with pytest.raises(RuntimeError) as caught:
        monitor.step()
    return str(caught.value)


with gradvar.torch.Monitor(model.module) as monitor:
    model.zero_grad()
    model(inputs).mean().backward()
    results["norms only"] = summary(monitor)
    model(inputs).mean().backward()
    model.zero_grad(set_to_none=False)
    results["zeroed"] = summary(monitor)

scaler = torch.amp.GradScaler("cpu")
with gradvar.torch.Monitor(model, scaler=scaler) as monitor:
    scaler.scale(model(torch.tensor([1.0, 3, 5, 7, 9])[: 5 * rank, None]).mean()).backward()
    results["one rank is empty"] = summary(monitor)

# Ranks of unequal sizes each take a factor of their own.
for sizes in ([0, 3], [2, 3]):
    with gradvar.torch.Monitor(model, sketch=4) as monitor:
        (model(inputs[: sizes[rank]]).sum() / 5).backward()
        report = monitor.step()
        assert report.sketches.shape == (sizes[rank], 4)
        gradients = {"weight": report.squared_norms.sqrt()[:, None, None]}
        torch.testing.assert_close(report.sketches, gradvar.sketch(gradients, 4))


def reductions(variance, bucket_bytes):
    """Of a step of many parameters, whose dtypes take turns."""
    torch.manual_seed(0)
    layers = [nn.Linear(3, 3, dtype=[torch.float32, torch.float64][i % 2]) for i in range(12)]
    net = Model(lambda s, x: sum(f(x.to(f.bias.dtype)) for f in s.all), all=nn.ModuleList(layers))
    x = torch.randn(5, 3)
    with (
        gradvar.torch.Monitor(net, variance=variance, distributed=dist.group.WORLD) as monitor,
        mock.patch.object(_collectives, "BUCKET_BYTES", bucket_bytes),
    ):
        squared_error(net(x[2:] if rank else x[:2])).mean().backward()
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as counted:
            report = monitor.step()
    for name, gradients in looped(net, x).items():
        found = report.parameters[name]
        assert found.snr.noise == pytest.approx(gradients.var(dim=0).sum().item(), rel=1e-4)
        if variance:
            torch.testing.assert_close(found.mean, gradients.mean(dim=0), rtol=0, atol=1e-5)
    return counted.call_count


for variance in (False, True):
    assert reductions(variance, _collectives.BUCKET_BYTES) <= 6 < reductions(variance, 100)


def trained(is_monitored, **options):
    """The weights after some steps, whose reports are checked against both ranks' samples."""
    torch.manual_seed(0)
    net = Model(lambda s, x: s.net(x), net=mlp())
    if "find_unused_parameters" in options:
        net.unused = nn.Linear(2, 2)
    wrapped = nn.parallel.DistributedDataParallel(net, **options)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    monitor = gradvar.torch.Monitor(wrapped, sketch=24) if is_monitored else None
    for step in range(4):
        batches = torch.randn(2, 2, 3, 5)  # ranks, micro-batches, samples
        optimizer.zero_grad(set_to_none=step % 2 == 0)
        if monitor and rank:  # which must not wait for the other
            gradvar.torch.per_sample_gradients(wrapped, lambda y, _: y[:, 0], batches[0, 0], None)
        # PyTorch does not allow no_sync in the first pass of a static graph.
        with wrapped.no_sync() if step else contextlib.nullcontext():
            squared_error(wrapped(batches[rank, 0])).mean().backward()
        squared_error(wrapped(batches[rank, 1])).mean().backward()
        if monitor:
            report, expected = monitor.step(), gradvar.snr(looped(net, batches.flatten(0, 2)))
            snr = report.snr
            assert_sketches(report.sketches, looped(net, batches[rank].flatten(0, 1)))
            assert (snr.count, snr.noise, snr.plugin) == pytest.approx(
                (12, expected.noise, expected.plugin), rel=1e-4
            )
        optimizer.step()
    return [p.tolist() for p in net.parameters()]


results["weights"] = []
for option in ("static_graph", "find_unused_parameters", "gradient_as_bucket_view"):
    results["weights"].append(trained(True, **{option: True}))
    assert results["weights"][-1] == trained(False, **{option: True}), option


def counts_with(makes, steps, delay=0):
    """Of three steps, on the ranks that make a monitor and call its step()."""
    wrapped = nn.parallel.DistributedDataParallel(nn.Linear(1, 1, bias=False))
    monitor, found = gradvar.torch.Monitor(wrapped) if rank in makes else None, []
    for step in range(3):
        wrapped.zero_grad()
        wrapped(inputs).mean().backward()
        time.sleep(delay * rank * (step == 0))
        if rank in steps:
            found.append(monitor.step().snr.count)
    dist.barrier()
    return found, "this one alone" in str(monitor)


with mock.patch.object(_ranks, "_WAIT_FOR_A_MONITOR", 0.1):
    assert counts_with([0], [0]) == [([2, 2, 2], True), ([], False)][rank]
    assert counts_with([1], [1]) == [([], False), ([3, 3, 3], True)][rank]
    assert counts_with([0, 1], [0, 1], delay=0.5) == ([5, 5, 5], False)
    warns = contextlib.nullcontext() if rank else pytest.warns(match="not all came to step")
    with mock.patch.object(_ranks, "_WAIT_FOR_ITS_STEP", 0.2), warns:
        assert counts_with([0, 1], [0]) == [([2, 2, 2], True), ([], False)][rank]

# A rank without samples has seen no rounding, and must still agree on what to reduce.
wide = nn.Linear(128, 300, bias=False)
alike = 1 + 0.015 * torch.randn(2, 8, 128, generator=torch.Generator().manual_seed(0))
with gradvar.torch.Monitor(wide) as monitor:
    found = []
    for _ in range(2):
        with torch.autocast("cpu"):
            wide(alike[rank] if rank else alike[0, :0]).float().sum(1).mean().backward()
        found.append(monitor.step().snr)
    assert [each.stderr < float("inf") for each in found] == [False, True]
    assert found[1] == pytest.approx(gradvar.snr(alike[1].bfloat16()), rel=1e-3)


def synced(self, x):
    """What SyncBatchNorm calls on a GPU."""
    norm = self[1]
    arguments = norm.weight, norm.bias, None, None, norm.eps, 0.1, dist.group.WORLD, 2
    return self[2](nn.modules._functions.SyncBatchNorm.apply(self[0](x), *arguments))


# Its kernels exist for CUDA alone. Their values do not matter to a refusal.
library = torch.library.Library("aten", "IMPL")
for name, kernel in {
    "stats": lambda x, eps: (x.mean(0), x.std(0)),
    "gather_stats_with_counts": lambda x, means, scales, *_: (means.mean(0), scales.mean(0)),
    "elemt": lambda x, weight, bias, mean, scale, eps: (x - mean) * scale * weight + bias,
    "backward_reduce": lambda gradient, *_: [gradient.sum(0) for _ in range(4)],
    "backward_elemt": lambda gradient, *_: gradient.clone(),
}.items():
    library.impl(f"batch_norm_{name}", kernel, "CPU")
net = nn.Sequential(nn.Linear(1, 4), nn.SyncBatchNorm(4), nn.Linear(4, 1))
net.forward = functools.partial(synced, net)
with gradvar.torch.Monitor(net) as monitor:
    net(inputs).sum().backward()
    results["synced"] = refusal(monitor)

moments = gradvar.torch.all_reduce_moments(gradvar.moments(inputs))
results["moments"] = [moments.count, moments.mean.item(), moments.variance.item()]
own = gradvar.moments({"a": inputs, "b": [2 * inputs.numpy()]}) if rank else gradvar.Moments()
moments = gradvar.torch.all_reduce_moments(own)
assert (moments.count, moments.mean["b"][0].item(), moments.snr) == (3, 14, pytest.approx(143 / 12))
ranks.finish(results)
dist.destroy_process_group()
